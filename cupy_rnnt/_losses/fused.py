"""The fused joiner: the three stages over chunks of logits that are made, used and thrown away."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from cupy_rnnt._core.interfaces import Array, Backend, HostArray, Joiner, Lattice
from cupy_rnnt._core.ledger import MATTERS, TALLY, sections_of
from cupy_rnnt._core.options import JOINER_OPTIONS, LOSS_OPTIONS, Options, changed
from cupy_rnnt._core.problem import TRANSCRIPTS, Names, Problem, check_shapes, describe
from cupy_rnnt._core.specs import FLOAT_SIZES, Spec, Specs, least, sum_type
from cupy_rnnt._losses import screening, stored
from cupy_rnnt._losses.operation import Buffers, Operation

_AXES = {"encoder_out": "B, T, H", "predictor_out": "B, U + 1, H", "weight": "V, H", "bias": "V"}
MODEL = tuple(_AXES)
_NAMES = Names(
    "encoder_out",
    "the second axis of encoder_out",
    "the second axis of predictor_out",
    "the first axis of weight",
    "encoder_out and predictor_out look swapped: the encoder's comes first.",
)
_MOST_CHUNK_ROWS = 1 << 24


def _check(specs: Specs, options: Options) -> None:
    if ("band_starts" in specs) != bool(options.band_width):
        width = options.band_width or None
        raise ValueError(f"band_starts and band_width go together: pass both or neither. Got band_width={width}.")
    for name, axes in _AXES.items():
        if name in specs and len(specs[name].shape) != axes.count(",") + 1:
            raise ValueError(f"{name} must be [{axes}]; got shape {specs[name].shape}.")
    encoder, predictor, weight = specs["encoder_out"].shape, specs["predictor_out"].shape, specs["weight"].shape
    if not encoder[2] == predictor[2] == weight[1]:
        fix = "First project both inputs to the joiner's width."
        if encoder[2] == predictor[2] == weight[0]:
            fix = "Is weight transposed? It is [V, H]. If not, project both inputs to the joiner's width."
        raise ValueError(
            f"encoder_out has width {encoder[2]}, predictor_out {predictor[2]} and weight {weight[1]}, "
            f"but all three must be equal. {fix}"
        )
    if encoder[0] != predictor[0]:
        raise ValueError(
            f"encoder_out has {encoder[0]} utterances, but predictor_out has {predictor[0]}. "
            "The batch is the first axis of both."
        )
    if "bias" in specs and specs["bias"].shape[0] != weight[0]:
        raise ValueError(
            f"bias has {specs['bias'].shape[0]} classes, but weight has {weight[0]}. Both need one per class."
        )
    check_shapes(_logits(specs, options).shape, specs, options, _NAMES, predictor[1])


def _logits(specs: Specs, options: Options) -> Spec:
    nodes = specs["predictor_out"].shape[1]
    span = least(options.band_width, nodes) if options.band_width else nodes
    real = sum_type(*[specs[name].dtype for name in MODEL if name in specs])
    return Spec((*specs["encoder_out"].shape[:2], span, specs["weight"].shape[0]), real)


def _describe(specs: Specs, options: Options) -> Problem:
    return describe(_logits(specs, options), specs, options, _NAMES, specs["predictor_out"].shape[1])


@dataclass
class _Chunk(Generic[Array]):
    rows: Array
    cells: Array
    hidden: Array
    logits: Array


class _Pass(Generic[Array, Lattice]):
    """The model in the type of the matmuls, and the ledger."""

    def __init__(
        self, backend: Backend[Array, Lattice], problem: Problem, buffers: Buffers[Array], memory: Array | None
    ) -> None:
        self.backend, device, inputs, options = backend, backend.device, buffers.inputs, problem.options
        dtypes = {device.spec(inputs[name]).dtype for name in MODEL if name in inputs}
        dtype = problem.real
        if dtype == "float32" and device.half_matmul and (options.autocast or len(dtypes) == 1):
            dtype = options.autocast or dtypes.pop()
        self.problem = problem._replace(dtype=dtype, options=changed(options, save=False))  # No norms are saved.
        encoder, predictor = (device.contiguous(device.cast(inputs[name], dtype)) for name in MODEL[:2])
        seed = int(buffers.on_host.get("seed", 0)) % 2**64
        self.joiner = Joiner(encoder, predictor, options.activation, options.dropout, seed, inputs.get("upstream"))
        self.layer = backend.layer(inputs["weight"], inputs.get("bias"), dtype)
        if memory is None:
            memory = (device.empty if backend.queues else device.zeros)((sections_of(problem)[1],), "uint8")
        self.ledger = backend.ledger(self.problem, memory)

    def chunks(self, count: int) -> Iterator[_Chunk[Array]]:
        """Make the logits of the rows that the ledger has chosen, in two buffers that every chunk reuses."""
        device, (classes, size), dtype = self.backend.device, self.layer.weight.shape, self.problem.dtype
        rows, cells = self.ledger.chosen(count, self.joiner)
        count, entry = rows.shape[0], FLOAT_SIZES[dtype]
        budget = self.problem.options.chunk_bytes or self.backend.chunk_bytes // (2 if entry == 2 else 1)
        most = min(max(budget // ((classes + size) * entry), 1), _MOST_CHUNK_ROWS)
        step = -(-count // -(-count // most)) if count else 1  # Equal chunks, so that none is tiny.
        chunk = _Chunk(rows, cells, device.empty((step, size), dtype), device.empty((step, classes), dtype))
        transposed = self.layer.weight.swapaxes(0, 1)
        for start in range(0, count, step):
            if step < count:
                span, left = slice(start, start + step), count - start
                chunk = _Chunk(rows[span], cells[span], chunk.hidden[:left], chunk.logits[:left])
            self.backend.join(self.joiner, chunk.cells, chunk.hidden)
            device.matmul(chunk.hidden, transposed, chunk.logits, self.layer.bias)
            yield chunk

    def settle(self, lattice: Lattice, loss: Array | None, screened: bool, weighed: bool) -> HostArray:
        """Score rows until the loss, or without one the best path, is certain. Return the last tally.

        Where ``weighed`` is false, and so nothing reads the last survey, the loss is left for the caller to sum.
        """
        backend, ledger = self.backend, self.ledger

        def score(marks: HostArray, counts: HostArray) -> HostArray:
            for chunk in self.chunks(ledger.choose(marks, counts)):
                backend.score(lattice, chunk.logits, chunk.rows)
            return ledger.survey(lattice, loss) if weighed else np.zeros((0, 0, len(TALLY)))

        if screened:
            ledger.screen(lattice, self.joiner, self.layer)
        tally = ledger.survey(lattice, loss) if screened else ledger.census(lattice)
        if not screened and not tally.any():  # No round will run.
            return ledger.survey(lattice, loss)
        return screening.settle(
            self.problem, tally, screening.PATH_DOUBT if loss is None else screening.LOSS_DOUBT, score
        )


def _loss_results(problem: Problem) -> Specs:
    """The operator's released schema fixes the names. They hold the ledger, and the number of rows that matter."""
    size = sections_of(problem)[1] if problem.options.save else 0
    return {"loss": problem.loss, "records": Spec((size,), "uint8"), "factor": Spec((1,), "int64")}


def _loss(backend: Backend[Array, Lattice], problem: Problem, buffers: Buffers[Array]) -> None:
    save, screened, loss = problem.options.save, screening.suits_loss(problem), buffers.results["loss"]
    forward = _Pass(backend, problem, buffers, buffers.results["records"] if save else None)
    lattice = forward.ledger.lattice(buffers.inputs)
    tally = forward.settle(lattice, loss, screened, weighed=save or screened)
    if save:
        buffers.on_host["factor"][0] = forward.ledger.choose(np.full(problem.batch, MATTERS), tally[..., TALLY.matters])
    elif not screened:
        backend.sum_paths(lattice, {"loss": loss})


def _align(backend: Backend[Array, Lattice], problem: Problem, buffers: Buffers[Array]) -> None:
    forward, screened = _Pass(backend, problem, buffers, None), screening.can_pay(problem)
    lattice = forward.ledger.lattice(buffers.inputs)
    forward.settle(lattice, None, screened, weighed=screened)
    backend.best_paths(lattice, buffers.results)


class _Backward(NamedTuple):
    forward: Problem
    specs: Specs


def _describe_backward(specs: Specs, options: Options) -> _Backward:
    targets = Spec(specs["predictor_out"].shape[:2], "int64")  # The labels themselves are in the ledger.
    return _Backward(_describe({**specs, "targets": targets}, options), specs)


def _gradient_results(described: _Backward) -> Specs:
    pairs = zip(MODEL, described.forward.options.wanted, strict=True)
    return {name: described.specs[name] if wanted else Spec((0,), "float32") for name, wanted in pairs}


def _gradients(backend: Backend[Array, Lattice], problem: _Backward, buffers: Buffers[Array]) -> None:
    device, specs, forward = backend.device, problem.specs, problem.forward
    stored.require_saved(specs["records"].shape[0])
    backward = _Pass(backend, forward, buffers, device.contiguous(buffers.inputs["records"]))
    weight = backward.layer.weight
    shapes = {name: spec.shape for name, spec in specs.items()}
    shapes |= {"weight": weight.shape, "bias": (backend.summing_rows, weight.shape[0])}
    wanted = [name for name, want in zip(MODEL, forward.options.wanted, strict=True) if want]
    totals = _zeros(backend, {name: shapes[name] for name in wanted}, forward.real)
    for chunk in backward.chunks(int(buffers.on_host["factor"][0])):
        cells, hidden, grad = chunk.cells, chunk.hidden, chunk.logits
        ones = backward.ledger.differentiate(grad, chunk.rows, buffers.inputs.get("upstream"))
        if "weight" in totals:
            device.add_matmul(grad.swapaxes(0, 1), hidden, totals["weight"])
        if "bias" in totals:  # A matmul with ones sums the rows several times faster than a reduction.
            device.add_matmul(ones.swapaxes(0, 1), grad, totals["bias"])
        if "encoder_out" in totals or "predictor_out" in totals:
            device.matmul(grad, weight, hidden)
            backend.unjoin(backward.joiner, cells, hidden, totals.get("encoder_out"), totals.get("predictor_out"))
    for name, total in totals.items():
        index = (0, slice(forward.classes)) if name == "bias" else slice(specs[name].shape[0])
        device.assign(buffers.results[name], total[index])


def _zeros(backend: Backend[Array, Lattice], shapes: dict[str, tuple[int, ...]], dtype: str) -> dict[str, Array]:
    """Several arrays from one fill, each on a 256-byte boundary."""
    spans, total = {}, 0
    for name, shape in shapes.items():
        spans[name] = slice(total, total + math.prod(shape))
        total += -(-math.prod(shape) // 64) * 64
    memory = backend.device.zeros((total,), dtype)
    return {name: memory[spans[name]].reshape(shape) for name, shape in shapes.items()}


GRADIENTS = Operation(
    name="joint_gradient",
    inputs=("upstream", "records", "factor", *MODEL, "band_starts", "seed"),
    options=("wanted", *JOINER_OPTIONS, *LOSS_OPTIONS),
    outputs=MODEL,
    check=None,
    describe=_describe_backward,
    results=_gradient_results,
    run=_gradients,
    on_host=("seed", "factor"),
    waits="always",  # It does not, but its launches depend on a count that the host holds.
)
LOSS = Operation(
    name="joint_loss",
    inputs=(*MODEL, *TRANSCRIPTS, "seed"),
    options=("save", *JOINER_OPTIONS, *LOSS_OPTIONS),
    outputs=stored.LOSS.outputs,
    check=_check,
    describe=_describe,
    results=_loss_results,
    run=_loss,
    backward=GRADIENTS,
    on_host=("seed", "factor"),
    waits="always",
)
ALIGN = Operation(
    name="joint_alignment",
    inputs=(*MODEL, *TRANSCRIPTS),
    options=(*JOINER_OPTIONS, *LOSS_OPTIONS),
    outputs=stored.ALIGN.outputs,
    check=_check,
    describe=_describe,
    results=stored.ALIGN.results,
    run=_align,
    waits="always",
)
