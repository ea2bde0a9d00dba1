"""Inside a kernel: load one tile of a chunk, and check and sum its data."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.engine.plan import Plan
from jaxfit.engine.spec import Control, Spec
from jaxfit.model.curves import Curve
from jaxfit.solvers.linalg import row, row_sums, total, with_row
from jaxfit.solvers.linearize import Points
from jaxfit.status import Status


class Tile(NamedTuple):
    """A tile's data, and what is known about it before any fitting."""

    points: dict[str, Points]  # by precision
    n_points: Array
    size: Array
    tss: Array
    fault: Array  # a status, or 0


def ceil_divide(count: Array, size: int) -> Array:
    return lax.div(count.astype(np.int32) + (size - 1), np.int32(size))


class Chunk(NamedTuple):
    """The data of a kernel's call: `(chunk, width)` where each fit has its own, else flat."""

    y: Any
    gaps: Any  # added to y: NaN drops a point from every fit
    sigma: Any
    arrays: Sequence[Any]  # what the model reads


def load_tile(spec: Spec, control: Control, first: Array, chunk: Chunk) -> Tile:
    """Turn a tile's rows so that fits lie last, in each precision, and check and sum its data."""
    y, gaps, sigma, arrays = chunk
    plan, curve, finest = spec.plan, spec.curve, spec.precisions[-1]
    room, pairs = plan.width // plan.depth, list(zip(arrays, curve.own, strict=True))
    blocks = 1 if room == 1 else ceil_divide(control.n_points, plan.depth)

    def piece(array: Array, block: Array) -> Array:
        if array.ndim == 1:
            return lax.dynamic_slice_in_dim(array, block * plan.depth, plan.depth).astype(finest)
        corner, shape = (first, block * plan.depth), (max(plan.lanes, 1), plan.depth)
        part = lax.dynamic_slice(array, corner, shape).astype(finest)
        return part.T if plan.lanes else part[0]

    def read(block: Array) -> tuple[Array, Array | None, list[Array]]:
        values = piece(y, block) + _across(plan, piece(gaps, block))
        own_x = [piece(array, block) for array, own in pairs if own]
        for x in own_x:  # NaN drops the point, and an infinity spoils the fit
            values += jnp.where(jnp.isfinite(x), 0, x * x)
        weight = None
        if sigma is not None:
            deviation = piece(sigma, block)
            weight = jnp.where((deviation > 0) & (deviation < np.inf), 1 / deviation, np.nan)
        return values, weight, own_x if curve.pointwise else []

    def gather(function: Callable[[Array], Any]) -> Any:
        def add(block: Array, whole: Any) -> Any:
            return jax.tree.map(lambda a, b: with_row(a, block, b), whole, function(block))

        one = jax.eval_shape(function, np.int32(0))
        empty = jax.tree.map(lambda a: jnp.zeros((room, *a.shape), a.dtype), one)
        return _over(blocks, add, empty)

    def rounded(block: Array) -> Any:
        return jax.tree.map(lambda a: row(a, block).astype(np.float32), loaded[finest])

    def inputs(own_x: list[Array]) -> list[Array]:
        if not curve.pointwise:
            return [_whole(array, first, plan, curve) if own else array for array, own in pairs]
        turned = iter(own_x)
        return [next(turned) if own else array.reshape(room, plan.depth) for array, own in pairs]

    loaded = {finest: gather(read)}
    if len(spec.precisions) > 1:
        loaded["float32"] = gather(rounded)
    points = {name: Points(v, w, inputs(own_x), blocks) for name, (v, w, own_x) in loaded.items()}
    return Tile(points, *_survey(spec, points[finest]))


def _survey(spec: Spec, points: Points) -> tuple[Array, Array, Array, Array]:
    """For each fit: its count of points, their weighted norm, their spread, and any fault."""
    plan, (values, weights, _, blocks) = spec.plan, points

    def add_up(terms: Array) -> Array:
        if not plan.lanes:
            return row_sums(terms[None])[0]
        return total(terms) if plan.cpu else terms.sum(0)

    def first_pass(block: Array, sums: list[Array]) -> list[Array]:
        part = row(values, block)
        used = part == part
        weight = 1 if weights is None else _across(plan, row(weights, block))
        terms = [jnp.ones_like(part), part, (part * weight) ** 2]
        terms += [] if weights is None else [weight * jnp.ones_like(part)]
        return [s + add_up(jnp.where(used, term, 0)) for s, term in zip(sums, terms, strict=True)]

    def second_pass(block: Array, tss: Array) -> Array:
        part = row(values, block)
        return tss + add_up(jnp.where(part == part, (part - mean) ** 2, 0))

    zero = jnp.zeros_like(values[0, 0])
    n_sums = 3 + (weights is not None)
    count, sum_y, squares, *sum_weights = _over(blocks, first_pass, [zero] * n_sums)
    mean = sum_y / count
    tss = _over(blocks, second_pass, zero)
    rounding = count * np.finfo(values.dtype).eps * mean  # of the mean
    tss = jnp.where(tss <= count * rounding**2, 0, tss)
    fault = jnp.where(jnp.isfinite(sum_y), 0, Status.NOT_FINITE)
    if sum_weights:
        fault = jnp.where(jnp.isnan(sum_weights[0]), Status.BAD_SIGMA, fault)
    fault = jnp.where(count < max(spec.n_moving, 1), Status.TOO_FEW_POINTS, fault)
    return count, jnp.sqrt(squares), tss, fault


def _over(blocks: Array | int, add: Callable[[Array, Any], Any], state: Any) -> Any:
    if isinstance(blocks, int):  # there is room for only one
        return add(jnp.int32(0), state)
    return lax.fori_loop(np.int32(0), blocks, add, state)


def _across(plan: Plan, array: Array) -> Array:
    """A block that all fits share, so that it broadcasts along the lanes."""
    return array[:, None] if plan.lanes and array.ndim == 1 else array


def _whole(array: Array, first: Array, plan: Plan, curve: Curve) -> Array:
    rows = lax.dynamic_slice_in_dim(array, first, max(plan.lanes, 1))[:, : curve.size]
    return rows.T if plan.lanes else rows[0]
