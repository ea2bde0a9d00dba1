"""`fit_xarray` on Dask arrays, in threads and on a cluster of processes."""

import os
import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxfit as jf

xr = pytest.importorskip("xarray")
dask = pytest.importorskip("dask")

DECAY = "a*exp(-x/tau) + c"
START = {"a": 2.0, "tau": 1.0, "c": 0.0}


@pytest.fixture(scope="module")
def truth():
    values = np.random.default_rng(0).uniform(0.8, 1.6, (22, 25))
    return xr.DataArray(values, {"row": np.arange(22), "col": 0.5 * np.arange(25)})


@pytest.fixture(scope="module")
def stack(truth):
    t = xr.DataArray(np.linspace(0, 5, 30), dims="t")
    values = (3 * np.exp(-t / truth) + 0.5).assign_coords(t=t)
    values += np.random.default_rng(1).normal(0, 0.02, values.shape)
    values[:, 3, 4] = np.nan
    return values


@pytest.fixture(scope="module")
def eager(stack, truth):
    with pytest.warns(jf.FitWarning):
        result = jf.fit_xarray(DECAY, stack, "t", START)
    assert (abs(result.tau - truth) < 5 * result.tau_stderr).sum() == truth.size - 1
    return result


def assert_same(result, wanted):
    assert dict(result.dtypes) == dict(wanted.dtypes)
    xr.testing.assert_allclose(result.drop_vars("n_steps"), wanted.drop_vars("n_steps"), rtol=1e-3)


def refuse_to_compute(*args, **options):
    raise AssertionError("something was computed")


@pytest.mark.parametrize("chunks", [{"row": 7}, {"t": 8, "col": 12}, {"t": 1}])
def test_lazy_until_computed_and_then_silent(stack, eager, chunks):
    with dask.config.set(scheduler=refuse_to_compute):
        result = jf.fit_xarray(DECAY, stack.chunk(chunks), "t", START)
    assert result.tau.chunks == stack.chunk(chunks).chunks[1:]
    assert_same(result.compute(), eager)


def test_joining_frames_keeps_chunks_small(stack, eager):
    with dask.config.set({"array.chunk-size": "40kB"}):
        result = jf.fit_xarray(DECAY, stack.chunk(t=1), "t", START)
    assert np.prod(result.tau.data.chunksize) * 30 * 8 <= 40_000
    assert_same(result.compute(), eager)


@pytest.mark.parametrize("chunks", [{"row": 11}, None])
def test_inputs_in_other_chunks_and_orders(stack, truth, chunks):
    def call(data, prepare):
        return jf.fit_xarray(
            DECAY, data, "t", {"a": 2.0, "tau": prepare(truth.T[::-1])},
            x=prepare(stack.t * (1 + stack.col / 20)), sigma=1 + stack.row * stack.t / 50,
            fixed={"c": prepare(0.5 + 0.001 * stack.row)},
            bounds={"tau": (1.1, prepare(1.3 + stack.col / 9)), "c": (0, 0.9)},
        )  # fmt: skip

    stack = stack.fillna(stack[:, 0, 0].drop_vars(["row", "col"]))
    with dask.config.set(scheduler=refuse_to_compute):
        result = call(stack.chunk(chunks) if chunks else stack, lambda array: array.chunk(15))
    assert_same(result.compute(), call(stack, lambda array: array))


def test_a_lazy_result_keeps_the_model_as_it_was():
    data = xr.DataArray(6.0 * np.arange(5), dims="t").chunk()
    results = [jf.fit_xarray(lambda x, a: k * a * x, data, "t") for k in (2.0, 3.0)]  # noqa: B023
    assert_allclose([each.a for each in results], [3, 2])


def test_a_global_fit_is_right_or_refused(stack):
    part = stack[:, 0, :6]
    with pytest.raises(ValueError, match=r"\.chunk\(-1\)"):
        jf.fit_xarray("a*x + b", part.chunk(col=3), "t", [1, 1], shared="a")
    result = jf.fit_xarray("a*x + b", part.chunk(t=7), "t", [1, 1], shared="a")
    assert_allclose(result.a, np.polyfit(part.t, part.mean("col"), 1)[0], rtol=1e-6)


def test_the_error_names_the_extra(stack, monkeypatch):
    lazy = stack.chunk()
    monkeypatch.setitem(sys.modules, "dask.array", None)
    with pytest.raises(ImportError, match=r"jaxfit\[dask\]"):
        jf.fit_xarray(DECAY, lazy, "t")


def test_models_and_fits_pickle(stack):
    offset = 0.5
    model = pickle.loads(pickle.dumps(jf.Model(lambda t, a, tau: a * np.exp(-t / tau) + offset)))
    t, y = stack.t.values, stack.values[:, 0, 0]
    assert_allclose(model(t, 2.0, 1.0), 2 * np.exp(-t) + 0.5)
    fit = jf.fit(model, t, y, [2, 1])
    copy = pickle.loads(pickle.dumps(fit))
    assert copy.params == fit.params and copy.stderr == fit.stderr
    assert_allclose(copy.residuals(), y - model(t, *fit.popt), atol=1e-12)


def test_zarr_to_zarr_on_a_cluster_that_loses_a_worker(stack, eager, tmp_path):
    distributed = pytest.importorskip("distributed")
    pytest.importorskip("zarr")
    stack.to_dataset(name="y").chunk(t=10, row=4).to_zarr(tmp_path / "in", consolidated=False)
    stored = xr.open_zarr(tmp_path / "in", consolidated=False).y

    def run(data, name):
        result = jf.fit_xarray(DECAY, data, "t", START)[["tau", "tau_stderr", "status", "n_steps"]]
        result.to_zarr(tmp_path / name, consolidated=False)
        written = xr.open_zarr(tmp_path / name, consolidated=False, chunks=None).load()
        assert_same(written, eager[list(written)])
        assert written.attrs == eager.attrs

    def watch_compilations(dask_worker):
        import jax.monitoring

        def note(event, *_, **__):
            dask_worker.compiled += event.endswith("backend_compile_duration")

        dask_worker.compiled = 0
        jax.monitoring.register_event_duration_secs_listener(note)

    marker = tmp_path / "ended"

    def end_this_worker_once(block, block_id=None):
        if block_id[:2] == (0, 3) and not marker.exists():
            marker.touch()
            os._exit(1)
        return block

    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, local_directory=tmp_path,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):  # fmt: skip
        client.run(watch_compilations)
        run(stored, "first")
        counts = client.run(lambda dask_worker: dask_worker.compiled)
        assert list(counts.values()) == [1, 1]

        fatal = stored.data.map_blocks(end_this_worker_once, meta=stored.data._meta)
        run(stored.copy(data=fatal), "second")
        assert marker.exists()
