"""The fused joiner: the three stages over chunks of logits, which are never all held at once."""

from __future__ import annotations

import math
from typing import NamedTuple

from cupy_rnnt._core.interfaces import (
    Array,
    Backend,
    Counts,
    HostArray,
    Lattice,
    Ledger,
    Needed,
    SavedLedger,
    Selection,
)
from cupy_rnnt._core.kept import Kept, room_for
from cupy_rnnt._core.ledger import sections_of, threshold_of
from cupy_rnnt._core.options import JOINER_OPTIONS, LOSS_OPTIONS, Options, changed
from cupy_rnnt._core.problem import TRANSCRIPTS, Names, Problem, check_shapes, describe
from cupy_rnnt._core.specs import Spec, Specs, least, round_up, sum_type
from cupy_rnnt._losses import screening, stored
from cupy_rnnt._losses.chunks import MODEL, JointModel
from cupy_rnnt._losses.operation import Buffers, Operation

_AXES = {"encoder_out": "B, T, H", "predictor_out": "B, U + 1, H", "weight": "V, H", "bias": "V"}
_NAMES = Names(
    "encoder_out",
    "the second axis of encoder_out",
    "the second axis of predictor_out",
    "the first axis of weight",
    "encoder_out and predictor_out look swapped: the encoder's comes first.",
)


def check(specs: Specs, options: Options) -> None:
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


def _describe_loss(specs: Specs, options: Options) -> Problem:
    problem = _describe(specs, options)
    return problem._replace(kept_bytes=room_for(problem, specs["weight"].shape[1])) if options.save else problem


def _saving(problem: Problem, save: bool) -> Problem:
    return problem._replace(options=changed(problem.options, save=save))


def needed_bytes(backend: Backend[Array, Lattice], problem: Problem) -> int:
    """The ledger has weights and a mark in place of norms and records. Only the unscreened loss leaves it unused."""
    weighs = problem.options.save or screening.can_pay(problem)
    return backend.lattice_bytes(_saving(problem, False), weighs) + weighs * sections_of(problem).size


def open_ledger(model: JointModel[Array, Lattice], buffers: Buffers[Array]) -> Ledger[Array, Lattice]:
    """For the whole batch, and no loss."""
    backend, problem = model.backend, model.problem
    return backend.ledger(problem, backend.allocate((sections_of(problem).size,), "uint8"), buffers.inputs)


def _weigh(model: JointModel[Array, Lattice], ledger: Ledger[Array, Lattice], tolerance: float) -> Counts:
    """Leave the weights in the ledger, and the rows that matter marked."""
    if screening.suits_loss(model.problem):
        return screening.score_until_certified(model, ledger, tolerance)
    screening.score_everything(model, ledger)
    return ledger.sweep(best=False, pick_above=math.inf)


def _loss_results(problem: Problem) -> Specs:
    size = problem.kept_bytes + sections_of(problem).size if problem.options.save else 0
    counts = problem.batch * (2 if problem.options.keeps_logits else 1)
    return {"loss": problem.loss, "ledger": Spec((size,), "uint8"), "row_counts": Spec((counts,), "int64")}


def _split_saved(model: JointModel[Array, Lattice], memory: Array) -> tuple[Array, Kept[Array] | None]:
    """The two parts of the result that is called the ledger: its sections, and the kept logits in front of them."""
    room = model.problem.kept_bytes
    return (memory[room:], model.kept_in(memory[:room])) if room else (memory, None)


def _needed(problem: Problem, row_counts: HostArray) -> Needed:
    return Needed(made=row_counts[: problem.batch], recalled=row_counts[problem.batch :])


def _loss(backend: Backend[Array, Lattice], problem: Problem, buffers: Buffers[Array]) -> None:
    model, save = JointModel(backend, problem, buffers), problem.options.save
    memory = buffers.results["ledger"] if save else backend.allocate((sections_of(problem).size,), "uint8")
    (memory, kept), needed = _split_saved(model, memory), _needed(problem, buffers.on_host["row_counts"])
    if kept is not None:
        backend.device.set_to_minus_one(kept.rows)
    for group, ledger in backend.ledgers(model.problem, memory, kept, buffers.inputs, buffers.results["loss"]):
        if save or screening.suits_loss(problem):
            counts = _weigh(model.of(group), ledger, screening.LOSS_TOLERANCE)
        else:  # Nothing will read the weights.
            screening.score_everything(model.of(group), ledger)
            ledger.sum_loss()
        if save:
            ledger.save(before=needed)
            needed.made[group] = counts.matters
            if kept is not None:
                needed.recalled[group] = counts.recalled
        del ledger  # Its lattice, before the next is made.


def _loss_bytes(backend: Backend[Array, Lattice], problem: Problem) -> int:
    group = problem.of_batch(backend.group_size(_saving(problem, False)))
    other_groups = sections_of(problem.of_batch(problem.batch - group.batch)).size
    return needed_bytes(backend, group) + other_groups + problem.kept_bytes


def _occupancy_results(problem: Problem) -> Specs:
    return {"cells": Spec((0, 3), "int64"), "occupancy": Spec((0,), problem.real)}


def _occupancy(backend: Backend[Array, Lattice], problem: Problem, buffers: Buffers[Array]) -> None:
    model = JointModel(backend, problem, buffers)
    ledger = open_ledger(model, buffers)
    # So that every cell in the list is scored, and the paths through the unscored ones are small beside the least.
    _weigh(model, ledger, min(screening.LOSS_TOLERANCE, threshold_of(problem) / 1000))
    buffers.results["cells"], buffers.results["occupancy"] = ledger.occupied()


class _Backward(NamedTuple):
    forward: Problem
    specs: Specs


def _describe_backward(specs: Specs, options: Options) -> _Backward:
    targets = Spec(specs["predictor_out"].shape[:2], "int64")  # The labels themselves are in the ledger.
    return _Backward(_describe_loss({**specs, "targets": targets}, changed(options, save=True)), specs)


def _gradient_results(described: _Backward) -> Specs:
    pairs = zip(MODEL, described.forward.options.wanted, strict=True)
    return {name: described.specs[name] if wanted else Spec((0,), "float32") for name, wanted in pairs}


def _gradients(backend: Backend[Array, Lattice], problem: _Backward, buffers: Buffers[Array]) -> None:
    device, specs, forward = backend.device, problem.specs, problem.forward
    stored.require_saved(specs["ledger"].shape[0])
    model, needed = JointModel(backend, forward, buffers), _needed(forward, buffers.on_host["row_counts"])
    memory, kept = _split_saved(model, device.contiguous(buffers.inputs["ledger"]))
    joiner, weight = model.joiner, model.layer.weight
    ledger = backend.saved_ledger(model.problem, memory, kept, needed, model.layer, joiner.upstream)
    joiner.side_scales = ledger.side_scales
    shapes = {name: spec.shape for name, spec in specs.items()}
    shapes |= {"weight": weight.shape, "bias": (backend.summing_rows, weight.shape[0])}
    wanted = [name for name, want in zip(MODEL, forward.options.wanted, strict=True) if want]
    totals = _zeros(backend, {name: shapes[name] for name in wanted}, forward.real)
    for selection in ledger.mattering:
        _add_gradients(model, ledger, selection, totals)
    for name, total in totals.items():
        if ledger.layer_scale is not None and name in ("weight", "bias"):
            total *= ledger.layer_scale
        index = (0, slice(forward.classes)) if name == "bias" else slice(specs[name].shape[0])
        device.assign(buffers.results[name], total[index])


def _add_gradients(
    model: JointModel[Array, Lattice], ledger: SavedLedger[Array], selection: Selection[Array], totals: dict[str, Array]
) -> None:
    backend, device = model.backend, model.backend.device
    spare: Array | None = None
    for chunk in model.chunks(selection):
        bias_inputs, d_logits = ledger.differentiate(chunk), chunk.logits
        if "weight" in totals:
            device.add_matmul(d_logits.swapaxes(0, 1), chunk.hidden, totals["weight"])
        if "bias" in totals:  # A matmul sums the rows several times faster than a reduction.
            device.add_matmul(bias_inputs.swapaxes(0, 1), d_logits, totals["bias"])
        if "encoder_out" in totals or "predictor_out" in totals:
            if backend.reads_hidden and spare is None:  # The first chunk is the largest.
                spare = device.empty(chunk.hidden.shape, model.problem.dtype)
            d_hidden = chunk.hidden if spare is None else spare[: chunk.hidden.shape[0]]
            device.matmul(d_logits, ledger.weight, d_hidden)
            backend.unjoin(model.joiner, chunk, d_hidden, totals.get("encoder_out"), totals.get("predictor_out"))


def _zeros(backend: Backend[Array, Lattice], shapes: dict[str, tuple[int, ...]], dtype: str) -> dict[str, Array]:
    """Several arrays from one fill, each on a 256-byte boundary."""
    spans, total = {}, 0
    for name, shape in shapes.items():
        spans[name] = slice(total, total + math.prod(shape))
        total += round_up(math.prod(shape), 64)
    memory = backend.device.zeros((total,), dtype)
    return {name: memory[spans[name]].reshape(shape) for name, shape in shapes.items()}


GRADIENTS = Operation(
    name="joint_gradient",
    inputs=("upstream", "ledger", "row_counts", *MODEL, "band_starts", "seed"),
    options=("wanted", *JOINER_OPTIONS, *LOSS_OPTIONS),
    outputs=MODEL,
    check=None,
    describe=_describe_backward,
    results=_gradient_results,
    run=_gradients,
    on_host=("seed", "row_counts"),
    waits="always",  # It does not, but its launches depend on counts that the host holds.
)
LOSS = Operation(
    name="joint_loss",
    inputs=(*MODEL, *TRANSCRIPTS, "seed"),
    options=("save", *JOINER_OPTIONS, *LOSS_OPTIONS),
    outputs=("loss", "ledger", "row_counts"),
    check=check,
    describe=_describe_loss,
    results=_loss_results,
    run=_loss,
    needed_bytes=_loss_bytes,
    backward=GRADIENTS,
    on_host=("seed", "row_counts"),
    waits="always",
)
OCCUPANCY = Operation(
    name="joint_occupancy",
    inputs=(*MODEL, *TRANSCRIPTS),
    options=(*JOINER_OPTIONS, *LOSS_OPTIONS),
    outputs=("cells", "occupancy"),
    check=check,
    describe=_describe,
    results=_occupancy_results,
    run=_occupancy,
    needed_bytes=lambda backend, problem: needed_bytes(backend, _saving(problem, True)),
    waits="always",
    returns_lists=True,
)
