"""The sums over points that turn a model and its data into a `Local` picture of the cost."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.model.curves import Columns
from jaxfit.solvers.linalg import row, row_sums, stacked, total, triangularize, with_row
from jaxfit.solvers.lm import Local
from jaxfit.solvers.objectives import OBJECTIVES, Objective

_GROUP_VALUES = 6144


class Points(NamedTuple):
    """A tile's data in blocks of points: arrays of shape `(blocks, points in a block, *lanes)`.

    An array that all fits share has no lanes.
    """

    y: Array  # NaN where a point is not used
    weight: Array | None  # 1 / sigma
    arrays: Sequence[Array]  # what the model reads; whole, not in blocks, unless it is pointwise
    blocks: Array | int  # how many hold data


class Block(NamedTuple):
    """One block of `Points`."""

    number: Any
    y: Array
    weight: Array | None
    arrays: list[Array]


class Residuals(NamedTuple):
    """Everything that the rows [J r] depend on but the parameters."""

    model: Callable[[Array], Columns]
    pointwise: bool
    points: Points
    objective: Objective
    scale: Array | None
    log: Callable[[Array], Array]
    reports: bool  # whether to fill `Local.sums`: chi-square, RSS and the absolute residuals

    def block(self, index: Any) -> Block:
        points = self.points
        weight = None if points.weight is None else row(points.weight, index)
        arrays = [row(array, index) for array in points.arrays] if self.pointwise else []
        return Block(index, row(points.y, index), weight, arrays)

    def by_block(self, params: Array) -> Callable[[Block], list[Array]]:
        """The model and its derivatives on one block at a time."""
        columns, points = self.model(params), self.points
        if self.pointwise:
            return lambda block: columns(block.arrays)
        whole = [_in_blocks(each, points.y.shape) for each in columns(points.arrays)]
        return lambda block: [row(each, block.number) for each in whole]

    def rows(
        self, block: Block, value: Array, columns: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        """The columns of [J r] on a block, and the other terms to add up; zero on unused points."""
        _, y, weight, _ = block
        if weight is not None and weight.ndim < y.ndim:
            weight = weight[:, None]
        terms = self.objective(y, value, weight, self.scale, self.log)
        used, zero = y == y, jnp.zeros_like(y)
        jacobian = []
        for column in columns:
            column = column if terms.weight is None else column * terms.weight
            jacobian.append(jnp.where(used & jnp.isfinite(column), column, zero))
        others = [] if terms.cost is None else [terms.cost]
        if self.reports:
            plain = y - value
            if terms.cost is not None:
                others.append((plain if weight is None else plain * weight) ** 2)
            if weight is not None:
                others.append(plain**2)
            others.append(jnp.abs(plain))
        residual, *others = (jnp.where(used, term, zero) for term in (terms.residual, *others))
        return [*jacobian, residual], others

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
    # XLA 0.12 runs a loop as separate, slower kernels if an operation in it touches over 256 kB. So
    # the pairs of columns go in groups, and each turn fetches the next one's block of the tile.
    pairs = np.array(np.triu_indices(size))
    groups = np.array_split(pairs, -(-pairs.shape[1] * lanes // _GROUP_VALUES), axis=1)

    def add(number: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        products, sums, scratch, block = state
        value, *columns = evaluate(block)
        rows, terms = residuals.rows(block, value, columns)
        for index, each in enumerate(rows + terms):
            scratch = with_row(scratch, index, each)
        for index, (first, second) in enumerate(groups):
            left, right = _take(scratch, first), _take(scratch, second)
            products[index] += total(left[:, i] * right[:, i] for i in range(depth))
        sums += total(scratch[size:, i] for i in range(depth))
        return products, sums, scratch, residuals.block(number + 1)

    zeros = functools.partial(jnp.zeros, dtype=params.dtype)
    products = [zeros((group.shape[1], lanes)) for group in groups]
    state = products, zeros((others, lanes)), zeros((size + others, depth, lanes))
    products, sums, *_ = lax.fori_loop(
        jnp.int32(0), jnp.int32(points.blocks), add, (*state, residuals.block(np.int32(0)))
    )
    return residuals.local(jnp.concatenate(products), products[-1][-1], sums)


def gram_at_once(residuals: Residuals, params: Array) -> Local:
    """A'A by sums over all the points: for a GPU, and inside a caller's own program."""
    block = residuals.block(0)
    value, *columns = residuals.by_block(params)(block)
    rows, terms = residuals.rows(block, value, columns)
    pairs = zip(*np.triu_indices(len(rows)), strict=True)
    addends = [rows[i] * rows[j] for i, j in pairs] + terms
    zeros = [np.zeros((), params.dtype)] * len(addends)
    sums = jnp.stack(lax.reduce(addends, zeros, lambda a, b: list(map(lax.add, a, b)), (0,)))
    count = len(addends) - len(terms)
    return residuals.local(sums[:count], sums[count - 1], sums[count:])


def triangle_by_blocks(residuals: Residuals, params: Array) -> Local:
    """The QR triangle of one fit's [J r], folding in one block of points after another."""
    evaluate, points = residuals.by_block(params), residuals.points

    def of_block(number: Any) -> tuple[Array, Array]:
        block = residuals.block(number)
        value, *columns = evaluate(block)
        rows, terms = residuals.rows(block, value, columns)
        sums = row_sums(stacked(terms)) if terms else jnp.zeros(0, params.dtype)
        return triangularize(stacked(rows)), sums

    def add(block: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        upper, sums = of_block(block)
        return triangularize(jnp.concatenate([state[0], upper]).T), state[1] + sums

    if len(points.y) == 1:
        upper, sums = of_block(0)
    else:
        size = len(params) + 1
        shapes = (size, size), _count_others(residuals)
        empty = tuple(jnp.zeros(shape, params.dtype) for shape in shapes)
        upper, sums = lax.fori_loop(np.int32(0), points.blocks, add, empty)
    return residuals.local(upper, total(upper[:, -1] ** 2), sums)


def bend(residuals: Residuals, params: Array, step: Array) -> Array:
    """J'(f(p + d) - f(p) - J d) for one fit: how the model curves away from its tangent."""
    here, there = residuals.by_block(params), residuals.by_block(params + step)

    def add(number: Array, pull: Array) -> Array:
        block = residuals.block(number)
        value, *columns = here(block)
        rows, _ = residuals.rows(block, value, [*columns, there(block)[0] - value])
        table = stacked(rows[:-1])  # J, and the change in the model
        away = table[-1] - total(table[j] * step[j] for j in range(len(step)))
        return pull + row_sums(table[:-1] * away)

    return lax.fori_loop(np.int32(0), residuals.points.blocks, add, jnp.zeros_like(params))


def _take(rows: Array, indices: np.ndarray) -> Array:
    return rows.at[indices.astype(np.int32)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )
