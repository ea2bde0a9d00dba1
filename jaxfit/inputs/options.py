"""The options of a fit that are not arrays."""

import numbers
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxfit.engine.batch import LM_METHODS, Settings
from jaxfit.engine.devices import choose_devices
from jaxfit.inputs.data import Data
from jaxfit.inputs.parameters import per_fit
from jaxfit.solvers.objectives import OBJECTIVES, SHAPES

METHODS = (*LM_METHODS, "bfgs", "lbfgs", "adam")
MAX_STARTS = 100_000


def read_settings(
    n_fits: int,
    n_values: int,
    single: bool,
    *,
    method: Any = "auto",
    starts: Any = None,
    dtype: Any = "float64",
    tol: Any = None,
    max_steps: Any = None,
    device: Any = None,
) -> Settings:
    """`n_values` is the size of the job, which decides whether an accelerator is worth using."""
    if not (hasattr(method, "init") and hasattr(method, "update")):
        method = _one_of(method, "method", METHODS, ", or an optax optimizer")
    single_precision = (
        dtype != "float64"
        and _one_of(_dtype_name(dtype), "dtype", ("float64", "float32")) == "float32"
    )
    by_gradient = method not in LM_METHODS
    if tol is None:
        tol = (
            1e-2 if single_precision and not single else 0.0 if single and not by_gradient else 1e-3
        )
    elif not isinstance(tol, numbers.Real) or not 0 <= float(tol) < np.inf:
        raise ValueError(f"tol is a distance in standard errors, such as 1e-3, not {tol!r}")
    return Settings(
        float(tol),
        5000 if max_steps is None else _count(max_steps, "max_steps", 2**24),
        choose_devices(device, n_values),
        single_precision,
        method,
        0 if starts is None else _count(starts, "starts", MAX_STARTS),
        n_fits,
    )


def read_loss(loss: Any, scale: Any, data: Data) -> tuple[str, Any]:
    loss = _one_of(loss, "loss", OBJECTIVES)
    if loss == "poisson" and (data.sigma is not None or data.is_complex):
        raise ValueError(
            "loss='poisson' takes real counts, whose variance it knows; leave sigma out"
        )
    if scale is not None:
        if loss not in SHAPES or loss == "absolute":
            raise ValueError(
                f"scale is for the losses huber, soft_l1 and cauchy, not {loss}; leave it out"
            )
        scale = per_fit(scale, "scale", data.layout.batch, copy=True)
        if not np.all((scale > 0) & (scale < np.inf)):
            raise ValueError("scale must be positive: it is the residual at which outliers begin")
    return loss, scale


def _dtype_name(dtype: Any) -> Any:
    try:
        return jax.numpy.dtype(dtype).name
    except TypeError:
        return dtype


def _one_of(value: Any, argument: str, choices: Collection[str], other: str = "") -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(choices)}{other}; got {value!r}")
    return value.lower()


def _count(value: Any, argument: str, limit: int) -> int:
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) <= limit:
        raise ValueError(f"{argument} must be a whole number from 0 to {limit:,}, not {value!r}")
    return int(value)
