"""The sizes past which a call is refused at once, and the messages that say so."""

from __future__ import annotations

from cupy_rnnt._core.graph import Graph
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.specs import Specs, bytes_of

LARGE_CELLS = 1 << 21  # A smaller lattice is not worth a look at the limits.
MOST_GPU_DURATIONS = 64  # The kernels unroll the arcs, and the time to compile them grows faster than their number.
MOST_GPU_LEVELS = 1 << 30  # They count frames and labels in 32 bits.

WAY_OUT = "Use fewer utterances in a batch, or cut long recordings into segments."


class TooLarge(MemoryError):
    """Raised before anything is allocated, with the bytes that a call needs and those that are available."""


def check_gpu_durations(graph: Graph) -> None:
    if (count := graph.duration_count + graph.big_blanks) > MOST_GPU_DURATIONS:
        raise ValueError(
            f"topology has {count} durations, but the GPU kernels take at most {MOST_GPU_DURATIONS}. "
            "Use fewer, or compute the loss on the CPU, which has no limit."
        )


def cells(problem: Problem) -> int:
    return problem.batch * problem.max_frames * (problem.max_labels + 1)


def check_gpu_levels(problem: Problem) -> None:
    if problem.max_frames + problem.width > MOST_GPU_LEVELS:
        raise ValueError(f"{_sizes(problem)} is too long: on a GPU, T + U may not pass 2^30. {WAY_OUT}")


def is_lack_of_memory(error: Exception) -> bool:
    """One that has not been explained yet."""
    return (isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError") and WAY_OUT not in str(error)


def lattice_need(problem: Problem, size: int) -> str:
    return f"{_sizes(problem)} needs about {_gigabytes(size)}"


def gradient_need(results: Specs) -> str:
    shapes = " and ".join(f"{name} {list(spec.shape)}" for name, spec in results.items() if spec.shape != (0,))
    return f"The gradient of {shapes} needs at least {_gigabytes(bytes_of(results))}"


def refusal(problem: Problem, error: TooLarge, advice: str) -> MemoryError:
    needed, free = error.args
    return MemoryError(f"{lattice_need(problem, needed)}, but only {_gigabytes(free)} is available. {advice}")


def explained(error: Exception, need: str, advice: str) -> Exception:
    """The error, saying what the memory was for. A GPU's keeps its type, which callers catch."""
    message = f"{need}. {advice}\n{error}"
    if type(error).__name__ != "OutOfMemoryError":
        return MemoryError(message)  # NumPy's own writes its message itself.
    error.args = (message,)
    return error


def _sizes(problem: Problem) -> str:
    return f"A lattice with B = {problem.batch}, T = {problem.max_frames} and U = {problem.max_labels}"


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"
