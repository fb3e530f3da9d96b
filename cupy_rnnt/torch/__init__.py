"""The losses for PyTorch tensors: differentiable custom operators that work under ``torch.compile``."""

from cupy_rnnt.torch._functional import (
    additive_rnnt_loss,
    choose_band_starts,
    ctc_align,
    ctc_loss,
    joint_rnnt_align,
    joint_rnnt_loss,
    joint_rnnt_occupancy,
    rnnt_align,
    rnnt_loss,
    rnnt_occupancy,
)
from cupy_rnnt.torch._modules import JointRNNTLoss, RNNTLoss

__all__ = [
    "JointRNNTLoss",
    "RNNTLoss",
    "additive_rnnt_loss",
    "choose_band_starts",
    "ctc_align",
    "ctc_loss",
    "joint_rnnt_align",
    "joint_rnnt_loss",
    "joint_rnnt_occupancy",
    "rnnt_align",
    "rnnt_loss",
    "rnnt_occupancy",
]
