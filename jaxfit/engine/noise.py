"""Fits of mere noise, which in a large batch are not worth pursuing."""

import numpy as np

from jaxfit.engine.batch import Batch, Solution


def explains_nothing(solution: Solution) -> np.ndarray:
    """Fits of enough varying points that do no better than chance would beside a constant."""
    with np.errstate(all="ignore"):
        chance = (4 * solution.n_free + 12) * solution.rss / solution.dof
        explained = solution.tss - solution.rss
        return (solution.n_points >= 16) & (solution.tss > 0) & (explained < chance)


def only_noise(batch: Batch, solution: Solution) -> np.ndarray:
    """Fits that explain nothing, of data in which no point tells of the next."""
    y, count = batch.used_y(), solution.n_points
    if len(batch.x) == 1:
        order = np.argsort(batch.x[0], axis=-1, kind="stable")
        y = y[:, order] if order.ndim == 1 else np.take_along_axis(y, order, 1)
    flat = explains_nothing(solution)
    with np.errstate(all="ignore"):
        y = np.nan_to_num(y - np.nansum(y, 1, keepdims=True) / count[:, None])
        limit = solution.tss * np.minimum(3 / np.sqrt(count), 0.45)
        for lag in 1, 2:  # a fast oscillation shows at one of the two
            flat &= np.abs(np.einsum("fn,fn->f", y[:, lag:], y[:, :-lag])) < limit
    return flat
