"""Copies of a function that find other objects under the outside names that it reads."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np


def rebound(function: types.FunctionType, change: Callable[[Any], Any]) -> Callable[..., Any]:
    """`function` with `change` applied to each of its globals and closure variables.

    The copy is made when it is called, so `change` may rebind functions that call each other.
    """

    def call(*args: Any, **options: Any) -> Any:
        scope = {name: change(value) for name, value in function.__globals__.items()}
        cells = tuple(types.CellType(change(c.cell_contents)) for c in function.__closure__ or ())
        copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy(*args, **options)

    vars(call).update(vars(function))
    return call


def with_fresh_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with new views of the NumPy arrays that it and its module's functions name.

    JAX remembers the precision in which it first met an array object, so one that has been through
    a 32-bit `jit` comes back rounded.
    """

    def fresh(value: Any) -> Any:
        if isinstance(value, types.FunctionType) and value.__module__ == function.__module__:
            return rebound(value, fresh)
        return value.view() if isinstance(value, np.ndarray) else value

    return fresh(function)
