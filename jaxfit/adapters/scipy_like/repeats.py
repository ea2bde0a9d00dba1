"""The same call again on new data, as in a loop, without posing the problem anew.

Checking and posing a call takes several times as long as a small fit. A plain call that succeeded
leaves its batch here as a pattern, under a key that covers everything the model can read.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxfit.cache import Cache
from jaxfit.engine import local, rounds
from jaxfit.engine.batch import Solution
from jaxfit.engine.launch import launch_packed
from jaxfit.engine.packing import MAX_PACKED, can_pack
from jaxfit.model.fingerprint import fingerprint
from jaxfit.results.fit import Fit

_patterns = Cache(64)


def pattern_for(
    function: Any, x: Any, y: np.ndarray, start: np.ndarray, sigma: Any, absolute_sigma: bool
) -> list[Any] | None:
    """The list that holds this call's pattern, empty at first; None if the call is not plain."""
    if x is None or y.ndim > 1 or not len(start) < y.size <= MAX_PACKED or x.size > 8 * y.size:
        return None
    if sigma is not None and (sigma.ndim > 1 or not (sigma.min() > 0 and sigma.max() < np.inf)):
        return None
    summary: Hashable = fingerprint(function)
    # A model that picks predictors out of x is traced with their values, so those must not change.
    stacked = None if x.shape == y.shape else (x.shape, x.tobytes())
    key = summary, stacked, y.size, len(start), sigma is None, bool(absolute_sigma)
    return None if summary is None else _patterns.get(key, list)


def remember(pattern: list[Any], fit: Fit, x: Any) -> None:
    batch, settings = fit._outcome.batch(slice(0, 1)), fit._outcome.settings
    spec, control = rounds.careful_call(batch, settings)
    if can_pack(batch, spec) and (batch.takes_x or x.shape != (batch.n_points,)):
        pattern[:] = batch, spec, control, settings.devices[0]


def repeat(
    pattern: list[Any], x: Any, y: np.ndarray, start: np.ndarray, sigma: Any
) -> Solution | None:
    """The solution, or None if it needs more than one plain run."""
    batch, spec, control, device = pattern
    arrays = (x, *batch.arrays[1:]) if x.shape == y.shape else batch.arrays
    batch = batch.replace(arrays=arrays, y=y[None], sigma=sigma, params=start[:, None])
    solution = Solution(launch_packed(batch, spec, control, device), len(start), len(start))
    return solution if local.is_final(batch, solution) else None
