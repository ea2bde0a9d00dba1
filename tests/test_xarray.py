"""`fit_xarray` in memory: labels in, labels out."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

import jaxfit as jf

xr = pytest.importorskip("xarray")

LINE = "a*x + b"
T = np.linspace(0, 4, 20)


@pytest.fixture
def data():
    """Square in its batch, with the points in the middle, so that a mix-up fits the shapes."""
    rng = np.random.default_rng(0)
    values = rng.uniform(1, 3, (3, 1, 3)) * T[:, None] + rng.normal(1, 0.1, (3, 20, 3))
    coords = {"site": ["n", "s", "w"], "t": T, "run": [1, 2, 3], "lab": "A"}
    coords |= {"height": ("site", [5.0, 6.0, 7.0]), "twice": ("t", 2 * T)}
    return xr.DataArray(values, coords, ("site", "t", "run"))


def slopes(data):
    return data.polyfit("t", 1).polyfit_coefficients.sel(degree=1, drop=True)


def test_results_match_scipy_and_keep_their_labels(data):
    result = jf.fit_xarray(LINE, data, "t")
    assert set(result.coords) == {"site", "run", "lab", "height"}
    assert result.a.dims == ("site", "run") and result.success.dtype == bool
    assert result.success.all() and (result.n_points == 20).all()
    assert result.status.flag_meanings.split()[jf.Status.STALLED] == "STALLED"
    assert_allclose(result.a, slopes(data))
    one = result.sel(site="s", run=3)
    popt, pcov = curve_fit(lambda x, a, b: a * x + b, T, data.sel(site="s", run=3).values)
    assert_allclose(
        [one.a, one.b, one.a_stderr, one.b_stderr], [*popt, *np.diag(pcov) ** 0.5], 1e-5
    )
    alone = jf.fit_xarray(LINE, data.sel(site="s", run=3), "t")
    xr.testing.assert_allclose(alone.drop_vars("n_steps"), one.drop_vars("n_steps"))


def test_choices_of_x(data):
    assert_allclose(jf.fit_xarray(LINE, data, "t", x="twice").a, slopes(data) / 2)
    assert_allclose(jf.fit_xarray(LINE, data, "t", x=2 * T).a, slopes(data) / 2)
    assert_allclose(jf.fit_xarray(LINE, data.drop_vars("t"), "t").a, slopes(data) * T[1])
    own = jf.fit_xarray(LINE, data, "t", x=data.t * data.run)
    assert_allclose(own.a, slopes(data) / data.run)


def test_several_dimensions_reach_the_model_in_the_order_given(data):
    result = jf.fit_xarray("a*x1 + b*x2 + c", data, ("run", "t"))
    run, t = (each.ravel() for each in np.meshgrid(data.run, T))
    wanted = np.linalg.lstsq(np.c_[run, t, t**0], data.values.reshape(3, -1).T)[0]
    assert_allclose([result.a, result.b, result.c], wanted)


MARCH = pd.Timestamp("2020-03-01")


@pytest.mark.parametrize(
    ("start", "options", "per_day", "shift", "origin"),
    [
        (MARCH, {"time_unit": "seconds"}, 86400, 0, "2020-03-01T00:00:00"),
        (MARCH.tz_localize("UTC"), {"time_unit": "hours"}, 24, 0, "2020-03-01T00:00:00+00:00"),
        (MARCH, {"time_origin": "2020-02-28"}, 1, 2, "2020-02-28T00:00:00"),
        (pd.Timedelta(days=1), {}, 1, 1, None),
    ],
)
def test_dates_and_durations(start, options, per_day, shift, origin):
    days = np.arange(20.0)[::-1]
    data = xr.DataArray(3 * days + 1, {"t": start + pd.to_timedelta(days, "D")})
    result = jf.fit_xarray(LINE, data, "t", **options)
    assert_allclose([result.a * per_day, result.b], [3, 1 - 3 * shift])
    assert result.attrs["x_unit"] == options.get("time_unit", "days")
    assert result.attrs.get("x_origin") == origin


def test_per_fit_values_follow_labels_not_positions(data):
    b = xr.DataArray(np.arange(12.0).reshape(4, 3), {"run": [3, 9, 1, 2], "site": ["w", "n", "s"]})
    result = jf.fit_xarray(LINE, data, "t", fixed={"b": b})
    wanted = b.sel(site=data.site, run=data.run).T
    assert_allclose(result.b, wanted)
    assert_allclose(result.a, ((data - wanted) * data.t).sum("t") / (T @ T))

    upper = xr.DataArray([0.3, 0.2, 0.1], {"run": [3, 2, 1]})
    for bounds in {"a": (None, upper)}, (-np.inf, [upper, np.inf]), (None, upper):
        assert_allclose(jf.fit_xarray(LINE, data, "t", bounds=bounds).a, [[0.1, 0.2, 0.3]] * 3)


def test_starts_choose_the_optimum(data):
    sign = xr.DataArray([-1, 1, 1], {"site": ["w", "s", "n"]})
    result = jf.fit_xarray("a*a*x + b", data, "t", {"a": sign, "b": 0})
    assert_allclose(result.a, slopes(data) ** 0.5 * [[1], [1], [-1]], rtol=1e-4)
    for p0 in result, [sign, 0], result[["b", "a"]].to_dataarray("param"):
        assert_allclose(jf.fit_xarray("a*a*x + b", data, "t", p0).a, result.a, rtol=1e-4)


def test_sigma_and_where(data):
    sigma = ((0.1 + data.t) * data.run).isel(t=slice(None, None, -1))
    result = jf.fit_xarray(LINE, data, "t", sigma=sigma, where=data.t > 1, absolute_sigma=True)
    used, one = T > 1, result.sel(site="w", run=2)
    y = data.sel(site="w", run=2).values
    popt, pcov = np.polyfit(T[used], y[used], 1, w=0.5 / (0.1 + T[used]), cov="unscaled")
    assert_allclose([one.a, one.a_stderr, one.n_points], [popt[0], pcov[0, 0] ** 0.5, used.sum()])


def test_a_global_fit(data):
    result = jf.fit_xarray(LINE, data, "t", [1, 1], shared="a")
    assert_allclose(result.a, slopes(data).mean(), rtol=1e-6)


def test_failed_fits_give_one_warning(data):
    data.loc["s", :, 2] = np.nan
    with pytest.warns(jf.FitWarning, match="1 of 9") as caught:
        result = jf.fit_xarray(LINE, data, "t")
    assert [each.filename for each in caught] == [__file__]
    dead = result.sel(site="s", run=2)
    assert dead.status == jf.Status.TOO_FEW_POINTS and np.isnan(dead.a)
    assert result.success.sum() == 8


def test_a_coordinate_is_never_overwritten(data):
    result = jf.fit_xarray(LINE, data.rename(height="status"), "t")
    assert result.status.values.tolist() == [5, 6, 7] and (result.fit_status == 0).all()
    with pytest.raises(ValueError, match="'a' has the name of a dimension"):
        jf.fit_xarray(LINE, data.rename(run="a"), "t")


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": "time"}, "among"),
        ({"x": "depth"}, "not a coordinate"),
        ({"x": "height"}, "does not vary"),
        ({"dim": "site"}, "not numbers or times"),
        ({"p0": {"q": 1}}, "not a parameter"),
        ({"p0": [1, 2, 3]}, "one value for each"),
        ({"p0": {"a": np.ones((3, 3))}}, "no dimension names"),
        ({"p0": {"a": xr.DataArray([1, 2, 3], {"run": [1, 2, 4]})}}, "labels along 'run'"),
        ({"p0": {"a": xr.DataArray([1], dims="run")}}, "length 1 along 'run'"),
        ({"p0": {"a": xr.DataArray([1, 2, 3], {"height": ("site", [7, 6, 5])}, "site")}}, "height"),
        ({"fixed": {"a": xr.DataArray([1, 2, 3], dims="day")}}, "dimension 'day'"),
        ({"fixed": {"a": xr.DataArray(T, dims="t")}}, "varies along 't'"),
        ({"bounds": {"a": (xr.DataArray([0, 0, 9], dims="run"), 5)}}, "above the upper"),
        ({"sigma": np.ones((3, 3))}, "no dimension names"),
        ({"where": xr.DataArray(T, dims="t")}, "boolean"),
        ({"loss": "l3"}, "loss must be"),
        ({"axis": 0}, "no option 'axis'"),
        ({"model": lambda x, a: a * x[1:]}, "Nothing is broadcast"),
    ],
)
def test_faults_of_the_call_raise_at_once(data, options, message, lazy):
    if lazy:
        pytest.importorskip("dask")
        data = data.chunk(run=1)
    with pytest.raises((ValueError, TypeError), match=message):
        jf.fit_xarray(**({"model": LINE, "data": data, "dim": "t"} | options))


def test_without_the_extras():
    script = """
import sys
sys.modules.update(xarray=None, dask=None, distributed=None)
import jaxfit as jf
try:
    jf.fit_xarray("a*x", [1, 2], "t")
except ImportError as error:
    print(error)
del sys.modules["xarray"]
import xarray as xr
print(round(float(jf.fit_xarray("a*x", xr.DataArray([0, 2, 4], dims="t"), "t").a), 6))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "jaxfit[xarray]" in run.stdout and run.stdout.endswith("2.0\n"), run.stderr
