"""What the pictures draw, against values computed without jaxfit."""

import io

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from scipy import stats

import jaxfit as jf
from jaxfit.plot import Guess

LINE = "a*x + b"
X = np.random.default_rng(0).uniform(0, 10, 30)  # not in order
Y = 2 * X + 1 + np.random.default_rng(1).normal(0, 1, 30)
ORDER = np.argsort(X)
SLOPE, INTERCEPT = np.polyfit(X, Y, 1)
RSS = np.sum((Y - SLOPE * X - INTERCEPT) ** 2)
GRID = {"a": np.linspace(1.5, 2.5, 101), "b": np.linspace(3, -1, 81)}


@pytest.fixture(autouse=True)
def rendered_and_harmless():
    """Every figure must render, and no setting may change."""
    plt.get_backend()
    before = dict(mpl.rcParams)
    yield
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO(), format="raw", dpi=20)
    plt.close("all")
    assert dict(mpl.rcParams) == before


@pytest.fixture(scope="module")
def fit():
    return jf.fit(LINE, X, Y, [1.6, 0.0])


@pytest.fixture(scope="module")
def landscape():
    return jf.landscape(LINE, X, Y, GRID)


@pytest.fixture(scope="module")
def batch():
    y = np.arange(12.0).reshape(3, 4, 1) * X + 1
    y[1, 2] = np.nan
    with pytest.warns(jf.FitWarning):
        return jf.fit(LINE, X, y, fixed={"b": 1})


def artist(ax, label):
    (found,) = (each for each in ax.get_children() if str(each.get_label()).startswith(label))
    return found


def entries(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("kind", ["confidence", "prediction"])
def test_a_fit_has_its_data_curve_band_and_residuals(fit, kind):
    ax = fit.plot(band=kind, level=0.9)
    np.testing.assert_array_equal(artist(ax, "data").get_data(), [X[ORDER], Y[ORDER]])
    x, y = artist(ax, LINE).get_data()
    assert len(x) > 300 and (np.diff(x) > 0).all() and (x[0], x[-1]) == (X.min(), X.max())
    np.testing.assert_allclose(y, SLOPE * x + INTERCEPT)

    x, y = artist(ax, f"90% {kind}").get_paths()[0].vertices.T
    variance = (kind == "prediction") + 1 / 30 + (x - X.mean()) ** 2 / (30 * X.var())
    half = stats.t.ppf(0.95, 28) * np.sqrt(RSS / 28 * variance)
    np.testing.assert_allclose(np.abs(y - SLOPE * x - INTERCEPT), half)

    below = ax.figure.axes[1]
    np.testing.assert_allclose(below.lines[1].get_ydata(), (Y - SLOPE * X - INTERCEPT)[ORDER])
    assert below.get_xlim() == ax.get_xlim()


def test_sigma_gives_error_bars_and_scales_residuals_and_missing_points_are_left_out():
    sigma, y = 0.5 + X / 10, np.where(np.arange(30) == 4, np.nan, Y)
    ax = jf.fit(LINE, X, y, sigma=sigma).plot(band="prediction")
    used = ORDER[ORDER != 4]
    bars = np.array(ax.collections[0].get_segments())[..., 1]
    np.testing.assert_allclose(bars.T, [(Y - sigma)[used], (Y + sigma)[used]])
    model = np.polyval(np.polyfit(X[used], Y[used], 1, w=1 / sigma[used]), X)
    np.testing.assert_allclose(ax.figure.axes[1].lines[1].get_ydata(), ((Y - model) / sigma)[used])


def test_given_axes_are_used_and_keep_their_neighbours_clear(fit):
    figure, (left, right) = plt.subplots(1, 2)
    room = left.get_position()
    assert fit.plot(left) is left and fit.plot(left, band=None) is left
    assert len(figure.axes) == 3 and not right.has_data()
    below = figure.axes[2].get_position()
    np.testing.assert_allclose([below.x0, below.y0, below.x1], [room.x0, room.y0, room.x1])
    assert below.y1 < left.get_position().y0
    free = plt.figure().add_axes((0.2, 0.3, 0.5, 0.5))
    assert fit.plot(free).figure.axes[1].get_position().y0 == pytest.approx(0.3)
    assert len(fit.plot(residuals=False).figure.axes) == 1


def test_errors_join_each_point_to_a_guess():
    ax = jf.plot.errors(Guess(LINE, X, Y, {"b": 3, "a": 1}))
    ends = np.array(artist(ax, "residuals").get_segments())
    np.testing.assert_allclose(ends[..., 1].T, [X[ORDER] + 3, Y[ORDER]])
    assert entries(ax)[1:] == [
        "a = 1, b = 3",
        f"residuals: RMSE = {np.sqrt(np.mean((Y - X - 3) ** 2)):.4g}",
    ]


@pytest.mark.parametrize("size", [(4, 4), (9, 3)])
def test_squares_are_square_on_the_page_and_add_up_to_the_rss(fit, size):
    ax = jf.plot.squares(fit)
    ax.figure.set_size_inches(size)
    ax.figure.canvas.draw()
    corners = np.array([path.vertices for path in artist(ax, "squared").get_paths()])
    width, height = np.ptp([ax.transData.transform(each) for each in corners], axis=1).T
    np.testing.assert_allclose(width, height)
    assert np.sum(np.ptp(corners[..., 1], axis=1) ** 2) == pytest.approx(RSS)


def test_the_residual_histogram_counts_every_point(fit):
    ax = jf.plot.residual_histogram(fit, bins=6)
    counts = np.histogram(Y - SLOPE * X - INTERCEPT, 6)[0]
    np.testing.assert_array_equal(ax.patches[0].get_data().values, counts)
    assert np.trapezoid(*artist(ax, "normal").get_data()[::-1]) == pytest.approx(
        30 * np.diff(ax.patches[0].get_data().edges)[0], rel=1e-2
    )


def test_users_text_stays_text():
    x, y = pd.Series(X, name=r"$\nonsense$"), pd.Series(Y, name="from $5 to $6")
    guess = Guess(LINE, x, y, [2, 1])
    ax = jf.plot.compare({"_private": guess, "$^$": guess})
    assert entries(ax) == ["data", "_private", r"\$^\$"]
    assert (ax.get_xlabel(), ax.get_ylabel()) == (r"\$\nonsense\$", r"from \$5 to \$6")


@pytest.mark.parametrize(
    ("x", "scale"),
    [
        (np.geomspace(1e-3, 10, 9), "log"),
        (np.append(0, np.geomspace(1e-3, 10, 9)), "symlog"),
        (np.linspace(1e-3, 10, 9), "linear"),
        (np.arange(1.0, 1000), "linear"),
    ],
)
def test_the_scale_follows_the_spacing_of_x(x, scale):
    assert jf.plot.data(x, x).get_xscale() == scale
    assert jf.plot.data(x, x, xscale="linear").get_xscale() == "linear"


@pytest.mark.parametrize("shape", [np.cumsum, lambda x: x - x.mean(), lambda x: x * Y])
def test_a_model_that_depends_on_its_grid_is_drawn_at_the_data(shape):
    ax = jf.plot.curve(Guess(lambda x, a: a * shape(x), X, Y, [2]))
    np.testing.assert_allclose(artist(ax, "a = 2").get_data(), [X[ORDER], 2 * shape(X)[ORDER]])


def test_a_fitted_model_that_holds_an_array_still_gets_its_band():
    basis = np.sin(X)
    ax = jf.fit(lambda x, a: a * x * basis, X, Y).plot()
    column = X * basis
    expected = column * (column @ Y) / (column @ column)
    np.testing.assert_allclose(artist(ax, "model").get_ydata(), expected[ORDER])
    assert set(artist(ax, "95%").get_paths()[0].vertices[:, 0]) == set(X)


def test_failed_fits_say_so(batch):
    assert "TOO_FEW_POINTS" in entries(batch[1, 2].plot())[1]
    with pytest.warns(jf.FitWarning):
        ax = jf.fit(LINE, np.ones(30), Y).plot()
    assert "failed: UNDETERMINED" in entries(ax)[1]


def test_a_crowd_is_thinned_without_losing_a_spike():
    x, y = np.arange(200_001.0), np.zeros(200_001)
    y[77_777] = 9
    (points,) = jf.plot.data(x, y).lines
    assert len(points.get_xdata()) < 60_000 and points.get_rasterized()
    assert (77_777, 9) in zip(*points.get_data(), strict=True)


def test_complex_data_are_drawn_in_parts():
    y = (2 + 3j) * X
    ax = jf.plot.fit(Guess(lambda x, a: a * (1 + 2j) * x, X, y, [1]))
    np.testing.assert_allclose(artist(ax, "data, imaginary").get_ydata(), 3 * X[ORDER])
    x, imaginary = ax.lines[-1].get_data()
    np.testing.assert_allclose(imaginary, 2 * x)


@pytest.mark.parametrize("indexing", ["xy", "ij"])
def test_an_image_has_its_first_predictor_across(indexing):
    u, v = np.meshgrid(np.arange(5.0), np.arange(3.0), indexing=indexing)
    axes = jf.plot.fit(Guess("a*x1 + x2", (u, v), 3 * u + v, [2]))
    across, up = np.meshgrid(np.arange(5.0), np.arange(3.0))
    for ax, values in zip(axes, [3 * across + up, 2 * across + up, across], strict=True):
        np.testing.assert_allclose(ax.collections[0].get_array(), values)
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("x1", "x2")


def test_scattered_and_many_predictors():
    axes = jf.plot.fit(Guess("a*x1*x2", (X, Y), Y, [1]))
    np.testing.assert_allclose(axes[2].collections[0].get_array(), Y - X * Y)
    ax = jf.plot.fit(Guess("a*x1 + x2*x3", (X, X, X), Y, [1]))
    np.testing.assert_allclose(artist(ax, "data").get_data(), [(X + X**2)[ORDER], Y[ORDER]])


def test_maps_mark_failures_and_skip_what_is_fixed(batch):
    (ax,) = batch.plot()
    values, marked = (image.get_array() for image in ax.images)
    np.testing.assert_allclose(values.compressed(), np.delete(np.arange(12), 6), atol=1e-9)
    assert np.argwhere(~marked.mask).tolist() == [[1, 2]]
    assert ax.get_title() == "a" and "1 of 12 failed" in ax.texts[0].get_text()
    titles = [ax.get_title() for ax in batch.plot(plt.subplots()[1], names=["a_stderr", "mse"])]
    assert titles == ["a_stderr", "mse"]


def test_other_batches_get_histograms(batch):
    (ax,) = batch[1].plot()
    assert ax.patches[0].get_data().values.sum() == 3
    assert entries(ax) == ["median 5", "1 of 4 failed"]


def test_a_small_table_gets_its_curves():
    group = np.where(np.arange(30) % 3, "_one", "two")
    frame = pd.DataFrame({"dose": X, "effect": Y, "drug": group})
    ax = jf.fit_table(LINE, frame, x="dose", y="effect", by="drug").plot()
    assert sorted(entries(ax)) == ["_one", "two"]
    assert (ax.get_xlabel(), ax.get_legend().get_title().get_text()) == ("dose", "drug")
    x, y = artist(ax, "two").get_data()
    np.testing.assert_allclose(y, np.polyval(np.polyfit(X[::3], Y[::3], 1), x))
    assert x[-1] == X[::3].max()


def direct_rss(a, b):
    return np.sum((Y - np.multiply.outer(a, X) - np.asarray(b)[..., None]) ** 2, axis=-1)


def test_a_profile_has_the_minimum_and_students_interval(landscape):
    ax = landscape.plot(names="a")
    rss = direct_rss(GRID["a"][:, None], GRID["b"]).min(1)
    np.testing.assert_allclose(ax.lines[0].get_data(), [GRID["a"], rss])
    assert artist(ax, "minimum").get_xdata() == GRID["a"][rss.argmin()]
    half = stats.t.ppf(0.975, 28) * stats.linregress(X, Y).stderr
    span = artist(ax, "95%").get_bbox().intervalx
    np.testing.assert_allclose(span, [SLOPE - half, SLOPE + half], atol=2e-3)


def test_a_contour_map_has_the_confidence_region(landscape):
    ax = landscape.plot()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("a", "b")
    outline = ax.collections[1].get_paths()[0].vertices
    limit = RSS * (1 + 2 / 28 * stats.f.ppf(0.95, 2, 28))
    np.testing.assert_allclose(direct_rss(*outline.T), limit, rtol=1e-2)
    np.testing.assert_allclose(artist(ax, "minimum").get_xydata()[0], [SLOPE, INTERCEPT], atol=0.05)


def test_paths_come_in_any_form(landscape, fit):
    steps = [[1.6, 0.0], [2.0, 9.0]]
    forms = {
        "rows": steps,
        "columns": {"b": [0, 9], "a": [1.6, 2]},
        "dicts": [{"a": a, "b": b} for a, b in steps],
    }
    ax = landscape.plot(paths={**forms, "fit": fit})
    for name in forms:
        np.testing.assert_allclose(artist(ax, name).get_xydata(), steps)
    ends = artist(ax, "fit").get_xydata()[[0, -1]]
    np.testing.assert_allclose(ends, [steps[0], [SLOPE, INTERCEPT]])
    assert ax.get_ylim() == (-1, 3)
    turned = landscape.plot(names=["b", "a"], paths=forms["columns"])
    np.testing.assert_allclose(artist(turned, "path").get_xydata(), np.fliplr(steps))


def test_larger_grids_get_pairs_and_admit_a_minimum_on_the_edge():
    grid = {"a": np.linspace(1, 3, 9), "b": np.linspace(-1, 2, 7), "c": np.linspace(1, 2, 5)}
    axes = jf.landscape("a*x + b + c*x^2", X, Y, grid).plot()
    assert [ax.get_xlabel() + ax.get_ylabel() for ax in axes] == [
        "aRSS", "ab", "bRSS", "ac", "bc", "cRSS",
    ]  # fmt: skip
    a, b, c = np.meshgrid(*grid.values(), indexing="ij")
    rss = ((Y - a[..., None] * X - b[..., None] - c[..., None] * X**2) ** 2).sum(-1)
    np.testing.assert_allclose(axes[2].lines[0].get_ydata(), rss.min((0, 2)))
    assert "edge" in axes[5].get_title()


def test_mistakes_are_explained_and_leave_no_figure(fit, batch, landscape):
    for call, remedy in [
        (lambda: fit.plot(band="wide"), "'confidence', 'prediction' or None"),
        (lambda: jf.plot.squares(batch), "index it first"),
        (lambda: jf.plot.squares(LINE), "jaxfit.plot.Guess"),
        (lambda: jf.plot.maps(batch[0]), "use jaxfit.plot.histograms"),
        (lambda: batch.plot(names="tau"), r"use a parameter \(a, b\)"),
        (lambda: jf.plot.profile(landscape), "name them"),
        (lambda: landscape.plot(paths=np.ones((4, 3))), "a, b in that order"),
        (lambda: Guess(LINE, X, Y, {"a": 1}), "no value for b"),
    ]:
        with pytest.raises((TypeError, ValueError), match=remedy):
            call()
    assert not plt.get_fignums()
