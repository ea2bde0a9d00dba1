"""scipy's arguments, checked as scipy checks them."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfit.model.model import Model

Function = Callable[..., Any]
UNBOUNDED = (-np.inf, np.inf)
_TOL = 1e-7  # standard errors: far closer than scipy comes, and a few steps short of rounding
_TOLERANCES = {"ftol", "xtol", "gtol", "maxfev"}
_LEASTSQ = _TOLERANCES | {"col_deriv", "epsfcn", "factor", "diag"}
_LEAST_SQUARES = _TOLERANCES | {
    "max_nfev", "loss", "f_scale", "x_scale", "diff_step", "tr_solver", "tr_options",
    "jac_sparsity", "verbose", "callback", "workers",
}  # fmt: skip
_KEYWORDS = {"lm": _LEASTSQ, "trf": _LEAST_SQUARES, "dogbox": _LEAST_SQUARES}
_LOSSES = ("linear", "soft_l1", "huber", "cauchy", "arctan")


def read_start(f: Function, p0: Any, bounds: Any) -> tuple[np.ndarray, Any]:
    """The start, and `(lower, upper)` or None if nothing is bounded."""
    if not callable(f):
        raise TypeError(f"f must be callable, not {type(f).__name__}; for a formula use jaxfit.fit")
    start = np.ones(_count_parameters(f)) if p0 is None else np.array(p0, float).ravel()
    if not start.size:
        raise ValueError("p0 is empty; give one value for each parameter")
    if bounds is UNBOUNDED:
        return start, None
    sides = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    if len(sides) != 2 or any(np.shape(side) not in ((), (1,), start.shape) for side in sides):
        raise ValueError(
            f"bounds must be (lower, upper), each one number or one for each of the {start.size} "
            "parameters"
        )
    lower, upper = (np.full(start.shape, side, float) for side in sides)
    if not (lower < upper).all():
        raise ValueError(
            "each lower bound must be strictly less than its upper bound, with inf for no limit; "
            "to hold a parameter, use jaxfit.fit with fixed="
        )
    below, above = lower > -np.inf, upper < np.inf
    if p0 is None:
        with np.errstate(invalid="ignore"):
            inside = [(lower + upper) / 2, lower + 1, upper - 1]
        start = np.select([below & above, below, above], inside, start)
    elif (outside := (start < lower) | (start > upper)).any():
        index = outside.argmax()
        raise ValueError(
            f"the initial guess is outside of the bounds: p0[{index}] = {start[index]:g} must lie "
            f"between {lower[index]:g} and {upper[index]:g}"
        )
    return start, (lower, upper) if below.any() or above.any() else None


def _count_parameters(f: Function) -> int:
    """Every positional argument after x counts, whether or not it has a default."""
    if inspect.isfunction(f) and not vars(f):  # no decorator has replaced its signature
        count = f.__code__.co_argcount - 1
    elif isinstance(f, Model):
        count = len(f.names)
    else:
        kinds = [each.kind for each in inspect.signature(f).parameters.values()]
        count = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) - 1
    if count < 1:
        raise ValueError("Unable to determine number of fit parameters from f; give p0")
    return count


def read_options(
    method: str | None, bounds: Any, jac: Any, keywords: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """scipy's method, and the keywords for `fit`.

    Two of them are for the caller instead: `ftol`, and `rho`, a loss that the engine lacks together
    with its scale.
    """
    if method is None:
        method = "lm" if bounds is None else "trf"
    if method not in _KEYWORDS:
        raise ValueError(f"method must be 'lm', 'trf' or 'dogbox', not {method!r}")
    if method == "lm" and bounds is not None:
        raise ValueError("method 'lm' only works without bounds; use 'trf' or 'dogbox'")
    if not (jac is None or callable(jac) or jac in ("2-point", "3-point", "cs")):
        raise ValueError(f"jac must be a function, '2-point', '3-point' or 'cs', not {jac!r}")
    options: dict[str, Any] = {"bounds": bounds, "tol": _TOL}
    if not keywords:
        return method, options

    if "args" in keywords:
        raise ValueError("'args' is not supported; bind extra arguments with functools.partial")
    for name in keywords.keys() - _KEYWORDS[method]:
        remedy = "use method='trf'" if name in _LEAST_SQUARES else "leave it out"
        raise TypeError(f"unexpected keyword argument {name!r} for method {method!r}; {remedy}")
    if keywords.get("callback") is not None:
        raise ValueError("a compiled solver cannot call callback; see jaxfit.fit(...).path()")
    if keywords.get("ftol") is not None:
        options["ftol"] = keywords["ftol"]
    limit = keywords.get("max_nfev", keywords.get("maxfev"))
    if limit is not None and (limit or method != "lm"):  # to leastsq, 0 means its default
        if not limit >= 1:
            raise ValueError(f"maxfev or max_nfev must be a positive number, not {limit!r}")
        options["max_steps"] = int(min(limit, 2**24)) - 1  # the start takes one evaluation

    loss, scale = keywords.get("loss", "linear"), keywords.get("f_scale", 1.0)
    if not callable(loss) and loss not in _LOSSES:
        raise ValueError(f"loss must be a function or one of {', '.join(_LOSSES)}, not {loss!r}")
    if loss != "linear" and not 0 < scale < np.inf:
        raise ValueError(f"f_scale must be positive: it is where outliers begin; got {scale!r}")
    if callable(loss) or loss == "arctan":
        options["rho"] = loss if callable(loss) else _arctan, float(scale)
    elif loss != "linear":
        options |= {"loss": loss, "scale": scale}
    return method, options


def _arctan(squares: Any) -> tuple[Any]:
    return (np.arctan(squares),)


def read_points(
    xdata: Any, ydata: Any, sigma: Any, check_finite: bool | None, nan_policy: str | None
) -> tuple[np.ndarray | None, np.ndarray, Any]:
    """x, y and sigma, less any omitted points. x is None if `xdata` is no array of numbers."""
    if nan_policy not in (None, "raise", "omit"):
        raise ValueError(f"nan_policy must be None, 'raise' or 'omit', not {nan_policy!r}")
    if np.iscomplexobj(ydata):
        raise TypeError("ydata is complex, and its imaginary part would be lost; use jaxfit.fit")
    x, y = _as_array(xdata), np.asarray(ydata, float)
    if not y.size:
        raise ValueError("ydata must not be empty")
    if _is_finite(y) and (x is None or _is_finite(x)):
        return x, y, sigma

    strict = nan_policy is None if check_finite is None else check_finite
    if nan_policy == "omit" and not strict:
        if y.ndim != 1 or (x is not None and x.shape[-1:] != y.shape):
            raise ValueError("nan_policy='omit' needs flat ydata, and points last in xdata")
        if x is None:  # only the model can read it, so the points stay and lose their weight
            sigma = read_sigma(1.0 if sigma is None else sigma, y.size)
            if sigma.ndim == 2:
                raise ValueError("nan_policy='omit' with a 2-D sigma needs xdata to be an array")
            y, sigma = np.where(np.isnan(y), 0, y), np.where(np.isnan(y), np.inf, sigma)
        else:
            keep = ~(np.isnan(y) | np.isnan(x).reshape(-1, y.size).any(0))
            if not keep.any():
                raise ValueError("every point holds a NaN, so nothing is left to fit")
            if np.shape(sigma) in (y.shape, y.shape * 2):
                sigma = np.asarray(sigma)[np.ix_(*[keep] * np.ndim(sigma))]
            elif np.size(sigma) > 1:
                read_sigma(sigma, y.size)  # it must not pass for that of the shortened data
            x, y = x[..., keep], y[keep]
    bad_x = x is not None and (
        not np.isfinite(x).all() if strict else nan_policy == "raise" and np.isnan(x).any()
    )
    if bad_x or not np.isfinite(y).all():
        raise ValueError(
            f"{'xdata' if bad_x else 'ydata'} must not contain infs or NaNs; remove those points, "
            "or have NaN left out with nan_policy='omit'"
        )
    return x, y, sigma


def _is_finite(values: np.ndarray) -> bool:
    return np.count_nonzero(np.isfinite(values)) == values.size  # half the time of .all()


def _as_array(xdata: Any) -> np.ndarray | None:
    if isinstance(xdata, np.ndarray | list | tuple | range):
        return np.asarray(xdata, float)
    # A Series, a JAX array and their like. A table has no dtype, and is read by column name.
    if getattr(getattr(xdata, "dtype", None), "kind", "O") in "iuf" and np.ndim(xdata):
        return np.asarray(xdata, float)
    return None


def read_sigma(sigma: Any, size: int) -> Any:
    """None, a deviation for each point, or for a covariance C = L L' the whitening matrix L^-1."""
    if sigma is None:
        return None
    sigma = np.asarray(sigma, float)
    if sigma.shape == (size,):
        return sigma
    if sigma.size == 1:
        return np.full(size, sigma.item())
    if sigma.shape != (size, size):
        raise ValueError(
            f"sigma has incorrect shape {sigma.shape}: it must be one number, {size} standard "
            f"deviations, or a covariance matrix of shape {size, size}"
        )
    from scipy.linalg import LinAlgError, cholesky, solve_triangular

    try:
        return solve_triangular(cholesky(sigma, lower=True), np.eye(size), lower=True)
    except LinAlgError:
        raise ValueError("a 2-D sigma is a covariance, and must be positive definite") from None
