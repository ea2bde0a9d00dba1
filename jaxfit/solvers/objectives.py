"""The losses that a fit can minimise, each as a reweighted least-squares problem.

For every point a loss gives its cost c, a row weight s and a working residual z such that, with m
the model, dc/dm = -2 s z, and 2 s^2 stands in for the second derivative. One iteration then serves
them all: it sees the rows [s J, z].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

_LEAST_COUNT = 1e-6


class Terms(NamedTuple):
    cost: Array | None  # None where it is z^2
    weight: Any  # None where it is 1
    residual: Array


# Takes y, the model, 1 / sigma or None, the loss's scale, and a logarithm.
Objective = Callable[[Array, Array, Any, Any, Callable[[Array], Array]], Terms]


def _squared(y: Array, model: Array, weight: Any, scale: Any, log: Any) -> Terms:
    return Terms(None, weight, y - model if weight is None else (y - model) * weight)


def _poisson(y: Array, model: Array, weight: Any, scale: Any, log: Any) -> Terms:
    """The deviance, with Fisher's weights.

    An empty bin costs twice its expected count, which the optimum may press down to zero. There
    that cost goes on as a steep parabola, so the edge is a smooth minimum and not a cliff.
    """
    empty = y == 0
    low = empty & (model < _LEAST_COUNT)
    root = 1 / jnp.sqrt(jnp.where(low, _LEAST_COUNT, model))
    cost = 2 * (model - y + y * log(jnp.where(empty, 1, y * root * root)))
    return Terms(
        jnp.where(low, _LEAST_COUNT + model**2 / _LEAST_COUNT, cost), root, (y - model) * root
    )


def _robust(shape: Callable[..., tuple[Array, Array, Array]]) -> Objective:
    """`shape` takes t = (r / scale)^2 and gives rho(t), rho'(t), and the curvature to step with."""

    def terms(y: Array, model: Array, weight: Any, scale: Any, log: Any) -> Terms:
        residual = _squared(y, model, weight, scale, log).residual
        rho, slope, curvature = shape((residual * (1 / scale)) ** 2, log)
        root = jnp.sqrt(curvature)
        row_weight = root if weight is None else root * weight
        return Terms(rho * scale**2, row_weight, slope * residual / root)

    return terms


# Newton's curvature, rho' + 2 t rho'', converges fast but vanishes or turns negative in the tails.
# A share of rho', with which a step always descends, is kept as its floor.
_FLOOR = 0.2


def _huber(t: Array, log: Any) -> tuple[Array, Array, Array]:
    size = jnp.sqrt(t)
    slope = 1 / jnp.maximum(size, 1)
    return jnp.where(t <= 1, t, 2 * size - 1), slope, jnp.where(t <= 1, slope, _FLOOR * slope)


def _soft_l1(t: Array, log: Any, floor: float = _FLOOR) -> tuple[Array, Array, Array]:
    root = jnp.sqrt(1 + t)
    slope = 1 / root
    return 2 * t / (root + 1), slope, slope * jnp.maximum(slope * slope, floor)


def _cauchy(t: Array, log: Any) -> tuple[Array, Array, Array]:
    slope = 1 / (1 + t)
    rho = jnp.where(t < 1e-4, t * (1 - t * (1 / 2 - t * (1 / 3 - t / 4))), log(1 + t))
    return rho, slope, slope * jnp.maximum((1 - t) * slope, _FLOOR)


SHAPES: dict[str, Callable[..., tuple[Array, Array, Array]]] = {
    "huber": _huber,
    "soft_l1": _soft_l1,
    "cauchy": _cauchy,
    # The absolute error is the limit of soft L1 as its scale falls to zero.
    "absolute": lambda t, log: _soft_l1(t, log, 1e-3),
}
OBJECTIVES: dict[str, Objective] = {
    "squared": _squared,
    "poisson": _poisson,
    **{name: _robust(shape) for name, shape in SHAPES.items()},
}
