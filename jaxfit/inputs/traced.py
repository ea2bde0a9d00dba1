"""Arguments that may be tracers: the same shapes as `fit` takes, checked without their values."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.inputs.data import is_several, layout_of, numeric, per_fit_x, spans_y
from jaxfit.inputs.parameters import names_on_last_axis
from jaxfit.model.inline import is_tracing
from jaxfit.model.model import Model
from jaxfit.model.trace import Predictors


class OneFit(NamedTuple):
    """One fit's data, flat, with every unused point made harmless."""

    x: Predictors
    y: Array  # 0 where unused
    weight: Array  # 1 / sigma, and 0 where unused
    used: Array
    shape: tuple[int, ...]


def as_floats(value: Any, name: str = "an argument") -> Any:
    """A JAX array in the caller's precision under a transformation; otherwise NumPy's float64."""
    if not is_tracing():
        return np.asarray(numeric(value, name), float)
    # NumPy arrays are copied, because JAX ties each object to the precision that it first had.
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        value = np.array(numeric(value, name, "biufc"))
    array = jnp.asarray(value)
    if array.dtype.kind == "c":
        raise TypeError(
            "complex values are not taken inside jit, grad or vmap; stack their two parts"
        )
    return array.astype(jnp.result_type(array, float) if array.dtype.kind == "f" else float)


def parameter_array(
    model: Model, params: Any, argument: str, fixed: Mapping[str, Any] | None = None
) -> Any:
    """`(..., n_params)` from a dict or such an array, with `fixed` values put in."""
    xp = jnp if is_tracing() else np
    model.check_names(fixed or {}, "fixed")
    if isinstance(params, Mapping):
        model.check_names(params, argument)
        named = {**model.defaults, **params}
    else:
        array = xp.atleast_1d(as_floats(params, argument))
        names = names_on_last_axis(model, array.shape, argument)
        named = {name: array[..., i] for i, name in enumerate(names)}
    named |= fixed or {}
    if missing := [name for name in model.names if name not in named]:
        raise ValueError(
            f"{argument} has no value for {', '.join(missing)}; give every parameter one"
        )
    columns = [as_floats(named[name], name) for name in model.names]
    return xp.stack(xp.broadcast_arrays(*columns), -1)


def joint_batch(data: tuple[int, ...], params: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(data, params)
    except ValueError:
        raise ValueError(
            f"y is a batch of shape {data} and the parameters one of shape {params}; give one set "
            "of parameters, one for each curve, or shapes that broadcast"
        ) from None


def map_fits(
    function: Callable[[OneFit, Array], Any],
    x: Any,
    y: Any,
    sigma: Any,
    where: Any,
    axis: Any,
    columns: Array,
) -> Any:
    """`function(data, columns)` for each fit of the batch of y and of `columns`, `(..., k, P)`."""
    y = as_floats(y)
    layout = layout_of(y.shape, axis)
    is_tuple = is_several(x)
    xs = [as_floats(each) for each in (x if is_tuple else (x,))]
    own = tuple(per_fit_x(each.shape, layout) for each in xs)
    batch = joint_batch(layout.batch, columns.shape[:-2])

    def by_fit(array: Any, name: str = "x") -> Array:
        if array.shape not in ((), layout.points):
            if not spans_y(array.shape, layout):
                raise ValueError(
                    f"{name} has shape {array.shape}; give one value, {layout.points}, or y's "
                    f"{y.shape}"
                )
            array = layout.points_last(array)
        return jnp.broadcast_to(array, batch + layout.points)

    def one(y: Array, sigma: Array, where: Array, own_x: list[Array], columns: Array) -> Any:
        supply = iter(own_x)
        arrays = [next(supply) if mine else each for each, mine in zip(xs, own, strict=True)]
        predictors = Predictors(tuple(arrays), own, is_tuple)  # type: ignore[arg-type]
        return function(_one_fit(predictors, y, sigma, where), columns)

    arguments = (
        by_fit(y),
        by_fit(as_floats(1.0 if sigma is None else sigma), "sigma"),
        by_fit(jnp.asarray(True if where is None else where, bool), "where"),
        [by_fit(each) for each, mine in zip(xs, own, strict=True) if mine],
        jnp.broadcast_to(columns, batch + columns.shape[-2:]),
    )
    if not batch:
        return one(*arguments)
    flat = jax.tree.map(lambda a: a.reshape(math.prod(batch), *a.shape[len(batch) :]), arguments)
    results = jax.vmap(one)(*flat)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), results)


def _one_fit(x: Predictors, y: Array, sigma: Array, where: Array) -> OneFit:
    used = where & (y == y)
    arrays: list[Any] = list(x.arrays)
    for index, array in enumerate(arrays):
        if array.shape == y.shape:  # a NaN would spoil the gradient, so a known x stands in
            known = array == array
            used &= known
            arrays[index] = jnp.where(known, array, array.ravel()[known.argmax()])
    sigma = jnp.where(used, sigma, 1)
    inverse = jnp.where(sigma > 0, 1 / sigma, np.nan)
    y_used, weight = jnp.where(used, y, 0), jnp.where(used, inverse, 0)
    x = x._replace(arrays=tuple(arrays))
    return OneFit(x, y_used.ravel(), weight.ravel(), used.ravel(), y.shape)
