"""CTC's best paths, by stretches, without a lattice. ``_core/paths.py`` has the method.

The sweep does not run over the 2U + 1 nodes of the table of arcs, but over a *chain* of positions that gives the same
values in a third of the time. A position has two nodes: one waits before its label, and one is inside it. Between two
equal labels stands a further position whose label is the blank, so that no step needs a special case.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cupy_rnnt._core.paths import stretch_of, tie_tolerance
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.specs import ceil_div
from cupy_rnnt._numpy import pool
from cupy_rnnt._numpy.backtrace import start_results
from cupy_rnnt._numpy.lattice import Lattice
from cupy_rnnt._numpy.rows import Floats, Indices, Rows
from cupy_rnnt._numpy.score import log_softmax, normalisers

# Short utterances are swept together and in one stretch, to share NumPy's calls, up to this many nodes.
_GROUP_NODES = 1 << 20

_WAITING, _INSIDE = 0, 1  # A position's nodes.
_FORBIDDEN = -1  # In place of a class, and so the last column of a table of scores.


def needed_bytes(problem: Problem) -> int:
    """The kept levels, and one stretch."""
    frames, width = problem.max_frames, problem.width
    stretch = min(stretch_of(frames, width), frames)
    return 8 * (ceil_div(frames, max(stretch, 1)) * width + stretch * min(2 * stretch, width))


def write(lattice: Lattice, logits: Rows, results: Mapping[str, Floats], threads: int) -> None:
    """The results of ``path_results``."""
    log_probs, problem = _LogProbs(lattice, logits, threads), lattice.problem
    best = np.empty(problem.batch)
    nodes = np.zeros((problem.batch, problem.max_frames + 1), np.intp)  # Where each path stands before each frame.
    for group in _groups(lattice):
        best[group] = _align(_Chain(log_probs, group), nodes[group])
    found = start_results(lattice, best, results)
    _write_runs(log_probs, found, nodes[found], results)


def _groups(lattice: Lattice) -> Iterator[slice]:
    batch = lattice.problem.batch
    nodes = (lattice.frame_counts.max(initial=0) + 1) * (2 * lattice.label_counts.max(initial=0) + 1)
    step = max(_GROUP_NODES // int(nodes), 1)
    return (slice(start, min(start + step, batch)) for start in range(0, batch, step))


class _LogProbs:
    """Any class's score in any frame. Only the normalisers are stored. It marks the utterances that are bad."""

    def __init__(self, lattice: Lattice, logits: Rows, threads: int) -> None:
        self.lattice, self.logits, problem = lattice, logits, lattice.problem
        self.peaks, self.sums = np.zeros(problem.rows, logits.real), np.ones(problem.rows, logits.real)
        if problem.options.from_log_probs:
            lattice.bad |= np.array([self._is_spoilt(b) for b in range(problem.batch)], bool)
            return
        live, _ = lattice.live_rows()

        def normalise(span: slice) -> None:
            self.peaks[live[span]], self.sums[live[span]] = normalisers(logits, live[span], problem.tokens)

        pool.for_each_span(len(live), logits.columns, threads, normalise)
        lattice.bad |= np.isnan(self.sums).reshape(problem.batch, problem.max_frames).any(axis=1)

    def _is_spoilt(self, b: int) -> bool:
        """Whether any score that an arc uses is NaN or +inf."""
        classes = np.unique(self.lattice.columns[: self.lattice.label_counts[b] + 1, b])
        frames = np.arange(self.lattice.frame_counts[b])[:, None]
        blocks = pool.blocks(len(frames), len(classes))
        return not all(self.at(b, frames[block], classes).max() < np.inf for block in blocks)

    def at(self, b: int | Indices, t: Indices, classes: Indices) -> Floats:
        """In float64, for indices that broadcast together."""
        rows = b * self.lattice.problem.max_frames + t
        picks = self.logits.pick(rows, classes)
        if self.lattice.problem.options.from_log_probs:
            return picks.astype(np.float64)
        return log_softmax(picks, 0, self.peaks[rows], self.sums[rows])


class _Scores(NamedTuple):
    """For some frames, and a window of a chain's positions."""

    table: Floats  # [frames, columns]
    columns: Indices  # [2, positions, B]: what each node scores if the path stays in it.


class _Chain:
    """A group of utterances. A level of alpha is [2, positions, B].

    Attributes
    ----------
    positions : [B, U + 1]
        The position of each label, and from the last one on, the position where the utterance ends.
    classes : [2, positions, B]
        The class that each node scores. In a gap, the blank is called ``gap``.
    """

    def __init__(self, log_probs: _LogProbs, group: slice) -> None:
        self.log_probs, self.group, lattice = log_probs, group, log_probs.lattice
        self.frame_counts, self.label_counts = lattice.frame_counts[group], lattice.label_counts[group]
        self.batch, self.gap, count = len(self.frame_counts), lattice.problem.classes, self.label_counts.max()
        self.emitted = lattice.columns[: count + 1, group, 0]  # The blank, and then the labels.

        b, u = np.nonzero(np.arange(count + 1) <= self.label_counts[:, None])
        labels = np.where(u < self.label_counts[b], self.emitted[np.minimum(u + 1, count), b], _FORBIDDEN)
        repeats = (u > 0) & (labels == self.emitted[u, b])
        steps = np.zeros((self.batch, count + 1), np.intp)
        steps[b, u] = (u > 0).astype(np.intp) + repeats
        self.positions = steps.cumsum(axis=1)

        blanks = np.full(len(b), lattice.problem.blank)
        if lattice.gaps is not None:
            blanks[lattice.gaps[group][b, u]] = self.gap
        places = self.positions[b, u]
        self.classes = np.full((2, places.max() + 1, self.batch), _FORBIDDEN)
        self.classes[_WAITING, places, b], self.classes[_INSIDE, places, b] = blanks, labels
        self.classes[:, places[repeats] - 1, b[repeats]] = blanks[repeats]

    def scores(self, frames: range, window: slice) -> _Scores:
        """Return the frames' scores, with a column for each class that each utterance has in the window."""
        classes, lattice = self.classes[:, window], self.log_probs.lattice
        allowed, columns = classes != _FORBIDDEN, np.full(classes.shape, _FORBIDDEN)
        keys = classes + (self.gap + 1) * np.arange(self.batch)
        distinct, columns[allowed] = np.unique(keys[allowed], return_inverse=True)
        lanes, wanted = np.divmod(distinct, self.gap + 1)
        in_gap = wanted == self.gap
        wanted[in_gap] = lattice.problem.blank
        b, t = self.group.start + (lanes if self.batch > 1 else 0), np.arange(frames.start, frames.stop)[:, None]

        table = np.empty((len(frames), len(distinct) + 1))
        for block in pool.blocks(len(frames), len(distinct)):
            table[block, :-1] = self.log_probs.at(b, t[block], wanted)
        gaps = np.flatnonzero(in_gap)
        table[:, gaps] = np.maximum(table[:, gaps], -lattice.problem.options.gap_penalty)
        table[:, _FORBIDDEN] = -np.inf
        return _Scores(table, columns)


def _align(chain: _Chain, nodes: Indices) -> Floats:
    """Return each utterance's best score, and write the nodes [B, T + 1] of its path."""
    length, positions = int(chain.frame_counts.max()), chain.classes.shape[1]
    step = stretch_of(length, 2 * positions) if chain.batch == 1 else max(length, 1)
    stretches = [range(start, min(start + step, length)) for start in range(0, max(length, 1), step)]

    kept = [np.full(chain.classes.shape, -np.inf)]
    kept[0][_WAITING, 0] = 0
    for frames in stretches[:-1]:
        # A path passes one position in a frame at most, so no other can be reached, and then reach the end.
        window = slice(max(positions - 2 - (length - frames.start), 0), frames.stop + 1)
        kept.append(kept[-1].copy())
        level = kept[-1][:, window]
        _sweep(chain.scores(frames, window), as_strided(level, (len(frames) + 1, *level.shape), (0, *level.strides)))

    lanes, best = np.arange(chain.batch), np.empty(chain.batch)
    nodes[lanes, chain.frame_counts] = 2 * chain.label_counts
    walker = _Walker(chain)
    for frames in reversed(stretches):
        stops = np.minimum(chain.frame_counts, frames.stop)
        reached = chain.positions[lanes, nodes[lanes, stops] // 2]
        window = slice(max(reached.min() - len(frames) - 2, 0), reached.max() + 1)
        scores = chain.scores(frames, window)
        alpha = np.empty((len(frames) + 1, *scores.columns.shape))
        alpha[0] = kept.pop()[:, window]
        _sweep(scores, alpha)
        if frames.stop == length:
            best[:] = alpha[stops - frames.start, _WAITING, reached - window.start, lanes]
        if not (going := np.isfinite(best) & ~chain.log_probs.lattice.bad[chain.group]).any():
            break
        for b in np.flatnonzero(going).tolist():
            walker.walk(b, scores, alpha, window, nodes[b, frames.start : stops[b] + 1])
    return best


def _sweep(scores: _Scores, alpha: Floats) -> None:
    """Fill alpha [frames + 1, 2, positions, B] from its first level. All its levels may be one piece of memory."""
    levels, _, positions, batch = alpha.shape
    waiting, inside = (alpha[:, side].reshape(levels, positions * batch) for side in (_WAITING, _INSIDE))
    blanks, labels = scores.columns.reshape(2, -1)
    if (blanks == blanks[:1]).all():
        blanks = blanks[:1]  # One number is added to them all.
    blank_scores, label_scores = np.empty(len(blanks)), np.empty(len(labels))
    add, maximum, waited, entered = np.add, np.maximum, waiting[0], inside[0]
    by_level = zip(scores.table, waiting[1:], inside[1:], waiting[1:, batch:], inside[1:, :-batch], strict=True)
    for frame, waits, enters, after_labels, before_them in by_level:
        maximum(waited, entered, out=enters)
        add(enters, frame.take(labels, None, label_scores, "wrap"), enters)
        add(waited, frame.take(blanks, None, blank_scores, "wrap"), waits)
        maximum(after_labels, before_them, out=after_labels)  # A label's run may end with this frame.
        waited, entered = waits, enters


class _Walker:
    """Walks back by the table of arcs, and finds each node's alpha and each arc's score in the chain."""

    def __init__(self, chain: _Chain) -> None:
        self.chain, problem = chain, chain.log_probs.lattice.problem
        self.tolerance, self.steps = tie_tolerance(problem.real), [arc.du for arc in problem.graph.arcs]
        self.emissions = np.stack([_emissions(chain.emitted, step) for step in self.steps], axis=1)

    def walk(self, b: int, scores: _Scores, alpha: Floats, window: slice, path: Indices) -> None:
        """Fill utterance b's nodes in a stretch, from the last. Take the first arc that ties for the best."""
        first = max(path[-1] - 2 * len(path), 0)
        nodes = np.arange(first, path[-1] + 1)

        def places(u: Indices) -> Indices:
            """In the window. The walk does not come to a node that lies outside it."""
            positions: Indices = self.chain.positions[b].take(u, mode="clip") - window.start
            return positions.clip(0, alpha.shape[2] - 1, out=positions)

        own = np.ravel_multi_index((nodes % 2, places(nodes // 2), b), alpha.shape[1:]).tolist()
        emitted = self.emissions[b][:, nodes]
        blanks = scores.columns[_WAITING, places((nodes + 1) // 2), b]
        labels = scores.columns[_INSIDE, places(nodes // 2), b]
        columns = np.where(emitted < 0, _FORBIDDEN, np.where(emitted == 0, blanks, labels))
        arcs = list(zip(self.steps, columns.tolist(), strict=True))

        alpha_at, score_at = alpha.reshape(len(alpha), -1).item, scores.table.item
        node, walked = len(nodes) - 1, []
        for t in reversed(range(len(path) - 1)):
            floor = alpha_at(t + 1, own[node]) - self.tolerance
            for step, column in arcs:
                source = node - step
                if source >= 0 and alpha_at(t, own[source]) + score_at(t, column[source]) >= floor:
                    node = source
                    break
            walked.append(first + node)
        path[:-1] = walked[::-1]


def _write_runs(log_probs: _LogProbs, found: Indices, nodes: Indices, results: Mapping[str, Floats]) -> None:
    """From the nodes [len(found), T + 1] of these utterances' paths, write each label's run and its mean score."""
    lattice = log_probs.lattice
    row, t = np.nonzero(np.arange(nodes.shape[1] - 1) < lattice.frame_counts[found, None])
    b, source, step = found[row], nodes[row, t], nodes[row, t + 1] - nodes[row, t]
    emitted = np.stack([_emissions(lattice.columns[..., 0], arc.du) for arc in lattice.arcs])[step, b, source]
    b, t, u = (index[emitted > 0] for index in (b, t, emitted - 1))
    if not len(u):
        return
    starts = np.flatnonzero(np.diff(u, prepend=-1) | np.diff(b, prepend=-1))
    label, lengths = (b[starts], u[starts]), np.diff(starts, append=len(u))
    results["frames"][label], results["durations"][label] = t[starts], lengths
    results["label_scores"][label] = np.add.reduceat(log_probs.at(b, t, lattice.columns[u + 1, b, 0]), starts) / lengths


def _emissions(columns: Indices, step: int) -> Indices:
    """Return [B, 2U + 1]: which of the emissions [U + 1, B] a step from each node scores, or -1. See graph.py."""
    count, batch = columns.shape
    emitted = np.tile(np.arange(2 * count - 1) // 2 + 1, (batch, 1))
    b, u = np.nonzero((columns[1:-1] == columns[2:]).T)  # The labels that the next one repeats.
    emitted[:, -1] = -1
    if step == 0:
        emitted[:, 0::2] = 0
    elif step == 1:
        emitted[b, 2 * u + 1] = 0
    else:
        emitted[:, 1::2] = emitted[b, 2 * u] = -1
    return emitted
