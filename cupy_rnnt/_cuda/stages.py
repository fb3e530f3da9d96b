"""The three stages on a GPU: each fills sizes and addresses into a plan, and launches."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Generic

from cupy_rnnt._core.interfaces import Array, Gpu
from cupy_rnnt._core.options import REDUCTIONS
from cupy_rnnt._core.problem import TRANSCRIPTS, Problem
from cupy_rnnt._core.records import PAIRS, GradientProblem
from cupy_rnnt._core.specs import INTEGER_SIZES, ceil_div
from cupy_rnnt._cuda import structs, tuning
from cupy_rnnt._cuda.driver import Driver
from cupy_rnnt._cuda.kernels import BLOCK
from cupy_rnnt._cuda.lattice import Lattice, pack_batch
from cupy_rnnt._cuda.plan import Plan, plan_for, plan_of

_NO_INTEGERS = structs.Integers(0, 0, 0, 0)
_BAND_FILL_BLOCKS = 16


class Stages(Generic[Array]):
    """Every buffer comes from the caller's library, and every launch is on its stream."""

    def __init__(self, device: Gpu[Array], driver: Driver) -> None:
        self.device, self.driver = device, driver

    def scope(self) -> AbstractContextManager[object]:
        return self.driver.scope()

    def launch(
        self,
        name: str,
        plan: Plan,
        stream: int,
        grid: tuple[int, ...],
        threads: int = BLOCK,
        shared: int = 0,
        /,
        **given: Any,
    ) -> None:
        if grid[0]:  # CuPy would run one block.
            variant, in_order, converters = plan.kernels[name]
            arguments = list(in_order(given))
            for position, convert in converters:
                arguments[position] = convert(arguments[position])
            self.driver.launch(variant, grid, threads, tuple(arguments), shared, stream)

    def address(self, buffer: Array | None) -> int:
        return 0 if buffer is None else self.device.address(buffer)

    def _integers(self, array: Array | None) -> structs.Integers:
        if array is None:
            return _NO_INTEGERS
        address, strides, dtype = self.device.view(array)
        return structs.Integers(address, strides[0], strides[-1], INTEGER_SIZES[dtype])

    def lattice(
        self,
        problem: Problem,
        transcripts: Mapping[str, Array],
        placed: Mapping[str, int] | None = None,
        has_nodes: bool = True,
    ) -> Lattice[Array]:
        """``placed`` has the addresses of any buffers of ``Batch`` that lie outside the workspace.

        Without nodes, it holds only the transcripts.
        """
        lattice = Lattice(self.device, problem, placed or {}, transcripts.get("gaps"), has_nodes)
        given = structs.Transcripts(*[self._integers(transcripts.get(name)) for name in TRANSCRIPTS])
        flag = self.driver.flag() if problem.options.check else None
        grid = problem.batch, _BAND_FILL_BLOCKS if problem.banded else 1
        arguments = {
            "given": given,
            "columns": problem.target_columns,
            "normalised": problem.options.normalised or not problem.options.from_log_probs,
            "flag": flag.lower(lattice.stream) if flag else 0,
        }
        self.launch("prepare", lattice.plan, lattice.stream, grid, batch=lattice.batch, **arguments)
        if flag:
            flag.post(lattice.stream)
        return lattice

    def met_odd_values(self) -> bool:
        return self.driver.flag().is_raised()

    def score(self, lattice: Lattice[Array], logits: Array, rows: Array | None = None) -> None:
        problem, plan = lattice.problem, lattice.plan
        logits = self.device.contiguous(logits)
        count = problem.rows if rows is None else rows.shape[0]
        reads_whole_rows = problem.graph.ctc or not problem.options.from_log_probs
        tile = plan.score_tile if reads_whole_rows else BLOCK
        self.launch(
            "score",
            plan,
            lattice.stream,
            (ceil_div(count, tile),),
            batch=lattice.batch,
            logits=self.device.share(logits) if rows is None else self.device.address(logits),
            chosen=self.address(rows),
            count=count,
            classes=logits.shape[-1],
            tile=tile,
            lanes=plan.score_lanes,
        )

    def sweep(self, lattice: Lattice[Array], directions: int, best: bool) -> None:
        plan = plan_of(lattice.problem, viterbi=True) if best else lattice.plan
        threads, ring = plan.tuning.sweep_shape(lattice.positions, lattice.problem.graph.reach)
        grid, shared = (lattice.problem.batch, directions), 8 * ring * lattice.positions
        self.launch("sweep", plan, lattice.stream, grid, threads, shared, batch=lattice.batch, ring_levels=ring)

    def sum_paths(self, lattice: Lattice[Array], results: Mapping[str, Array]) -> None:
        self.sum_paths_into(lattice, {name: self.device.address(array) for name, array in results.items()})

    def sum_paths_into(self, lattice: Lattice[Array], addresses: Mapping[str, int], best: bool = False) -> None:
        problem, batch = lattice.problem, lattice.batch
        rows = problem.rows if "records" in addresses or "weights" in addresses else 0
        if "occupancy" in addresses:  # It has a row for every cell, whatever the layout of the logits.
            rows = problem.batch * problem.max_frames * problem.width
            batch = pack_batch(lattice.fields._replace(band_starts=0, first_rows=0, rows=rows, span=problem.width))
        self.sweep(lattice, 2 if rows else 1, best)
        self.finish(lattice, batch, rows, addresses)

    def finish(self, lattice: Lattice[Array], batch: Any, rows: int, addresses: Mapping[str, int]) -> None:
        problem = lattice.problem
        self.launch(
            "finish",
            lattice.plan,
            lattice.stream,
            (1 + ceil_div(rows * (32 if problem.graph.ctc else 1), BLOCK),),
            batch=batch,
            reduction=REDUCTIONS.index(problem.options.reduction),
            zero_infinity=problem.options.zero_infinity,
            loss=addresses.get("loss", 0),
            factor=addresses.get("factor", 0),
            records=addresses.get("records", 0),
            occupancies=addresses.get("occupancy", 0),
            weights=addresses.get("weights", 0),
        )

    def gradient(self, problem: GradientProblem, inputs: Mapping[str, Array], out: Array) -> None:
        device, logits, records = self.device, inputs["logits"], self.device.contiguous(inputs["records"])
        if not device.is_contiguous(logits):
            device.assign(out, logits)
            logits = out
        factor = device.address(inputs["factor"])
        self.gradient_at(problem, device.share(logits), out, records, factor, inputs.get("upstream"))

    def gradient_at(
        self, problem: GradientProblem, logits: int, out: Array, records: Array, factor: int, upstream: Array | None
    ) -> None:
        count, classes = records.shape[0], problem.logits.shape[-1]
        plan = plan_for(tuning.CURRENT, problem.logits.dtype, problem.real, classes)
        scaling = structs.Scaling(
            records=self.device.address(records),
            factor=factor,
            **self.upstream_fields(upstream),
            clamp=problem.clamp,
            threshold=problem.threshold,
            pairs=(problem.record_size - PAIRS) // 2,
            tokens=problem.tokens,
        )
        tile = plan.gradient_tile
        rows = {"logits": logits, "out": self.device.address(out), "count": count, "classes": classes, "tile": tile}
        self.launch("gradient", plan, self.device.stream(), (ceil_div(count, tile),), scaling=scaling, **rows)

    def upstream_fields(self, upstream: Array | None) -> dict[str, int]:
        address, strides, _ = (0, (), None) if upstream is None else self.device.view(upstream)
        return {"upstream": address, "upstream_stride": strides[0] if strides else 0}
