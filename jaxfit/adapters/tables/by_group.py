"""Starts, bounds, fixed values and scales that differ by group, matched to the groups by label."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxfit.adapters.tables.columns import as_numbers
from jaxfit.model.model import Model


class GroupValues(dict[str, Any]):
    """Arrays by name that remember their groups, so that another table can match them by label."""

    groups: pd.Index | None = None


def aligned_starts(p0: Any, groups: pd.Index, model: Model) -> Any:
    """p0 by group. A group that has no start, or a failed fit's NaN, takes the others' median."""
    if isinstance(p0, pd.DataFrame) and p0.columns.isin(model.names).any():
        p0 = p0.loc[:, p0.columns.isin([*model.names, *groups.names])]
    p0 = aligned(p0, groups, "p0")
    if not isinstance(p0, dict):
        return p0
    for name, values in p0.items():
        if isinstance(values, np.ndarray) and values.dtype.kind == "f":
            known = np.isfinite(values)
            p0[name] = np.where(known, values, np.median(values[known])) if known.any() else None
    return p0


def aligned(value: Any, groups: pd.Index, argument: str) -> Any:
    """An option of `fit`, with whatever in it is labelled by group put in the order of `groups`."""
    if isinstance(value, GroupValues) and value.groups is not None:
        value = pd.DataFrame(value, value.groups)
    if isinstance(value, pd.DataFrame) and set(groups.names) <= set(value.columns):
        value = value.set_index(list(groups.names))
    if argument == "scale":
        return _by_label(value, groups, argument)
    if isinstance(value, pd.DataFrame | Mapping):
        return {k: _by_label(v, groups, f"{argument}[{k!r}]") for k, v in value.items()}
    if isinstance(value, tuple | list) and any(isinstance(v, pd.DataFrame) for v in value):
        raise TypeError(f"give {argument} by name, such as {{'tau': (low['tau'], high['tau'])}}")
    return value


def _by_label(value: Any, groups: pd.Index, argument: str) -> Any:
    """A Series or a dict as an array `(groups,)`, or as two of them if it holds pairs of bounds."""
    if isinstance(value, Mapping):
        value = pd.Series(value)
    if argument.startswith("bounds") and isinstance(value, tuple | list):
        return tuple(_by_label(side, groups, argument) for side in value)
    if not isinstance(value, pd.Series):
        return value
    found = _positions(value.index, groups, argument)
    if value.dtype == object and all(isinstance(pair, tuple | list) for pair in value):
        sides = np.array(value.tolist(), float)[found].T  # None becomes NaN
        return tuple(np.where(np.isnan(sides), [[-np.inf], [np.inf]], sides))
    return np.where(found < 0, np.nan, as_numbers(value.rename(argument))[found])


def _positions(labels: pd.Index, groups: pd.Index, argument: str) -> np.ndarray:
    """Where each group is among `labels`, `(groups,)`. Only p0 may lack some, which get -1."""
    if labels.has_duplicates:
        twice = labels[labels.duplicated()][0]
        raise ValueError(f"{argument} has the label {twice!r} twice; give one value for each group")
    wanted = groups
    levels = list(labels.names)
    if groups.nlevels > 1 and set(levels) <= set(groups.names):  # some of `by`, in any order
        wanted = groups.to_frame(index=False).set_index(levels).index
    found = np.full(len(groups), -1)
    if wanted.nlevels == labels.nlevels:
        found = labels.get_indexer(wanted)
    if (found < 0).all() or ((found < 0).any() and not argument.startswith("p0")):
        raise ValueError(
            f"{argument} has no value for the group {groups[int(found.argmin())]!r}; "
            f"label it by {', '.join(map(str, groups.names))}, with a value for each group"
        )
    return found
