"""Choosing, for each frame, the few label positions that the pruned loss keeps."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from cupy_rnnt._core.checks import check_values
from cupy_rnnt._core.graph import LABEL
from cupy_rnnt._core.interfaces import AnyArray, Array, Backend, HostArray, Lattice
from cupy_rnnt._core.options import LOSS_OPTIONS, Options, changed, emission_options
from cupy_rnnt._core.problem import LENGTHS, Problem
from cupy_rnnt._core.specs import Spec
from cupy_rnnt._losses import additive, stored
from cupy_rnnt._losses.operation import Buffers, Operation, execute


def _choose(backend: Backend[Array, Lattice], problem: Problem, buffers: Buffers[Array]) -> None:
    device, options, graph = backend.device, problem.options, problem.graph
    wide = problem._replace(real="float64")
    made = {name: device.zeros(*spec) for name, spec in additive.emission_results(wide).items()}
    additive.emit(backend, wide, Buffers(buffers.inputs, made, {}))
    if options.check and backend.met_odd_values():  # Before the width is blamed for a wrong length.
        check_values(problem, lambda name: device.to_host(buffers.inputs[name]))
    given = {**buffers.inputs, "logits": made["emissions"], "targets": made["emission_targets"]}
    each = changed(emission_options(options, problem.real), reduction="none")
    swept = execute(stored.POSTERIORS, backend, given, each).results
    weights: Any = swept["weights"].reshape(made["emissions"].shape)
    # Where every arc consumes its frame, a label counts as a blank does.
    blanks = device.cast(weights[..., graph.skew : graph.token_emissions].sum(axis=3), "float64")
    width = min(options.band_width, problem.width)
    best = best_windows(blanks, weights[..., LABEL] if graph.skew else None, width)

    # The rest is a few integers per frame, which the host handles sooner than it could launch the kernels.
    arrays = best, buffers.inputs["logit_lengths"], buffers.inputs["target_lengths"]
    best, frame_counts, label_counts = (device.to_host(array).astype(np.int64) for array in arrays)
    if options.check and graph.skew:
        _check_width(frame_counts, label_counts, options.band_width)
    if options.band_width == 1 and options.topology == "constrained" and label_counts.any():
        raise ValueError("band_width is 1, but a constrained label arc reads two cells. Use band_width=2 or more.")
    last = np.clip(label_counts + 1 - width, 0, problem.width - width)
    starts = walkable(best, frame_counts, last, width - 1 if graph.skew else 1)
    device.assign(buffers.results["band_starts"], device.to_device(starts))
    if options.topology == "tdt" and 1 not in options.durations:  # Its paths skip frames, and so may skip the band.
        scores = device.zeros((problem.batch, problem.max_frames, width, graph.emissions), problem.real)
        banded = execute(stored.LOSS, backend, {**given, **buffers.results, "logits": scores}, each).results
        _check_paths(device.to_host(swept["loss"]), device.to_host(banded["loss"]), options)


def best_windows(blanks: AnyArray, labels: AnyArray | None, width: int) -> AnyArray:
    """Return each frame's start [B, T], from the posteriors [B, T, U + 1] of its blank (float64) and label arcs.

    The best window holds the most paths that both enter and leave the frame inside it.
    """
    others = blanks.shape[2] - width
    totals = blanks.cumsum(axis=2)
    before = totals[..., :others] if labels is None else totals[..., :others] + labels[..., :others]
    windows = totals[..., width - 1 :]
    windows[..., 1:] = windows[..., 1:] - before
    return windows.argmax(axis=2)


def walkable(best: HostArray, frame_counts: HostArray, last: HostArray, step: int) -> HostArray:
    """Make the starts begin at 0, never fall, rise by at most ``step`` a frame, and end at ``last``."""
    t = np.arange(best.shape[1])
    starts = _least_ahead(np.where(t < frame_counts[:, None] - 1, best, last[:, None]))
    return np.subtract(step * t, np.maximum(_least_ahead(step * t - starts), 0), order="C")


def _least_ahead(values: HostArray) -> HostArray:
    """The minimum of each row from every position to its end."""
    return np.minimum.accumulate(values[:, ::-1], axis=1)[:, ::-1]


def _check_width(frames: HostArray, labels: HostArray, band_width: int) -> None:
    needed = np.where(frames > 0, np.ceil(labels / np.maximum(frames, 1)).astype(int) + 1, 0)
    if int(needed.max(initial=0)) > band_width:
        b = needed.argmax()
        raise ValueError(
            f"band_width is {band_width}, but utterance {b} has {labels[b]} labels in {frames[b]} frames, and a "
            f"frame can emit only band_width - 1. Use band_width={needed[b]} or more."
        )


def _check_paths(losses: HostArray, losses_in_band: HostArray, options: Options) -> None:
    if (lost := np.isfinite(losses) & np.isinf(losses_in_band)).any():
        raise ValueError(
            f"band_width is {options.band_width}, but with durations {list(options.durations)}, none of which is 1, "
            f"that band holds no path of utterance {lost.argmax()}. Widen it, or use the exact loss."
        )


BAND_STARTS = Operation(
    name="band_starts",
    inputs=(*additive.SIDES, *LENGTHS),
    options=("band_width", *LOSS_OPTIONS),
    outputs=("band_starts",),
    check=additive.check_sides,
    describe=additive.describe_sides,
    results=lambda problem: {"band_starts": Spec((problem.batch, problem.max_frames), "int64")},
    run=_choose,
    needed_bytes=functools.partial(additive.needed_bytes, then=stored.POSTERIORS),
    waits="always",
)
