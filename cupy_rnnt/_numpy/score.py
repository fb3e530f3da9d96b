"""Stage 1: one pass over the live rows gives each one's softmax normaliser and its emissions."""

from __future__ import annotations

import numpy as np

from cupy_rnnt._core.specs import ceil_div
from cupy_rnnt._numpy import pool
from cupy_rnnt._numpy.lattice import Lattice
from cupy_rnnt._numpy.rows import Floats, Indices, Rows

# While a row's sum of exp(x) lies between these, nothing that matters has overflowed or underflowed,
# and the row needs no maximum.
_SAFE_SUMS = 1e-15, 1e15


def score(lattice: Lattice, logits: Rows, rows: Indices, cells: Indices, threads: int) -> None:
    """Score ``logits[rows[i]]`` as the cell ``cells[i]``."""
    problem, (_, frames, width) = lattice.problem, lattice.shape
    all_scores = lattice.scores.reshape(len(lattice.scores), -1)

    def task(span: slice) -> None:
        chosen, where = rows[span], cells[span]
        place = slice(where[0], where[-1] + 1) if where[-1] - where[0] == len(where) - 1 else where
        columns = _columns(lattice, place)
        picks = logits.pick(chosen, columns)  # A column of -1 reads some other logit.
        np.copyto(picks, -np.inf, where=columns < 0)
        if problem.options.from_log_probs:
            scores = picks.astype(np.float64)
        else:
            peaks, sums = normalisers(logits, chosen, problem.tokens)
            scores = log_softmax(picks, problem.graph.duration_count, peaks, sums)
            if lattice.norms is not None:
                lattice.norms[0].reshape(-1)[place], lattice.norms[1].reshape(-1)[place] = peaks, 1 / sums
        if not scores.max() < np.inf:
            broken = ~(scores < np.inf).all(axis=0)
            lattice.bad[where[broken] // (frames * width)] = True
            scores[:, broken] = -np.inf  # A NaN must not reach the other utterances that share the sweep.
        for target, emission in [(all_scores.T, scores.T)] if width == 1 else zip(all_scores, scores, strict=True):
            target[place] = emission

    pool.for_each_span(
        len(rows), 1 if problem.options.from_log_probs else logits.columns, threads, task, len(all_scores)
    )


def _columns(lattice: Lattice, cells: slice | Indices) -> Indices:
    """The classes [K, n] of these cells' emissions."""
    (_, frames, width), table = lattice.shape, lattice.columns
    if isinstance(cells, slice):  # Whole frames are copied faster than single cells are looked up.
        first, skipped = divmod(cells.start, width)
        whole: Indices = table.take(np.arange(first, ceil_div(cells.stop, width)) // frames, axis=1)
        return whole.reshape(len(table), -1)[:, skipped : skipped + cells.stop - cells.start]
    frame = cells // width
    columns: Indices = table.reshape(len(table), -1).take(cells + (frame // frames - frame) * width, axis=1)
    return columns


def normalisers(logits: Rows, rows: Indices, tokens: int) -> tuple[Floats, Floats]:
    """Return a peak, often 0, and the sum of exp(x - peak) over each row's tokens."""
    peaks, sums = np.zeros(len(rows), logits.real), np.empty(len(rows), logits.real)
    buffer = np.empty((min(len(rows), pool.block_rows(logits.columns)), logits.columns), logits.real)
    ones = np.ones(tokens, logits.real)
    for block in pool.blocks(len(rows), logits.columns):
        exponentials = buffer[: block.stop - block.start]
        logits.exp(logits.read(rows[block]), exponentials)
        np.matmul(exponentials[:, :tokens], ones, out=sums[block])
    if not _SAFE_SUMS[0] < sums.min() <= sums.max() < _SAFE_SUMS[1]:
        unsafe = np.flatnonzero(~((sums > _SAFE_SUMS[0]) & (sums < _SAFE_SUMS[1])))
        for block in pool.blocks(len(unsafe), logits.columns):
            again = unsafe[block]
            peaks[again], sums[again] = shifted_sums(logits.widen(logits.read(rows[again]))[:, :tokens].T)
    return peaks, sums


def shifted_sums(values: Floats) -> tuple[Floats, Floats]:
    """Each column's peak and sum, by way of the maximum. The sum is NaN after NaN or +inf, and 1 for all -inf."""
    peaks = values.max(axis=0, initial=np.finfo(values.dtype).min)
    exponentials = values - peaks
    return peaks, np.maximum(np.exp(exponentials, out=exponentials).sum(axis=0), 1)


def log_softmax(picks: Floats, duration_count: int, peaks: Floats, sums: Floats) -> Floats:
    """Normalise the emissions [K, n] in float64: the tokens as given, and the durations among themselves."""
    scores, tokens = picks.astype(np.float64), len(picks) - duration_count
    _normalise(scores[:tokens], peaks, sums)
    if duration_count:
        _normalise(scores[tokens:], *shifted_sums(picks[tokens:]))
    return scores


def _normalise(scores: Floats, peaks: Floats, sums: Floats) -> None:
    if peaks.any():  # The two are subtracted one after the other: beside a peak of 1e30, the log-sum would vanish.
        scores -= peaks
    scores -= np.log(sums, dtype=np.float64)
    scores.clip(-np.inf, 0, out=scores)  # A rounded sum can fall short of its own largest term.
