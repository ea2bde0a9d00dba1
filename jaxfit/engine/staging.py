"""Copy a batch, a chunk at a time, into the fixed shapes that a kernel takes."""

import collections
import contextlib
import math
from typing import Any

import jax
import numpy as np

from jaxfit.engine.batch import Batch
from jaxfit.engine.resident import DeviceRows
from jaxfit.engine.spec import Control, Spec
from jaxfit.engine.tiles import Chunk

# Fresh memory costs a page fault for every 4 kB, which is more than the copy. Buffers are reused.
_BUFFER_BYTES = 5 << 19
_spare: collections.deque[np.ndarray] = collections.deque(maxlen=32)


class Buffers:
    """Hands out arrays for a kernel to read. Leave the context only once the kernel has ended."""

    def __init__(self) -> None:
        self._borrowed: list[np.ndarray] = []

    def empty(self, shape: tuple[int, ...], dtype: Any = float) -> np.ndarray:
        """If large, on a 64-byte boundary, where XLA reads it in place instead of copying it."""
        size = math.prod(shape)
        if size < 4096:
            return np.empty(shape, dtype)
        raw = np.empty(max(size * np.dtype(dtype).itemsize + 64, _BUFFER_BYTES), np.uint8)
        if len(raw) == _BUFFER_BYTES:
            with contextlib.suppress(IndexError):
                raw = _spare.pop()
            self._borrowed.append(raw)
        return np.ndarray(shape, dtype, raw, -raw.ctypes.data % 64)

    def padded(self, values: np.ndarray, width: int) -> np.ndarray:
        """A flat copy in 64 bits, with NaN up to `width`."""
        flat = self.empty((width,), complex if values.dtype.kind == "c" else float)
        flat[: values.size], flat[values.size :] = values.ravel(), np.nan
        return flat

    def __enter__(self) -> "Buffers":
        return self

    def __exit__(self, *_: Any) -> None:
        _spare.extend(self._borrowed)


def settings_of(batch: Batch, fits: slice | int) -> np.ndarray:
    """Each fit's parameters, then any lower and upper bounds of the free ones, then any scale."""
    parts = [batch.params[:, fits]]
    if batch.bounds is not None:
        parts += [side[list(batch.free), fits] for side in batch.bounds]
    if batch.scale is not None:
        parts.append(batch.scale[None, fits])
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class Staging:
    """A kernel's arguments: buffers of its fixed shapes, refilled for each chunk."""

    def __init__(self, batch: Batch, spec: Spec, device: Any, buffers: Buffers) -> None:
        self.batch, self.plan, self.device = batch, spec.plan, device
        plan, n_points = spec.plan, batch.n_points
        dtype = np.dtype(spec.precisions[-1])
        # Rows a power of two apart would share cache sets when a tile is turned.
        width = plan.width + 64 // dtype.itemsize * (plan.cpu and plan.lanes > 0)
        self.copies: list[tuple[np.ndarray, Any]] = []

        def buffer(array: Any, own: bool) -> Any:
            if isinstance(array, DeviceRows) and not plan.cpu:
                return array
            if own:
                self.copies.append((buffers.empty((plan.chunk, width), dtype), array))
                return self.copies[-1][0]
            return buffers.padded(np.asarray(array), plan.width)

        self.y = buffer(batch.y, True)
        self.gaps = buffer(np.zeros(n_points) if batch.gaps is None else batch.gaps, False)
        self.sigma = None if batch.sigma is None else buffer(batch.sigma, batch.sigma.ndim == 2)
        pairs = zip(batch.arrays, batch.curve.own, strict=True)
        self.arrays = [
            buffer(a, own) if own or batch.curve.pointwise else np.asarray(a) for a, own in pairs
        ]
        self.settings = buffers.empty((spec.n_settings, plan.chunk))

    def fill(self, fits: slice, control: Control) -> tuple[Any, ...]:
        batch, count, settings = self.batch, fits.stop - fits.start, self.settings
        for buffer, source in self.copies:
            with np.errstate(over="ignore"):
                buffer[:count, : batch.n_points] = source[fits]
        settings[:, :count] = settings_of(batch, fits)
        if not batch.curve.pointwise and self.plan.lanes:
            # Idle lanes still run the model, and a loop inside it might never end on stray values.
            settings[:, count:] = settings[:, :1]
            for buffer, _ in self.copies:
                buffer[count:] = buffer[0]
        header = np.array([count, *control[1:], *batch.numbers], float)
        arguments = header, settings, Chunk(self.y, self.gaps, self.sigma, self.arrays)
        if self.plan.cpu:
            return arguments
        with jax.enable_x64(True):
            staged = jax.tree.map(
                lambda a: a[fits].padded(self.plan.chunk) if isinstance(a, DeviceRows) else a,
                arguments,
            )
            return jax.device_put(staged, self.device)
