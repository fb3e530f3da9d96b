"""The rough path: the regular topology's best, where a blank is free and a label's score depends on the frame alone."""

from __future__ import annotations

import math

import numpy as np

from cupy_rnnt._core.paths import ROUGH_FLOOR
from cupy_rnnt._numpy import pool
from cupy_rnnt._numpy.rows import Floats, Indices, Rows
from cupy_rnnt._numpy.score import log_softmax, normalisers


def rough_frames(logits: Floats, labels: Indices, threads: int) -> Indices:
    """Return each label's frame, from logits [T, K].

    With a free blank, the best way to be at (t, u + 1) is the best way to emit label u in any frame up to t. So the
    sweep takes one step for each label, and keeps the first of each stretch of labels, as ``_core/paths.py`` describes.
    """
    scores, stretch = _scores_by_class(logits, threads), math.isqrt(len(labels)) + 1
    stretches = [slice(start, start + stretch) for start in range(0, len(labels), stretch)]
    emitting = np.empty((stretch, len(logits)), np.float32)  # The best score of each label, if it is in each frame.

    def sweep(waiting: Floats, span: slice, frames: int) -> Floats:
        for label, row in zip(labels[span].tolist(), emitting[:, :frames], strict=False):
            waiting = np.maximum.accumulate(np.add(waiting[:frames], scores[label, :frames], out=row))
        return waiting

    kept = [np.zeros(len(logits), np.float32)]
    for span in stretches[:-1]:
        kept.append(sweep(kept[-1], span, len(logits)))
    found, t = np.empty(len(labels), np.intp), len(logits) - 1
    for span in reversed(stretches):
        sweep(kept.pop(), span, t + 1)
        for u in reversed(range(len(labels))[span]):
            found[u] = t = int(emitting[u - span.start, : t + 1].argmax())
    return found


def _scores_by_class(logits: Floats, threads: int) -> Floats:
    """Return [K, T]. The floor also stands for NaN."""
    (frames, classes), rows = logits.shape, Rows(logits)
    scores = np.empty((classes, frames), np.float32)

    def task(block: slice) -> None:
        peaks, sums = normalisers(rows, np.arange(block.start, block.stop), classes)
        scores[:, block] = np.fmax(log_softmax(logits[block].T, 0, peaks, sums), ROUGH_FLOOR)

    pool.for_each(pool.blocks(frames, classes), threads, task)
    return scores
