"""The CUDA backend: it fills sizes and addresses into a plan, and launches."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Generic

from cupy_rnnt._core.graph import skewed
from cupy_rnnt._core.interfaces import Array, Gpu, Joiner
from cupy_rnnt._core.options import REDUCTIONS
from cupy_rnnt._core.problem import TRANSCRIPTS, Problem
from cupy_rnnt._core.records import OCCUPANCY, PAIRS, GradientProblem, tie_tolerance
from cupy_rnnt._core.specs import sum_type
from cupy_rnnt._cuda import structs, tuning
from cupy_rnnt._cuda.driver import Driver
from cupy_rnnt._cuda.kernels import BLOCK, JOIN_LANES
from cupy_rnnt._cuda.plan import Plan, plan_for, workspace

_INTEGER_SIZES = {f"{sign}int{8 * size}": size if sign else -size for sign in ("", "u") for size in (1, 2, 4, 8)}
_NO_INTEGERS = structs.Integers(0, 0, 0, 0)
_NULL = dict.fromkeys(structs.Batch._fields[: structs.Batch._fields.index("rows")], 0)
_BAND_FILL_BLOCKS = 16
_pack_batch = structs.layout_of(structs.Batch).pack


class Lattice(Generic[Array]):
    """The forward pass's working memory: one allocation, carved into the buffers of ``Batch``."""

    def __init__(self, device: Gpu[Array], problem: Problem) -> None:
        self.problem, self.stream = problem, device.stream()
        self.plan = plan_for(tuning.CURRENT, problem.dtype, problem.real, problem.classes, problem.graph)
        options, width = problem.options, problem.width
        levels, self.positions, t_stride, u_stride = skewed(problem.graph, problem.max_frames, width)
        offsets, size = workspace(problem, levels * self.positions)
        self.memory = device.empty((size,), "uint8")
        base = device.address(self.memory)
        self.fields = structs.Batch(
            **(_NULL | {name: base + offset for name, offset in offsets.items()}),
            rows=problem.rows,
            slots=levels * self.positions,
            sigma=options.sigma,
            delay_penalty=options.delay_penalty,
            fastemit_lambda=options.fastemit_lambda,
            batch=problem.batch,
            max_frames=problem.max_frames,
            span=problem.span,
            max_labels=problem.max_labels,
            width=width,
            t_stride=t_stride,
            u_stride=u_stride,
            tokens=problem.tokens,
            blank=problem.blank,
            from_log_probs=options.from_log_probs,
        )
        self.batch = _pack_batch(self.fields)


class CudaBackend(Generic[Array]):
    """Implements ``Backend``. Every buffer comes from the caller's library, and every launch is on its stream."""

    chunk_bytes = 128 << 20
    queues = True

    def __init__(self, device: Gpu[Array], driver: Driver) -> None:
        self.device, self.driver = device, driver

    def scope(self) -> AbstractContextManager[object]:
        return self.driver.scope()

    def _launch(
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
            variant, converters = plan.kernels[name]
            arguments = tuple([convert(given[parameter]) for parameter, convert in converters])
            self.driver.launch(variant, grid, threads, arguments, shared, stream)

    def _address(self, buffer: Array | None) -> int:
        return 0 if buffer is None else self.device.address(buffer)

    def _integers(self, array: Array | None) -> structs.Integers:
        if array is None:
            return _NO_INTEGERS
        address, strides = self.device.view(array)
        return structs.Integers(address, strides[0], strides[-1], _INTEGER_SIZES[self.device.spec(array).dtype])

    def lattice(self, problem: Problem, transcripts: Mapping[str, Array]) -> Lattice[Array]:
        lattice = Lattice(self.device, problem)
        given = structs.Transcripts(*[self._integers(transcripts.get(name)) for name in TRANSCRIPTS])
        flag = self.driver.flag() if problem.options.check else None
        grid = problem.batch, _BAND_FILL_BLOCKS if problem.banded else 1
        arguments = {
            "given": given,
            "columns": problem.target_columns,
            "flag": flag.lower(lattice.stream) if flag else 0,
        }
        self._launch("prepare", lattice.plan, lattice.stream, grid, batch=lattice.batch, **arguments)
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
        self._launch(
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

    def _sweep(self, lattice: Lattice[Array], plan: Plan, directions: int) -> None:
        threads, ring = plan.tuning.sweep_shape(lattice.positions, lattice.problem.graph.reach)
        grid, shared = (lattice.problem.batch, directions), 8 * ring * lattice.positions
        self._launch("sweep", plan, lattice.stream, grid, threads, shared, batch=lattice.batch, ring_levels=ring)

    def sum_paths(self, lattice: Lattice[Array], results: Mapping[str, Array]) -> None:
        problem, batch = lattice.problem, lattice.batch
        addresses = {name: self.device.address(array) for name, array in results.items()}
        rows = problem.rows if "records" in results or "weights" in results else 0
        if "occupancy" in results:  # It has a row for every cell, whatever the layout of the logits.
            rows = problem.batch * problem.max_frames * problem.width
            batch = lattice.fields._replace(band_starts=0, first_rows=0, rows=rows, span=problem.width)
        self._sweep(lattice, lattice.plan, 2 if rows else 1)
        self._launch(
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
        plan = plan_for(tuning.CURRENT, problem.dtype, problem.real, problem.classes, problem.graph, viterbi=True)
        self._sweep(lattice, plan, 1)
        arguments: dict[str, Any] = {name: self.device.address(array) for name, array in results.items()}
        arguments |= {"columns": problem.target_columns, "tolerance": tie_tolerance(problem.real)}
        self._launch("backtrace", plan, lattice.stream, (problem.batch,), 32, batch=lattice.batch, **arguments)

    def gradient(
        self, problem: GradientProblem, inputs: Mapping[str, Array], out: Array, rows: Array | None = None
    ) -> None:
        device, logits, classes = self.device, inputs["logits"], problem.logits.shape[-1]
        if not device.is_contiguous(logits):
            device.assign(out, logits)
            logits = out
        plan = plan_for(tuning.CURRENT, problem.logits.dtype, problem.real, classes)
        records = device.contiguous(inputs["records"])
        upstream, strides = device.view(inputs["upstream"]) if "upstream" in inputs else (0, ())
        scaling = structs.Scaling(
            records=device.address(records),
            factor=device.address(inputs["factor"]),
            upstream=upstream,
            upstream_stride=strides[0] if strides else 0,
            clamp=problem.clamp,
            threshold=problem.threshold,
            pairs=(problem.record_size - PAIRS) // 2,
            tokens=problem.tokens,
        )
        count = (records if rows is None else rows).shape[0]
        self._launch(
            "gradient",
            plan,
            device.stream(),
            (-(-count // plan.gradient_tile),),
            scaling=scaling,
            logits=device.share(logits) if rows is None else device.address(logits),
            out=device.address(out),
            chosen=self._address(rows),
            count=count,
            classes=classes,
            tile=plan.gradient_tile,
        )

    def _on_rows(self, name: str, lattice: Lattice[Array], threads: int, /, **given: Any) -> None:
        """Launch at least this many threads. Arrays among the arguments go by address."""
        given = {key: v if isinstance(v, (int, tuple)) else self.device.address(v) for key, v in given.items()}
        self._launch(name, lattice.plan, lattice.stream, (-(-threads // BLOCK),), batch=lattice.batch, **given)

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

    def occupancies(self, records: Array) -> Array:
        return records[:, OCCUPANCY]

    def live_rows(self, lattice: Lattice[Array]) -> Array:
        live = self.device.empty((lattice.problem.rows,), "bool")
        self._on_rows("mark", lattice, lattice.problem.rows, live=live)
        return self.device.nonzero(live)

    def _on_hidden(self, name: str, joiner: Joiner[Array], cells: Array, blocks: int, **buffers: Array | None) -> None:
        (batch, max_frames, size), dtype = self.device.spec(joiner.encoder)
        fields = structs.Joiner(
            encoder=self.device.share(joiner.encoder),
            predictor=self.device.share(joiner.predictor),
            cells=self.device.address(cells),
            seed=joiner.seed,
            keep_scale=1 / (1 - joiner.dropout),
            count=cells.shape[0],
            batch=batch,
            max_frames=max_frames,
            width=joiner.predictor.shape[1],
            size=size,
            cutoff=joiner.cutoff,
        )
        plan = plan_for(tuning.CURRENT, dtype, sum_type(dtype), size, None, joiner.activation)
        addresses = {key: self._address(buffer) for key, buffer in buffers.items()}
        self._launch(name, plan, self.device.stream(), (blocks,), joiner=fields, **addresses)

    def join(self, joiner: Joiner[Array], cells: Array, hidden: Array) -> None:
        self._on_hidden("join", joiner, cells, -(-JOIN_LANES * cells.shape[0] // BLOCK), hidden=hidden)

    def unjoin(
        self, joiner: Joiner[Array], cells: Array, d_hidden: Array, d_encoder: Array | None, d_predictor: Array | None
    ) -> None:
        blocks = joiner.encoder.shape[0] * (joiner.encoder.shape[1] + joiner.predictor.shape[1])
        self._on_hidden(
            "unjoin", joiner, cells, blocks, d_hidden=d_hidden, d_encoder=d_encoder, d_predictor=d_predictor
        )
