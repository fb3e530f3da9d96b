"""The operations on stored logits."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from cupy_rnnt._core.interfaces import Array, Backend, Lattice
from cupy_rnnt._core.options import LOSS_OPTIONS, Options
from cupy_rnnt._core.problem import TRANSCRIPTS, Problem, check_shapes, describe
from cupy_rnnt._core.records import GradientProblem, negligible, record_size
from cupy_rnnt._core.specs import Spec, Specs, bytes_of
from cupy_rnnt._losses.operation import Buffers, Needs, Operation


def check(specs: Specs, options: Options) -> None:
    check_shapes(specs["logits"].shape, specs, options)


def _describe(specs: Specs, options: Options) -> Problem:
    return describe(specs["logits"], specs, options)


def _loss_results(problem: Problem) -> Specs:
    save = problem.options.save
    return {
        "loss": problem.loss,
        "records": Spec((problem.rows, record_size(problem)) if save else (0,), problem.real),
        "factor": Spec((int(save),), problem.real),  # What the reduction multiplies each loss by.
    }


def _posterior_results(problem: Problem) -> Specs:
    return {**_loss_results(problem), "weights": Spec((problem.rows, problem.graph.emissions), problem.real)}


def _occupancy_results(problem: Problem) -> Specs:
    return {"occupancy": Spec((problem.batch, problem.max_frames, problem.width), problem.real)}


def needs(results: Callable[[Problem], Specs], always_weighs: bool = False) -> Needs:
    """The lattice, and these results."""

    def needed_bytes(backend: Backend[Array, Lattice], problem: Problem) -> int:
        return backend.lattice_bytes(problem, always_weighs or problem.options.save) + bytes_of(results(problem))

    return needed_bytes


def _sum_paths(backend: Backend[Array, Lattice], problem: Problem, buffers: Buffers[Array]) -> None:
    lattice = backend.lattice(problem, buffers.inputs)
    backend.score(lattice, buffers.inputs["logits"])
    unused = () if problem.options.save else ("records", "factor")
    backend.sum_paths(lattice, {name: array for name, array in buffers.results.items() if name not in unused})


def _describe_gradient(specs: Specs, options: Options) -> GradientProblem:
    logits, records = specs["logits"], specs["records"]
    return GradientProblem(
        logits=logits,
        real=records.dtype,
        record_size=records.shape[-1],
        tokens=logits.shape[-1] - options.duration_count,
        clamp=options.clamp or math.inf,
        threshold=negligible(records.dtype),
        overwrite=options.overwrite,
    )


def require_saved(size: int) -> None:
    if not size:
        raise RuntimeError("This loss was recorded for inference, with save=False. Trace it with gradients enabled.")


def _gradient(backend: Backend[Array, Lattice], problem: GradientProblem, buffers: Buffers[Array]) -> None:
    require_saved(problem.record_size)
    backend.gradient(problem, buffers.inputs, buffers.results["logits"])


GRADIENT = Operation(
    name="loss_gradient",
    inputs=("upstream", "records", "factor", "logits"),
    options=("duration_count", "clamp"),
    outputs=("logits",),
    check=None,
    describe=_describe_gradient,
    results=lambda problem: {"logits": problem.logits},
    run=_gradient,
    waits="never",
)
OCCUPANCY = Operation(
    name="occupancy",
    inputs=("logits", *TRANSCRIPTS),
    options=LOSS_OPTIONS,
    outputs=("occupancy",),
    check=check,
    describe=_describe,
    results=_occupancy_results,
    run=_sum_paths,
    needed_bytes=needs(_occupancy_results, always_weighs=True),
    returns_lattice=True,
)
LOSS = replace(
    OCCUPANCY,
    name="loss",
    options=("save", *LOSS_OPTIONS),
    outputs=("loss", "records", "factor"),
    results=_loss_results,
    run=_sum_paths,
    needed_bytes=needs(_loss_results),
    backward=GRADIENT,
    returns_lattice=False,
)
# The loss, and from the same sweep each emission's weight: the probability that a path uses it.
POSTERIORS = replace(
    LOSS,
    name="posteriors",
    outputs=(*LOSS.outputs, "weights"),
    results=_posterior_results,
    needed_bytes=needs(_posterior_results, always_weighs=True),
)
