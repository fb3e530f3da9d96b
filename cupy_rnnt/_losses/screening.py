"""The fused joiner's forward pass: which rows to score in full, and when the rest provably do not matter.

docs/joiner.md has the steps, and docs/mathematics.md the proof. Each utterance is decided on its own. What the steps do
to the rows is in a backend's ledger.py.
"""

from __future__ import annotations

import itertools

import numpy as np

from cupy_rnnt._core.interfaces import Array, Counts, HostArray, Lattice, Ledger, Selection
from cupy_rnnt._core.ledger import PICKED, UNSCORED
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.records import negligible
from cupy_rnnt._losses.chunks import JointModel

# An utterance is certified once its unscored rows hold no more occupancy than this.
LOSS_TOLERANCE = 1e-6
PATH_TOLERANCE = 1e-3  # For a best path, it is enough that they are far from tying with it.

# The screen picks about ten label positions in each frame, and costs about as much as 50 classes.
FEWEST_TOKENS, FEWEST_POSITIONS, FEWEST_FRAMES = 128, 24, 32

_MOST_PICKED = 1 / 3  # Of an utterance's rows. Past that, further rounds would save little.
_NONE = 0  # A mark that no row has.


def can_pay(problem: Problem) -> bool:
    if problem.tokens < FEWEST_TOKENS:
        return False
    return problem.options.from_log_probs or (problem.span >= FEWEST_POSITIONS and problem.max_frames >= FEWEST_FRAMES)


def suits_loss(problem: Problem) -> bool:
    """Return whether to screen a loss: the screen must pay, and prove as many digits as the caller asks for."""
    exacting = problem.real == "float64" or 0 <= problem.options.min_occupancy < negligible("float32")
    return not exacting and can_pay(problem)


def score_everything(model: JointModel[Array, Lattice], ledger: Ledger[Array, Lattice]) -> None:
    _score(model, ledger, ledger.take_live())


def score_until_certified(
    model: JointModel[Array, Lattice], ledger: Ledger[Array, Lattice], tolerance: float, best: bool = False
) -> Counts:
    """Screen the rows, and score them in rounds. Return the counts of the last sweep, whose results stand."""
    pick_above = _pick_above(model.problem, tolerance)
    ledger.screen(model.joiner, model.layer)
    counts = ledger.sweep(best, pick_above)
    live = counts.unscored
    picking_rounds = min(max(model.problem.tokens // 128, 4), 32)  # With more classes, a sweep is cheap beside scoring.
    for round_number in itertools.count():
        certified = counts.unscored_occupancy <= tolerance
        if certified.all():
            break
        if round_number > picking_rounds:  # The last round has scored all the rest.
            raise RuntimeError(
                "cupy_rnnt scored every cell, but some count as unscored. Run python -m cupy_rnnt on this device."
            )
        go_on_picking = _picking_pays(counts, live) & (round_number < picking_rounds)
        wanted = np.where(certified, _NONE, np.where(go_on_picking, PICKED, UNSCORED))
        _score(model, ledger, ledger.take(wanted))
        counts = ledger.sweep(best, pick_above)
    return counts


def _pick_above(problem: Problem, tolerance: float) -> float:
    """The rows just below it line both sides of the paths, and must sum to well within the tolerance."""
    # A best path's loose tolerance spares half the rows, but takes more rounds. That pays only where sweeps are cheap.
    if problem.tokens < 16 * max(problem.width, 64):
        tolerance = min(tolerance, LOSS_TOLERANCE)
    return tolerance * min(1e-4, 0.1 / (problem.max_frames + problem.width))


def _picking_pays(counts: Counts, live: HostArray) -> HostArray:
    """For each utterance, whether to score only the picked rows, rather than all the rest."""
    trusted = np.isfinite(counts.unscored_occupancy)
    scored_after = live - counts.unscored + counts.picked
    pays: HostArray = trusted & (counts.picked > 0) & (scored_after <= _MOST_PICKED * live)
    return pays


def _score(model: JointModel[Array, Lattice], ledger: Ledger[Array, Lattice], selection: Selection[Array]) -> None:
    for chunk in model.chunks(selection):
        model.backend.score(ledger.lattice, chunk.logits, chunk.selection.rows)
