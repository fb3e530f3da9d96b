"""The fused joiner's ledger, on a GPU. Reading the counts is the only wait."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple

import numpy as np

from cupy_rnnt._core.graph import Skewed
from cupy_rnnt._core.interfaces import Array, Chunk, Counts, HostArray, Needed, Selection
from cupy_rnnt._core.joiner import ROUNDING, Joiner, Layer, sum_rounding
from cupy_rnnt._core.kept import Kept
from cupy_rnnt._core.ledger import MATTERS, PICKED, RECALLED, UNSCORED, Choice, sections_of, threshold_of, tiles_of
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.records import chunk_gradient
from cupy_rnnt._core.specs import ceil_div
from cupy_rnnt._cuda import structs
from cupy_rnnt._cuda.joiner import joiner_fields, layer_fields
from cupy_rnnt._cuda.kernels import BLOCK, JOIN_LANES, SCREEN_POSITIONS, SUMMING_ROWS, screen_frames
from cupy_rnnt._cuda.lattice import batch_fields, pack_batch
from cupy_rnnt._cuda.plan import plan_of
from cupy_rnnt._cuda.stages import Stages

_TF32_ROUNDING = 2 * 2.0**-11  # Of both operands. Any of several settings lets cuBLAS multiply float32 so.


def _rounding(problem: Problem, size: int) -> structs.Rounding:
    return structs.Rounding(
        room=6e4**2 if problem.dtype == "float16" else 1e36,  # Only float16 overflows before a float32 square does.
        operands=_TF32_ROUNDING if problem.dtype == "float32" else ROUNDING[problem.dtype],
        sums=sum_rounding(size, problem.real),
        logits=ROUNDING[problem.dtype] + 4 * ROUNDING[problem.real],
    )


class _Sections(Generic[Array]):
    """The buffer as addresses. It holds the lattice's lengths, labels and band, so backward can locate a row."""

    batch: Any  # The packed struct.

    def __init__(self, stages: Stages[Array], problem: Problem, memory: Array, spans: Mapping[str, slice]) -> None:
        self.stages, self.device, self.problem, self.memory = stages, stages.device, problem, memory
        self.plan, self.stream, self.tiles = plan_of(problem), self.device.stream(), tiles_of(problem)
        self.spans, base = spans, self.device.address(memory)
        self.at = {name: base + span.start if span.stop > span.start else 0 for name, span in self.spans.items()}
        self.placed = {name: self.at[name] for name in ("utterances", "labels", "band_starts")}

    def launch(self, name: str, blocks: int, **given: Any) -> None:
        known = {"batch": self.batch, "tiles": self.tiles, "marks": self.at["marks"]}
        self.stages.launch(name, self.plan, self.stream, (blocks,), **known | given)

    def list_rows(
        self, counts: HostArray, section: str = "choices", slots: Kept[Array] | None = None, first_row: int = 0
    ) -> Selection[Array]:
        """The rows that ``_ask_for`` has named in a section, given their number in each utterance."""
        count = int(counts.sum())
        rows = self.device.empty((count,), "int64")
        cells = self.device.empty((count,), "int64") if self.problem.banded else rows
        blocks = self.problem.batch * self.tiles if count else 0
        self.launch(
            "list_rows",
            blocks,
            choices=self.at[section],
            rows=self.device.address(rows),
            cells=self.device.address(cells),
            kept_rows=0 if slots is None else self.device.address(slots.rows),
            slots=0 if slots is None else slots.rows.shape[0],
            first_row=first_row,
        )
        return Selection(rows, cells, counts.cumsum(), keep_in=None if slots is None else slots.logits)


class CudaLedger(_Sections[Array]):
    """Implements ``Ledger``."""

    by_tile: Counts  # The last sweep's, each [B, tiles].

    def __init__(
        self,
        stages: Stages[Array],
        problem: Problem,
        memory: Array,
        spans: Mapping[str, slice],
        transcripts: Mapping[str, Array],
        loss: Array | None,
        kept: Kept[Array] | None = None,
        first_row: int = 0,
    ) -> None:
        """``first_row`` is where a group's rows start among the whole batch's."""
        super().__init__(stages, problem, memory, spans)
        self.kept, self.first_row = kept, first_row
        self.lattice, self.loss = stages.lattice(problem, transcripts, self.placed), loss
        self.batch = self.lattice.batch

    def screen(self, joiner: Joiner[Array], layer: Layer[Array]) -> None:
        problem = self.problem
        frames = BLOCK // SCREEN_POSITIONS * screen_frames(problem.graph)
        self.launch(
            "screen",
            problem.batch * ceil_div(problem.max_frames, frames) * ceil_div(problem.width, SCREEN_POSITIONS),
            joiner=joiner_fields(self.stages, joiner),
            layer=layer_fields(self.device, layer),
            rounding=_rounding(problem, layer.weight.shape[1]),
        )

    def take_live(self) -> Selection[Array]:
        self._mark(weights=0, pick_above=np.inf)
        return self.take(np.full(self.problem.batch, UNSCORED))

    def sum_loss(self) -> None:
        self.stages.sum_paths_into(self.lattice, {"loss": self.stages.address(self.loss)})

    def sweep(self, best: bool, pick_above: float) -> Counts:
        results = {"weights": self.at["weights"], "factor": self.at["factor"], "loss": self.stages.address(self.loss)}
        self.stages.sum_paths_into(self.lattice, results, best)
        self._mark(self.at["weights"], pick_above)
        return Counts(*[counts.sum(axis=1) for counts in self.by_tile])

    def _mark(self, weights: int, pick_above: float) -> None:
        problem = self.problem
        counts = self.device.empty((problem.batch, self.tiles, len(Counts._fields)), "float64")
        given = {"weights": weights, "counts": self.device.address(counts), "pick_above": pick_above}
        self.launch("mark", problem.batch * self.tiles, **given, threshold=threshold_of(problem))
        read = self.device.to_host(counts)
        if problem.options.check and read.size:
            self.stages.driver.flag().arrived()
        self.by_tile = Counts(*read.transpose(2, 0, 1))

    def _ask_for(self, wanted: HostArray, section: str = "choices", first: int = 0) -> HostArray:
        """Tell each tile which mark to list, and where its rows start. Return their number in each utterance."""
        marks, found = wanted[:, None], self.by_tile
        counts = (marks == UNSCORED) * found.unscored + (marks == PICKED) * found.picked
        counts = (counts + (marks == MATTERS) * found.matters + (marks == RECALLED) * found.recalled).astype(np.int64)
        choices = Choice(mark=marks * (counts > 0), start=first + counts.cumsum().reshape(counts.shape) - counts)
        if counts.size:
            self.device.upload(
                self.memory[self.spans[section]], np.stack(choices, axis=2, dtype=np.int64).reshape(-1).view(np.uint8)
            )
        return counts.sum(axis=1)  # type: ignore[no-any-return]

    def take(self, wanted: HostArray) -> Selection[Array]:
        counts = self._ask_for(wanted)
        slots = None if self.kept is None else self.kept.claim(int(counts.sum()))
        return self.list_rows(counts, slots=slots, first_row=self.first_row)

    def save(self, before: Needed) -> None:
        self._ask_for(np.full(self.problem.batch, MATTERS), first=int(before.made.sum()))
        if self.kept is not None:
            self._ask_for(np.full(self.problem.batch, RECALLED), "recalls", first=int(before.recalled.sum()))

    def occupied(self) -> tuple[Array, Array]:
        rows = self.take(np.full(self.problem.batch, MATTERS)).rows
        count = rows.shape[0]
        cells, occupancy = self.device.empty((count, 3), "int64"), self.device.empty((count,), self.problem.real)
        buffers = {"rows": rows, "cells": cells, "occupancy": occupancy}
        given = {name: self.device.address(array) for name, array in buffers.items()}
        self.launch("occupied", ceil_div(count, BLOCK), **given, count=count, weights=self.at["weights"])
        return cells, occupancy


class _Split(NamedTuple):
    """The upstream gradient in parts, which split_upstream.cu describes."""

    gains: Any
    side_scales: Any
    shares: Any
    layer_scale: Any
    weight_scale: Any


class SavedCudaLedger(_Sections[Array]):
    """Implements ``SavedLedger``."""

    def __init__(
        self,
        stages: Stages[Array],
        problem: Problem,
        memory: Array,
        kept: Kept[Array] | None,
        needed: Needed,
        layer: Layer[Array],
        upstream: Array | None,
    ) -> None:
        super().__init__(stages, problem, memory, sections_of(problem).spans)
        self.batch = pack_batch(batch_fields(problem, Skewed(0, 0, 0, 0), self.placed))
        self.mattering, self.upstream = [self.list_rows(needed.made)], upstream
        if kept is not None:
            self.mattering.append(dataclasses.replace(self.list_rows(needed.recalled, "recalls"), recall_from=kept))
        places = self.device.empty((problem.batch, problem.max_frames, problem.width), "int32")
        for selection in self.mattering:
            selection.places = places
        has_rows = needed.made.any() or needed.recalled.any()
        self.split = self._split(layer) if problem.dtype == "float16" and has_rows else None
        self.weight = layer.weight if self.split is None else layer.weight * self.split.weight_scale
        self.side_scales: Array | None = None if self.split is None else self.split.side_scales
        self.layer_scale: Array | None = None if self.split is None else self.split.layer_scale

    def _split(self, layer: Layer[Array]) -> _Split:
        problem, batch = self.problem, self.problem.batch
        memory = self.device.empty((3 * batch + 2,), problem.real)
        split = _Split(
            gains=memory[:batch],
            side_scales=memory[batch : 2 * batch],
            shares=memory[2 * batch : 3 * batch],
            layer_scale=memory[-2],
            weight_scale=memory[-1],  # With no axis, it leaves the weight its type.
        )
        self.stages.launch(
            "split_upstream",
            self.plan,
            self.stream,
            (1,),
            layer=layer_fields(self.device, layer),
            factor=self.at["factor"],
            **self.stages.upstream_fields(self.upstream),
            choices=self.at["choices"],
            recalls=self.at["recalls"],
            batch=batch,
            tiles=self.tiles,
            fastemit_lambda=problem.options.fastemit_lambda,
            **{name: self.device.address(part) for name, part in split._asdict().items()},
        )
        return split

    def differentiate(self, chunk: Chunk[Array]) -> Array:
        device, problem, (count, classes) = self.device, self.problem, chunk.logits.shape
        scaling = chunk_gradient(problem, (count, classes))
        records = device.empty((count, scaling.record_size), problem.real)
        bias_inputs = device.empty((count, SUMMING_ROWS), problem.dtype)
        buffers = {
            "logits": chunk.logits,
            "chosen": chunk.selection.rows,
            "records": records,
            "bias_inputs": bias_inputs,
        }
        given = {name: device.address(array) for name, array in buffers.items()} | {"count": count}
        tile, lanes = self.plan.score_tile, self.plan.score_lanes
        sizes = {"classes": classes, "tile": tile, "lanes": lanes}
        self.launch("rescore", ceil_div(count, tile), **given, **sizes, weights=self.at["weights"])
        if self.split is None:
            self.stages.gradient_at(scaling, given["logits"], chunk.logits, records, self.at["factor"], self.upstream)
            return bias_inputs
        self.stages.gradient_at(scaling, given["logits"], chunk.logits, records, 0, self.split.gains)
        if self.stages.upstream_fields(self.upstream)["upstream_stride"]:
            hidden = {"hidden": device.address(chunk.hidden), "size": chunk.hidden.shape[1]}
            blocks = ceil_div(JOIN_LANES * count, BLOCK)
            self.launch("weigh_rows", blocks, **given, **hidden, shares=device.address(self.split.shares))
        return bias_inputs
