"""One model beside one data set: a single `Fit` or a `Guess`, in the form that pictures need."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxfit.inputs.data import read_data
from jaxfit.inputs.traced import parameter_array
from jaxfit.model.model import ModelLike, as_model
from jaxfit.model.numpy_calls import on_host
from jaxfit.plot.canvas import assignments
from jaxfit.results.curves import Measurements
from jaxfit.results.fit import Fit

_EVEN_POINTS, _DATA_POINTS = 400, 20_000  # of a drawn curve


class Guess:
    """A model with parameters chosen by hand. Pictures take one wherever they take a single fit.

    The arguments are those of `jaxfit.losses.rss`; `params` is a dict or a sequence.
    """

    def __init__(self, model: ModelLike, x: Any, y: Any, params: Any, *, sigma: Any = None) -> None:
        self.model = as_model(model, params)
        values = parameter_array(self.model, params, "params")
        if values.ndim != 1:
            raise ValueError(
                f"params holds {values[..., 0].size} sets of values; make a Guess of each, "
                "and draw them with jaxfit.plot.compare"
            )
        self.params = dict(zip(self.model.names, map(float, values), strict=True))
        self._data = measure(x, y, sigma)

    def data(self) -> Measurements:
        return self._data

    def predict(self, x: Any) -> np.ndarray:
        with on_host():
            values = np.asarray(self.model(x, *map(np.float64, self.params.values())))
        return values if values.ndim else np.full(np.shape(x[0] if type(x) is tuple else x), values)

    def residuals(self) -> np.ndarray:
        x, y = self._data[:2]
        values = self.predict(x)
        if values.size != y.size:
            raise ValueError(
                f"the model gives shape {values.shape} and y has shape {y.shape}; "
                "give one data set, with an x for each y"
            )
        return y - values.reshape(y.shape)


Single = Fit | Guess


def measure(x: Any, y: Any, sigma: Any) -> Measurements:
    """One data set, read as `fit` reads it."""
    read = read_data(x, y, sigma, axis=tuple(range(np.ndim(y))))
    values = np.array(read.read_y(slice(0, 1))[0], float)
    if read.is_complex:
        real, imaginary = np.split(values, 2)
        values = real + 1j * imaginary
    shape = read.layout.points
    return Measurements(
        read.x.pack([np.asarray(each, float) for each in read.x.arrays]),
        values.reshape(shape),
        None if read.sigma is None else np.reshape(read.sigma, shape).astype(float),
        read.x_labels,
        read.y_label,
    )


def predictors(data: Measurements) -> dict[str, np.ndarray]:
    """By label, each predictor in the shape of y; none if x does not place the points."""
    shape, labels = data.y.shape, data.x_labels
    arrays = data.x if isinstance(data.x, tuple) else (data.x,)
    if len(arrays) == 1 and arrays[0].ndim == len(shape) + 1:  # stacked, either way round
        arrays = arrays[0] if arrays[0].shape[1:] == shape else np.moveaxis(arrays[0], -1, 0)
        labels = tuple(f"{labels[0]}[{index}]" for index in range(len(arrays)))
    if len(set(labels)) != len(arrays):
        labels = tuple(f"x{index + 1}" for index in range(len(arrays)))
    try:
        return {name: np.broadcast_to(a, shape) for name, a in zip(labels, arrays, strict=True)}
    except ValueError:
        return {}


def parts(values: np.ndarray) -> dict[str, Callable[[Any], Any]]:
    """The real series within `values`: what to add to a label, and how to extract each."""
    return {", real": np.real, ", imaginary": np.imag} if np.iscomplexobj(values) else {"": np.real}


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


def require_single(subject: Any) -> Single:
    if not isinstance(subject, Fit | Guess):
        raise TypeError(
            f"this picture takes a Fit, not {type(subject).__name__}; for parameters chosen by "
            "hand, pass jaxfit.plot.Guess(model, x, y, params)"
        )
    if isinstance(subject, Fit) and subject.shape:
        raise ValueError(
            f"this picture is of a single fit, and the batch has shape {subject.shape}; "
            "index it first, or use jaxfit.plot.histograms"
        )
    return subject


def series_of(subject: Single) -> Series:
    return series(require_single(subject).data(), subject.residuals())


def series(data: Measurements, residuals: np.ndarray | None = None) -> Series:
    """With several predictors, points are placed at the model's value, or else by their number."""
    y, places = data.y.ravel(), predictors(data)
    residuals = np.full_like(y, np.nan) if residuals is None else np.ravel(residuals)
    if len(places) == 1:
        ((x_label, x),) = places.items()
    elif places and np.isfinite(residuals).any() and not np.iscomplexobj(y):
        x_label, x = f"{data.y_label} of the model", y - residuals
    else:
        x_label, x = "point", np.arange(y.size, dtype=float)
    index = np.flatnonzero(np.isfinite(x.ravel()) & np.isfinite(y))
    index = index[np.argsort(x.ravel()[index], kind="stable")]
    sigma = None if data.sigma is None else data.sigma.ravel()[index]
    return Series(
        x.ravel()[index], y[index], residuals[index], sigma, x_label, data.y_label, index,
        len(places) == 1 and data.y.ndim == 1,
    )  # fmt: skip


def describe(subject: Single) -> str:
    """A label for the model's curve."""
    if isinstance(subject, Guess):
        return assignments(subject.params) if len(subject.params) <= 4 else "guess"
    name = subject.model.label if len(subject.model.label) <= 40 else "fit"
    return name + failure(subject)


def failure(subject: Single) -> str:
    return "" if isinstance(subject, Guess) or subject.success else f" (failed: {subject.status})"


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
    some, own_x = spaced(len(points.x), _DATA_POINTS), subject.data().x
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
    # A model that looks along x, as a convolution does, changes when points are added between.
    size = np.abs(known[np.isfinite(known)])
    slack = 1e-5 * np.ptp(size) + 4 * np.finfo(np.result_type(values, 1.0)).eps * size.max()
    if values.shape != grid.shape or not np.allclose(
        values[np.searchsorted(grid, x)], known, rtol=0, atol=slack, equal_nan=True
    ):
        return at_data
    return Line(grid, values, model_x, slice(None))
