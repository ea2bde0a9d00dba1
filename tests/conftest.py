import os
from pathlib import Path

import jax.monitoring
import pytest

os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture(scope="session")
def reference():
    """The folder of public reference data."""
    folder = os.environ.get("JAXFIT_REFERENCE_DATA")
    if not folder:
        pytest.skip("JAXFIT_REFERENCE_DATA does not name the folder of reference data")
    return Path(folder)


_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and _compilations.append(1)
)


@pytest.fixture
def compilations():
    """A list that grows by one with each XLA compilation."""
    _compilations.clear()
    return _compilations
