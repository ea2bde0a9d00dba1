"""`fit_xarray`: labelled arrays in, a Dataset out, lazily where the input is a Dask array."""

import warnings
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.adapters.labelled.extras import is_lazy, require
from jaxfit.adapters.labelled.frame import Frame, as_numbers
from jaxfit.adapters.labelled.job import Job, Key
from jaxfit.adapters.labelled.lazy import fit_lazily
from jaxfit.adapters.labelled.values import per_fit_values, split_params
from jaxfit.fitting import failure_warning, fit
from jaxfit.model.model import ModelLike, as_model
from jaxfit.results.report import columns
from jaxfit.status import Status

if TYPE_CHECKING:
    import xarray as xr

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
    xr = require("xarray", "xarray")
    if not isinstance(data, xr.DataArray):
        raise TypeError(
            f"data must be a DataArray, not {type(data).__name__}; "
            "pick one variable of a Dataset, or use jaxfit.fit for a plain array"
        )
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(
            f"fit_xarray has no option {unknown.pop()!r}; use {', '.join(sorted(_OPTIONS))}"
        )
    if data.chunks is not None:
        require("dask.array", "dask")
    frame = Frame(data, dim)
    p0 = split_params(p0)
    fixed = split_params(options.pop("fixed", None))
    model = as_model(model, p0, fixed)
    inputs: dict[Key, Any] = {("y",): frame.arrange(data, "data")}
    attrs = {"model": model.label}

    if x is None:
        x = frame.points if len(frame.points) > 1 else frame.points[0]
    several = isinstance(x, tuple)
    for index, source in enumerate(x if several else (x,)):
        name = f"x{index + 1}" if several else "x"
        values, notes = as_numbers(frame.predictor(source), time_unit, time_origin)
        inputs["x", index] = frame.per_point(values, name)
        attrs |= {f"{name}_{key}": note for key, note in notes.items()}
    for name in "sigma", "where":
        if (value := options.pop(name, None)) is not None:
            inputs[name,] = frame.per_point(value, name)
    for key, value in per_fit_values(model, p0, fixed, options).items():
        inputs[key] = frame.per_fit(value, key[0] + "".join(f"[{part!r}]" for part in key[1:]))
    if taken := {*model.names} & {*frame.batch, *frame.coords}:
        raise ValueError(
            f"the parameter {taken.pop()!r} has the name of a dimension or coordinate of data; "
            "rename one of them, with data.rename() or jaxfit.Model(model).prefixed()"
        )

    progress = options.pop("progress", None)
    job = Job(model, len(frame.points), several, options)
    if any(map(is_lazy, inputs.values())):
        return _dataset(frame, fit_lazily(job, inputs), attrs)
    result = job.fit(inputs, progress)
    if not np.all(result.success):
        warnings.warn(failure_warning(np.ravel(result.status), bool(result.shape)), stacklevel=2)
    return _dataset(frame, columns(result), attrs)


def _dataset(frame: Frame, results: dict[str, Any], attrs: dict[str, str]) -> "xr.Dataset":
    """The Dataset of `results`, each of which has the batch's shape."""
    import xarray as xr

    variables = {}
    status = list(results)[-2]  # by its place, since a parameter may have taken its name
    for name, values in results.items():
        notes: dict[str, Any] = {}
        if name == status:  # the CF conventions' way to name codes
            values = values if is_lazy(values) else np.asarray(values, np.int8)
            notes["flag_values"] = [int(each) for each in Status]
            notes["flag_meanings"] = " ".join(each.name for each in Status)
        while name in frame.coords or name in frame.batch or name in variables:
            name = "fit_" + name
        variables[name] = xr.Variable(frame.batch, values, notes)
    return xr.Dataset(variables, frame.coords, attrs)
