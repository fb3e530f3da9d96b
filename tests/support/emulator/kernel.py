"""Loads a kernel, checks each launch as a careful driver would, and raises what went wrong."""

import ctypes
import functools
import itertools
import math
import threading
from pathlib import Path

import numpy as np

from . import build
from .denormals import flushing_to_zero

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_SHARED_BYTES = 48 * 1024

# The scheduler's state is global, and ctypes releases the GIL.
_launch_lock = threading.Lock()

_Dim3 = ctypes.c_uint * 3


class KernelFault(RuntimeError):
    """An illegal launch, or a kernel that went wrong. `block`, `thread` and `line` are None where unknown."""

    def __init__(self, message, block=None, thread=None, line=None):
        super().__init__(message)
        self.block = block
        self.thread = thread
        self.line = line


class _Report(ctypes.Structure):
    """Mirrors `Report` in scheduler.cpp."""

    _fields_ = (
        ("reason", ctypes.c_char_p),
        ("instruction", ctypes.c_size_t),
        ("line", ctypes.c_int),
        ("started", ctypes.c_bool),
        ("block", _Dim3),
        ("thread", _Dim3),
    )


class Kernel:
    """The `extern "C" __global__` function `name` of a self-contained CUDA source, built for the host.

    The optimiser drops a stray read whose value is unused, so memory checks want `optimize=False`.
    """

    def __init__(self, source: str, name: str, *, optimize: bool = True):
        self.source = source
        self.name = name
        self._path, self._entry, self.parameter_sizes = _load_kernel(source, name, optimize)

    def launch(
        self, grid: tuple, block: tuple, args: tuple, shared_mem: int = 0, seed: int = 0, only: range | None = None
    ) -> None:
        """Runs the kernel on NumPy scalars (`np.uint64` for a pointer) and size-1 arrays (for a struct).

        Of a grid too large to run, `only` picks the blocks by their first index.
        """
        if len(args) != len(self.parameter_sizes):
            raise KernelFault(f"{self.name} takes {len(self.parameter_sizes)} arguments, not {len(args)}")
        values = [self._argument_bytes(position, value) for position, value in enumerate(args)]
        pointers = (ctypes.c_char_p * len(values))(*values)
        self.launch_raw(grid, block, ctypes.addressof(pointers), shared_mem, seed, only)

    def launch_raw(
        self,
        grid: tuple,
        block: tuple,
        params_address: int,
        shared_mem: int = 0,
        seed: int = 0,
        only: range | None = None,
    ) -> None:
        """Runs the kernel on a `void**`, as `cuLaunchKernel` does. The arguments cannot be checked."""
        grid_extent = self._extent("grid", grid, _MAX_GRID)
        block_extent = self._extent("block", block, _MAX_BLOCK)
        if math.prod(block_extent) > _MAX_THREADS:
            raise self._illegal(f"block {block} has more than {_MAX_THREADS} threads")
        if not 0 <= shared_mem <= _MAX_SHARED_BYTES:
            raise self._illegal(f"{shared_mem} bytes of shared memory is not between 0 and 48 KB")
        only = range(grid[0]) if only is None else only
        if not 0 <= only.start < only.stop <= grid[0]:
            raise self._illegal(f"{only} is not a part of grid {grid}")
        report = _Report()
        with _launch_lock, flushing_to_zero():
            _load_scheduler()(
                self._entry,
                grid_extent,
                block_extent,
                params_address,
                int(shared_mem),
                int(seed),
                only.start,
                len(only),
                report,
            )
        if report.reason:
            raise self._fault(report)

    def _argument_bytes(self, position, value) -> bytes:
        where = f"argument {position} of {self.name}"
        if not isinstance(value, np.generic | np.ndarray) or value.size != 1:
            raise KernelFault(f"{where} must be a NumPy scalar or an array of size 1, not {value!r}")
        if value.nbytes != self.parameter_sizes[position]:
            raise KernelFault(f"{where} takes {self.parameter_sizes[position]} bytes, not {value.nbytes}")
        return value.tobytes()

    def _extent(self, what, sizes, limits):
        if type(sizes) is not tuple or not 1 <= len(sizes) <= 3:  # CuPy refuses a subclass too, such as torch.Size.
            raise self._illegal(f"the {what} must be a tuple of 1 to 3 sizes, not {sizes!r}")
        padded = (*sizes, 1, 1)[:3]
        if not all(1 <= size <= limit for size, limit in zip(padded, limits, strict=True)):
            raise self._illegal(f"{what} {sizes} is not between 1 and {limits}")
        return _Dim3(*padded)

    def _illegal(self, problem) -> KernelFault:
        return KernelFault(f"{self.name}: illegal launch: {problem}")

    def _fault(self, report) -> KernelFault:
        message = f"{self.name}: {report.reason.decode()}"
        if not report.started:
            return KernelFault(message)
        block, thread = tuple(report.block), tuple(report.thread)
        message += f", in block {block}, thread {thread}"
        line = build.source_line(self._path, report.instruction) if report.instruction else report.line
        if line:
            message += f", line {line}"
            lines = self.source.splitlines()
            if line <= len(lines) and "#line" not in self.source:
                message += f": {lines[line - 1].strip()}"
        return KernelFault(message, block, thread, line or None)


@functools.cache
def _load_kernel(source, name, optimize) -> tuple[Path, ctypes.c_void_p, tuple[int, ...]]:
    path = build.kernel_library(source, name, optimize)
    library = ctypes.CDLL(str(path))
    library.simt_parameter_sizes.restype = ctypes.POINTER(ctypes.c_int)
    sizes = tuple(itertools.takewhile(bool, library.simt_parameter_sizes()))
    return path, ctypes.cast(library.simt_run_thread, ctypes.c_void_p), sizes


@functools.cache
def _load_scheduler():
    launch = ctypes.CDLL(str(build.scheduler_library())).simt_launch
    launch.restype = None
    launch.argtypes = (
        ctypes.c_void_p,
        _Dim3,
        _Dim3,
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_uint64,
        ctypes.c_uint,
        ctypes.c_uint,
        ctypes.POINTER(_Report),
    )
    return launch
