"""Take a batch to its local optima: fast tiles, QR for what they leave, then second chances."""

import numpy as np

from jaxfit.engine import linear, retries, rounds
from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.noise import explains_nothing
from jaxfit.status import Status

_BRIEF = 100  # steps


def solve(batch: Batch, settings: Settings, out: Solution | None = None) -> Solution:
    """The optimum nearest to `batch.params`."""
    design = linear.shared_design(batch, settings)
    if design is None:
        return _iterate(batch, settings, out)
    solution = Solution.empty(batch) if out is None else out
    if len(left := linear.solve(design, batch, solution)):
        solution.put(left, _iterate(batch.take(left), settings))
    return solution


def _iterate(batch: Batch, settings: Settings, out: Solution | None = None) -> Solution:
    """Levenberg-Marquardt. Linear models need one step, and get a check."""
    in_tiles = rounds.uses_tiles(batch, settings)
    if in_tiles:
        solution, hard = rounds.solve_in_tiles(batch, settings, out)
        if len(hard) and rounds.is_hurried(batch, settings):
            hard = _worth_pursuing(batch, settings, solution, hard)
        if len(hard):
            rest = batch.take(hard)
            rest.params = solution.take(hard).reached(rest.params)
            onward = rounds.solve_carefully(rest, settings)
            onward.steps[:] += solution.steps[hard]
            solution.put(hard, onward)
    else:
        solution, hard = rounds.solve_carefully(batch, settings, out), np.arange(len(batch))
        if len(batch) == 1 and is_final(batch, solution):
            return solution
    if batch.is_linear():
        return solution
    if len(hard):
        failed = hard[rounds.unsettled(solution)[hard]]
        retries.second_chances(batch, settings, solution, failed, in_tiles)
    if settings.n_fits < rounds.MANY and settings.max_steps and batch.moving is None:
        _leave_saddles(batch, settings, solution)
    return solution


def _worth_pursuing(
    batch: Batch, settings: Settings, solution: Solution, hard: np.ndarray
) -> np.ndarray:
    """A fit that explains nothing may only have started far off. A few steps will show."""
    weak = hard[explains_nothing(solution.take(hard))]
    if len(weak):
        brief = settings._replace(max_steps=min(settings.max_steps, _BRIEF))
        solution.keep_better(weak, rounds.solve_carefully(batch.take(weak), brief))
    return np.setdiff1d(hard, weak[explains_nothing(solution.take(weak))])


def is_final(batch: Batch, solution: Solution) -> bool:
    """Whether a single careful fit needs nothing more: it converged, moved, and is not perfect."""
    rss, tss = solution.rss.item(), solution.tss.item()
    if solution.status.item() or not (tss > 0 and rss > retries.PERFECT * tss):
        return False
    return not np.count_nonzero(_unmoved(batch, solution))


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
    doubtful &= (solution.status == Status.CONVERGED) & np.isfinite(solution.variance)
    if not len(fits := np.flatnonzero(doubtful)):
        return
    pushed = batch.take(fits).replace(params=solution.params[:, fits])
    pushed.params[free] += np.where(unmoved[:, fits], 0.3 * solution.stderr[:, fits], 0)
    # By the kernel that is compiled already; as one of many, a fit is not pushed again.
    if rounds.uses_tiles(batch, settings):
        solution.keep_better(fits, _iterate(pushed, settings._replace(n_fits=rounds.MANY)))
    else:
        solution.keep_better(fits, rounds.solve_carefully(pushed, settings))
