"""The error over one parameter, over two, and over each pair of a larger grid."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap

from jaxfit.plot.canvas import (
    entry,
    label,
    legend,
    literal,
    natural_scale,
    number,
    panel,
    panels,
    scale_x,
)
from jaxfit.plot.paths import Paths, draw_paths, read_paths
from jaxfit.plot.surface import Surface, choose, project

if TYPE_CHECKING:
    from jaxfit.results.landscape import Landscape

_STAR: dict[str, Any] = {
    "marker": "*", "markersize": 13, "color": "gold", "markeredgecolor": "0.1",
    "markeredgewidth": 0.7, "linestyle": "", "zorder": 5,
}  # fmt: skip
_BANDS = 12


def profile(
    landscape: "Landscape",
    ax: Any = None,
    *,
    name: str | None = None,
    quantity: str | None = None,
    level: float | None = 0.95,
) -> Axes:
    """The error against one parameter, with its minimum and its confidence interval.

    Args:
        name: the parameter, if the grid has several. The others take their best grid values.
        quantity: "rss", "rmse" or "chi2"; by default the one that a fit would minimise.
        level: of the confidence interval, or None to leave it out.
    """
    surface = project(landscape, choose(landscape, name, 1), quantity)
    ax = panel(ax)
    _draw_profile(ax, surface, landscape, level)
    legend(ax)
    return ax


def _draw_profile(ax: Axes, surface: Surface, landscape: "Landscape", level: float | None) -> None:
    ((name, values),) = surface.axes.items()
    scale_x(ax, values, None)
    ax.plot(values, surface.height, ".-" if len(values) <= 30 else "-", linewidth=1.8)
    (best,), height, text = surface.lowest()
    ax.plot(best, height, label=entry(f"{text}, {surface.label} = {number(height)}"), **_STAR)
    if level is not None:
        spans = _spans_below(values, surface.chi2, landscape.threshold(level, 1))
        for index, (low, high) in enumerate(spans):
            text = "" if index else f"{100 * level:g}% confidence interval"
            ax.axvspan(low, high, color="C0", alpha=0.18, linewidth=0, label=text)
    if height > 0 and np.nanmax(surface.height) > 30 * np.nanmedian(surface.height):
        # One steep wall would flatten the valley.
        ax.set_yscale("log")
    label(ax, name, surface.label)


def _spans_below(x: np.ndarray, y: np.ndarray, limit: float) -> list[tuple[float, float]]:
    """Where `y <= limit`, with the ends interpolated between grid points."""

    def crossing(inside: int, outside: int) -> float:
        if not 0 <= outside < len(x) or np.isnan(y[outside]):
            return x[inside]
        return float(np.interp(limit, y[[inside, outside]], x[[inside, outside]]))

    changes = np.flatnonzero(np.diff(y <= limit, prepend=False, append=False)).reshape(-1, 2)
    return [(crossing(first, first - 1), crossing(end - 1, end)) for first, end in changes]


def contour(
    landscape: "Landscape",
    ax: Any = None,
    *,
    names: Sequence[str] | None = None,
    paths: Any = None,
    quantity: str | None = None,
    level: float | None = 0.95,
    colorbar: bool = True,
) -> Axes:
    """A contour map over two parameters, with the minimum and their joint confidence region.

    Args:
        names: the horizontal and the vertical parameter. Any others take their best grid values.
        paths: a path, or a dict of them by label. A path is a single `Fit` that was given a `p0`,
            a dict of arrays by parameter, a list of dicts, or an array `(steps, parameters)` with
            its columns in the order of the grid.
        quantity, level: as in `profile`.
    """
    surface = project(landscape, choose(landscape, names, 2), quantity)
    paths = read_paths(paths, list(landscape.axes))
    ax = panel(ax)
    filled = _draw_contour(ax, surface, landscape, level, paths)
    if colorbar:
        ticks = filled.levels[:-1:2]
        bar = ax.figure.colorbar(filled, ax=ax, label=surface.label)
        bar.set_ticks(ticks, labels=_tick_labels(ticks))
    legend(ax, loc=_free_corner(ax))
    return ax


def _draw_contour(
    ax: Axes, surface: Surface, landscape: "Landscape", level: float | None, paths: Paths
) -> Any:
    """Returns the filled contours, for a colour bar."""
    (x_name, x), (y_name, y) = surface.axes.items()
    ax.set_xscale(**natural_scale(x))
    ax.set_yscale(**natural_scale(y))
    levels = _levels(surface.height)
    shades = ListedColormap(colormaps["Blues_r"](np.linspace(0.22, 0.97, len(levels) - 1)))
    filled = ax.contourf(
        x, y, surface.height.T, levels, cmap=shades, norm=BoundaryNorm(levels, shades.N)
    )
    if np.isnan(surface.height).any():
        ax.set_facecolor("0.75")
        ax.plot([], [], "s", color="0.75", label="model not finite")
    best, _, text = surface.lowest()
    ax.plot(*best, label=entry(text), **_STAR)
    if level is not None:
        limit = landscape.threshold(level, 2)
        text = f"{100 * level:g}% confidence region"
        if np.nanmin(surface.chi2) < limit < np.nanmax(surface.chi2):
            ax.contour(x, y, surface.chi2.T, [limit], colors="0.1", linewidths=1.2, zorder=4)
            ax.plot([], [], color="0.1", linewidth=1.2, label=text)
        elif limit >= np.nanmax(surface.chi2):
            ax.plot([], [], " ", label=f"{text}: the whole grid")
    draw_paths(ax, paths, x_name, y_name)
    ax.set(xlim=(x[0], x[-1]), ylim=(y[0], y[-1]))  # a stray step must not shrink the map
    label(ax, x_name, y_name)
    return filled


def _levels(height: np.ndarray) -> np.ndarray:
    """Heights that part the map into bands, narrow near the minimum, whatever their range."""
    levels = np.unique(np.nanquantile(height, np.linspace(0, 1, _BANDS + 1) ** 2))
    if len(levels) == 1:  # a flat map is a single band
        return levels + np.array([0, abs(levels[0]) or 1])
    return levels


def _tick_labels(ticks: np.ndarray) -> list[str]:
    """With the fewest digits that tell the ticks apart."""
    for digits in range(3, 18):
        labels = [number(tick, digits) for tick in ticks]
        if len(set(labels)) == len(labels):
            break
    return labels


def _free_corner(ax: Axes) -> str:
    """The corner that hides the least of the minimum and the paths."""
    to_axes = ax.transScale + ax.transLimits
    lines = [to_axes.transform(np.asarray(line.get_xydata())) for line in ax.lines]

    def hidden(corner: str) -> float:
        centre = (0.7 if "right" in corner else 0.3, 0.9 if "upper" in corner else 0.1)
        near = [np.exp(-(((line - centre) / (0.4, 0.2)) ** 2).sum(1)) for line in lines]
        return sum(np.nanmax(each, initial=0) for each in near)

    return min(("upper right", "lower left", "upper left", "lower right"), key=hidden)


def pairs(
    landscape: "Landscape",
    ax: Any = None,
    *,
    names: Sequence[str] | None = None,
    paths: Any = None,
    quantity: str | None = None,
    level: float | None = 0.95,
) -> np.ndarray:
    """A triangle of panels: each parameter's `profile`, and below those each pair's `contour`.

    The axes are returned row by row. Each map has its own shades, darkest at the minimum.
    """
    names = choose(landscape, names, None)
    paths = read_paths(paths, list(landscape.axes))
    count = len(names)
    cells = [(row, column) for row in range(count) for column in range(row + 1)]
    size = (2.5 * count + 0.5, 2.2 * count + 0.3)
    axes = panels(ax, count, count, size, [row * count + column for row, column in cells])
    for each, (row, column) in zip(axes, cells, strict=True):
        if row == column:
            surface = project(landscape, [names[row]], quantity)
            _draw_profile(each, surface, landscape, level)
            each.set_title(literal(surface.lowest()[2]), fontsize="small")
        else:
            surface = project(landscape, [names[column], names[row]], quantity)
            _draw_contour(each, surface, landscape, level, paths)
    # One legend serves all the maps, in the empty corner. The titles say where the minimum is.
    handles, texts = axes[1].get_legend_handles_labels()
    texts[[handle.get_marker() for handle in handles].index("*")] = "lowest point"
    legend(axes[0], entries=(handles, texts), loc="upper left", bbox_to_anchor=(1.25, 1))
    axes[0].get_legend().set_in_layout(False)
    return axes
