"""Copy a batch, a chunk at a time, into the fixed shapes that a kernel takes."""

import collections
import contextlib
from typing import Any

import jax
import numpy as np

from jaxfit.engine.batch import Batch
from jaxfit.engine.resident import DeviceRows
from jaxfit.engine.spec import Control, Spec
from jaxfit.engine.tiles import Chunk

# Fresh memory costs a page fault for every 4 kB, which is more than the copy. Buffers are reused.
_BUFFER_VALUES = 5 << 16
_spare: collections.deque[np.ndarray] = collections.deque(maxlen=32)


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

    def __init__(self, batch: Batch, spec: Spec, device: Any) -> None:
        self.batch, self.plan, self.device = batch, spec.plan, device
        plan, n_points = spec.plan, batch.n_points
        dtype = np.dtype(spec.precisions[-1])
        # Rows a power of two apart would share cache sets when a tile is turned.
        width = plan.width + 64 // dtype.itemsize * (plan.cpu and plan.lanes > 0)
        self.borrowed: list[np.ndarray] = []
        self.copies: list[tuple[np.ndarray, Any]] = []

        def buffer(array: Any, own: bool) -> Any:
            if isinstance(array, DeviceRows) and not plan.cpu:
                return array
            if own:
                self.copies.append((self._empty((plan.chunk, width), dtype), array))
                return self.copies[-1][0]
            shared = np.zeros(plan.width, complex if array.dtype.kind == "c" else float)
            shared[:n_points] = array
            return shared

        self.y = buffer(batch.y, True)
        self.gaps = np.empty(plan.width)
        self.gaps[n_points:] = np.nan
        self.gaps[:n_points] = 0 if batch.gaps is None else batch.gaps
        self.sigma = None if batch.sigma is None else buffer(batch.sigma, batch.sigma.ndim == 2)
        pairs = zip(batch.arrays, batch.curve.own, strict=True)
        self.arrays = [
            buffer(a, own) if own or batch.curve.pointwise else np.asarray(a) for a, own in pairs
        ]
        self.settings = self._empty((spec.n_settings, plan.chunk))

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

    def _empty(self, shape: tuple[int, int], dtype: Any = float) -> np.ndarray:
        """If large, on a 64-byte boundary, where XLA reads it in place instead of copying it."""
        size = shape[0] * shape[1]
        if size < 4096:
            return np.empty(shape, dtype)
        raw = np.empty(max(size + 8, _BUFFER_VALUES))
        if len(raw) == _BUFFER_VALUES:
            with contextlib.suppress(IndexError):
                raw = _spare.pop()
            self.borrowed.append(raw)
        skip = -raw.ctypes.data % 64 // 8
        return raw[skip:].view(dtype)[:size].reshape(shape)

    def release(self) -> None:
        """Hand the buffers back, once the last kernel that reads them has ended."""
        _spare.extend(self.borrowed)
