"""Runs of the kernels: rounds of fast tiles, and careful steps by QR."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.engine import devices
from jaxfit.engine import plan as plans
from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.launch import chunk_tables, launch, spec_for
from jaxfit.engine.noise import only_noise
from jaxfit.engine.spec import Control, Spec
from jaxfit.solvers.lm import DAMPING
from jaxfit.status import Status

MANY = 4096  # fits in a call, from which rare troubles are not worth everyone's time


class Round(NamedTuple):
    rough_steps: int
    steps: int
    patience: int
    # The last step understates the distance left, and the more so the slower a fit converges.
    share_of_tol: float


_CPU_ROUNDS = (Round(12, 8, 6, 0.5), Round(16, 8, 8, 0.25), Round(0, 60, 0, 0.05))
_GPU_ROUNDS = (Round(0, 5, 0, 0.5), Round(0, 5, 0, 0.25), *[Round(0, 23, 0, 0.05)] * 3)


def uses_tiles(batch: Batch, settings: Settings) -> bool:
    return settings.n_fits > 1 and _suits_tiles(batch)


def _suits_tiles(batch: Batch) -> bool:
    small = batch.n_points <= plans.MAX_LANE_WIDTH and len(batch.free) <= plans.MAX_LANE_PARAMS
    return small and batch.curve.traced


def solve_in_tiles(
    batch: Batch, settings: Settings, out: Solution | None = None
) -> tuple[Solution, np.ndarray]:
    """Rounds of fast steps, each on the fits still moving. Also returns those that need QR."""
    first, *later = _CPU_ROUNDS if devices.is_cpu(settings.devices[0]) else _GPU_ROUNDS
    solution = run_tiles(batch, settings, _control(batch, settings, first, settings.max_steps), out)
    budget = settings.max_steps - int(solution.steps.max())
    failed = np.flatnonzero(unsettled(solution))
    idle = failed[:0]
    for this in later:
        moving = failed[solution.status[failed] == Status.MAX_STEPS]
        if len(moving) and budget > 0:
            rest = batch.take(moving).replace(params=solution.params[:, moving])
            found = run_tiles(rest, settings, _control(rest, settings, this, budget))
            budget -= int(found.steps.max())
            found.steps[:] += solution.steps[moving]
            solution.put(moving, found)
        if this is later[0] and len(failed) and budget > 0 and is_hurried(batch, settings):
            idle = _give_up_on_noise(batch, solution, failed[unsettled(solution)[failed]])
    if settings.single_precision:  # any fault may be float32's own
        hard = (solution.status != Status.CONVERGED) & (solution.status != Status.TOO_FEW_POINTS)
    else:  # where the data are sound, the tiles' own rounding may be what is not finite
        overflowed = (solution.status == Status.NOT_FINITE) & np.isfinite(solution.tss)
        hard = unsettled(solution) | overflowed
    if budget <= 0:
        hard &= solution.status != Status.MAX_STEPS
    hard[idle] = False
    return solution, np.flatnonzero(hard)


def is_hurried(batch: Batch, settings: Settings) -> bool:
    """Whether the call is so large that fits of noise get only a little effort."""
    return settings.n_fits >= MANY and not batch.is_linear()


def _give_up_on_noise(batch: Batch, solution: Solution, fits: np.ndarray) -> np.ndarray:
    """Mark those of `fits` whose data are only noise as undetermined, and return them."""
    idle = fits[only_noise(batch.take(fits), solution.take(fits))]
    solution.status[idle] = Status.UNDETERMINED
    solution.stderr[:, idle], solution.pairs[:, idle] = np.inf, np.nan
    return idle


def run_tiles(
    batch: Batch,
    settings: Settings,
    control: Control,
    out: Solution | None = None,
    rough: bool = True,
) -> Solution:
    """One round on the settings' first device."""
    curve, device = batch.curve, settings.devices[0]
    last = _final_precision(batch, settings)
    if not devices.is_cpu(device):
        return launch(batch, _gpu_spec(batch, settings, control), control, settings, device, out)
    precisions: tuple[str, ...] = (last,)
    if rough and last == "float64" and not batch.is_linear() and _survives_float32(batch):
        precisions = "float32", last
    else:
        control = control._replace(steps=control.steps + control.rough_steps)
    plan = plans.cpu_plan(batch.n_points, len(batch.free), curve.pointwise)
    return launch(batch, spec_for(batch, plan, precisions), control, settings, device, out)


def _gpu_spec(batch: Batch, settings: Settings, control: Control) -> Spec:
    plan = plans.gpu_plan(batch.n_points, len(batch.free), len(batch), settings.devices[0])
    steps = min(1 if batch.is_linear() else control.steps, control.steps, control.budget)
    return spec_for(batch, plan, (_final_precision(batch, settings),), steps + 1)


def first_round_on_device(batch: Batch, settings: Settings) -> jax.Array:
    """The table of one round on an accelerator, left there."""
    control = _control(batch, settings, Round(0, 7, 0, 0.5), settings.max_steps)
    spec = _gpu_spec(batch, settings, control)
    chunks = chunk_tables(batch, spec, control, settings, settings.devices[0])
    with jax.enable_x64(True):
        tables = [table.block_until_ready() for _, table in chunks]
        return jnp.concatenate(tables, 1)[:, : len(batch)]


def _control(batch: Batch, settings: Settings, this: Round, budget: int) -> Control:
    exact = batch.is_linear()
    tol = min(settings.tol, 1e-7) if exact and not settings.single_precision else settings.tol
    return Control(
        count=0,
        n_points=batch.n_points,
        rough_steps=this.rough_steps,
        steps=this.steps,
        budget=budget,
        patience=this.patience * min(len(batch), 128) // 128,
        tol=tol * this.share_of_tol,
        damping=0 if exact else DAMPING,
        known_variance=batch.known_variance,
    )


def _final_precision(batch: Batch, settings: Settings) -> str:
    return "float32" if settings.single_precision and _survives_float32(batch) else "float64"


def solve_carefully(batch: Batch, settings: Settings, out: Solution | None = None) -> Solution:
    """One fit at a time, by QR and with geodesic acceleration."""
    return launch(batch, *careful_call(batch, settings), settings, devices.host_device(), out)


def careful_call(batch: Batch, settings: Settings) -> tuple[Spec, Control]:
    steps = settings.max_steps
    control = _control(batch, settings, Round(0, steps, 0, 0 if batch.is_linear() else 0.05), steps)
    return _careful_spec(batch, settings), control


def _careful_spec(batch: Batch, settings: Settings) -> Spec:
    plan = plans.careful_plan(batch.n_points, batch.curve.pointwise, settings.n_fits == 1)
    return spec_for(batch, plan, ("float64",))


def assess(batch: Batch, settings: Settings) -> Solution:
    """Judge `batch.params` as they stand."""
    return solve_carefully(batch, settings._replace(max_steps=0, tol=settings.tol * 20))


def explore(batch: Batch, settings: Settings, steps: int) -> Solution:
    """A few float64 steps towards a loose tolerance, to compare starts. One step is undamped."""
    damping = DAMPING if steps > 1 else 0
    control = Control(0, batch.n_points, 0, steps, steps, 0, 1e-2, damping, batch.known_variance)
    if _suits_tiles(batch):
        return run_tiles(batch, settings._replace(single_precision=False), control, rough=False)
    spec = _careful_spec(batch, settings)
    return launch(batch, spec, control, settings, devices.host_device())


def unsettled(solution: Solution) -> np.ndarray:
    return (solution.status > Status.CONVERGED) & (solution.status < Status.NOT_FINITE)


def _survives_float32(batch: Batch) -> bool:
    """Whether x keeps its detail in float32. Timestamps, for one, do not."""
    if not batch.curve.runs_in_float32(len(batch.params), batch.free):
        return False
    for x in batch.x:
        sample = np.asarray(x if x.ndim == 1 else x[:: max(1, len(x) // 8)], float)
        low, high = np.fmin.reduce(sample, -1), np.fmax.reduce(sample, -1)
        if np.any((np.maximum(-low, high) > 1e3 * (high - low)) & (high > low)):
            return False
    return True
