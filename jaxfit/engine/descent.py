"""Fit a batch with a gradient method: runs of it, each judged like any other fit."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.engine import rounds
from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.launch import call
from jaxfit.model.curves import Curve
from jaxfit.solvers.linearize import Points, Residuals
from jaxfit.solvers.objectives import OBJECTIVES
from jaxfit.status import Status

_RUN = 200  # steps, after which the problem is scaled afresh and the optimizer starts anew


def solve(batch: Batch, settings: Settings) -> Solution:
    batch = batch.replace(moving=len(batch.free))
    solution = rounds.assess(batch, settings)
    active = np.flatnonzero(
        (solution.status == Status.MAX_STEPS) | (solution.status == Status.STALLED)
    )
    while len(active := active[solution.steps[active] < settings.max_steps]):
        before = solution.take(active)
        rest = batch.take(active)
        params, steps = _run(rest, settings, before)
        after = rounds.assess(rest.replace(params=params), settings)
        after.steps[:] = before.steps + np.maximum(steps, 1)
        unfinished = (after.status == Status.MAX_STEPS) | (after.status == Status.STALLED)
        moved = after.cost < before.cost
        after.status[unfinished] = np.where(
            moved | (after.steps >= settings.max_steps), Status.MAX_STEPS, Status.STALLED
        )[unfinished]
        solution.put(active, after)
        active = active[unfinished & moved]
    return solution.without_triangle()


def _run(batch: Batch, settings: Settings, state: Solution) -> tuple[np.ndarray, np.ndarray]:
    free, count = list(batch.free), len(batch)
    lanes = (
        1
        if settings.n_fits == 1
        else max(
            1,
            (16 if settings.devices[0].platform == "cpu" else 16384)
            * 256
            // max(batch.n_points, 64),
        )
    )
    columns = {
        "params": state.params,
        "upper": state.triangle,
        "bounds": batch.open_bounds()[:, free],
        "y": batch.used_y().T,
        "weight": 1 / np.broadcast_to(1.0 if batch.sigma is None else batch.sigma, batch.y.shape).T,
        "scale": np.ones(count) if batch.scale is None else batch.scale,
        "steps": np.minimum(settings.max_steps - state.steps, _RUN).astype(int),
        "own": [
            np.asarray(a, float).T
            for a, own in zip(batch.arrays, batch.curve.own, strict=True)
            if own
        ],
    }
    shared = [
        np.asarray(a) for a, own in zip(batch.arrays, batch.curve.own, strict=True) if not own
    ]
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
    points = Points(
        fit["y"][None],
        fit["weight"][None],
        [a[None] for a in arrays] if curve.pointwise else arrays,
        1,
    )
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
