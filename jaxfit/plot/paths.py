"""Optimizers' paths across a landscape, from any form in which they may be given."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxfit.plot.canvas import entry
from jaxfit.results.fit import Fit

Paths = dict[str, dict[str, np.ndarray]]  # label -> parameter -> (steps,)
_COLORS = ("#ff922b", "#702088", "#2fb344", "#e03131", "#8c564b", "#f783ac")


def draw_paths(ax: Axes, paths: Paths, x_name: str, y_name: str) -> None:
    # Paths often coincide, so each is thinner than the one that it may lie on.
    widths = np.linspace(min(0.4 + len(paths), 4.5), 1.3, len(paths))
    for (name, path), width, color in zip(paths.items(), widths, itertools.cycle(_COLORS)):
        if missing := [each for each in (x_name, y_name) if each not in path]:
            raise ValueError(f"the path {name!r} has no values of {missing[0]}; add them")
        x, y = path[x_name], path[y_name]
        style = "o-" if len(y) <= 40 else "-"
        ax.plot(x, y, style, color=color, ms=width + 2.5, lw=width, label=entry(name))
        ax.plot(x[:1], y[:1], "o", color="white", markeredgecolor="0.1", zorder=4)


def read_paths(paths: Any, grid: list[str]) -> Paths:
    """The values that each path visits, of the parameters named in `grid`."""
    if paths is None:
        return {}
    if isinstance(paths, list | tuple) and all(isinstance(each, Fit) for each in paths):
        paths = {f"path {index + 1}": each for index, each in enumerate(paths)}
    elif not isinstance(paths, Mapping) or _is_one_path(paths, grid):
        paths = {"path": paths}
    return {str(name): _read_path(path, name, grid) for name, path in paths.items()}


def _is_one_path(paths: Mapping[str, Any], grid: list[str]) -> bool:
    return any(name in paths and not isinstance(paths[name], Fit | Mapping) for name in grid)


def _read_path(path: Any, name: str, grid: list[str]) -> dict[str, np.ndarray]:
    if isinstance(path, Fit):
        path = path.path()
    elif isinstance(path, list | tuple) and path and isinstance(path[0], Mapping):
        path = {key: [step[key] for step in path] for key in path[0]}
    if not hasattr(path, "keys"):
        steps = np.atleast_2d(np.asarray(path, float))
        if steps.shape[1:] != (len(grid),):
            raise ValueError(
                f"the path {name!r} has shape {steps.shape}; give a row for each step with "
                f"{', '.join(grid)} in that order, or a dict by name"
            )
        path = dict(zip(grid, steps.T, strict=True))
    return {key: np.atleast_1d(np.asarray(path[key], float)) for key in grid if key in path}
