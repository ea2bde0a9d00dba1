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
from jaxfit.model.curves import Curve
from jaxfit.model.model import Model, ModelLike, as_model
from jaxfit.solvers import linearize, lm
from jaxfit.solvers.linalg import Factoring, back_substitute
from jaxfit.solvers.linearize import Points, Residuals
from jaxfit.solvers.objectives import OBJECTIVES
from jaxfit.solvers.verdict import Verdict, judge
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
        if not free:
            raise ValueError("every parameter is fixed; free one, or score them with jaxfit.losses")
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
    """`columns` holds the start, and then the lower and upper bounds if there are any."""
    dtype = jnp.result_type(data.y, columns)
    columns, indices = columns.astype(dtype), np.array(free)
    curve, arrays = inline.inline_curve(model.function, data.x, data.shape, columns[0])
    y, weight = data.y.astype(dtype), data.weight.astype(dtype)
    points = Points(jnp.where(data.used, y, np.nan)[None], weight[None], arrays, 1)
    found, verdict = _minimize(curve, free, max_steps, *lax.stop_gradient((points, columns)))

    # Near the optimum the parameters are found + W z, with W = R^-1. In z the Hessian is close to
    # the identity, so solving with it does not square the condition number as J'J would.
    kept = (jnp.diagonal(verdict.upper) != 0) & (verdict.status < Status.NOT_FINITE)
    upper = jnp.where(kept & kept[:, None], verdict.upper[:, :-1], 0)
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
    return place(z), verdict.status.astype(np.int8)


def _minimize(
    curve: Curve, free: tuple[int, ...], max_steps: int, points: Points, columns: Array
) -> tuple[Array, Verdict]:
    indices, points = np.array(free), points._replace(blocks=1)
    limits = (columns[1, indices], columns[2, indices]) if len(columns) > 1 else None
    start = columns[0, indices] if limits is None else jnp.clip(columns[0, indices], *limits)

    def at(params: Array) -> Any:
        return curve.at(inline.NO_NUMBERS, list(columns[0].at[indices].set(params)), free)

    residuals = Residuals(at, False, points, OBJECTIVES["squared"], None, jnp.log, False)
    factoring = Factoring.by_qr(curve.resolution)
    dof, size = (
        (points.y == points.y).sum() - len(free),
        jnp.nansum((points.y * jnp.asarray(points.weight)) ** 2) ** 0.5,
    )
    goal = lm.Goal(
        limits,
        *(jnp.asarray(each, start.dtype) for each in (0, dof, np.inf, size, curve.resolution)),
    )
    state = lm.minimize(
        functools.partial(linearize.triangle_by_blocks, residuals),
        lm.start(start, factoring, 0, lm.DAMPING, jnp.asarray(False)),
        goal,
        factoring,
        lambda state, count: ~state.done & (count < max_steps),
        functools.partial(linearize.bend, residuals),
    )
    verdict = judge(state, goal, factoring, jnp.asarray(64 * curve.resolution**0.5, start.dtype))
    crossed = False if limits is None else (limits[0] > limits[1]).any()
    faults = [dof < 0, jnp.isnan(jnp.asarray(points.weight)).any(), crossed]
    status = jnp.select(
        faults, [Status.TOO_FEW_POINTS, Status.BAD_SIGMA, Status.NOT_FINITE], verdict.status
    )
    return state.params, verdict._replace(status=status)
