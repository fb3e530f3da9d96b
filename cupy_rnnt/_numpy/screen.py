"""The screen: for every live cell, a softmax over just the classes that its arcs use."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cupy_rnnt._core.activations import ACTIVATIONS
from cupy_rnnt._core.graph import BLANK, LABEL
from cupy_rnnt._core.interfaces import Joiner, Layer
from cupy_rnnt._numpy import pool
from cupy_rnnt._numpy.joiner import drop
from cupy_rnnt._numpy.lattice import Lattice
from cupy_rnnt._numpy.rows import Floats, Indices
from cupy_rnnt._numpy.score import log_softmax, shifted_sums

_TASK_CELLS = 1 << 12


class _Patch(NamedTuple):
    utterance: int
    frames: slice
    positions: slice


def is_sure(lattice: Lattice, joiner: Joiner[Floats], layer: Layer[Floats]) -> NDArray[np.bool_]:
    """For each utterance, whether every logit must be finite, or -inf through the bias. The screen reads too few."""

    def longest(rows: Floats, counts: Indices) -> Floats:
        live = np.arange(rows.shape[1]) < counts[:, None]
        return np.sqrt(np.einsum("bih,bih->bi", rows, rows).max(axis=1, initial=0, where=live))  # type: ignore[no-any-return]

    sums = longest(joiner.encoder, lattice.frame_counts) + longest(joiner.predictor, lattice.label_counts + 1)
    hidden = 2 * (sums + layer.weight.shape[1] ** 0.5) / (1 - joiner.dropout)
    largest = hidden * longest(layer.weight[None], np.array([len(layer.weight)]))
    if layer.bias is not None:
        largest += layer.bias.max(initial=0)
    sure: NDArray[np.bool_] = largest < np.finfo(layer.weight.dtype).max / 4
    return sure


def screen(lattice: Lattice, joiner: Joiner[Floats], layer: Layer[Floats], utterances: Indices, threads: int) -> None:
    problem, scores, size = lattice.problem, lattice.scores, layer.weight.shape[1]
    tokens, activate = problem.graph.token_emissions, ACTIVATIONS[joiner.activation].apply

    def task(patch: _Patch) -> None:
        b, frames, positions = patch
        encoder, predictor = joiner.encoder[b, frames], joiner.predictor[b, positions]
        t, u = np.arange(frames.start, frames.stop), np.arange(positions.start, positions.stop)
        columns = lattice.columns[:, b, positions]
        weights = np.ascontiguousarray(layer.weight[columns.T].swapaxes(1, 2))
        logits = np.empty((len(u), len(t), len(columns)), lattice.real)
        blocks = pool.blocks(len(u), encoder.size)
        buffer = np.empty((blocks[0].stop, *encoder.shape), lattice.real)
        for block in blocks:
            hidden = np.add(encoder, predictor[block, None], out=buffer[: block.stop - block.start])
            activate(hidden)
            if joiner.dropout:
                cells = ((b * problem.max_frames + t) * problem.width + u[block, None]).reshape(-1)
                drop(joiner, cells, hidden.reshape(len(cells), size))
            np.matmul(hidden, weights[block], out=logits[block])

        picks = np.ascontiguousarray(logits.T)
        if layer.bias is not None:
            picks += layer.bias[columns][:, None]
        picks[LABEL][:, columns[LABEL] < 0] = -np.inf
        if not problem.options.from_log_probs:
            distinct = picks[:tokens].copy()  # A label that is the blank counts once.
            distinct[LABEL][:, columns[LABEL] == columns[BLANK]] = -np.inf
            picks = log_softmax(picks, len(picks) - tokens, *shifted_sums(distinct))
        if lattice.starts is not None:
            offsets = u - lattice.starts[b, frames, None]
            picks[:, (offsets < 0) | (offsets >= problem.span)] = -np.inf
        scores[:, b, frames, positions] = picks

    pool.for_each([patch for b in utterances.tolist() for patch in _patches(lattice, b, size)], threads, task)


def _patches(lattice: Lattice, b: int, size: int) -> list[_Patch]:
    """Rectangles that cover an utterance's live cells. One position of a patch fits the cache."""
    frame_count, patches = int(lattice.frame_counts[b]), []
    for part in (
        np.array_split(np.arange(frame_count), len(pool.blocks(frame_count, max(size, 64)))) if frame_count else ()
    ):
        frames, low, high = slice(int(part[0]), int(part[-1]) + 1), 0, int(lattice.label_counts[b]) + 1
        if lattice.starts is not None:
            starts = lattice.starts[b, frames]
            low, high = int(starts.min()), min(high, int(starts.max()) + lattice.problem.span)
        step = _TASK_CELLS // len(part)
        patches += [_Patch(b, frames, slice(u, min(u + step, high))) for u in range(low, high, step)]
    return patches
