"""Loading a speech model, finding it in a user's module, and leaving it as it was."""

from __future__ import annotations

import contextlib
import importlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from cupy_rnnt.toolkits._aligner.model import SpeechModel
from cupy_rnnt.toolkits._fuse import transducers_in
from cupy_rnnt.toolkits._mixins import lineage

_CTC_MODEL = re.compile(r"transformers\.\w+ForCTC|nemo\.EncDecCTCModel")
_TRANSDUCER_TOOLKITS = {"_transformers": "transformers", "_nemo": "nemo"}
# Switched off while aligning. With the second, NeMo's encoders wait for every other process of a group.
_SWITCHES = ("training", "sync_max_audio_length")


def load_model(name: str) -> tuple[nn.Module, Any]:
    """Load a model by its name, its folder or its .nemo file. Return it with its processor, if it has one."""
    if name.endswith(".nemo"):
        return importlib.import_module("nemo.collections.asr.models").ASRModel.restore_from(name), None
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.from_pretrained(name)
    is_ctc = any(kind.endswith("ForCTC") for kind in config.architectures or ())
    module = (transformers.AutoModelForCTC if is_ctc else transformers.AutoModel).from_pretrained(name)
    _find(module)
    return module, transformers.AutoProcessor.from_pretrained(name)


@contextlib.contextmanager
def opened(module: nn.Module, processor: Any, language: str | None) -> Iterator[SpeechModel]:
    """Run the module's one speech model in evaluation mode. Each part's mode and the random state come back."""
    part, kind = _find(module)
    cards = {parameter.device for parameter in part.parameters() if parameter.is_cuda}
    switched = [(own, name) for own in module.modules() for name in _SWITCHES if vars(own).get(name)]
    try:
        for own, name in switched:
            setattr(own, name, False)
        with torch.random.fork_rng(list(cards)), torch.no_grad():
            yield kind(part, processor, language)
    finally:
        for own, name in switched:
            setattr(own, name, True)


def _find(module: nn.Module) -> tuple[nn.Module, Any]:
    """Return the speech model, and the class that knows it."""
    transducers = transducers_in(module)
    found = {part: _TRANSDUCER_TOOLKITS[name] for part, name in transducers.items() if name in _TRANSDUCER_TOOLKITS}
    for part in module.modules() if isinstance(module, nn.Module) else ():
        for name in filter(_CTC_MODEL.fullmatch, lineage(part)):
            found[part] = name.partition(".")[0]
    if len(found) != 1:
        raise TypeError(
            f"model must be one transducer or CTC model of transformers or NeMo; got {type(module).__name__}, which "
            f"holds {len(found)}. Load a CTC model with AutoModelForCTC. With any other model, call "
            "cupy_rnnt.torch.joint_rnnt_align or ctc_align."
        )
    [(part, name)] = found.items()
    toolkit = importlib.import_module(f"{__package__}.{name}")
    is_ctc = part not in transducers or getattr(part, "cur_decoder", None) == "ctc"  # A hybrid of NeMo's can be either.
    return part, toolkit.Ctc if is_ctc else toolkit.Transducer
