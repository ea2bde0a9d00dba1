"""Forward-mode derivatives of a program that stay finite wherever the model is.

The chain rule gives NaN for 0 * inf: `sqrt(D*x)` at x = 0, or a logistic whose exponential has
overflowed. Along such a path the true contribution is zero. It is zeroed where it joins another
path, so that the other paths of the same parameter keep their part.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxfit.model.program import CALLS, CUSTOM_CALLS, Op, Program, flatten, run

# For the infinite slope of a root at zero: its sign decides whether a fit leaves a bound there.
_STEEP = 1e8


def finite_or_zero(values: Array) -> Array:
    return lax.select(jnp.isfinite(values), values, jnp.zeros_like(values))


@jax.custom_jvp
def _repaired(value: Array) -> Array:
    return value


_repaired.defjvp(lambda primals, tangents: (primals[0], finite_or_zero(tangents[0])))


@jax.custom_jvp
def _power(base: Array, exponent: Array) -> Array:
    return lax.pow(base, exponent)


@functools.partial(_power.defjvp, symbolic_zeros=True)
def _power_jvp(primals: Any, tangents: Any) -> tuple[Array, Any]:
    """Both partial derivatives reuse the power itself, where JAX's rule would take a second."""
    base, exponent = primals
    power = lax.pow(base, exponent)
    terms = []
    if not isinstance(tangents[0], SymbolicZero):
        at_zero = jnp.where(exponent < 1, _STEEP, exponent == 1)
        terms.append(jnp.where(base == 0, at_zero, power * (exponent / base)) * tangents[0])
    if not isinstance(tangents[1], SymbolicZero):
        terms.append(power * (jnp.log(jnp.abs(base)) * tangents[1]))
    return power, terms[0] if len(terms) == 1 else sum(map(finite_or_zero, terms))


@jax.custom_jvp
def _root(value: Array) -> Array:
    return lax.sqrt(value)


_root.defjvps(lambda tangent, root, _: tangent * jnp.where(root == 0, _STEEP, 0.5 / root))


@jax.custom_jvp
def _quotient(above: Array, below: Array) -> Array:
    return lax.div(above, below)


@functools.partial(_quotient.defjvp, symbolic_zeros=True)
def _quotient_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """JAX's rule squares the divisor, which overflows in e^x / (1 + e^x) long before that does."""
    quotient = lax.div(*primals)
    if isinstance(tangents[1], SymbolicZero):
        return quotient, tangents[0] / primals[1]
    if isinstance(tangents[0], SymbolicZero):
        return quotient, quotient * (-tangents[1] / primals[1])
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]


def _error_function(function: Any, sign: int) -> Any:
    """With the plain formula for its slope, which float32 can run too."""
    ruled = jax.custom_jvp(function)
    ruled.defjvps(lambda tangent, _, x: tangent * (sign * 2 / math.sqrt(math.pi) * jnp.exp(-x * x)))
    return ruled


_RULES = {
    "pow": _power,
    "sqrt": _root,
    "div": _quotient,
    "erf": _error_function(lax.erf, 1),
    "erfc": _error_function(lax.erfc, -1),
}


def output_given(program: Program, values: dict[int, Any], slots: Sequence[int]) -> Any:
    """The program's output as a function of the inputs in `slots`, with repaired derivatives."""
    moving = program.reached_from(slots)
    ops = [op for op in program.ops if not moving.isdisjoint(op.inputs)]

    def bind(op: Op, *operands: Any) -> Any:
        kinds = {slot: program.types[slot].dtype.kind for slot in op.inputs}
        paths = {slot for slot, kind in kinds.items() if slot in moving and kind in "fc"}
        if len(paths) > 1:
            pairs = zip(op.inputs, operands, strict=True)
            operands = tuple(_repaired(v) if slot in paths else v for slot, v in pairs)
        is_real = set(kinds.values()) == {"f"}
        if op.primitive.name in _RULES and is_real and len({v.dtype for v in operands}) == 1:
            return _RULES[op.primitive.name](*operands)
        return op.bind(*operands)

    def output(*inputs: Any) -> Any:
        changed = values | dict(zip(slots, inputs, strict=True))
        run(ops, changed, bind)
        return changed[program.outputs[0]]

    return output


@functools.lru_cache(maxsize=128)
def with_columns(program: Program, slots: tuple[int, ...]) -> Program:
    """A program that gives the output and then its derivative by each input in `slots`."""

    def outputs(*inputs: Any) -> list[Array]:
        values = program.start(inputs)
        run(program.ops, values)
        columns = [
            jax.jvp(output_given(program, values, [slot]), (values[slot],), (1.0,))[1]
            for slot in slots
        ]
        return [values[program.outputs[0]], *columns]

    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(outputs)(*(program.types[slot] for slot in program.inputs))
    return flatten(jaxpr, CALLS | CUSTOM_CALLS, merge=True)
