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
    y, count = batch.along_x(batch.used_y()), solution.n_points
    with np.errstate(all="ignore"):
        y = np.nan_to_num(y - np.nansum(y, 1, keepdims=True) / count[:, None])
        limit = solution.tss * np.minimum(3 / np.sqrt(count), 0.45)
        return explains_nothing(solution) & (neighbourliness(y) < limit)


def neighbourliness(rows: np.ndarray) -> np.ndarray:
    """The larger sum of products at a lag of 1 or 2: any oscillation shows at one of the two."""
    sums = [np.einsum("fn,fn->f", rows[:, lag:], rows[:, :-lag]) for lag in (1, 2)]
    return np.abs(sums).max(0)
