"""`curve_fit` beside scipy's, which is the specification."""

import functools
import math
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.optimize import Bounds, OptimizeWarning

import jaxfit as jf

pytestmark = pytest.mark.filterwarnings(
    "error::scipy.optimize.OptimizeWarning", "error::jaxfit.SlowModelWarning"
)
BOTH = pytest.mark.parametrize("curve_fit", [optimize.curve_fit, jf.curve_fit], ids=["scipy", "jf"])


def decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def line(x, a, b):
    return a * x + b


X = np.linspace(0, 4, 30)
NOISE = np.random.default_rng(0).normal(0, 0.05, X.size)
Y = decay(X, 2.5, 1.3, 0.5) + NOISE
SIGMA = np.linspace(0.05, 0.2, X.size)
COVARIANCE = np.outer(SIGMA, SIGMA) * 0.6 ** np.abs(np.subtract.outer(*[np.arange(X.size)] * 2))
TIGHT = {"ftol": 1e-14, "xtol": 1e-14}


@pytest.fixture
def may_be_slow():
    with warnings.catch_warnings(action="ignore", category=jf.SlowModelWarning):
        yield


def changed(values, index, value):
    values = np.array(values)
    values[index] = value
    return values


def agree(*args, cov=True, **options):
    ours = jf.curve_fit(*args, **options)
    theirs = optimize.curve_fit(*args, **(TIGHT | options))
    assert_allclose(ours[0], theirs[0], rtol=1e-5, atol=1e-7, strict=True)
    if cov:
        assert_allclose(ours[1], theirs[1], rtol=1e-3, atol=1e-9, strict=True)
    return ours


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"p0": (2, 1, 0)},
        {"sigma": 0.3},
        {"sigma": [0.3], "absolute_sigma": True},
        {"sigma": SIGMA},
        {"sigma": -SIGMA, "absolute_sigma": True},
        {"sigma": changed(SIGMA, 3, np.inf), "absolute_sigma": True},
        {"sigma": COVARIANCE},
        {"sigma": COVARIANCE, "absolute_sigma": True},
        {"bounds": (0, [3, 1, 1])},
        {"bounds": ([-np.inf, 1.5, 0], np.inf), "method": "dogbox"},
        {"bounds": Bounds([0, 0, 0], [2, 5, 5]), "p0": [1, 1, 1]},
        {"bounds": (-np.inf, np.inf), "method": "lm", "maxfev": 10**8, "factor": 10},
        {"method": "trf", "jac": "3-point", "x_scale": "jac", "max_nfev": 1e4},
        {"jac": lambda x, a, k, c: np.c_[np.exp(-k * x), -a * x * np.exp(-k * x), x**0]},
    ],
)
def test_agrees_with_scipy(options):
    agree(decay, X, Y, **options)


def cauchy(z):
    return np.array([np.log1p(z), 1 / (1 + z), -1 / (1 + z) ** 2])


@pytest.mark.usefixtures("may_be_slow")
@pytest.mark.parametrize("loss", ["huber", "arctan", cauchy])
def test_robust_losses_have_scipys_optimum(loss):
    y = changed(Y, [5, 17], 4.0)
    options = {"method": "trf", "loss": loss, "f_scale": 3.0, "sigma": SIGMA, "gtol": 1e-14}
    agree(decay, X, y, [2.4, 1.2, 0.4], cov=False, **options)


def test_full_output():
    ours = jf.curve_fit(decay, X, Y, sigma=SIGMA, absolute_sigma=True, full_output=True)
    theirs = optimize.curve_fit(decay, X, Y, sigma=SIGMA, full_output=True, **TIGHT)
    info, wanted = ours[2], theirs[2]
    assert isinstance(ours[3], str) and ours[4] in (1, 2, 3, 4)
    assert info.keys() == wanted.keys() and 1 < info["nfev"] < 100
    assert_allclose(info["fvec"], wanted["fvec"], atol=1e-5)
    assert info["ipvt"].tolist() == wanted["ipvt"].tolist()
    assert info["fjac"].shape == wanted["fjac"].shape
    assert_allclose(*(abs(np.triu(each["fjac"].T[:3])) for each in (info, wanted)), rtol=1e-4)
    assert_allclose(info["qtf"], 0, atol=1e-8)
    assert jf.curve_fit(decay, X, Y, method="trf", full_output=True)[2].keys() == {"nfev", "fvec"}


def test_parameters_are_counted_as_in_scipy():
    def optional(x, a, b=0.25, *, unused=3.0):
        return a * x + b

    class Holder:
        def method(self, x, a, b):
            return a * x + b

        __call__ = method

    assert len(agree(optional, X, Y)[0]) == 2
    assert len(agree(optional, X, Y, p0=2)[0]) == 1
    assert len(agree(functools.partial(line, b=0.25), X, Y)[0]) == 1
    for model in Holder().method, Holder(), jf.Model("a*x + b"):
        assert_allclose(jf.curve_fit(model, X, Y)[0], np.polyfit(X, Y, 1))
    agree(lambda x, *p: p[0] * x + p[1], X, Y, [0, 0])


def test_default_start_decides_between_optima():
    def even(x, a):
        return a * a * x

    assert agree(even, X, 4 * X + NOISE)[0] > 0
    assert agree(even, X, 4 * X + NOISE, bounds=(-9, 3))[0] < 0  # the middle
    assert agree(even, X, 4 * X + NOISE, bounds=(-4, np.inf))[0] < 0  # one above the bound


def test_a_failed_default_start_is_searched_past():
    x = 300 + 100 * X
    popt, _ = jf.curve_fit(decay, x, y := decay(x, 50, 0.01, 0.5) + NOISE)
    assert_allclose(popt, optimize.curve_fit(decay, x, y, [50, 0.01, 0.5], **TIGHT)[0], rtol=1e-5)


def test_kinds_of_xdata():
    def plane(x, a, b):
        return a * x[0] + b * x[1]

    for x in np.array([X, X**2]), (X, X**2), {0: X, 1: X**2}:
        agree(plane, x, Y)
    agree(lambda _, a, b: a * X + b, None, Y)
    agree(line, X.tolist(), Y.astype(np.float32))
    agree(line, np.arange(30), pd.Series(Y))
    agree(line, pd.Series(X, index=np.arange(30)[::-1]), Y)
    assert_allclose(jf.curve_fit(line, X.reshape(5, 6), Y.reshape(5, 6))[0], np.polyfit(X, Y, 1))


@pytest.mark.usefixtures("may_be_slow")
def test_a_model_may_depend_on_getting_a_series():
    series = pd.Series(X, index=np.arange(30)[::-1])
    agree(lambda x, a, b: a * x.to_numpy() + b, series, Y)
    agree(lambda x, a, b: a * x / x.std() + b, series, Y, [-0.5, 2])  # pandas divides by n - 1
    agree(lambda x, a, b: a * x + (b - 1) * x[0], series, Y)  # by label, and hidden at the start
    agree(lambda x, a, b: a * x["t"] + b, pd.DataFrame({"t": X}), Y)


def test_constant_models_and_scalar_ydata():
    agree(lambda x, c: c, X, Y)
    agree(lambda x, c: c, np.array([X, X]), Y)
    agree(lambda x, a, b: a * x + b - Y, X, 0)


def test_an_optimum_at_a_kink_is_returned():
    def hinge(x, a, knot, c):
        return a * np.maximum(x - knot, 0) + c

    on_a_point = 0
    for seed in range(30):
        y = hinge(X, 1, X[15], 0.5) + np.random.default_rng(seed).normal(0, 0.05, X.size)
        ours, theirs = (
            each(hinge, X, y, [0.9, 2.1, 0.4])[0] for each in (jf.curve_fit, optimize.curve_fit)
        )
        assert np.sum((hinge(X, *ours) - y) ** 2) <= np.sum((hinge(X, *theirs) - y) ** 2) * 1.0001
        on_a_point += abs(X - ours[1]).min() < 1e-6
    assert on_a_point


def test_an_optimum_at_a_cusp_is_returned():
    # No value of |a| can reach negative data, so the best is the cusp at zero.
    popt, _ = jf.curve_fit(lambda x, a: np.abs(a) * x, X, -Y, p0=0.7)
    assert abs(popt[0]) < 1e-6


@pytest.mark.parametrize("sigma", [None, 0.1, SIGMA, COVARIANCE])
def test_omitted_points(sigma):
    agree(line, changed(X, 2, np.nan), changed(Y, 7, np.nan), sigma=sigma, nan_policy="omit")


def test_omitted_points_when_xdata_is_an_object():
    popt, pcov = jf.curve_fit(
        lambda x, a, b: a * x["t"] + b, {"t": X}, changed(Y, 0, np.nan), nan_policy="omit"
    )
    wanted = np.polyfit(X[1:], Y[1:], 1, cov=True)
    assert_allclose(popt, wanted[0])
    assert_allclose(pcov, wanted[1])


def test_unchecked_nan_that_the_model_ignores_loses_no_point():
    agree(lambda x, a, b: a * x[0] + b, [X, changed(X, 0, np.nan)], Y, check_finite=False)


@BOTH
@pytest.mark.parametrize(
    ("error", "changes"),
    [
        (ValueError, {"ydata": changed(Y, 1, np.nan)}),
        (ValueError, {"xdata": changed(X, 1, np.inf)}),
        (ValueError, {"xdata": changed(X, 1, np.nan), "nan_policy": "raise"}),
        (ValueError, {"ydata": changed(Y, 1, np.nan), "nan_policy": "omit", "check_finite": True}),
        (ValueError, {"nan_policy": "propagate"}),
        (ValueError, {"xdata": [], "ydata": []}),
        (ValueError, {"ydata": Y[1:]}),
        (ValueError, {"sigma": SIGMA[1:]}),
        (ValueError, {"sigma": -COVARIANCE}),
        (ValueError, {"f": lambda x, *p: x}),
        (ValueError, {"bounds": (0, 5), "method": "lm"}),
        (ValueError, {"bounds": (0, 5), "p0": [1, 6, 1]}),
        (ValueError, {"bounds": (1, 1)}),
        (ValueError, {"bounds": ([0, 0], [5, 5]), "p0": [1, 1, 1]}),
        (ValueError, {"method": "newton"}),
        (ValueError, {"method": "trf", "loss": "l3"}),
        (ValueError, {"method": "trf", "jac": "4-point"}),
        (ValueError, {"method": "trf", "max_nfev": 0}),
        (ValueError, {"method": "trf", "p0": [1, -1e4, 1]}),
        (ValueError, {"args": (1,)}),
        (TypeError, {"xdata": X[:2], "ydata": Y[:2]}),
        (TypeError, {"p0": [1, 1]}),
        (TypeError, {"p0": [1, 1, 1, 1]}),
        (TypeError, {"loss": "huber"}),
        (TypeError, {"maxiter": 5}),
        (RuntimeError, {"p0": [9, 9, 9], "maxfev": 2}),
        (RuntimeError, {"p0": [9, 9, 9], "method": "trf", "max_nfev": 2}),
    ],
)
def test_exceptions(curve_fit, error, changes):
    with pytest.raises(error), np.errstate(all="ignore"):
        curve_fit(**({"f": decay, "xdata": X, "ydata": Y} | changes))


def test_raises_where_scipy_would_hand_back_the_start():
    with pytest.raises(RuntimeError, match="not finite at p0"):
        jf.curve_fit(decay, X, Y, [1, -1e4, 1])
    with pytest.raises(ValueError, match="nan_policy='omit'"):
        jf.curve_fit(decay, X, changed(Y, 1, np.nan), check_finite=False)
    with pytest.raises(ValueError, match="xdata"):
        jf.curve_fit(decay, pd.Series(changed(X, 1, np.nan)), Y)
    with pytest.raises(ValueError, match="sigma is zero"):
        jf.curve_fit(decay, X, Y, sigma=changed(SIGMA, 1, 0))


def test_the_evaluations_that_scipy_needs_are_enough():
    options = {"p0": [2.4, 1.2, 0.4], "method": "trf", "ftol": 1e-4}
    popt, _, info, *_ = optimize.curve_fit(decay, X, Y, full_output=True, **options)
    assert_allclose(jf.curve_fit(decay, X, Y, max_nfev=info["nfev"], **options)[0], popt, rtol=1e-3)


@BOTH
@pytest.mark.parametrize(
    ("model", "count", "method"),
    [(lambda x, a, b: a * x + 1, 30, "lm"), (line, 2, "lm"), (decay, 2, "trf")],
)
def test_unknown_covariance_is_infinite_with_a_warning(curve_fit, model, count, method):
    x = X[:count]
    with pytest.warns(OptimizeWarning, match="Covariance of the parameters") as caught:
        popt, pcov = curve_fit(model, x, 1 - 0.2 * x, method=method)
    assert [each.filename for each in caught] == [__file__]
    assert np.isposinf(pcov).all()
    assert_allclose(model(x, *popt), 1 - 0.2 * x, atol=1e-6)


def with_math(x, a, k, c):
    return [a * math.exp(-float(k) * each) + c for each in x]


def with_if(x, a, k, c):
    if k < 0:
        return np.full(len(x), 1e6)
    return decay(x, a, k, c)


def with_stats(x, a, k, c):
    return a * stats.weibull_min.sf(k * x, 1) + c


def with_assignment(x, a, k, c):
    values = np.zeros(len(x))
    values[:] = decay(x, a, k, c)
    x *= 1  # scipy lets a model write to its x
    return values


@pytest.mark.parametrize("model", [with_math, with_if, with_stats, with_assignment])
def test_untraceable_models_fit_and_say_so_once(model):
    with warnings.catch_warnings(record=True, action="default") as caught:
        agree(model, X, Y)
        agree(model, X, Y, [2, 1, 0])
    assert [(each.category, each.filename) for each in caught] == [(jf.SlowModelWarning, __file__)]


@pytest.mark.usefixtures("may_be_slow")
def test_a_models_own_exception_reaches_the_caller():
    def at_once(x, a, k, c):
        raise ValueError("no such table")

    def midway(x, a, k, c):
        if a > 2:
            raise KeyError("beyond the table")
        return decay(x, a, k, c)

    with pytest.raises(ValueError, match="no such table"):
        jf.curve_fit(at_once, X, Y)
    with pytest.raises(KeyError, match="beyond the table"):
        jf.curve_fit(midway, X, Y)


def test_a_loop_compiles_once_and_sees_what_changed(compilations):
    for index, offset in enumerate([0.5, 1.5, 2.5]):
        popt, _ = jf.curve_fit(lambda x, a, b: a * x + b + offset, X, Y)  # noqa: B023
        assert_allclose(popt, np.polyfit(X, Y - offset, 1))
        if not index:
            compilations.clear()
    assert not compilations


def test_a_loop_sees_stacked_predictors_change():
    def plane(x, a, k, c):
        return a * np.exp(-k * x[0]) + c * x[1]

    x, random = np.stack([X, np.cos(X)]), np.random.default_rng(0)
    for stretch in 1, 1, 1, 1.5, 1:
        x *= stretch
        y = plane(x, 5, 1, 2) + random.normal(0, 0.1, len(X))
        for given in x, tuple(x):
            expected = optimize.curve_fit(plane, given, y, [4, 1.2, 1])
            found = jf.curve_fit(plane, given, y, [4, 1.2, 1])
            assert_allclose(found[0], expected[0], rtol=1e-5)
            assert_allclose(found[1], expected[1], rtol=1e-3)


def test_a_loop_keeps_to_each_calls_own_bounds_and_limit():
    for top in 0.5, 0.5, 0.6, 9, 0.5:
        call = decay, X, decay(X, 5, 1, 2) + 0.1 * np.cos(9 * X), [4, 0.4, 1]
        bounds = 0, [9, top, 9]
        expected = optimize.curve_fit(*call, bounds=bounds, xtol=1e-12, ftol=1e-12)[0]
        assert_allclose(jf.curve_fit(*call, bounds=bounds)[0], expected, rtol=1e-5)
    for _ in range(2):
        jf.curve_fit(*call, maxfev=100)
    with pytest.raises(RuntimeError, match="maxfev"):
        jf.curve_fit(*call, maxfev=2)
