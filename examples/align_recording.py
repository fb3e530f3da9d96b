"""Align a long recording with its transcript, and write word times, subtitles and segments to train on.

    python examples/align_recording.py talk.flac talk.txt
    python examples/finetune_parakeet.py --data runs/aligned/talk.jsonl

It writes talk.ctm, talk.srt and talk.jsonl. Text that seems never to be spoken is left out of the last two. It goes
to talk.rejected.jsonl, as do segments that score badly.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import re
import statistics
import sys
import textwrap
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import soundfile
import srt
import torch

from cupy_rnnt.toolkits import Word, align

SEGMENT_SECONDS, SHORTEST_SECONDS = 20, 0.1
MARGIN_SECONDS = 0.2  # A segment takes up to this much of the pause on each side.
LONG_PAUSE_SECONDS = 1.0  # It may hold speech that the text lacks, so nothing spans it.
SUBTITLE_SECONDS, LINE_WIDTH = 7, 42
LOWEST_SCORE = -99.0  # JSON has no infinity.
SENTENCE_END = re.compile(r"[.!?\u2026\u3002\uff01\uff1f]\W*$")
# What players take for a tag, an entity, a style, a line break or a cue's times. SRT has no escapes.
MARKUP = re.compile(r"[<{\\]|&(?=#?\w+;)|--(?=>)")


def read_transcript(path: Path, encoding: str) -> str:
    advice = "Save it as plain text in UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16."
    try:
        text = path.read_text(encoding=encoding)
    except (OSError, LookupError) as error:
        sys.exit(f"error: cannot read {path}: {error}")
    except UnicodeError as error:
        sys.exit(f"error: {path} is not {encoding} text ({error}). {advice}")
    if "\0" in text or "\x1b" in text or text.startswith("{\\rtf"):  # UTF-16, a terminal's colours, or rich text.
        sys.exit(f"error: {path} is not plain {encoding} text. {advice}")
    return text


def load_model(name: str) -> tuple[Any, Any]:
    """The model, and its processor if it has one."""
    if name.endswith(".nemo"):
        from nemo.collections.asr.models import ASRModel

        return ASRModel.restore_from(name), None
    from transformers import AutoModel, AutoProcessor

    return AutoModel.from_pretrained(name), AutoProcessor.from_pretrained(name)


def text_of(words: list[Word], spelled: bool = False) -> str:
    """As it was written, or as the model spells it, with a space wherever the transcript has any."""
    spaces = [" " * (a.offset + len(a.text) < b.offset) for a, b in itertools.pairwise(words)]
    forms = [word.spelling if spelled else word.text for word in words]
    return " ".join("".join(form + space for form, space in zip(forms, [*spaces, ""], strict=True)).split())


def scores_of(words: list[Word]) -> list[float]:
    """Without punctuation that stands alone."""
    return [max(word.score, LOWEST_SCORE) for word in words if word.end > word.start or word.score < 0]


def sentences(words: list[Word]) -> Iterator[list[Word]]:
    """Cut at a full stop before a pause, at any long pause, and round text that is not spoken."""
    first = 0
    for index, (word, following) in enumerate(itertools.pairwise(words), 1):
        pause = following.start - word.end
        ended = pause >= MARGIN_SECONDS and SENTENCE_END.search(word.text)
        if ended or pause > LONG_PAUSE_SECONDS or word.spoken != following.spoken:
            yield words[first:index]
            first = index
    yield words[first:]


def cut_to_fit(words: list[Word], fits: Callable[[list[Word]], bool]) -> list[list[Word]]:
    """Halve at the best pause near the middle, until the parts fit."""
    if len(words) == 1 or fits(words):
        return [words]

    def merit(index: int) -> float:
        before, after = words[index - 1], words[index]
        return after.start - before.end + 0.3 * (not before.text[-1].isalnum()) - abs(index / len(words) - 0.5)

    margin = max(len(words) // 5, 1)
    cut = max(range(margin, len(words) - margin + 1), key=merit)
    return cut_to_fit(words[:cut], fits) + cut_to_fit(words[cut:], fits)


def ctm(words: list[Word], name: str) -> str:
    """Recording, channel, start, duration, word and confidence."""
    name = re.sub(r"[\s;]", "_", name)
    return "".join(f"{name} 1 {w.start:.3f} {w.end - w.start:.3f} {w.text} {math.exp(w.score):.4g}\n" for w in words)


def subtitles(passages: list[list[Word]]) -> str:
    def lines(words: list[Word]) -> list[str]:
        return textwrap.wrap(text_of(words), LINE_WIDTH, break_long_words=False, break_on_hyphens=False)

    def fits(words: list[Word]) -> bool:
        short = words[-1].end - words[0].start <= SUBTITLE_SECONDS and len(text_of(words)) <= 2 * LINE_WIDTH
        return short and len(lines(words)) <= 2

    parts = (part for passage in passages for part in cut_to_fit(passage, fits) if scores_of(part))
    cues = [
        srt.Subtitle(
            number,
            timedelta(milliseconds=round(1000 * words[0].start)),
            timedelta(milliseconds=round(1000 * words[-1].end)),
            MARKUP.sub("\\g<0>\N{WORD JOINER}", "\n".join(lines(words))),  # Invisible, and it breaks the markup.
        )
        for number, words in enumerate(parts, 1)
    ]
    return srt.compose(cues, reindex=False)


def segments(passages: list[list[Word]], audio: Path, seconds: float) -> Iterator[dict[str, Any]]:
    """Entries of a manifest in NeMo's form. No two share any audio."""

    def fits(words: list[Word]) -> bool:
        return words[-1].end - words[0].start <= SEGMENT_SECONDS - 2 * MARGIN_SECONDS

    parts = [part for passage in passages for part in cut_to_fit(passage, fits)]
    limits = [0, *((a[-1].end + b[0].start) / 2 for a, b in itertools.pairwise(parts)), seconds]
    for words, (earliest, latest) in zip(parts, itertools.pairwise(limits), strict=True):
        start, end = max(words[0].start - MARGIN_SECONDS, earliest), min(words[-1].end + MARGIN_SECONDS, latest)
        scores = scores_of(words) or [LOWEST_SCORE]
        yield {
            "audio_filepath": str(audio.resolve()),
            "offset": round(start, 3),
            "duration": round(round(end, 3) - round(start, 3), 3),
            "text": text_of(words, spelled=True),  # A curly quote would teach the model to write <unk>.
            "written_text": text_of(words),
            "score": round(statistics.fmean(scores), 3),
            "min_score": round(min(scores), 3),
            "spoken": words[0].spoken,
        }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("audio", type=Path, help="WAV, FLAC, Ogg or MP3, at any rate")
    parser.add_argument("transcript", type=Path, help="plain text")
    parser.add_argument(
        "--model", default="nvidia/parakeet-tdt-0.6b-v3", help="a name, a folder or a .nemo file; default: %(default)s"
    )
    parser.add_argument("--language", help="for a model that is told the language")
    parser.add_argument("--encoding", default="utf-8-sig", help="the transcript's; default: UTF-8")
    parser.add_argument("--min-score", type=float, default=-2.5, help="of a segment that is kept; default: %(default)s")
    parser.add_argument(
        "--keep-all", action="store_true", help="keep text that scores less, or seems never to be spoken"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/aligned"), help="a folder; default: %(default)s")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    text = read_transcript(args.transcript, args.encoding)
    if not text.strip():
        sys.exit(f"error: {args.transcript} holds no words.")
    files = {kind: args.output / f"{args.audio.stem}.{kind}" for kind in ("ctm", "srt", "jsonl", "rejected.jsonl")}
    if any(path.exists() and path.samefile(args.transcript) for path in files.values()):
        sys.exit(f"error: the results would overwrite {args.transcript}. Choose another --output.")
    try:
        args.output.mkdir(parents=True, exist_ok=True)
        with args.audio.open("rb") as file:
            samples, rate = soundfile.read(file, dtype="float32")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}.")
    except (soundfile.SoundFileError, TypeError):  # TypeError: a file with no header.
        sys.exit(f"error: cannot read {args.audio} as audio. Convert it to WAV or FLAC.")
    try:
        model, processor = load_model(args.model)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load the model {args.model}: {error}")

    model.to("cuda" if torch.cuda.is_available() else "cpu")
    try:
        words = align(model, samples, text, processor, sample_rate=rate, language=args.language)
    except (TypeError, ValueError) as error:
        sys.exit(f"error: {error}")
    if not words:
        sys.exit(f"error: {args.transcript} holds no words.")

    passages = list(sentences(words))
    kept, rejected = [], []
    for entry in segments(passages, args.audio, len(samples) / rate):
        usable = SHORTEST_SECONDS <= entry["duration"] <= SEGMENT_SECONDS and entry["text"]
        trusted = args.keep_all or (entry["spoken"] and entry["score"] >= args.min_score)
        line = json.dumps(entry, ensure_ascii=False) + "\n"
        (kept if usable and trusted else rejected).append(line)
    contents = {
        "ctm": ctm(words, args.audio.stem),
        "srt": subtitles([passage for passage in passages if passage[0].spoken or args.keep_all]),
        "jsonl": "".join(kept),
        "rejected.jsonl": "".join(rejected),
    }
    for kind, content in contents.items():
        files[kind].write_text(content, encoding="utf-8")
    print(
        f"{len(words)} words, of which {sum(not word.spoken for word in words)} seem never to be spoken. "
        f"{len(kept)} segments kept and {len(rejected)} rejected. The files are in {args.output}"
    )
    if not kept:
        print("No segment was kept. Check that the audio, the transcript and the model's language belong together.")


if __name__ == "__main__":
    main()
