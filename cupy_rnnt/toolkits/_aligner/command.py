"""Align recordings with their transcripts, and write word times, subtitles and segments to train on.

    cupy-rnnt-align talk.flac talk.txt
    cupy-rnnt-align recordings/
    cupy-rnnt-align recordings.jsonl

Each recording gets talk.ctm, talk.srt and a manifest, talk.jsonl. Segments in which the model does not hear their
text go to talk.rejected.jsonl. Recordings that are already done are skipped.
"""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

_LIBRARIES = ("av", "soundfile", "soxr", "srt", "torch", "tqdm", "webvtt")


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "cupy-rnnt-align", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("audio", type=Path, help="an audio or video file, a folder of them, or a JSON-lines manifest")
    parser.add_argument(
        "transcript",
        type=Path,
        nargs="?",
        help="plain text, SRT or WebVTT, or a folder of them; default: the .txt, .srt or .vtt beside the audio",
    )
    parser.add_argument(
        "--model", default="nvidia/parakeet-tdt-0.6b-v3", help="a name, a folder or a .nemo file; default: %(default)s"
    )
    parser.add_argument("--language", help="for the manifest, and for a model that is told the language")
    parser.add_argument("--encoding", default="utf-8-sig", help="the transcripts'; default: UTF-8")
    parser.add_argument("--min-score", type=float, default=-2.5, help="of a segment that is kept; default: %(default)s")
    parser.add_argument(
        "--keep-all", action="store_true", help="keep text that scores less, or that the model does not hear"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/aligned"), help="a folder; default: %(default)s")
    return parser.parse_intermixed_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    args = parse_arguments(arguments)
    if missing := [name for name in _LIBRARIES if not importlib.util.find_spec(name)]:
        sys.exit(
            f"error: cupy-rnnt-align needs {', '.join(missing)}. "
            'In the folder of cupy_rnnt\'s source, run: pip install ".[align]" transformers'
        )
    from cupy_rnnt.toolkits._aligner.batch import run

    try:
        run(args)
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from the first recording that is not done.", file=sys.stderr)
        sys.exit(130)
