"""The rules that `Fit` and `Landscape` share."""

from collections.abc import Container
from typing import Any

import numpy as np


def check_level(level: Any) -> None:
    is_number = np.ndim(level) == 0 and np.asarray(level).dtype.kind == "f"
    if not is_number or not 0 < level < 1:
        raise ValueError(f"level is a probability between 0 and 1, such as 0.95, not {level!r}")


def picked(shape: tuple[int, ...], key: Any) -> tuple[np.ndarray, ...]:
    """For each axis of `shape`, the positions that indexing with `key` picks.

    Each axis's index is broadcast, so the cost is that of the selection, not of the batch.
    """
    return tuple(np.broadcast_to(grid, shape)[key] for grid in np.indices(shape, sparse=True))


def unused_name(name: str, taken: Container[str]) -> str:
    """A result that a parameter's name would hide gets the prefix `fit_`."""
    return unused_name("fit_" + name, taken) if name in taken else name
