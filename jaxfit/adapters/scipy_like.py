"""`curve_fit`: scipy's signature, results and exceptions on this engine."""

import contextlib
import functools
import inspect
import itertools
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.engine.evaluate import predictions
from jaxfit.fitting import fit_data
from jaxfit.inputs.data import read_data
from jaxfit.model.model import Model
from jaxfit.model.numpy_calls import on_host
from jaxfit.model.trace import OutputError
from jaxfit.results.fit import Fit
from jaxfit.status import Status

Function = Callable[..., Any]
_KINK_RESTARTS = 20
_UNBOUNDED = (-np.inf, np.inf)
_FTOL = 1.49012e-8  # scipy's default
_TOLERANCES = {"ftol", "xtol", "gtol", "maxfev"}
_LEASTSQ = _TOLERANCES | {"col_deriv", "epsfcn", "factor", "diag"}
_LEAST_SQUARES = _TOLERANCES | {
    "max_nfev", "loss", "f_scale", "x_scale", "diff_step", "tr_solver", "tr_options",
    "jac_sparsity", "verbose", "callback", "workers",
}  # fmt: skip
_KEYWORDS = {"lm": _LEASTSQ, "trf": _LEAST_SQUARES, "dogbox": _LEAST_SQUARES}
_LOSSES = ("linear", "soft_l1", "huber", "cauchy", "arctan")


def curve_fit(
    f: Function,
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = _UNBOUNDED,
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
    start, bounds = _read_start(f, p0, bounds)
    method, options = _read_options(method, bounds, jac, kwargs)
    x, y, sigma = _read_points(xdata, ydata, sigma, check_finite, nan_policy)
    if y.size == 1:  # scipy broadcasts it, which lets `f` return residuals
        y = np.full(np.size(_values(f, xdata if x is None else x, start)), y.item())
    if method == "lm" and y.size < len(start):
        raise TypeError(
            f"the number of parameters, {len(start)}, must not exceed the number of data points, "
            f"{y.size}; add points, or use method='trf'"
        )
    call = _Call(f, x, y, _read_sigma(sigma, y.size), start, p0 is None, method, options)
    options["absolute_sigma"] = absolute_sigma

    if x is None or (x.ndim and y.size > 1 and not np.isfinite(x).all()):
        # The engine would leave out points for a NaN that the model may never look at.
        call = call.on_object(xdata if x is None else x)
    if x is None or isinstance(xdata, np.ndarray | list | tuple | range | jax.Array):
        fit = _converged(call)
    else:
        call, fit = _converged_on_series(call, xdata if x.shape == np.shape(xdata) else x)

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
        return popt, pcov, _details(call, fit), Status.CONVERGED.message, 1
    return popt, pcov


def _read_start(f: Function, p0: Any, bounds: Any) -> tuple[np.ndarray, Any]:
    """The start, and `(lower, upper)` or None if nothing is bounded."""
    if not callable(f):
        raise TypeError(f"f must be callable, not {type(f).__name__}; for a formula use jaxfit.fit")
    start = np.ones(_count_parameters(f)) if p0 is None else np.array(p0, float).ravel()
    if not start.size:
        raise ValueError("p0 is empty; give one value for each parameter")
    if bounds is _UNBOUNDED:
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


def _read_options(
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
    options: dict[str, Any] = {"bounds": bounds}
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


def _read_points(
    xdata: Any, ydata: Any, sigma: Any, check_finite: bool | None, nan_policy: str | None
) -> tuple[np.ndarray | None, np.ndarray, Any]:
    """x, y and sigma, less any omitted points. x is None if `xdata` is no array of numbers."""
    if nan_policy not in (None, "raise", "omit"):
        raise ValueError(f"nan_policy must be None, 'raise' or 'omit', not {nan_policy!r}")
    x, y = _as_array(xdata), np.asarray(ydata, float)
    if not y.size:
        raise ValueError("ydata must not be empty")
    if np.isfinite(y).all() and (x is None or np.isfinite(x).all()):
        return x, y, sigma

    strict = nan_policy is None if check_finite is None else check_finite
    if nan_policy == "omit" and not strict:
        if y.ndim != 1 or (x is not None and x.shape[-1:] != y.shape):
            raise ValueError("nan_policy='omit' needs flat ydata, and points last in xdata")
        if x is None:  # only the model can read it, so the points stay and lose their weight
            sigma = _read_sigma(1.0 if sigma is None else sigma, y.size)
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
                _read_sigma(sigma, y.size)  # it must not pass for that of the shortened data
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


def _as_array(xdata: Any) -> np.ndarray | None:
    if isinstance(xdata, np.ndarray | list | tuple | range):
        return np.asarray(xdata, float)
    # A Series, a JAX array and their like. A table has no dtype, and is read by column name.
    if getattr(getattr(xdata, "dtype", None), "kind", "O") in "iuf" and np.ndim(xdata):
        return np.asarray(xdata, float)
    return None


def _read_sigma(sigma: Any, size: int) -> Any:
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


class _Call(NamedTuple):
    """A checked call, in scipy's terms."""

    function: Function
    x: Any
    y: np.ndarray
    sigma: np.ndarray | None  # (points,), or the matrix that whitens correlated residuals
    start: np.ndarray
    may_search: bool
    method: str
    options: dict[str, Any]

    def on_object(self, xdata: Any) -> "_Call":
        """The same call with an x that only the model can read."""
        function = self.function

        def closed(_: Any, *values: Any) -> Any:
            return function(xdata, *values)

        return self._replace(function=closed, x=np.arange(float(self.y.size)))

    def residuals(self, params: np.ndarray) -> np.ndarray:
        residuals = _values(self.function, self.x, params).ravel() - self.y.ravel()
        if self.sigma is None:
            return residuals
        return self.sigma @ residuals if self.sigma.ndim == 2 else residuals / self.sigma

    def solve(self, start: Any, **changes: Any) -> Fit:
        """Translate the call for the engine, and fit from `start`; None is for a search."""
        function, x, y, sigma, where = self.function, self.x, self.y, self.sigma, None
        options = self.options | changes
        rho, f_scale = options.pop("rho", (None, None))
        options.pop("ftol", None)
        if y.ndim > 1 or rho or y.size < len(self.start) or (sigma is not None and sigma.ndim == 2):
            function, y = _flattened(function, y.size), y.ravel()
        if sigma is not None and sigma.ndim == 2:
            function, y, sigma = _transformed(function, sigma), sigma @ y, None
        elif sigma is not None and not (sigma.min() > 0 and sigma.max() < np.inf):
            sigma, where = np.abs(sigma), ~np.isinf(sigma)
        if rho:
            function = _softened(function, y, f_scale * (1.0 if sigma is None else sigma), rho)
        if y.size < len(self.start):
            # Repeating every point moves no optimum, and gives the engine the rows that it needs.
            repeat = np.tile(np.eye(y.size), (len(self.start), 1))
            function, y, where = _transformed(function, repeat), repeat @ y, None
            sigma = None if sigma is None else repeat @ sigma
        model = Model(_template(getattr(self.function, "__code__", None), len(self.start)))
        model.function = function
        return fit_data(model, read_data(x, y, sigma, where), start, warn=False, **options)


@functools.lru_cache(maxsize=256)
def _template(code: types.CodeType | None, count: int) -> Model:
    """A model of `count` parameters. Reading a signature would cost as much as a small fit."""
    names = code.co_varnames[1 : code.co_argcount] if inspect.iscode(code) else ()
    names = names[:count] if len(names) >= count else tuple(f"p[{i}]" for i in range(count))
    return Model(lambda x, *values: x, names=names)


def _values(function: Function, x: Any, params: np.ndarray) -> np.ndarray:
    with on_host():
        return np.asarray(function(x.copy() if isinstance(x, np.ndarray) else x, *params), float)


def _flattened(function: Function, size: int) -> Function:
    """The model with a flat output, and a constant one repeated for each point."""
    zeros = np.zeros(size)

    def flat(x: Any, *values: Any) -> Any:
        return np.ravel(function(x, *values)) + zeros

    return flat


def _transformed(function: Function, matrix: np.ndarray) -> Function:
    def transformed(x: Any, *values: Any) -> Any:
        return matrix @ function(x, *values)

    return transformed


def _softened(function: Function, y: np.ndarray, scale: Any, rho: Function) -> Function:
    """A model whose squared residuals are `rho` of the given one's, for a loss the engine lacks."""

    def softened(x: Any, *values: Any) -> Any:
        residuals = function(x, *values) - y
        squares = (residuals / scale) ** 2 + 1e-30  # rho(z) / z has no value at zero
        return y + residuals * np.sqrt(rho(squares)[0] / squares)

    return softened


def _converged(call: _Call) -> Fit:
    """The fit, if scipy would count it a success; else the exception that its callers catch."""
    try:
        fit = call.solve(call.start)
    except OutputError:
        if _values(call.function, call.x, call.start).size != 1:
            raise
        return _converged(call._replace(function=_flattened(call.function, call.y.size)))
    except ValueError as error:
        if _is_defined_at_start(call):
            raise
        if not call.may_search:
            if call.method != "lm":
                raise
            raise RuntimeError(f"Optimal parameters not found: {error}") from None
        try:
            call, fit = call._replace(may_search=False), call.solve(None)
        except ValueError:
            return _converged(call._replace(may_search=False))

    status = fit._solution.status[0]
    if not status:
        return fit
    if call.may_search:
        with contextlib.suppress(
            ValueError
        ):  # no searched start is finite, so the first fit stands
            searched = call.solve(None)
            if searched.cost < fit.cost * (1 - 1e-9) or (
                searched.success and searched.cost <= fit.cost * (1 + 1e-9)
            ):
                fit = searched
    if fit.status == Status.STALLED:
        return _past_kinks(call, fit)
    if fit.status == Status.MAX_STEPS:
        # scipy is content once steps gain less than ftol of the cost, well short of rounding.
        gain = fit.cost - call.solve(fit.popt, max_steps=50).cost
        if not gain <= call.options.get("ftol", _FTOL) * fit.cost:
            raise RuntimeError(
                "Optimal parameters not found: the number of calls to the function has reached "
                f"maxfev = {fit.n_steps + 1}. Raise maxfev, start closer, or bound a parameter "
                "that is running away."
            )
    return fit


def _is_defined_at_start(call: _Call) -> bool:
    """False only if the model itself is the reason for a `ValueError`, by overflow or domain."""
    try:
        return bool(np.isfinite(_values(call.function, call.x, call.start)).all())
    except ArithmeticError:
        return False
    except ValueError as error:  # `math` has no exception of its own for leaving a domain
        return not str(error).startswith(("math domain", "expected a"))


def _past_kinks(call: _Call, fit: Fit) -> Fit:
    """Accept a stalled fit if no nearby point is better: an optimum need not be smooth."""
    for _ in range(_KINK_RESTARTS):
        popt, best = fit.popt, fit
        errors = fit._solution.stderr[:, 0]
        lengths = np.where(np.isfinite(errors), errors, np.abs(popt))
        for step, fraction in itertools.product(np.diag(lengths), (0.1, -0.1, 1e-3, -1e-3)):
            with contextlib.suppress(ValueError):  # beyond the edge of the model's domain
                nearby = call.solve(popt + fraction * step)
                best = nearby if nearby.cost < best.cost else best
        if best.success or fit.cost - best.cost <= 1e-4 * fit.cost / max(fit.dof, 1):
            return best
        fit = best
    raise RuntimeError(f"Optimal parameters not found: {Status.STALLED.message}")


def _converged_on_series(call: _Call, series: Any) -> tuple[_Call, Fit]:
    """Fit on a Series' values, which can be traced, unless the model tells them from the Series."""

    def agree(params: np.ndarray) -> bool:
        try:
            plain = _values(call.function, call.x, params)
        except (AttributeError, LookupError, TypeError):  # it uses .iloc, a label, or the like
            return False
        except (ArithmeticError, ValueError):
            return True  # the start's fault, which the fit will report
        return np.allclose(plain, _values(call.function, series, params), 1e-6, 0, equal_nan=True)

    # Round starts such as 0 and 1 can hide a term, so the first look is just beside the start.
    if agree(1.01 * call.start + 1e-3) and agree((fit := _converged(call)).popt):
        return call, fit
    call = call.on_object(series)
    return call, _converged(call)


def _details(call: _Call, fit: Fit) -> dict[str, Any]:
    """scipy's `infodict`; for "lm", with the pivoted QR of the Jacobian in MINPACK's layout."""
    residuals = call.residuals(fit.popt)
    details = {"nfev": int(fit.n_steps) + 1, "fvec": residuals}
    if call.method == "lm":
        from scipy.linalg import qr

        batch = fit._outcome.batch(slice(0, 1))
        jacobian = predictions(batch, batch.params, batch.free)[1:, 0]
        if call.sigma is not None and call.sigma.ndim == 1:
            jacobian /= call.sigma
        q, r, order = qr(jacobian.T, mode="economic", pivoting=True, check_finite=False)
        fjac = np.zeros_like(jacobian)
        fjac[:, : len(r)] = r.T
        details |= {"fjac": fjac, "ipvt": order, "qtf": q.T @ residuals}
    return details
