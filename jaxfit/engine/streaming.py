"""Fits of more points than a kernel holds. Each step streams over pieces of the curve.

The pieces go through the engine as a batch that takes no step; only their sums are kept, so the
Jacobian is never held.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfit.engine import outer, rounds
from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.plan import MAX_LANE_PARAMS, MAX_WIDTH
from jaxfit.engine.spec import Control
from jaxfit.engine.workers import each_block, split
from jaxfit.solvers import lm
from jaxfit.status import Status

_PIECE = 256
_SAMPLE = 4096
_WORST_INFLATION = 1e9  # of a variance by correlation; beyond it, normal equations give way to QR


def is_long(batch: Batch) -> bool:
    return batch.curve.pointwise and batch.n_points > MAX_WIDTH


def sampled(batch: Batch) -> Batch:
    """A long batch on a few thousand of its points, one drawn from each stretch."""
    stride = batch.n_points // _SAMPLE
    picks = np.arange(_SAMPLE) * stride + np.random.default_rng(0).integers(stride, size=_SAMPLE)
    groups = np.split(picks, np.flatnonzero(np.diff(picks >> 22)) + 1)
    parts = [batch.on_points(slice(int(g[0]), int(g[-1]) + 1)).on_points(g - g[0]) for g in groups]
    remaining = [iter(part.point_arrays()) for part in parts]
    sample = parts[0].map_points(
        lambda _: np.concatenate([next(each) for each in remaining], axis=-1)
    )
    marks = sum(np.where(np.isnan(x), np.nan, 0) for x in sample.x if x.ndim == 1)
    return sample.replace(
        gaps=np.zeros(_SAMPLE) + marks + (0 if sample.gaps is None else sample.gaps)
    )


def solve(batch: Batch, settings: Settings, out: Solution | None = None) -> Solution:
    solution = Solution.empty(batch) if out is None else out
    for index in range(len(batch)):
        _solve_one(
            batch.take(slice(index, index + 1)), settings, solution.take(slice(index, index + 1))
        )
    return solution


def _solve_one(batch: Batch, settings: Settings, out: Solution) -> None:
    free, size = list(batch.free), len(batch.free)
    # Whole pieces are views of the data. Only the last, short one has to be padded.
    whole = batch.n_points // _PIECE
    blocks = [slice(b.start * _PIECE, b.stop * _PIECE) for b in split(whole, _PIECE, settings)]
    blocks += [slice(whole * _PIECE, batch.n_points)] * (batch.n_points % _PIECE > 0)

    def over_pieces(work: Callable[[Batch, Settings], Any]) -> list[Any]:
        many = settings._replace(n_fits=2, single_precision=False, max_steps=0)
        return each_block(
            lambda block, settings: work(_pieces(batch.on_points(block)), settings), blocks, many
        )

    counts, means, squares = np.concatenate(over_pieces(_moments)).T
    count = counts.sum()
    mean = counts @ means / max(count, 1)
    tss = squares.sum() + counts @ (means - mean) ** 2
    faults: set[float] = set()
    by_qr = size > MAX_LANE_PARAMS

    def linearize(point: np.ndarray) -> lm.Local:
        nonlocal by_qr
        params = np.array(batch.params)
        params[free, 0] = point

        def work(pieces: Batch, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
            pieces.params = np.broadcast_to(params, (len(params), len(pieces)))
            if by_qr:
                found = rounds.solve_carefully(pieces, settings)
            else:
                found = rounds.run_tiles(
                    pieces, settings, Control(0, _PIECE, 0, 0, 0, 0, 0, 0, 1), rough=False
                )
            used = found.n_points > 0
            faults.update(np.unique(found.status[used]))
            sums, rows = found.table[:4].sum(1, where=used), found.triangle
            if by_qr:
                return sums, outer.merge_triangles(
                    rows[..., used].transpose(2, 0, 1).reshape(-1, size + 1), 0
                )
            return sums, rows[:-1].sum(2, where=used)

        sums, matrices = zip(*over_pieces(work), strict=True)
        total = np.sum(sums, axis=0)
        rows = np.concatenate(matrices) if by_qr else _cholesky(np.sum(matrices, axis=0))
        if rows is None:
            by_qr = True
            return linearize(point)
        return lm.Local(total[0], outer.merge_triangles(rows, total[0]), total[1:])

    start = batch.clipped(batch.params)[free, 0]
    bounds = None if batch.bounds is None else tuple(batch.bounds[:, free, 0])
    weight = (
        1.0
        if batch.sigma is None
        else np.nanmedian(np.abs(np.asarray(batch.sigma[..., :1024], float)))
    )
    norm = np.sqrt(tss + count * mean**2) / (weight if 0 < weight < np.inf else 1.0)
    goal = lm.Goal(
        bounds,
        max(settings.tol / 2, 1e-6),
        count - size,
        batch.known_variance,
        norm,
        batch.curve.resolution,
    )
    state, verdict = outer.minimize(
        linearize, start, goal, 0.0 if rounds.is_linear(batch) else 1e-6, settings.max_steps
    )

    status = Status.BAD_SIGMA if Status.BAD_SIGMA in faults else verdict.status
    out.table[:] = np.nan
    out.tss[:], out.n_points[:], out.dof[:], out.steps[:] = (
        tss,
        count,
        verdict.dof,
        max(state.steps, 0),
    )
    out.status[:] = Status.TOO_FEW_POINTS if count < size else status
    if out.status[0] < Status.NOT_FINITE:
        out.table[:5, 0] = state.local.cost, *state.local.sums, verdict.variance
        out.scale[:] = np.nan if batch.scale is None else batch.scale
        out.params[:] = batch.params
        out.params[free, 0], out.stderr[:, 0] = state.params, verdict.stderr
        out.pairs[:, 0] = verdict.correlation[np.tril_indices(size, -1)]


def _pieces(part: Batch) -> Batch:
    """A stretch of one curve as a batch of short ones."""
    count = -(-part.n_points // _PIECE)

    def cut(array: Any) -> np.ndarray:
        flat = np.asarray(array).reshape(-1)
        if len(flat) % _PIECE:
            flat = np.concatenate([flat, np.full(count * _PIECE - len(flat), np.nan)])
        return flat.reshape(count, _PIECE)

    pieces = part.map_points(cut)
    return pieces.replace(
        curve=dataclasses.replace(part.curve, own=(True,) * len(part.arrays)),
        y=pieces.y if pieces.gaps is None else pieces.y + pieces.gaps,
        gaps=None,
        bounds=None,
        scale=None if part.scale is None else np.broadcast_to(part.scale, count),
        moving=0,
    )


def _moments(pieces: Batch, settings: Settings) -> list[tuple[int, Any, Any]]:
    """The count, mean and sum of squares of y, in stretches that stay in the cache."""
    moments = []
    for first in range(0, len(pieces), 128):
        part = pieces.take(slice(first, first + 128))
        y = np.asarray(part.y, float).ravel()
        if not all(np.isfinite(each).all() for each in (y, *part.x)):
            y = part.used_y()
            y = y[np.isfinite(y)]
        mean = y.mean() if len(y) else 0.0
        y = y - mean
        moments.append((len(y), mean, np.einsum("i,i->", y, y)))
    return moments


def _cholesky(gram: np.ndarray) -> np.ndarray | None:
    """[R z] from J'[J r], or None where that would lose too many digits."""
    if not np.isfinite(gram).all():
        return gram
    norms = np.sqrt(np.diagonal(gram))
    if not norms.all():
        return None
    scaled = gram[:, :-1] / norms / norms[:, None]
    if np.linalg.eigvalsh(scaled)[0] * _WORST_INFLATION < 1:
        return None
    lower = np.linalg.cholesky(scaled)
    return np.column_stack([lower.T * norms, np.linalg.solve(lower, gram[:, -1] / norms)])
