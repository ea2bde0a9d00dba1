"""Lets a model call `numpy` and `scipy.special` on traced values.

NumPy asks an argument's type for `__array_ufunc__` and `__array_function__`, which JAX's tracers
lack. They get both while a model is being traced, and lose them again afterwards. A wrapper around
the tracers would not do: a model may mix `np` and `jnp`, and `jnp` refuses wrappers.

Some calls never ask, such as `np.array([a, b])` and `math.exp(a)`. For those, `with_stand_ins`
copies the model's function and gives the copy other objects under those names.
"""

import contextlib
import dis
import functools
import math
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.scipy import signal, special, stats

from jaxfit.model.program import CALLS, CUSTOM_CALLS, ELEMENTWISE
from jaxfit.model.rebinding import rebound
from jaxfit.model.special import bessel_j, dawsn, erfcx, voigt_profile, wofz

_lock = threading.Lock()
_users = 0


def _array(value: Any) -> Any:
    """A list or tuple as an array, which `jax.numpy` insists on."""
    if not isinstance(value, list | tuple):
        return value
    return jnp.asarray(value) if _is_traced(value) else np.asarray(value)


def _is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, **limits: Any) -> Any:
    return jnp.clip(a, **{"min": a_min, "max": a_max} | limits)


def _polyval(p: Any, x: Any) -> Any:
    return functools.reduce(lambda total, term: total * x + term, p, jnp.zeros_like(x))


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = jnp.where(condition, choice, default)
    return default


def _piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **options: Any) -> Any:
    """Unlike in `select`, the last true condition wins, and one function more is the default."""
    conditions = list(condlist) if isinstance(condlist, list | tuple) else [condlist]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~functools.reduce(jnp.logical_or, conditions))

    def piece(function: Any) -> Any:
        # NumPy gives a function only its own points, so x.min() or x[0] there means something else.
        if not _is_elementwise(jax.make_jaxpr(lambda x: function(x, *args, **options))(x).jaxpr):
            raise TypeError("a function in piecewise mixes points, which JAX cannot follow")
        return function(x, *args, **options)

    pieces = [piece(each) if callable(each) else each for each in funclist]
    return _select(conditions[::-1], pieces[::-1], jnp.zeros_like(x))


def _is_elementwise(jaxpr: Any) -> bool:
    harmless = ELEMENTWISE | CALLS | CUSTOM_CALLS | {"broadcast_in_dim"}
    return all(
        eqn.primitive.name in harmless
        and all(map(_is_elementwise, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _jv(order: Any, x: Any) -> Any:
    if _is_traced(order) or np.ndim(order) or order not in (0, 1):
        raise TypeError("JAX has the Bessel function jv only for the orders 0 and 1")
    return bessel_j(int(order), x)


def _exprel(x: Any) -> Any:
    small = jnp.abs(x) < 1e-4
    return jnp.where(small, 1 + x / 2 + x**2 / 6 + x**3 / 24, jnp.expm1(x) / jnp.where(small, 1, x))


# What JAX lacks or names otherwise, and what it writes with a loop where none is needed.
_OWN: dict[str, Callable[..., Any]] = {
    "voigt_profile": voigt_profile,
    "wofz": wofz,
    "erfcx": erfcx,
    "dawsn": dawsn,
    "j0": functools.partial(bessel_j, 0),
    "j1": functools.partial(bessel_j, 1),
    "jv": _jv,
    "erfcinv": lambda y: -special.ndtri(y / 2) / 2**0.5,
    "exprel": _exprel,
    "psi": special.digamma,
    "lgamma": special.gammaln,
    "exp10": lambda x: 10.0**x,
    "log_expit": jax.nn.log_sigmoid,
    "clip": _clip,
    "polyval": _polyval,
    "select": _select,
    "piecewise": _piecewise,
}
_TAKE_SEQUENCES = frozenset(
    """concatenate stack hstack vstack column_stack select piecewise polyval reshape transpose pad
    split tile broadcast_to full""".split()  # noqa: SIM905
)
_PACKAGES = {
    "math": jnp,
    "numpy": jnp,
    "numpy.fft": jnp.fft,
    "numpy.linalg": jnp.linalg,
    "scipy.signal": signal,
    "scipy.special": special,
}
# JAX's versions of these take scipy's arguments in scipy's order.
_DISTRIBUTIONS = ("beta", "cauchy", "chi2", "expon", "gamma", "laplace", "logistic", "norm", "t")


def _twin(name: str, *homes: Any) -> Callable[..., Any]:
    for function in _OWN.get(name), *(getattr(home, name, None) for home in homes):
        if function is not None:
            return function
    raise TypeError(f"JAX has no counterpart of {name}")


def _ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    function, arrays = _twin(ufunc.__name__, jnp, special), [_array(value) for value in inputs]
    if method != "__call__":
        return getattr(function, method)(*arrays, **options)
    (out,), where = options.pop("out", (None,)), options.pop("where", True)
    # Two forms need no write: `total += term` rebinds the name, and nothing else holds the array
    # in `np.divide(a, b, out=np.zeros_like(b), where=b != 0)`.
    if where is True and (out is None or (out is inputs[0] and _is_augmented(out))):
        return function(*arrays, **options)
    if where is not True and out is not None and not _is_named(out):
        return jnp.where(where, function(*arrays, **options), out)
    raise TypeError(f"{ufunc.__name__}(..., out=) writes into an array, which JAX cannot do")


def _is_augmented(target: Any) -> bool:
    """Whether the model's current instruction is an operator such as `+=` on a whole array."""
    frame = sys._getframe(2)
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "BINARY_OP" and target.base is None


def _is_named(target: Any) -> bool:
    """Whether the model could read `target` again."""
    frame = sys._getframe(2)
    if frame.f_globals is globals() or getattr(target, "base", None) is not None:
        return True
    scope = [*frame.f_locals.values(), *frame.f_globals.values()]
    return any(value is target for value in scope) or _discards_result(frame)


def _discards_result(frame: types.FrameType) -> bool:
    later = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return next(each for each in later if each.opname != "CALL").opname == "POP_TOP"


def _function(self: Any, function: Any, types: Any, args: Any, options: Any) -> Any:
    name, package = function.__name__, ".".join(function.__module__.split(".")[:2])
    if package == "numpy.polynomial":  # its names are NumPy's own, with the other order of terms
        if name != "polyval" or options or np.ndim(_array(args[1])) != 1:
            raise TypeError(f"JAX has no counterpart of numpy.polynomial's {name}")
        return _polyval(args[1][::-1], args[0])
    if package not in _PACKAGES or (package, name) == ("math", "remainder"):
        raise TypeError(f"JAX has no counterpart of {package}.{name}")
    twin = _twin(name, _PACKAGES[package], special)
    return twin(*(args if name in _TAKE_SEQUENCES else map(_array, args)), **options)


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


def with_stand_ins(value: Any) -> Any:
    """`value`, changed so that the library calls that it makes accept traced values."""
    is_module = isinstance(value, types.ModuleType)
    home = value.__name__ if is_module else str(getattr(value, "__module__", None))
    library = "numpy" if isinstance(value, np.ufunc) else home.split(".")[0]
    if library in ("math", "numpy", "scipy") and (is_module or callable(value)):
        return _StandIn(value)
    if isinstance(value, functools.partial):
        return functools.partial(with_stand_ins(value.func), *value.args, **value.keywords)
    if not isinstance(value, types.FunctionType) or library == "jax":
        return value
    return rebound(value, with_stand_ins)


class _StandIn:
    """A library's module or function, which turns to JAX only when it is given traced values."""

    def __init__(self, original: Any, owner: Any = None) -> None:
        self._original, self._owner = original, owner

    @property
    def dtype(self) -> np.dtype:  # what NumPy and JAX ask of `dtype=np.float64`
        return np.dtype(self._original)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._original, name)
        is_code = callable(value) or isinstance(value, types.ModuleType)
        return _StandIn(value, self._original) if is_code else value

    def __call__(self, *args: Any, **options: Any) -> Any:
        function, owner = self._original, self._owner
        if not _is_traced((args, options)):
            return function(*args, **options)
        if isinstance(function, np.ufunc) or isinstance(owner, np.ufunc):
            return function(*map(_array, args), **options)
        if type(owner).__module__.startswith("scipy.stats"):
            if owner.name not in _DISTRIBUTIONS:
                raise TypeError(f"JAX has no counterpart of scipy.stats.{owner.name}")
            return _twin(function.__name__, getattr(stats, owner.name))(*args, **options)
        if function is math.log and len(args) == 2:
            return jnp.log(args[0]) / jnp.log(args[1])
        return _function(None, function, (), args, options)
