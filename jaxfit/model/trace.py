"""Turn a model's function into a `Curve` and the values that it captured."""

import dataclasses
import functools
import itertools
import math
import os
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.extend import core

from jaxfit.cache import Cache
from jaxfit.model.curves import Curve, PointwiseCurve, WholeCurve
from jaxfit.model.derivatives import with_columns
from jaxfit.model.fingerprint import fingerprint
from jaxfit.model.host import EPSILON, HostCall, HostCurve
from jaxfit.model.numpy_calls import numpy_on_tracers, with_stand_ins
from jaxfit.model.program import Program, flatten
from jaxfit.model.rebinding import with_fresh_arrays
from jaxfit.status import SlowModelWarning

Shape = tuple[int, ...]
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# JAX's caches tell contexts apart, so under a new value of this one it remembers nothing.
_occasion, _occasions = jax.make_user_context(), itertools.count()
_traces = Cache(256)
_warned: dict[Any, Any] = {}


class Predictors(NamedTuple):
    """x as one fit sees it."""

    arrays: tuple[np.ndarray, ...]  # float64; of those that differ by fit, the first fit's
    own: tuple[bool, ...]  # whether each fit has its own
    is_tuple: bool

    def pack(self, arrays: Sequence[Any]) -> Any:
        return tuple(arrays) if self.is_tuple else arrays[0]


class Traced(NamedTuple):
    """A curve with its inputs. Its arrays are the predictors, if `takes_x`, and then `captured`."""

    curve: Curve
    numbers: np.ndarray
    captured: tuple[np.ndarray, ...]
    takes_x: bool
    shape: Shape  # of its output
    host: HostCall | None = None

    def arrays(self, x: Predictors) -> tuple[np.ndarray, ...]:
        return (*x.arrays, *self.captured) if self.takes_x else self.captured

    def same_as(self, other: "Traced") -> bool:
        if self.host or other.host:
            return self.curve == other.curve
        mine, theirs = (self.numbers, *self.captured), (other.numbers, *other.captured)
        return self.curve == other.curve and all(
            a.tobytes() == b.tobytes() for a, b in zip(mine, theirs, strict=True)
        )


class OutputError(ValueError):
    """The model's output does not go with y."""


def trace(
    function: Callable[..., Any], x: Predictors, shape: Shape | None, example: Sequence[float]
) -> Traced:
    """Trace `function(x, *params)`, whose output must have `shape` if that is given.

    `example` holds plausible parameters, for a function that can only be called.
    """
    summary = fingerprint(function)

    def attempt(capture_x: bool) -> Traced | Exception:
        def build() -> Traced:
            program = _program(function, x, shape, len(example), capture_x)
            return _lifted(program, x, len(example), capture_x)

        try:
            if summary is None or (capture_x and sum(a.size for a in x.arrays) > 8192):
                return build()
            seen = tuple((a.shape, a.tobytes() if capture_x else None) for a in x.arrays)
            return _traces.get((summary, seen, x.own, x.is_tuple, shape, len(example)), build)
        except OutputError:
            raise
        except Exception as error:  # what a model does to a tracer that it cannot use is open-ended
            return error

    traced = attempt(False)
    if not any(x.own) and (isinstance(traced, Exception) or not traced.curve.pointwise):
        # Given the real x, a model can do with it what it likes, and `x - x.mean()` is pointwise.
        second = attempt(True)
        if isinstance(traced, Exception) or (isinstance(second, Traced) and second.curve.pointwise):
            traced = second
    return traced if isinstance(traced, Traced) else _on_host(function, x, shape, example, traced)


def _program(
    function: Callable[..., Any], x: Predictors, shape: Shape | None, count: int, capture_x: bool
) -> Program:
    """The function's operations. Its inputs are x, unless that is captured, and the parameters."""
    x_shapes = [] if capture_x else [a.shape for a in x.arrays]
    types = [jax.ShapeDtypeStruct(each, np.float64) for each in x_shapes + [()] * count]

    def program_of(function: Callable[..., Any]) -> Program:
        def call(*inputs: Any) -> Any:  # a new function each time, so JAX cannot answer from memory
            arrays = (
                [np.array(a, float) for a in x.arrays] if capture_x else inputs[: len(x_shapes)]
            )
            output = function(x.pack(arrays), *inputs[len(x_shapes) :])
            return checked_output(jnp.asarray(output), x, shape)

        with jax.enable_x64(True), numpy_on_tracers(), np.errstate(all="ignore"):
            closed = jax.make_jaxpr(call)(*types)
            if _has_inner_functions(closed.jaxpr):
                with _occasion(next(_occasions)):
                    closed = jax.make_jaxpr(call)(*types)
            return flatten(closed)

    try:
        program = program_of(function)
    except jax.errors.JAXTypeError as error:
        function = with_stand_ins(function)
        try:
            program = program_of(function)
        except OutputError:
            raise
        except Exception:
            raise error from None  # the first one names the model's own line
    if any(kind.shape and kind.dtype in (np.float32, np.complex64) for kind in program.types):
        return program_of(with_fresh_arrays(function))
    return program


def _lifted(program: Program, x: Predictors, count: int, capture_x: bool) -> Traced:
    """The curve of a program, whose captured numbers and arrays become inputs."""
    constants, shape = program.constants, program.types[program.outputs[0]].shape
    numbers = {s: v for s, v in constants.items() if not v.ndim and v.dtype == np.float64}
    arrays = {s: v for s, v in constants.items() if v.ndim}
    x_own = () if capture_x else x.own
    predictors, params = program.inputs[: len(x_own)], program.inputs[len(x_own) :]
    program = dataclasses.replace(
        program,
        inputs=(*numbers, *predictors, *arrays, *params),
        constants={s: v for s, v in constants.items() if s not in numbers and s not in arrays},
    )
    pointwise = program.is_pointwise(shape)
    if pointwise:  # its derivatives must be too; they keep the shape of the first such program
        columns = with_columns(program.keyed(False), params)
        pointwise = columns.is_pointwise(columns.types[columns.outputs[0]].shape)
    resolution = _resolution(program.types[slot].dtype for slot in program.reached_from(params))
    own = x_own + (False,) * len(arrays)
    curve: WholeCurve
    if pointwise:
        curve = PointwiseCurve(own, resolution, 0, program.keyed(False))
    else:
        curve = WholeCurve(own, resolution, math.prod(shape), program.keyed(True))
        _check_derivatives(curve, len(numbers), count)
    values = np.array(list(numbers.values()), float)
    return Traced(curve, values, tuple(arrays.values()), not capture_x, shape)


def _resolution(dtypes: Iterable[np.dtype]) -> float:
    """The relative rounding error of the coarsest of these types, or of float64."""
    return max([EPSILON, *(float(np.finfo(each).eps) for each in dtypes if each.kind in "fc")])


def _has_inner_functions(jaxpr: Any) -> bool:
    """Whether a loop body or a jitted helper was traced, perhaps with other globals."""
    for eqn in jaxpr.eqns:
        for inner in core.jaxprs_in_params(eqn.params):
            is_jax = _JAX_FOLDER in (inner.debug_info.func_src_info or "")
            is_call = eqn.primitive.name in ("jit", "custom_jvp_call")
            if not (is_call and is_jax) or _has_inner_functions(inner):
                return True
    return False


@functools.lru_cache(maxsize=128)
def _check_derivatives(curve: WholeCurve, n_numbers: int, count: int) -> None:
    """Raise now if JAX has no rule for some operation, while the host can still take over."""
    program = curve.program
    inputs = [program.types[slot] for slot in program.inputs]

    def columns(*values: Any) -> Any:
        return curve.at(values[:n_numbers], values[-count:], range(count))(values[n_numbers:-count])  # type: ignore[arg-type]

    with jax.enable_x64(True):
        jax.eval_shape(columns, *inputs)


def checked_output(output: Any, x: Predictors, shape: Shape | None, dtype: Any = np.float64) -> Any:
    """The model's output as floats of y's shape. Only a true constant is broadcast."""
    if output.dtype.kind == "c":
        raise OutputError(
            "the model is complex but y is real; pass complex y, or return the part that was "
            "measured"
        )
    output = output.astype(dtype)
    if shape is None:
        shape = output.shape or x.arrays[0].shape
    if output.shape == shape or (output.ndim == 1 and output.size == math.prod(shape)):
        return output.reshape(shape)
    constant = output.ndim == 0 and all(a.shape == shape[-a.ndim :] for a in x.arrays)
    if constant:
        return output.__array_namespace__().broadcast_to(output, shape)
    shapes = " and ".join(str(a.shape) for a in x.arrays)
    size = math.prod(shape)
    raise OutputError(
        f"y has {size} value{'s' * (size != 1)} per fit, in shape {shape}, but x has shape "
        f"{shapes} and the model's output {output.shape}. Nothing is broadcast: give x one value "
        "per point, flatten a column of shape (n, 1) with .ravel(), or name y's axis of points "
        "with axis="
    )


def _on_host(
    function: Callable[..., Any],
    x: Predictors,
    shape: Shape | None,
    example: Sequence[float],
    error: Exception,
) -> Traced:
    def call(arrays: Sequence[np.ndarray], *params: float) -> Any:
        pairs = zip(arrays, x.arrays, strict=True)
        return function(x.pack([a.reshape(like.shape) for a, like in pairs]), *params)

    output = _sample_output(call, x, np.array(example, float))
    if output is None:
        shape, resolution = shape or x.arrays[0].shape, EPSILON
    else:
        shape, resolution = checked_output(output, x, shape).shape, _resolution([output.dtype])
    filename, line, source = failing_line(error)
    warnings.warn_explicit(
        f"JAX cannot trace the model at `{source}` ({str(error).splitlines()[0][:120]}), so it is "
        "fitted on the host with finite differences. For speed, write it with numpy or jax.numpy "
        "functions, and with where() in place of if.",
        SlowModelWarning,
        filename,
        line,
        registry=_warned,
    )
    host = HostCall(call, math.prod(shape), resolution)
    curve = HostCurve(x.own, resolution, host.size)
    return Traced(curve, np.array([float(host.ticket)]), (), True, shape, host)


def _sample_output(call: Callable[..., Any], x: Predictors, example: np.ndarray) -> Any:
    """Call the model; None if it overflows. A bug shows here; an edge of its domain does not."""
    errors = []
    for factor in 1, 0.1, 10, 0, -1, np.linspace(0.1, 3, len(example)):
        with np.errstate(all="ignore"), jax.enable_x64(True):
            try:
                output = call([np.array(a, float) for a in x.arrays], *(example * factor))
            except ArithmeticError:
                return None
            except ValueError as error:
                errors.append(error)
                continue
            except (IndexError, TypeError) as error:
                if not _runs_on_integers(call, x, example * factor):
                    raise
                raise TypeError(
                    f"the model needs an integer x at `{failing_line(error)[2]}`, but x always "
                    "reaches it as floats; convert it there, as in table[x.astype(int)]"
                ) from error
        if output is None:
            raise TypeError("the model returned None; add a return statement")
        return np.asarray(output)
    raise errors[0]


def _runs_on_integers(call: Callable[..., Any], x: Predictors, params: np.ndarray) -> bool:
    try:
        call([np.nan_to_num(a).astype(int) for a in x.arrays], *params)
    except Exception:  # then the type of x is not the cause, and the first error stands
        return False
    return True


def failing_line(error: Exception) -> tuple[str, int, str]:
    """The file, number and text of the model's own line at which `error` arose."""
    ours = os.path.dirname(os.path.dirname(__file__))
    frames = traceback.extract_tb(error.__traceback__)
    libraries = [os.path.dirname(module.__file__ or "") + os.sep for module in (jax, np, scipy)]
    theirs = [f for f in frames if not f.filename.startswith((ours + os.sep, *libraries))]
    frame = (theirs or frames)[-1]
    return frame.filename, frame.lineno or 0, frame.line or frame.name
