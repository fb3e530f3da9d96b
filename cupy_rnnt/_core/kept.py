"""The fused joiner's kept logits: those of the first rows that forward scores, which backward need not make again.

An operator's results have sizes that follow from the shapes. So the room for them is fixed before any row is scored,
and lies in front of the ledger.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.specs import FLOAT_SIZES, least, round_up

Array = TypeVar("Array", bound=Any)

BUDGET = 112 << 20  # In bytes. A smaller chunk_bytes of the caller's takes its place.
ONE_ROW_IN = 8  # The screen scores fewer of a trained model's rows than this.
# With fewer classes than either of these allows, the matmul that is saved is too small a part of the step.
FEWEST_CLASSES, FEWEST_CLASSES_PER_UNIT = 1024, 2
NUMBER_BYTES = 8  # Of a row's number.
_ALIGNMENT = 256


def room_for(problem: Problem, hidden_size: int) -> int:
    """The bytes to set aside. The sizes may be symbolic, so this compares none."""
    if not problem.options.keeps_logits or problem.options.from_log_probs:  # The latter has no rows to score.
        return 0
    per_unit = FEWEST_CLASSES_PER_UNIT * hidden_size
    fewest = FEWEST_CLASSES + per_unit - least(FEWEST_CLASSES, per_unit)  # The greater of the two.
    pays = least(problem.classes // fewest, 1)
    row_bytes = problem.classes * FLOAT_SIZES[problem.real] + NUMBER_BYTES
    budget = min(problem.options.chunk_bytes or BUDGET, BUDGET)
    rows = least(budget // row_bytes, problem.rows // ONE_ROW_IN)
    return round_up(pays * rows * row_bytes, _ALIGNMENT)


@dataclass
class Kept(Generic[Array]):
    """Slots for rows, which are filled from the first on."""

    rows: Array  # [slots]: each one's number in the whole batch, or -1 for a free slot.
    logits: Array  # [slots, classes]
    used: int = 0

    def claim(self, count: int) -> Kept[Array]:
        """Take the next ``count`` slots, or as many as are free."""
        slots = slice(self.used, min(self.used + count, self.rows.shape[0]))
        self.used = slots.stop
        return Kept(self.rows[slots], self.logits[slots])
