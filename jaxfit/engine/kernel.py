"""The function that is compiled: it loads each tile of a chunk, fits it and judges it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.engine.batch import Solution
from jaxfit.engine.plan import Plan
from jaxfit.model.curves import Curve
from jaxfit.model.elementary import Elementary
from jaxfit.solvers import linearize, lm
from jaxfit.solvers.linalg import Factoring, row, row_sums, total, with_row
from jaxfit.solvers.linearize import Points, Residuals
from jaxfit.solvers.objectives import OBJECTIVES, SHAPES
from jaxfit.solvers.verdict import Verdict, judge
from jaxfit.status import Status

# A float32 stage may stop this many times `tol` away, since its last step is still to be taken.
_REACH = 60
_DIFFERENCE_ERROR = 3e-9  # of a derivative by finite differences


class Spec(NamedTuple):
    """Everything that a compilation depends on."""

    curve: Curve
    n_params: int
    free: tuple[int, ...]
    moving: int | None
    loss: str
    sigma_rank: int  # 0 for none, 1 for shared, 2 for one per fit
    bounded: bool
    plan: Plan
    precisions: tuple[str, ...]  # of the stages; the last is judged
    evaluations: int | None = None  # fixed for a GPU


class Control(NamedTuple):
    """What may change between calls of a kernel. It travels as one vector, ahead of the numbers."""

    count: Any  # of fits in the chunk
    n_points: Any
    rough_steps: Any  # in the stage before the last
    steps: Any  # in the last stage
    budget: Any  # in both together
    patience: Any  # a tile moves on once no more than this many of its fits are unfinished
    tol: Any
    damping: Any
    known_variance: Any
    one: Any = 1.0


class Tile(NamedTuple):
    """A tile's data, and what is known about it before any fitting."""

    points: dict[str, Points]  # by precision
    n_points: Array
    size: Array
    tss: Array
    fault: Array  # a status, or 0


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
        tile = _load(spec, control, first, y, gaps, sigma, arrays)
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
    return lax.fori_loop(np.int32(0), _ceil(control.count, lanes), one_tile, table)


def _ceil(count: Array, size: int) -> Array:
    return lax.div(count.astype(np.int32) + (size - 1), np.int32(size))


def _load(
    spec: Spec,
    control: Control,
    first: Array,
    y: Array,
    gaps: Array,
    sigma: Any,
    arrays: Sequence[Array],
) -> Tile:
    """Turn a tile's rows so that fits lie last, in each precision, and check and sum its data."""
    plan, curve = spec.plan, spec.curve
    room = plan.width // plan.depth
    blocks = 1 if room == 1 else _ceil(control.n_points, plan.depth)

    def piece(array: Array, block: Array) -> Array:
        if array.ndim == 1:
            return lax.dynamic_slice_in_dim(array, block * plan.depth, plan.depth)
        part = lax.dynamic_slice(
            array, (first, block * plan.depth), (max(plan.lanes, 1), plan.depth)
        )
        return part.T if plan.lanes else part[0]

    def across(array: Array) -> Array:
        return array[:, None] if plan.lanes and array.ndim == 1 else array

    def add_up(terms: Array) -> Array:
        if not plan.lanes:
            return row_sums(terms[None])[0]
        return total(terms) if plan.cpu else terms.sum(0)

    def read(block: Array) -> tuple[Array, Array | None, list[Array]]:
        values = piece(y, block) + across(piece(gaps, block))
        own = [piece(array, block) for array, own in zip(arrays, curve.own, strict=True) if own]
        for x in own:  # NaN drops the point, and an infinity spoils the fit
            values += jnp.where(jnp.isfinite(x), 0, x * x)
        weight = None
        if sigma is not None:
            deviation = piece(sigma, block)
            weight = jnp.where((deviation > 0) & (deviation < np.inf), 1 / deviation, np.nan)
        return values, weight, own if curve.pointwise else []

    def over_blocks(add: Callable[[Array, Any], Any], state: Any) -> Any:
        return (
            add(jnp.int32(0), state)
            if room == 1
            else lax.fori_loop(np.int32(0), blocks, add, state)
        )

    def gather(function: Callable[[Array], Any]) -> Any:
        empty = jax.tree.map(
            lambda each: jnp.zeros((room, *each.shape), each.dtype),
            jax.eval_shape(function, np.int32(0)),
        )
        return over_blocks(
            lambda block, whole: jax.tree.map(
                lambda a, b: with_row(a, block, b), whole, function(block)
            ),
            empty,
        )

    loaded = {"float64": gather(read)}
    if "float32" in spec.precisions:
        loaded["float32"] = gather(
            lambda b: jax.tree.map(lambda a: row(a, b).astype(np.float32), loaded["float64"])
        )
    values, weights, _ = loaded["float64"]

    def first_pass(block: Array, sums: list[Array]) -> list[Array]:
        part = row(values, block)
        used = part == part
        weight = 1 if weights is None else across(row(weights, block))
        terms = [jnp.ones_like(part), part, (part * weight) ** 2]
        terms += [] if weights is None else [weight * jnp.ones_like(part)]
        return [s + add_up(jnp.where(used, term, 0)) for s, term in zip(sums, terms, strict=True)]

    zero = jnp.zeros_like(values[0, 0])
    count, sum_y, squares, *sum_weights = over_blocks(
        first_pass, [zero] * (3 + (weights is not None))
    )
    mean = sum_y / count

    def second_pass(block: Array, tss: Array) -> Array:
        part = row(values, block)
        return tss + add_up(jnp.where(part == part, (part - mean) ** 2, 0))

    tss = over_blocks(second_pass, zero)
    tss = jnp.where(tss <= count * (count * 2e-16 * mean) ** 2, 0, tss)  # the mean's own rounding
    moving = len(spec.free) if spec.moving is None else spec.moving
    fault = jnp.where(jnp.isfinite(sum_y), 0, Status.NOT_FINITE)
    if sum_weights:
        fault = jnp.where(jnp.isnan(sum_weights[0]), Status.BAD_SIGMA, fault)
    fault = jnp.where(count < max(moving, 1), Status.TOO_FEW_POINTS, fault)

    def inputs(own: list[Array]) -> list[Array]:
        if curve.pointwise:
            turned = iter(own)
            pairs = zip(arrays, curve.own, strict=True)
            return [next(turned) if own else a.reshape(room, plan.depth) for a, own in pairs]
        return [
            _whole(a, first, plan, curve) if own else a
            for a, own in zip(arrays, curve.own, strict=True)
        ]

    points = {name: Points(v, w, inputs(own), blocks) for name, (v, w, own) in loaded.items()}
    return Tile(points, count, jnp.sqrt(squares), tss, fault)


def _whole(array: Array, first: Array, plan: Plan, curve: Curve) -> Array:
    rows = lax.dynamic_slice_in_dim(array, first, max(plan.lanes, 1))[:, : curve.size]
    return rows.T if plan.lanes else rows[0]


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
        *(found.get(index, held[index]) for index in range(n_params)),
        *(verdict.stderr[i] if i < moving else zero for i in range(size)),
        *(verdict.correlation[i, j] if i < moving else zero for i in range(size) for j in range(i)),
    ]
    rows = [
        *(jnp.where(spoiled, np.nan, each) for each in (cost, *sums, verdict.variance)),
        settings[-1] if spec.loss in SHAPES else zero + np.nan,
        *(tile.tss, tile.n_points, verdict.dof, steps, status),
        *(jnp.where(spoiled, np.nan, each) for each in estimates),
    ]
    table = jnp.stack(rows, dtype=np.float64)
    if spec.moving is None:
        return table
    return jnp.concatenate([table, verdict.upper.reshape(-1, *steps.shape)])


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
