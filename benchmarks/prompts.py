"""Asterisk's English telephone prompts as manifests. Allison Smith recorded them, and they are under CC BY-SA 3.0."""

from __future__ import annotations

import gzip
import json
import random
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

PACKAGES = "asterisk-core-sounds-en asterisk-core-sounds-en-g722"
TRANSCRIPTS = "usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz"
SOUNDS = "usr/share/asterisk/sounds/en_US_f_Allison"

_DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_RATE, _BYTES_A_SECOND = 16000, 8000  # Of G.722.
_LONGEST_PROMPT_SECONDS = 16  # A longer prompt would set the size of its whole batch.
_SHORTEST_UTTERANCE_SECONDS = 3  # The encoder does badly on a word with nothing round it.
_HOLD_OUT_EVERY = 5


class Prompt(NamedTuple):
    path: Path
    text: str

    @property
    def seconds(self) -> float:
        return self.path.stat().st_size / _BYTES_A_SECOND

    def read(self) -> np.ndarray:
        import av

        with av.open(self.path, format="g722") as file:
            return np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])


def spoken(text: str) -> str | None:
    """Return the words in lower case, or None if the text has a remark, a symbol or a number of several digits."""
    if re.search(r"[^A-Za-z0-9 .,;:!?'\"-]|\d\d", text):
        return None
    text = re.sub(r"\d", lambda digit: f" {_DIGITS[int(digit[0])]} ", text)
    return " ".join(re.findall(r"[a-z]+(?:'[a-z]+)?", text.lower())) or None


def read_prompts(root: Path) -> list[Prompt]:
    """List the prompts of Debian's packages, which lie under ``root``."""
    with gzip.open(root / TRANSCRIPTS, "rt", encoding="utf-8") as lines:
        entries = [line.strip().partition(": ") for line in lines]
    prompts = [Prompt(root / SOUNDS / f"{name}.g722", words) for name, _, text in entries if (words := spoken(text))]
    return [prompt for prompt in prompts if prompt.path.is_file() and prompt.seconds <= _LONGEST_PROMPT_SECONDS]


def split(prompts: list[Prompt]) -> tuple[list[Prompt], list[Prompt]]:
    """Return prompts to train on and prompts to hold out. No held-out text occurs within the training text."""
    shuffled = random.Random(0).sample(prompts, len(prompts))
    training = [prompt for index, prompt in enumerate(shuffled) if index % _HOLD_OUT_EVERY]
    training_text = " ".join(prompt.text for prompt in training)
    return training, [prompt for prompt in shuffled if f" {prompt.text} " not in f" {training_text} "]


def write_manifest(prompts: list[Prompt], manifest: Path) -> None:
    """Join the prompts into utterances, and write those into a folder beside the manifest."""
    utterances: list[list[Prompt]] = [[]]
    for prompt in prompts:
        if sum(earlier.seconds for earlier in utterances[-1]) >= _SHORTEST_UTTERANCE_SECONDS:
            utterances.append([])
        utterances[-1].append(prompt)
    manifest.with_suffix("").mkdir(parents=True, exist_ok=True)
    with manifest.open("w", encoding="utf-8") as lines:
        for number, parts in enumerate(utterances):
            name = f"{manifest.stem}/{number}.wav"
            soundfile.write(manifest.parent / name, np.concatenate([part.read() for part in parts]), _RATE)
            print(json.dumps({"audio_filepath": name, "text": " ".join(part.text for part in parts)}), file=lines)
