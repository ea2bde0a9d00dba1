"""A fit over two predictors: data, model and residuals side by side."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from jaxfit.plot.canvas import label, literal, panels
from jaxfit.plot.subject import Single, describe, parts, predictors, require_single
from jaxfit.results.curves import Measurements


def is_image(data: Measurements) -> bool:
    if data.y.ndim == 2:
        return min(data.y.shape) > 1
    return len(predictors(data)) == 2


def image(fit: Single, ax: Any = None) -> np.ndarray:
    """Data, model and residuals of a single fit or `Guess`: three panels, or six if complex.

    Points that are not on a grid are drawn as coloured dots. Unused points are left blank.
    """
    data = require_single(fit).data()
    if not is_image(data):
        raise ValueError(
            f"an image needs two predictors or a 2-D y, and y has shape {data.y.shape}; "
            "use jaxfit.plot.curve"
        )
    residuals = np.reshape(fit.residuals(), data.y.shape)
    series = parts(data.y)
    axes = panels(ax, len(series), 3, (11, 3.1 * len(series)))
    (x_label, across), (y_label, up) = _places(data).items()
    for row, (suffix, part) in zip(axes.reshape(-1, 3), series.items(), strict=True):
        y, miss = part(data.y), part(residuals)
        both = np.ma.masked_invalid([y, y - miss]).compressed()
        shared = Normalize(both.min(), both.max()) if both.size else Normalize(0, 1)
        reach = np.abs(miss[np.isfinite(miss)]).max(initial=0) or 1
        contents = (
            ("data" + suffix, y, shared, "viridis"),
            (describe(fit), y - miss, shared, "viridis"),
            ("residual", miss, Normalize(-reach, reach), "RdBu_r"),
        )
        for each, (title, values, norm, colors) in zip(row, contents, strict=True):
            drawn = _paint(each, across, up, values, norm=norm, cmap=colors)
            each.figure.colorbar(drawn, ax=each, label=literal(data.y_label))
            each.set_title(literal(title), fontsize="medium")
            each.set_facecolor("0.85")
            label(each, x_label, y_label)
    return axes


def _places(data: Measurements) -> dict[str, np.ndarray]:
    """The horizontal and the vertical coordinate of each point."""
    places = predictors(data)
    has_gaps = not all(np.isfinite(each).all() for each in places.values())
    if len(places) == 2 and not (data.y.ndim == 2 and has_gaps):
        return places
    indices = np.indices(data.y.shape)
    return {"column": indices[1], "row": indices[0]}


def _paint(ax: Axes, x: np.ndarray, y: np.ndarray, values: np.ndarray, **style: Any) -> Any:
    """A mesh if the points lie on a grid, either way round, and otherwise dots."""
    if values.ndim == 2 and min(values.shape) > 1:
        for across, up, grid in ((x, y, values), (x.T, y.T, values.T)):
            if (across == across[:1]).all() and (up == up[:, :1]).all():
                columns, rows = np.argsort(across[0]), np.argsort(up[:, 0])
                ordered = grid[np.ix_(rows, columns)]
                return ax.pcolormesh(
                    across[0, columns], up[rows, 0], ordered, rasterized=True, **style
                )
    size = np.clip(20_000 / values.size, 1, 40)
    return ax.scatter(x, y, size, values, linewidths=0, rasterized=True, **style)
