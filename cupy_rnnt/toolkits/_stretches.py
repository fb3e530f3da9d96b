"""Fencing in text that is never spoken.

A path must emit every label. It emits a long unspoken passage at whichever frame the model is least sure of, since
that saves more than it costs to drag the spoken words in between there too. So the recording is first decoded. Where
the text holds much more than was heard, it is cut off at the nearest phrases that both have, and aligned apart.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cupy_rnnt._topology import TDT, MultiBlank
from cupy_rnnt.toolkits._transcript import Token
from cupy_rnnt.toolkits._transducer import Transducer

_LANE_FRAMES, _LANES = 128, 256  # Decoding runs in this many places of the recording at once.
_CONTEXT = 3  # The labels that the predictor is shown while decoding.
_PHRASE_LETTERS = 12  # About the least that the text and the decoding must share, in a row.
_MOST_REPEATS = 32  # A phrase that the text holds more often says little about the place.
_SURPLUS_LETTERS = 30  # About how much more the text must hold than was heard, to be cut off.
_UNMATCHED_LETTERS = 120  # So much text is cut off too if something else was heard in its place.


class Stretch(NamedTuple):
    frames: slice
    labels: slice


class Heard(NamedTuple):
    frame: int
    label: int


class _Match(NamedTuple):
    """Where a phrase starts, among the labels that have a sound."""

    heard: int
    written: int


def stretches_of(model: Transducer, encoded: Tensor, tokens: list[Token]) -> list[Stretch]:
    """Consecutive parts of the lattice, which together hold every frame and every label."""
    frame_count, cuts = encoded.shape[1], [(0, 0)]
    # Without a duration of 0, a passage cannot fit into the few frames that it would be left.
    if not isinstance(model.topology, TDT) or 0 in model.topology.durations:
        for frame, label in _fences(_decode(model, encoded, tokens[0].label), tokens, frame_count):
            frame = min(max(frame, cuts[-1][0] + 1), frame_count - 1)
            if cuts[-1][0] < frame and cuts[-1][1] < label < len(tokens):
                cuts.append((frame, label))
    ends = itertools.pairwise([*cuts, (frame_count, len(tokens))])
    return [Stretch(slice(start, stop), slice(first, last)) for (start, first), (stop, last) in ends]


def _decode(model: Transducer, encoded: Tensor, any_label: int) -> list[Heard]:
    """Greedily, and at most one label a frame. That is rough, but it serves every topology and every predictor."""
    durations = len(model.topology.durations) if isinstance(model.topology, TDT) else 0
    big_blanks = len(model.topology.durations) if isinstance(model.topology, MultiBlank) else 0
    heard: list[Heard] = []
    for lanes in torch.split(torch.arange(0, encoded.shape[1], _LANE_FRAMES), _LANES):
        context = torch.full((len(lanes), _CONTEXT), any_label)
        state = model.predict(context)[:, -1:].clone()
        for step in range(min(_LANE_FRAMES, encoded.shape[1])):
            frames = lanes + step
            logits = model.logits(encoded[0, frames.clamp(max=encoded.shape[1] - 1), None], state)[:, 0, 0]
            best = logits[:, : logits.shape[1] - durations].argmax(1).cpu()
            emits = ((best < model.blank - big_blanks) | (best > model.blank)) & (frames < encoded.shape[1])
            if emits.any():
                heard += map(Heard, frames[emits].tolist(), best[emits].tolist())
                context[emits] = torch.cat([context[emits, 1:], best[emits, None]], 1)
                state[emits] = model.predict(context[emits])[:, -1:]
    return sorted(heard)


def _fences(heard: list[Heard], tokens: list[Token], frame_count: int) -> Iterator[tuple[int, int]]:
    """The frame and the label at which each passage that was not heard starts, and at which it ends."""
    places = [place for place, token in enumerate(tokens) if token.sounds]
    written = [tokens[place].label for place in places]
    known = set(written)
    heard = [one for one in heard if one.label in known]
    letters = sum(len(tokens[place].letters) for place in places) / len(places)
    size = max(math.ceil(_PHRASE_LETTERS / letters), 3)
    matches = _shared_phrases([one.label for one in heard], written, size)
    if not matches:
        return

    def frame_before(index: int) -> int:
        """The middle of the pause before a label that was heard."""
        earlier = heard[index - 1].frame if index else 0
        return (earlier + 1 + (heard[index].frame if index < len(heard) else frame_count - 1)) // 2

    def place_of(index: int) -> int:
        """A label's place in the text, or that of the space before it."""
        between = range(places[index - 1] + 1 if index else 0, places[index])
        return next((place for place in between if not tokens[place].letters), places[index])

    ends = [_Match(-size, -size), *matches, _Match(len(heard), len(written))]
    for before, after in itertools.pairwise(ends):
        unmatched = after.written - before.written - size
        surplus = unmatched - (after.heard - before.heard - size)
        if surplus * letters < _SURPLUS_LETTERS and unmatched * letters < _UNMATCHED_LETTERS:
            continue
        overlap = max(before.heard + size - after.heard, 0)  # Both phrases may claim the same sounds.
        if before.written >= 0:
            yield frame_before(before.heard + size - overlap), place_of(before.written + size - overlap)
        if after.written < len(written):
            yield frame_before(after.heard), place_of(after.written)


def _shared_phrases(heard: Sequence[int], written: Sequence[int], size: int) -> list[_Match]:
    """The most phrases of this many labels that both hold in the same order: a longest increasing subsequence."""
    starts = defaultdict(list)
    for start in range(len(written) - size + 1):
        starts[tuple(written[start : start + size])].append(start)
    tips: list[_Match] = []  # For each length, the end of the chain that ends earliest in the text.
    previous: dict[_Match, _Match | None] = {}
    for index in range(len(heard) - size + 1):
        own = starts.get(tuple(heard[index : index + size]), [])
        for start in reversed(own if len(own) <= _MOST_REPEATS else []):
            length = bisect.bisect_left(tips, start, key=lambda tip: tip.written)
            previous[_Match(index, start)] = tips[length - 1] if length else None
            tips[length : length + 1] = [_Match(index, start)]
    chain, match = [], tips[-1] if tips else None
    while match:
        chain.append(match)
        match = previous[match]
    return chain[::-1]
