"""The error of a model at given parameters, for one set of them or a batch.

Each takes `(model, x, y, params)`, and `sigma`, `where` and `axis` as `fit` does. `params` is a
dict or an array `(..., n_params)`; its batch axes broadcast against those of y. Concrete arrays
are answered in float64 by compiled code. Under `jit`, `grad` or `vmap` the losses trace in the
caller's precision, so they feed optax or `jax.scipy.optimize.minimize` directly.

>>> float(rss("a*x + b", [0, 1, 2], [1, 3, 6], {"a": 2, "b": 1}))
1.0
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxfit.engine.batch import Selection, Settings
from jaxfit.engine.evaluate import weighted_residuals
from jaxfit.engine.workers import each_block, split
from jaxfit.fitting import pose
from jaxfit.inputs.data import Data, read_data
from jaxfit.inputs.traced import OneFit, joint_batch, map_fits, parameter_array
from jaxfit.metrics import Axis, score
from jaxfit.model import inline
from jaxfit.model.model import Model, ModelLike, as_model

__all__ = ["mae", "mse", "rmse", "rss"]


def _named(name: str, doc: str) -> Callable[..., Any]:
    def loss(
        model: ModelLike,
        x: Any,
        y: Any,
        params: Any,
        *,
        sigma: Any = None,
        where: Any = None,
        axis: Axis = -1,
    ) -> Any:
        return _loss(name, model, x, y, params, sigma, where, axis)

    loss.__name__, loss.__qualname__, loss.__doc__ = name, name, doc
    return loss


rss = _named("rss", "The residual sum of squares.")
mse = _named("mse", "The mean squared residual.")
rmse = _named("rmse", "The root mean squared residual. Its gradient at a perfect fit is zero.")
mae = _named("mae", "The mean absolute residual.")


def _loss(
    name: str, model: ModelLike, x: Any, y: Any, params: Any, sigma: Any, where: Any, axis: Axis
) -> Any:
    model = as_model(model, params)
    if not inline.is_tracing():
        return _concrete(name, model, read_data(x, y, sigma, where, axis), params)

    def one(data: OneFit, columns: Array) -> Array:
        curve, arrays = inline.inline_curve(model.function, data.x, data.shape, columns[0])
        values = jax.numpy.where(data.used, inline.values(curve, arrays, columns[0]), 0)
        return score(name, (data.y - values) * data.weight, data.used, -1)

    columns = parameter_array(model, params, "params")[..., None, :]
    return map_fits(one, x, y, sigma, where, axis, columns)


def _concrete(name: str, model: Model, data: Data, params: Any) -> Any:
    params = parameter_array(model, params, "params")
    shape = joint_batch(data.layout.batch, params.shape[:-1])
    count = math.prod(shape)
    table = np.broadcast_to(params, (*shape, len(model.names))).reshape(count, -1).T
    curves = np.broadcast_to(np.arange(data.n_fits).reshape(data.layout.batch), shape).reshape(-1)
    problem, settings = pose(model, data, table[:, 0] if count else None)
    result = np.empty(count)

    def work(block: Selection, _: Settings) -> None:
        batch = problem.batch(curves[block] if data.layout.batch else slice(0, 1))
        used = ~np.isnan(batch.used_y())
        if batch.sigma is not None and (used & ~(batch.sigma > 0)).any():
            raise ValueError(
                "sigma must be positive at every point that is used; correct it, or use where="
            )
        residuals = np.where(used, weighted_residuals(batch, table[:, block]), 0)
        result[block] = score(name, residuals, used, -1)

    each_block(work, split(count, math.prod(data.layout.points)), settings._replace(n_fits=count))
    return result.reshape(shape)[()]
