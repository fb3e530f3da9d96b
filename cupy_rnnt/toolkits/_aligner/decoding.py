"""What a model hears by itself, with no transcript."""

from __future__ import annotations

import bisect
import functools
import re

from cupy_rnnt.toolkits._aligner.model import Heard, SpeechModel
from cupy_rnnt.toolkits._aligner.transcript import LANGUAGE_TAG, WORD_MARK, Token, bare_letters

_RESERVED = re.compile(r"<[^<>]+>|\[[A-Z]+\]")  # Such as <unk>, a byte or a language tag.


class Decoding:
    def __init__(self, model: SpeechModel, heard: list[Heard]) -> None:
        token = functools.cache(model.token)
        self.heard, self.frame_seconds = heard, model.frame_seconds
        self._tokens = [token(one.label) for one in heard]
        self._times = [(one.frame + 0.5) * model.frame_seconds for one in heard]
        self._letters = [bare_letters(_RESERVED.sub("", token.letters)) for token in self._tokens]

    @property
    def text(self) -> str:
        pieces = [_RESERVED.sub("", token.piece) for token in self._tokens]
        return " ".join("".join(pieces).replace(WORD_MARK, " ").split())

    def letters(self, start: float, end: float) -> str:
        """Return the bare letters that are heard between two times."""
        return "".join(self._letters[bisect.bisect(self._times, start) : bisect.bisect(self._times, end)])

    def language_tags(self) -> list[tuple[float, Token]]:
        """Return each with its time."""
        pairs = zip(self._times, self._tokens, strict=True)
        return [(time, token) for time, token in pairs if LANGUAGE_TAG.search(token.piece)]
