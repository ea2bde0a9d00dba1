"""What a fit leaves of its data: the residuals, and whether they look like noise."""

import contextlib

import numpy as np

from jaxfit.engine.batch import Batch, Selection
from jaxfit.engine.evaluate import predictions
from jaxfit.results.derived import finite_or_zero
from jaxfit.results.outcome import Outcome

_MAX_POINTS = 1 << 22  # that are searched for a pattern


def checked_residuals(outcome: Outcome, block: Selection, batch: Batch) -> np.ndarray:
    """`(fits, points)` of a block and its batch.

    Large data are not copied at the fit, so this checks that they still give the fit's `rss`.
    """
    solution, y = outcome.solution.take(block), batch.used_y()
    eps = 1e-7 if outcome.settings.single_precision else batch.curve.resolution
    with np.errstate(all="ignore"):
        values = y - predictions(batch, solution.params)[0]
        change = np.abs(np.sqrt(np.nansum(values**2, 1)) - np.sqrt(solution.rss))
        slack = 1e3 * eps * np.sqrt(np.nansum(y**2, 1)) + eps**0.5 * np.sqrt(solution.rss)
        suspects = np.flatnonzero(change > slack)
        if len(suspects):  # terms that cancel, as with x far from zero, round at their own size
            params = solution.params[:, suspects]
            slopes = finite_or_zero(predictions(batch.take(suspects), params, batch.free)[1:])
            terms = np.abs(params[list(batch.free)]) * np.linalg.norm(slopes, axis=2)
            slack[suspects] += 32 * eps * terms.sum(0)
    if (change > slack).any():
        raise ValueError(
            "the data have been overwritten since the fit, so its residuals are lost; fit a copy "
            "if the array is to be reused"
        )
    values[np.isnan(solution.cost)] = np.nan
    return values


def residuals(outcome: Outcome) -> np.ndarray:
    """`(fits, *points)`; of ragged groups, flat and in the order of the table's rows."""
    data = outcome.problem.data
    if data.lengths is not None:
        return _in_table_order(outcome, data.lengths)
    values = np.empty((len(outcome.solution), *data.parts, *data.layout.points))
    for block, batch in outcome.batches():
        values[block] = checked_residuals(outcome, block, batch).reshape(-1, *values.shape[1:])
    return data.joined(values)


def _in_table_order(outcome: Outcome, lengths: np.ndarray) -> np.ndarray:
    data, starts = outcome.problem.data, np.cumsum(lengths) - lengths
    places, values = [np.zeros(0, int)], [np.zeros(0)]
    for block, batch in outcome.batches():
        groups = outcome.select(block)
        padded = checked_residuals(outcome, block, batch)
        padded = data.joined(padded.reshape(len(batch), *data.parts, -1))
        fit, point = np.nonzero(np.arange(padded.shape[1]) < lengths[groups, None])
        places.append(starts[groups][fit] + point)
        values.append(padded[fit, point])
    rows = np.concatenate(places)
    if data.order is not None:
        rows = data.order[rows]
    return np.concatenate(values)[np.argsort(rows, kind="stable")]


def patterned(outcome: Outcome) -> np.ndarray:
    """`(fits,)`: whether neighbouring residuals agree far more than noise would (Durbin-Watson)."""
    flags = np.zeros(len(outcome.solution), bool)
    if outcome.solution.n_points.sum() > _MAX_POINTS:
        return flags
    # Data that are gone or overwritten cannot be looked at, but the rest of the summary stands.
    with contextlib.suppress(ValueError), np.errstate(all="ignore"):
        for block, batch in outcome.batches():
            solution, values = (
                outcome.solution.take(block),
                checked_residuals(outcome, block, batch),
            )
            values /= 1 if batch.sigma is None else batch.sigma
            along_x = len(batch.x) == 1 and not outcome.problem.data.is_complex
            keys = np.where(np.isnan(values), np.inf, batch.x[0] if along_x else 0.0)
            values = np.take_along_axis(values, np.argsort(keys, axis=1, kind="stable"), 1)
            agreement = 1 - np.nansum(np.diff(values) ** 2, 1) / (2 * np.nansum(values**2, 1))
            threshold = np.clip(3.8 / np.sqrt(solution.n_points), 0.2, 0.75)
            above_rounding = (solution.rss > 1e-20 * solution.tss) & (solution.tss > 0)
            flags[block] = (agreement > threshold) & (solution.n_points >= 16) & above_rounding
    return flags
