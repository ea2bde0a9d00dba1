"""A model's values at given parameters, for any number of fits."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.engine.batch import Batch
from jaxfit.engine.devices import host_device
from jaxfit.engine.launch import call
from jaxfit.engine.plan import MAX_WIDTH, padded
from jaxfit.model.curves import Curve


def evaluate(
    curve: Curve,
    numbers: np.ndarray,
    arrays: Sequence[Any],
    params: np.ndarray,
    n_points: int,
    free: tuple[int, ...] = (),
) -> np.ndarray:
    """`(1 + len(free), fits, points)`: the values, then their derivatives by `free`."""
    count = params.shape[1]
    width = padded(min(n_points, MAX_WIDTH), True, 1) if curve.pointwise else n_points
    lanes = 0 if count == 1 or not curve.traced else max(1, (1 << 16) // width)
    lanes = lanes if curve.pointwise else min(lanes, 64)
    function = functools.partial(_values, curve, free, width)
    out = np.empty((1 + len(free), count, n_points))

    def piece(array: Any, own: bool, fits: Any, left: int) -> np.ndarray:
        """What the model reads for `fits`, from point `left` on. The last point pads it."""
        points = np.minimum(np.arange(width), n_points - 1 - left)
        if own:
            return np.asarray(array[fits])[..., left + points].T.astype(float)
        if curve.pointwise:
            return np.asarray(array[left : left + width])[points]
        return np.asarray(array)

    for first in range(0, count, lanes or 1):
        fits = np.minimum(np.arange(first, first + lanes), count - 1) if lanes else first
        for left in range(0, n_points, width):
            inputs = [piece(a, own, fits, left) for a, own in zip(arrays, curve.own, strict=True)]
            kinds = tuple((a.shape, a.dtype) for a in inputs)
            key = "evaluate", curve, free, width, lanes, kinds, len(params)
            values = call(key, function, host_device(), False, numbers, inputs, params[:, fits])
            values = np.asarray(values).reshape(len(out), -1, width)
            target = out[:, first : first + (lanes or 1), left : left + width]
            target[...] = values[:, : target.shape[1], : target.shape[2]]
    return out


def predictions(batch: Batch, params: np.ndarray, free: tuple[int, ...] = ()) -> np.ndarray:
    """`evaluate` at a batch's own points."""
    return evaluate(batch.curve, batch.numbers, batch.arrays, params, batch.n_points, free)


def weighted_residuals(batch: Batch, params: np.ndarray) -> np.ndarray:
    """`(fits, points)`, with NaN at the points that are left out."""
    with np.errstate(all="ignore"):
        residuals = batch.used_y() - predictions(batch, params)[0]
        return residuals if batch.sigma is None else residuals / batch.sigma


def _values(
    curve: Curve, free: tuple[int, ...], width: int, numbers: Array, arrays: Any, params: Array
) -> Array:
    rows = curve.at(numbers, list(params), free)(arrays)
    return jnp.stack([jnp.broadcast_to(row, (width, *params.shape[1:])).T for row in rows])
