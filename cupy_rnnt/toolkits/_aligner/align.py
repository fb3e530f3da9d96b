"""``align``: from a model, a recording and a transcript to words with times and scores."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import statistics
from typing import Any

import torch
from torch import Tensor, nn

from cupy_rnnt._core.scalars import flag
from cupy_rnnt.toolkits._aligner.asides import Aside, blanked, find_asides, listen_for, scores_well, with_unheard
from cupy_rnnt.toolkits._aligner.decoding import Decoding
from cupy_rnnt.toolkits._aligner.model import Section, SpeechModel
from cupy_rnnt.toolkits._aligner.opening import opened
from cupy_rnnt.toolkits._aligner.recording import Recording, chunks_of, encode_chunk, read_recording, unheard_sounds
from cupy_rnnt.toolkits._aligner.sections import sections_of
from cupy_rnnt.toolkits._aligner.timing import Emission, emissions_of, timed_words
from cupy_rnnt.toolkits._aligner.transcript import Speller, Written, has_sound, read_transcript, runs_of
from cupy_rnnt.toolkits._words import Word

_QUIET_SECONDS = 60  # A shorter recording shows no progress.
# The most text that is taken for a recording's. People say about 15 characters a second.
_SPARE_CHARACTERS, _CHARACTERS_A_SECOND = 30_000, 1000


def align(
    model: nn.Module,
    samples: Any,
    text: str,
    processor: Any = None,
    *,
    sample_rate: int | None = None,
    language: str | None = None,
    progress: bool = True,
) -> list[Word]:
    """Return each word of a recording's transcript, as it was written, with its times and its score.

    The recording may last hours, and hold speech that the text lacks. The text may hold words that are never spoken.
    Speaker labels, time codes and notes in brackets count as spoken only if the model hears them.

    Parameters
    ----------
    model : Module
        A CTC model or a transducer, of transformers or NeMo. It may be fused, or in a wrapper such as peft's. It runs
        in evaluation mode, and is left as it was found. A CTC model gives the tighter times.
    samples : array or tensor
        ``[samples]``, or with an axis of channels, which are averaged. Integers are scaled by their type's range.
    text : str
        The transcript, with its own capitals, punctuation and line breaks.
    processor : optional
        The processor of a transformers model.
    sample_rate : int, optional
        The rate of ``samples``, if it is not the model's.
    language : str, optional
        For a model that is prompted with the language, or has a tokenizer for each. Other models ignore it.
    progress : bool
        Show progress bars on stderr, for a recording of more than a minute.
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be the whole transcript, as one str; got {type(text).__name__}.")
    progress = flag("progress", progress)
    with opened(model, processor, language) as own:
        if not runs_of(text):
            return []
        recording = read_recording(samples, own.sample_rate if sample_rate is None else sample_rate)
        return align_words(own, recording, text, progress_bars(recording, progress))


def progress_bars(recording: Recording, shown: bool = True, **options: Any) -> Any:
    """Return what makes a progress bar for work on this recording."""
    from tqdm import tqdm

    return functools.partial(tqdm, disable=not shown or recording.seconds <= _QUIET_SECONDS, **options)


def align_words(model: SpeechModel, recording: Recording, text: str, bar: Any) -> list[Word]:
    """Align the text without its asides, and then again with those that may be spoken."""
    if len(text) > _SPARE_CHARACTERS + _CHARACTERS_A_SECOND * recording.seconds:
        raise ValueError(
            f"text has {len(text):,} characters, which is far too much for a recording of {recording.seconds:.1f} s. "
            "Pass only this recording's part of it, and check sample_rate."
        )
    speller = Speller(model.tokenize)
    if has_sound(text) and not _has_labels(read_transcript(text, speller)):
        raise ValueError(
            f"The model's vocabulary can write none of the text, which starts {text.strip()[:40]!r}. "
            "Use a model of that language, and write numbers in words if it has no digits."
        )
    asides = frozenset(find_asides(text))

    @functools.cache
    def read_without(silent: frozenset[Aside]) -> list[Written]:
        return read_transcript(blanked(text, silent), speller)

    encoded, decoding = _listen(model, recording, _commonest_label(read_without(asides)), bar)

    def timed(written: list[Written]) -> list[Word]:
        emissions = _emissions(model, encoded, decoding, written, recording.seconds, bar)
        return timed_words(written, emissions, decoding, recording.seconds, model.word_margin)

    @functools.cache
    def timed_without(silent: frozenset[Aside]) -> list[Word]:
        return timed(read_without(silent))

    bare = timed_without(asides)
    heard, doubtful = listen_for(text, sorted(asides), bare, decoding)
    trial = timed_without(asides.difference(heard, doubtful))
    silent = asides.difference(heard, (aside for aside in doubtful if scores_well(aside, bare, trial)))
    words = timed_without(silent)
    if decoding.language_tags() and _has_labels(read_without(silent)):
        words = timed(_with_language_tags(read_without(silent), words, decoding))
    return with_unheard(words, text, sorted(silent))


def _has_labels(written: list[Written]) -> bool:
    return any(token.sounds for word in written for token in word.tokens)


def _commonest_label(written: list[Written]) -> int:
    return statistics.mode([token.label for word in written for token in word.tokens[:1] if token.sounds] or [0])


def _listen(model: SpeechModel, recording: Recording, any_label: int, bar: Any) -> tuple[Tensor, Decoding]:
    """Encode and decode the recording."""

    def decode() -> Decoding:
        with bar(desc="decoding", total=encoded.shape[1], unit="frame") as shown:
            return Decoding(model, model.decode(encoded, any_label, shown.update))

    chunks = bar(chunks_of(recording, model), "encoding", unit="chunk")
    encoded = torch.cat([encode_chunk(recording, model, frames) for frames in chunks], 1)
    decoding = decode()
    sounds = list(unheard_sounds(recording, model, decoding.heard, encoded.shape[1]))
    for frames in sounds:
        again = encode_chunk(recording, model, frames, context=0)
        encoded[:, frames.start : frames.start + again.shape[1]] = again
    return encoded, decode() if sounds else decoding


def _with_language_tags(written: list[Written], words: list[Word], decoding: Decoding) -> list[Written]:
    """Add each tag that the model emits to the labels of the word before it. The words after it depend on it."""
    places = [index for index, word in enumerate(written) if _has_labels([word])]
    starts, tagged = [words[index].start for index in places], list(written)
    for time, tag in decoding.language_tags():
        count = bisect.bisect(starts, time)
        word = tagged[index := places[max(count - 1, 0)]]
        tagged[index] = word._replace(tokens=[*word.tokens, tag] if count else [tag, *word.tokens])
    return tagged


def _emissions(
    model: SpeechModel, encoded: Tensor, decoding: Decoding, written: list[Written], seconds: float, bar: Any
) -> list[Emission]:
    """Find each label's place on the best path."""
    if not _has_labels(written):
        return [Emission(0.0, 0.0, 0.0) for word in written for _ in word.tokens]
    labels = torch.tensor([[token.label for word in written for token in word.tokens]])
    gaps = torch.zeros(1, labels.shape[1] + 1, dtype=torch.bool)
    gaps[0, [0, *itertools.accumulate(len(word.tokens) for word in written)]] = True
    if model.shares_frames:
        sections = sections_of(decoding.heard, written, encoded.shape[1])
        sections = [section for section in sections if section.labels.start < section.labels.stop]
    else:  # An unspoken passage would not fit into the few frames that it is left.
        sections = [Section(slice(0, encoded.shape[1]), slice(0, labels.shape[1]))]
    frames, durations, scores = [], [], []
    paths = model.best_paths(encoded, labels, gaps, bar(sections, "aligning", unit="section"))
    for section, path in zip(sections, paths, strict=True):
        if math.isnan(path.score):
            raise ValueError("The model gives NaN on this recording. Check its weights, or run it in float32.")
        if math.isinf(path.score):
            raise ValueError(
                f"The model has no way to emit the text's {labels.shape[1]} labels in the recording's "
                f"{encoded.shape[1]} frames. Check that the text is this recording's, and sample_rate too."
            )
        frames += (section.frames.start + path.frames).tolist()
        durations += path.durations.tolist()
        scores += path.label_scores.tolist()
    return emissions_of(frames, durations, scores, model.frame_seconds, seconds)
