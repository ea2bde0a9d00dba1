"""What the solvers see of a model: its values and derivatives at given parameters.

Fits lie on the last axis throughout. `lanes` is that axis, or nothing for one fit at a time.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxfit.model.derivatives import output_given, with_columns
from jaxfit.model.elementary import Elementary
from jaxfit.model.program import BITWISE, Op, Program, run
from jaxfit.model.structure import linear_inputs

# Takes the predictors and captured arrays; gives the value and then one derivative for each free
# parameter, each of which broadcasts to (points, *lanes).
Columns = Callable[[Sequence[Array]], list[Array]]


@dataclass(frozen=True)
class Curve:
    """A model without its captured values. Equal curves share compilations.

    Attributes:
        own: for each array that the model reads, whether every fit has its own.
        resolution: the relative rounding error of the model's values.
        size: its number of points, or 0 if it takes any number.
    """

    own: tuple[bool, ...]
    resolution: float
    size: int

    pointwise: ClassVar[bool] = False
    traced: ClassVar[bool] = True

    def at(
        self, numbers: Array, params: Sequence[Array], free: Sequence[int], one: Array | None = None
    ) -> Columns:
        """Fix the parameters, each of shape `lanes`. With `one`, use the fast elementary forms."""
        raise NotImplementedError

    def runs_in_float32(self, n_params: int, free: Sequence[int]) -> bool:
        return False

    def linear(self, n_params: int, free: Sequence[int]) -> tuple[int, ...]:
        """Positions within `free` of parameters in which the model is jointly linear."""
        return ()


@dataclass(frozen=True)
class WholeCurve(Curve):
    """Any traced model. Its program takes the captured numbers, the arrays, then the parameters."""

    program: Program

    def _slots(self, n_params: int, free: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.program.inputs[index - n_params] for index in free)

    def linear(self, n_params: int, free: Sequence[int]) -> tuple[int, ...]:
        slots = self._slots(n_params, free)
        return tuple(map(slots.index, linear_inputs(self.program, slots)))

    def at(
        self, numbers: Array, params: Sequence[Array], free: Sequence[int], one: Array | None = None
    ) -> Columns:
        program, slots = self.program, self._slots(len(params), free)

        def one_fit(arrays: Sequence[Array], params: Sequence[Array]) -> list[Array]:
            inputs = zip(program.inputs, [*numbers, *arrays, *params], strict=True)
            values = program.start(
                [
                    v.reshape(program.types[s].shape).astype(program.types[s].dtype)
                    for s, v in inputs
                ]
            )
            rows = _value_and_jacobian(program, values, slots)
            return [row.ravel().astype(params[0].dtype) for row in rows]

        if not params[0].ndim:
            return lambda arrays: one_fit(arrays, params)
        axes = [-1 if own else None for own in self.own]
        return lambda arrays: jax.vmap(one_fit, (axes, 0), -1)(list(arrays), params)


def _as_numpy_rounds(op: Op, *operands: Array) -> Any:
    """Bind `op`, but keep XLA from turning a division by one number into a product.

    That rounds otherwise, which moves the steps of `floor(x/0.1)` and the edge of `sqrt(1 - x/10)`.
    """
    if op.primitive is lax.div_p and operands[0].dtype.kind == "f":
        above, below = operands
        return above / jnp.where(above == above, below, above)
    return op.bind(*operands)


def _value_and_jacobian(
    program: Program, values: dict[int, Any], slots: Sequence[int]
) -> list[Array]:
    moving = program.reached_from(slots)
    run([op for op in program.ops if moving.isdisjoint(op.inputs)], values, _as_numpy_rounds)
    if not slots:
        return [values[program.outputs[0]]]
    start = jnp.stack([values[slot] for slot in slots])
    if _has_forward_mode(program, tuple(slots)):
        output = output_given(program, values, slots)
        push = functools.partial(jax.jvp, lambda p: output(*p), (start,))
        value, jacobian = jax.vmap(lambda t: push((t,)), out_axes=(None, 0))(
            jnp.eye(len(slots), dtype=start.dtype)
        )
        return [value, *jacobian]

    def plain(point: Array) -> tuple[Array, Array]:
        changed = values | dict(zip(slots, point, strict=True))
        run([op for op in program.ops if not moving.isdisjoint(op.inputs)], changed)
        return changed[program.outputs[0]].ravel(), changed[program.outputs[0]]

    jacobian, value = jax.jacrev(plain, has_aux=True)(start)
    return [value, *jacobian.T]


def _has_forward_mode(program: Program, slots: tuple[int, ...]) -> bool:
    """A `custom_vjp`, such as diffrax's default adjoint, can be differentiated only in reverse."""

    def inside(jaxpr: Any) -> bool:
        return any(
            eqn.primitive.name == "custom_vjp_call"
            or any(map(inside, core.jaxprs_in_params(eqn.params)))
            for eqn in jaxpr.eqns
        )

    moving = program.reached_from(slots)
    return not any(
        op.primitive.name == "custom_vjp_call" or any(map(inside, core.jaxprs_in_params(op.params)))
        for op in program.ops
        if not moving.isdisjoint(op.inputs)
    )


@dataclass(frozen=True)
class PointwiseCurve(WholeCurve):
    """A model whose value at a point needs only that point, so it runs on any block of points."""

    pointwise: ClassVar[bool] = True

    def runs_in_float32(self, n_params: int, free: Sequence[int]) -> bool:
        program = with_columns(self.program, self._slots(n_params, free))
        return BITWISE.isdisjoint(op.primitive.name for op in program.ops)

    def at(
        self, numbers: Array, params: Sequence[Array], free: Sequence[int], one: Array | None = None
    ) -> Columns:
        program = with_columns(self.program, self._slots(len(params), free))
        dtype, lanes = params[0].dtype, params[0].shape
        fast = None if one is None else Elementary(one.astype(dtype))
        # A fast division or power is used only in tiles, whose troubled fits go on without it, and
        # a division only where what is being varied blurs its rounding anyway.
        varied = free or range(len(params))
        blurred = program.reached_from([program.inputs[index - len(params)] for index in varied])

        def rewritten(op: Op) -> Any:
            name = op.primitive.name
            if name in ("div", "integer_pow") and blurred.isdisjoint(op.inputs):
                return None
            if fast is None or (name in ("div", "integer_pow", "pow") and not lanes):
                return None
            return fast.find(name)

        def retyped(kind: Any) -> Any:
            if dtype == np.float64:
                return kind
            return {"f": np.dtype("f4"), "c": np.dtype("c8")}.get(np.dtype(kind).kind, kind)

        def cast(value: Any) -> Array:
            return lax.convert_element_type(value, retyped(value.dtype))

        def bind(op: Op, *operands: Array) -> Any:
            if program.only_broadcasts(op):
                return operands[0]
            if op.primitive is lax.convert_element_type_p:
                return lax.convert_element_type(operands[0], retyped(op.params["new_dtype"]))
            if operands[0].dtype == dtype and (rewrite := rewritten(op)):
                return rewrite(*operands, **op.params)
            if len(operands) > 2:
                operands = tuple(jnp.broadcast_arrays(*operands))
            return _as_numpy_rounds(op, *operands)

        # What depends on the parameters alone is computed here, outside the loop over points.
        slots = program.inputs[len(numbers) : len(numbers) + len(self.own)]
        varying = program.reached_from(slots)
        rows = [p[None] if lanes else p for p in params]
        values = program.start([*numbers, *[None] * len(slots), *rows])
        values = {slot: cast(value) for slot, value in values.items() if value is not None}
        run([op for op in program.ops if varying.isdisjoint(op.inputs)], values, bind)

        def columns(arrays: Sequence[Array]) -> list[Array]:
            arrays = [a[:, None] if lanes and a.ndim == 1 else a for a in arrays]
            kinds = [retyped(program.types[slot].dtype) for slot in slots]
            block = values | dict(
                zip(slots, map(lax.convert_element_type, arrays, kinds), strict=True)
            )
            run([op for op in program.ops if not varying.isdisjoint(op.inputs)], block, bind)
            return [block[slot].astype(dtype) for slot in program.outputs]

        return columns
