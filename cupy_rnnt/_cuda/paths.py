"""Best paths on a GPU: through a stored lattice, or by stretches where an arc's score depends on the frame alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cupy_rnnt._core.interfaces import Array, Gpu, HostArray
from cupy_rnnt._core.options import Options
from cupy_rnnt._core.paths import ROUGH_FLOOR, path_results, stretch_of, tie_tolerance
from cupy_rnnt._core.problem import Problem, describe
from cupy_rnnt._core.specs import Spec, Specs, bytes_of, ceil_div, round_up
from cupy_rnnt._cuda import structs, tuning
from cupy_rnnt._cuda.kernels import BLOCK, WIDEST_STEP
from cupy_rnnt._cuda.lattice import Lattice
from cupy_rnnt._cuda.plan import plan_of
from cupy_rnnt._cuda.stages import Stages


def _path_fields(device: Gpu[Array], problem: Problem, results: Mapping[str, Array]) -> structs.Paths:
    addresses = dict.fromkeys(("entries", "blank_arcs", "label_arcs"), 0)
    addresses |= {name: device.address(array) for name, array in results.items()}
    return structs.Paths(**addresses, tolerance=tie_tolerance(problem.real), columns=problem.target_columns)


def best_paths(stages: Stages[Array], lattice: Lattice[Array], results: Mapping[str, Array], is_swept: bool) -> None:
    problem = lattice.problem
    if not is_swept:
        stages.sweep(lattice, directions=1, best=True)
    plan, paths = plan_of(problem, viterbi=True), _path_fields(stages.device, problem, results)
    stages.launch("backtrace", plan, lattice.stream, (problem.batch,), 32, batch=lattice.batch, paths=paths)


class _Shape(NamedTuple):
    threads: int  # In a block of either kernel.
    hop: int  # The levels in one launch of the sweep. A quarter of a block's nodes are then borrowed.
    stretch: int  # A whole number of hops, or all the levels.
    stretches: int
    window: int  # The nodes that can reach a given one within a stretch.

    @classmethod
    def of(cls, problem: Problem) -> _Shape:
        threads, levels = tuning.CURRENT.sweep_threads, problem.max_frames + problem.graph.skew * problem.max_labels
        hop = threads // (4 * WIDEST_STEP)
        stretch = max(min(round_up(stretch_of(levels, problem.width), hop), levels), 1)
        window = min(WIDEST_STEP * stretch + 1, problem.width)
        return cls(threads, hop, stretch, max(ceil_div(levels, stretch), 1), window)


def _workspace(problem: Problem, shape: _Shape) -> Specs:
    batch, is_cut = problem.batch, shape.stretches > 1
    return {
        "norms": Spec((problem.rows, 2), problem.real),
        "kept": Spec((shape.stretches - 1, batch, problem.width), "float64"),
        "between": Spec((2 * is_cut, batch, problem.width), "float64"),  # For the hops inside a stretch.
        "ring": Spec((batch, 2, shape.window), "float64"),
        "steps": Spec((batch, shape.stretch, shape.window), "uint8"),
        "reached": Spec((batch,), "int32"),
    }


def needed_bytes(problem: Problem) -> int:
    return bytes_of(_workspace(problem, _Shape.of(problem)))


def frame_paths(
    stages: Stages[Array], problem: Problem, inputs: Mapping[str, Array], floor: float, results: Mapping[str, Array]
) -> None:
    """The logits are [B, T, V]. No label scores less than ``floor``."""
    device, lattice = stages.device, stages.lattice(problem, inputs, has_nodes=False)
    shape, logits = _Shape.of(problem), device.contiguous(inputs["logits"])
    buffers = {name: device.empty(*spec) for name, spec in _workspace(problem, shape).items()}
    at = {name: device.address(array) for name, array in buffers.items()}
    frames = structs.FrameLogits(logits=device.share(logits), norms=at["norms"], floor=floor, classes=problem.classes)

    def launch(name: str, blocks: int, threads: int, **given: object) -> None:
        stages.launch(
            name, lattice.plan, lattice.stream, (blocks,), threads, batch=lattice.batch, frames=frames, **given
        )

    launch("frame_norms", ceil_div(32 * problem.rows, BLOCK), BLOCK)

    level_bytes, hops = 8 * problem.batch * problem.width, shape.stretch // shape.hop
    tiles = ceil_div(problem.width, shape.threads - WIDEST_STEP * shape.hop)
    # The address of each stretch's first level. The very first is not stored.
    kept = [0, *[at["kept"] + number * level_bytes for number in range(shape.stretches - 1)]]
    before = kept[0]
    for hop in range(hops * (shape.stretches - 1)):
        stretch, inside = divmod(hop + 1, hops)
        after = at["between"] + hop % 2 * level_bytes if inside else kept[stretch]
        span = {"first": hop * shape.hop, "levels": shape.hop, "tiles": tiles}
        launch("frame_sweep", problem.batch * tiles, shape.threads, before=before, after=after, **span)
        before = after

    walk = structs.Walk(at["ring"], at["steps"], at["reached"], stretch=shape.stretch, window=shape.window)
    paths, threads = _path_fields(device, problem, results), min(round_up(shape.window, 32), shape.threads)
    for stretch in reversed(range(shape.stretches)):
        first = stretch * shape.stretch
        launch("frame_walk", problem.batch, threads, walk=walk, paths=paths, kept=kept[stretch], first=first)


def rough_frames(stages: Stages[Array], logits: Array, labels: HostArray) -> HostArray:
    """A gap at every position makes the blank free."""
    device, (frames, classes) = stages.device, logits.shape
    transcripts = {
        "targets": labels[None],
        "logit_lengths": np.array([frames]),
        "target_lengths": np.array([len(labels)]),
        "gaps": np.ones((1, len(labels) + 1), bool),
    }
    inputs = {"logits": logits} | {name: device.to_device(array) for name, array in transcripts.items()}
    specs = {"targets": Spec((1, len(labels)), "int64")}
    problem = describe(Spec((1, frames, classes), "float32"), specs, Options(blank=-1, check=False))
    results = {name: device.empty(*spec) for name, spec in path_results(problem).items()}
    frame_paths(stages, problem, inputs, ROUGH_FLOOR, results)
    return device.to_host(results["frames"][0])
