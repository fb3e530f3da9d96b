"""Stage 3: one pass over the rows that matter writes the gradient."""

from __future__ import annotations

import numpy as np

from cupy_rnnt._core.records import INVERSE_SUM, OCCUPANCY, PAIRS, PEAK, UTTERANCE, GradientProblem
from cupy_rnnt._numpy import pool
from cupy_rnnt._numpy.rows import Floats, Rows

# A row's gain lies between 1e-23 and 1e15. A scale between these can be folded into it, which saves a pass.
_LEAST_FOLDED, _MOST_FOLDED = 1e-14, 1e22


def gradient(problem: GradientProblem, logits: Rows, records: Floats, scales: Floats, out: Rows, threads: int) -> None:
    """``records`` is [fields, rows], and ``scales`` has one number, or one for each utterance."""
    matters = ~(records[OCCUPANCY] <= problem.threshold)
    if not scales.all():
        matters &= scales.take(records[UTTERANCE].astype(np.intp), mode="clip") != 0
    rows = np.flatnonzero(matters)
    classes, clamp = logits.columns, problem.clamp
    extreme = any(0 < size < _LEAST_FOLDED or size > _MOST_FOLDED for size in map(abs, scales.tolist()))
    folded = clamp == np.inf and not extreme

    def write(span: slice) -> None:
        chosen = rows[span]
        fields = records.take(chosen, axis=1)
        scale = scales.take(fields[UTTERANCE].astype(np.intp), mode="clip")
        scale[np.isnan(fields[OCCUPANCY])] = np.nan
        peaks, gains = fields[PEAK], fields[OCCUPANCY] * fields[INVERSE_SUM]
        read, shifted = fields[INVERSE_SUM].any(), peaks.any()
        columns, values = fields[PAIRS::2].astype(np.intp), fields[PAIRS + 1 :: 2]
        if clamp < np.inf:
            values = np.where(columns < problem.tokens, np.clip(values, -clamp, clamp), values)
        if folded:
            gains *= scale
        values = values * scale

        # One spare element behind the block takes the pairs that are unused.
        size = min(len(chosen), pool.block_rows(classes))
        buffer = np.empty(size * classes + 1, logits.real)
        places = columns + np.resize(np.arange(0, size * classes, classes), len(chosen))
        places[columns < 0] = -1
        for block in pool.blocks(len(chosen), classes):
            grad = buffer[: (block.stop - block.start) * classes].reshape(-1, classes)
            if not read:
                grad[...] = 0 * scale[block, None]
            elif shifted:
                np.subtract(logits.widen(logits.read(chosen[block])), peaks[block, None], out=grad)
                np.exp(grad, out=grad)
            else:
                logits.exp(logits.read(chosen[block]), grad)
            if read:
                grad *= gains[block, None]
            if read and clamp < np.inf:
                np.minimum(grad, clamp, out=grad)
            if read and not folded:
                grad *= scale[block, None]
            buffer[places[:, block]] = values[:, block]
            out.write(chosen[block], grad)

    pool.for_each_span(len(rows), classes, threads, write, (len(records) - PAIRS) // 2)
    if problem.overwrite and len(rows) < len(matters):
        skipped = np.flatnonzero(~matters)
        pool.for_each_span(len(skipped), classes, threads, lambda span: out.clear(skipped[span]))
