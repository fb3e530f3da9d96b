"""Speech for the examples: a synthetic signal, spoken digits or a manifest, as log-mel features and text."""

from __future__ import annotations

import csv
import functools
import json
import math
import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import torch
from numpy.typing import NDArray
from torch import Tensor

MELS = 40
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
NOTES = {"do": 262, "re": 294, "mi": 330, "fa": 349, "sol": 392, "la": 440, "ti": 494}


class DataError(Exception):
    """Something is wrong with the user's files. The message says what, and where."""


class Utterance(NamedTuple):
    samples: NDArray[np.float32]
    rate: int
    text: str


@dataclass(frozen=True)
class Corpus:
    draw: Callable[[random.Random], Utterance]  # Returns one random training utterance.
    held_out: list[Utterance]
    training_texts: list[str]

    @property
    def held_out_texts(self) -> list[str]:
        return [utterance.text for utterance in self.held_out]

    @functools.cached_property
    def alphabet(self) -> list[str]:
        """The characters of all the text. Class 0 is the blank."""
        return ["<blank>", *sorted({" "}.union(*self.training_texts, *self.held_out_texts))]


class Segment(NamedTuple):
    """Audio that is still on disk."""

    where: str  # What an error message calls it.
    path: Path
    text: str
    offset: float = 0.0
    duration: float | None = None

    def read(self, limit: int = -1) -> Utterance:
        """Return the audio, or its first ``limit`` samples, with the channels averaged."""
        try:
            if not self.path.is_file():
                raise DataError(f"{self.where}: there is no file {self.path}.")
            with soundfile.SoundFile(self.path) as file:
                rate = file.samplerate
                file.seek(min(round(self.offset * rate), file.frames))
                if limit < 0 and self.duration is not None:
                    limit = round(self.duration * rate)
                samples = file.read(limit, dtype="float32", always_2d=True)
        except (OSError, TypeError, soundfile.SoundFileError) as error:  # TypeError: a file with no header.
            raise DataError(f"{self.where}: cannot read {self.path} ({error}). Convert it to WAV or FLAC.") from None
        if not len(samples) or self.duration == 0:
            raise DataError(f"{self.where}: {self.path} has no audio to read at {self.offset:g} s.")
        if not np.isfinite(samples).all():
            raise DataError(f"{self.where}: {self.path} holds NaN or infinite samples. Remove it, or mend it.")
        return Utterance(samples.mean(axis=1), rate, self.text)


def load(path: Path | None) -> Corpus:
    if path is None:
        return synthetic()
    return spoken_digits(path) if path.is_dir() else manifest(path)


def synthetic() -> Corpus:
    """Noisy tunes, transcribed as the names of their notes."""
    generator = np.random.default_rng(0)

    def play(name: str) -> Utterance:
        time = np.arange(generator.integers(1600, 3200)) / 8000
        phase = 2 * np.pi * NOTES[name] * time
        tone = (np.sin(phase) + np.sin(3 * phase) / 2) * np.exp(-8 * time) + generator.normal(0, 0.05, len(time))
        return Utterance(tone.astype(np.float32), 8000, name)

    # Playing a tune faster would change its notes, so these keep their speed.
    return _strings([[play(name) for name in [*NOTES] * 20]], [[play(name) for name in [*NOTES] * 10]], spread=0.0)


def spoken_digits(folder: Path) -> Corpus:
    """The Free Spoken Digit Dataset, in which indexes 0 to 4 are the test set."""
    if (folder / "recordings").is_dir():
        folder = folder / "recordings"
    train: dict[tuple[str, int], list[Utterance]] = defaultdict(list)
    test: dict[tuple[str, int], list[Utterance]] = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if match := re.fullmatch(r"([0-9])_(.+)_([0-9]+)\.wav", path.name, re.IGNORECASE):
            word = Segment(str(folder), path, DIGITS[int(match[1])]).read()
            (test if int(match[3]) < 5 else train)[match[2], word.rate].append(word)
    if not train or not test:
        raise DataError(
            f"{folder} needs recordings named like 7_speaker_12.wav, with indexes both below 5 (to hold out) and "
            "from 5 up (to train on). For other speech, pass a JSON-lines manifest."
        )
    return _strings([*train.values()], [*test.values()], spread=0.12)


def write_transcripts(path: Path, references: Sequence[str], hypotheses: Sequence[str]) -> None:
    """A table with tabs. An apostrophe goes before any text that a spreadsheet would take for a formula."""
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, delimiter="\t", lineterminator="\n")
        for row in [("reference", "hypothesis"), *zip(references, hypotheses, strict=True)]:
            table.writerow(f"'{text}" if text.startswith(("=", "+", "-", "@")) else text for text in row)


def read_manifest(path: Path) -> list[Segment]:
    """One JSON object a line, with ``audio_filepath`` and ``text``."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {number}: not UTF-8 text. Save the manifest as UTF-8.") from None
    segments = [_parse(line, f"{path}, line {n}", path.parent) for n, line in enumerate(lines, 1) if line.strip()]
    for segment in segments:
        segment.read(limit=1)  # Find a missing or unreadable file now, not an hour into training.
    return segments


def manifest(path: Path, held_out_path: Path | None = None, keep_case: bool = False) -> Corpus:
    """A manifest's utterances. Without a second manifest to hold out, every tenth is held out, up to 500."""

    def read(path: Path, fewest: int) -> list[Segment]:
        segments = read_manifest(path)
        if len(segments) < fewest:
            raise DataError(f"{path} needs at least {fewest} utterances; it has {len(segments)}.")
        return segments if keep_case else [segment._replace(text=segment.text.lower()) for segment in segments]

    if held_out_path:
        train, held_out = read(path, 1), read(held_out_path, 1)
    else:
        segments = read(path, 2)
        chosen = range(0, len(segments), 10)[:500]
        train = [segment for index, segment in enumerate(segments) if index not in chosen]
        held_out = [segments[index] for index in chosen]
    return Corpus(
        draw=lambda rng: rng.choice(train).read(),
        held_out=[segment.read() for segment in held_out],
        training_texts=[segment.text for segment in train],
    )


def log_mel(utterance: Utterance) -> Tensor:
    """Return [frames, MELS], 100 frames a second, with each band's mean removed.

    Windows are set in seconds and the bands in hertz, up to 4 kHz, so no sample rate needs converting.
    """
    samples, rate = torch.from_numpy(utterance.samples), utterance.rate
    window = torch.hann_window(round(0.025 * rate))
    size = 2 ** math.ceil(math.log2(len(window)))
    spectrum = torch.stft(
        samples, size, round(rate / 100), len(window), window, pad_mode="constant", return_complex=True
    )
    mel = torch.log1p(torch.fft.rfftfreq(size, 1 / rate) / 700) / math.log1p(4000 / 700) * (MELS + 1)
    triangles = (1 - (mel[:, None] - torch.arange(1, MELS + 1)).abs()).clamp(min=0)
    power = (spectrum.real**2 + spectrum.imag**2).T @ triangles
    features = torch.log(power / power.mean().clamp(min=1e-20) + 1e-4)
    return (features - features.mean(dim=0)) / 3


def masked(features: Tensor, rng: random.Random) -> Tensor:
    """SpecAugment: hide a few bands, and 50 ms or less of every second."""
    features = features.clone()
    low = rng.randrange(MELS)
    features[:, low : low + rng.randint(0, 5)] = 0
    for _ in range(len(features) // 100):
        start = rng.randrange(len(features))
        features[start : start + rng.randint(0, 5)] = 0
    return features


def _parse(line: str, where: str, folder: Path) -> Segment:
    example = 'Each line must be like {"audio_filepath": "a.wav", "text": "one two"}.'
    try:
        entry = json.loads(line)
    except json.JSONDecodeError as error:
        raise DataError(f"{where}: not JSON ({error.msg}, column {error.colno}). {example}") from None
    for key in ("audio_filepath", "text"):
        if not isinstance(entry, dict) or not isinstance(entry.get(key), str):
            raise DataError(f'{where}: "{key}" is missing or is not a string. {example}')
    text = " ".join(unicodedata.normalize("NFC", entry["text"]).split())
    if half := re.search(r"[\ud800-\udfff]", text):
        raise DataError(f'{where}: "text" holds {half[0]!a}, which is half of a character. Remove it, or mend it.')
    span = {key: entry[key] for key in ("offset", "duration") if entry.get(key) is not None}
    for key, seconds in span.items():
        if type(seconds) not in (int, float) or not 0 <= seconds < 1e9:
            raise DataError(f'{where}: "{key}" must be a number of seconds, 0 or more; got {seconds!r}.')
    return Segment(where, folder / entry["audio_filepath"], text, **span)


def _strings(train: list[list[Utterance]], test: list[list[Utterance]], spread: float) -> Corpus:
    """Join single words, listed by speaker, into strings whose speed varies by ``spread``. Use each test word once."""

    def draw(rng: random.Random) -> Utterance:
        string = _join(rng.choices(rng.choice(train), k=rng.randint(2, 4)), rng)
        # Misstating the sample rate changes speed and pitch at no cost.
        return string._replace(rate=round(string.rate * rng.uniform(1 - spread, 1 + spread)))

    rng = random.Random(0)
    shuffled = [rng.sample(words, len(words)) for words in test]
    held_out = [_join(words[start : start + 5], rng) for words in shuffled for start in range(0, len(words), 5)]
    return Corpus(draw, held_out, [word.text for words in train for word in words])


def _join(words: Sequence[Utterance], rng: random.Random) -> Utterance:
    rate = words[0].rate
    parts = [np.pad(word.samples, (0, rng.randrange(rate // 10))) for word in words]
    return Utterance(np.concatenate(parts), rate, " ".join(word.text for word in words))
