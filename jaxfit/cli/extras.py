"""What `jaxfit fit` computes beyond the fit: --interval, --derive, --predict and --band."""

import argparse
import re
from typing import Any, NamedTuple

import numpy as np

from jaxfit.cli import options, reading
from jaxfit.results.fit import Fit
from jaxfit.results.report import METRICS

Parts = dict[str, np.ndarray]  # each is (fits,)


class Extras(NamedTuple):
    intervals: dict[str, Parts]  # parameter -> low, high
    derived: dict[str, Parts]  # name -> value, stderr
    predictions: list[tuple[Any, Parts]]  # x, and its value, low, high


def find_extras(
    fit: Fit, formulas: dict[str, str], points: list[list[Any]], args: argparse.Namespace
) -> Extras:
    formulas = {name: f"`{name}`" for name in fit.model.derived} | formulas
    taken = {*fit.names, *METRICS, "status", "success"}
    taken |= {f"{name}_stderr" for name in (*fit.names, *formulas)}
    if args.interval:
        taken |= {f"{name}_{end}" for name in fit.names for end in ("low", "high")}
    if clashes := taken.intersection(formulas):
        raise ValueError(f"--derive {clashes.pop()}: a result has that name; choose another")
    intervals = fit.conf_int(args.level, args.interval) if args.interval else {}
    return Extras(
        {name: flat(("low", "high"), ends) for name, ends in intervals.items()},
        {name: flat(("value", "stderr"), fit.derive(text)) for name, text in formulas.items()},
        _predictions(fit, points, args) if points else [],
    )


def flat(names: tuple[str, ...], arrays: Any) -> Parts:
    return {name: np.ravel(array) for name, array in zip(names, arrays, strict=True)}


def _predictions(
    fit: Fit, points: list[list[Any]], args: argparse.Namespace
) -> list[tuple[Any, Parts]]:
    columns = [np.array(each) for each in zip(*points, strict=True)]
    x = tuple(columns) if len(columns) > 1 else columns[0]
    curves = {"value": fit.predict(x)}
    if args.band:
        curves["low"], curves["high"] = fit.band(x, args.level, args.band, sigma=args.predict_sigma)
    is_stack = fit.groups is None and fit.shape
    axis = args.axis if is_stack else -1  # of the points
    predictions = []
    for index, point in enumerate(points):
        parts = {name: np.take(curve, index, axis).ravel() for name, curve in curves.items()}
        predictions.append((point if len(point) > 1 else point[0], parts))
    return predictions


def read_points(words: list[str], source: reading.Columns | reading.Stack) -> list[list[Any]]:
    """The points of --predict, each with a number or a time for every predictor."""
    x = source.arguments["x"]
    if isinstance(source, reading.Columns):
        timed = [source.arguments["frame"][name].dtype.kind in "Mm" for name in x]
    else:
        timed = [False] * (len(x) if isinstance(x, tuple) else 1)
    points: list[list[Any]] = []
    for word in words:
        parts = word.split(",")
        try:
            if timed == [False]:
                points += [[value] for value in options.steps(word).tolist()]
            elif timed == [True]:
                points += [[_coordinate(part, True)] for part in parts]
            elif len(parts) == len(timed):
                points.append(list(map(_coordinate, parts, timed)))
            else:
                raise ValueError(f"there are {len(timed)} predictors")
        except ValueError as error:
            example = ",".join("2024-03-01" if is_time else "6" for is_time in timed)
            raise ValueError(f"--predict {word}: {error}; write it like {example}") from None
    return points


def _coordinate(text: str, is_time: bool) -> float | str:
    """A time stays text. A bare 2030 is refused, since it could be a year or a count of days."""
    if is_time and not re.search(r"\d[-:/]\d", text):
        raise ValueError("x holds times, and this is not one")
    return text if is_time else options.number(text)
