"""The losses as modules."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor, nn

from cupy_rnnt._core.options import Topology, parse_options
from cupy_rnnt.torch._affine import affine_form
from cupy_rnnt.torch._functional import Integers, joint_rnnt_loss, require_tensors, rnnt_loss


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


class JointRNNTLoss(nn.Module):
    """:func:`joint_rnnt_loss` for an output layer that is a module. Options are attributes, read at each call.

    The layer may be anything affine: a ``Linear`` with LoRA, hooks or parametrizations, or one that FSDP shards.
    Any other is a ``ValueError``. It stays your model's: this module has no parameters. ``dropout`` acts in
    training mode only.
    """

    def __init__(
        self,
        *,
        blank: int,
        activation: str,
        dropout: float = 0.0,
        reduction: str = "mean",
        from_log_probs: bool = False,
        zero_infinity: bool = False,
        check: bool = True,
        topology: Topology = "regular",
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
        clamp: float | None = None,
        band_width: int | None = None,
        min_occupancy: float | None = None,
        chunk_bytes: int | None = None,
    ) -> None:
        super().__init__()
        self.blank = blank
        self.activation = activation
        self.dropout = dropout
        self.reduction = reduction
        self.from_log_probs = from_log_probs
        self.zero_infinity = zero_infinity
        self.check = check
        self.topology = topology
        self.fastemit_lambda = fastemit_lambda
        self.delay_penalty = delay_penalty
        self.clamp = clamp
        self.band_width = band_width
        self.min_occupancy = min_occupancy
        self.chunk_bytes = chunk_bytes
        parse_options(**_options(self, _JOINT_KEYWORDS))

    def forward(
        self,
        encoder_out: Tensor,
        predictor_out: Tensor,
        output_layer: nn.Module,
        targets: Integers,
        logit_lengths: Integers,
        target_lengths: Integers,
        *,
        band_starts: Integers | None = None,
        seed: int | None = None,
    ) -> Tensor:
        require_tensors(encoder_out=encoder_out, predictor_out=predictor_out)
        if not isinstance(output_layer, nn.Module):
            raise TypeError(
                f"output_layer must be a torch.nn.Module; got {type(output_layer).__name__}. Pass the layer itself, "
                "or give a weight and a bias to joint_rnnt_loss."
            )
        if encoder_out.dim() != 3:
            raise ValueError(f"encoder_out must be [B, T, H]; got shape {tuple(encoder_out.shape)}.")
        options = _options(self, _JOINT_KEYWORDS)
        if not self.training:
            options["dropout"] = 0.0
        weight, bias = affine_form(output_layer, encoder_out, predictor_out)
        transcripts = targets, logit_lengths, target_lengths
        return joint_rnnt_loss(
            encoder_out, predictor_out, weight, bias, *transcripts, band_starts=band_starts, seed=seed, **options
        )

    def extra_repr(self) -> str:
        shown = "blank", "activation", "dropout", "reduction", "topology"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)


_LOSS_KEYWORDS = tuple(inspect.signature(RNNTLoss).parameters)
_JOINT_KEYWORDS = tuple(inspect.signature(JointRNNTLoss).parameters)
