"""`fit_xarray`: labelled arrays in, a Dataset out, lazily where the input is a Dask array."""

import contextlib
import functools
import importlib
import math
import pickle
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.engine.batch import Solution
from jaxfit.engine.workers import limit_threads
from jaxfit.fitting import failure_warning, fit, fit_data, pose
from jaxfit.inputs.data import Data, numeric, read_data
from jaxfit.inputs.faults import check_call
from jaxfit.model.model import Model, ModelLike, as_model
from jaxfit.results.fit import Fit
from jaxfit.results.report import columns
from jaxfit.status import Status

if TYPE_CHECKING:
    import xarray as xr

# Names an input, as in ("y",), ("x", 0), ("p0", "tau") or ("bounds", "tau", 1).
Key = tuple[Any, ...]
_POINT_INPUTS = ("y", "x", "sigma", "where")
_OPTIONS = fit.__kwdefaults__.keys() - {"axis"}  # type: ignore[union-attr]


def fit_xarray(
    model: ModelLike,
    data: "xr.DataArray",
    dim: Hashable | Sequence[Hashable],
    p0: Any = None,
    *,
    x: Any = None,
    time_unit: str = "days",
    time_origin: Any = None,
    **options: Any,
) -> "xr.Dataset":
    """Fit a model along `dim`, at every position of the other dimensions.

    Args:
        model: a function `f(x, a, b, ...)`, a formula, or a `Model`.
        data: the measurements. If any input is a Dask array, the result is lazy.
        dim: the dimension that holds points, or several; then x reaches the model as a tuple.
        p0: starts by name, an earlier result, or a sequence in the model's order.
        x: a coordinate's name, a DataArray, or a tuple of them; by default the coordinate of `dim`.
        time_unit: that in which dates and durations reach the model, such as "seconds" or "years".
        time_origin: the date that is x = 0; by default the earliest.
        options: the keywords of `fit`.

    `sigma`, `where`, `scale` and each value in `p0`, `bounds` and `fixed` may be a DataArray, which
    is matched to `data` by dimension name and coordinate label.

    Returns:
        A Dataset with each parameter, its `<name>_stderr`, the metrics, `status` and `success`.
        Failed fits give one `FitWarning`, unless the result is lazy.

    >>> import xarray as xr
    >>> data = xr.DataArray([[1, 3, 5], [2, 5, 8]], dims=("site", "t"), coords={"t": [0, 1, 2]})
    >>> fit_xarray("a*x + b", data, "t").a.values.round(2)
    array([2., 3.])
    """
    xr = _require("xarray", "xarray")
    if not isinstance(data, xr.DataArray):
        raise TypeError(
            f"data must be a DataArray, not {type(data).__name__}; "
            "pick one variable of a Dataset, or use jaxfit.fit for a plain array"
        )
    for name in options.keys() - _OPTIONS:
        raise TypeError(f"fit_xarray has no option {name!r}; use {', '.join(sorted(_OPTIONS))}")
    if data.chunks is not None:
        _require("dask.array", "dask")
    frame = _Frame.of(data, dim)
    p0, fixed = _unlabelled(p0), _unlabelled(options.pop("fixed", None))
    model = as_model(model, p0, fixed)
    inputs: dict[Key, Any] = {("y",): frame.arrange(data, "data")}
    attrs = {"model": model.label}

    several = isinstance(x, tuple) or (x is None and len(frame.points) > 1)
    sources = frame.points if x is None else x if several else (x,)
    for index, source in enumerate(sources):
        name = f"x{index + 1}" if several else "x"
        values, notes = _as_numbers(frame.predictor(source), time_unit, time_origin)
        inputs["x", index] = frame.per_point(values, name)
        attrs |= {f"{name}_{key}": note for key, note in notes.items()}
    for name in "sigma", "where":
        if (value := options.pop(name, None)) is not None:
            inputs[name,] = frame.per_point(value, name)
    for key, value in _per_fit_values(model, p0, fixed, options).items():
        inputs[key] = frame.per_fit(value, key[0] + "".join(f"[{part!r}]" for part in key[1:]))

    progress = options.pop("progress", None)
    job = _Job(model, len(frame.points), several, options)
    for name in {*model.names} & {*frame.batch, *frame.coords()}:
        raise ValueError(
            f"the parameter {name!r} has the name of a dimension or coordinate of data; "
            "rename one of them, with data.rename() or jaxfit.Model(model).prefixed()"
        )
    if any(map(_is_lazy, inputs.values())):
        return _dataset(frame, _fit_lazily(job, inputs), attrs)
    result = job.fit(inputs, progress)
    if not np.all(result.success):
        warnings.warn(failure_warning(np.ravel(result.status), bool(result.shape)), stacklevel=2)
    return _dataset(frame, columns(result), attrs)


def _require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"fit_xarray needs {module}; install it with: pip install 'jaxfit[{extra}]'"
        ) from error


def _is_lazy(value: Any) -> bool:
    return hasattr(value, "__dask_graph__")


def _is_labelled(value: Any) -> bool:
    return hasattr(value, "dims") and hasattr(value, "coords")


@dataclass
class _Frame:
    """The data's dimensions. Every input is laid out as the batch's, followed by the points'."""

    data: "xr.DataArray"
    batch: tuple[Hashable, ...]
    points: tuple[Hashable, ...]

    @classmethod
    def of(cls, data: "xr.DataArray", dim: Any) -> "_Frame":
        points = tuple(dim) if isinstance(dim, Iterable) and not isinstance(dim, str) else (dim,)
        if not points or len({*points} & {*data.dims}) < len(points):
            raise ValueError(f"dim={dim!r} must name distinct dimensions among {data.dims}")
        return cls(data, tuple(d for d in data.dims if d not in points), points)

    def coords(self) -> "xr.Coordinates":
        along = [name for name, c in self.data.coords.items() if {*c.dims} & {*self.points}]
        return self.data.drop_vars(along).coords

    def predictor(self, source: Any) -> Any:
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
        """An array of the points' shape if all fits share it; else with the batch's axes too."""
        shape = tuple(self.data.sizes[d] for d in self.points)
        if not _is_labelled(value):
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
        """A number, or an array with the batch's axes."""
        if not _is_labelled(value):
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
        value = value if value is self.data else self._matched(value, argument)
        array = value.transpose(*order, missing_dims="ignore").data
        array = array if _is_lazy(array) else numeric(array, argument, "biufc")
        return array[tuple(slice(None) if d in value.dims else None for d in order)]

    def _matched(self, value: "xr.DataArray", argument: str) -> "xr.DataArray":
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


def _as_numbers(x: Any, unit: str, origin: Any) -> tuple[Any, dict[str, str]]:
    """Dates and durations as numbers, with notes on what x is."""
    import pandas as pd

    from jaxfit.adapters.times import time_axis

    if not _is_labelled(x):
        return x, {}
    notes = {} if x.name is None else {"name": str(x.name)}
    if x.dtype.kind in "biuf":
        return x, notes | ({"unit": str(x.attrs["units"])} if "units" in x.attrs else {})
    times = x.to_index() if x.ndim == 1 else pd.Index(np.ravel(x))  # an index keeps a time zone
    axis = time_axis(pd.Series(times), unit, origin)
    if axis is None:
        raise TypeError(f"x ({x.name}) holds {x.dtype}, not numbers or times; choose one with x=")
    if axis.origin is not None:
        notes["origin"] = axis.origin.isoformat()
    return type(x)(axis.numbers(times).reshape(x.shape), x.coords, x.dims), notes | {"unit": unit}


def _unlabelled(values: Any) -> Any:
    """A DataArray along `param`, as `DataArray.curvefit` returns, becomes a dict by name."""
    if _is_labelled(values) and not isinstance(values, Mapping) and "param" in values.dims:
        return dict(values.to_dataset("param"))
    return values


def _by_name(model: Model, values: Any, argument: str, held: Any = ()) -> dict[str, Any]:
    if values is None or hasattr(values, "keys"):
        named = {} if values is None else dict(values.items())
        if argument == "p0" and _is_labelled(values) and named.keys() & {*model.names}:
            return {name: named[name] for name in model.names if name in named}  # an earlier result
        model.check_names(named, argument)
        return named
    if argument != "fixed" and not _is_labelled(values):
        values = values if isinstance(values, list | tuple) else np.atleast_1d(values)
        for names in model.names, [name for name in model.names if name not in held]:
            if len(names) == len(values):
                return dict(zip(names, values, strict=True))
    other = "" if argument == "fixed" else ", or hold one value for each in order"
    raise ValueError(f"{argument} must be a dict with names among {', '.join(model.names)}{other}")


def _per_fit_values(model: Model, p0: Any, fixed: Any, options: dict[str, Any]) -> dict[Key, Any]:
    """Each start, fixed value, bound and scale under its own key. They are taken from `options`."""
    fixed = _by_name(model, fixed, "fixed")
    starts = _by_name(model, p0, "p0", {*fixed, *(options.get("tied") or ())})
    values: dict[Key, Any] = {("scale",): options.pop("scale", None)}
    values |= {("p0", name): value for name, value in starts.items()}
    values |= {("fixed", name): value for name, value in fixed.items()}
    bounds = options.pop("bounds", None)
    bounds = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    if bounds is None or isinstance(bounds, Mapping):
        for name, pair in _by_name(model, bounds, "bounds").items():
            if _is_labelled(pair) or not hasattr(pair, "__len__") or len(pair) != 2:
                raise ValueError(f"bounds[{name!r}] must be (lower, upper), with None for no limit")
            values |= {("bounds", name, side): pair[side] for side in (0, 1)}
        return values
    if _is_labelled(bounds) or not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError("bounds must be a dict such as {'tau': (0, None)}, or (lower, upper)")
    for side, given in enumerate(map(_unlabelled, bounds)):
        if not isinstance(given, Mapping) and (_is_labelled(given) or not np.iterable(given)):
            given = [given]
        if not isinstance(given, Mapping) and len(given) == 1:
            given = [*given] * len(model.names)
        for name, value in _by_name(model, given, "a side of bounds").items():
            values["bounds", name, side] = value
    return values


@dataclass(frozen=True)
class _Job:
    """What all the chunks of a call have in common."""

    model: Model
    n_point_axes: int
    several_x: bool
    options: dict[str, Any]

    def arguments(self, inputs: dict[Key, Any]) -> tuple[Data, dict[str, Any]]:
        x = tuple(inputs[key] for key in sorted(key for key in inputs if key[0] == "x"))
        points = tuple(range(-self.n_point_axes, 0))
        weights = inputs.get(("sigma",)), inputs.get(("where",))
        data = read_data(x if self.several_x else x[0], inputs["y",], *weights, points)
        options = {**self.options, "p0": {}, "fixed": {}, "bounds": {}, "scale": inputs["scale",]}
        for (argument, *place), value in inputs.items():
            if argument == "bounds":
                options["bounds"].setdefault(place[0], [None, None])[place[1]] = value
            elif argument in ("p0", "fixed"):
                options[argument][place[0]] = value
        return data, options

    def fit(self, inputs: dict[Key, Any], progress: bool | None) -> Fit:
        data, options = self.arguments(inputs)
        return fit_data(self.model, data, progress=progress, warn=False, **options)

    def rehearse(self, inputs: dict[Key, Any]) -> dict[str, np.dtype]:
        """Raise any fault of the call without computing an input. Gives each result's dtype."""
        known = dict(inputs)
        for key, value in inputs.items():
            if _is_lazy(value):
                one = np.ones((), value.dtype)
                known[key] = np.broadcast_to(one, value.shape) if key[0] in _POINT_INPUTS else one
            if key[0] == "bounds" and (_is_lazy(value) or _is_lazy(inputs.get(("fixed", key[1])))):
                known[key] = None  # a stand-in must not be found out of bounds
        data, options = self.arguments(known)
        problem, settings = pose(self.model, data, **options)
        check_call(problem, settings)
        problem.traced(data.x)
        sizes = len(problem.parameters.names), len(problem.parameters.free)
        blank = Solution(np.ones((Solution.height(*sizes), 1)), *sizes)
        example = columns(Fit(problem, settings, blank, np.zeros(1, int)))
        return {name: values.dtype for name, values in example.items()}


def _fit_chunk(job: _Job, constants: dict[Key, Any], keys: list[Key], *chunks: Any) -> np.ndarray:
    """The results of one chunk, side by side along a last axis."""
    inputs = constants | dict(zip(keys, chunks, strict=True))
    with limit_threads(1):  # Dask already runs a task on each core
        return np.stack(list(columns(job.fit(inputs, False)).values()), axis=-1, dtype=float)


def _fit_lazily(job: _Job, inputs: dict[Key, Any]) -> dict[str, Any]:
    da = _require("dask.array", "dask")
    dtypes = job.rehearse(inputs)
    # By the time of computing, a variable that the model reads may have moved on, as in a loop.
    with contextlib.suppress(TypeError, pickle.PicklingError):
        job = replace(job, model=pickle.loads(pickle.dumps(job.model)))
    y = inputs["y",]
    rank = y.ndim - job.n_point_axes
    chunked = {
        key: value
        for key, value in inputs.items()
        if _is_lazy(value) or np.ndim(value) > job.n_point_axes * (key[0] in _POINT_INPUTS)
    }
    chunked["y",] = y
    chunks = _batch_chunks(list(chunked.values()), rank, bool(job.options.get("shared")))
    operands: list[Any] = []
    for value in chunked.values():
        own = [c if size == sum(c) else -1 for c, size in zip(chunks, value.shape, strict=False)]
        own += [-1] * (value.ndim - rank)
        array = value.rechunk(own) if _is_lazy(value) else da.from_array(value, tuple(own))
        operands += [array, tuple(range(value.ndim))]
    constants = {
        key: value.copy() if isinstance(value, np.ndarray) else value
        for key, value in inputs.items()
        if key not in chunked
    }
    table = da.blockwise(
        functools.partial(_fit_chunk, job, constants, list(chunked)),
        (*range(rank), y.ndim),
        *operands,
        new_axes={y.ndim: len(dtypes)},
        concatenate=True,
        meta=np.empty((0,) * (rank + 1)),
        token="jaxfit",
    )
    return {name: table[..., i].astype(dtype) for i, (name, dtype) in enumerate(dtypes.items())}


def _batch_chunks(arrays: list[Any], rank: int, is_global: bool) -> list[tuple[int, ...]]:
    """Along each axis the first lazy array's chunks, cut down if whole curves make them large."""
    import dask

    y, lazy = arrays[0], [array for array in arrays if _is_lazy(array)]
    chunks = [
        next((array.chunks[axis] for array in lazy if array.shape[axis] == size), (size,))
        for axis, size in enumerate(y.shape[:rank])
    ]
    if is_global and any(len(sizes) > 1 for sizes in chunks):
        raise ValueError(
            "shared parameters tie all the fits together, but the batch is in several chunks; "
            "join them with .chunk(-1), or load the data with .compute()"
        )
    largest = (*map(max, chunks), *y.shape[rank:])
    limit = dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
    split_curves = _is_lazy(y) and math.prod(y.numblocks[rank:]) > 1
    if is_global or not split_curves or math.prod(largest) * y.dtype.itemsize <= limit:
        return chunks
    wanted = ("auto",) * rank + (-1,) * (y.ndim - rank)
    return list(dask.array.core.normalize_chunks(wanted, y.shape, dtype=y.dtype)[:rank])


def _dataset(frame: _Frame, results: dict[str, Any], attrs: dict[str, str]) -> "xr.Dataset":
    import xarray as xr

    coords, variables = frame.coords(), {}
    status = list(results)[-2]
    for name, values in results.items():
        notes: dict[str, Any] = {}
        if name == status:  # the CF conventions' way to name codes
            values = values if _is_lazy(values) else np.asarray(values, np.int8)
            notes["flag_values"] = [int(each) for each in Status]
            notes["flag_meanings"] = " ".join(each.name for each in Status)
        while name in coords or name in frame.batch or name in variables:
            name = "fit_" + name
        variables[name] = xr.Variable(frame.batch, values, notes)
    return xr.Dataset(variables, coords, attrs)
