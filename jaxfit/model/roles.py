"""What each parameter does to x, read from the program, as a hint of where to look for it.

In `exp(-(x - m)**2 / (2*s**2))`, m is added to x, so it is a position; and s^-2 multiplies a
squared distance, so s is a length along x. Hints only steer the search: none is relied on.
"""

from typing import NamedTuple

import numpy as np

from jaxfit.model.program import Op, Program


class Role(NamedTuple):
    """`factor * parameter**power` is a position on a predictor, or one over a length along it."""

    kind: str  # "position", "rate", "frequency" for a rate inside a sine, or "angle"
    predictor: int
    factor: float
    power: float


class _Term(NamedTuple):
    """factor * (a distance along `predictor`)^`extent` * `parameter`^`power`."""

    factor: float = 1.0
    predictor: int | None = None
    extent: float = 0.0
    parameter: int | None = None
    power: float = 0.0

    def raised(self, exponent: float) -> "_Term":
        factor = np.float64(self.factor) ** exponent
        return self._replace(
            factor=factor, extent=self.extent * exponent, power=self.power * exponent
        )


_UNCHANGED = ("convert_element_type", "broadcast_in_dim", "abs", "copy", "reshape")
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}


def read_roles(
    program: Program, numbers: np.ndarray, n_predictors: int, n_params: int
) -> dict[int, Role]:
    """The role of each parameter, by index, that has a plain one."""
    inputs = program.inputs
    terms = {slot: _Term(value) for slot, value in zip(inputs, numbers, strict=False)}
    terms |= {s: _Term(abs(v.item())) for s, v in program.constants.items() if v.ndim == 0}
    terms |= {inputs[len(numbers) + i]: _Term(predictor=i, extent=1) for i in range(n_predictors)}
    terms |= {slot: _Term(parameter=i, power=1) for i, slot in enumerate(inputs[-n_params:])}
    in_sine = _sine_arguments(program)
    roles: dict[int, Role] = {}
    with np.errstate(all="ignore"):
        for op in program.ops:
            term = _result(op, [terms[slot] for slot in op.inputs if slot in terms], roles)
            if term is not None:
                terms[op.outputs[0]] = term
                _note_rate(term, op.outputs[0] in in_sine, roles)
    for term in (terms[slot] for slot in in_sine if slot in terms):
        is_plain = term.predictor is None and term.power == 1 and term.factor
        if term.parameter is not None and is_plain:
            roles.setdefault(term.parameter, Role("angle", 0, term.factor, 1))
    return roles


def _sine_arguments(program: Program) -> set[int]:
    """The slots that go into a sine or cosine, whole or as terms of a sum."""
    slots = {s for op in program.ops if op.primitive.name in ("sin", "cos") for s in op.inputs}
    for op in reversed(program.ops):
        if op.primitive.name in ("add", "sub", "neg") and op.outputs[0] in slots:
            slots.update(op.inputs)
    return slots


def _result(op: Op, given: list[_Term], roles: dict[int, Role]) -> _Term | None:
    """The term that `op` makes of those of its operands that are terms, if it makes one."""
    name = op.primitive.name
    if name in ("add", "sub", "lt", "le", "gt", "ge", "max", "min") and len(given) == 2:
        return _joined(given[0], given[1], -1 if name == "add" else 1, roles)
    if name in ("mul", "div") and len(given) == 2:
        return _product(given[0], given[1].raised(-1) if name == "div" else given[1])
    if given and name == "neg":
        return given[0]._replace(factor=-given[0].factor)
    if given and (name in _POWERS or name == "integer_pow"):
        return given[0].raised(_POWERS.get(name) or op.params["y"])
    return given[0] if given and name in _UNCHANGED else None


def _note_rate(term: _Term, in_sine: bool, roles: dict[int, Role]) -> None:
    """A parameter that multiplies a distance is a rate. A frequency outranks any other role."""
    if term.parameter is None or term.predictor is None or not term.extent or not term.power:
        return
    factor = abs(term.factor) ** (1 / term.extent)
    if 0 < factor < np.inf and (in_sine or term.parameter not in roles):
        kind = "frequency" if in_sine else "rate"
        roles[term.parameter] = Role(kind, term.predictor, factor, term.power / term.extent)


def _joined(first: _Term, second: _Term, sign: int, roles: dict[int, Role]) -> _Term | None:
    """A sum or a comparison. Beside x a parameter is a position, and the result a distance."""
    along, other = (first, second) if first.predictor is not None else (second, first)
    if along.predictor is None or along.parameter is not None:
        return None
    if other.parameter is not None and other.predictor is None and along.factor and other.factor:
        ratio = other.factor / along.factor
        if along.extent == other.power == 1:
            roles[other.parameter] = Role("position", along.predictor, sign * ratio, 1)
        elif along.extent and other.power:
            factor, power = abs(ratio) ** (-1 / along.extent), -other.power / along.extent
            roles.setdefault(other.parameter, Role("rate", along.predictor, factor, power))
    return along


def _product(first: _Term, second: _Term) -> _Term | None:
    if None not in (first.parameter, second.parameter) and first.parameter != second.parameter:
        return None
    return _Term(
        factor=first.factor * second.factor,
        predictor=second.predictor if first.predictor is None else first.predictor,
        extent=first.extent + second.extent,
        parameter=second.parameter if first.parameter is None else first.parameter,
        power=first.power + second.power,
    )
