"""transformers' transducers and CTC models, as ``align`` sees them."""

from __future__ import annotations

import inspect
import json
from typing import Any

import torch
from torch import Tensor

from cupy_rnnt._topology import TDT
from cupy_rnnt.toolkits._aligner.ctc import CtcScores
from cupy_rnnt.toolkits._aligner.model import SpeechModel, input_device
from cupy_rnnt.toolkits._aligner.transcript import Token
from cupy_rnnt.toolkits._aligner.transducer import TransducerScores
from cupy_rnnt.toolkits._transformers import Joint

_USUAL_HOP = 160  # A frame's samples are a multiple of it in wav2vec2 and its kin, which do not state a hop.


class _TransformersModel(SpeechModel):
    def __init__(self, model: Any, processor: Any, blank: int) -> None:
        if not (hasattr(processor, "feature_extractor") and hasattr(processor, "tokenizer")):
            raise TypeError(
                f"A {type(model).__name__} needs its processor; got processor={type(processor).__name__}. "
                "Pass processor=AutoProcessor.from_pretrained(name)."
            )
        self.model, self.processor, self.blank = model, processor, blank
        self.sample_rate = processor.feature_extractor.sampling_rate
        tokenizer = processor.tokenizer
        self._splitter = _as_trained(tokenizer.backend_tokenizer) if hasattr(tokenizer, "backend_tokenizer") else None
        self._space = getattr(tokenizer, "word_delimiter_token", None)  # wav2vec2 writes a space as "|".
        self._reserved = {None, blank, tokenizer.unk_token_id, *tokenizer.all_special_ids}
        if self._space:
            self._reserved -= {tokenizer.convert_tokens_to_ids(self._space)} - {tokenizer.unk_token_id}

    def tokenize(self, text: str) -> list[Token] | None:
        if self._space and self._space in text:
            return None
        tokenizer = self.processor.tokenizer
        if self._splitter:
            pieces = self._splitter.encode(text, add_special_tokens=False).tokens
        else:
            pieces = tokenizer.tokenize(text)
        labels = tokenizer.convert_tokens_to_ids(pieces)
        if self._reserved.intersection(labels):
            return None
        if max(labels, default=0) >= self.model.config.vocab_size:
            raise ValueError(
                f"The processor writes {text!r} with label {max(labels)}, but the model has only "
                f"{self.model.config.vocab_size} classes. Pass the processor that belongs to the model."
            )
        return [self.token(label) for label in labels]

    def token(self, label: int) -> Token:
        piece = self.processor.tokenizer.convert_ids_to_tokens(label) or ""
        return Token(label, " " if piece == self._space else piece)


class Ctc(_TransformersModel, CtcScores):
    def __init__(self, model: Any, processor: Any, language: str | None) -> None:
        super().__init__(model, processor, model.config.pad_token_id)
        loaded = getattr(processor.tokenizer, "target_lang", None)
        if loaded and language not in (None, loaded):  # MMS, whose adapter would have to be read from its files.
            raise ValueError(
                f"The model is set to the language {loaded!r}; got language={language!r}. First call "
                f"processor.tokenizer.set_target_lang({language!r}) and model.load_adapter({language!r})."
            )
        self.frame_samples = self.measure_frame(getattr(processor.feature_extractor, "hop_length", _USUAL_HOP))

    def encode(self, samples: Tensor) -> Tensor:
        batch = self.processor.feature_extractor(samples.numpy(), sampling_rate=self.sample_rate, return_tensors="pt")
        logits: Tensor = self.model(**batch.to(input_device(self.model), self.model.dtype), return_dict=True).logits
        if hasattr(self.model, "_get_output_attention_mask"):  # Parakeet pads its features, and masks what it adds.
            return logits[:, : int(self.model._get_output_attention_mask(batch["attention_mask"]).sum())]
        return logits


class Transducer(_TransformersModel, TransducerScores):
    description = Joint

    def __init__(self, model: Any, processor: Any, language: str | None) -> None:
        config = model.config
        super().__init__(model, processor, config.blank_token_id)
        self.joint = model.joint
        self.frame_samples = processor.feature_extractor.hop_length * config.encoder_config.subsampling_factor
        self.topology = TDT(config.durations) if hasattr(config, "durations") else "regular"
        prompted = language is not None and "language" in inspect.signature(processor).parameters
        self._prompt = {"language": language} if prompted else {}

    def encode(self, samples: Tensor) -> Tensor:
        batch = self.processor(samples.numpy(), sampling_rate=self.sample_rate, **self._prompt)
        batch = batch.to(input_device(self.model.encoder), self.model.dtype)
        output = self.model.get_audio_features(**batch, return_dict=True)
        encoded: Tensor = output.pooler_output[:, : int(output.attention_mask.sum())]
        return encoded

    def predict(self, labels: Tensor) -> Tensor:
        started = torch.nn.functional.pad(labels, (1, 0), value=self.blank)
        predicted: Tensor = self.model.decoder(started.to(input_device(self.model.decoder)))
        return predicted

    def logits(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        predicted = predicted.to(encoded.device)
        logits: Tensor = self.joint(encoder_hidden_states=encoded[:, :, None], decoder_hidden_states=predicted[:, None])
        return logits


def _as_trained(tokenizer: Any) -> Any:
    """Make a copy that splits text as SentencePiece did in training.

    The conversion to transformers lists the digits and the control tokens as added tokens, which are cut out of the
    text first. That would put a space inside "$1,250", and obey a "<blank>" in the transcript.
    """
    settings = json.loads(tokenizer.to_str())
    settings["added_tokens"] = [
        token
        for token in settings["added_tokens"]
        if not token["special"] and tokenizer.model.token_to_id(token["content"]) is None
    ]
    return type(tokenizer).from_str(json.dumps({**settings, "padding": None, "truncation": None}))
