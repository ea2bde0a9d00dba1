"""Random values for a parameter, on the scales that each fit's own data suggest."""

import numpy as np

from jaxfit.engine.batch import Batch
from jaxfit.model.curves import WholeCurve
from jaxfit.model.roles import Role, read_roles

_TRUST = 0.85  # the share of draws that follow a parameter's role, if it has one


class Candidates:
    """Draws of shape `(fits, count)`. Fits share their random numbers, so order does not matter."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.random = batch, np.random.default_rng(0)
        y = batch.used_y()
        used = np.isfinite(y)
        self.count = np.maximum(used.sum(1, keepdims=True), 2)
        self.axes = [
            _Axis(np.broadcast_to(np.asarray(x, float), y.shape), y, used) for x in batch.x
        ]
        self.y_low, self.y_high = _extremes(y, used)
        self.roles: dict[int, Role] = {}
        if isinstance(batch.curve, WholeCurve) and batch.takes_x:
            self.roles = read_roles(
                batch.curve.program, batch.numbers, len(batch.x), len(batch.params)
            )

    def heed(self, residuals: np.ndarray) -> None:
        """From now on, also seek features in what the best fit so far leaves."""
        for axis in self.axes:
            axis.heed(residuals)

    def draw(self, index: int, count: int) -> np.ndarray:
        role = self.roles.get(index)
        with np.errstate(all="ignore"):
            if role is None:
                values = self._unhinted(count)
            else:
                # A frequency stays below the Nyquist limit, above which it has only aliases.
                hinted = count if role.kind in ("frequency", "angle") else round(count * _TRUST)
                parts = [self._hinted(role, hinted), self._unhinted(count - hinted)]
                values = np.concatenate(parts, axis=1)
            values = values[:, self.random.permutation(count)]
            return self._within_bounds(index, np.where(np.isfinite(values), values, 1.0))

    def aliased(self, params: np.ndarray) -> np.ndarray:
        """Which of `params`, `(P, fits, points)`, hold a frequency above the Nyquist limit."""
        above = np.zeros(params.shape[1:], bool)
        for index, role in self.roles.items():
            if role.kind == "frequency":
                with np.errstate(all="ignore"):
                    rate = role.factor * np.abs(params[index]) ** role.power
                above |= rate * self.axes[role.predictor].typical_spacing > np.pi
        return above

    def _between(self, low: np.ndarray | float, high: np.ndarray | float, count: int) -> np.ndarray:
        return low + (high - low) * self.random.random(count)

    def _decades(self, low: np.ndarray | float, high: np.ndarray | float, count: int) -> np.ndarray:
        return np.exp(self._between(np.log(low), np.log(high), count))

    def _signs(self, negative: float, count: int) -> np.ndarray:
        return np.where(self.random.random(count) < negative, -1.0, 1.0)

    def _mixed(self, options: list[np.ndarray], count: int) -> np.ndarray:
        """Each of `options` holds 1 / len(options) of the draws, rounded up."""
        rows = [np.broadcast_to(each, (len(self.batch), each.shape[-1])) for each in options]
        return np.stack(rows, axis=-1).reshape(len(self.batch), -1)[:, :count]

    def _positions(self, axis: "_Axis", count: int) -> np.ndarray:
        part = -(-count // 5)
        anywhere = [
            self._between(axis.low, axis.high, part),
            axis.sample(self.random, part, axis.used),
        ]
        features = [axis.sample(self.random, part, signal**2) for signal in axis.signals]
        beyond = self._decades(1e-3, 10, part) * axis.span
        outside = np.where(self.random.random(part) < 0.6, axis.low - beyond, axis.high + beyond)
        return self._mixed([*anywhere, *features, outside], count)

    def _lengths(self, axis: "_Axis", count: int) -> np.ndarray:
        part = -(-count // 3)
        options = [
            self._decades(axis.spacing / 2, 3 * axis.span, part),
            self._decades(axis.span / np.minimum(self.count, 100), axis.span, part),
            self._decades(axis.span / self.count, 3 * np.maximum(axis.size, 3 * axis.span), part),
        ]
        return self._mixed(options, count)

    def _hinted(self, role: Role, count: int) -> np.ndarray:
        axis = self.axes[role.predictor]
        if role.kind == "angle":
            return np.tile(self._between(-np.pi, np.pi, count) / role.factor, (len(self.batch), 1))
        if role.kind == "position":
            return self._positions(axis, count) / role.factor
        if role.kind == "rate":
            sign = self._signs(0.3 if role.power > 0 else 0.1, count)
            return sign * (self._lengths(axis, count) * role.factor) ** (-1 / role.power)
        part, lowest, highest = -(-count // 4), 0.5 / axis.span, np.pi / axis.typical_spacing
        peaks = [axis.frequencies(self.random, part, signal) for signal in axis.signals]
        spread = [self._between(lowest, highest, part), self._decades(lowest, highest, part)]
        return (self._mixed([*peaks, *spread], count) / role.factor) ** (1 / role.power)

    def _unhinted(self, count: int) -> np.ndarray:
        part = -(-count // 10)
        axis = self.axes[self.random.integers(len(self.axes))]
        size = np.maximum(np.abs(self.y_low), np.abs(self.y_high))
        options = [
            self._decades(0.2, 5, part),
            self._between(-np.pi, np.pi, part),
            self._decades(0.03, 30, part) * self._signs(0.4, part),
            self._positions(axis, part),
            self._lengths(axis, part),
            self._signs(0.3, part) / self._lengths(axis, part),
            self._between(self.y_low, self.y_high, part),
            size ** self._signs(0.3, part) * self._decades(0.03, 30, part) * self._signs(0.2, part),
            self._decades(1e-4, 1e4, part) * self._signs(0.3, part),
            self._decades(1e-15, 1e15, part) * self._signs(0.2, part),
        ]
        return self._mixed([options[i] for i in self.random.permutation(10)], count)

    def _within_bounds(self, index: int, values: np.ndarray) -> np.ndarray:
        if self.batch.bounds is None:
            return values
        lower, upper = self.batch.bounds[:, index, :, None]
        count = values.shape[1]
        inside = np.where(np.isfinite(lower), lower + np.abs(values), upper - np.abs(values))
        box = np.isfinite(upper - lower)
        by_decades = self._decades(np.where(lower > 0, lower, upper * 1e-6), upper, count)
        evenly = (lower < 0) | (self.random.random(count) < 0.5)
        inside = np.where(
            box, np.where(evenly, self._between(lower, upper, count), by_decades), inside
        )
        values = np.where((values < lower) | (values > upper), -values, values)
        replaced = (values < lower) | (values > upper) | (box & (self.random.random(count) < 0.25))
        return np.clip(np.nan_to_num(np.where(replaced, inside, values)), lower, upper)


def _extremes(values: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (
        values.min(1, keepdims=True, where=used, initial=np.inf),
        values.max(1, keepdims=True, where=used, initial=-np.inf),
    )


class _Axis:
    """One predictor of each fit, in rising order, with the unused points last."""

    def __init__(self, x: np.ndarray, y: np.ndarray, used: np.ndarray) -> None:
        self.order = np.argsort(np.where(used, x, np.inf), axis=1, kind="stable")
        self.x, y, self.used = (np.take_along_axis(a, self.order, 1) for a in (x, y, used))
        self.low, self.high = _extremes(x, used)
        with np.errstate(all="ignore"):
            self.size = np.maximum(np.abs(self.low), np.abs(self.high))
            self.span = np.where(self.high > self.low, self.high - self.low, 1.0)
            steps = np.diff(self.x, axis=1)
            distinct = self.used[:, 1:] & (steps > 0)
            self.spacing = np.minimum(_extremes(steps, distinct)[0], self.span)
            self.typical_spacing = _median(steps, distinct, self.span)
            departure = np.where(self.used, y - _median(y, self.used, 0), 0)
        self.signals = [departure, departure]  # where features are sought, in equal shares

    def heed(self, residuals: np.ndarray) -> None:
        left = np.take_along_axis(residuals, self.order, 1)
        self.signals[1] = np.where(np.isfinite(left), left, 0)

    def sample(self, random: np.random.Generator, count: int, weights: np.ndarray) -> np.ndarray:
        """Places near the points, drawn in proportion to their `weights`."""
        places = np.take_along_axis(self.x, _weighted_choice(weights, random.random(count)), 1)
        jitter = np.minimum(self.typical_spacing, np.abs(places) + self.spacing)
        return places + jitter * random.uniform(-0.5, 0.5, count)

    def frequencies(
        self, random: np.random.Generator, count: int, signal: np.ndarray
    ) -> np.ndarray:
        """Angular frequencies, drawn in proportion to the power of `signal` at each."""
        size = 2 * self.x.shape[1]
        cells = np.nan_to_num((self.x - self.low) / self.span * (size - 1) + 0.5) * self.used
        even = np.zeros((len(self.x), size))
        mean = signal.sum(1, keepdims=True) / self.used.sum(1, keepdims=True)
        centred = np.nan_to_num(signal - self.used * mean)
        np.add.at(even, (np.arange(len(even))[:, None], cells.astype(int)), centred)
        power = np.abs(np.fft.rfft(even, 4 * size)) ** 2
        step = 2 * np.pi * (size - 1) / (4 * size * self.span)
        below = np.arange(power.shape[1]) * step < np.pi / self.typical_spacing
        bins = _weighted_choice(power * below, random.random(count))
        return (bins + random.uniform(-0.5, 0.5, count)) * step


def _median(values: np.ndarray, used: np.ndarray, default: np.ndarray | float) -> np.ndarray:
    padded = np.pad(np.where(used, values, np.inf), ((0, 0), (0, 1)), constant_values=np.inf)
    ordered = np.sort(padded, axis=1)
    middle = np.take_along_axis(ordered, used.sum(1, keepdims=True) // 2, 1)
    return np.where(np.isfinite(middle), middle, default)


def _weighted_choice(weights: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """For each row, the columns at which its cumulative weight reaches the `uniform` fractions."""
    rows, size = weights.shape
    cumulative = np.cumsum(weights, axis=1, dtype=float)
    offsets = np.arange(rows)[:, None]
    fractions = np.nan_to_num(cumulative / cumulative[:, -1:], nan=1.0)
    found = np.searchsorted((fractions + offsets).ravel(), uniform + offsets) - size * offsets
    return np.clip(found, 0, size - 1)
