"""`fit` and `Fit` as a user meets them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from problems import X, assert_matches, by_scipy, decay, decays, errors, peak, peaks

import jaxfit as jf


@pytest.fixture(scope="module")
def batch():
    y, p0, _ = decays(300)
    return y, p0, jf.fit(decay, X, y, p0)


def test_old_faithful():
    x, y = np.loadtxt("examples/old_faithful.csv", delimiter=",", skiprows=1).T
    fit = jf.fit(jf.models.line, x, y)
    assert fit.params == pytest.approx({"slope": 10.72964, "intercept": 33.47440}, abs=5e-6)
    assert fit.rmse == pytest.approx(5.892226635893954, rel=1e-14)
    assert fit.predict(6) == pytest.approx(97.8522, abs=5e-5)
    assert "10.72964" in fit.summary()


def test_a_batch_matches_scipy(batch):
    y, p0, fit = batch
    expected = np.array([by_scipy(decay, X, *each) for each in zip(y[:60], p0[:60], strict=True)])
    assert_matches(fit[:60], expected.transpose(1, 0, 2))
    np.testing.assert_allclose(
        fit.cov[7], scipy.optimize.curve_fit(decay, X, y[7], p0[7])[1], rtol=1e-3
    )


def test_metrics_follow_their_definitions(batch):
    y, _, fit = batch
    residuals = y - decay(X, *fit.popt.T[:, :, None])
    rss = (residuals**2).sum(1)
    np.testing.assert_allclose(fit.residuals(), residuals, atol=1e-12)
    expected = {
        "rss": rss,
        "chi2": rss,
        "mse": rss / 64,
        "rmse": (rss / 64) ** 0.5,
        "reduced_chi2": rss / 61,
        "mae": np.abs(residuals).mean(1),
        "r2": 1 - rss / (64 * y.var(1)),
        "dof": 61,
        "n_points": 64,
        "aic": 64 * np.log(rss / 64) + 6,
        "bic": 64 * np.log(rss / 64) + 3 * np.log(64),
    }
    frame = fit.to_dataframe()
    for name, values in expected.items():
        np.testing.assert_allclose(getattr(fit, name), values, rtol=1e-11, err_msg=name)
    assert frame["k_stderr"].tolist() == fit.stderr["k"].tolist()
    assert set(frame["status"]) == {"CONVERGED"}


def test_any_batch_shape_and_axis(batch):
    y, p0, flat = batch
    stack = np.moveaxis(y.reshape(10, 30, 64), -1, 1)
    fit = jf.fit(decay, X, stack, p0.reshape(10, 30, 3), axis=1)
    assert fit.shape == (10, 30) and fit.cov.shape == (10, 30, 3, 3)
    np.testing.assert_array_equal(fit.popt.reshape(300, 3), flat.popt)
    np.testing.assert_allclose(fit.residuals(), stack - fit.predict(X), atol=1e-12)
    assert fit[2, 5].params == flat[65].params
    assert fit[2][5].status is jf.Status.CONVERGED
    np.testing.assert_array_equal(fit[2:4][1, 5].residuals(), flat.residuals()[95])
    assert fit[fit.rss > 250].shape == ((flat.rss > 250).sum(),)
    assert jf.fit(decay, X, y[:0], p0[:0]).popt.shape == (0, 3)


def test_images_with_two_predictors():
    def spot(xy, a, u, v, s, c):
        return a * jnp.exp(-((xy[0] - u) ** 2 + (xy[1] - v) ** 2) / (2 * s**2)) + c

    def flat_spot(xy, a, u, v, s, c):
        return (a * np.exp(-((xy[0] - u) ** 2 + (xy[1] - v) ** 2) / (2 * s**2)) + c).ravel()

    grid, truth = np.indices((5, 6)), [500, 2.2, 2.6, 1.1, 10]
    y = flat_spot(grid, *truth).reshape(5, 6) + np.random.default_rng(0).normal(0, 5, (4, 5, 6))
    expected = by_scipy(flat_spot, grid, y[3].ravel(), truth)
    for x in tuple(grid), grid, np.ogrid[:5, :6]:
        fit = jf.fit(spot, x, y, truth, axis=(1, 2))
        assert_matches(fit[3], expected)
        assert fit.predict(x).shape == fit.residuals().shape == y.shape


@pytest.mark.parametrize("absolute", [False, True])
def test_sigma_as_in_scipy(batch, absolute):
    y, p0, _ = batch
    sigma = np.random.default_rng(0).uniform(1, 3, y.shape)
    expected = by_scipy(decay, X, y[5], p0[5], sigma=sigma[5], absolute_sigma=absolute)
    for given in sigma, sigma[5]:
        fit = jf.fit(decay, X, y, p0, sigma=given, absolute_sigma=absolute)[5]
        assert_matches(fit, expected)
    assert_matches(
        jf.fit(decay, X, y[5], p0[5], sigma=sigma[5], absolute_sigma=absolute), expected, 1e-6
    )
    residuals = y[5] - decay(X, *fit.popt)
    assert (fit.chi2, fit.rss) == pytest.approx(
        (((residuals / sigma[5]) ** 2).sum(), (residuals**2).sum())
    )


def test_every_way_to_leave_points_out(batch):
    y, p0, _ = batch
    keep = np.arange(64) % 5 != 1
    expected = by_scipy(decay, X[keep], y[9, keep], p0[9])
    spoiled, every = np.where(keep, y, np.inf), np.broadcast_to(keep, y.shape)
    calls = [
        (X, np.where(keep, y, np.nan), {}),
        (X, np.ma.array(spoiled, mask=~every), {}),
        (X, list(np.ma.array(spoiled, mask=~every)), {}),
        (np.where(keep, X, np.nan), y, {}),
        (np.where(every, X, np.nan), y, {}),
        (X, y, {"where": keep}),
        (X, spoiled, {"where": every}),
    ]
    for x, values, options in calls:
        fit = jf.fit(decay, x, values, p0, **options)[9]
        assert_matches(fit, expected)
        assert fit.n_points == keep.sum()
        assert np.array_equal(np.isnan(fit.residuals()), ~keep)


def test_each_fit_may_have_its_own_x(batch):
    x = X * np.linspace(0.8, 1.5, 300)[:, None]
    y, p0, _ = decays(300, x=x)
    fit = jf.fit(decay, x, y, p0)
    assert_matches(fit[299], by_scipy(decay, x[299], y[299], p0[299]))
    np.testing.assert_allclose(fit.predict(x[:, :7]), decay(x[:, :7], *fit.popt.T[:, :, None]))


def test_bounds_and_fixed_values_per_fit(batch):
    y, p0, free = batch
    floor = free.params["c"] + np.where(np.arange(300) % 2, 1.0, -1.0)
    fit = jf.fit(decay, X, y, p0, bounds={"c": (floor, None)})
    assert np.array_equal(fit.at_bound["c"], np.arange(300) % 2 == 1)
    held = jf.fit(decay, X, y, p0, fixed={"c": floor})
    popt, stderr = by_scipy(lambda x, a, k: decay(x, a, k, floor[1]), X, y[1], p0[1, :2])
    for each in fit, held:
        assert np.all(np.abs(each.popt[1] - [*popt, floor[1]]) <= 1e-3 * np.append(stderr, 0))
    np.testing.assert_allclose(errors(held)[1], [*stderr, 0], rtol=1e-3)
    assert held.dof[1] == 62 and not held.cov[1, 2].any()
    assert "On a bound: c" in fit[1].summary()
    scipy_style = jf.fit(decay, X, y[1], p0[1], bounds=([0, 0, floor[1]], np.inf))
    assert scipy_style.popt[:2] == pytest.approx(popt, rel=1e-7)


def test_kinds_of_array_give_one_answer(batch):
    y, p0, _ = batch
    counts = np.round(y[0] + 10)
    expected = jf.fit(decay, X, counts, p0[0]).popt
    backwards = pd.Series(counts, index=np.arange(64)[::-1])
    for given in (
        counts.astype(np.uint8),
        counts.astype(np.float16),
        list(counts),
        jnp.asarray(counts),
        backwards,
    ):
        np.testing.assert_array_equal(jf.fit(decay, pd.Series(X), given, p0[0]).popt, expected)


def test_data_beyond_float32_are_still_fitted_when_it_is_asked_for():
    y, p0, _ = decays(6)
    size = np.array([1, 1e36, 1e-30, 1, 1, 1])[:, None]
    y, p0 = y * size, p0 * size ** np.array([1, 0, 1])
    y[3], p0[3, 2] = y[3] + 1e9, 1e9
    exact, fit = jf.fit(decay, X, y, p0), jf.fit(decay, X, y, p0, dtype="float32")
    assert_matches(fit[:3], (exact.popt[:3], errors(exact)[:3]), 0.02)
    np.testing.assert_allclose(fit.params["k"], exact.params["k"], rtol=1e-3)
    np.testing.assert_allclose(fit.r2, exact.r2, rtol=1e-5)


def test_float32_is_close_and_says_so(batch):
    y, p0, exact = batch
    fit = jf.fit(decay, X, y, p0, dtype="float32")
    assert fit.popt.dtype == fit.stderr["k"].dtype == fit.residuals().dtype == np.float32
    assert_matches(fit, (exact.popt, errors(exact)), 1e-2)


@pytest.mark.parametrize("origin", [0, 1990, 1.7e9])
def test_lines_are_exact_far_from_the_origin(origin):
    x = origin + np.arange(64.0)
    y = 0.5 * (x - origin) + np.random.default_rng(0).normal(size=(200, 64))
    (slope, _), cov = np.polyfit(x - origin, y.T, 1, cov=True)
    fit = jf.fit(jf.models.line, x, y)
    np.testing.assert_allclose(fit.params["slope"], slope, rtol=1e-8)
    np.testing.assert_allclose(fit.stderr["slope"], cov[0, 0] ** 0.5, rtol=1e-5)


def test_residuals_never_come_from_overwritten_data():
    y, p0, _ = decays(2000)
    small, large = jf.fit(decay, X, y[0], p0[0]), jf.fit(decay, X, y, p0)
    before = small.residuals()
    y[0] += 1
    np.testing.assert_array_equal(small.residuals(), before)
    with pytest.raises(ValueError, match="overwritten"):
        large.residuals()
    assert "2,000 CONVERGED" in large.summary()


def test_results_pickle_and_names_stay_text():
    y, p0, _ = peaks(3)
    fit = pickle.loads(pickle.dumps(jf.fit(lambda x, a, m, s, c: peak(x, a, m, s, c), X, y, p0)))
    np.testing.assert_allclose(fit[1].predict([2.0]), peak(np.array([2.0]), *fit.popt[1]))
    assert "<b>" not in jf.fit("`<b>`*x + c", X, y[0])._repr_html_()


def test_no_global_setting_changes(batch):
    assert not jax.config.jax_enable_x64
    assert jnp.ones(1).dtype == np.float32
    assert not hasattr(jax.core.Tracer, "__array_ufunc__")
    assert np.geterr()["invalid"] == "warn"


def test_a_callers_debugging_settings_do_not_trip_a_fit(batch):
    with jax.debug_nans(True), jax.numpy_rank_promotion("raise"):
        np.testing.assert_array_equal(jf.fit(decay, X, *batch[:2]).popt, batch[2].popt)


def test_progress_goes_to_standard_error(batch, capsys):
    jf.fit(decay, X, *batch[:2])
    assert capsys.readouterr() == ("", "")
    jf.fit(decay, X, *batch[:2], progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"y": np.ones((64, 1))}, ValueError, r"\(64, 1\).*Nothing is broadcast"),
        ({"x": X[:, None]}, ValueError, "Nothing is broadcast"),
        ({"y": np.ones(63)}, ValueError, r"63 values.*\(64,\)"),
        ({"y": ["a"] * 64}, TypeError, "y must hold real numbers"),
        ({"y": [[1, 2], [3]]}, ValueError, "differ in length"),
        ({"y": np.append(X[1:], np.inf)}, ValueError, "y is infinite at point 63"),
        ({"x": np.append(X[1:], np.inf)}, ValueError, "x is infinite at point 63"),
        ({"y": np.full(64, np.nan)}, ValueError, "0 data points"),
        ({"x": np.arange(64).astype("M8[D]")}, TypeError, "dates"),
        ({"axis": 1}, ValueError, "axis=1"),
        ({"p0": [1, 2]}, ValueError, "3 parameters"),
        ({"p0": {"tau": 1}}, ValueError, "'tau'.*a, k, c"),
        ({"p0": {"k": [1, 2]}}, ValueError, r"p0\['k'\] has shape"),
        ({"p0": [1, np.nan, 1]}, ValueError, "not finite at p0"),
        ({"sigma": np.ones((64, 1))}, ValueError, "sigma has shape"),
        ({"sigma": -1.0}, ValueError, "sigma is -1"),
        ({"where": np.arange(64)}, TypeError, "boolean"),
        ({"bounds": {"k": (2, 1)}}, ValueError, "lower bound 2 is above"),
        ({"bounds": [(0, 1)] * 3}, ValueError, "bounds must be"),
        ({"fixed": {"c": -1}, "bounds": {"c": (0, 1)}}, ValueError, "outside its bounds"),
        ({"fixed": dict.fromkeys("akc", 1)}, ValueError, "every parameter is fixed"),
        ({"tied": {"a": "c", "c": "a"}}, ValueError, "circle"),
        ({"loss": "l2"}, ValueError, "loss must be one of"),
        ({"method": "newton"}, ValueError, "method must be one of"),
        ({"dtype": int}, ValueError, "dtype must be"),
        ({"tol": -1}, ValueError, "tol is"),
        ({"device": "tpu"}, ValueError, "not available"),
        ({"model": 3}, TypeError, "model must be"),
        ({"model": lambda x, *p: p[0] * x, "p0": None}, ValueError, "cannot be counted"),
    ],
)
def test_a_fault_names_its_cause(changes, error, message):
    with pytest.raises(error, match=message):
        jf.fit(**{"model": decay, "x": X, "y": decay(X, 9, 1, 2), "p0": [1, 1, 1]} | changes)


def test_equal_bounds_fix_and_float32_answers_stay_inside(batch):
    y, p0, _ = batch
    pinned = jf.fit(decay, X, y, p0, bounds={"c": (10, 10)})
    np.testing.assert_array_equal(pinned.cov, jf.fit(decay, X, y, p0, fixed={"c": 10}).cov)
    capped = jf.fit(decay, X, y, p0, bounds={"k": (0.7, 1.1)}, dtype="float32")
    rates = capped.params["k"].astype(float)
    assert 0.7 <= rates.min() < 0.700001 and 1.099999 < rates.max() <= 1.1
    assert np.array_equal(capped.at_bound["k"], (rates == rates.min()) | (rates == rates.max()))
