"""What the aligner needs from a model.

``transformers.py`` and ``nemo.py`` give its labels and its frames. ``ctc.py`` and ``transducer.py`` give its scores.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cupy_rnnt.toolkits._aligner.transcript import Token

# What a frame between two words costs at most. With none, a word is taken from speech nearby that the text lacks.
GAP_PENALTY = 1.0
_PROBE_HOPS = 48  # A multiple of every usual subsampling factor.


class Heard(NamedTuple):
    """A label that greedy decoding emits."""

    frame: int
    label: int


class Section(NamedTuple):
    """Some frames, and the labels that are aligned with them apart from the rest."""

    frames: slice
    labels: slice


class BestPath(NamedTuple):
    """A section's best path. Each tensor has an entry for each label, and frames count from the section's start."""

    score: float
    frames: Tensor
    durations: Tensor
    label_scores: Tensor


class SpeechModel(abc.ABC):
    sample_rate: int
    frame_samples: int  # The samples from one frame to the next.
    blank: int
    word_margin = 0.0  # The seconds that a word takes of the pause on each side of its labels.
    shares_frames = True  # Whether any number of labels fit into one frame.

    @property
    def frame_seconds(self) -> float:
        return self.frame_samples / self.sample_rate

    @abc.abstractmethod
    def tokenize(self, text: str) -> list[Token] | None:
        """Split text into labels. Return None if it needs one that is unknown, or reserved."""

    @abc.abstractmethod
    def token(self, label: int) -> Token:
        """Look a label up in the vocabulary."""

    @abc.abstractmethod
    def encode(self, samples: Tensor) -> Tensor:
        """Turn mono samples on the CPU into frames [1, T, D]. A CTC model's frames are its logits."""

    @abc.abstractmethod
    def decode(self, encoded: Tensor, any_label: int, advance: Callable[[int], object]) -> list[Heard]:
        """Decode a whole recording greedily, and tell ``advance`` of the frames that are done.

        ``any_label`` is one of the text's, and so of its language.
        """

    @abc.abstractmethod
    def decode_clips(self, clips: list[Tensor]) -> list[list[Heard]]:
        """Decode each of some short clips greedily, by itself."""

    @abc.abstractmethod
    def best_paths(
        self, encoded: Tensor, labels: Tensor, gaps: Tensor, sections: Iterable[Section]
    ) -> Iterator[BestPath]:
        """Align each section of the labels [1, U], which have the gaps [1, U + 1]."""

    def measure_frame(self, hop: int) -> int:
        """Count the samples in a frame. Encoders state their subsampling in several ways, or not at all."""
        short, long = (self.encode(torch.zeros(hops * hop)).shape[1] for hops in (_PROBE_HOPS, 2 * _PROBE_HOPS))
        return hop * round(_PROBE_HOPS / (long - short))


def input_device(part: nn.Module) -> torch.device:
    """Find where a part of a model takes its input.

    ``model.device`` can be stale. Offloaded weights are on no device, and their hooks move the input themselves.
    """
    device = next(part.parameters()).device
    return torch.device("cpu") if device.type == "meta" else device
