"""Importing CuPy, and compiling and launching with it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from cupy_rnnt._cuda.kernels import Variant
from cupy_rnnt._cuda.source import COMPILE_OPTIONS, source_of

INSTALL_ADVICE = (
    'In a checkout of cupy_rnnt, run pip install ".[cuda12]" or ".[cuda13]", for the CUDA version that nvidia-smi '
    "shows. Beside PyTorch, take the version in torch.version.cuda."
)
_PORTABLE = 1  # cudaHostAllocPortable
_ADVICE = {
    "InsufficientDriver": "Install an NVIDIA driver: 525 or later for CUDA 12, 580 or later for CUDA 13.",
    "NoDevice": "No GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES.",
    "NO_BINARY_FOR_GPU": "This GPU is newer than the compiler. Set CUPY_COMPILE_WITH_PTX=1, or upgrade the compiler: "
    "pip install -U torch, or without PyTorch, pip install -U nvidia-cuda-nvrtc (nvidia-cuda-nvrtc-cu12 for CUDA 12).",
    "gpu-architecture": 'CUDA 13 needs compute capability 7.5 or more: on an older GPU, pip install ".[cuda12]".',
    "CuPy failed to load": f"{INSTALL_ADVICE} CuPy 13 cannot find the libraries that these extras bring: "
    "upgrade to CuPy 14, or import PyTorch first.",
    "nitialization": "CUDA cannot be used in a process forked after its start: use the spawn start method.",
    "ILLEGAL_ADDRESS": "An earlier kernel may be at fault: rerun with CUDA_LAUNCH_BLOCKING=1 to find it.",
}


def explain(error: BaseException) -> str:
    """The cause of a failure in CuPy, and what to do about it."""
    cause = f"{type(error).__name__}: {str(error).strip()}"
    if isinstance(error, OSError) and error.filename and ".so" not in str(error.filename):
        return f"{cause}\nCuPy needs a folder for compiled kernels: set CUPY_CACHE_DIR to a writable one."
    advice = next((text for sign, text in _ADVICE.items() if sign in cause), INSTALL_ADVICE)
    return f"{cause}\n{advice}"


@functools.cache
def cupy() -> Any:
    try:
        import cupy
    except Exception as error:  # A broken installation raises more than ImportError.
        raise RuntimeError(f"cupy_rnnt needs a working CuPy to use a GPU. {explain(error)}") from error
    return cupy


def cache_folder() -> Path:
    return Path(os.environ.get("CUPY_CACHE_DIR") or Path.home() / ".cupy" / "kernel_cache")


@functools.cache
def _kernel(variant: Variant) -> Any:
    """CuPy keeps the binary on disk, per architecture, and the kernel loads it on whichever device is current."""
    return cupy().RawModule(code=source_of(variant), options=COMPILE_OPTIONS).get_function(variant.name)


class _Stream(NamedTuple):
    """All that a launch reads of a stream."""

    ptr: int


class Flag(Protocol):
    """A word of host memory that a kernel can set, and the host can read without waiting for later kernels."""

    def lower(self, stream: int) -> int:
        """Return its address."""

    def post(self, stream: int) -> None:
        """Note that the kernel has been launched."""

    def arrived(self) -> None:
        """Note that the host has since waited for that stream, and so for the kernel."""

    def is_raised(self) -> bool:
        """Wait for that kernel, and return whether it set the word."""


class Driver(Protocol):
    def scope(self) -> contextlib.AbstractContextManager[object]: ...
    def flag(self) -> Flag:
        """This thread's flag."""

    def launch(
        self,
        variant: Variant,
        grid: tuple[int, ...],
        threads: int,
        arguments: tuple[Any, ...],
        shared: int,
        stream: int,
    ) -> None: ...


class _PinnedFlag:
    """A GPU reaches pinned memory at the host's own address. It is never freed, since a kernel may be late."""

    def __init__(self) -> None:
        self.runtime = cupy().cuda.runtime
        self.address: int = self.runtime.hostAlloc(4, _PORTABLE)
        self.word = ctypes.c_int32.from_address(self.address)
        self.event = cupy().cuda.Event(disable_timing=True)
        self.pending = False

    def lower(self, stream: int) -> int:
        if self.runtime.streamIsCapturing(stream):
            raise RuntimeError("check=True waits for the GPU, which a CUDA graph cannot do. Pass check=False.")
        self.word.value = 0
        return self.address

    def post(self, stream: int) -> None:
        self.runtime.eventRecord(self.event.ptr, stream)
        self.pending = True

    def arrived(self) -> None:
        self.pending = False

    def is_raised(self) -> bool:
        if self.pending:
            self.runtime.eventSynchronize(self.event.ptr)
        return bool(self.word.value)


class CupyDriver:
    """One GPU."""

    def __init__(self, gpu: int) -> None:
        self.gpu, self._process = gpu, 0
        self._flags: dict[int, _PinnedFlag] = {}

    def scope(self) -> contextlib.AbstractContextManager[object]:
        cuda = cupy().cuda
        if self._process != os.getpid():  # A forked child loses the driver.
            try:
                cuda.runtime.getDevice()
            except Exception as error:
                raise RuntimeError(f"cupy_rnnt's CuPy cannot reach GPU {self.gpu}. {explain(error)}") from error
            self._process = os.getpid()
        return cuda.Device(self.gpu)  # type: ignore[no-any-return]

    def flag(self) -> Flag:
        thread = threading.get_ident()
        return self._flags.get(thread) or self._flags.setdefault(thread, _PinnedFlag())

    def launch(
        self,
        variant: Variant,
        grid: tuple[int, ...],
        threads: int,
        arguments: tuple[Any, ...],
        shared: int,
        stream: int,
    ) -> None:
        try:
            _kernel(variant)(grid, (threads,), arguments, shared_mem=shared, stream=_Stream(stream))
        except Exception as error:
            raise RuntimeError(
                f"cupy_rnnt could not compile or launch its {variant.name} kernel. {explain(error)}\n"
                "python -m cupy_rnnt checks the installation."
            ) from error


driver_for = functools.cache(CupyDriver)
