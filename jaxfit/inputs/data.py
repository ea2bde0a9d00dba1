"""x, y, sigma and where: their types and shapes, and which points each fit uses."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxfit.engine import devices
from jaxfit.engine.batch import Selection
from jaxfit.engine.plan import MAX_WIDTH
from jaxfit.inputs.rows import Layout, RaggedRows, Rows, rows_of
from jaxfit.model.trace import Predictors

_STORES = ("h5py", "zarr", "dask")
_STREAMED = 16 * MAX_WIDTH  # points, beyond which x and sigma are neither converted nor scanned
_COPY_LIMIT = 1 << 16  # values; a small y is copied, so that its owner is free to reuse it


@dataclass
class Data:
    """The measurements of a call. Of complex ones, real and imaginary parts are separate points."""

    layout: Layout
    x: Predictors
    own_x: tuple[Rows | None, ...]  # the rows of each predictor that differs by fit
    y: Rows
    sigma: Any = None  # None, a flat array that all fits share, or `Rows` if `own_sigma`
    own_sigma: bool = False
    drop: tuple[tuple[Rows, bool], ...] = ()  # masks, each with the value that drops a point
    gaps: np.ndarray | None = None  # flat: NaN where all fits drop a point, inf where x is infinite
    is_complex: bool = False
    lengths: np.ndarray | None = None  # of ragged groups; their layout has room for one point
    order: np.ndarray | None = None  # the row of the table that each ragged point came from
    x_labels: tuple[str, ...] = ()
    y_label: str = "y"

    @property
    def n_fits(self) -> int:
        return math.prod(self.layout.batch)

    @property
    def parts(self) -> tuple[int, ...]:
        """The axis of real and imaginary parts, before those of the points, if there is one."""
        return (2,) if self.is_complex else ()

    def joined(self, values: np.ndarray) -> np.ndarray:
        """`(fits, *parts, ...)` -> `(fits, ...)`, complex if the data are."""
        if not self.is_complex:
            return values
        joined = values[:, 0].astype(complex)
        joined.imag = values[:, 1]
        return joined

    def read_y(self, fits: Selection) -> Any:
        """`(fits, points)`, with NaN wherever a mask drops a point."""
        y = self.y[fits]
        for mask, dropping in self.drop:
            y = np.where(np.asarray(mask[fits]) == dropping, np.nan, y)
        if self.is_complex:
            y = np.where(np.isnan(y), complex(np.nan, np.nan), y)
            return np.concatenate([y.real, y.imag], axis=1)
        return y


def numeric(value: Any, name: str, kinds: str = "biuf") -> Any:
    """`value` as an array of numbers, without copying or reading one that is already."""
    if type(value) is not np.ndarray:
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"{name} is traced; inside jit, vmap or grad use jaxfit.solve")
        stored = type(value).__module__.startswith(_STORES) or (
            isinstance(value, jax.Array) and not devices.is_cpu(next(iter(value.devices())))
        )
        if not stored:
            value = _in_memory(value, name)
    if value.dtype.kind in "Mm":
        raise TypeError(
            f"{name} holds dates or durations; convert them to numbers, for example "
            f"({name} - {name}[0]) / np.timedelta64(1, 's'), or use jaxfit.fit_table"
        )
    if value.dtype.kind in "OV":
        try:
            value = np.array(value, float)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold numbers: {error}") from None
    if value.dtype.kind not in kinds:
        raise TypeError(f"{name} must hold real numbers, not {value.dtype}; convert it first")
    return value


def _holds_mask(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > 0 and not np.isscalar(value[0]) and any(map(_holds_mask, value))
    return isinstance(value, np.ma.MaskedArray)


def _in_memory(value: Any, name: str) -> np.ndarray:
    if isinstance(value, list | tuple) and _holds_mask(value):
        value = [_in_memory(each, name) for each in value]
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, value.data)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(
            f"the rows of {name} differ in length; pad them with NaN, or use jaxfit.fit_table"
        ) from None
    if array.dtype.kind == "O" and hasattr(value, "isna"):  # pandas' own missing value
        return value.to_numpy(na_value=np.nan)
    return array


def read_data(x: Any, y: Any, sigma: Any = None, where: Any = None, axis: Any = -1) -> Data:
    """Check the arrays of a call against each other."""
    y_label, masks = _label(y, "y"), []
    if isinstance(y, np.ma.MaskedArray):
        masks, y = [(np.ma.getmaskarray(y), True)], y.data
    y = numeric(y, "y", "biufc")
    layout = layout_of(y.shape, axis)
    if isinstance(y, np.ndarray) and y.size <= _COPY_LIMIT:
        y = y.copy()
    predictors, own_x, labels = _read_x(x, layout)
    data = Data(layout, predictors, own_x, rows_of(y, layout), x_labels=labels, y_label=y_label)
    data.is_complex = y.dtype.kind == "c"
    data.gaps = _gaps(predictors, layout.points)

    if where is not None:
        where = numeric(where, "where")
        if where.dtype != bool:
            raise TypeError(f"where must be boolean, True for points to use, not {where.dtype}")
        shared = _shared(where, "where", layout)
        if shared is None:
            masks.append((where, False))
        else:
            data.gaps = np.where(shared, 0.0 if data.gaps is None else data.gaps, np.nan)
    data.drop = tuple((rows_of(mask, layout), dropping) for mask, dropping in masks)
    if sigma is not None:
        sigma = numeric(sigma, "sigma")
        data.sigma = _shared(sigma, "sigma", layout)
        if data.sigma is None:
            data.sigma, data.own_sigma = rows_of(sigma, layout), True
    return data


def is_several(x: Any) -> bool:
    """Whether x is a tuple of predictors, and not one of numbers."""
    return isinstance(x, tuple) and len(x) > 0 and np.ndim(x[0]) > 0


def _read_x(x: Any, layout: Layout) -> tuple[Predictors, tuple[Rows | None, ...], tuple[str, ...]]:
    """The predictors, the rows of those that differ by fit, and their labels."""
    if not is_several(x):
        array, rows = read_predictor(x, "x", layout)
        return Predictors((array,), (rows is not None,), False), (rows,), (_label(x, "x"),)
    read = [read_predictor(each, f"x[{i}]", layout) for i, each in enumerate(x)]
    arrays, own_x = zip(*read, strict=True)
    labels = tuple(_label(each, f"x{i + 1}") for i, each in enumerate(x))
    return Predictors(arrays, tuple(rows is not None for rows in own_x), True), own_x, labels


def read_predictor(given: Any, name: str, layout: Layout) -> tuple[Any, Rows | None]:
    """A predictor as the first fit sees it, and its rows if it differs by fit."""
    if given is None:
        raise TypeError("x is None; for evenly spaced points pass np.arange(n_points)")
    array, rows = numeric(given, name), None
    if per_fit_x(array.shape, layout):
        if math.prod(array.shape) > math.prod(layout.points):
            rows = rows_of(array, layout)
            array = np.asarray(rows[slice(0, 1)])
        else:
            array = layout.points_last(np.asarray(array))
        array = array.reshape(layout.points)
    # A long x stays as it is stored: it will be streamed.
    is_ready = array.dtype == float and isinstance(array, np.ndarray)
    is_long = array.ndim == 1 and array.size > (MAX_WIDTH if is_ready else _STREAMED)
    return array if is_long else np.array(array, float), rows


def ragged_data(
    x: tuple[np.ndarray, ...],
    y: np.ndarray,
    sigma: np.ndarray | None,
    offsets: np.ndarray,
    is_tuple: bool,
) -> Data:
    """Groups stored end to end: group i is rows `offsets[i]` to `offsets[i + 1]` of each array."""
    layout = Layout.of((len(offsets) - 1, 1), (1,))
    predictors = Predictors((np.zeros(1),) * len(x), (True,) * len(x), is_tuple)
    own_x = tuple(RaggedRows(each, offsets) for each in x)
    data = Data(layout, predictors, own_x, RaggedRows(y, offsets), lengths=np.diff(offsets))
    data.is_complex = y.dtype.kind == "c"
    if sigma is not None:
        data.sigma, data.own_sigma = RaggedRows(sigma, offsets), True
    return data


def _label(value: Any, default: str) -> str:
    name = getattr(value, "name", None)
    return name if isinstance(name, str) and name else default


def layout_of(shape: tuple[int, ...], axis: Any) -> Layout:
    if not shape:
        raise ValueError("y is a single number; give an array with one value per point")
    try:
        axes = [operator.index(a) for a in (axis if isinstance(axis, tuple | list) else (axis,))]
    except TypeError:
        raise TypeError(f"axis must be an integer or a tuple of them, not {axis!r}") from None
    distinct = {a % len(shape) for a in axes if -len(shape) <= a < len(shape)}
    if not axes or len(distinct) < len(axes):
        raise ValueError(f"axis={axis} does not name distinct axes of y, whose shape is {shape}")
    layout = Layout.of(tuple(shape), tuple(a % len(shape) for a in axes))
    if not math.prod(layout.points):
        raise ValueError(f"y has no points: its shape is {shape}, with points along axis={axis}")
    return layout


def spans_y(shape: tuple[int, ...], layout: Layout) -> bool:
    """Whether an array is laid out like a batch y, perhaps with 1 on some axes."""
    pairs = zip(shape, layout.shape, strict=False)
    fits = all(size in (1, full) for size, full in pairs)
    return bool(layout.batch) and len(shape) == len(layout.shape) and fits


def per_fit_x(shape: tuple[int, ...], layout: Layout) -> bool:
    return spans_y(shape, layout) and tuple(shape[axis] for axis in layout.axes) == layout.points


def _shared(array: Any, name: str, layout: Layout) -> Any:
    """The flat values of an array that all fits share, or None if each fit has its own."""
    if array.shape == layout.points:
        return array if array.ndim == 1 and array.size > _STREAMED else np.array(array).ravel()
    if array.shape == ():
        return np.broadcast_to(np.array(array), math.prod(layout.points))
    if spans_y(array.shape, layout):
        return None
    hint = "; for one value per fit, add an axis of length 1" if array.shape == layout.batch else ""
    raise ValueError(
        f"{name} has shape {array.shape}, but it must be one value, have the shape of one fit's "
        f"points {layout.points}, or have the shape of y {layout.shape}{hint}"
    )


def _gaps(x: Predictors, points: tuple[int, ...]) -> np.ndarray | None:
    """`Data.gaps`, from the predictors that all fits share."""
    gaps = None
    for array, own in zip(x.arrays, x.own, strict=True):
        if own or array.size > _STREAMED or np.isfinite(array).all():
            continue
        marks = np.where(np.isfinite(array), 0, np.abs(array))
        if marks.shape[-len(points) :] == points:  # several predictors may be stacked either way
            marks = marks.reshape(-1, math.prod(points)).sum(0)
        elif marks.shape[: len(points)] == points:
            marks = marks.reshape(math.prod(points), -1).sum(1)
        else:
            continue
        gaps = marks if gaps is None else gaps + marks
    return gaps
