"""Join TIMIT's sentences into one recording, with a clean and a faulty transcript, and score their alignments.

    python benchmarks/planted_recording.py make TIMIT runs/planted
    cupy-rnnt-align runs/planted --output runs/planted/aligned
    python benchmarks/planted_recording.py score runs/planted

TIMIT is a folder of that corpus, or of NLTK's sample of it. The Linguistic Data Consortium's people marked its words'
times. The aligner's thresholds were chosen on the regions 1 to 4, so the default is 5 to 8.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import re
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

RATE = 16000
PAUSE_SECONDS = 0.4, 1.1
FAULTS = ("wrong", "missing", "added")  # Every second sentence gets one of these words, in turn.


class Word(NamedTuple):
    text: str
    start: float | None = None  # None for a word that is not spoken.
    end: float | None = None


def letters(text: str) -> str:
    return re.sub("[^a-z]", "", text.lower())


def beside(path: Path, suffix: str) -> Path:
    return path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix)


def read_sentence(path: Path, offset: float) -> list[Word]:
    """Read the marked words, with the prompt's capitals and punctuation if it has the same words."""
    rows = [line.split() for line in path.read_text(encoding="utf-8").splitlines()]
    marked = [Word(text, offset + int(start) / RATE, offset + int(end) / RATE) for start, end, text in rows]
    prompt = beside(path, ".txt").read_text(encoding="utf-8").split()[2:]
    if list(map(letters, prompt)) != [letters(word.text) for word in marked]:
        prompt = f"{' '.join(word.text for word in marked).capitalize()}.".split()
    return [word._replace(text=text) for word, text in zip(marked, prompt, strict=True)]


def record(timit: Path, regions: str) -> tuple[np.ndarray, list[list[Word]]]:
    """Return the samples and their sentences."""
    in_region = re.compile(rf"(^|/)dr[{regions}]\b.*\.wrd$", re.IGNORECASE)
    paths = [path for path in sorted(timit.rglob("*")) if in_region.search(path.relative_to(timit).as_posix())]
    if not paths:
        raise SystemExit(f"error: {timit} has no .wrd files in folders such as dr{regions[0]}.")
    rng, parts, said = random.Random(0), [], []
    for path in paths:
        said.append(read_sentence(path, sum(map(len, parts)) / RATE))
        samples, _ = soundfile.read(beside(path, ".wav"))
        parts.append(np.pad(samples, (0, round(rng.uniform(*PAUSE_SECONDS) * RATE))))
    return np.concatenate(parts), said


def plant(said: list[list[Word]], seed: int) -> list[list[Word]]:
    """Put a fault into every second sentence, at any place. A wrong or added word is any other of the recording's."""
    rng, faults = random.Random(seed), itertools.cycle(FAULTS)
    vocabulary = sorted({letters(word.text) for sentence in said for word in sentence})
    written = [list(sentence) for sentence in said]
    for words in written[seed % 2 :: 2]:
        place, fault = rng.randrange(len(words)), next(faults)
        other = rng.choice([text for text in vocabulary if text != letters(words[place].text)])
        words[place : place + (fault != "added")] = [] if fault == "missing" else [Word(other)]
    return written


def make(timit: Path, folder: Path, regions: str, seed: int) -> None:
    samples, said = record(timit, regions)
    folder.mkdir(parents=True, exist_ok=True)
    for name, sentences in {"clean": said, "faulty": plant(said, seed)}.items():
        soundfile.write(folder / f"{name}.wav", samples, RATE)
        # Lines are wrapped at a width, so they do not tell where sentences end.
        text = textwrap.fill(" ".join(word.text for word in itertools.chain(*sentences)), break_on_hyphens=False)
        (folder / f"{name}.txt").write_text(text + "\n", encoding="utf-8")
    (folder / "truth.json").write_text(json.dumps(list(itertools.chain(*said))), encoding="utf-8")


def agrees(segment: dict[str, Any], said: list[Word]) -> bool:
    """Tell whether a segment's text is that of the words whose middles lie in its audio."""
    inside = [word.text for word in said if 0 <= (word.start + word.end) / 2 - segment["offset"] < segment["duration"]]
    return letters("".join(inside)) == letters(segment["text"])


def score(folder: Path, aligned: Path) -> None:
    def lines(name: str) -> list[str]:
        return (aligned / name).read_text(encoding="utf-8").splitlines()

    said = [Word(*word) for word in json.loads((folder / "truth.json").read_text(encoding="utf-8"))]
    _, _, starts, durations, texts, _ = zip(*map(str.split, lines("clean.ctm")), strict=True)
    if list(texts) != [word.text for word in said]:
        raise SystemExit("error: the words of clean.ctm are not those of the transcript.")
    starts, durations = np.array([starts, durations], float)
    errors = 1000 * np.abs(np.array([(word.start, word.end) for word in said]) - np.c_[starts, starts + durations])
    for name, own in zip(("start", "end"), errors.T, strict=True):
        figures = ", ".join(f"{figure:.0f}" for figure in np.percentile(own, [50, 90, 100]))
        print(f"{len(own)} words, {name}: {figures} ms (median, 90%, worst)")

    for name in ("clean", "faulty"):
        kept, rejected = ([json.loads(line) for line in lines(name + end)] for end in (".jsonl", ".rejected.jsonl"))
        wrong_kept, wrong_rejected = (sum(not agrees(one, said) for one in part) for part in (kept, rejected))
        print(
            f"{name}: {len(kept)} of {len(kept) + len(rejected)} segments kept. "
            f"{wrong_kept} of the kept and {wrong_rejected} of the rejected disagree with their audio."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    making, scoring = commands.add_parser("make"), commands.add_parser("score")
    making.add_argument("timit", type=Path)
    making.add_argument("folder", type=Path)
    making.add_argument("--regions", default="5678", help="default: %(default)s")
    making.add_argument("--seed", type=int, default=0, help="of the faults; default: %(default)s")
    scoring.add_argument("folder", type=Path)
    scoring.add_argument("--aligned", type=Path, help="the aligner's output; default: FOLDER/aligned")
    args = parser.parse_args()
    if args.command == "make":
        make(args.timit, args.folder, args.regions, args.seed)
    else:
        score(args.folder, args.aligned or args.folder / "aligned")


if __name__ == "__main__":
    main()
