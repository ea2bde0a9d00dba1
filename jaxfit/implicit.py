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
from jaxfit.solvers import linearize, lm
from jaxfit.solvers.linalg import Factoring
from jaxfit.solvers.linearize import Points, Residuals
from jaxfit.solvers.objectives import OBJECTIVES
from jaxfit.solvers.verdict import judge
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
        pairs = {**model.bounds, **bound_pairs(model, bounds)}
        sides = [
            parameter_array(
                model,
                {
                    n: end if (b := pairs.get(n, (None, None))[side]) is None else b
                    for n in model.names
                },
                "bounds",
            )
            for side, end in enumerate((-np.inf, np.inf))
        ]
        columns = jnp.stack(jnp.broadcast_arrays(start, *(sides if pairs else ())), -2)
        free = tuple(index for index, name in enumerate(model.names) if name not in fixed)
        one = functools.partial(_solve_one, model, free, max_steps)
        # On a CPU each fit stops when it is done; in lockstep all would wait for the slowest.
        in_turn = jax.default_backend() == "cpu"
        params, status = map_fits(one, x, y, sigma, where, axis, columns, in_turn)
    else:
        data = read_data(x, y, sigma, where, axis)
        result = fit_data(
            model, data, start, bounds=bounds, fixed=fixed, max_steps=max_steps, warn=False
        )
        params, status = result.popt, np.asarray(result.status)
    if not return_status:
        params = params.__array_namespace__().where(
            status[..., None] == Status.CONVERGED, params, np.nan
        )
    if isinstance(p0, Mapping):
        params = {name: params[..., index][()] for index, name in enumerate(model.names)}
    return (params, status) if return_status else params


def _solve_one(
    model: Model, free: tuple[int, ...], max_steps: int, data: OneFit, columns: Array
) -> tuple[Array, Array]:
    dtype = jnp.result_type(data.y, columns)
    columns, indices = columns.astype(dtype), np.array(free)
    curve, arrays = inline.inline_curve(model.function, data.x, data.shape, columns[0])
    y, weight = data.y.astype(dtype), data.weight.astype(dtype)
    limits = (columns[1, indices], columns[2, indices]) if len(columns) > 1 else None

    def at(params: Array) -> Any:
        return curve.at(inline.NO_NUMBERS, list(columns[0].at[indices].set(params)), free)

    def minimize(_: Any, start: Array) -> tuple[Array, Array]:
        points = Points(jnp.where(data.used, y, np.nan)[None], weight[None], arrays, 1)
        residuals = Residuals(at, False, points, OBJECTIVES["squared"], None, jnp.log, False)
        factoring = Factoring.by_qr(curve.resolution)
        dof = data.used.sum().astype(dtype) - len(free)
        numbers = (
            jnp.asarray(n, dtype)
            for n in (0, dof, np.inf, jnp.linalg.norm(y * weight), curve.resolution)
        )
        goal = lm.Goal(limits, *numbers)
        state = lm.minimize(
            functools.partial(linearize.triangle_by_blocks, residuals),
            lm.start(
                start if limits is None else jnp.clip(start, *limits),
                factoring,
                0,
                lm.DAMPING,
                jnp.asarray(False),
            ),
            goal,
            factoring,
            lambda state, count: ~state.done & (count < max_steps),
            functools.partial(linearize.bend, residuals),
        )
        status = judge(
            state, goal, factoring, jnp.asarray(64 * curve.resolution**0.5, dtype)
        ).status
        status = jnp.where(jnp.isnan(weight).any(), Status.BAD_SIGMA, status)
        return state.params, jnp.where(dof < 0, Status.TOO_FEW_POINTS, status).astype(dtype)

    def condition(params: Array) -> Array:
        """Zero at the optimum: the gradient, or the distance to a bound that holds."""
        value, *slopes = at(params)(arrays)
        jacobian = jnp.stack(slopes)
        residual = (y - jnp.where(data.used, value, 0)) * weight**2
        gradient = (jnp.where(data.used & jnp.isfinite(jacobian), jacobian, 0) * residual).sum(1)
        for limit, pressed in zip(limits or (), (gradient <= 0, gradient >= 0), strict=False):
            gradient = jnp.where((params == limit) & pressed, params - limit, gradient)
        return gradient

    found, status = lax.custom_root(
        condition, columns[0, indices], minimize, _solve_linear, has_aux=True
    )
    return columns[0].at[indices].set(found), lax.stop_gradient(status).astype(np.int8)


def _solve_linear(apply: Any, right: Array) -> Array:
    """With the full Hessian, not J'J, and equilibrated so that units do not matter."""
    hessian = jax.jacfwd(apply)(jnp.zeros_like(right))
    scale = lax.stop_gradient(jnp.abs(jnp.diagonal(hessian)) ** -0.5)
    return scale * jnp.linalg.solve(hessian * scale * scale[:, None], scale * right)
