"""BFGS and optax optimizers on one fit, in coordinates that have no units.

The optimizer works on z, with parameters = start + W z, and on the cost's excess over its start.
W comes from the Jacobian at the start, scaled so that the optimum is expected at a distance of 1
and that cost 1 lower. A learning rate then means the same for every model and any units.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.scipy.optimize import minimize

from jaxfit.solvers.linalg import back_substitute

_SLACK = 1e-3  # a run ends once the gradient has fallen to this, and is then scaled afresh

OPTIMIZERS = {"lbfgs": optax.lbfgs(), "adam": optax.adam(0.1, b1=0.7, b2=0.99)}


def descend(
    method: Any,
    cost_and_gradient: Callable[[Array], tuple[Array, Array]],
    start: Array,
    upper: Array,
    bounds: Array,
    max_steps: Array,
) -> tuple[Array, Any]:
    """One run from `start`, where the triangle is `upper`: the best point and the steps taken."""
    size = len(start)
    norms = jnp.sqrt((upper[:, :size] ** 2).sum(0))
    # A little ridge keeps a nearly flat direction from being stretched out of all measure.
    ridge = 1e-3 * jnp.eye(size, size + 1) * norms[:, None]
    ridged = jnp.linalg.qr(jnp.concatenate([upper, ridge]), mode="r")[:size]
    gain, moves = (ridged[:, -1] ** 2).sum(), jnp.diagonal(upper) != 0
    stretch = back_substitute(ridged, jnp.eye(size)) * moves[:, None] * jnp.sqrt(gain)
    first = cost_and_gradient(start)[0]

    def place(z: Array) -> Array:
        return start + stretch @ z

    def value_and_grad(z: Array) -> tuple[Array, Array]:
        params = jnp.clip(place(z), *bounds)
        cost, gradient = cost_and_gradient(params)
        slope = jnp.where(params == place(z), gradient, 0) @ stretch / gain
        fine = jnp.isfinite(cost)
        return jnp.where(fine, (cost - first) / gain, 1e30), jnp.where(fine, slope, 0)

    @jax.custom_jvp
    def loss(z: Array) -> Array:
        return value_and_grad(z)[0]

    @loss.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        value, slope = value_and_grad(primals[0])
        return value, slope @ tangents[0]

    origin = jnp.zeros(size)
    if method == "bfgs":
        result = minimize(
            loss, origin, method="BFGS", options={"maxiter": max_steps, "gtol": _SLACK}
        )
        z, steps = result.x, result.nit
    else:
        optimizer = OPTIMIZERS[method] if isinstance(method, str) else method
        z, steps = _run_optax(optimizer, loss, origin, max_steps)
    # BFGS can return the far end of a failed line search, along which a shorter step descends.
    tries = jnp.stack([z, z / 8, z / 64, origin])
    best = tries[jnp.argmin(jnp.nan_to_num(jax.vmap(loss)(tries), nan=1e30))]
    return jnp.clip(place(best), *bounds), steps


def _run_optax(
    optimizer: Any, loss: Callable[[Array], Array], origin: Array, max_steps: Array
) -> tuple[Array, Any]:
    optimizer = optax.with_extra_args_support(optimizer)

    def step(carry: Any) -> Any:
        z, state, value, slope, best, lowest, steps = carry
        updates, state = optimizer.update(slope, state, z, value=value, grad=slope, value_fn=loss)
        z = optax.apply_updates(z, updates)
        value, slope = jax.value_and_grad(loss)(z)
        best, lowest = jnp.where(value < lowest, z, best), jnp.minimum(value, lowest)
        return z, state, value, slope, best, lowest, steps + 1

    def unfinished(carry: Any) -> Array:
        _, _, _, slope, _, _, steps = carry
        return (steps < max_steps) & (jnp.abs(slope).max() > _SLACK)

    value, slope = jax.value_and_grad(loss)(origin)
    first = origin, optimizer.init(origin), value, slope, origin, value, 0
    *_, best, _, steps = lax.while_loop(unfinished, step, first)
    return best, steps
