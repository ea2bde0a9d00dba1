import jax
import jax.numpy as jnp
import jax.scipy.optimize
import numpy as np
import optax
import pytest
from problems import X, by_scipy, decay, decays
from sklearn import metrics as sk

import jaxfit as jf

ERUPTIONS, WAITING = np.loadtxt("examples/old_faithful.csv", delimiter=",", skiprows=1).T
BY_HAND = {
    "rss": lambda r: np.nansum(r**2, -1),
    "mse": lambda r: np.nanmean(r**2, -1),
    "rmse": lambda r: np.sqrt(np.nanmean(r**2, -1)),
    "mae": lambda r: np.nanmean(np.abs(r), -1),
}


def test_rmse_of_a_guessed_line_is_in_float64():
    value = jf.losses.rmse(jf.models.line, ERUPTIONS, WAITING, {"slope": 20, "intercept": 10})
    assert value == pytest.approx(14.991246220221123, rel=1e-14)


@pytest.mark.parametrize("name", BY_HAND)
def test_batches_broadcast_and_missing_points_are_left_out(name):
    y, p0, _ = decays(5)
    y[1, 3] = np.nan
    params = np.stack([p0, 2 * p0])
    expected = BY_HAND[name](y - decay(X, *np.moveaxis(params, -1, 0)[..., None]))
    loss = getattr(jf.losses, name)
    np.testing.assert_allclose(loss(decay, X, y, params), expected, rtol=1e-12)
    traced = jax.jit(lambda p: loss(decay, X, y, p))(params)
    assert traced.dtype == np.float32
    np.testing.assert_allclose(traced, expected, rtol=1e-4)


def test_gradient_is_the_closed_form():
    gradient = jax.grad(lambda p: jf.losses.rss(jf.models.line, ERUPTIONS, WAITING, p))
    residuals = WAITING - 20 * ERUPTIONS - 10
    found = gradient({"slope": 20.0, "intercept": 10.0})
    assert found["slope"] == pytest.approx(-2 * residuals @ ERUPTIONS, rel=1e-5)
    assert found["intercept"] == pytest.approx(-2 * residuals.sum(), rel=1e-5)


def test_gradients_stay_finite():
    x = jnp.arange(5.0)
    perfect = jax.grad(lambda p: jf.losses.rmse("a*x + b", x, 2 * x + 1, p))(jnp.array([2.0, 1.0]))
    assert perfect.tolist() == [0, 0]
    gappy = x.at[2].set(np.nan)
    hill = jax.grad(lambda p: jf.losses.rss("(x/K)^h", gappy, x, p))(jnp.array([2.0, 0.5]))
    used = np.array([1.0, 3, 4])
    model = (used / 2) ** 0.5
    np.testing.assert_allclose(
        hill, -2 * np.array([-model / 4, model * np.log(used / 2)]) @ (used - model), rtol=1e-5
    )


def test_a_captured_tracer_is_differentiated():
    slope = jax.grad(lambda c: jf.losses.rss(lambda x, a: a * x + c, [0.0, 1.0], [1.0, 3.0], [1.0]))
    assert slope(0.0) == pytest.approx(-6)


def test_losses_feed_optax_and_jax_minimize():
    expected = np.polyfit(ERUPTIONS, WAITING, 1)

    def loss(params):
        return jf.losses.rmse(jf.models.line, ERUPTIONS, WAITING, params)

    with jax.enable_x64(True):
        found = jax.scipy.optimize.minimize(loss, jnp.array([15.0, 20.0]), method="BFGS").x
        np.testing.assert_allclose(found, expected, rtol=1e-4)
    optimizer, start = optax.adam(0.3), jnp.array([15.0, 20.0])

    def step(_, carry):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return carry[0] + updates, state

    found = jax.lax.fori_loop(0, 600, step, (start, optimizer.init(start)))[0]
    np.testing.assert_allclose(found, expected, rtol=1e-2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_nothing_is_broadcast_along_points(wrap):
    with pytest.raises(ValueError, match="Nothing is broadcast"):
        wrap(lambda p: jf.losses.rss(decay, X, np.ones((64, 1)), p))(np.ones(3))
    with pytest.raises(ValueError, match="no value for k, c"):
        wrap(lambda a: jf.losses.rss(decay, X, X, {"a": a}))(1.0)


def test_an_untraceable_model_under_jit_points_at_its_line():
    def stepped(x, a):
        return x * a if a > 0 else x

    with pytest.raises(TypeError, match=r"test_losses.py:\d+, `return x \* a if a > 0"):
        jax.jit(lambda p: jf.losses.rss(stepped, X, X, p))(np.ones(1))


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("mse", sk.mean_squared_error),
        ("rmse", sk.root_mean_squared_error),
        ("mae", sk.mean_absolute_error),
        ("r2", sk.r2_score),
    ],
)
def test_metrics_equal_scikit_learn(name, theirs):
    y, predicted = np.random.default_rng(0).normal(size=(2, 6, 20))
    y[0], y[1], predicted[1] = 3.0, 3.0, 3.0
    expected = theirs(y.T, predicted.T, multioutput="raw_values")
    ours = getattr(jf.metrics, name)
    np.testing.assert_allclose(ours(y, predicted), expected, rtol=1e-13)
    np.testing.assert_allclose(ours(y.T, predicted.T, axis=0), expected, rtol=1e-13)
    np.testing.assert_allclose(jax.jit(ours)(y, predicted), expected, rtol=1e-5)


def test_metrics_refuse_a_column_and_do_not_wrap_integers():
    with pytest.raises(ValueError, match="ravel"):
        jf.metrics.rss(np.ones((4, 1)), np.ones(4))
    assert jf.metrics.rss(np.uint8([1, 2]), np.uint8([200, 2])) == 199**2


def finite_difference(function, value, direction, step=1e-4):
    return (function(value + step * direction) - function(value - step * direction)) / (2 * step)


@pytest.mark.parametrize("floor", [-np.inf, 16.0])
def test_solve_differentiates_through_the_optimum(floor):
    (y,), (p0,), _ = decays(1, noise=8)
    direction = np.random.default_rng(1).normal(size=64)

    def fitted(y, power, floor):
        bounds = {"c": (floor, None)}
        return jf.solve(
            lambda x, a, k, c: a * np.exp(-k * x) + c * (1 + x) ** power, X, y, p0, bounds=bounds
        )

    with jax.enable_x64(True):
        compiled = jax.jit(fitted)
        by_y, by_power, by_floor = jax.jit(jax.jacrev(fitted, (0, 1, 2)))(y, 0.0, floor)
        bounds = ([-np.inf, -np.inf, floor], np.inf)
        expected = by_scipy(decay, X, y, np.maximum(p0, bounds[0]) + 0.1, bounds=bounds)[0]
        np.testing.assert_allclose(compiled(y, 0.0, floor), expected, rtol=1e-7)
        numeric = finite_difference(lambda y: compiled(y, 0.0, floor), y, direction)
        np.testing.assert_allclose(by_y @ direction, numeric, rtol=1e-6, atol=1e-12)
        numeric = finite_difference(lambda power: compiled(y, power, floor), 0.0, 1.0)
        np.testing.assert_allclose(by_power, numeric, rtol=1e-6, atol=1e-12)
        assert float(by_floor[2]) == pytest.approx(1 if floor > 0 else 0)


def test_solve_maps_in_float32_and_marks_failures():
    y, p0, _ = decays(20)
    y[3, 5] = np.inf
    y[4, 5] = np.nan
    start = dict(zip("akc", p0.T, strict=True))
    found = jax.jit(jax.vmap(lambda y, p: jf.solve(decay, X, y, p)))(y, start)
    plain = jf.solve(decay, X, y, start)
    assert found["k"].dtype == np.float32
    assert np.isnan(found["k"]).tolist() == [index == 3 for index in range(20)]
    np.testing.assert_allclose(found["k"], plain["k"], rtol=1e-4)
    assert plain["k"][0] == pytest.approx(by_scipy(decay, X, y[0], p0[0])[0][1], rel=1e-5)


def test_solve_under_nested_maps_finishes_what_its_tiles_leave():
    y, p0, _ = decays(150)
    p0[7], y[8], y[9, 3] = [1, 30, 1], decay(X, 90, 1, 9), np.inf
    stretch = np.array([1.0, 2.0, 0.5])

    def rate(stretch, y, p0):
        return jf.solve(decay, X * stretch, y, p0 / jnp.array([1, stretch, 1]))[1]

    def total(stretch):
        rates = jax.vmap(jax.vmap(rate, (None, 0, 0)), (0, None, None))(stretch, y, p0)
        return jnp.nansum(rates), rates

    with jax.enable_x64(True):
        slopes, rates = map(np.asarray, jax.jit(jax.grad(total, has_aux=True))(stretch))
    expected = [by_scipy(decay, X, y[i], [100, 1, 10])[0][1] for i in (0, 7, 8, 149)]
    np.testing.assert_allclose(rates[:, [0, 7, 8, 149]], expected / stretch[:, None], rtol=1e-7)
    assert np.argwhere(np.isnan(rates))[:, 1].tolist() == [9, 9, 9]
    np.testing.assert_allclose(slopes, -np.nansum(rates, 1) / stretch, rtol=1e-7)


def test_solve_keeps_float32_gradients_right_on_years_and_beside_a_bad_curve():
    y = decays(3)[0]
    slopes = np.polyfit(X, y.T, 1)[0]
    y[0], y[2, 0] = np.nan, np.inf

    def total_slope(unit):
        return jnp.nansum(jf.solve(jf.models.line, X / unit, y, [0, 0])[:, 0])

    assert float(jax.jit(jax.grad(total_slope))(1.0)) == pytest.approx(slopes[1], rel=1e-4)
    by_gain = jax.grad(lambda gain: jf.solve(jf.models.line, X + 2000, y[1] * gain, [0, 0])[0])
    assert float(jax.jit(by_gain)(1.0)) == pytest.approx(slopes[1], rel=1e-3)


def test_complex_data_are_refused_where_they_would_lose_a_part():
    with pytest.raises(TypeError, match="complex"):
        jax.jit(lambda p: jf.losses.rss(decay, X, X + 1j, p))(np.ones(3))
    with pytest.raises(TypeError, match="complex"):
        jf.curve_fit(decay, X, X + 1j)


def test_solve_maps_over_what_the_model_captures_and_over_nothing():
    y = decays(1)[0][0]

    def intercept(shift):
        return jf.solve(lambda x, a, b: a * x + b + shift, X, y, [0.0, 0.0])[1]

    mapped, shifts = jax.jit(jax.vmap(intercept)), np.arange(9.0)
    np.testing.assert_allclose(mapped(shifts), np.polyfit(X, y, 1)[1] - shifts, rtol=1e-4)
    assert jax.eval_shape(mapped, shifts[:0]).shape == (0,)
