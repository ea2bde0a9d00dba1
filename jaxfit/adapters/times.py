"""Dates and durations as numbers, in a stated unit and from a stated origin."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

_SECONDS = {
    "microseconds": 1e-6, "milliseconds": 1e-3, "seconds": 1, "minutes": 60, "hours": 3600,
    "days": 86_400, "weeks": 604_800, "years": 31_557_600,
}  # fmt: skip
_DATES = ("datetime64", "datetime", "date", "period")
_DURATIONS = ("timedelta64", "timedelta")


class TimeAxis(NamedTuple):
    """How a column of times became numbers: `unit`s since `origin`, which durations do not have."""

    unit: str
    origin: pd.Timestamp | None

    def __str__(self) -> str:
        return self.unit if self.origin is None else f"{self.unit} since {self.origin}"

    def numbers(self, times: Any) -> np.ndarray:
        """Times, or their ISO text, on this axis. Numbers are on it already."""
        if not isinstance(times, pd.Series | pd.Index):
            times = np.asarray(times)
        if times.dtype.kind in "biuf":
            return np.asarray(times, float)
        flat = times.ravel() if isinstance(times, np.ndarray) else times
        if self.origin is None:
            elapsed = pd.TimedeltaIndex(pd.to_timedelta(flat))
        else:
            elapsed = _in_zone(_dates(flat), self.origin.tz) - self.origin
        seconds = np.asarray(elapsed / pd.Timedelta(1, "s"))
        return seconds.reshape(times.shape) / _SECONDS[self.unit]


def time_axis(column: pd.Series, unit: str, origin: Any) -> TimeAxis | None:
    """The axis for a column of dates or durations, and None for any other."""
    values = column.cat.categories if column.dtype == "category" else column
    kind = pd.api.types.infer_dtype(values)
    if kind not in _DATES + _DURATIONS:
        return None
    if unit not in _SECONDS:
        raise ValueError(f"time_unit must be one of {', '.join(_SECONDS)}; got {unit!r}")
    if kind in _DURATIONS:
        return TimeAxis(unit, None)
    dates = _dates(column)
    if origin is None:
        return TimeAxis(unit, dates.min())
    return TimeAxis(unit, _in_zone(_dates([origin]), dates.tz)[0])


def _dates(values: Any) -> pd.DatetimeIndex:
    index = pd.Index(values)
    if isinstance(index, pd.CategoricalIndex):
        index = index.astype(index.categories.dtype)
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    try:
        return pd.DatetimeIndex(pd.to_datetime(index, format="ISO8601"))
    except (TypeError, ValueError):
        raise ValueError(
            f"{', '.join(map(str, index[:3]))} cannot be read as dates; "
            "write them like 2024-03-01 or 2024-03-01T12:00, all in one time zone"
        ) from None


def _in_zone(dates: pd.DatetimeIndex, zone: Any) -> pd.DatetimeIndex:
    """Dates that have no time zone are taken to be in the table's."""
    if dates.tz is not None and zone is None:
        raise ValueError("the table's dates have no time zone; give dates that have none either")
    return dates.tz_localize(zone) if dates.tz is None else dates
