"""Starts for a large batch: search a few fits, and let the others choose among their solutions."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfit.engine import local
from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.launch import call
from jaxfit.engine.noise import only_noise
from jaxfit.engine.search.multistart import EXHAUSTIVE, QUICK, THOROUGH, Effort, best_start, search
from jaxfit.solvers.matching import best_match
from jaxfit.status import Status

SAMPLE = 48  # fits that the guide is learnt from
_EXAMPLES = 16
_FEW = 256  # up to this many fits in a call, each is searched thoroughly
_SOME = 2048  # and up to this many, each at least quickly


class Guide(NamedTuple):
    """What a sample of the call's fits showed."""

    examples: np.ndarray  # (P, m): solutions that differ from each other
    variance: float  # the typical cost per degree of freedom
    unexplained: float  # the typical share of y's variance that is left


def needs_guide(n_fits: int) -> bool:
    return n_fits > _FEW


def learn(samples: Sequence[Batch], settings: Settings) -> Guide | None:
    """A guide from `samples`, or None if none of them could be fitted."""
    found, known = [], None
    for batch in samples:
        if known is None:
            first = search(batch.take(slice(0, 2)), settings, THOROUGH)
            known = np.nan_to_num(first.params)
        solution = search(batch, settings, QUICK, known)
        _retry(batch, settings, solution, _worst_first(solution), THOROUGH, 2, known)
        found.append(solution)
    every = Solution.joined(found)
    usable = np.isfinite(every.cost) & (every.dof > 0) & (every.tss > 0)
    converged = usable & (every.status == Status.CONVERGED)
    good = every.take(np.flatnonzero(converged if converged.any() else usable))
    if not len(good):
        return None
    shaping = [index for index in batch.missing if index not in batch.linear(batch.missing)]
    examples = good.params[:, _spread_out(good.params[shaping])]
    variance, unexplained = np.median(good.cost / good.dof), np.median(good.rss / good.tss)
    return Guide(examples, float(variance), float(unexplained))


def fit_without_start(
    batch: Batch, settings: Settings, guide: Guide | None, out: Solution | None = None
) -> Solution:
    """The larger the call, the more its fits lean on the guide, and the less each is searched."""
    count = settings.n_fits
    if guide is None:
        effort = EXHAUSTIVE if count <= 8 else THOROUGH if count <= _FEW else QUICK
        return search(batch, settings, effort)
    examples = guide.examples
    if count <= _SOME:
        solution = search(batch, settings, QUICK, examples)
        _retry(batch, settings, solution, _worst_first(solution), THOROUGH, 16, examples)
        return solution
    solution = local.solve(batch.replace(params=_matched(batch, settings, examples)), settings, out)
    for effort, group in (QUICK, 16), (THOROUGH, 2):
        suspects = _worst_first(solution, guide)
        if not len(suspects):
            break
        suspects = suspects[~only_noise(batch.take(suspects), solution.take(suspects))]
        _retry(batch, settings, solution, suspects, effort, group, examples)
    return solution


def _worst_first(solution: Solution, guide: Guide | None = None) -> np.ndarray:
    """The fits that might improve. With a guide, only those that failed or stand out from it."""
    variance, unexplained = guide[1:] if guide else (1.0, 1.0)
    with np.errstate(all="ignore"):
        excess = solution.cost / (solution.dof * variance)
        share = solution.rss / (solution.tss * unexplained)
        suspect = (solution.tss > 0) & (solution.status < Status.TOO_FEW_POINTS)
        if guide:
            # Noisier data raise the first of these alone, and a weaker signal the second.
            unlikely = (excess > 1 + 8 * np.sqrt(2 / solution.dof)) & (share > 1.5)
            suspect &= (solution.status != Status.CONVERGED) | unlikely | (share > 25)
        suspects = np.flatnonzero(suspect)
        badness = np.nan_to_num((excess * share)[suspects], nan=np.inf)
    return suspects[np.argsort(-badness, kind="stable")]


def _retry(
    batch: Batch,
    settings: Settings,
    solution: Solution,
    suspects: np.ndarray,
    effort: Effort,
    group: int,
    known: np.ndarray,
) -> None:
    """Search the suspects in growing groups, for as long as that finds clearly better optima."""
    while len(suspects):
        fits, suspects = suspects[:group], suspects[group:]
        before = solution.cost[fits]
        solution.keep_better(fits, search(batch.take(fits), settings, effort, known))
        after = solution.cost[fits]
        chance = 4 * after / np.maximum(solution.dof[fits], 1)
        if not np.any(np.isfinite(after) & ~(before - after <= chance)):
            return
        group *= 2


def _spread_out(params: np.ndarray) -> list[int]:
    """Columns that cover the others: the most central, then each time the farthest from those."""
    ranks = np.argsort(np.argsort(params, axis=1), axis=1)
    chosen = [int(np.argmin(((ranks - ranks.shape[1] / 2) ** 2).sum(0)))]
    nearest = np.full(ranks.shape[1], np.inf)
    while len(chosen) < _EXAMPLES:
        nearest = np.minimum(nearest, ((ranks - ranks[:, chosen[-1], None]) ** 2).sum(0))
        chosen.append(int(nearest.argmax()))
    return chosen


def _matched(batch: Batch, settings: Settings, examples: np.ndarray) -> np.ndarray:
    """For each fit the example that suits it best, with the linear parameters solved for."""
    params, missing = np.array(batch.params), list(batch.missing)
    linear = batch.linear(batch.missing)
    if any(batch.curve.own) or not batch.curve.traced:
        return best_start(batch, settings, examples[:, :4])
    examples = examples.copy()
    examples[list(linear)] = 0
    chunk = max(1, (1 << 17) // batch.n_points)
    y = np.zeros((chunk, batch.n_points))
    weighted = batch.sigma is not None and batch.sigma.ndim == 1
    weight = 1 / batch.sigma if weighted else np.ones(batch.n_points)
    weight = np.where(np.isfinite(weight + (0 if batch.gaps is None else batch.gaps)), weight, 0)
    arrays = [np.asarray(array) for array in batch.arrays]
    key = "match", batch.curve, linear, y.shape, examples.shape, tuple(a.dtype for a in arrays)
    function = functools.partial(best_match, batch.curve, linear)
    for first in range(0, len(batch), chunk):
        count = min(chunk, len(batch) - first)
        y[:count] = batch.y[first : first + count]
        if len(holed := np.flatnonzero(~np.isfinite(np.einsum("fn->f", y)))):
            known = np.isfinite(y[holed])
            mean = y[holed].sum(1, where=known) / np.maximum(known.sum(1), 1)
            y[holed] = np.where(known, y[holed], mean[:, None])
        found = call(
            key, function, settings.devices[0], False, batch.numbers, arrays, examples, weight, y
        )
        params[missing, first : first + count] = np.asarray(found)[missing, :count]
    return params
