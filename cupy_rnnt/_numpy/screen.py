"""The screen: for every live cell, upper bounds from a softmax over just the classes that its arcs use."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cupy_rnnt._core.activations import ACTIVATIONS
from cupy_rnnt._core.graph import BLANK, LABEL
from cupy_rnnt._core.joiner import ROUNDING, Joiner, Layer, sum_rounding
from cupy_rnnt._numpy import pool
from cupy_rnnt._numpy.dropout import keys_of
from cupy_rnnt._numpy.lattice import Lattice
from cupy_rnnt._numpy.products import Patch, products
from cupy_rnnt._numpy.rows import Floats, Indices
from cupy_rnnt._numpy.score import shifted_sums

_TASK_CELLS = 1 << 14


class _Area(NamedTuple):
    utterance: int
    frames: slice
    positions: slice


def screen(lattice: Lattice, joiner: Joiner[Floats], layer: Layer[Floats], threads: int) -> NDArray[np.bool_]:
    """Return which utterances it has given bounds: those whose every logit must be finite, or -inf through the bias."""
    problem, scores, size = lattice.problem, lattice.scores, layer.weight.shape[1]
    weight_norms = np.sqrt(np.einsum("vh,vh->v", layer.weight, layer.weight))
    hidden_norms = _hidden_norms(lattice, joiner)
    largest = hidden_norms * weight_norms.max(initial=0) + (0 if layer.bias is None else layer.bias.max(initial=0))
    sure: NDArray[np.bool_] = largest < np.finfo(layer.weight.dtype).max / 4

    def task(area: _Area) -> None:
        b, frames, positions = area
        t, u = np.arange(frames.start, frames.stop), np.arange(positions.start, positions.stop)
        columns = lattice.columns[:, b, positions]
        patch = Patch(
            encoder=joiner.encoder[b, frames],
            predictor=joiner.predictor[b, positions],
            weights=layer.weight[columns.T],
            units=np.arange(size),
            keys=keys_of(joiner, b, t, u[:, None]) if joiner.drops else None,
        )
        logits = np.ascontiguousarray(products(joiner, patch, exact=problem.options.from_log_probs).T)
        if layer.bias is not None:
            logits += layer.bias[columns][:, None]
        logits[LABEL][:, columns[LABEL] < 0] = -np.inf
        if not problem.options.from_log_probs:
            errors = sum_rounding(size, problem.real) * hidden_norms[b] * weight_norms[columns][:, None]
            logits = _bounds(logits, errors, columns[LABEL] == columns[BLANK], problem.graph.token_emissions)
        if lattice.starts is not None:
            offsets = u - lattice.starts[b, frames, None]
            logits[:, (offsets < 0) | (offsets >= problem.span)] = -np.inf
        scores[:, b, frames, positions] = logits

    pool.for_each([area for b in np.flatnonzero(sure).tolist() for area in _areas(lattice, b, size)], threads, task)
    return sure


def _hidden_norms(lattice: Lattice, joiner: Joiner[Floats]) -> Floats:
    """For each utterance, a length that no hidden vector exceeds. It is not finite if an input is not."""

    def longest(rows: Floats, counts: Indices) -> Floats:
        live = np.arange(rows.shape[1]) < counts[:, None]
        return np.sqrt(np.einsum("bih,bih->bi", rows, rows).max(axis=1, initial=0, where=live))  # type: ignore[no-any-return]

    norms: Floats = 2 * (
        longest(joiner.encoder, lattice.frame_counts) + longest(joiner.predictor, lattice.label_counts + 1)
    )
    if ACTIVATIONS[joiner.activation].logistic:
        norms[np.isfinite(norms)] = 2 * joiner.encoder.shape[2] ** 0.5
    norms *= joiner.keep_scale
    return norms


def _bounds(logits: Floats, errors: Floats, label_is_blank: NDArray[np.bool_], tokens: int) -> Floats:
    """Each emission's log-softmax, with its own logit as high as a matmul may make it, and the others' as low.

    ``logits`` is [emissions, frames, positions], and ``errors`` is how far the sums before the bias may be off.
    """
    slack = np.minimum(np.abs(logits), np.finfo(logits.dtype).max)  # -inf stays as it is.
    slack *= 4 * ROUNDING[logits.dtype.name]
    slack += errors
    lowest = logits - slack
    bounds: Floats = (logits + slack).astype(np.float64)
    lowest[LABEL][:, label_is_blank] = -np.inf  # It counts once.
    for softmax in (slice(tokens), slice(tokens, None))[: 1 + (len(logits) > tokens)]:
        peaks, sums = shifted_sums(lowest[softmax])
        bounds[softmax] -= peaks
        bounds[softmax] -= np.log(sums, dtype=np.float64)
    bounds.clip(-np.inf, 0, out=bounds)
    return bounds


def _areas(lattice: Lattice, b: int, size: int) -> list[_Area]:
    """Rectangles that cover an utterance's live cells. One position of a rectangle fits the cache."""
    frame_count, areas = int(lattice.frame_counts[b]), []
    for part in (
        np.array_split(np.arange(frame_count), len(pool.blocks(frame_count, max(size, 64)))) if frame_count else ()
    ):
        frames, low, high = slice(int(part[0]), int(part[-1]) + 1), 0, int(lattice.label_counts[b]) + 1
        if lattice.starts is not None:
            starts = lattice.starts[b, frames]
            low, high = int(starts.min()), min(high, int(starts.max()) + lattice.problem.span)
        step = _TASK_CELLS // len(part)
        areas += [_Area(b, frames, slice(u, min(u + step, high))) for u in range(low, high, step)]
    return areas
