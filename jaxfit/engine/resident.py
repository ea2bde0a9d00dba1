"""Data that are already on an accelerator, and results that stay there."""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.engine.batch import Solution


@jax.jit
def _gather(array: jax.Array, index: jax.Array) -> jax.Array:
    return array[index].astype(np.float64)


def _rounded_up(count: int) -> int:
    """To a power of four, so that few shapes are compiled."""
    return 4 ** int(np.ceil(np.log2(count) / 2))


class DeviceRows:
    """Some rows of a `(fits, points)` JAX array. Selecting moves no data; only reading does."""

    ndim = 2

    def __init__(self, array: jax.Array, index: range | np.ndarray | None = None) -> None:
        self.array, self.index = array, range(len(array)) if index is None else index
        self.shape = len(self.index), array.shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, fits: Any) -> Any:
        if isinstance(fits, slice):
            return DeviceRows(self.array, self.index[fits])
        if isinstance(fits, np.ndarray):
            return DeviceRows(self.array, self._numbers(fits))
        return np.asarray(self)[fits]

    def _numbers(self, fits: np.ndarray) -> np.ndarray:
        index = self.index
        return index.start + index.step * fits if isinstance(index, range) else index[fits]

    def padded(self, count: int) -> jax.Array:
        """`count` rows on the device, the last one repeated, so that few shapes are compiled."""
        with jax.enable_x64(True):
            return _gather(self.array, self._numbers(np.minimum(np.arange(count), len(self) - 1)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if not len(self):
            return np.empty(self.shape)
        return np.array(self.padded(_rounded_up(len(self))), dtype)[: len(self)]


class DeviceSolution(Solution):
    """A solution whose table is fetched only when something other than its status is read."""

    def __init__(
        self, on_device: jax.Array, status: np.ndarray, n_params: int, n_free: int
    ) -> None:
        self.on_device, self._status = on_device, status
        self.n_params, self.n_free = n_params, n_free

    @cached_property
    def table(self) -> np.ndarray:  # type: ignore[override]
        return np.array(self.on_device)

    status = property(lambda self: self._status)

    def __reduce__(self) -> tuple[Any, ...]:
        return Solution, (self.table, self.n_params, self.n_free)

    @classmethod
    def patched(
        cls, table: jax.Array, status: np.ndarray, fits: np.ndarray, patch: Solution
    ) -> "DeviceSolution":
        status[fits] = patch.status
        if len(patch):
            which = np.minimum(np.arange(_rounded_up(len(patch))), len(patch) - 1)
            with jax.enable_x64(True):
                table = table.at[:, jnp.asarray(fits[which])].set(patch.table[:, which])
        return cls(table, status, patch.n_params, patch.n_free)
