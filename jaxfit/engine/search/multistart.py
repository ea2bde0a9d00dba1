"""Search each fit on its own: score many candidates, descend from the best, vary those, repeat."""

from typing import NamedTuple

import numpy as np

from jaxfit.engine import local, rounds
from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.evaluate import weighted_residuals
from jaxfit.engine.search.candidates import Candidates

_MAX_POINTS = 1024
_MAX_VALUES = 1 << 21  # of data, in one trial of candidates


class Effort(NamedTuple):
    candidates: int  # scored in each generation
    descents: int  # the best of those, which get some steps
    finalists: int  # the best of all, which are fitted to the end
    generations: int  # at most
    patience: int  # generations without a gain before giving up, for each pair of unknowns
    steps: int = 40  # of each descent


QUICK = Effort(256, 6, 1, 1, 0)
REPAIR = Effort(96, 4, 1, 12, 1, 12)
THOROUGH = Effort(2048, 32, 2, 24, 1)
EXHAUSTIVE = Effort(4096, 128, 6, 40, 2)


class Leaders(NamedTuple):
    """The best points so far, best first."""

    params: np.ndarray  # (P, fits, points)
    cost: np.ndarray  # (fits, points)


def search(
    batch: Batch,
    settings: Settings,
    effort: Effort,
    known: np.ndarray | None = None,
    best: Solution | None = None,
) -> Solution:
    """Fit with no start for `batch.missing`.

    Args:
        known: `(P, m)`, solutions of similar fits.
        best: the best solution so far, to vary from the outset and to keep if none is better.
    """
    if not batch.curve.traced:  # each evaluation is a Python call
        effort = Effort(
            max(effort.candidates // 16, 16),
            max(effort.descents // 16, 3),
            1,
            min(effort.generations, 4),
            1,
        )
    elif not batch.curve.pointwise:
        effort = effort._replace(
            candidates=max(effort.candidates // 4, 64), descents=max(effort.descents // 4, 4)
        )
    solution = Solution.empty(batch)
    size = max(1, _MAX_VALUES // (effort.candidates * min(batch.n_points, _MAX_POINTS)))
    for first in range(0, len(batch), size):
        fits = slice(first, first + size)
        group = batch.take(fits)
        start = None if best is None else best.take(fits).reached(group.params)
        leaders, gained = _evolve(_thinned(group, _MAX_POINTS), settings, effort, known, start)
        finalists = leaders.params[:, :, : effort.finalists]
        if best is None:
            solution.put(fits, _best_of(group, settings, finalists))
            continue
        solution.put(fits, best.take(fits))
        if len(ahead := np.flatnonzero(gained)):
            solution.keep_better(
                first + ahead, _best_of(group.take(ahead), settings, finalists[:, ahead])
            )
    return solution


def errors_at(batch: Batch, settings: Settings, params: np.ndarray) -> Solution:
    """The picture at `params`, by the kernel that the search has compiled."""
    there = batch.replace(params=batch.clipped(params), bounds=batch.open_bounds())
    return rounds.explore(there, settings, 0)


def best_start(batch: Batch, settings: Settings, known: np.ndarray) -> np.ndarray:
    """For each fit the best of the `known` solutions, with its linear parameters solved for."""
    params, missing = _copies(batch, known.shape[1]), list(batch.missing)
    params[missing] = known[missing, None]
    scored = _tried(batch, settings, params, batch.linear(batch.missing), 1)
    return np.take_along_axis(scored.params, scored.cost.argmin(1)[None, :, None], 2)[:, :, 0]


def arbitrary_costs(batch: Batch, settings: Settings, count: int) -> np.ndarray:
    """`(fits, count)`: the cost of random shapes, each with its linear parameters solved for."""
    linear, source = batch.linear(batch.missing), Candidates(batch)
    params = _copies(batch, count)
    for index in batch.missing:
        params[index] = 0 if index in linear else source.draw(index, count)
    return _tried(batch, settings, params, linear, 1).cost


def _copies(batch: Batch, count: int) -> np.ndarray:
    """`(P, fits, count)`: the batch's parameters, for `count` trials each."""
    return np.repeat(batch.params[:, :, None], count, axis=2)


def _evolve(
    batch: Batch,
    settings: Settings,
    effort: Effort,
    known: np.ndarray | None,
    start: np.ndarray | None,
) -> tuple[Leaders, np.ndarray]:
    """The leaders at the end, and which fits found something better than their `start`."""
    linear, unknown = batch.linear(batch.missing), batch.shaping
    source, count = Candidates(batch), effort.candidates if unknown else 1
    leaders = Leaders(np.array(batch.params)[:, :, None], np.full((len(batch), 1), np.inf))
    if start is not None:
        leaders = _tried(batch, settings, start[:, :, None], (), 0)
    active, calm = np.arange(len(batch)), np.zeros(len(batch), int)
    ever_gained = np.zeros(len(batch), bool)

    for generation in range(effort.generations if unknown else 1):
        varies = generation > 0 or start is not None
        if varies:
            source.heed(weighted_residuals(batch, leaders.params[:, :, 0]))
        params = _copies(batch, count)
        for index in unknown:
            params[index] = source.draw(index, count)
        if varies and unknown:
            params = _varied(leaders.params, params, unknown, source.random)
        if known is not None and unknown and not generation:
            params[unknown, :, : known.shape[1]] = known[unknown, None, :count]
        params[list(linear)] = 0
        group = batch.take(active)
        scored = _tried(group, settings, params[:, active], linear, 1)
        promising = _most_promising(scored, effort.descents)
        found = _tried(group, settings, promising, batch.free, effort.steps)

        before = leaders.cost[active, 0]
        leaders = _merged(leaders, found, active, effort.descents, source)
        gained = leaders.cost[active, 0] < before * (1 - 0.5 / batch.n_points)
        ever_gained[active] |= leaders.cost[active, 0] < before * (1 - 1e-3 / batch.n_points)
        calm[active] = np.where(gained, 0, calm[active] + 1)
        active = active[calm[active] < effort.patience * -(-len(unknown) // 2)]
        if not len(active):
            break
    return leaders, ever_gained


def _varied(
    leaders: np.ndarray, fresh: np.ndarray, unknown: list[int], random: np.random.Generator
) -> np.ndarray:
    """Leaders with a few neighbouring parameters drawn anew, which moves one peak of several."""
    count = fresh.shape[2]
    parents = leaders[:, :, np.minimum(random.geometric(0.3, count), leaders.shape[2]) - 1]
    first = random.integers(len(unknown), size=count)
    length = random.choice([1, 2, 2, 3, len(unknown)], count)
    for place, index in enumerate(unknown):
        redrawn = ((place - first) % len(unknown) < length) | ~np.isfinite(parents[index])
        fresh[index] = np.where(redrawn, fresh[index], parents[index])
    return fresh


def _tried(
    batch: Batch, settings: Settings, params: np.ndarray, moving: tuple[int, ...], steps: int
) -> Leaders:
    """Some steps from each of `params`, `(P, fits, points)`, in the `moving` parameters only."""
    shape = params.shape
    trials = batch.take(np.repeat(np.arange(len(batch)), shape[2]))
    trials.params = trials.clipped(params.reshape(len(params), -1))
    # Pinning by bounds lets one compiled kernel serve both for scoring and for descending.
    bounds = trials.open_bounds()
    pinned = [index for index in batch.free if index not in moving]
    bounds[:, pinned] = trials.params[pinned]
    found = rounds.explore(trials.replace(bounds=bounds), settings, steps if moving else 0)
    cost = np.where(np.isfinite(found.cost), found.cost, np.inf)
    reached = np.where(cost < np.inf, found.params, trials.params)
    return Leaders(reached.reshape(shape), cost.reshape(shape[1:]))


def _most_promising(scored: Leaders, count: int) -> np.ndarray:
    """Half are the very best. The rest thin out down the ranks, since the best are often alike."""
    order = np.argsort(scored.cost, axis=1, kind="stable")
    total = order.shape[1]
    ranks = np.arange(min(count, total))
    if total > 4 * count:
        ranks[count // 2 :] += np.geomspace(1, total // 4, count - count // 2).astype(int)
    return np.take_along_axis(scored.params, order[None, :, ranks], 2)


def _merged(
    leaders: Leaders, found: Leaders, active: np.ndarray, count: int, source: Candidates
) -> Leaders:
    """The best `count` distinct points. Ties go against aliases, and then minus signs."""
    n_points = source.batch.n_points
    params = np.repeat(leaders.params[:, :, :1], found.cost.shape[1], axis=2)
    cost = np.full(params.shape[1:], np.inf)
    params[:, active], cost[active] = found
    params = np.concatenate([leaders.params, params], 2)
    cost = np.concatenate([leaders.cost, cost], 1)
    for _ in range(2):
        handicap = 1 + 1e-3 / n_points * ((params < 0).sum(0) + 100 * source.aliased(params))
        order = np.argsort(cost * handicap, axis=1, kind="stable")
        params = np.take_along_axis(params, order[None], 2)
        cost = np.take_along_axis(cost, order, 1)
        cost[:, 1:][cost[:, 1:] <= cost[:, :-1] * (1 + 1e-3 / n_points)] = np.inf
    return Leaders(params[:, :, :count], cost[:, :count])


def _best_of(batch: Batch, settings: Settings, finalists: np.ndarray) -> Solution:
    solution = local.solve(batch.replace(params=finalists[:, :, 0]), settings)
    for rank in range(1, finalists.shape[2]):
        other = local.solve(batch.replace(params=finalists[:, :, rank]), settings)
        solution.keep_better(np.arange(len(batch)), other)
    return solution


def _thinned(batch: Batch, count: int) -> Batch:
    """A pointwise batch on about `count` of its points: evenly spread, and the most outstanding."""
    if batch.n_points <= count or not batch.curve.pointwise:
        return batch
    y = np.ma.masked_invalid(batch.used_y())
    y = (y - np.ma.median(y, axis=1, keepdims=True)).filled(0)
    outstanding = np.argpartition(np.abs(y).max(0), -count // 8)[-count // 8 :]
    # A random spread, because an even one would alias a fast oscillation.
    spread = np.random.default_rng(0).choice(batch.n_points, count - count // 8, replace=False)
    return batch.on_points(np.union1d(outstanding, spread))
