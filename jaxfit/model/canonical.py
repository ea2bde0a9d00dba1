"""The one preferred answer among parameter sets that give the same curve."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from jaxfit.model.model import Model, Values


def preferred(model: Model, values: Values, unstarted: Collection[str]) -> Values:
    """Apply the model's own rule, then order its like parts, such as peaks, by their second parameter.

    Parts are reordered only if all their parameters are `unstarted`: a start says which is which.
    """
    with np.errstate(all="ignore"):
        values = values | (model.canonical(values) if model.canonical else {})
    alike = defaultdict(list)
    for function, names in model.parts:
        if len(names) > 1 and all(name in unstarted for name in names):
            alike[id(function)].append(names)
    for parts in alike.values():
        table = np.array([[values[name] for name in names] for names in parts])
        table = np.take_along_axis(table, np.argsort(table[:, 1:2], axis=0, kind="stable"), 0)
        for names, rows in zip(parts, table, strict=True):
            values.update(zip(names, rows, strict=True))
    return values
