"""The loss as a module."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor, nn

from cupy_rnnt._core.options import Topology, parse_options
from cupy_rnnt.torch._functional import Integers, rnnt_loss


def _options(module: nn.Module, keywords: tuple[str, ...]) -> dict[str, Any]:
    """An option that an old pickle lacks keeps its default."""
    return {name: getattr(module, name) for name in keywords if hasattr(module, name)}


class RNNTLoss(nn.Module):
    """:func:`rnnt_loss` with its options kept as attributes, which are read at each call."""

    def __init__(
        self,
        *,
        blank: int,
        reduction: str = "mean",
        from_log_probs: bool = False,
        zero_infinity: bool = False,
        check: bool = True,
        topology: Topology = "regular",
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
        clamp: float | None = None,
    ) -> None:
        super().__init__()
        self.blank = blank
        self.reduction = reduction
        self.from_log_probs = from_log_probs
        self.zero_infinity = zero_infinity
        self.check = check
        self.topology = topology
        self.fastemit_lambda = fastemit_lambda
        self.delay_penalty = delay_penalty
        self.clamp = clamp
        parse_options(**_options(self, _LOSS_KEYWORDS))

    def forward(
        self,
        logits: Tensor,
        targets: Integers,
        logit_lengths: Integers,
        target_lengths: Integers,
        *,
        band_starts: Integers | None = None,
    ) -> Tensor:
        return rnnt_loss(
            logits, targets, logit_lengths, target_lengths, band_starts=band_starts, **_options(self, _LOSS_KEYWORDS)
        )

    def extra_repr(self) -> str:
        return f"blank={self.blank}, reduction={self.reduction!r}, topology={self.topology!r}"


_LOSS_KEYWORDS = tuple(inspect.signature(RNNTLoss).parameters)
