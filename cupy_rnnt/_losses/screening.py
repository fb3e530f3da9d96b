"""Which rows of the fused joiner to score in full, and when the rest provably do not matter.

docs/mathematics.md has the proof. Each utterance is decided on its own.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cupy_rnnt._core.interfaces import HostArray
from cupy_rnnt._core.ledger import PICKED, TALLY, UNSCORED
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.records import negligible

LOSS_DOUBT = 1e-6  # The share of the paths' total that may rest on bounds.
PATH_DOUBT = 1e-3  # For a best path: the rows that rest on bounds must be far from tying with it.

# The screen picks about ten label positions in each frame, and costs about as much as 50 classes.
FEWEST_TOKENS, FEWEST_POSITIONS, FEWEST_FRAMES = 128, 24, 32


def can_pay(problem: Problem) -> bool:
    if problem.tokens < FEWEST_TOKENS:
        return False
    return problem.options.from_log_probs or (problem.span >= FEWEST_POSITIONS and problem.max_frames >= FEWEST_FRAMES)


def suits_loss(problem: Problem) -> bool:
    """Not if the caller asks for more digits than the screen proves."""
    exacting = problem.real == "float64" or 0 <= problem.options.min_occupancy < negligible("float32")
    return not exacting and can_pay(problem)


def settle(
    problem: Problem, tally: HostArray, most_doubt: float, score: Callable[[HostArray, HostArray], HostArray]
) -> HostArray:
    """Call ``score`` until every utterance is certified, and return the last tally [B, tiles, 4].

    ``score`` takes the mark that chooses rows in each utterance and their number in each tile, and surveys again.
    """
    rounds = min(max(problem.tokens // 128, 4), 32)  # More classes make a sweep cheaper beside scoring everything.
    live = tally[..., TALLY.unscored].sum(axis=1)
    for rounds_left in range(rounds, -2, -1):  # The round at 0 scores all the rest.
        sums = tally.sum(axis=1).T
        open_ = ~(sums[TALLY.doubt] <= most_doubt)
        if not open_.any():
            return tally
        picked, scored = sums[TALLY.picked], live - sums[TALLY.unscored]
        few = np.isfinite(sums[TALLY.doubt]) & (picked > 0) & (3 * (scored + picked) <= live) & (rounds_left > 0)
        counts = np.where(few[:, None], tally[..., TALLY.picked], tally[..., TALLY.unscored])
        tally = score(np.where(few, PICKED, UNSCORED) * open_, counts * open_[:, None])
    raise RuntimeError(
        "cupy_rnnt scored every cell, but some count as unscored. Run python -m cupy_rnnt on this device."
    )
