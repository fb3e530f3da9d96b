"""The lengths of speech: from a table, or drawn like LibriSpeech's."""

from __future__ import annotations

import io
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

    text = table.read_text(encoding="utf-8-sig")
    above = text.removesuffix(text.lstrip(",; \t\n")).count("\n")  # Empty rows, which show no separator.
    options = {"sep": None, "engine": "python", "skip_blank_lines": False, "skipinitialspace": True}
    rows = pandas.read_csv(io.StringIO(text), skiprows=above, dtype=str, **options)
    rows.columns = rows.columns.str.strip().str.lower()
    if any(sum(rows.columns.str.fullmatch(rf"{name}(\.\d+)?")) != 1 for name in _LEAST):  # A repeat gets a number.
        raise ValueError(f"line {above + 1} names the columns {[*rows]}")
    # Cells without a name are counts that a comma has cut in two, unless they are a saved index, in the first column.
    if not isinstance(rows.index, pandas.RangeIndex) or rows.iloc[:, 1:].filter(like="unnamed:").count().any():
        raise ValueError(f"line {above + 2} or a later one has more cells than the header has names")
    cells = rows.set_axis(rows.index + above + 2).dropna(how="all")[[*_LEAST]].fillna("")
    counts = cells.apply(pandas.to_numeric, errors="coerce").astype(float)  # With no rows, the columns would stay text.
    for name, least in _LEAST.items():
        in_doubt = cells[name].str.fullmatch(r"[1-9]\d{0,2}\.000\s*")  # 1.000 is a thousand in much of the world.
        for line in cells.index[(counts[name] % 1 != 0) | (counts[name] < least) | in_doubt]:
            raise ValueError(f"line {line} has {cells[name][line]!r} for {name}, not a plain count of {least} or more")
    if len(counts) < MOST_UTTERANCES:
        raise ValueError(f"it has {len(counts)} utterances; give at least {MOST_UTTERANCES}")
    return tuple((int(frames), int(tokens)) for frames, tokens in counts.to_numpy()[:MOST_UTTERANCES])
