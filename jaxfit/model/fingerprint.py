"""A summary of everything that a function can reach, so that an unchanged one needs no new trace.

Tracing costs several small fits. It is skipped only when this module can vouch for every value
that the function reads; anything that it does not know makes it give up.
"""

import builtins
import dis
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from jaxfit.model.model import FormulaFunction

_MAX_DEPTH = 24
_MAX_BYTES = 1 << 16
_PURE_BUILTINS = frozenset(
    {abs, bool, complex, dict, enumerate, float, int, len, list, max, min, pow, range, reversed,
     round, sum, tuple, zip}
)  # fmt: skip
_PURE_MODULES = ("jax.numpy", "jax.lax", "jax.nn", "jax.scipy", "scipy.special", "math", "cmath")
_PURE_NUMPY = (np.ufunc, type(np.sum))
_NUMPY_MAKERS = frozenset({np.array, np.asarray, np.zeros, np.ones, np.arange, np.float64})
_UNKNOWABLE = ("IMPORT_", "STORE_GLOBAL", "STORE_ATTR", "LOAD_NAME", "LOAD_BUILD_CLASS")


class _UnknownError(Exception):
    """The function reaches something whose state cannot be summarised."""


def fingerprint(function: Callable[..., Any]) -> Hashable | None:
    """A key that changes whenever the function's result could; None if there is no such key."""
    try:
        return _summary(function, 0)
    except _UnknownError:
        return None


def with_fresh_arrays(function: Any) -> Any:
    """The function with new views of the NumPy arrays that it names.

    JAX remembers the precision in which it first met an array object, so one that has been through
    a 32-bit `jit` comes back rounded.
    """

    def fresh(value: Any) -> Any:
        if isinstance(value, types.FunctionType) and value.__module__ == function.__module__:
            return with_fresh_arrays(value) if value is not function else value
        return value.view() if isinstance(value, np.ndarray) else value

    if not isinstance(function, types.FunctionType):
        return function
    scope = function.__globals__
    named = {name: fresh(scope[name]) for name in function.__code__.co_names if name in scope}
    cells = tuple(types.CellType(fresh(c.cell_contents)) for c in function.__closure__ or ())
    copy = types.FunctionType(function.__code__, scope | named, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _summary(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind is float or kind is complex:
        return repr(value) if not value else (kind, value)  # 0.0 == -0.0, but they differ
    if kind in (int, str, bool, type(None)):
        return kind, value
    if depth > _MAX_DEPTH:
        raise _UnknownError
    if kind is types.FunctionType:
        return _function_summary(value, depth + 1)
    if kind is FormulaFunction:
        return value.formula.text, value.variables, value.names
    if isinstance(value, _PURE_NUMPY):
        return value
    if kind is np.ndarray or isinstance(value, np.number):
        if value.nbytes > _MAX_BYTES or value.dtype.hasobject:
            raise _UnknownError
        return kind, value.dtype, value.shape, value.tobytes()
    if kind in (tuple, list) and len(value) <= 256:
        return kind, *(_summary(each, depth + 1) for each in value)
    if kind is dict:
        return kind, _summary(list(value.items()), depth + 1)
    if kind is functools.partial:
        return kind, _summary((value.func, value.args, value.keywords), depth + 1)
    if kind in (type, types.BuiltinFunctionType) and (
        value in _PURE_BUILTINS or value in _NUMPY_MAKERS or value.__module__ == "_operator"
    ):
        return value
    raise _UnknownError


def _function_summary(function: types.FunctionType, depth: int) -> Hashable:
    code = function.__code__
    paths = _paths(code)
    if paths is None or function.__dict__:
        raise _UnknownError
    parts: list[Hashable] = [code]
    if function.__defaults__ or function.__kwdefaults__:
        parts.append(_summary((function.__defaults__, function.__kwdefaults__), depth))
    try:
        for is_cell, name, attributes in paths:
            if is_cell:
                value = (function.__closure__ or ())[code.co_freevars.index(name)].cell_contents
            else:
                scope = function.__globals__
                value = scope[name] if name in scope else getattr(builtins, name)
            pure = False
            for attribute in attributes:
                if not isinstance(value, types.ModuleType):
                    break
                pure = (
                    value.__name__.startswith(_PURE_MODULES)
                    and value.__name__.split(".")[0] in _LIBRARIES
                )
                value = getattr(value, attribute)
            parts.append(value if pure and callable(value) else _summary(value, depth))
    except (AttributeError, ValueError):  # a name that is not bound yet
        raise _UnknownError from None
    return tuple(parts)


_LIBRARIES = frozenset({"jax", "scipy", "math", "cmath"})


@functools.lru_cache(maxsize=512)
def _paths(code: types.CodeType) -> tuple[tuple[bool, str, tuple[str, ...]], ...] | None:
    """Each outside name that `code` reads: is it a closure cell, the name, the attributes taken."""
    paths: list[tuple[bool, str, tuple[str, ...]]] = []
    following = False
    for each in dis.get_instructions(code):
        is_cell = each.opname.endswith("_DEREF") and each.argval in code.co_freevars
        if each.opname.startswith(_UNKNOWABLE) or (is_cell and each.opname != "LOAD_DEREF"):
            return None
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if each.argval.startswith("__"):
                return None
            if following:
                paths[-1] = (*paths[-1][:2], (*paths[-1][2], each.argval))
        elif each.opname != "EXTENDED_ARG":
            following = is_cell or each.opname == "LOAD_GLOBAL"
            if following:
                paths.append((is_cell, each.argval, ()))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            if (found := _paths(inner)) is None:
                return None
            paths += [path for path in found if not path[0] or path[1] in code.co_freevars]
    return tuple(dict.fromkeys(paths))
