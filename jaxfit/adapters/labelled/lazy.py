"""A job as a Dask graph, with one fitting task for each chunk of the batch."""

import contextlib
import functools
import math
import pickle
from dataclasses import replace
from typing import Any

import numpy as np

from jaxfit.adapters.labelled.extras import is_lazy, require
from jaxfit.adapters.labelled.job import POINT_INPUTS, Job, Key
from jaxfit.engine.workers import limit_threads
from jaxfit.results.report import columns


def fit_lazily(job: Job, inputs: dict[Key, Any]) -> dict[str, Any]:
    """Each result by name, as a Dask array `(*batch)`."""
    da = require("dask.array", "dask")
    dtypes = job.rehearse(inputs)
    # By the time of computing, a variable that the model reads may have moved on, as in a loop.
    with contextlib.suppress(TypeError, pickle.PicklingError):
        job = replace(job, model=pickle.loads(pickle.dumps(job.model)))
    y = inputs["y",]
    rank = y.ndim - job.n_point_axes
    chunked, constants = {}, {}
    for key, value in inputs.items():
        axes_of_one_fit = job.n_point_axes if key[0] in POINT_INPUTS else 0
        if key == ("y",) or is_lazy(value) or np.ndim(value) > axes_of_one_fit:
            chunked[key] = value
        else:
            constants[key] = value.copy() if isinstance(value, np.ndarray) else value
    chunks = _batch_chunks(y, list(chunked.values()), rank, bool(job.options.get("shared")))
    operands: list[Any] = []
    for value in chunked.values():
        # Axes of points, and those along which the value is broadcast, stay whole.
        own = [c if size == sum(c) else -1 for c, size in zip(chunks, value.shape, strict=False)]
        own += [-1] * (value.ndim - rank)
        array = value.rechunk(own) if is_lazy(value) else da.from_array(value, tuple(own))
        operands += [array, tuple(range(value.ndim))]
    table = da.blockwise(
        functools.partial(_fit_chunk, job, constants, list(chunked)),
        (*range(rank), y.ndim),
        *operands,
        new_axes={y.ndim: len(dtypes)},
        concatenate=True,
        meta=np.empty((0,) * (rank + 1)),
        token="jaxfit",
    )
    return {name: table[..., i].astype(dtype) for i, (name, dtype) in enumerate(dtypes.items())}


def _fit_chunk(job: Job, constants: dict[Key, Any], keys: list[Key], *chunks: Any) -> np.ndarray:
    """The results of one chunk, `(*batch, results)`."""
    inputs = constants | dict(zip(keys, chunks, strict=True))
    with limit_threads(1):  # Dask already runs a task on each core
        return np.stack(list(columns(job.fit(inputs, False)).values()), axis=-1, dtype=float)


def _batch_chunks(y: Any, arrays: list[Any], rank: int, is_global: bool) -> list[tuple[int, ...]]:
    """Along each axis the first lazy array's chunks, cut down if whole curves make them large."""
    import dask

    lazy = [array for array in arrays if is_lazy(array)]
    chunks = [
        next((array.chunks[axis] for array in lazy if array.shape[axis] == size), (size,))
        for axis, size in enumerate(y.shape[:rank])
    ]
    if is_global and any(len(sizes) > 1 for sizes in chunks):
        raise ValueError(
            "shared parameters tie all the fits together, but the batch is in several chunks; "
            "join them with .chunk(-1), or load the data with .compute()"
        )
    largest = (*map(max, chunks), *y.shape[rank:])
    limit = dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
    split_curves = is_lazy(y) and math.prod(y.numblocks[rank:]) > 1
    if is_global or not split_curves or math.prod(largest) * y.dtype.itemsize <= limit:
        return chunks
    wanted = ("auto",) * rank + (-1,) * (y.ndim - rank)
    return list(dask.array.core.normalize_chunks(wanted, y.shape, dtype=y.dtype)[:rank])
