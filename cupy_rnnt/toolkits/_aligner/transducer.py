"""What ``align`` needs from a toolkit's transducer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from cupy_rnnt._core.options import Topology
from cupy_rnnt.toolkits._activations import activation_name
from cupy_rnnt.toolkits._aligner.transcript import Token
from cupy_rnnt.toolkits._joiner import JointMixin, affine_form
from cupy_rnnt.torch._unfused import Unfusable

_CHECKED = 4  # Frames, and predictor states, on which the joiner's description is compared with the joiner.


class Transducer(Protocol):
    sample_rate: int
    frame_samples: int  # The samples from one of the encoder's frames to the next.
    blank: int
    topology: Topology
    joint: Any
    description: type[JointMixin]

    def tokenize(self, text: str) -> list[Token] | None:
        """None if the text needs a token that is unknown, or reserved."""

    def encode(self, samples: Tensor) -> Tensor:
        """[1, T, D], from mono samples on the CPU."""

    def predict(self, labels: Tensor) -> Tensor:
        """[B, U + 1, D], from labels [B, U] on the CPU."""

    def logits(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        """The toolkit's own [1, T, U + 1, V]."""


class JoinerInputs(NamedTuple):
    encoder_out: Tensor
    predictor_out: Tensor
    weight: Tensor
    bias: Tensor
    activation: str


def read_joiner(model: Transducer, encoded: Tensor, predicted: Tensor) -> JoinerInputs:
    """The fused joiner's inputs, in float32, whether or not the model is fused."""
    try:
        layers = model.description.layers(model.joint, encoded.device)
        sides = model.description.projected(model.joint, encoded, predicted)
        weight, bias = affine_form(layers.output, *sides)
    except Unfusable as error:
        raise _refusal(str(error)) from None
    activation = activation_name(layers.activation)
    if activation is None:
        raise _refusal(f"the fused joiner does not have its activation, {layers.activation}")
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    encoder_out, predictor_out = (side.float().to(weight.device) for side in sides)
    inputs = JoinerInputs(
        encoder_out, predictor_out, weight.float() / layers.temperature, bias.float() / layers.temperature, activation
    )
    _compare(inputs, layers.activation, model.logits(encoded[:, :_CHECKED], predicted[:, :_CHECKED]), sides[0].dtype)
    return inputs


def _compare(inputs: JoinerInputs, activation: Callable[[Tensor], Tensor], theirs: Tensor, dtype: torch.dtype) -> None:
    """A subclass or a hook may compute something else, which would give wrong times in silence."""
    hidden = activation(inputs.encoder_out[:, :_CHECKED, None] + inputs.predictor_out[:, None, :_CHECKED])
    ours = torch.nn.functional.linear(hidden, inputs.weight, inputs.bias).float()
    # Wide enough for TF32, and for the half types' rounding of the largest logit.
    allowed = max(4e-3, 8 * torch.finfo(dtype).eps) * float(ours.nan_to_num(0, 0, 0).abs().max())
    if theirs.shape != ours.shape or not torch.allclose(
        theirs.to(ours).log_softmax(-1), ours.log_softmax(-1), rtol=0, atol=allowed + 1e-5, equal_nan=True
    ):
        raise _refusal("it does more than add, activate and project")


def _refusal(reason: str) -> TypeError:
    return TypeError(
        f"The model's joiner cannot be aligned without its logits, since {reason}. Make the logits of short segments, "
        "and call cupy_rnnt.torch.rnnt_align."
    )
