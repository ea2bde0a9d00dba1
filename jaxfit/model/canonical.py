"""The one preferred answer among parameter sets that give the same curve."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from jaxfit.model.model import Model, Values

_POSITION = re.compile(r"(center|centre|position|(^|[_\d])(cen|pos|loc|mean|mu|x0))$")


def preferred(model: Model, values: Values, unstarted: Collection[str]) -> Values:
    """Apply the model's own rule, then put its like parts, such as peaks, in rising order."""
    with np.errstate(all="ignore"):
        values = values | (model.canonical(values) if model.canonical else {})
    for parts in _interchangeable(model, values, unstarted):
        table = np.array([np.broadcast_arrays(*(values[n] for n in names)) for names in parts])
        order = np.argsort(table[:, [_sort_key(parts[0])]], axis=0, kind="stable")
        for names, rows in zip(parts, np.take_along_axis(table, order, 0), strict=True):
            values.update(zip(names, rows, strict=True))
    return values


def _interchangeable(
    model: Model, values: Values, unstarted: Collection[str]
) -> list[list[tuple[str, ...]]]:
    """Groups of parts that nothing in the call tells apart.

    A parameter that was started, fixed or tied marks its part, unless the other parts have the
    very same value there, as with widths that are tied to be equal.
    """
    bits = {name: np.asarray(value).tobytes() for name, value in values.items()}
    marks = {bits[name] for name in model.names if name not in unstarted}
    groups: dict[Hashable, list[tuple[str, ...]]] = defaultdict(list)
    for kind, names in model.parts:
        groups[kind, *(bits[name] if bits[name] in marks else None for name in names)].append(names)
    return [parts for parts in groups.values() if len(parts) > 1 and len(parts[0]) > 1]


def _sort_key(names: Sequence[str]) -> int:
    """The parameter that is named like a position, or else the second: the first is a size."""
    return next((i for i, name in enumerate(names) if _POSITION.search(name)), 1)
