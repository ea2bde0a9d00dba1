"""What goes into the engine, and what comes out."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxfit.engine.devices import host_device
from jaxfit.model.curves import Curve
from jaxfit.model.host import HostCall
from jaxfit.status import Status

Selection = slice | np.ndarray
LM_METHODS = ("auto", "lm")
OPEN = np.array([-np.inf, np.inf])[:, None, None]  # as `Batch.bounds`


class Settings(NamedTuple):
    """How to fit. `tol` is in standard errors, and 0 means to rounding."""

    tol: float
    max_steps: int
    devices: tuple[Any, ...]
    single_precision: bool = False
    method: Any = "auto"
    starts: int = 0
    n_fits: int = 1  # in the whole call
    cancelled: threading.Event | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Devices and optimizers belong to their process. What a `Fit` does later needs neither.
        method = self.method if isinstance(self.method, str) else "lm"
        return _restored, (self.tol, self.max_steps, self.single_precision, method, self.n_fits)

    @property
    def by_gradient(self) -> bool:
        return self.method not in LM_METHODS

    def check_cancelled(self) -> None:
        if self.cancelled is not None and self.cancelled.is_set():
            raise CancelledError


def _restored(
    tol: float, max_steps: int, single_precision: bool, method: str, n_fits: int
) -> Settings:
    return Settings(tol, max_steps, (host_device(),), single_precision, method, 0, n_fits)


@dataclass
class Batch:
    """Some fits of one model: k fits of n points, with P parameters of which `free` may move."""

    curve: Curve
    numbers: np.ndarray  # the numbers that the model captured
    arrays: tuple[Any, ...]  # what it reads: (k, n) where `curve.own`, else shared
    x: tuple[Any, ...]  # the predictors, flat: (k, n) or (n,); they guide the search for starts
    y: Any  # (k, n), any real dtype, NaN where unused
    gaps: np.ndarray | None  # (n,), added to y: NaN drops a point from every fit
    sigma: Any  # None, (n,) or (k, n)
    params: np.ndarray  # (P, k)
    free: tuple[int, ...]
    bounds: np.ndarray | None = None  # (2, P, k)
    loss: str = "squared"
    scale: np.ndarray | None = None  # (k,), of a robust loss
    known_variance: float = np.inf  # of a weighted point, where sigma or the loss fixes it
    missing: tuple[int, ...] = ()  # free parameters that have no start yet
    moving: int | None = None  # if set, only so many of `free` move, and the triangle is returned
    takes_x: bool = True  # whether `arrays` begins with `x`
    host: HostCall | None = None

    def __len__(self) -> int:
        return self.y.shape[0]

    @property
    def n_points(self) -> int:
        return self.y.shape[1]

    def replace(self, **changes: Any) -> "Batch":
        return Batch(**{**vars(self), **changes})

    def take(self, fits: Selection) -> "Batch":
        """Some of the fits. An index may repeat."""
        return self._select(lambda array: array[fits], lambda array: array[..., fits])

    def _select(self, rows: Callable[[Any], Any], columns: Callable[[Any], Any]) -> "Batch":
        pairs = zip(self.arrays, self.curve.own, strict=True)
        return self.replace(
            arrays=tuple(rows(array) if own else array for array, own in pairs),
            x=tuple(x if x.ndim == 1 else rows(x) for x in self.x),
            y=rows(self.y),
            sigma=self.sigma if self.sigma is None or self.sigma.ndim == 1 else rows(self.sigma),
            params=columns(self.params),
            bounds=None if self.bounds is None else columns(self.bounds),
            scale=None if self.scale is None else columns(self.scale),
        )

    def repeated(self, count: int) -> "Batch":
        """`count` views of a batch's only fit."""
        return self._select(
            lambda a: np.broadcast_to(a, (count, a.shape[1])),
            lambda a: np.broadcast_to(a, (*a.shape[:-1], count)),
        )

    def map_points(self, change: Callable[[Any], Any]) -> "Batch":
        """A pointwise batch with `change` applied to each array that has a value for each point."""

        def changed(array: Any) -> Any:
            return None if array is None else change(array)

        arrays, x = tuple(map(change, self.arrays)), tuple(map(change, self.x))
        return self.replace(
            arrays=arrays, x=x, y=change(self.y), gaps=changed(self.gaps), sigma=changed(self.sigma)
        )

    def point_arrays(self) -> list[Any]:
        """Those arrays, in the order in which `map_points` meets them."""
        arrays: list[Any] = []
        self.map_points(arrays.append)
        return arrays

    def on_points(self, points: Selection) -> "Batch":
        return self.map_points(lambda array: array[points] if array.ndim == 1 else array[:, points])

    def open_bounds(self) -> np.ndarray:
        """A copy of the bounds to edit, infinite where there are none."""
        bounds = np.empty((2, *self.params.shape))
        bounds[...] = OPEN if self.bounds is None else self.bounds
        return bounds

    def linear(self, among: tuple[int, ...]) -> tuple[int, ...]:
        """Parameters `among` these in which the model is jointly linear."""
        return tuple(among[i] for i in self.curve.linear(len(self.params), among))

    @property
    def shaping(self) -> list[int]:
        """The parameters with no start that must be searched for, since they are not linear."""
        linear = self.linear(self.missing)
        return [index for index in self.missing if index not in linear]

    def is_linear(self) -> bool:
        """Whether this is linear least squares in the parameters that move."""
        moving = self.free[: self.moving]
        return self.loss == "squared" and len(self.linear(moving)) == len(moving)

    def for_squares(self) -> "Batch":
        """The same data under plain least squares."""
        if self.loss == "squared":
            return self
        return self.replace(loss="squared", scale=None, known_variance=np.inf)

    def clipped(self, params: np.ndarray) -> np.ndarray:
        return params if self.bounds is None else np.clip(params, *self.bounds)

    def used_y(self) -> np.ndarray:
        """y in float64, with NaN at every point that is left out."""
        y = np.array(self.y, float)
        if self.gaps is not None:
            y += self.gaps
        for x in self.x:
            if x.ndim == 2:
                y[np.isnan(x)] = np.nan
        return y

    def along_x(self, values: np.ndarray) -> np.ndarray:
        """`(k, n)` values in the order of rising x, if there is one predictor."""
        if len(self.x) != 1:
            return values
        order = np.argsort(self.x[0], axis=-1, kind="stable")
        return values[:, order] if order.ndim == 1 else np.take_along_axis(values, order, 1)


@functools.cache
def _square(size: int) -> np.ndarray:
    """Where each correlation lies among the pairs; the diagonal points past them."""
    places = np.full((size, size), -1)
    places[np.tril_indices(size, -1)] = range(size * (size - 1) // 2)
    return np.maximum(places, places.T)


class Solution:
    """The results of k fits as one `(rows, k)` table, of which the attributes are views."""

    HEAD = 11  # rows before the parameters

    def __init__(self, table: Any, n_params: int, n_free: int) -> None:
        self.table, self.n_params, self.n_free = table, n_params, n_free

    @classmethod
    def height(cls, n_params: int, n_free: int, moving: int | None = None) -> int:
        pairs = n_free * (n_free - 1) // 2
        triangle = 0 if moving is None else (n_free + (moving == 0)) * (n_free + 1)
        return cls.HEAD + n_params + n_free + pairs + triangle

    @classmethod
    def empty(cls, batch: Batch, count: int | None = None) -> "Solution":
        sizes = len(batch.params), len(batch.free)
        height = cls.height(*sizes, batch.moving)
        return cls(np.empty((height, len(batch) if count is None else count)), *sizes)

    @classmethod
    def joined(cls, parts: Sequence["Solution"]) -> "Solution":
        table = np.concatenate([part.table for part in parts], axis=1)
        return cls(table, parts[0].n_params, parts[0].n_free)

    def __len__(self) -> int:
        return self.table.shape[1]

    def take(self, fits: Selection) -> "Solution":
        return Solution(self.table[:, fits], self.n_params, self.n_free)

    def put(self, fits: Selection, other: "Solution") -> None:
        self.table[:, fits] = other.table

    def reached(self, starts: np.ndarray) -> np.ndarray:
        """The parameters to go on from: `starts` for the fits that have none."""
        return np.where(np.isnan(self.params), starts, self.params)

    def keep_better(self, fits: np.ndarray, other: "Solution") -> np.ndarray:
        """Take `other` for those of `fits` that it improves, and say which they are."""
        cost, won = self.cost[fits], other.status == Status.CONVERGED
        with np.errstate(invalid="ignore"):
            margin = 1e-5 * cost / np.maximum(self.dof[fits], 1)
            ahead = won & (self.status[fits] != Status.CONVERGED)
            better = np.where(ahead, other.cost <= cost + margin, other.cost < cost - margin)
        better |= np.isfinite(other.cost) & ~np.isfinite(cost)
        self.table[:, fits[better]] = other.table[:, better]
        return better

    cost = property(lambda self: self.table[0], doc="The loss that was minimised.")
    chi2 = property(lambda self: self.table[1], doc="The sum of squared weighted residuals.")
    rss = property(lambda self: self.table[2], doc="The sum of squared residuals.")
    absolute = property(lambda self: self.table[3], doc="The sum of absolute residuals.")
    variance = property(lambda self: self.table[4], doc="The rise in cost at one standard error.")
    scale = property(lambda self: self.table[5], doc="That of a robust loss.")
    tss = property(lambda self: self.table[6], doc="The sum of squares of y about its mean.")
    n_points = property(lambda self: self.table[7])
    dof = property(lambda self: self.table[8])
    steps = property(lambda self: self.table[9])
    status = property(lambda self: self.table[10])

    @property
    def params(self) -> Any:
        """`(P, k)`: all the parameters, held ones included."""
        return self.table[self.HEAD : self.HEAD + self.n_params]

    @property
    def stderr(self) -> Any:
        """`(p, k)`: of the free parameters."""
        return self.table[self.HEAD + self.n_params : self.HEAD + self.n_params + self.n_free]

    @property
    def pairs(self) -> Any:
        """The correlations below the diagonal, row by row."""
        first = self.HEAD + self.n_params + self.n_free
        return self.table[first : self.height(self.n_params, self.n_free)]

    @property
    def triangle(self) -> Any:
        """`(p, p + 1, k)`: [R z], where the batch set `moving`.

        If that is 0, it is the whole square matrix in which the kernel held [J r].
        """
        rows = self.table[self.height(self.n_params, self.n_free) :]
        return rows.reshape(-1, self.n_free + 1, len(self))

    def covariance(self) -> np.ndarray:
        """`(k, p, p)`. A loose parameter has an infinite variance, and NaN beside it."""
        stderr, places = self.stderr.T, _square(self.n_free)
        if len(self) == 1 and self.n_free > 1 and stderr.max() < 1e150:  # one plain fit, quickly
            matrix = self.pairs[places, 0]
            matrix.flat[:: self.n_free + 1] = 1
            return (matrix * stderr * stderr.T)[None]
        matrix = np.concatenate([self.pairs.T, np.ones((len(self), 1))], axis=1)[:, places]
        with np.errstate(invalid="ignore", over="ignore"):
            matrix *= stderr[:, :, None]
            matrix *= stderr[:, None, :]
        return matrix

    def without_triangle(self) -> "Solution":
        sizes = self.n_params, self.n_free
        return Solution(self.table[: self.height(*sizes)], *sizes)
