"""Compile kernels once, and feed a batch through one in chunks."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from jaxfit.cache import Cache
from jaxfit.engine import devices
from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.kernel import fit_chunk
from jaxfit.engine.packing import can_pack, fit_packed, pack
from jaxfit.engine.plan import Plan
from jaxfit.engine.spec import Control, Spec
from jaxfit.engine.staging import Buffers, Staging

_executables = Cache(128)
_CPU_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
# A fused program can hold neither library calls nor loops that XLA has split among its own threads.
_FUSED_OPTIONS = {
    **_CPU_OPTIONS,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


def call(
    key: Hashable,
    function: Callable[..., Any],
    device: Any,
    fused: bool,
    *arguments: Any,
    light: bool = False,
) -> Any:
    """`function(*arguments)` in 64 bits on `device`, compiled once for each `key`.

    The key must cover the function and the shapes of its arguments. `fused` makes the whole of a
    CPU program one machine function, loops included, instead of one dispatch for each operation;
    that is open only to programs of plain arithmetic. A `light` program is optimised less.
    """

    def build() -> Any:
        on_cpu = devices.is_cpu(device)
        place = jax.sharding.make_single_device_sharding(
            devices.inline_device() if on_cpu else device
        )
        shapes = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place), arguments
        )
        jitted = jax.jit(_as_one_function(function) if fused and on_cpu else function)
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.default_matmul_precision("highest"),
        ):
            lowered = jitted.lower(*shapes)
        options = _FUSED_OPTIONS if fused else _CPU_OPTIONS
        options = options | {"xla_backend_optimization_level": 1} if light else options
        return lowered.compile(options if on_cpu else None)

    if not jax.sharding.get_abstract_mesh().empty:  # the caller's mesh does not hold our device
        with jax.set_mesh(None):
            return call(key, function, device, fused, *arguments, light=light)
    # NaN marks unused points and failed fits, so a caller's search for stray ones must pass us by.
    with jax.enable_x64(True), jax.debug_nans(False), jax.debug_infs(False):
        return _executables.get((key, device, fused), build)(*arguments)


def _as_one_function(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Mark a call as XLA marks small loops, which it then emits whole instead of piece by piece."""

    def using_all(*arguments: Any) -> jax.Array:
        # XLA 0.10 aborts if such a call ignores an argument. This test reads each, and never holds.
        firsts = [leaf[(0,) * leaf.ndim] for leaf in jax.tree.leaves(arguments)]
        never = sum((first == 1).astype(np.int32) for first in firsts) > len(firsts)
        result = function(*arguments)
        return result.at[0, 0].set(jax.numpy.where(never, 0, result[0, 0]))

    return lambda *arguments: set_xla_metadata(
        jax.jit(using_all)(*arguments), xla_cpu_small_call="true", inlineable="false"
    )


def spec_for(
    batch: Batch, plan: Plan, precisions: tuple[str, ...], evaluations: int | None = None
) -> Spec:
    sigma_rank = 0 if batch.sigma is None else batch.sigma.ndim
    return Spec(
        batch.curve, len(batch.params), batch.free, batch.moving, batch.loss, sigma_rank,
        batch.bounds is not None, plan, precisions, evaluations,
    )  # fmt: skip


def launch(
    batch: Batch,
    spec: Spec,
    control: Control,
    settings: Settings,
    device: Any,
    out: Solution | None = None,
) -> Solution:
    """Run the kernel over every chunk of `batch`."""
    out = Solution.empty(batch) if out is None else out
    if can_pack(batch, spec):
        settings.check_cancelled()
        out.table[:] = launch_packed(batch, spec, control, device)
        return out
    for fits, table in chunk_tables(batch, spec, control, settings, device):
        out.table[:, fits] = np.asarray(table)[:, : fits.stop - fits.start]
        if batch.host is not None and batch.host.error is not None:
            raise batch.host.error
    return out


def launch_packed(batch: Batch, spec: Spec, control: Control, device: Any) -> np.ndarray:
    """The table of one small fit, read-only."""
    function, vector = functools.partial(fit_packed, spec), pack(batch, spec, control)
    return np.asarray(call(("packed", spec), function, device, True, vector, light=spec.light))


def chunk_tables(
    batch: Batch, spec: Spec, control: Control, settings: Settings, device: Any
) -> Iterator[tuple[slice, jax.Array]]:
    """Each chunk's fits and its results, on the device. Wait for them before asking for more."""
    function, fused = functools.partial(fit_chunk, spec), spec.curve.pointwise
    with Buffers() as buffers:
        staging = Staging(batch, spec, device, buffers)
        for first in range(0, len(batch), spec.plan.chunk):
            settings.check_cancelled()
            fits = slice(first, min(first + spec.plan.chunk, len(batch)))
            arguments = staging.fill(fits, control)
            yield fits, call(spec, function, device, fused, *arguments, light=spec.light)
