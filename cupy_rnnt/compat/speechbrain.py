"""SpeechBrain's transducer loss."""

from __future__ import annotations

import torch
from torch import Tensor

from cupy_rnnt.compat._shared import parse_reduction, per_length, reduce
from cupy_rnnt.torch._functional import Integers, as_tensor, require_tensors, rnnt_loss

__all__ = ["transducer_loss"]


def transducer_loss(
    logits: Tensor,
    targets: Integers,
    input_lens: Tensor,
    target_lens: Tensor,
    blank_index: int,
    reduction: str | None = "mean",
) -> Tensor:
    """``speechbrain.nnet.losses.transducer_loss``, on logits [B, T, U + 1, V].

    The lengths are fractions of the padded sizes. The value is each loss over its number of frames, reduced. The
    gradient is that of the losses themselves, divided neither by the frames nor, for ``"mean"``, by B.
    """
    require_tensors(logits=logits, input_lens=input_lens, target_lens=target_lens)
    reduction, targets = parse_reduction(reduction), as_tensor("targets", targets)
    if logits.dim() != 4 or targets.dim() != 2:
        raise ValueError(
            f"logits must be [B, T, U + 1, V] and targets [B, U]; got {tuple(logits.shape)} and {tuple(targets.shape)}."
        )
    frames = _counts("input_lens", input_lens, logits.shape[1])
    labels = _counts("target_lens", target_lens, targets.shape[1])
    losses = rnnt_loss(logits, targets, frames, labels, blank=blank_index, reduction="none")
    reported = reduce(per_length(losses.detach(), frames), reduction)
    gradient_only = torch.where(losses.isfinite(), losses - losses.detach(), 0)
    return reported + (gradient_only if reduction == "none" else gradient_only.sum())


def _counts(name: str, fractions: Tensor, padded: int) -> Tensor:
    counts = (fractions * padded).round()
    if not ((counts >= 0) & (counts <= padded)).all():
        raise ValueError(
            f"{name} holds fractions of the padded size, from 0 to 1; got {fractions.tolist()}. "
            f"Divide counts by {padded}."
        )
    return counts.int()
