"""`Fit`: the result of one fit or of a batch."""

import html
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxfit.engine.batch import Settings, Solution
from jaxfit.engine.resident import DeviceSolution
from jaxfit.inputs.problem import Problem
from jaxfit.model.model import Model
from jaxfit.results import curves, derived, intervals, report, residuals
from jaxfit.results.common import picked
from jaxfit.results.outcome import Outcome
from jaxfit.status import Status

if TYPE_CHECKING:
    import pandas as pd


class Fit:
    """Parameters, errors, metrics and a status for each fit.

    Values are NumPy arrays of the batch's `shape`, or scalars for a single fit. Indexing picks
    fits: `fit[100, 200]`, `fit[fit.success]`, or `fit["label"]` for the groups of a table.

    Attributes:
        model: the `Model` that was fitted.
        names: its parameters, fixed and tied ones included.
        shape: that of the batch; `()` for a single fit.
        groups: for a table, a pandas index with the label of each fit; otherwise None.
    """

    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        solution: Solution,
        fits: np.ndarray | None = None,
        groups: "pd.Index | None" = None,
    ) -> None:
        self._outcome = Outcome(problem, settings, solution, None if fits is None else fits.ravel())
        self._solution = solution
        self.model: Model = problem.model
        self.names: tuple[str, ...] = problem.model.names
        self.shape: tuple[int, ...] = problem.data.layout.batch if fits is None else fits.shape
        self.groups = groups

    def _shaped(self, values: np.ndarray, dtype: Any = None) -> Any:
        """`(fits, ...)` in the batch's shape, and in the precision that was asked for."""
        if dtype is None and self._outcome.settings.single_precision:
            dtype = np.complex64 if values.dtype.kind == "c" else np.float32
        with np.errstate(over="ignore"):
            return np.asarray(values, dtype).reshape(self.shape + values.shape[1:])[()]

    def _by_name(self, values: dict[str, np.ndarray], dtype: Any = None) -> dict[str, Any]:
        return {name: self._shaped(values[name], dtype) for name in self.names}

    @cached_property
    def params(self) -> dict[str, Any]:
        """The fitted values by name."""
        return self._by_name(self._outcome.values())

    @cached_property
    def stderr(self) -> dict[str, Any]:
        """Standard errors by name: infinite where the data do not determine one, 0 if fixed."""
        return self._by_name(derived.standard_errors(self._outcome))

    @cached_property
    def at_bound(self) -> dict[str, Any]:
        """By name, whether a parameter ended on one of its bounds."""
        return self._by_name(self._outcome.at_bound(), bool)

    @property
    def popt(self) -> Any:
        """The parameters as one array, `(..., n_params)`, in the order of `names`."""
        values = self._outcome.values()
        return self._shaped(np.stack([values[name] for name in self.names], axis=-1))

    @cached_property
    def cov(self) -> Any:
        """The covariance of `popt`, `(..., n_params, n_params)`."""
        return self._shaped(derived.covariance(self._outcome))

    @property
    def rss(self) -> Any:
        """The sum of squared residuals, unweighted, over the points used."""
        return self._shaped(self._solution.rss)

    @property
    def mse(self) -> Any:
        """`rss / n_points`."""
        return self._shaped(_ratio(self._solution.rss, self._solution.n_points))

    @property
    def rmse(self) -> Any:
        """`sqrt(rss / n_points)`."""
        return np.sqrt(self.mse)

    @property
    def mae(self) -> Any:
        """The mean absolute residual."""
        return self._shaped(_ratio(self._solution.absolute, self._solution.n_points))

    @property
    def r2(self) -> Any:
        """The explained share of y's variance. For constant y: 1 if fitted exactly, else 0."""
        rss, tss = self._solution.rss, self._solution.tss
        constant = (tss == 0) & ~np.isnan(rss)
        return self._shaped(np.where(constant, rss == 0, 1 - _ratio(rss, tss)))

    @property
    def chi2(self) -> Any:
        """The sum of squared residuals, each divided by its `sigma` first."""
        return self._shaped(self._solution.chi2)

    @property
    def reduced_chi2(self) -> Any:
        """`chi2 / dof`. In a global fit, both are those of the whole batch."""
        problem = self._outcome.problem
        if self._outcome.is_global and problem.loss == "squared" and not problem.absolute_sigma:
            return self._shaped(self._solution.variance)
        return self._shaped(_ratio(self._solution.chi2, self._outcome.own_dof()))

    @property
    def cost(self) -> Any:
        """The loss that was minimised: `chi2`, the Poisson deviance, or the robust sum."""
        return self._shaped(self._solution.cost)

    @property
    def scale(self) -> Any:
        """The scale that a robust loss used; NaN for the other losses."""
        return self._shaped(self._solution.scale)

    @property
    def aic(self) -> Any:
        """Akaike's criterion: `n log(chi2 / n) + 2p`, or `cost + 2p` if the noise is known."""
        return self._shaped(self._outcome.misfit() + 2 * self._solution.n_free)

    @property
    def bic(self) -> Any:
        """The Bayesian criterion: as `aic`, with `p log n` in place of `2p`."""
        penalty = self._solution.n_free * np.log(np.maximum(self._solution.n_points, 1))
        return self._shaped(self._outcome.misfit() + penalty)

    @property
    def n_points(self) -> Any:
        """How many points were used. A complex point counts as two."""
        return self._shaped(self._solution.n_points, int)

    @property
    def dof(self) -> Any:
        """Points used, less the parameters that they determine."""
        solution = self._solution
        faulty = solution.status >= Status.NOT_FINITE
        dof = np.where(faulty, solution.n_points - solution.n_free, solution.dof)
        return self._shaped(dof, int)

    @property
    def n_steps(self) -> Any:
        """How many steps were tried from the start that gave the result."""
        return self._shaped(self._solution.steps, int)

    @property
    def status(self) -> Any:
        """A `Status`, or for a batch an array of their codes that compares equal to them."""
        codes = self._shaped(self._solution.status, np.int8)
        return codes if self.shape else Status(codes)

    @property
    def success(self) -> Any:
        """Whether the status is `CONVERGED`."""
        return self.status == Status.CONVERGED

    @property
    def message(self) -> Any:
        """The cause of the status, and the remedy."""
        if not self.shape:
            return report.message(self)
        return np.array([status.message for status in Status], object)[self.status]

    def predict(self, x: Any) -> Any:
        """The fitted model at `x`, which all fits share or which has one row for each."""
        return self._shaped_like_y(curves.predict(self._outcome, x, self.shape))

    def residuals(self) -> Any:
        """`y - model` in the shape of y, with NaN at the points that were not used.

        For the groups of a table it is flat, in the order of the table's rows.
        """
        values = residuals.residuals(self._outcome)
        return self._shaped_like_y(values) if self._outcome.problem.data.lengths is None else values

    def _shaped_like_y(self, values: np.ndarray) -> Any:
        layout, shaped = self._outcome.problem.data.layout, self._shaped(values)
        is_whole = self._outcome.fits is None and shaped.ndim == len(layout.shape)
        return layout.restore(shaped) if is_whole else shaped

    def data(self) -> curves.Measurements:
        """A single fit's `x`, `y` and `sigma`, and their labels. Unused points of y are NaN."""
        self._require_single("data()")
        return curves.measurements(self._outcome)

    def path(self) -> dict[str, np.ndarray]:
        """By name, the values that a single fit went through from `p0`, found by a replay."""
        self._require_single("path()")
        return curves.path(self._outcome)

    def conf_int(
        self, level: float = 0.95, method: str = "wald", *, resamples: int = 999, seed: int = 0
    ) -> dict[str, tuple[Any, Any]]:
        """Confidence intervals as `(low, high)` by name. An end left open is infinite.

        Args:
            method: "wald" (Student's t times the standard error), "profile" or "bootstrap".
            resamples, seed: of the bootstrap.
        """
        low, high = intervals.intervals(self._outcome, level, method, resamples, seed)
        return {name: (self._shaped(low[name]), self._shaped(high[name])) for name in self.names}

    def band(
        self, x: Any, level: float = 0.95, kind: str = "confidence", *, sigma: Any = None
    ) -> tuple[Any, Any]:
        """`(low, high)` at `x`: for the true curve, or with `kind="prediction"` for a new point.

        A prediction band of a weighted fit needs the `sigma` of the new points.
        """
        low, high = curves.band(self._outcome, x, self.shape, level, kind, sigma)
        return self._shaped_like_y(low), self._shaped_like_y(high)

    def derive(self, quantity: str | Callable[..., Any]) -> tuple[Any, Any]:
        """`(value, stderr)` of a formula or function of the parameters, such as `"2.3548*w"`.

        A function takes the parameters that it needs by name. A formula may also use the model's
        own derived quantities, such as `"fwhm"`.
        """
        value, stderr = derived.derive(self._outcome, quantity)
        return self._shaped(value), self._shaped(stderr)

    def on_device(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """`(params, stderr)` of the free parameters as float64 JAX arrays.

        After a plain fit of a y that is on an accelerator, they have never left it.
        """
        solution, parameters = self._solution, self._outcome.problem.parameters
        with jax.enable_x64(True):
            if isinstance(solution, DeviceSolution):
                table = solution.on_device
            else:
                table = jax.numpy.asarray(solution.table)
            view = Solution(table, solution.n_params, solution.n_free)
            params = [view.params[index].reshape(self.shape) for index in parameters.free]
            stderr = [row.reshape(self.shape) for row in view.stderr]
        names = parameters.free_names
        return dict(zip(names, params, strict=True)), dict(zip(names, stderr, strict=True))

    def summary(self) -> str:
        """A readable report, with warnings where the result deserves doubt."""
        return report.summary(self)

    def to_dataframe(self) -> "pd.DataFrame":
        """One row for each fit: each parameter and its `_stderr`, then metrics and the status."""
        return report.table(self)

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """Draw a single fit with its residuals, or a batch's parameters. Returns the axes."""
        from jaxfit import plot

        return plot.fit(self, ax=ax, **options)

    def _require_single(self, what: str) -> None:
        if self.shape:
            raise ValueError(
                f"{what} is for a single fit, and this batch has shape {self.shape}; index it first"
            )

    def __getitem__(self, key: Any) -> "Fit":
        parts = key if isinstance(key, tuple) else (key,)
        if self.groups is not None and self.shape and (len(parts) > 1 or isinstance(key, str)):
            key = self.groups.get_loc(key)
        elif not self.shape or isinstance(key, str):
            raise TypeError(
                f"indexing picks fits of a batch; for a parameter, use .params[{key!r}]"
            )
        chosen = np.asarray(np.ravel_multi_index(picked(self.shape, key), self.shape))
        problem, settings, solution, fits = self._outcome
        fits = chosen if fits is None else np.asarray(fits[chosen])
        groups = None if self.groups is None else self.groups[chosen.ravel()]
        return Fit(problem, settings, solution.take(chosen.ravel()), fits, groups)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a single fit has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Fit"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return math.prod(self.shape) > 0

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.summary())}</pre>"


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(len(above), np.nan), where=below > 0)
