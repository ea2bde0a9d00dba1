"""Fit one curve or ten million in one call, with error bars, on CPU or GPU.

>>> import jaxfit as jf
>>> jf.fit("a*x + b", [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9]).popt.round(2)
array([1.96, 1.06])
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxfit.status import FitWarning, SlowModelWarning, Status

if TYPE_CHECKING:
    from jaxfit import losses, metrics, models, plot
    from jaxfit.adapters.labelled import fit_xarray
    from jaxfit.adapters.scipy_like import curve_fit
    from jaxfit.adapters.tables import fit_table
    from jaxfit.fitting import fit
    from jaxfit.implicit import solve
    from jaxfit.model.model import Model
    from jaxfit.results.fit import Fit
    from jaxfit.results.landscape import Landscape
    from jaxfit.sweep import landscape

__version__ = "0.1.0"
__all__ = [
    "Fit", "FitWarning", "Landscape", "Model", "SlowModelWarning", "Status", "curve_fit", "fit",
    "fit_table", "fit_xarray", "landscape", "losses", "metrics", "models", "plot", "solve",
]  # fmt: skip

# Names load on first use, so that `jaxfit --help` does not wait for JAX.
_HOMES = {
    "Fit": "results.fit",
    "Landscape": "results.landscape",
    "Model": "model.model",
    "curve_fit": "adapters.scipy_like",
    "fit": "fitting",
    "fit_table": "adapters.tables",
    "fit_xarray": "adapters.labelled",
    "landscape": "sweep",
    "solve": "implicit",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jaxfit' has no attribute {name!r}")
    module = importlib.import_module(f"jaxfit.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
