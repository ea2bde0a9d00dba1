"""Data on disk, long curves, several devices, and the GPU's plan."""

import functools
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import tracemalloc

import h5py
import jax
import numpy as np
import pytest
import scipy.optimize
import zarr
from problems import X, assert_matches, by_scipy, decay, decays, errors, peak, peaks

import jaxfit as jf
from jaxfit.engine import devices, launch
from jaxfit.engine.resident import DeviceSolution


def python(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        stdout=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize("store", ["memmap", "hdf5", "zarr"])
def test_stored_arrays_stream_in_their_own_dtype(store, tmp_path):
    stack = np.moveaxis((decays(9000)[0] + 20).astype(np.uint16).reshape(9, 40, 25, 64), -1, 1)
    if store == "memmap":
        np.save(tmp_path / "y.npy", stack)
        stored = np.load(tmp_path / "y.npy", mmap_mode="r")
    elif store == "hdf5":
        stored = h5py.File(tmp_path / "y.h5", "w").create_dataset("y", data=stack)
    else:
        stored = zarr.create_array(tmp_path / "y.zarr", data=stack, chunks=(2, 64, 16, 25))
    fit = jf.fit(decay, X, stored, [100, 1, 30], axis=1)
    np.testing.assert_array_equal(fit.popt, jf.fit(decay, X, stack, [100, 1, 30], axis=1).popt)
    np.testing.assert_allclose(
        fit[8, 3, 4].residuals(), stack[8, :, 3, 4] - decay(X, *fit.popt[8, 3, 4])
    )


def test_working_memory_does_not_grow_with_the_batch():
    y = np.broadcast_to(decays(1000)[0].astype(np.float32), (600, 1000, 64))
    jf.fit(decay, X, y[0], [100, 1, 10])
    tracemalloc.start()
    fit = jf.fit(decay, X, y, [100, 1, 10])
    kept, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert fit.success.all() and most - kept < 20e6 * os.cpu_count()


@pytest.mark.parametrize("origin", [0, 1e6])
def test_a_long_curve_streams(origin, tmp_path):
    x, truth = origin + np.linspace(0, 5, 1_200_001), [100, origin + 2, 0.5, 10]
    y = peak(x, *truth) + np.random.default_rng(0).normal(0, 30, len(x))
    y[5::1000] = np.nan
    stored = h5py.File(tmp_path / "y.h5", "w")
    fit = jf.fit(peak, stored.create_dataset("x", data=x), stored.create_dataset("y", data=y))
    used = y == y
    popt, cov = scipy.optimize.curve_fit(
        peak, x[used] - origin, y[used], [100, 2, 0.5, 10], ftol=1e-14, xtol=1e-14
    )
    assert_matches(fit, (popt + np.array([0, origin, 0, 0]), np.sqrt(np.diag(cov))), 1e-3)
    assert fit.n_points == used.sum()
    assert fit.r2 == pytest.approx(
        1 - np.nansum(fit.residuals() ** 2) / (used.sum() * np.nanvar(y))
    )


def test_a_long_curve_keeps_its_weights_and_names_its_faults():
    x, random = np.linspace(0, 5, 300_000), np.random.default_rng(0)
    sigma = random.uniform(1, 9, len(x))
    y = peak(x, 100, 2, 0.5, 10) + random.normal(0, sigma)
    used, start = random.random(len(x)) > 0.1, [90, 2.1, 0.6, 8]
    expected = by_scipy(peak, x[used], y[used], start, sigma=sigma[used])
    x[~used], sigma[~used] = np.nan, 0
    assert_matches(jf.fit(peak, x, y, start, sigma=sigma), expected)
    last = np.flatnonzero(used)[-1]
    for array, cause in (sigma, "sigma is inf"), (x, "x is infinite"):
        before, array[last] = array[last], np.inf
        with pytest.raises(ValueError, match=f"{cause} at point {last}"):
            jf.fit(peak, x, y, start, sigma=sigma)
        array[last] = before


def test_a_long_ill_conditioned_line():
    x = 1.7e9 + np.arange(100_000) / 100
    y = 0.01 * (x - 1.7e9) + np.random.default_rng(0).normal(size=len(x))
    (slope, _), cov = np.polyfit(x - 1.7e9, y, 1, cov=True)
    fit = jf.fit(jf.models.line, x, y)
    assert (fit.params["slope"], fit.stderr["slope"]) == pytest.approx(
        (slope, cov[0, 0] ** 0.5), rel=1e-7
    )


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_ctrl_c_stops_a_call_that_would_take_minutes():
    process = python("""
        import signal, threading, numpy as np, jaxfit as jf
        from problems import X, decay, decays
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = np.linspace(0, 5, 4000)
        y = np.broadcast_to(decays(1, x=x)[0], (10**7, 4000))
        jf.fit(decay, x, y[:2], [100, 1, 10])
        threading.Timer(0.5, print, ["running"], {"flush": True}).start()
        try:
            jf.fit(decay, x, y, [100, 1, 10])
        except KeyboardInterrupt:
            print("stopped")
    """)
    assert process.stdout.readline() == "running\n"
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=30)[0] == "stopped\n"


def test_work_is_split_across_devices():
    process = python(
        """
        import jax, numpy as np, jaxfit as jf
        from jaxfit.engine import launch
        from problems import X, decay, decays
        y, p0, _ = decays(30_000)
        grid = {"k": np.linspace(0.5, 2, 2000), "a": np.linspace(50, 150, 600)}
        def run(device):
            found = jf.landscape("exp(log(a) - k*x) + 10", X, y[0], grid, device=device)
            return jf.fit(decay, X, y, p0, device=device).popt, found.rss
        one, several = run(jax.devices()[0]), run(jax.devices())
        np.testing.assert_allclose(several[0], one[0], rtol=1e-4)
        np.testing.assert_array_equal(several[1], one[1])
        print(sorted((type(key[0]).__name__, key[1].id) for key in launch._executables._entries))
        """,
        XLA_FLAGS="--xla_force_host_platform_device_count=2",
        JAX_PLATFORMS="cpu",
        JAXFIT_THREADS="2",
    )
    assert process.communicate()[0] == "[('Spec', 0), ('Spec', 1), ('tuple', 0), ('tuple', 1)]\n"


def exercise(device=None):
    """A call of each kind that compiles a kernel for an accelerator."""
    y, p0, _ = peaks(1000)
    y[3, 4] = np.nan
    grid = {"m": np.linspace(1, 4, 200), "s": np.linspace(0.2, 1, 20)}
    fits = [
        jf.fit(peak, X, y, p0, device=device),
        jf.fit(peak, X, y, bounds={"s": (0, None)}, device=device),
        jf.fit(
            lambda x, *p: np.cumsum(peak(x, *p)),
            X,
            np.nancumsum(y[4:60], 1),
            p0[4:60],
            device=device,
        ),
        jf.fit(peak, X, y[:20], p0[:20], method="lbfgs", device=device),
        jf.fit(peak, np.tile(X, 1100), np.tile(y[0], 1100), p0[0], device=device),
    ]
    return fits, jf.landscape(peak, X, y[0], grid, fixed={"a": 90, "c": 9}, device=device).rss


def assert_agree(found, expected):
    for fit, other in zip(found[0], expected[0], strict=True):
        assert_matches(fit, (other.popt, errors(other)), 2e-3)
    np.testing.assert_allclose(found[1], expected[1], rtol=1e-11)


def test_the_gpu_plan_agrees_on_the_cpu_and_lowers_for_cuda(monkeypatch):
    expected, lowered = exercise("cpu"), []

    def exporting(real, key, function, device, fused, *arguments, **options):
        careful = any(isinstance(each, launch.Spec) and each.plan.cpu for each in (key, key[1]))
        if not careful and key not in lowered:
            lowered.append(key)
            with jax.enable_x64(True), jax.default_matmul_precision("highest"):
                text = jax.export.export(jax.jit(function), platforms=["cuda"])(
                    *arguments
                ).mlir_module()
            assert "callback" not in text
        return real(key, function, device, fused, *arguments, **options)

    monkeypatch.setattr(devices, "is_cpu", lambda device: False)
    for module in "launch", "grids", "descent", "search.sharing", "streaming":
        monkeypatch.setattr(f"jaxfit.engine.{module}.call", functools.partial(exporting, REAL_CALL))
    assert_agree(exercise("cpu"), expected)
    kinds = {key[0] for key in lowered if isinstance(key[0], str)}
    assert kinds == {"match", "descent", "grid", "stretch"}
    check_results_stay_on(jax.devices("cpu")[0], expected[0][0])


REAL_CALL = launch.call


def check_results_stay_on(device, expected):
    y, p0, _ = peaks(1000)
    y[3, 4] = np.nan
    with jax.enable_x64(True):
        fit = jf.fit(peak, X, jax.device_put(y, device), p0)
    params, _ = fit.on_device()
    assert isinstance(fit._solution, DeviceSolution) and "table" not in vars(fit._solution)
    assert params["m"].devices() == {device}
    np.testing.assert_array_equal(params["m"], fit.params["m"])
    assert_matches(fit, (expected.popt, errors(expected)), 2e-3)
    np.testing.assert_allclose(fit[7].residuals(), y[7] - peak(X, *fit.popt[7]), atol=1e-10)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="there is no GPU")
def test_a_real_gpu_agrees_with_the_cpu():
    expected = exercise("cpu")
    assert_agree(exercise("gpu"), expected)
    check_results_stay_on(jax.devices("gpu")[0], expected[0][0])
    y, p0, _ = decays(2)
    assert_matches(jf.fit(decay, X, y, p0, device="gpu")[0], by_scipy(decay, X, y[0], p0[0]))


def test_a_result_outlives_its_hdf5_file(tmp_path):
    y, p0, _ = decays(5)
    with h5py.File(tmp_path / "y.h5", "w") as file:
        fit = jf.fit(decay, X, file.create_dataset("y", data=y), p0)
    for each in fit, pickle.loads(pickle.dumps(fit)):
        assert "5 CONVERGED" in each.summary()
        with pytest.raises(ValueError, match="no longer open"):
            each.residuals()


def test_a_callers_mesh_does_not_matter():
    (y,), (p0,), _ = decays(1)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ["fits"])):
        assert_matches(jf.fit(decay, X, y, p0), by_scipy(decay, X, y, p0))
