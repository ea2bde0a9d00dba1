import os
from pathlib import Path

import jax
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


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory):
    """Most of the suite's time is compilation, so its workers share theirs for one run."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = tmp_path_factory.getbasetemp().parent / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and _compilations.append(1)
)


@pytest.fixture
def compilations():
    """A list that grows by one with each XLA compilation."""
    _compilations.clear()
    return _compilations
