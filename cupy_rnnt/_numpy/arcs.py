"""A table of arcs, with each arc's score at every node of some utterances, stored level by level."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from cupy_rnnt._core.graph import GAP, Arc, skewed
from cupy_rnnt._numpy import pool
from cupy_rnnt._numpy.lattice import Lattice
from cupy_rnnt._numpy.rows import Floats


class ScoredArc(NamedTuple):
    arc: Arc
    levels: Floats  # [margin + levels, size]: its score at the node that it leaves, and else -inf.
    scores: Floats  # A view of those as [B, T, W].


class Trellis:
    """A group of a lattice's utterances, trimmed to the longest. Their paths end at (frame_counts, ends).

    A level holds all the utterances end to end, which makes the other ends of an arc one contiguous slice. Where
    that slice strays into a neighbour, the arc's score is -inf.
    """

    def __init__(self, lattice: Lattice, group: slice, threads: int) -> None:
        self.graph = graph = lattice.problem.graph
        self.group, self.batch = group, group.stop - group.start
        self.frame_counts, self.ends = lattice.frame_counts[group], lattice.label_counts[group]
        self.max_frames, self.width = int(self.frame_counts.max()), int(self.ends.max()) + 1
        self.layout = skewed(graph, self.max_frames, self.width, self.batch)
        self.size: int = self.batch * self.layout.positions
        arcs = [arc for arc in lattice.arcs if max(arc.dt, 1) <= self.max_frames and arc.du < self.width]
        self.margin = 1 + max((self.hop(arc)[0] for arc in arcs), default=0)  # Levels of -inf before the first.
        tables = np.empty((len(arcs), self.margin + self.layout.levels, self.size))
        self.arcs = [
            ScoredArc(arc, table, self.nodes(table, self.margin * self.size, self.size)[:, :-1])
            for arc, table in zip(arcs, tables, strict=True)
        ]
        fill = functools.partial(self._fill, lattice)
        pool.for_each(self.arcs, threads if tables.size > 4 * pool.BLOCK_ELEMENTS else 1, fill)

    def hop(self, arc: Arc) -> tuple[int, int]:
        """The levels, and the places along a level, that an arc crosses."""
        return divmod(arc.dt * self.layout.t_stride + arc.du * self.layout.u_stride, self.size)

    def nodes(self, table: Floats, start: int, pitch: int) -> Floats:
        """View a table as [B, T + 1, W]. Level 0 begins at its element ``start``, and levels lie ``pitch`` apart."""
        t, u = (stride // self.size * pitch + stride % self.size for stride in self.layout[-2:])
        shape, strides = (self.batch, self.max_frames + 1, self.width), (8 * self.layout.positions, 8 * t, 8 * u)
        return np.ndarray(shape, np.float64, table, 8 * start, strides)

    def at_end(self, alpha: Floats) -> Floats:
        return alpha[np.arange(self.batch), self.frame_counts, self.ends]

    def _fill(self, lattice: Lattice, scored: ScoredArc) -> None:
        arc = scored.arc
        frames, width = self.max_frames + 1 - max(arc.dt, 1), self.width - arc.du
        b, t = np.arange(self.group.start, self.group.stop)[:, None, None], np.arange(frames)[:, None]
        scores = scored.scores[:, :frames, :width]
        scored.levels.fill(-np.inf)
        if arc == GAP:
            scores[...] = lattice.gap_scores(b, t, np.arange(width))
            return
        terms = [lattice.scores[index, self.group, :frames, ahead : ahead + width] for index, ahead in arc.terms]
        # In the source's order; assignment would run its inner loop over the batch.
        join: np.ufunc = np.add if terms[1:] else np.positive
        join(*terms, out=scores, order="C")
        if (bonus := lattice.bonus(b, t, arc.du > 0)) is not None:
            np.add(scores, bonus, out=scores, order="C")
        if arc.dt and not (arc.may_end or lattice.problem.open_end):
            # Nothing leaves frame T, so only the entry to the end node needs closing.
            b = np.flatnonzero((self.frame_counts >= arc.dt) & (self.ends >= arc.du))
            scores[b, self.frame_counts[b] - arc.dt, self.ends[b] - arc.du] = -np.inf
