"""The same call again on new data, as in a loop, without posing the problem anew.

Checking and posing a call takes several times as long as a small fit. A plain call that succeeded
leaves its batch here as a pattern, under a key that covers everything the model can read.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxfit.adapters.scipy_like.call import Call
from jaxfit.cache import Cache
from jaxfit.engine import local, rounds
from jaxfit.engine.batch import Solution
from jaxfit.engine.launch import launch_packed
from jaxfit.engine.packing import MAX_PACKED, can_pack
from jaxfit.model.fingerprint import fingerprint
from jaxfit.results.fit import Fit

_patterns = Cache(64)


def pattern_for(call: Call) -> list[Any] | None:
    """The list that holds this call's pattern, empty at first; None if the call is not plain."""
    x, y, sigma, options = call.x, call.y, call.sigma, call.options
    small = len(call.start) < y.size <= MAX_PACKED and x.size <= 8 * y.size
    if not small or y.ndim > 1 or "loss" in options or "rho" in options:
        return None
    if sigma is not None and (sigma.ndim > 1 or not (sigma.min() > 0 and sigma.max() < np.inf)):
        return None
    summary: Hashable = fingerprint(call.function)
    # A model that picks predictors out of x is traced with their values, so those must not change.
    stacked = None if x.shape == y.shape else (x.shape, x.tobytes())
    limits = options["bounds"] and tuple(side.tobytes() for side in options["bounds"])
    choices = limits, sigma is None, options["absolute_sigma"], options.get("max_steps")
    key = summary, stacked, y.size, len(call.start), choices
    return None if summary is None else _patterns.get(key, list)


def remember(pattern: list[Any], call: Call, fit: Fit) -> None:
    batch, settings = fit._outcome.batch(slice(0, 1)), fit._outcome.settings
    spec, control = rounds.careful_call(batch, settings)
    if can_pack(batch, spec) and (batch.takes_x or call.x.shape != call.y.shape):
        pattern[:] = batch, spec, control, settings.devices[0]


def repeat(pattern: list[Any], call: Call) -> Solution | None:
    """The solution, or None if it needs more than one plain run."""
    (batch, spec, control, device), size = pattern, len(call.start)
    arrays = (call.x, *batch.arrays[1:]) if call.x.shape == call.y.shape else batch.arrays
    batch = batch.replace(
        arrays=arrays, y=call.y[None], sigma=call.sigma, params=call.start[:, None]
    )
    solution = Solution(launch_packed(batch, spec, control, device), size, size)
    return solution if local.is_final(batch, solution) else None
