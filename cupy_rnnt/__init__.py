"""Fast, exact transducer (RNN-T) losses for NumPy, CuPy and any DLPack array.

The differentiable PyTorch forms are in :mod:`cupy_rnnt.torch`, and other libraries' signatures in
:mod:`cupy_rnnt.compat`. Importing this package imports neither CuPy nor PyTorch.
"""

from cupy_rnnt._arrays.functions import (
    ctc_align,
    ctc_loss,
    ctc_loss_and_grad,
    rnnt_align,
    rnnt_loss,
    rnnt_loss_and_grad,
    rnnt_occupancy,
)
from cupy_rnnt._arrays.joiners import (
    additive_rnnt_loss,
    additive_rnnt_loss_and_grad,
    choose_band_starts,
    joint_rnnt_align,
    joint_rnnt_loss,
    joint_rnnt_loss_and_grad,
    joint_rnnt_occupancy,
)
from cupy_rnnt._arrays.plot import plot_alignment
from cupy_rnnt._losses import Alignment
from cupy_rnnt._topology import TDT, MultiBlank

__version__ = "0.3.0"

__all__ = [
    "TDT",
    "Alignment",
    "MultiBlank",
    "additive_rnnt_loss",
    "additive_rnnt_loss_and_grad",
    "choose_band_starts",
    "ctc_align",
    "ctc_loss",
    "ctc_loss_and_grad",
    "joint_rnnt_align",
    "joint_rnnt_loss",
    "joint_rnnt_loss_and_grad",
    "joint_rnnt_occupancy",
    "plot_alignment",
    "rnnt_align",
    "rnnt_loss",
    "rnnt_loss_and_grad",
    "rnnt_occupancy",
]
