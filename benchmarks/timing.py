"""Timing and printing that the benchmarks share."""

import os
import platform
import time
import warnings

import jax
import numpy as np
import scipy
import scipy.optimize


def seconds(call, budget=1.0):
    """The median time of a warm call, repeated for about `budget` seconds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        call()
        times = []
        while len(times) < 2000 and sum(times) < budget * (1 if len(times) >= 3 else 3):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return float(np.median(times))


def scipy_loop(model, x, y, p0, **options):
    """Parameters and errors from `curve_fit` on each row; NaN where it gives up."""
    found = np.full((2, *p0.shape), np.nan)
    for i, row in enumerate(y):
        try:
            found[0, i], cov = scipy.optimize.curve_fit(model, x, row, p0[i], **options)
            found[1, i] = np.sqrt(np.diag(cov))
        except RuntimeError:
            pass
    return found


def machine():
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (
        f"Device: {jax.devices()[0].device_kind} ({cores} {platform.machine()} cores); "
        f"JAX {jax.__version__}, scipy {scipy.__version__}, Python {platform.python_version()}"
    )


def rate(per_second):
    for size, suffix in (1e6, "M"), (1e3, "k"), (1, ""):
        if per_second >= size or size == 1:
            return f"{float(f'{per_second / size:.3g}'):g}{suffix}"


def times(ratio):
    return f"{float(f'{ratio:.3g}' if ratio >= 100 else f'{ratio:.2g}'):,g}x"


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
