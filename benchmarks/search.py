"""How often a fit with no start misses the optimum, and its time: python -m benchmarks.search

The curves of a batch are unlike: positions, scales and noise are drawn over wide ranges. A miss is
a success whose RSS is more than ten variances above that of a fit that starts at the truth.
"""

import time
import warnings

import numpy as np

import jaxfit as jf
from benchmarks.timing import header, machine, rate, row

FITS = 5000
SIZES = (100, 1000, FITS)


def bump(x, a, m, s):
    return a * np.exp(-0.5 * ((x - m) / s) ** 2)


HEIGHT, WEAK, PLACE, WIDTH, OFFSET = (50, 150), (10, 100), (10, 90), (1, 10), (5, 15)
RATE, FREQUENCY, PHASE = (0.01, 0.2), (0.1, 3), (0.1, 6.3)
MODELS = {
    "decay": (lambda x, a, k, c: a * np.exp(-k * x) + c, [HEIGHT, RATE, OFFSET]),
    "peak": (lambda x, a, m, s, c: bump(x, a, m, s) + c, [HEIGHT, PLACE, WIDTH, OFFSET]),
    "sine": (lambda x, a, w, f, c: a * np.sin(w * x + f) + c, [HEIGHT, FREQUENCY, PHASE, OFFSET]),
    "peak on a decay": (
        lambda x, a, m, s, b, k: bump(x, a, m, s) + b * np.exp(-k * x),
        [WEAK, PLACE, WIDTH, HEIGHT, RATE],
    ),
    "two peaks": (
        lambda x, a, m, s, b, n, t, c: bump(x, a, m, s) + bump(x, b, n, t) + c,
        [HEIGHT, PLACE, WIDTH, WEAK, PLACE, WIDTH, OFFSET],
    ),
}


def main():
    print(machine())
    header("Model", *(f"In calls of {size:,}" for size in SIZES))
    x = np.linspace(0, 100, 128)
    for name, (model, ranges) in MODELS.items():
        random = np.random.default_rng(0)
        *truth, noise = np.geomspace(*np.transpose([*ranges, (0.3, 8)]), 1000).T
        truth = np.column_stack([random.choice(values, FITS) for values in truth])
        y = random.normal(model(x, *truth.T[:, :, None]), random.choice(noise, (FITS, 1)))
        best, cells = jf.fit(model, x, y, truth), []
        jf.fit(model, x, y[:300])  # compiles
        for size in SIZES:
            start = time.perf_counter()
            fits = [jf.fit(model, x, part) for part in y.reshape(-1, size, len(x))]
            speed = FITS / (time.perf_counter() - start)
            rss = np.concatenate([np.where(fit.success, fit.rss, 0) for fit in fits])
            misses = np.sum(rss > best.rss * (1 + 10 / best.dof))
            success = np.mean([fit.success for fit in fits])
            cells.append(f"{rate(speed)}/s, {success:.1%}, {misses}")
        row(name, *cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
