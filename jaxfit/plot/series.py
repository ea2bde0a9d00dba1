"""A data set and its model along one horizontal axis: the points, and the line through them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxfit.plot.subject import Single, predictors, require_single
from jaxfit.results.curves import Measurements

_EVEN_POINTS = 400  # of a drawn curve, besides those at the data's x
_DATA_POINTS = 20_000  # the most of those


@dataclass
class Series:
    """The points that have a place, flat and in order along the horizontal axis."""

    x: np.ndarray
    y: np.ndarray
    residuals: np.ndarray
    sigma: np.ndarray | None
    x_label: str
    y_label: str
    index: np.ndarray  # of each point in the flat data
    along_x: bool  # whether the horizontal axis is the model's only predictor

    @property
    def model(self) -> np.ndarray:
        return self.y - self.residuals

    def scaled_residuals(self) -> tuple[np.ndarray, str]:
        if self.sigma is None:
            return self.residuals, "residual"
        with np.errstate(all="ignore"):
            return self.residuals / self.sigma, "residual / \N{GREEK SMALL LETTER SIGMA}"


def series_of(subject: Single) -> Series:
    return series(require_single(subject).data(), subject.residuals())


def series(data: Measurements, residuals: np.ndarray | None = None) -> Series:
    """With several predictors, points are placed at the model's value, or else by their number."""
    y = data.y.ravel()
    places = predictors(data)
    residuals = np.full_like(y, np.nan) if residuals is None else np.ravel(residuals)
    if len(places) == 1:
        ((x_label, x),) = places.items()
    elif places and np.isfinite(residuals).any() and not np.iscomplexobj(y):
        x_label, x = f"{data.y_label} of the model", y - residuals
    else:
        x_label, x = "point", np.arange(y.size, dtype=float)
    x = x.ravel()
    index = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    index = index[np.argsort(x[index], kind="stable")]
    sigma = None if data.sigma is None else data.sigma.ravel()[index]
    along_x = len(places) == 1 and data.y.ndim == 1
    return Series(
        x[index], y[index], residuals[index], sigma, x_label, data.y_label, index, along_x
    )


def spaced(count: int, most: int) -> np.ndarray:
    """At most `most` positions out of `count`, evenly spread and with both ends."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


@dataclass
class Line:
    """The model, ready to draw."""

    x: np.ndarray
    y: np.ndarray
    model_x: Any  # what to give the model for these points
    index: np.ndarray | slice  # where they are in its flat output

    def take(self, output: Any) -> np.ndarray:
        return np.ravel(output)[self.index]


def line_of(subject: Single, points: Series) -> Line:
    """The model on a fine grid, if it is the same curve there; otherwise at the data's own x."""
    own_x = subject.data().x
    some = spaced(len(points.x), _DATA_POINTS)
    x, known = points.x[some], points.model[some]
    at_data = Line(x, known, own_x, points.index[some])
    if not points.along_x or not np.isfinite(known).any():
        return at_data
    grids = [x, np.linspace(x[0], x[-1], _EVEN_POINTS)]
    if x[-1] > 0 and x[0] >= 0:  # so that the curve is smooth on a logarithmic axis too
        grids.append(np.geomspace(x[x > 0][0], x[-1], _EVEN_POINTS))
    grid = np.unique(np.concatenate(grids))
    model_x = (grid,) if isinstance(own_x, tuple) else grid
    try:
        values = np.asarray(subject.predict(model_x))
    except Exception:  # a model that holds arrays of the data's length can fail in any way
        return at_data
    if values.shape != grid.shape:
        return at_data
    # A model that looks along x, as a convolution does, changes when points are added between.
    size = np.abs(known[np.isfinite(known)])
    slack = 1e-5 * np.ptp(size) + 4 * np.finfo(np.result_type(values, 1.0)).eps * size.max()
    again = values[np.searchsorted(grid, x)]
    if not np.allclose(again, known, rtol=0, atol=slack, equal_nan=True):
        return at_data
    return Line(grid, values, model_x, slice(None))
