"""The fused joiner: the three stages over chunks of logits that are made, used and thrown away."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from cupy_rnnt._core.interfaces import Backend, Joiner
from cupy_rnnt._core.options import JOINER_OPTIONS, LOSS_OPTIONS, Options
from cupy_rnnt._core.problem import TRANSCRIPTS, Names, Problem, check_shapes, describe
from cupy_rnnt._core.records import GradientProblem, negligible
from cupy_rnnt._core.specs import FLOAT_SIZES, Spec, Specs, sum_type
from cupy_rnnt._losses import stored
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
_MATMUL_ALIGNMENT = 8  # cuBLAS uses its fast kernels only when a row is a multiple of 16 bytes.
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
    span = options.band_width or specs["predictor_out"].shape[1]
    real = sum_type(*[specs[name].dtype for name in MODEL if name in specs])
    return Spec((*specs["encoder_out"].shape[:2], span, specs["weight"].shape[0]), real)


def _describe(specs: Specs, options: Options) -> Problem:
    return describe(_logits(specs, options), specs, options, _NAMES, specs["predictor_out"].shape[1])


class _Chunks:
    """Makes the logits of chosen rows, one chunk at a time, in two buffers that every chunk reuses."""

    def __init__(self, backend: Backend[Any, Any], buffers: Buffers[Any], options: Options) -> None:
        self.backend, self.options, self.starts = backend, options, buffers.inputs.get("band_starts")
        device = backend.device
        model = {name: buffers.inputs[name] for name in MODEL if name in buffers.inputs}
        dtypes = {device.spec(array).dtype for array in model.values()}
        self.dtype = sum_type(*dtypes)
        if self.dtype == "float32" and device.half_matmul and (options.autocast or len(dtypes) == 1):
            self.dtype = options.autocast or dtypes.pop()
        model = {name: device.contiguous(device.cast(array, self.dtype)) for name, array in model.items()}
        seed = int(buffers.on_host.get("seed", 0)) % 2**64
        self.joiner = Joiner(model["encoder_out"], model["predictor_out"], options.activation, options.dropout, seed)
        self.weight, self.bias = model["weight"], model.get("bias")
        classes, size = self.weight.shape
        surplus = -classes % _MATMUL_ALIGNMENT if FLOAT_SIZES[self.dtype] == 2 else 0
        if surplus:  # The extra classes have a logit of -inf, and so no gradient.
            weight = device.zeros((classes + surplus, size), self.dtype)
            bias = device.zeros((classes + surplus,), self.dtype)
            weight[:classes], bias[classes:] = self.weight, -math.inf
            if self.bias is not None:
                bias[:classes] = self.bias
            self.weight, self.bias = weight, bias

    def visit(self, rows: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
        """Yield each chunk's rows, cells, hidden layer and logits."""
        device, (classes, size), span = self.backend.device, self.weight.shape, self.options.band_width
        cells = rows
        if self.starts is not None:
            nodes, starts = self.joiner.predictor.shape[1], device.cast(self.starts, "int64").reshape(-1)
            starts = starts * ((starts >= 0) & (starts < nodes))  # As in the backends, one out of range counts as 0.
            cells = rows // span * (nodes - span) + starts[rows // span] + rows
        budget = self.options.chunk_bytes or self.backend.chunk_bytes
        most = min(max(budget // ((classes + size) * FLOAT_SIZES[self.dtype]), 1), _MOST_CHUNK_ROWS)
        count = len(rows)
        step = -(-count // -(-count // most)) if count else 1  # Equal chunks, so that none is tiny.
        hidden, logits = device.empty((step, size), self.dtype), device.empty((step, classes), self.dtype)
        for start in range(0, count, step):
            hidden, logits = hidden[: count - start], logits[: count - start]
            self.backend.join(self.joiner, cells[start : start + step], hidden)
            device.matmul(hidden, self.weight.T, logits, self.bias)
            yield rows[start : start + step], cells[start : start + step], hidden, logits


def _loss(backend: Backend[Any, Any], problem: Problem, buffers: Buffers[Any]) -> None:
    chunks = _Chunks(backend, buffers, problem.options)
    lattice = backend.lattice(problem._replace(dtype=chunks.dtype), buffers.inputs)
    for rows, _, _, logits in chunks.visit(backend.live_rows(lattice)):
        backend.score(lattice, logits, rows)
    backend.sum_paths(lattice, buffers.results if problem.options.save else {"loss": buffers.results["loss"]})


class _Backward(NamedTuple):
    options: Options
    specs: Specs


def _gradient_results(problem: _Backward) -> Specs:
    pairs = zip(MODEL, problem.options.wanted, strict=True)
    return {name: problem.specs[name] if wanted else Spec((0,), "float32") for name, wanted in pairs}


def _gradients(backend: Backend[Any, Any], problem: _Backward, buffers: Buffers[Any]) -> None:
    device, (options, specs), records = backend.device, problem, buffers.inputs["records"]
    stored.require_saved(specs["factor"].shape[0])
    chunks, real, size = _Chunks(backend, buffers, options), specs["records"].dtype, specs["records"].shape[1]
    threshold = negligible(real) if options.min_occupancy < 0 else options.min_occupancy
    matters = ~(backend.occupancies(records) <= threshold)
    if len(matters) and "upstream" in buffers.inputs:  # An utterance that is dropped must not spread its NaN.
        matters = matters.reshape(specs["encoder_out"].shape[0], -1) & (buffers.inputs["upstream"] != 0).reshape(-1, 1)
    # A matmul with ones sums a chunk's rows several times faster than a reduction. Its rows are all alike.
    shapes = {name: spec.shape for name, spec in specs.items()}
    shapes |= {"weight": chunks.weight.shape, "bias": (_MATMUL_ALIGNMENT, len(chunks.weight))}
    totals = {name: device.zeros(shapes[name], real) for name, want in zip(MODEL, options.wanted, strict=True) if want}
    tokens, clamp = specs["weight"].shape[0] - options.duration_count, options.clamp or math.inf
    for rows, cells, hidden, grad in chunks.visit(device.nonzero(matters)):
        scaling = GradientProblem(device.spec(grad), real, size, tokens, clamp, threshold, overwrite=True)
        backend.gradient(scaling, {**buffers.inputs, "logits": grad}, grad, rows)
        if "weight" in totals:
            device.add_matmul(grad.T, hidden, totals["weight"])
        if "bias" in totals:
            device.add_matmul((device.zeros((len(grad), _MATMUL_ALIGNMENT), chunks.dtype) + 1).T, grad, totals["bias"])
        if "encoder_out" in totals or "predictor_out" in totals:
            device.matmul(grad, chunks.weight, hidden)
            backend.unjoin(chunks.joiner, cells, hidden, totals.get("encoder_out"), totals.get("predictor_out"))
    for name, total in totals.items():
        device.assign(buffers.results[name], (total[0] if name == "bias" else total)[: specs[name].shape[0]])


GRADIENTS = Operation(
    name="joint_gradient",
    inputs=("upstream", "records", "factor", *MODEL, "band_starts", "seed"),
    options=("wanted", *JOINER_OPTIONS, *LOSS_OPTIONS),
    outputs=MODEL,
    check=None,
    describe=lambda specs, options: _Backward(options, specs),
    results=_gradient_results,
    run=_gradients,
    on_host=("seed",),
    waits="always",
)
LOSS = Operation(
    name="joint_loss",
    inputs=(*MODEL, *TRANSCRIPTS, "seed"),
    options=("save", *JOINER_OPTIONS, *LOSS_OPTIONS),
    outputs=stored.LOSS.outputs,
    check=_check,
    describe=_describe,
    results=stored.LOSS.results,
    run=_loss,
    backward=GRADIENTS,
    on_host=("seed",),
    waits="always",
)
