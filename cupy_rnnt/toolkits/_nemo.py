"""NeMo's transducers. The joint's ``forward`` calls its ``joint``, and the loss wraps a module named ``_loss``."""

from __future__ import annotations

import copy
import importlib
from typing import Any

import torch
from torch import Tensor, nn

from cupy_rnnt._core.checks import warn
from cupy_rnnt.toolkits._drop_ins import twin_of
from cupy_rnnt.toolkits._joiner import JointMixin, Layers, fuse_joiners, require_unwatched
from cupy_rnnt.toolkits._mixins import Mixin, lineage, mix_in, require_attributes
from cupy_rnnt.torch._output_layer import Deferred
from cupy_rnnt.torch._private import has_global_hook, is_intercepted, untraced
from cupy_rnnt.torch._unfused import Unfusable

_UTILITIES = importlib.import_module("nemo.utils.model_utils")
_LOSSES = importlib.import_module("nemo.collections.asr.losses.rnnt")
_BATCH = "encoder_outputs", "decoder_outputs", "encoder_lengths", "transcripts", "transcript_lengths"


class LossWarning(UserWarning):
    """Beside peft, NeMo drops every warning whose class is exactly UserWarning."""


def fuse(model: Any) -> None:
    if _has_lost_its_loss(model):
        _restore_loss(model)
    _fuse_parts(model)
    # NeMo sets a wrapped training_step on each instance, which would hide ours. Ours applies that wrapper itself.
    wrapper = getattr(vars(model).get("training_step"), "_self_wrapper", None)
    if getattr(wrapper, "__name__", "") == "wrap_training_step":
        del model.training_step
    mix_in(model, Model)


def _fuse_parts(model: Any) -> None:
    """Fuse the joiner and swap the loss. Each step does so again, since either may have been replaced."""
    require_attributes(model, "loss")
    # With fuse_loss_wer the joint holds a loss, which is usually the model's.
    losses = {model.loss, getattr(getattr(model, "joint", None), "loss", None) or model.loss}
    for loss in losses:
        require_attributes(loss, "_loss")
    twins = {loss: twin_of(loss._loss) for loss in losses}
    fuse_joiners(model, "joint", Joint)
    for loss, twin in twins.items():
        loss._loss = twin


def _has_lost_its_loss(model: Any) -> bool:
    """Whether the loss is one that ``change_vocabulary`` builds: the default, or the configured one half built."""
    require_attributes(model, "loss", "joint")
    require_attributes(model.loss, "_loss")
    name, options = model.extract_rnnt_loss_cfg(model.cfg.get("loss"))
    needs_k2 = name.startswith("graph_")  # Those cannot be fused, so there is nothing to restore.
    if needs_k2 or model.loss.reduction != "mean_batch" or not hasattr(model.joint, "num_classes_with_blank"):
        return False
    last = model.joint.num_classes_with_blank - 1
    rebuilt = (_LOSSES.RNNTLoss(last, "mean_batch", *choice) for choice in ((name, options), ()))
    return _settings(model.loss) in map(_settings, rebuilt)


def _restore_loss(model: Any) -> None:
    """Build the loss as the model's constructor does. NeMo's ``change_vocabulary`` forgets some or all of that."""
    name, options = model.extract_rnnt_loss_cfg(model.cfg.get("loss"))
    blank = model.joint.num_classes_with_blank - 1 - (model.joint.num_extra_outputs if name == "tdt" else 0)
    reduction = model.cfg.get("rnnt_reduction", "mean_batch")
    rebuilt, configured = model.loss, _LOSSES.RNNTLoss(blank, reduction, name, options)
    if _settings(rebuilt) == _settings(configured):
        return
    model.loss = configured.train(rebuilt.training)
    if model.joint.loss is rebuilt:
        model.joint.set_loss(configured)
    warn(
        f"NeMo's change_vocabulary dropped the configured loss. fuse has put it back: {name!r}, with blank {blank}, "
        f"reduction {reduction!r} and options {dict(options or {})}.",
        LossWarning,
    )


def _settings(loss: Any) -> tuple[Any, ...]:
    twin = twin_of(loss._loss)
    return loss.reduction, type(twin), {name: value for name, value in vars(twin).items() if name[0] != "_"}


class Model(Mixin):
    OVERRIDES = ("training_step", "validation_pass", "change_vocabulary")

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        original: Any = super()
        _fuse_parts(self)
        return _UTILITIES.wrap_training_step(original.training_step)(*args, **kwargs)

    def validation_pass(self, *args: Any, **kwargs: Any) -> Any:
        original: Any = super()
        _fuse_parts(self)
        return original.validation_pass(*args, **kwargs)

    def change_vocabulary(self, *args: Any, **kwargs: Any) -> Any:
        original: Any = super()
        joint = self.joint
        result = original.change_vocabulary(*args, **kwargs)
        if self.joint is not joint:
            _restore_loss(self)
        _fuse_parts(self)
        return result


class Joint(JointMixin):
    OVERRIDES = ("forward", "joint")
    KIND = "nemo.RNNTJoint"
    FORMULA = ("joint", "joint_after_projection")
    PARTS = ("enc", "pred", "joint_net")
    IDLE_PARTS = ("adapter_layer",)
    NEEDS = ("project_encoder", "project_prednet", "fuse_loss_wer", "log_softmax", "temperature")

    def layers(self: Any, device: torch.device) -> Layers:
        if "nemo.HATJoint" in lineage(self):
            raise Unfusable("HAT scores the blank with a network of its own", "use RNNTJoint")
        if "nemo.SampledRNNTJoint" in lineage(self):
            raise Unfusable("it samples the vocabulary", "use RNNTJoint, which then needs no sampling")
        if self.is_adapter_available() and self.get_enabled_adapters():
            raise Unfusable("an adapter acts on the sum of the encoder and the predictor", "adapt those two instead")
        if type(self.joint_net).forward is not nn.Sequential.forward or len(self.joint_net) < 2:
            raise Unfusable("its joint_net is wrapped", "wrap the joint or the output layer instead")
        require_unwatched(self.joint_net, "joint_net")
        activation, *rest = self.joint_net
        dropout: Any = rest.pop(0) if type(rest[0]) is nn.Dropout and rest[0].p < 1 else None
        require_unwatched(dropout, "dropout")
        # NeMo divides by the temperature only where it takes a log-softmax, by default off the GPU.
        normalised = device.type != "cuda" if self.log_softmax is None else self.log_softmax
        return Layers(
            activation,
            rest[0] if len(rest) == 1 else nn.Sequential(*rest),
            dropout.p if dropout and dropout.training else 0.0,
            self.temperature if normalised else 1.0,
            normalised,
        )

    def projected(self: Any, encoded: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        encoded, predicted = self.project_encoder(encoded), self.project_prednet(predicted)
        if self.training and getattr(self, "masking_prob", 0) > 0:
            predicted = predicted * (torch.rand(*predicted.shape[:2], 1).to(predicted.device) > self.masking_prob)
        return encoded, predicted

    def own_logits(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        original: Any = super()
        logits: Tensor = original.joint(encoded, predicted)
        return logits

    def small_parts(self, width: int) -> dict[str, nn.Module]:
        return {**super().small_parts(width), "joint_net": nn.Sequential(nn.Tanh(), nn.Linear(width, width))}

    def joint(self, f: Tensor, g: Tensor) -> Tensor:
        return self.logits(f, g)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        original: Any = super()
        batch = [kwargs.get(name) for name in _BATCH]
        is_complete = not args and all(part is not None for part in batch)
        if not (self.fuse_loss_wer and is_complete and (examined := self._examined_for_one_call(batch[0]))):
            return original.forward(*args, **kwargs)
        loss = self._loss_of_batch(examined, *batch)
        _, *error_rates = original.forward(**{**kwargs, "decoder_outputs": None})
        return loss, *error_rates

    @untraced
    def _examined_for_one_call(self: Any, encoded: Tensor) -> tuple[Layers, str] | None:
        """Examine the joiner. Return None if ``_loss_of_batch`` cannot replace NeMo's loop over sub-batches."""
        if (
            self.subclass_overrides("forward")
            or "joint" in vars(self)
            or self.loss is None
            or not self.fused_batch_size
        ):
            return None
        try:
            layers, activation = self.examined(encoded.device)
        except Unfusable:
            return None
        return (layers, activation) if _is_the_same_at_each_call(layers.output) else None

    @untraced
    def _loss_of_batch(
        self: Any, examined: Any, encoded: Tensor, predicted: Tensor, frames: Tensor, labels: Tensor, counts: Tensor
    ) -> Any:
        """Compute the loss in one fused call, or by sub-batches if a trial on one cell shows that logits are stored.

        The projections always go by NeMo's sub-batches, because a hook or a mask may depend on them.
        """
        size, frame_list, count_list = self.fused_batch_size, frames.tolist(), counts.tolist()
        cuts = [slice(start, start + size) for start in range(0, len(encoded), size)]
        sides = [
            self.projected(encoded[cut, :, : max(frame_list[cut])].mT, predicted[cut, :, : max(count_list[cut]) + 1].mT)
            for cut in cuts
        ]
        if len(cuts) > 1 and isinstance(self.after_sum(*examined, *(side[:1, :1] for side in sides[0])), Deferred):
            cuts, sides = [slice(None)], [[_padded_together(parts) for parts in zip(*sides, strict=True)]]
        unreduced, losses = copy.copy(self.loss), []
        unreduced.reduction = None
        for cut, pair in zip(cuts, sides, strict=True):
            given = {"targets": labels[cut], "input_lengths": frames[cut], "target_lengths": counts[cut]}
            losses.append(unreduced(log_probs=self.after_sum(*examined, *pair), **given))
        return self.loss.reduce(losses, [counts])


def _is_the_same_at_each_call(layer: nn.Module) -> bool:
    """Whether a layer is made of PyTorch's and peft's own modules, with no hook and no buffer."""
    parts = list(layer.modules())
    is_known = all(type(part).__module__.startswith(("torch.nn.", "peft.")) for part in parts)
    return is_known and not (any(map(is_intercepted, parts)) or has_global_hook() or [*layer.buffers()])


def _padded_together(parts: tuple[Tensor, ...]) -> Tensor:
    longest = max(part.shape[1] for part in parts)
    return torch.cat([nn.functional.pad(part, (0, 0, 0, longest - part.shape[1])) for part in parts])
