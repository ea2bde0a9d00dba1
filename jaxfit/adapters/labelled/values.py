"""p0, fixed and bounds taken apart, so that each value can be matched and chunked on its own."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxfit.adapters.labelled.extras import is_labelled
from jaxfit.adapters.labelled.job import Key
from jaxfit.model.model import Model


def split_params(values: Any) -> Any:
    """A DataArray along `param`, as `DataArray.curvefit` returns, becomes a dict by name."""
    if is_labelled(values) and not isinstance(values, Mapping) and "param" in values.dims:
        return dict(values.to_dataset("param"))
    return values


def per_fit_values(model: Model, p0: Any, fixed: Any, options: dict[str, Any]) -> dict[Key, Any]:
    """Each start, fixed value, bound and scale under its own key; the last two leave `options`."""
    if fixed is not None and not hasattr(fixed, "keys"):
        raise ValueError(f"fixed must be a dict with names among {', '.join(model.names)}")
    if hasattr(p0, "data_vars") and any(name in p0.data_vars for name in model.names):
        p0 = p0[[name for name in model.names if name in p0.data_vars]]  # an earlier result
    fixed = _by_name(model, fixed, "fixed")
    starts = _by_name(model, p0, "p0", held={*fixed, *(options.get("tied") or ())})
    values: dict[Key, Any] = {("scale",): options.pop("scale", None)}
    values |= {("p0", name): value for name, value in starts.items()}
    values |= {("fixed", name): value for name, value in fixed.items()}
    for side, limits in enumerate(_sides(model, options.pop("bounds", None))):
        values |= {("bounds", name, side): value for name, value in limits.items()}
    return values


def _by_name(model: Model, values: Any, argument: str, held: Any = ()) -> dict[str, Any]:
    """From a dict, or from a sequence in the model's order that may leave out the `held` names."""
    if values is None:
        return {}
    if hasattr(values, "keys"):
        model.check_names(values.keys(), argument)
        return dict(values.items())
    if not is_labelled(values):
        values = values if isinstance(values, list | tuple) else np.atleast_1d(values)
        for names in model.names, [name for name in model.names if name not in held]:
            if len(names) == len(values):
                return dict(zip(names, values, strict=True))
    raise ValueError(
        f"{argument} must be a dict with names among {', '.join(model.names)}, "
        "or hold one value for each in order"
    )


def _sides(model: Model, bounds: Any) -> list[dict[str, Any]]:
    """The lower and the upper limits by name, from any form of `bounds`."""
    if hasattr(bounds, "lb"):  # scipy.optimize.Bounds
        bounds = bounds.lb, bounds.ub
    if bounds is None or isinstance(bounds, Mapping):
        pairs = _by_name(model, bounds, "bounds")
        for name, pair in pairs.items():
            if not _is_pair(pair):
                raise ValueError(f"bounds[{name!r}] must be (lower, upper), with None for no limit")
        return [{name: pair[side] for name, pair in pairs.items()} for side in (0, 1)]
    if not _is_pair(bounds):
        raise ValueError("bounds must be a dict such as {'tau': (0, None)}, or (lower, upper)")
    return [_side(model, split_params(side)) for side in bounds]


def _side(model: Model, limits: Any) -> dict[str, Any]:
    """One side of `(lower, upper)` by name. A single limit holds for every parameter."""
    if not isinstance(limits, Mapping):
        if is_labelled(limits) or not np.iterable(limits):
            limits = [limits]
        if len(limits) == 1:
            limits = [*limits] * len(model.names)
    return _by_name(model, limits, "a side of bounds")


def _is_pair(value: Any) -> bool:
    return not is_labelled(value) and hasattr(value, "__len__") and len(value) == 2
