"""One small fit's arguments as one vector, since passing each costs as much as a step.

It holds rows of the kernel's width (y, sigma if there is one, what the model reads), then the
fit's settings, then the header.
"""

import numpy as np
from jax import Array

from jaxfit.engine.batch import Batch
from jaxfit.engine.kernel import fit_chunk
from jaxfit.engine.spec import Control, Spec
from jaxfit.engine.staging import settings_of
from jaxfit.engine.tiles import Chunk

MAX_PACKED = 4096  # points


def can_pack(batch: Batch, spec: Spec) -> bool:
    small = len(batch) == spec.plan.chunk == 1 and spec.plan.width <= MAX_PACKED
    own = zip(batch.arrays, batch.curve.own, strict=True)
    return small and batch.curve.pointwise and all(o or a.dtype.kind != "c" for a, o in own)


def pack(batch: Batch, spec: Spec, control: Control) -> np.ndarray:
    width, count = spec.plan.width, batch.n_points
    rows = (
        (batch.y, *batch.arrays) if batch.sigma is None else (batch.y, batch.sigma, *batch.arrays)
    )
    tail = [*settings_of(batch, 0).tolist(), 1, *control[1:], *batch.numbers.tolist()]
    vector = np.empty(len(rows) * width + len(tail))
    for index, row in enumerate(rows):
        vector[index * width : index * width + count] = row
    if batch.gaps is not None:
        vector[:count] += batch.gaps
    vector[count:width] = np.nan
    vector[-len(tail) :] = tail
    return vector


def fit_packed(spec: Spec, vector: Array) -> Array:
    width, weighted = spec.plan.width, spec.sigma_rank > 0
    end = (1 + weighted + len(spec.curve.own)) * width
    y, *rows = vector[:end].reshape(-1, width)
    sigma = rows.pop(0) if weighted else None
    arrays = [row[None] if own else row for row, own in zip(rows, spec.curve.own, strict=True)]
    settings, header = vector[end : end + spec.n_settings], vector[end + spec.n_settings :]
    return fit_chunk(
        spec, header, settings[:, None], Chunk(y[None], np.zeros(width), sigma, arrays)
    )
