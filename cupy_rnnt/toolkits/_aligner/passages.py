"""Cutting timed words into sentences, and those into parts that are short enough."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator

from cupy_rnnt.toolkits._aligner.timing import has_full_stop
from cupy_rnnt.toolkits._words import Word

_SENTENCE_PAUSE_SECONDS = 0.2
_LONG_PAUSE_SECONDS = 1.0  # It may hold speech that the text lacks, so nothing spans it.
# An initial, letters with dots between them, or a title such as "Mr.", "Dr." or "St.", which has no vowel.
_ABBREVIATION = re.compile(r"\W*(?:[A-HJ-Z]|(?:\w\.)+\w|[B-DF-HJ-NP-TV-Z][b-df-hj-np-tv-xz]{1,3}|Prof)\.")


def text_of(words: list[Word], spelled: bool = False) -> str:
    """Join words as they were written, or as the model spells them, with a space wherever the transcript has any."""
    spaces = [" " * (a.offset + len(a.text) < b.offset) for a, b in itertools.pairwise(words)]
    forms = [word.spelling if spelled else word.text for word in words]
    return " ".join("".join(form + space for form, space in zip(forms, [*spaces, ""], strict=True)).split())


def is_punctuation(word: Word) -> bool:
    return word.start == word.end and word.score == 0


def _is_abbreviation(word: Word, following: Word) -> bool:
    """Tell whether the word has a dot that ends no sentence, as in "Mr. Smith" or "Mar. 3rd"."""
    goes_on = following.text[0].islower() or following.text[0].isdigit()
    return word.text.endswith(".") and bool((goes_on and len(word.text) <= 5) or _ABBREVIATION.fullmatch(word.text))


def sentences(words: list[Word]) -> Iterator[list[Word]]:
    """Cut at a full stop before a pause, at any long pause, and round text that is not spoken."""
    first = 0
    for index, (word, following) in enumerate(itertools.pairwise(words), 1):
        pause = following.start - word.end
        ended = pause >= _SENTENCE_PAUSE_SECONDS and has_full_stop(word.text) and not _is_abbreviation(word, following)
        if ended or pause > _LONG_PAUSE_SECONDS or word.spoken != following.spoken:
            yield words[first:index]
            first = index
    if words:
        yield words[first:]


def cut_to_fit(words: list[Word], fits: Callable[[list[Word]], bool]) -> list[list[Word]]:
    """Halve at the best pause near the middle, until the parts fit."""
    if len(words) == 1 or fits(words):
        return [words]

    def merit(index: int) -> float:
        before, after = words[index - 1], words[index]
        punctuation = -1 if _is_abbreviation(before, after) else 0.3 * (not before.text[-1].isalnum())
        return after.start - before.end + punctuation - abs(index / len(words) - 0.5)

    margin = max(len(words) // 5, 1)
    cut = max(range(margin, len(words) - margin + 1), key=merit)
    return cut_to_fit(words[:cut], fits) + cut_to_fit(words[cut:], fits)
