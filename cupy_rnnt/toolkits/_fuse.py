"""``fuse``: finding the transducers in a model, and the module that knows each."""

from __future__ import annotations

import importlib
from typing import TypeVar

from torch import nn

from cupy_rnnt.toolkits._mixins import lineage
from cupy_rnnt.toolkits._versions import needs_version

Module = TypeVar("Module", bound=nn.Module)

# Models are known by name, so that no toolkit is imported. Their subclasses count.
_MODULES = {
    "transformers.ParakeetForRNNT": "_transformers",
    "transformers.NemotronAsrStreamingForRNNT": "_transformers",
    "transformers.Nemotron3_5AsrForRNNT": "_transformers",
    "nemo.EncDecRNNTModel": "_nemo",
    "espnet2.ESPnetASRModel": "_espnet",
    "espnet2.ESPnetASRTransducerModel": "_espnet",
}


def transducers_in(model: object) -> dict[nn.Module, str]:
    """Find the transducers in a model, each with the name of the file here that knows it."""
    parts = list(model.modules()) if isinstance(model, nn.Module) else []
    if any("transformers.ParakeetForTDT" in lineage(part) for part in parts):  # It came first, with another joiner.
        needs_version("transformers", "5.12.0", "Using ParakeetForTDT here")
    return {part: _MODULES[name] for part in parts for name in lineage(part) if name in _MODULES}


def fuse(model: Module) -> Module:
    """Make a model's own training step use the fused loss, and never build the logits. Return the same model.

    Decoding and the ``state_dict`` do not change. Nor do the loss and the gradients, except that dropout in the joiner
    draws other masks, and where docs/toolkits.md says so. The model may be inside a wrapper, such as peft's. A joiner
    that cannot be fused gets this library's loss on stored logits, and one warning.

    Raises
    ------
    TypeError
        The model, or its loss, is not one that is known here.
    RuntimeError
        This version of the toolkit is too old, or connects its joiner and its loss in another way.
    """
    found = transducers_in(model)
    if not found:
        raise TypeError(
            f"model must be a transducer of transformers, NeMo or ESPnet; got {type(model).__name__}. "
            "In any other model, call cupy_rnnt.torch.JointRNNTLoss in place of the joiner and the loss."
        )
    for part, module in found.items():
        importlib.import_module(f"{__package__}.{module}").fuse(part)
    return model
