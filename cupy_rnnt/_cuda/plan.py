"""What a kind of call keeps from one batch to the next, and the table of its workspace."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cupy_rnnt._core.graph import Graph
from cupy_rnnt._core.ledger import UTTERANCE_BYTES
from cupy_rnnt._core.limits import check_gpu_durations
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.specs import FLOAT_SIZES
from cupy_rnnt._cuda import tuning
from cupy_rnnt._cuda.kernels import DOUBLE, INT, KERNELS, Variant
from cupy_rnnt._cuda.structs import Batch, layout_of
from cupy_rnnt._cuda.tuning import Tuning

# CuPy checks nothing: it hands a kernel a NumPy scalar's bytes and, fastest, a Python int as 64 bits.
_CONVERTERS: dict[object, Callable[[Any], Any]] = {INT: functools.lru_cache(4096)(np.int32), DOUBLE: np.float64}
_ALIGNMENT = 128


class Planned(NamedTuple):
    variant: Variant
    in_order: Callable[[dict[str, Any]], tuple[Any, ...]]  # From the arguments by name.
    converters: tuple[tuple[int, Callable[[Any], Any]], ...]  # By position, for those that need one.


class Plan(NamedTuple):
    """The kernels and tiles for one kind of call. With no size, address or stream, all threads and GPUs share it."""

    tuning: Tuning
    kernels: dict[str, Planned]
    score_tile: int
    score_lanes: int
    gradient_tile: int


@functools.lru_cache(maxsize=1024)
def plan_for(
    tuning: Tuning,
    stored: str,
    real: str,
    classes: int,
    graph: Graph | None = None,
    activation: str | None = None,
    viterbi: bool = False,
) -> Plan:
    if graph is not None:
        check_gpu_durations(graph)
    known: dict[str, Any] = {"stored": stored, "real": real, "graph": graph, "activation": activation}
    known["viterbi"] = viterbi
    kernels = {
        name: Planned(
            Variant(name, **{field: known[field] for field in kernel.compiled}),
            operator.itemgetter(*kernel.parameters),
            tuple((i, convert) for i, kind in enumerate(kernel.parameters.values()) if (convert := _converter(kind))),
        )
        for name, kernel in KERNELS.items()
    }
    row_bytes = max(classes, 1) * FLOAT_SIZES[stored]
    return Plan(tuning, kernels, *tuning.score_shape(row_bytes), tuning.gradient_tile(row_bytes))


def plan_of(problem: Problem, viterbi: bool = False) -> Plan:
    activation = problem.options.activation
    return plan_for(tuning.CURRENT, problem.dtype, problem.real, problem.classes, problem.graph, activation, viterbi)


def _converter(kind: str | type) -> Callable[[Any], Any] | None:
    if kind is Batch:  # A lattice packs it once, for all its kernels.
        return None
    return layout_of(kind).pack if isinstance(kind, type) else _CONVERTERS.get(kind)


def workspace(problem: Problem, slots: int) -> tuple[dict[str, int], int]:
    """Return the offset of each buffer of ``Batch`` that the problem needs, and the bytes of them all.

    With no slots, these are just the transcripts.
    """
    batch, graph = problem.batch, problem.graph
    label_bytes = 4 * batch * (problem.max_labels + 1)
    sizes = {
        "utterances": UTTERANCE_BYTES * batch,
        "labels": label_bytes,
        "band_starts": 4 * batch * problem.max_frames * problem.banded,
        "first_rows": 8 * batch * problem.packed,
        "next_same": label_bytes * (graph.ctc and slots > 0),
        "norms": 2 * FLOAT_SIZES[problem.real] * problem.rows * problem.options.save,
        "emissions": 8 * graph.emissions * batch * slots,
        "alpha": 8 * batch * slots,
        "beta": 8 * batch * slots,
    }
    offsets, total = {}, 0
    for name, size in sizes.items():
        if size:
            offsets[name] = total
            total += (size + _ALIGNMENT - 1) & -_ALIGNMENT
    return offsets, total
