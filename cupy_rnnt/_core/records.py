"""What forward leaves for backward, and the thresholds that both backends share.

A row's record says all that the gradient must know, whatever the topology and the layout. With x the row::

    grad[v] = scale * occupancy * inverse_sum * exp(x[v] - peak)     for most classes v
    grad[column] = scale * value                                     for each (column, value) pair

The pairs are the classes that arcs use, with value = occupancy * softmax - weight. A column of -1 is unused.
Padding has occupancy 0, and the live rows of an utterance whose loss is NaN have occupancy NaN. Only the backend that
wrote the records reads them: CUDA stores them row by row, and NumPy field by field.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.specs import Spec

# The fields of a record; the (column, value) pairs start at PAIRS.
HEAD = ("utterance", "peak", "inverse_sum", "occupancy")
UTTERANCE, PEAK, INVERSE_SUM, OCCUPANCY, PAIRS = range(len(HEAD) + 1)

# The additive joiner's product of two softmaxes underflows float64 once their peaks disagree by 700 nats. A cell
# whose sum is below this is computed directly from its logits instead.
SAFE_SUM = 1e-250

# Losses are summed at this scale, which changes no digit, so that a mean cannot overflow on its way.
SUM_SCALE = 2.0**-24


def record_size(problem: Problem) -> int:
    return PAIRS + 2 * (problem.max_labels + 1 if problem.graph.ctc else problem.graph.emissions)


def negligible(real: str) -> float:
    """Rows whose occupancy is at most this get a zero gradient, and are not read."""
    return 0.0 if real == "float64" else 1e-8


class GradientProblem(NamedTuple):
    """How records become a gradient."""

    logits: Spec
    real: str
    record_size: int
    tokens: int  # Columns from this one on are durations, which are not clamped.
    clamp: float  # Infinite for none.
    threshold: float
    overwrite: bool  # Whether the gradient's buffer may hold anything, even the logits.


def chunk_gradient(problem: Problem, shape: tuple[int, ...]) -> GradientProblem:
    """For a chunk of the fused joiner's logits, all of whose rows matter."""
    logits, clamp = Spec(shape, problem.dtype), problem.options.clamp or math.inf
    return GradientProblem(logits, problem.real, record_size(problem), problem.tokens, clamp, 0.0, overwrite=True)
