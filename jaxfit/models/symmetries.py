"""Rules that choose among parameter sets with the same curve. Each value holds one entry per fit.

A set that is already the preferred one comes back bit for bit, since a changed fit is solved again.
"""

from collections.abc import Callable

import numpy as np

from jaxfit.model.model import Values


def positive(*names: str) -> Callable[[Values], Values]:
    """For parameters whose sign has no effect."""
    return lambda values: {name: np.abs(values[name]) for name in names}


def fast_first(values: Values) -> Values:
    swap = np.abs(values["tau1"]) > np.abs(values["tau2"])
    times = _swapped(values, swap, "tau1", "tau2")
    return times | _swapped(values, swap, "amplitude1", "amplitude2")


def top_above_bottom(values: Values) -> Values:
    """The sign of the Hill slope then says whether the response rises or falls."""
    swap = values["top"] < values["bottom"]
    return _swapped(values, swap, "bottom", "top") | {
        "ec50": np.abs(values["ec50"]),
        "hill": np.where(swap, -values["hill"], values["hill"]),
    }


def wave(values: Values) -> Values:
    """From sin(-t + p) = sin(t + pi - p) and -sin(t + p) = sin(t + p + pi)."""
    amplitude, frequency, phase = values["amplitude"], values["frequency"], values["phase"]
    phase = np.where(frequency < 0, np.pi - phase, phase) + np.pi * (amplitude < 0)
    return {
        "amplitude": np.abs(amplitude),
        "frequency": np.abs(frequency),
        "phase": _wrapped(phase, 2 * np.pi),
    }


def major_axis_first(values: Values) -> Values:
    widths = positive("sigma_major", "sigma_minor")(values)
    swap = widths["sigma_major"] < widths["sigma_minor"]
    angle = _wrapped(values["angle"] + np.pi / 2 * swap, np.pi)
    return _swapped(widths, swap, "sigma_major", "sigma_minor") | {"angle": angle}


def _swapped(values: Values, swap: np.ndarray, first: str, second: str) -> Values:
    return {
        first: np.where(swap, values[second], values[first]),
        second: np.where(swap, values[first], values[second]),
    }


def _wrapped(angle: np.ndarray, period: float) -> np.ndarray:
    """Into (-period / 2, period / 2]."""
    return angle - period * np.ceil(angle / period - 0.5)
