"""Confidence intervals: Wald, profile and bootstrap. The last two are batches for the engine."""

import math
from collections.abc import Callable

import numpy as np

from jaxfit.engine.batch import Selection, Settings
from jaxfit.engine.workers import each_block, split
from jaxfit.model.numpy_calls import on_host
from jaxfit.results.bootstrap import bootstrap
from jaxfit.results.derived import standard_errors
from jaxfit.results.outcome import Outcome
from jaxfit.results.profile import profile
from jaxfit.results.residuals import checked_residuals
from jaxfit.status import Status

Ends = dict[str, np.ndarray]
MAX_RESAMPLES = 100_000


def intervals(
    outcome: Outcome, level: float, method: str, resamples: int, seed: int
) -> tuple[Ends, Ends]:
    """The lower and the upper ends by name, each `(fits,)`."""
    if method not in ("wald", "profile", "bootstrap"):
        raise ValueError(f"method must be 'wald', 'profile' or 'bootstrap', not {method!r}")
    width, values = outcome.quantile(level), outcome.values()
    low, high = {}, {}
    for name, error in standard_errors(outcome).items():
        with np.errstate(invalid="ignore"):
            half = np.where(error == 0, 0, width * error)
        low[name], high[name] = values[name] - half, values[name] + half
    if method == "wald":
        return low, high
    if outcome.is_global:
        raise ValueError(f"a global fit has no {method} intervals; use method='wald'")

    if method == "profile":
        ends = _profile_ends(outcome, width)
    else:
        ends = _bootstrap_ends(outcome, level, resamples, seed)
    parameters = outcome.problem.parameters
    for place, name in enumerate(parameters.free_names):
        low[name], high[name] = ends[:, place]
    for name, tie in zip(parameters.tied, parameters.ties, strict=True):
        if len(tie.names) == 1:  # its interval is the image of that one parameter's
            with on_host():
                images = [np.asarray(tie((), each[tie.names[0]])) for each in (low, values, high)]
            low[name], high[name] = np.min(images, axis=0), np.max(images, axis=0)
    return low, high


def _profile_ends(outcome: Outcome, width: np.ndarray) -> np.ndarray:
    def ends(block: Selection, settings: Settings) -> np.ndarray:
        batch, found = outcome.batch(block), outcome.solution.take(block)
        checked_residuals(outcome, block, batch)
        return profile(batch, settings, found, width[block])

    return _by_block(ends, outcome, 2 * outcome.solution.n_free)


def _bootstrap_ends(outcome: Outcome, level: float, resamples: int, seed: int) -> np.ndarray:
    fewest = 2 / (1 - level) - 1
    if not fewest <= resamples <= MAX_RESAMPLES:
        raise ValueError(
            f"resamples must lie between {fewest:.0f} and {MAX_RESAMPLES:,} at this level, "
            f"not {resamples}"
        )

    def ends(block: Selection, settings: Settings) -> np.ndarray:
        batch, found = outcome.batch(block), outcome.solution.take(block)
        residuals = checked_residuals(outcome, block, batch)
        # Seeded by its place in the whole batch, a fit gets the same interval when picked out.
        generators = [
            np.random.default_rng([seed, fit]) for fit in np.asarray(outcome.select(block))
        ]
        return bootstrap(batch, settings, found, residuals, generators, level, resamples)

    return _by_block(ends, outcome, resamples)


def _by_block(
    ends_of: Callable[[Selection, Settings], np.ndarray], outcome: Outcome, refits: int
) -> np.ndarray:
    """`(2, p, fits)`: the ends, from blocks that have room for so many `refits` of each fit."""
    data, solution = outcome.problem.data, outcome.solution
    count = len(solution) * refits
    settings = outcome.settings._replace(
        method="lm",
        starts=0,
        single_precision=False,
        tol=1e-3,
        n_fits=count if count > 32 else 1,
        max_steps=500,
    )
    # Only an optimum has an interval around it.
    usable = np.flatnonzero(solution.status <= Status.UNDETERMINED)
    blocks = []
    for run in outcome.problem.blocks(fits=np.asarray(outcome.select(usable))):
        fits = usable[run]
        is_ragged = data.lengths is not None
        points = int(solution.n_points[fits].max()) if is_ragged else math.prod(data.layout.points)
        blocks += [fits[part] for part in split(len(fits), points * refits)]
    ends = np.full((2, solution.n_free, len(solution)), np.nan)

    def work(block: Selection, settings: Settings) -> None:
        ends[..., block] = ends_of(block, settings)

    each_block(work, blocks, settings, None)
    return ends
