"""The fused joiner's ledger, on the CPU. An utterance is one tile, and the weights are stored emission by emission."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from cupy_rnnt._core import records
from cupy_rnnt._core.graph import LABEL
from cupy_rnnt._core.interfaces import Joiner, Layer
from cupy_rnnt._core.ledger import (
    LARGEST_LOSS,
    MATTERS,
    PICK_ABOVE,
    PICKED,
    TALLY,
    UNSCORED,
    UNSURE,
    sections_of,
    threshold_of,
    tiles_of,
)
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._numpy import pool
from cupy_rnnt._numpy.gradient import gradient
from cupy_rnnt._numpy.lattice import Lattice, cells_of, columns_of
from cupy_rnnt._numpy.records import fill_pairs
from cupy_rnnt._numpy.rows import Floats, Indices, Rows
from cupy_rnnt._numpy.score import log_softmax, normalisers
from cupy_rnnt._numpy.screen import is_sure, screen

Sum = Callable[[Lattice, Mapping[str, Floats], bool, int], Floats]


class NumpyLedger:
    """Implements ``Ledger``."""

    def __init__(self, problem: Problem, memory: Floats, threads: int, sum_paths: Sum) -> None:
        self.problem, self.threads, self.sum_paths = problem, threads, sum_paths
        self.parts = 1
        parts = {name: memory[span] for name, span in sections_of(problem)[0].items()}
        batch, rows = problem.batch, problem.max_frames * problem.span
        self.choices = parts["choices"].view(np.int64).reshape(batch, 2 * tiles_of(problem))[:, :1]
        self.weights = parts["weights"].view(problem.real).reshape(problem.graph.emissions, problem.rows)
        self.factor = parts["factor"].view(problem.real)
        self.labels = parts["labels"].view(np.int32).reshape(batch, problem.width)
        self.starts: Floats | None = parts["band_starts"].view(np.int32) if problem.banded else None
        self.marks = parts["marks"].reshape(batch, rows)

    def lattice(self, transcripts: Mapping[str, Floats]) -> Lattice:
        lattice = Lattice(self.problem, transcripts)
        self.labels[...] = lattice.columns[LABEL]
        if self.starts is not None and lattice.starts is not None:
            self.starts[...] = lattice.starts.reshape(-1)
        return lattice

    def _mark_live(self, lattice: Lattice, marks: Indices) -> None:
        positions = None if lattice.starts is None else lattice.starts[..., None] + np.arange(self.problem.span)
        np.multiply(lattice.live(positions).reshape(self.marks.shape), marks.astype(np.uint8)[:, None], out=self.marks)

    def census(self, lattice: Lattice) -> Floats:
        self._mark_live(lattice, np.full(self.problem.batch, UNSCORED | UNSURE))
        return self._tally(np.zeros(self.problem.batch))

    def screen(self, lattice: Lattice, joiner: Joiner[Floats], layer: Layer[Floats]) -> None:
        self.parts = 3  # Beside a joiner worth screening, a sweep's calls are cheap.
        sure = is_sure(lattice, joiner, layer)
        screen(lattice, joiner, layer, np.flatnonzero(sure), self.threads)
        self._mark_live(
            lattice, np.where(sure, 0 if self.problem.options.from_log_probs else UNSCORED, UNSCORED | UNSURE)
        )

    def survey(self, lattice: Lattice, loss: Floats | None) -> Floats:
        problem, marks = self.problem, self.marks
        results = {"weights": self.weights.T} | ({} if loss is None else {"loss": loss, "factor": self.factor})
        log_z = self.sum_paths(lattice, results, loss is None, self.parts)
        occupancy = self.weights[: problem.graph.token_emissions].sum(axis=0).reshape(marks.shape)
        if problem.options.fastemit_lambda:
            occupancy += problem.options.fastemit_lambda * self.weights[LABEL].reshape(marks.shape)
        marks[lattice.bad] = 0
        marks &= UNSCORED | UNSURE
        marks |= ~(occupancy <= threshold_of(problem)) * np.uint8(MATTERS)
        occupancy *= marks & UNSCORED
        marks |= (occupancy > PICK_ABOVE) * np.uint8(PICKED)
        return self._tally(np.where(np.abs(log_z) < LARGEST_LOSS, occupancy.sum(axis=1), np.inf))

    def _tally(self, doubts: Floats) -> Floats:
        tally, marks = np.empty((len(doubts), len(TALLY))), self.marks
        for column, mark in (TALLY.unscored, UNSCORED), (TALLY.picked, PICKED), (TALLY.matters, MATTERS):
            tally[:, column] = [np.count_nonzero(row) for row in marks & mark]
        doubts[(marks & UNSURE).any(axis=1)] = np.inf
        tally[:, TALLY.doubt] = np.where(tally[:, TALLY.unscored], doubts, 0)
        return tally[:, None]

    def choose(self, marks: Indices, counts: Floats) -> int:
        self.choices[...] = marks[:, None]
        return int(counts.sum())

    def chosen(self, count: int, joiner: Joiner[Floats]) -> tuple[Indices, Indices]:
        choices = self.choices.astype(np.uint8)
        if joiner.upstream is not None:
            choices *= (joiner.upstream != 0).reshape(-1, 1)
        rows = np.flatnonzero(self.marks & choices)
        if (choices & (UNSCORED | PICKED)).any():
            self.marks.put(rows, 0)
        return rows, cells_of(self.problem, self.starts, rows)

    def differentiate(self, logits: Floats, rows: Indices, upstream: Floats | None) -> Floats:
        problem, matrix, options = self.problem, Rows(logits), self.problem.options
        utterances, positions = np.divmod(cells_of(problem, self.starts, rows), problem.max_frames * problem.width)
        columns = columns_of(problem, self.labels[utterances, positions % problem.width].astype(np.intp))
        weights = self.weights.take(rows, axis=1)
        weights[LABEL] *= 1 + options.fastemit_lambda
        fields = np.zeros((records.record_size(problem), len(rows)), problem.real)
        fields[records.UTTERANCE], scores, everything = utterances, None, np.arange(len(rows))
        if not options.from_log_probs:
            peaks, sums = fields[records.PEAK], np.empty(len(rows), problem.real)

            def normalise(span: slice) -> None:
                peaks[span], sums[span] = normalisers(matrix, everything[span], problem.tokens)

            pool.for_each_span(len(rows), problem.classes, self.threads, normalise)
            fields[records.INVERSE_SUM] = 1 / sums
            scores = log_softmax(matrix.pick(everything, columns), problem.graph.duration_count, peaks, sums)
        fill_pairs(fields, weights, columns, scores, problem.graph.duration_count)
        scaling = records.chunk_gradient(problem, logits.shape)
        gradient(scaling, matrix, fields, self.factor * (1 if upstream is None else upstream), matrix, self.threads)
        return np.ones((len(rows), 1), problem.real)
