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


def load_tile(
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
    blocks = 1 if room == 1 else ceil_divide(control.n_points, plan.depth)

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
