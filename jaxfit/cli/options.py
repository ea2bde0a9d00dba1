"""The text of options as the library's arguments."""

import argparse
import difflib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxfit import models
from jaxfit.model.formula import Formula
from jaxfit.model.model import Model

_MAX_COUNT = 10_000_000


def read_model(text: str) -> Model | str:
    """A built-in model, or a formula that is known to be well formed."""
    if not (match := re.fullmatch(r"\s*([A-Za-z_]\w*)(?::(.*))?\s*", text)):
        Formula(text)
        return text
    name, degree = match[1].lower(), match[2]
    if name == "polynomial":
        if not (degree or "").strip().isdecimal():
            raise ValueError("--model polynomial needs a whole degree, such as polynomial:3")
        return models.polynomial(int(degree))
    catalog = models.catalog()
    if name not in catalog or degree is not None:
        close = difflib.get_close_matches(name, [*catalog, "polynomial:2"], 1)
        hint = f"did you mean {close[0]}? " if close else ""
        raise ValueError(
            f"there is no model called {text!r}; {hint}"
            "'jaxfit models' lists them, or give a formula such as 'a*exp(-x/tau) + c'"
        )
    return catalog[name]


def common(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords that a fit and a landscape both take."""
    if args.absolute_sigma and args.sigma is None:
        raise ValueError("--absolute-sigma needs the standard deviations; add --sigma")
    limits_example = "tau=0:10, or tau=0: for one side"
    return {
        "p0": named(args.p0, "--p0", number, "a=1.5") or None,
        "bounds": named(args.bounds, "--bounds", _limits, limits_example) or None,
        "fixed": named(args.fixed, "--fixed", number, "c=0") or None,
        "tied": named(args.tied, "--tied", str, "w2=2*w1") or None,
        "absolute_sigma": args.absolute_sigma,
        "dtype": args.dtype,
        "device": args.device,
        "progress": args.progress,
    }


def named(
    words: Sequence[str], option: str, read: Callable[[str], Any], example: str
) -> dict[str, Any]:
    """`a=1 b=2` or `a=1,b=2` as a dict."""
    values = {}
    for word in words:
        for item in re.split(r",(?=\s*\w+\s*=(?!=))", word):
            name, _, text = (part.strip() for part in item.partition("="))
            if name in values:
                raise ValueError(f"{option} gives {name} twice; keep one")
            try:
                if not (name and text):
                    raise ValueError("a name and a value are needed")
                values[name] = read(text)
            except ValueError as error:
                raise ValueError(f"{option} {item}: {error}; write it like {example}") from None
    return values


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{text!r} is not a finite number")
    return value


def steps(text: str) -> np.ndarray:
    """FROM:TO:COUNT with both ends included, the same with `:log`, or a list such as `1,2,5`."""
    parts = text.split(":")
    if len(parts) == 1:
        return np.array([number(each) for each in text.split(",")])
    if len(parts) < 3 or parts[3:] not in ([], ["log"]):
        raise ValueError(f"{text!r} is not FROM:TO:COUNT")
    first, last, count = map(number, parts[:3])
    if not count.is_integer() or not 2 <= count <= _MAX_COUNT:
        raise ValueError(f"the last of FROM:TO:COUNT is a count of points, 2 to {_MAX_COUNT:,}")
    if parts[3:] and first * last <= 0:
        raise ValueError("equal ratios cannot reach or cross zero")
    return (np.geomspace if parts[3:] else np.linspace)(first, last, int(count))


def _limits(text: str) -> tuple[float | None, float | None]:
    sides = [side.strip() for side in re.split("[:,]", text)]
    if len(sides) != 2:
        raise ValueError("a lower and an upper side are needed")
    low, high = sides
    return (
        None if low.lower() in ("", "none", "-inf") else number(low),
        None if high.lower() in ("", "none", "inf", "+inf") else number(high),
    )
