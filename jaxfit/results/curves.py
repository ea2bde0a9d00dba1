"""A fit along x: predictions, bands and the data behind them."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from jaxfit.engine import pipeline
from jaxfit.engine.batch import Solution
from jaxfit.engine.evaluate import evaluate
from jaxfit.inputs.data import read_predictor
from jaxfit.inputs.problem import Problem, engine_arrays
from jaxfit.inputs.rows import Layout
from jaxfit.model.trace import Predictors, Traced
from jaxfit.results.derived import finite_or_zero, spread
from jaxfit.results.outcome import Outcome
from jaxfit.results.residuals import checked_residuals

_BLOCK_VALUES = 1 << 21


class Measurements(NamedTuple):
    """The data of a single fit."""

    x: Any  # as the model takes it
    y: np.ndarray
    sigma: np.ndarray | None
    x_labels: tuple[str, ...]
    y_label: str


def predict(outcome: Outcome, x: Any, batch: tuple[int, ...]) -> np.ndarray:
    """`(fits, *points)`."""
    return outcome.problem.data.joined(_at_new_x(outcome, x, batch, with_errors=False)[0])


def band(
    outcome: Outcome, x: Any, batch: tuple[int, ...], level: float, kind: str, sigma: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The lower and the upper limit, each `(fits, *points)`."""
    if kind not in ("confidence", "prediction"):
        raise ValueError(f"kind must be 'confidence' or 'prediction', not {kind!r}")
    problem, solution, width = outcome.problem, outcome.solution, outcome.quantile(level)
    values, errors = _at_new_x(outcome, x, batch, with_errors=True)
    column = (slice(None),) + (None,) * (values.ndim - 1)
    with np.errstate(all="ignore"):
        if kind == "prediction" and problem.loss == "poisson":
            return _count_band(values, errors, level)
        if kind == "prediction":
            is_squared = problem.loss == "squared"
            variance = solution.variance if is_squared else solution.chi2 / outcome.own_dof()
            sigma = _new_sigma(outcome, sigma, batch, values.shape)
            errors = np.sqrt(errors**2 + variance[column] * sigma**2)
        half = np.where(errors == 0, 0, width[column] * errors)
    return problem.data.joined(values - half), problem.data.joined(values + half)


def _count_band(
    values: np.ndarray, errors: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Counts about a mean that is itself uncertain follow a negative binomial."""
    from scipy.stats import nbinom

    mean = np.maximum(values, 1e-12)
    doubt = np.maximum(errors**2, 1e-9 * np.abs(values) + 1e-21)
    low, high = nbinom.interval(level, mean**2 / doubt, mean / (mean + doubt))
    return np.where(np.isinf(errors), 0, low), np.where(np.isinf(errors), np.inf, high)


def _new_sigma(outcome: Outcome, sigma: Any, batch: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    data = outcome.problem.data
    if sigma is None:
        if data.sigma is None:
            return 1.0
        if not data.own_sigma and np.ptp(data.sigma) == 0:
            return data.sigma[0]
        raise ValueError(
            "the fit is weighted, so a prediction band needs the sigma of the new points; pass "
            "sigma="
        )
    try:
        return np.broadcast_to(sigma, batch + shape[1:]).reshape(shape)
    except ValueError:
        raise ValueError(
            f"sigma has shape {np.shape(sigma)}; give one value, or one for each new point"
        ) from None


def _at_new_x(outcome: Outcome, x: Any, batch: tuple[int, ...], with_errors: bool) -> np.ndarray:
    """`(1 or 2, fits, *points)`: the model, and perhaps its standard error."""
    problem, solution = outcome.problem, outcome.solution
    predictors, own_x = _read_new_x(outcome, x, batch)
    traced = _as_fitted(outcome, predictors)
    size, free = math.prod(traced.shape), problem.parameters.free * with_errors
    out = np.empty((1 + with_errors, len(solution), size))
    step = max(1, _BLOCK_VALUES // max(size * (1 + len(free)), 1))
    for first in range(0, len(solution) if size else 0, step):
        fits = slice(first, min(first + step, len(solution)))
        own_rows = [None if rows is None else rows[fits] for rows in own_x]
        arrays = engine_arrays(traced, predictors, traced.shape, own_rows)
        rows = evaluate(traced.curve, traced.numbers, arrays, solution.params[:, fits], size, free)
        out[0, fits] = rows[0]
        if with_errors:
            slopes = finite_or_zero(np.moveaxis(rows[1:], 0, -1))
            out[1, fits] = spread(slopes, solution.take(fits).covariance())
    out[:, np.isnan(solution.cost)] = np.nan
    return out.reshape(*out.shape[:2], *traced.shape)


def _read_new_x(outcome: Outcome, x: Any, batch: tuple[int, ...]) -> tuple[Predictors, Any]:
    """The predictors, and the rows of those that differ by fit."""
    old_x = outcome.problem.data.x
    is_sequence = isinstance(x, tuple | list | np.ndarray) and np.iterable(x)
    given = [np.asarray(each) for each in (x if old_x.is_tuple and is_sequence else (x,))]
    if len(given) != len(old_x.arrays):
        raise ValueError(
            f"the model takes {len(old_x.arrays)} predictors; give x as a tuple of that many"
        )
    layout = _new_layout(outcome, max((each.shape for each in given), key=len), batch)
    arrays, own_x = zip(*(read_predictor(each, "x", layout) for each in given), strict=True)
    return Predictors(arrays, tuple(rows is not None for rows in own_x), old_x.is_tuple), own_x


def _new_layout(outcome: Outcome, shape: tuple[int, ...], batch: tuple[int, ...]) -> Layout:
    """A new x has a row for each fit if it is laid out like y; otherwise it is all points."""
    data = outcome.problem.data
    rank = len(data.layout.axes)
    may_be_own = any(data.x.own) or data.x.arrays[0].ndim == rank
    if batch and may_be_own and len(shape) == len(batch) + rank:
        axes = data.layout.axes if outcome.fits is None else tuple(range(len(batch), len(shape)))
        layout = Layout.of(shape, axes)
        if layout.batch == batch:
            return layout
    return Layout.of(shape, tuple(range(len(shape))))


def _as_fitted(outcome: Outcome, x: Predictors) -> Traced:
    """The model on a new x, as it was during the fit even if what it captures has changed since."""
    problem = outcome.problem
    old_x = problem.longest_x()
    fitted = problem.traced(old_x)
    if fitted.host or fitted.same_as(problem.fresh_trace(old_x)):
        return _retraced(problem, x, old_x, fitted)
    if fitted.curve.pointwise and fitted.takes_x and not fitted.captured:
        shape = problem.data.parts + np.broadcast_shapes(*(a.shape for a in x.arrays))
        return fitted._replace(curve=dataclasses.replace(fitted.curve, own=x.own), shape=shape)
    if x.own == old_x.own and all(map(np.array_equal, x.arrays, old_x.arrays)):
        return fitted
    raise ValueError(
        "a value that the model reads has changed since the fit; restore it, or fit again"
    )


def _retraced(problem: Problem, x: Predictors, old_x: Predictors, fitted: Traced) -> Traced:
    """The model on a new x. If it gave one value for each point of the old x, it must still."""
    parts = 1 + problem.data.is_complex
    old_count, count = _count_points(old_x), _count_points(x)
    if count is None or old_count != math.prod(fitted.shape) // parts:
        return problem.trace_on(x, None)
    mismatch = ValueError(
        f"the model does not give one value for each point of the new x, of shape "
        f"{x.arrays[0].shape}: it reads an array that belongs to the {old_count} fitted points. "
        "Predict at those, or pass that array as a predictor, as in x=(x, array)"
    )
    try:
        traced = problem.trace_on(x, None)
    except (TypeError, ValueError) as error:
        if count != old_count and "broadcast" in str(error):
            raise mismatch from error
        raise
    # Fewer values can be right: the model need not read every predictor.
    size = math.prod(traced.shape) // parts
    if size > count or (size < count and size == old_count):
        raise mismatch
    return traced


def _count_points(x: Predictors) -> int | None:
    """How many points the predictors span together; None if they do not broadcast."""
    try:
        return math.prod(np.broadcast_shapes(*(a.shape for a in x.arrays)))
    except ValueError:
        return None


def measurements(outcome: Outcome) -> Measurements:
    data, batch = outcome.problem.data, outcome.batch(slice(0, 1))
    checked_residuals(outcome, slice(0, 1), batch)
    points = data.layout.points if data.lengths is None else (-1,)
    fits = outcome.select(slice(0, 1))
    x = [
        np.array(array if rows is None else np.reshape(rows[fits], points), float)
        for array, rows in zip(data.x.arrays, data.own_x, strict=True)
    ]
    y = data.joined(batch.used_y().reshape(1, *data.parts, *points))[0]
    sigma = batch.sigma
    if sigma is not None:
        sigma = np.array(sigma, float).ravel()[: y.size].reshape(y.shape)
    return Measurements(data.x.pack(x), y, sigma, data.x_labels, data.y_label)


def path(outcome: Outcome) -> dict[str, np.ndarray]:
    """The solvers are deterministic, so the point after k steps is the result of a k-step fit."""
    start = outcome.problem.batch(outcome.select(slice(0, 1)))
    if pipeline.needs_search(start) or outcome.is_global or start.loss == "absolute":
        raise ValueError(
            "a path needs a complete p0, no shared parameters and a smooth loss; fit again with "
            "those"
        )
    start = start.replace(scale=outcome.batch(slice(0, 1)).scale)
    steps = int(outcome.solution.steps[0])
    spaced = np.geomspace(1, max(steps, 1), 100).astype(int) - 1
    counts = np.union1d(np.arange(min(steps, 300)), spaced)  # a long path is thinned
    settings = outcome.settings._replace(n_fits=1)
    points = [
        pipeline.minimize(start, settings._replace(max_steps=int(count))).params for count in counts
    ]
    visited = np.concatenate([*points, outcome.solution.params], axis=1)
    visited = visited[:, np.append(True, (np.diff(visited) != 0).any(0))]
    head = np.zeros((Solution.HEAD, visited.shape[1]))
    solution = Solution(np.concatenate([head, visited]), len(visited), 0)
    values = outcome._replace(solution=solution).values()
    return {name: values[name] for name in outcome.problem.model.names}
