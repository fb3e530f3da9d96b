"""A real model's joiner, from an ``.npz``: which of its rows and classes make a case."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.cases import Case, Recording
from cupy_rnnt import TDT

ARRAYS = ("encoder_out", "predictor_out", "weight", "bias", "targets", "logit_lengths", "target_lengths")
UNREADABLE = OSError, EOFError, IndexError, TypeError, ValueError, zipfile.BadZipFile  # What a bad .npz raises.


def recorded_case(
    path: Path, activation: str, durations: Sequence[int], blank: int, without: Sequence[str], classes: int | None
) -> Case:
    """``classes`` cuts the vocabulary to the transcripts' labels, the blank and the first others, with no durations."""
    with np.load(path) as file:
        if missing := [name for name in (*ARRAYS, *["condition"] * bool(without)) if name not in file]:
            raise ValueError(f"it has no {', '.join(missing)}; its arrays are {', '.join(file)}")
        lengths = list(zip(file["logit_lengths"].tolist(), file["target_lengths"].tolist(), strict=True))
        conditions = file["condition"].tolist() if without else [None] * len(lengths)
        (outputs, hidden), targets = file["weight"].shape, file["targets"]
    rows = [row for row, condition in enumerate(conditions) if condition not in without]
    if not rows or set(without) - set(conditions):
        raise ValueError(f"--without must name some, but not all, of its conditions: {sorted(set(conditions))}")
    tokens = outputs - len(durations)
    if not -tokens <= blank < tokens:
        raise ValueError(f"--blank is {blank}, but it has {tokens} classes beside the durations")
    blank %= tokens
    used = {label for row in rows for label in targets[row, : lengths[row][1]].tolist()}
    others = set(range(tokens)) - {blank}
    if used - others:
        raise ValueError(f"its label {min(used - others)} is the blank or no token: check --blank and --durations")
    if classes is not None and not len(used) < classes <= tokens:
        raise ValueError(f"--classes must lie between {len(used) + 1} and {tokens}; got {classes}")
    kept = [*sorted([*used, *sorted(others - used)][: (classes or tokens) - 1]), blank]
    with_durations = bool(durations) and classes is None
    return Case(
        tuple(lengths[row] for row in rows),
        len(kept),
        kind="joint",
        topology=TDT(durations) if with_durations else "regular",
        hidden=hidden,
        activation=activation,
        recording=Recording(path, tuple(rows), (*kept, *range(tokens, outputs if with_durations else 0))),
    )
