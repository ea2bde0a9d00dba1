"""Levenberg-Marquardt, for one fit or for a tile of them in vector lanes.

Each step minimises |r - J d|^2 + damping |D d|^2 over the parameters that no bound holds back.
The damping follows Nielsen (1999), the scale D follows More (1978) but forgets, and the optional
bend of the step along the model's curvature is that of Transtrum and Sethna (2012).

`propose` and `absorb` are the two halves of a step. Between them lies the one evaluation of the
model that a step needs, which the caller supplies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.solvers.linalg import Factoring, back_substitute, every, forward_substitute, total

DAMPING = 1e-3  # to begin with
PROBE = 0.1  # the fraction of a step at which the model's curvature is sampled
_MAX_BEND = 0.75  # of twice the acceleration to the velocity


# A JAX array, or its NumPy or Python counterpart where the host drives the iteration.
Value = Any


class Local(NamedTuple):
    """The quadratic picture of the cost around a point."""

    cost: Value  # (*lanes)
    matrix: Value  # [J r], as the `Factoring` holds it
    sums: Value  # (k, *lanes): other sums over the points, carried along for the caller


class Goal(NamedTuple):
    """What stays the same while a fit runs."""

    bounds: tuple[Value, Value] | None  # lower and upper, each (p, *lanes)
    tol: Value  # the distance from the optimum to stop at, in standard errors; 0 for rounding
    dof: Value
    known_variance: Value  # of one weighted point; infinite where only the residuals tell it
    size: Value  # the norm of the weighted data
    resolution: Value  # the relative rounding error of the model


class State(NamedTuple):
    params: Array  # (p, *lanes): the best point so far
    local: Local  # around `params`
    trial: Array  # the point to evaluate next
    predicted: Array  # the fall in cost that `local` expects at `trial`
    gain: Array  # the fall that it expects from an undamped step
    least_gain: Array  # since the cost last fell
    damping: Array
    growth: Array  # what the next rejection multiplies the damping by
    scale: Array  # D^2
    idle: Array  # steps since the cost or the gain last fell
    steps: Array
    done: Array


def start(params: Any, factoring: Factoring, n_sums: int, damping: Any, done: Any) -> State:
    """The state before the first evaluation, which is at `params` and counts as no step."""
    xp, size = params.__array_namespace__(), len(params)

    def zeros(*shape: int) -> Array:
        return xp.zeros((*shape, *params.shape[1:]), dtype=params.dtype)

    zero = zeros()
    local = Local(zero + np.inf, zeros(*factoring.shape(size + 1)), zeros(n_sums))
    return State(
        params=params,
        local=local,
        trial=params,
        predicted=zero,
        gain=zero + np.inf,
        least_gain=zero + np.inf,
        damping=zero + damping,
        growth=zero + 2,
        scale=zeros(size),
        idle=zero,
        steps=zero - 1,
        done=done,
    )


def rounding(params: Array, squares: Array, goal: Goal) -> Array:
    """The norm of the rounding error in the residuals: that of y, and of each parameter's part."""
    parts = total(jnp.abs(params) * jnp.sqrt(squares[: len(params)]))
    # Parts that dwarf the data do not excuse a poor fit.
    return jnp.minimum(goal.resolution * (goal.size + parts), goal.resolution**0.25 * goal.size)


def negligible(cost: Array, noise: Any, goal: Goal, tol: Any) -> Array:
    """The gain of a step that is `tol` standard errors long, or is lost in rounding `noise`."""
    variance = jnp.minimum(cost / jnp.maximum(goal.dof, 1), goal.known_variance)
    return jnp.maximum(tol**2 * variance, noise**2)


def is_within(state: State, goal: Goal, errors: Any) -> Array:
    """Whether the optimum is expected within so many standard errors."""
    return state.gain <= negligible(state.local.cost, 0.0, goal, errors)


def free_to_move(params: Array, gradient: Array, goal: Goal) -> Array | None:
    """False for a parameter that is pressed against a bound."""
    if goal.bounds is None:
        return None
    lower, upper = goal.bounds
    return ~(((params <= lower) & (gradient <= 0)) | ((params >= upper) & (gradient >= 0)))


def absorb(state: State, local: Local, goal: Goal, factoring: Factoring) -> State:
    """Accept or reject the trial point, given the picture `local` around it."""
    first = state.steps < 0
    squares = factoring.squares(local.matrix)
    # The cost is (|r| + noise)^2 at worst, so a smaller change than this says nothing.
    noise = rounding(state.params, factoring.squares(state.local.matrix), goal)
    blur = noise * (2 * jnp.sqrt(jnp.abs(state.local.cost)) + noise)
    fall = state.local.cost - local.cost
    finite = jnp.isfinite(local.cost + total(squares))
    better = first | ((fall >= -blur) & (state.predicted > 0))
    accept = once(finite & better & ~state.done)

    clear = first | (fall > blur)
    agreement = jnp.where(clear | (state.predicted > blur), fall / state.predicted, 1)
    # The careful steps follow long curved valleys, where damping that falls fast only comes back.
    hasty = is_within(state, goal, 1.0) if factoring.stable else True
    relief = jnp.maximum(1 - (2 * agreement - 1) ** 3, jnp.where(hasty, 1 / 10, 1 / 3))
    raised = jnp.maximum(state.damping * state.growth, 1e-6 * (state.growth > 4) + 1e-30)
    damping = jnp.where(accept, state.damping * jnp.minimum(relief, 2), raised)

    def choose(new: Array, old: Array) -> Array:
        return jnp.where(accept, new, old)

    return state._replace(
        params=choose(state.trial, state.params),
        local=jax.tree.map(choose, local, state.local),
        damping=jnp.where(first, state.damping, damping),
        growth=jnp.where(accept, 2, 2 * state.growth),
        scale=choose(jnp.maximum(squares[:-1], state.scale / 4), state.scale),
        idle=jnp.where(accept & clear, 0, state.idle + 1),
        steps=state.steps + ~state.done,
        done=state.done | (first & ~finite),
    )


def once(condition: Array) -> Array:
    """XLA would repeat `condition` for each entry that it selects, but not a square root."""
    return jnp.sqrt(condition.astype(np.float32)) > 0


def propose(
    state: State,
    goal: Goal,
    factoring: Factoring,
    bend: Callable[[Array, Array], Array] | None = None,
    moving: int | None = None,
) -> State:
    """Choose the next trial point, or mark the fit as done.

    Args:
        bend: takes a point and a small step d, and gives J'(f(p + d) - f(p) - J d).
        moving: how many leading parameters may move, if not all.
    """
    params, matrix, damping = state.params, state.local.matrix, state.damping
    gradient = factoring.gradient(matrix)
    free = restrict(free_to_move(params, gradient, goal), params, moving)
    noise = rounding(params, factoring.squares(matrix), goal)
    idle, least_gain = state.idle, state.least_gain

    if factoring.stable:
        gain = total(factoring.factor(matrix, None, free)[:, -1] ** 2)
        # Where the cost is too blurred to show progress, the gain still does.
        damping = jnp.where(
            (idle > 0) & (gain > state.gain), jnp.maximum(6 * damping, 1e-30), damping
        )
        progress = (idle == 0) | (gain < 0.9 * least_gain)
        idle, least_gain = jnp.where(progress, 0, idle), jnp.where(progress, gain, least_gain)
    ridge = damping * state.scale
    upper = factoring.factor(matrix, ridge, free)
    step = back_substitute(upper, upper[:, -1])
    predicted = total(upper[:, -1] ** 2 + ridge * step**2)
    if not factoring.stable:
        gain = predicted  # near enough to stop on; the verdict takes the undamped step

    trial = params + step
    if bend is not None:
        trial, predicted = _accelerate(
            state._replace(gain=gain), step, predicted, upper, noise, goal, bend
        )
    if goal.bounds is not None:
        inside = jnp.clip(trial, *goal.bounds)
        clipped = _predicted_fall(upper, ridge, inside - params)
        trial, predicted = inside, jnp.where(every(inside == trial), predicted, clipped)

    cost = state.local.cost
    arrived = gain <= negligible(cost, noise / 16, goal, goal.tol)
    polished = (gain <= negligible(cost, 4 * noise, goal, goal.tol)) & (idle >= 1)
    done = state.done | arrived | polished | (idle >= 40) | (damping > 1e30)
    return state._replace(
        trial=trial,
        predicted=predicted,
        gain=gain,
        least_gain=least_gain,
        damping=damping,
        idle=idle,
        done=done,
    )


def restrict(free: Array | None, params: Array, moving: int | None) -> Array | None:
    if moving is None:
        return free
    leading = lax.broadcasted_iota(np.int32, params.shape, 0) < moving
    return leading if free is None else free & leading


def _predicted_fall(upper: Array, ridge: Array, step: Array) -> Array:
    """2 d'J'r - |J d|^2 for any step d, from the damped triangle."""
    image = total(upper[:, j] * step[j] for j in range(len(step)))
    return total(image * (2 * upper[:, -1] - image) + ridge * step**2)


def _accelerate(
    state: State, step: Array, predicted: Array, upper: Array, noise: Array, goal: Goal, bend: Any
) -> tuple[Array, Array]:
    """Add half the geodesic acceleration a = -(J'J + ridge)^-1 J' f_vv to the step v."""
    probe = PROBE * step
    # A short step is straight, and its sampled curvature is all rounding.
    wanted = (predicted > (1e5 * noise) ** 2) & (state.damping > 0) & ~state.done
    # Nor is there need for it once nearly undamped steps succeed within a standard error.
    wanted &= ~(is_within(state, goal, 1.0) & (predicted > 0.9 * state.gain) & (state.idle == 0))
    if goal.bounds is not None:
        wanted &= every(jnp.clip(state.params + step, *goal.bounds) == state.params + step)
    pull = lax.cond(wanted, bend, lambda params, _: jnp.zeros_like(params), state.params, probe)
    half = -back_substitute(upper, forward_substitute(upper, pull)) / PROBE**2
    gentle = 16 * total(state.scale * half**2) <= _MAX_BEND**2 * total(state.scale * step**2)
    # A step that bends too sharply has left the region where it means anything: reject it.
    return state.params + step + jnp.where(gentle, half, 0), jnp.where(gentle, predicted, -1)


def minimize(
    linearize: Callable[[Array], Local],
    state: State,
    goal: Goal,
    factoring: Factoring,
    keep_going: Callable[[State, Array], Array],
    bend: Callable[[Array, Array], Array] | None = None,
    moving: int | None = None,
    rounds: int | None = None,
) -> State:
    """Step while `keep_going(state, steps so far)`, or make exactly `rounds` evaluations."""

    def step(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, count = carry
        state = absorb(state, linearize(state.trial), goal, factoring)
        return propose(state, goal, factoring, bend, moving), count + 1

    carry = state, jnp.int32(-1)
    if rounds is not None:
        return lax.fori_loop(0, rounds, lambda _, carry: step(carry), carry)[0]
    return lax.while_loop(lambda carry: keep_going(*carry), step, carry)[0]
