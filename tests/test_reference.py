"""Answers that others computed: NIST, scipy on real curves, and the hard cases."""

import json
import re
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.special

import jaxfit as jf

CASES = sorted((Path(__file__).parent / "cases").glob("*.json"))
CAUSES = {
    "fewer-points-than-parameters": "3 data points are fewer than the 4 parameters",
    "nan-at-start": r"not finite at p0 .* point 0, x = 1;",
    "y-shape-broadcast": r"y has 1 value .* \(20,\)",
    "zero-sigma": "sigma is zero at point 17",
}


def digits(found, certified):
    error = np.max(np.abs(np.subtract(found, certified)) / np.abs(certified))
    return -np.log10(max(error, 1e-15))


def predictors(problem):
    columns = [np.array(problem[key]) for key in sorted(problem) if re.fullmatch(r"x\d*", key)]
    if columns[0].ndim == 2:
        columns = list(columns[0] if len(columns[0]) < len(problem["y"]) else columns[0].T)
    return columns[0] if len(columns) == 1 else tuple(columns)


def in_order(values, problem):
    return [values[name] for name in problem["params"]]


@pytest.fixture(scope="module")
def nonlinear(reference):
    return json.loads((reference / "nist/nonlinear.json").read_text())


def test_nist_nonlinear_from_both_starts_and_from_none(nonlinear):
    scores = []
    for name, problem in nonlinear.items():
        call = problem["model"], predictors(problem), problem["y"]
        for start in "start1", "start2":
            fit = jf.fit(*call, dict(zip(problem["params"], problem[start], strict=True)))
            scores.append(
                min(digits(in_order(fit.params, problem), problem["certified_params"]), 11)
            )
            assert fit.success and scores[-1] >= 9, (name, start)
            if name != "Lanczos1":  # its residuals are rounding
                assert digits(in_order(fit.stderr, problem), problem["certified_stderr"]) >= 6, name
        fit = jf.fit(*call)
        assert fit.success and fit.rss <= problem["certified_rss"] * (1 + 1e-8) + 1e-24, name
    assert len(scores) == 54 and np.mean(scores) >= 10.5


@pytest.mark.parametrize("name", ["MGH10", "MGH17", "BoxBOD", "Bennett5", "Eckerle4"])
def test_the_hardest_nist_problems_agree_as_batches(nonlinear, name):
    problem = nonlinear[name]
    starts = dict(
        zip(problem["params"], np.transpose([problem["start1"], problem["start2"]]), strict=True)
    )
    fits = jf.fit(
        problem["model"],
        predictors(problem),
        [problem["y"]] * 2,
        starts,
        tol=1e-9,
        device=jax.devices()[0],
    )
    for fit in fits:
        assert digits(in_order(fit.params, problem), problem["certified_params"]) >= 9


def test_nist_linear(reference):
    scores = []
    for name, problem in json.loads((reference / "nist/linear.json").read_text()).items():
        fit = jf.fit(problem["model"], predictors(problem), problem["y"])
        scores.append(digits(in_order(fit.params, problem), problem["certified_params"]))
        assert fit.success and scores[-1] >= 5.5, name
    assert len(scores) == 11 and np.mean(scores) >= 9.6


def test_real_qpcr_curves_are_no_worse_than_scipy(reference):
    data = np.load(reference / "qpcr_vermeulen.npz")
    x, y = data["cycle"], data["fluorescence"]

    def sigmoid(x, base, rise, middle, width):
        return base + rise * scipy.special.expit((x - middle) / width)

    low, high = np.nanmin(y, 1), np.nanmax(y, 1)
    middle = x[np.argmax(y > ((low + high) / 2)[:, None], axis=1)]
    p0 = np.column_stack([low, high - low, middle, np.full(len(y), 2.0)])
    theirs = np.full(len(y), np.inf)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        started, searched = jf.fit(sigmoid, x, y, p0), jf.fit(sigmoid, x, y)
        for i, row in enumerate(y):
            _, _, info, *_ = scipy.optimize.curve_fit(
                sigmoid, x, row, p0[i], nan_policy="omit", full_output=True, maxfev=10**5
            )
            theirs[i] = (info["fvec"] ** 2).sum()
    for fit in started, searched:
        assert fit.success.mean() > 0.98
        assert np.flatnonzero(fit.success & (fit.rss > theirs * (1 + 1e-6))).tolist() == []


@pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    case = json.loads(path.read_text())
    expect, names = case["expect"], case["params"]
    y = np.array(case["y"], float).astype(case["y_dtype"])

    def run():
        return jf.fit(
            case["model"],
            np.array(case["x"], case["x_dtype"]),
            y,
            None if case.get("needs_global") else dict(zip(names, case["p0"], strict=True)),
            sigma=case["sigma"],
            bounds=case["bounds"]
            and dict(zip(names, zip(*case["bounds"], strict=True), strict=True)),
        )

    if expect["kind"] == "error":
        with pytest.raises(ValueError, match=CAUSES[path.stem]):
            run()
        return
    fit = run()
    assert fit.status == (
        jf.Status.CONVERGED if expect["kind"] == "fit" else jf.Status.UNDETERMINED
    )
    rounding = 1e-18 * np.nansum(y.astype(float) ** 2)
    assert fit.chi2 == pytest.approx(expect["rss"], rel=1e-6, abs=rounding)
    for name, error in zip(names, expect.get("stderr", ()), strict=False):
        assert fit.stderr[name] == pytest.approx(
            np.inf if error is None else error, rel=0.01, abs=0 if error else 1e-12
        )
