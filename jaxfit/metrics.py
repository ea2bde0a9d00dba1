"""How well predictions match data, for one curve or a batch, as scikit-learn defines it.

Each takes `(y, y_pred, axis=-1)`. Points lie along `axis`, and a NaN or masked point of y is left
out. Concrete arrays are answered in float64; under `jit`, `grad` or `vmap` the caller's precision
is used.

>>> float(rmse([1.0, 2.0], [1.0, 2.0]))
0.0
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfit.inputs.data import layout_of
from jaxfit.inputs.traced import as_floats
from jaxfit.model.inline import is_tracing

__all__ = ["mae", "mse", "r2", "rmse", "rss"]

Axis = int | tuple[int, ...]


def rss(y: Any, y_pred: Any, axis: Axis = -1) -> Any:
    """The residual sum of squares."""
    return score("rss", *_residuals(y, y_pred, axis))


def mse(y: Any, y_pred: Any, axis: Axis = -1) -> Any:
    """The mean squared residual."""
    return score("mse", *_residuals(y, y_pred, axis))


def rmse(y: Any, y_pred: Any, axis: Axis = -1) -> Any:
    """The root of the mean squared residual. Its gradient at a perfect fit is zero."""
    return score("rmse", *_residuals(y, y_pred, axis))


def mae(y: Any, y_pred: Any, axis: Axis = -1) -> Any:
    """The mean absolute residual."""
    return score("mae", *_residuals(y, y_pred, axis))


def r2(y: Any, y_pred: Any, axis: Axis = -1) -> Any:
    """The share of y's variance that is explained. For constant y: 1 if matched exactly, else 0."""
    residuals, used, axes = _residuals(y, y_pred, axis)
    y = as_floats(y, "y")
    xp = y.__array_namespace__()
    with np.errstate(all="ignore"):
        # Measured from one of its own values, constant y has a spread of exactly zero.
        y = xp.where(used, y - xp.where(used, y, -np.inf).max(axes, keepdims=True), 0)
        count = used.sum(axes, keepdims=True)
        total = score("rss", xp.where(used, y - y.sum(axes, keepdims=True) / count, 0), used, axes)
        left = score("rss", residuals, used, axes)
        explained = xp.where(total > 0, 1 - left / xp.where(total > 0, total, 1), left == 0)
    return xp.where((used.sum(axes) < 2) | (left != left), np.nan, explained)[()]


def score(name: str, residuals: Any, used: Any, axes: Axis) -> Any:
    """The metric `name` of NumPy or JAX `residuals`, which are zero where not `used`."""
    xp = jnp if is_tracing() else np
    with np.errstate(all="ignore"):
        total = (xp.abs(residuals) if name == "mae" else residuals * residuals).sum(axes)
        if name == "rss":
            return total
        mean = total / used.sum(axes).astype(total.dtype)
        if name != "rmse":
            return mean
        root = xp.sqrt(xp.where(mean == 0, 1, mean))  # at zero its slope would be infinite
        return xp.where(mean == 0, 0, root)[()]


def _residuals(y: Any, y_pred: Any, axis: Axis) -> tuple[Any, Any, tuple[int, ...]]:
    y, y_pred = as_floats(y, "y"), as_floats(y_pred, "y_pred")
    axes = tuple(each - y.ndim for each in layout_of(y.shape, axis).axes)
    same_points = y_pred.ndim >= -min(axes) and all(y.shape[a] == y_pred.shape[a] for a in axes)
    pairs = zip(y.shape[::-1], y_pred.shape[::-1], strict=False)
    if not same_points or any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(
            f"y has shape {y.shape} and y_pred {y_pred.shape}; they need the same points along "
            f"axis={axis}, and batch axes that broadcast. Flatten a column with .ravel()"
        )
    if all(y.shape[a] == 1 for a in axes) and y.size > 1:
        raise ValueError(
            f"y has shape {y.shape}, so one point along axis={axis}; flatten it, or pass axis=0"
        )
    used = y == y
    with np.errstate(invalid="ignore"):
        return y.__array_namespace__().where(used, y - y_pred, 0), used, axes
