"""Asides: speaker labels, time codes and notes in brackets, which may or may not be spoken.

The patterns only say what looks like one. The text is aligned without them, and decoding then tells which were spoken.
"""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cupy_rnnt.toolkits._aligner.decoding import Decoding
from cupy_rnnt.toolkits._aligner.transcript import FORMATTING, bare_letters, likeness, runs_of
from cupy_rnnt.toolkits._words import Word

# Every repeat is bounded, so that no text takes more than linear time.
_BRACKETS = {"[": "]", "(": ")", "<": ">", "{": "}", "\uff08": "\uff09", "\u3010": "\u3011", "\uff3b": "\uff3d"}
_NOTE = re.compile(
    "|".join(rf"\{left}{{1,2}}[^\{left}\{right}]{{1,300}}\{right}{{1,2}}" for left, right in _BRACKETS.items())
    + r"|(?<![\w*])\*\w[^*\n]{0,40}\*(?![\w*])"
)
_TIME = r"#?\d{1,3}(?:[:;]\d\d){1,3}(?:[.,;:-]\d{1,3}(?![\d:]))?(?!\w)"
_TIME_CODE = re.compile(
    rf"^{_TIME} ?(?:-->|[,\u2013\u2014-]) ?{_TIME}|(?<![\w:]){_TIME}"
    r"|(?:^ {0,8}|(?<=\t))\d[\d.]{0,15}(?=\t| {2})",  # Seconds, or a line's number, in a column.
    re.MULTILINE,
)
# While labels are looked for, these stand for each character of a note and of a time code.
_NOTE_MASK, _TIME_MASK = "\x00", "\x01"
_MASK = f"[{_NOTE_MASK}{_TIME_MASK}]"
_LEAD = rf"(?:[ \t\ufeff*>\u2013\u2014-]|{_MASK}){{0,80}}"
_NAME_PART = r"(?:(?i:mrs?|ms|dr|prof|st|jr|sen|rep|\w)\.|[\w#](?:[\w'\u2019&#/@-]|\.(?=\w)){0,30}),?"
_NAME = rf"(?P<name>{_NAME_PART}(?: {{1,2}}{_NAME_PART}){{0,4}})"
_COLON = rf"(?:[ \t*-]|{_MASK}){{0,60}}[:\uff1a](?!//)"
_LABEL = re.compile(rf"^{_LEAD}{_NAME}{_COLON}", re.MULTILINE)
# These are labels only if the name has capitals: before a tab or a dash, as "Q." or "Mr. SMITH.", in mid-line,
# beside a time code, and on a line above a sentence.
_DOUBTFUL_LABELS = [
    re.compile(rf"^{_LEAD}{_NAME}(?:(?=\t)| [\u2013\u2014-](?= )|(?<=[A-Z])\.(?= .{{0,80}}[a-z]))", re.MULTILINE),
    re.compile(rf"(?<=[^\w\s])[ \t]{_LEAD}{_NAME}{_COLON}"),
    re.compile(rf"^{_LEAD}{_NAME}(?<![.,])(?=[ \t*|-]{{0,20}}{_TIME_MASK})", re.MULTILINE),
    re.compile(rf"{_TIME_MASK}[ \t*|-]{{1,20}}{_NAME}(?<![.,])(?=[ \t*]{{0,20}}$)", re.MULTILINE),
    re.compile(
        rf"^{_LEAD}{_NAME}(?<![.,])(?=[ \t*]{{0,20}}\n(?:\s|{_MASK}){{0,80}}.{{0,200}}?[a-z][ .?!,])", re.MULTILINE
    ),
]
_MARKS = re.compile(r"[^\w\s\x00\x01]{0,4}")  # Punctuation that clings to an aside goes with it.
_TURN_MARK = re.compile(r"^[ \t]{0,20}[\u2013\u2014-]|>>", re.MULTILINE)  # As subtitles mark a new speaker.
_PLAIN_SPACES = str.maketrans(dict.fromkeys("\r\v\f\x85\u2028\u2029", "\n") | dict.fromkeys("\xa0\u202f", " "))

_LIKENESS = 0.6  # The share of letters in which a spoken aside and its decoding agree.
_NEAR_SECONDS = 0.3  # How much of a spoken aside the words beside it may have taken.
_GOOD_SCORE = -2.5
_SHORT_NUMBER = 4  # Its most digits.
_LETTERS_A_DIGIT = 2, 8  # The fewest and the most, when a number is said in words.


class Aside(NamedTuple):
    start: int
    stop: int
    is_label: bool = False


def find_asides(text: str) -> list[Aside]:
    """Find what looks like an aside, in the text's order."""
    text = text.translate(_PLAIN_SPACES)
    text = FORMATTING.sub(lambda tag: ">" * len(tag[0]) if _is_in_word(tag) else tag[0], text)
    notes = [_with_marks(note, text) for note in _notes(text)]
    codes = [_with_marks(Aside(*code.span()), text) for code in _TIME_CODE.finditer(blanked(text, notes))]
    codes += [note for note in notes if _TIME_CODE.search(text, note.start, note.stop)]
    masked = blanked(blanked(text, notes, _NOTE_MASK), codes, _TIME_MASK)
    found = [*notes, *codes, *(_with_marks(label, masked) for label in _labels(masked))]
    apart: list[Aside] = []
    for aside in sorted(found):  # A label may hold a time code, as in "Anna (0:07):".
        if not apart or apart[-1].stop <= aside.start:
            apart.append(aside)
        elif apart[-1].stop < aside.stop:
            apart[-1] = apart[-1]._replace(stop=aside.stop)
    return apart


def _is_in_word(match: re.Match[str]) -> bool:
    text, (start, end) = match.string, match.span()
    return bool(text[start - 1 : start].strip() or text[end : end + 1].strip())


def _notes(text: str) -> Iterator[Aside]:
    for note in _NOTE.finditer(text):
        is_part_of_a_word = len(note[0]) == len("(s)") and note[0][1].isalpha() and _is_in_word(note)
        if not is_part_of_a_word:
            yield Aside(*note.span())


def _labels(text: str) -> Iterator[Aside]:
    for pattern in (_LABEL, *_DOUBTFUL_LABELS):
        for label in pattern.finditer(text):
            if pattern is _LABEL or all(word[0].isupper() or word[0].isdigit() for word in label["name"].split()):
                stars = len(lead := text[label.start() : label.start("name")]) - len(lead.rstrip("*"))  # Markdown's.
                yield Aside(label.start("name") - stars, label.end(), is_label=True)


def _with_marks(aside: Aside, text: str) -> Aside:
    marks = _MARKS.match(text, aside.stop)
    assert marks
    return aside if text[marks.end() : marks.end() + 1].isalnum() else aside._replace(stop=marks.end())


def blanked(text: str, asides: Iterable[Aside], blank: str = " ") -> str:
    """Write over the asides, so that the rest of the text keeps its offsets and its lines."""
    characters = list(text)
    for aside in asides:
        characters[aside.start : aside.stop] = re.sub("[^\n]", blank, text[aside.start : aside.stop])
    return "".join(characters)


def turns_of(text: str) -> list[int]:
    """Find the offsets at which another speaker may start: at a label, and at a note or a dash that starts a line."""
    text = text.translate(_PLAIN_SPACES)
    starts = [a.start for a in find_asides(text) if a.is_label or text[a.start - 1 : a.start] == "\n"]
    return starts + [mark.start() for mark in _TURN_MARK.finditer(text)]


class Hearing(NamedTuple):
    """The asides that may be spoken."""

    heard: list[Aside]
    doubtful: list[Aside]  # Something like it is heard, or not even its neighbours are. Its score has to tell.


def listen_for(text: str, asides: list[Aside], words: list[Word], decoding: Decoding) -> Hearing:
    """Look for each aside in the decoding. ``words`` were aligned without any, so a spoken one lies between two."""
    words = [word for word in words if bare_letters(word.spelling)]
    offsets, hearing = [word.offset for word in words], Hearing([], [])
    for index, group in itertools.groupby(asides, lambda aside: bisect.bisect(offsets, aside.start)):
        before, after = words[index - 1] if index else None, words[index] if index < len(words) else None
        start, end = before.end if before else 0.0, after.start if after else math.inf
        spare, near = decoding.letters(start, end), decoding.letters(start - _NEAR_SECONDS, end + _NEAR_SECONDS)
        taken = sum(_surplus(word, decoding) for word in (before, after) if word)
        for aside in group:
            written = text[aside.start : aside.stop]
            letters = bare_letters(written)
            follows_a_word = before and not text[before.offset + len(before.text) : aside.start].strip(" ")
            if (left := _without(letters, spare)) is not None:
                hearing.heard.append(aside)
                spare = left
            elif follows_a_word and _is_said_in_words(written, spare):
                hearing.heard.append(aside)
            elif letters and (
                0 < len(spare) <= 2 * len(letters) or len(letters) <= 2 * taken or letters in near or not near
            ):
                hearing.doubtful.append(aside)
    return hearing


def _surplus(word: Word, decoding: Decoding) -> int:
    """Count the letters that are heard in a word's time, beyond its own. A transducer can draw it out over an aside."""
    return max(len(decoding.letters(word.start, word.end)) - len(bare_letters(word.spelling)), 0)


def scores_well(aside: Aside, without: list[Word], within: list[Word]) -> bool:
    """Compare an alignment that holds an aside with one that does not. It must not take its neighbours' sounds."""

    def place(words: list[Word], offset: int) -> int:
        return bisect.bisect_left(words, offset, key=lambda word: word.offset)

    own = within[place(within, aside.start) : place(within, aside.stop)]
    index = place(without, aside.start)
    neighbours = [word for word in without[max(index - 1, 0) : index + 1] if word.score > -math.inf]
    harm = sum(
        max(word.score - within[min(place(within, word.offset), len(within) - 1)].score, 0) for word in neighbours
    )
    return bool(own) and (sum(word.score for word in own) - harm) / len(own) > _GOOD_SCORE


def _without(letters: str, spare: str) -> str | None:
    """Take an aside's letters from the start or the end of spare speech. Return None if they are at neither.

    In the middle of a long intro, some speech would be like any short name.
    """
    size = len(letters)
    for part, rest in ((spare[:size], spare[size:]), (spare[-size:], spare[:-size])):
        if letters and likeness(letters, part) >= _LIKENESS:
            return rest
    return None


def _is_said_in_words(written: str, spare: str) -> bool:
    """Tell whether it is a short number, as in "at 10:30" or "(1995)", with speech of about its length in its place."""
    digits, (fewest, most) = bare_letters(written), _LETTERS_A_DIGIT
    is_short_number = digits.isdigit() and len(digits) <= _SHORT_NUMBER and "[" not in written
    return is_short_number and fewest * len(digits) <= len(spare) <= most * len(digits)


def with_unheard(words: list[Word], text: str, asides: list[Aside]) -> list[Word]:
    """Put the words of the asides that were not heard among the others. They take no time."""
    offsets, merged = [word.offset for word in words], list(words)
    for aside in asides:
        index = bisect.bisect(offsets, aside.start)
        before, after = words[index - 1] if index else None, words[index] if index < len(words) else None
        # An aside that follows a word on its line is where that word ends. Any other is where the next one starts.
        if before and not (after and (aside.is_label or "\n" in text[before.offset : aside.start])):
            time = before.end
        else:
            time = after.start if after else 0.0
        time = max(time, merged[-1].end) if len(merged) > len(words) else time
        for run in runs_of(text[aside.start : aside.stop]):
            merged.append(Word(run[0], time, time, -math.inf, False, aside.start + run.start(), ""))
    return sorted(merged, key=lambda word: word.offset)


def is_unheard_aside(word: Word) -> bool:
    return word.start == word.end and word.score == -math.inf and not word.spoken
