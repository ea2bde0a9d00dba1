"""The function that is compiled: it loads each tile of a chunk, fits it and judges it."""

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
from jaxfit.engine.tiles import Tile, ceil_divide, load_tile
from jaxfit.model.elementary import Elementary
from jaxfit.solvers import linearize, lm
from jaxfit.solvers.linalg import Factoring, stacked
from jaxfit.solvers.linearize import Points, Residuals
from jaxfit.solvers.objectives import OBJECTIVES, SHAPES
from jaxfit.solvers.verdict import Verdict, judge
from jaxfit.status import Status

# A float32 stage may stop this many times `tol` away, since its last step is still to be taken.
_REACH = 60
_DIFFERENCE_ERROR = 3e-9  # of a derivative by finite differences


def fit_chunk(
    spec: Spec,
    header: Array,
    settings: Array,
    y: Array,
    gaps: Array,
    sigma: Any,
    arrays: Sequence[Array],
) -> Array:
    """Fit the first `count` rows of `y`, `(chunk, width)`, and return the table of a `Solution`.

    `settings` has a column for each fit: its parameters, then its lower and upper bounds if there
    are any, then the scale of a robust loss.
    """
    plan = spec.plan
    control = Control(*header[: len(Control._fields)])
    numbers = header[len(Control._fields) :]
    lanes = max(plan.lanes, 1)

    def one_tile(index: Array, table: Array) -> Array:
        first = index * lanes
        tile = load_tile(spec, control, first, y, gaps, sigma, arrays)
        values = lax.dynamic_slice_in_dim(settings, first, lanes, 1)
        unused = first + jnp.arange(lanes, dtype=np.int32) >= control.count
        if not plan.lanes:
            values, unused = values[:, 0], unused[0]
        results = _fit_tile(spec, control, numbers, tile, values, unused)
        return lax.dynamic_update_slice_in_dim(table, results.reshape(-1, lanes), first, 1)

    height = Solution.height(spec.n_params, len(spec.free), spec.moving)
    table = jnp.zeros((height, plan.chunk))
    if plan.tiles == 1:
        return one_tile(jnp.int32(0), table)
    return lax.fori_loop(np.int32(0), ceil_divide(control.count, lanes), one_tile, table)


def _fit_tile(
    spec: Spec, control: Control, numbers: Array, tile: Tile, settings: Array, unused: Array
) -> Array:
    plan, free, n_params = spec.plan, spec.free, spec.n_params
    size = len(free)
    held = settings[:n_params]
    params = jnp.stack([held[index] for index in free])
    bounds = None
    if spec.bounded:
        bounds = (
            settings[n_params : n_params + size],
            settings[n_params + size : n_params + 2 * size],
        )
    skip = unused | (tile.fault != 0)
    moving = size if spec.moving is None else spec.moving
    damping, steps = control.damping, jnp.zeros_like(tile.size)

    for precision in spec.precisions:
        last = precision == spec.precisions[-1]
        resolution = max(spec.curve.resolution, float(np.finfo(precision).eps))
        factoring = _factoring(spec, resolution)
        # The loop aims a little inside the test, so that rounding cannot fail what it passed.
        goal = lm.Goal(
            bounds,
            0.9 * control.tol * last,
            tile.n_points - moving,
            control.known_variance,
            tile.size,
            resolution,
        )
        goal = jax.tree.map(lambda each, precision=precision: jnp.asarray(each, precision), goal)
        residuals = _residuals(spec, control, numbers, tile.points[precision], settings, last)
        start = params.astype(precision)
        start = start if goal.bounds is None else jnp.clip(start, *goal.bounds)
        state = lm.start(start, factoring, 3 * last, jnp.asarray(damping, precision), skip)
        limit = jnp.minimum(
            control.steps if last else control.rough_steps, control.budget - steps.max()
        )
        state = lm.minimize(
            functools.partial(_summation(plan), residuals),
            state,
            goal,
            factoring,
            functools.partial(_keep_going, control, goal, limit, last),
            functools.partial(linearize.bend, residuals)
            if not plan.lanes and spec.curve.traced
            else None,
            spec.moving,
            spec.evaluations,
        )
        steps += jnp.maximum(state.steps, 0)
        if not last:
            # A step within a standard error is safe to take unseen: the next stage looks at it.
            short = (
                lm.is_within(state, goal, 1.0) & (steps < control.budget) & (state.predicted > 0)
            )
            reached = jnp.where(short, state.trial, state.params)
            params = jnp.where(reached != start, reached, params)  # what stood still is not rounded
            for exact, rounded in zip(bounds or (), goal.bounds or (), strict=True):
                params = jnp.where(reached == rounded, exact, params)
            damping, steps = jnp.minimum(state.damping, damping), steps + short

    cost, matrix, sums = state.local
    zero = jnp.zeros_like(steps)
    if moving:
        tol = jnp.maximum(control.tol, _least_tol(spec)).astype(precision)
        verdict = judge(state, goal, factoring, tol, spec.moving)
    else:  # only the sums are wanted
        status = jnp.where(jnp.isfinite(cost), Status.CONVERGED, Status.NOT_FINITE)
        verdict = Verdict(status, zero, zero, zero, zero, factoring.unpacked(matrix))
    status = jnp.where(tile.fault != 0, tile.fault, verdict.status)
    spoiled = status >= Status.NOT_FINITE
    found = dict(zip(free, state.params, strict=True))
    estimates = [
        stacked([found.get(index, held[index]).astype(float) for index in range(n_params)])
    ]
    unmoved = ((0, size - moving),) + ((0, 0),) * zero.ndim
    if moving:
        correlation = jnp.pad(verdict.correlation, (unmoved[0], *unmoved))
        estimates += [jnp.pad(verdict.stderr, unmoved), *(correlation[i, :i] for i in range(size))]
    else:
        estimates.append(jnp.zeros((size * (size + 1) // 2, *zero.shape)))
    scale = settings[-1] if spec.loss in SHAPES else zero + np.nan
    parts = [
        jnp.where(spoiled, np.nan, jnp.stack([cost, *sums, verdict.variance])),
        jnp.stack([scale, tile.tss, tile.n_points, verdict.dof, steps, status], dtype=float),
        jnp.where(spoiled, np.nan, jnp.concatenate(estimates, dtype=float)),
    ]
    if spec.moving is not None:
        parts.append(verdict.upper.reshape(-1, *zero.shape))
    return jnp.concatenate(parts, dtype=float)


def _factoring(spec: Spec, resolution: float) -> Factoring:
    if spec.plan.lanes:
        return Factoring.by_normal_equations(resolution)
    return Factoring.by_qr(resolution if spec.curve.traced else _DIFFERENCE_ERROR)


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
    one = control.one.astype(dtype) if spec.plan.lanes and spec.plan.cpu else None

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
        done |= lm.is_within(state, goal, (_REACH * control.tol).astype(goal.tol.dtype)) & (
            count >= 0
        )
    unfinished = jnp.sum(~done, dtype=np.int32)
    first = (count < 0) & (last | (limit > 0))
    return first | ((count >= 0) & (count < limit) & (unfinished > control.patience))
