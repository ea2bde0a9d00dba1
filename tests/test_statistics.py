"""Losses, ties, global fits, complex data and intervals, against other packages and theory."""

import lmfit
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
import statsmodels.api as sm
from problems import X, assert_matches, by_scipy, decay, decays, errors, peak, peaks

import jaxfit as jf

DESIGN = np.column_stack([X, np.ones(64)])


def with_outliers(y, seed=0):
    random = np.random.default_rng(seed)
    return y + (random.random(y.shape) < 0.1) * random.normal(0, 40, y.shape)


def coverage(interval, truth):
    return 100 * np.mean((interval[0] < truth) & (truth < interval[1]))


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy"])
def test_robust_losses_match_scipy_and_their_errors_cover(loss):
    y, p0, truth = decays(3000)
    y = with_outliers(y)
    fit = jf.fit(decay, X, y, p0, loss=loss, scale=3.0)
    for i in range(3):
        theirs = scipy.optimize.least_squares(
            lambda p, i=i: decay(X, *p) - y[i],
            truth[i],
            loss=loss,
            f_scale=3,
            ftol=1e-15,
            xtol=1e-15,
            gtol=1e-15,
        )
        assert np.max(np.abs(fit.popt[i] - theirs.x) / errors(fit)[i]) < 2e-3
        assert fit.cost[i] == pytest.approx(2 * theirs.cost)
    estimated = jf.fit(decay, X, y, p0, loss=loss)
    assert 92.5 < coverage(estimated.conf_int()["c"], truth[:, 2]) < 96.5
    assert np.median(estimated.stderr["c"]) < 0.3 * np.median(
        jf.fit(decay, X, y[:300], p0[:300]).stderr["c"]
    )


def test_huber_matches_statsmodels():
    y = with_outliers(2 * X + 1 + np.random.default_rng(1).normal(size=64))
    theirs = sm.RLM(y, DESIGN, sm.robust.norms.HuberT()).fit(conv="coefs", tol=1e-12, maxiter=200)
    fit = jf.fit(jf.models.line, X, y, loss="huber")
    assert_matches(fit, (theirs.params, theirs.bse), 1e-5)
    assert fit.scale == pytest.approx(1.345 * theirs.scale, rel=1e-5)


def test_absolute_error_matches_a_linear_program_and_its_errors_cover():
    y = 2 * X + 1 + np.random.default_rng(1).normal(size=(2000, 64))
    constraints = np.hstack([DESIGN, np.eye(64), -np.eye(64)])
    best = scipy.optimize.linprog(
        [0, 0] + [1] * 128,
        A_eq=constraints,
        b_eq=y[0],
        bounds=[(None, None)] * 2 + [(0, None)] * 128,
    )
    single = jf.fit(jf.models.line, X, y[0], loss="absolute")
    np.testing.assert_allclose(single.popt, best.x[:2], atol=1e-6)
    assert single.cost == pytest.approx(best.fun, rel=1e-7)
    batch = jf.fit(jf.models.line, X, y, loss="absolute")
    assert batch.cost[0] == pytest.approx(best.fun, rel=1e-5)
    assert 93 < coverage(batch.conf_int()["slope"], 2) < 97.5


def test_poisson_matches_a_glm_with_empty_bins():
    y = np.random.default_rng(0).poisson(np.exp(2 - X), (3, 64))
    theirs = sm.GLM(y[1], DESIGN, sm.families.Poisson()).fit(tol=1e-13)
    assert (y[1] == 0).sum() > 10
    assert_matches(jf.fit("exp(k*x + b)", X, y, loss="poisson")[1], (theirs.params, theirs.bse))
    single = jf.fit("exp(k*x + b)", X, y[1], loss="poisson")
    assert_matches(single, (theirs.params, theirs.bse), 1e-6)
    assert single.cost == pytest.approx(theirs.deviance)
    with pytest.raises(ValueError, match="negative at point 0"):
        jf.fit("exp(k*x + b)", X, -y[1], [1, 1], loss="poisson")


def test_poisson_scatter_reaches_the_cramer_rao_bound():
    truth = np.array([60, 2.5, 0.5, 2])
    mean = peak(X, *truth)
    slopes = np.array([(peak(X, *(truth + step)) - mean) / 1e-6 for step in 1e-6 * np.eye(4)])
    bound = np.sqrt(np.diag(np.linalg.inv(slopes / mean @ slopes.T)))
    fit = jf.fit(peak, X, np.random.default_rng(0).poisson(mean, (5000, 64)), loss="poisson")
    np.testing.assert_allclose(fit.popt.std(0), bound, rtol=0.04)
    np.testing.assert_allclose(errors(fit).mean(0), bound, rtol=0.02)


def test_ties_and_derived_quantities_carry_their_errors():
    (y,), (p0,), _ = decays(1)
    fit = jf.fit(decay, X, y, p0, tied={"c": "a*k/10"})
    popt, cov = scipy.optimize.curve_fit(
        lambda x, a, k: decay(x, a, k, a * k / 10), X, y, p0[:2], xtol=1e-14, ftol=1e-14
    )
    slopes = np.array([[1, 0], [0, 1], popt[::-1] / 10])
    np.testing.assert_allclose(fit.popt, [*popt, popt.prod() / 10], rtol=1e-6)
    np.testing.assert_allclose(fit.cov, slopes @ cov @ slopes.T, rtol=1e-4)
    np.testing.assert_allclose(errors(fit) ** 2, np.diag(fit.cov))
    for quantity in "log(2)/k", lambda k: np.log(2) / k:
        assert fit.derive(quantity) == pytest.approx(
            (np.log(2) / popt[1], np.log(2) * cov[1, 1] ** 0.5 / popt[1] ** 2), rel=1e-4
        )


@pytest.mark.parametrize("shared", [["k"], ["c", "k"], ["a", "k", "c"]])
@pytest.mark.parametrize("p0", [None, [80, 2, 0]])
def test_a_global_fit_matches_one_stacked_fit(shared, p0):
    random = np.random.default_rng(0)
    amplitudes, offsets = random.uniform(90, 110, (6, 1)), random.uniform(9, 11, (6, 1))
    y = decay(X, amplitudes, 1.2, offsets) + random.normal(size=(6, 64))
    sizes = [1 if name in shared else 6 for name in "akc"]

    def unpack(flat):
        return np.column_stack(
            [np.broadcast_to(part, 6) for part in np.split(np.asarray(flat), np.cumsum(sizes)[:-1])]
        )

    stacked = by_scipy(
        lambda x, *flat: decay(X, *unpack(flat).T[:, :, None]).ravel(),
        None,
        y.ravel(),
        np.repeat([100, 1, 10], sizes),
    )
    fit = jf.fit(decay, X, y, p0, shared=shared)
    assert_matches(fit, tuple(map(unpack, stacked)), 1e-4)
    assert fit.dof[0] == 384 - sum(sizes)
    assert fit.reduced_chi2[0] == pytest.approx(fit.chi2.sum() / fit.dof[0])


def test_a_large_global_fit_with_a_bad_curve_and_a_bound():
    random = np.random.default_rng(0)
    y = decay(X, random.uniform(50, 150, (5000, 1)), 1.2, 10) + random.normal(0, 2, (5000, 64))
    y[7, 0] = np.inf
    with pytest.warns(jf.FitWarning, match="1 of 5,000"):
        fit = jf.fit(decay, X, y, [100, 1, 5], shared="k")
    assert abs(fit.params["k"][0] - 1.2) < 4 * fit.stderr["k"][0] < 2e-3
    assert (
        jf.fit(decay, X, y[:7], [100, 1, 5], shared="k", bounds={"k": (0, 1.1)}).at_bound["k"].all()
    )
    robust = jf.fit(decay, X, with_outliers(y[8:60]), [100, 1, 5], shared="k", loss="huber")
    assert abs(robust.params["k"][0] - 1.2) < 4 * robust.stderr["k"][0] < 0.025


def test_complex_data_keep_both_parts():
    def impedance(f, r0, r1, tau):
        return r0 + r1 / (1 + 2j * np.pi * f * tau)

    f, truth = np.geomspace(0.1, 1e3, 32), [10, 50, 0.02]
    noise = np.random.default_rng(0).normal(size=(2, 3, 32))
    z = impedance(f, *truth) + noise[0] + 1j * noise[1]
    expected = by_scipy(lambda f, *p: impedance(f, *p).view(float), f, z[2].view(float), truth)
    assert_matches(jf.fit(impedance, f, z, [5, 40, 0.01])[2], expected)
    fit = jf.fit(impedance, f, z[2])
    assert_matches(fit, expected, 1e-5)
    np.testing.assert_allclose(fit.residuals(), z[2] - impedance(f, *fit.popt), atol=1e-12)
    np.testing.assert_allclose(fit.predict(3.0), impedance(3.0, *fit.popt))
    with pytest.raises(ValueError, match="complex but y is real"):
        jf.fit(impedance, f, z.real, truth)


def test_wald_intervals_and_bands_of_a_line_match_statsmodels():
    y = 2 * X + 1 + np.random.default_rng(1).normal(size=64)
    theirs, fit = sm.OLS(y, DESIGN).fit(), jf.fit(jf.models.line, X, y)
    for method in "wald", "profile":
        np.testing.assert_allclose(
            list(fit.conf_int(0.9, method).values()), theirs.conf_int(0.1), rtol=1e-6
        )
    new = theirs.get_prediction([[1, 1], [9, 1]])
    np.testing.assert_allclose(np.transpose(fit.band([1, 9])), new.conf_int())
    np.testing.assert_allclose(
        np.transpose(fit.band([1, 9], kind="prediction")), new.conf_int(obs=True)
    )


def test_profiles_match_lmfit():
    (y,), (p0,), _ = decays(1, noise=15)
    result = lmfit.Model(decay).fit(y, x=X, **dict(zip("akc", p0, strict=True)))
    theirs = result.conf_interval(sigmas=[0.95])
    fit = jf.fit(decay, X, y, p0)
    for name, ends in fit.conf_int(method="profile").items():
        assert ends == pytest.approx(
            (theirs[name][0][1], theirs[name][-1][1]), abs=5e-3 * fit.stderr[name]
        )


def test_an_interval_that_the_data_leave_open_is_infinite():
    y = 0.98 * X / (1 + X / 200) + np.random.default_rng(2).normal(0, 0.2, 64)
    fit = jf.fit("v*x/(k + x)", X, y, [50, 50], bounds={"k": (0, None)})
    low, high = fit.conf_int(method="profile")["k"]
    assert 0 < low < fit.params["k"] and high == np.inf


@pytest.mark.parametrize(
    ("method", "count"), [("wald", 20_000), ("profile", 4000), ("bootstrap", 2000)]
)
def test_intervals_cover(method, count):
    x = X[::3]
    y, p0, truth = decays(count, x=x)
    fit = jf.fit(decay, x, y, p0)
    found = fit.conf_int(method=method, resamples=199)
    for index, name in enumerate("akc"):
        assert coverage(found[name], truth[:, index]) == pytest.approx(95, abs=1.5)
    assert fit[5].conf_int(method=method, resamples=199)["k"] == pytest.approx(
        [end[5] for end in found["k"]], rel=1e-4
    )


@pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")
@pytest.mark.parametrize(
    "method",
    ["bfgs", "lbfgs", "adam", optax.sgd(0.2, momentum=0.5)],
    ids=["bfgs", "lbfgs", "adam", "sgd"],
)
def test_gradient_methods_reach_the_optimum_in_any_units(method):
    y, p0, _ = peaks(200)
    least = jf.fit(peak, X, y, p0)
    for unit in 1, 1e4:
        fit = jf.fit(peak, X, y * unit, p0 * [unit, 1, 1, unit], method=method)
        assert np.mean(fit.success & (fit.rss < least.rss * unit**2 * (1 + 1e-4))) >= 0.99
    capped = jf.fit(peak, X, y, p0, method=method, bounds={"a": (None, 90)})
    np.testing.assert_allclose(
        capped.rss, jf.fit(peak, X, y, p0, bounds={"a": (None, 90)}).rss, rtol=1e-4
    )


@pytest.mark.parametrize("method", ["lm", "adam"])
def test_a_path_runs_from_the_start_to_the_optimum(method):
    (y,), _, _ = decays(1)
    fit = jf.fit(decay, X, y, [30, 3, 10], fixed={"c": 10}, method=method)
    path = np.column_stack(list(fit.path().values()))
    assert (
        path[0].tolist() == [30, 3, 10] and path[-1].tolist() == fit.popt.tolist() and len(path) > 4
    )
    assert np.all(np.diff(jf.losses.rss(decay, X, y, path)) < 1e-9)


def test_poisson_with_no_background_reaches_the_edge_of_its_domain():
    y = np.random.default_rng(0).poisson(decay(X, 6, 1, 0), (300, 64))
    fit = jf.fit(decay, X, y, [5, 1, 0.1], loss="poisson")
    i = fit.predict(X).min(1).argmin()

    def deviance(p):
        model = np.maximum(decay(X, *p), 1e-300)
        return 2 * (model - y[i] + scipy.special.xlogy(y[i], y[i] / model)).sum()

    edge = {"type": "ineq", "fun": lambda p: decay(X[-1], *p)}
    best = scipy.optimize.minimize(deviance, [6, 1, 0.1], constraints=edge, tol=1e-12)
    assert fit.cost[i] == pytest.approx(best.fun, abs=1e-3)
    assert jf.fit(decay, X, y, shared="k", loss="poisson").success.all()


def test_errors_of_a_global_fit_take_no_account_of_bounds():
    y = decay(X, 100, 1.2, 10) + np.random.default_rng(0).normal(size=(6, 64))
    free = jf.fit(decay, X, y, [80, 1, 0], shared="k")
    capped = jf.fit(decay, X, y, [80, 1, 0], shared="k", bounds={"c": (None, 10)})
    assert capped.at_bound["c"].any()
    np.testing.assert_allclose(errors(capped), errors(free), rtol=0.02)


def test_intervals_of_a_parameter_on_its_bound_and_of_one_tied_to_it():
    (y,), (p0,), _ = decays(1)
    fit = jf.fit(decay, X, y, p0, bounds={"k": (None, 0.999 * by_scipy(decay, X, y, p0)[0][1])})
    profile, bootstrap = (fit.conf_int(method=m)["k"] for m in ("profile", "bootstrap"))
    assert bootstrap == pytest.approx(profile, abs=0.4 * fit.stderr["k"])
    tied = jf.fit(decay, X, y, p0, tied={"c": "5/k"}).conf_int(method="profile")
    assert tied["c"] == pytest.approx((5 / tied["k"][1], 5 / tied["k"][0]))


def test_robust_errors_survive_data_that_mostly_tie():
    y = np.round(np.random.default_rng(0).normal(3, 0.5, (500, 64)))
    fit = jf.fit(jf.models.line, X, y, loss="huber")
    assert np.median(fit.stderr["slope"]) == pytest.approx(fit.params["slope"].std(), rel=0.15)


def test_a_poisson_prediction_band_is_in_counts():
    y = np.random.default_rng(0).poisson(np.exp(6 - 1.6 * X))
    fit = jf.fit("exp(k*x + b)", X, y, loss="poisson")
    expected = scipy.stats.poisson.interval(0.95, fit.predict([3.5, 5]))
    np.testing.assert_allclose(fit.band([3.5, 5], kind="prediction"), expected, atol=1)
