"""The four workloads against a scipy loop and optimistix: python -m benchmarks.headline"""

import argparse
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import psutil

import jaxfit as jf
from benchmarks.timing import header, machine, rate, row, scipy_loop, seconds, times
from benchmarks.workloads import HEADLINE


def first_call_and_memory(name, count):
    """In a fresh process: seconds for a first call, and a large call's working memory in MB."""
    work = HEADLINE[name]
    y, p0 = work.draw(count)
    fit = jf.fit
    jax.devices()
    start = time.perf_counter()
    fit(work.model, work.x, y[:1000], p0[:1000])
    first = time.perf_counter() - start

    memory, samples, done = psutil.Process().memory_info, [], threading.Event()

    def watch():
        while not done.wait(0.002):
            samples.append(memory().rss)

    before = memory().rss
    threading.Thread(target=watch).start()
    result = fit(work.model, work.x, y, p0)
    done.set()
    return first, (max(samples, default=before) - before - result._solution.table.nbytes) / 1e6


def optimistix_batch(work):
    model, solver = work.build(jnp), optimistix.LevenbergMarquardt(1e-6, 1e-6)

    def one(y, p0):
        return optimistix.least_squares(
            lambda p, y: model(work.x, *p) - y, solver, p0, y, throw=False
        ).value

    batch = jax.jit(jax.vmap(one))

    def run(y, p0):
        with jax.enable_x64(True):
            return np.asarray(batch(y, p0))

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--fits", type=int, default=1_000_000, help="in a batch; a twentieth for peaks"
    )
    size, on_gpu = parser.parse_args().fits, jax.default_backend() != "cpu"
    print(machine())
    header(
        "Workload",
        "Fits",
        "jaxfit, fits/s",
        "scipy loop",
        "optimistix",
        "First call",
        "Working memory",
        "Distance",
        "Errors differ",
        *["On the device, fits/s"] * on_gpu,
    )
    ratios, agreed = {}, True
    for name, work in HEADLINE.items():
        count = size // 20 if name == "peaks" else size
        y, p0 = work.draw(count)

        def ours(y=y, work=work, p0=p0):
            fit = jf.fit(work.model, work.x, y, p0)
            return fit.params, fit.stderr, fit.success

        speed = count / seconds(ours, 2)
        few = min(count, 200 if name == "peaks" else 1000)
        loop = few / seconds(lambda w=work, a=(y[:few], p0[:few]): scipy_loop(w.model, w.x, *a))
        theirs, block = (
            optimistix_batch(work),
            min(count, (256 if name == "peaks" else 2048) * (32 if on_gpu else 1)),
        )
        mapped = block / seconds(lambda f=theirs, a=(y[:block], p0[:block]): f(*a))
        ratios[name] = speed / loop

        params, stderr, success = ours()
        tight = {
            "method": "trf",
            "jac": "3-point",
            "x_scale": "jac",
            "ftol": 1e-15,
            "xtol": 1e-15,
            "gtol": 1e-15,
        }
        best, errors = scipy_loop(work.model, work.x, y[:200], p0[:200], **tight)
        found, found_errors = (np.transpose(list(each.values()))[:200] for each in (params, stderr))
        distance, differ = (
            np.max(np.abs(found - best) / errors),
            np.max(np.abs(found_errors / errors - 1)),
        )
        peer = np.median(
            np.abs(theirs(y[:block], p0[:block])[:200] - best[:block]) / errors[:block]
        )
        agreed &= distance < 1e-3 and differ < 0.01 and success.mean() > 0.999 and peer < 0.01

        resident = []
        if on_gpu:
            with jax.enable_x64(True):
                there = jax.device_put(y)

            def call(work=work, there=there, p0=p0):
                return jax.block_until_ready(jf.fit(work.model, work.x, there, p0).on_device())

            resident = [rate(count / seconds(call))]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            first, memory = fresh.submit(first_call_and_memory, name, count).result()
        row(
            name,
            f"{count:,}",
            rate(speed),
            f"{times(speed / loop)} ({rate(loop)}/s)",
            f"{times(speed / mapped)} ({rate(mapped)}/s)",
            f"{first:.1f} s",
            f"{max(memory, 0):.0f} MB",
            f"{distance:.0e}",
            f"{differ:.3%}",
            *resident,
        )
    mean = np.prod([ratios[name] for name in ("decay", "peak", "spot")]) ** (1 / 3)
    print(f"\nGeometric mean over decay, peak and spot: {times(mean)} the scipy loop.")
    return 0 if agreed else "The answers do not agree."


if __name__ == "__main__":
    sys.exit(main())
