"""Arrays of any layout and storage, read as `(fits, points)` a block at a time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxfit.engine.batch import Selection
from jaxfit.engine.plan import MAX_WIDTH
from jaxfit.engine.resident import DeviceRows


class Layout(NamedTuple):
    """Which axes of y hold points. The others are the batch."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    points: tuple[int, ...]
    batch: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], axes: tuple[int, ...]) -> "Layout":
        batch = tuple(size for axis, size in enumerate(shape) if axis not in axes)
        return cls(shape, axes, tuple(shape[axis] for axis in axes), batch)

    def points_last(self, array: Any) -> Any:
        last = tuple(range(len(self.batch), len(self.shape)))
        return array if self.axes == last else array.transpose(self._order())

    def restore(self, array: np.ndarray) -> np.ndarray:
        """From batch axes followed by point axes, back to y's order."""
        return array.transpose(np.argsort(self._order()))

    def _order(self) -> tuple[int, ...]:
        return (*(axis for axis in range(len(self.shape)) if axis not in self.axes), *self.axes)


class Rows(Protocol):
    """One row of points for each fit."""

    def __getitem__(self, fits: Selection) -> Any: ...


def rows_of(array: Any, layout: Layout) -> Rows:
    """`array` has y's shape, or 1 on some of its axes."""
    is_jax, is_full = isinstance(array, jax.Array), array.shape == layout.shape
    if is_jax and is_full and layout.batch and array.dtype.kind != "c":
        with jax.enable_x64(True):
            return DeviceRows(layout.points_last(array).reshape(-1, math.prod(layout.points)))
    if not isinstance(array, np.ndarray):
        if is_full and not is_jax:
            return StoredRows(array, layout)
        array = np.asarray(array)
    if not is_full:
        array = np.broadcast_to(array, layout.shape)
    array = layout.points_last(array)
    try:
        return array.reshape((math.prod(layout.batch), math.prod(layout.points)), copy=False)
    except ValueError:
        return StridedRows(array, layout)


class StridedRows:
    """An array in memory that has no flat view, such as a cropped image stack."""

    def __init__(self, array: np.ndarray, layout: Layout) -> None:
        self.array, self.batch = (array, layout.batch) if layout.batch else (array[None], (1,))

    def __getitem__(self, fits: Selection) -> np.ndarray:
        if isinstance(fits, slice):
            fits = np.arange(fits.start, fits.stop)
        return self.array[np.unravel_index(fits, self.batch)].reshape(len(fits), -1)


class StoredRows:
    """An array that is read by slicing: HDF5, Zarr or Dask."""

    def __init__(self, array: Any, layout: Layout) -> None:
        self.array, self.layout = array, layout

    def __getstate__(self) -> dict[str, Any]:
        # An open HDF5 file does not pickle. A result then travels without its data.
        is_hdf5 = type(self.array).__module__.startswith("h5py")
        return vars(self) | {"array": None if is_hdf5 else self.array}

    def __getitem__(self, fits: Selection) -> Any:
        if self.array is None or not getattr(getattr(self.array, "id", None), "valid", True):
            raise ValueError(
                "the data's HDF5 file is no longer open here; use the result while it is"
            )
        if not isinstance(fits, slice):
            runs = np.split(fits, np.flatnonzero(np.diff(fits) != 1) + 1)
            return np.concatenate([self[slice(int(run[0]), int(run[-1]) + 1)] for run in runs])
        if len(self.layout.shape) == 1 and self.layout.shape[0] > MAX_WIDTH:
            return _LongRow(self.array)
        parts = [self._read(box) for box in _boxes(self.layout.batch, fits.start, fits.stop)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _read(self, box: tuple[slice, ...]) -> Any:
        layout, remaining = self.layout, iter(box)
        index = tuple(
            slice(None) if a in layout.axes else next(remaining) for a in range(len(layout.shape))
        )
        values = layout.points_last(np.asarray(self.array[index]))
        return values.reshape(-1, math.prod(layout.points))


class _LongRow:
    """A stored curve as a `(1, points)` array that is read only where it is sliced."""

    ndim = 2

    def __init__(self, array: Any) -> None:
        self.array, self.shape = array, (1, *array.shape)

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self.array[index[1]])[None] if isinstance(index, tuple) else self

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.array[:], dtype)[None]


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[slice, ...]]:
    """Rectangles that cover the flat range [start, stop) of an array, in order."""
    if not shape:
        yield ()
        return
    inner = math.prod(shape[1:])
    while start < stop:
        index, offset = divmod(start, inner)
        whole = (stop - start) // inner if not offset else 0
        if whole:
            yield (slice(index, index + whole), *[slice(None)] * (len(shape) - 1))
            start += whole * inner
        else:
            end = min(stop - index * inner, inner)
            yield from ((slice(index, index + 1), *box) for box in _boxes(shape[1:], offset, end))
            start = index * inner + end


class RaggedRows:
    """Groups of different lengths, stored end to end, and padded with NaN to the longest read."""

    def __init__(self, values: np.ndarray, offsets: np.ndarray) -> None:
        self.values = np.append(values, np.nan)  # the padding is read from the last place
        self.starts, self.lengths = offsets[:-1], np.diff(offsets)

    def __getitem__(self, fits: Selection) -> np.ndarray:
        lengths = self.lengths[fits, None]
        steps = np.arange(max(lengths.max(initial=0), 1))
        return self.values[np.where(steps < lengths, self.starts[fits, None] + steps, -1)]
