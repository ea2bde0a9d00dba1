"""A scipy call as a fit, and its ending as scipy would report it."""

import contextlib
import functools
import inspect
import itertools
import types
from typing import Any, NamedTuple

import numpy as np

from jaxfit.adapters.scipy_like.arguments import Function
from jaxfit.engine.evaluate import predictions
from jaxfit.fitting import fit_data
from jaxfit.inputs.data import read_data
from jaxfit.model.model import Model
from jaxfit.model.numpy_calls import on_host
from jaxfit.model.trace import OutputError
from jaxfit.results.fit import Fit
from jaxfit.status import Status

_KINK_RESTARTS = 20
_FTOL = 1.49012e-8  # scipy's default


class Call(NamedTuple):
    """A checked call, in scipy's terms."""

    function: Function
    x: Any
    y: np.ndarray
    sigma: np.ndarray | None  # (points,), or the matrix that whitens correlated residuals
    start: np.ndarray
    may_search: bool
    method: str
    options: dict[str, Any]

    def on_object(self, xdata: Any) -> "Call":
        """The same call with an x that only the model can read."""
        function = self.function

        def closed(_: Any, *values: Any) -> Any:
            return function(xdata, *values)

        return self._replace(function=closed, x=np.arange(float(self.y.size)))

    def residuals(self, params: np.ndarray) -> np.ndarray:
        residuals = model_values(self.function, self.x, params).ravel() - self.y.ravel()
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
            function, y = flattened(function, y.size), y.ravel()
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


def model_values(function: Function, x: Any, params: np.ndarray) -> np.ndarray:
    with on_host():
        return np.asarray(function(x.copy() if isinstance(x, np.ndarray) else x, *params), float)


def flattened(function: Function, size: int) -> Function:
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


def converged(call: Call) -> Fit:
    """The fit, if scipy would count it a success; else the exception that its callers catch."""
    try:
        fit = call.solve(call.start)
    except OutputError:
        if model_values(call.function, call.x, call.start).size != 1:
            raise
        return converged(call._replace(function=flattened(call.function, call.y.size)))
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
            return converged(call._replace(may_search=False))

    status = fit._solution.status[0]
    if not status:
        return fit
    if call.may_search:
        with contextlib.suppress(ValueError):  # no searched start is finite
            searched = call.solve(None)
            margin = 1e-9 if searched.success else -1e-9
            fit = searched if searched.cost <= fit.cost * (1 + margin) else fit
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


def _is_defined_at_start(call: Call) -> bool:
    """False only if the model itself is the reason for a `ValueError`, by overflow or domain."""
    try:
        return bool(np.isfinite(model_values(call.function, call.x, call.start)).all())
    except ArithmeticError:
        return False
    except ValueError as error:  # `math` has no exception of its own for leaving a domain
        return not str(error).startswith(("math domain", "expected a"))


def _past_kinks(call: Call, fit: Fit) -> Fit:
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


def converged_on_series(call: Call, series: Any) -> tuple[Call, Fit]:
    """Fit on a Series' values, which can be traced, unless the model tells them from the Series."""

    def agree(params: np.ndarray) -> bool:
        try:
            plain = model_values(call.function, call.x, params)
        except (AttributeError, LookupError, TypeError):  # it uses .iloc, a label, or the like
            return False
        except (ArithmeticError, ValueError):
            return True  # the start's fault, which the fit will report
        return np.allclose(
            plain, model_values(call.function, series, params), 1e-6, 0, equal_nan=True
        )

    # Round starts such as 0 and 1 can hide a term, so the first look is just beside the start.
    if agree(1.01 * call.start + 1e-3) and agree((fit := converged(call)).popt):
        return call, fit
    call = call.on_object(series)
    return call, converged(call)


def infodict(call: Call, fit: Fit) -> dict[str, Any]:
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
