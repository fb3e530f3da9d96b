"""A small thread pool. NumPy releases the GIL inside a ufunc, so threads on separate blocks run in parallel."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from cupy_rnnt._core.specs import ceil_div, round_up

Item = TypeVar("Item")

BLOCK_ELEMENTS = 1 << 16  # A block and its copy fit a core's second-level cache.
_BLOCKS_PER_THREAD = 2  # With less work than this, waking a thread costs more than it saves.
_MOST_THREADS = 8  # More only queue for the GIL and for memory.
_MOST_INDICES = 1 << 16  # Bounds the index arrays that a task builds.
_LONG_ROW = 256

_executor = ThreadPoolExecutor(_MOST_THREADS - 1, "cupy_rnnt")


def _renew_executor() -> None:
    """A forked child inherits the executor, but none of its threads."""
    global _executor
    _executor = ThreadPoolExecutor(_MOST_THREADS - 1, "cupy_rnnt")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_executor)


def available_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(wanted)) if wanted.isdigit() and int(wanted) > 0 else cores


def block_rows(columns: int) -> int:
    return max(1, BLOCK_ELEMENTS // max(columns, 1))


def blocks(rows: int, columns: int) -> list[slice]:
    step = block_rows(columns)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


@contextlib.contextmanager
def unbuffered(columns: int) -> Iterator[None]:
    """NumPy copies a broadcast operand into buffers that span several rows, which only pays for short rows."""
    before = np.setbufsize(min(round_up(columns, 16), np.getbufsize()) if columns >= _LONG_ROW else np.getbufsize())
    try:
        yield
    finally:
        np.setbufsize(before)


def for_each_span(rows: int, columns: int, threads: int, task: Callable[[slice], None], picks: int = 2) -> None:
    """Call ``task`` on slices that together cover the rows, of each of which it picks out some elements.

    Each slice is a whole number of blocks, so that results do not depend on the number of threads.
    """
    step = block_rows(columns)
    count = ceil_div(rows, step)
    threads = max(1, min(threads, _MOST_THREADS, count // _BLOCKS_PER_THREAD))
    spans = threads * (1 if count < 32 * threads else 4)  # Spare spans even out a thread that is held up.
    step *= max(1, min(ceil_div(count, spans), _MOST_INDICES // picks // step))
    for_each([slice(start, min(start + step, rows)) for start in range(0, rows, step)], threads, task)


def for_each(items: Sequence[Item], threads: int, task: Callable[[Item], None]) -> None:
    """Call ``task`` on every item. The calling thread is one of the ``threads``."""
    remaining = iter(items)

    def work() -> None:
        with np.errstate(all="ignore"):
            for item in remaining:
                task(item)

    helpers = []
    with contextlib.suppress(RuntimeError):  # At interpreter exit, this thread does all the work.
        for _ in range(min(threads, _MOST_THREADS, len(items)) - 1):
            helpers.append(_executor.submit(work))
    try:
        work()
    finally:
        collections.deque(remaining, maxlen=0)  # After Ctrl-C or an error, the helpers must find nothing left.
        for helper in helpers:
            if not helper.cancel():
                helper.result()
