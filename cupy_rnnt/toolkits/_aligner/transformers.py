"""transformers' Parakeet and Nemotron transducers, as ``align`` sees them."""

from __future__ import annotations

import inspect
import json
from typing import Any

import torch
from torch import Tensor

from cupy_rnnt._core.options import Topology
from cupy_rnnt._topology import TDT
from cupy_rnnt.toolkits._aligner.transcript import Token
from cupy_rnnt.toolkits._joiner import JointMixin
from cupy_rnnt.toolkits._transformers import Joint


class Transducer:
    description: type[JointMixin] = Joint

    def __init__(self, model: Any, processor: Any, language: str | None) -> None:
        if not (hasattr(processor, "feature_extractor") and hasattr(processor, "tokenizer")):
            raise TypeError(
                f"A {type(model).__name__} needs its processor; got processor={type(processor).__name__}. "
                "Pass processor=AutoProcessor.from_pretrained(name)."
            )
        config, features = model.config, processor.feature_extractor
        self.model, self.processor, self.joint = model, processor, model.joint
        self.sample_rate: int = features.sampling_rate
        self.frame_samples: int = features.hop_length * config.encoder_config.subsampling_factor
        self.blank: int = config.blank_token_id
        self.topology: Topology = TDT(config.durations) if hasattr(config, "durations") else "regular"
        prompted = language is not None and "language" in inspect.signature(processor).parameters
        self._prompt = {"language": language} if prompted else {}
        self._splitter = _as_trained(processor.tokenizer.backend_tokenizer)
        self._reserved = {None, self.blank, *processor.tokenizer.all_special_ids}

    def tokenize(self, text: str) -> list[Token] | None:
        pieces = self._splitter.encode(text, add_special_tokens=False).tokens
        labels = self.processor.tokenizer.convert_tokens_to_ids(pieces)
        if self._reserved.intersection(labels):
            return None
        if max(labels, default=0) >= self.model.config.vocab_size:
            raise ValueError(
                f"The processor writes {text!r} with label {max(labels)}, but the model has only "
                f"{self.model.config.vocab_size} classes. Pass the processor that belongs to the model."
            )
        return [Token(label, piece) for label, piece in zip(labels, pieces, strict=True)]

    def encode(self, samples: Tensor) -> Tensor:
        batch = self.processor(samples.numpy(), sampling_rate=self.sample_rate, **self._prompt)
        output = self.model.get_audio_features(**batch.to(self.model.device, self.model.dtype), return_dict=True)
        encoded: Tensor = output.pooler_output[:, : int(output.attention_mask.sum())]
        return encoded

    def predict(self, labels: Tensor) -> Tensor:
        started = torch.nn.functional.pad(labels, (1, 0), value=self.blank)
        predicted: Tensor = self.model.decoder(started.to(self.model.device))
        return predicted

    def logits(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        logits: Tensor = self.joint(encoder_hidden_states=encoded[:, :, None], decoder_hidden_states=predicted[:, None])
        return logits


def _as_trained(tokenizer: Any) -> Any:
    """A copy that splits text as SentencePiece did in training.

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
