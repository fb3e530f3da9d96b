"""The fused joiner's ledger, on the CPU. The weights are stored emission by emission."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from cupy_rnnt._core import records
from cupy_rnnt._core.graph import LABEL
from cupy_rnnt._core.interfaces import Chunk, Counts, Needed, Selection
from cupy_rnnt._core.joiner import Joiner, Layer
from cupy_rnnt._core.kept import Kept
from cupy_rnnt._core.ledger import (
    KEPT,
    LARGEST_LOSS,
    MATTERS,
    PICKED,
    RECALLED,
    UNSCORED,
    UNSURE,
    sections_of,
    threshold_of,
)
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.specs import ceil_div
from cupy_rnnt._numpy import pool
from cupy_rnnt._numpy.gradient import gradient
from cupy_rnnt._numpy.lattice import Lattice, cells_of, columns_of
from cupy_rnnt._numpy.records import fill_pairs
from cupy_rnnt._numpy.rows import Floats, Indices, Rows
from cupy_rnnt._numpy.score import log_softmax, normalisers
from cupy_rnnt._numpy.screen import screen

CHUNK_BYTES = 16 << 20

SumPaths = Callable[[Lattice, Mapping[str, Floats], bool, int], Floats]


class _Sections:
    """The buffer as arrays."""

    def __init__(self, problem: Problem, memory: Floats, threads: int) -> None:
        self.problem, self.threads = problem, threads
        parts = {name: memory[span] for name, span in sections_of(problem).spans.items()}
        self.weights = parts["weights"].view(problem.real).reshape(problem.graph.emissions, problem.rows)
        self.factor = parts["factor"].view(problem.real)
        self.labels = parts["labels"].view(np.int32).reshape(problem.batch, problem.width)
        self.starts: Floats | None = parts["band_starts"].view(np.int32) if problem.banded else None
        self.marks = parts["marks"].reshape(problem.batch, problem.max_frames * problem.span)

    def select(self, chosen: Floats) -> Selection[Floats]:
        """The rows where ``chosen``, shaped like the marks, is not 0."""
        rows, (batch, each) = np.flatnonzero(chosen), chosen.shape
        ends = np.searchsorted(rows, each * np.arange(1, batch + 1))
        return Selection(rows, cells_of(self.problem, self.starts, rows), ends)


class NumpyLedger(_Sections):
    """Implements ``Ledger``."""

    def __init__(
        self,
        lattice: Lattice,
        memory: Floats,
        kept: Kept[Floats] | None,
        loss: Floats | None,
        threads: int,
        sum_paths: SumPaths,
    ) -> None:
        super().__init__(lattice.problem, memory, threads)
        self.lattice, self.kept, self.loss, self.sum_paths = lattice, kept, loss, sum_paths
        self.parts = 1  # Of a sweep: more take more calls, and less memory.
        if self.starts is not None and lattice.starts is not None:
            self.starts[...] = lattice.starts.reshape(-1)

    def _live(self) -> Floats:
        starts = self.lattice.starts
        positions = None if starts is None else starts[..., None] + np.arange(self.problem.span)
        return self.lattice.live(positions).reshape(self.marks.shape)

    def screen(self, joiner: Joiner[Floats], layer: Layer[Floats]) -> None:
        self.parts = self._parts()
        sure = screen(self.lattice, joiner, layer, self.threads)
        bounded = 0 if self.problem.options.from_log_probs else UNSCORED  # Raw scores need no softmax, so are exact.
        np.multiply(self._live(), np.where(sure, bounded, UNSCORED | UNSURE).astype(np.uint8)[:, None], out=self.marks)

    def _parts(self) -> int:
        """A sweep may take the memory of a chunk, since the two never meet. Beyond that, its calls are cheap."""
        problem = self.problem
        tables = 8 * (len(problem.graph.arcs) + 2) * problem.batch * problem.max_frames * problem.width
        return min(max(ceil_div(tables, problem.options.chunk_bytes or CHUNK_BYTES), 1), 3)

    def take_live(self) -> Selection[Floats]:
        self.marks[...] = 0  # None will be unscored.
        return self._with_slots(self.select(self._live()))

    def _with_slots(self, selection: Selection[Floats]) -> Selection[Floats]:
        if self.kept is not None:
            slots = self.kept.claim(len(selection.rows))
            slots.rows[...], selection.keep_in = selection.rows[: len(slots.rows)], slots.logits
            self.marks.put(slots.rows, KEPT)
        return selection

    def sum_loss(self) -> None:
        assert self.loss is not None
        self.sum_paths(self.lattice, {"loss": self.loss}, False, 1)

    def sweep(self, best: bool, pick_above: float) -> Counts:
        problem, marks = self.problem, self.marks
        results = {"weights": self.weights.T}
        if self.loss is not None:
            results |= {"loss": self.loss, "factor": self.factor}
        log_z = self.sum_paths(self.lattice, results, best, self.parts)

        occupancy = self.weights[: problem.graph.token_emissions].sum(axis=0).reshape(marks.shape)
        if problem.options.fastemit_lambda:
            occupancy += problem.options.fastemit_lambda * self.weights[LABEL].reshape(marks.shape)
        marks[self.lattice.bad] = 0  # Scoring more would not mend a NaN.
        marks &= UNSCORED | UNSURE | KEPT
        mattering = (
            np.uint8(MATTERS) if self.kept is None else np.where(marks & KEPT, RECALLED, MATTERS).astype(np.uint8)
        )
        marks |= ~(occupancy <= threshold_of(problem)) * mattering
        occupancy *= (marks & UNSCORED) != 0
        marks |= (occupancy > pick_above) * np.uint8(PICKED)

        unscored = self._count(UNSCORED)
        trusted = (np.abs(log_z) < LARGEST_LOSS) & (self._count(UNSURE) == 0)
        held = np.where(unscored == 0, 0, np.where(trusted, occupancy.sum(axis=1), np.inf))
        return Counts(
            unscored,
            picked=self._count(PICKED),
            matters=self._count(MATTERS),
            recalled=self._count(RECALLED),
            unscored_occupancy=held,
        )

    def _count(self, mark: int) -> Indices:
        return np.array([np.count_nonzero(row) for row in self.marks & mark], np.intp)

    def take(self, wanted: Indices) -> Selection[Floats]:
        selection = self.select(self.marks & wanted.astype(np.uint8)[:, None])
        self.marks.put(selection.rows, 0)  # No longer unscored.
        return self._with_slots(selection)

    def save(self, before: Needed) -> None:
        self.labels[...] = self.lattice.columns[LABEL]

    def occupied(self) -> tuple[Indices, Floats]:
        selection = self.select(self.marks & MATTERS)
        frames, u = np.divmod(selection.cells, self.problem.width)
        cells = np.stack([*np.divmod(frames, self.problem.max_frames), u], axis=1).astype(np.int64, copy=False)
        return cells, self.weights[: self.problem.graph.token_emissions, selection.rows].sum(axis=0)


class SavedNumpyLedger(_Sections):
    """Implements ``SavedLedger``."""

    side_scales: Floats | None = None  # Its matmuls are never in a half type.
    layer_scale: Floats | None = None

    def __init__(
        self,
        problem: Problem,
        memory: Floats,
        kept: Kept[Floats] | None,
        weight: Floats,
        upstream: Floats | None,
        threads: int,
    ) -> None:
        super().__init__(problem, memory, threads)
        self.weight = weight
        self.scales = self.factor if upstream is None else self.factor * upstream
        wanted = 1 if upstream is None else (upstream != 0).reshape(-1, 1)
        self.mattering = [self.select(self.marks & (np.uint8(MATTERS) * wanted))]
        if kept is not None:
            recalled = self.select(self.marks & (np.uint8(RECALLED) * wanted))
            self.mattering.append(dataclasses.replace(recalled, recall_from=kept))

    def differentiate(self, chunk: Chunk[Floats]) -> Floats:
        problem, matrix, rows = self.problem, Rows(chunk.logits), chunk.selection.rows
        utterances, positions = np.divmod(chunk.selection.cells, problem.max_frames * problem.width)
        columns = columns_of(problem, self.labels[utterances, positions % problem.width].astype(np.intp))
        weights = self.weights.take(rows, axis=1)
        weights[LABEL] *= 1 + problem.options.fastemit_lambda
        fields = np.zeros((records.record_size(problem), len(rows)), problem.real)
        fields[records.UTTERANCE], scores, everything = utterances, None, np.arange(len(rows))
        if not problem.options.from_log_probs:
            peaks, sums = fields[records.PEAK], np.empty(len(rows), problem.real)

            def normalise(span: slice) -> None:
                peaks[span], sums[span] = normalisers(matrix, everything[span], problem.tokens)

            pool.for_each_span(len(rows), problem.classes, self.threads, normalise)
            fields[records.INVERSE_SUM] = 1 / sums
            scores = log_softmax(matrix.pick(everything, columns), problem.graph.duration_count, peaks, sums)
        fill_pairs(fields, weights, columns, scores, problem.graph.duration_count)
        gradient(records.chunk_gradient(problem, chunk.logits.shape), matrix, fields, self.scales, matrix, self.threads)
        return np.ones((len(rows), 1), problem.real)


def recall(kept: Kept[Floats], rows: Indices, logits: Floats, threads: int) -> None:
    """Copy the kept logits of these rows."""
    order = np.argsort(kept.rows, kind="stable")  # Which is quick, since each round's rows are ascending.
    slots = order[np.searchsorted(kept.rows, rows, sorter=order)]

    def task(span: slice) -> None:
        kept.logits.take(slots[span], axis=0, out=logits[span], mode="clip")

    pool.for_each_span(len(rows), logits.shape[1], threads, task)
