"""The fused joiner's hidden layer, and its gradient, for a chunk of cells."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from cupy_rnnt._core.activations import ACTIVATIONS
from cupy_rnnt._core.interfaces import Joiner
from cupy_rnnt._numpy import pool
from cupy_rnnt._numpy.rows import Floats, Indices

Words = NDArray[np.uint32]


def join(joiner: Joiner[Floats], cells: Indices, hidden: Floats, threads: int) -> None:
    def task(span: slice) -> None:
        for block in pool.blocks(span.stop - span.start, hidden.shape[1]):
            out = hidden[span][block]
            ACTIVATIONS[joiner.activation].apply(_sums(joiner, cells[span][block], out))
            if joiner.dropout:
                drop(joiner, cells[span][block], out)

    pool.for_each_span(len(cells), hidden.shape[1], threads, task)


def unjoin(
    joiner: Joiner[Floats],
    cells: Indices,
    d_hidden: Floats,
    d_encoder: Floats | None,
    d_predictor: Floats | None,
    threads: int,
) -> None:
    size = d_hidden.shape[1]

    def task(span: slice) -> None:
        for block in pool.blocks(span.stop - span.start, size):
            grad = d_hidden[span][block]
            if joiner.dropout:
                drop(joiner, cells[span][block], grad)
            if joiner.activation != "identity":
                grad *= ACTIVATIONS[joiner.activation].slope(_sums(joiner, cells[span][block], np.empty_like(grad)))

    pool.for_each_span(len(cells), size, threads, task)

    # A run is a stretch of one frame's consecutive label positions, so it is a slice of the predictor too.
    frames, positions = _sources(joiner, cells)
    breaks = np.flatnonzero((np.diff(frames) != 0) | (np.diff(positions) != 1)) + 1
    starts = np.concatenate(([0], breaks))
    ones = np.ones(joiner.predictor.shape[1], d_hidden.dtype)
    runs = (
        starts.tolist(),
        [*breaks.tolist(), len(cells)],
        frames[starts].tolist(),
        positions[starts].tolist(),
    )
    by_frame = None if d_encoder is None else _matrix(d_encoder)
    by_position = None if d_predictor is None else _matrix(d_predictor)
    for start, stop, frame, position in zip(*runs, strict=True):
        run = d_hidden[start:stop]
        if by_frame is not None:
            by_frame[frame] += ones[: stop - start] @ run
        if by_position is not None:
            by_position[position : position + stop - start] += run


def _matrix(array: Floats) -> Floats:
    return array.reshape(array.shape[0] * array.shape[1], array.shape[2])


def _sources(joiner: Joiner[Floats], cells: Indices) -> tuple[Indices, Indices]:
    """Each cell's row in the flattened encoder and predictor."""
    width = joiner.predictor.shape[1]
    frames, u = np.divmod(cells, width)
    return frames, frames // joiner.encoder.shape[1] * width + u


def _sums(joiner: Joiner[Floats], cells: Indices, out: Floats) -> Floats:
    frames, positions = _sources(joiner, cells)
    _matrix(joiner.encoder).take(frames, axis=0, out=out, mode="clip")
    out += _matrix(joiner.predictor).take(positions, axis=0)
    return out


def _mix(words: Words) -> Words:
    """Scramble 32-bit words in place, as ``mix`` in joiner.cuh does."""
    words ^= words >> 16
    words *= np.uint32(0x85EBCA6B)
    words ^= words >> 13
    words *= np.uint32(0xC2B2AE35)
    words ^= words >> 16
    return words


def drop(joiner: Joiner[Floats], cells: Indices, values: Floats) -> None:
    """Apply the mask that (seed, b, t, u, h) determine."""
    frames, u = np.divmod(cells, joiner.predictor.shape[1])
    b, t = np.divmod(frames, joiner.encoder.shape[1])
    keys = np.full(len(cells), 0x9E3779B9, np.uint32)
    for part in (joiner.seed & 0xFFFFFFFF, joiner.seed >> 32, b, t, u):
        keys = _mix(keys + np.asarray(part).astype(np.uint32))
    units = np.arange(values.shape[1], dtype=np.uint32) * np.uint32(0x9E3779B9)
    values *= _mix(keys[:, None] ^ units) >= joiner.cutoff
    values *= 1 / (1 - joiner.dropout)
