"""The command's options and help."""

import argparse
import re
from typing import Any, NoReturn

from jaxfit import __version__
from jaxfit.cli.terminal import Exit

_EXITS = "Exit codes: 0 success, 2 bad input, 3 some fits did not succeed, 1 an internal error."
_MANY: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # -1e-3 and -5:5:11 are values too

    def error(self, message: str) -> NoReturn:
        if "--model: expected one" in message:
            message += " (write a formula that begins with a minus sign as --model=-a*x)"
        self.exit(Exit.BAD_INPUT, f"jaxfit: error: {message}; see '{self.prog} --help'\n")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="jaxfit", description="Fit curves to data files.", epilog=_EXITS)
    top.add_argument("--version", action="version", version=f"jaxfit {__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, example: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose.capitalize()}.",
            usage=f"jaxfit {name} {example}",
            prog=f"jaxfit {name}",
            epilog=_EXITS,
        )

    usual = "FILE --x COL --y COL --model MODEL"
    fit = command("fit", "fit a model to a table, its groups or a stack", f"{usual} [options]")
    _add_problem(fit)
    _add_fitting(fit)
    _add_files(fit)

    grid = "NAME=FROM:TO:COUNT"
    landscape = command(
        "landscape", "map the misfit over a grid of parameters", f"{usual} --grid {grid} [options]"
    )
    _add_problem(landscape)
    landscape.add_argument(
        "--grid", **_MANY, required=True, metavar=grid,
        help="add :log for equal ratios; parameters neither here nor fixed are refitted",
    )  # fmt: skip
    _add_files(landscape)

    models = command("models", "list the built-in models", "[NAME] [--json]")
    models.add_argument("name", nargs="?", metavar="NAME", help="show only this one")
    models.add_argument("--json", action="store_true", help="print JSON")
    return top


def _add_problem(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("data").add_argument
    add(
        "file",
        metavar="FILE",
        help="CSV, TSV, whitespace table, xlsx, Parquet or .npy; - for stdin",
    )
    add("--x", **_MANY, metavar="COL", help="by name or number; for a stack, FROM:TO:COUNT or .npy")
    add("--y", metavar="COL", help="the column to fit")
    add("--by", **_MANY, metavar="COL", help="treat each group of rows on its own")
    add("--sigma", metavar="COL", help="standard deviations; for a stack, a number or .npy")
    add("--absolute-sigma", action="store_true", help="sigma also fixes the size of the errors")

    add = command.add_argument_group("model").add_argument
    add("--model", required=True, help="a name from 'jaxfit models', or like 'a*exp(-x/tau) + c'")
    add("--p0", **_MANY, metavar="NAME=VALUE", help="starts; the others are searched for")
    add("--bounds", **_MANY, metavar="NAME=LOW:HIGH", help="leave a side empty for no limit")
    add("--fixed", **_MANY, metavar="NAME=VALUE", help="parameters to hold")
    add("--tied", **_MANY, metavar="NAME=FORMULA", help="parameters that follow from others")

    add = command.add_argument_group("running").add_argument
    add("--dtype", choices=["float64", "float32"], default="float64", help="the answer's precision")
    add("--device", help="cpu or gpu; by default large jobs use a GPU")
    add("--progress", action=argparse.BooleanOptionalAction, help="a bar on standard error")
    add("--no-cache", action="store_true", help="keep no compiled code between runs")


def _add_fitting(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("fitting").add_argument
    add("--shared", **_MANY, metavar="NAME", help="parameters with one value for all groups")
    add("--loss", default="squared", help="squared, absolute, huber, soft_l1, cauchy or poisson")
    add("--scale", type=float, help="the residual at which a robust loss starts to discount")
    add("--method", default="auto", help="auto, lm, bfgs, lbfgs or adam")
    add("--starts", type=int, metavar="N", help="also try N searched starts, and keep the best")
    add("--tol", type=float, help="how far from the optimum to stop, in standard errors")
    add("--max-steps", type=int, metavar="N", help="the most steps from one start")

    add = command.add_argument_group("results").add_argument
    add(
        "--interval", "--intervals", nargs="?", const="wald",
        choices=["wald", "profile", "bootstrap"], help="confidence intervals of the parameters",
    )  # fmt: skip
    add("--level", type=float, default=0.95, help="of intervals and bands; 0.95 by default")
    add("--derive", **_MANY, metavar="NAME=FORMULA", help="quantities computed from the parameters")
    add(
        "--predict", **_MANY, metavar="X", help="numbers, dates or FROM:TO:COUNT; X1,X2 for two --x"
    )
    add(
        "--band", nargs="?", const="confidence", choices=["confidence", "prediction"],
        help="limits at --predict, for the true curve or for a new point",
    )  # fmt: skip
    add("--predict-sigma", type=float, metavar="SIGMA", help="of a new point, in a weighted fit")


def _add_files(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON with every digit, in place of the report")
    add("--out", metavar="FILE", help="write the table of results: .csv, .tsv or .parquet")
    add("--plot", metavar="FILE", help="write a picture: .png, .pdf, .svg or .jpg")

    add = command.add_argument_group("reading").add_argument
    add("--sep", help="one character, 'tab' or 'space'; by default the one that splits the header")
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',', where both would do")
    add("--missing", **_MANY, metavar="TEXT", help="more cell contents that mean 'no value'")
    add("--encoding", default="utf-8-sig", help="of a text file; UTF-8 by default")
    add("--sheet", help="of a workbook; the first by default")
    add(
        "--date-format",
        metavar="FORMAT",
        help="such as %%d/%%m/%%Y, where day and month could swap",
    )
    add("--time-unit", default="days", metavar="UNIT", help="for dates in x: seconds ... years")
    add("--time-origin", metavar="DATE", help="the date at which x is 0; the earliest by default")
    add("--axis", type=int, default=-1, help="the axis of a stack that holds points; the last")
