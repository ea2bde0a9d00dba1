"""A model, its data and its parameters together: the source of the engine's batches."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfit.engine.batch import Batch, Selection, Settings
from jaxfit.engine.workers import split
from jaxfit.inputs.data import Data
from jaxfit.inputs.parameters import Parameters
from jaxfit.model.model import Model
from jaxfit.model.trace import Predictors, Traced, trace


@dataclass
class Problem:
    model: Model
    data: Data
    parameters: Parameters
    loss: str = "squared"
    scale: Any = None  # of a robust loss: None to estimate it, a float, or one per fit
    absolute_sigma: bool = False
    _traces: dict[tuple[int, ...], Traced] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_traces": {}}  # a trace belongs to its process

    def blocks(
        self, settings: Settings | None = None, fits: np.ndarray | None = None, effort: int = 1
    ) -> list[Selection]:
        """Positions in `fits`, or among all fits, in runs that each make one batch."""
        data = self.data
        count = data.n_fits if fits is None else len(fits)
        if data.lengths is None:
            return list(split(count, math.prod(data.layout.points), settings, effort))
        # Groups of like length go together, so that a long one does not pad the short ones.
        lengths = data.lengths if fits is None else data.lengths[fits]
        if not count:
            return []
        pointwise = self.traced(self.longest_x()).curve.pointwise
        classes = np.ceil(np.log2(np.maximum(lengths, 16))) if pointwise else lengths
        order = np.argsort(classes, kind="stable")
        runs = np.split(order, np.flatnonzero(np.diff(classes[order])) + 1)
        return [
            run[part]
            for run in runs
            for part in split(len(run), int(lengths[run].max()), settings, effort)
        ]

    def batch(self, fits: Selection) -> Batch:
        data, parameters = self.data, self.parameters
        y, own_x = data.read_y(fits), self._own_x(fits)
        count, size = y.shape
        x = self._predictors(own_x)
        traced = self.traced(x)
        guides = self._guides(x, own_x, size)
        scale = self.scale
        if scale is not None:
            scale = np.full(count, scale) if type(scale) is float else scale[fits]
        return Batch(
            curve=traced.curve,
            numbers=traced.numbers,
            arrays=engine_arrays(traced, x, self._shape(x), own_x),
            x=tuple(guides or _stacked_guides(x, size)),
            y=y,
            gaps=self._for_each_part(data.gaps),
            sigma=self._for_each_part(data.sigma[fits] if data.own_sigma else data.sigma),
            params=parameters.starts(fits, count),
            free=parameters.free,
            bounds=parameters.limits(fits, count),
            loss=self.loss,
            scale=scale,
            known_variance=1.0 if self.absolute_sigma or self.loss == "poisson" else np.inf,
            missing=tuple(index for index in parameters.free if parameters.values[index] is None),
            takes_x=traced.takes_x and len(guides) == len(x.arrays),
            host=traced.host,
        )

    def _guides(self, x: Predictors, own_x: list[Any], size: int) -> list[Any]:
        """The predictors that have a value for each of `size` points: `(fits, size)` or flat."""
        guides = []
        for array, rows in zip(x.arrays, own_x, strict=True):
            if rows is not None:
                guides.append(self._for_each_part(rows))
            elif array.size * (1 + self.data.is_complex) == size:
                guides.append(self._for_each_part(array if array.ndim == 1 else array.reshape(-1)))
        return guides

    def _for_each_part(self, array: Any) -> Any:
        """Of complex data, the points twice over: for the real and then the imaginary parts."""
        if array is None or not self.data.is_complex:
            return array
        return np.concatenate([array, array], axis=-1)

    def traced(self, x: Predictors) -> Traced:
        """The model on the call's own x, as it was when first asked for."""
        shape = self._shape(x)
        if shape not in self._traces:
            self._traces[shape] = self.fresh_trace(x)
        return self._traces[shape]

    def fresh_trace(self, x: Predictors) -> Traced:
        traced = self.trace_on(x, self._shape(x))
        if self.data.gaps is not None and not (traced.curve.pointwise and traced.takes_x):
            return self._around_gaps(x, self._shape(x)) or traced
        return traced

    def longest_x(self) -> Predictors:
        """x as one fit sees it; of ragged groups, the longest."""
        if self.data.lengths is None:
            return self.data.x
        return self._predictors(self._own_x(np.array([self.data.lengths.argmax()])))

    def trace_on(
        self, x: Predictors, shape: tuple[int, ...] | None, function: Any = None
    ) -> Traced:
        """The model as it is now, on any x. With no `shape`, the output may have any."""
        function = function or self.parameters.untied(self.model)
        if self.data.is_complex:
            function = _in_parts(function)
        return trace(function, x, shape, self.parameters.example())

    def _around_gaps(self, x: Predictors, shape: tuple[int, ...]) -> Traced | None:
        """A model that looks along x is shown only the points at which x is known."""
        if any(x.own) or any(a.shape != shape for a in x.arrays) or len(shape) > 1:
            return None
        known = np.flatnonzero(~np.isnan(sum(x.arrays)))
        if len(known) in (0, shape[0]):
            return None
        function = self.parameters.untied(self.model)
        source = np.clip(np.searchsorted(known, np.arange(shape[0])), 0, len(known) - 1)

        def on_known(given: Any, *values: Any) -> Any:
            arrays = given if x.is_tuple else (given,)
            return function(x.pack([a[known] for a in arrays]), *values)[source]

        return self.trace_on(x, shape, on_known)

    def _own_x(self, fits: Selection) -> list[Any]:
        return [None if rows is None else rows[fits] for rows in self.data.own_x]

    def _predictors(self, own_x: list[Any]) -> Predictors:
        if self.data.lengths is None:
            return self.data.x
        return self.data.x._replace(arrays=tuple(rows[0] for rows in own_x))

    def _shape(self, x: Predictors) -> tuple[int, ...]:
        """That of the model's output for one fit."""
        points = self.data.layout.points if self.data.lengths is None else x.arrays[0].shape
        return self.data.parts + points


def engine_arrays(
    traced: Traced, x: Predictors, shape: tuple[int, ...], own_x: list[Any]
) -> tuple[Any, ...]:
    """What the curve reads, in the form that `Batch.arrays` asks for."""
    x_rows = own_x if traced.takes_x else []
    size, pointwise = math.prod(shape), traced.curve.pointwise
    arrays: list[Any] = []
    for place, array in enumerate(traced.arrays(x)):
        is_x = place < len(x_rows)
        if is_x and (rows := x_rows[place]) is not None:
            array = rows if rows.shape[1] == size else np.tile(rows, size // rows.shape[1])
        elif pointwise and array.shape != (size,):
            array = np.broadcast_to(array, shape).reshape(-1)
        elif is_x and not pointwise:
            array = np.asarray(array, float)
        arrays.append(array)
    return tuple(arrays)


def _stacked_guides(x: Predictors, size: int) -> list[np.ndarray]:
    """The predictors within an x of shape (k, n) or (n, k), or else whatever x spans."""
    array = np.asarray(x.arrays[0])
    if array.size % size == 0 and array.ndim > 1:
        return list(array.reshape(size, -1).T if len(array) == size else array.reshape(-1, size))
    finite = array[np.isfinite(array)]
    return [np.linspace(finite.min(initial=0), finite.max(initial=1), size)]


def _in_parts(function: Callable[..., Any]) -> Callable[..., Any]:
    """A complex model's real and imaginary parts along a new first axis, and still pointwise."""

    def parts(x: Any, *values: Any) -> Any:
        value = function(x, *values)
        imaginary = np.arange(2).reshape((2,) + (1,) * value.ndim) == 1
        return jnp.where(imaginary, value.imag, value.real)

    return parts
