"""The aligners' cases, each one long recording: made up, or a real one that is repeated to the length."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.cases import Case
from cupy_rnnt import TDT

FRAME_SECONDS = {"long-ctc": 0.02, "long-joint": 0.08}
ARRAYS = ("encoder_out", "predictor_out", "targets", "sentence", "sentence_seconds")
ARRAYS += ("ctc_log_probs", "ctc_targets", "ctc_sentence")

# The sizes and the rates of speech of wav2vec 2.0, on characters, and of Parakeet TDT 0.6B v3.
_MADE_UP = {
    "long-ctc": Case((), 32, kind="long-ctc"),
    "long-joint": Case((), 8193, kind="long-joint", topology=TDT((0, 1, 2, 3, 4)), hidden=640),
}
_LABELS_PER_FRAME = {"long-ctc": 0.25, "long-joint": 0.375}


def check_file(path: Path) -> None:
    with np.load(path) as file:
        if missing := [name for name in ARRAYS if name not in file]:
            raise ValueError(f"it has no {', '.join(missing)}; its arrays are {', '.join(file)}")


def case_of(kind: str, minutes: float, speech: Path | None, joiner: Case | None) -> Case:
    """Real speech goes through the output layer of a real ``joiner``."""
    frames = round(60 * minutes / FRAME_SECONDS[kind])
    if speech is None or joiner is None:
        return replace(_MADE_UP[kind], lengths=((frames, round(frames * _LABELS_PER_FRAME[kind])),))
    with np.load(speech) as file:
        one, sentences = (file[name] for name in names_of(kind)[::2])
        repeats, rest = divmod(frames, len(one))
        ended = file["sentence_seconds"][sentences, 1] <= rest * FRAME_SECONDS[kind]
    like = replace(_MADE_UP[kind], tokens=one.shape[1]) if kind == "long-ctc" else joiner
    return replace(like, kind=kind, lengths=((frames, repeats * len(sentences) + int(ended.sum())),), speech=speech)


def names_of(kind: str) -> tuple[str, str, str]:
    """Of the frames, the labels and the labels' sentences."""
    return (
        ("ctc_log_probs", "ctc_targets", "ctc_sentence")
        if kind == "long-ctc"
        else ("encoder_out", "targets", "sentence")
    )
