"""How a model misses its data: residuals as lines, as squares, along x and as a histogram."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba

from jaxfit.plot import marks
from jaxfit.plot.canvas import bin_count, label, legend, number, panel, scale_x
from jaxfit.plot.series import Series, line_of, series_of, spaced
from jaxfit.plot.subject import Single, describe, parts

_MOST = 2_000  # lines or squares; more of them merge into one patch
_MISS = "C3"


def errors(fit: Single, ax: Any = None, *, xscale: str | None = None) -> Axes:
    """A vertical line from each point to the model of a single fit or a `Guess`."""
    ax, points, (x, y, model), note = _scene(fit, ax, xscale)
    rmse = np.sqrt(np.mean(_pooled(points.residuals) ** 2)) if len(x) else np.nan
    ax.vlines(
        x, model, y, color=_MISS, linewidth=0.9, alpha=0.6, zorder=1,
        label=f"residuals{note}: RMSE = {number(rmse)}",
    )  # fmt: skip
    legend(ax, len(points.x) > marks.CROWD)
    return ax


def squares(fit: Single, ax: Any = None, *, xscale: str | None = None) -> Axes:
    """A square on each residual of a single fit or a `Guess`. Their total area is the RSS."""
    ax, points, (x, y, model), note = _scene(fit, ax, xscale)
    rss = np.sum(_pooled(points.residuals) ** 2) if len(x) else np.nan
    name = f"squared residuals{note}: RSS = {number(rss)}"
    ax.add_collection(_Squares(x, y, model, name), autolim=False)
    legend(ax, len(points.x) > marks.CROWD)
    return ax


class _Squares(PolyCollection):
    """x and y have different units, so the width that looks square is known only when drawing."""

    def __init__(self, x: np.ndarray, y: np.ndarray, model: np.ndarray, name: str) -> None:
        super().__init__(
            [], facecolor=to_rgba(_MISS, 0.16), edgecolor=to_rgba(_MISS, 0.6), linewidth=0.7,
            label=name,
        )  # fmt: skip
        self._ends = np.column_stack([x, y]), np.column_stack([x, model])

    def draw(self, renderer: Any) -> None:
        ax: Any = self.axes
        point, foot = (ax.transData.transform(end) for end in self._ends)
        # Each opens towards the middle, to stay in view.
        inward = np.where(point[:, 0] < ax.bbox.intervalx.mean(), 1, -1)
        width = np.outer(inward * np.abs(point[:, 1] - foot[:, 1]), [1, 0])
        corners = np.stack([point, foot, foot + width, point + width], axis=1).reshape(-1, 2)
        self.set_verts(ax.transData.inverted().transform(corners).reshape(-1, 4, 2))
        super().draw(renderer)


def _scene(fit: Single, ax: Any, xscale: str | None) -> tuple[Axes, Series, np.ndarray, str]:
    """Draws data and model. Gives `(3, marks)` of x, y and model, and a note if it is a sample."""
    points = series_of(fit)
    ax = panel(ax)
    marks.prepare(ax, points, xscale)
    marks.draw_points(ax, points.x, points.y, name="data")
    marks.draw_line(ax, line_of(fit, points), describe(fit))
    ends = np.hstack([[points.x, f(points.y), f(points.model)] for f in parts(points.y).values()])
    ends = ends[:, ~np.isnan(ends[2])]
    count = ends.shape[1]
    note = f" ({_MOST:,} of {count:,} drawn)" if count > _MOST else ""
    return ax, points, ends[:, spaced(count, _MOST)], note


def _pooled(values: np.ndarray) -> np.ndarray:
    """Real and imaginary parts count as separate points, as they do in a fit."""
    return np.concatenate([part(values) for part in parts(values).values()])


def residuals(fit: Single, ax: Any = None, *, xscale: str | None = None) -> Axes:
    """`y - model` along x, divided by `sigma` if there is one."""
    points = series_of(fit)
    ax = panel(ax)
    scale_x(ax, points.x, xscale)
    marks.draw_residuals(ax, points)
    return ax


def residual_histogram(fit: Single, ax: Any = None, *, bins: Any = None) -> Axes:
    """The residuals, divided by `sigma` if there is one, and the normal curve of the same RMS.

    That curve is centred on zero, so a model that is too high or too low stands out from it.
    """
    scaled, name = series_of(fit).scaled_residuals()
    values = _pooled(scaled)
    values = values[np.isfinite(values)]
    if not values.size:
        raise ValueError(
            "no residual is finite, so there is nothing to count; see the fit's message, "
            "or choose other parameters"
        )
    ax = panel(ax)
    bins = bin_count(values.size) if bins is None else bins
    counts, edges = np.histogram(values, bins)
    widths = np.diff(edges)
    mean = values.mean()
    rms = np.sqrt(np.mean(values**2))
    text = f"mean {mean if abs(mean) > 1e-9 * rms else 0:.2g}"  # not the rounding error of a zero
    ax.stairs(counts, edges, fill=True, color="C0", alpha=0.55, label=text)
    ax.axvline(0, color="0.2", linewidth=0.8)
    if rms > 0 and np.allclose(widths, widths[0], atol=0):
        at = np.linspace(-3.5, 3.5, 200)
        expected = values.size * widths[0] * np.exp(-(at**2) / 2) / (rms * np.sqrt(2 * np.pi))
        ax.plot(at * rms, expected, color="0.2", label=f"normal, RMS {rms:.3g}")
    label(ax, name, "points")
    legend(ax)
    return ax
