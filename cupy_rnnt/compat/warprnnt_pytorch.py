"""The PyTorch binding of warp-transducer, with the FastEmit of ESPnet's fork."""

from __future__ import annotations

from torch import Tensor, nn

from cupy_rnnt.compat._shared import warp_loss
from cupy_rnnt.torch._functional import Integers

__all__ = ["RNNTLoss", "rnnt_loss"]


def rnnt_loss(
    acts: Tensor,
    labels: Integers,
    act_lens: Integers,
    label_lens: Integers,
    blank: int = 0,
    reduction: str | None = "mean",
    fastemit_lambda: float = 0.0,
) -> Tensor:
    """The loss of logits [B, T, U + 1, V]. ``"sum"`` and ``"mean"`` give shape (1,).

    FastEmit changes the gradient only.
    """
    return warp_loss(acts, labels, act_lens, label_lens, blank, reduction, fastemit_lambda, fastemit_scales_loss=False)


class RNNTLoss(nn.Module):
    """:func:`rnnt_loss` as a module."""

    fastemit_lambda = 0.0  # For pickles that lack it.

    def __init__(self, blank: int = 0, reduction: str | None = "mean", fastemit_lambda: float = 0.0) -> None:
        super().__init__()
        self.blank = blank
        self.reduction = reduction
        self.fastemit_lambda = fastemit_lambda

    def forward(self, acts: Tensor, labels: Integers, act_lens: Integers, label_lens: Integers) -> Tensor:
        return rnnt_loss(acts, labels, act_lens, label_lens, self.blank, self.reduction, self.fastemit_lambda)
