"""Timed words as a CTM file and as subtitles."""

from __future__ import annotations

import bisect
import itertools
import math
import re
import textwrap
from datetime import timedelta

import srt

from cupy_rnnt.toolkits._aligner.asides import is_unheard_aside
from cupy_rnnt.toolkits._aligner.passages import cut_to_fit, is_punctuation, sentences, text_of
from cupy_rnnt.toolkits._words import Word

_LONGEST_SECONDS, _LINE_WIDTH = 7, 42
_SHORTEST_SECONDS, _CHARACTERS_A_SECOND = 1.0, 15  # What a subtitle needs, to be read.
# What players take for a tag, an entity, a style, a line break or a cue's times. SRT has no escapes.
_MARKUP = re.compile(r"[<{\\]|&(?=#?\w+;)|--(?=>)")


def ctm(words: list[Word], name: str) -> str:
    """Write each word's recording, channel, start, duration, text and confidence."""
    # SCTK takes only these characters in a name. Other letters become their codes, so that names stay apart.
    name = re.sub(r"[^A-Za-z0-9_-]", lambda match: "_" if match[0].isascii() else f"u{ord(match[0]):04x}", name)
    return "".join(f"{name} 1 {w.start:.3f} {w.end - w.start:.3f} {w.text} {math.exp(w.score):.6f}\n" for w in words)


def subtitles(words: list[Word], turns: list[int], seconds: float, keep_all: bool) -> str:
    """Write SRT. ``turns`` are the offsets in the transcript at which another speaker starts."""
    words, turns = [word for word in words if not is_unheard_aside(word)], sorted(turns)
    speeches = (list(own) for _, own in itertools.groupby(words, lambda word: bisect.bisect(turns, word.offset)))
    passages = (passage for speech in speeches for passage in sentences(speech) if passage[0].spoken or keep_all)
    parts = [part for passage in passages for part in cut_to_fit(passage, _fits) if not all(map(is_punctuation, part))]
    limits = [part[0].start for part in parts[1:]] + [seconds]
    cues = []
    for number, (part, limit) in enumerate(zip(parts, limits, strict=False), 1):
        text, start = "\n".join(_lines(part)), part[0].start
        to_read = min(max(len(text) / _CHARACTERS_A_SECOND, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        end = max(part[-1].end, min(start + to_read, limit))
        times = (timedelta(milliseconds=round(1000 * time)) for time in (start, end))
        cues.append(srt.Subtitle(number, *times, _MARKUP.sub("\\g<0>\N{WORD JOINER}", text)))  # It breaks the markup.
    return str(srt.compose(cues, reindex=False))


def _lines(words: list[Word]) -> list[str]:
    return textwrap.wrap(text_of(words), _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)


def _fits(words: list[Word]) -> bool:
    is_short = words[-1].end - words[0].start <= _LONGEST_SECONDS and len(text_of(words)) <= 2 * _LINE_WIDTH
    return is_short and len(_lines(words)) <= 2
