"""Profile intervals: where the cost, minimised over the other parameters, has risen enough.

The rise is sqrt((cost - least cost) / variance) / width, so an end lies where it is 1. It is nearly
linear in the distance from the optimum, so secant steps find that place quickly.
"""

from dataclasses import dataclass

import numpy as np

from jaxfit.engine import pipeline
from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.results.derived import finite_or_zero
from jaxfit.status import Status

_MAX_TRIALS = 80
_FAR = 1e8  # standard errors, beyond which an end counts as open


@dataclass
class _Search:
    """The searches for some ends, one on each place of the last axis. Distances are positive."""

    end: np.ndarray  # its place among all the ends
    fit: np.ndarray
    index: np.ndarray  # of the parameter that is held
    sign: np.ndarray  # -1 for a lower end
    centre: np.ndarray  # its value at the optimum
    limit: np.ndarray  # its bound on this side
    unit: np.ndarray  # its standard error, or failing that its size
    width: np.ndarray  # of a Wald interval, in standard errors
    distance: np.ndarray  # of the next trial
    inner: np.ndarray  # the farthest distance that is known to be inside
    inner_rise: np.ndarray
    outer: np.ndarray  # the nearest that is known to be outside
    outer_rise: np.ndarray
    anchor: np.ndarray  # (P, ends): the parameters at `inner`
    follow: np.ndarray  # (P, ends): how they move from there, per unit of distance

    @property
    def room(self) -> np.ndarray:
        return np.abs(self.limit - self.centre)

    def take(self, chosen: np.ndarray) -> "_Search":
        return _Search(**{name: array[..., chosen] for name, array in vars(self).items()})


@np.errstate(all="ignore")
def profile(batch: Batch, settings: Settings, found: Solution, width: np.ndarray) -> np.ndarray:
    """`(2, p, fits)`: both ends for each free parameter. `width` is the quantile of each fit."""
    search = _begin(batch, found, width)
    exact = np.tile(found.stderr.ravel() == 0, 2)
    ends = np.where(exact, search.centre, search.limit)  # an end that is not found stays open
    variance = found.variance[search.fit]
    search = search.take((search.distance > 0) & (variance > 0) & np.isfinite(variance))

    for trial in range(_MAX_TRIALS):
        if not len(search.end):
            break
        here = search.distance
        rise, params = _refit(batch, settings, found, search)
        slope = (rise - search.inner_rise) / (here - search.inner)
        secant = np.where(slope > 0, here + (1 - rise) / slope, np.inf)
        _narrow(search, rise, params)

        met = np.abs(rise - 1) < 1e-3
        closed = met | (search.outer - search.inner < 1e-6 * search.inner)
        answer = np.minimum(np.where(met & (slope > 0), secant, here), search.room)
        ends[search.end[closed]] = (search.centre + search.sign * answer)[closed]
        left_open = (rise < 1) & ((here >= search.room) | (here > _FAR * search.unit))

        search.distance = _next_distance(search, secant, bisect=trial % 3 == 2)
        search = search.take(~(closed | left_open))
    return ends.reshape(2, found.n_free, len(found))


def _begin(batch: Batch, found: Solution, width: np.ndarray) -> _Search:
    """A search for every end. Its first trial is the Wald end, along the covariance's tangent."""
    free = np.array(batch.free)
    side, place, fit = np.indices((2, found.n_free, len(found))).reshape(3, -1)
    sign, index, count = 2.0 * side - 1, free[place], len(fit)
    centre, error = found.params[index, fit], found.stderr[place, fit]
    unit = np.where(np.isfinite(error), error, np.abs(centre) + (centre == 0))
    limit = batch.open_bounds()[side, index, fit]
    follow = np.zeros((len(found.params), count))
    follow[free] = finite_or_zero(sign * found.covariance()[fit, place].T / error**2)
    return _Search(
        end=np.arange(count),
        fit=fit,
        index=index,
        sign=sign,
        centre=centre,
        limit=limit,
        unit=unit,
        width=width[fit],
        distance=np.minimum(width[fit] * unit, np.abs(limit - centre)),
        inner=np.zeros(count),
        inner_rise=np.zeros(count),
        outer=np.full(count, np.inf),
        outer_rise=np.full(count, np.inf),
        anchor=found.params[:, fit],
        follow=follow,
    )


def _refit(
    batch: Batch, settings: Settings, found: Solution, search: _Search
) -> tuple[np.ndarray, np.ndarray]:
    """The rise, and the parameters `(P, ends)`, with each search's own held at its distance."""

    def rise(result: Solution) -> np.ndarray:
        excess = np.maximum(result.cost - found.cost[search.fit], 0)
        ratio = np.sqrt(excess / found.variance[search.fit]) / search.width
        return np.where(np.isnan(ratio), np.inf, ratio)

    at_limit = search.distance >= search.room
    held = np.where(at_limit, search.limit, search.centre + search.sign * search.distance)
    trial = batch.take(search.fit)
    trial.params = search.anchor + search.follow * (search.distance - search.inner)
    trial.bounds = trial.open_bounds()
    trial.bounds[:, search.index, np.arange(len(trial))] = held
    result = pipeline.minimize(trial, settings)
    # The tangent can overshoot into another valley; the last point inside is the safe start.
    doubtful = np.flatnonzero((rise(result) >= 1.5) | (result.status != Status.CONVERGED))
    if len(doubtful):
        retry = trial.take(doubtful).replace(params=search.anchor[:, doubtful])
        result.keep_better(doubtful, pipeline.minimize(retry, settings))
    return rise(result), result.params


def _narrow(search: _Search, rise: np.ndarray, params: np.ndarray) -> None:
    """Make the latest trial the inner or the outer side of the bracket."""
    inside, here = rise < 1, search.distance
    chord = finite_or_zero((params - search.anchor) / (here - search.inner))
    search.follow = np.where(inside, chord, search.follow)
    search.anchor = np.where(inside, params, search.anchor)
    search.inner = np.where(inside, here, search.inner)
    search.inner_rise = np.where(inside, rise, search.inner_rise)
    search.outer = np.where(inside, search.outer, here)
    search.outer_rise = np.where(inside, search.outer_rise, rise)


def _next_distance(search: _Search, secant: np.ndarray, bisect: bool) -> np.ndarray:
    """Onward by the secant until an end is bracketed; then false position, which can stall."""
    low, high = search.inner, search.outer
    between = low + (1 - search.inner_rise) * (high - low) / (search.outer_rise - search.inner_rise)
    between = np.where(bisect | ~(between > low), (low + high) / 2, between)
    onward = np.minimum(secant, 4 * search.distance)
    return np.minimum(np.where(np.isfinite(high), between, onward), search.room)
