"""Levenberg-Marquardt driven from the host, for fits whose sums no single kernel can form."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxfit.engine.devices import host_device
from jaxfit.engine.launch import call
from jaxfit.solvers import lm
from jaxfit.solvers.linalg import Factoring
from jaxfit.solvers.verdict import Verdict, judge

FACTORING = Factoring(True, 1e-12)


def minimize(
    linearize: Callable[[Any], lm.Local],
    start: np.ndarray,
    goal: lm.Goal,
    damping: float,
    max_steps: int,
    at_start: lm.Local | None = None,
) -> tuple[lm.State, Verdict]:
    """`linearize` gives the triangle at a point. The state keeps the `sums` of the accepted one."""
    local = at_start or linearize(start)
    state = lm.start(start, FACTORING, len(local.sums), damping, np.False_)
    key = "outer", len(start), goal.bounds is None, len(local.sums)
    while True:
        local, goal = jax.tree.map(lambda each: np.asarray(each, float), (local, goal))
        result = call(key, _step, host_device(), False, state, local, goal)
        state, verdict = jax.tree.map(np.asarray, result)
        if state.done or state.steps >= max_steps:
            return state, verdict
        local = linearize(state.trial)


def _step(state: lm.State, local: lm.Local, goal: lm.Goal) -> tuple[lm.State, Verdict]:
    state = lm.propose(lm.absorb(state, local, goal, FACTORING), goal, FACTORING)
    return state, judge(state, goal, FACTORING, 2 * goal.tol)


def merge_triangles(rows: np.ndarray, cost: float) -> np.ndarray:
    """One `(p + 1, p + 1)` triangle from the stacked rows of many [R z], and their total cost."""
    size = rows.shape[1]
    if not np.isfinite(rows).all():
        return np.full((size, size), np.nan)
    upper: Any = np.linalg.qr(np.concatenate([rows, np.zeros((size, size))]), mode="r")
    upper[-1, -1] = np.sqrt(max(cost - (upper[:-1, -1] ** 2).sum(), 0))
    return upper
