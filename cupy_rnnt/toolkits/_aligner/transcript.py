"""A transcript's words as they were written, and the labels that stand for each in a model's vocabulary."""

from __future__ import annotations

import difflib
import functools
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import NamedTuple

# What lies between spaces. Control characters, the zero-width space and the byte-order mark count as spaces.
_RUN = re.compile(r"[^\s\x00-\x1f\x7f\u200b\ufeff]+")
_LINE_BREAK = re.compile(r"[\n\r\v\f\x85\u2028\u2029]")
# By the characters' names.
_UNSPACED_SCRIPTS = re.compile("CJK|IDEOGRAPHIC|HIRAGANA|(HALFWIDTH )?KATAKANA|THAI|LAO|KHMER|MYANMAR|TIBETAN")
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
WORD_MARK = "\u2581"  # SentencePiece's, at the start of a word.
_PIECE_MARKS = re.compile(f"^##(?=.)|[{WORD_MARK} ]")  # "##" is WordPiece's.
LANGUAGE_TAG = re.compile(r"<[a-z]{2,3}-[A-Z]{2}>")  # A label by which a model says which language it hears.
FORMATTING = re.compile(r"</?(?:[ibu]|em|strong|font)(?: [^<>]{0,80})?>|\{\\[^{}]{1,80}\}", re.IGNORECASE)
_SPOKEN_SIGNS = "%&@#+="
_EMOJI_MARKS = re.compile("[\ufe00-\ufe0f\u20e3]")  # Unicode counts them among the accents.
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"  # Part of the spelling in Persian, Sinhala and more.
_SPACED_PUNCTUATION = re.compile("[?!:;]+")  # French puts a space before these.
# Speech models are trained on plain punctuation, if on any.
_PLAIN = {
    **dict.fromkeys("\u2018\u2019\u02bc\u2032\u00b4`", "'"),
    **dict.fromkeys("\u2010\u2011\u2212", "-"),
    "\N{HORIZONTAL ELLIPSIS}": ". ",
    "\N{FRACTION SLASH}": "/",
}
_NEAREST = {";": ",", ":": ",", "\N{IDEOGRAPHIC FULL STOP}": ".", "\N{IDEOGRAPHIC COMMA}": ","}
_SHOUT = 3  # So many words in capitals, in a row, are not abbreviations.


class Token(NamedTuple):
    label: int
    piece: str  # Its entry in the vocabulary.

    @property
    def letters(self) -> str:
        return "" if LANGUAGE_TAG.search(self.piece) else _PIECE_MARKS.sub("", self.piece)

    @property
    def sounds(self) -> bool:
        return has_sound(self.letters)


class Written(NamedTuple):
    text: str
    offset: int
    spelling: str
    tokens: list[Token]
    starts_line: bool = False


Tokenize = Callable[[str], list[Token] | None]


def has_sound(text: str) -> bool:
    """Tell whether the text can be spoken. Punctuation and emoji cannot."""
    return any(_is_letter(c) or c in _SPOKEN_SIGNS or unicodedata.category(c) == "Sc" for c in text)


def bare_letters(text: str) -> str:
    """Reduce text to what can be heard of it, without case, accents, spaces and punctuation."""
    return "".join(
        c for c in unicodedata.normalize("NFKD", text.casefold()) if has_sound(c) and not "\u0300" <= c <= "\u036f"
    )


def bare_words(text: str) -> list[str]:
    """Split text into the bare letters of each word, or of each character in a script without spaces."""
    units = (unit for run in re.split(r"[\s/\u2010-\u2015-]+", text) for unit in _units(run))
    return [letters for unit in units if (letters := bare_letters(unit))]


def likeness(letters: str, others: str) -> float:
    """Return the share of their letters that two strings have in common, in order."""
    return difflib.SequenceMatcher(None, letters, others, autojunk=False).ratio()


def runs_of(text: str) -> list[re.Match[str]]:
    """Find what lies between spaces."""
    return list(_RUN.finditer(text))


def read_transcript(text: str, speller: Speller) -> list[Written]:
    runs = runs_of(text)
    words: list[Written] = []
    first = True
    for run, shouted in zip(runs, _shouted([run[0] for run in runs]), strict=True):
        own = list(_words_of(run[0], run.start(), shouted, first, speller))
        if words and _LINE_BREAK.search(text, words[-1].offset, run.start()):
            own[0] = own[0]._replace(starts_line=True)
        first = first and not any(word.tokens for word in own)
        words += own
    return words


def _is_letter(character: str) -> bool:
    """Tell whether it is a letter, a digit or an accent."""
    return unicodedata.category(character)[0] in "LNM" and not _EMOJI_MARKS.match(character)


def _is_unspaced(character: str) -> bool:
    return bool(_UNSPACED_SCRIPTS.match(unicodedata.name(character, "")))


def _shouted(runs: list[str]) -> list[bool]:
    """Which are part of a passage in capitals. A model would spell those out letter by letter."""
    cases = "".join("U" if run.isupper() else "-" if run.lower() == run.upper() else "l" for run in runs)
    marked = re.sub(rf"U(-*U){{{_SHOUT - 1},}}", lambda passage: "S" * len(passage[0]), cases)
    return [case == "S" for case in marked]


class Speller:
    """Writes text as nearly as the vocabulary allows."""

    def __init__(self, tokenize: Tokenize) -> None:
        self._tokenize = tokenize
        self.tokens = functools.cache(self._tokens)
        self.character = functools.cache(self._character)

    def _tokens(self, text: str) -> list[Token] | None:
        """A model that falls back on bytes has seldom seen them, so they count as unknown."""
        tokens = self._tokenize(text) if text else []
        return None if tokens is None or any(_BYTE_PIECE.fullmatch(token.piece) for token in tokens) else tokens

    def _character(self, character: str) -> str:
        category = unicodedata.category(character)
        if category[0] == "C":  # Such as a soft hyphen.
            return character if character in _JOINERS and self.tokens(character) is not None else ""
        plain = _PLAIN.get(character) or unicodedata.normalize("NFKC", character)
        if len(plain) > 1 and character not in plain:  # Such as a ligature or a fraction.
            return "".join(map(self.character, plain))
        bare = "".join(c for c in unicodedata.normalize("NFKD", plain) if not unicodedata.combining(c))
        small = [plain.lower(), plain.casefold(), bare, bare.casefold(), bare.upper().lower()]
        # Capitals come last: they are for a vocabulary that has nothing else.
        for form in (plain, character, *small, plain.upper(), bare.upper(), _NEAREST.get(plain, plain)):
            if form.strip() and self.tokens(form):
                return form
        return " " if category == "Pd" or plain in " /_" else ""

    def after_a_space(self, word: str) -> list[Token] | None:
        """The space may be a label of its own, or change the word's first piece."""
        alone, twice = self.tokens(word), self.tokens(f"{word} {word}")
        return twice[len(alone) :] if alone and twice and twice[: len(alone)] == alone else alone

    def spell(self, word: str) -> str:
        word = re.sub("--+", "\N{EM DASH}", FORMATTING.sub("", unicodedata.normalize("NFC", word)))
        word = re.sub(r"(\W)\1{3,}", r"\1\1\1", word)  # Each dot of a long row would be a label to align.
        # The letters are tried together first, for a vocabulary of whole words.
        together = "".join(c if c.isalnum() and c.isascii() else self.character(c) for c in word)
        apart = "".join(map(self.character, word))
        forms = (" ".join(form.split()) for form in (together, together.lower(), apart))
        return next((form for form in forms if self.tokens(form) is not None), "")


def _words_of(run: str, offset: int, shouted: bool, first: bool, speller: Speller) -> Iterator[Written]:
    """One word, unless the script has no spaces. There a word ends wherever one of the model's pieces does."""
    units = _units(run)
    is_spelled = has_sound(run) or (not first and _SPACED_PUNCTUATION.fullmatch(run))
    spelled = [speller.spell(unit.lower() if shouted else unit) if is_spelled else "" for unit in units]
    tokens = (speller.tokens if first else speller.after_a_space)("".join(spelled)) or []
    sizes = [len(_PIECE_MARKS.sub("", unit)) for unit in spelled]
    # The pieces cannot be shared out if the tokenizer has changed the text.
    if len(units) == 1 or sum(sizes) != sum(len(token.letters) for token in tokens):
        yield Written(run, offset, "".join(spelled) if tokens else "", tokens)
        return

    remaining, text, spelling, own, owed = iter(tokens), "", "", [], 0
    for unit, form, size in zip(units, spelled, sizes, strict=True):
        text, spelling, owed = text + unit, spelling + form, owed + size
        while owed > 0:
            own.append(next(remaining))
            owed -= len(own[-1].letters)
        if owed == 0:
            yield Written(text, offset, spelling, own)
            offset, text, spelling, own = offset + len(text), "", "", []


def _units(run: str) -> list[str]:
    """Cut on both sides of each letter of a script without spaces. Accents and punctuation stay with their letter."""
    if run.isascii():
        return [run]
    cuts, opening, previous = [0], None, ""
    for index, character in enumerate(run):
        category = unicodedata.category(character)
        if category in ("Ps", "Pi", "Sc") and opening is None:
            opening = index
        elif category[0] in "LN":
            if previous and (_is_unspaced(previous) or _is_unspaced(character)):
                cuts.append(index if opening is None else opening)
            previous, opening = character, None
    return [run[start:stop] for start, stop in zip(cuts, [*cuts[1:], len(run)], strict=True)]
