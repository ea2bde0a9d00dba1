"""Small triangular factorisations, written so that each vector lane holds another fit.

With A = [J r], the Jacobian beside the residual, all of them give the upper triangle

    [R z]      R'R = J'J,   R'z = J'r,
    [0 e]

from which the Gauss-Newton step is R^-1 z, and the fall in cost that it predicts is |z|^2.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def total(terms: Iterable[Array]) -> Array:
    """A short sum, spelled out: XLA vectorises this across lanes, and a reduction it may not."""
    return functools.reduce(operator.add, terms)


def row_sums(terms: Array) -> Array:
    """The sum of each row of `(k, n)`, folded so that most additions are of whole vectors."""
    for width in 32, 8:
        if terms.shape[1] % width == 0 and terms.shape[1] <= 8 * width:
            terms = total(
                terms[:, first : first + width] for first in range(0, terms.shape[1], width)
            )
    return terms.sum(1)


def stacked(rows: Sequence[Array]) -> Array:
    """`jnp.stack`, but each row is computed once, in a loop of its own that vectorises."""
    table = jnp.zeros((len(rows), *rows[0].shape), rows[0].dtype)
    for index, values in enumerate(rows):
        table = with_row(table, index, values)
    return table


def every(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.and_, terms)


def diagonal(matrix: Array) -> Array:
    size = len(matrix)
    return lax.slice_in_dim(matrix.reshape(size * size, *matrix.shape[2:]), 0, None, size + 1)


def row(matrix: Array, index: Array, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(matrix, index, axis, False, allow_negative_indices=False)


def with_row(matrix: Array, index: Array | int, values: Array) -> Array:
    return lax.dynamic_update_index_in_dim(matrix, values, index, 0, allow_negative_indices=False)


def _positions(like: Array) -> Array:
    return lax.broadcasted_iota(np.int32, like.shape, 0)


def _loop(count: int, body: Callable[[Array, Any], Any], state: Any) -> Any:
    return lax.fori_loop(np.int32(0), np.int32(count), body, state)


def cholesky(gram: Array, ridge: Array, floor: Array) -> Array:
    """The first p rows of the triangle of A'A. `gram` holds its upper half, row by row.

    `ridge` is added to the diagonal. A column whose squared distance from the earlier ones is not
    above its `floor` is dropped: its row is zero.
    """

    size = len(ridge) + 1

    def step(k: Array, upper: Array) -> Array:
        # The entries before the diagonal belong to the row above, and are not used.
        first = k * size - ((k * (k + 1)) >> 1)
        rest = lax.dynamic_slice_in_dim(gram, first, size, allow_negative_indices=False)
        rest -= total(row(above, k) * above for above in upper)
        # Only root k is needed, but picking its pivot out first would not vectorise.
        pivots = rest[:-1] + ridge
        roots = jnp.sqrt(jnp.where(pivots > floor, pivots, np.inf))
        at = _positions(rest)
        entries = jnp.where(at >= k, rest + jnp.where(at == k, row(ridge, k), 0), 0)
        return with_row(upper, k, entries / row(roots, k))

    return _loop(size - 1, step, jnp.zeros((size - 1, size, *gram.shape[1:]), gram.dtype))


def triangularize(columns: Array, floor: Array | None = None) -> Array:
    """The triangle of one fit's `columns`, `(k, rows)`, by modified Gram-Schmidt.

    On [J r] this is as stable as Householder's method (Bjorck, 1967). `floor` is as in `cholesky`.
    """
    size = len(columns)

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, upper = state
        column = row(columns, k)
        dots = row_sums(columns * column)
        pivot = row(dots, k)
        dropped = pivot <= (0 if floor is None else row(floor, k))
        scale = jnp.where(dropped, 0, 1 / jnp.sqrt(pivot))
        entries = jnp.where(_positions(dots) >= k, dots * scale, 0)
        return columns - (entries * scale)[:, None] * column, with_row(upper, k, entries)

    return _loop(size, step, (columns, jnp.zeros((size, size), columns.dtype)))[1]


def back_substitute(upper: Array, right: Array) -> Array:
    """Solve R x = `right`, `(p, ..., *lanes)`. A dropped column's unknown takes its `right`."""
    size = len(right)

    def step(i: Array, solution: Array) -> Array:
        k = size - 1 - i
        entries = row(upper, k)
        pivot = row(entries, k)
        rest = row(right, k) - total(entries[j] * solution[j] for j in range(size))
        return with_row(solution, k, rest / jnp.where(pivot == 0, 1, pivot))

    return _loop(size, step, jnp.zeros_like(right))


def forward_substitute(upper: Array, right: Array) -> Array:
    """Solve R'x = `right`, with zero for the unknown of a dropped column."""
    size = len(right)

    def step(k: Array, solution: Array) -> Array:
        entries = row(upper, k, axis=1)
        pivot = row(entries, k)
        rest = row(right, k) - total(entries[j] * solution[j] for j in range(size))
        return with_row(solution, k, jnp.where(pivot == 0, 0, rest / pivot))

    return _loop(size, step, jnp.zeros_like(right))


def packed_places(packed: Any) -> np.ndarray:
    """Where each entry of a symmetric matrix lies in its `packed` upper half."""
    size = math.isqrt(2 * len(packed))
    places = np.zeros((size, size), np.int32)
    places[np.triu_indices(size)] = range(len(packed))
    return np.maximum(places, places.T)


def _entries(packed: Array, places: np.ndarray) -> Array:
    return jnp.stack([lax.index_in_dim(packed, int(place), keepdims=False) for place in places])


class Factoring(NamedTuple):
    """A way to hold [J r] in a small matrix, and to factor that.

    Attributes:
        stable: whether the matrix is the QR triangle. If not it is the upper half of A'A,
            which is cheaper but squares the condition number.
        rank_tolerance: a column within this angle of the others' span adds nothing to them.
    """

    stable: bool
    rank_tolerance: float

    @classmethod
    def by_qr(cls, resolution: float) -> "Factoring":
        """For columns whose relative rounding error is `resolution`."""
        return cls(True, resolution * (400 if resolution < 1e-10 else 30))

    @classmethod
    def by_normal_equations(cls, resolution: float) -> "Factoring":
        """These lose twice the digits. Five are kept for the errors, or three in float32."""
        return cls(False, (resolution * (1e5 if resolution < 1e-10 else 1e3)) ** 0.5)

    def shape(self, size: int) -> tuple[int, ...]:
        """That of the matrix for `size` columns, without its lanes."""
        return (size, size) if self.stable else (size * (size + 1) // 2,)

    def squares(self, matrix: Array) -> Array:
        """The squared norm of each column of A."""
        if self.stable:
            return total(matrix * matrix)
        return _entries(matrix, np.diagonal(packed_places(matrix)))

    def gradient(self, matrix: Array) -> Array:
        """J'r, the way downhill."""
        if self.stable:
            return total(matrix[:, :-1] * matrix[:, -1:])
        return _entries(matrix, packed_places(matrix)[:-1, -1])

    def factor(self, matrix: Array, ridge: Array | None = None, free: Array | None = None) -> Array:
        """[R z] for J'J + diag(`ridge`), without the columns that are not `free`."""
        floor = self.rank_tolerance**2 * self.squares(matrix)[:-1]
        if free is not None:
            floor = jnp.where(free, floor, np.inf)
        if not self.stable:
            return cholesky(matrix, jnp.zeros_like(floor) if ridge is None else ridge, floor)
        columns = matrix.T
        if ridge is not None:
            below = jnp.eye(len(matrix), len(ridge), dtype=matrix.dtype) * jnp.sqrt(ridge)
            columns = jnp.concatenate([columns, below], axis=1)
        return triangularize(columns, jnp.append(floor, 0))[:-1]
