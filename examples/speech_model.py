"""The transducer that train_speech.py trains: its layers, its loss and greedy decoding."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cupy_rnnt import TDT
from cupy_rnnt.torch import JointRNNTLoss, additive_rnnt_loss, choose_band_starts, rnnt_loss

BLANK = 0
BAND_WIDTH = 5  # The label positions that the pruned loss keeps in each frame.
MOST_LABELS_PER_FRAME = 10  # Stops an untrained model from decoding for ever.


class Batch(NamedTuple):
    features: Tensor  # [B, frames, mels], padded with zeros
    feature_lengths: Tensor  # [B]
    targets: Tensor  # [B, U]
    target_lengths: Tensor  # [B]


class Encoder(nn.Module):
    """Residual convolutions over frames of 40 ms."""

    def __init__(self, mels: int, width: int, depth: int = 4) -> None:
        super().__init__()
        self.subsample = nn.Conv1d(mels, width, kernel_size=7, stride=4, padding=3)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(depth))
        self.convolutions = nn.ModuleList(nn.Conv1d(width, width, kernel_size=5, padding=2) for _ in range(depth))
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        hidden = functional.gelu(self.subsample(features.mT)).mT
        lengths = (lengths + 3) // 4
        live = torch.arange(hidden.shape[1], device=hidden.device)[:, None] < lengths[:, None, None]
        for norm, convolution in zip(self.norms, self.convolutions, strict=True):
            hidden = hidden + functional.gelu(convolution((norm(hidden) * live).mT).mT)
        return self.project(hidden), lengths


class Predictor(nn.Module):
    """An LSTM over the labels so far."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(classes, width // 2)
        self.lstm = nn.LSTM(width // 2, width // 2, batch_first=True)
        self.project = nn.Linear(width // 2, width)

    def forward(
        self, labels: Tensor, state: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        hidden, after = self.lstm(self.embed(labels), state)
        return self.project(hidden), after


class Transducer(nn.Module):
    def __init__(self, mels: int, classes: int, topology: str | TDT, loss: str, width: int = 96) -> None:
        super().__init__()
        self.classes, self.topology, self.loss, self.width = classes, topology, loss, width
        self.durations = topology.durations if isinstance(topology, TDT) else ()
        outputs = classes + len(self.durations)
        self.encoder = Encoder(mels, width)
        self.predictor = Predictor(classes, width)
        self.output = nn.Linear(width, outputs)
        if loss == "pruned":
            self.encoder_head, self.predictor_head = nn.Linear(width, outputs), nn.Linear(width, outputs)

    def joiner_inputs(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the encoder's output [B, T, H], the predictor's [B, U + 1, H], and each utterance's T."""
        encoded, lengths = self.encoder(batch.features, batch.feature_lengths)
        predicted, _ = self.predictor(functional.pad(batch.targets, (1, 0), value=BLANK))
        return encoded, predicted, lengths

    def join(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        """Return the logits [B, T, U + 1, V]."""
        return self.output(torch.tanh(encoded[:, :, None] + predicted[:, None]))

    def forward(self, batch: Batch) -> Tensor:
        """Return the sum of the batch's losses.

        The fused loss takes the output layer itself, so it belongs in here, where DistributedDataParallel sees that
        the layer is used.
        """
        encoded, predicted, lengths = self.joiner_inputs(batch)
        transcripts = batch.targets, lengths, batch.target_lengths
        lattice: dict[str, Any] = {"blank": BLANK, "topology": self.topology}
        options: dict[str, Any] = {**lattice, "reduction": "sum", "zero_infinity": True}
        joiner = encoded, predicted, self.output

        if self.loss == "fused":
            return JointRNNTLoss(activation="tanh", **options)(*joiner, *transcripts)
        if self.loss == "plain":
            return rnnt_loss(self.join(encoded, predicted), *transcripts, **options)
        if self.loss == "pruned":
            # A cheap additive joiner learns where the alignments lie, and the real one runs only there.
            heads = self.encoder_head(encoded), self.predictor_head(predicted)
            width = max(BAND_WIDTH, int((batch.target_lengths / lengths).ceil().max()) + 1)  # Room for a path.
            starts = choose_band_starts(*heads, *transcripts, band_width=width, **lattice)
            banded = JointRNNTLoss(activation="tanh", band_width=width, **options)
            pruned = banded(*joiner, *transcripts, band_starts=starts)
            return pruned + 0.5 * additive_rnnt_loss(*heads, *transcripts, **options)

        from torchaudio.functional import rnnt_loss as torchaudio_loss

        integers = [tensor.int() for tensor in transcripts]
        return torchaudio_loss(self.join(encoded, predicted), *integers, blank=BLANK, reduction="sum")

    @torch.no_grad()
    def decode(self, features: Tensor, sample: bool = False) -> list[int]:
        """Return the labels of one utterance [frames, mels], by the likeliest arc at every step, or a random one."""
        device = features.device
        encoded, _ = self.encoder(features[None], torch.tensor([len(features)], device=device))
        predicted, state = self.predictor(torch.tensor([[BLANK]], device=device))
        labels: list[int] = []
        frame = stalled = 0
        while frame < encoded.shape[1]:
            logits = self.join(encoded[:, frame : frame + 1], predicted).flatten()
            if sample:  # With Gumbel noise added, the largest logit is a draw from the softmax.
                logits = logits - torch.empty_like(logits).exponential_().log()
            label = int(logits[: self.classes].argmax())
            advance = self.durations[int(logits[self.classes :].argmax())] if self.durations else 0
            if label != BLANK:
                labels.append(label)
                predicted, state = self.predictor(torch.tensor([[label]], device=device), state)
            if label == BLANK or stalled + 1 == MOST_LABELS_PER_FRAME:
                advance = max(advance, 1)
            stalled = 0 if advance else stalled + 1
            frame += advance
        return labels
