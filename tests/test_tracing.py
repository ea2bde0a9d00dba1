"""Models as people write them, and compilations that are shared but never stale."""

import functools
import math
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.interpolate
import scipy.special
from problems import X, assert_matches, by_scipy, decay, decays

import jaxfit as jf
from jaxfit.cache import Cache
from jaxfit.model.elementary import Elementary

GAIN = 1.0
TEMPLATE = np.ones(64)
settings = types.SimpleNamespace(gain=1.0)


def helper(x):
    return GAIN * x


class Instrument:
    gain = 1.0

    def model(self, x, a):
        return a * self.gain * x


def test_nothing_that_a_model_reads_goes_stale(monkeypatch):
    instrument, cell, options = Instrument(), [1.0], {"gain": 1.0}
    models = [
        lambda x, a: a * GAIN * x,
        lambda x, a: a * helper(x),
        lambda x, a: a * settings.gain * x,
        lambda x, a: a * cell[0] * x,
        lambda x, a: a * options["gain"] * x,
        lambda x, a: a * TEMPLATE * x,
        jax.jit(lambda x, a: a * GAIN * x),
        instrument.model,
    ]
    fits = [jf.fit(model, X, 6 * X) for model in models]
    assert [fit.params["a"] for fit in fits] == pytest.approx([6] * 8)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    monkeypatch.setattr(settings, "gain", 2.0)
    instrument.gain = cell[0] = options["gain"] = TEMPLATE[:] = 2.0
    assert [jf.fit(model, X, 6 * X).params["a"] for model in models] == pytest.approx([3] * 8)
    for fit in fits:  # an old result keeps the model that it was fitted with
        np.testing.assert_allclose(fit.predict(X), 6 * X)
    TEMPLATE[:] = 1.0


def test_fresh_lambdas_lengths_and_batch_sizes_share_compilations(compilations):
    for gain in range(2, 102):
        fit = jf.fit(lambda x, a, gain=str(gain): a * np.cos(x) * int(gain), X, np.cos(X))
        assert fit.params["a"] == pytest.approx(1 / gain)
    assert len(compilations) == 1
    for length in range(10, 1000, 10):
        x = np.arange(length)
        fit = jf.fit(lambda x, a: a * np.cos(x) * 2, x, np.cos(x))
        assert fit.params["a"] == pytest.approx(0.5)
    assert len(compilations) <= 4
    y, p0, _ = decays(20_000)
    jf.fit(decay, X, y[:100], p0[:100])
    compilations.clear()
    for count in 2, 129, 4000, 20_000:
        jf.fit(decay, X, y[:count], p0[:count])
    assert not compilations


def test_an_array_that_a_32_bit_jit_has_seen_is_not_rounded():
    template = np.random.default_rng(0).random(64)
    theirs = jax.jit(lambda a: a * template)
    theirs(1.0)
    assert jf.fit(lambda x, a: a * template, X, 3 * template).rss < 1e-28
    assert theirs(2.0).dtype == np.float32


def test_functions_that_call_each_other_may_read_a_32_bit_array():
    template = np.ones(64, np.float32)

    def even(x, a, depth):
        return odd(x, a, depth - 1) if depth else a * template * x

    def odd(x, a, depth):
        return even(x, a, depth - 1)

    with warnings.catch_warnings(action="error", category=jf.SlowModelWarning):
        fit = jf.fit(lambda x, a: even(x, a, 4), X, 6 * X)
    assert fit.params["a"] == pytest.approx(6)


def test_a_model_that_indexes_with_x_is_told_to_convert_it():
    x, table = np.arange(64)[::-1], np.arange(64.0) ** 2
    for each in table, jnp.asarray(table):
        with pytest.raises(TypeError, match=r"integer x.*x\.astype\(int\)"):
            jf.fit(lambda x, a, each=each: a * each[x], x, 3 * x**2)
    assert jf.fit(lambda x, a: a * table[x.astype(int)], x, 3 * x**2).popt == pytest.approx([3])
    with pytest.raises(IndexError, match="out of bounds"):
        jf.fit(lambda x, a: a * X[64], x, x)


@pytest.mark.parametrize("new", [1.0, [1.0], [1.0, 2.0], [[1.0], [2.0]]], ids=str)
def test_a_model_with_an_array_for_each_point_refuses_other_points(new):
    template = np.cos(X)
    fit = jf.fit(lambda x, a: a * template * x, X, 6 * template * X)
    np.testing.assert_allclose(fit.predict(X + 1), 6 * template * (X + 1))
    for method in fit.predict, fit.band:
        with pytest.raises(ValueError, match="belongs to the 64 fitted points"):
            method(new)


def test_threads_and_a_bounded_cache():
    def work(gain):
        return jf.fit(lambda x, a: a * gain * x, X, X).params["a"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, np.arange(1.0, 40))) == pytest.approx(1 / np.arange(1.0, 40))
    cache, built = Cache(2), []
    for key in "abacb":
        cache.get(key, functools.partial(built.append, key))
    assert built == list("abcb")


def test_signatures():
    def scaled(x, gain, a=100.0, k=1.0, c=5.0, *, unit=1.0):
        return gain * decay(x * unit, a, k, c)

    (y,), (p0,), _ = decays(1)
    expected = by_scipy(decay, X, y, p0)
    fit = jf.fit(functools.partial(scaled, gain=1.0), X, y)
    assert fit.names == ("a", "k", "c")
    assert_matches(fit, expected, 1e-6)
    assert_matches(jf.fit(lambda x, *p: decay(x, *p), X, y, p0), expected, 1e-6)
    assert jf.fit("lambda*2^-x^2 + c", X, 3 * 2 ** -(X**2) + 1).params == pytest.approx(
        {"lambda": 3, "c": 1}
    )


KERNEL = np.array([0.2, 0.5, 0.3])


@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, k, c: np.convolve(decay(x, a, k, c), KERNEL, "same"),
        lambda x, a, k, c: decay(x - x.mean(), a, k, c),
        lambda x, a, k, c: np.cumsum(decay(x, a, k, c)),
    ],
    ids=["convolution", "mean", "cumsum"],
)
def test_models_that_look_along_x(model):
    truth = [50, 0.7, 5]
    y = model(X, *truth) + np.random.default_rng(0).normal(size=(3, 64))
    y[2, 7] = np.nan
    used = ~np.isnan(y[2])
    expected = by_scipy(lambda x, *p: model(X, *p)[used], X[used], y[2, used], truth)
    assert_matches(jf.fit(model, np.tile(X, (3, 1)), y, [40, 1, 1])[2], expected)
    gappy = jf.fit(model, np.where(used, X, np.nan), y[0], [40, 1, 1])
    assert_matches(gappy, by_scipy(model, X[used], y[0, used], truth), 1e-5)


def test_a_rate_constant_of_an_ode():
    def model(t, start, k):
        term = diffrax.ODETerm(lambda t, y, _: -k * y**2)
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0.0, 5.0, 0.05, start, saveat=diffrax.SaveAt(ts=t), max_steps=128
        ).ys

    x = X[::4]
    y = 2 / (1 + 1.4 * x) + np.random.default_rng(0).normal(0, 0.01, 16)
    assert_matches(
        jf.fit(model, x, y, [1.5, 1]),
        by_scipy(lambda t, a, k: a / (1 + a * k * t), x, y, [2, 1]),
        1e-3,
    )


@pytest.mark.filterwarnings("ignore::jaxfit.SlowModelWarning")
def test_a_model_that_cannot_be_traced_is_fitted_on_the_host(compilations):
    def model(x, a, k, c):
        return np.array([a * math.exp(-float(k) * each) + c for each in x])

    y, p0, _ = decays(2)
    with pytest.warns(jf.SlowModelWarning, match="math.exp") as caught:
        fit = jf.fit(model, X, y, p0)
    assert caught[0].filename == __file__
    assert_matches(fit[1], by_scipy(decay, X, y[1], p0[1]))
    compilations.clear()
    assert_matches(jf.fit(model, X, y[0]), by_scipy(decay, X, y[0], p0[0]))
    np.testing.assert_allclose(fit.predict([1.0])[:, 0], decay(1.0, *fit.popt.T))


@pytest.mark.filterwarnings("ignore::jaxfit.SlowModelWarning")
def test_a_host_model_may_return_float32():
    def model(x, a, k, c):
        return decay(x.astype(np.float32), float(a), float(k), float(c))

    y, p0, _ = decays(8)
    fit = jf.fit(model, X, y, p0)
    for i in range(8):
        assert_matches(fit[i], by_scipy(decay, X, y[i], p0[i]), 5e-3)


def test_a_bug_in_a_model_keeps_its_own_error():
    with pytest.raises(NameError, match="undefined"):
        jf.fit(lambda x, a: a * undefined, X, X)  # noqa: F821


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_vectorised_functions_are_right_for_every_argument(dtype):
    random = np.random.default_rng(0)
    special = [0, 1, -1, 2, -2, 0.5, -3, np.inf, -np.inf, np.nan]
    x = np.concatenate(
        [
            special,
            random.normal(0, 3, 3000),
            np.linspace(-800, 800, 3001),
            random.choice([-1, 1], 3000) * 10 ** random.uniform(-30, 30, 3000),
        ]
    ).astype(dtype)
    eps, exact = np.finfo(dtype).eps, x.astype(np.float64)
    theirs = {
        "exp": lambda x: np.exp(x).astype(dtype),
        "sin": np.sin,
        "cos": np.cos,
        "atan": np.arctan,
        "log": np.log,
    }
    if dtype == np.float64:
        theirs |= {"erf": scipy.special.erf, "erfc": scipy.special.erfc, "log1p": np.log1p}
    with jax.enable_x64(True), np.errstate(all="ignore"):
        for name, function in theirs.items():
            found = jax.jit(lambda x, one, name=name: getattr(Elementary(one), name)(x))(
                x, dtype(1)
            )
            expected = function(exact)
            # As good as the exact function of an argument that is off by a rounding or two.
            slope = {"sin": 1, "cos": 1, "erfc": np.exp(-(exact**2))}.get(name, 0)
            slack = np.nan_to_num(np.abs(exact * slope))
            allowed = eps * (16 * np.abs(expected) + 2 * slack) + 2 * np.finfo(dtype).tiny
            same = (found == expected) | (np.isnan(found) & np.isnan(expected))
            assert np.all(same | (np.abs(found - expected) <= allowed)), name
        base, power = np.meshgrid(x[:60], x[:60])
        found = jax.jit(lambda x, y, one: Elementary(one).pow(x, y))(base, power, dtype(1))
        np.testing.assert_allclose(found, base.astype(float) ** power, rtol=100 * eps)


def test_tiles_agree_with_scipy_on_a_model_of_those_functions():
    def model(x, a, w, h, m):
        return a * np.cos(w * x) + (x / 2) ** h + scipy.special.erf(x - m) + jnp.arctan(m * x)

    truth = [2, 3, 0.7, 2.5]
    with jax.enable_x64(True):
        y = np.asarray(model(X, *truth)) + np.random.default_rng(0).normal(0, 0.05, (5, 64))
        expected = by_scipy(model, X, y[4], truth)
    assert_matches(jf.fit(model, X, y, [1.8, 3.05, 0.8, 2.3])[4], expected)


def scaled_step(carry, x):
    return carry, GAIN * carry * x


@jax.jit
def jitted_helper(x):
    return GAIN * x


def test_inner_functions_that_jax_has_cached_do_not_go_stale(monkeypatch, compilations):
    models = [lambda x, a: jax.lax.scan(scaled_step, a, x)[1], lambda x, a: a * jitted_helper(x)]
    for gain in 3.0, 2.0:
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert [jf.fit(m, X, 6 * X).params["a"] for m in models] == pytest.approx([6 / gain] * 2)
    compilations.clear()
    jf.fit(models[0], X, X)
    assert not compilations


@pytest.mark.filterwarnings("ignore::jaxfit.SlowModelWarning")
@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, b: scipy.special.betainc(a, b, x / 5),
        np.vectorize(lambda x, a, b: a * x if x < b else a * b),
    ],
    ids=["no derivative", "vectorize"],
)
def test_other_models_that_need_the_host(model):
    y = model(X, 2.0, 3.0) + np.random.default_rng(0).normal(0, 0.01, 64)
    assert_matches(jf.fit(model, X, y, [1.5, 2.5]), by_scipy(model, X, y, [2, 3]))


@pytest.mark.filterwarnings("ignore::jaxfit.SlowModelWarning")
def test_a_host_model_is_searched_within_its_domain():
    table = scipy.interpolate.interp1d(np.linspace(-0.3, 5, 40), np.sin(np.linspace(-0.3, 5, 40)))
    fit = jf.fit(lambda x, a, s: a * table(x - s), X, 2 * table(X - 0.1), bounds={"s": (0, 0.2)})
    assert fit.popt == pytest.approx([2, 0.1])
    with pytest.raises(TypeError, match="returned None"):
        jf.fit(lambda x, a: None, X, X)
