"""The fused joiner's hidden layer, and its gradient, for a chunk of cells."""

from __future__ import annotations

import numpy as np

from cupy_rnnt._core.activations import ACTIVATIONS
from cupy_rnnt._core.joiner import Joiner
from cupy_rnnt._numpy import pool
from cupy_rnnt._numpy.dropout import Mask, Words, keys_of
from cupy_rnnt._numpy.rows import Floats, Indices


class _Cells:
    """Each cell's row in the flattened encoder and predictor."""

    def __init__(self, joiner: Joiner[Floats], cells: Indices) -> None:
        self.joiner, (_, width, self.size) = joiner, joiner.predictor.shape
        self.frames, self.u = np.divmod(cells, width)
        self.b, self.t = np.divmod(self.frames, joiner.encoder.shape[1])
        self.positions = self.b * width + self.u

    def sums(self, block: slice, out: Floats) -> Floats:
        _matrix(self.joiner.encoder).take(self.frames[block], axis=0, out=out, mode="clip")
        out += _matrix(self.joiner.predictor).take(self.positions[block], axis=0)
        return out

    def dropout(self) -> tuple[Mask, Words]:
        mask = Mask(self.joiner, np.arange(self.size), min(len(self.u), pool.block_rows(self.size)))
        return mask, keys_of(self.joiner, self.b, self.t, self.u)


def join(joiner: Joiner[Floats], cells: Indices, hidden: Floats, threads: int) -> None:
    activate, size = ACTIVATIONS[joiner.activation].apply, hidden.shape[1]

    def task(span: slice) -> None:
        own = _Cells(joiner, cells[span])
        if joiner.drops:
            mask, keys = own.dropout()
        with pool.unbuffered(size):
            for block in pool.blocks(span.stop - span.start, size):
                out = own.sums(block, hidden[span][block])
                activate(out)
                if joiner.drops:
                    mask.drop(keys[block], out)
                    out *= joiner.keep_scale

    pool.for_each_span(len(cells), size, threads, task)


def unjoin(
    joiner: Joiner[Floats],
    cells: Indices,
    hidden: Floats,
    d_hidden: Floats,
    d_encoder: Floats | None,
    d_predictor: Floats | None,
    threads: int,
) -> None:
    activation, size = ACTIVATIONS[joiner.activation], d_hidden.shape[1]
    masks = joiner.drops and joiner.activation != "relu"  # A dropped ReLU looks like a closed one, and has its slope.

    def task(span: slice) -> None:
        own = _Cells(joiner, cells[span])
        if masks:
            mask, keys = own.dropout()
        with pool.unbuffered(size):
            for block in pool.blocks(span.stop - span.start, size):
                grad, values = d_hidden[span][block], hidden[span][block]
                if joiner.dropout:
                    grad *= joiner.keep_scale
                if masks:
                    mask.drop(keys[block], grad)
                    values *= 1 - joiner.dropout
                grad *= activation.slope(values if activation.slope_takes_result else own.sums(block, values))

    pool.for_each_span(len(cells), size, threads, task)
    add_to_sides(joiner, cells, d_hidden, d_encoder, d_predictor)


def add_to_sides(
    joiner: Joiner[Floats], numbers: Indices, d_sums: Floats, d_encoder: Floats | None, d_predictor: Floats | None
) -> None:
    """Add each cell's gradient to those of its frame and its position."""
    # A run is some consecutive label positions of one frame, so it is a slice of the predictor too.
    cells = _Cells(joiner, numbers)
    breaks = np.flatnonzero((np.diff(cells.frames) != 0) | (np.diff(cells.positions) != 1)) + 1
    starts = np.concatenate(([0], breaks))
    ones = np.ones(joiner.predictor.shape[1], d_sums.dtype)
    runs = (
        starts.tolist(),
        [*breaks.tolist(), len(d_sums)],
        cells.frames[starts].tolist(),
        cells.positions[starts].tolist(),
    )
    by_frame = None if d_encoder is None else _matrix(d_encoder)
    by_position = None if d_predictor is None else _matrix(d_predictor)
    for start, stop, frame, position in zip(*runs, strict=True):
        run = d_sums[start:stop]
        if by_frame is not None:
            by_frame[frame] += ones[: stop - start] @ run
        if by_position is not None:
            by_position[position : position + stop - start] += run


def _matrix(array: Floats) -> Floats:
    return array.reshape(array.shape[0] * array.shape[1], array.shape[2])
