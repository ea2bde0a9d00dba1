"""Each model, feature and door at each batch size: python -m benchmarks.features [WORD ...]

A cell gives fits a second, and the ratio to what a user would run instead. The peer is timed on a
few fits, since its rate does not depend on their number. Words pick rows by name.
"""

import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import lmfit
import numpy as np
import pandas as pd
import scipy.optimize
import xarray as xr

import jaxfit as jf
from benchmarks.timing import header, machine, rate, row, scipy_loop, seconds, times
from benchmarks.workloads import ALL, Workload

SIZES = (1, 100, 10_000, 1_000_000)
DECAY, SPOT = ALL["decay"], ALL["spot"]
X, MODEL = DECAY.x, DECAY.model


class Case(NamedTuple):
    """`ours` and `peer` take y and the starts, and return the call to time."""

    name: str
    ours: Callable
    peer: Callable
    peer_name: str = "curve_fit loop"
    work: Workload = DECAY
    most: int = 1_000_000
    peer_fits: int = 200
    change: Callable = lambda y: y


def fitting(model=MODEL, x=X, start=True, then=lambda fit: fit.stderr, **options):
    def prepare(y, p0):
        y, p0 = (y, p0) if len(y) > 1 else (y[0], p0[0])
        given = {name: value(y) if callable(value) else value for name, value in options.items()}
        own = x(y) if callable(x) else x
        return lambda: then(jf.fit(model, own, y, p0 if start else None, **given))

    return prepare


def looping(model=MODEL, x=X, **options):
    return lambda y, p0: lambda: scipy_loop(model, x, y, p0, **options)


def each(function):
    return lambda y, p0: lambda: [function(*pair) for pair in zip(y, p0, strict=True)]


def calling(curve_fit, **options):
    return each(lambda y, p0: curve_fit(MODEL, X, y, p0, **options))


def minimizing(cost, method, work=DECAY):
    return each(
        lambda y, p0: scipy.optimize.minimize(
            lambda p: cost(y, work.model(work.x, *p)), p0, method=method
        )
    )


def with_gaps(y):
    y[np.random.default_rng(0).random(y.shape, np.float32) < 0.05] = np.nan
    return y


def with_bad_curves(y):
    bad = y[25::50]
    bad[:] = np.random.default_rng(0).normal(10, 2, bad.shape)
    bad[1::4], bad[2::4], bad[3::4, 5] = 10, np.nan, np.inf
    return y


def blurred(x, a, k, c):
    return np.convolve(a * np.exp(-k * x), [0.1, 0.2, 0.4, 0.2, 0.1], "same") + c


def line_by_numpy(y, _):
    def run():
        centred = X - X.mean()
        slope, mean = y @ centred / (centred @ centred), y.mean(1)
        residuals = y - mean[:, None] - slope[:, None] * centred
        variance = np.einsum("fn,fn->f", residuals, residuals) / (len(X) - 2)
        errors = (
            np.sqrt(variance / (centred @ centred)),
            np.sqrt(variance * (X @ X) / len(X) / (centred @ centred)),
        )
        return slope, mean - slope * X.mean(), errors

    return run


def polynomial_by_numpy(y, _):
    def run():
        design = np.vander(X, 7)
        params, rss, *_ = np.linalg.lstsq(design, y.T)
        unit = np.linalg.norm(np.linalg.pinv(design), axis=1)
        return params, unit[:, None] * np.sqrt(rss / (len(X) - 7))

    return run


def stacked_by_scipy(y, p0):
    count = len(y)
    pattern = scipy.sparse.hstack(
        [scipy.sparse.kron(scipy.sparse.eye(count), np.ones((64, 2))), np.ones((64 * count, 1))]
    )

    def residuals(p):
        return (MODEL(X, p[:-1:2, None], p[-1], p[1:-1:2, None]) - y).ravel()

    return lambda: scipy.optimize.least_squares(
        residuals, np.append(p0[:, [0, 2]], 1), jac_sparsity=pattern
    )


def profile_by_lmfit(y, p0):
    return (
        lmfit.Model(MODEL)
        .fit(y, x=X, **dict(zip("akc", p0, strict=True)))
        .conf_interval(sigmas=[0.95])
    )


def bootstrap_by_scipy(y, p0):
    popt = scipy.optimize.curve_fit(MODEL, X, y, p0)[0]
    fitted = MODEL(X, *popt)
    scipy_loop(
        MODEL,
        X,
        fitted + np.random.default_rng(0).choice(y - fitted, (199, 64)),
        np.tile(popt, (199, 1)),
    )


def ragged_table(y):
    """Groups of 16 to 64 rows."""
    kept = (
        np.random.default_rng(0).random(y.shape, np.float32)
        < np.linspace(0.3, 1, len(y))[::-1, None]
    )
    group, point = np.nonzero(kept | (np.arange(64) % 4 == 0))
    return pd.DataFrame({"well": group, "t": X[point], "signal": y[group, point]})


def table_by_jaxfit(y, _, p0=(100, 1, 10)):
    table = ragged_table(y)
    return lambda: jf.fit_table(MODEL, table, x="t", y="signal", by="well", p0=p0).stderr


def table_by_pandas(y, _):
    table = ragged_table(y)
    return lambda: table.groupby("well").apply(
        lambda g: pd.Series(scipy.optimize.curve_fit(MODEL, g["t"], g["signal"], [100, 1, 10])[0])
    )


def labelled(method):
    def prepare(y, _):
        array = xr.DataArray(y, dims=("pixel", "t"), coords={"t": X})
        return lambda: method(array, {"a": 100, "k": 1, "c": 10})

    return prepare


def solving(**options):
    solved = jax.jit(lambda y, p0: jf.solve(MODEL, X, y, p0, **options))

    def run(y, p0):
        with jax.enable_x64(True):
            return np.asarray(solved(y, p0))

    return lambda y, p0: lambda: run(y, p0)


def squares(y, model):
    return ((y - model) ** 2).sum()


BOUNDS = ([0, 0, 0], [1000, 10, 100])
SIGMA = np.linspace(1, 3, 64)
ONE_RATE = DECAY._replace(ranges=[(50, 150), (1.2, 1.2), (5, 15)])
CASES = [
    *(
        Case(
            f"{name} ({len(w.ranges)} parameters, {w.n_points} points)",
            fitting(w.model, w.x),
            looping(w.model, w.x),
            work=w,
            most=10**8 // w.n_points,
            peer_fits=50,
        )
        for name, w in ALL.items()
    ),
    Case("float32", fitting(dtype="float32"), looping()),
    Case("bounds", fitting(bounds=BOUNDS), looping(bounds=BOUNDS)),
    Case("5% NaN", fitting(), looping(nan_policy="omit"), change=with_gaps),
    Case("shared weights", fitting(sigma=SIGMA), looping(sigma=SIGMA)),
    Case("weights per fit", fitting(sigma=lambda y: SIGMA + 0 * y), looping(sigma=SIGMA)),
    Case("x per fit", fitting(x=lambda y: X + 0 * y), looping()),
    Case("2% bad curves", fitting(), looping(check_finite=False), change=with_bad_curves),
    *(
        Case(
            f"no start, {name}",
            fitting(w.model, w.x, start=False),
            looping(w.model, w.x),
            "curve_fit, good starts",
            w,
        )
        for name, w in list(ALL.items())[:3]
    ),
    *(
        Case(
            f"{loss} loss, given scale",
            fitting(loss=loss, scale=3),
            looping(method="trf", loss=loss, f_scale=3),
            peer_fits=30,
        )
        for loss in ("huber", "soft_l1", "cauchy")
    ),
    Case(
        "huber loss, estimated scale",
        fitting(loss="huber"),
        looping(method="trf", loss="huber", f_scale=3),
        peer_fits=30,
    ),
    Case(
        "absolute loss",
        fitting(loss="absolute"),
        minimizing(lambda y, m: np.abs(y - m).sum(), "Nelder-Mead"),
        "Nelder-Mead loop",
        most=10_000,
        peer_fits=20,
    ),
    Case(
        "poisson loss, spot",
        fitting(SPOT.model, SPOT.x, loss="poisson"),
        minimizing(lambda y, m: (m - y * np.log(m)).sum(), "BFGS", SPOT),
        "BFGS loop",
        SPOT._replace(noise=0),
        peer_fits=20,
        change=lambda y: np.random.default_rng(0).poisson(y),
    ),
    *(
        Case(
            f"method {method}",
            fitting(method=method),
            minimizing(squares, "BFGS"),
            "BFGS loop",
            most=10_000,
            peer_fits=20,
        )
        for method in ("bfgs", "lbfgs", "adam")
    ),
    Case(
        "straight line",
        fitting(jf.models.line, start=False),
        line_by_numpy,
        "NumPy closed form",
        peer_fits=0,
    ),
    Case(
        "polynomial of degree 6",
        fitting(jf.models.polynomial(6), start=False),
        polynomial_by_numpy,
        "NumPy lstsq",
        peer_fits=10_000,
    ),
    Case("convolution", fitting(blurred), looping(blurred)),
    Case(
        "global fit",
        fitting(shared=["k"]),
        stacked_by_scipy,
        "sparse least_squares",
        ONE_RATE,
        peer_fits=100,
    ),
    Case(
        "profile intervals",
        fitting(then=lambda f: f.conf_int(method="profile")),
        each(profile_by_lmfit),
        "lmfit loop",
        peer_fits=5,
    ),
    Case(
        "bootstrap intervals",
        fitting(then=lambda f: f.conf_int(method="bootstrap", resamples=199)),
        each(bootstrap_by_scipy),
        most=10_000,
        peer_fits=5,
    ),
    *(
        Case(
            f"jf.curve_fit in a loop{name}",
            calling(jf.curve_fit, **options),
            calling(scipy.optimize.curve_fit, **options),
            most=10_000,
        )
        for name, options in [
            ("", {}),
            (", weights", {"sigma": SIGMA}),
            (", bounds", {"bounds": BOUNDS}),
            (", huber loss", {"method": "trf", "loss": "huber", "f_scale": 3}),
        ]
    ),
    Case("jf.fit_table, ragged", table_by_jaxfit, table_by_pandas, "groupby.apply"),
    Case(
        "jf.fit_table, ragged, no start",
        functools.partial(table_by_jaxfit, p0=None),
        table_by_pandas,
        "groupby.apply, with starts",
    ),
    *(
        Case(
            f"jf.fit_xarray{name}",
            labelled(lambda a, p0: jf.fit_xarray(MODEL, a, dim="t", p0=p0)),
            labelled(lambda a, p0: a.curvefit("t", MODEL, p0=p0)),
            "DataArray.curvefit",
            change=change,
        )
        for name, change in [("", lambda y: y), (", 5% NaN", with_gaps)]
    ),
    Case("jf.solve under jit", solving(), looping()),
    Case("jf.solve under jit, bounds", solving(bounds=BOUNDS), looping(bounds=BOUNDS)),
]


def main(words):
    print(machine())
    header("Work", "Peer", *(f"{size:,} fit{'s' * (size > 1)}" for size in SIZES))
    for case in CASES:
        if words and not any(word in case.name for word in words):
            continue
        y, p0 = case.work.draw(max(size for size in SIZES if size <= case.most))
        y, cells, peer_rates = case.change(y), [], {}
        for size in SIZES:
            if size > case.most:
                cells.append("")
                continue
            few = min(size, case.peer_fits or size)
            if few not in peer_rates:
                peer_rates[few] = few / seconds(case.peer(y[:few], p0[:few]), 0.2)
            speed = size / seconds(case.ours(y[:size], p0[:size]), 0.3)
            cells.append(f"{rate(speed)}/s, {times(speed / peer_rates[few])}")
        row(case.name, case.peer_name, *cells)


if __name__ == "__main__":
    main(sys.argv[1:])
