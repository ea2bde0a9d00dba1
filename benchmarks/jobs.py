"""Landscapes, long curves and the command, each as one job: python -m benchmarks.jobs [WORD ...]"""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxfit as jf
from benchmarks.timing import header, machine, row, seconds, times
from benchmarks.workloads import ALL

FAITHFUL = Path(__file__).parents[1] / "examples/old_faithful.csv"
X, Y = np.loadtxt(FAITHFUL, delimiter=",", skiprows=1).T
SURFACES = {
    "line": (lambda xp: lambda x, a, b: a * x + b, (0, 20), (0, 60)),
    "amplitude and rate": (
        lambda xp: lambda x, a, b: a * (1 - xp.exp(-b * x)),
        (50, 150),
        (0.1, 1),
    ),
    "centre and width": (
        lambda xp: lambda x, a, b: 85 * xp.exp(-(((x - a) / b) ** 2)),
        (3, 7),
        (1, 6),
    ),
    "rate and frequency": (
        lambda xp: lambda x, a, b: 90 * xp.exp(-a * x) * xp.sin(b * x),
        (0, 0.2),
        (0.1, 1),
    ),
    "rational": (lambda xp: lambda x, a, b: 100 * x / (a + x + b * x * x), (0.5, 3), (0, 0.1)),
}


def landscape(build, first, second):
    a, b = np.linspace(*first, 1000), np.linspace(*second, 1000)
    model, traced = build(np), build(jnp)
    mapped = jax.jit(
        jax.vmap(
            jax.vmap(lambda a, b, x, y: ((y - traced(x, a, b)) ** 2).sum(), (None, 0, None, None)),
            (0, None, None, None),
        )
    )

    def by_vmap():
        with jax.enable_x64(True):
            return np.asarray(mapped(a, b, X, Y))

    def by_numpy(rows=a[:50]):
        return np.array([((Y - model(X, each, b[:, None])) ** 2).sum(1) for each in rows])

    def by_brute():
        scipy.optimize.brute(
            lambda p: ((Y - model(X, *p)) ** 2).sum(), [first, second], Ns=100, finish=None
        )

    def ours():
        return jf.landscape(model, X, Y, {"a": a, "b": b}).rss

    np.testing.assert_allclose(ours(), by_numpy(a), rtol=1e-9)
    return seconds(ours), {
        "jit(vmap(vmap))": seconds(by_vmap),
        "NumPy": 20 * seconds(by_numpy),
        "scipy brute": 100 * seconds(by_brute),
    }


def profile():
    work = ALL["peak"]
    (y,), (p0,) = work.draw(1)
    grid = {"m": p0[1] + np.linspace(-0.3, 0.3, 500), "a": p0[0] * np.linspace(0.7, 1.3, 500)}
    many, starts = work.draw(500 * 500)
    return seconds(lambda: jf.landscape(work.model, work.x, y, grid, p0=p0)), {
        "as many jaxfit fits": seconds(lambda: jf.fit(work.model, work.x, many, starts))
    }


def long_curve(name, count):
    work = ALL[name]
    work = work._replace(x=np.linspace(work.x[0], work.x[-1], count))
    (y,), (p0,) = work.draw(1)
    return seconds(lambda: jf.fit(work.model, work.x, y, p0)), {
        "curve_fit": seconds(lambda: scipy.optimize.curve_fit(work.model, work.x, y, p0))
    }


def ten_million():
    work = ALL["spot"]
    y, p0 = work.draw(1_000_000)
    more = [np.tile(each, (10, 1)) for each in (y, p0)]
    return seconds(lambda: jf.fit(work.model, work.x, *more)), {
        "ten calls of a million": 10 * seconds(lambda: jf.fit(work.model, work.x, y, p0))
    }


def python(*arguments):
    return seconds(
        lambda: subprocess.run(
            [sys.executable, *map(str, arguments)], check=True, capture_output=True
        ),
        3,
    )


def faithful_command():
    script = (
        f"import pandas, scipy.optimize as o; f = pandas.read_csv({str(FAITHFUL)!r}); "
        "o.curve_fit(lambda x, a, b: a*x + b, f.eruptions, f.waiting)"
    )
    return python(
        "-m", "jaxfit", "fit", FAITHFUL, "--x", "eruptions", "--y", "waiting", "--model", "line"
    ), {"a scipy script": python("-c", script)}


def stack_command(count):
    with tempfile.TemporaryDirectory() as folder:
        stack = Path(folder) / "stack.npy"
        np.save(stack, ALL["decay"].draw(count)[0])
        ours = python(
            "-m", "jaxfit", "fit", stack, "--model", "a*exp(-k*x)+c", "--p0", "a=100,k=0.1,c=10"
        )
    y = ALL["decay"].draw(200)[0]
    loop = seconds(
        lambda: [
            scipy.optimize.curve_fit(ALL["decay"].model, np.arange(64.0), each, [100, 0.1, 10])
            for each in y
        ]
    )
    return ours, {"a scipy script": python("-c", "import scipy.optimize") + loop * count / 200}


JOBS = {
    **{f"landscape, {name}": (landscape, *surface) for name, surface in SURFACES.items()},
    "profiled landscape, 500 x 500": (profile,),
    "one decay of 10^6 points": (long_curve, "decay", 10**6),
    "one peak of 10^6 points": (long_curve, "peak", 10**6),
    "one decay of 10^4 points": (long_curve, "decay", 10**4),
    "ten million spots": (ten_million,),
    "command, Old Faithful": (faithful_command,),
    **{f"command, {count:,} decays": (stack_command, count) for count in (10_000, 1_000_000)},
}

if __name__ == "__main__":
    print(machine())
    header("Job", "jaxfit", "Speed-up over")
    for name, (job, *arguments) in JOBS.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            ours, peers = job(*arguments)
            row(
                name,
                f"{float(f'{1000 * ours:.3g}'):,g} ms",
                "; ".join(f"{peer} {times(theirs / ours)}" for peer, theirs in peers.items()),
            )
