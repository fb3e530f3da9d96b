"""The CUDA backend: it fills sizes and addresses into a plan, and launches."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Generic

from cupy_rnnt._core.interfaces import Array, Gpu, Joiner, Layer
from cupy_rnnt._core.options import REDUCTIONS
from cupy_rnnt._core.problem import TRANSCRIPTS, Problem
from cupy_rnnt._core.records import PAIRS, GradientProblem, tie_tolerance
from cupy_rnnt._core.specs import FLOAT_SIZES, INTEGER_SIZES, sum_type
from cupy_rnnt._cuda import structs, tuning
from cupy_rnnt._cuda.driver import Driver
from cupy_rnnt._cuda.kernels import BLOCK, JOIN_LANES, SUMMING_ROWS
from cupy_rnnt._cuda.lattice import Lattice, pack_batch
from cupy_rnnt._cuda.ledger import CudaLedger, layer_fields
from cupy_rnnt._cuda.plan import Plan, plan_for, plan_of

_NO_INTEGERS = structs.Integers(0, 0, 0, 0)
_BAND_FILL_BLOCKS = 16


class CudaBackend(Generic[Array]):
    """Implements ``Backend``. Every buffer comes from the caller's library, and every launch is on its stream."""

    chunk_bytes = 512 << 20  # One chunk holds what the screen picks from 30 utterances of speech with 500 classes.
    summing_rows = SUMMING_ROWS
    queues = True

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

    def _address(self, buffer: Array | None) -> int:
        return 0 if buffer is None else self.device.address(buffer)

    def _integers(self, array: Array | None) -> structs.Integers:
        if array is None:
            return _NO_INTEGERS
        address, strides, dtype = self.device.view(array)
        return structs.Integers(address, strides[0], strides[-1], INTEGER_SIZES[dtype])

    def lattice(
        self, problem: Problem, transcripts: Mapping[str, Array], placed: Mapping[str, int] | None = None
    ) -> Lattice[Array]:
        """``placed`` has the addresses of any buffers of ``Batch`` that lie outside the workspace."""
        lattice = Lattice(self.device, problem, placed or {})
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

    def has_doubts(self) -> bool:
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
            (-(-count // tile),),
            batch=lattice.batch,
            logits=self.device.share(logits) if rows is None else self.device.address(logits),
            chosen=self._address(rows),
            count=count,
            classes=logits.shape[-1],
            tile=tile,
            lanes=plan.score_lanes,
        )

    def _sweep(self, lattice: Lattice[Array], directions: int, best: bool) -> None:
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
        self._sweep(lattice, 2 if rows else 1, best)
        self.launch(
            "finish",
            lattice.plan,
            lattice.stream,
            (1 + -(-rows * (32 if problem.graph.ctc else 1) // BLOCK),),
            batch=batch,
            reduction=REDUCTIONS.index(problem.options.reduction),
            zero_infinity=problem.options.zero_infinity,
            loss=addresses.get("loss", 0),
            factor=addresses.get("factor", 0),
            records=addresses.get("records", 0),
            occupancies=addresses.get("occupancy", 0),
            weights=addresses.get("weights", 0),
        )

    def best_paths(self, lattice: Lattice[Array], results: Mapping[str, Array]) -> None:
        problem = lattice.problem
        self._sweep(lattice, 1, best=True)
        arguments: dict[str, Any] = {
            name: self._address(results.get(name)) for name in ("frames", "durations", "scores")
        }
        arguments |= {"columns": problem.target_columns, "tolerance": tie_tolerance(problem.real)}
        self.launch("backtrace", lattice.plan, lattice.stream, (problem.batch,), 32, batch=lattice.batch, **arguments)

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
            **self._upstream(upstream),
            clamp=problem.clamp,
            threshold=problem.threshold,
            pairs=(problem.record_size - PAIRS) // 2,
            tokens=problem.tokens,
        )
        tile = plan.gradient_tile
        rows = {"logits": logits, "out": self.device.address(out), "count": count, "classes": classes, "tile": tile}
        self.launch("gradient", plan, self.device.stream(), (-(-count // tile),), scaling=scaling, **rows)

    def _upstream(self, upstream: Array | None) -> dict[str, int]:
        address, strides, _ = (0, (), None) if upstream is None else self.device.view(upstream)
        return {"upstream": address, "upstream_stride": strides[0] if strides else 0}

    def _on_rows(self, name: str, lattice: Lattice[Array], threads: int, /, **given: Any) -> None:
        """Launch at least this many threads. Arrays among the arguments go by address."""
        given = {key: v if isinstance(v, (int, tuple)) else self.device.address(v) for key, v in given.items()}
        self.launch(name, lattice.plan, lattice.stream, (-(-threads // BLOCK),), batch=lattice.batch, **given)

    def _exponentiate(self, lattice: Lattice[Array], sides: Joiner[Array]) -> tuple[dict[str, Array], Any, Array]:
        """Return the buffers of ``Sides``, the struct, and each cell's softmax sum."""
        device, problem = self.device, lattice.problem
        side_rows = problem.batch * (problem.max_frames + problem.width)
        buffers = {
            "encoder_exp": device.empty((problem.batch, problem.max_frames, problem.tokens), "float64"),
            "predictor_exp": device.empty((problem.batch, problem.width, problem.tokens), "float64"),
            "peaks": device.empty((side_rows,), problem.real),
        }
        addresses = {name: device.address(array) for name, array in buffers.items()}
        fields = structs.Sides(
            device.share(sides.encoder), device.share(sides.predictor), **addresses, classes=problem.classes
        )
        self._on_rows("additive_exp", lattice, 32 * side_rows, sides=fields)
        return buffers, fields, device.batched_matmul(buffers["encoder_exp"], buffers["predictor_exp"].swapaxes(1, 2))

    def additive_emissions(
        self, lattice: Lattice[Array], sides: Joiner[Array], emissions: Array, targets: Array
    ) -> None:
        problem = lattice.problem
        _buffers, fields, sums = self._exponentiate(lattice, sides)
        threads = max(problem.rows, problem.batch * problem.max_targets)
        results = {"emissions": emissions, "targets": targets, "columns": problem.max_targets}
        self._on_rows("additive_emit", lattice, threads, sides=fields, sums=sums, **results)

    def additive_gradients(
        self, lattice: Lattice[Array], sides: Joiner[Array], d_emissions: Array, d_encoder: Array, d_predictor: Array
    ) -> None:
        device, problem = self.device, lattice.problem
        buffers, fields, ratios = self._exponentiate(lattice, sides)
        shared = {
            "sides": fields,
            "values": device.empty((problem.rows, problem.graph.emissions + 1), problem.real),
            "direct": device.empty((problem.rows, 2), "float64"),
        }
        d_emissions = device.contiguous(d_emissions)
        self._on_rows("additive_weigh", lattice, problem.rows, d_emissions=d_emissions, sums=ratios, **shared)
        encoder_product = device.batched_matmul(ratios, buffers["predictor_exp"])
        predictor_product = device.batched_matmul(ratios.swapaxes(1, 2), buffers["encoder_exp"])
        shared |= {"encoder_product": encoder_product, "predictor_product": predictor_product}
        threads = BLOCK * problem.batch * (problem.max_frames + problem.width)
        self._on_rows("additive_collect", lattice, threads, d_encoder=d_encoder, d_predictor=d_predictor, **shared)

    def layer(self, weight: Array, bias: Array | None, dtype: str) -> Layer[Array]:
        device, (classes, size), real = self.device, weight.shape, sum_type(dtype)
        padded = classes + (-classes % SUMMING_ROWS if FLOAT_SIZES[dtype] == 2 else 0)
        layer = Layer(
            device.empty((padded, size), dtype), device.empty((padded,), dtype), device.empty((padded,), real)
        )
        sources = {"weight": weight} | ({} if bias is None else {"bias": bias})
        sources = {name: device.contiguous(array) for name, array in sources.items()}
        given = {"bias": 0, "bias_type": 0, "classes": classes}
        for name, array in sources.items():
            given |= {name: device.share(array), f"{name}_type": list(FLOAT_SIZES).index(device.spec(array).dtype)}
        plan, grid = plan_for(tuning.CURRENT, dtype, real, size), (-(-32 * padded // BLOCK),)
        self.launch("layer", plan, device.stream(), grid, out=layer_fields(device, layer), **given)
        return layer

    def ledger(self, problem: Problem, memory: Array) -> CudaLedger[Array]:
        return CudaLedger(self, problem, memory)

    def joiner_fields(self, joiner: Joiner[Array], cells: Array | None = None) -> structs.Joiner:
        batch, max_frames, size = joiner.encoder.shape
        return structs.Joiner(
            encoder=self.device.share(joiner.encoder),
            predictor=self.device.share(joiner.predictor),
            cells=self._address(cells),
            **self._upstream(joiner.upstream),
            seed=joiner.seed,
            keep_scale=1 / (1 - joiner.dropout),
            count=0 if cells is None else cells.shape[0],
            batch=batch,
            max_frames=max_frames,
            width=joiner.predictor.shape[1],
            size=size,
            cutoff=joiner.cutoff,
        )

    def _on_hidden(self, name: str, joiner: Joiner[Array], cells: Array, blocks: int, **buffers: Array | None) -> None:
        fields, dtype = self.joiner_fields(joiner, cells), self.device.spec(joiner.encoder).dtype
        plan = plan_for(tuning.CURRENT, dtype, sum_type(dtype), fields.size, None, joiner.activation)
        addresses = {key: self._address(buffer) for key, buffer in buffers.items()}
        self.launch(name, plan, self.device.stream(), (blocks,), joiner=fields, **addresses)

    def join(self, joiner: Joiner[Array], cells: Array, hidden: Array) -> None:
        self._on_hidden("join", joiner, cells, -(-JOIN_LANES * cells.shape[0] // BLOCK), hidden=hidden)

    def unjoin(
        self, joiner: Joiner[Array], cells: Array, d_hidden: Array, d_encoder: Array | None, d_predictor: Array | None
    ) -> None:
        blocks = joiner.encoder.shape[0] * (joiner.encoder.shape[1] + joiner.predictor.shape[1])
        self._on_hidden(
            "unjoin", joiner, cells, blocks, d_hidden=d_hidden, d_encoder=d_encoder, d_predictor=d_predictor
        )
