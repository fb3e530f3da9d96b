"""Taking in other libraries' arrays through DLPack, without a copy."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from cupy_rnnt._core.halves import BFLOAT16

_CPU_DEVICES = (1, 3, 11)  # kDLCPU, kDLCUDAHost, kDLROCMHost
_CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_UNSIGNED_CODE, _BFLOAT_CODE = 1, 4
_READ_ONLY = 1  # A bit of DLManagedTensorVersioned.flags.
# Offsets in bytes: of those flags, of the DLTensor behind each kind of capsule, and of two of its fields.
_FLAGS, _TENSOR, _TYPE_CODE, _BYTE_OFFSET = 24, {b"dltensor": 0, b"dltensor_versioned": 32}, 20, 40
_word_at = ctypes.c_uint64.from_address
_words_at = (ctypes.c_uint64 * (_BYTE_OFFSET // 8 + 1)).from_address  # From a DLTensor's data to its byte offset.

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def check_same_gpu(name: str, gpu: int | None, expected: int | None) -> None:
    if gpu is not None and gpu != expected:
        place = "the CPU" if expected is None else f"GPU {expected}"
        raise ValueError(f"{name} is on GPU {gpu}, but the logits are on {place}. Put them on the same device.")


def gpu_of(name: str, array: Any) -> int | None:
    """The number of the GPU that holds an array, or None for anything on the CPU."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return None
    kind, number = array.__dlpack_device__()
    if kind in _CUDA_DEVICES:
        return int(number)
    if kind in _CPU_DEVICES:
        return None
    raise ValueError(
        f"{name} is on a device of DLPack type {int(kind)}, which is neither the CPU nor a CUDA GPU. "
        "Copy it to the CPU, or call cupy_rnnt.torch, which does that for tensors."
    )


def address_of(capsule: object) -> int:
    """Where the data behind a capsule that has no version starts."""
    tensor = _capsule_pointer(capsule, b"dltensor")
    words = _words_at(tensor)
    return int(words[0] + words[-1])


def _as_current_gpu(array: Any) -> contextlib.AbstractContextManager[object]:
    """PyTorch exports only from its current GPU, of which it keeps a note of its own beside CUDA's."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor) and array.device.type == "cuda":
        return torch.cuda.device(array.device)  # type: ignore[no-any-return]
    return contextlib.nullcontext()


class Offer:
    """Another library's array, as NumPy and CuPy can take it: with bfloat16 as uint16, and whatever its stream."""

    def __init__(self, name: str, array: Any) -> None:
        if getattr(array, "requires_grad", False):
            raise TypeError(
                f"{name} is a tensor that requires a gradient. Call the function of the same name in "
                f"cupy_rnnt.torch, which is differentiable, or pass {name}.detach()."
            )
        self.array = array
        self.renamed = self.read_only = False  # CuPy ignores the latter.

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if stream == _PER_THREAD_STREAM:  # PyTorch refuses it. It runs behind the legacy stream, which will do.
            stream = _LEGACY_STREAM
        with _as_current_gpu(self.array):
            try:
                capsule = self.array.__dlpack__(stream=stream, **options)
            except (RuntimeError, ValueError, BufferError):
                if stream is None:
                    raise
                capsule = self.array.__dlpack__(**options)  # TensorFlow refuses any stream, and waits for its own.
        kind = _capsule_name(capsule)
        start = _capsule_pointer(capsule, kind)
        self.read_only = kind != b"dltensor" and bool(_word_at(start + _FLAGS).value & _READ_ONLY)
        code = ctypes.c_uint8.from_address(start + _TENSOR[kind] + _TYPE_CODE)
        if code.value == _BFLOAT_CODE:
            code.value, self.renamed = _UNSIGNED_CODE, True
        return capsule

    def accept(self, from_dlpack: Callable[[Any], Any]) -> Any:
        result = from_dlpack(self)
        return result.view(BFLOAT16) if self.renamed else result


def to_numpy(name: str, array: Any) -> Any:
    """Return a list, a number or any array on the CPU as a NumPy array."""
    if not isinstance(array, np.ndarray) and hasattr(array, "__dlpack__"):
        return Offer(name, array).accept(np.from_dlpack)
    try:
        result = np.asarray(array)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths. Pad them to one length.") from None
    return result if result.dtype.isnative else result.astype(result.dtype.newbyteorder("="))
