"""`jaxfit fit`."""

import argparse
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxfit import fitting
from jaxfit.adapters.tables import fit_table
from jaxfit.cli import compile_cache, options, reading, writing
from jaxfit.cli.terminal import Exit, aligned, as_options, printable
from jaxfit.model.formula import Formula
from jaxfit.results.fit import Fit
from jaxfit.results.report import METRICS
from jaxfit.status import Status

_FIT_OPTIONS = ("loss", "scale", "method", "starts", "tol", "max_steps")


class _Extras(NamedTuple):
    """What was asked for beyond the fit. Each array has one entry for each fit."""

    intervals: dict[str, dict[str, np.ndarray]]  # parameter -> low, high
    derived: dict[str, dict[str, np.ndarray]]  # name -> value, stderr
    predictions: list[tuple[Any, dict[str, np.ndarray]]]  # x, and its value, low, high


def run(args: argparse.Namespace) -> Exit:
    writing.check_targets(args)
    model = options.read_model(args.model)
    keywords = options.common(args) | {name: getattr(args, name) for name in _FIT_OPTIONS}
    keywords["shared"] = [name.strip() for word in args.shared for name in word.split(",")]
    formulas = options.named(args.derive, "--derive", lambda text: Formula(text).text, "t=1/k")
    if args.band and not args.predict:
        raise ValueError("--band gives limits at the points of --predict; add those")
    if not 0 < args.level < 1:
        raise ValueError(f"--level is a probability, such as 0.95, not {args.level:g}")
    source = reading.read(args)
    if args.shared and isinstance(source, reading.Columns) and not args.by:
        raise ValueError("--shared joins the fits of several groups; name them with --by")
    points = _read_points(args.predict, source)
    if not args.no_cache:
        compile_cache.enable()
    if isinstance(source, reading.Columns):
        fit: Fit = fit_table(model, **source.arguments, **keywords)
    else:
        fit = fitting.fit(model, **source.arguments, **keywords)

    intervals = fit.conf_int(args.level, args.interval) if args.interval else {}
    formulas = {name: f"`{name}`" for name in fit.model.derived} | formulas
    if taken := formulas.keys() & {*fit.names, *METRICS, "status", "success"}:
        raise ValueError(f"--derive {taken.pop()}: a result has that name; choose another")
    extras = _Extras(
        {name: _flat(("low", "high"), ends) for name, ends in intervals.items()},
        {name: _flat(("value", "stderr"), fit.derive(text)) for name, text in formulas.items()},
        _predictions(fit, points, args),
    )
    writing.save(args, lambda: _table(fit, extras), fit.plot)
    if args.json:
        writing.print_json(_document(fit, extras, args), source)
    else:
        summary = "\n".join(map(printable, as_options(fit.summary()).split("\n")))
        details = [_of_batch(fit, extras)] if fit.shape else _of_single(fit, extras, args)
        writing.print_report(source, summary, *details)
    return Exit.SUCCESS if np.all(fit.success) else Exit.FAILED_FITS


def _flat(names: tuple[str, ...], arrays: Any) -> dict[str, np.ndarray]:
    return {name: np.ravel(array) for name, array in zip(names, arrays, strict=True)}


def _read_points(words: list[str], source: reading.Columns | reading.Stack) -> list[list[Any]]:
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


def _predictions(
    fit: Any, points: list[list[Any]], args: argparse.Namespace
) -> list[tuple[Any, dict[str, np.ndarray]]]:
    if not points:
        return []
    columns = [np.array(each) for each in zip(*points, strict=True)]
    x = tuple(columns) if len(columns) > 1 else columns[0]
    results = {"value": fit.predict(x)}
    if args.band:
        low, high = fit.band(x, args.level, args.band, sigma=args.predict_sigma)
        results |= {"low": low, "high": high}
    axis = args.axis if fit.groups is None and fit.shape else -1
    rows = {k: np.moveaxis(v, axis, 0).reshape(len(points), -1) for k, v in results.items()}
    return [
        (point if len(point) > 1 else point[0], {k: v[i] for k, v in rows.items()})
        for i, point in enumerate(points)
    ]


def _place(x: Any) -> str:
    if isinstance(x, list):
        return ",".join(map(_place, x))
    return x if isinstance(x, str) else f"{x:.15g}"


def _extra_columns(extras: _Extras) -> dict[str, np.ndarray]:
    predictions = [(f"at_{_place(x)}", parts) for x, parts in extras.predictions]
    return {
        name if part == "value" else f"{name}_{part}": values
        for name, parts in (*extras.intervals.items(), *extras.derived.items(), *predictions)
        for part, values in parts.items()
    }


def _table(fit: Fit, extras: _Extras) -> pd.DataFrame:
    results = fit.to_dataframe().reset_index(drop=True)
    results = pd.concat([results, pd.DataFrame(_extra_columns(extras))], axis=1)
    return writing.labelled(writing.label_columns(fit.groups, fit.shape), results)


def _status_names(fit: Fit) -> np.ndarray:
    return np.array([status.name for status in Status], object)[np.ravel(fit.status)]


def _of_batch(fit: Fit, extras: _Extras) -> str:
    columns = {}
    for name in fit.names:
        columns[name], columns[f"{name}_stderr"] = fit.params[name], fit.stderr[name]
    columns |= _extra_columns(extras)
    closing = {"rmse": fit.rmse, "n_points": fit.n_points, "status": _status_names(fit)}
    frames = [
        pd.DataFrame({k: np.ravel(v) for k, v in each.items()}) for each in (columns, closing)
    ]
    labels = writing.label_columns(fit.groups, fit.shape)
    return writing.shown(writing.labelled(labels, pd.concat(frames, axis=1)), labels.shape[1])


def _of_single(fit: Fit, extras: _Extras, args: argparse.Namespace) -> list[str]:
    level = f"{100 * args.level:g}%"
    band = f", with {level} {args.band} band" if args.band else ""
    blocks = {
        f"{level} {args.interval} interval": list(extras.intervals.items()),
        "derived": [each for each in extras.derived.items() if each[0] not in fit.model.derived],
        f"prediction{band}": [(f"at {_place(x)}", parts) for x, parts in extras.predictions],
    }
    return [
        aligned(
            [[title, *rows[0][1]]]
            + [[name, *(float(values[0]) for values in parts.values())] for name, parts in rows]
        )
        for title, rows in blocks.items()
        if rows
    ]


def _document(fit: Fit, extras: _Extras, args: argparse.Namespace) -> dict[str, Any]:
    """A single fit's results at the top level, and a batch's as a list under `fits`."""
    columns: dict[str, Any] = {"status": _status_names(fit)}
    for member in ("params", "stderr", "at_bound"):
        columns[member] = _flat(fit.names, getattr(fit, member).values())
    columns |= {name: np.ravel(getattr(fit, name)) for name in (*METRICS, "success", "message")}
    columns |= {"intervals": extras.intervals} if extras.intervals else {}
    columns |= {"derived": extras.derived} if extras.derived else {}

    def entry(values: Any, index: int) -> Any:
        if isinstance(values, dict):
            return {name: entry(each, index) for name, each in values.items()}
        return values[index]

    def record(index: int) -> dict[str, Any]:
        predictions = [{"x": x, **entry(parts, index)} for x, parts in extras.predictions]
        return entry(columns, index) | ({"predictions": predictions} if predictions else {})

    document: dict[str, Any] = {"model": args.model}
    if args.interval or args.band:
        document["level"] = args.level
    if time := getattr(fit, "time", None):
        document["time"] = {column: axis._asdict() for column, axis in time.items()}
    if not fit.shape:
        return document | record(0)
    labels = writing.label_columns(fit.groups, fit.shape).to_dict("records")
    return document | {"fits": [{"group": each, **record(i)} for i, each in enumerate(labels)]}
