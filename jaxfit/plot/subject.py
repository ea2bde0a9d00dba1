"""One model beside one data set: a single `Fit` or a `Guess`, in the form that pictures need."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfit.inputs.data import read_data
from jaxfit.inputs.traced import parameter_array
from jaxfit.model.model import ModelLike, as_model
from jaxfit.model.numpy_calls import on_host
from jaxfit.plot.canvas import assignments
from jaxfit.results.curves import Measurements
from jaxfit.results.fit import Fit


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
        if values.ndim:
            return values
        return np.full(np.shape(x[0] if type(x) is tuple else x), values)  # a constant model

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


def describe(subject: Single) -> str:
    """A label for the model's curve."""
    if isinstance(subject, Guess):
        return assignments(subject.params) if len(subject.params) <= 4 else "guess"
    name = subject.model.label if len(subject.model.label) <= 40 else "fit"
    return name + failure(subject)


def failure(subject: Single) -> str:
    return "" if isinstance(subject, Guess) or subject.success else f" (failed: {subject.status})"
