"""optimized_transducer's loss on packed logits."""

from __future__ import annotations

from torch import Tensor, nn

from cupy_rnnt._core.options import changed, parse_options
from cupy_rnnt._core.scalars import flag
from cupy_rnnt.compat._shared import parse_reduction
from cupy_rnnt.torch import _operators
from cupy_rnnt.torch._functional import Integers, tensors

__all__ = ["TransducerLoss", "transducer_loss"]


def transducer_loss(
    logits: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    blank: int,
    from_log_softmax: bool,
    one_sym_per_frame: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """The loss of packed logits or log-probabilities, [sum of T_b * (U_b + 1), V], which are left unchanged.

    With ``one_sym_per_frame`` a label consumes its frame, and the last frame emits a blank.
    """
    normalised = flag("from_log_softmax", from_log_softmax)
    options = parse_options(blank=blank, reduction=parse_reduction(reduction), from_log_probs=normalised)
    if flag("one_sym_per_frame", one_sym_per_frame):
        options = changed(options, topology="one_symbol")
    return _operators.loss(tensors(targets, logit_lengths, target_lengths, logits=logits), options)["loss"]


class TransducerLoss(nn.Module):
    """:func:`transducer_loss` as a module."""

    def __init__(self, blank: int, reduction: str = "mean") -> None:
        super().__init__()
        self.blank = blank
        self.reduction = reduction

    def forward(
        self,
        logits: Tensor,
        targets: Integers,
        logit_lengths: Integers,
        target_lengths: Integers,
        from_log_softmax: bool,
        one_sym_per_frame: bool = False,
    ) -> Tensor:
        batch = logits, targets, logit_lengths, target_lengths
        return transducer_loss(*batch, self.blank, from_log_softmax, one_sym_per_frame, self.reduction)
