"""Take a batch to its local optima: fast tiles, QR for what they leave, then second chances."""

import numpy as np

from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.rounds import (
    MANY,
    assess,
    explains_nothing,
    is_linear,
    solve_carefully,
    solve_in_tiles,
    unsettled,
    uses_tiles,
)
from jaxfit.status import Status

_BRIEF = 100  # steps
_PERFECT = 1e-26  # of RSS to the spread of y


def solve(batch: Batch, settings: Settings, out: Solution | None = None) -> Solution:
    """Levenberg-Marquardt from `batch.params`. Linear models need one step, and get a check."""
    in_tiles = uses_tiles(batch, settings)
    if in_tiles:
        solution, hard = solve_in_tiles(batch, settings, out)
        if len(hard) and settings.n_fits >= MANY and not is_linear(batch):
            hard = _worth_pursuing(batch, settings, solution, hard)
        if len(hard):
            rest = batch.take(hard)
            onward = solve_carefully(
                rest.replace(params=solution.take(hard).reached(rest.params)), settings
            )
            onward.steps[:] += solution.steps[hard]
            solution.put(hard, onward)
    else:
        solution, hard = solve_carefully(batch, settings, out), np.arange(len(batch))
        if len(batch) == 1 and is_final(batch, solution):
            return solution
    if len(hard):
        _second_chances(batch, settings, solution, hard[unsettled(solution)[hard]], in_tiles)
    if (
        settings.n_fits < MANY
        and settings.max_steps
        and batch.moving is None
        and not is_linear(batch)
    ):
        _leave_saddles(batch, settings, solution)
    return solution


def _worth_pursuing(
    batch: Batch, settings: Settings, solution: Solution, hard: np.ndarray
) -> np.ndarray:
    """A fit that explains nothing may only have started far off. A few steps will show."""
    weak = hard[explains_nothing(solution.take(hard))]
    if len(weak):
        brief = settings._replace(max_steps=min(settings.max_steps, _BRIEF))
        solution.keep_better(weak, solve_carefully(batch.take(weak), brief))
    return np.setdiff1d(hard, weak[explains_nothing(solution.take(weak))])


def is_final(batch: Batch, solution: Solution) -> bool:
    """Whether a single careful fit needs nothing more: it converged, moved, and is not perfect."""
    status, rss, tss = solution.status[0], solution.rss[0], solution.tss[0]
    moved = not np.count_nonzero(_unmoved(batch, solution))
    return not status and tss > 0 and rss > _PERFECT * tss and moved


def _unmoved(batch: Batch, solution: Solution) -> np.ndarray:
    return np.abs(solution.params - batch.params).take(batch.free, 0) < 1e-3 * solution.stderr


def _leave_saddles(batch: Batch, settings: Settings, solution: Solution) -> None:
    """With symmetric data, a round start can be a maximum or a saddle, with no gradient either.

    So a parameter that never moved is pushed, unless all stood still at a good fit.
    """
    unmoved, free = _unmoved(batch, solution), list(batch.free)
    if batch.bounds is not None:
        unmoved &= batch.bounds[0, free] < batch.bounds[1, free]
    doubtful = unmoved.any(0) & (~unmoved.all(0) | (solution.rss > 0.1 * solution.tss))
    fits = np.flatnonzero(
        doubtful & (solution.status == Status.CONVERGED) & np.isfinite(solution.variance)
    )
    if len(fits):
        rest, params = batch.take(fits), solution.params[:, fits]
        params[free] += np.where(unmoved[:, fits], 0.3 * solution.stderr[:, fits], 0)
        rest = rest.replace(params=params)
        # By the kernel that is compiled already; as one of many, a fit is not pushed again.
        in_tiles = uses_tiles(batch, settings)
        again = (
            solve(rest, settings._replace(n_fits=MANY))
            if in_tiles
            else solve_carefully(rest, settings)
        )
        solution.keep_better(fits, again)


def _second_chances(
    batch: Batch, settings: Settings, solution: Solution, failed: np.ndarray, restart: bool
) -> None:
    """Try failed fits again from other points, and check perfect ones for dust."""
    perfect = _is_perfect(solution)
    if perfect.any():
        _sweep_dust(batch, settings, solution, np.flatnonzero(perfect))
    failed = failed[~perfect[failed]]
    if not len(failed) or is_linear(batch) or not settings.max_steps:
        return
    if restart:  # the fast tiles may have strayed where the careful steps would not
        solution.keep_better(failed, solve_carefully(batch.take(failed), settings))
    stuck = failed[np.isin(solution.status[failed], (Status.UNDETERMINED, Status.STALLED))]
    settings = settings._replace(tol=0.0)  # what is left is too delicate to stop early
    if len(stuck):
        # A start of zero, or two equal components, can be a saddle that no gradient leaves.
        rest, moving = batch.take(stuck), list(batch.free[: batch.moving])
        nudge = 0.05 * np.cos(1 + 2.4 * np.arange(len(moving)))[:, None]
        params = np.array(rest.params)
        params[moving] = np.where(params[moving] == 0, np.abs(nudge), params[moving] * (1 + nudge))
        solution.keep_better(
            stuck, solve_carefully(rest.replace(params=rest.clipped(params)), settings)
        )
    stalled = failed[solution.status[failed] == Status.STALLED]
    for place in range(len(batch.free) * (batch.moving is None)):
        stalled = stalled[solution.status[stalled] == Status.STALLED]
        if len(stalled) and batch.free[place] not in batch.linear(batch.free):
            _test_for_kink(batch, settings, solution, stalled, place)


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
        rest.bounds[side, index] = edge = np.clip(
            found.params[index] + sign * gap, *rest.bounds[:, index]
        )
        sides.append(solve_carefully(rest, settings))
        pressed.append(sides[-1].params[index] == edge)
    settled = (sides[0].status == Status.CONVERGED) & (sides[1].status == Status.CONVERGED)
    for each, against in zip(sides, pressed, strict=True):
        # A side that left the kink found a smooth optimum of its own.
        valid = np.flatnonzero(
            (each.status == Status.CONVERGED) & (~against | (settled & pressed[0] & pressed[1]))
        )
        each.steps[:] += found.steps
        solution.keep_better(fits[valid], each.take(valid))


def _is_perfect(solution: Solution) -> np.ndarray:
    return (solution.tss == 0) | (solution.rss <= _PERFECT * solution.tss)


def _sweep_dust(batch: Batch, settings: Settings, solution: Solution, fits: np.ndarray) -> None:
    """Zero the amplitudes that are only rounding: what they multiply is then seen to be loose."""
    linear = batch.linear(batch.free)
    if is_linear(batch) or not linear:
        return
    rest, found = batch.take(fits), solution.take(fits)
    size = np.sqrt(np.nansum(rest.used_y() ** 2, axis=1))
    for index in linear:
        params = found.params.copy()
        params[index] = 0
        swept = assess(rest.replace(params=rest.clipped(params)), settings)
        same = np.sqrt(swept.rss) <= np.sqrt(found.rss) + 1e-13 * size
        loose = np.flatnonzero(same & np.isinf(swept.stderr).any(0) & (swept.dof > found.dof))
        swept.status[:], swept.steps[:] = Status.UNDETERMINED, found.steps
        found.put(loose, swept.take(loose))
    solution.put(fits, found)
