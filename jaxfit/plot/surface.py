"""A landscape as seen along one or two of its parameters."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxfit.plot.canvas import assignments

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
    names = available if names is None else names
    chosen = [names] if isinstance(names, str) else list(names)
    fits = len(chosen) == count if count else len(chosen) >= 2
    if not fits or len(set(chosen) & set(available)) != len(chosen):
        raise ValueError(
            f"this picture shows {count or 'two or more'} of the parameters that vary on the grid "
            f"({', '.join(available) or 'none does'}), not {chosen}; name them, or widen the grid"
        )
    return chosen


def project(landscape: "Landscape", names: Sequence[str], quantity: str | None) -> Surface:
    """The surface over `names`, whose arrays have an axis for each of them, in that order."""
    quantity = quantity or ("chi2" if landscape.weighted else "rss")
    if quantity not in _LABELS:
        raise ValueError(f"quantity must be 'rss', 'rmse' or 'chi2', not {quantity!r}")
    kept = [list(landscape.axes).index(name) for name in names]
    axes, ascending = {}, []
    for name in names:
        axes[name], positions = np.unique(landscape.axes[name], return_index=True)
        ascending.append(positions)

    def arranged(values: Any) -> np.ndarray:
        """`(*grid)` as `(*shown, hidden)`, with the shown axes in ascending order."""
        moved = np.moveaxis(np.asarray(values), kept, range(len(kept)))
        return moved.reshape(*moved.shape[: len(kept)], -1)[np.ix_(*ascending)]

    best = arranged(landscape.chi2).argmin(-1, keepdims=True)

    def at_best(values: Any) -> np.ndarray:
        picked = np.take_along_axis(arranged(values), best, -1)[..., 0]
        return np.where(np.isfinite(picked), picked, np.nan)

    chi2 = at_best(landscape.chi2)
    if np.isnan(chi2).all():
        raise ValueError("the model is not finite anywhere on the grid; move the grid")
    height = at_best(getattr(landscape, quantity))
    prefix = "weighted " if landscape.weighted and quantity != "chi2" else ""
    return Surface(axes, height, chi2, prefix + _LABELS[quantity])
