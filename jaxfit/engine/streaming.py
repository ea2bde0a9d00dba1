"""Fits of more points than a kernel holds. Each step streams over stretches of the curve.

Only the sums of each stretch are kept, so the Jacobian is never held.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.engine import devices, outer
from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.kernel import sum_stretch
from jaxfit.engine.launch import call, spec_for
from jaxfit.engine.plan import MAX_LANE_PARAMS, MAX_WIDTH, stretch_plan
from jaxfit.engine.spec import Control
from jaxfit.engine.staging import Buffers
from jaxfit.engine.workers import each_block
from jaxfit.solvers import lm
from jaxfit.solvers.linalg import packed_places
from jaxfit.status import Status

_SAMPLE = 4096
_WORST_INFLATION = 1e9  # of a variance by correlation; beyond it, normal equations give way to QR


class _Survey(NamedTuple):
    """Of the points in use in a stretch."""

    n_points: Any
    mean: Any
    tss: Any
    squares: Any  # of the weighted y
    bad_sigma: Any
    plain: Any  # whether it has neither gaps nor infinities


def is_long(batch: Batch) -> bool:
    return batch.curve.pointwise and batch.n_points > MAX_WIDTH


def sampled(batch: Batch) -> Batch:
    """A long batch on a few thousand of its points, drawn evenly."""
    stride = batch.n_points // _SAMPLE
    picks = np.arange(_SAMPLE) * stride + np.random.default_rng(0).integers(stride, size=_SAMPLE)
    groups = np.split(picks, np.flatnonzero(np.diff(picks >> 22)) + 1)
    parts = [batch.on_points(slice(int(g[0]), int(g[-1]) + 1)).on_points(g - g[0]) for g in groups]
    remaining = [iter(part.point_arrays()) for part in parts]
    sample = parts[0].map_points(lambda _: np.concatenate([next(each) for each in remaining], -1))
    gaps = np.zeros(_SAMPLE) if sample.gaps is None else sample.gaps
    for x in sample.x:
        gaps = np.where(np.isnan(x), np.nan, gaps) if x.ndim == 1 else gaps
    return sample.replace(gaps=gaps)


def solve(batch: Batch, settings: Settings, out: Solution | None = None) -> Solution:
    solution = Solution.empty(batch) if out is None else out
    for index in range(len(batch)):
        one = slice(index, index + 1)
        _solve_one(batch.take(one), settings, solution.take(one))
    return solution


def _solve_one(batch: Batch, settings: Settings, out: Solution) -> None:
    free, size = list(batch.free), len(batch.free)
    length = stretch_plan(devices.is_cpu(settings.devices[0]), False).width
    stretches = [slice(first, first + length) for first in range(0, batch.n_points, length)]

    def over_stretches(work: Callable[[slice, Settings], Any]) -> np.ndarray:
        return np.array(each_block(work, stretches, settings))

    surveys = _Survey(*over_stretches(lambda points, _: _survey(batch.on_points(points))).T)
    count = surveys.n_points.sum()
    mean = surveys.n_points @ surveys.mean / max(count, 1)
    tss = surveys.tss.sum() + surveys.n_points @ (surveys.mean - mean) ** 2
    by_qr = size > MAX_LANE_PARAMS

    def linearize(point: np.ndarray) -> lm.Local:
        nonlocal by_qr
        moved = batch.replace(params=np.array(batch.params))
        moved.params[free, 0] = point

        def work(points: slice, settings: Settings) -> np.ndarray:
            plain = surveys.plain[points.start // length]
            return _sums(moved.on_points(points), plain, settings.devices[0], by_qr)

        table = over_stretches(work)
        with np.errstate(all="ignore"):
            total = table.sum(0)
        rows = table[:, 4:].reshape(-1, size + 1) if by_qr else _cholesky(total[4:])
        if rows is None:
            by_qr = True
            return linearize(point)
        return lm.Local(total[0], outer.merge_triangles(rows, total[0]), total[1:4])

    goal = lm.Goal(
        bounds=None if batch.bounds is None else tuple(batch.bounds[:, free, 0]),
        tol=max(settings.tol / 2, 1e-6),
        dof=count - size,
        known_variance=batch.known_variance,
        size=np.sqrt(surveys.squares.sum()),
        resolution=batch.curve.resolution,
    )
    start, damping = batch.clipped(batch.params)[free, 0], 0.0 if batch.is_linear() else 1e-6
    state, verdict = outer.minimize(linearize, start, goal, damping, settings.max_steps)

    status = Status.BAD_SIGMA if surveys.bad_sigma.any() else verdict.status
    out.table[:] = np.nan
    out.tss[:], out.n_points[:], out.dof[:] = tss, count, verdict.dof
    out.steps[:] = max(state.steps, 0)
    out.status[:] = Status.TOO_FEW_POINTS if count < size else status
    if out.status[0] < Status.NOT_FINITE:
        out.table[:5, 0] = state.local.cost, *state.local.sums, verdict.variance
        out.scale[:] = np.nan if batch.scale is None else batch.scale
        out.params[:] = batch.params
        out.params[free, 0], out.stderr[:, 0] = state.params, verdict.stderr
        out.pairs[:, 0] = verdict.correlation[np.tril_indices(size, -1)]


def _used_y(part: Batch) -> np.ndarray:
    """A stretch's y: NaN where a point is left out, and infinite where its x is."""
    y = part.used_y()[0]
    for x in part.x:
        y += np.where(np.isfinite(x), 0, np.abs(x)).ravel()
    return y


def _survey(part: Batch) -> _Survey:
    y, used = np.asarray(part.y, float)[0], slice(None)
    with np.errstate(all="ignore"):
        plain = part.gaps is None and all(np.isfinite(each).all() for each in (y, *part.x))
        if not plain:
            y = _used_y(part)
            y = y[used := np.isfinite(y)]
        mean = y.mean() if len(y) else 0.0
        tss = np.einsum("i,i", spread := y - mean, spread)
        if part.sigma is None:
            return _Survey(len(y), mean, tss, tss + len(y) * mean**2, False, plain)
        sigma = np.asarray(part.sigma, float).ravel()[used]
        bad_sigma = not ((sigma > 0) & (sigma < np.inf)).all()
        return _Survey(len(y), mean, tss, np.square(y / sigma).sum(), bad_sigma, plain)


def _sums(part: Batch, plain: bool, device: Any, by_qr: bool) -> np.ndarray:
    """The row that `sum_stretch` gives for a stretch."""
    plan = stretch_plan(devices.is_cpu(device), by_qr)
    spec = spec_for(part, plan, ("float64",))
    with np.errstate(all="ignore"):
        weight = None if part.sigma is None else 1 / np.asarray(part.sigma, float)
        y = part.y if plain else _used_y(part)
    header = np.array([*Control(1, part.n_points), *part.numbers], float)
    values = np.append(part.params, [] if part.scale is None else part.scale)
    function = functools.partial(sum_stretch, spec)
    device = devices.host_device() if plan.cpu else device
    with Buffers() as buffers:
        points = jax.tree.map(
            lambda array: buffers.padded(np.asarray(array), plan.width), (y, weight, part.arrays)
        )
        row = call(("stretch", spec), function, device, True, header, values, *points)
        return np.asarray(row)[0]


def _cholesky(packed: np.ndarray) -> np.ndarray | None:
    """[R z] from the upper half of A'A, or None where that would lose too many digits."""
    gram = packed[packed_places(packed)][:-1]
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
