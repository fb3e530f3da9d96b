"""The topologies that take durations. Users' pickles name this module."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cupy_rnnt._core.scalars import is_integer, non_negative

_LONGEST_DURATION = 2**24  # Keeps every frame number that an arc can reach inside 32 bits.


@dataclass(frozen=True)
class _WithDurations:
    durations: Sequence[int]
    sigma: float = 0.0

    def _validate(self, shortest: int) -> None:
        name = type(self).__name__
        given = self.durations.tolist() if hasattr(self.durations, "tolist") else self.durations
        if not isinstance(given, Sequence) or not all(is_integer(d) for d in given):
            raise TypeError(f"{name} durations must be a list of integers, such as [1, 2, 4]; got {given!r}.")
        durations = tuple(int(d) for d in given)
        if any(not shortest <= d <= _LONGEST_DURATION for d in durations):
            raise ValueError(
                f"{name} durations count frames, so none may be negative and each must lie in "
                f"[{shortest}, {_LONGEST_DURATION}]; got {list(durations)}."
            )
        if len(set(durations)) < len(durations):
            raise ValueError(f"{name} durations must be distinct; got {list(durations)}. Drop the repeated one.")
        object.__setattr__(self, "durations", durations)
        object.__setattr__(self, "sigma", non_negative("sigma", self.sigma))


@dataclass(frozen=True)
class TDT(_WithDurations):
    """The token-and-duration transducer: every arc also chooses how many frames it consumes.

    Parameters
    ----------
    durations : sequence of int
        Distinct, in any order. The last ``len(durations)`` logits of a row score them, in this order,
        under a softmax of their own.
    sigma : float
        Subtracted from every arc's log-probability, which favours paths with fewer, longer arcs.
    """

    def __post_init__(self) -> None:
        self._validate(shortest=0)
        if not self.durations:
            raise ValueError("TDT durations is empty; give at least one, such as [0, 1, 2, 3, 4].")


@dataclass(frozen=True)
class MultiBlank(_WithDurations):
    """The multi-blank transducer: big blanks consume several frames at once.

    Parameters
    ----------
    durations : sequence of int
        Distinct and positive, in any order. Class ``blank - 1 - i`` consumes ``durations[i]`` frames.
    sigma : float
        Subtracted from every arc's log-probability, which favours paths with fewer, longer arcs.
    """

    def __post_init__(self) -> None:
        self._validate(shortest=1)
