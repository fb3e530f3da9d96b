"""A transducer's scores: its decoding, and its best paths through the fused joiner."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cupy_rnnt._core.options import Topology
from cupy_rnnt._topology import TDT, MultiBlank
from cupy_rnnt.toolkits._activations import activation_name
from cupy_rnnt.toolkits._aligner.model import GAP_PENALTY, BestPath, Heard, Section, SpeechModel
from cupy_rnnt.toolkits._joiner import JointMixin, affine_form
from cupy_rnnt.torch._functional import joint_rnnt_align
from cupy_rnnt.torch._unfused import Unfusable

_PIECE_FRAMES = 256
_CHECKED = 4  # Frames, and predictor states, on which the joiner's description is compared with the joiner.
_LANE_SECONDS, _LANES = 20, 256  # A recording is decoded in this many places at once.
_LEAD_SECONDS = 3  # A lane starts this much early, to find its footing.
# While decoding, the predictor is shown only so many of the last labels. It thus needs no toolkit's form of state.
_LANE_CONTEXT, _CLIP_CONTEXT = 6, 64
_MOST_LABELS = 10  # That decoding emits in one frame, as in NeMo and transformers.
_BLOCK_LABELS, _BLOCK_CONTEXT = 32768, 256  # cuDNN refuses a sequence of 65,536 steps.


@dataclass
class _Lane:
    """A part of the recording that is being decoded."""

    frames: range
    frame: int  # The next to be decoded. What comes before ``frames`` only serves as context.
    labels: list[int]
    heard: list[Heard] = field(default_factory=list)
    repeats: int = 0  # The steps that have stayed in this frame.

    def take(self, label: int | None, step: int) -> int:
        """Take an arc, whose label is None for a blank. Return how many of the lane's own frames it passes."""
        if label is not None:
            self.labels.append(label)
            if self.frame in self.frames:
                self.heard.append(Heard(self.frame, label))
        step = max(step, self.repeats + 1 >= _MOST_LABELS)
        self.repeats = 0 if step else self.repeats + 1
        self.frame += step
        return sum(frame in self.frames for frame in range(self.frame - step, self.frame))


class TransducerScores(SpeechModel):
    topology: Topology
    joint: Any
    description: type[JointMixin]

    @abc.abstractmethod
    def predict(self, labels: Tensor) -> Tensor:
        """Run the predictor on labels [B, U] on the CPU, and return [B, U + 1, D]."""

    @abc.abstractmethod
    def logits(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        """Return the toolkit's own [B, T, U + 1, V]."""

    @property
    def shares_frames(self) -> bool:  # type: ignore[override]
        return not isinstance(self.topology, TDT) or 0 in self.topology.durations

    def decode(self, encoded: Tensor, any_label: int, advance: Callable[[int], object]) -> list[Heard]:
        size, lead = (round(seconds / self.frame_seconds) for seconds in (_LANE_SECONDS, _LEAD_SECONDS))
        frames, heard = range(encoded.shape[1]), []
        parts = [frames[start : start + size] for start in frames[::size]]
        for first in range(0, len(parts), _LANES):
            own = parts[first : first + _LANES]
            # With no label before it, a predictor waits for a sentence to start, and misses seconds of speech.
            lanes = [_Lane(part, max(part.start - lead, 0), [any_label] if part.start else []) for part in own]
            self._decode_together(encoded, lanes, _LANE_CONTEXT, advance)
            heard += [one for lane in lanes for one in lane.heard]
        return heard

    def decode_clips(self, clips: list[Tensor]) -> list[list[Heard]]:
        ends = itertools.accumulate((clip.shape[1] for clip in clips), initial=0)
        lanes = [_Lane(range(start, stop), start, []) for start, stop in itertools.pairwise(ends)]
        self._decode_together(torch.cat(clips, 1), lanes, _CLIP_CONTEXT, lambda _: None)
        return [[Heard(one.frame - lane.frames.start, one.label) for one in lane.heard] for lane in lanes]

    def _decode_together(
        self, encoded: Tensor, lanes: list[_Lane], context: int, advance: Callable[[int], object]
    ) -> None:
        durations = list(self.topology.durations) if isinstance(self.topology, TDT) else []
        big_blanks = self.topology.durations if isinstance(self.topology, MultiBlank) else ()
        blanks = {
            self.blank - n: frames for n, frames in enumerate([1, *big_blanks])
        }  # With the frames that each takes.
        states = self._states(lanes, context)
        while rows := [row for row, lane in enumerate(lanes) if lane.frame < lane.frames.stop]:
            logits = self.logits(encoded[0, [lanes[row].frame for row in rows], None], states[rows])[:, 0, 0]
            classes = logits.shape[1] - len(durations)
            labels = logits[:, :classes].argmax(1).tolist()
            steps = [durations[n] for n in logits[:, classes:].argmax(1).tolist()] if durations else [0] * len(rows)
            for row, label, step in zip(rows, labels, steps, strict=True):
                advance(lanes[row].take(None if label in blanks else label, max(step, blanks.get(label, 0))))
            if emitted := [row for row, label in zip(rows, labels, strict=True) if label not in blanks]:
                states[emitted] = self._states([lanes[row] for row in emitted], context)

    def _states(self, lanes: list[_Lane], context: int) -> Tensor:
        """Return the predictor's output [B, 1, D] after each lane's last labels."""
        counts = [min(len(lane.labels), context) for lane in lanes]
        padded = torch.zeros(len(lanes), max(*counts, 1), dtype=torch.int64)
        for row, (lane, count) in enumerate(zip(lanes, counts, strict=True)):
            padded[row, :count] = torch.tensor(lane.labels[-context:])
        return self.predict(padded)[list(range(len(lanes))), counts, None]

    def _predict_in_blocks(self, labels: Tensor) -> Tensor:
        blocks = []
        for start in range(0, labels.shape[1] + 1, _BLOCK_LABELS):
            context = min(start, _BLOCK_CONTEXT)
            predicted = self.predict(labels[:, start - context : start + _BLOCK_LABELS])
            blocks.append(predicted[:, context : context + _BLOCK_LABELS])
        return torch.cat(blocks, 1)

    def best_paths(
        self, encoded: Tensor, labels: Tensor, gaps: Tensor, sections: Iterable[Section]
    ) -> Iterator[BestPath]:
        joiner = read_joiner(self, encoded, self._predict_in_blocks(labels))
        for section in sections:
            nodes = slice(section.labels.start, section.labels.stop + 1)
            frames, targets = joiner.encoder_out[:, section.frames], labels[:, section.labels]
            best = joint_rnnt_align(
                frames,
                joiner.predictor_out[:, nodes],
                joiner.weight,
                joiner.bias,
                targets,
                [frames.shape[1]],
                [targets.shape[1]],
                blank=self.blank,
                activation=joiner.activation,
                topology=self.topology,
                piece_frames=_PIECE_FRAMES,
                gaps=gaps[:, nodes],
                gap_penalty=GAP_PENALTY,
            )
            assert best.durations is not None and best.label_scores is not None
            yield BestPath(float(best.scores), best.frames[0], best.durations[0], best.label_scores[0])


class JoinerInputs(NamedTuple):
    encoder_out: Tensor
    predictor_out: Tensor
    weight: Tensor
    bias: Tensor
    activation: str


def read_joiner(model: TransducerScores, encoded: Tensor, predicted: Tensor) -> JoinerInputs:
    """The fused joiner's inputs, in float32, whether or not the model is fused."""
    try:
        layers = model.description.layers(model.joint, encoded.device)
        sides = model.description.projected(model.joint, encoded, predicted)
        weight, bias = affine_form(layers.output, *sides)
    except Unfusable as error:
        raise _refusal(str(error)) from None
    activation = activation_name(layers.activation)
    if activation is None:
        raise _refusal(f"the fused joiner does not have its activation, {layers.activation}")
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    encoder_out, predictor_out = (side.float().to(weight.device) for side in sides)
    inputs = JoinerInputs(
        encoder_out, predictor_out, weight.float() / layers.temperature, bias.float() / layers.temperature, activation
    )
    _compare(inputs, layers.activation, model.logits(encoded[:, :_CHECKED], predicted[:, :_CHECKED]), sides[0].dtype)
    return inputs


def _compare(inputs: JoinerInputs, activation: Callable[[Tensor], Tensor], theirs: Tensor, dtype: torch.dtype) -> None:
    """A subclass or a hook may compute something else, which would give wrong times in silence."""
    hidden = activation(inputs.encoder_out[:, :_CHECKED, None] + inputs.predictor_out[:, None, :_CHECKED])
    ours = torch.nn.functional.linear(hidden, inputs.weight, inputs.bias).float()
    # Wide enough for TF32, and for the half types' rounding of the largest logit.
    allowed = max(4e-3, 8 * torch.finfo(dtype).eps) * float(ours.nan_to_num(0, 0, 0).abs().max())
    if theirs.shape != ours.shape or not torch.allclose(
        theirs.to(ours).log_softmax(-1), ours.log_softmax(-1), rtol=0, atol=allowed + 1e-5, equal_nan=True
    ):
        raise _refusal("it does more than add, activate and project")


def _refusal(reason: str) -> TypeError:
    return TypeError(
        f"The model's joiner cannot be aligned without its logits, since {reason}. Make the logits of short segments, "
        "and call cupy_rnnt.torch.rnnt_align."
    )
