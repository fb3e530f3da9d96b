"""NeMo's transducers, as ``align`` sees them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cupy_rnnt._core.options import Topology
from cupy_rnnt._topology import TDT, MultiBlank
from cupy_rnnt.toolkits._aligner.transcript import Token
from cupy_rnnt.toolkits._joiner import JointMixin
from cupy_rnnt.toolkits._nemo import Joint

_HOPS = 192  # A multiple of every usual subsampling factor.


class Transducer:
    description: type[JointMixin] = Joint

    def __init__(self, model: Any, processor: Any, language: str | None) -> None:
        if processor is not None:
            raise TypeError(f"A NeMo model takes no processor; got {type(processor).__name__}. Leave it out.")
        self.model, self.joint = model, model.joint
        self.sample_rate: int = model.cfg.preprocessor.get("sample_rate", 16000)
        self.topology = _topology(model)
        durations = len(self.topology.durations) if isinstance(self.topology, TDT) else 0
        self.blank: int = model.joint.num_classes_with_blank - 1 - durations

        self._prompt = {}
        if getattr(model, "concat", False):
            prompt = _of_language(model.cfg.model_defaults.prompt_dictionary, language or "auto")
            self._prompt["prompt_indices"] = torch.tensor([prompt], device=model.device)
        self._tokenizer, self._first_label = getattr(model, "tokenizer", None), 0
        if hasattr(self._tokenizer, "tokenizers_dict"):  # An aggregate, with a range of labels for each language.
            self._tokenizer = _of_language(model.tokenizer.tokenizers_dict, language)
            self._first_label = model.tokenizer.token_id_offset[language]
        self._characters = {character: label for label, character in enumerate(model.joint.vocabulary)}

        # The encoders state their subsampling in several ways, or not at all, so it is measured.
        hop = model.preprocessor.hop_length
        short, long = (self.encode(torch.zeros(hops * hop)).shape[1] for hops in (_HOPS, 2 * _HOPS))
        self.frame_samples: int = hop * round(_HOPS / (long - short))

    def tokenize(self, text: str) -> list[Token] | None:
        if self._tokenizer is None:
            text = text if " " in self._characters else text.replace(" ", "")  # A model of Chinese has no space.
            known = self._characters.keys() >= set(text)
            return [Token(self._characters[character], character) for character in text] if known else None
        labels = self._tokenizer.text_to_ids(text)
        if self._tokenizer.unk_id in labels:
            return None
        pieces = self._tokenizer.ids_to_tokens(labels)
        return [Token(self._first_label + label, piece) for label, piece in zip(labels, pieces, strict=True)]

    def encode(self, samples: Tensor) -> Tensor:
        signal = samples[None].to(self.model.device)
        length = torch.tensor([len(samples)], device=signal.device)
        output, frames = self.model.forward(input_signal=signal, input_signal_length=length, **self._prompt)
        encoded: Tensor = output.transpose(1, 2)[:, : int(frames)]
        return encoded

    def predict(self, labels: Tensor) -> Tensor:
        predicted: Tensor = self.model.decoder.predict(labels.to(self.model.device), add_sos=True)[0]
        return predicted

    def logits(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        logits: Tensor = self.joint.joint(encoded, predicted)
        return logits


def _topology(model: Any) -> Topology:
    """Without ``sigma``, which only shapes training."""
    loss = model.loss._loss
    if durations := getattr(loss, "durations", None):
        return TDT(list(durations))
    if durations := getattr(loss, "big_blank_durations", None):
        return MultiBlank(list(durations))
    return "regular"


def _of_language(choices: Mapping[Any, Any], language: str | None) -> Any:
    if language not in choices:
        raise ValueError(f"This model needs language= to be one of {', '.join(choices)}; got {language!r}.")
    return choices[language]
