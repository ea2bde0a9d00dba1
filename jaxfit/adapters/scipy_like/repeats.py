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
from jaxfit.engine.launch import launch
from jaxfit.engine.plan import MAX_LANE_WIDTH
from jaxfit.model.fingerprint import fingerprint
from jaxfit.results.fit import Fit

_patterns = Cache(64)


def pattern_for(
    function: Any, x: Any, y: np.ndarray, start: np.ndarray, sigma: Any, absolute_sigma: bool
) -> list[Any] | None:
    """The list that holds this call's pattern, empty at first; None if the call is not plain."""
    if x is None or x.shape != (y.size,) or y.ndim > 1 or not len(start) < y.size <= MAX_LANE_WIDTH:
        return None
    if sigma is not None and (sigma.ndim > 1 or not (sigma.min() > 0 and sigma.max() < np.inf)):
        return None
    summary: Hashable = fingerprint(function)
    key = summary, y.size, len(start), sigma is None, bool(absolute_sigma)
    return None if summary is None else _patterns.get(key, list)


def remember(pattern: list[Any], fit: Fit) -> None:
    batch, settings = fit._outcome.batch(slice(0, 1)), fit._outcome.settings
    if batch.curve.pointwise and batch.takes_x:
        pattern[:] = batch, settings, rounds.careful_call(batch, settings)


def repeat(
    pattern: list[Any], x: Any, y: np.ndarray, start: np.ndarray, sigma: Any
) -> Solution | None:
    """The solution, or None if it needs more than one plain run."""
    batch, settings, (spec, control) = pattern
    batch = batch.replace(
        arrays=(x, *batch.arrays[1:]), y=y[None], sigma=sigma, params=start[:, None]
    )
    solution = launch(batch, spec, control, settings, settings.devices[0])
    return solution if local.is_final(batch, solution) else None
