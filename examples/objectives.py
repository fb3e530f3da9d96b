"""Objectives beyond the plain loss, for any transducer, that never hold the logits [B, T, U + 1, V].

``loss`` is a ``JointRNNTLoss`` with ``reduction="none"``. It knows the blank, the activation and the topology.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cupy_rnnt import TDT
from cupy_rnnt.torch import JointRNNTLoss


class Joiner(NamedTuple):
    """A model's joiner, with its inputs on one batch."""

    encoded: Tensor  # [B, T, H]
    predicted: Tensor  # [B, U + 1, H]
    activation: Callable[[Tensor], Tensor]
    output: nn.Module

    def log_probs(self, cells: Tensor, durations: int) -> Tensor:
        """Return [N, V] for the cells [N, 3]. TDT's durations have a softmax of their own."""
        b, t, u = cells.T
        logits = self.output(self.activation(self.encoded[b, t] + self.predicted[b, u]))
        heads = logits.split([logits.shape[1] - durations, durations], dim=1)
        return torch.cat([head.log_softmax(1) for head in heads], dim=1)


def distillation_loss(
    loss: JointRNNTLoss, student: Joiner, teacher: Joiner, *transcripts: Tensor, min_occupancy: float = 1e-3
) -> Tensor:
    """KL(teacher || student), summed over the cells that the teacher's paths use, each weighted by its occupancy.

    The two share their frames, classes and topology. ``loss`` is the teacher's, and ``transcripts`` are the targets
    and the two lengths.
    """
    if student.encoded.shape[1] != teacher.encoded.shape[1]:
        raise ValueError(
            f"student has {student.encoded.shape[1]} frames, and teacher {teacher.encoded.shape[1]}. "
            "Give them the same frame rate and padding."
        )
    durations = len(loss.topology.durations) if isinstance(loss.topology, TDT) else 0
    with torch.no_grad():
        cells, occupancy = loss.occupancy(
            teacher.encoded, teacher.predicted, teacher.output, *transcripts, min_occupancy=min_occupancy
        )
        taught = teacher.log_probs(cells, durations).exp()
    learnt = student.log_probs(cells, durations).masked_fill(taught == 0, 0)  # Both may forbid a class with -inf.
    return (occupancy * functional.kl_div(learnt, taught, reduction="none").sum(1)).sum()


class Hypotheses(NamedTuple):
    """N transcripts for B utterances, with any number for each."""

    labels: Tensor  # [N, U]
    lengths: Tensor  # [N]
    utterances: Tensor  # [N], the utterance that each belongs to


def hypothesis_losses(loss: JointRNNTLoss, joiner: Joiner, frames: Tensor, hypotheses: Hypotheses) -> Tensor:
    """Return -log P(hypothesis | audio) [N], over all alignments. To rescore, take each utterance's lowest.

    The encoder has run once for each utterance, and the predictor once for each hypothesis.
    """
    if loss.reduction != "none" or loss.zero_infinity:
        raise ValueError(
            f'loss needs reduction="none" and zero_infinity=False; got {loss.reduction!r} and {loss.zero_infinity}.'
        )
    labels, lengths, utterances = hypotheses
    return loss(joiner.encoded[utterances], joiner.predicted, joiner.output, labels, frames[utterances], lengths)


def expected_errors(losses: Tensor, errors: Tensor, utterances: Tensor) -> Tensor:
    """The batch's word errors, if each utterance's transcript is drawn from its hypotheses by their probabilities."""
    lists = (utterances.unique()[:, None] == utterances) & (losses != torch.inf)  # [B, N]
    lists = lists[lists.any(1)]  # A hypothesis with no path cannot be drawn, and an utterance may have only those.
    return (torch.where(lists, -losses, -torch.inf).softmax(1) * errors).sum()
