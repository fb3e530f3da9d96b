"""The conventions that several libraries have in common."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cupy_rnnt._core.options import Topology
from cupy_rnnt._core.scalars import number, one_of
from cupy_rnnt.torch._functional import Integers, as_tensor
from cupy_rnnt.torch._output_layer import loss_of
from cupy_rnnt.torch._private import untraced

REDUCTIONS = ("none", "sum", "mean")


def parse_reduction(reduction: str | None) -> str:
    return "none" if reduction is None else one_of("reduction", reduction, REDUCTIONS)


def parse_clamp(clamp: float | None) -> float | None:
    """Return the native clamp. The other libraries turn clipping off with any number that is not positive."""
    return clamp if clamp is not None and 0 < number("clamp", clamp) < math.inf else None


def per_length(losses: Tensor, lengths: Tensor) -> Tensor:
    """Divide by lengths from any device, counting an empty one as 1."""
    return losses / lengths.to(losses.device).clamp(min=1)


def reduce(losses: Tensor, reduction: str) -> Tensor:
    """For losses that were rescaled one by one, which the kernels' own reduction cannot serve."""
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" and len(losses) else losses.sum()


def pad_labels(labels: Integers, label_lengths: Integers) -> Tensor:
    """Turn concatenated labels into [B, U], on the CPU, where they are checked. Padded ones stay as they are."""
    given = as_tensor("labels", labels)
    return _unflatten(given, label_lengths) if given.dim() == 1 else given


@untraced
def _unflatten(flat: Tensor, label_lengths: Integers) -> Tensor:
    lengths = as_tensor("target_lengths", label_lengths).cpu().reshape(-1).long()
    live = torch.arange(max([0, *lengths.tolist()]), device="cpu") < lengths[:, None]
    if len(flat) != live.sum():
        raise ValueError(
            f"labels holds {len(flat)} labels, but their lengths add up to {int(lengths.sum())}. "
            "Concatenate the transcripts with no padding."
        )
    return flat.cpu().new_zeros(live.shape).masked_scatter_(live, flat.cpu())


def warp_loss(
    acts: Tensor,
    labels: Integers,
    act_lens: Integers,
    label_lens: Integers,
    blank: int,
    reduction: str | None,
    fastemit_lambda: float = 0.0,
    clamp: float | None = None,
    topology: Topology = "regular",
    *,
    fastemit_scales_loss: bool = True,
) -> Tensor:
    """The loss as warp-transducer and its Numba descendants report it.

    A reduced loss has shape (1,), and in the descendants FastEmit scales the value by 1 + lambda.
    """
    if isinstance(reduction, (int, float)):  # ESPnet's fork of warp-transducer has FastEmit in that position.
        raise TypeError(f"reduction is {reduction}. If that is FastEmit's weight, pass fastemit_lambda={reduction}.")
    loss = loss_of(
        acts,
        labels,
        act_lens,
        label_lens,
        blank=blank,
        reduction=parse_reduction(reduction),
        topology=topology,
        fastemit_lambda=fastemit_lambda,
        clamp=parse_clamp(clamp),
    )
    if fastemit_lambda and fastemit_scales_loss:
        loss = loss.add(loss.detach(), alpha=fastemit_lambda)
    return loss if loss.dim() else loss[None]
