"""Fencing in text that is never spoken, and speech that the text lacks.

A path must emit every label. It emits a long unspoken passage at whichever frame the model is least sure of, since
that saves more than it costs to drag the spoken words in between there too. So the recording is first decoded. Where
the text holds much more than was heard, it is cut off at the nearest phrases that both have, and aligned apart. Where
much more was heard, that is cut off too, since it may hold a word that the text has nearby.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cupy_rnnt.toolkits._aligner.model import Heard, Section
from cupy_rnnt.toolkits._aligner.transcript import Written, has_sound

_PHRASE_LETTERS = 12  # About the least that the text and the decoding must share, in a row.
_MOST_REPEATS = 32  # A phrase that the text holds more often says little about the place.
_SURPLUS_LETTERS = 30  # About how much more one must hold than the other, to be cut off.
_UNMATCHED_LETTERS = 120  # So much text is cut off too if something else was heard in its place.
_STRAY_LETTERS = 30  # A match that stands alone needs about so many.
_REST_FRAMES = 2048  # Matching text is cut about this often, so that progress shows.


class _Match(NamedTuple):
    """Where a phrase starts, among the labels that have a sound."""

    heard: int
    written: int


class _Cut(NamedTuple):
    frame: int
    label: int


def sections_of(heard: list[Heard], words: list[Written], frame_count: int) -> list[Section]:
    """Cut the lattice into consecutive parts, which together hold every frame and every label. None cuts a word."""
    cuts, end = [_Cut(0, 0)], _Cut(frame_count, sum(len(word.tokens) for word in words))
    comparison = _Comparison(heard, words, frame_count)
    for cut in sorted([*comparison.fences(), *comparison.rests()], key=lambda cut: (cut.label, cut.frame)):
        frame = min(max(cut.frame, cuts[-1].frame + (cut.label > cuts[-1].label)), end.frame - 1)
        # The last frame is kept for the labels that are left, and never taken from those that are done.
        if cuts[-1].frame < frame and (cut.label < end.label or cut.frame < end.frame):
            cuts.append(_Cut(frame, cut.label))
    return [Section(slice(a.frame, b.frame), slice(a.label, b.label)) for a, b in itertools.pairwise([*cuts, end])]


class _Comparison:
    """What was heard beside what is written."""

    def __init__(self, heard: list[Heard], words: list[Written], frame_count: int) -> None:
        written = [token for word in words for token in word.tokens if token.sounds]
        known = {token.label for token in written}
        self.heard = [one for one in heard if one.label in known]
        self.words, self.frame_count = words, frame_count
        self.letters = sum(len(token.letters) for token in written) / len(written)  # For each label.
        self.size = max(math.ceil(_PHRASE_LETTERS / self.letters), 3)
        matches = _shared_phrases([one.label for one in self.heard], [one.label for one in written], self.size)
        self.matches = self._without_strays(matches)
        # Before each word: the labels that have a sound, and all labels.
        self.sounds = [0, *itertools.accumulate(sum(token.sounds for token in word.tokens) for word in words)]
        self.labels = [0, *itertools.accumulate(len(word.tokens) for word in words)]

    def _without_strays(self, matches: list[_Match]) -> list[_Match]:
        """A few words that match out of step with those on both sides may well be a copy."""
        runs = [matches[:1]]
        for before, after in itertools.pairwise(matches):
            if abs((after.written - before.written) - (after.heard - before.heard)) * self.letters >= _SURPLUS_LETTERS:
                runs.append([])
            runs[-1].append(after)
        least = min(_STRAY_LETTERS / self.letters - self.size + 1, max(map(len, runs)))
        return [match for run in runs if len(run) >= least for match in run]

    def fences(self) -> Iterator[_Cut]:
        """Where each passage that only one of them has starts, and where it ends."""
        if not self.matches:
            return
        head, tail = _Match(-self.size, -self.size), _Match(len(self.heard), self.sounds[-1])
        for before, after in itertools.pairwise([head, *self.matches, tail]):
            shared = min(self.size, after.heard - before.heard)  # Both phrases may claim the same sounds.
            start = _Match(before.heard + shared, before.written + shared)
            unmatched, unclaimed = after.written - start.written, after.heard - start.heard
            if not (
                abs(unmatched - unclaimed) * self.letters >= _SURPLUS_LETTERS
                or unmatched * self.letters >= _UNMATCHED_LETTERS
                or (unmatched == 0 < unclaimed and (before is head or after is tail))
            ):
                continue
            # A word that was matched in part stays outside, with as many of the unclaimed sounds as it has labels left.
            first = bisect.bisect_left(self.sounds, start.written)
            last = max(bisect.bisect_right(self.sounds, after.written) - 1, 0)
            if unmatched < 0:
                # Both phrases claim the same text. Speech that it lacks is likeliest after punctuation.
                between = (word for word in range(max(last, 1), first + 1) if self.sounds[word] >= after.written)
                stops = [word for word in between if not has_sound(self.words[word - 1].text[-1])]
                first, last = (stops[0], stops[0]) if stops else (first, last)
            if first > last:
                continue
            opening = min(start.heard + self.sounds[first] - start.written, after.heard)
            closing = max(after.heard + self.sounds[last] - after.written, opening)
            if before is not head:
                yield self._cut(opening, first)
            if after is not tail:
                yield self._cut(closing, last)

    def rests(self) -> Iterator[_Cut]:
        """Now and then, the longest pause between two words with a phrase that matches on either side."""
        matched, word_at = set(self.matches), {sounds: word for word, sounds in enumerate(self.sounds)}
        sure = (
            match
            for match in self.matches
            if match.written in word_at and (match.heard - self.size, match.written - self.size) in matched
        )
        for number, group in itertools.groupby(sure, lambda match: self.heard[match.heard].frame // _REST_FRAMES):
            best = max(group, key=lambda match: self.heard[match.heard].frame - self.heard[match.heard - 1].frame)
            if number:
                yield self._cut(best.heard, word_at[best.written])

    def _cut(self, index: int, word: int) -> _Cut:
        """Before a word, in the middle of the pause before a label that was heard."""
        earlier = self.heard[index - 1].frame if index else -1
        later = self.heard[index].frame if index < len(self.heard) else self.frame_count
        return _Cut((earlier + 1 + later) // 2, self.labels[word])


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
    # Of a phrase's copies in the text, the one that leads straight into the next match is the likeliest.
    for index in range(1, len(chain)):
        later, match = chain[index - 1], chain[index]
        start = later.written - (later.heard - match.heard)
        if start > match.written and written[start : start + size] == heard[match.heard : match.heard + size]:
            chain[index] = _Match(match.heard, start)
    return chain[::-1]
