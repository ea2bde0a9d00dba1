"""`fit`: model and data -> problem -> engine -> result."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxfit.driver import solve_problem
from jaxfit.engine.batch import Settings
from jaxfit.engine.resident import DeviceRows
from jaxfit.inputs.data import Data, read_data
from jaxfit.inputs.faults import check_call, raise_fault
from jaxfit.inputs.options import read_loss, read_settings
from jaxfit.inputs.parameters import read_parameters
from jaxfit.inputs.problem import Problem
from jaxfit.model.model import ModelLike, as_model
from jaxfit.results.fit import Fit
from jaxfit.results.report import count_statuses
from jaxfit.status import FitWarning, Status


def fit(
    model: ModelLike,
    x: Any,
    y: Any,
    p0: Any = None,
    *,
    sigma: Any = None,
    absolute_sigma: bool = False,
    where: Any = None,
    axis: int | tuple[int, ...] = -1,
    bounds: Any = None,
    fixed: Mapping[str, Any] | None = None,
    tied: Mapping[str, str] | None = None,
    shared: Sequence[str] = (),
    loss: str = "squared",
    scale: Any = None,
    method: Any = "auto",
    starts: int | None = None,
    dtype: Any = "float64",
    tol: float | None = None,
    max_steps: int | None = None,
    device: Any = None,
    progress: bool | None = None,
) -> Fit:
    """Fit a model to one curve, or to every curve of an array.

    Args:
        model: a function `f(x, a, b, ...)`, a formula, or a `Model`.
        x: shared by all fits, or of y's shape. A tuple holds several predictors.
        y: points lie along `axis`, and every other axis is the batch. NaN marks a missing point.
        p0: starts, as a dict by name or an array `(..., n_params)`. Missing ones are searched for.
        sigma: the standard deviation of each point.
        absolute_sigma: whether `sigma` fixes the size of the errors, and not only the weights.
        where: True for the points to use.
        axis: the axis of y that holds points, or a tuple of axes for images.
        bounds: `{"tau": (0, None)}`, or `(lower, upper)` as in scipy.
        fixed: parameters to hold, such as `{"c": 0.0}`.
        tied: parameters given by formulas of the others, such as `{"w2": "2*w1"}`.
        shared: parameters that take one value across the whole batch.
        loss: "squared", "absolute", "huber", "soft_l1", "cauchy" or "poisson".
        scale: the residual at which a robust loss starts to discount; estimated by default.
        method: "auto", "lm", "bfgs", "lbfgs", "adam" or an optax optimizer.
        starts: how many searched starts to try as well; the best result is kept.
        dtype: "float64" or "float32", the precision of the answer.
        tol: how far from the optimum a fit may stop, in its own standard errors. By default a
            single fit is polished to rounding, and a batch is within 1e-3.
        max_steps: the most steps from one start; 5,000 by default.
        device: "cpu", "gpu", a JAX device or a list. By default large jobs use every accelerator.
        progress: whether to show a bar; by default only for long work in a terminal or notebook.

    Each value in `p0`, `bounds`, `fixed` and `scale` is a number, or one number for each fit.

    Raises:
        ValueError, TypeError: for a fault of the call, or of the data of a single fit. In a batch
            a fault of the data is that fit's status, and the call gives one `FitWarning`.

    >>> fit("a*x + b", [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9]).popt.round(2)
    array([1.96, 1.06])
    """
    return fit_data(
        model, read_data(x, y, sigma, where, axis), p0, absolute_sigma=absolute_sigma,
        bounds=bounds, fixed=fixed, tied=tied, shared=shared, loss=loss, scale=scale, method=method,
        starts=starts, dtype=dtype, tol=tol, max_steps=max_steps, device=device, progress=progress,
    )  # fmt: skip


def fit_data(
    model: ModelLike,
    data: Data,
    p0: Any = None,
    *,
    progress: bool | None = None,
    warn: bool = True,
    **options: Any,
) -> Fit:
    """`fit` on data that have been read already; `options` are its other keywords."""
    problem, settings = pose(model, data, p0, **options)
    check_call(problem, settings)
    solution = solve_problem(problem, settings, progress)
    if solution.status.any():
        if not data.layout.batch and solution.status[0] >= Status.NOT_FINITE:
            raise_fault(problem, Status(int(solution.status[0])))
        if warn:
            warnings.warn(failure_warning(solution.status, bool(data.layout.batch)), stacklevel=3)
    return Fit(problem, settings, solution)


def pose(
    model: ModelLike,
    data: Data,
    p0: Any = None,
    *,
    absolute_sigma: bool = False,
    bounds: Any = None,
    fixed: Any = None,
    tied: Any = None,
    shared: Any = (),
    loss: str = "squared",
    scale: Any = None,
    **options: Any,
) -> tuple[Problem, Settings]:
    """Check a call, and split it into what is to be solved and how."""
    model, batch = as_model(model, p0, fixed), data.layout.batch
    parameters = read_parameters(model, batch, p0, bounds, fixed, tied, shared)
    problem = Problem(model, data, parameters, *read_loss(loss, scale, data), bool(absolute_sigma))
    size = math.prod(data.layout.shape) if data.lengths is None else int(data.lengths.sum())
    # A small global fit is one problem, and is polished like a single fit.
    single = data.n_fits == 1 or (parameters.n_shared > 0 and size < 20_000)
    if isinstance(data.y, DeviceRows) and options.get("device") is None:
        options["device"] = sorted(data.y.array.devices(), key=lambda device: device.id)
    return problem, read_settings(data.n_fits, size, single, **options)


def failure_warning(status: np.ndarray, is_batch: bool = True) -> FitWarning:
    if not is_batch:
        ending = Status(int(status[0]))
        return FitWarning(f"The fit did not succeed ({ending}). {ending.message}")
    failed = status[status != Status.CONVERGED]
    return FitWarning(
        f"{len(failed):,} of {status.size:,} fits did not succeed: {count_statuses(failed)}. "
        "See the result's status and message."
    )
