"""The additive joiner, logits[b, t, u] = encoder_logits[b, t] + predictor_logits[b, u].

Its softmax normaliser is one matmul, so only each cell's few emissions are ever stored. They form a small
array of log-probabilities, [B, T, U + 1, label + big blanks + blank + durations], for the ordinary loss. Callers
ask for it with result_dtype="float64": in float32, a score of -1e5 would be off by 0.004.
"""

from __future__ import annotations

from typing import NamedTuple

from cupy_rnnt._core.interfaces import Array, Backend, Device, Lattice
from cupy_rnnt._core.joiner import Joiner
from cupy_rnnt._core.options import LOSS_OPTIONS, Options, changed, emission_options
from cupy_rnnt._core.problem import LENGTHS, Names, Problem, check_shapes, describe
from cupy_rnnt._core.specs import Spec, Specs, bytes_of, sum_type
from cupy_rnnt._losses import stored
from cupy_rnnt._losses.operation import Buffers, Operation

SIDES = ("encoder_logits", "predictor_logits")
_NAMES = Names(
    "encoder_logits",
    "the second axis of encoder_logits",
    "the second axis of predictor_logits",
    "the last axis of encoder_logits",
    "encoder_logits and predictor_logits look swapped: the encoder's come first.",
)


class _Backward(NamedTuple):
    forward: Problem
    gradients: Specs


def check_sides(specs: Specs, options: Options) -> None:
    encoder, predictor = specs["encoder_logits"].shape, specs["predictor_logits"].shape
    if len(encoder) != 3 or len(predictor) != 3 or encoder[::2] != predictor[::2]:
        same_classes = encoder[-1:] == predictor[-1:]
        fix = "Each has three axes, with the batch first." if same_classes else "Project both to the vocabulary."
        raise ValueError(
            "encoder_logits must be [B, T, V] and predictor_logits [B, U + 1, V], with the same B and V; "
            f"got {encoder} and {predictor}. {fix}"
        )
    check_shapes((*encoder[:2], *predictor[1:]), specs, options, _NAMES)


def describe_sides(specs: Specs, options: Options) -> Problem:
    encoder, predictor = specs["encoder_logits"], specs["predictor_logits"]
    dtype = encoder.dtype if encoder.dtype == predictor.dtype else sum_type(encoder.dtype, predictor.dtype)
    return describe(Spec((*encoder.shape[:2], *predictor.shape[1:]), dtype), specs, options, _NAMES)


def emission_results(problem: Problem) -> Specs:
    return {
        "emissions": Spec((problem.batch, problem.max_frames, problem.span, problem.graph.emissions), problem.real),
        "emission_targets": Spec((problem.batch, problem.max_targets), "int64"),
    }


def needed_bytes(backend: Backend[Array, Lattice], problem: Problem, then: Operation[Problem] = stored.LOSS) -> int:
    """The emissions in float64, and the operation that reads them next."""
    assert then.needed_bytes is not None
    real = sum_type(problem.dtype)
    following = problem._replace(real=real, options=emission_options(problem.options, real))
    return bytes_of(emission_results(problem._replace(real="float64"))) + then.needed_bytes(backend, following)


def _sides(device: Device[Array], problem: Problem, buffers: Buffers[Array]) -> Joiner[Array]:
    encoder, predictor = (device.contiguous(device.cast(buffers.inputs[name], problem.dtype)) for name in SIDES)
    return Joiner(encoder, predictor)


def emit(backend: Backend[Array, Lattice], problem: Problem, buffers: Buffers[Array]) -> None:
    lattice, sides = backend.lattice(problem, buffers.inputs), _sides(backend.device, problem, buffers)
    backend.additive_emissions(lattice, sides, buffers.results["emissions"], buffers.results["emission_targets"])


def _describe_backward(specs: Specs, options: Options) -> _Backward:
    return _Backward(describe_sides(specs, changed(options, check=False)), {name: specs[name] for name in SIDES})


def _gradients(backend: Backend[Array, Lattice], problem: _Backward, buffers: Buffers[Array]) -> None:
    device, forward = backend.device, problem.forward
    grads = {
        name: buffers.results[name] if spec.dtype == forward.dtype else device.empty(spec.shape, forward.dtype)
        for name, spec in problem.gradients.items()
    }
    lattice, sides = backend.lattice(forward, buffers.inputs), _sides(device, forward, buffers)
    backend.additive_gradients(lattice, sides, buffers.inputs["d_emissions"], *grads.values())
    for name, grad in grads.items():
        if grad is not buffers.results[name]:
            device.assign(buffers.results[name], grad)


GRADIENTS = Operation(
    name="additive_gradient",
    inputs=("d_emissions", *SIDES, *LENGTHS),
    options=LOSS_OPTIONS,
    outputs=SIDES,
    check=None,
    describe=_describe_backward,
    results=lambda problem: problem.gradients,
    run=_gradients,
)
EMISSIONS = Operation(
    name="additive_emissions",
    inputs=(*SIDES, *LENGTHS),
    options=LOSS_OPTIONS,
    outputs=("emissions", "emission_targets"),
    check=check_sides,
    describe=describe_sides,
    results=emission_results,
    run=emit,
    needed_bytes=needed_bytes,
    backward=GRADIENTS,
)
