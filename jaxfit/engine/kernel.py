"""The functions that are compiled: load each tile of a chunk, fit it and judge it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.engine.batch import Solution
from jaxfit.engine.plan import Plan
from jaxfit.engine.spec import Control, Spec
from jaxfit.engine.tiles import Chunk, Tile, ceil_divide, load_tile
from jaxfit.model.elementary import Elementary
from jaxfit.solvers import linearize, lm
from jaxfit.solvers.linalg import Factoring
from jaxfit.solvers.linearize import Points, Residuals
from jaxfit.solvers.objectives import OBJECTIVES, SHAPES
from jaxfit.solvers.verdict import Verdict, judge
from jaxfit.status import Status

# A float32 stage may stop this many times `tol` away, since its last step is still to be taken.
_REACH = 60


def fit_chunk(spec: Spec, header: Array, settings: Array, chunk: Chunk) -> Array:
    """Fit the first `count` rows of `chunk`, and return the table of a `Solution`.

    `settings` has a column for each fit, as `staging.settings_of` lays it out.
    """
    plan, (control, numbers) = spec.plan, _read_header(header)
    lanes = max(plan.lanes, 1)

    def one_tile(index: Array, table: Array) -> Array:
        first = index * lanes
        tile = load_tile(spec, control, first, chunk)
        values = lax.dynamic_slice_in_dim(settings, first, lanes, 1)
        unused = first + jnp.arange(lanes, dtype=np.int32) >= control.count
        if not plan.lanes:
            values, unused = values[:, 0], unused[0]
        # Part by part, since XLA would not vectorise their concatenation.
        top = 0
        for part in _fit_tile(spec, control, numbers, tile, values, unused):
            rows = part.astype(float).reshape(-1, lanes)
            corner = np.int32(top), first
            table = lax.dynamic_update_slice(table, rows, corner, allow_negative_indices=False)
            top += len(rows)
        return table

    height = Solution.height(spec.n_params, len(spec.free), spec.moving)
    empty = jnp.zeros((height, plan.chunk))
    if plan.tiles == 1:
        return one_tile(jnp.int32(0), empty)
    return lax.fori_loop(np.int32(0), ceil_divide(control.count, lanes), one_tile, empty)


def sum_stretch(
    spec: Spec, header: Array, settings: Array, y: Array, weight: Any, arrays: Sequence[Array]
) -> Array:
    """One row that holds the `Local` picture of a stretch of a long curve: cost, sums, matrix.

    The points are flat, and fill the lanes in the order in which they lie.
    """
    plan, (control, numbers) = spec.plan, _read_header(header)
    lanes = (plan.lanes,) if plan.lanes else ()
    shape = (-1, plan.depth, *lanes)
    blocks = ceil_divide(control.n_points, plan.depth * max(plan.lanes, 1))
    y, weight, arrays = jax.tree.map(lambda a: a.reshape(shape), (y, weight, arrays))
    points = Points(y, weight, arrays, blocks)
    settings = lax.broadcast_in_dim(settings, (len(settings), *lanes), (0,))
    residuals = _residuals(spec, control, numbers, points, settings, True)
    local = _summation(plan)(residuals, jnp.stack([settings[index] for index in spec.free]))
    rows = jnp.concatenate([local.cost[None], local.sums, local.matrix.reshape(-1, *lanes)])
    return (rows.sum(1) if lanes else rows)[None]


def _read_header(header: Array) -> tuple[Control, Array]:
    """The control, and the numbers that the model captured."""
    return Control(*header[: len(Control._fields)]), header[len(Control._fields) :]


def _fit_tile(
    spec: Spec, control: Control, numbers: Array, tile: Tile, settings: Array, unused: Array
) -> list[Array]:
    """Minimise in each precision in turn, and judge the last."""
    size, held = len(spec.free), settings[: spec.n_params]
    params, limits = jnp.stack([held[index] for index in spec.free]), settings[spec.n_params :]
    bounds = (limits[:size], limits[size : 2 * size]) if spec.bounded else None
    skip = unused | (tile.fault != 0)
    damping, steps = control.damping, jnp.zeros(skip.shape)

    for precision in spec.precisions:
        last = precision == spec.precisions[-1]
        resolution = max(spec.curve.resolution, float(np.finfo(precision).eps))
        factoring = _factoring(spec, resolution)
        # The loop aims a little inside the test, so that rounding cannot fail what it passed.
        tol, dof = 0.9 * control.tol * last, tile.n_points - spec.n_moving
        goal = lm.Goal(bounds, tol, dof, control.known_variance, tile.size, resolution)
        goal = jax.tree.map(functools.partial(jnp.asarray, dtype=precision), goal)
        residuals = _residuals(spec, control, numbers, tile.points[precision], settings, last)
        start = params.astype(precision)
        start = start if goal.bounds is None else jnp.clip(start, *goal.bounds)
        limit = control.steps if last else control.rough_steps
        limit = jnp.minimum(limit, control.budget - steps.max())
        bends = not spec.plan.lanes and spec.curve.traced
        state = lm.minimize(
            functools.partial(_summation(spec.plan), residuals),
            lm.start(start, factoring, 3 * last, jnp.asarray(damping, precision), skip),
            goal,
            factoring,
            functools.partial(_keep_going, control, goal, limit, last),
            functools.partial(linearize.bend, residuals) if bends else None,
            spec.moving,
            spec.evaluations,
        )
        steps += jnp.maximum(state.steps, 0)
        if not last:
            # A step within a standard error is safe to take unseen: the next stage looks at it.
            short = lm.is_within(state, goal, 1.0) & (state.predicted > 0)
            short &= steps < control.budget
            reached = jnp.where(short, state.trial, state.params)
            params = jnp.where(reached != start, reached, params)  # what stood still is not rounded
            for exact, rounded in zip(bounds or (), goal.bounds or (), strict=True):
                params = jnp.where(reached == rounded, exact, params)
            damping, steps = jnp.minimum(state.damping, damping), steps + short

    if spec.n_moving:
        tol = jnp.maximum(control.tol, _least_tol(spec)).astype(precision)
        verdict = judge(state, goal, factoring, tol, spec.moving)
    else:  # only the triangle is wanted
        status = jnp.where(jnp.isfinite(state.local.cost), Status.CONVERGED, Status.NOT_FINITE)
        zero = jnp.zeros_like(steps)
        verdict = Verdict(status, zero, zero, zero, zero, state.local.matrix)
    return _results(spec, tile, settings, state._replace(steps=steps), verdict)


def _results(
    spec: Spec, tile: Tile, settings: Array, state: lm.State, verdict: Verdict
) -> list[Array]:
    """The rows of a `Solution` for the tile, one or several to an array."""
    size, lanes, local = len(spec.free), state.steps.shape, state.local
    found = dict(zip(spec.free, state.params, strict=True))
    params = [found.get(index, settings[index]) for index in range(spec.n_params)]
    if spec.n_moving:
        unmoved = ((0, size - spec.n_moving),) + ((0, 0),) * len(lanes)
        correlation = jnp.pad(verdict.correlation, (unmoved[0], *unmoved))
        errors = [jnp.pad(verdict.stderr, unmoved), *(correlation[i, :i] for i in range(1, size))]
    else:
        errors = [jnp.zeros((size * (size + 1) // 2, *lanes))]
    scale = settings[-1] if spec.loss in SHAPES else jnp.full(lanes, np.nan)
    status = jnp.where(tile.fault != 0, tile.fault, verdict.status)
    spoiled = lm.once(status >= Status.NOT_FINITE)

    def if_sound(*parts: Array) -> list[Array]:
        return [jnp.where(spoiled, np.nan, part) for part in parts]

    return [
        *if_sound(local.cost, local.sums, verdict.variance),
        *(scale, tile.tss, tile.n_points, verdict.dof, state.steps, status),
        *if_sound(*params, *errors),
        *([] if spec.moving is None else [verdict.upper]),
    ]


def _factoring(spec: Spec, resolution: float) -> Factoring:
    if spec.plan.lanes:
        return Factoring.by_normal_equations(resolution)
    if not spec.curve.traced:  # the error of a derivative by central differences
        resolution = max(3e-9, resolution ** (2 / 3))
    return Factoring.by_qr(resolution)


def _least_tol(spec: Spec) -> float:
    """Polishing goes as far as it can, but success asks no more than this."""
    return 0.0 if spec.plan.lanes else 1e-6 if spec.curve.traced else 1e-4


def _summation(plan: Plan) -> Callable[[Residuals, Array], lm.Local]:
    if not plan.lanes:
        return linearize.triangle_by_blocks
    return linearize.gram_by_blocks if plan.cpu else linearize.gram_at_once


def _residuals(
    spec: Spec, control: Control, numbers: Array, points: Points, settings: Array, reports: bool
) -> Residuals:
    dtype = points.y.dtype
    settings = settings.astype(dtype)
    one = control.one.astype(dtype) if spec.plan.cpu else None

    def model(params: Array) -> Any:
        found = dict(zip(spec.free, params, strict=True))
        values = [found.get(index, settings[index]) for index in range(spec.n_params)]
        return spec.curve.at(numbers, values, spec.free, one)

    def log(x: Array) -> Array:
        return jnp.log(x) if one is None else Elementary(one).log(x)

    return Residuals(
        model, spec.curve.pointwise, points, OBJECTIVES[spec.loss], settings[-1], log, reports
    )


def _keep_going(
    control: Control, goal: lm.Goal, limit: Array, last: bool, state: lm.State, count: Array
) -> Array:
    done = state.done
    if not last:
        done |= lm.is_within(state, goal, (_REACH * control.tol).astype(goal.tol.dtype))
    unfinished = jnp.sum(~done, dtype=np.int32)
    first = (count < 0) & (last | (limit > 0))
    return first | ((count >= 0) & (count < limit) & (unfinished > control.patience))
