"""A model inside the caller's own `jit`, `grad` or `vmap`, in the caller's precision."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jaxfit.model.curves import WholeCurve
from jaxfit.model.derivatives import finite_or_zero
from jaxfit.model.numpy_calls import numpy_on_tracers, with_stand_ins
from jaxfit.model.program import flatten
from jaxfit.model.trace import Predictors, checked_output, failing_line

NO_NUMBERS: Any = ()


def is_tracing() -> bool:
    """Whether a transformation is under way. A model may capture tracers that it is not given."""
    with core.take_current_trace() as trace:
        return type(trace).__name__ != "EvalTrace"


def inline_curve(
    function: Callable[..., Any], x: Predictors, shape: tuple[int, ...], params: Array
) -> tuple[WholeCurve, list[Array]]:
    """The curve, and the arrays that it reads: x and all that it captures, traced or not."""

    def call(arrays: Any, values: Any) -> Array:
        output = with_stand_ins(function)(x.pack(arrays), *values)
        return checked_output(jnp.asarray(output), x, shape, params.dtype)

    try:
        with numpy_on_tracers():
            closed = jax.make_jaxpr(call)(x.arrays, list(params))
    except (TypeError, IndexError) as error:
        filename, line, source = failing_line(error)
        raise TypeError(
            f"JAX cannot trace the model at {filename}:{line}, `{source}`; inside jit, grad or "
            "vmap it must use numpy or jax.numpy functions, and where() in place of if"
        ) from error
    arrays: list[Any] = [*map(jnp.asarray, closed.consts), *x.arrays]
    count = len(closed.consts)

    def opened(*inputs: Any) -> Any:  # takes what the model captured as inputs too
        return jax.core.eval_jaxpr(closed.jaxpr, inputs[:count], *inputs[count:])

    program = flatten(jax.make_jaxpr(opened)(*arrays, *params))
    resolution = float(jnp.finfo(params.dtype).eps)
    return WholeCurve((False,) * len(arrays), resolution, int(np.prod(shape)), program), arrays


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def values(curve: WholeCurve, arrays: Sequence[Array], params: Array) -> Array:
    """The flat values. Their derivative by `params` is the repaired one, in reverse mode too."""
    return curve.at(NO_NUMBERS, list(params), ())(arrays)[0]


@functools.partial(values.defjvp, symbolic_zeros=True)
def _values_jvp(curve: WholeCurve, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (arrays, params), (moves, move) = primals, tangents
    free = () if isinstance(move, SymbolicZero) else range(len(params))
    value, *columns = curve.at(NO_NUMBERS, list(params), free)(arrays)
    change = jnp.zeros_like(value)
    for index, column in enumerate(columns):
        change += finite_or_zero(column) * move[index]
    moving = {i: each for i, each in enumerate(moves) if not isinstance(each, SymbolicZero)}
    if moving:

        def through_arrays(changed: dict[int, Array]) -> Array:
            inputs = [changed.get(i, array) for i, array in enumerate(arrays)]
            return curve.at(NO_NUMBERS, list(params), ())(inputs)[0]

        change += jax.jvp(through_arrays, ({i: arrays[i] for i in moving},), (moving,))[1]
    return value, change
