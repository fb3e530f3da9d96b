"""Parakeet's encoder, frozen: it hears each utterance once, and training reads its output from a folder."""

from __future__ import annotations

import hashlib
import uuid
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature
from transformers.models.parakeet.modeling_parakeet import ParakeetEncoderModelOutput


class EncoderCache:
    """The encoder's output for each utterance, kept on disk.

    A file's path is a digest of the encoder's weights, its settings and the samples. So runs can share a folder, and
    a file is never used for other audio or another encoder.
    """

    def __init__(self, encoder: Any, feature_extractor: Any, folder: Path) -> None:
        self.encoder, self.feature_extractor = encoder.eval().requires_grad_(False), feature_extractor
        digest = hashlib.sha256((feature_extractor.to_json_string() + encoder.config.to_json_string()).encode())
        for weights in encoder.state_dict().values():
            digest.update(weights.cpu().flatten().view(torch.uint8).numpy())
        self.folder = folder / digest.hexdigest()[:32]
        self.folder.mkdir(parents=True, exist_ok=True)

    def frames(self, samples: np.ndarray) -> Tensor:
        """Return the encoder's output [frames, width] for samples at the model's rate."""
        path = self.folder / f"{hashlib.sha256(samples.tobytes()).hexdigest()[:32]}.pt"
        with suppress(OSError, EOFError, RuntimeError, UnpicklingError):  # The file is absent, or a crash damaged it.
            return torch.load(path)
        rate = self.feature_extractor.sampling_rate
        features = self.feature_extractor(samples, sampling_rate=rate, return_attention_mask=True, return_tensors="pt")
        output = self.encoder(**features.to(self.encoder.device))
        frames = output.last_hidden_state[output.attention_mask.bool()].cpu()
        unfinished = path.with_suffix(f".{uuid.uuid4().hex}")  # Another run must not read half a file.
        torch.save(frames, unfinished)
        unfinished.replace(path)
        return frames

    def batch(self, clips: list[list[np.ndarray]]) -> BatchFeature:
        """Return the input of a model whose encoder is ``AlreadyEncoded``. Each clip is a list of utterances."""
        frames = [torch.cat([self.frames(samples) for samples in clip]) for clip in clips]
        masks = [torch.ones(len(clip), dtype=torch.int64) for clip in frames]
        return BatchFeature(
            {
                "input_features": pad_sequence(frames, batch_first=True),
                "attention_mask": pad_sequence(masks, batch_first=True),
            }
        )


class AlreadyEncoded(torch.nn.Module):
    """Takes the encoder's place in the model, and passes the cached frames on."""

    main_input_name = "input_features"

    def forward(self, input_features: Tensor, attention_mask: Tensor, **options: Any) -> ParakeetEncoderModelOutput:
        return ParakeetEncoderModelOutput(last_hidden_state=input_features, attention_mask=attention_mask)
