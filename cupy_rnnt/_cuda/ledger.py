"""The fused joiner's ledger, on a GPU. Reading a tally is the only wait."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from cupy_rnnt._core.graph import Skewed
from cupy_rnnt._core.interfaces import Array, Gpu, HostArray, Joiner, Layer
from cupy_rnnt._core.ledger import TALLY, sections_of, threshold_of, tiles_of
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.records import chunk_gradient
from cupy_rnnt._cuda import structs
from cupy_rnnt._cuda.kernels import BLOCK, SCREEN_POSITIONS, SUMMING_ROWS, screen_frames
from cupy_rnnt._cuda.lattice import Lattice, batch_fields, pack_batch
from cupy_rnnt._cuda.plan import plan_of

if TYPE_CHECKING:
    from cupy_rnnt._cuda.backend import CudaBackend

# What a logit's square must stay below, with room for rounding. Only float16 overflows before a float32 square does.
_ROOM = {"float16": 6e4**2}


def layer_fields(device: Gpu[Array], layer: Layer[Array]) -> structs.Layer:
    assert layer.bias is not None
    assert layer.sizes is not None
    classes, size = layer.weight.shape
    weight, bias, sizes = map(device.address, (layer.weight, layer.bias, layer.sizes))
    return structs.Layer(weight=weight, bias=bias, sizes=sizes, classes=classes, size=size)


class CudaLedger(Generic[Array]):
    """Implements ``Ledger``. The lattice keeps its lengths, labels and band in it, so backward can locate a row."""

    def __init__(self, backend: CudaBackend[Array], problem: Problem, memory: Array) -> None:
        self.backend, self.device, self.problem, self.memory = backend, backend.device, problem, memory
        self.plan, self.stream, self.tiles = plan_of(problem), self.device.stream(), tiles_of(problem)
        self.sections, base = sections_of(problem)[0], self.device.address(memory)
        self.at = {name: base + span.start if span.stop > span.start else 0 for name, span in self.sections.items()}
        self.placed = {name: self.at[name] for name in ("utterances", "labels", "band_starts")}
        self.batch = None  # Packed when it is first needed.

    def _launch(self, name: str, blocks: int, **given: Any) -> None:
        if self.batch is None:
            self.batch = pack_batch(batch_fields(self.problem, Skewed(0, 0, 0, 0), self.placed))
        self.backend.launch(name, self.plan, self.stream, (blocks,), batch=self.batch, marks=self.at["marks"], **given)

    def lattice(self, transcripts: Mapping[str, Array]) -> Lattice[Array]:
        lattice = self.backend.lattice(self.problem, transcripts, self.placed)
        self.batch = lattice.batch
        return lattice

    def screen(self, lattice: Lattice[Array], joiner: Joiner[Array], layer: Layer[Array]) -> None:
        problem = self.problem
        frames = BLOCK // SCREEN_POSITIONS * screen_frames(problem.graph)
        blocks = problem.batch * -(-problem.max_frames // frames) * -(-problem.width // SCREEN_POSITIONS)
        fields = {"joiner": self.backend.joiner_fields(joiner), "layer": layer_fields(self.device, layer)}
        self._launch("screen", blocks, **fields, room=_ROOM.get(problem.dtype, 1e36))

    def census(self, lattice: Lattice[Array]) -> HostArray:
        return self._tally(0)

    def survey(self, lattice: Lattice[Array], loss: Array | None) -> HostArray:
        results = {"weights": self.at["weights"], "factor": self.at["factor"]}
        results["loss"] = 0 if loss is None else self.device.address(loss)
        self.backend.sum_paths_into(lattice, results, best=loss is None)
        return self._tally(self.at["weights"])

    def _tally(self, weights: int) -> HostArray:
        problem = self.problem
        tally = self.device.empty((problem.batch, self.tiles, len(TALLY)), "float64")
        given = {"weights": weights, "tally": self.device.address(tally), "threshold": threshold_of(problem)}
        self._launch("survey", problem.batch * self.tiles, **given, tiles=self.tiles)
        read = self.device.to_host(tally)
        if problem.options.check and read.size:
            self.backend.driver.flag().arrived()
        return read

    def choose(self, marks: HostArray, counts: HostArray) -> int:
        choices, ends = np.empty((*counts.shape, 2), np.int64), counts.cumsum().reshape(counts.shape)
        choices[..., 0], choices[..., 1] = marks[:, None] * (counts > 0), ends - counts
        if counts.size:
            self.device.upload(self.memory[self.sections["choices"]], choices.reshape(-1).view(np.uint8))
        return int(counts.sum())

    def chosen(self, count: int, joiner: Joiner[Array]) -> tuple[Array, Array]:
        rows = self.device.empty((count,), "int64")
        cells = self.device.empty((count,), "int64") if self.problem.banded else rows
        given = {"choices": self.at["choices"], "rows": self.device.address(rows), "cells": self.device.address(cells)}
        self._launch("list_rows", self.problem.batch * self.tiles if count else 0, **given, tiles=self.tiles)
        return rows, cells

    def differentiate(self, logits: Array, rows: Array, upstream: Array | None) -> Array:
        device, problem, (count, classes) = self.device, self.problem, logits.shape
        scaling = chunk_gradient(problem, (count, classes))
        records = device.empty((count, scaling.record_size), problem.real)
        ones = device.empty((count, SUMMING_ROWS), problem.dtype)
        buffers = {"logits": logits, "chosen": rows, "records": records, "ones": ones}
        given = {name: device.address(array) for name, array in buffers.items()}
        tile, lanes = self.plan.score_tile, self.plan.score_lanes
        sizes = {"count": count, "classes": classes, "tile": tile, "lanes": lanes}
        self._launch("rescore", -(-count // tile), **given, **sizes, weights=self.at["weights"])
        self.backend.gradient_at(scaling, given["logits"], logits, records, self.at["factor"], upstream)
        return ones
