"""Formulas such as "a*exp(-x/tau) + c", parsed against a list of allowed operations."""

import ast
import difflib
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from jaxfit.model.special import bessel_j, dawsn, erfcx, voigt_fwhm, voigt_profile, wofz

MAX_LENGTH = 10_000
MAX_DEPTH = 200

_UNARY = (
    "abs sqrt cbrt exp expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan "
    "sinh cosh tanh arcsinh arccosh arctanh sinc sign floor ceil real imag"
)
# name -> (function, number of arguments)
FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    **{name: (getattr(jnp, name), 1) for name in _UNARY.split()},
    **{name: (getattr(special, name), 1) for name in ("erf", "erfc", "expit", "gamma", "gammaln")},
    **{name: (getattr(jnp, name), 2) for name in ("arctan2", "hypot", "minimum", "maximum")},
    "ln": (jnp.log, 1),
    "asin": (jnp.arcsin, 1),
    "acos": (jnp.arccos, 1),
    "atan": (jnp.arctan, 1),
    "pow": (jnp.power, 2),
    "min": (jnp.minimum, 2),
    "max": (jnp.maximum, 2),
    "where": (jnp.where, 3),
    "clip": (jnp.clip, 3),
    "j0": (functools.partial(bessel_j, 0), 1),
    "j1": (functools.partial(bessel_j, 1), 1),
    "wofz": (wofz, 1),
    "erfcx": (erfcx, 1),
    "dawsn": (dawsn, 1),
    "voigt_profile": (voigt_profile, 3),
    "voigt_fwhm": (voigt_fwhm, 2),
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.BitAnd: jnp.logical_and,
    ast.BitOr: jnp.logical_or,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
# Names are swapped for placeholders before Python's parser sees them, so that a parameter may be
# called `lambda` and a column `dose (uM)`. Numbers are matched only to keep the e of 1e-3 whole.
_TOKEN = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?j?|`([^`]+)`|([^\W\d]\w*)")

# A number, a name, or (function, *operands).
_Tree = float | complex | str | tuple[Any, ...]


class Formula:
    """A parsed formula. `names` holds its free names in order of first appearance."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise ValueError(
                f"the formula has {len(text):,} characters and the limit is {MAX_LENGTH:,}; "
                "write the model as a Python function"
            )
        self.text = text
        self._words: list[str] = []
        self._names: dict[str, None] = {}  # an ordered set
        source = _TOKEN.sub(self._placeholder, text).replace("^", "**")
        try:
            parsed = ast.parse(" ".join(source.split()), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._refusal(
                "is not well formed, or is nested too deeply; write it like 'a*exp(-x/tau) + c', "
                "with every * spelled out and no 'y ='"
            ) from None
        self._tree = self._build(parsed, 0)
        self.names = tuple(self._names)

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return _evaluate(self._tree, values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self.text,)

    def _placeholder(self, match: re.Match[str]) -> str:
        word = match[1] or match[2]
        if word is None:
            return match[0]
        self._words.append(word)
        return f" _{len(self._words) - 1} "

    def _refusal(self, reason: str) -> ValueError:
        shown = self.text if len(self.text) <= 80 else self.text[:77] + "..."
        return ValueError(f"the formula {shown!r} {reason}")

    def _build(self, node: ast.expr, depth: int) -> _Tree:
        if depth > MAX_DEPTH:
            raise self._refusal(
                f"is nested more than {MAX_DEPTH} deep; write the model as a Python function"
            )
        match node:
            case ast.Constant(value=int() | float() | complex() as number):
                return self._fold(operator.mul, [number, 1.0])
            case ast.Name(id=placeholder):
                name = self._words[int(placeholder[1:])]
                if name == "pi":
                    return math.pi
                self._names[name] = None
                return name
            case ast.Call(func=ast.Name(id=placeholder), args=operands, keywords=[]):
                function = self._function(self._words[int(placeholder[1:])], len(operands))
                return (function, *(self._build(each, depth + 1) for each in operands))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                function, operands = _OPERATORS[type(op)], [left, right]
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                function, operands = _OPERATORS[type(op)], [operand]
            case ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                function, operands = _OPERATORS[type(op)], [left, right]
            case _:
                raise self._refusal(
                    "holds something that is not allowed; use numbers, names, + - * / ^, "
                    "single comparisons and functions such as exp(x), with no 'np.'"
                )
        built = [self._build(each, depth + 1) for each in operands]
        if all(isinstance(each, float | complex) for each in built):
            return self._fold(function, built)
        return (function, *built)

    def _fold(self, function: Callable[..., Any], numbers: list[Any]) -> float | complex:
        """Arithmetic on plain numbers is done now and in floats, so 9^9^9 fails at once."""
        try:
            value = complex(function(*numbers))
        except (ArithmeticError, TypeError):
            value = complex(math.inf)
        real = not any(isinstance(number, complex) for number in numbers)
        if not math.isfinite(abs(value)) or (real and value.imag):
            raise self._refusal("holds a number that is too large or undefined; correct it")
        return value.real if real else value

    def _function(self, name: str, count: int) -> Callable[..., Any]:
        if name not in FUNCTIONS:
            close = difflib.get_close_matches(name.lower(), FUNCTIONS, n=1)
            hint = f"did you mean {close[0]}? " if close else ""
            raise self._refusal(
                f"calls the unknown function {name}; {hint}For a product write {name}*(...). "
                f"The functions are {', '.join(sorted(FUNCTIONS))}"
            )
        function, arity = FUNCTIONS[name]
        if count != arity:
            raise self._refusal(f"gives {name} {count} arguments, but it takes {arity}")
        return function


def _evaluate(tree: _Tree, values: Mapping[str, Any]) -> Any:
    if isinstance(tree, str):
        return values[tree]
    if isinstance(tree, tuple):
        return tree[0](*(_evaluate(each, values) for each in tree[1:]))
    return tree


@dataclass(frozen=True)
class FormulaFunction:
    """A formula as `f(x, *parameters)`."""

    formula: Formula
    variables: tuple[str, ...]
    names: tuple[str, ...]

    def __call__(self, x: Any, *values: Any) -> Any:
        count = len(self.variables)
        predictors = x if isinstance(x, tuple) or (count > 1 and np.ndim(x) > 1) else (x,)
        if len(predictors) != count:
            raise ValueError(
                f"the formula's predictors are {', '.join(self.variables)}, but x holds "
                f"{len(predictors)}; pass several as a tuple, and call them x1, x2, ..."
            )
        names = self.variables + self.names
        return self.formula(dict(zip(names, (*predictors, *values), strict=True)))


@functools.lru_cache(maxsize=256)
def formula_function(
    text: str, variables: tuple[str, ...], order: tuple[str, ...]
) -> FormulaFunction:
    """With no `variables` they are x, or x1, x2, ...; with no `order`, the names keep theirs."""
    formula = Formula(text)
    if not variables:
        numbered = [int(name[1:]) for name in formula.names if re.fullmatch(r"x[1-9]\d?", name)]
        several = numbered and "x" not in formula.names
        variables = tuple(f"x{i + 1}" for i in range(max(numbered))) if several else ("x",)
    names = tuple(name for name in formula.names if name not in variables)
    if len(names) > 1 and len(names) == len(formula.names):
        raise ValueError(
            f"the formula {text!r} does not use its variable, {' or '.join(variables)}; "
            f"give that name to the one of {', '.join(names)} that is the predictor"
        )
    if order and sorted(order) != sorted(names):
        raise ValueError(
            f"names holds {', '.join(order)}; list each of the formula's parameters once: "
            f"{', '.join(names)}"
        )
    return FormulaFunction(formula, variables, order or names)
