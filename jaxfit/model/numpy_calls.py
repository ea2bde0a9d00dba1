"""Lets a model call `numpy` and `scipy.special` on traced values.

NumPy asks an argument's type for `__array_ufunc__` and `__array_function__`, which JAX's tracers
lack. They get both while a model is being traced, and lose them again afterwards. A wrapper around
the tracers would not do: a model may mix `np` and `jnp`, and `jnp` refuses wrappers.
"""

import contextlib
import dis
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from jaxfit.model.special import dawsn, erfcx, voigt_profile, wofz

_lock = threading.Lock()
_users = 0


_SPECIAL: dict[str, Callable[..., Any]] = {
    "voigt_profile": voigt_profile,
    "wofz": wofz,
    "erfcx": erfcx,
    "dawsn": dawsn,
    "psi": special.digamma,
    "exp10": lambda x: 10.0**x,
    "log_expit": jax.nn.log_sigmoid,
    "power": operator.pow,
}


def _ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    name = ufunc.__name__
    function = _SPECIAL.get(name) or getattr(jnp, name, None) or getattr(special, name, None)
    if function is None:
        raise TypeError(f"JAX has no counterpart of {name}")
    out = options.pop("out", None)
    # `total += term` on a NumPy array rebinds the name, so it needs no write. Any other `out` does.
    if out is not None and (out[0] is not inputs[0] or not _is_augmented(out[0])):
        raise TypeError(f"{name}(..., out=) writes into an array, which JAX cannot do")
    arrays = [np.asarray(v) if isinstance(v, list | tuple) else v for v in inputs]
    return (function if method == "__call__" else getattr(function, method))(*arrays, **options)


def _is_augmented(target: Any) -> bool:
    """Whether the model's current instruction is an operator such as `+=` on a whole array."""
    frame = sys._getframe(2)
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "BINARY_OP" and target.base is None


def _function(self: Any, function: Any, types: Any, args: Any, options: Any) -> Any:
    home: Any = jnp
    for part in function.__module__.split(".")[1:2]:
        home = getattr(jnp, part, None) if part in ("fft", "linalg", "polynomial", "lib") else jnp
    counterpart = getattr(home, function.__name__, None)
    if counterpart is None:
        raise TypeError(f"JAX has no counterpart of numpy's {function.__name__}")
    if function in _TAKE_SEQUENCES:
        return counterpart(*args, **options)
    return counterpart(*(jnp.asarray(v) if isinstance(v, list) else v for v in args), **options)


_TAKE_SEQUENCES = {
    np.concatenate, np.stack, np.hstack, np.vstack, np.column_stack, np.select, np.piecewise,
    np.reshape, np.transpose, np.pad, np.split, np.tile, np.broadcast_to,
}  # fmt: skip


@contextlib.contextmanager
def numpy_on_tracers() -> Iterator[None]:
    """Within this context, NumPy hands calls on traced values to their `jax.numpy` twins."""
    global _users
    tracer: Any = jax.core.Tracer
    with _lock:
        if not _users:
            tracer.__array_ufunc__, tracer.__array_function__ = _ufunc, _function
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                del tracer.__array_ufunc__, tracer.__array_function__


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Runs a user's function outside a kernel: in 64 bits, on the CPU, NumPy calls allowed."""
    with (
        jax.enable_x64(True),
        jax.default_device("cpu"),
        numpy_on_tracers(),
        np.errstate(all="ignore"),
    ):
        yield
