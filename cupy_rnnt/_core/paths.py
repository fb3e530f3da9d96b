"""What both backends know of best paths.

Where the arcs' scores depend on the frame alone, as CTC's do, no lattice is stored. One sweep keeps the first level of
each *stretch* of levels. The walk back then sweeps each stretch again, but only over the few nodes that can reach the
node where it stands.
"""

from __future__ import annotations

from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.specs import Spec, Specs

SHORTEST_STRETCH = 256

# On a rough path no label scores less than this, so that text which was never spoken cannot pull the rest astray.
ROUGH_FLOOR = -8.0


def stretch_of(levels: int, width: int) -> int:
    """The levels in a stretch. With this many, the kept levels and the one stretch take the least memory together."""
    return max(SHORTEST_STRETCH, round(float((levels * width / 4) ** (1 / 3))))


def tie_tolerance(real: str) -> float:
    """Paths whose scores are this close tie, so that a backend's rounding does not choose between them."""
    return 1e-10 if real == "float64" else 1e-5


def path_results(problem: Problem) -> Specs:
    """The fields of an ``Alignment``."""
    like_targets = problem.batch, problem.target_columns
    return {
        "frames": Spec(like_targets, "int64"),
        "scores": Spec((problem.batch,), problem.real),
        "durations": Spec(like_targets, "int64"),
        "label_scores": Spec(like_targets, problem.real),
    }


def piece_results(problem: Problem) -> Specs:
    """Those, and what it takes to cut a path and to join it to others.

    ``entries`` is the label position at which the path enters each frame, or -1 if it skips the frame. The path's score
    is the sum of ``label_arcs``, for each label's arc, and ``blank_arcs``, for any other arc that leaves each frame.
    """
    by_frame = problem.batch, problem.max_frames
    return {
        **path_results(problem),
        "entries": Spec(by_frame, "int64"),
        "label_arcs": Spec((problem.batch, problem.target_columns), "float64"),
        "blank_arcs": Spec(by_frame, "float64"),
    }
