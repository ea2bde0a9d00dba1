"""Linear fits that share x and their weights: one QR factorisation serves the whole batch.

With W J = Q R for the weights W, and the model f0 + J p, each fit is p = R^-1 Q' W (y - f0).
"""

from typing import NamedTuple

import numpy as np

from jaxfit.engine import devices
from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.evaluate import predictions
from jaxfit.status import Status

_WORST_INFLATION = 1e10  # of an error by correlation; beyond it the rank is in doubt
_WIDEST_WEIGHTS = 1e5  # Q / W magnifies the rounding of Q by their ratio
_PIECE_VALUES = 1 << 17


class Design(NamedTuple):
    """What the fits have in common, on the n points that are in use."""

    used: slice | np.ndarray
    offset: np.ndarray | None  # f0
    weight: np.ndarray | None
    project: np.ndarray  # Q'W, (p, n)
    expand: np.ndarray  # Q' / W, (p, n)
    inverse: np.ndarray  # R^-1


def shared_design(batch: Batch, settings: Settings) -> Design | None:
    """None unless the batch has one design matrix, finite and of full rank."""
    if not (settings.n_fits > 1 and batch.is_linear() and batch.moving is None):
        return None
    held = np.delete(batch.params, batch.free, 0)
    sigma = np.ones(batch.n_points) if batch.sigma is None else batch.sigma
    differs = sigma.ndim > 1 or any(x.ndim > 1 for x in batch.x) or (held != held[:, :1]).any()
    if differs or any(batch.curve.own) or not devices.is_cpu(settings.devices[0]):
        return None
    used = slice(None) if batch.gaps is None else np.flatnonzero(batch.gaps == batch.gaps)
    origin = np.array(batch.params[:, :1])
    origin[list(batch.free)] = 0
    offset, *columns = predictions(batch, origin, batch.free)[:, 0, used]
    with np.errstate(all="ignore"):
        weight = 1 / np.asarray(sigma[used], float)
        norms = np.linalg.norm(columns * weight, axis=1)
        scaled = columns * weight / norms[:, None]
    finite = all(np.isfinite(each).all() for each in (scaled, offset, *(x[used] for x in batch.x)))
    if not (finite and settings.max_steps and len(offset) > len(columns)):
        return None
    if not weight.min() * _WIDEST_WEIGHTS > weight.max() > 0:
        return None
    q, r = np.linalg.qr(scaled.T)
    if np.abs(np.diagonal(r)).min() * _WORST_INFLATION < 1:
        return None
    return Design(
        used=used,
        offset=offset if offset.any() else None,
        weight=None if batch.sigma is None else weight,
        project=np.ascontiguousarray(q.T * weight),
        expand=np.ascontiguousarray(q.T / weight),
        inverse=np.linalg.inv(r) / norms[:, None],
    )


def solve(design: Design, batch: Batch, out: Solution) -> np.ndarray:
    """Fill `out`, and return the fits that need more: with gaps, faults or bounds, or perfect."""
    size, count = design.project.shape
    step, free = max(1, _PIECE_VALUES // count), list(batch.free)
    z, mean = out.stderr, out.scale  # rows that are not needed yet
    with np.errstate(all="ignore"):
        for first in range(0, len(batch), step):
            fits = slice(first, first + step)
            y = np.asarray(batch.y[fits], float)[:, design.used]
            _add_up(design, y, z[:, fits], mean[fits], out.take(fits))
        rounding = 1e-24 * (out.tss + count * mean**2)
        done = (np.minimum(out.rss, out.tss) > rounding) & (out.chi2 < np.inf)

        for index, row in enumerate(out.params):
            row[:] = design.inverse[free.index(index)] @ z if index in free else batch.params[index]
        known, errors = batch.known_variance, np.linalg.norm(design.inverse, axis=1)[:, None]
        out.variance[:] = known if known < np.inf else out.chi2 / (count - size)
        np.multiply(errors, np.sqrt(out.variance), out.stderr)
    unit = design.inverse / errors
    out.pairs[:] = (unit @ unit.T)[np.tri(size, k=-1, dtype=bool)][:, None]
    out.cost[:], out.scale[:], out.status[:] = out.chi2, np.nan, Status.CONVERGED
    out.n_points[:], out.dof[:], out.steps[:] = count, count - size, 1
    if batch.bounds is not None:
        done &= (batch.clipped(out.params) == out.params).all(0)
    return np.flatnonzero(~done)


def _add_up(design: Design, y: np.ndarray, z: np.ndarray, mean: np.ndarray, out: Solution) -> None:
    """z = Q'W (y - f0), the mean and the sums, for so few fits that they stay in the cache.

    Each sum is a product with a vector, which is several times quicker than `sum` on short rows.
    """
    ones = np.ones(y.shape[1])
    np.matmul(y, ones / len(ones), mean)
    scratch = y - mean[:, None]
    np.matmul(np.square(scratch, scratch), ones, out.tss)
    y = y if design.offset is None else y - design.offset
    for direction, row in zip(design.project, z, strict=True):
        np.matmul(y, direction, row)
    residuals = np.subtract(y, np.matmul(z.T, design.expand, scratch), scratch)
    np.matmul(np.abs(residuals, scratch), ones, out.absolute)
    np.matmul(np.square(scratch, scratch), ones, out.rss)
    out.chi2[:] = out.rss if design.weight is None else scratch @ design.weight**2
