"""Columns of text as numbers, dates and labels. What could be read in two ways is refused."""

import re
import unicodedata
import warnings
from collections.abc import Sequence

import pandas as pd
from pandas.tseries.api import guess_datetime_format

_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "-", "--", ".")
_GAPS = " '\u00a0\u202f\u2009\u2019"  # between thousands, whichever the decimal mark
_OTHER_MARK = {".": ",", ",": "."}
_DATE = r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}|\d{4}-\d\d$|.*\b[A-Za-z]{3,9}\b.*\d{4}|\d+-[A-Za-z]{3}-\d+"
_CLOCK = r"\d+:\d\d:\d\d(?:\.\d+)?"


def present(column: pd.Series, missing: Sequence[str]) -> pd.Series:
    """The cells of a text column that hold a value."""
    text = column.dropna().astype(str).str.strip().str.replace("\u2212", "-")
    return text[~text.str.lower().isin([*_MISSING, *(word.strip().lower() for word in missing)])]


def refuse(column: pd.Series, bad: pd.Series, fault: str) -> None:
    """Raise for the first of the `bad` cells, if there is one."""
    if count := int(bad.sum()):
        row = bad.idxmax()
        more = f" ({count - 1:,} more in this column)" if count > 1 else ""
        raise ValueError(
            f"row {row}, column {column.name}: {str(column[row])[:60]!r}{more} {fault}"
        )


def _is_number(text: pd.Series, mark: str) -> pd.Series:
    """Which cells are numbers, if `mark` is the decimal mark and the other one parts thousands."""
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{_OTHER_MARK[mark]}{_GAPS}][0-9]{{3}})+)"
    return text.str.fullmatch(
        f"[-+]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eEdD][-+]?[0-9]+)?"
    )


def decimal_mark(columns: Sequence[pd.Series], separator: str | None) -> str:
    """The mark under which most cells are numbers; a file keeps to one."""
    marked = [text[text.str.contains("[.,]")] for text in columns]
    points, commas = (sum(_is_number(text, mark).sum() for text in marked) for mark in ".,")
    if points == commas:
        for text in marked:
            doubtful = _is_number(text, ".") & _is_number(text, ",")
            # 1.234 is taken as it stands, except where semicolons hint at a decimal comma.
            if separator != ";":
                doubtful &= text.str.contains(",")
            refuse(
                text,
                doubtful,
                "may have a decimal mark or a mark between thousands; "
                "say which is the decimal mark with --decimal . or --decimal ,",
            )
    return "," if commas > points else "."


def numbers(text: pd.Series, mark: str) -> pd.Series:
    refuse(
        text,
        ~_is_number(text, mark),
        f"is not a {'finite number' if mark == '.' else 'number with a decimal comma'}; "
        "correct it, or leave such rows out by naming the text with --missing",
    )
    plain = text.str.replace(f"[{_OTHER_MARK[mark]}{_GAPS}]", "", regex=True)
    plain = plain.str.replace(",", ".").str.replace("[dD]", "e", regex=True)
    # Python's float rounds correctly, and pandas' own parser can be off in the last digit.
    return pd.Series(plain.to_numpy(object).astype(float), text.index, name=text.name)


def are_times(text: pd.Series) -> bool:
    """Whether most of the first cells look like dates or durations."""
    sample = text.head(20).tolist()
    return 2 * sum(bool(re.match(f"{_DATE}|{_CLOCK}$", cell)) for cell in sample) > len(sample)


def times(text: pd.Series, given: str | None) -> pd.Series:
    """Dates, or durations such as 1:30:00."""
    if given is None and text.str.fullmatch(_CLOCK).all():
        return pd.to_timedelta(text)
    zoned = text.str.contains(r":\d\d(?:\.\d+)? ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$")
    if zoned.any():
        refuse(text, ~zoned, "has no time zone, but other rows do; give all of them one")
    formats = [given] if given else _date_formats(text.iloc[0])
    utc = bool(zoned.any())
    try:
        readings = [pd.to_datetime(text, format=each, errors="coerce", utc=utc) for each in formats]
    except re.error:
        raise ValueError(f"--date-format {given} names a field twice; keep one") from None
    best = max(readings, key=pd.Series.count)
    example = "like --date-format %d/%m/%Y"
    unread = f"is not a date like the others; correct it, or give its form, {example}"
    refuse(text, best.isna(), unread)
    for other in readings:
        if other.notna().all():
            refuse(text, other != best, f"may have its day or month first; say which, {example}")
    return best


def _date_formats(example: str) -> list[str]:
    """The formats that `example` may have: two, if its day and month could swap."""
    if re.match(r"\d{4}[-/.]", example):
        return ["ISO8601"]
    with warnings.catch_warnings(action="ignore"):  # pandas warns when only one order is possible
        guesses = [guess_datetime_format(example, dayfirst=first) for first in (False, True)]
    return [guess for guess in guesses if guess] or ["ISO8601"]


def labels(column: pd.Series) -> pd.Series:
    """Text stays text, so that 007 and NA survive, and groups keep the order of the file."""
    text = column.str.strip().str.normalize("NFC")
    text = text.mask(text == "")
    return text.astype(pd.CategoricalDtype(text.dropna().unique()))


def lookalikes(names: Sequence[str]) -> tuple[str, str] | None:
    """Two labels that are probably one, typed in two ways."""
    seen: dict[str | float, str] = {}
    for name in names:
        key: str | float = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if re.fullmatch(r"\d{1,15}(\.\d+)?", name):
            key = float(name)
        if seen.setdefault(key, name) != name:
            return seen[key], name
    return None
