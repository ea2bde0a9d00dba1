"""Points, curves and bands: the marks that pictures along x are made of."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxfit.plot.canvas import DATA, entry, label, scale_x
from jaxfit.plot.series import Line, Series, spaced
from jaxfit.plot.subject import parts
from jaxfit.results.fit import Fit

CROWD = 5_000  # more points than this are drawn as a bitmap
_MOST_POINTS = 50_000
_MOST_BARS = 500
_RUNS = 1_000  # stretches of a thinned series, each of which keeps its extremes


def prepare(ax: Axes, points: Series, xscale: str | None) -> None:
    scale_x(ax, points.x, xscale)
    label(ax, points.x_label, points.y_label)


def draw_points(
    ax: Axes,
    x: np.ndarray,
    y: np.ndarray,
    sigma: np.ndarray | None = None,
    name: str | None = None,
    color: Any = None,
) -> None:
    """Points in order of x, with error bars while they are few enough to tell apart."""
    count = len(x)
    size = float(np.interp(np.log10(max(count, 1)), [1.5, 2.5, 4], [4.5, 3, 1]))
    if color is not None:
        colors = [color, color]
    elif np.iscomplexobj(y):
        colors = ["C0", "C1"]
    else:
        colors = [DATA]
    for (suffix, part), shade, marker in zip(parts(y).items(), colors, "os", strict=False):
        values = part(y)
        shown = _thinned(values)
        note = f" ({len(shown):,} of {count:,} points)" if len(shown) < count else ""
        if sigma is not None and count <= _MOST_BARS:
            half = np.where(np.isfinite(sigma) & (sigma > 0), sigma, np.nan)
            ax.vlines(x, values - half, values + half, color=shade, linewidth=0.8, alpha=0.6)
        ax.plot(
            x[shown], values[shown], marker, color=shade, markersize=size, markeredgewidth=0,
            alpha=0.85 if count < 1000 else 0.5, rasterized=count > CROWD, zorder=2.1,
            label=None if name is None else entry(name + suffix + note),
        )  # fmt: skip


def _thinned(values: np.ndarray) -> np.ndarray:
    """An even sample, and the extremes of each short run, so that no spike goes unseen."""
    sample = spaced(len(values), _MOST_POINTS)
    if len(sample) == len(values):
        return sample
    runs = np.array_split(np.arange(len(values)), _RUNS)
    lowest = [run[values[run].argmin()] for run in runs]
    highest = [run[values[run].argmax()] for run in runs]
    return np.union1d(sample, lowest + highest)


def draw_line(ax: Axes, line: Line, name: str, color: Any = None) -> list[Any]:
    """Returns the colour of each part. With no `color`, they are the axes' next ones."""
    colors = []
    for index, part in enumerate(parts(line.y).values()):
        (drawn,) = ax.plot(
            line.x, part(line.y), "--" if index else "-", color=color, linewidth=1.8, zorder=2.2,
            label=None if index else entry(name),
        )  # fmt: skip
        colors.append(drawn.get_color())
    return colors


def draw_band(
    ax: Axes,
    fit: Fit,
    points: Series,
    line: Line,
    kind: str,
    level: float,
    colors: list[Any],
    labelled: bool = True,
) -> None:
    """The band around `line`, with each of its parts in the colour that `draw_line` gave."""
    sigma = None
    if kind == "prediction" and points.sigma is not None and len(points.x):
        # A new point is taken to be as noisy as its measured neighbours.
        on_grid = isinstance(line.index, slice)
        sigma = np.interp(line.x, points.x, points.sigma) if on_grid else fit.data().sigma
    low, high = map(line.take, fit.band(line.model_x, level, kind, sigma=sigma))
    if not np.isfinite(line.y).any():
        return
    name = f"{100 * level:g}% {kind} band"
    if not (np.isfinite(low) & np.isfinite(high)).any():
        ax.plot([], [], " ", color=colors[0], label=f"{name}: unbounded")
        return
    for index, (part, color) in enumerate(zip(parts(low).values(), colors, strict=True)):
        limits = ax.dataLim.frozen()
        ax.fill_between(
            line.x, part(low), part(high), color=color, alpha=0.22, linewidth=0,
            label=name if labelled and not index else None,
        )  # fmt: skip
        if ax.dataLim.height > 5 * limits.height > 0:  # a huge band must not flatten the data
            ax.dataLim.set(limits.expanded(1, 2))


def check_band(kind: Any) -> None:
    if kind not in ("confidence", "prediction", None, False):
        raise ValueError(f"band must be 'confidence', 'prediction' or None, not {kind!r}")


def draw_residuals(ax: Axes, points: Series) -> None:
    values, name = points.scaled_residuals()
    ax.axhline(0, color="0.2", linewidth=0.8)
    draw_points(ax, points.x, values)
    label(ax, points.x_label, name)
    if ax.get_autoscaley_on():  # zero in the middle, so that a lopsided pattern looks lopsided
        reach = np.abs(ax.dataLim.intervaly).max()
        if np.isfinite(reach) and reach > 0:
            ax.update_datalim([(0, -1.1 * reach), (0, 1.1 * reach)], updatex=False)
