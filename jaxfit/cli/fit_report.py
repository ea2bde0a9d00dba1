"""The results of `jaxfit fit` as a table for --out, as text, and as JSON."""

import argparse
from typing import Any

import numpy as np
import pandas as pd

from jaxfit.cli import writing
from jaxfit.cli.extras import Extras, Parts, flat
from jaxfit.cli.terminal import aligned, as_options, printable
from jaxfit.results.fit import Fit
from jaxfit.results.report import METRICS
from jaxfit.status import Status


def table(fit: Fit, extras: Extras) -> pd.DataFrame:
    labels = writing.label_columns(fit.groups, fit.shape)
    return writing.labelled(labels, fit.to_dataframe(), pd.DataFrame(_extra_columns(extras)))


def sections(fit: Fit, extras: Extras, args: argparse.Namespace) -> list[str]:
    summary = "\n".join(map(printable, as_options(fit.summary()).split("\n")))
    if fit.shape:
        return [summary, _of_batch(fit, extras)]
    level = f"{100 * args.level:g}%"
    band = f", with {level} {args.band} band" if args.band else ""
    blocks = {
        f"{level} {args.interval} interval": list(extras.intervals.items()),
        "derived": [each for each in extras.derived.items() if each[0] not in fit.model.derived],
        f"prediction{band}": [(f"at {_place(x)}", parts) for x, parts in extras.predictions],
    }
    return [summary, *(_block(title, rows) for title, rows in blocks.items() if rows)]


def _block(title: str, rows: list[tuple[str, Parts]]) -> str:
    """Extras of one kind for a single fit, with a column for each part."""
    header = [title, *rows[0][1]]
    body = [[name, *(float(values[0]) for values in parts.values())] for name, parts in rows]
    return aligned([header, *body])


def _of_batch(fit: Fit, extras: Extras) -> str:
    values = {}
    for name in fit.names:
        values[name] = np.ravel(fit.params[name])
        values[f"{name}_stderr"] = np.ravel(fit.stderr[name])
    values |= _extra_columns(extras)
    # A frame of their own, since a parameter may have one of these names.
    metrics = flat(("rmse", "n_points", "status"), (fit.rmse, fit.n_points, _status_names(fit)))
    labels = writing.label_columns(fit.groups, fit.shape)
    rows = writing.labelled(labels, pd.DataFrame(values), pd.DataFrame(metrics))
    return writing.shown(rows, labels.shape[1])


def document(fit: Fit, extras: Extras, args: argparse.Namespace) -> dict[str, Any]:
    """A single fit's results at the top level, and a batch's as a list under `fits`."""
    top: dict[str, Any] = {"model": args.model}
    if args.interval or args.band:
        top["level"] = args.level
    if time := getattr(fit, "time", None):
        top["time"] = {column: axis._asdict() for column, axis in time.items()}

    results: dict[str, Any] = {"status": _status_names(fit)}
    for member in ("params", "stderr", "at_bound"):
        results[member] = flat(fit.names, getattr(fit, member).values())
    results |= {name: np.ravel(getattr(fit, name)) for name in (*METRICS, "success", "message")}
    if extras.intervals:
        results["intervals"] = extras.intervals
    if extras.derived:
        results["derived"] = extras.derived
    if extras.predictions:
        results["predictions"] = [{"x": x, **parts} for x, parts in extras.predictions]
    if not fit.shape:
        return top | _entry(results, 0)
    labels = writing.label_columns(fit.groups, fit.shape).to_dict("records")
    return top | {"fits": [{"group": each, **_entry(results, i)} for i, each in enumerate(labels)]}


def _entry(results: Any, index: int) -> Any:
    """Nested `results` for one fit: each array `(fits,)` in them gives way to its entry."""
    if isinstance(results, dict):
        return {name: _entry(each, index) for name, each in results.items()}
    if isinstance(results, list):
        return [_entry(each, index) for each in results]
    return results[index] if isinstance(results, np.ndarray) else results


def _extra_columns(extras: Extras) -> Parts:
    predictions = [(f"at_{_place(x)}", parts) for x, parts in extras.predictions]
    return {
        name if part == "value" else f"{name}_{part}": values
        for name, parts in (*extras.intervals.items(), *extras.derived.items(), *predictions)
        for part, values in parts.items()
    }


def _place(x: Any) -> str:
    if isinstance(x, list):
        return ",".join(map(_place, x))
    return x if isinstance(x, str) else f"{x:.15g}"


def _status_names(fit: Fit) -> np.ndarray:
    return np.array([status.name for status in Status], object)[np.ravel(fit.status)]
