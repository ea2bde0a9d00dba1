"""The sums over points that turn a model and its data into a `Local` picture of the cost."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.model.curves import Columns
from jaxfit.solvers.linalg import row, total, triangularize, with_row
from jaxfit.solvers.lm import Local
from jaxfit.solvers.objectives import OBJECTIVES, Objective


class Points(NamedTuple):
    """The data of a tile in blocks of points: arrays of shape `(blocks, points in a block, *lanes)`.

    An array that all fits share has no lanes.
    """

    y: Array  # NaN where a point is not used
    weight: Array | None  # 1 / sigma
    arrays: Sequence[Array]  # what the model reads; whole, not in blocks, unless it is pointwise
    blocks: Array | int  # how many hold data


class Residuals(NamedTuple):
    """Everything that the rows [J r] depend on but the parameters."""

    model: Callable[[Array], Columns]
    pointwise: bool
    points: Points
    objective: Objective
    scale: Array | None
    log: Callable[[Array], Array]
    reports: (
        bool  # whether `Local.sums` is wanted: chi-square, and the squared and absolute residuals
    )

    def by_block(self, params: Array) -> Callable[[Any], list[Array]]:
        """The model and its derivatives on one block at a time."""
        columns, points = self.model(params), self.points
        if self.pointwise:
            return lambda block: columns([row(array, block) for array in points.arrays])
        whole = [_in_blocks(each, points.y.shape) for each in columns(points.arrays)]
        return lambda block: [row(each, block) for each in whole]

    def rows(
        self, block: Any, value: Array, columns: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        """The columns of [J r] on a block, and the other terms to add up; zero on unused points."""
        y, weight = row(self.points.y, block), self.points.weight
        if weight is not None:
            weight = row(weight, block)
            weight = weight[:, None] if weight.ndim < y.ndim else weight
        terms = self.objective(y, value, weight, self.scale, self.log)
        used, zero = y == y, jnp.zeros_like(y)
        jacobian = []
        for column in columns:
            column = column if terms.weight is None else column * terms.weight
            jacobian.append(jnp.where(used & jnp.isfinite(column), column, zero))
        others = [] if terms.cost is None else [terms.cost]
        if self.reports:
            plain = y - value
            others += (
                [] if terms.cost is None else [(plain if weight is None else plain * weight) ** 2]
            )
            others += [] if weight is None else [plain**2]
            others += [jnp.abs(plain)]
        return [*jacobian, jnp.where(used, terms.residual, zero)], [
            jnp.where(used, o, zero) for o in others
        ]

    def local(self, matrix: Array, square: Array, sums: Array) -> Local:
        """`square` is r'r, which is the cost, chi-square and RSS unless `sums` holds its own."""
        cost, *rest = [square, *sums] if self.objective is OBJECTIVES["squared"] else sums
        if not self.reports:
            return Local(cost, matrix, sums[:0])
        chi2, *rest = [cost, *rest] if self.objective is OBJECTIVES["squared"] else rest
        return Local(cost, matrix, jnp.stack([chi2, [chi2, *rest][-2], rest[-1]]))


def _in_blocks(values: Array, shape: tuple[int, ...]) -> Array:
    padding = [(0, shape[0] * shape[1] - len(values))] + [(0, 0)] * (values.ndim - 1)
    return jnp.pad(values, padding).reshape(shape)


def _count_others(residuals: Residuals) -> int:
    other_loss = residuals.objective is not OBJECTIVES["squared"]
    return other_loss + residuals.reports * (1 + other_loss + (residuals.points.weight is not None))


def gram_by_blocks(residuals: Residuals, params: Array) -> Local:
    """A'A for a CPU: a few points at a time, whose rows stay in the first-level cache."""
    points, size = residuals.points, len(params) + 1
    _, depth, lanes = points.y.shape
    evaluate, others = residuals.by_block(params), _count_others(residuals)
    first, second = np.tril_indices(size)

    def add(block: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        products, sums, scratch = state
        value, *columns = evaluate(block)
        rows, terms = residuals.rows(block, value, columns)
        for index, each in enumerate(rows + terms):
            scratch = with_row(scratch, index, each)
        flat = scratch.reshape(-1, lanes)
        products += total(
            _take(flat, first * depth + i) * _take(flat, second * depth + i) for i in range(depth)
        )
        return products, sums + total(scratch[size:, i] for i in range(depth)), scratch

    shapes = (len(first), lanes), (others, lanes), (size + others, depth, lanes)
    empty = tuple(jnp.zeros(shape, params.dtype) for shape in shapes)
    products, sums, _ = lax.fori_loop(np.int32(0), points.blocks, add, empty)
    return residuals.local(_symmetric(products, size), products[-1], sums)


def gram_at_once(residuals: Residuals, params: Array) -> Local:
    """A'A for a GPU: sums over all the points, which XLA fuses with the model."""
    value, *columns = residuals.by_block(params)(0)
    rows, terms = residuals.rows(0, value, columns)
    pairs = zip(*np.tril_indices(len(rows)), strict=True)
    addends = [rows[i] * rows[j] for i, j in pairs] + terms
    zeros = [np.zeros((), params.dtype)] * len(addends)
    sums = jnp.stack(lax.reduce(addends, zeros, lambda a, b: list(map(lax.add, a, b)), (0,)))
    count = len(addends) - len(terms)
    return residuals.local(_symmetric(sums[:count], len(rows)), sums[count - 1], sums[count:])


def triangle_by_blocks(residuals: Residuals, params: Array) -> Local:
    """The QR triangle of one fit's [J r], folding in one block of points after another."""
    evaluate, points = residuals.by_block(params), residuals.points

    def of_block(block: Any) -> tuple[Array, Array]:
        value, *columns = evaluate(block)
        rows, terms = residuals.rows(block, value, columns)
        sums = _add_up(jnp.stack(terms)) if terms else jnp.zeros(0, params.dtype)
        return triangularize(jnp.stack(rows)), sums

    def add(block: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        upper, sums = of_block(block)
        return triangularize(jnp.concatenate([state[0], upper]).T), state[1] + sums

    if len(points.y) == 1:
        upper, sums = of_block(0)
    else:
        size = len(params) + 1
        empty = (
            jnp.zeros((size, size), params.dtype),
            jnp.zeros(_count_others(residuals), params.dtype),
        )
        upper, sums = lax.fori_loop(np.int32(0), points.blocks, add, empty)
    return residuals.local(upper, total(upper[:, -1] ** 2), sums)


def bend(residuals: Residuals, params: Array, step: Array) -> Array:
    """J'(f(p + d) - f(p) - J d) for one fit: how the model curves away from its tangent."""
    here, there = residuals.by_block(params), residuals.by_block(params + step)

    def add(block: Array, pull: Array) -> Array:
        value, *columns = here(block)
        (*jacobian, change, _), _ = residuals.rows(
            block, value, [*columns, there(block)[0] - value]
        )
        away = change - total(column * step[j] for j, column in enumerate(jacobian))
        return pull + jnp.matmul(jnp.stack(jacobian), away, precision=lax.Precision.HIGHEST)

    return lax.fori_loop(np.int32(0), residuals.points.blocks, add, jnp.zeros_like(params))


def _add_up(terms: Array) -> Array:
    return jnp.matmul(terms, jnp.ones_like(terms[0]), precision=lax.Precision.HIGHEST)


def _take(rows: Array, indices: np.ndarray) -> Array:
    return rows.at[indices.astype(np.int32)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


def _symmetric(packed: Array, size: int) -> Array:
    """The full matrix from its lower triangle, row by row."""
    i, j = np.indices((size, size))
    high, low = np.maximum(i, j), np.minimum(i, j)
    return _take(packed, (high * (high + 1) // 2 + low).ravel()).reshape(size, size, -1)
