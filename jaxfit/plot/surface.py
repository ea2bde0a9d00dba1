"""A landscape as seen along one or two of its parameters, and optimizers' paths across it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxfit.plot.canvas import assignments
from jaxfit.results.fit import Fit

if TYPE_CHECKING:
    from jaxfit.results.landscape import Landscape

_LABELS = {"rss": "RSS", "rmse": "RMSE", "chi2": "\N{GREEK SMALL LETTER CHI}\N{SUPERSCRIPT TWO}"}


class Surface(NamedTuple):
    """At each point, the best over the parameters that are not shown. NaN where none is finite."""

    axes: dict[str, np.ndarray]  # ascending
    height: np.ndarray
    chi2: np.ndarray
    label: str

    def lowest(self) -> tuple[list[float], float, str]:
        """The best point's coordinates and height, and a label for it."""
        index = np.unravel_index(np.nanargmin(self.chi2), self.chi2.shape)
        best = {name: self.axes[name][i] for name, i in zip(self.axes, index, strict=True)}
        on_edge = any(i in (0, size - 1) for i, size in zip(index, self.chi2.shape, strict=True))
        what = "lowest, at the grid's edge" if on_edge else "minimum"
        return list(best.values()), self.height[index], f"{what}: {assignments(best)}"


def varied(landscape: "Landscape") -> list[str]:
    """The parameters that have more than one value on the grid."""
    if not hasattr(landscape, "threshold"):
        raise TypeError(
            f"this picture takes the result of jaxfit.landscape, not {type(landscape).__name__}"
        )
    if landscape.shape:
        raise ValueError(
            f"this landscape is of a batch of shape {landscape.shape}; index it to draw one"
        )
    return [name for name, values in landscape.axes.items() if len(values) > 1]


def choose(landscape: "Landscape", names: Sequence[str] | None, count: int | None) -> list[str]:
    """`names`, or by default the grid's own: `count` of them, or else any number from two."""
    available = varied(landscape)
    chosen = available if names is None else [names] if isinstance(names, str) else list(names)
    fits = len(chosen) == count if count else len(chosen) >= 2
    if not fits or len(set(chosen) & set(available)) != len(chosen):
        raise ValueError(
            f"this picture shows {count or 'two or more'} of the parameters that vary on the grid "
            f"({', '.join(available) or 'none does'}), not {chosen}; name them, or widen the grid"
        )
    return chosen


def project(landscape: "Landscape", names: Sequence[str], quantity: str | None) -> Surface:
    quantity = quantity or ("chi2" if landscape.weighted else "rss")
    if quantity not in _LABELS:
        raise ValueError(f"quantity must be 'rss', 'rmse' or 'chi2', not {quantity!r}")
    kept = [list(landscape.axes).index(name) for name in names]

    def arranged(values: Any) -> np.ndarray:
        moved = np.moveaxis(np.asarray(values), kept, range(len(kept)))
        return moved.reshape(*moved.shape[: len(kept)], -1)

    chi2 = arranged(landscape.chi2)
    best = chi2.argmin(-1, keepdims=True)
    distinct = [np.unique(landscape.axes[name], return_index=True) for name in names]

    def seen(values: np.ndarray) -> np.ndarray:
        picked = np.take_along_axis(values, best, -1)[..., 0][np.ix_(*(d[1] for d in distinct))]
        return np.where(np.isfinite(picked), picked, np.nan)

    if np.isnan(lowest := seen(chi2)).all():
        raise ValueError("the model is not finite anywhere on the grid; move the grid")
    height = seen(arranged(getattr(landscape, quantity)))
    axes = {name: values for name, (values, _) in zip(names, distinct, strict=True)}
    prefix = "weighted " if landscape.weighted and quantity != "chi2" else ""
    return Surface(axes, height, lowest, prefix + _LABELS[quantity])


def read_paths(paths: Any, landscape: "Landscape") -> dict[str, dict[str, np.ndarray]]:
    """By label and then by parameter, the values that each path visits."""
    if paths is None:
        return {}
    grid = list(landscape.axes)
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
