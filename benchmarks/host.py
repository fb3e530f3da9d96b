"""The time that a step holds the host, on a GPU, or through the same code with the launches left out."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from benchmarks import meters, steps
from benchmarks.cases import Case, Result
from benchmarks.inputs import make_inputs
from cupy_rnnt._cuda.backend import CudaBackend
from cupy_rnnt.torch import _devices

_SHAPES = tuple(itertools.product(range(2, 6), range(12, 32), range(1, 7)))  # B, T and U.
_STEPS = {
    "empty": ("padded", steps.nothing),
    "check=False": ("padded", functools.partial(steps.loss, check=False)),
    "check=True": ("padded", steps.loss),
    "CTC, check=False": ("ctc", functools.partial(steps.ctc, check=False)),
    "CTC, check=True": ("ctc", steps.ctc),
}


class _CpuAsGpu(_devices.GpuTensors):
    def stream(self) -> int:
        return 0


class _IdleDriver:
    """It launches nothing, and is its own flag, which is never raised."""

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def launch(self, *_: Any) -> None:
        pass

    def flag(self) -> _IdleDriver:
        return self

    def lower(self, stream: int) -> int:
        return 0

    def post(self, stream: int) -> None:
        pass

    def arrived(self) -> None:
        pass

    def is_raised(self) -> bool:
        return False


@contextlib.contextmanager
def launches_stubbed() -> Iterator[None]:
    """Send CPU tensors down the CUDA backend's host path. The results are uninitialised memory."""
    backend = CudaBackend(_CpuAsGpu(torch.device("cpu")), _IdleDriver())
    with mock.patch.object(_devices, "backend_for", lambda _: backend):
        yield


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """Every thread that has started, autograd's among them, so that none has to wake an idle core."""
    cores = os.sched_getaffinity(0)

    def confine(allowed: set[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), allowed)

    confine({max(cores)})
    try:
        yield
    finally:
        confine(cores)


def _repeats(budget: float) -> int:
    return min(3 + int(2000 * budget), len(_SHAPES))


def against_an_empty_step(case: Case, device: str, budget: float) -> Result:
    """No shape comes twice, and the steps take turns, so that a change in the machine's speed reaches them all."""
    order, times = random.Random(0), {name: [] for name in _STEPS}
    for batch, frames, labels in order.sample(_SHAPES, _repeats(budget)):
        shaped = replace(case, lengths=((frames, labels),) * batch)
        inputs = {kind: make_inputs(replace(shaped, kind=kind), device) for kind in ("padded", "ctc")}
        ready = [(name, make(inputs[kind])) for name, (kind, make) in _STEPS.items()]
        meters.wait(device)
        for name, step in order.sample(ready, len(ready)):
            times[name] += meters.series(step, 1, "cpu")
    medians = {name: statistics.median(series) for name, series in times.items()}
    return {
        "figures": {f"{name}, us": 1e3 * median for name, median in medians.items()},
        "over_empty": {name: median / medians["empty"] for name, median in medians.items() if name != "empty"},
    }


def every_way(step: steps.Training, device: str, budget: float) -> Result:
    """Each pass on an idle device, and then whole steps back to back, by the host's clock and by the device's."""
    forward, backward, repeats = [], [], _repeats(budget / 2)
    for _ in range(repeats):
        meters.wait(device)
        start = time.perf_counter()
        losses = step.forward()
        middle = time.perf_counter()
        step.backward(losses)
        backward.append(1e3 * (time.perf_counter() - middle))
        forward.append(1e3 * (middle - start))
    series = {"forward": forward, "backward": backward, "step by the clock": meters.series(step, repeats, "cpu")}
    series["step by events"] = meters.series(step, repeats, device)
    figures = {f"{name}, us": 1e3 * statistics.median(times) for name, times in series.items()}
    return {"figures": figures | {"fastest step, us": 1e3 * min(series["step by the clock"])}}
