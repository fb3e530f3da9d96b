"""What is done to every toolkit's joiner: it defers its logits, so that a loss of ours never needs them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cupy_rnnt.toolkits._activations import activation_name
from cupy_rnnt.toolkits._mixins import (
    Mixin,
    empty_instance,
    is_replaced,
    lineage,
    mix_in,
    name_of,
    own_classes,
    require_attributes,
    unknown_version,
)
from cupy_rnnt.torch import _private
from cupy_rnnt.torch._output_layer import Hidden, fused_inputs, is_zeros_hook, log_softmax, logits_of
from cupy_rnnt.torch._unfused import Unfusable, warn_once

_TRIAL_WIDTH = 4
_FLAT_PARAMETER = "_flat_param"  # FSDP's, which holds the others.
_DEVICE_HOOKS = "accelerate.ModelHook", "accelerate.AlignDevicesHook"


class Layers(NamedTuple):
    """What follows the sum: ``output(dropout(activation(sum))) / temperature``, and perhaps a log-softmax."""

    activation: Callable[[Tensor], Tensor]
    output: nn.Module
    dropout: float = 0.0
    temperature: float = 1.0
    normalised: bool = False


class JointMixin(Mixin):
    """A toolkit's subclass describes its joiner here, and overrides one of its methods to call ``logits``."""

    KIND = ""  # The toolkit's class, as ``lineage`` names it.
    FORMULA: tuple[str, ...] = ()  # The methods that deferring goes round.
    PARTS: tuple[str, ...] = ()  # The submodules that hold its parameters.
    IDLE_PARTS: tuple[str, ...] = ()  # Further ones, which ``layers`` refuses while they are in use.
    NEEDS: tuple[str, ...] = ()  # The other attributes that are read.

    def layers(self: Any, device: torch.device) -> Layers:
        """Describe what follows the sum, for logits on that device. Raise ``Unfusable`` if it cannot be described."""
        raise NotImplementedError

    def projected(self: Any, encoded: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the two terms of the sum, from [B, T, D] and [B, U + 1, D]."""
        raise NotImplementedError

    def own_logits(self: Any, encoded: Tensor, predicted: Tensor) -> Tensor:
        """Compute the logits with the toolkit's own code, from [B, T, D] and [B, U + 1, D]."""
        raise NotImplementedError

    def small_parts(self, width: int) -> dict[str, nn.Module]:
        """Make stand-ins for ``PARTS``, for a trial."""
        return {name: nn.Linear(width, width) for name in self.PARTS}

    def logits(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        """Defer the logits, unless there is no lattice to spare, as in decoding, or the model is being exported."""
        if _private.is_exporting() or _private.is_tracing():
            return self.own_logits(encoded, predicted)
        if 1 in (encoded.shape[1], predicted.shape[1]) or len(encoded) != len(predicted):
            return self.own_logits(encoded, predicted)
        logits: Tensor = self._deferred(encoded, predicted)
        return logits

    @_private.untraced
    def _deferred(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        try:
            layers, activation = self.examined(encoded.device)
        except Unfusable as obstacle:
            warn_once(self, obstacle)
        else:
            return self.after_sum(layers, activation, *self.projected(encoded, predicted))
        return self.own_logits(encoded, predicted)

    def after_sum(self, layers: Layers, activation: str, encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
        """Apply the layers to the sum of the two projected sides. The result is deferred if it can be."""
        hidden = Hidden(encoder_out, predictor_out, activation, layers.dropout, owner=self)
        logits: Tensor = logits_of(layers.output, hidden)
        logits = logits if layers.temperature == 1 else logits / layers.temperature
        return log_softmax(logits) if layers.normalised else logits

    def examined(self, device: torch.device) -> tuple[Layers, str]:
        """Return the layers and the activation's name. Modes, hooks and adapters change, so each step asks again."""
        layers = self.layers(device)
        for name in self.FORMULA:
            if self.subclass_overrides(name) or (name in vars(self) and name not in self.OVERRIDES):
                raise Unfusable(f"its {name} is overridden", "keep the toolkit's, or call JointRNNTLoss in yours")
        for name, _ in self.named_parameters():
            if name.partition(".")[0] not in (*self.PARTS, *self.IDLE_PARTS, _FLAT_PARAMETER):
                raise Unfusable(f"it has a further parameter, {name}", "keep to the toolkit's own parameters")
        require_unwatched(layers.activation, "activation")
        if activation := activation_name(layers.activation):
            return layers, activation
        raise Unfusable(
            f"the fused joiner does not have its activation, {layers.activation}",
            "choose one that docs/joiner.md lists, with PyTorch's default constants",
        )

    def subclass_overrides(self, name: str) -> bool:
        classes = own_classes(self)
        original = next(cls for cls in reversed(classes) if name_of(cls) == self.KIND)
        return any(name in vars(cls) for cls in classes[: classes.index(original)])


def affine_form(layer: nn.Module, encoder_out: Tensor, predictor_out: Tensor) -> tuple[Any, Any]:
    """Find the weight and the bias that a layer applies to the sum of these two. Raise ``Unfusable`` if it has none."""
    if _private.is_plain(layer):
        return layer.weight, layer.bias
    if inputs := fused_inputs(logits_of(layer, Hidden(encoder_out, predictor_out, "identity"))):
        return inputs.weight, inputs.bias
    raise Unfusable("its output layer does not use its input", "give it one that does")


def require_unwatched(part: Any, name: str) -> None:
    """Raise ``Unfusable`` if a part has a hook or a wrapper, since the fused loss does its work without calling it."""
    if not isinstance(part, nn.Module):
        return
    is_placed = name_of(type(vars(part).get("_hf_hook"))) in _DEVICE_HOOKS
    is_wrapped = "forward" in vars(part) and not is_placed
    if is_wrapped or _private.has_global_hook() or not all(map(is_zeros_hook, _private.hooks_of(part))):
        raise Unfusable(f"its {name} is wrapped, or has a hook", "remove that, or move it to the output layer")


def fuse_joiners(model: nn.Module, attribute: str, mixin: type[JointMixin]) -> None:
    """Fuse the model's joiner. It may be in a wrapper, and peft's may hold several copies."""
    require_attributes(model, attribute)
    joiners: list[Any] = [part for part in getattr(model, attribute).modules() if mixin.KIND in lineage(part)]
    if not joiners:
        raise unknown_version(
            model, f"its {attribute} is a {type(getattr(model, attribute)).__name__}, not a {mixin.KIND}"
        )
    for joiner in joiners:
        if isinstance(joiner, mixin):
            continue
        require_attributes(joiner, *mixin.FORMULA, *mixin.PARTS, *mixin.NEEDS)
        if replaced := [name for name in mixin.OVERRIDES if is_replaced(joiner, name)]:
            warn_once(joiner, Unfusable(f"its {replaced[0]} is replaced on the instance", "call fuse before that"))
            continue
        obstacle = _trial(joiner, mixin)
        mix_in(joiner, mixin)
        if obstacle:
            warn_once(joiner, obstacle)


def _trial(joiner: nn.Module, mixin: type[JointMixin]) -> Unfusable | None:
    """Compare the toolkit's code with our description of it, on a copy with small layers, which touches nothing."""
    cpu = torch.device("cpu")
    copy: Any = empty_instance(mixin, type(joiner))
    vars(copy).update(vars(joiner), training=True)
    try:
        copy.examined(cpu)
    except Unfusable as obstacle:
        return obstacle
    with torch.random.fork_rng([]), cpu, torch.autocast("cpu", enabled=False), torch.no_grad():
        vars(copy).update({name: part.double() for name, part in copy.small_parts(_TRIAL_WIDTH).items()})
        encoded, predicted = torch.randn(2, 2, 8, _TRIAL_WIDTH, dtype=torch.float64)
        with torch.random.fork_rng([]):
            theirs = copy.own_logits(encoded, predicted)
        layers, (first, second) = copy.layers(cpu), copy.projected(encoded, predicted)
        ours = layers.output(layers.activation(first[:, :, None] + second[:, None])) / layers.temperature
    if theirs.shape != ours.shape or not torch.allclose(theirs.log_softmax(-1), ours.log_softmax(-1)):
        raise unknown_version(joiner, "it does more than add, activate and project")
    return None
