"""The fused joiner's ledger: what it knows of each row from one round of scoring to the next, and in backward.

It is one buffer of bytes, in sections. Only the backend that wrote it reads it. It holds no softmax normaliser,
because backward's matmul may round the logits otherwise than forward's did.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.records import negligible
from cupy_rnnt._core.specs import FLOAT_SIZES, ceil_div, least, round_up

# The bits of a live row's mark.
UNSCORED = 1  # Its emissions, if it has any, are the screen's upper bounds.
UNSURE = 2  # It has none, or its full logits might not be finite.
PICKED = 4  # It is unscored, and its occupancy is high enough for the next round to score it.
KEPT = 8  # It is scored, and its logits are kept.
# A row whose occupancy is above min_occupancy matters to backward, and has one of these two.
MATTERS = 16  # It is not kept, so backward makes its logits.
RECALLED = 32  # It is kept, so backward copies them.

LARGEST_LOSS = 1e9  # Beyond it, rounding spoils the occupancies, which then certify nothing.
TILE = 1024  # Rows of one utterance that a GPU counts and lists together.


class Utterance(NamedTuple):
    """What the kernels keep of each utterance, as int32."""

    frame_count: int
    label_count: int
    bad: int  # Whether the loss is NaN.
    is_probability: int  # Whether its paths' weights can sum to no more than 1, but for rounding.


class Choice(NamedTuple):
    """Which of a tile's rows to list, as int64."""

    mark: Any
    start: Any  # The first one's place in the list.


UTTERANCE_BYTES = 4 * len(Utterance._fields)


def tiles_of(problem: Problem) -> int:
    """For each utterance."""
    return ceil_div(problem.max_frames * problem.span, TILE)


def threshold_of(problem: Problem) -> float:
    """A row matters if its occupancy is above this."""
    return negligible(problem.real) if problem.options.min_occupancy < 0 else problem.options.min_occupancy


class Sections(NamedTuple):
    spans: dict[str, slice]
    size: int


def sections_of(problem: Problem) -> Sections:
    """In bytes. The order keeps every section aligned."""
    batch, real = problem.batch, FLOAT_SIZES[problem.real]
    choices = 8 * len(Choice._fields) * batch * tiles_of(problem)
    sizes = {
        "utterances": UTTERANCE_BYTES * batch,
        "choices": choices,
        "recalls": choices * least(problem.kept_bytes, 1),  # The choices for backward's list of recalled rows.
        "weights": real * problem.graph.emissions * problem.rows,  # The probability that a path uses each emission.
        "factor": real,  # What the reduction multiplies each loss by.
        "labels": 4 * batch * problem.width,
        "band_starts": 4 * batch * problem.max_frames if problem.banded else 0,
        "marks": problem.rows,
    }
    spans, total = {}, 0
    for name, size in sizes.items():
        spans[name], total = slice(total, total + size), total + size
    return Sections(spans, round_up(total, 16))
