"""From the best path's labels to words with times and scores."""

from __future__ import annotations

import itertools
import math
import statistics
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from cupy_rnnt.toolkits._aligner.decoding import Decoding
from cupy_rnnt.toolkits._aligner.transcript import WORD_MARK, Token, Written, bare_letters, has_sound
from cupy_rnnt.toolkits._words import Word

_SECONDS_A_CHARACTER = 0.5  # The most that a word gets which the model cannot write. A digit takes about this long.
_FULL_STOPS = ".!?\u2026\u3002\uff01\uff1f"
_DOUBTFUL_SCORE = -2.5  # A word that scores less speaks for an unspoken passage, and one that scores more against it.
_MOST_EVIDENCE = 2.5  # What one word can count for.
_PASSAGE_EVIDENCE = 3.0  # What each end of an unspoken passage needs, unless the text ends there too.
_LEEWAY_SECONDS = 0.2  # How far from the best path decoding may put a word.
_CRAMMED_FRAMES = 0.6  # A shorter word shares its frame with others.


class Emission(NamedTuple):
    start: float
    end: float
    score: float


def emissions_of(
    frames: Sequence[int], durations: Sequence[int], scores: Sequence[float], frame_seconds: float, seconds: float
) -> list[Emission]:
    """Place each label in seconds. It lasts at least to the end of its frame, and the labels of one frame share it."""
    emissions = []
    for frame, group in itertools.groupby(range(len(frames)), frames.__getitem__):
        labels = list(group)
        first, last = frame * frame_seconds, min((frame + 1) * frame_seconds, seconds)
        starts = [first + (last - first) * n / len(labels) for n in range(len(labels))]
        ends = [*starts[1:], min((frame + max(durations[labels[-1]], 1)) * frame_seconds, seconds)]
        emissions += [Emission(start, end, scores[u]) for u, start, end in zip(labels, starts, ends, strict=True)]
    return emissions


def timed_words(
    written: list[Written], emissions: list[Emission], decoding: Decoding, seconds: float, margin: float
) -> list[Word]:
    remaining = iter(emissions)
    heard = [_span(word.tokens, list(itertools.islice(remaining, len(word.tokens)))) for word in written]
    placed = _with_the_rest(written, _widened(heard, margin, seconds), seconds)
    spoken = _spoken([span and _credit(word, span, decoding) for word, span in zip(written, heard, strict=True)])
    return [
        Word(word.text, round(start, 6), round(end, 6), score, was_spoken, word.offset, word.spelling)
        for word, (start, end, score), was_spoken in zip(written, placed, spoken, strict=True)
    ]


def _span(tokens: list[Token], emissions: list[Emission]) -> Emission | None:
    """Join a word's labels, but not punctuation: it often comes late, and its score says nothing about the word."""
    pairs = list(zip(tokens, emissions, strict=True))
    sounds = [emission for token, emission in pairs if token.sounds]
    if not sounds:
        return None
    # A number starts with SentencePiece's mark alone, which comes as its sound does.
    start = next(emission.start for token, emission in pairs if token.sounds or token.piece == WORD_MARK)
    return Emission(start, sounds[-1].end, statistics.fmean(emission.score for emission in sounds))


def _widened(heard: list[Emission | None], margin: float, seconds: float) -> list[Emission | None]:
    """Give each word up to ``margin`` of the pause on each side, but no more than half of a pause between two."""
    middles = [(before.end + after.start) / 2 for before, after in itertools.pairwise(filter(None, heard))]
    limits = itertools.pairwise([0.0, *middles, seconds])

    def widen(span: Emission) -> Emission:
        earliest, latest = next(limits)
        return span._replace(start=max(span.start - margin, earliest), end=min(span.end + margin, latest))

    return [span and widen(span) for span in heard]


def _with_the_rest(written: list[Written], heard: list[Emission | None], seconds: float) -> list[Emission]:
    """Place each word without labels right after the word before it or, if it opens something, before the next."""
    placed: list[Emission] = []
    for missing, group in itertools.groupby(range(len(heard)), lambda index: heard[index] is None):
        indexes = list(group)
        if not missing:
            placed += filter(None, (heard[index] for index in indexes))
            continue
        following = heard[indexes[-1] + 1] if indexes[-1] + 1 < len(heard) else None
        start, latest = placed[-1].end if placed else 0.0, following.start if following else seconds
        sizes = [sum(map(has_sound, written[index].text)) for index in indexes]
        pace, left = min(_SECONDS_A_CHARACTER, (latest - start) / max(sum(sizes), 1)), sum(sizes)
        for index, size in zip(indexes, sizes, strict=True):
            if following and (index == 0 or _opens(written[index], written[index - 1])):
                start = max(latest - pace * left, start)
            placed.append(Emission(start, min(start + pace * size, latest), -math.inf if size else 0.0))
            start, left = placed[-1].end, left - size
    return placed


def _opens(word: Written, before: Written) -> bool:
    """Tell whether the word opens a line, a quotation or a sentence."""
    category = unicodedata.category(word.text[0])
    closes = category in ("Pe", "Pf") or word.text[0] in _FULL_STOPS
    return word.starts_line or category in ("Ps", "Pi") or (has_full_stop(before.text) and not closes)


def has_full_stop(word: str) -> bool:
    """Tell whether the punctuation at the word's end holds a mark that can end a sentence."""
    return any(mark in _FULL_STOPS for mark in itertools.takewhile(lambda c: not c.isalnum(), reversed(word)))


def _credit(word: Written, span: Emission, decoding: Decoding) -> float:
    """Return the score by which a word counts as spoken or not.

    A transducer's score also depends on the words before. A right word scores badly after a wrong one, and a stock
    phrase scores well in silence, where it is crammed into one frame. Decoding tells both apart.
    """
    if bare_letters(word.spelling) in decoding.letters(span.start - _LEEWAY_SECONDS, span.end + _LEEWAY_SECONDS):
        return 0.0
    return -math.inf if span.end - span.start < _CRAMMED_FRAMES * decoding.frame_seconds else span.score


def _spoken(scores: list[float | None]) -> list[bool]:
    """Find the split into spoken and unspoken passages with the most evidence. One bad word makes no passage."""
    spoken, unspoken, switches = 0.0, 0.0, []
    for score in scores:
        switches.append({True: unspoken - _PASSAGE_EVIDENCE > spoken, False: spoken - _PASSAGE_EVIDENCE > unspoken})
        spoken, unspoken = max(spoken, unspoken - _PASSAGE_EVIDENCE), max(unspoken, spoken - _PASSAGE_EVIDENCE)
        if score is not None:
            unspoken += min(_DOUBTFUL_SCORE - score, _MOST_EVIDENCE)
    state, states = spoken >= unspoken, []
    for switched in reversed(switches):
        states.append(state)
        state ^= switched[state]
    return states[::-1]
