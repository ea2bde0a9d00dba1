"""`solve`: a fit inside the caller's `jit`, `vmap` and `grad`."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.fitting import fit_data
from jaxfit.inputs.data import read_data
from jaxfit.inputs.parameters import bound_pairs
from jaxfit.inputs.traced import OneFit, map_fits, parameter_array
from jaxfit.model import inline
from jaxfit.model.model import Model, ModelLike, as_model
from jaxfit.solvers.inline import Inputs, optimum
from jaxfit.solvers.linalg import back_substitute
from jaxfit.status import Status


def solve(
    model: ModelLike,
    x: Any,
    y: Any,
    p0: Any,
    *,
    sigma: Any = None,
    where: Any = None,
    axis: int | tuple[int, ...] = -1,
    bounds: Any = None,
    fixed: Mapping[str, Any] | None = None,
    max_steps: int = 5000,
    return_status: bool = False,
) -> Any:
    """The least-squares parameters, as a function that JAX can transform.

    They are differentiated implicitly, through the condition that makes them optimal, with respect
    to x, y, `sigma`, `bounds`, `fixed` and whatever the model captures. Under a transformation the
    work is in the caller's precision. Arguments are those of `fit`, but `p0` must be complete.

    Returns:
        A dict by name if `p0` is one, else an array `(..., n_params)`. The parameters of a fit that
        does not succeed are NaN, unless `return_status` asks for them as they stand together with
        the codes of `Status`.

    >>> slope = lambda y: solve("a*x", jnp.array([1.0, 1.0]), y, [0.0])[0]
    >>> np.round(jax.grad(slope)(jnp.array([2.0, 3.0])), 3).tolist()
    [0.5, 0.5]
    """
    model, fixed = as_model(model, p0, fixed), dict(fixed or {})
    start = parameter_array(model, p0, "p0", fixed)
    if inline.is_tracing():
        free = tuple(index for index, name in enumerate(model.names) if name not in fixed)
        if not free:
            raise ValueError("every parameter is fixed; free one, or score them with jaxfit.losses")
        columns = jnp.stack(jnp.broadcast_arrays(start, *_limits(model, bounds)), -2)
        one = functools.partial(_solve_one, model, free, max_steps)
        params, status = map_fits(one, x, y, sigma, where, axis, columns)
    else:
        data = read_data(x, y, sigma, where, axis)
        result = fit_data(
            model, data, start, bounds=bounds, fixed=fixed, max_steps=max_steps, warn=False
        )
        params, status = result.popt, np.asarray(result.status)
    if not return_status:
        success = status[..., None] == Status.CONVERGED
        params = params.__array_namespace__().where(success, params, np.nan)
    if isinstance(p0, Mapping):
        params = {name: params[..., index][()] for index, name in enumerate(model.names)}
    return (params, status) if return_status else params


def _limits(model: Model, bounds: Any) -> list[Array]:
    """The lower and the upper bounds, `(..., n_params)`, or nothing if there are none."""
    pairs = {**model.bounds, **bound_pairs(model, bounds)}
    sides = []
    for side, end in enumerate((-np.inf, np.inf) if pairs else ()):
        given = {name: pair[side] for name, pair in pairs.items() if pair[side] is not None}
        sides.append(parameter_array(model, dict.fromkeys(model.names, end) | given, "bounds"))
    return sides


def _solve_one(
    model: Model, free: tuple[int, ...], max_steps: int, data: OneFit, columns: Array
) -> tuple[Array, Array]:
    """`columns` holds the start, and then the lower and upper bounds if there are any."""
    dtype = jnp.result_type(data.y, columns)
    columns, indices = columns.astype(dtype), np.array(free)
    curve, arrays = inline.inline_curve(model.function, data.x, data.shape, columns[0])
    y, weight = data.y.astype(dtype), data.weight.astype(dtype)
    inputs = Inputs(jnp.where(data.used, y, np.nan), weight, arrays, columns)
    found, upper, status = optimum(curve, free, max_steps, lax.stop_gradient(inputs))

    # Near the optimum the parameters are found + W z, with W = R^-1. In z the Hessian is close to
    # the identity, so solving with it does not square the condition number as J'J would.
    kept = (jnp.diagonal(upper) != 0) & (status < Status.NOT_FINITE)
    upper = jnp.where(kept & kept[:, None], upper[:, :-1], 0)
    stretch = back_substitute(upper, jnp.diag(kept.astype(dtype)))
    for limit in columns[1:, indices]:
        found = jnp.where(~kept & (found == limit), limit, found)
    # A failed fit must not put NaN into derivatives that it shares with the others.
    used = data.used & kept.any()
    y, weight = jnp.where(used, y, 0), jnp.where(used, weight, 0)

    def place(z: Array) -> Array:
        return columns[0].at[indices].set(found + (stretch * z).sum(1))

    def gradient(z: Array) -> Array:
        value, *slopes = curve.at(inline.NO_NUMBERS, list(place(z)), free)(arrays)
        jacobian = jnp.stack(slopes)
        jacobian = jnp.where(used & jnp.isfinite(jacobian), jacobian, 0)
        whitened = jnp.matmul(stretch.T, jacobian, precision=lax.Precision.HIGHEST)
        return jnp.where(kept, (whitened * ((y - jnp.where(used, value, 0)) * weight**2)).sum(1), z)

    def solve_linear(apply: Any, right: Array) -> Array:
        return jnp.linalg.solve(jax.jacfwd(apply)(jnp.zeros_like(right)), right)

    z = lax.custom_root(gradient, jnp.zeros_like(found), lambda _, z: z, solve_linear)
    return place(z), status.astype(np.int8)
