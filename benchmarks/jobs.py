"""What a worker can be asked to do. Every job makes its own inputs and keeps nothing."""

from __future__ import annotations

import collections
import contextlib
import importlib
import inspect
import os
import pkgutil
import platform
import re
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import cupy_rnnt.torch
from benchmarks import agreement, aligners, host, meters, outside_peer, steps
from benchmarks.cases import Case, Result, Task
from benchmarks.inputs import make_inputs
from cupy_rnnt._cuda import driver
from cupy_rnnt.torch import _devices

_NEGLIGIBLE = 1e-8  # Occupancy.


def machine(device: str | None) -> Result:
    """The hardware, the versions, and the rate that sets the floor."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    versions = {"python": platform.python_version()}
    versions |= {name: version(name)["version"] for name in ("cupy_rnnt", "numpy", "torch")}
    found = {"device": device, "cpu": cpu, "threads": torch.get_num_threads(), "system": platform.platform()}
    if device == "cpu":
        return found | {"versions": versions, "exp_per_second": _exp_rate(torch.get_num_threads())}
    versions |= {"cuda": str(torch.version.cuda), "cupy": driver.cupy().__version__}
    return found | {"versions": versions, "gpu": torch.cuda.get_device_name(), "bytes_per_second": _copy_rate(device)}


def _copy_rate(device: str) -> float:
    source, target = torch.randn(2, 1 << 28, device=device)
    return 2e3 * source.nbytes / statistics.median(meters.timings(lambda: target.copy_(source), device, 0.2))


def _exp_rate(threads: int) -> float:
    """NumPy's float32 exp, on every thread, from memory into the cache."""
    shares = torch.randn(threads, max(128 // threads, 1), 1 << 16).numpy()

    def work(blocks: np.ndarray) -> None:
        out = np.empty_like(blocks[0])
        for block in blocks:
            np.exp(block, out=out)

    with ThreadPoolExecutor(threads) as pool:
        return 1e3 * shares.size / statistics.median(meters.timings(lambda: list(pool.map(work, shares)), "cpu", 0.2))


def version(module: str) -> Result:
    return {"version": str(getattr(importlib.import_module(module), "__version__", "unknown"))}


def load_peer(name: str) -> Result:
    outside_peer.load(name)
    return {}


def occupied(case: Case, device: str) -> Result:
    """The share of the live cells whose occupancy is not negligible."""
    _, floats, integers = make_inputs(case, device)
    occupancy = cupy_rnnt.torch.rnnt_occupancy(*floats, *integers, blank=case.blank)
    return {"occupied": int((occupancy > _NEGLIGIBLE).sum()) / case.live_cells}


def visited(case: Case, device: str) -> Result:
    """The shares of the live cells whose logits the fused joiner makes: in forward, and in backward."""
    step, counts = steps.fused(make_inputs(case, device)), collections.Counter()
    backend = type(_devices.backend_for(step.leaves[0]))

    def counting(method: str, argument: str, share: str) -> Any:
        real = getattr(backend, method)

        def counted(*arguments: Any, **keywords: Any) -> Any:
            counts[share] += len(inspect.signature(real).bind(*arguments, **keywords).arguments[argument])
            return real(*arguments, **keywords)

        return mock.patch.object(backend, method, counted)

    with counting("score", "rows", "scored"), counting("unjoin", "d_hidden", "occupied"):
        step()
    return {share: count / case.live_cells for share, count in counts.items()}


def matmul(case: Case, budget: float) -> Result:
    """The CPU's time to multiply every live cell by the weight in float32, from that of a few thousand."""
    hidden, weight = torch.randn(min(case.live_cells, 4096), case.hidden), torch.randn(case.shape[-1], case.hidden)
    logits = torch.empty(len(hidden), len(weight))
    times = meters.timings(lambda: torch.mm(hidden, weight.T, out=logits), "cpu", budget)
    return {"matmul_ms": statistics.median(times) * case.live_cells / len(hidden)}


def _step(task: Task) -> Any:
    return pkgutil.resolve_name(task.entry.step)(make_inputs(task.case, task.device), **dict(task.entry.options))


def _peak(step: steps.Step, device: str) -> Result:
    with meters.peak_memory(device) as peak:
        step()
    return peak


def _verify(step: steps.Step, task: Task) -> Result:
    """The first call: it compiles, and is compared with the reference, or else returns a sample to be one."""
    with meters.peak_memory(task.device) as peak:
        outputs = step()
    sample = agreement.sample_of(outputs, task.case)
    return peak | agreement.compare(sample, task.reference, task.case) | ({} if task.reference else {"sample": sample})


def verify(task: Task) -> Result:
    return _verify(_step(task), task)


def weigh(task: Task) -> Result:
    step = _step(task)
    return _verify(step, task) | _peak(step, task.device)


def measure(task: Task) -> Result:
    step = _step(task)
    result = _verify(step, task)
    result |= meters.summary(meters.timings(step, task.device, task.budget))
    if result["ms"] < 2000:  # Again, without what only a first call allocates, which beside a slow call's is nothing.
        result |= _peak(step, task.device)
    return result


def align(task: Task) -> Result:
    return aligners.measure(task)


def first_call(task: Task) -> Result:
    """In a process that has not yet started CUDA, with neither CuPy's cache nor the driver's."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(CUPY_CACHE_DIR=folder, CUDA_CACHE_DISABLE="1")
        step = _step(task)
        torch.autograd.grad(step.leaves[0].sum(), step.leaves[0], step.ones[0])  # Starts PyTorch's own machinery.
        importing = meters.series(lambda: importlib.import_module("cupy"), 1, "cpu")[0]
        compiling = meters.series(lambda: (step(), meters.wait(task.device)), 1, "cpu")[0]
    return {"figures": {"import CuPy, s": importing / 1e3, "compile and run, s": compiling / 1e3}}


def host_ratios(task: Task) -> Result:
    return host.against_an_empty_step(task.case, task.device, task.budget)


def stubbed_host_ratios(task: Task) -> Result:
    with host.launches_stubbed():
        return host.against_an_empty_step(task.case, "cpu", task.budget)


def host_times(task: Task) -> Result:
    return host.every_way(_step(task), task.device, task.budget)


def host_times_on_one_core(task: Task) -> Result:
    step = _step(task)
    step()  # Starts autograd's thread.
    with host.on_one_core():
        return host.every_way(step, task.device, task.budget)


def host_times_on_one_thread(task: Task) -> Result:
    """Without the hand-over to autograd's own thread and back."""
    with torch.autograd.set_multithreading_enabled(False):
        return host_times(task)


def kernel_times(task: Task) -> Result:
    """Everything that the device runs in one step, whoever launched it, the slowest first."""
    step, repeats, name = _step(task), 5, task.device.upper()
    meters.series(step, 2, task.device)
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, name)]) as profile:
        meters.series(step, repeats, task.device)
    events = [event for event in profile.events() if event.device_type == getattr(torch.autograd.DeviceType, name)]
    if not events:
        raise RuntimeError("the profiler saw no kernel")
    times: dict[str, float] = collections.defaultdict(float)
    for event in events:
        kernel = event.name.removeprefix("void ").removeprefix("at::native::")[:32]
        times[f"{kernel}, us"] += event.time_range.elapsed_us() / repeats
    slowest = sorted(times.items(), key=lambda item: -item[1])
    return {"figures": {"launches": len(events) / repeats, "all, us": sum(times.values()), **dict(slowest[:12])}}
