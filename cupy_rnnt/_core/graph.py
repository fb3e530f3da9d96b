"""Topologies, each a table of arcs over the nodes (t, u), and the storage of those nodes by level."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

# A row's emissions, in order: the next label, the blank, any big blanks, any durations.
LABEL = 0
BLANK = 1


class Arc(NamedTuple):
    """A step from node (t, u) to (t + dt, u + du).

    Its score is the sum of its ``terms``: each (emission, ahead) is that emission of the cell (t, u + ahead).
    """

    dt: int
    du: int
    terms: tuple[tuple[int, int], ...]
    may_end: bool = True  # Whether it may enter frame T.


# A frame passes in a gap of the transcript, at a fixed cost. A transducer's best path has this arc before all others.
# In CTC's table every blank takes one frame, so there a gap is a floor under the blank's score.
GAP = Arc(1, 0, ())


@dataclass(frozen=True, eq=False)
class Graph:
    """A table of arcs. Where best paths tie, the backtrace takes the arc that is listed first."""

    arcs: tuple[Arc, ...]
    big_blanks: int = 0
    duration_count: int = 0  # Classes after the tokens, under a softmax of their own.
    ctc: bool = False

    @functools.cached_property
    def emissions(self) -> int:
        """The number of scores that a node holds."""
        return 3 if self.ctc else 2 + self.big_blanks + self.duration_count

    @functools.cached_property
    def token_emissions(self) -> int:
        return self.emissions - self.duration_count

    @functools.cached_property
    def skew(self) -> int:
        """Return 0 or 1, so that with level = t + skew * u, every arc leads to a later level."""
        return int(any(arc.dt == 0 for arc in self.arcs))

    @functools.cached_property
    def reach(self) -> int:
        """The most levels that one arc crosses."""
        return max(arc.dt + self.skew * arc.du for arc in self.arcs)


class Skewed(NamedTuple):
    """Storage in which a level is contiguous: node (t, u) lies at ``t * t_stride + u * u_stride``."""

    levels: int
    positions: int
    t_stride: int
    u_stride: int


def skewed(graph: Graph, max_frames: int, width: int, lanes: int = 1) -> Skewed:
    """Lay out (max_frames + 1) x width nodes, with ``lanes`` lattices side by side in each level.

    A level is indexed by the shorter axis, so the storage is at most twice the number of nodes.
    """
    levels = max_frames + 1 + graph.skew * (width - 1)
    if graph.skew and max_frames + 1 < width:
        pitch = lanes * (max_frames + 1)
        return Skewed(levels, max_frames + 1, pitch + 1, pitch)
    pitch = lanes * width
    return Skewed(levels, width, pitch, graph.skew * pitch + 1)


_BLANK_ARC = Arc(1, 0, ((BLANK, 0),))
_LABEL_ARC = Arc(0, 1, ((LABEL, 0),))
_FIXED = {
    "regular": Graph((_BLANK_ARC, _LABEL_ARC)),
    "modified": Graph((_BLANK_ARC, Arc(1, 1, ((LABEL, 0),)))),
    "constrained": Graph((_BLANK_ARC, Arc(1, 1, ((LABEL, 0), (BLANK, 1))))),
    "one_symbol": Graph((_BLANK_ARC, Arc(1, 1, ((LABEL, 0),), may_end=False))),
    # CTC's node 2u has finished u labels, and node 2u + 1 is inside the next. Emission k scores the step of
    # k nodes: (blank, label, label) from an even node and (label, label, nothing) from an odd one. Before
    # a repeated label the step of 2 is forbidden, and the odd node is left by a blank.
    "ctc": Graph(tuple(Arc(1, step, ((step, 0),)) for step in range(3)), ctc=True),
}


@functools.cache
def graph_of(topology: str, durations: tuple[int, ...]) -> Graph:
    by_length = sorted((duration, index) for index, duration in enumerate(durations))
    if topology == "tdt":
        blanks = [Arc(d, 0, ((BLANK, 0), (2 + i, 0))) for d, i in by_length if d > 0]
        labels = [Arc(d, 1, ((LABEL, 0), (2 + i, 0)), may_end=False) for d, i in by_length]
        return Graph((*blanks, *labels), duration_count=len(durations))
    if topology == "multiblank":
        blanks = [Arc(d, 0, ((2 + i, 0),)) for d, i in by_length]
        return Graph((_BLANK_ARC, *blanks, _LABEL_ARC), big_blanks=len(durations))
    return _FIXED[topology]
