"""One batch from what is known of its parameters to its results: which solver, in what order."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxfit.engine import descent, local, robust, rounds, streaming
from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.search import multistart, sharing
from jaxfit.engine.search.doubt import wobble
from jaxfit.engine.search.review import Review
from jaxfit.engine.search.sharing import Guide
from jaxfit.solvers.objectives import SHAPES
from jaxfit.status import Status


def fit_batch(
    batch: Batch, settings: Settings, guide: Guide | None = None, out: Solution | None = None
) -> Solution:
    """Find any missing starts, minimise, and give errors that suit the loss."""
    solution, missing, shaky = None, batch.missing, None
    gains_from_sample = batch.missing or settings.starts or batch.loss == "squared"
    if streaming.is_long(batch) and settings.max_steps and gains_from_sample:
        sample = fit_batch(streaming.sampled(batch), settings._replace(tol=1e-2))
        usable = np.isfinite(sample.cost) if batch.missing else sample.status == Status.CONVERGED
        batch = batch.replace(params=np.where(usable, sample.params, batch.params), missing=())
        settings = settings._replace(starts=0)
    elif needs_search(batch):
        smooth = for_search(batch)
        solution = sharing.fit_without_start(smooth, settings, guide, out)
        if batch.loss in SHAPES and batch.loss != "absolute":
            shaky = ~(wobble(smooth, settings, solution) < 1)
        batch = batch.replace(params=solution.reached(batch.params), missing=())
    if solution is None or batch.loss != "squared" or settings.by_gradient:
        solution = minimize(batch, settings, out)
    if shaky is not None:
        _search_robustly(batch.replace(missing=missing), settings, solution, shaky)
    if settings.starts and not batch.is_linear():
        _try_more_starts(batch, settings, solution)
    if batch.loss in SHAPES:
        plain = batch.for_squares().replace(params=solution.reached(batch.params), known_variance=1)
        robust.set_errors(batch, solution, _errors_at(plain, settings))
    if out is not None and solution is not out:
        out.put(slice(None), solution)
    return solution if out is None else out


def minimize(batch: Batch, settings: Settings, out: Solution | None = None) -> Solution:
    """The local optimum from `batch.params`."""
    if batch.loss in SHAPES:
        return robust.minimize(batch, settings, _descend)
    solution = _descend(batch, settings, out)
    if batch.loss == "poisson":
        _lift_starts(batch, settings, solution)
    return solution


def _errors_at(batch: Batch, settings: Settings) -> Solution:
    """The errors at `batch.params`, whether or not they are an optimum."""
    if streaming.is_long(batch):
        return streaming.solve(batch, settings._replace(max_steps=0))
    if not rounds.uses_tiles(batch, settings):
        return rounds.assess(batch, settings)
    solution = rounds.explore(batch, settings, 0)
    if len(loose := np.flatnonzero(np.isinf(solution.stderr).any(0))):
        solution.put(loose, rounds.assess(batch.take(loose), settings))
    return solution


def needs_search(batch: Batch) -> bool:
    """Whether starts are missing, and matter: they do not for a linear model, except on counts."""
    return bool(batch.missing) and (batch.loss == "poisson" or not batch.for_squares().is_linear())


def for_search(batch: Batch) -> Batch:
    """Starts are found by least squares. For a robust loss, a running median hides outliers."""
    if batch.loss not in SHAPES or len(batch.x) > 1 or batch.n_points < 16:
        return batch.for_squares()
    y = batch.used_y()
    order = np.broadcast_to(np.argsort(batch.x[0], axis=-1, kind="stable"), y.shape)
    ordered = np.take_along_axis(y, order, 1)
    windows = np.sort(sliding_window_view(np.pad(ordered, ((0, 0), (2, 2)), "reflect"), 5, 1))
    median = np.take_along_axis(windows, (windows == windows).sum(2, keepdims=True) // 2, 2)[..., 0]
    np.put_along_axis(y, order, np.where(np.isfinite(ordered), median, ordered), 1)
    return batch.for_squares().replace(y=y)


def _descend(batch: Batch, settings: Settings, out: Solution | None = None) -> Solution:
    if settings.by_gradient:
        return descent.solve(batch, settings)
    return (streaming if streaming.is_long(batch) else local).solve(batch, settings, out)


def _lift_starts(batch: Batch, settings: Settings, solution: Solution) -> None:
    """A start that expects negative counts has no likelihood. A fit to raised data has."""
    for lift in 0.02, 0.2, 1.0:
        fits = np.flatnonzero((solution.status == Status.NOT_FINITE) & np.isfinite(solution.tss))
        if not len(fits) or streaming.is_long(batch):
            return
        rest = batch.take(fits)
        y = rest.used_y()
        y += lift * (1 + np.nansum(y, 1) / solution.n_points[fits])[:, None]
        weighted = rest.for_squares().replace(y=y, sigma=np.sqrt(np.abs(y)))
        raised = local.solve(weighted, settings._replace(tol=1e-2))
        solution.put(fits, _descend(rest.replace(params=raised.reached(rest.params)), settings))


def _search_robustly(
    batch: Batch, settings: Settings, solution: Solution, shaky: np.ndarray
) -> None:
    """A running median hides narrow peaks too, and keeps outliers that come in a clump."""
    suspect = rounds.unsettled(solution) | (shaky & (solution.status == Status.CONVERGED))
    if not len(fits := np.flatnonzero(suspect)):
        return
    found = solution.take(fits)
    rest = batch.take(fits).replace(scale=found.scale.copy())
    Review(rest, settings, found, None, 2).of_robust()
    better = found.cost < solution.cost[fits]
    if len(moved := fits[better]):  # each needs its scale estimated anew
        again = batch.take(moved).replace(params=found.params[:, better], missing=())
        solution.put(moved, minimize(again, settings))


def _try_more_starts(batch: Batch, settings: Settings, solution: Solution) -> None:
    starts = settings.starts
    effort = multistart.Effort(max(1024, 4 * starts), starts, min(starts, 4), 1, 0)
    found = multistart.search(for_search(batch).replace(missing=batch.free), settings, effort)
    scale = solution.scale if batch.loss in SHAPES and batch.loss != "absolute" else None
    scale = None if scale is None else np.where(scale > 0, scale, 1.0)
    again = minimize(batch.replace(params=found.reached(batch.params), scale=scale), settings)
    solution.keep_better(np.arange(len(batch)), again)
