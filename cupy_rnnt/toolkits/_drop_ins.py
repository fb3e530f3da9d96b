"""Our twin of a toolkit's loss module. Each takes deferred logits as well as stored ones."""

from __future__ import annotations

import inspect

from torch import nn

from cupy_rnnt.compat import nemo, warprnnt_pytorch
from cupy_rnnt.toolkits._mixins import name_of

_TWINS: dict[str, type[nn.Module]] = {
    "nemo.RNNTLossNumba": nemo.RNNTLossNumba,
    "nemo.RNNTLossPytorch": nemo.RNNTLossNumba,
    "nemo.TDTLossNumba": nemo.TDTLossNumba,
    "nemo.TDTLossPytorch": nemo.TDTLossNumba,
    "nemo.MultiblankRNNTLossNumba": nemo.MultiblankRNNTLossNumba,
    "nemo.MultiblankRNNTLossPytorch": nemo.MultiblankRNNTLossNumba,
    "espnet2.MultiblankRNNTLossNumba": nemo.MultiblankRNNTLossNumba,
    "warprnnt_numba.RNNTLossNumba": nemo.RNNTLossNumba,
    "warprnnt_pytorch.RNNTLoss": warprnnt_pytorch.RNNTLoss,
}


def twin_of(loss: nn.Module) -> nn.Module:
    """Build our loss with the same options. A subclass of a known loss is refused, since it may compute anything."""
    if type(loss) in _TWINS.values():
        return loss
    twin = _TWINS.get(name_of(type(loss)))
    if twin is None:
        raise TypeError(
            f"The model's loss is a {name_of(type(loss))}, which cannot be fused. Choose the toolkit's RNN-T, TDT or "
            "multi-blank loss, or leave the model unfused."
        )
    return twin(**{name: getattr(loss, name) for name in inspect.signature(twin).parameters if hasattr(loss, name)})
