"""`curve_fit`: scipy's signature, results and exceptions on this engine."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxfit.adapters.scipy_like import repeats
from jaxfit.adapters.scipy_like.arguments import (
    UNBOUNDED,
    Function,
    read_options,
    read_points,
    read_sigma,
    read_start,
)
from jaxfit.adapters.scipy_like.call import (
    Call,
    converged,
    converged_on_series,
    infodict,
    model_values,
)
from jaxfit.status import Status


def curve_fit(
    f: Function,
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = UNBOUNDED,
    method: str | None = None,
    jac: Any = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """A replacement for `scipy.optimize.curve_fit`. Returns `(popt, pcov)`.

    Args:
        f: the model, `f(xdata, a, b, ...)`.
        xdata: a list, tuple or array reaches `f` as one float array; it may be any other object.
        ydata: the measurements of one curve. For many curves at once, use `jaxfit.fit`.
        p0: the start, whose length is the number of parameters. By default ones, or a point inside
            the bounds; if the fit fails from there, a start is searched for.
        sigma: one standard deviation, one for each point, or the covariance matrix of `ydata`.
        absolute_sigma: whether `sigma` fixes the size of `pcov`, and not only the weights.
        check_finite: whether to refuse NaN and infinity; the default unless `nan_policy` is given.
        bounds: `(lower, upper)`, each a number or one for each parameter, or a `Bounds`.
        method: "lm", "trf" or "dogbox". It decides which keywords are valid; the solver is one.
        jac: accepted and not called, since the derivatives of `f` are computed.
        full_output: whether to return `infodict`, `mesg` and `ier` as well.
        nan_policy: "raise", or "omit" to leave out the points that hold NaN.
        kwargs: those of `leastsq` or `least_squares`. `maxfev`, `max_nfev`, `loss` and `f_scale`
            take effect; tolerances and scalings are not needed.

    Raises:
        RuntimeError: if the fit does not converge.
        ValueError, TypeError: for a fault of the call.

    Warns:
        scipy.optimize.OptimizeWarning: if the data do not determine `pcov`, which is then infinite.

    >>> popt, pcov = curve_fit(lambda x, a, b: a * x + b, [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9])
    >>> popt.round(2)
    array([1.96, 1.06])
    """
    start, bounds = read_start(f, p0, bounds)
    method, options = read_options(method, bounds, jac, kwargs)
    x, y, sigma = read_points(xdata, ydata, sigma, check_finite, nan_policy)
    if y.size == 1:  # scipy broadcasts it, which lets `f` return residuals
        y = np.full(np.size(model_values(f, xdata if x is None else x, start)), y.item())
    if method == "lm" and y.size < len(start):
        raise TypeError(
            f"the number of parameters, {len(start)}, must not exceed the number of data points, "
            f"{y.size}; add points, or use method='trf'"
        )
    options["absolute_sigma"] = bool(absolute_sigma)
    call, pattern = (
        Call(f, x, y, read_sigma(sigma, y.size), start, p0 is None, method, options),
        None,
    )
    unchecked = check_finite is not None or nan_policy is not None
    if x is None or (unchecked and x.ndim and y.size > 1 and not np.isfinite(x).all()):
        # The engine would leave out points for a NaN that the model may never look at.
        call = call.on_object(xdata if x is None else x)
    elif type(xdata) in (np.ndarray, list, tuple) and not full_output:
        pattern = repeats.pattern_for(call)
    if pattern and (solution := repeats.repeat(pattern, call)):
        return solution.params[:, 0].copy(), solution.covariance()[0]

    if x is None or isinstance(xdata, np.ndarray | list | tuple | range | jax.Array):
        fit = converged(call)
    else:
        call, fit = converged_on_series(call, xdata if x.shape == np.shape(xdata) else x)
    if pattern == []:
        repeats.remember(pattern, call, fit)
    popt, pcov = fit._solution.params[:, 0].copy(), fit._solution.covariance()[0]
    if not np.isfinite(pcov).all() or (y.size <= len(popt) and not absolute_sigma):
        from scipy.optimize import OptimizeWarning

        pcov.fill(np.inf)
        warnings.warn(
            "Covariance of the parameters could not be estimated: the data do not determine them "
            "all. Try another p0, remove a parameter, or add points.",
            OptimizeWarning,
            stacklevel=2,
        )
    if full_output:
        return popt, pcov, infodict(call, fit), Status.CONVERGED.message, 1
    return popt, pcov
