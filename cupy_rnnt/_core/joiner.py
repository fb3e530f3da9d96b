"""The fused joiner as both backends see it: its two halves, its dropout mask, and how far its logits may round.

**The mask.** Each cell has a 32-bit key, a hash of (seed, b, t, u), and each hidden unit an odd multiplier, a hash of
its number. The unit is dropped where their product, modulo 2^32, is below the cutoff. A multiplier only permutes the
keys, so the rate is exact, and the high bits of a key's products with unrelated multipliers are unrelated.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

Array = TypeVar("Array")

HASH_START = 0x9E3779B9
ROW_MULTIPLE = 64  # Matmuls work in tiles, so all but the last of some large chunks have a multiple of this many rows.

# The most that rounding to a type changes a number, relative to its size.
ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-24, "float64": 2.0**-53}


def sum_rounding(size: int, real: str) -> float:
    """How far two ways of summing ``size`` products may differ, relative to the product of the vectors' lengths."""
    return 2 * (math.sqrt(size) + 32) * ROUNDING[real]


class Cutoffs(NamedTuple):
    even: int
    odd: int


@dataclass
class Joiner(Generic[Array]):
    """hidden[b, t, u] = dropout(activation(encoder[b, t] + predictor[b, u])), both contiguous and of one type.

    With ``copy_dropout``, each odd unit is a copy of the unit before it, and shares its multiplier. Its higher cutoff
    drops it wherever that one is dropped, and at this rate elsewhere. It is scaled for the first dropout only.
    """

    encoder: Array
    predictor: Array
    activation: str = "identity"
    dropout: float = 0.0
    copy_dropout: float = 0.0
    seed: int = 0
    upstream: Array | None = None  # In backward. An utterance whose upstream is 0 must not spread its NaN.
    side_scales: Array | None = None  # [B]: what a GPU's ``unjoin`` multiplies by, if float16 has held it back.
    first_utterance: int = 0  # If these are a group of a batch. The mask goes by the batch's numbers.

    @property
    def drops(self) -> bool:
        return bool(self.dropout or self.copy_dropout)

    @property
    def keep_scale(self) -> float:
        return 1 / (1 - self.dropout)

    @property
    def cutoffs(self) -> Cutoffs:
        rates = self.dropout, self.dropout + self.copy_dropout * (1 - self.dropout)
        return Cutoffs(*(min(round(rate * 2**32), 2**32 - 1) for rate in rates))


@dataclass
class Layer(Generic[Array]):
    """The output layer in the type of the matmuls. Any classes added at the end have a logit of -inf."""

    weight: Array
    bias: Array | None
    squared_norms: Array | None = None  # Of each class's weights, for a backend whose screen needs them.
