"""Models that cannot be traced: the solver calls them on the host, with finite differences."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.model.curves import Columns, Curve

# The compiled solver finds its function here by ticket, so one compilation serves every function.
_calls: "weakref.WeakValueDictionary[int, HostCall]" = weakref.WeakValueDictionary()
_tickets = itertools.count()
EPSILON = float(np.finfo(np.float64).eps)


class HostCall:
    """A function `f(arrays, *params)` that the solver can call for as long as this object lives."""

    def __init__(self, function: Callable[..., Any], size: int, resolution: float) -> None:
        self.function, self.size = function, size
        self.resolution = resolution  # the relative rounding error of its values
        self.error: BaseException | None = None
        self.ticket = next(_tickets)
        _calls[self.ticket] = self

    def values(self, arrays: Sequence[np.ndarray], params: np.ndarray) -> np.ndarray:
        try:
            if self.error is None:
                with np.errstate(all="ignore"), jax.enable_x64(True):
                    value = self.function([a.copy() for a in arrays], *params)
                    return np.broadcast_to(np.array(value, float).ravel(), self.size)
        except (ArithmeticError, ValueError):
            pass  # how `math` says what NumPy says with NaN: a step to reject
        except BaseException as error:  # kept for the caller, since XLA would garble it
            self.error = error
        return np.full(self.size, np.nan)

    def derivative(
        self, arrays: Sequence[np.ndarray], params: np.ndarray, index: int, value: np.ndarray
    ) -> np.ndarray:
        """A central difference, with a step that suffers from neither rounding nor curvature."""
        # The limits are written for float64, and widen for a model that rounds more coarsely.
        coarse, size = self.resolution / EPSILON, _largest(value)
        relative_step = 1e-5 * coarse ** (1 / 3)
        least_step = 1e-14 * coarse * abs(params[index])
        least_change = 1e-7 * coarse**0.5 * size
        most_bend = 3e-4 * coarse**0.25  # as a share of the change
        noise = 1e-12 * coarse * size

        step, shrunk = relative_step * (abs(params[index]) or 1.0), False
        for _ in range(8):
            up, down = params.copy(), params.copy()
            up[index] += step
            down[index] -= step
            above, below = self.values(arrays, up), self.values(arrays, down)
            slope = (above - below) / (up[index] - down[index])
            change, bend = _largest(above - below), _largest(above + below - 2 * value)
            if bend > max(most_bend * change, noise) and step > least_step:
                step = max(step * max(0.1 * most_bend * change / bend, 1e-3), least_step)
                shrunk = True
            elif change < least_change and not shrunk and np.isfinite(slope).any():
                step *= min(relative_step * size / change, 1e4) if change else 1e4
            else:
                break
        # At the edge of the model's domain only one side exists.
        for side, point in ((above, up), (below, down)):
            slope = np.where(np.isfinite(slope), slope, (side - value) / (point - params)[index])
        return slope


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).max(where=np.isfinite(values), initial=0.0))


@dataclass(frozen=True)
class HostCurve(Curve):
    """A model on the host, one fit at a time. Its only captured number is the ticket."""

    traced: ClassVar[bool] = False

    def at(
        self, numbers: Array, params: Sequence[Array], free: Sequence[int], one: Array | None = None
    ) -> Columns:
        def respond(*words: Any) -> np.ndarray:
            ticket, point, *arrays = (np.array(w).view(np.float64)[..., 0] for w in words)
            call = _calls[int(ticket[0])]
            value = call.values(arrays, point)
            with np.errstate(all="ignore"):
                rows = [value, *(call.derivative(arrays, point, index, value) for index in free)]
            return np.stack(rows)[..., None].view(np.uint32)

        def columns(arrays: Sequence[Array]) -> list[Array]:
            # Floats travel as pairs of words: the callback's thread may not have 64 bits enabled.
            floats = (numbers, jnp.stack(params), *arrays)
            words = [lax.bitcast_convert_type(each, np.uint32) for each in floats]
            result = jax.ShapeDtypeStruct((1 + len(free), self.size, 2), np.uint32)
            answer = jax.pure_callback(respond, result, *words, vmap_method="sequential")
            return list(lax.bitcast_convert_type(answer, np.float64))

        return columns
