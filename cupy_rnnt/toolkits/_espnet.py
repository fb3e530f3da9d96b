"""ESPnet's two transducer ASR models. Both give the result of ``joint_network`` to ``criterion_transducer``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cupy_rnnt.compat.warprnnt_pytorch import RNNTLoss
from cupy_rnnt.toolkits._drop_ins import twin_of
from cupy_rnnt.toolkits._joiner import JointMixin, Layers, fuse_joiners
from cupy_rnnt.toolkits._mixins import Mixin, mix_in, require_attributes


def fuse(model: Any) -> None:
    if not getattr(model, "use_transducer_decoder", True):
        raise TypeError(f"This {type(model).__name__} has no joint network. Fuse one built with decoder: transducer.")
    if getattr(model, "use_k2_pruned_loss", False):
        raise TypeError(
            "A model with use_k2_pruned_loss cannot be fused. Turn that off to train on the exact loss, or keep it "
            'and call cupy_rnnt.compat.install("k2") beside the real k2.'
        )
    _fuse_parts(model)
    mix_in(model, Model)


def _fuse_parts(model: Any) -> None:
    """Fuse the joiner and swap the loss. Each step does so again, since either may have been replaced."""
    require_attributes(model, "criterion_transducer")
    if model.criterion_transducer is None:  # asr_transducer's model makes it at the first step.
        require_attributes(model, "fastemit_lambda")
        loss: Any = RNNTLoss(reduction="mean", fastemit_lambda=model.fastemit_lambda)
    else:
        loss = twin_of(model.criterion_transducer)
    fuse_joiners(model, "joint_network", Joint)
    model.criterion_transducer = loss


class Model(Mixin):
    OVERRIDES = ("forward",)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        _fuse_parts(self)
        return super().forward(*args, **kwargs)


class Joint(JointMixin):
    OVERRIDES = ("forward",)
    KIND = "espnet2.JointNetwork"
    FORMULA = ("forward",)
    PARTS = ("lin_enc", "lin_dec", "lin_out")
    NEEDS = ("joint_activation",)

    def layers(self: Any, device: torch.device) -> Layers:
        return Layers(self.joint_activation, self.lin_out)

    def projected(self: Any, encoded: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        return self.lin_enc(encoded), self.lin_dec(predicted)

    def own_logits(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        logits: Tensor = super().forward(encoded[:, :, None], predicted[:, None])
        return logits

    def forward(self, enc_out: Tensor, dec_out: Tensor, *args: Any, **kwargs: Any) -> Any:
        # A validation step also decodes, with fewer axes.
        is_lattice = enc_out.dim() == dec_out.dim() == 4 and enc_out.shape[2] == dec_out.shape[1] == 1
        if is_lattice and not args and not kwargs:
            return self.logits(enc_out.squeeze(2), dec_out.squeeze(1))
        return super().forward(enc_out, dec_out, *args, **kwargs)
