"""Some solved fits together with the problem that they solve, all flat."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from jaxfit.engine.batch import Batch, Selection, Settings, Solution
from jaxfit.inputs.problem import Problem
from jaxfit.model.numpy_calls import on_host
from jaxfit.results.common import check_level
from jaxfit.solvers.objectives import SHAPES


class Outcome(NamedTuple):
    problem: Problem
    settings: Settings
    solution: Solution
    fits: np.ndarray | None  # which of the problem's fits these are; None for all

    @property
    def is_global(self) -> bool:
        return self.problem.parameters.n_shared > 0 and self.problem.data.n_fits > 1

    @property
    def noise_is_known(self) -> bool:
        loss = self.problem.loss
        return loss == "poisson" or (loss == "squared" and self.problem.absolute_sigma)

    def select(self, block: Selection) -> Selection:
        """The problem's fits at these positions of the solution."""
        return block if self.fits is None else self.fits[block]

    def take(self, positions: np.ndarray) -> "Outcome":
        return self._replace(
            solution=self.solution.take(positions), fits=np.asarray(self.select(positions))
        )

    def batches(self) -> Iterator[tuple[Selection, Batch]]:
        for block in self.problem.blocks(fits=self.fits):
            yield block, self.batch(block)

    def batch(self, block: Selection) -> Batch:
        """The data of some fits, with their solution as the start."""
        batch, solution = self.problem.batch(self.select(block)), self.solution
        scale = np.nan_to_num(solution.scale[block], nan=1.0) if batch.loss in SHAPES else None
        return batch.replace(params=solution.params[:, block], missing=(), scale=scale)

    def values(self) -> dict[str, np.ndarray]:
        """Every parameter by name."""
        parameters, params = self.problem.parameters, self.solution.params
        if self.settings.single_precision and parameters.bounds is not None:
            params = np.clip(params, *self.limits())
        if not parameters.tied:
            return dict(zip(parameters.names, params, strict=True))
        with on_host():
            values = parameters.completion()(params)
        return {name: np.asarray(value) + 0 * params[0] for name, value in values.items()}

    def limits(self) -> np.ndarray:
        """`(2, P, fits)`: the bounds, infinite if there are none; in float32, rounded inwards."""
        count = len(self.solution)
        limits = self.problem.parameters.limits(self.select(slice(0, count)), count)
        if limits is None:
            open_ends = np.array([-np.inf, np.inf])[:, None, None]
            return np.broadcast_to(open_ends, (2, *self.solution.params.shape))
        if not self.settings.single_precision:
            return limits
        with np.errstate(over="ignore"):
            rounded = limits.astype(np.float32)
        outside = np.stack([rounded[0] < limits[0], rounded[1] > limits[1]])
        return np.where(outside, np.nextafter(rounded, rounded[::-1]), rounded)

    def at_bound(self) -> dict[str, np.ndarray]:
        (lower, upper), params = self.limits(), self.solution.params
        touching = (params <= lower) | (params >= upper)
        tied = {name: np.zeros(params.shape[1], bool) for name in self.problem.parameters.tied}
        return dict(zip(self.problem.parameters.names, touching, strict=True)) | tied

    def own_dof(self) -> np.ndarray:
        """Each fit's own degrees of freedom, where `dof` is that of a whole global fit."""
        if not self.is_global:
            return self.solution.dof
        return self.solution.n_points - self.solution.n_free + self.problem.parameters.n_shared

    def misfit(self) -> np.ndarray:
        """Minus twice the log-likelihood, up to a constant."""
        solution = self.solution
        if self.noise_is_known:
            return solution.cost
        with np.errstate(all="ignore"):
            return solution.n_points * np.log(solution.chi2 / solution.n_points)

    def quantile(self, level: Any) -> np.ndarray:
        """How many standard errors a two-sided interval spans on each side."""
        check_level(level)
        dof = self.solution.dof
        if self.noise_is_known:
            return np.full(len(dof), ndtri((1 + level) / 2))
        distinct, which = np.unique(dof, return_inverse=True)
        widths = np.where(distinct > 0, stdtrit(np.maximum(distinct, 1), (1 + level) / 2), np.inf)
        return widths[which]
