"""Starts for a batch: search each fit, or a few from whose solutions the others choose."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfit.engine import local
from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.launch import call
from jaxfit.engine.rounds import MANY
from jaxfit.engine.search.multistart import EXHAUSTIVE, QUICK, THOROUGH, best_start, search
from jaxfit.engine.search.review import Review
from jaxfit.solvers.matching import best_match
from jaxfit.status import Status

SAMPLE = 48  # fits that the guide is learnt from
_EXAMPLES = 16
_FEW = 256  # up to this many fits in a call, each doubtful one is searched thoroughly
_SIMPLE = 3  # with more shape parameters, a wrong optimum may show no sign of being one
_BRIEF = 200  # steps


class Guide(NamedTuple):
    """What a sample of the call's fits showed."""

    examples: np.ndarray  # (P, m): solutions that differ from each other
    variance: float  # the typical cost per degree of freedom
    unexplained: float  # the typical share of y's variance that is left


def needs_guide(n_fits: int) -> bool:
    return n_fits > _FEW


def learn(samples: Sequence[Batch], settings: Settings) -> Guide | None:
    """A guide from `samples`, or None if none of them could be fitted."""
    found = [_search_each(batch, _brief(settings), 1) for batch in samples]
    every = Solution.joined(found)
    usable = np.isfinite(every.cost) & (every.dof > 0) & (every.tss > 0)
    converged = usable & (every.status == Status.CONVERGED)
    good = every.take(np.flatnonzero(converged if converged.any() else usable))
    if not len(good):
        return None
    examples = good.params[:, _spread_out(good.params[samples[0].shaping])]
    variance, unexplained = np.median(good.cost / good.dof), np.median(good.rss / good.tss)
    return Guide(examples, float(variance), float(unexplained))


def fit_without_start(
    batch: Batch, settings: Settings, guide: Guide | None, out: Solution | None = None
) -> Solution:
    """The larger the call, the more its fits lean on the guide, and the less each is searched."""
    count = settings.n_fits
    if count <= 8:
        return search(batch, settings, EXHAUSTIVE)
    brief = _brief(settings)
    if count <= _FEW and len(batch.shaping) > _SIMPLE:
        solution = search(batch, brief, THOROUGH)
    elif guide is None:
        solution = _search_each(batch, brief, _FEW if count <= _FEW else 16)
    else:
        start = _matched(batch, settings, guide.examples)
        solution = local.solve(batch.replace(params=start), brief, out)
        odd, tries = _stands_out(solution, guide), 8 if count < MANY else 2
        # Where the noise differs from fit to fit, a misfit need not stand out.
        wary = count < MANY or np.mean(odd & (solution.status == Status.CONVERGED)) > 0.02
        Review(batch, brief, solution, guide.examples, tries).of_matched(odd, bool(wary))
    if len(slow := np.flatnonzero(solution.status == Status.MAX_STEPS)) and brief != settings:
        rest = settings._replace(max_steps=settings.max_steps - _BRIEF)
        onward = local.solve(batch.take(slow).replace(params=solution.params[:, slow]), rest)
        onward.steps[:] += solution.steps[slow]
        solution.put(slow, onward)
    return solution


def _brief(settings: Settings) -> Settings:
    """Most long descents lead nowhere, so only those that win are followed to the end."""
    return settings._replace(max_steps=min(settings.max_steps, _BRIEF))


def _search_each(batch: Batch, settings: Settings, tries: int) -> Solution:
    solution = search(batch, settings, QUICK)
    Review(batch, settings, solution, None, tries).of_searched()
    return solution


def _stands_out(solution: Solution, guide: Guide) -> np.ndarray:
    with np.errstate(all="ignore"):
        excess = solution.cost / (solution.dof * guide.variance)
        share = solution.rss / (solution.tss * guide.unexplained)
        # Noisier data raise the first of these alone, and a weaker signal the second.
        unlikely = (excess > 1 + 8 * np.sqrt(2 / solution.dof)) & (share > 1.5)
    return (solution.status != Status.CONVERGED) | unlikely | (share > 25)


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
