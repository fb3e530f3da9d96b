"""The search in pieces, on a backend: the rough paths, and batches of the pieces that ``pieces.py`` asks for."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic

import numpy as np

from cupy_rnnt._core.interfaces import Array, Backend, HostArray, Lattice, Selection
from cupy_rnnt._core.options import Options
from cupy_rnnt._core.problem import LENGTHS, Problem, describe
from cupy_rnnt._core.specs import Spec
from cupy_rnnt._losses import pieces
from cupy_rnnt._losses.chunks import JointModel
from cupy_rnnt._losses.operation import Buffers
from cupy_rnnt._losses.pieces import Pace, Path, Piece

# The rough path scores the transcript's commonest classes and the blank, which also stands for the rarer ones.
ROUGH_CLASSES = 1024
_LAYER = {"weight", "bias"}
_COPY_CELLS = 32  # A frame's copy takes about as much memory as this many cells.

# Takes a batch of pieces, and whether they are inner ones. Returns ``piece_results``.
AlignPieces = Callable[[Mapping[str, Array], bool], Mapping[str, Array]]


def rough_bytes(problem: Problem) -> int:
    """One utterance's rough path: its logits, their scores, the kept levels and the levels of one stretch."""
    classes = min(ROUGH_CLASSES, problem.tokens, problem.max_labels + 1)
    return 2 * 4 * problem.max_frames * (classes + math.isqrt(problem.max_labels))


class Search(Generic[Array, Lattice]):
    def __init__(self, backend: Backend[Array, Lattice], problem: Problem, buffers: Buffers[Array]) -> None:
        self.backend, self.device, self.problem, self.inputs = backend, backend.device, problem, buffers.inputs
        read = buffers.reader(self.device)
        self.targets, frame_counts, label_counts = (read(name).astype(np.int64) for name in LENGTHS)
        self.gaps = read("gaps") if "gaps" in self.inputs else None
        # Without the checks, an utterance whose lengths are out of range has no path, and the score NaN.
        self.paths = [
            Path(b, frames, labels, problem.options.delay_penalty)
            for b, (frames, labels) in enumerate(zip(frame_counts.tolist(), label_counts.tolist(), strict=True))
            if 0 <= frames <= problem.max_frames and 0 <= labels <= problem.max_targets
        ]

    def run(self, align: AlignPieces[Array]) -> None:
        """The utterances go through their passes together, so that their pieces share batches."""
        searches = [self._start(path) for path in self.paths]
        for asked in itertools.zip_longest(*searches, fillvalue=()):
            for batch in self._batches([piece for some in asked for piece in some]):
                found = align(self._gather(batch), batch[0].is_inner)
                on_host = {name: self.device.to_host(array) for name, array in found.items()}
                for row, piece in enumerate(batch):
                    piece.path.take(piece, {name: array[row] for name, array in on_host.items()})

    def write(self, results: Mapping[str, Array]) -> None:
        found = {name: np.zeros(*self.device.spec(array)) for name, array in results.items()}
        found["frames"][...] = found["durations"][...] = -1
        found["scores"][...] = found["label_scores"][:, : self.problem.max_targets] = np.nan
        for path in self.paths:
            b, labels = path.utterance, slice(path.label_count)
            found["scores"][b], found["label_scores"][b] = path.score, 0
            found["label_scores"][b, labels] = found["scores"][b]
            if found["scores"][b] > -np.inf:
                for name in ("frames", "durations", "label_scores"):
                    found[name][b, labels] = getattr(path, name)
        for name, array in found.items():
            self.device.assign(results[name], self.device.to_device(array))

    def _start(self, path: Path) -> Iterator[list[Piece]]:
        piece_frames, is_hopeless = min(self.problem.options.piece_frames, path.frame_count + 1), False
        pace = Pace.of(self.problem.graph)
        if path.frame_count > piece_frames:
            labels = self.targets[path.utterance, : path.label_count].clip(0, self.problem.tokens - 1)
            pieces.sketch(path, self._rough_frames(path, labels) if len(labels) else labels, pace)
            is_hopeless = pace.rules_out(path, self.gaps is not None) or self._is_forbidden(labels)
        return pieces.search(path, piece_frames, pace, is_hopeless)

    @functools.cached_property
    def _layer(self) -> dict[str, HostArray]:
        """The weight and any bias, in float32."""
        names = self.inputs.keys() & _LAYER
        return {name: self.device.to_host(self.device.cast(self.inputs[name], "float32")) for name in names}

    def _is_forbidden(self, labels: HostArray) -> bool:
        """Whether the bias rules out one of these labels."""
        return "bias" in self._layer and bool(np.isneginf(self._layer["bias"][labels]).any())

    def _rough_frames(self, path: Path, labels: HostArray) -> HostArray:
        classes, counts = np.unique(labels, return_counts=True)
        classes = np.append(classes[np.argsort(-counts, kind="stable")[: ROUGH_CLASSES - 1]], self.problem.blank)
        columns = np.full(self.problem.tokens, len(classes) - 1)
        columns[classes] = np.arange(len(classes))
        frames = self.backend.rough_frames(self._rough_logits(path, classes), columns[labels])
        return frames.astype(np.int64)

    def _rough_logits(self, path: Path, classes: HostArray) -> Array:
        """Return [T, len(classes)] in float32: the joiner's logits, with the predictor's mean for its state."""
        device, b, frames, positions = self.device, path.utterance, path.frame_count, path.label_count + 1
        states = device.contiguous(device.cast(self.inputs["predictor_out"][b, :positions], "float32"))
        mean = device.empty((1, states.shape[1]), "float32")
        device.matmul(device.to_device(np.full((1, positions), 1 / positions, np.float32)), states, mean)
        # oneDNN keeps a kernel for each shape of layer, so repeats fill the classes up to a power of two.
        padded = np.resize(classes, 1 << (len(classes) - 1).bit_length())
        inputs = {name: device.to_device(array[padded]) for name, array in self._layer.items()}
        inputs |= {"encoder_out": self.inputs["encoder_out"][b : b + 1, :frames], "predictor_out": mean[None]}

        options = Options(activation=self.problem.options.activation, chunk_bytes=self.problem.options.chunk_bytes)
        one_column = describe(Spec((1, frames, 1, len(padded)), "float32"), {"targets": Spec((1, 0), "int64")}, options)
        model, rows = JointModel(self.backend, one_column, Buffers(inputs, {}, {})), device.to_device(np.arange(frames))
        logits, start = device.empty((frames, len(classes)), "float32"), 0
        for chunk in model.chunks(Selection(rows, rows, np.array([frames]))):
            stop = start + chunk.logits.shape[0]
            device.assign(logits[start:stop], chunk.logits[:, : len(classes)])
            start = stop
        return logits

    def _batches(self, asked: list[Piece]) -> Iterator[list[Piece]]:
        """Pieces of like size go together, so that a wide one does not pad the others."""
        for is_inner in (True, False):
            batch: list[Piece] = []
            frames = 0
            for piece in sorted((p for p in asked if p.is_inner == is_inner), key=lambda p: p.label_count):
                frames = max(frames, piece.frame_count)
                if batch and (len(batch) + 1) * frames * (piece.label_count + _COPY_CELLS) > self.backend.piece_cells:
                    yield batch
                    batch, frames = [], piece.frame_count
                batch.append(piece)
            if batch:
                yield batch

    def _gather(self, batch: list[Piece]) -> dict[str, Array]:
        """The inputs of ``joint_rnnt_align`` for a batch of pieces."""
        device, encoder, predictor = self.device, self.inputs["encoder_out"], self.inputs["predictor_out"]
        frame_counts, label_counts = [p.frame_count for p in batch], [p.label_count for p in batch]
        frames, labels, size = max(frame_counts), max(label_counts), encoder.shape[2]
        given = {name: self.inputs[name] for name in self.inputs.keys() & _LAYER}
        given["encoder_out"] = device.zeros((len(batch), frames, size), device.spec(encoder).dtype)
        given["predictor_out"] = device.zeros((len(batch), labels + 1, size), device.spec(predictor).dtype)
        small: dict[str, Any] = {"logit_lengths": np.array(frame_counts), "target_lengths": np.array(label_counts)}
        small["targets"] = np.zeros((len(batch), labels), np.int64)
        if self.gaps is not None:
            small["gaps"] = np.zeros((len(batch), labels + 1), bool)
        for row, piece in enumerate(batch):
            b, count, positions = piece.path.utterance, piece.label_count, slice(piece.first, piece.last + 1)
            device.assign(given["encoder_out"][row, : piece.frame_count], encoder[b, piece.start : piece.stop])
            device.assign(given["predictor_out"][row, : count + 1], predictor[b, positions])
            small["targets"][row, :count] = self.targets[b, piece.first : piece.last]
            if self.gaps is not None:
                small["gaps"][row, : count + 1] = self.gaps[b, positions]
        return given | {name: device.to_device(array) for name, array in small.items()}
