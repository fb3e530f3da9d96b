"""Logits that are described and never made, to pass from another library's joiner to its loss."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

import torch
from torch import Tensor

from cupy_rnnt.torch._functional import Integers, joint_rnnt_loss, rnnt_loss

_ALL = slice(None)
_ABSENT = (
    "A fused model does not make its logits while it trains, but this code uses them ({}). Ask for them in eval mode "
    "under torch.no_grad(), or leave the model unfused."
)


@dataclasses.dataclass(eq=False)  # FSDP looks for a module's results in the fields of a dataclass.
class DeferredLogits:
    """The fused joiner's arguments, with the few methods of a tensor that toolkits call on the way to a loss.

    It is no tensor, so that every other use is an error.
    """

    encoder_out: Tensor
    predictor_out: Tensor
    weight: Tensor
    bias: Tensor
    activation: str
    dropout: float
    autocast: torch.dtype | None  # As the joiner saw it: toolkits turn it off round their loss.

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.encoder_out.shape[:2], self.predictor_out.shape[1], len(self.weight)])

    @property
    def dtype(self) -> torch.dtype:
        """The loss is computed in this type or a wider one."""
        return torch.float32

    def contiguous(self) -> DeferredLogits:
        return self

    float = contiguous

    def squeeze(self, dim: int) -> DeferredLogits:
        """The loss needs all four axes, even with no labels."""
        return self

    def narrow(self, dim: int, start: int, length: int) -> DeferredLogits:
        return self[(*[_ALL] * dim, slice(start, start + length))]

    def __getitem__(self, index: Any) -> DeferredLogits:
        match index:
            case (first, slice() as part) if first is Ellipsis:
                return dataclasses.replace(self, weight=self.weight[part], bias=self.bias[part])
            case (slice() as first, slice() as part) if first == _ALL:
                return dataclasses.replace(self, encoder_out=self.encoder_out[:, part])
        raise TypeError(_ABSENT.format("indexing"))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_ABSENT.format(f".{name}"))

    @classmethod
    def __torch_function__(cls, function: Any, *rest: Any, **keywords: Any) -> NoReturn:
        raise RuntimeError(_ABSENT.format(getattr(function, "__name__", function)))


Logits = Tensor | DeferredLogits


def join_classes(first: Logits, second: Logits) -> Logits:
    """Undo the cutting of one joiner's logits into two runs of classes."""
    if isinstance(first, DeferredLogits) and isinstance(second, DeferredLogits):
        weight, bias = torch.cat([first.weight, second.weight]), torch.cat([first.bias, second.bias])
        return dataclasses.replace(first, weight=weight, bias=bias)
    parts: Any = first, second
    return torch.cat(parts, dim=-1)


def loss_of(
    logits: Logits, targets: Integers, logit_lengths: Integers, target_lengths: Integers, **options: Any
) -> Tensor:
    """:func:`rnnt_loss` of either kind of logits."""
    transcripts = targets, logit_lengths, target_lengths
    if not isinstance(logits, DeferredLogits):
        return rnnt_loss(logits, *transcripts, **options)
    model = logits.encoder_out, logits.predictor_out, logits.weight, logits.bias
    with torch.autocast(logits.weight.device.type, logits.autocast, enabled=logits.autocast is not None):
        return joint_rnnt_loss(*model, *transcripts, activation=logits.activation, dropout=logits.dropout, **options)
