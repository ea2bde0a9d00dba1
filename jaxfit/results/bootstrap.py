"""Bootstrap-t intervals, from refits of simulated data."""

import numpy as np

from jaxfit.engine import pipeline
from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.evaluate import predictions


def bootstrap(
    batch: Batch,
    settings: Settings,
    found: Solution,
    residuals: np.ndarray,
    generators: list[np.random.Generator],
    level: float,
    resamples: int,
) -> np.ndarray:
    """`(2, p, fits)`: both ends for each free parameter. Each fit has a generator of its own."""
    free, rank = list(batch.free), int((resamples + 1) * (1 - level) / 2 + 1e-9)

    def quantiles(values: np.ndarray) -> np.ndarray:
        """`(p, fits * resamples)` -> `(2, p, fits)`, the lower one first."""
        ordered = np.sort(values.reshape(len(free), len(batch), resamples), axis=2)
        return np.stack([ordered[..., rank - 1], ordered[..., -rank]])

    y = _simulated(batch, found, residuals, generators, resamples)
    copies = batch.take(np.repeat(np.arange(len(batch)), resamples))
    again = pipeline.fit_batch(copies.replace(y=y.reshape(-1, batch.n_points)), settings)
    with np.errstate(all="ignore"):
        shift = again.params[free] - copies.params[free]
        # A refit that fails counts as beyond the end on its side; many leave that end open.
        beyond = np.where(shift > 0, -np.inf, np.inf)
        ratio = np.where(np.isfinite(again.stderr), np.nan_to_num(shift / again.stderr), beyond)
        ends = found.params[free] - quantiles(ratio)[::-1] * found.stderr
    ends[:, np.isinf(found.stderr)] = [[-np.inf], [np.inf]]
    if batch.bounds is None:
        return ends
    # The ratio would reflect refits that pile up on a bound to its far side.
    lower, upper = batch.bounds[:, free]
    plain = quantiles(again.params[free])
    piled = (plain[0] <= lower) | (plain[1] >= upper)
    return np.where(piled, plain, np.clip(ends, lower, upper))


def _simulated(
    batch: Batch,
    found: Solution,
    residuals: np.ndarray,
    generators: list[np.random.Generator],
    resamples: int,
) -> np.ndarray:
    """`(fits, resamples, points)`: drawn from the noise if it is known, else from the residuals."""
    fitted = predictions(batch, found.params)[0]
    sigma = np.broadcast_to(1.0 if batch.sigma is None else batch.sigma, fitted.shape)
    y = np.full((len(batch), resamples, batch.n_points), np.nan)
    for i, random in enumerate(generators):
        used = np.flatnonzero(~np.isnan(residuals[i]))
        shape = resamples, len(used)
        if batch.loss == "poisson":
            y[i][:, used] = random.poisson(fitted[i, used], shape)
        elif batch.known_variance == 1 and batch.loss == "squared":
            y[i][:, used] = random.normal(fitted[i, used], sigma[i, used], shape)
        else:
            pool = residuals[i, used] / sigma[i, used]
            pool -= pool.mean() if batch.loss == "squared" else np.median(pool)
            pool *= np.sqrt(len(used) / max(found.dof[i], 1))  # residuals are smaller than noise
            y[i][:, used] = fitted[i, used] + sigma[i, used] * random.choice(pool, shape)
    return y
