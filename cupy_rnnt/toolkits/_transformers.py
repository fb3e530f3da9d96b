"""transformers' transducers. Their ``forward`` calls ``joint``, and gives slices of it to ``loss_function``."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cupy_rnnt.compat.nemo import RNNTLoss
from cupy_rnnt.toolkits import _accumulation
from cupy_rnnt.toolkits._joiner import JointMixin, Layers, fuse_joiners
from cupy_rnnt.toolkits._mixins import Mixin, lineage, mix_in, require_attributes, unknown_version
from cupy_rnnt.torch._output_layer import Deferred, with_values

_IGNORED = -100  # transformers' label for padding.
# Nemotron's forward passes its loss no keywords, so the caller's reduction goes round it.
_REDUCTION: contextvars.ContextVar[str | None] = contextvars.ContextVar("reduction", default=None)


def fuse(model: Any) -> None:
    _fuse_parts(model)
    mix_in(model, Model)
    _accumulation.prepare_trainers()  # One may exist already.


def _loss(module: RNNTLoss, logits: Tensor, labels: Tensor, frames: Tensor, counts: Tensor) -> Tensor:
    if logits.dim() == 3:  # With no labels at all, the model has squeezed that axis away.
        logits = logits.unsqueeze(2)
    # A device map may leave them on the first GPU, and the logits on the last. Empty labels come as floats.
    loss: Tensor = module(logits, *(tensor.to(logits.device, torch.int64) for tensor in (labels, frames, counts)))
    return _accumulation.weighed(loss, str(module.reduction), counts)


def rnnt_loss(
    logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    label_lengths: Tensor,
    blank_token_id: int,
    reduction: str = "mean_volume",
    **kwargs: Any,
) -> Tensor:
    return _loss(RNNTLoss(blank_token_id, reduction), logits, labels, logit_lengths, label_lengths)


def tdt_loss(
    token_logits: Tensor,
    duration_logits: Tensor,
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
    return _loss(module, torch.cat([token_logits, duration_logits], -1), labels, logit_lengths, label_lengths)


def nemotron_loss(
    logits: Tensor, labels: Tensor, encoder_outputs: Any, *, config: Any, reduction: str = "mean_volume"
) -> Tensor:
    """Compute Parakeet's RNN-T loss for a Nemotron model, to which transformers gives no transducer loss."""
    mask = encoder_outputs.attention_mask
    frames = torch.full((len(logits),), logits.shape[1]) if mask is None else mask.sum(-1)
    module = RNNTLoss(config.blank_token_id, _REDUCTION.get() or reduction)
    return _loss(module, logits, labels, frames, _before_padding(labels, config))


def _before_padding(labels: Tensor, config: Any) -> Tensor:
    """Count each row's labels. The padding token may be a class too, so only a run of it at the end is padding."""
    paddings = [token for token in (config.pad_token_id, config.blank_token_id, _IGNORED) if token is not None]
    is_label = ~torch.isin(labels, labels.new_tensor(paddings))
    return (is_label.flip(-1).cumsum(-1) > 0).sum(-1)


_TWINS: dict[str, Any] = {"ParakeetForRNNTLoss": rnnt_loss, "ParakeetForTDTLoss": tdt_loss}


def _twin_of(model: Any, loss: Any) -> Any:
    if isinstance(loss, functools.partial):
        return functools.partial(_twin_of(model, loss.func), *loss.args, **loss.keywords)
    if loss in (*_TWINS.values(), nemotron_loss):
        return loss
    name = getattr(loss, "__name__", type(loss).__name__)
    if not getattr(loss, "__module__", "").startswith("transformers."):
        raise TypeError(
            f"The model's loss_function is {name}, which cannot be fused. Keep the model's own, with "
            "functools.partial for its options, or leave the model unfused."
        )
    if name == "ForCausalLMLoss" and _joint_of(model) is not Joint:  # What transformers falls back to.
        return functools.partial(nemotron_loss, config=model.config)
    if name not in _TWINS or _defaults(loss) != _defaults(_TWINS[name]):
        raise unknown_version(model, f"its loss is {name}{inspect.signature(loss)}")
    return _TWINS[name]


def _defaults(function: Any) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def _joint_of(model: Any) -> type[Joint]:
    return next(_JOINTS[name] for name in lineage(model) if name in _JOINTS)


def _fuse_parts(model: Any) -> None:
    """Fuse the joiner and swap the loss. Each step does so again, since either may have been replaced."""
    if _joint_of(model) is not Joint and model.loss_type is None and "_loss_function" not in vars(model):
        model.loss_function = functools.partial(nemotron_loss, config=model.config)  # Before transformers warns.
    require_attributes(model, "loss_function")
    loss = _twin_of(model, model.loss_function)
    fuse_joiners(model, "joint", _joint_of(model))
    model.loss_function = loss


class Model(Mixin):
    OVERRIDES = ("forward",)

    accepts_loss_kwargs = _accumulation.Declined()

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        replica.trainer_step = _accumulation.step_of_replica()
        return replica

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(super().forward).bind(*args, **kwargs).arguments if args else kwargs
        if given.get("labels") is None:
            return _with_logits(super().forward(*args, **kwargs), with_values)
        _fuse_parts(self)
        step = vars(self).get("trainer_step")
        with _accumulation.within(step) if step else contextlib.nullcontext():
            if _joint_of(self) is Joint:
                output = super().forward(*args, **kwargs)
            else:
                token = _REDUCTION.set(kwargs.get("reduction"))
                try:
                    output = super().forward(*args, **kwargs)
                finally:
                    _REDUCTION.reset(token)
        # In evaluation they stay, and cost nothing unless a metric reads them.
        return _with_logits(output, lambda _: None) if self.training or torch.is_grad_enabled() else output

    def transducer_label_counts(self: Any, labels: Tensor) -> Tensor:
        """Count each utterance's labels, as the model's loss does."""
        if _joint_of(self) is not Joint:
            return _before_padding(labels, self.config)
        is_tdt = "transformers.ParakeetForTDT" in lineage(self)
        counts: Tensor = (labels != (self.config.pad_token_id if is_tdt else self.config.blank_token_id)).sum(-1)
        return counts


def _with_logits(output: Any, replace: Any) -> Any:
    """Replace the logits, if they are deferred. A tuple leaves out None."""
    if isinstance(output, tuple):
        items = (replace(item) if isinstance(item, Deferred) else item for item in output)
        return tuple(item for item in items if item is not None)
    if isinstance(getattr(output, "logits", None), Deferred):
        return dataclasses.replace(output, logits=replace(output.logits))
    return output


class Joint(JointMixin):
    OVERRIDES = ("forward",)
    KIND = "transformers.ParakeetRNNTJointNetwork"
    FORMULA = ("forward",)
    PARTS = ("head",)
    NEEDS = ("activation",)

    def layers(self: Any, device: torch.device) -> Layers:
        return Layers(self.activation, self.head)

    def projected(self, encoded: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        return encoded, predicted

    def own_logits(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        logits: Tensor = super().forward(predicted[:, None], encoded[:, :, None])
        return logits

    def forward(self, decoder_hidden_states: Tensor, encoder_hidden_states: Tensor) -> Any:
        predicted, encoded = decoder_hidden_states, encoder_hidden_states
        if encoded.dim() == predicted.dim() == 4 and encoded.shape[2] == predicted.shape[1] == 1:
            return self.logits(encoded.squeeze(2), predicted.squeeze(1))
        return super().forward(predicted, encoded)


class StreamingJoint(Joint):
    KIND = "transformers.NemotronAsrStreamingRNNTJointNetwork"


class PromptedJoint(Joint):
    KIND = "transformers.Nemotron3_5AsrRNNTJointNetwork"


_JOINTS = {
    "transformers.ParakeetForRNNT": Joint,
    "transformers.NemotronAsrStreamingForRNNT": StreamingJoint,
    "transformers.Nemotron3_5AsrForRNNT": PromptedJoint,
}
