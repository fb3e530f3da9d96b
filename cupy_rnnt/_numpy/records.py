"""Stage 2's result: the emissions' weights, written as records."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cupy_rnnt._core.graph import BLANK, LABEL
from cupy_rnnt._core.records import INVERSE_SUM, OCCUPANCY, PAIRS, PEAK, UTTERANCE
from cupy_rnnt._numpy import ctc, pool
from cupy_rnnt._numpy.lattice import Lattice
from cupy_rnnt._numpy.rows import Floats, Indices


class Block(NamedTuple):
    """An index that selects some cells of a group, or of its lattice."""

    utterances: slice
    frames: slice
    positions: slice

    def within(self, group: slice) -> Block:
        """Return the same cells, counted from the lattice's start and not the group's."""
        return self._replace(utterances=slice(group.start + self.utterances.start, group.start + self.utterances.stop))


def blocks_of(shape: tuple[int, int, int], parts: int) -> list[Block]:
    """A cache's worth each, over ``parts``."""
    batch, frames, width = shape
    utterances = pool.blocks(batch, parts * frames * width)
    return [Block(b, t, slice(0, width)) for b in utterances for t in pool.blocks(frames, parts * width)]


def write(lattice: Lattice, block: Block, weights: Floats, records: Floats) -> None:
    """Fill a block of the records [fields, B, T, W]. Overwrites the weights."""
    fields = records[:, block.utterances, block.frames, block.positions]
    fields[UTTERANCE] = np.arange(block.utterances.start, block.utterances.stop)[:, None, None]
    if lattice.norms is not None:
        fields[PEAK], fields[INVERSE_SUM] = lattice.norms[0][block], lattice.norms[1][block]
    columns = lattice.columns[:, block.utterances, None, block.positions]
    if lattice.problem.graph.ctc:
        columns = ctc.by_class(weights, columns[: len(weights), :, 0, 0])
        fields[PAIRS + 2 * len(columns) :: 2] = -1
    elif lattice.problem.options.fastemit_lambda:
        weights[LABEL] *= 1 + lattice.problem.options.fastemit_lambda
    scores = None if lattice.norms is None else lattice.scores[(slice(len(columns)), *block)]
    fill_pairs(fields, weights, columns, scores, lattice.problem.graph.duration_count)
    if lattice.problem.graph.ctc:  # A path uses every live frame.
        fields[OCCUPANCY] = fields[OCCUPANCY] > 0


def fill_pairs(fields: Floats, weights: Floats, columns: Indices, scores: Floats | None, duration_count: int) -> None:
    """Write the occupancy and the pairs, from each emission's weight, class and, if there is a softmax, score."""
    tokens = len(weights) - duration_count
    stop = PAIRS + 2 * len(weights)
    np.add.reduce(weights[:tokens], out=fields[OCCUPANCY])
    fields[PAIRS:stop:2], values = columns.astype(fields.dtype), fields[PAIRS + 1 : stop : 2]
    if scores is None:
        np.negative(weights, out=values)
    else:
        shares = scores.astype(weights.dtype)
        np.exp(shares, out=shares)
        shares[:tokens] *= fields[OCCUPANCY]
        if duration_count:
            shares[tokens:] *= weights[tokens:].sum(axis=0)
        np.subtract(shares, weights, out=values)
    if len(columns) > BLANK and (shared := (columns[LABEL] == columns[BLANK]) & (columns[LABEL] >= 0)).any():
        values[BLANK] -= weights[LABEL] * shared
        np.copyto(fields[PAIRS + 2 * LABEL], -1, where=shared)
