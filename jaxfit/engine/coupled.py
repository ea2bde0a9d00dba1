"""Global fits: some parameters take one value across the whole batch.

For given shared values, each fit's own parameters are a separate small problem. With those columns
first in a fit's triangle,

    [R11 R12 z1]
    [ 0  R22 z2],

the block [R22 z2] is what that fit says about the shared ones once its own are eliminated (the
Schur complement). Stacking the blocks gives a step for the shared values, at a cost linear in the
number of fits.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfit.engine import local, outer, robust, rounds
from jaxfit.engine.batch import OPEN, Batch, Selection, Settings, Solution
from jaxfit.engine.devices import host_device
from jaxfit.engine.evaluate import weighted_residuals
from jaxfit.engine.launch import call
from jaxfit.engine.workers import each_block
from jaxfit.solvers import lm
from jaxfit.solvers.linalg import total
from jaxfit.solvers.objectives import SHAPES
from jaxfit.solvers.verdict import standardized, unit_covariance
from jaxfit.status import Status

_CHUNK = 2048


class _Fits(NamedTuple):
    """All the fits, as batches in which only each fit's own parameters move."""

    read: Callable[[Selection], Batch]
    blocks: Sequence[Selection]
    first: Batch
    n_own: int
    scale: float | None
    settings: Settings

    def batch(self, block: Selection, params: np.ndarray) -> Batch:
        batch = self.read(block).replace(params=params[:, block], moving=self.n_own, missing=())
        if batch.bounds is not None:  # the shared parameters' bounds are the outer iteration's
            batch.bounds = batch.open_bounds()
            batch.bounds[:, list(batch.free[self.n_own :])] = OPEN
        if batch.scale is None and self.scale is not None:
            batch.scale = np.full(len(batch), self.scale)
        return batch

    def each(self, solver: robust.Solver, params: np.ndarray) -> Solution:
        found = Solution.empty(self.first.replace(moving=self.n_own), params.shape[1])

        def work(block: Selection, settings: Settings) -> None:
            found.put(block, solver(self.batch(block, params), settings))

        each_block(work, self.blocks, self.settings)
        return found


def solve(
    read: Callable[[Selection], Batch],
    blocks: Sequence[Selection],
    start: np.ndarray,
    n_shared: int,
    scale: float | None,
    settings: Settings,
) -> Solution:
    """Fit all the `blocks` together from `start`, `(P, fits)`, whose shared rows are constant."""
    first = read(blocks[0])
    n_own = len(first.free) - n_shared
    own, shared = list(first.free[:n_own]), list(first.free[n_own:])
    fits = _Fits(read, blocks, first, n_own, scale, settings)
    passes: list[Solution] = []  # every evaluation that may yet be the accepted one

    def linearize(point: Any) -> lm.Local:
        best = min(passes, key=lambda each: np.nansum(each.cost), default=None)
        params = start.copy() if best is None else _predicted(best, start, own, shared, point)
        params[shared] = point[:, None]
        found = fits.each(local.solve if n_own else rounds.assess, params)
        used = found.status < Status.NOT_FINITE
        if best is not None and (used != (best.status < Status.NOT_FINITE)).any():
            return lm.Local(np.inf, np.zeros((n_shared + 1,) * 2), np.zeros(0))
        passes[:] = [found] if best is None else [best, found]
        # Take off what the fits' own last steps would gain, so their tolerance adds no noise.
        cost = found.cost.sum(where=used) - (found.triangle[:n_own, -1] ** 2).sum(where=used)
        return lm.Local(cost, _merged(found, used, n_own, cost), np.zeros(0))

    limits = None if first.bounds is None else tuple(first.bounds[:, shared, 0])
    point = start[shared, 0] if limits is None else np.clip(start[shared, 0], *limits)
    picture = linearize(point)
    found = passes[0]
    used = found.status < Status.NOT_FINITE
    if not used.any():
        return found.without_triangle()
    dof = found.n_points.sum(where=used) - n_own * used.sum() - n_shared
    weighted_tss = found.tss * found.chi2 / np.maximum(found.rss, 1e-300)
    goal = lm.Goal(
        bounds=limits,
        tol=max(settings.tol / 2, 1e-6),
        dof=dof,
        known_variance=first.known_variance,
        size=np.sqrt(weighted_tss.sum(where=used) + picture.cost),
        resolution=64 * first.curve.resolution,
    )
    state, verdict = outer.minimize(linearize, point, goal, 1e-5, settings.max_steps, picture)

    at_end = [each for each in passes if (each.params[shared, used.argmax()] == state.params).all()]
    if not at_end:
        linearize(state.params)
    found = (at_end or passes)[-1]
    _set_errors(fits, found, found.reached(start), state.local.matrix, verdict.variance, dof)
    found.dof[:], found.steps[:] = verdict.dof, state.steps
    status = Status.TOO_FEW_POINTS if dof < 0 else verdict.status
    found.status[found.status == Status.CONVERGED] = status
    return found.without_triangle()


def _merged(found: Solution, used: np.ndarray, n_own: int, cost: float) -> np.ndarray:
    rows = found.triangle[n_own : found.n_free, n_own:][..., used]
    return outer.merge_triangles(rows.transpose(2, 0, 1).reshape(-1, rows.shape[1]), cost)


def _predicted(
    found: Solution, start: np.ndarray, own: list[int], shared: list[int], point: np.ndarray
) -> np.ndarray:
    """Where each fit's own parameters should go when the shared ones move: R11^-1 (z1 - R12 d)."""
    triangle, step = found.triangle, np.zeros((found.n_free, len(found)))
    step[len(own) :] = point[:, None] - found.params[shared]
    with np.errstate(all="ignore"):
        for k in reversed(range(len(own))):
            rest = triangle[k, -1] - (triangle[k, k + 1 : -1] * step[k + 1 :]).sum(0)
            step[k] = np.where(triangle[k, k] == 0, 0, rest / triangle[k, k])
    params = found.params.copy()
    params[own] += step[: len(own)]
    return np.where(np.isfinite(params), params, start)


def _set_errors(
    fits: _Fits, found: Solution, params: np.ndarray, upper: np.ndarray, variance: Any, dof: float
) -> None:
    """A fit's covariance is that of its triangle, with the batch's R22, `upper`, for its own."""
    loss, n_own, used = fits.first.loss, fits.n_own, found.status < Status.NOT_FINITE
    triangles, factor = found.triangle, variance
    if loss in SHAPES or fits.first.bounds is not None:
        plain = fits.each(_plain_triangles, params)
        triangles, upper = plain.triangle, _merged(plain, used, n_own, 0)
    if loss in SHAPES:
        parts = [weighted_residuals(fits.batch(b, params), found.params[:, b]) for b in fits.blocks]
        residuals = np.concatenate(parts, axis=None)[None]
        scale = np.median(found.scale[used], keepdims=True)
        (factor,), (variance,) = robust.error_factors(loss, residuals, scale, np.array([dof]))

    size, count = found.n_free, len(found)
    for first in range(0, count, _CHUNK):
        part = found.take(slice(first, first + _CHUNK))
        whole = np.zeros((size, size, _CHUNK))
        whole[:n_own, :, : len(part)] = triangles[:n_own, :size, first : first + _CHUNK]
        whole[n_own:, n_own:] = upper[:-1, :-1, None]
        errors = call(("errors", size), _unit_errors, host_device(), False, whole)
        spread, part.pairs[:] = (np.asarray(each)[:, : len(part)] for each in errors)
        with np.errstate(invalid="ignore"):
            part.stderr[:] = np.where(np.isinf(spread), np.inf, spread * factor**0.5)
    found.stderr[:, ~used], found.pairs[:, ~used], found.variance[used] = np.nan, np.nan, variance


def _plain_triangles(batch: Batch, settings: Settings) -> Solution:
    """Errors come from the Jacobian that neither bounds nor robust weights have touched."""
    batch = batch.for_squares() if batch.loss in SHAPES else batch
    return rounds.assess(batch.replace(bounds=None), settings)


def _unit_errors(upper: Any) -> tuple[Any, Any]:
    covariance, loose, _ = unit_covariance(upper, total(upper * upper), outer.FACTORING)
    spread, correlation = standardized(covariance, loose)
    return spread, correlation[np.tril_indices(len(upper), -1)]
