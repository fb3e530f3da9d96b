"""The aligners' calls, and the job that measures them and compares their paths."""

from __future__ import annotations

import functools
import pkgutil

import numpy as np
from torch import Tensor

import cupy_rnnt.torch as ours
from benchmarks import long_inputs, meters
from benchmarks.cases import Result, Task
from benchmarks.inputs import Inputs

Path = tuple[Tensor, Tensor]  # Each label's start and duration.
_LEAST_SAME = 0.998  # The share of the labels on which two paths must agree.


def ctc(inputs: Inputs) -> Path:
    best = ours.ctc_align(*inputs.floats, *inputs.integers, blank=inputs.case.blank)
    return best.frames[0], best.durations[0]


def torchaudio_ctc(inputs: Inputs) -> Path:
    """Its runs are found by a few tensor operations, since ``merge_tokens`` would take longer than the alignment."""
    from torchaudio.functional import forced_align

    path, _ = forced_align(*inputs.floats, inputs.integers[0], blank=inputs.case.blank)
    classes, lengths = path[0].unique_consecutive(return_counts=True)
    is_label = classes != inputs.case.blank
    return (lengths.cumsum(0) - lengths)[is_label], lengths[is_label]


def joint(inputs: Inputs, piece_frames: int | None = None) -> Path:
    case = inputs.case
    options = {"blank": case.blank, "activation": case.activation, "topology": case.topology}
    best = ours.joint_rnnt_align(*inputs.floats, *inputs.integers, **options, piece_frames=piece_frames)
    return best.frames[0], best.durations[0]


def measure(task: Task) -> Result:
    """The first call compiles, and gives the peak memory and the path."""
    inputs = long_inputs.make_inputs(task.case, task.device)
    step = functools.partial(pkgutil.resolve_name(task.entry.step), inputs, **dict(task.entry.options))
    with meters.peak_memory(task.device) as result:
        path = [part.cpu().numpy() for part in step()]
    found: Result = {**result, **meters.summary(meters.timings(step, task.device, task.budget))}
    if (path[0] < 0).any():
        return found | {"failure": "disagrees: it found no path"}
    if task.reference is None:
        return found | {"sample": path}
    found["same_path"] = float(np.equal(path, task.reference).all(axis=0).mean())
    if found["same_path"] < _LEAST_SAME:
        found["failure"] = f"disagrees: on {1 - found['same_path']:.1%} of the labels"
    return found
