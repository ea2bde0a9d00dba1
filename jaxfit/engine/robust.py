"""Robust losses: their scale, the approach to the absolute error, and errors that are valid."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtri

from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.evaluate import weighted_residuals
from jaxfit.status import Status

Solver = Callable[[Batch, Settings], Solution]

# In standard deviations of the noise: each keeps 95% of the efficiency of squares on normal noise.
TUNING = {"huber": 1.345, "soft_l1": 1.287, "cauchy": 2.385, "absolute": 1.0}


def minimize(batch: Batch, settings: Settings, solve: Solver) -> Solution:
    """The robust optimum. Unless the scale is given, it is re-estimated until it settles."""
    if batch.loss == "absolute":
        return _least_absolute(batch, settings, solve)
    if batch.scale is not None:
        return solve(batch, settings)
    solution, active = Solution.empty(batch), np.arange(len(batch))
    solution.steps[:] = 0
    rest = batch.replace(scale=estimate_scale(batch, batch.clipped(batch.params)))
    for _ in range(60):
        found = solve(rest, settings)
        found.steps[:] += solution.steps[active]
        solution.put(active, found)
        scale = estimate_scale(rest, found.params)
        unsettled = np.abs(scale / rest.scale - 1) > max(3 * settings.tol, 1e-9)
        unsettled = np.flatnonzero(unsettled & (found.status < Status.NOT_FINITE))
        if not len(unsettled):
            break
        active = active[unsettled]
        rest = rest.replace(params=found.params, scale=scale).take(unsettled)
    return solution


def estimate_scale(batch: Batch, params: np.ndarray) -> np.ndarray:
    """The loss's tuning constant times the noise that the median absolute residual implies."""
    sizes = np.sort(np.abs(weighted_residuals(batch, params)), axis=1)
    count = (sizes == sizes).sum(1)
    # A model can pass through as many points as it has parameters, so those say nothing.
    median = _at(sizes, np.maximum((count - 1) / 2, np.minimum(len(batch.free), count - 1)))
    with np.errstate(all="ignore"):
        y = batch.used_y() if batch.sigma is None else batch.used_y() / batch.sigma
        floor = 1e-12 * np.nansum(np.abs(y), 1) / count
        # Of a few distinct levels one can be matched exactly, yet the noise is their spacing.
        coarse = np.flatnonzero(2 * median * count < np.nansum(sizes, 1))
        steps = np.diff(np.sort(y[coarse], axis=1), axis=1)
        spacing = steps.min(1, where=steps > 0, initial=np.inf)
        few_levels = 2 * (steps > 0).sum(1) < count[coarse]
        tied = few_levels & (spacing < np.inf) & (batch.loss != "absolute")
        floor[coarse[tied]] = spacing[tied] / 2
    scale = TUNING[batch.loss] * np.maximum(median / ndtri(0.75), floor)
    return np.where((scale > 0) & (scale < np.inf), scale, 1.0)


def _least_absolute(batch: Batch, settings: Settings, solve: Solver) -> Solution:
    """Soft L1 at ever smaller scales, which ends as close to the corner as `tol` asks."""
    rest = batch.replace(scale=estimate_scale(batch, batch.clipped(batch.params)))
    solution = solve(rest, settings._replace(tol=0.1))
    noise, steps = estimate_scale(batch, solution.params), solution.steps
    last = max(settings.tol / (10 * batch.n_points**0.5), 1e-8, 1e-10 * batch.n_points)
    for share in np.geomspace(0.2, last, 1 + int(np.log(0.2 / last) / np.log(8))):
        rest = batch.replace(params=solution.reached(batch.params), scale=noise * share)
        tol = max(settings.tol, 1e-5) if share == last else 0.03
        solution = solve(rest, settings._replace(tol=tol))
        steps = steps + solution.steps
    solution.steps[:], solution.scale[:] = steps, np.nan
    cost = np.nansum(np.abs(weighted_residuals(batch, solution.params)), 1)
    solution.cost[:] = np.where(np.isnan(solution.cost), np.nan, cost)
    return solution


def set_errors(batch: Batch, solution: Solution, unit: Solution) -> None:
    """Scale `unit`, which holds (J'J)^-1 at the solution, to the covariance of the robust fit."""
    factor, size = np.empty(len(batch)), max(1, (1 << 16) // batch.n_points)
    for first in range(0, len(batch), size):  # in pieces that stay in the cache
        fits = slice(first, first + size)
        part = solution.take(fits)
        residuals = weighted_residuals(batch.take(fits), part.params)
        factor[fits], part.variance[:] = error_factors(batch.loss, residuals, part.scale, part.dof)
    with np.errstate(invalid="ignore"):
        solution.stderr[:] = np.where(np.isinf(unit.stderr), np.inf, unit.stderr * np.sqrt(factor))
    solution.pairs[:] = unit.pairs
    loose = (solution.status == Status.CONVERGED) & np.isinf(unit.stderr).any(0)
    solution.status[loose] = Status.UNDETERMINED


def error_factors(
    loss: str, residuals: np.ndarray, scale: np.ndarray, dof: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What multiplies (J'J)^-1, and the rise in cost at one standard error."""
    count = (residuals == residuals).sum(1)
    with np.errstate(all="ignore"):
        if loss == "absolute":
            sparsity = np.where(dof > 1, _sparsity(residuals, count, dof), np.inf)
            return sparsity**2 / 4, sparsity / 4
        # Huber (1981), section 7.6, with psi the derivative of half the cost.
        unused = residuals != residuals
        residuals = np.where(unused, 0, residuals)
        t = (residuals / scale[:, None]) ** 2
        if loss == "huber":
            squares, slope = np.minimum(t, 1), (t <= 1).astype(float)
        else:
            inverse = 1 / (1 + t)
            squares = t * inverse * (1 if loss == "soft_l1" else inverse)
            slope = inverse * (np.sqrt(inverse) if loss == "soft_l1" else (1 - t) * inverse)
        slope[unused] = 0
        mean = slope.sum(1) / count
        spread = np.einsum("fn,fn->f", slope, slope) / count - mean**2
        correction = 1 + (count - dof) / count * spread / mean**2
        factor = correction**2 * squares.sum(1) * scale**2 / dof / mean**2
        usable = (dof > 0) & (mean > 0)
        return np.where(usable, factor, np.inf), np.where(usable, factor * mean, np.inf)


def _sparsity(residuals: np.ndarray, count: np.ndarray, dof: np.ndarray) -> np.ndarray:
    """One over the density of the noise at its median, from a quantile on either side.

    The bandwidth is Hall and Sheather's (1988). Residuals that the fit sets to zero are skipped.
    """
    rank = np.argsort(np.argsort(np.abs(residuals), axis=1), axis=1)
    ordered = np.sort(np.where(rank < (count - dof)[:, None], np.nan, residuals), axis=1)
    half = np.minimum((ndtri(0.975) ** 2 * 1.5 / (2 * np.pi) / dof) ** (1 / 3), 0.4)
    low = _at(ordered, np.clip((0.5 - half) * (dof + 1) - 1, 0, dof - 1))
    high = _at(ordered, np.clip((0.5 + half) * (dof + 1) - 1, 0, dof - 1))
    return (high - low) / (2 * half)


def _at(ordered: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Each row's value at a fractional index."""
    places = np.clip(np.nan_to_num(places), 0, ordered.shape[1] - 1)
    rows = np.arange(len(ordered))
    below = ordered[rows, np.floor(places).astype(int)]
    above = ordered[rows, np.ceil(places).astype(int)]
    with np.errstate(invalid="ignore"):
        return below + places % 1 * (above - below)
