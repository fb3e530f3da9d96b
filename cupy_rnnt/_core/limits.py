"""The sizes past which a call is refused at once, and the memory that a lattice takes."""

from __future__ import annotations

import math

from cupy_rnnt._core import memory
from cupy_rnnt._core.checks import Read
from cupy_rnnt._core.graph import Graph, skewed
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.records import PAIRS
from cupy_rnnt._core.specs import FLOAT_SIZES, Specs, sum_type

LARGE_CELLS = 1 << 21  # A smaller lattice is not worth a look at the limits.
MOST_GPU_DURATIONS = 64  # The kernels unroll the arcs, and the time to compile them grows faster than their number.
MOST_GPU_LEVELS = 1 << 30  # They count frames and labels in 32 bits.

_WAY_OUT = (
    "Use fewer utterances in a batch, or cut long recordings into segments. A band or the fused joiner saves the "
    "logits, but its lattice is still T x U."
)


def check_gpu_durations(graph: Graph) -> None:
    if (count := graph.duration_count + graph.big_blanks) > MOST_GPU_DURATIONS:
        raise ValueError(
            f"topology has {count} durations, but the GPU kernels take at most {MOST_GPU_DURATIONS}. "
            "Use fewer, or compute the loss on the CPU, which has no limit."
        )


def cells(problem: Problem) -> int:
    return problem.batch * problem.max_frames * (problem.max_labels + 1)


def _emissions(graph: Graph) -> int:
    return 1 if graph.ctc else graph.emissions  # CTC has one for each frame and label.


def needed_bytes(operation: str, problem: Problem, on_gpu: bool) -> int:
    """About the least memory that an operation takes beyond its inputs, with the loss that follows an additive one."""
    graph, save = problem.graph, problem.options.save
    additive = operation in ("additive_emissions", "band_starts")
    real = FLOAT_SIZES[sum_type(problem.dtype) if additive else problem.real]
    emissions = _emissions(graph)
    norm = 0 if additive or problem.options.from_log_probs or graph.ctc else 2 * real
    record = save * real * (2 * emissions + PAIRS * (not graph.ctc))
    weights = real * {"occupancy": 1, "posteriors": emissions, "band_starts": emissions}.get(operation, 0)
    if operation.startswith("joint"):  # Its ledger has weights and a mark, in place of norms and records.
        norm, record, weights = 0, 0, save * (real * emissions + 1)
    layout = skewed(graph, problem.max_frames, problem.width)
    slots = layout.levels * layout.positions

    if on_gpu:  # Every utterance has its emissions, alpha and beta, and only the rows have records.
        rows = cells(problem) if graph.ctc else problem.rows
        per_row = norm + record + weights + additive * 8 * emissions
        return rows * per_row + problem.batch * slots * 8 * (graph.emissions + 2)
    # Long utterances are swept one at a time, with a table for each arc, for alpha and perhaps for beta.
    per_cell = (1 + additive) * 8 * emissions + save * norm + record + weights
    per_slot = 8 * (len(graph.arcs) + 1 + bool(save or weights))
    return cells(problem) * per_cell + slots * per_slot


def check_large(operation: str, problem: Problem, on_gpu: bool, read: Read) -> None:
    """A GPU's allocator refuses at once. The host's hands out pages that it may not have, so it is asked first."""
    if on_gpu:
        if problem.max_frames + problem.width > MOST_GPU_LEVELS:
            raise ValueError(f"{_sizes(problem)} is too long: on a GPU, T + U may not pass 2^30. {_WAY_OUT}")
        return
    used = problem._replace(
        max_frames=min(int(read("logit_lengths").max(initial=0)), problem.max_frames),
        max_labels=min(int(read("target_lengths").max(initial=0)), problem.max_labels),
    )
    # Of the padding beyond the longest utterance, only the emissions are filled.
    needed = needed_bytes(operation, used, False) + 8 * _emissions(problem.graph) * (cells(problem) - cells(used))
    if needed > (free := memory.available()):
        raise MemoryError(f"{_need(problem, needed)}, but only {_gigabytes(free)} is available. {_WAY_OUT}")


def explain(error: Exception, operation: str, problem: object, results: Specs, on_gpu: bool) -> None:
    """If ``error`` is a lack of memory, say what it was for. A GPU's error keeps its type, which callers catch."""
    if not (isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError") or _WAY_OUT in str(error):
        return
    if isinstance(problem, Problem):
        need = _need(problem, needed_bytes(operation, problem, on_gpu))
    else:
        size = sum(math.prod(shape) * FLOAT_SIZES[dtype] for shape, dtype in results.values())
        shapes = " and ".join(f"{name} {list(spec.shape)}" for name, spec in results.items() if spec.shape != (0,))
        need = f"The gradient of {shapes} needs at least {_gigabytes(size)}"
    message = f"{need}. {_WAY_OUT}\n{error}"
    if not on_gpu:
        raise MemoryError(message) from None  # NumPy's own writes its message itself.
    error.args = (message,)


def _sizes(problem: Problem) -> str:
    return f"A lattice with B = {problem.batch}, T = {problem.max_frames} and U = {problem.max_labels}"


def _need(problem: Problem, size: int) -> str:
    return f"{_sizes(problem)} needs about {_gigabytes(size)}"


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"
