"""Correct digits on NIST's reference problems: python -m benchmarks.nist FOLDER

FOLDER holds the .dat files of the Statistical Reference Datasets, in any subfolders.
"""

import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import lmfit
import numpy as np
import scipy.optimize

import jaxfit as jf
from benchmarks.timing import header, row


class Problem(NamedTuple):
    formula: str
    names: list[str]
    x: tuple[np.ndarray, ...]
    y: np.ndarray
    starts: np.ndarray  # none for a linear problem
    params: np.ndarray
    stderr: np.ndarray
    rss: float

    def function(self, x, *values):
        scope = {"x": x[0], **{f"x{i + 1}": each for i, each in enumerate(x)}}
        return eval(self.formula, vars(np), scope | dict(zip(self.names, values, strict=True)))


def read(path):
    text = path.read_text()
    first, last = map(int, re.search(r"Data\s+\(lines\s+(\d+)\s+to\s+(\d+)", text).groups())
    y, *x = np.loadtxt(text.splitlines()[first - 1 : last]).T
    rows = re.findall(r"^\s*([bB]\d+)\s+=?((?:\s*[-+.\dE]+){2,4})\s*$", text, re.MULTILINE)
    names, table = (
        [name for name, _ in rows],
        np.array([values.split() for _, values in rows], float).T,
    )
    if len(table) == 4:
        response, formula = re.search(
            r"(y|log\[y\])\s+=(.*?)\+\s+e\s*\n", text[text.index("Model:") :], re.DOTALL
        ).groups()
        formula = " ".join(formula.replace("[", "(").replace("]", ")").split())
        y = y if response == "y" else np.log(y)
    else:
        terms = {name: f"x{name[1:]}" if len(x) > 1 else f"x**{name[1:]}" for name in names}
        formula = " + ".join(
            name if name == "B0" else f"{name}*{term}" for name, term in terms.items()
        )
    rss = re.search(r"Residual(?: Sum of Squares:|\s+\d+)\s+(\S+)", text)[1]
    return Problem(formula, names, tuple(x), y, table[:-2], *table[-2:], float(rss))


def by_jaxfit(problem, start):
    p0 = None if start is None else dict(zip(problem.names, start, strict=True))
    fit = jf.fit(problem.formula, problem.x, problem.y, p0)
    return (
        [fit.params[n] for n in problem.names],
        [fit.stderr[n] for n in problem.names],
        fit.success,
    )


def by_scipy(problem, start):
    popt, cov = scipy.optimize.curve_fit(problem.function, problem.x, problem.y, start)
    return popt, np.sqrt(np.diag(cov)), True


def by_lmfit(problem, start):
    params = lmfit.create_params(**dict(zip(problem.names, start, strict=True)))
    result = lmfit.minimize(
        lambda p: problem.function(problem.x, *(p[n].value for n in problem.names)) - problem.y,
        params,
    )
    found = [result.params[name] for name in problem.names]
    return [each.value for each in found], [each.stderr or np.nan for each in found], result.success


def digits(found, certified, most):
    error = np.max(np.abs(found - certified) / np.where(certified == 0, 1, np.abs(certified)))
    return float(np.clip(np.nan_to_num(-np.log10(error)), 0, most))


def scores(solver, problem, start, most):
    """Digits of the parameters and of their errors, and whether success was claimed."""
    try:
        params, stderr, success = solver(problem, start)
    except (RuntimeError, ValueError):
        return 0, 0, False
    return digits(params, problem.params, most), digits(stderr, problem.stderr, most), success


def main(folder):
    problems = {path.stem: read(path) for path in sorted(Path(folder).rglob("*.dat"))}
    solvers, totals = {"jaxfit": by_jaxfit, "scipy": by_scipy, "lmfit": by_lmfit}, {}
    header("Problem", "Start", *(f"{name}: digits, of errors" for name in solvers))
    found = []
    for name, problem in problems.items():
        kind, most = ("nonlinear", 11) if len(problem.starts) else ("linear", 15)
        for number, start in enumerate(problem.starts if len(problem.starts) else [None], 1):
            ones = np.ones(len(problem.names))
            results = [
                scores(s, problem, ones if start is None and s is not by_jaxfit else start, most)
                for s in solvers.values()
            ]
            row(
                name,
                "none" if start is None else number,
                *(f"{a:.1f}, {b:.1f}{'' if ok else ' (failed)'}" for a, b, ok in results),
            )
            for solver, result in zip(solvers, results, strict=True):
                totals.setdefault((kind, solver), []).append(result)
        if kind == "nonlinear":
            fit = jf.fit(problem.formula, problem.x, problem.y)
            found.append(fit.success and fit.rss <= problem.rss * (1 + 1e-8) + 1e-24)
    header(
        "Problems",
        "Package",
        "Runs",
        "6 digits",
        "9 digits",
        "Mean",
        "Least",
        "Successes under 2 digits",
    )
    for (kind, solver), results in totals.items():
        got, _, claimed = np.transpose(results)
        row(
            kind,
            solver,
            len(got),
            (got >= 6).sum(),
            (got >= 9).sum(),
            f"{got.mean():.1f}",
            f"{got.min():.1f}",
            int(claimed[got < 2].sum()),
        )
    print(f"\nWith no start, jaxfit finds {sum(found)} of {len(found)} nonlinear optima.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    main(sys.argv[1])
