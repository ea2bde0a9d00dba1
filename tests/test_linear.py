"""Batches of linear fits, beside statsmodels and closed forms."""

import numpy as np
import pytest
import statsmodels.api as sm
from problems import X, errors

import jaxfit as jf

QUADRATIC = jf.models.polynomial(2)


def parabolas(count, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(0, 5, (count, 3)) @ [X**0, X, X**2] + random.normal(size=(count, 64))


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_options_matches_weighted_least_squares(seed):
    weighted, masked, held = seed & 1, seed & 2, seed & 4
    y, random = parabolas(5000, seed), np.random.default_rng(seed)
    sigma = random.uniform(0.5, 3, 64) if weighted else None
    where = random.random(64) > 0.3 * bool(masked)
    y[:, ~where] = np.inf
    fixed = {"c0": 2.5} if held else {}
    fit = jf.fit(QUADRATIC, X, y, sigma=sigma, where=where if masked else None, fixed=fixed)
    design = np.vander(X, 3, True)[where, len(fixed) :]
    for index in 0, 2047, 2048, 4999:
        values, one = y[index, where], fit[index]
        weights = sigma[where] ** -2 if weighted else 1
        expected = sm.WLS(values - fixed.get("c0", 0), design, weights).fit()
        free = slice(len(fixed), None)
        np.testing.assert_allclose(one.popt[free], expected.params, rtol=1e-10)
        np.testing.assert_allclose(one.cov[free, free], expected.cov_params(), rtol=1e-10)
        assert (one.chi2, one.dof) == pytest.approx((expected.ssr, expected.df_resid))
        assert one.mae == pytest.approx(np.abs(expected.resid).mean())
        assert one.r2 == pytest.approx(1 - (expected.resid**2).mean() / values.var())


def test_odd_curves_leave_the_shared_factorisation_and_the_rest_stay():
    y = parabolas(300)
    y[1, 7], y[2, 3], y[3], y[4], y[5] = np.nan, np.inf, np.nan, 4.0, 1 + X**2
    with pytest.warns(jf.FitWarning, match="2 of 300"):
        fit = jf.fit(QUADRATIC, X, y)
    assert fit.status[2:4].tolist() == [jf.Status.NOT_FINITE, jf.Status.TOO_FEW_POINTS]
    np.testing.assert_allclose(fit.popt[4:6], [[4, 0, 0], [1, 0, 1]], atol=1e-13)
    np.testing.assert_allclose(
        fit.popt[1], np.polyfit(np.delete(X, 7), np.delete(y[1], 7), 2)[::-1]
    )
    np.testing.assert_allclose(fit.popt[6:], np.polyfit(X, y[6:].T, 2)[::-1].T)


def test_bounds_and_values_that_differ_by_fit_are_kept():
    y = parabolas(200)
    free, level = np.polyfit(X, y.T, 2)[::-1].T, np.polyfit(X, y.T, 1)[::-1].T
    expected = np.where(free[:, 2:] > 0, free, np.pad(level, ((0, 0), (0, 1))))
    bounded = jf.fit(QUADRATIC, X, y, bounds={"c2": (0, None)})
    np.testing.assert_allclose(bounded.popt, expected, atol=1e-7)
    held = jf.fit(QUADRATIC, X, y, fixed={"c2": free[:, 2]})
    np.testing.assert_allclose(held.popt, free, atol=1e-7)


def test_timestamps_integers_and_known_noise():
    y, steps = parabolas(100).astype(np.int32), np.arange(64.0)
    fit = jf.fit(jf.models.line, 1.7e9 + steps, y, sigma=2.0, absolute_sigma=True)
    np.testing.assert_allclose(fit.params["slope"], np.polyfit(steps, y.T, 1)[0], rtol=1e-6)
    np.testing.assert_allclose(errors(fit)[:, 0], 2 / (8 * steps.std()), rtol=1e-6)


def test_a_redundant_column_is_undetermined():
    with pytest.warns(jf.FitWarning):
        fit = jf.fit(QUADRATIC, np.arange(64) % 2, parabolas(10))
    assert (fit.status == jf.Status.UNDETERMINED).all() and np.isinf(fit.stderr["c2"]).all()


def test_a_huge_sigma_and_an_infinite_x_are_not_passed_over():
    y, sigma = parabolas(3), np.append(1e30, np.ones(63))
    fitted = np.vander(X, 3) @ np.polyfit(X[1:], y[:, 1:].T, 2)
    fit = jf.fit(QUADRATIC, X, y, sigma=sigma)
    np.testing.assert_allclose(fit.rss, ((y - fitted.T) ** 2).sum(1))
    with pytest.warns(jf.FitWarning):
        fit = jf.fit("a + b*exp(-x)", np.append(X[1:], np.inf), y)
    assert (fit.status == jf.Status.NOT_FINITE).all()


def test_a_staircase_has_the_same_steps_for_a_curve_with_a_gap():
    x = np.arange(300.0)
    y = np.tile(2 * np.floor(x / 49) + 1 + 0.01 * np.cos(x), (2, 1))
    y[1, 0] = np.nan
    np.testing.assert_allclose(jf.fit("a*floor(x/49) + b", x, y).popt, [[2, 1]] * 2, atol=1e-3)
