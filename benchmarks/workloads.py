"""Seeded problems. Each model takes its array library, so every package gets the same formula."""

from collections.abc import Callable
from typing import NamedTuple

import jax.scipy.special
import numpy as np
import scipy.special


class Workload(NamedTuple):
    build: Callable  # array library -> model
    x: object
    ranges: list[tuple[float, float]]  # of the true values
    noise: float
    spread: float = 0.2  # of the starts about them

    @property
    def model(self):
        return self.build(np)

    @property
    def n_points(self):
        return np.shape(self.x)[-1]

    def draw(self, count, seed=0):
        """y and the starts."""
        random = np.random.default_rng(seed)
        truth = random.uniform(*np.transpose(self.ranges), (count, len(self.ranges)))
        y = random.normal(0, self.noise, (count, self.n_points))
        for first in range(0, count, 4096):
            y[first : first + 4096] += self.model(
                self.x, *truth[first : first + 4096].T[:, :, None]
            )
        return y, truth * random.uniform(1 - self.spread, 1 + self.spread, truth.shape)


def decay(xp):
    return lambda x, a, k, c: a * xp.exp(-k * x) + c


def peak(xp):
    return lambda x, a, m, s, c: a * xp.exp(-0.5 * ((x - m) / s) ** 2) + c


def spot(xp):
    return lambda x, a, u, v, s, c: (
        a * xp.exp(-((x[0] - u) ** 2 + (x[1] - v) ** 2) / (2 * s**2)) + c
    )


def lorentzians(xp):
    def model(x, *p):
        return sum(
            (p[i] / (1 + ((x - p[i + 1]) / p[i + 2]) ** 2) for i in range(0, len(p) - 2, 3)),
            p[-2] + p[-1] * x,
        )

    return model


def on_a_line(*centres):
    ranges = [
        each for centre in centres for each in ((50, 150), (centre - 1, centre + 1), (0.8, 1.4))
    ]
    return [*ranges, (5, 15), (0.1, 0.5)]


def edge(xp):
    erf = scipy.special.erf if xp is np else jax.scipy.special.erf
    return lambda x, a, m, s, c: a * erf((x - m) / s) + c


PIXELS = tuple(np.indices((5, 5), float).reshape(2, -1))
HEADLINE = {
    "decay": Workload(decay, np.linspace(0, 5, 64), [(50, 150), (0.5, 2), (5, 15)], 2),
    "peak": Workload(peak, np.linspace(-5, 5, 64), [(50, 150), (-1, 1), (0.7, 1.5), (5, 15)], 3),
    "spot": Workload(spot, PIXELS, [(400, 600), (1.5, 2.5), (1.5, 2.5), (0.9, 1.2), (5, 15)], 5),
    "peaks": Workload(lorentzians, np.linspace(0, 30, 512), on_a_line(8, 15, 22), 2, 0.03),
}
OTHERS = {
    "saturation": Workload(
        lambda xp: lambda x, v, k: v * x / (k + x), np.geomspace(0.1, 20, 8), [(50, 150), (1, 4)], 2
    ),
    "logistic": Workload(
        lambda xp: lambda x, a, k, m, c: a / (1 + xp.exp(-k * (x - m))) + c,
        np.linspace(0, 10, 48),
        [(50, 150), (1, 2), (4, 6), (5, 15)],
        2,
    ),
    "two decays": Workload(
        lambda xp: lambda x, a, s, b, t, c: a * xp.exp(-x / s) + b * xp.exp(-x / t) + c,
        np.linspace(0, 20, 64),
        [(80, 120), (0.5, 0.8), (40, 80), (4, 6), (5, 15)],
        0.5,
    ),
    "Hill": Workload(
        lambda xp: lambda x, a, k, h, c: c + a / (1 + (k / x) ** h),
        np.geomspace(0.01, 100, 32),
        [(80, 120), (0.5, 2), (0.8, 2), (5, 15)],
        2,
    ),
    "damped cosine": Workload(
        lambda xp: lambda x, a, k, w, f, c: a * xp.exp(-k * x) * xp.cos(w * x + f) + c,
        np.linspace(0, 10, 200),
        [(50, 150), (0.2, 0.4), (2, 4), (0.3, 1), (5, 15)],
        2,
        0.05,
    ),
    "erf edge": Workload(
        edge, np.linspace(0, 10, 100), [(50, 150), (4, 6), (0.8, 1.5), (5, 15)], 2
    ),
    "log-normal": Workload(
        lambda xp: lambda x, a, m, s: a * xp.exp(-((xp.log(x / m) / s) ** 2)),
        np.linspace(0.1, 20, 4000),
        [(50, 150), (3, 6), (0.4, 0.8)],
        5,
    ),
    "six peaks": Workload(
        lorentzians, np.linspace(0, 50, 1000), on_a_line(7, 14, 21, 28, 35, 42), 2, 0.01
    ),
}
ALL = HEADLINE | OTHERS
