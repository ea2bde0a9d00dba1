"""Confidence intervals: Wald, profile and bootstrap. The last two are batches for the engine."""

import numpy as np

from jaxfit.engine import pipeline
from jaxfit.engine.batch import Batch, Selection, Settings, Solution
from jaxfit.engine.evaluate import predictions
from jaxfit.engine.workers import each_block, split
from jaxfit.model.numpy_calls import on_host
from jaxfit.results.curves import checked_residuals
from jaxfit.results.derived import standard_errors
from jaxfit.results.outcome import Outcome
from jaxfit.status import Status

Ends = dict[str, np.ndarray]
MAX_RESAMPLES = 100_000
_FAR = 1e8  # standard errors, beyond which an end counts as open


def intervals(
    outcome: Outcome, level: float, method: str, resamples: int, seed: int
) -> tuple[Ends, Ends]:
    if method not in ("wald", "profile", "bootstrap"):
        raise ValueError(f"method must be 'wald', 'profile' or 'bootstrap', not {method!r}")
    width, values, errors = outcome.quantile(level), outcome.values(), standard_errors(outcome)
    with np.errstate(invalid="ignore"):
        halves = {name: np.where(error == 0, 0, width * error) for name, error in errors.items()}
    low, high = (
        {name: values[name] + sign * half for name, half in halves.items()} for sign in (-1, 1)
    )
    if method == "wald":
        return low, high
    if outcome.is_global:
        raise ValueError(f"a global fit has no {method} intervals; use method='wald'")
    if method == "bootstrap" and not 2 / (1 - level) - 1 <= resamples <= MAX_RESAMPLES:
        raise ValueError(
            f"resamples must lie between {2 / (1 - level) - 1:.0f} and {MAX_RESAMPLES:,} at this "
            f"level, not {resamples}"
        )

    parameters, solution = outcome.problem.parameters, outcome.solution
    copies = 2 * solution.n_free if method == "profile" else resamples
    count = len(solution) * copies
    settings = outcome.settings._replace(
        method="lm",
        starts=0,
        single_precision=False,
        tol=1e-3,
        n_fits=count if count > 32 else 1,
        max_steps=500,
    )
    ends = np.full((2, solution.n_free, len(solution)), np.nan)

    def work(block: Selection, settings: Settings) -> None:
        batch, found = outcome.batch(block), solution.take(block)
        residuals = checked_residuals(batch, found, outcome.settings.single_precision)
        if method == "profile":
            ends[..., block] = _profile(batch, settings, found, width[block])
        else:
            fits = np.arange(len(solution))[block] if outcome.fits is None else outcome.fits[block]
            seeds = [np.random.default_rng([seed, fit]) for fit in fits]
            ends[..., block] = _bootstrap(
                batch, settings, found, residuals, seeds, level, resamples
            )

    # Only an optimum has an interval around it.
    usable = np.flatnonzero(solution.status <= Status.UNDETERMINED)
    blocks = []
    for run in outcome.problem.blocks(fits=np.asarray(outcome.select(usable))):
        points = (
            outcome.problem.data.layout.points
            if outcome.problem.data.lengths is None
            else solution.n_points[usable[run]].max()
        )
        blocks += [
            usable[run][part] for part in split(len(usable[run]), int(np.prod(points)) * copies)
        ]
    each_block(work, blocks, settings, None)
    for place, index in enumerate(parameters.free):
        low[parameters.names[index]], high[parameters.names[index]] = ends[:, place]
    for name, tie in zip(parameters.tied, parameters.ties, strict=True):
        if len(tie.names) == 1:  # its interval is the image of that one parameter's
            with on_host():
                images = [np.asarray(tie((), each[tie.names[0]])) for each in (low, values, high)]
            low[name], high[name] = np.min(images, axis=0), np.max(images, axis=0)
    return low, high


def _profile(batch: Batch, settings: Settings, found: Solution, width: np.ndarray) -> np.ndarray:
    """`(2, p, fits)`: where the cost, minimised over the other parameters, has risen enough.

    The square root of the rise is nearly linear in the distance, so secant steps find it quickly.
    """
    size, count, free = found.n_free, len(found), np.array(batch.free)
    side, place, fit = (grid.ravel() for grid in np.indices((2, size, count)))
    sign, index = 2.0 * side - 1, free[place]
    centre, error = found.params[index, fit], found.stderr[place, fit]
    unit = np.where(np.isfinite(error), error, np.abs(centre) + (centre == 0))
    limit = sign * np.inf if batch.bounds is None else batch.bounds[side, index, fit]
    room = np.abs(limit - centre)
    with np.errstate(all="ignore"):
        # How the others follow, to first order, per unit of distance.
        follow = np.zeros((len(found.params), len(fit)))
        follow[free] = np.nan_to_num(
            sign * found.covariance()[fit, place].T / error**2, posinf=0, neginf=0
        )
        inner, inner_rise, anchor = np.zeros(len(fit)), np.zeros(len(fit)), found.params[:, fit]
        outer, outer_rise = np.full(len(fit), np.inf), np.full(len(fit), np.inf)
        distance, ends = np.minimum(width[fit] * unit, room), np.where(error == 0, centre, limit)
    active = np.flatnonzero(
        (distance > 0) & np.isfinite(found.variance[fit]) & (found.variance[fit] > 0)
    )

    for attempt in range(80):
        if not len(active):
            break
        trial, columns = batch.take(fit[active]), np.arange(len(active))
        value = np.where(distance >= room, limit, centre + sign * distance)[active]
        trial.params = anchor[:, active] + follow[:, active] * (distance - inner)[active]
        trial.bounds = trial.open_bounds()
        trial.bounds[:, index[active], columns] = value
        result = pipeline.minimize(trial, settings)
        # The tangent can overshoot into another valley; the last point inside is the safe start.
        with np.errstate(all="ignore"):
            rise = np.sqrt(
                np.maximum(result.cost - found.cost[fit[active]], 0) / found.variance[fit[active]]
            )
            doubtful = np.flatnonzero(
                ~(rise < 1.5 * width[fit[active]]) | (result.status != Status.CONVERGED)
            )
        if len(doubtful):
            retry = trial.take(doubtful).replace(params=anchor[:, active[doubtful]])
            result.keep_better(doubtful, pipeline.minimize(retry, settings))
        with np.errstate(all="ignore"):
            rise = np.sqrt(
                np.maximum(result.cost - found.cost[fit[active]], 0) / found.variance[fit[active]]
            )
            rise, here = (
                np.nan_to_num(rise / width[fit[active]], nan=np.inf, posinf=np.inf),
                distance[active],
            )
            inside = rise < 1
            moved = active[inside]
            slope = (rise - inner_rise[active]) / (here - inner[active])
            follow[:, moved] = np.nan_to_num(
                (result.params[:, inside] - anchor[:, moved]) / (here - inner[active])[inside],
                posinf=0,
                neginf=0,
            )
            inner[moved], inner_rise[moved], anchor[:, moved] = (
                here[inside],
                rise[inside],
                result.params[:, inside],
            )
            outer[active[~inside]], outer_rise[active[~inside]] = here[~inside], rise[~inside]

            low, high = inner[active], outer[active]
            between = low + (1 - inner_rise[active]) * (high - low) / (
                outer_rise[active] - inner_rise[active]
            )
            between = np.where((attempt % 3 == 2) | ~(between > low), (low + high) / 2, between)
            onward = np.minimum(here + np.where(slope > 0, (1 - rise) / slope, np.inf), 4 * here)
            distance[active] = np.minimum(
                np.where(np.isfinite(high), between, onward), room[active]
            )
            met = np.abs(rise - 1) < 1e-3
            closed = met | (high - low < 1e-6 * low)
            answer = np.where(met & (slope > 0), here + (1 - rise) / slope, here)
            ends[active[closed]] = (
                centre[active] + sign[active] * np.minimum(answer, room[active])
            )[closed]
            active = active[
                ~(closed | (inside & ((here >= room[active]) | (here > _FAR * unit[active]))))
            ]
    return ends.reshape(2, size, count)


def _bootstrap(
    batch: Batch,
    settings: Settings,
    found: Solution,
    residuals: np.ndarray,
    seeds: list[np.random.Generator],
    level: float,
    resamples: int,
) -> np.ndarray:
    """`(2, p, fits)`: the bootstrap-t interval, from refits of simulated data."""
    fitted, free = predictions(batch, found.params)[0], list(batch.free)
    sigma = np.broadcast_to(1.0 if batch.sigma is None else batch.sigma, fitted.shape)
    y = np.full((len(batch), resamples, batch.n_points), np.nan)
    for i, random in enumerate(seeds):
        used = np.flatnonzero(residuals[i] == residuals[i])
        shape = resamples, len(used)
        if batch.loss == "poisson":
            y[i][:, used] = random.poisson(fitted[i, used], shape)
        elif batch.known_variance == 1 and batch.loss == "squared":
            y[i][:, used] = random.normal(fitted[i, used], sigma[i, used], shape)
        else:
            pool = residuals[i, used] / sigma[i, used]
            pool = (pool - (pool.mean() if batch.loss == "squared" else np.median(pool))) * np.sqrt(
                len(used) / max(found.dof[i], 1)
            )
            y[i][:, used] = fitted[i, used] + sigma[i, used] * random.choice(pool, shape)
    copies = batch.take(np.repeat(np.arange(len(batch)), resamples)).replace(
        y=y.reshape(-1, batch.n_points)
    )
    again = pipeline.fit_batch(copies, settings)
    with np.errstate(all="ignore"):
        shift = again.params[free] - copies.params[free]
        # A refit that fails counts as beyond the end on its side; many leave that end open.
        ratio = np.where(
            np.isfinite(again.stderr),
            np.nan_to_num(shift / again.stderr),
            np.where(shift > 0, -np.inf, np.inf),
        )
        ratio = np.sort(ratio.reshape(len(free), len(batch), resamples), axis=2)
        rank = int((resamples + 1) * (1 - level) / 2 + 1e-9)
        ends = (
            found.params[free] - np.stack([ratio[..., -rank], ratio[..., rank - 1]]) * found.stderr
        )
    ends = np.where(np.isinf(found.stderr), np.array([-np.inf, np.inf])[:, None, None], ends)
    if batch.bounds is None:
        return ends
    # The ratio would reflect refits that pile up on a bound to its far side.
    lower, upper = batch.bounds[:, free]
    refits = np.sort(again.params[free].reshape(ratio.shape), axis=2)
    quantiles = np.stack([refits[..., rank - 1], refits[..., -rank]])
    piled = (quantiles[0] <= lower) | (quantiles[1] >= upper)
    return np.where(piled, quantiles, np.clip(ends, lower, upper))
