"""What is measured: a case is a batch, an entry is one way to compute it, and a row compares several entries."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cupy_rnnt import TDT, MultiBlank

OURS = "cupy_rnnt"
Lengths = tuple[tuple[int, int], ...]  # Each utterance's frames and tokens.
Result = dict[str, Any]
Sample = list[np.ndarray]  # The losses, and a part of each gradient.
PEER_CALL = (
    "function(encoder_out, predictor_out, weight, bias, targets, logit_lengths, target_lengths, "
    "*, blank, activation, dropout, durations)"
)


class Recording(NamedTuple):
    """A part of a real joiner's file."""

    path: Path
    rows: tuple[int, ...]
    outputs: tuple[int, ...]  # The rows of its weight: the labels, the blank, and then any durations.


@dataclass(frozen=True)
class Case:
    lengths: Lengths
    tokens: int  # V, whose last class is the blank.
    dtype: str = "float32"
    kind: str = "padded"  # Or "packed", "ctc", "joint" or "model"; or for an aligner, "long-ctc" or "long-joint".
    peaked: bool = False
    topology: str | TDT | MultiBlank = "regular"
    # The rest describes a joiner.
    hidden: int = 512
    activation: str = "tanh"
    dropout: float = 0.0
    recording: Recording | None = None
    speech: Path | None = None  # A real recording, for an aligner.
    # The encoder of a whole model.
    encoder_layers: int = 0
    encoder_width: int = 0

    @property
    def blank(self) -> int:
        return self.tokens - 1

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """B, T, U and V."""
        return len(self.lengths), max(t for t, _ in self.lengths), max(u for _, u in self.lengths), self.tokens

    @property
    def live_cells(self) -> int:
        return sum(t * (u + 1) for t, u in self.lengths)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the logits, whether or not they are ever held."""
        batch, frames, labels, classes = self.sizes
        classes += len(self.topology.durations) if isinstance(self.topology, TDT) else 0
        cells = {"packed": (self.live_cells,), "ctc": (batch, frames), "long-ctc": (batch, frames)}
        return *cells.get(self.kind, (batch, frames, labels + 1)), classes

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    def shrunk(self) -> Case:
        if self.speech:
            return replace(self, lengths=((300, 8),))
        if self.recording:
            return self
        lengths = tuple((min(t // 16 + 2, 24), min(u // 16 + 1, 8)) for t, u in self.lengths[:2])
        encoder = {"encoder_layers": min(self.encoder_layers, 1), "encoder_width": min(self.encoder_width, 32)}
        return replace(self, lengths=lengths, tokens=min(self.tokens, 40), **encoder)


class Entry(NamedTuple):
    label: str
    step: str  # "module:function", to be called with the inputs and the options.
    options: tuple[tuple[str, Any], ...] = ()
    library: str = OURS  # Each has a worker of its own.
    job: str = "measure"
    exact: bool = True  # Whether it must agree with the row's first entry.
    patient: bool = False  # Whether a peer gets as long as our own entries do.


class Peer(NamedTuple):
    """Another library's transducer loss. Its ``name`` is that of its module."""

    name: str
    step: str
    halves: bool = False
    most_cpu_cells: float = float("inf")


@dataclass(frozen=True)
class Row:
    name: str
    case: Case
    entries: list[Entry] = field(default_factory=list)
    baseline: str | None = None  # The title of the row that this one is a multiple of.

    @property
    def title(self) -> str:
        return f"{self.name}, {self.case.dtype}"


class Task(NamedTuple):
    """The argument of every job that an entry can name."""

    entry: Entry
    case: Case
    device: str
    budget: float  # Seconds of timed calls.
    reference: Sample | None
