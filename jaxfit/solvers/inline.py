"""A fit inside the caller's own program, where no host is at hand to regroup the slow ones.

One fit goes by QR. Under `vmap` on a CPU, tiles of fits go by normal equations first, and only
those that this leaves unsettled go by QR, one at a time.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.model.curves import Curve
from jaxfit.model.inline import NO_NUMBERS
from jaxfit.solvers import linearize, lm
from jaxfit.solvers.linalg import Factoring
from jaxfit.solvers.linearize import Points, Residuals
from jaxfit.solvers.objectives import OBJECTIVES
from jaxfit.solvers.verdict import judge
from jaxfit.status import Status

_TILE_STEPS = 30
_TILE_TOL = 1e-6  # standard errors
_TILE_VALUES = 1 << 15  # of the Jacobian

Optimum = tuple[Array, Array, Array]  # the free parameters, their triangle [R z], and the status


class Inputs(NamedTuple):
    """Those of one fit; or, as booleans, which of them have an axis of fits."""

    y: Any  # NaN where unused
    weight: Any
    arrays: list[Any]  # what the model reads
    columns: Any  # the start, and then the lower and upper bounds if there are any


def optimum(curve: Curve, free: tuple[int, ...], max_steps: int, inputs: Inputs) -> Optimum:
    if jax.default_backend() != "cpu":
        return _minimize(curve, free, max_steps, inputs)

    def solver(shape: tuple[int, ...], own: Inputs) -> Callable[[Inputs], Optimum]:
        """For one fit or a flat batch. `vmap` turns either into a larger flat batch."""

        @jax.custom_batching.custom_vmap
        def solve(inputs: Inputs) -> Optimum:
            if shape:
                return _in_tiles(curve, free, max_steps, inputs, own)
            return _minimize(curve, free, max_steps, inputs)

        @solve.def_vmap
        def _(count: int, mapped: Any, inputs: Inputs) -> Any:
            size = count * math.prod(shape)

            def flat(array: Array, inner: bool, outer: bool) -> Array:
                if not (inner or outer):
                    return array
                array = array if outer else array[None]
                array = array if inner or not shape else array[:, None]
                rest = array.shape[1 + len(shape) :]
                return jnp.broadcast_to(array, (count, *shape, *rest)).reshape(size, *rest)

            wider = solver((size,), jax.tree.map(operator.or_, own, mapped[0]))
            found = wider(jax.tree.map(flat, inputs, own, mapped[0]))
            return tuple(a.reshape(count, *shape, *a.shape[1:]) for a in found), (True,) * 3

        return solve

    return solver((), Inputs(True, True, [False] * len(inputs.arrays), True))(inputs)


def _in_tiles(
    curve: Curve, free: tuple[int, ...], max_steps: int, inputs: Inputs, own: Inputs
) -> Optimum:
    def take(fits: Array) -> Inputs:
        """These fits' inputs, with their axis last if they have one."""

        def turned(array: Array, mine: bool) -> Array:
            array = array[fits] if mine else array
            return jnp.moveaxis(array, 0, -1) if mine and fits.ndim else array

        return jax.tree.map(turned, inputs, own)

    def carefully(fit: Array) -> Optimum:
        return _minimize(curve, free, max_steps, take(fit))

    def quickly(fits: Array) -> Optimum:
        in_lanes = dataclasses.replace(curve, own=tuple(own.arrays))
        found = _minimize(in_lanes, free, min(max_steps, _TILE_STEPS), take(fits))
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), found)

    def finish(fit: Array, found: Optimum) -> Optimum:
        return lax.cond(found[2] == Status.CONVERGED, lambda: found, lambda: carefully(fit))

    if not isinstance(inputs.y.shape[0], int) or not len(inputs.y):  # symbolic, or empty
        axes = jax.tree.map(lambda mine: 0 if mine else None, own)
        return jax.vmap(functools.partial(_minimize, curve, free, max_steps), (axes,))(inputs)
    count, room = len(inputs.y), _TILE_VALUES // (curve.size * len(free))
    fits, lanes = jnp.arange(count, dtype=np.int32), min(count, 128 if room >= 64 else 32)
    if count < 8 or not room:
        return lax.map(carefully, fits)
    tiles = lax.map(quickly, jnp.pad(fits, (0, -count % lanes), "edge").reshape(-1, lanes))
    found = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:count], tiles)
    return lax.map(lambda each: finish(*each), (fits, found))


def _minimize(curve: Curve, free: tuple[int, ...], max_steps: int, inputs: Inputs) -> Optimum:
    """One fit by QR, or by normal equations a tile, whose fits lie on a last axis."""
    y, weight, arrays, columns = inputs
    indices, in_lanes, dtype = np.array(free), y.ndim > 1, y.dtype
    limits = (columns[1, indices], columns[2, indices]) if len(columns) > 1 else None
    start = columns[0, indices] if limits is None else jnp.clip(columns[0, indices], *limits)

    def at(params: Array) -> Any:
        return curve.at(NO_NUMBERS, list(columns[0].at[indices].set(params)), free)

    points = Points(y[None], weight[None], arrays, 1)
    residuals = Residuals(at, False, points, OBJECTIVES["squared"], None, jnp.log, False)
    factoring = (Factoring.by_normal_equations if in_lanes else Factoring.by_qr)(curve.resolution)
    summation = linearize.gram_at_once if in_lanes else linearize.triangle_by_blocks
    dof, size = (y == y).sum(0) - len(free), jnp.sqrt(jnp.nansum((y * weight) ** 2, 0))
    values = _TILE_TOL / 4 if in_lanes else 0, dof, np.inf, size, curve.resolution
    goal = lm.Goal(limits, *(jnp.asarray(each, dtype) for each in values))
    state = lm.minimize(
        functools.partial(summation, residuals),
        lm.start(start, factoring, 0, lm.DAMPING, jnp.zeros(dof.shape, bool)),
        goal,
        factoring,
        lambda state, count: ~state.done.all() & (count < max_steps),
        None if in_lanes else functools.partial(linearize.bend, residuals),
    )
    tol = _TILE_TOL if in_lanes else 64 * curve.resolution**0.5
    verdict = judge(state, goal, factoring, jnp.asarray(tol, dtype))
    crossed = False if limits is None else (limits[0] > limits[1]).any(0)
    faults = {
        Status.TOO_FEW_POINTS: dof < 0,
        Status.BAD_SIGMA: jnp.isnan(weight).any(0),
        Status.NOT_FINITE: jnp.broadcast_to(crossed, dof.shape),
    }
    return state.params, verdict.upper, jnp.select([*faults.values()], [*faults], verdict.status)
