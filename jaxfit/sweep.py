"""`landscape`: model and data -> problem -> the engine's sweep -> result."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxfit.driver import solve_problem
from jaxfit.engine import grids
from jaxfit.engine.batch import Settings
from jaxfit.engine.devices import choose_devices
from jaxfit.fitting import pose
from jaxfit.inputs.data import numeric, read_data
from jaxfit.inputs.faults import check_layout, count_points
from jaxfit.inputs.problem import Problem
from jaxfit.model.model import ModelLike, as_model
from jaxfit.results.landscape import Landscape


def landscape(
    model: ModelLike,
    x: Any,
    y: Any,
    grid: Mapping[str, Any],
    *,
    fixed: Mapping[str, Any] | None = None,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    where: Any = None,
    axis: int | tuple[int, ...] = -1,
    bounds: Any = None,
    tied: Mapping[str, str] | None = None,
    dtype: Any = "float64",
    device: Any = None,
    progress: bool | None = None,
) -> Landscape:
    """The residual sum of squares over a grid of parameters, for one data set or a batch.

    Args:
        grid: a 1-D array of values for each parameter that is to be swept.
        fixed: parameters to hold. One that is neither here nor on the grid is refitted at every
            grid point, from `p0` and within `bounds`, which makes a profile.

    The other arguments are those of `fit`. With `sigma`, the residuals are divided by it.

    >>> found = landscape("a*x", [1, 2, 3], [2, 4, 6], {"a": [1.0, 2.0, 3.0]})
    >>> found.rss.round(9), float(found.best["a"])
    (array([14.,  0., 14.]), 2.0)
    """
    if not isinstance(grid, Mapping) or not grid:
        raise TypeError("grid must be a dict such as {'slope': np.linspace(0, 20, 200)}")
    model, data = as_model(model, p0, grid, fixed), read_data(x, y, sigma, where, axis)
    model.check_names(grid, "grid")
    if both := [name for name in grid if name in (fixed or {}) or name in (tied or {})]:
        raise ValueError(f"{both[0]} is on the grid, and also fixed or tied; choose one")
    whole, settings = pose(
        model,
        data,
        p0,
        absolute_sigma=absolute_sigma,
        bounds=bounds,
        fixed=fixed,
        tied=tied,
        dtype=dtype,
        tol=1e-4,
    )
    check_layout(whole)
    names = whole.parameters.names
    axes = {names.index(name): _axis(name, values) for name, values in grid.items()}
    shape = data.layout.batch + tuple(map(len, axes.values()))
    _check_size(shape, n_arrays=1 + len(whole.parameters.free) - len(axes))
    work = math.prod(shape) * math.prod(data.layout.points) // 64  # a fit takes many evaluations
    settings = settings._replace(devices=choose_devices(device, work))

    problem = _with_axes_held(whole, axes)
    counts = count_points(problem)
    if not data.n_fits:
        raise ValueError(f"y holds no data sets: its shape is {data.layout.shape}")
    problem = _with_starts(problem, whole, settings)
    table = grids.sweep(problem.batch, data.n_fits, axes, settings, progress)
    return Landscape.from_table(problem, settings, axes, table, counts)


def _axis(name: str, values: Any) -> np.ndarray:
    array = np.array(numeric(values, f"grid[{name!r}]"), float)
    if array.ndim != 1 or not array.size or not np.isfinite(array).all():
        raise ValueError(
            f"grid[{name!r}] must be a 1-D array of finite values, such as np.linspace(0, 1, 100), "
            f"but has shape {array.shape}; for a single value use fixed="
        )
    return array


def _check_size(shape: tuple[int, ...], n_arrays: int) -> None:
    needed, memory = 8 * n_arrays * math.prod(shape), 32e9
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory / 2:
        raise ValueError(
            f"a landscape of shape {shape} needs {needed / 1e9:,.1f} GB, over half of this "
            f"machine's {memory / 1e9:,.1f} GB of memory; use a coarser grid, or fewer parameters "
            "on it"
        )


def _with_axes_held(whole: Problem, axes: grids.Axes) -> Problem:
    """The problem at one grid point."""
    parameters = whole.parameters
    free = tuple(index for index in parameters.free if index not in axes)
    values, bounds = list(parameters.values), parameters.bounds and list(parameters.bounds)
    for index, axis in axes.items():
        values[index] = float(axis[len(axis) // 2])
        if bounds:
            bounds[index] = (-np.inf, np.inf)
    parameters = dataclasses.replace(parameters, values=values, free=free, bounds=bounds)
    return dataclasses.replace(whole, parameters=parameters)


def _with_starts(held: Problem, whole: Problem, settings: Settings) -> Problem:
    """Without p0, refits start from the overall optimum."""
    values = list(held.parameters.values)
    missing = [index for index in held.parameters.free if values[index] is None]
    if not missing or held.batch(slice(0, 1)).is_linear():
        return held
    optimum = solve_problem(whole, settings).params
    for index in missing:
        values[index] = np.nan_to_num(optimum[index], nan=1.0)
    return dataclasses.replace(held, parameters=dataclasses.replace(held.parameters, values=values))
