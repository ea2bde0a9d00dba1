"""Signs that a local optimum is not the best, which need no knowledge of the noise."""

import numpy as np

from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.evaluate import weighted_residuals
from jaxfit.engine.noise import neighbourliness
from jaxfit.engine.search.multistart import errors_at
from jaxfit.status import Status

_LEAST_DOF = 12  # with fewer, the residuals can show nothing
_STEP = 0.1  # standard errors


def doubt(batch: Batch, settings: Settings, solution: Solution) -> np.ndarray:
    """Below 1 for a fit that leaves only noise, and in which every part of the model is needed."""
    unsure = (solution.status != Status.CONVERGED) | (solution.dof < _LEAST_DOF)
    return _pattern(batch, solution) + (unsure | (wobble(batch, settings, solution) >= 1))


@np.errstate(all="ignore")
def _pattern(batch: Batch, solution: Solution) -> np.ndarray:
    """A broad feature that was missed makes neighbouring residuals alike; a narrow one, a spike."""
    residuals = batch.along_x(weighted_residuals(batch, solution.params))
    residuals = np.nan_to_num(residuals / np.sqrt(solution.cost)[:, None])
    count = solution.n_points
    alike = neighbourliness(residuals) * np.sqrt(count)
    # The largest of n normal squares is about 2 log n.
    spike = (residuals**2).max(1) * count / (2 * np.log(count) + 4)
    return np.maximum(alike / 2.75, spike)


@np.errstate(all="ignore")
def wobble(batch: Batch, settings: Settings, solution: Solution) -> np.ndarray:
    """How fast the errors change with the parameters. A peak that is 6 errors high gives 1."""
    moved = solution.params.copy()
    moved[list(batch.free)] += _STEP * np.nan_to_num(solution.stderr, posinf=0)
    there = errors_at(batch, settings, moved)
    ratio = there.stderr / solution.stderr * np.sqrt(solution.variance / there.variance)
    return np.fmax.reduce(np.abs(np.log(ratio)), axis=0) * 6 / _STEP
