import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxfit.cli import compile_cache, main

ROOT = Path(__file__).parents[1]
FAITHFUL = ROOT / "examples" / "old_faithful.csv"
GEYSER = [FAITHFUL, "--x", "eruptions", "--y", "waiting", "--model", "line"]
XY = ["--x", "x", "--y", "y", "--model", "line"]
# y = 2x + 1 exactly
PLAIN = "x,y\n0.5,2\n1.5,4\n2.5,6\n1000.5,2002\n"
GROUPED = "g,x,y\n" + "".join(
    f"{label},{x},{slope * x + 1}\n"
    for x in range(4)
    for label, slope in (("=1+1", 2), ("007", 3), ("NA", 4))
)


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("JAXFIT_CACHE_DIR", "")
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        ended = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert ended == code, err
        if code == 2:
            assert not out and err.count("\n") == 1
            return err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in words else out

    return run


def table(text):
    Path("in.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return "in.csv"


def test_old_faithful(run):
    report = run("fit", *GEYSER, "--predict", 6)
    assert all(number in report for number in ("10.72964", "33.47440", "5.892227", "97.8522"))
    result = run("fit", *GEYSER, "--predict", 6, "--json")
    assert result["rmse"] == pytest.approx(5.892226635893954, rel=1e-14)
    assert result["predictions"] == [{"x": 6, "value": pytest.approx(97.8522, abs=1e-4)}]


def test_intervals_bands_and_derived_values(run):
    x, y = np.loadtxt(FAITHFUL, delimiter=",", skiprows=1).T
    line, t = stats.linregress(x, y), stats.t.ppf(0.95, 270)
    words = "--interval --level 0.9 --predict -1e0 0 --band --derive twice=2*slope"
    result = run("fit", *GEYSER, *words.split(), "--json")
    assert result["intervals"]["slope"]["high"] == pytest.approx(line.slope + t * line.stderr)
    assert result["derived"]["twice"]["stderr"] == pytest.approx(2 * line.stderr)
    low = line.intercept - t * line.intercept_stderr
    assert result["predictions"][1]["low"] == pytest.approx(low)
    assert f"{low:.5f}" in run("fit", *GEYSER, *words.split())


def test_constraints(run):
    result = run("fit", *GEYSER, "--fixed", "intercept=30", "--bounds", "slope=:9", "--json")
    assert result["params"] == {"slope": 9, "intercept": 30} and result["at_bound"]["slope"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", "\t"),
        "# x y\n" + PLAIN[4:].replace(",", "   "),
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace("1000.5,2002", '"1,000.5","2,002"'),
        "Export of x, y\n\n" + PLAIN.replace("x,y", " X , Y ") + ",\n",
        PLAIN.replace("\n", ",\n"),
        "id,x,y\na,0.5,2\nb,1.5,4\n# a remark\nc,2.5,6\nd,1000.5,2002\nTotal,1005,2014\n",
    ],
)
def test_ordinary_forms_of_a_table(run, text):
    result = run("fit", table(text), *XY, "--json")
    assert result["params"] == pytest.approx({"slope": 2, "intercept": 1})
    assert result["n_points"] == 4


def test_other_sources(run, monkeypatch):
    frame = pd.read_csv(io.StringIO(PLAIN))
    frame.to_excel("a.xlsx", startrow=2, index=False)
    frame.set_index("x").to_parquet("a.parquet")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(PLAIN.encode())))
    calls = [[name, *XY] for name in ("a.xlsx", "a.parquet", "-")]
    calls.append([table(PLAIN[4:]), "--x", 1, "--y", 2, "--model", "line"])
    for call in calls:
        result = run("fit", *call, "--json")
        assert result["params"] == pytest.approx({"slope": 2, "intercept": 1})
        assert result["n_points"] == 4


def test_dropped_rows_are_counted(run):
    name = table(PLAIN + "3,\nn/a,4\n5,LOD\n")
    assert "Dropped 3 of 7 rows for missing values: 6, 7, 8." in run(
        "fit", name, *XY, "--missing", "LOD"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,z\n1,2\n", "no column 'y'; the file has x, z"),
        ("t\nx,y\n\n1,2\n2,about 3\n", "row 5, column y: 'about 3' is not a finite number"),
        ("x;y\n1,250;2\n2,500;3\n", "--decimal"),
        ("x;y\n1.250;2\n2.500;3\n", "--decimal"),
        ("x,y\n1,5,2\n2,5,3\n", "row 2 has more cells"),
        ("x y z\n1 2 3\n2 3\n", "row 3 has fewer"),
        ("x,y,y\n1,2,3\n", "columns 2 and 3"),
        ("x,y\n01/02/2024,1\n03/04/2024,2\n", "--date-format"),
        ('x,y\n1,"2\n3,4\n', "stray quote"),
        ("x,y\n", "no rows"),
        ("", "empty"),
        (b"x,y,\xb5\n1,2,3\n", "--encoding"),
    ],
)
def test_bad_files(run, text, message):
    assert message in run("fit", table(text), *XY, code=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "a*x + 9**9**9"], "too large"),
        (["--model", "(" * 3000 + "a*x" + ")" * 3000], "nested"),
        (["--model", "gausian"], "did you mean gaussian"),
        (["--p0", "slope"], "like a=1.5"),
        (["--p0", "slop=1"], "slope, intercept"),
        (["--derive", "slope_stderr=2*slope"], "a result has that name"),
        (["--derive", "slope_low=2*slope", "--interval"], "a result has that name"),
        (["--date-format", "%Y/%Y"], "--date-format %Y/%Y"),
        (["--out", "nowhere/a.csv"], "folder"),
        (["--nonsense"], "--help"),
    ],
)
def test_bad_options(run, words, message):
    assert message in run("fit", *GEYSER, *words, code=2)


def test_dates(run):
    name = table("x,y\n30/01/2024,1\n31/01/2024,3\n01/02/2024,5\n02/02/2024,7\n")
    result = run("fit", name, *XY, "--predict", "2024-02-09", "--json")
    assert result["time"] == {"x": {"unit": "days", "origin": "2024-01-30 00:00:00"}}
    assert result["predictions"][0]["value"] == pytest.approx(21)


def test_groups_and_their_files(run):
    words = ["fit", table(GROUPED + "lone,1,1\n"), *XY, "--by", "g", "--predict", 10]
    assert "TOO_FEW_POINTS" in run(*words, "--out", "a.csv", code=3)
    written = pd.read_csv("a.csv", keep_default_na=False, na_values=[""])
    assert list(written.g) == ["'=1+1", "007", "NA", "lone"]
    np.testing.assert_allclose(written.at_10, [21, 31, 41, np.nan])
    fits = run(*words, "--out", "a.parquet", "--json", code=3)["fits"]
    assert pd.read_parquet("a.parquet").g[0] == "=1+1"
    assert fits[3]["group"] == {"g": "lone"} and fits[3]["params"]["slope"] is None


def test_stack(run):
    slopes = np.arange(6.0).reshape(2, 3)
    np.save("a.npy", np.linspace(0, 6, 4)[:, None, None] * slopes + 1)
    words = "a.npy --x 0:6:4 --axis 0 --model line --predict 1 10 --out a.csv"
    run("fit", *words.split())
    written = pd.read_csv("a.csv")
    expected = slopes[written.index_0, written.index_1]
    np.testing.assert_allclose(written.at_10, 10 * expected + 1)
    assert "--sigma" in run("fit", *words.split(), "--sigma", "", code=2)


def test_the_input_is_never_overwritten(run):
    os.link(table(PLAIN), "alias.csv")
    assert "overwrite the input" in run("fit", "in.csv", *XY, "--out", "alias.csv", code=2)


def test_a_failure_leaves_earlier_output_alone(run, monkeypatch):
    def full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", full)
    Path("a.csv").write_text("earlier")
    run("fit", *GEYSER, "--out", "a.csv", "--plot", "a.png", code=2)
    assert os.listdir() == ["a.csv"] and Path("a.csv").read_text() == "earlier"


def test_landscape(run):
    grid = ["--grid", "slope=0:20:21", "intercept=0:50:11"]
    result = run("landscape", *GEYSER, *grid, "--out", "a.csv", "--plot", "a.png", "--json")
    written = pd.read_csv("a.csv").set_index(["slope", "intercept"])
    assert written.rmse[20, 10] == pytest.approx(14.991246220221123)
    assert tuple(result["best"].values()) == written.rss.idxmin()
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_profiles_of_groups(run):
    words = ["landscape", table(GROUPED), *XY, "--by", "g", "--grid", "slope=0:5:6"]
    found = run(*words, "--out", "a.parquet", "--json")["landscapes"]
    assert [each["best"]["slope"] for each in found] == [2, 3, 4]
    written = pd.read_parquet("a.parquet").query("rss < 1e-9")
    assert dict(zip(written.g, written.slope, strict=True)) == {"=1+1": 2, "007": 3, "NA": 4}
    assert "007" in run(*words)


def test_models(run):
    assert run("models", "--json")["line"]["parameters"] == ["slope", "intercept"]
    assert "gaussian" in run("models") and "fwhm" in run("models", "gaussian")


def test_help_loads_nothing_heavy():
    script = (
        "import sys; from jaxfit.cli import main; main(['fit', '--help']);"
        "sys.exit(bool({'jax', 'pandas', 'numpy'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "--predict" in done.stdout


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_cache_that_others_can_change_is_not_private(tmp_path):
    folder = tmp_path / "above" / "cache"
    folder.mkdir(0o700, parents=True)
    assert compile_cache.is_private(folder)
    folder.parent.chmod(0o777)
    assert not compile_cache.is_private(folder)
    assert not compile_cache.is_private(folder.parent)
