"""Fit a batch with a gradient method: runs of it, each judged like any other fit."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.engine import devices, rounds
from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.launch import call
from jaxfit.model.curves import Curve
from jaxfit.solvers.linearize import Points, Residuals
from jaxfit.solvers.objectives import OBJECTIVES
from jaxfit.status import Status

_RUN = 200  # steps, after which the problem is scaled afresh and the optimizer starts anew
_UNFINISHED = Status.MAX_STEPS, Status.STALLED


def solve(batch: Batch, settings: Settings) -> Solution:
    batch = batch.replace(moving=len(batch.free))
    solution = rounds.assess(batch, settings)
    active = np.flatnonzero(np.isin(solution.status, _UNFINISHED))
    while len(active := active[solution.steps[active] < settings.max_steps]):
        before = solution.take(active)
        rest = batch.take(active)
        params, steps = _run(rest, settings, before)
        after = rounds.assess(rest.replace(params=params), settings)
        after.steps[:] = before.steps + np.maximum(steps, 1)
        unfinished, moved = np.isin(after.status, _UNFINISHED), after.cost < before.cost
        could_go_on = moved | (after.steps >= settings.max_steps)
        after.status[unfinished] = np.where(could_go_on, *_UNFINISHED)[unfinished]
        solution.put(active, after)
        active = active[unfinished & moved]
    return solution.without_triangle()


def _run(batch: Batch, settings: Settings, state: Solution) -> tuple[np.ndarray, np.ndarray]:
    """One run of the optimizer from `state`: the parameters reached, and the steps taken."""
    free, count = list(batch.free), len(batch)
    n_values = 1 << (12 if devices.is_cpu(settings.devices[0]) else 22)
    lanes = 1 if settings.n_fits == 1 else max(1, n_values // max(batch.n_points, 64))
    pairs = list(zip(batch.arrays, batch.curve.own, strict=True))
    columns = {
        "params": state.params,
        "upper": state.triangle,
        "bounds": batch.open_bounds()[:, free],
        "y": batch.used_y().T,
        "weight": 1 / np.broadcast_to(1.0 if batch.sigma is None else batch.sigma, batch.y.shape).T,
        "scale": np.ones(count) if batch.scale is None else batch.scale,
        "steps": np.minimum(settings.max_steps - state.steps, _RUN).astype(int),
        "own": [np.asarray(array, float).T for array, own in pairs if own],
    }
    shared = [np.asarray(array) for array, own in pairs if not own]
    spec = settings.method, batch.curve, batch.free, batch.loss
    function = jax.vmap(functools.partial(_one_fit, *spec), (None, None, -1), -1)
    key = "descent", spec, lanes, batch.n_points, len(batch.params), tuple(a.dtype for a in shared)
    params, steps = state.params.copy(), np.empty(count)
    for first in range(0, count, lanes):
        settings.check_cancelled()
        fits = np.minimum(np.arange(first, first + lanes), count - 1)
        chunk = jax.tree.map(lambda array, fits=fits: array[..., fits], columns)
        found, steps[fits] = call(
            key, function, settings.devices[0], False, batch.numbers, shared, chunk
        )
        params[np.array(free)[:, None], fits] = found
    return params, steps


def _one_fit(
    method: Any,
    curve: Curve,
    free: tuple[int, ...],
    loss: str,
    numbers: Array,
    shared: list[Array],
    fit: dict[str, Any],
) -> tuple[Array, Array]:
    from jaxfit.solvers.gradient import descend  # optax takes a while to import

    sources = iter(shared), iter(fit["own"])
    arrays = [next(sources[own]) for own in curve.own]
    blocks = [array[None] for array in arrays] if curve.pointwise else arrays
    points = Points(fit["y"][None], fit["weight"][None], blocks, 1)
    indices = np.array(free)

    def model(params: Array) -> Any:
        return curve.at(numbers, list(fit["params"].at[indices].set(params)), free)

    residuals = Residuals(
        model, curve.pointwise, points, OBJECTIVES[loss], fit["scale"], jnp.log, False
    )

    def cost_and_gradient(params: Array) -> tuple[Array, Array]:
        block = residuals.block(0)
        value, *columns = residuals.by_block(params)(block)
        (*jacobian, residual), costs = residuals.rows(block, value, columns)
        return (costs[0] if costs else residual**2).sum(), -2 * jnp.stack(jacobian) @ residual

    return descend(
        method, cost_and_gradient, fit["params"][indices], fit["upper"], fit["bounds"], fit["steps"]
    )
