"""Searched fits whose shape the data say nothing about.

A search through noise always finds some step or spike, and the local error of its position can be
small. But if nearly any other shape fits almost as well, that error means nothing.
"""

import numpy as np
from scipy.special import fdtri

from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.search.multistart import arbitrary_costs
from jaxfit.status import Status

_LEVEL = 0.999  # stricter than usual, because the search has had many tries
_GROUP = 256


def mark_flat(batch: Batch, settings: Settings, solution: Solution) -> None:
    """Make the shape parameters of such fits undetermined."""
    shaping = [batch.free.index(index) for index in batch.shaping]
    weak = (solution.status < Status.NOT_FINITE) & (solution.dof >= 8)
    weak &= 2 * solution.rss > solution.tss
    doubtful = np.flatnonzero(weak & np.isfinite(solution.stderr[shaping]).any(0))
    if not batch.linear(batch.missing) or not len(doubtful):
        return
    count, dof = len(shaping) + 1, solution.dof[doubtful]
    margin = count * fdtri(count, dof, _LEVEL) * solution.cost[doubtful] / dof
    # A fit that beats a constant by far has a shape, and is not looked at further.
    lead = solution.tss[doubtful] / solution.rss[doubtful] - 1
    near = lead * solution.cost[doubtful] < 2 * margin
    doubtful, margin = doubtful[near], margin[near]
    for first in range(0, len(doubtful), _GROUP):
        fits = doubtful[first : first + _GROUP]
        costs = np.sort(arbitrary_costs(batch.take(fits), settings, 24), axis=1)
        poor = costs[np.arange(len(fits)), np.isfinite(costs).sum(1) * 4 // 5]
        flat = fits[poor - solution.cost[fits] < margin[first : first + _GROUP]]
        solution.status[flat] = Status.UNDETERMINED
        solution.stderr[np.array(shaping)[:, None], flat] = np.inf
