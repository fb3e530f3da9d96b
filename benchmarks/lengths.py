"""The lengths of speech: from a table, or drawn like LibriSpeech's."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from benchmarks.cases import Lengths

# Percentiles of LibriSpeech train-clean-100, as frames after 4x subsampling and BPE-500 tokens, from the table of
# github.com/csukuangfj/transducer-loss-benchmarking (Apache-2.0). Stopping at the 95th leaves about half of a batch
# as padding, as real batches do.
_PERCENTILES, _FRAMES, _TOKENS = (0, 5, 50, 95), (31, 105, 343, 432), (2, 22, 71, 98)
_LEAST = {"frames": 1, "tokens": 0}
MOST_UTTERANCES = 64


def speech_lengths(table: Path | None) -> Lengths:
    """The first rows of a ``frames,tokens`` table, or else a seeded draw."""
    if table is not None:
        return _read(table)
    ranks = np.random.default_rng(1).uniform(0, _PERCENTILES[-1], MOST_UTTERANCES)
    return tuple(
        (round(np.interp(r, _PERCENTILES, _FRAMES)), round(np.interp(r, _PERCENTILES, _TOKENS))) for r in ranks
    )


def _read(table: Path) -> Lengths:
    import pandas

    cells = pandas.read_csv(
        table,
        sep=None,
        engine="python",
        header=None,
        dtype=str,
        skip_blank_lines=False,
        skipinitialspace=True,
        encoding="utf-8-sig",
    )
    lines = {line + 1: [cell.strip() for cell in row] for line, *row in cells.fillna("").itertuples()}
    header = [name.lower() for name in lines.pop(1)]
    if any(header.count(name) != 1 for name in _LEAST):
        raise ValueError(f"line 1 names the columns {header}")
    for line, row in lines.items():  # The first column may be an index with no name.
        if any(cell and not name for name, cell in zip(header[1:], row[1:], strict=True)):
            raise ValueError(f"line {line} has more cells than line 1 has names")
    rows = {line: dict(zip(header, row, strict=True)) for line, row in lines.items() if any(row)}
    lengths = tuple((_count(row, "frames", line), _count(row, "tokens", line)) for line, row in rows.items())
    if len(lengths) < MOST_UTTERANCES:
        raise ValueError(f"it has {len(lengths)} utterances; give at least {MOST_UTTERANCES}")
    return lengths[:MOST_UTTERANCES]


def _count(row: dict[str, str], column: str, line: int) -> int:
    try:
        value = float(row[column])
    except ValueError:
        value = np.nan
    # 1.000 is a thousand in much of the world.
    if not value.is_integer() or value < _LEAST[column] or re.fullmatch(r"[1-9]\d{0,2}\.000", row[column]):
        raise ValueError(f"line {line} has {row[column]!r} for {column}, not a plain count of {_LEAST[column]} or more")
    return int(value)
