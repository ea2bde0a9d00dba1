"""Share blocks of work among threads and devices, with a progress bar and a prompt Ctrl-C."""

import collections
import contextlib
import contextvars
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from jaxfit.engine import devices
from jaxfit.engine.batch import Selection, Settings

_BLOCK_FITS = 32768
_BLOCK_VALUES = 1 << 21
_MIN_VALUES = 1 << 16  # less than this is not worth a thread
_limit: contextvars.ContextVar[int | None] = contextvars.ContextVar("threads", default=None)
_pool = ThreadPoolExecutor(1024, "jaxfit")  # it starts a thread only when none is idle

Result = TypeVar("Result")


def thread_count() -> int:
    """One thread for each core that this process may use, unless JAXFIT_THREADS says otherwise."""
    chosen = _limit.get() or os.environ.get("JAXFIT_THREADS")
    if chosen:
        return max(1, int(chosen))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """For callers that are themselves one of many workers."""
    token = _limit.set(count)
    try:
        yield
    finally:
        _limit.reset(token)


def split(
    count: int, n_points: int, settings: Settings | None = None, effort: int = 1
) -> list[slice]:
    """Equal blocks of fits: enough for every thread, and none so large that memory would grow.

    Each fit takes `effort` times as long as a plain one.
    """
    work = count * n_points * effort
    if count < 2 or work < 2 * _MIN_VALUES:
        return [slice(0, count)] if count else []
    threads, roomy = thread_count(), 1
    if settings is not None and not devices.is_cpu(settings.devices[0]):
        threads, roomy = len(settings.devices), 8
    largest = max(1, roomy * min(_BLOCK_FITS, _BLOCK_VALUES // n_points))
    turns = -(-count // (largest * threads))
    blocks = min(threads * turns, work // _MIN_VALUES)
    size = min(-(-count // blocks), largest)
    size = -(-size // 128) * 128 if size > 128 else size
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]


def size_of(block: Selection) -> int:
    return block.stop - block.start if isinstance(block, slice) else len(block)


def each_block(
    work: Callable[[Any, Settings], Result],
    blocks: Sequence[Selection],
    settings: Settings,
    progress: bool | None = False,
    unit: str = "fits",
) -> list[Result]:
    """`work(block, settings)` for each block, with settings that name one device to use."""
    if len(blocks) <= 1 and not progress and settings.n_fits == 1:
        return [work(block, settings) for block in blocks]
    # Two threads for each accelerator: one transfers while the other computes.
    on_cpu = devices.is_cpu(settings.devices[0])
    wanted = max(thread_count(), len(settings.devices)) if on_cpu else 2 * len(settings.devices)
    count = min(len(blocks), wanted)
    cancelled = settings.cancelled or threading.Event()
    waiting, results = collections.deque(enumerate(blocks)), {}

    def drain(worker: int, advance: Callable[[int], Any]) -> None:
        own = settings._replace(
            devices=(settings.devices[worker % len(settings.devices)],), cancelled=cancelled
        )
        with limit_threads(1 if count > 1 else thread_count()):
            while not cancelled.is_set():
                try:
                    index, block = waiting.popleft()
                except IndexError:
                    return
                results[index] = work(block, own)
                advance(size_of(block))

    with _bar(sum(map(size_of, blocks)), unit, progress, len(blocks)) as advance:
        if count <= 1:
            drain(0, advance)
        else:
            try:
                running = {_pool.submit(drain, worker, advance) for worker in range(count)}
                while running:
                    done, running = wait(running, 0.2, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
            except BaseException:
                cancelled.set()
                raise
    settings.check_cancelled()
    return [results[index] for index in range(len(blocks))]


@contextlib.contextmanager
def _bar(
    total: int, unit: str, progress: bool | None, blocks: int
) -> Iterator[Callable[[int], Any]]:
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (progress or (progress is None and watched and blocks > 2)):
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(
        total=total,
        unit=" " + unit,
        unit_scale=True,
        delay=0 if progress else 2,
        leave=bool(progress),
    ) as bar:
        yield bar.update
