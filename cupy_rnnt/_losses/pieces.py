"""The search in pieces: which parts of one utterance to align, and the path that they make together.

A *piece* is the part of a lattice between two nodes, called *cuts*. The first pass cuts at a rough path. Each later
pass aligns a piece round every cut that is in doubt, from one node of the present path to another. So there is always
one valid path, whose score never falls. A cut is in doubt if it was only guessed, or the path has just moved beside it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from cupy_rnnt._core.graph import Graph
from cupy_rnnt._core.interfaces import HostArray

_MOST_PASSES = 16
_LONGEST_REACH = 512  # Frames on each side of a cut, unless half a piece is more.
_SPARE_CELLS = 1 << 22  # The passes after the second may align as many cells as those two did, and these.
_LEAST_GAIN = 1e-3  # A piece whose score rose by less has only been rounded otherwise.


class Piece(NamedTuple):
    """From the node (start, first) to the node (stop, last)."""

    path: Path
    start: int
    stop: int
    first: int
    last: int

    @property
    def frame_count(self) -> int:
        return self.stop - self.start

    @property
    def label_count(self) -> int:
        return self.last - self.first

    @property
    def is_inner(self) -> bool:
        return self.stop < self.path.frame_count

    @property
    def score(self) -> float:
        path = self.path
        return float(path.blank_arcs[self.start : self.stop].sum() + path.label_arcs[self.first : self.last].sum())


class Path:
    """One utterance's path so far, with the fields of ``piece_results``. Frame T stands for the end node."""

    def __init__(self, utterance: int, frame_count: int, label_count: int, delay_penalty: float) -> None:
        self.utterance, self.frame_count, self.label_count = utterance, frame_count, label_count
        self.delay_penalty = delay_penalty
        self.entries, self.is_cut = np.full(frame_count + 1, -1), np.zeros(frame_count + 1, bool)
        self.blank_arcs, self.label_arcs = np.zeros(frame_count + 1), np.zeros(label_count)
        self.entries[0], self.entries[-1] = 0, label_count
        self.frames, self.durations = np.full(label_count, -1), np.full(label_count, -1)
        self.label_scores = np.zeros(label_count)

    @property
    def score(self) -> float:
        return float(self.blank_arcs.sum() + self.label_arcs.sum())

    def cuts_at(self, frames: HostArray) -> HostArray:
        """For each of these frames, the first from it on that the path enters."""
        entered = np.flatnonzero(self.entries >= 0)
        return entered[np.searchsorted(entered, frames.clip(0, self.frame_count))]

    def piece(self, start: int, stop: int) -> Piece:
        first = int(self.entries[start]) if start else 0
        return Piece(self, int(start), int(stop), first, int(self.entries[stop]))

    def take(self, piece: Piece, found: Mapping[str, HostArray]) -> None:
        """Make a piece's best path a part of this one. A piece that has none leaves only its score."""
        frames, labels = slice(piece.start, piece.stop), slice(piece.first, piece.last)
        self.blank_arcs[frames] = found["blank_arcs"][: piece.frame_count]
        # The piece measured each label's delay from its own middle.
        to_middle = (self.frame_count - piece.start - piece.stop) / 2
        self.label_arcs[labels] = found["label_arcs"][: piece.label_count] + self.delay_penalty * to_middle
        if not np.isfinite(found["scores"]):
            self.blank_arcs[piece.start] = found["scores"]
            return
        inside, entries = slice(piece.start + 1, piece.stop), found["entries"][1 : piece.frame_count]
        self.entries[inside] = np.where(entries < 0, -1, piece.first + entries)
        self.is_cut[inside], self.is_cut[[piece.start, piece.stop]] = False, True
        self.frames[labels] = piece.start + found["frames"][: piece.label_count]
        self.durations[labels] = found["durations"][: piece.label_count]
        self.label_scores[labels] = found["label_scores"][: piece.label_count]

    def cut_pauses(self) -> list[Piece]:
        """The runs of blanks, each from one label to the next, that have a cut inside them."""
        starts, stops = np.append(0, self.frames + self.durations), np.append(self.frames, self.frame_count)
        cuts = np.flatnonzero(self.is_cut)
        is_cut = np.searchsorted(cuts, starts, "right") < np.searchsorted(cuts, stops)
        return [Piece(self, int(starts[u]), int(stops[u]), u, u) for u in np.flatnonzero(is_cut).tolist()]


class Pace(NamedTuple):
    """What a topology asks of the frames of a path."""

    label: int  # The fewest that a label takes.
    tail: int  # The fewest after the last label.
    unit: int  # Every arc takes a multiple of this.
    longest_blank: int

    @classmethod
    def of(cls, graph: Graph) -> Pace:
        labels, blanks = ([arc for arc in graph.arcs if arc.du == du] for du in (1, 0))
        may_end = any(arc.dt and arc.may_end for arc in labels)
        tail = 0 if may_end else min((arc.dt for arc in blanks), default=1)
        unit = math.gcd(*[arc.dt for arc in graph.arcs]) or 1
        return cls(min(arc.dt for arc in labels), tail, unit, max((arc.dt for arc in blanks), default=0))

    def rules_out(self, path: Path, has_gaps: bool) -> bool:
        tail, unit = (min(self.tail, 1), 1) if has_gaps else (self.tail, self.unit)
        return path.label_count * self.label + tail > path.frame_count or path.frame_count % unit > 0


def sketch(path: Path, rough: HostArray, pace: Pace) -> None:
    """Give a new path the nodes of the rough one, whose labels' frames are first spread out to suit the topology."""
    label, tail, unit = pace.label, pace.tail, pace.unit
    least = label * np.arange(path.label_count)
    room = max(path.frame_count - tail - label * path.label_count, 0)
    spare = (rough - least).clip(0, room)  # The frames that pass without a label, which can only grow.
    spare = (np.maximum.accumulate(spare) + np.minimum.accumulate(spare[::-1])[::-1]) // 2
    starts, t = least + spare // unit * unit, np.arange(1, path.frame_count)
    begun, ended = np.searchsorted(starts, t), np.searchsorted(starts + max(label, 1), t, "right")
    path.entries[1:-1] = np.where((begun == ended) & (t % unit == 0), begun, -1)


def search(path: Path, piece_frames: int, pace: Pace, is_hopeless: bool) -> Iterator[list[Piece]]:
    """Yield the pieces of each pass. The caller aligns them, and gives the results to the path, before the next."""
    cuts = np.unique(path.cuts_at(np.arange(piece_frames, path.frame_count, piece_frames)))
    cuts = cuts[cuts < path.frame_count]
    pieces, dropped = _between(path, cuts), 1
    yield pieces
    # Where a piece has no path, its cuts were wrong. In the end that is the whole utterance, which then has none.
    while path.score == -np.inf and len(cuts) and not is_hopeless:
        keep = np.ones(len(cuts), bool)
        for number in (number for number, piece in enumerate(pieces) if piece.score == -np.inf):
            keep[max(number - dropped, 0) : number + dropped] = False
        cuts, dropped, aligned = cuts[keep], 2 * dropped, set(pieces)
        pieces = _between(path, cuts)
        yield [piece for piece in pieces if piece not in aligned]
    yield from _mend(path, cuts, max(piece_frames // 2, 1), budget=2 * _cells(pieces) + _SPARE_CELLS)
    # So that the labels' frames and durations fix the score: it is that of the best blanks between them.
    if pace.longest_blank > 1 and np.isfinite(path.score) and (pauses := path.cut_pauses()):
        yield pauses


def _mend(path: Path, doubtful: HostArray, half: int, budget: int) -> Iterator[list[Piece]]:
    for number in range(_MOST_PASSES - 1):
        if not (len(doubtful) and np.isfinite(path.score)):
            return
        reach = min(half << number // 2, max(half, _LONGEST_REACH))
        pieces = _round(path, doubtful, reach)
        budget -= _cells(pieces) if number else 0
        if budget < 0:
            return
        entries, scores = path.entries.copy(), [piece.score for piece in pieces]
        yield pieces
        moved, margin = path.entries != entries, reach // 2 + 1
        risen = [piece for piece, score in zip(pieces, scores, strict=True) if piece.score > score + _LEAST_GAIN]
        ends = {cut for piece in risen for cut in (piece.start, piece.stop)} - {0, path.frame_count}
        doubtful = np.array([cut for cut in sorted(ends) if moved[max(cut - margin, 0) : cut + margin + 1].any()], int)


def _between(path: Path, cuts: HostArray) -> list[Piece]:
    return [path.piece(*ends) for ends in itertools.pairwise([0, *cuts, path.frame_count])]


def _round(path: Path, cuts: HostArray, reach: int) -> list[Piece]:
    """Pieces that reach this far beyond the cuts, or half way to the next. Cuts that lie close together share one."""
    groups = np.split(cuts, np.flatnonzero(np.diff(cuts // (2 * reach))) + 1)
    firsts, lasts = (np.array([group[end] for group in groups]) for end in (0, -1))
    starts, stops, half_way = firsts - reach, lasts + reach, (lasts[:-1] + firsts[1:]) // 2
    starts[1:], stops[:-1] = np.maximum(starts[1:], half_way), np.minimum(stops[:-1], half_way)
    ends = zip(path.cuts_at(starts), path.cuts_at(stops), strict=True)
    return [path.piece(start, stop) for start, stop in ends if start < stop]


def _cells(pieces: list[Piece]) -> int:
    return sum(piece.frame_count * (piece.label_count + 1) for piece in pieces)
