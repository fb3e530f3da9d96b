"""Checks on the values of lengths, labels and bands. All of them run on NumPy arrays."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cupy_rnnt._core.problem import LOGITS, Problem, token_classes

_FRAMEWORKS = ("cupy_rnnt", "torch", "tensorflow", "keras")

Integers = NDArray[np.integer[Any]]
Read = Callable[[str], Integers]  # Brings the input of that name to the host.


def check_values(problem: Problem, read: Read) -> None:
    frame_counts, label_counts = read("logit_lengths"), read("target_lengths")
    _check_lengths(problem, frame_counts, label_counts)
    _check_labels(problem, read("targets"), label_counts)
    if problem.banded:
        _check_band_starts(read("band_starts"), frame_counts, problem.max_labels)


def measure_packed(problem: Problem, read: Read, trim: bool) -> Problem:
    """Packed rows cannot be placed without their lengths, so those are always read and checked, and at once.

    With ``trim``, the lattice is only as wide as the longest transcript, however the targets are padded.
    """
    frame_counts, label_counts = read("logit_lengths"), read("target_lengths")
    _check_lengths(problem, frame_counts, label_counts)
    expected = sum(t * (u + 1) for t, u in zip(frame_counts.tolist(), label_counts.tolist(), strict=True))
    if problem.rows != expected:
        raise ValueError(
            f"Packed logits has {problem.rows} rows, but the lengths need sum of T_b * (U_b + 1) = {expected}. "
            "Pack each utterance's [T_b, U_b + 1] cells, with no padding, one after another."
        )
    max_labels = int(label_counts.max(initial=0)) if trim else problem.max_labels
    return problem._replace(max_frames=int(frame_counts.max(initial=0)), max_labels=max_labels)


def _check_lengths(problem: Problem, logit_lengths: Integers, target_lengths: Integers) -> None:
    names, columns = problem.names, problem.target_columns
    frames = None if problem.packed else problem.max_frames
    nodes = problem.max_labels + 1 if problem.node_axis else None
    if not len(logit_lengths):
        return
    for name, lengths in (("logit_lengths", logit_lengths), ("target_lengths", target_lengths)):
        if lengths.min() < 0:
            b = lengths.argmin()
            raise ValueError(f"{name}[{b}] is {lengths[b]}, but the length of utterance {b} cannot be negative.")
    most_frames, most_labels = int(logit_lengths.max()), int(target_lengths.max())
    swapped = ""
    if frames is not None and nodes is not None and most_frames <= nodes and most_labels < frames:
        swapped = names.swapped
    elif frames is not None and most_frames <= columns and columns < most_labels <= frames:
        swapped = "logit_lengths and target_lengths look swapped."
    if frames is not None and most_frames > frames:
        b = logit_lengths.argmax()
        raise ValueError(
            f"logit_lengths[{b}] is {most_frames}, but {names.frames} has only {frames} frames for utterance {b}. "
            + (swapped or "Pass the lengths after the encoder's subsampling.")
        )
    b = target_lengths.argmax()
    if most_labels > columns:
        raise ValueError(
            f"target_lengths[{b}] is {most_labels}, but targets has only {columns} columns for utterance {b}. "
            + (swapped or "Count the labels alone, without a start or end symbol.")
        )
    if nodes is not None and most_labels >= nodes:
        raise ValueError(
            f"target_lengths[{b}] is {most_labels}, so utterance {b} needs U + 1 = {most_labels + 1} positions, "
            f"but {names.nodes} has {nodes}. "
            + (swapped or "That axis is U + 1, not U: give the predictor a start symbol before the labels.")
            + (" If the logits are a band, pass band_starts." if names is LOGITS and most_labels > nodes else "")
        )


def _check_labels(problem: Problem, targets: Integers, target_lengths: Integers) -> None:
    tokens, blank, graph = problem.tokens, problem.blank, problem.graph
    live = np.arange(targets.shape[1]) < target_lengths[:, None]
    labels = targets[live].astype(np.int64)

    def first(found: NDArray[np.bool_]) -> str:
        b, u = np.argwhere(live)[found.argmax()]
        return f"targets[{b}, {u}] is {targets[b, u]} (utterance {b}, label {u} of {target_lengths[b]})"

    outside = (labels < 0) | (labels >= tokens)
    if outside.any():
        raise ValueError(
            f"{first(outside)}, but there are {token_classes(tokens, graph)}, so labels must lie in "
            f"[0, {tokens - 1}]. Check that target_lengths leaves out the padding, and that the model's output "
            "covers the vocabulary."
        )
    if graph.big_blanks:
        big = (labels < blank) & (labels >= blank - graph.big_blanks)
        if big.any():
            raise ValueError(
                f"{first(big)}, which is a big blank: those are classes {blank - graph.big_blanks} to {blank - 1}. "
                "Give the model a further class for each duration."
            )
    blanks = labels == blank
    if blanks.any():
        warn(f"{first(blanks)}, which is the blank. Check blank={blank} against the vocabulary.")


def _check_band_starts(band_starts: Integers, logit_lengths: Integers, max_labels: int) -> None:
    starts = band_starts.astype(np.int64)
    outside = ((starts < 0) | (starts > max_labels)) & (np.arange(starts.shape[1]) < logit_lengths[:, None])
    if outside.any():
        b, t = np.argwhere(outside)[0]
        raise ValueError(
            f"band_starts[{b}, {t}] is {band_starts[b, t]} (utterance {b}, frame {t}), but a band must start at "
            f"a label position in [0, {max_labels}]. choose_band_starts gives valid ones."
        )


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the caller's line, however deep in this package and a framework the check ran."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _FRAMEWORKS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
