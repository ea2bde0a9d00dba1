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


class HostCall:
    """A function `f(arrays, *params)` that the solver can call for as long as this object lives."""

    def __init__(self, function: Callable[..., Any], size: int) -> None:
        self.function, self.size = function, size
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
        step, size = 1e-5 * (abs(params[index]) or 1.0), _largest(value)
        shrunk = False
        for _ in range(8):
            up, down = params.copy(), params.copy()
            up[index] += step
            down[index] -= step
            above, below = self.values(arrays, up), self.values(arrays, down)
            slope = (above - below) / (up[index] - down[index])
            change, bend = _largest(above - below), _largest(above + below - 2 * value)
            if bend > 3e-4 * change and bend > 1e-12 * size and step > 1e-14 * abs(params[index]):
                step, shrunk = (
                    max(step * max(3e-5 * change / bend, 1e-3), 1e-14 * abs(params[index])),
                    True,
                )
            elif change < 1e-7 * size and not shrunk and np.isfinite(slope).any():
                step *= min(1e-5 * size / change, 1e4) if change else 1e4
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
            return list(
                lax.bitcast_convert_type(
                    jax.pure_callback(respond, result, *words, vmap_method="sequential"), np.float64
                )
            )

        return columns
