"""What ``align`` returns. Users' pickles name this module."""

from __future__ import annotations

from typing import NamedTuple


class Word(NamedTuple):
    """A word of the transcript.

    Attributes
    ----------
    text : str
        As it was written, with its punctuation.
    start, end : float
        In seconds. Words keep the transcript's order, and never overlap.
    score : float
        The mean log-probability of its labels, without those of punctuation. It is 0 for punctuation alone, and -inf
        for a word that the model cannot write.
    spoken : bool
        False within a passage that scores too badly to be in the recording. Its times then only say where it would be.
    offset : int
        Where ``text`` starts in the transcript.
    spelling : str
        As the model was shown it: the nearest that its vocabulary can write, and so the form to train it on.
    """

    text: str
    start: float
    end: float
    score: float
    spoken: bool
    offset: int
    spelling: str
