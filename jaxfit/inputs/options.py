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
    if dtype != "float64":
        dtype = _one_of(_dtype_name(dtype), "dtype", ("float64", "float32"))
    single_precision = dtype != "float64"
    if tol is None:
        tol = _default_tol(single, single_precision, method)
    elif not isinstance(tol, numbers.Real) or not 0 <= float(tol) < np.inf:
        raise ValueError(f"tol is a distance in standard errors, such as 1e-3, not {tol!r}")
    return Settings(
        tol=float(tol),
        max_steps=5000 if max_steps is None else _count(max_steps, "max_steps", 2**24),
        devices=choose_devices(device, n_values),
        single_precision=single_precision,
        method=method,
        starts=0 if starts is None else _count(starts, "starts", MAX_STARTS),
        n_fits=n_fits,
    )


def _default_tol(single: bool, single_precision: bool, method: Any) -> float:
    """In standard errors. A single fit by Levenberg-Marquardt can afford to go to rounding."""
    if single:
        return 0.0 if method in LM_METHODS else 1e-3
    return 1e-2 if single_precision else 1e-3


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
