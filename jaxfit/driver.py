"""Run a whole `Problem` through the engine, block by block."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxfit.engine import coupled, devices, pipeline, rounds, streaming
from jaxfit.engine.batch import Batch, Selection, Settings, Solution
from jaxfit.engine.resident import DeviceRows, DeviceSolution
from jaxfit.engine.search import flatness, sharing
from jaxfit.engine.workers import each_block, split
from jaxfit.inputs.parameters import Parameters
from jaxfit.inputs.problem import Problem
from jaxfit.model.canonical import preferred
from jaxfit.solvers.objectives import SHAPES
from jaxfit.status import Status

_SEARCH_EFFORT = 64  # plain fits that take as long as one that is searched


def solve_problem(problem: Problem, settings: Settings, progress: bool | None = False) -> Solution:
    if problem.parameters.n_shared and problem.data.n_fits > 1:
        return _solve_globally(problem, settings, progress)
    if isinstance(problem.data.y, DeviceRows):
        whole = problem.batch(slice(0, problem.data.n_fits))
        if not problem.model.canonical and _can_stay_on_device(whole, settings):
            return _solve_on_device(whole, settings)
    sizes = len(problem.parameters.names), len(problem.parameters.free)
    solution = Solution(np.empty((Solution.height(*sizes), problem.data.n_fits)), *sizes)
    searched = _needs_search(problem)
    guided = searched and sharing.needs_guide(settings.n_fits)
    guide = _learn_guide(problem, settings) if guided else None

    def work(block: Selection, settings: Settings) -> None:
        batch = problem.batch(block)
        in_place = isinstance(block, slice)
        out = solution.take(block) if in_place else None
        found = pipeline.fit_batch(batch, settings, guide, out)
        if problem.model.canonical or problem.model.parts:
            _make_canonical(problem, batch, settings, found)
        if searched and batch.loss == "squared" and not streaming.is_long(batch):
            flatness.mark_flat(batch, settings, found)
        if not in_place:
            solution.put(block, found)

    effort = _SEARCH_EFFORT if searched or settings.starts else 1
    each_block(work, problem.blocks(settings, effort=effort), settings, progress)
    return solution


def _needs_search(problem: Problem) -> bool:
    unstarted = _unstarted(problem.parameters, problem.parameters.free)
    if not unstarted or not problem.data.n_fits:
        return False
    return pipeline.needs_search(problem.batch(slice(0, 1)))


def _can_stay_on_device(batch: Batch, settings: Settings) -> bool:
    plain = not settings.by_gradient and not settings.starts and batch.loss not in SHAPES
    one_card = len(settings.devices) == 1 and not devices.is_cpu(settings.devices[0])
    started = not pipeline.needs_search(batch)
    return plain and one_card and started and rounds.uses_tiles(batch, settings)


def _solve_on_device(batch: Batch, settings: Settings) -> Solution:
    """A plain fit of data on one accelerator. Only its status and its hard fits reach the host."""
    table = rounds.first_round_on_device(batch, settings)
    with jax.enable_x64(True):
        status = np.array(table[Solution.HEAD - 1])
    left = np.flatnonzero(status)
    patch = Solution.empty(batch, len(left))

    def work(block: Selection, settings: Settings) -> None:
        patch.put(block, pipeline.fit_batch(batch.take(left[block]), settings))

    each_block(work, split(len(left), batch.n_points, settings), settings)
    return DeviceSolution.patched(table, status, left, patch)


def _unstarted(parameters: Parameters, indices: Sequence[int]) -> list[int]:
    return [index for index in indices if parameters.values[index] is None]


def _sample(problem: Problem) -> list[Batch]:
    count = problem.data.n_fits
    random = np.random.default_rng(0)
    fits = np.sort(random.choice(count, min(count, sharing.SAMPLE), replace=False))
    return [problem.batch(fits[block]) for block in problem.blocks(fits=fits)]


def _learn_guide(problem: Problem, settings: Settings) -> sharing.Guide | None:
    short = [streaming.sampled(b) if streaming.is_long(b) else b for b in _sample(problem)]
    return sharing.learn([pipeline.for_search(batch) for batch in short], settings)


def _make_canonical(problem: Problem, batch: Batch, settings: Settings, found: Solution) -> None:
    """Move fits to the model's preferred mirror image, where their constraints allow it."""
    parameters = problem.parameters
    values = parameters.completion()(found.params)
    unstarted = {parameters.names[index] for index in batch.missing}
    held = [index for index in range(len(found.params)) if index not in batch.free]
    params = found.params
    for movable in (), unstarted:  # the model's own rule, and then the order of its parts as well
        wanted = preferred(problem.model, values, movable)
        image = np.array([wanted[name] for name in parameters.names])
        allowed = (image[held] == found.params[held]).all(0)
        allowed &= (batch.clipped(image) == image).all(0)
        params = np.where(allowed, image, params)
    fits = np.flatnonzero((params != found.params).any(0) & (found.status < Status.NOT_FINITE))
    if len(fits):
        mirrored = batch.replace(params=params, missing=()).take(fits)
        again = pipeline.fit_batch(mirrored, settings._replace(starts=0))
        again.steps[:] += found.steps[fits]
        slack = 1e-4 * np.nan_to_num(found.variance[fits], posinf=0) + 1e-20 * found.tss[fits]
        same = again.cost <= found.cost[fits] + slack
        found.put(fits[same], again.take(same))


def _solve_globally(problem: Problem, settings: Settings, progress: bool | None) -> Solution:
    parameters, count = problem.parameters, problem.data.n_fits
    n_own = len(parameters.free) - parameters.n_shared
    own, shared = parameters.free[:n_own], parameters.free[n_own:]
    values, scale = list(parameters.values), None
    quick = settings._replace(tol=1e-2)

    if _unstarted(parameters, shared) or (problem.loss in SHAPES and problem.scale is None):
        # Separate fits of a sample say where the shared parameters lie, and how noisy the data are.
        few = quick._replace(n_fits=sharing.SAMPLE)
        sample = Solution.joined([pipeline.fit_batch(batch, few) for batch in _sample(problem)])
        sample = sample.take(sample.status == sample.status.min())
        scale = float(np.median(sample.scale)) if problem.loss in SHAPES else None
        for index in _unstarted(parameters, shared):
            values[index] = np.nan_to_num(np.sort(sample.params[index])[len(sample) // 2], nan=1.0)
    for index in shared:
        values[index] = float(np.nanmedian(values[index]))
    given = dataclasses.replace(parameters, values=values, free=own, n_shared=0)
    start = np.array(given.starts(slice(0, count), count))
    if _unstarted(parameters, own):
        found = solve_problem(dataclasses.replace(problem, parameters=given), quick, progress)
        start = found.reached(start)
    blocks = problem.blocks(settings)
    return coupled.solve(problem.batch, blocks, start, len(shared), scale, settings)
