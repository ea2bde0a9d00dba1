"""Errors of functions of the parameters, to first order."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.model.formula import Formula
from jaxfit.model.model import Values
from jaxfit.model.numpy_calls import on_host
from jaxfit.results.outcome import Outcome


def finite_or_zero(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0)


def standard_errors(outcome: Outcome) -> dict[str, np.ndarray]:
    """`(fits,)` by name. That of a fixed parameter is 0, or NaN in a fit that has no result."""
    parameters, solution = outcome.problem.parameters, outcome.solution
    errors = dict(zip(parameters.free_names, solution.stderr, strict=True))
    errors |= {name: derive(outcome, f"`{name}`")[1] for name in parameters.tied}
    return {
        name: errors[name] if name in errors else 0 * solution.params[0]
        for name in outcome.problem.model.names
    }


def covariance(outcome: Outcome) -> np.ndarray:
    """`(fits, P, P)` over all the model's parameters."""
    names, free = outcome.problem.model.names, outcome.solution.covariance()
    parameters = outcome.problem.parameters
    places = np.array([names.index(name) for name in parameters.free_names])
    if np.array_equal(places, np.arange(len(names))):
        return free
    full = np.zeros((len(free), len(names), len(names)))
    full += 0 * outcome.solution.params[0][:, None, None]  # NaN for a fit that has no result
    if parameters.tied:
        slopes = np.stack([_gradient(outcome, operator.itemgetter(name))[1] for name in names], 1)
        loose = (np.isinf(outcome.solution.stderr.T)[:, None] & (slopes != 0)).any(2)
        full += slopes @ finite_or_zero(free) @ slopes.transpose(0, 2, 1)
        full[loose[:, None] | loose[:, :, None]] = np.nan
        full[loose[:, None] & np.eye(len(names), dtype=bool)] = np.inf
    full[:, places[:, None], places] = free
    return full


def derive(outcome: Outcome, quantity: str | Callable[..., Any]) -> tuple[np.ndarray, np.ndarray]:
    """The value and the standard error, each `(fits,)`."""
    model = outcome.problem.model
    if isinstance(quantity, str):
        formula = Formula(quantity)
        needed = formula.names
    elif callable(quantity):
        signature = inspect.signature(quantity).parameters.values()
        needed = tuple(
            each.name
            for each in signature
            if each.name in model.names
            or (each.default is each.empty and each.kind is not each.VAR_KEYWORD)
        )
    else:
        raise TypeError(f"derive takes a formula or a function, not {type(quantity).__name__}")
    for name in needed:
        if name not in model.names and name not in model.derived:
            raise ValueError(
                f"derive needs {name!r}, which the model does not have; use "
                f"{', '.join([*model.names, *model.derived])}"
            )

    def function(values: Values) -> Any:
        chosen = {
            name: values[name] if name in values else model.derived[name](values) for name in needed
        }
        return formula(chosen) if isinstance(quantity, str) else quantity(**chosen)

    value, slopes = _gradient(outcome, function)
    return value, spread(slopes[:, None], outcome.solution.covariance())[:, 0]


def spread(slopes: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """sqrt(g'Cg) for `slopes` of shape `(fits, m, p)`; infinite if g touches a loose parameter."""
    variances = np.diagonal(covariance, 0, 1, 2)[:, None]
    with np.errstate(all="ignore"):
        variance = ((slopes @ finite_or_zero(covariance)) * slopes).sum(2)
        error = np.sqrt(np.maximum(variance, 0))
    error[(np.isinf(variances) & (slopes != 0)).any(2)] = np.inf
    return np.where(np.isnan(variances).any(2), np.nan, error)


def _gradient(outcome: Outcome, function: Callable[[Values], Any]) -> tuple[np.ndarray, np.ndarray]:
    """A function of one fit's named parameters, `(fits,)`, and its slopes, `(fits, p)`."""
    parameters = outcome.problem.parameters
    complete = parameters.completion()

    def scalar(*params: Any) -> Any:
        value = jnp.asarray(function(complete(params)), float)
        if value.ndim:
            raise ValueError(
                f"the quantity must be one number for each fit, but has shape {value.shape}"
            )
        return value

    with on_host():
        rows = outcome.solution.params
        value = jax.vmap(scalar)(*rows)
        slopes = [jax.vmap(jax.jacfwd(scalar, index))(*rows) for index in parameters.free]
    return np.array(value), np.stack(slopes, axis=1)
