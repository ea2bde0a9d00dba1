"""xarray and Dask are optional, so their arrays are recognised without importing them."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"fit_xarray needs {module}; install it with: pip install 'jaxfit[{extra}]'"
        ) from error


def is_lazy(value: Any) -> bool:
    return hasattr(value, "__dask_graph__")


def is_labelled(value: Any) -> bool:
    return hasattr(value, "dims") and hasattr(value, "coords")
