"""Data along x, with no model, one model, or several."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxfit.plot import marks
from jaxfit.plot.canvas import DATA, label, legend, panel, panels, scale_x
from jaxfit.plot.series import Series, line_of, series, series_of
from jaxfit.plot.subject import Single, describe, failure, measure
from jaxfit.results.fit import Fit

_PANEL = "jaxfit residuals"


def data(x: Any, y: Any, ax: Any = None, *, sigma: Any = None, xscale: str | None = None) -> Axes:
    """The points alone, with error bars if `sigma` is given."""
    points = series(measure(x, y, sigma))
    ax = panel(ax)
    marks.prepare(ax, points, xscale)
    name = "data" if np.iscomplexobj(points.y) else None
    marks.draw_points(ax, points.x, points.y, points.sigma, name)
    legend(ax, len(points.x) > marks.CROWD)
    return ax


def curve(
    fit: Single,
    ax: Any = None,
    *,
    band: str | None = "confidence",
    level: float = 0.95,
    residuals: bool = True,
    xscale: str | None = None,
) -> Axes:
    """A single fit or a `Guess` over its data, with a panel of residuals below.

    Args:
        ax: one `Axes`, which gives up room for the panel, or a pair. The upper one is returned.
        band: "confidence" for the true curve, "prediction" for new points, or None.
        xscale: as in matplotlib. By default it is logarithmic if x is spaced that way.
    """
    marks.check_band(band)
    points = series_of(fit)
    line = line_of(fit, points)
    ax, below = _with_panel(ax) if residuals else (panel(ax), None)
    marks.prepare(ax, points, xscale)
    marks.draw_points(ax, points.x, points.y, points.sigma, "data")
    colors = marks.draw_line(ax, line, describe(fit))
    if band and isinstance(fit, Fit):
        marks.draw_band(ax, fit, points, line, band, level, colors)
    legend(ax, len(points.x) > marks.CROWD)
    if below is not None:
        marks.draw_residuals(below, points)
        ax.set_xlabel("")
        ax.tick_params(axis="x", which="both", labelbottom=False)
        ax.xaxis.get_offset_text().set_visible(False)
    return ax


def _with_panel(ax: Any) -> tuple[Axes, Axes]:
    """Axes for the curve, and below them axes for the residuals."""
    if isinstance(ax, Axes):  # a second fit on the same axes uses the first one's panel
        for other in ax.get_shared_x_axes().get_siblings(ax):
            if other.get_label() == f"{_PANEL} {id(ax)}":
                return ax, other
    above, below = panels(ax, 2, 1, heights=[3, 1])
    if not above.get_shared_x_axes().joined(above, below):
        below.sharex(above)
    below.set_label(f"{_PANEL} {id(above)}")
    return above, below


def compare(
    fits: Mapping[str, Single] | Sequence[Single],
    ax: Any = None,
    *,
    band: str | None = None,
    level: float = 0.95,
    xscale: str | None = None,
) -> Axes:
    """Several fits or guesses over their data, with a legend. A dict gives them their labels.

    Data that all of them share are drawn once, in grey; otherwise each has its curve's colour.
    """
    marks.check_band(band)
    if isinstance(fits, Single) and not getattr(fits, "shape", ()):
        fits = [fits]
    subjects = list(fits.values() if isinstance(fits, Mapping) else fits)
    if not subjects:
        raise ValueError("there is nothing to compare; give at least one fit or Guess")
    every = [series_of(each) for each in subjects]
    if isinstance(fits, Mapping):
        names = [f"{name}{failure(each)}" for name, each in fits.items()]
    else:
        names = [describe(each) for each in subjects]
    first = every[0]
    ax = panel(ax)
    scale_x(ax, np.concatenate([points.x for points in every]), xscale)
    label(ax, first.x_label, first.y_label)
    # One legend entry serves all the bands.
    last_good = [each for each in subjects if isinstance(each, Fit) and each.success][-1:]
    shared = all(_same(first, points) for points in every)
    if shared:
        color = DATA if len(every) > 1 else None
        marks.draw_points(ax, first.x, first.y, first.sigma, "data", color)
    for name, subject, points in zip(names, subjects, every, strict=True):
        line = line_of(subject, points)
        color = None
        if np.iscomplexobj(points.y) and len(every) > 1:  # both parts of a model in one colour
            color = ax.plot([], [])[0].get_color()
        colors = marks.draw_line(ax, line, name, color)
        if not shared:
            marks.draw_points(ax, points.x, points.y, points.sigma, color=colors[0])
        if band and isinstance(subject, Fit):
            marks.draw_band(ax, subject, points, line, band, level, colors, subject in last_good)
    legend(ax, sum(len(points.x) for points in every) > marks.CROWD)
    return ax


def _same(one: Series, other: Series) -> bool:
    return np.array_equal(one.x, other.x) and np.array_equal(one.y, other.y)
