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
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfit.engine import local, outer, pipeline, robust, rounds
from jaxfit.engine.batch import Batch, Selection, Settings, Solution
from jaxfit.engine.devices import host_device
from jaxfit.engine.evaluate import weighted_residuals
from jaxfit.engine.launch import call
from jaxfit.engine.workers import each_block
from jaxfit.solvers import lm
from jaxfit.solvers.linalg import total
from jaxfit.solvers.objectives import SHAPES
from jaxfit.solvers.verdict import unit_covariance
from jaxfit.status import Status

_CHUNK = 2048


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
    passes: list[Solution] = []  # every evaluation that may yet be the accepted one

    def prepared(block: Selection, params: np.ndarray) -> Batch:
        batch = read(block)
        batch = batch.replace(params=params[:, block], moving=n_own, missing=())
        if batch.bounds is not None:  # the shared parameters' bounds are the outer iteration's
            batch.bounds = batch.open_bounds()
            batch.bounds[:, shared] = np.array([-np.inf, np.inf])[:, None, None]
        return (
            batch
            if scale is None or batch.scale is not None
            else batch.replace(scale=np.full(len(batch), scale))
        )

    def sweep(params: np.ndarray, work: Callable[[Batch, Settings], Solution]) -> Solution:
        found = Solution.empty(first.replace(moving=n_own), start.shape[1])
        each_block(
            lambda block, settings: found.put(block, work(prepared(block, params), settings)),
            blocks,
            settings,
        )
        return found

    def linearize(point: Any) -> lm.Local:
        best = min(passes, key=lambda each: np.nansum(each.cost), default=None)
        params = start.copy() if best is None else _predicted(best, start, own, shared, point)
        params[shared] = point[:, None]
        found = sweep(params, local.solve if n_own else rounds.assess)
        used = found.status < Status.NOT_FINITE
        if best is not None and (used != (best.status < Status.NOT_FINITE)).any():
            return lm.Local(np.inf, np.zeros((n_shared + 1,) * 2), np.zeros(0))
        passes[:] = [found] if best is None else [best, found]
        # Take off what the fits' own last steps would gain, so their tolerance adds no noise.
        cost = found.cost.sum(where=used) - (found.triangle[:n_own, -1] ** 2).sum(where=used)
        return lm.Local(cost, _merged(found, used, n_own, cost), np.zeros(0))

    point = start[shared, 0]
    limits = None if first.bounds is None else tuple(first.bounds[:, shared, 0])
    point = point if limits is None else np.clip(point, *limits)
    picture = linearize(point)
    used = passes[0].status < Status.NOT_FINITE
    dof = passes[0].n_points.sum(where=used) - n_own * used.sum() - n_shared
    if not used.any():
        return passes[0].without_triangle()
    norm = np.sqrt(
        (passes[0].tss * passes[0].chi2 / np.maximum(passes[0].rss, 1e-300)).sum(where=used)
        + picture.cost
    )
    goal = lm.Goal(
        limits,
        max(settings.tol / 2, 1e-6),
        dof,
        first.known_variance,
        norm,
        64 * first.curve.resolution,
    )
    pending = [picture]
    state, verdict = outer.minimize(
        lambda p: pending.pop() if pending else linearize(p), point, goal, 1e-5, settings.max_steps
    )

    at_end = [
        each for each in passes if (each.params[shared][:, used.argmax()] == state.params).all()
    ]
    if not at_end:
        linearize(state.params)
    found = (at_end or passes)[-1]
    shape, upper, factor, variance = found, state.local.matrix, verdict.variance, verdict.variance
    params = np.where(used, found.params, start)
    if first.loss in SHAPES or first.bounds is not None:  # errors come from the plain Jacobian

        def plain(batch: Batch, settings: Settings) -> Solution:
            batch = pipeline.for_squares(batch) if batch.loss in SHAPES else batch
            return rounds.assess(batch.replace(bounds=None), settings)

        shape = sweep(params, plain)
        upper = _merged(shape, used, n_own, 0)
    if first.loss in SHAPES:
        scaled = [
            weighted_residuals(prepared(block, params), found.params[:, block]).ravel()
            for block in blocks
        ]
        typical = np.median(found.scale[used], keepdims=True)
        (factor,), (variance,) = robust.error_factors(
            first.loss, np.concatenate(scaled)[None], typical, np.array([dof])
        )
    _set_errors(found, shape.triangle, upper, n_own, float(factor))
    found.variance[used], found.dof[:], found.steps[:] = variance, verdict.dof, state.steps
    found.status[found.status == Status.CONVERGED] = (
        Status.TOO_FEW_POINTS if dof < 0 else verdict.status
    )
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
    found: Solution, triangles: np.ndarray, upper: np.ndarray, n_own: int, factor: float
) -> None:
    """A fit's covariance is that of its triangle, with the whole batch's R22 for its own."""
    size, count = found.n_free, len(found)
    whole = np.zeros((size, size, -(-count // _CHUNK) * _CHUNK))
    whole[:n_own, :, :count] = triangles[:n_own, :size]
    whole[n_own:, n_own:] = upper[:-1, :-1, None]
    parts = [
        call(
            ("covariance", size),
            _covariance,
            host_device(),
            False,
            np.ascontiguousarray(whole[..., first : first + _CHUNK]),
        )
        for first in range(0, count, _CHUNK)
    ]
    stderr, pairs = (np.concatenate(each, axis=-1)[:, :count] for each in zip(*parts, strict=True))
    used = found.status < Status.NOT_FINITE
    with np.errstate(invalid="ignore"):
        found.stderr[:] = np.where(
            used, np.where(np.isinf(stderr), np.inf, stderr * factor**0.5), np.nan
        )
    found.pairs[:] = np.where(used, pairs, np.nan)


def _covariance(upper: Any) -> tuple[Any, Any]:
    covariance, loose, _ = unit_covariance(upper, total(upper * upper), outer.FACTORING)
    spread = jnp.sqrt(jnp.diagonal(covariance).T)
    inverse = jnp.where(loose, np.nan, 1 / spread)
    return jnp.where(loose, np.inf, spread), (covariance * inverse * inverse[:, None])[
        np.tril_indices(len(upper), -1)
    ]
