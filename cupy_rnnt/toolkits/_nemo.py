"""NeMo's transducers. The joint's ``forward`` calls its ``joint``, and the loss wraps a module named ``_loss``."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from cupy_rnnt.toolkits._drop_ins import twin_of
from cupy_rnnt.toolkits._joiner import Joiner, Layers, Unfusable, deferring, fuse_joiners
from cupy_rnnt.toolkits._mixins import Mixin, lineage, mix_in, require
from cupy_rnnt.torch._private import is_intercepted

_UTILITIES = importlib.import_module("nemo.utils.model_utils")


def fuse(model: Any) -> None:
    _fuse_parts(model)
    # NeMo sets a wrapped training_step on each instance, which would hide ours. Ours applies that wrapper itself.
    wrapper = getattr(vars(model).get("training_step"), "_self_wrapper", None)
    if getattr(wrapper, "__name__", "") == "wrap_training_step":
        del model.training_step
    mix_in(model, Model)


def _fuse_parts(model: Any) -> list[Joiner]:
    """Done at each step too, since ``change_vocabulary`` builds a new joint and a new loss."""
    require(model, "loss")
    # With fuse_loss_wer the joint holds a loss, which is usually the model's.
    losses = {model.loss, getattr(getattr(model, "joint", None), "loss", None) or model.loss}
    for loss in losses:
        require(loss, "_loss")
    twins = {loss: twin_of(loss._loss) for loss in losses}
    joiners = fuse_joiners(model, "joint", Joint)
    for loss, twin in twins.items():
        loss._loss = twin
    return joiners


class Model(Mixin):
    OVERRIDES = ("training_step", "validation_pass", "change_vocabulary")

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        original: Any = super()
        with deferring(_fuse_parts(self)):
            return _UTILITIES.wrap_training_step(original.training_step)(*args, **kwargs)

    def validation_pass(self, *args: Any, **kwargs: Any) -> Any:
        original: Any = super()
        with deferring(_fuse_parts(self), must_join=False):
            return original.validation_pass(*args, **kwargs)

    def change_vocabulary(self, *args: Any, **kwargs: Any) -> Any:
        original: Any = super()
        result = original.change_vocabulary(*args, **kwargs)
        _fuse_parts(self)
        return result


class Joint(Joiner):
    OVERRIDES = ("forward", "joint")
    KIND = "nemo.RNNTJoint"
    FORMULA = ("joint", "joint_after_projection")
    PARTS = ("enc", "pred", "joint_net")
    IDLE_PARTS = ("adapter_layer",)
    NEEDS = ("project_encoder", "project_prednet", "fuse_loss_wer", "log_softmax", "temperature")

    _joining = False  # Decoding calls ``joint`` too, and within a step.

    def layers(self: Any) -> Layers:
        if "nemo.HATJoint" in lineage(self):
            raise Unfusable("HAT scores the blank with a network of its own")
        if "nemo.SampledRNNTJoint" in lineage(self):
            raise Unfusable("it samples the vocabulary")
        if self.is_adapter_available() and self.get_enabled_adapters():
            raise Unfusable("an adapter acts on the sum of the encoder and the predictor")
        if not isinstance(self.joint_net, nn.Sequential) or len(self.joint_net) < 2 or is_intercepted(self.joint_net):
            raise Unfusable("its joint_net is wrapped, or has hooks")
        activation, *rest = self.joint_net
        dropout: Any = rest.pop(0) if type(rest[0]) is nn.Dropout else None
        # NeMo divides by the temperature only where it takes a log-softmax, by default off the GPU.
        normalised = not next(self.joint_net.parameters()).is_cuda if self.log_softmax is None else self.log_softmax
        return Layers(
            activation,
            rest[0] if len(rest) == 1 else nn.Sequential(*rest),
            dropout.p if dropout and dropout.training else 0.0,
            self.temperature if normalised else 1.0,
        )

    def projected(self: Any, encoded: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        encoded, predicted = self.project_encoder(encoded), self.project_prednet(predicted)
        if self.training and getattr(self, "masking_prob", 0) > 0:
            predicted = predicted * (torch.rand(*predicted.shape[:2], 1).to(predicted.device) > self.masking_prob)
        return encoded, predicted

    def stored(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        original: Any = super()
        logits: Tensor = original.joint(encoded, predicted)
        return logits

    def small_parts(self, width: int) -> dict[str, nn.Module]:
        return {**super().small_parts(width), "joint_net": nn.Sequential(nn.Tanh(), nn.Linear(width, width))}

    def joint(self, f: Tensor, g: Tensor) -> Any:
        return self.logits(f, g) if self._joining else self.stored(f, g)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Outside the model's steps, this serves a hand-written training loop. Positional arguments are an export's.
        wanted = self._deferring or self.fuse_loss_wer or (self.training and torch.is_grad_enabled())
        if args or not wanted or kwargs.get("decoder_outputs") is None:
            return super().forward(*args, **kwargs)
        if self.fuse_loss_wer and kwargs.get("compute_wer"):
            loss, *_ = self.forward(**{**kwargs, "compute_wer": False})
            _, *error_rates = super().forward(**{**kwargs, "decoder_outputs": None})
            return loss, *error_rates
        self._joining = True
        self._reached = "nemo.SampledRNNTJoint" in lineage(self)  # It makes its logits without ``joint``.
        try:
            return super().forward(**kwargs)
        finally:
            self._joining = False
