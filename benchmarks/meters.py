"""Measuring time and memory on either device."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import itertools
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_GLIBC = _LIBC if hasattr(_LIBC, "malloc_trim") else None
_M_PERTURB = -6
_SLOW_MS = 10_000
_MOST_REPEATS = 200


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def series(call: Callable[[], object], count: int, device: str) -> list[float]:
    """Milliseconds for each of ``count`` calls in a row. A GPU is waited for only before the first."""
    if device == "cpu":
        clock = [time.perf_counter()]
        for _ in range(count):
            call()
            clock.append(time.perf_counter())
        return [1e3 * (end - start) for start, end in itertools.pairwise(clock)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    wait(device)
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    wait(device)
    return [start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def timings(call: Callable[[], object], device: str, budget: float) -> list[float]:
    """Fill ``budget`` seconds, with three calls at least unless they are very slow. The first fifth only warms up."""
    times = series(call, 1, device)
    if times[0] < _SLOW_MS:
        times += series(call, 2, device)
        count = min(int(1e3 * budget / max(min(times), 1e-3)), _MOST_REPEATS)
        times += series(call, max(count - len(times), 0), device)
    return times[len(times) // 5 :]


def summary(times: list[float]) -> dict[str, float]:
    low, median, high = np.percentile(times, (25, 50, 75)).tolist()
    return {"ms": median, "spread": (high - low) / median, "fastest_ms": min(times), "repeats": len(times)}


def release() -> None:
    """Hand back what the allocators have cached."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        _cupy_bytes(free=True)
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def _cupy_bytes(free: bool = False) -> int:
    """CuPy's pool keeps what it is given back, so its size is its peak."""
    if "cupy" not in sys.modules:
        return 0
    pool = sys.modules["cupy"].get_default_memory_pool()
    if free:
        pool.free_all_blocks()
    return int(pool.total_bytes())


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@contextlib.contextmanager
def peak_memory(device: str) -> Iterator[dict[str, int]]:
    """Yield a dictionary that afterwards holds the most bytes in use beyond those at the start.

    On a CPU these are resident pages, which takes Linux and glibc: elsewhere the dictionary stays empty.
    """
    found: dict[str, int] = {}
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() + _cupy_bytes(free=True)
        yield found
        found["peak_bytes"] = torch.cuda.max_memory_allocated() + _cupy_bytes() - before
    elif _GLIBC:
        release()
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
        before = _status("VmRSS")
        _GLIBC.mallopt(_M_PERTURB, 255)  # Every allocation is written to, so that untouched zeros count in full.
        try:
            yield found
        finally:
            _GLIBC.mallopt(_M_PERTURB, 0)
        found["process_bytes"] = _status("VmHWM")
        found["peak_bytes"] = max(found["process_bytes"] - before, 0)
    else:
        yield found
