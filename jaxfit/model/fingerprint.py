"""A summary of everything that a function can reach, so that an unchanged one needs no new trace.

Tracing costs several small fits. It is skipped only when this module can vouch for every value
that the function reads; anything that it does not know makes it give up.
"""

import builtins
import dis
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from jaxfit.model.formula import FormulaFunction

_MAX_DEPTH = 24
_MAX_BYTES = 1 << 16
_PURE_BUILTINS = frozenset(
    {abs, bool, complex, dict, enumerate, float, int, len, list, max, min, pow, range, reversed,
     round, sum, tuple, zip}
)  # fmt: skip
_PURE_MODULES = ("jax.numpy", "jax.lax", "jax.nn", "jax.scipy", "scipy.special", "math", "cmath")
_LIBRARIES = frozenset({"jax", "scipy", "math", "cmath"})
_PURE_NUMPY = (np.ufunc, type(np.sum))
_NUMPY_MAKERS = frozenset({np.array, np.asarray, np.zeros, np.ones, np.arange, np.float64})
_UNKNOWABLE = ("IMPORT_", "STORE_GLOBAL", "STORE_ATTR", "LOAD_NAME", "LOAD_BUILD_CLASS")


class _UnknownError(Exception):
    """The function reaches something whose state cannot be summarised."""


class _Path(NamedTuple):
    """An outside name that some code reads, such as `np.linalg.norm`."""

    is_cell: bool  # a closure variable, or else a global
    name: str
    attributes: tuple[str, ...] = ()


def fingerprint(function: Callable[..., Any]) -> Hashable | None:
    """A key that changes whenever the function's result could; None if there is no such key."""
    try:
        return _summary(function, 0)
    except _UnknownError:
        return None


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
        parts += [_path_summary(function, path, depth) for path in paths]
    except (AttributeError, ValueError):  # a name that is not bound yet
        raise _UnknownError from None
    return tuple(parts)


def _path_summary(function: types.FunctionType, path: _Path, depth: int) -> Hashable:
    """What `function` finds at `path`. A pure library's function stands for itself."""
    if path.is_cell:
        place = function.__code__.co_freevars.index(path.name)
        value = (function.__closure__ or ())[place].cell_contents
    elif path.name in function.__globals__:
        value = function.__globals__[path.name]
    else:
        value = getattr(builtins, path.name)
    pure = False
    for attribute in path.attributes:
        if not isinstance(value, types.ModuleType):
            break
        module = value.__name__
        pure = module.startswith(_PURE_MODULES) and module.split(".")[0] in _LIBRARIES
        value = getattr(value, attribute)
    return value if pure and callable(value) else _summary(value, depth)


@functools.lru_cache(maxsize=512)
def _paths(code: types.CodeType) -> tuple[_Path, ...] | None:
    """All that `code` reads from outside; None if it writes there, or reads in a hidden way."""
    paths: list[_Path] = []
    following = False
    for each in dis.get_instructions(code):
        is_cell = each.opname.endswith("_DEREF") and each.argval in code.co_freevars
        if each.opname.startswith(_UNKNOWABLE) or (is_cell and each.opname != "LOAD_DEREF"):
            return None
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if each.argval.startswith("__"):
                return None
            if following:
                paths[-1] = paths[-1]._replace(attributes=(*paths[-1].attributes, each.argval))
        elif each.opname != "EXTENDED_ARG":
            following = is_cell or each.opname == "LOAD_GLOBAL"
            if following:
                paths.append(_Path(is_cell, each.argval))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            if (found := _paths(inner)) is None:
                return None
            paths += [path for path in found if not path.is_cell or path.name in code.co_freevars]
    return tuple(dict.fromkeys(paths))
