"""Whether a point is an optimum, and how well the data determine it, whatever method found it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.solvers import lm
from jaxfit.solvers.linalg import Factoring, back_substitute, diagonal, every, total
from jaxfit.status import Status


class Verdict(NamedTuple):
    status: Array  # (*lanes)
    stderr: Array  # (p, *lanes)
    correlation: Array  # (p, p, *lanes)
    dof: Array
    variance: Array  # of a weighted point
    upper: Array  # [R z] of all the parameters that no bound holds


def judge(
    state: lm.State, goal: lm.Goal, factoring: Factoring, tol: Array, moving: int | None = None
) -> Verdict:
    """Success is that an undamped Gauss-Newton step gains nothing, and that J has full rank."""
    params, (cost, matrix, _) = state.params, state.local
    squares = factoring.squares(matrix)
    noise = lm.rounding(params, squares, goal)
    upper = factoring.factor(matrix)
    free = lm.free_to_move(params, factoring.gradient(matrix), goal)
    projected = upper if free is None else factoring.factor(matrix, None, free)
    gain = total(projected[:moving, -1] ** 2)
    allowed = lm.negligible(cost, 4 * noise, goal, tol)

    size = len(params) if moving is None else moving
    covariance, loose, rank = unit_covariance(upper[:size, :size], squares[:size], factoring)
    if free is not None and goal.bounds is not None:
        pull = _pull_from_bounds(params, upper, projected, goal.bounds, size)
        gain += total(jnp.where(free[:size] | (pull == 0), 0, pull**2 * diagonal(covariance)))
    stationary = gain <= allowed
    dof = goal.dof + (size - rank)
    estimate = jnp.where(dof > 0, cost / dof, np.inf)
    variance = jnp.where(jnp.isfinite(goal.known_variance), goal.known_variance, estimate)
    spread, correlation = standardized(covariance, loose)
    stderr = jnp.where(loose, np.inf, spread * jnp.sqrt(variance))

    determined = every(~loose)
    if not factoring.stable:
        # A fit that is perfect to rounding may rest on an amplitude that is rounding dust.
        stationary &= cost > (64 * noise) ** 2
    status = jnp.select(
        [
            ~jnp.isfinite(cost),
            stationary & determined,
            ~determined & (stationary | state.done),
            state.done,
        ],
        [Status.NOT_FINITE, Status.CONVERGED, Status.UNDETERMINED, Status.STALLED],
        Status.MAX_STEPS,
    )
    return Verdict(status, stderr, correlation, dof, variance, projected)


def standardized(covariance: Array, loose: Array) -> tuple[Array, Array]:
    """Standard deviations and correlations: infinite and NaN for the `loose` parameters."""
    spread = jnp.sqrt(diagonal(covariance))
    inverse = jnp.where(loose, np.nan, 1 / spread)
    return jnp.where(loose, np.inf, spread), covariance * inverse * inverse[:, None]


def _pull_from_bounds(
    params: Array, upper: Array, projected: Array, bounds: tuple[Array, Array], size: int
) -> Array:
    """The gradient that is left after the free parameters' step, where it points off a bound.

    With correlated parameters, that last small step can turn the gradient around.
    """
    step = back_substitute(projected[:size], projected[:size, -1])
    left = upper[:size, -1] - total(upper[:size, j] * step[j] for j in range(size))
    pull = total(upper[:size, :size] * left[:, None])
    room = jnp.where(pull > 0, params[:size] < bounds[1][:size], params[:size] > bounds[0][:size])
    return jnp.where(room, pull, 0)


def unit_covariance(
    upper: Array, squares: Array, factoring: Factoring
) -> tuple[Array, Array, Array]:
    """(J'J)^-1, which parameters the data leave loose, and the rank of J.

    Where column k was dropped, column k of R^-1 is a direction along which the model does not
    change. Each parameter with a share in it is loose; the others' covariance does without it.
    """
    size = len(upper)
    eye = jnp.eye(size, dtype=upper.dtype).reshape(size, size, *[1] * (upper.ndim - 2))
    inverse = back_substitute(upper, jnp.broadcast_to(eye, upper.shape))
    dropped = diagonal(upper) == 0
    kept = jnp.where(dropped, 0, inverse) if factoring.stable else inverse
    covariance = total(kept[:, k] * kept[:, k, None] for k in range(size))
    inflation = diagonal(covariance) * squares
    loose = dropped | ~(inflation * factoring.rank_tolerance**2 < 1)
    if factoring.stable:
        # A share counts if it stands above the rounding error that correlation gives it.
        shares = jnp.where(dropped & (squares > 0), inverse**2 * squares[:, None] / squares, 0)
        noise = (30 * factoring.rank_tolerance) ** 2 * inflation[:, None] * shares.max(0)
        loose |= jnp.any(shares > noise, axis=1)
    return covariance, loose, total((~dropped).astype(upper.dtype))
