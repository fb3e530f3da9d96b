"""The fused joiner's ledger: what it knows of each row from one round of scoring to the next, and in backward.

It is one buffer of bytes, in sections. Only the backend that wrote it reads it. It holds no softmax normaliser,
because backward's matmul may round the logits otherwise than forward's did.
"""

from __future__ import annotations

from typing import NamedTuple

from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.records import negligible
from cupy_rnnt._core.specs import FLOAT_SIZES

# The bits of a live row's mark.
UNSCORED = 1  # Its emissions, if it has any, are the screen's upper bounds.
UNSURE = 2  # It has none, or its full logits might not be finite.
PICKED = 4  # It is unscored, and its occupancy is above PICK_ABOVE.
MATTERS = 8  # Backward needs it.

PICK_ABOVE = 1e-12
LARGEST_LOSS = 1e9  # Beyond it, rounding spoils the occupancies, which then certify nothing.
TILE = 1024  # Rows of one utterance that are counted together.


class Tally(NamedTuple):
    """The order of the sums that a survey gives for each tile. The first three count marks."""

    unscored: int = 0
    picked: int = 1
    matters: int = 2
    doubt: int = 3  # The occupancy of the unscored rows; infinite if it cannot be trusted.


TALLY = Tally()


def tiles_of(problem: Problem) -> int:
    """For each utterance."""
    return (problem.max_frames * problem.span + TILE - 1) // TILE


def threshold_of(problem: Problem) -> float:
    """Backward leaves out the rows whose occupancy is at most this."""
    return negligible(problem.real) if problem.options.min_occupancy < 0 else problem.options.min_occupancy


def sections_of(problem: Problem) -> tuple[dict[str, slice], int]:
    """Return each section's bytes, and the size of the whole. The order keeps every section aligned."""
    batch, real = problem.batch, FLOAT_SIZES[problem.real]
    sizes = {
        "utterances": 16 * batch,
        "choices": 16 * batch * tiles_of(problem),  # A mark to list, and the place in the list: two int64.
        "weights": real * problem.graph.emissions * problem.rows,  # The probability that a path uses each emission.
        "factor": real,  # What the reduction multiplies each loss by.
        "labels": 4 * batch * problem.width,
        "band_starts": 4 * batch * problem.max_frames if problem.banded else 0,
        "marks": problem.rows,
    }
    sections, total = {}, 0
    for name, size in sizes.items():
        sections[name], total = slice(total, total + size), total + size
    return sections, (total + 15) // 16 * 16
