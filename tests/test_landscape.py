import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.stats
from problems import X, by_scipy, decay, decays, peak, peaks

import jaxfit as jf


def direct(model, x, y, grid, sigma=1.0, **fixed):
    mesh = np.meshgrid(*grid.values(), indexing="ij")
    values = model(x, **{name: m[..., None] for name, m in zip(grid, mesh, strict=True)}, **fixed)
    return np.nansum(((y - values) / sigma) ** 2, axis=-1)


def line(x, slope, intercept):
    return slope * x + intercept


def test_a_line_against_years_is_right_near_its_minimum():
    years = np.arange(1960.0, 2024)
    y = 0.06 * (years - 1960) + np.random.default_rng(0).normal(0, 0.2, 64)
    slope, intercept = np.polyfit(years, y, 1)
    grid = {
        "intercept": intercept + np.linspace(-20, 20, 81),
        "slope": slope + np.linspace(-0.01, 0.01, 101),
    }
    found = jf.landscape(line, years, y, grid)
    np.testing.assert_allclose(found.rss, direct(line, years, y, grid), rtol=1e-9)
    np.testing.assert_allclose(found.rmse, np.sqrt(found.rss / 64))
    assert found.best == pytest.approx({"slope": slope, "intercept": intercept})


def test_a_slanted_valley_has_one_minimum():
    x, y = np.loadtxt("examples/old_faithful.csv", delimiter=",", skiprows=1).T
    grid = {"slope": np.linspace(0, 20, 50), "intercept": np.linspace(0, 60, 300)}
    found = jf.landscape(line, x + 20, y + 214, grid)
    assert found.minima() == [found.best]


@pytest.mark.parametrize(
    "sizes", [{"m": 130, "s": 70}, {"s": 9, "m": 7}, {"m": 5, "a": 20, "s": 3, "c": 4}]
)
def test_a_weighted_batch_with_gaps_matches_direct_evaluation(sizes):
    y = peaks(3)[0]
    y[1, 10:14] = np.nan
    sigma = np.linspace(1, 3, 64)
    ranges = {"a": (20, 200), "m": (1, 4), "s": (0.2, 1), "c": (0, 20)}
    grid = {name: np.linspace(*ranges[name], size) for name, size in sizes.items()}
    fixed = {} if "a" in grid else {"a": np.array([80.0, 90, 100]), "c": 10.0}
    found = jf.landscape(peak, X, y, grid, fixed=fixed, sigma=sigma)
    for i in range(3):
        expected = direct(
            peak, X, y[i], grid, sigma, **{k: np.broadcast_to(v, 3)[i] for k, v in fixed.items()}
        )
        np.testing.assert_allclose(found.rss[i], expected, rtol=1e-10)
        place = np.unravel_index(expected.argmin(), expected.shape)
        assert found[i].best == {name: grid[name][j] for name, j in zip(grid, place, strict=True)}
        assert {name: values[i] for name, values in found.best.items()} == found[i].best
    assert found.n_points.tolist() == [64, 60, 64]


def test_a_model_that_is_not_pointwise():
    def running(x, k, power):
        return np.cumsum(np.exp(-k * x), axis=-1) ** power

    grid = {"k": np.linspace(0.1, 2, 12), "power": np.linspace(0.5, 2, 9)}
    y = running(X, 1.0, 1.2)
    np.testing.assert_allclose(
        jf.landscape(running, X, y, grid).rss, direct(running, X, y, grid), rtol=1e-10
    )


@pytest.mark.parametrize("amplitudes", [3, 41])
def test_points_where_the_model_is_not_finite_never_win(amplitudes):
    grid = {"a": np.linspace(1, 3, amplitudes), "x0": np.linspace(-2, 2, 9)}
    found = jf.landscape("a*sqrt(x - x0)", X, 2 * np.sqrt(X + 1), grid)
    assert np.array_equal(np.isinf(found.rss).all(0), grid["x0"] > 0)
    assert found.best == {"a": 2, "x0": -1}


def test_a_profile_refits_the_rest_and_its_best_starts_a_fit():
    (y,), (p0,), _ = peaks(1)
    centres = np.linspace(1.5, 3.5, 41)
    found = jf.landscape(peak, X, y, {"m": centres})
    for i in found.rss.argmin() + np.array([-4, 0, 3]):
        popt = by_scipy(lambda x, a, s, c, i=i: peak(x, a, centres[i], s, c), X, y, p0[[0, 2, 3]])[
            0
        ]
        assert found.rss[i] == pytest.approx(
            ((y - peak(X, popt[0], centres[i], *popt[1:])) ** 2).sum(), rel=1e-8
        )
        assert found.params["a"][i] == pytest.approx(popt[0], rel=1e-4)
    assert jf.fit(peak, X, y, found.best).rss <= found.rss.min()


def test_minima_of_a_frequency_scan():
    x = np.linspace(0, 20, 200)
    y = np.sin(2 * x) + 0.6 * np.sin(5 * x)
    found = jf.landscape("a*sin(w*x)", x, y, {"w": np.linspace(1, 6, 501)})
    assert [round(each["w"], 1) for each in found.minima()[:2]] == [2.0, 5.0]
    assert found.minima()[0]["a"] == pytest.approx(1, abs=0.05)


def test_threshold_labels_and_pickle():
    y = decays(1)[0][0]
    found = jf.landscape(decay, X, y, {"k": np.linspace(0.5, 2, 30), "a": np.linspace(50, 150, 20)})
    assert found.threshold() == pytest.approx(
        found.rss.min() * (1 + 2 / 61 * scipy.stats.f.ppf(0.95, 2, 61))
    )
    labelled = pickle.loads(pickle.dumps(found)).to_xarray()
    assert labelled.rss.sel(k=found.best["k"], a=found.best["a"]) == found.rss.min()
    assert labelled.c.dims == ("k", "a")
    assert found.to_dataframe().sort_values("rss").iloc[0]["k"] == found.best["k"]


def test_working_memory_is_small_beside_the_result():
    grid = {"slope": np.linspace(0, 1, 2000), "intercept": np.linspace(0, 1, 2000)}
    jf.landscape(line, X, X, grid)
    tracemalloc.start()
    found = jf.landscape(line, X, X, grid)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert most < found.rss.nbytes + 5e6


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({"a": np.ones(10**5), "k": np.ones(10**5), "c": np.ones(100)}, {}, "8,000.0 GB"),
        ({"b": [1]}, {}, "not a parameter"),
        ({"a": np.ones((2, 2))}, {}, "1-D"),
        ({"a": [1]}, {"fixed": {"a": 1}}, "choose one"),
        ({"a": [1]}, {"sigma": np.arange(64)}, "sigma is zero"),
    ],
)
def test_refusals(grid, options, message):
    with pytest.raises(ValueError, match=message):
        jf.landscape(decay, X, X, grid, **options)
