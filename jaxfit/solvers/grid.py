"""The sum of squares over a rectangle of a parameter grid."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.model.curves import Curve
from jaxfit.solvers.linalg import row, total


def sums_of_squares(
    curve: Curve,
    shape: tuple[int, int],
    fast: bool,
    numbers: Array,
    blocks: Array,
    params: Sequence[Array],
    arrays: Sequence[Array],
    y: Array,
    weight: Array | None,
) -> Array:
    """`shape` = (rows, columns) sums for a pointwise curve, over the first `blocks` of points.

    Each parameter has length 1 along an axis on which it is constant, so a part of the model that
    depends on one axis alone is computed once for the whole of the other. The data are
    `(blocks, points in a block, rows or 1, 1)`, with NaN in y where a point is not used.
    The last of `numbers` is 1.
    """
    columns = curve.at(numbers[:-1], params, (), numbers[-1] if fast else None)

    def add(block: Array, sums: Array) -> Array:
        part = row(y, block)
        residual = part - columns([row(array, block) for array in arrays])[0]
        residual = residual if weight is None else residual * row(weight, block)
        squares = jnp.broadcast_to(
            jnp.where(part == part, residual * residual, 0), (len(part), *shape)
        )
        return sums + (total(squares) if len(part) <= 4 else squares.sum(0))

    sums = lax.fori_loop(np.int32(0), blocks, add, jnp.zeros(shape))
    return jnp.where(sums < np.inf, sums, np.inf)
