"""The losses as modules."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from cupy_rnnt._core.options import Topology, parse_options, parse_seed
from cupy_rnnt._core.records import negligible
from cupy_rnnt.torch._functional import (
    Integers,
    as_tensor,
    joint_rnnt_loss,
    joint_rnnt_occupancy,
    require_tensors,
    rnnt_loss,
    rnnt_occupancy,
)
from cupy_rnnt.torch._output_layer import Hidden, fused_inputs, logits_of, loss_of, with_values
from cupy_rnnt.torch._private import is_plain, untraced


def _options(module: nn.Module, keywords: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(module, name) for name in keywords}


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

    The layer is called once. It is fused if it uses only the operations that docs/joiner.md lists, as a ``Linear`` does
    with LoRA, parametrizations or FSDP. Any other layer gets the same loss on stored logits, and one warning. The
    layer stays your model's: this module has no parameters. ``dropout`` acts in training mode only.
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
        _check(encoder_out, predictor_out, output_layer)
        options = _options(self, _JOINT_KEYWORDS)
        if not self.training:
            options["dropout"] = 0.0
        sides, transcripts = (encoder_out, predictor_out), (targets, logit_lengths, target_lengths)
        if is_plain(output_layer):
            parameters: tuple[Any, Any] = output_layer.weight, output_layer.bias
            return joint_rnnt_loss(*sides, *parameters, *transcripts, band_starts=band_starts, seed=seed, **options)
        logits = self._logits(*sides, output_layer, band_starts, seed, options)
        del options["activation"], options["dropout"]
        return loss_of(logits, *transcripts, band_starts=band_starts, **options)

    @torch.no_grad()
    def occupancy(
        self,
        encoder_out: Tensor,
        predictor_out: Tensor,
        output_layer: nn.Module,
        targets: Integers,
        logit_lengths: Integers,
        target_lengths: Integers,
        *,
        min_occupancy: float | None = None,
        band_starts: Integers | None = None,
    ) -> tuple[Tensor, Tensor]:
        """:func:`joint_rnnt_occupancy` with this module's options, and without its dropout."""
        _check(encoder_out, predictor_out, output_layer)
        options = {**_options(self, _JOINT_KEYWORDS), "dropout": 0.0, "min_occupancy": min_occupancy}
        logits = self._logits(encoder_out, predictor_out, output_layer, band_starts, None, options)
        transcripts = targets, logit_lengths, target_lengths
        if inputs := fused_inputs(logits):
            weight = inputs.weight if inputs.adapter_weight is None else inputs.weight + inputs.adapter_weight
            model = encoder_out, predictor_out, weight, inputs.bias
            taken = _taken_by(joint_rnnt_occupancy, options)
            return joint_rnnt_occupancy(*model, *transcripts, band_starts=band_starts, **taken)
        every = rnnt_occupancy(
            with_values(logits), *transcripts, band_starts=band_starts, **_taken_by(rnnt_occupancy, options)
        )
        least = negligible(str(every.dtype).removeprefix("torch.")) if min_occupancy is None else min_occupancy
        listed = ~(every <= least)  # NaN too.
        return listed.nonzero(), every[listed]

    @untraced
    def _logits(
        self,
        encoder_out: Tensor,
        predictor_out: Tensor,
        layer: nn.Module,
        band_starts: Integers | None,
        seed: int | None,
        options: dict[str, Any],
    ) -> Tensor:
        parsed = parse_options(**options)
        if predictor_out.dim() != 3 or predictor_out.shape[::2] != encoder_out.shape[::2]:
            raise ValueError(
                f"predictor_out must be [B, U + 1, H], with the B and H of encoder_out, {tuple(encoder_out.shape)}; "
                f"got shape {tuple(predictor_out.shape)}. First project both inputs to the joiner's width."
            )
        if predictor_out.device != encoder_out.device:
            raise ValueError(
                f"predictor_out is on {predictor_out.device}, but encoder_out on {encoder_out.device}. Move it there."
            )
        band = _band(band_starts, parsed.band_width, encoder_out, predictor_out.shape[1])
        seed = None if seed is None else parse_seed(seed)
        hidden = Hidden(encoder_out, predictor_out, parsed.activation, parsed.dropout, seed, band, owner=self)
        logits = logits_of(layer, hidden)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != hidden.shape[:-1]:
            got = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise ValueError(
                f"output_layer returns {got} for an input of shape {hidden.shape}. It must return the logits alone, "
                "with only the last axis changed."
            )
        return logits

    def extra_repr(self) -> str:
        shown = "blank", "activation", "dropout", "reduction", "topology"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)


def _taken_by(function: Any, options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in inspect.signature(function).parameters if name in options}


def _check(encoder_out: Tensor, predictor_out: Tensor, output_layer: nn.Module) -> None:
    require_tensors(encoder_out=encoder_out, predictor_out=predictor_out)
    if not isinstance(output_layer, nn.Module):
        raise TypeError(
            f"output_layer must be a torch.nn.Module; got {type(output_layer).__name__}. Pass the layer itself, "
            "or give a weight and a bias to joint_rnnt_loss."
        )
    if encoder_out.dim() != 3:
        raise ValueError(f"encoder_out must be [B, T, H]; got shape {tuple(encoder_out.shape)}.")


def _band(band_starts: Integers | None, band_width: int, encoder_out: Tensor, positions: int) -> Tensor | None:
    """Find the label position of each cell. The loss itself reports a start that is out of range."""
    if band_starts is None and not band_width:
        return None
    if band_starts is None or not band_width:
        width = band_width or None
        raise ValueError(f"band_starts and band_width go together: pass both or neither. Got band_width={width}.")
    starts = as_tensor("band_starts", band_starts).to(encoder_out.device, torch.int64)
    if starts.shape != encoder_out.shape[:2]:
        raise ValueError(
            f"band_starts must be [B, T], {tuple(encoder_out.shape[:2])}; got shape {tuple(starts.shape)}."
        )
    return (starts[..., None] + torch.arange(min(band_width, positions), device=starts.device)).clamp(0, positions - 1)


_LOSS_KEYWORDS = tuple(inspect.signature(RNNTLoss).parameters)
_JOINT_KEYWORDS = tuple(inspect.signature(JointRNNTLoss).parameters)
