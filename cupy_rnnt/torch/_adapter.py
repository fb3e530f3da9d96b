"""The fused loss for an output layer whose adapter has a dropout of its own, as LoRA's may."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cupy_rnnt._core.options import changed, parse_options
from cupy_rnnt.torch._functional import Integers, fused_loss, tensors


def joint_rnnt_loss_with_adapter(
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    adapter_weight: Tensor,
    adapter_dropout: float,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    *,
    seed: int | None = None,
    band_starts: Integers | None = None,
    **keywords: Any,
) -> Tensor:
    """``joint_rnnt_loss`` of ``h @ weight.T + dropout(h, adapter_dropout) @ adapter_weight.T + bias``.

    That is a joiner twice as wide, in which a copy that drops more often follows each unit.
    """
    rate = parse_options(dropout=adapter_dropout).dropout
    model = {
        "encoder_out": _interleave(encoder_out, encoder_out),
        "predictor_out": _interleave(predictor_out, predictor_out),
        "weight": _interleave(weight, adapter_weight / (1 - rate)),
    }
    given = tensors(targets, logit_lengths, target_lengths, band_starts, **model)
    if bias is not None:
        given["bias"] = bias
    return fused_loss(given, changed(parse_options(**keywords), copy_dropout=rate), seed)


def _interleave(units: Tensor, copies: Tensor) -> Tensor:
    return torch.stack([units, copies], dim=-1).flatten(-2)
