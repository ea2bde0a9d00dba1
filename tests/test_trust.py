"""Statuses are true, and answers do not depend on what they should not."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
from problems import X, assert_matches, by_scipy, decay, decays, errors, peak, peaks

import jaxfit as jf
from jaxfit import Status

quiet = pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("fits", [0, slice(None)], ids=["single", "batch"])
def test_units_offsets_and_order_do_not_matter(seed, fits):
    random = np.random.default_rng(seed)
    y, p0, _ = peaks(40, seed)
    plain = jf.fit(peak, X, y[fits], p0[fits])
    x_unit, y_unit = 10.0 ** random.uniform(-25, 25, 2)
    x_shift, y_shift = 10.0 ** random.uniform(0, 7, 2)
    unit, shift = np.array([y_unit, x_unit, x_unit, y_unit]), np.array([0, x_shift, 0, y_shift])
    order = random.permutation(64)
    call = peak, (X[order] + x_shift) * x_unit, (y[fits, order] + y_shift) * y_unit
    expected = (plain.popt + shift) * unit, errors(plain) * unit
    assert_matches(jf.fit(*call, (p0[fits] + shift) * unit), expected, 2e-3)
    assert_matches(jf.fit(*call), expected, 2e-3)


def test_a_fit_is_the_same_alone_and_anywhere_in_a_batch():
    y, p0, _ = peaks(700)
    order = np.random.default_rng(0).permutation(700)
    shuffled = jf.fit(peak, X, y[order], p0[order])
    alone = [jf.fit(peak, X, y[i], p0[i]) for i in order]
    assert_matches(
        shuffled, (np.array([f.popt for f in alone]), np.array([errors(f) for f in alone]))
    )


@quiet
@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), ([0, 1, 0.4, 0], [120, 4, 2, 12])])
def test_scipy_cannot_improve_a_success_from_a_wild_start(bounds):
    random = np.random.default_rng(3)
    y, p0, _ = peaks(150)
    y += random.normal(size=y.shape) * random.uniform(0, 60, (150, 1))
    fit = jf.fit(peak, X, y, p0 * 10 ** random.uniform(-1, 1, p0.shape), bounds=bounds)
    assert fit.success.sum() > 40
    for i in np.flatnonzero(fit.success):
        onward = scipy.optimize.least_squares(
            lambda p, i=i: peak(X, *p) - y[i], fit.popt[i], bounds=bounds, x_scale="jac", ftol=1e-14
        )
        assert fit.rss[i] - 2 * onward.cost < 1e-5 * fit.reduced_chi2[i]


@pytest.mark.parametrize("count", [200, 5000])
def test_bad_fits_get_a_status_and_leave_the_others_alone(count):
    y, p0, _ = decays(count)
    sigma = np.ones_like(y)
    clean = jf.fit(decay, X, y, p0, sigma=sigma)
    y[0], y[1, 3], y[2, 2:], sigma[3, 9], p0[4, 1], y[5], y[6] = (
        np.nan,
        np.inf,
        np.nan,
        0,
        -1e3,
        7.3,
        0,
    )
    y[7:20] = np.random.default_rng(0).normal(size=(13, 64))
    with pytest.warns(jf.FitWarning, match="2 NOT_FINITE, 2 TOO_FEW_POINTS, 1 BAD_SIGMA") as caught:
        fit = jf.fit(decay, X, y, p0, sigma=sigma)
    assert len(caught) == 1 and caught[0].filename == __file__
    few, infinite, loose = Status.TOO_FEW_POINTS, Status.NOT_FINITE, Status.UNDETERMINED
    assert fit.status[:7].tolist() == [few, infinite, few, Status.BAD_SIGMA, infinite, loose, loose]
    assert np.isnan(fit.popt[:5]).all() and np.isinf(fit.stderr["k"][5:7]).all()
    assert fit.params["c"][5] == pytest.approx(7.3)
    assert_matches(fit[20:], (clean.popt[20:], errors(clean)[20:]))
    assert "sigma" in fit.message[3] and "BAD_SIGMA" in fit.summary()


@quiet
@pytest.mark.parametrize("fits", [0, slice(None)], ids=["single", "batch"])
def test_only_the_undetermined_parameters_lose_their_errors(fits):
    y, p0, _ = decays(3)
    fit = jf.fit("a*exp(b - k*x) + c", X, y[fits], [90, 0.1, 1, 10])
    first = fit[0] if fit.shape else fit
    assert first.status is Status.UNDETERMINED and "a, b" in first.message
    np.testing.assert_allclose(
        errors(first), [np.inf, np.inf, *by_scipy(decay, X, y[0], p0[0])[1][1:]], rtol=1e-4
    )


@pytest.mark.parametrize("fits", [0, slice(None)], ids=["single", "batch"])
def test_running_out_of_steps_is_no_success(fits):
    y = decays(50)[0]
    with pytest.warns(jf.FitWarning, match="MAX_STEPS"):
        fit = jf.fit(decay, X, y[fits], [1, 5, 1], max_steps=2)
    assert np.all(fit.status == Status.MAX_STEPS) and np.all(fit.n_steps == 2)


def test_the_summary_notices_a_wrong_model():
    y = decays(30)[0]
    assert "not noise" in jf.fit(jf.models.line, X, y[0]).summary()
    assert "In 30 of 30" in jf.fit(jf.models.line, X, y).summary()
    assert "not noise" not in jf.fit(decay, X, y, [100, 1, 10]).summary()


def test_a_start_of_zero_where_the_derivative_is_infinite():
    y = np.sqrt(3 * X) + 3 + np.random.default_rng(0).normal(0, 0.1, 64)

    def model(x, d):
        return np.sqrt(d * x) + d

    expected = by_scipy(model, X, y, [2.0])
    assert_matches(jf.fit(model, X, y, [1.0]), expected, 1e-5)
    assert_matches(
        jf.fit("sqrt(d*x)", X, y, [0.0]), by_scipy(lambda x, d: np.sqrt(d * x), X, y, [2.0]), 1e-5
    )


@pytest.mark.parametrize("count", [40, 1000, 20_000])
def test_a_batch_needs_no_start(count):
    y, p0, _ = peaks(count)
    started, searched = jf.fit(peak, X, y, p0), jf.fit(peak, X, y)
    assert np.mean(searched.success & (searched.rss < started.rss * (1 + 1e-6))) >= 0.999
    np.testing.assert_array_equal(jf.fit(peak, X, y).popt, searched.popt)


@quiet
@pytest.mark.parametrize("count", [100, 1000, 4200])
def test_a_batch_of_unlike_curves_and_noise_needs_no_start(count):
    def model(x, a, m, s, b, k):
        return peak(x, a, m, s, 0) + b * np.exp(-k * x)

    random = np.random.default_rng(count)
    low, high = np.log([[20, 0.5, 0.06, 50, 0.2], [100, 4.5, 0.4, 150, 2]])
    truth = np.exp(random.uniform(low, high, (count, 5)))
    noise = random.normal(size=(count, 64)) * random.uniform(0.3, 4, (count, 1))
    y = model(X, *truth.T[:, :, None]) + noise
    y[::20, 30] += 500  # curves that are beyond help must not end the search for the others
    at_truth = ((y - model(X, *truth.T[:, :, None])) ** 2).sum(1)
    assert np.mean(jf.fit(model, X, y).rss > at_truth) <= 0.001


@quiet
def test_narrow_peaks_among_outliers_need_no_start():
    random = np.random.default_rng(0)
    centres = random.uniform(0.5, 4.5, 200)
    y = peak(X, 4, centres[:, None], 0.095, 1) + random.normal(0, 0.1, (200, 64))
    y += 8 * (random.random(y.shape) < 0.06)
    # Each peak covers about four points, and a few clumps of outliers are as good a peak.
    assert np.mean(np.abs(jf.fit(peak, X, y, loss="cauchy").params["m"] - centres) < 0.1) >= 0.935


def test_perfect_curves_need_no_start():
    y = peak(X, 4, np.linspace(1, 4, 1000)[:, None], 0.5, 1)
    np.testing.assert_allclose(jf.fit(peak, X, y).params["m"], np.linspace(1, 4, 1000))


def test_a_narrow_peak_is_found_within_bounds_and_with_a_partial_start():
    x, truth = np.linspace(0, 3000, 4000), [20, 2217, 1.1, 3]
    y = peak(x, *truth) + np.random.default_rng(0).normal(size=4000)
    expected = by_scipy(peak, x, y, truth)
    assert_matches(jf.fit(peak, x, y), expected, 1e-4)
    assert_matches(
        jf.fit(peak, x, y, {"s": 2}, bounds={"m": (2000, 2500), "a": (0, None)}), expected, 1e-4
    )


def test_several_peaks_and_a_sine_need_no_start():
    def model(x, a, m, s, b, n, t, c, w, phase):
        return peak(x, a, m, s, 0) + peak(x, b, n, t, 0) + c * np.sin(w * x + phase)

    x, truth = np.linspace(0, 100, 250), [9, 30, 2, 5, 71, 4, 2, 3.7, 1]
    y = model(x, *truth) + np.random.default_rng(0).normal(0, 0.3, 250)
    assert jf.fit(model, x, y).rss == pytest.approx(
        ((y - model(x, *by_scipy(model, x, y, truth)[0])) ** 2).sum()
    )


def test_more_starts_leave_a_local_minimum():
    y = peak(X, 50, 4, 0.2, 0) + peak(X, 15, 1, 0.2, 0)
    assert jf.fit(peak, X, y, [10, 1, 0.2, 0]).params["m"] == pytest.approx(1, abs=0.01)
    assert jf.fit(peak, X, y, [10, 1, 0.2, 0], starts=10).params["m"] == pytest.approx(4, abs=0.01)


@quiet
def test_a_search_through_noise_claims_no_position():
    noise = np.random.default_rng(0).normal(size=(60, 64))
    fit = jf.fit(peak, X, noise + peak(X, np.repeat([0, 3], 30)[:, None], 2, 0.4, 0))
    assert np.isinf(fit.stderr["m"][:30]).mean() > 0.9 and fit.success[30:].all()
    assert np.isfinite(fit.stderr["c"][:30]).mean() > 0.5
    assert jf.fit("a*exp(-k*x)", X, 10 + noise[0]).success  # constant data do tell that k is 0


@quiet
def test_flat_dose_response_curves_have_no_confident_ec50(reference):
    table = pd.read_csv(reference / "tox21_era.csv").assign(dose=lambda t: 10 ** t["logc"])
    fit = jf.fit_table(jf.models.dose_response, table, x="dose", y="resp", by="spid")
    chance = scipy.stats.f.sf(fit.r2 / 3 / ((1 - fit.r2) / fit.dof), 3, fit.dof)
    assert fit.shape == (186,) and (chance > 0.01).sum() > 90
    assert not np.any((chance > 0.01) & (fit.stderr["ec50"] < fit.params["ec50"]))
    assert fit.success[chance < 1e-6].mean() > 0.5  # many of the others reach no plateau


@pytest.mark.parametrize("start", [0, 100])
def test_a_bound_where_the_slope_is_infinite_is_no_trap(start):
    y = 1 + 2 * X + np.random.default_rng(0).normal(0, 0.01, 64)
    for model in "c + sqrt(d)*x - 0.01*d*x", "c + (d*x*x)^0.45":
        fit = jf.fit(model, X, y, [1, start], bounds={"d": (0, 200)})
        assert fit.success and fit.r2 > 0.99


def test_a_quotient_of_huge_exponentials_keeps_its_derivative():
    x = np.append(np.linspace(-3, 3, 30), [400, 500])
    y = 5 * scipy.special.expit(x) + np.random.default_rng(0).normal(0, 0.05, 32)
    expected = by_scipy(lambda x, a, k: a * scipy.special.expit(k * x), x, y, [5, 1])
    assert_matches(jf.fit("a*exp(k*x)/(1 + exp(k*x))", x, y, [4, 1.1]), expected, 1e-5)


@pytest.mark.parametrize("copies", [(), (2,)])
def test_a_symmetric_start_on_a_saddle_is_no_success(copies):
    y = peak(X, 1, 1.5, 0.4, 0) + peak(X, 1, 3.5, 0.4, 0)
    fit = jf.fit(
        peak, X, np.broadcast_to(y, (*copies, 64)), [1, 2.5, 0.4, 0], fixed={"s": 0.4, "c": 0}
    )
    np.testing.assert_allclose(np.abs(fit.params["m"] - 2.5), 1, atol=0.02)


@quiet
def test_a_parameter_that_runs_away_has_no_finite_error():
    y = 5 - 0.3 * X - 0.002 * X**2 + np.random.default_rng(0).normal(0, 0.001, 64)
    fit = jf.fit("a*exp(-x/tau) + c", X, y, [5, 2, 0])
    assert not fit.success and fit.stderr["tau"] > fit.params["tau"]


@quiet
def test_a_far_start_in_a_large_batch_is_still_pursued():
    years = 1960 + np.arange(64.0)
    y = 20 * np.exp(0.045 * (years - 1960)) + np.random.default_rng(0).normal(size=(4100, 64))
    p0 = np.tile([20 * np.exp(-0.045 * 1960), 0.045], (4100, 1))
    near = jf.fit("a*exp(k*x)", years, y, p0)
    p0[:5] = 1, 0.002
    far = jf.fit("a*exp(k*x)", years, y, p0)
    assert far.success.all()
    np.testing.assert_allclose(far.rss, near.rss, rtol=1e-6)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_divisions_round_as_in_numpy_at_steps_and_edges(shape):
    def model(x, a, b, k):
        return a * np.floor(x / 0.1) + b * np.sqrt(1 - x / 10) * np.exp(-k * x)

    x = np.round(np.linspace(0, 10, 201), 2)
    y = model(x, 2, 9, 0.3) + np.random.default_rng(0).normal(0, 0.01, 201)
    fit = jf.fit(model, x, np.broadcast_to(y, (*shape, 201)), [1.5, 7, 0.2])
    popt, stderr = by_scipy(model, x, y, [2, 9, 0.3])
    assert_matches(fit, (popt, np.broadcast_to(stderr, (*shape, 3))))
    assert np.abs(fit.residuals()).max() < 0.05
