"""Labelled inputs as plain arrays, matched to the data by dimension name and coordinate label."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxfit.adapters.labelled.extras import is_labelled, is_lazy
from jaxfit.adapters.times import time_axis
from jaxfit.inputs.data import numeric

if TYPE_CHECKING:
    import xarray as xr


class Frame:
    """The data's dimensions. Every input is laid out as `(*batch, *points)`."""

    def __init__(self, data: "xr.DataArray", dim: Any) -> None:
        points = tuple(dim) if isinstance(dim, Iterable) and not isinstance(dim, str) else (dim,)
        if not points or len({*points} & {*data.dims}) < len(points):
            raise ValueError(f"dim={dim!r} must name distinct dimensions among {data.dims}")
        self.data = data
        self.points: tuple[Hashable, ...] = points
        self.batch = tuple(d for d in data.dims if d not in points)
        along_points = [name for name, c in data.coords.items() if {*c.dims} & {*points}]
        self.coords = data.drop_vars(along_points).coords  # those of the result

    def predictor(self, source: Any) -> Any:
        """The coordinate that `source` names; an array is its own."""
        if not isinstance(source, str | int):
            return source
        if source not in (*self.data.coords, *self.data.dims):
            raise ValueError(
                f"x={source!r} is not a coordinate of data; use one of {list(self.data.coords)}"
            )
        if not {*self.data[source].dims} & {*self.points}:
            raise ValueError(f"x={source!r} does not vary along {self.points}; check x and dim")
        return self.data[source]

    def per_point(self, value: Any, argument: str) -> Any:
        """An array `(*points)` if all fits share it, and otherwise `(*batch, *points)`."""
        shape = tuple(self.data.sizes[d] for d in self.points)
        if not is_labelled(value):
            if np.shape(value) not in ((), shape):
                raise ValueError(
                    f"{argument} has shape {np.shape(value)} and no dimension names; make it a "
                    f"DataArray, or give it the shape {shape} of {self.points}"
                )
            return np.broadcast_to(numeric(value, argument), shape)
        array = self.arrange(value, argument)
        if not {*value.dims} & {*self.batch}:
            array = np.asarray(array)[(0,) * len(self.batch)]
        return np.broadcast_to(array, array.shape[: -len(shape)] + shape)

    def per_fit(self, value: Any, argument: str) -> Any:
        """A number, or an array `(*batch)`."""
        if not is_labelled(value):
            if np.ndim(value):
                raise TypeError(
                    f"{argument} is an array with no dimension names; "
                    f"make it a DataArray along some of {self.batch}"
                )
            return value
        if along := [d for d in value.dims if d in self.points]:
            raise ValueError(
                f"{argument} varies along {along[0]!r}, but a fit takes one value; reduce it first"
            )
        return self.arrange(value, argument)[(..., *[0] * len(self.points))]

    def arrange(self, value: "xr.DataArray", argument: str) -> Any:
        """The values in the data's order, with an axis of length 1 for each missing dimension."""
        order = self.batch + self.points
        if value is not self.data:
            value = self._matched(value, argument)
        array = value.transpose(*order, missing_dims="ignore").data
        if not is_lazy(array):
            array = numeric(array, argument, "biufc")
        return array[tuple(slice(None) if d in value.dims else None for d in order)]

    def _matched(self, value: "xr.DataArray", argument: str) -> "xr.DataArray":
        """`value` with the data's labels, in their order, along each of its dimensions."""
        data = self.data
        for dim in value.dims:
            if dim not in data.dims:
                raise ValueError(
                    f"{argument} has the dimension {dim!r}, which is not among the data's "
                    f"{data.dims}; rename it, or select along it"
                )
            given, wanted = value.indexes.get(dim), data.indexes.get(dim)
            if given is not None and wanted is not None and not given.equals(wanted):
                if not given.is_unique or (places := given.get_indexer(wanted)).min(initial=0) < 0:
                    raise ValueError(
                        f"{argument} lacks or repeats some of the data's labels along {dim!r}; "
                        "use .reindex_like(data), or .drop_vars() to match by position"
                    )
                value = value.isel({dim: places})
            elif value.sizes[dim] != data.sizes[dim]:
                raise ValueError(
                    f"{argument} has length {value.sizes[dim]} along {dim!r}, but data has "
                    f"{data.sizes[dim]}; make them equal, or give both a coordinate"
                )
        # Without an index, other coordinates are all that can show a difference in order.
        unindexed = {d for d in value.dims if d not in value.indexes or d not in data.indexes}
        for name in value.coords.keys() & data.coords.keys():
            mine, theirs = value[name].variable, data[name].variable
            if {*mine.dims} & unindexed and not mine.broadcast_equals(theirs):
                raise ValueError(
                    f"{argument} and data differ in their coordinate {name!r}; "
                    "put them in one order, or use .drop_vars() to match by position"
                )
        return value


def as_numbers(x: Any, unit: str, origin: Any) -> tuple[Any, dict[str, str]]:
    """Dates and durations as numbers, with notes on what x is."""
    if not is_labelled(x):
        return x, {}
    notes = {} if x.name is None else {"name": str(x.name)}
    if x.dtype.kind in "biuf":
        if "units" in x.attrs:
            notes["unit"] = str(x.attrs["units"])
        return x, notes
    times = x.to_index() if x.ndim == 1 else pd.Index(np.ravel(x))  # an index keeps a time zone
    axis = time_axis(pd.Series(times), unit, origin)
    if axis is None:
        raise TypeError(f"x ({x.name}) holds {x.dtype}, not numbers or times; choose one with x=")
    if axis.origin is not None:
        notes["origin"] = axis.origin.isoformat()
    notes["unit"] = unit
    return type(x)(axis.numbers(times).reshape(x.shape), x.coords, x.dims), notes
