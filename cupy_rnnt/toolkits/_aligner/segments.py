"""Segments to train on: cutting them, and checking that the model hears each one's text."""

from __future__ import annotations

import difflib
import itertools
import math
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from cupy_rnnt.toolkits._aligner.asides import is_unheard_aside
from cupy_rnnt.toolkits._aligner.decoding import Decoding
from cupy_rnnt.toolkits._aligner.model import SpeechModel
from cupy_rnnt.toolkits._aligner.passages import cut_to_fit, is_punctuation, sentences, text_of
from cupy_rnnt.toolkits._aligner.recording import Recording
from cupy_rnnt.toolkits._aligner.transcript import bare_words, likeness
from cupy_rnnt.toolkits._words import Word

_LONGEST_SECONDS, _SHORTEST_SECONDS = 20, 0.1
_MARGIN_SECONDS = 0.2  # A segment takes up to this much of the pause on each side.
# A word that is heard as another may score as low as this, and the other may be so many letters longer.
_SLIP_SCORE, _SLIP_LETTERS = -4.0, 2
_BATCH = 32  # Segments that are decoded together.
_LOWEST_SCORE = -99.0  # JSON has no infinity.


class Segment(NamedTuple):
    words: list[Word]
    start: float
    end: float

    @property
    def duration(self) -> float:
        return round(self.end - self.start, 3)

    @property
    def has_usable_length(self) -> bool:
        return _SHORTEST_SECONDS <= self.duration <= _LONGEST_SECONDS


def segments_of(words: list[Word], seconds: float) -> list[Segment]:
    """Cut the words into segments, of which no two share any audio."""

    def fits(words: list[Word]) -> bool:
        return words[-1].end - words[0].start <= _LONGEST_SECONDS - 2 * _MARGIN_SECONDS

    words = [word for word in words if not is_unheard_aside(word)]
    parts = [part for sentence in sentences(words) for part in cut_to_fit(sentence, fits)]
    middles = [(before[-1].end + after[0].start) / 2 for before, after in itertools.pairwise(parts)]
    limits = itertools.pairwise([0, *middles, math.floor(1000 * seconds) / 1000])
    return [
        Segment(
            part,
            round(min(max(part[0].start - _MARGIN_SECONDS, earliest), latest), 3),
            round(min(part[-1].end + _MARGIN_SECONDS, latest), 3),
        )
        for part, (earliest, latest) in zip(parts, limits, strict=False)
    ]


def hear(segments: Iterable[Segment], model: SpeechModel, recording: Recording) -> Iterator[str]:
    """Decode each segment by itself. Nothing is heard in one that is too short or too long to train on."""
    remaining, rate = iter(segments), model.sample_rate
    while batch := list(itertools.islice(remaining, _BATCH)):
        spans = [(round(one.start * rate), round(one.end * rate)) for one in batch if one.has_usable_length]
        clips = [model.encode(recording.mono(start, stop, rate)) for start, stop in spans]
        decoded = iter(model.decode_clips(clips) if clips else [])
        yield from (Decoding(model, next(decoded)).text if one.has_usable_length else "" for one in batch)


def entry_of(segment: Segment, heard: str, min_score: float, keep_all: bool) -> dict[str, Any]:
    """Describe a segment for a manifest in NeMo's form. It has a "reason" if it is rejected."""
    words = segment.words
    scores = [max(word.score, _LOWEST_SCORE) for word in words if not is_punctuation(word)] or [_LOWEST_SCORE]
    text, score = text_of(words, spelled=True), statistics.fmean(scores)  # A curly quote would teach a model <unk>.
    if not bare_words(text):
        reason = "it has no word that the model can write"
    elif not (words[0].spoken or keep_all):
        reason = "it is not spoken"
    elif not segment.has_usable_length:
        reason = f"it does not last between {_SHORTEST_SECONDS} and {_LONGEST_SECONDS} s"
    elif keep_all:
        reason = ""
    else:
        reason = disagreement(words, heard) or (f"its score is below {min_score}" if score < min_score else "")
    return {
        "offset": segment.start,
        "duration": segment.duration,
        "text": text,
        "written_text": text_of(words),
        "heard": heard,
        "score": round(score, 3),
        "min_score": round(min(scores), 3),
        "spoken": words[0].spoken,
    } | ({"reason": reason} if reason else {})


def disagreement(words: list[Word], heard: str) -> str:
    """Say where a decoding first departs from the words by more than a model's own slip. Return "" if it does not."""
    scored = [(part, word.score) for word in words for part in bare_words(word.spelling)]
    ours, theirs = [part for part, _ in scored], bare_words(heard)
    for _, first, last, start, stop in difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        written, said = " ".join(ours[first:last]), " ".join(theirs[start:stop])
        if not written:
            return f'the model hears "{said}", which the text lacks'
        if not said:
            return f'the model does not hear "{written}"'
        if not _is_a_slip(ours[first:last], theirs[start:stop], min(score for _, score in scored[first:last])):
            return f'the model hears "{said}" for "{written}"'
    return ""


def _is_a_slip(written: list[str], said: list[str], score: float) -> bool:
    """Tell whether the model may just have misheard these words, or spelled them in another way.

    The words' lowest score shows a wrong one. It does not show a missing one, but then more is said than written.
    """
    ours, theirs = "".join(written), "".join(said)
    if ours == theirs:
        return True
    if _has_digits(ours) or _has_digits(theirs):  # Only a number in words may be heard in digits, and nothing with it.
        return score >= _SLIP_SCORE and not _has_digits(ours) and all(map(_has_digits, said))
    shorter = ["".join(said[1:]), "".join(said[:-1])] if len(said) > len(written) else []
    has_spare_word = any(likeness(ours, part) >= likeness(ours, theirs) for part in shorter)
    return score >= _SLIP_SCORE and len(theirs) - len(ours) <= _SLIP_LETTERS and not has_spare_word


def _has_digits(text: str) -> bool:
    return any(map(str.isdigit, text))
