"""NeMo's transducer losses: the three Numba modules, and the ``RNNTLoss`` that chooses among them."""

from __future__ import annotations

import inspect
import random
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cupy_rnnt._core.options import Topology
from cupy_rnnt._core.scalars import one_of
from cupy_rnnt._topology import TDT, MultiBlank
from cupy_rnnt.compat import warprnnt_pytorch
from cupy_rnnt.compat._shared import per_length, reduce, warp_loss
from cupy_rnnt.compat.warprnnt_numba import RNNTLossNumba, rnnt_loss
from cupy_rnnt.torch._functional import Integers, as_tensor
from cupy_rnnt.torch._private import in_backward, untraced

__all__ = ["MultiblankRNNTLossNumba", "RNNTLoss", "RNNTLossNumba", "TDTLossNumba", "rnnt_loss"]

_DRAWS: deque[tuple[int, float]] = deque(maxlen=4096)  # The latest, each with its ticket.


@untraced
def _draw() -> float:
    """A checkpoint restores PyTorch's generator but not Python's, so a ticket from the first names each draw."""
    ticket = int(torch.randint(2**62, (), device="cpu"))
    if not in_backward():
        draw = random.random()
        _DRAWS.append((ticket, draw))
        return draw
    if (earlier := dict(_DRAWS.copy()).get(ticket)) is None:
        raise RuntimeError(
            "A checkpoint runs the TDT loss again with another random state, so omega would choose another loss. "
            "Keep preserve_rng_state=True, or call the loss outside the checkpoint."
        )
    return earlier


class TDTLossNumba(RNNTLossNumba):
    """The token-and-duration loss. The last ``len(durations)`` logits of a row score the durations.

    With probability ``omega``, drawn from Python's ``random``, a call computes the regular loss of the token
    logits instead, without ``sigma``. When a checkpoint runs the call again, it gets the same draw.
    """

    def __init__(
        self,
        blank: int,
        durations: Sequence[int] | None = None,
        reduction: str | None = "mean",
        fastemit_lambda: float = 0.0,
        clamp: float = -1,
        sigma: float = 0.0,
        omega: float = 0.0,
    ) -> None:
        super().__init__(blank, reduction, fastemit_lambda, clamp)
        self.durations = [] if durations is None else durations
        self.sigma = sigma
        self.omega = omega

    def forward(self, acts: Tensor, labels: Integers, act_lens: Integers, label_lens: Integers) -> Tensor:
        topology: Topology = TDT(self.durations, self.sigma)
        if self.omega > 0 and _draw() < self.omega:
            acts, topology = acts[..., : -len(self.durations)], "regular"
        return warp_loss(
            acts, labels, act_lens, label_lens, self.blank, self.reduction, self.fastemit_lambda, self.clamp, topology
        )


class MultiblankRNNTLossNumba(RNNTLossNumba):
    """The multi-blank loss. Class ``blank - 1 - i`` consumes ``big_blank_durations[i]`` frames."""

    def __init__(
        self,
        blank: int,
        big_blank_durations: Sequence[int],
        reduction: str | None = "mean",
        fastemit_lambda: float = 0.0,
        clamp: float = -1,
        sigma: float = 0.0,
    ) -> None:
        super().__init__(blank, reduction, fastemit_lambda, clamp)
        self.big_blank_durations = big_blank_durations
        self.sigma = sigma

    def forward(self, acts: Tensor, labels: Integers, act_lens: Integers, label_lens: Integers) -> Tensor:
        topology = MultiBlank(self.big_blank_durations, self.sigma)
        return warp_loss(
            acts, labels, act_lens, label_lens, self.blank, self.reduction, self.fastemit_lambda, self.clamp, topology
        )


_LOSSES: dict[str, type[nn.Module]] = {
    "default": RNNTLossNumba,
    "warprnnt_numba": RNNTLossNumba,
    "warprnnt": warprnnt_pytorch.RNNTLoss,
    "tdt": TDTLossNumba,
    "multiblank_rnnt": MultiblankRNNTLossNumba,
}
_REDUCTIONS = ("mean_batch", "mean", "mean_volume", "sum", "none")


class RNNTLoss(nn.Module):
    """``nemo.collections.asr.losses.rnnt.RNNTLoss``. Its ``log_probs`` are logits, and its blank is ``num_classes``.

    Parameters
    ----------
    reduction : str or None
        ``"mean_batch"`` averages the losses, ``"mean"`` averages each loss over its number of labels,
        ``"mean_volume"`` divides their sum by the labels in the batch, ``"sum"`` adds them, and None keeps them.
    loss_name : str
        ``"warprnnt_numba"`` (the default), ``"warprnnt"``, ``"tdt"`` or ``"multiblank_rnnt"``.
    loss_kwargs : mapping, optional
        The options of that loss. Others are ignored, with a warning.
    """

    def __init__(
        self,
        num_classes: int,
        reduction: str | None = "mean_batch",
        loss_name: str = "default",
        loss_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        _parse_reduction(reduction)
        self.reduction = reduction
        module = _LOSSES[one_of("loss_name", loss_name, tuple(_LOSSES))]
        known = inspect.signature(module).parameters.keys() - {"blank", "reduction"}
        given = dict(loss_kwargs or {})
        if ignored := sorted(given.keys() - known):
            warnings.warn(f"The {loss_name!r} loss ignores these loss_kwargs: {', '.join(ignored)}.", stacklevel=2)
        self._blank = num_classes
        self._loss = module(blank=num_classes, reduction=None, **{name: given[name] for name in known & given.keys()})

    def reduce(self, losses: Tensor | Sequence[Tensor], target_lengths: Tensor | Sequence[Tensor]) -> Tensor:
        """Apply ``self.reduction``. Lists hold the sub-batches of one batch."""
        reduction = _parse_reduction(self.reduction)
        losses, lengths = _joined(losses), _joined(target_lengths)
        if reduction == "mean_volume":
            return per_length(losses.sum(), lengths.sum())
        if reduction == "mean":
            losses = per_length(losses, lengths)
        return reduce(losses, reduction.removesuffix("_batch"))

    def forward(
        self, log_probs: Tensor, targets: Integers, input_lengths: Integers, target_lengths: Integers
    ) -> Tensor:
        lengths = as_tensor("target_lengths", target_lengths)
        return self.reduce(self._loss(log_probs, targets, input_lengths, lengths), lengths)


def _parse_reduction(reduction: str | None) -> str:
    return "none" if reduction is None else one_of("reduction", reduction, _REDUCTIONS, " or None")


def _joined(parts: Tensor | Sequence[Tensor]) -> Tensor:
    return parts if isinstance(parts, Tensor) else torch.cat(list(parts))
