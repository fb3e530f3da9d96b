"""Make a recording whose words' times are known, with a faulty transcript, and score an alignment of the two.

    python benchmarks/planted_recording.py make runs/planted GPL-3.txt free-spoken-digit-dataset/recordings
    python examples/align_recording.py runs/planted/speech.wav runs/planted/speech.txt --output runs/planted
    python benchmarks/planted_recording.py score runs/planted

Two Piper voices read the text, and report how long each phoneme lasts. Strings of real spoken digits come between
its sentences. Making the recording needs the packages piper-tts and onnx, and downloads the voices.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
import soxr

RATE, MINUTES = 16000, 32
VOICES = ("ljspeech/medium/en_US-ljspeech-medium", "john/medium/en_US-john-medium")
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class Word(NamedTuple):
    text: str
    kind: str  # "voice" or "digit" for what was said, or the fault: "wrong", "added" or "unspoken".
    start: float | None = None
    end: float | None = None


class Clip(NamedTuple):
    samples: np.ndarray
    words: list[Word]


def sentences_of(text: str) -> list[list[str]]:
    parts = re.split(r"\n\s*\n|(?<=[a-z)\"][.;])\s+", text)
    return [part.split() for part in parts if re.search("[a-z]", part) and "://" not in part]


def load_voice(name: str) -> Any:
    import onnxruntime
    import piper
    from huggingface_hub import hf_hub_download

    onnxruntime.set_seed(0)
    files = [hf_hub_download("rhasspy/piper-voices", f"en/en_US/{name}.onnx{end}") for end in ("", ".json")]
    return piper.PiperVoice.load(*files, include_alignments=True)


def read_aloud(voice: Any, sentence: list[str]) -> Clip:
    """Each word is turned into phonemes alone, so that it is known which are whose."""
    phonemes, spans = [], []
    for word in sentence:
        own = ["\N{LATIN SMALL LETTER TURNED A}"] if word == "a" else itertools.chain(*voice.phonemize(word))
        own = [phoneme for phoneme in own if phoneme in voice.config.phoneme_id_map]
        sounds = [len(phonemes) + n for n, phoneme in enumerate(own) if phoneme.isalpha()] or [len(phonemes)]
        spans.append((sounds[0], sounds[-1] + 1))
        phonemes += [*own, " "]
    samples, lengths = voice.phoneme_ids_to_audio(voice.phonemes_to_ids(phonemes), include_alignments=True)
    # A start mark comes first, and a pad follows it and every phoneme.
    starts = np.cumsum(lengths)[1::2] / voice.config.sample_rate
    words = [Word(word, "voice", starts[a], starts[b]) for word, (a, b) in zip(sentence, spans, strict=True)]
    return Clip(soxr.resample(samples, voice.config.sample_rate, RATE), words)


def say_digits(folder: Path, rng: random.Random) -> Clip:
    speaker = rng.choice(sorted({path.name.split("_")[1] for path in folder.glob("*.wav")}))
    samples, words = np.zeros(0), []
    paths = rng.sample(sorted(folder.glob(f"*_{speaker}_*.wav")), 6)
    for path in paths:
        digit = soxr.resample(*soundfile.read(path), RATE)
        text = DIGITS[int(path.name[0])] + "." * (path == paths[-1])
        start = len(samples) / RATE
        words.append(Word(text if words else text.title(), "digit", start, start + len(digit) / RATE))
        samples = np.concatenate([samples, digit, np.zeros(rng.randrange(RATE // 5))])
    return Clip(samples, words)


def clips_of(sentences: list[list[str]], digits: Path, rng: random.Random) -> Iterator[Clip]:
    voices = [load_voice(name) for name in VOICES]
    for number, sentence in enumerate(sentences):
        yield read_aloud(voices[number // 20 % 2], sentence)
        if number % 5 == 4:
            yield say_digits(digits, rng)


def record(sentences: list[list[str]], digits: Path, path: Path) -> list[list[Word]]:
    """Write the recording, with one long silence, and return its sentences."""
    rng, parts, said, seconds = random.Random(0), [], [], 0.0
    for clip in clips_of(sentences, digits, rng):
        said.append([word._replace(start=word.start + seconds, end=word.end + seconds) for word in clip.words])
        pause = 45 if len(said) == 30 else rng.uniform(0.1, 0.8)
        parts.append(np.pad(0.5 * clip.samples / np.abs(clip.samples).max(), (0, round(pause * RATE))))
        seconds += len(parts[-1]) / RATE
        if seconds > 60 * MINUTES:
            break
    samples = np.concatenate(parts)
    soundfile.write(path, samples + np.random.default_rng(0).normal(0, 1e-3, len(samples)), RATE)
    return said


def plant(said: list[list[Word]], unread: list[list[str]]) -> list[list[Word]]:
    """The transcript's sentences. A sentence or a word that is left out is speech that the text lacks."""
    rng = random.Random(0)
    spare = iter(unread)
    vocabulary = sorted({word.text for sentence in said for word in sentence if re.fullmatch("[a-z]{3,}", word.text)})
    # An intro, one long passage, single sentences and the ending.
    missing = {*range(5), *range(100, 108), *range(20, len(said), 21), len(said) - 1}
    unspoken = {number: 1 for number in range(12, len(said), 17)} | {140: 12}
    written = []
    for number, sentence in enumerate(said):
        written += [[Word(text, "unspoken") for text in next(spare)] for _ in range(unspoken.get(number, 0))]
        if number in missing:
            continue
        words, place = list(sentence), rng.randrange(len(sentence))
        if number % 4 == 1 and words[place].kind == "voice":
            words[place] = words[place]._replace(text=rng.choice(vocabulary), kind="wrong")
        elif number % 8 == 3:
            words.insert(place, Word(rng.choice(vocabulary), "added"))
        elif number % 8 == 7 and 0 < place < len(words) - 1:
            del words[place]
        written.append(words)
    return written


def write_transcript(said: list[list[Word]], sentences: list[list[str]], folder: Path) -> None:
    written = plant(said, unread=sentences[sum(sentence[0].kind == "voice" for sentence in said) :])
    words = list(itertools.chain(*written))
    # Lines are wrapped at a width, so they do not tell where sentences end.
    text = textwrap.fill(" ".join(word.text for word in words), break_on_hyphens=False)
    (folder / "speech.txt").write_text(text + "\n", encoding="utf-8")
    starts = {word.start for word in words}
    missing = [word for word in itertools.chain(*said) if word.start not in starts]
    (folder / "truth.json").write_text(json.dumps({"written": words, "missing": missing}), encoding="utf-8")


def score(folder: Path) -> None:
    def lines(name: str) -> list[str]:
        return (folder / name).read_text(encoding="utf-8").splitlines()

    truth = json.loads(lines("truth.json")[0])
    written, missing = ([Word(*word) for word in truth[part]] for part in ("written", "missing"))
    _, _, starts, durations, texts, confidences = zip(*map(str.split, lines("speech.ctm")), strict=True)
    if list(texts) != [word.text for word in written]:
        raise SystemExit("error: the words of speech.ctm are not those of the transcript.")
    starts, durations, confidences = np.array([starts, durations, confidences], float)
    kinds = np.array([word.kind for word in written])

    errors = np.abs(np.array([(word.start, word.end) for word in written], float) - np.c_[starts, starts + durations])
    for kind in ("voice", "digit"):
        for name, own in zip(("start", "end"), errors[kinds == kind].T, strict=True):
            figures = ", ".join(f"{1000 * figure:.0f}" for figure in np.percentile(own, [50, 90, 99, 100]))
            print(f"{len(own)} {kind} words, {name}: {figures} ms (median, 90%, 99%, worst); {sum(own > 1)} over 1 s")

    right = confidences[np.isin(kinds, ["voice", "digit"])]
    for kind in ("wrong", "added", "unspoken"):
        own = confidences[kinds == kind]
        area = np.mean(np.sign(right - own[:, None]) + 1) / 2
        found = np.mean(own < np.percentile(right, 2))
        print(f"{len(own)} {kind} words: AUC {area:.3f}; {found:.0%} score less than 98% of the right words do")

    kept, rejected = ([json.loads(line) for line in lines(name)] for name in ("speech.jsonl", "speech.rejected.jsonl"))

    def in_kept(times: Any) -> np.ndarray:
        return np.any([(s["offset"] <= times) & (times < s["offset"] + s["duration"]) for s in kept], axis=0)

    inside = in_kept(starts + durations / 2)
    print(f"{len(kept)} segments kept, the longest {max(s['duration'] for s in kept)} s; {len(rejected)} rejected")
    for kind in ("voice", "digit", "unspoken"):
        print(f"They hold {sum(inside[kinds == kind])} of the {sum(kinds == kind)} {kind} words")
    middles = np.array([(word.start + word.end) / 2 for word in missing])
    print(f"They hold the audio of {sum(in_kept(middles))} of the {len(missing)} words that the text lacks")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    make = commands.add_parser("make")
    make.add_argument("folder", type=Path)
    make.add_argument("text", type=Path, help="English prose of about 5,400 words")
    make.add_argument("digits", type=Path, help="the recordings of the Free Spoken Digit Dataset")
    commands.add_parser("score").add_argument("folder", type=Path)
    args = parser.parse_args()
    if args.command == "score":
        score(args.folder)
        return
    args.folder.mkdir(parents=True, exist_ok=True)
    sentences = sentences_of(args.text.read_text(encoding="utf-8"))
    write_transcript(record(sentences, args.digits, args.folder / "speech.wav"), sentences, args.folder)


if __name__ == "__main__":
    main()
