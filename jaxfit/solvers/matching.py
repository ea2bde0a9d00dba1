"""Match many curves at once against a few example shapes, by one matrix product."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.model.curves import Curve
from jaxfit.solvers.linalg import total


def best_match(
    curve: Curve,
    linear: tuple[int, ...],
    numbers: Array,
    arrays: list[Array],
    examples: Array,
    weight: Array,
    y: Array,
) -> Array:
    """`(P, fits)`: for each row of `y` the best column of `examples`, its `linear` entries solved.

    Those entries are zero in `examples`, so an example is f + B c with c unknown. With Q an
    orthonormal basis of B, and g the part of f outside it, the least cost over c is
    |y|^2 - |Q'y|^2 - 2 g'y + |g|^2: all that depends on y is a few dot products.
    """
    shape = len(weight), examples.shape[1]
    rows = curve.at(numbers, list(examples), linear)(arrays)
    offset, *basis = (
        jnp.where((weight[:, None] > 0) & jnp.isfinite(row), weight[:, None] * row, 0)
        + jnp.zeros(shape)
        for row in rows
    )
    # Gram-Schmidt, keeping each basis vector as a combination of the columns of B.
    mixes = list(np.eye(len(linear))[:, :, None])
    own = []
    for i in range(len(basis)):
        for j in range(i):
            overlap = (basis[i] * basis[j]).sum(0)
            basis[i], mixes[i] = basis[i] - overlap * basis[j], mixes[i] - overlap * mixes[j]
        norm = jnp.sqrt((basis[i] ** 2).sum(0))
        scale = jnp.where(norm > 0, 1 / norm, 0)
        basis[i], mixes[i] = basis[i] * scale, mixes[i] * scale
        own.append((basis[i] * offset).sum(0))
        offset = offset - own[i] * basis[i]

    *along, across = jnp.einsum("bnk,fn->bkf", jnp.stack([*basis, offset]) * weight[:, None], y)
    costs = total([(offset**2).sum(0)[:, None] - 2 * across, *(-(a**2) for a in along)])
    best = jnp.argmin(costs, axis=0)
    params = examples[:, best]
    if not linear:
        return params
    amounts = [
        jnp.take_along_axis(a, best[None], 0)[0] - o[best] for a, o in zip(along, own, strict=True)
    ]
    return params.at[np.array(linear)].set(
        total(mix[:, best] * a for mix, a in zip(mixes, amounts, strict=True))
    )
