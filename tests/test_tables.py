import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import curve_fit

import jaxfit as jf

LINE = "a*x + b"


@pytest.fixture
def wells():
    """Three lines of 12, 5 and 9 points, shuffled, under an index with repeats."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"well": np.repeat(["c", "a", "b"], [12, 5, 9])})
    frame["t"] = rng.uniform(0, 10, 26)
    frame["v"] = frame.well.map({"a": 1, "b": 2, "c": 3}) * frame.t + rng.normal(4, 0.3, 26)
    return frame.sample(frac=1, random_state=1).set_axis(np.arange(26) // 2)


def polyfits(frame, by="well"):
    groups = frame.groupby(by, dropna=False, observed=True)
    return np.array([np.polyfit(group.t, group.v, 1) for _, group in groups])


def test_ragged_groups_in_any_order(wells):
    fit = jf.fit_table(LINE, wells, x="t", y="v", by="well")
    expected = polyfits(wells)
    assert list(fit.groups) == ["a", "b", "c"]
    assert fit.to_dataframe().index.name == "well"
    np.testing.assert_array_equal(fit.n_points, [5, 9, 12])
    np.testing.assert_allclose(fit.popt, expected)
    np.testing.assert_allclose(fit["b"].popt, expected[1])
    slope, intercept = expected[wells.well.map("abc".index)].T
    np.testing.assert_allclose(fit.residuals(), wells.v - slope * wells.t - intercept, atol=1e-9)
    np.testing.assert_allclose(fit.predict(wells)[1], np.polyval(expected[1], wells.t))
    assert fit["b"].data().x_labels == ("t",)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).popt, fit.popt)


def test_without_by_it_is_a_single_fit(wells):
    fit = jf.fit_table("a*t + b", wells.set_index("t"), x="t", y="v")
    assert fit.shape == () and fit.groups is None
    np.testing.assert_allclose(fit.popt, np.polyfit(wells.t, wells.v, 1))
    expected = np.polyval(np.polyfit(wells.t, wells.v, 1), wells.t)
    np.testing.assert_allclose(fit.predict(wells.set_index("t")), expected)


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_missing_labels_and_values_lose_nothing_else(wells, dtype):
    table = wells.assign(well=wells.well.where(wells.well != "a").astype(dtype))
    table["v"] = table.v.astype("Float64").mask(np.arange(26) == 3)
    fit = jf.fit_table(LINE, table, x="t", y="v", by="well")
    assert fit.n_points.sum() == 25 and pd.isna(fit.groups[-1])
    np.testing.assert_allclose(fit.popt, polyfits(wells[np.arange(26) != 3])[[1, 2, 0]])


def test_a_group_with_no_usable_rows_is_reported(wells):
    with pytest.warns(jf.FitWarning, match="1 of 3"):
        fit = jf.fit_table(LINE, wells, x="t", y="v", by="well", where=wells.well != "b")
    assert fit["b"].status == jf.Status.TOO_FEW_POINTS


def test_several_keys_and_integer_labels(wells):
    table = pd.concat([wells.assign(run=7), wells.assign(run=1, v=2 * wells.v)])
    fit = jf.fit_table(LINE, table, x="t", y="v", by=["run", "well"])
    np.testing.assert_allclose(fit.popt, polyfits(table, ["run", "well"]))
    np.testing.assert_allclose(fit[7, "a"].popt, polyfits(wells)[0])
    assert len(fit.group(1)) == 3
    by_well = pd.Series({"c": 3.0, "b": 2.0, "a": 1.0}).rename_axis("well")
    held = jf.fit_table(LINE, table, x="t", y="v", by=["run", "well"], fixed={"b": by_well})
    np.testing.assert_array_equal(held.params["b"], [1, 2, 3, 1, 2, 3])


def test_values_by_group_are_matched_by_label(wells):
    def fit(**options):
        return jf.fit_table(LINE, wells, x="t", y="v", by="well", **options)

    values = {"c": 3.0, "unused": 9.0, "a": 1.0, "b": 2.0}
    frame = pd.DataFrame({"b": values})
    for fixed in ({"b": values}, {"b": frame.b}, frame, frame.reset_index(names="well")):
        np.testing.assert_array_equal(fit(fixed=fixed).params["b"], [1, 2, 3])
    for limits in ((None, frame.b / 2), {k: (None, v / 2) for k, v in values.items()}):
        np.testing.assert_allclose(fit(bounds={"a": limits}).params["a"], [0.5, 1, 1.5])
    with pytest.raises(ValueError, match="no value for the group 'b'"):
        fit(fixed={"b": {"a": 1, "c": 2}})


def test_an_earlier_fit_starts_a_table_with_other_groups(wells):
    first = jf.fit_table(LINE, wells[wells.well != "a"], x="t", y="v", by="well")
    for p0 in (first, first.params, first.to_dataframe()):
        with pytest.warns(jf.FitWarning):
            fit = jf.fit_table(LINE, wells, "t", "v", "well", p0, method="lm", max_steps=0)
        np.testing.assert_allclose(fit.popt, [first.popt.mean(0), *first.popt])


def test_sigma_column(wells):
    table = wells.assign(s=0.1 + wells.t / 10)
    fit = jf.fit_table(LINE, table, x="t", y="v", by="well", sigma="s", absolute_sigma=True)
    c = table[table.well == "c"]
    popt, cov = curve_fit(lambda x, a, b: a * x + b, c.t, c.v, sigma=c.s, absolute_sigma=True)
    np.testing.assert_allclose(fit["c"].popt, popt, rtol=1e-6)
    np.testing.assert_allclose(fit["c"].cov, cov, rtol=1e-5)


def test_several_predictors_by_name(wells):
    table = wells.assign(**{"dose (uM)": np.sin(wells.t), "v": 2 * wells.t - 3 * np.sin(wells.t)})
    fit = jf.fit_table("a*`dose (uM)` + b*t", table, x=["t", "dose (uM)"], y="v", by="well")
    np.testing.assert_allclose(fit.popt, [[-3, 2]] * 3)
    np.testing.assert_allclose(fit["a"].predict({"dose (uM)": [1.0], "t": [5.0]}), [7])


def test_a_column_that_is_not_in_x_does_not_silently_become_a_parameter(wells):
    with pytest.warns(UserWarning, match="b is fitted as a parameter"):
        jf.fit_table(LINE, wells.assign(b=1.0), x="t", y="v", by="well")


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_dates_are_days_since_the_earliest(zone):
    dates = pd.date_range("2024-03-01", periods=26, freq="12h", tz=zone)
    table = pd.DataFrame({"when": dates, "v": 5 + 1.5 * np.arange(26), "g": [0, 1] * 13})[::-1]
    fit = jf.fit_table(LINE, table, x="when", y="v", by="g")
    np.testing.assert_allclose(fit.popt, [[3, 5], [3, 5]])
    assert fit.time["when"] == ("days", dates[0])
    assert "days since 2024-03-01" in fit.group(1).summary()
    np.testing.assert_allclose(fit.group(1).predict("2024-03-11"), 35)
    np.testing.assert_allclose(fit.predict(dates[:3]), [[5, 6.5, 8]] * 2)
    fit = jf.fit_table(LINE, table, "when", "v", "g", time_unit="hours", time_origin="2024-02-29")
    np.testing.assert_allclose(fit.popt[0], [3 / 24, 2])


def test_durations_and_missing_dates(wells):
    table = wells.assign(t=pd.to_timedelta(wells.t, "min").mask(np.arange(26) == 0))
    fit = jf.fit_table(LINE, table, x="t", y="v", by="well", time_unit="minutes")
    np.testing.assert_allclose(fit.popt, polyfits(wells.iloc[1:]), rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": "vv"}, "did you mean 'v'.*well, t, v"),
        ({"y": "well"}, "column 'well' holds '.' at row 0"),
        ({"sigma": [1.0, 2.0]}, "each of 26 rows"),
        ({"model": "a*t + x"}, "both t and x"),
    ],
)
def test_bad_calls(wells, change, message):
    with pytest.raises(ValueError, match=message):
        jf.fit_table(**{"model": LINE, "frame": wells, "x": "t", "y": "v", **change})


@pytest.mark.parametrize("dataset", ["puromycin.csv", "co2_uptake.csv"])
def test_matches_r_with_no_start(reference, dataset):
    cases = json.loads((reference / "r_fits.json").read_text())
    cases = [case for case in cases if case["dataset"] == dataset]
    (by,), first = cases[0]["group"], cases[0]
    table = pd.read_csv(reference / dataset)
    fits = jf.fit_table(first["model"], table, x="conc", y=first["response"], by=by)
    for case in cases:
        fit = fits[case["group"][by]]
        assert fit.success and fit.dof == case["dof"]
        assert fit.rss == pytest.approx(case["rss_by_scipy"], rel=1e-6)
        assert fit.params == pytest.approx(case["params"], rel=5e-3)
        if case["stderr"]:
            assert fit.stderr == pytest.approx(case["stderr"], rel=1e-3)
