"""transformers' Parakeet models. Their ``forward`` calls ``joint``, and gives slices of it to ``loss_function``."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cupy_rnnt.compat.nemo import RNNTLoss
from cupy_rnnt.toolkits._joiner import Joiner, Layers, deferring, fuse_joiners
from cupy_rnnt.toolkits._mixins import Mixin, mix_in, moved, require
from cupy_rnnt.torch._deferred import DeferredLogits, Logits, join_classes


def fuse(model: Any) -> None:
    _fuse_parts(model)
    mix_in(model, Model)


def rnnt_loss(
    logits: Logits,
    labels: Tensor,
    logit_lengths: Tensor,
    label_lengths: Tensor,
    blank_token_id: int,
    reduction: str = "mean_volume",
    **kwargs: Any,
) -> Tensor:
    loss: Tensor = RNNTLoss(blank_token_id, reduction)(logits, labels, logit_lengths, label_lengths)
    return loss


def tdt_loss(
    token_logits: Logits,
    duration_logits: Logits,
    labels: Tensor,
    logit_lengths: Tensor,
    label_lengths: Tensor,
    blank_token_id: int,
    durations: Sequence[int],
    sigma: float = 0.0,
    reduction: str = "mean",
    **kwargs: Any,
) -> Tensor:
    module = RNNTLoss(blank_token_id, reduction, "tdt", {"durations": durations, "sigma": sigma})
    loss: Tensor = module(join_classes(token_logits, duration_logits), labels, logit_lengths, label_lengths)
    return loss


_TWINS: dict[str, Any] = {"ParakeetForRNNTLoss": rnnt_loss, "ParakeetForTDTLoss": tdt_loss}


def _twin_of(model: Any, loss: Any) -> Any:
    if isinstance(loss, functools.partial):
        return functools.partial(_twin_of(model, loss.func), *loss.args, **loss.keywords)
    if loss in _TWINS.values():
        return loss
    name = getattr(loss, "__name__", type(loss).__name__)
    if not getattr(loss, "__module__", "").startswith("transformers."):
        raise TypeError(
            f"The model's loss_function is {name}, which cannot be fused. Keep the model's own, with "
            "functools.partial for its options, or leave the model unfused."
        )
    if name not in _TWINS or _defaults(loss) != _defaults(_TWINS[name]):
        raise moved(model, f"its loss is {name}{inspect.signature(loss)}")
    return _TWINS[name]


def _defaults(function: Any) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def _fuse_parts(model: Any) -> list[Joiner]:
    """Done at each step too, since the loss or the joiner may have been replaced."""
    require(model, "loss_function")
    loss = _twin_of(model, model.loss_function)
    joiners = fuse_joiners(model, "joint", Joint)
    model.loss_function = loss
    return joiners


class Model(Mixin):
    OVERRIDES = ("forward",)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(super().forward).bind(*args, **kwargs).arguments if args else kwargs
        # Evaluation returns the logits, for the metrics.
        if given.get("labels") is None or not (self.training or torch.is_grad_enabled()):
            return super().forward(*args, **kwargs)
        with deferring(_fuse_parts(self)):
            output = super().forward(*args, **kwargs)
        if isinstance(output, tuple):
            return tuple(item for item in output if not isinstance(item, DeferredLogits))
        return dataclasses.replace(output, logits=None) if isinstance(output.logits, DeferredLogits) else output


class Joint(Joiner):
    OVERRIDES = ("forward",)
    KIND = "transformers.ParakeetRNNTJointNetwork"
    FORMULA = ("forward",)
    PARTS = ("head",)
    NEEDS = ("activation",)

    def layers(self: Any) -> Layers:
        return Layers(self.activation, self.head)

    def projected(self, encoded: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        return encoded, predicted

    def stored(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        logits: Tensor = super().forward(
            decoder_hidden_states=predicted[:, None], encoder_hidden_states=encoded[:, :, None]
        )
        return logits

    def forward(self, decoder_hidden_states: Tensor, encoder_hidden_states: Tensor) -> Any:
        if not self._deferring:
            return super().forward(decoder_hidden_states, encoder_hidden_states)
        return self.logits(encoder_hidden_states.squeeze(2), decoder_hidden_states.squeeze(1))
