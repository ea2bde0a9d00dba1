"""One call of `fit_xarray`, as a fit of plain arrays: all of them, or a chunk."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxfit.adapters.labelled.extras import is_lazy
from jaxfit.engine.batch import Solution
from jaxfit.fitting import fit_data, pose
from jaxfit.inputs.data import Data, read_data
from jaxfit.inputs.faults import check_call
from jaxfit.model.model import Model
from jaxfit.results.fit import Fit
from jaxfit.results.report import columns

# Names an input, as in ("y",), ("x", 0), ("p0", "tau") or ("bounds", "tau", 1).
Key = tuple[Any, ...]
POINT_INPUTS = ("y", "x", "sigma", "where")


@dataclass(frozen=True)
class Job:
    """What all the chunks of a call have in common."""

    model: Model
    n_point_axes: int
    several_x: bool
    options: dict[str, Any]

    def arguments(self, inputs: dict[Key, Any]) -> tuple[Data, dict[str, Any]]:
        """The inputs put together again, as the data and the keywords of `fit_data`."""
        x = tuple(inputs[key] for key in sorted(key for key in inputs if key[0] == "x"))
        axis = tuple(range(-self.n_point_axes, 0))
        sigma, where = inputs.get(("sigma",)), inputs.get(("where",))
        data = read_data(x if self.several_x else x[0], inputs["y",], sigma, where, axis)
        options = {**self.options, "p0": {}, "fixed": {}, "bounds": {}, "scale": inputs["scale",]}
        for (argument, *place), value in inputs.items():
            if argument == "bounds":
                name, side = place
                options["bounds"].setdefault(name, [None, None])[side] = value
            elif argument in ("p0", "fixed"):
                options[argument][place[0]] = value
        return data, options

    def fit(self, inputs: dict[Key, Any], progress: bool | None) -> Fit:
        data, options = self.arguments(inputs)
        return fit_data(self.model, data, progress=progress, warn=False, **options)

    def rehearse(self, inputs: dict[Key, Any]) -> dict[str, np.dtype]:
        """Raise any fault of the call without computing an input. Gives each result's dtype."""
        data, options = self.arguments(_stand_ins(inputs))
        problem, settings = pose(self.model, data, **options)
        check_call(problem, settings)
        problem.traced(data.x)
        sizes = len(problem.parameters.names), len(problem.parameters.free)
        blank = Solution(np.ones((Solution.height(*sizes), 1)), *sizes)
        example = columns(Fit(problem, settings, blank, np.zeros(1, int)))
        return {name: values.dtype for name, values in example.items()}


def _stand_ins(inputs: dict[Key, Any]) -> dict[Key, Any]:
    """The inputs with ones in place of each that is lazy."""
    known = dict(inputs)
    for key, value in inputs.items():
        if is_lazy(value):
            one = np.ones((), value.dtype)
            known[key] = np.broadcast_to(one, value.shape) if key[0] in POINT_INPUTS else one
        if key[0] == "bounds" and (is_lazy(value) or is_lazy(inputs.get(("fixed", key[1])))):
            known[key] = None  # a stand-in must not be found out of bounds
    return known
