"""NeMo's transducers and CTC models, as ``align`` sees them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cupy_rnnt._core.options import Topology
from cupy_rnnt._topology import TDT, MultiBlank
from cupy_rnnt.toolkits._aligner.ctc import CtcScores
from cupy_rnnt.toolkits._aligner.model import SpeechModel, input_device
from cupy_rnnt.toolkits._aligner.transcript import WORD_MARK, Token
from cupy_rnnt.toolkits._aligner.transducer import TransducerScores
from cupy_rnnt.toolkits._nemo import Joint
from cupy_rnnt.toolkits._versions import needs_version


class _NemoModel(SpeechModel):
    def __init__(self, model: Any, processor: Any, language: str | None, vocabulary: Sequence[str]) -> None:
        if processor is not None:
            raise TypeError(f"A NeMo model takes no processor; got {type(processor).__name__}. Leave it out.")
        self.model, self._device = model, input_device(model.encoder)
        self.sample_rate = model.cfg.preprocessor.get("sample_rate", 16000)
        self._prompt = {}
        if getattr(model, "concat", False):
            needs_version("nemo", "3.0.0", "Aligning with a model that is prompted with the language")
            prompt = _of_language(model.cfg.model_defaults.prompt_dictionary, language or "auto")
            self._prompt["prompt_indices"] = torch.tensor([prompt], device=self._device)
        self._tokenizer, self._first_label = getattr(model, "tokenizer", None), 0
        if hasattr(self._tokenizer, "tokenizers_dict"):  # An aggregate, with a range of labels for each language.
            self._tokenizer = _of_language(model.tokenizer.tokenizers_dict, language)
            self._first_label = model.tokenizer.token_id_offset[language]
        self._pieces = list(vocabulary)
        self._characters = {character: label for label, character in enumerate(self._pieces)}
        self.frame_samples = self.measure_frame(model.preprocessor.hop_length)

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

    def token(self, label: int) -> Token:
        if self._tokenizer is None:
            return Token(label, self._pieces[label])
        piece = "".join(self.model.tokenizer.ids_to_tokens([label]))
        if getattr(self.model, "tokenizer_type", None) == "wpe":  # WordPiece marks the pieces that start no word.
            piece = piece.removeprefix("##") if piece.startswith("##") else WORD_MARK + piece
        return Token(label, piece)

    def _forward(self, samples: Tensor) -> tuple[Tensor, int]:
        """Return the first output of the model's ``forward``, and its number of frames."""
        signal, length = samples[None].to(self._device), torch.tensor([len(samples)], device=self._device)
        output, frames, *_ = self.model.forward(input_signal=signal, input_signal_length=length, **self._prompt)
        return output, int(frames)


class Ctc(_NemoModel, CtcScores):
    def __init__(self, model: Any, processor: Any, language: str | None) -> None:
        self._hybrid_head = getattr(model, "ctc_decoder", None)
        head = self._hybrid_head or model.decoder
        self.blank = head.num_classes_with_blank - 1
        super().__init__(model, processor, language, head.vocabulary)

    def encode(self, samples: Tensor) -> Tensor:
        output, frames = self._forward(samples)
        logits: Tensor = self._hybrid_head(encoder_output=output) if self._hybrid_head else output
        return logits[:, :frames]


class Transducer(_NemoModel, TransducerScores):
    description = Joint

    def __init__(self, model: Any, processor: Any, language: str | None) -> None:
        self.joint, self.topology = model.joint, _topology(model)
        durations = len(self.topology.durations) if isinstance(self.topology, TDT) else 0
        self.blank = model.joint.num_classes_with_blank - 1 - durations
        super().__init__(model, processor, language, model.joint.vocabulary)

    def encode(self, samples: Tensor) -> Tensor:
        output, frames = self._forward(samples)
        return output.transpose(1, 2)[:, :frames]

    def predict(self, labels: Tensor) -> Tensor:
        predicted: Tensor = self.model.decoder.predict(labels.to(input_device(self.model.decoder)), add_sos=True)[0]
        return predicted

    def logits(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        logits: Tensor = self.joint.joint(encoded, predicted)
        return logits


def _topology(model: Any) -> Topology:
    """Read the topology, without ``sigma``, which only shapes training.

    ``change_vocabulary`` resets the loss to a regular one, so the configuration counts too.
    """
    if not model.joint.num_extra_outputs:
        return "regular"
    _, configured = model.extract_rnnt_loss_cfg(model.cfg.get("loss"))
    for settings in (vars(model.loss._loss), configured or {}):
        if durations := settings.get("durations"):
            return TDT(list(durations))
        if durations := settings.get("big_blank_durations"):
            return MultiBlank(list(durations))
    raise ValueError(
        f"The model's joint has {model.joint.num_extra_outputs} extra outputs, but its loss names no durations. "
        "Set model.cfg.loss to the TDT or multi-blank loss that it was trained with."
    )


def _of_language(choices: Mapping[Any, Any], language: str | None) -> Any:
    if language not in choices:
        raise ValueError(f"This model needs language= to be one of {', '.join(choices)}; got {language!r}.")
    return choices[language]
