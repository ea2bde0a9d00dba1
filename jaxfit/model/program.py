"""A traced model as a flat list of operations, with its numbers and arrays lifted into inputs.

Two models that differ only in the values that they capture are then the same `Program`, and share
one compilation. No value is left inside it to go stale.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core

# These work on the bits of a float, so a program that has them runs only in its own precision.
BITWISE = frozenset(
    {"bitcast_convert_type", "shift_left", "shift_right_arithmetic", "shift_right_logical"}
)
ELEMENTWISE = BITWISE | frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp complex conj convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1
    floor fmuladd ge gt imag integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul
    ne neg not one_minus_square or polygamma polynomial pow real rem round rsqrt select_n sign sin
    sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
CALLS = frozenset({"jit", "closed_call", "remat2", "checkpoint"})
CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})


class Op(NamedTuple):
    """One primitive. Its inputs and outputs are numbered slots."""

    primitive: core.Primitive
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def bind(self, *values: Any) -> Any:
        return self.primitive.bind(*values, **self.primitive.get_bind_params(self.params))


@dataclasses.dataclass(eq=False)
class Program:
    """Operations on slots. Programs with equal keys compute the same function of their inputs."""

    inputs: tuple[int, ...]
    ops: list[Op]
    outputs: tuple[int, ...]
    constants: dict[int, np.ndarray]
    types: list[jax.ShapeDtypeStruct]
    key: Hashable = None
    _hash: int = 0

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self.key == other.key)

    def keyed(self, shaped: bool) -> "Program":
        """This program with its key. Unless `shaped`, the number of points is no part of it."""
        key = (
            tuple((slot, self.types[slot].dtype) for slot in self.inputs),
            tuple(self.types[slot].shape for slot in self.inputs) if shaped else None,
            tuple((op.primitive, _params_key(op, shaped), op.inputs) for op in self.ops),
            tuple((slot, _key(value, shaped)) for slot, value in self.constants.items()),
            self.outputs,
        )
        return dataclasses.replace(self, key=key, _hash=hash(key))

    def start(self, inputs: Sequence[Any]) -> dict[int, Any]:
        """The values by slot before any operation has run."""
        return {**self.constants, **dict(zip(self.inputs, inputs, strict=True))}

    def reached_from(self, slots: Collection[int]) -> set[int]:
        """The slots whose values depend on any of `slots`."""
        reached = set(slots)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
        return reached

    def is_pointwise(self, shape: tuple[int, ...]) -> bool:
        """Whether each of the `shape` points of the outputs depends on that point alone."""
        slots = [*self.inputs, *self.constants, *(s for op in self.ops for s in op.outputs)]
        if not all(_broadcasts(self.types[slot].shape, shape) for slot in slots):
            return False
        return all(self._keeps_points_apart(op, shape) for op in self.ops)

    def _keeps_points_apart(self, op: Op, shape: tuple[int, ...]) -> bool:
        name = op.primitive.name
        if name in CUSTOM_CALLS:
            return flatten(op.params["call_jaxpr"]).is_pointwise(shape)
        if name == "bitcast_convert_type":  # to another width, it splits or joins values
            return len({self.types[s].dtype.itemsize for s in (*op.inputs, *op.outputs)}) == 1
        return name in ELEMENTWISE or self.only_broadcasts(op)

    def only_broadcasts(self, op: Op) -> bool:
        """Whether `op` does nothing that NumPy's broadcasting would not do without it."""
        if op.primitive.name not in ("broadcast_in_dim", "reshape", "squeeze", "copy"):
            return False
        before, after = self.types[op.inputs[0]].shape, self.types[op.outputs[0]].shape
        trailing = tuple(range(len(after) - len(before), len(after)))
        return (
            np.prod(before) == 1
            or op.primitive.name == "copy"
            or op.params.get("broadcast_dimensions") == trailing
        )


def run(ops: Sequence[Op], values: dict[int, Any], bind: Callable[..., Any] = Op.bind) -> None:
    """Run `ops`, adding their results to `values`."""
    for op in ops:
        result = bind(op, *(values[slot] for slot in op.inputs))
        results = result if op.primitive.multiple_results else [result]
        values.update(zip(op.outputs, results, strict=True))


def flatten(closed: Any, inline: Collection[str] = CALLS, merge: bool = False) -> Program:
    """A jaxpr with its `inline` calls opened and dead code dropped; `merge` shares equal work."""
    builder = _Builder(inline, merge)
    inputs = tuple(builder.slot(var.aval) for var in getattr(closed, "jaxpr", closed).invars)
    outputs = builder.walk(closed, inputs)
    live, kept = set(outputs), []
    for op in reversed(builder.ops):
        if not live.isdisjoint(op.outputs):
            live.update(op.inputs)
            kept.append(op)
    constants = {slot: value for slot, value in builder.constants.items() if slot in live}
    return Program(inputs, kept[::-1], outputs, constants, builder.types)


class _Builder:
    """A program as it is being written. Each method returns the slots of its results."""

    def __init__(self, inline: Collection[str], merge: bool) -> None:
        self.inline, self.merge = inline, merge
        self.types: list[jax.ShapeDtypeStruct] = []
        self.constants: dict[int, np.ndarray] = {}
        self.ops: list[Op] = []
        self._seen: dict[Hashable, tuple[int, ...]] = {}

    def walk(self, closed: Any, arguments: Sequence[int]) -> tuple[int, ...]:
        jaxpr = getattr(closed, "jaxpr", closed)
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            slots[var] = self.constant(value, var.aval.dtype)

        def read(atom: Any) -> int:
            is_literal = isinstance(atom, core.Literal)
            return self.constant(atom.val, atom.aval.dtype) if is_literal else slots[atom]

        for eqn in jaxpr.eqns:
            inputs, avals = tuple(map(read, eqn.invars)), [var.aval for var in eqn.outvars]
            if eqn.primitive.name in self.inline:
                outputs = self.walk(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs)
            elif avals:
                simpler = self.simplified(eqn.primitive.name, inputs, avals)
                outputs = simpler or self.emit(eqn.primitive, eqn.params, inputs, avals)
            else:
                continue
            slots.update(zip(eqn.outvars, outputs, strict=True))
        return tuple(map(read, jaxpr.outvars))

    def slot(self, like: Any) -> int:
        self.types.append(jax.ShapeDtypeStruct(like.shape, like.dtype))
        return len(self.types) - 1

    def constant(self, value: Any, dtype: Any) -> int:
        array = np.array(value, dtype)  # a copy: the caller may overwrite the original
        key = _key(array, True) if self.merge else len(self.types)
        if key not in self._seen:
            slot = self.slot(array)
            self._seen[key], self.constants[slot] = (slot,), array
        return self._seen[key][0]

    def emit(
        self, primitive: Any, params: Any, inputs: tuple[int, ...], avals: Any
    ) -> tuple[int, ...]:
        op = Op(primitive, params, inputs, ())
        key = (primitive, _params_key(op, True), inputs) if self.merge else len(self.types)
        if key not in self._seen:
            self._seen[key] = tuple(map(self.slot, avals))
            self.ops.append(op._replace(outputs=self._seen[key]))
        return self._seen[key]

    def simplified(self, name: str, inputs: tuple[int, ...], avals: Any) -> tuple[int, ...] | None:
        """A cheaper form of a conversion or a power, if it has one."""
        known = [self.constants.get(slot) for slot in inputs]
        if name == "convert_element_type":
            if self.types[inputs[0]].dtype == avals[0].dtype:
                return inputs
            if known[0] is not None and np.can_cast(known[0].dtype, avals[0].dtype):
                return (self.constant(known[0], avals[0].dtype),)
        if name == "pow" and known[1] is not None and known[1].ndim == 0:
            # Small whole and half powers need no logarithm, and whole ones allow a negative base.
            base, twice = inputs[:1], 2 * known[1].item()
            if twice in range(-32, 33):
                if twice % 2:
                    base = self.emit(lax.sqrt_p, {"accuracy": None}, base, avals)
                whole = int(twice if twice % 2 else twice / 2)
                return self.emit(lax.integer_pow_p, {"y": whole}, base, avals)
        return None


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _params_key(op: Op, shaped: bool) -> Hashable:
    if op.primitive.name in CUSTOM_CALLS:
        # Its rules are fresh closures in every trace, so the function's source stands for them.
        source = op.params["call_jaxpr"].jaxpr.debug_info.func_src_info
        return source, _key(op.params["call_jaxpr"], shaped)
    if not shaped and op.primitive.name in ("broadcast_in_dim", "reshape"):
        return None
    return tuple((name, _key(value, shaped)) for name, value in op.params.items())


def _key(value: Any, shaped: bool) -> Hashable:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return flatten(value).keyed(shaped)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple | list):
        return tuple(_key(each, shaped) for each in value)
    return value if isinstance(value, Hashable) else object()
