"""The ready-made models, their composition, and the library calls that a model may make."""

import math
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import exp, pi
from scipy import integrate, optimize, signal, special, stats

import jaxfit as jf
from jaxfit import models
from jaxfit.model import special as ours
from jaxfit.model.canonical import preferred
from jaxfit.model.trace import Predictors, trace

X = np.linspace(0, 10, 64)
DOSES = np.r_[0, np.geomspace(1e-10, 1e-5, 15)].repeat(4)
GRID = tuple(axis.ravel() for axis in np.meshgrid(np.arange(8.0), np.arange(8.0)))


def bell(x, height, center, sigma):
    return height * sigma * math.sqrt(2 * pi) * stats.norm.pdf(x, center, sigma)


def spot(x, height, cx, cy, first, second, angle, offset):
    z = (x[0] - cx + 1j * (x[1] - cy)) * exp(-1j * angle)
    return height * exp(-((z.real / first) ** 2 + (z.imag / second) ** 2) / 2) + offset


def hill(x, bottom, top, ec50, slope):
    with np.errstate(divide="ignore"):
        return bottom + (top - bottom) * special.expit(slope * np.log(x / ec50))


def pseudo_voigt(x, height, center, fwhm, fraction):
    square = (2 * (x - center) / fwhm) ** 2
    return height * (fraction / (1 + square) + (1 - fraction) * 2**-square)


def wave(x, amplitude, frequency, phase, tau, offset):
    return (amplitude * exp(1j * phase + (2j * pi * frequency - 1 / tau) * x)).imag + offset


# name: (x, the curve written independently, canonical true values)
CASES = {
    "constant": (X, lambda x, c: c + 0 * x, [2.5]),
    "line": (X, lambda x, *p: np.polyval(p, x), [2, -1]),
    "exponential": (X, lambda x, a, t, c: a * exp(-x / t) + c, [3, 2, 1]),
    "double_exponential": (
        X, lambda x, a, s, b, t, c: a * exp(-x / s) + b * exp(-x / t) + c, [2, 0.4, 3, 2.5, 1],
    ),
    "stretched_exponential": (X, lambda x, a, t, b, c: a / exp((x / t) ** b) + c, [3, 2, 0.7, 1]),
    "power_law": (X, lambda x, a, k: a * x**k, [2, 0.6]),
    "gaussian": (X, bell, [-3, 6, 0.8]),
    "lorentzian": (X, lambda x, h, c, g: h * pi * g * stats.cauchy.pdf(x, c, g), [3, 4, 0.6]),
    "voigt": (X, lambda x, a, c, s, g: a * special.voigt_profile(x - c, s, g), [6, 4, 0.6, 0.3]),
    "pseudo_voigt": (X, pseudo_voigt, [3, 4, 1.5, 0.4]),
    "logistic": (X, lambda x, p, c, k: p * special.expit(k * (x - c)), [3, 4, 1.5]),
    "gompertz": (X, lambda x, p, c, k: p * stats.gumbel_r.cdf(x, c, 1 / k), [3, 4, 1.1]),
    "dose_response": (DOSES, hill, [0.5, 3, 3e-8, -1.3]),
    "michaelis_menten": (X, lambda x, v, k: v * x / (k + x), [3, 1.5]),
    "sine": (X, lambda x, a, f, p, c: wave(x, a, f, p, np.inf, c), [2, 0.83, -2, 1]),
    "damped_sine": (X, wave, [2, 0.83, 2.5, 4, 1]),
    "gaussian_2d": (
        GRID, lambda x, h, a, b, s, c: spot(x, h, a, b, s, s, 0, c), [3, 3.2, 4.1, 1.2, 1],
    ),
    "elliptic_gaussian_2d": (
        GRID, lambda x, *p: spot(x, *p[:5], 0, p[5]), [3, 3.2, 4.1, 0.9, 1.6, 1],
    ),
    "rotated_gaussian_2d": (GRID, spot, [3, 3.2, 4.1, 1.8, 0.9, -1.1, 1]),
}  # fmt: skip


def noisy(clean, level=0.02):
    return clean + np.random.default_rng(0).normal(0, level, np.shape(clean))


def derived(name, quantity):
    model = getattr(models, name)
    with jax.enable_x64(True):
        values = dict(zip(model.names, np.array(CASES[name][2], float), strict=True))
        return float(model.derived[quantity](values))


def curve_of(name):
    return lambda x: CASES[name][1](x, *CASES[name][2])


def test_the_catalog_lists_every_model_under_its_label():
    catalog = models.catalog()
    assert set(catalog) == set(CASES)
    assert all(model.label == name and model.formula for name, model in catalog.items())


@pytest.mark.parametrize("name", CASES)
def test_with_no_start_a_model_reaches_scipys_optimum(name):
    x, function, truth = CASES[name]
    y = noisy(function(x, *truth))
    popt, pcov = optimize.curve_fit(function, x, y, truth, ftol=1e-14, xtol=1e-14)
    errors = np.sqrt(np.diag(pcov))
    fit = jf.fit(getattr(models, name), x, y)
    assert fit.success
    np.testing.assert_allclose((fit.popt - popt) / errors, 0, atol=1e-3)
    np.testing.assert_allclose(list(fit.stderr.values()), errors, rtol=1e-3)


def test_a_batch_of_rising_and_falling_responses_with_dose_zero():
    rng = np.random.default_rng(1)
    ec50 = 10 ** rng.uniform(-8.5, -6.5, (300, 1))
    slope = rng.choice([-1, 1], (300, 1)) * rng.uniform(0.7, 2, (300, 1))
    fit = jf.fit(models.dose_response, DOSES, noisy(hill(DOSES, 0.5, 3, ec50, slope)))
    assert fit.success.all()
    np.testing.assert_allclose(fit.params["hill"], slope[:, 0], rtol=0.1)
    np.testing.assert_allclose(fit.params["ec50"], ec50[:, 0], rtol=0.1)
    assert [models.dose_response(0, 1, 3, 1e-6, each) for each in (0.7, -0.7)] == [1, 3]


@pytest.mark.parametrize("name", [name for name in CASES if getattr(models, name).canonical])
def test_a_canonical_rule_keeps_the_curve_and_settles_at_once(name):
    model, x = getattr(models, name), CASES[name][0]
    draws = np.random.default_rng(0).uniform(-9, 9, (len(model.names), 50, 1))
    before = dict(zip(model.names, draws, strict=True))
    before |= {key: np.abs(before[key]) for key in model.bounds}
    after = preferred(model, before, ())
    np.testing.assert_allclose(model(x, **after), model(x, **before), rtol=1e-9, atol=1e-9)
    np.testing.assert_equal(preferred(model, after, ()), after)
    for key, values in after.items():
        assert not key.startswith(("sigma", "gamma", "fwhm", "ec50", "freq")) or values.min() > 0
        assert np.abs(values).max() <= {"phase": pi, "angle": pi / 2}.get(key, np.inf)
    for low, high in ("tau1", "tau2"), ("sigma_minor", "sigma_major"):
        assert low not in after or np.all(np.abs(after[low]) <= np.abs(after[high]))


@pytest.mark.parametrize("name", ["gaussian", "lorentzian", "voigt", "pseudo_voigt"])
def test_the_width_height_and_area_of_a_peak(name):
    curve, center = curve_of(name), CASES[name][2][1]
    half = optimize.brentq(lambda d: curve(center + d) - curve(center) / 2, 0, 5, xtol=1e-14)
    area = 2 * integrate.quad(curve, center, np.inf)[0]
    expected = {"fwhm": 2 * half, "area": area, "height": curve(center)}
    for quantity in getattr(models, name).derived:
        assert derived(name, quantity) == pytest.approx(expected[quantity], rel=1e-9)


@pytest.mark.parametrize("name", ["exponential", "double_exponential", "stretched_exponential"])
def test_the_times_of_a_decay(name):
    curve, quantities = curve_of(name), getattr(models, name).derived
    if "half_life" in quantities:
        assert curve(derived(name, "half_life")) - 1 == pytest.approx((curve(0) - 1) / 2)
    if "mean_tau" in quantities:
        area = integrate.quad(lambda x: curve(x) - 1, 0, np.inf)[0]
        assert derived(name, "mean_tau") == pytest.approx(area / (curve(0) - 1))


@pytest.mark.parametrize("name", ["logistic", "gompertz"])
def test_the_steepest_tangent_of_a_growth_curve(name):
    x = np.linspace(0, 10, 100_001)
    y = curve_of(name)(x)
    slopes = np.gradient(y, x)
    i = slopes.argmax()
    assert derived(name, "max_slope") == pytest.approx(slopes[i])
    assert derived(name, "lag") == pytest.approx(x[i] - y[i] / slopes[i])


@pytest.mark.parametrize("name", ["gaussian_2d", "elliptic_gaussian_2d", "rotated_gaussian_2d"])
def test_the_volume_of_a_spot(name):
    above = curve_of(name)(np.mgrid[-15:20:0.25, -15:20:0.25]) - 1
    assert derived(name, "volume") == pytest.approx(above.sum() / 16)


def test_polynomial():
    y = noisy(np.polyval([0.1, -1, 2, 5], X))
    fit = jf.fit(models.polynomial(3), X, y)
    np.testing.assert_allclose(fit.popt, np.polyfit(X, y, 3)[::-1], rtol=1e-9)
    assert models.polynomial(0).names == ("c0",)
    for degree in -1, 1.5:
        with pytest.raises(ValueError, match="whole number"):
            models.polynomial(degree)


FIVE_PEAKS = sum(models.gaussian.prefixed(f"p{i}_") for i in range(1, 6)) + models.line
ONE_WIDTH = {f"p{i}_sigma": "p1_sigma" for i in range(2, 6)}


def five_peaks(x, sigma, slope, intercept, *peaks):
    pairs = zip(peaks[::2], peaks[1::2], strict=True)
    return sum(bell(x, height, center, sigma) for height, center in pairs) + slope * x + intercept


def check_five_peaks(x, y, start):
    popt, pcov = optimize.curve_fit(five_peaks, x, y, start, ftol=1e-14, xtol=1e-14)
    fit = jf.fit(FIVE_PEAKS, x, y, tied=ONE_WIDTH)
    assert fit.success
    assert fit.rss == pytest.approx(((y - five_peaks(x, *popt)) ** 2).sum(), rel=1e-8)
    for peak, at in enumerate(range(3, 13, 2), 1):
        slopes = np.zeros(13)
        slopes[[0, at]] = math.sqrt(2 * pi) * popt[[at, 0]]
        expected = slopes[0] * popt[0], math.sqrt(slopes @ pcov @ slopes)
        assert fit.params[f"p{peak}_center"] == pytest.approx(popt[at + 1], rel=1e-5)
        assert fit.derive(f"p{peak}_area") == pytest.approx(expected, rel=1e-3)


def test_five_peaks_of_one_width_on_a_baseline():
    x = np.linspace(0, 100, 1100)  # long enough to share the Raman spectrum's compilations
    truth = [3, 0.01, 2, 4, 18, 9, 35, 6, 44, 3, 63, 7, 80]
    check_five_peaks(x, noisy(five_peaks(x, *truth), 0.1), truth)


def test_five_peaks_in_a_raman_spectrum(reference):
    x, y = np.loadtxt(reference / "raman_ls4.csv", delimiter=",", skiprows=1).T
    inside = (x > 850) & (x < 1300)
    peaks = [5e3, 950, 1e4, 1030, 3e4, 1080, 2e4, 1120, 5e3, 1170]
    check_five_peaks(x[inside], y[inside], [30, 0, y[inside].min(), *peaks])


def test_like_parts_are_ordered_unless_the_call_tells_them_apart():
    first = pickle.loads(pickle.dumps(models.gaussian.prefixed("a_")))
    model = (first + models.gaussian.prefixed("b_")).prefixed("s_")
    model = pickle.loads(pickle.dumps(model))
    values = dict(zip(model.names, np.array([[1.0], [7], [-0.5], [2], [3], [0.6]]), strict=True))

    def result(unstarted):
        return [value.item() for value in preferred(model, values, unstarted).values()]

    assert result(model.names) == [2, 3, 0.6, 1, 7, 0.5]
    assert result(set(model.names) - {"s_a_center"}) == [1, 7, 0.5, 2, 3, 0.6]


def test_without_removes_a_parameter():
    decay = models.exponential.without("offset")
    model = decay.prefixed("a_") + models.exponential.without("offset").prefixed("b_")
    fit = jf.fit(model, X, 2 * exp(-X / 3) + 5 * exp(-X / 0.5))
    assert fit.names == ("a_amplitude", "a_tau", "b_amplitude", "b_tau")
    np.testing.assert_allclose(fit.popt, [5, 0.5, 2, 3])
    assert fit.derive("b_half_life")[0] == pytest.approx(3 * math.log(2))


def test_clashing_and_unknown_names():
    with pytest.raises(ValueError, match=r"without\('offset'\)"):
        models.sine + models.constant
    with pytest.raises(ValueError, match="not a parameter"):
        jf.Model("a*x", derived={"double": "2*b"})
    with pytest.raises(ValueError, match="parameters once"):
        jf.Model("a*x + b", names=["a", "c"])
    assert list((models.gaussian + jf.Model("k*x", derived={"area": "k"})).derived) == ["fwhm"]


def test_a_formula_with_its_parameters_in_another_order():
    np.testing.assert_allclose(jf.fit("a*x + b", X, 2 * X + 1).popt, [2, 1])
    reordered = jf.Model("a*x + b", names=["b", "a"])
    np.testing.assert_allclose(jf.fit(reordered, X, 2 * X + 1).popt, [1, 2])


def test_a_call_is_in_float64_and_traces():
    y = models.gaussian(list(X), 3, center=4, sigma=2)
    assert type(y) is np.ndarray
    np.testing.assert_allclose(y, bell(X, 3, 4, 2), rtol=1e-14)
    slope = jax.jit(jax.grad(lambda h: models.gaussian(5.0, h, 4, 2) * models.line(1, 1, 1)))(3.0)
    assert slope == pytest.approx(2 * exp(-1 / 8), rel=1e-6)


@jax.enable_x64(True)
def test_the_faddeeva_function_in_the_whole_plane():
    rng = np.random.default_rng(0)
    z = 10 ** rng.uniform(-4, 6, 5000) * exp(1j * rng.uniform(-pi, pi, 5000))
    z = np.r_[z[(z.imag > 0) | (abs(z) < 10)], np.linspace(-30, 30, 601)]
    np.testing.assert_allclose(ours.wofz(z), special.wofz(z), rtol=1e-13)
    z = z[abs(z) < 10]
    slope = jax.jvp(ours.wofz, (z,), (np.ones_like(z),))[1]
    np.testing.assert_allclose(slope, 2j / math.sqrt(pi) - 2 * z * special.wofz(z), rtol=1e-10)


@jax.enable_x64(True)
@pytest.mark.parametrize("widths", [(1, 0.5), (0, 1), (1e-9, 1), (1, 0), (-1, 0.5), (1, -0.5)])
def test_the_voigt_profile_at_any_widths(widths):
    x, (sigma, gamma), step = X - 4, map(float, widths), 1e-6
    expected = special.voigt_profile(x, sigma, gamma)
    np.testing.assert_allclose(ours.voigt_profile(x, sigma, gamma), expected, atol=1e-14)
    ends = [special.voigt_profile(x, sigma, gamma + each) for each in (step, -step)]
    slope = jax.jacfwd(ours.voigt_profile, 2)(x, sigma, gamma)
    np.testing.assert_allclose(slope, (ends[0] - ends[1]) / (2 * step), atol=1e-8)


@jax.enable_x64(True)
@pytest.mark.parametrize("order", [0, 1])
def test_bessel_functions(order):
    x = np.linspace(-60, 60, 1201)
    value, slope = jax.jvp(lambda x: ours.bessel_j(order, x), (x,), (np.ones_like(x),))
    np.testing.assert_allclose(value, special.jv(order, x), atol=1e-14)
    np.testing.assert_allclose(slope, special.jvp(order, x), atol=1e-14)


def accumulated(x, a, b):
    y = np.zeros_like(x)
    y += a * x
    y += np.zeros(len(x)) + b
    return y


POINTWISE = [
    accumulated,
    lambda x, a, b: np.where(x < a, np.exp(jnp.sin(a * x)), np.heaviside(x - b, 0.5)),
    lambda x, a, b: np.polyval((a, b, 1), x) + np.polynomial.polynomial.polyval(x, [a, b]),
    lambda x, a, b: np.piecewise(x, [x < 5, x < a], [lambda x: b * x, a, np.sin]),
    lambda x, a, b: np.select([x < 5, x < a], [b * x, a], 2),
    lambda x, a, b: np.clip(a * x, a_min=None, a_max=b) + np.power(x - a, 3),
    lambda x, a, b: (X + 1) ** a + np.float64(2) ** b * x,
    lambda x, a, b: np.divide(a, x, out=np.zeros_like(x), where=x > 0) + b,
    lambda x, a, b: np.asarray(x, dtype=np.float64) * math.sqrt(a) + math.log(b, 2),
    lambda x, a, b: special.voigt_profile(x, a, b) + special.wofz(a * x + 1j * b).imag,
    lambda x, a, b: special.erfcx(a - x / 4) + special.dawsn(b * x) + special.exprel(-a * x),
    lambda x, a, b: special.j0(a * x) + special.jv(1, b * x) + special.erf(a * x),
    lambda x, a, b: stats.norm.pdf(x, a, b) + stats.norm.cdf(x, loc=a, scale=b),
]
OTHERS = [
    lambda x, a, b: np.interp(x - a, X, np.sin(X)) + np.interp(x, [0, 2, 9], [a, b, 1]),
    lambda x, a, b: np.convolve(a * x, np.hanning(6), "same") + special.erfcinv(b),
    lambda x, a, b: signal.fftconvolve(a * x + b, np.hanning(6), mode="same"),
    lambda x, a, b: np.sum([a * x, b * x**2], axis=0) + np.array([a, b]) @ np.vstack([x, x]),
]


def traced(function):
    return trace(function, Predictors((X,), (False,), False), X.shape, [1.3, 0.7])


@pytest.mark.parametrize("function", POINTWISE + OTHERS)
def test_library_calls_trace_to_the_same_values(function):
    with warnings.catch_warnings(action="error", category=jf.SlowModelWarning):
        model = traced(function)
    assert model.curve.pointwise or function in OTHERS
    with jax.enable_x64(True):
        arrays = model.arrays(Predictors((X,), (False,), False))
        at = jax.jit(lambda numbers, p, arrays: model.curve.at(numbers, p, ())(arrays)[0])
        values = at(model.numbers, [1.3, 0.7], arrays)
        np.testing.assert_allclose(values, function(X, 1.3, 0.7), rtol=1e-11, atol=1e-13)


def written_in_place(x, a, b):
    y = np.zeros(len(x))
    np.divide(a, x, out=y, where=x > 0)
    return y + b


@pytest.mark.parametrize(
    "function",
    [
        written_in_place,
        lambda x, a, b: np.piecewise(x, [x > a], [lambda x: b * (x - x.min())]),
        lambda x, a, b: special.jv(2, a * x) + b,
    ],
)
def test_calls_that_jax_would_change_run_on_the_host(function):
    with pytest.warns(jf.SlowModelWarning):
        assert traced(function).host
