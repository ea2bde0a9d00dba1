"""Second chances for fits that ended badly, or suspiciously well."""

import numpy as np

from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.rounds import assess, solve_carefully
from jaxfit.status import Status

PERFECT = 1e-26  # of RSS to the spread of y


def second_chances(
    batch: Batch, settings: Settings, solution: Solution, failed: np.ndarray, restart: bool
) -> None:
    """Try `failed` fits of a nonlinear model from other points, and check perfect ones for dust."""
    perfect = (solution.tss == 0) | (solution.rss <= PERFECT * solution.tss)
    if perfect.any():
        _sweep_dust(batch, settings, solution, np.flatnonzero(perfect))
    failed = failed[~perfect[failed]]
    if not len(failed) or not settings.max_steps:
        return
    if restart:  # the fast tiles may have strayed where the careful steps would not
        solution.keep_better(failed, solve_carefully(batch.take(failed), settings))
    settings = settings._replace(tol=0.0)  # what is left is too delicate to stop early
    stuck = failed[np.isin(solution.status[failed], (Status.UNDETERMINED, Status.STALLED))]
    if len(stuck):
        solution.keep_better(stuck, solve_carefully(_nudged(batch.take(stuck)), settings))
    if batch.moving is None:
        for place, index in enumerate(batch.free):
            stalled = failed[solution.status[failed] == Status.STALLED]
            if len(stalled) and index not in batch.linear(batch.free):
                _test_for_kink(batch, settings, solution, stalled, place)


def _nudged(batch: Batch) -> Batch:
    """A start of zero, or two equal components, can be a saddle that no gradient leaves."""
    moving, params = list(batch.free[: batch.moving]), np.array(batch.params)
    nudge = 0.05 * np.cos(1 + 2.4 * np.arange(len(moving)))[:, None]
    params[moving] = np.where(params[moving] == 0, np.abs(nudge), params[moving] * (1 + nudge))
    return batch.replace(params=batch.clipped(params))


def _test_for_kink(
    batch: Batch, settings: Settings, solution: Solution, fits: np.ndarray, place: int
) -> None:
    """An optimum on a kink, such as a knot on a data point, has no zero gradient.

    It is one all the same if the fits on either side of it both converge pressed against it.
    """
    index, found = batch.free[place], solution.take(fits)
    gap = 1e-7 * found.stderr[place] + 1e-15 * np.abs(found.params[index])
    sides, pressed = [], []
    for side, sign in enumerate((1, -1)):
        rest = batch.take(fits).replace(params=found.params)
        rest.bounds = rest.open_bounds()
        edge = np.clip(found.params[index] + sign * gap, *rest.bounds[:, index])
        rest.bounds[side, index] = edge
        sides.append(solve_carefully(rest, settings))
        pressed.append(sides[-1].params[index] == edge)
    converged = [each.status == Status.CONVERGED for each in sides]
    on_kink = converged[0] & converged[1] & pressed[0] & pressed[1]
    for each in sides:  # a stalled fit's errors can be so wild that the gap hides a whole valley
        on_kink &= gap < 1e-6 * each.stderr[place] + 2e-15 * np.abs(each.params[index])
    for each, settled, against in zip(sides, converged, pressed, strict=True):
        # A side that left the kink found a smooth optimum of its own.
        valid = np.flatnonzero(on_kink | (settled & ~against))
        each.steps[:] += found.steps
        solution.keep_better(fits[valid], each.take(valid))


def _sweep_dust(batch: Batch, settings: Settings, solution: Solution, fits: np.ndarray) -> None:
    """Zero the amplitudes that are only rounding: what they multiply is then seen to be loose."""
    rest, found = batch.take(fits), solution.take(fits)
    with np.errstate(over="ignore"):
        size = np.sqrt(np.nansum(rest.used_y() ** 2, axis=1))
    for index in batch.linear(batch.free):
        params = found.params.copy()
        params[index] = 0
        swept = assess(rest.replace(params=rest.clipped(params)), settings)
        same = np.sqrt(swept.rss) <= np.sqrt(found.rss) + 1e-13 * size
        loose = np.flatnonzero(same & np.isinf(swept.stderr).any(0) & (swept.dof > found.dof))
        swept.status[:], swept.steps[:] = Status.UNDETERMINED, found.steps
        found.put(loose, swept.take(loose))
    solution.put(fits, found)
