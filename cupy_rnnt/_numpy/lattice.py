"""A batch's cells and their emissions."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from cupy_rnnt._core.graph import BLANK, GAP, LABEL
from cupy_rnnt._core.interfaces import HostArray
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._numpy.rows import Floats, Indices


class Lattice:
    """Cells are [B, T, W] whatever the layout of the rows. W is U + 1, and 1 for CTC.

    Attributes
    ----------
    frame_counts, label_counts : [B]
        Each utterance's T and U. Where either is out of range, the utterance is bad and fills its padding.
    bad : [B]
        Whether the loss is NaN.
    columns : [K, B, W]
        The class of each of a cell's K emissions, or -1. CTC's are the blank and then every label.
    scores : [K, B, T, W] float64
        The emissions, without sigma and the delay penalty; -inf outside the live cells.
    norms : [2, B, T, W], or None if no record will need them
        A peak and an inverse sum: a cell's token softmax is exp(x - peak) * inverse_sum.
    gaps : [B, at least U + 1] bool, or None
        The label positions at which a best path may take the arc ``GAP``.
    alpha : [B, T + 1, W], or None
        The best path's score to each node, as the last sweep for maxima left it.
    """

    def __init__(self, problem: Problem, transcripts: Mapping[str, HostArray]) -> None:
        self.problem, self.real = problem, np.dtype(problem.real)
        self.frame_counts = transcripts["logit_lengths"].astype(np.intp)
        self.label_counts = transcripts["target_lengths"].astype(np.intp)
        most = problem.max_targets
        labels = np.full((problem.batch, problem.max_labels + 1), -1, np.intp)
        labels[:, :most] = transcripts["targets"][:, :most]
        self.starts = transcripts["band_starts"].astype(np.intp) if problem.banded else None
        self.gaps = transcripts.get("gaps")
        self.arcs = problem.graph.arcs if self.gaps is None or problem.graph.ctc else (GAP, *problem.graph.arcs)
        self.alpha: Floats | None = None
        self.bad = np.zeros(problem.batch, bool)
        if not problem.options.check:
            self._bound(labels, most)
        labels[np.arange(problem.max_labels + 1) >= self.label_counts[:, None]] = -1

        self.columns = columns_of(problem, labels)
        self.shape = problem.batch, problem.max_frames, self.columns.shape[2]
        keeps_norms = problem.options.save and not problem.options.from_log_probs
        self.norms = np.zeros((2, *self.shape), self.real) if keeps_norms else None

    @functools.cached_property
    def scores(self) -> Floats:
        return np.full((len(self.columns), *self.shape), -np.inf)

    def _bound(self, labels: Indices, most: int) -> None:
        """Mark the utterances that the checks would have refused, and bring their values into range."""
        problem, frames, counts = self.problem, self.frame_counts, self.label_counts
        self.bad |= (frames < 0) | (frames > problem.max_frames) | (counts < 0) | (counts > most)
        frames[self.bad], counts[self.bad] = problem.max_frames, most
        wrong = (labels < 0) | (labels >= problem.tokens)
        wrong |= (labels < problem.blank) & (labels >= problem.blank - problem.graph.big_blanks)
        self.bad |= (wrong & (np.arange(labels.shape[1]) < counts[:, None])).any(axis=1)
        labels[wrong] = 0
        if self.starts is not None:
            wrong = (self.starts < 0) | (self.starts > problem.max_labels)
            self.bad |= (wrong & (np.arange(problem.max_frames) < frames[:, None])).any(axis=1)
            self.starts[wrong] = 0

    def keep_alpha(self, group: slice, alpha: Floats) -> None:
        """A group's alpha is as large as its longest utterance needs. The whole batch's is kept without a copy."""
        problem, (batch, frames, width) = self.problem, alpha.shape
        if batch == problem.batch:
            self.alpha = alpha
            return
        if self.alpha is None:
            self.alpha = np.zeros((problem.batch, self.frame_counts.max() + 1, self.label_counts.max() + 1))
        self.alpha[group, :frames, :width] = alpha

    def reported(self, log_z: Floats) -> Floats:
        """Each log Z as the caller gets it: rounding must not lift a probability above 1."""
        log_z = np.where(self.bad, np.nan, log_z)
        if np.count_nonzero(above := log_z > 0):
            log_z[above & self._is_probability()] = 0
        return log_z

    def _is_probability(self) -> NDArray[np.bool_]:
        """Whether each utterance's paths have weights that sum to no more than 1, but for rounding."""
        problem, options = self.problem, self.problem.options
        labels = self.columns[1:, :, 0].T if problem.graph.ctc else self.columns[LABEL]
        found: NDArray[np.bool_] = (labels != problem.blank).all(axis=1)  # Such a label counts the blank twice.
        found &= options.normalised or not options.from_log_probs
        found &= (self.label_counts == 0) | (not options.delay_penalty)
        return found

    def live(self, positions: Indices | None = None) -> NDArray[np.bool_]:
        """Which cells, or which of these label positions in each frame, lie inside their utterance's lengths."""
        in_time = np.arange(self.shape[1])[:, None] < self.frame_counts[:, None, None]
        positions = np.arange(self.shape[2]) if positions is None else positions
        live: NDArray[np.bool_] = in_time & (positions <= self.label_counts[:, None, None])
        return live

    def live_rows(self) -> tuple[Indices, Indices]:
        """The live rows of the layout, and the flat number of each one's cell."""
        if self.starts is None:
            cells = np.flatnonzero(self.live())
            return (np.arange(len(cells)) if self.problem.packed else cells), cells
        rows = np.flatnonzero(self.live(self.starts[..., None] + np.arange(self.problem.span)))
        return rows, self.cells_of(rows)

    def cells_of(self, rows: Indices) -> Indices:
        """The cells of live rows of a padded or banded layout."""
        return cells_of(self.problem, self.starts, rows)

    def bonus(self, b: Indices, t: Indices, emits_label: bool | NDArray[np.bool_]) -> Floats | None:
        """What sigma and the delay penalty add to arcs that leave frame t. The arguments broadcast together."""
        options = self.problem.options
        if not (options.delay_penalty and np.any(emits_label)):
            return np.array(-options.sigma) if options.sigma else None
        early = (self.frame_counts[b] - 1) / 2 - t
        return np.subtract(options.delay_penalty * early * emits_label, options.sigma)

    def gap_scores(self, b: Indices, t: Indices, u: Indices) -> Floats:
        """The score of the arc ``GAP`` from these nodes. Like any arc, it leaves only live cells."""
        assert self.gaps is not None
        is_open = self.gaps[b, u] & (u <= self.label_counts[b]) & (t < self.frame_counts[b])
        if self.starts is not None:
            is_open &= (u >= self.starts[b, t]) & (u < self.starts[b, t] + self.problem.span)
        return np.where(is_open, -self.problem.options.gap_penalty, -np.inf)


def columns_of(problem: Problem, labels: Indices) -> Indices:
    graph = problem.graph
    if graph.ctc:
        labels[:, -1] = problem.blank
        return np.roll(labels, 1, axis=1).T[..., None].copy()
    columns = np.empty((graph.emissions, *labels.shape), np.intp)
    columns[LABEL] = labels
    columns[BLANK:].T[...] = [
        *range(problem.blank, problem.blank - 1 - graph.big_blanks, -1),
        *range(problem.tokens, problem.classes),
    ]
    return columns


def cells_of(problem: Problem, starts: Indices | None, rows: Indices) -> Indices:
    if starts is None:
        return rows
    frames, offsets = np.divmod(rows, problem.span)
    cells: Indices = frames * problem.width + starts.reshape(-1)[frames] + offsets
    return cells
