"""How tensors reach the backends: as NumPy views on the CPU, and as themselves on a GPU."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from cupy_rnnt._core import dlpack
from cupy_rnnt._core.halves import BFLOAT16
from cupy_rnnt._core.interfaces import Backend, HostArray, View
from cupy_rnnt._core.specs import Spec
from cupy_rnnt._cuda.backend import CudaBackend
from cupy_rnnt._cuda.driver import driver_for
from cupy_rnnt._numpy.backend import NumpyBackend
from cupy_rnnt._numpy.device import NumpyDevice
from cupy_rnnt.torch import _onednn, _private

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CPU = torch.device("cpu")


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.version.hip is None  # ROCm's tensors call themselves CUDA's too.


def with_float64(tensor: Tensor) -> Tensor:
    """The tensor, on a device that has float64. MPS has none, and its losses are computed on the CPU anyway."""
    return tensor if tensor.device.type in ("cpu", "cuda", "meta") else tensor.cpu()


def backend_for(tensor: Tensor) -> Backend[Any, Any]:
    return _on_gpu(tensor.device) if has_kernels(tensor) else NumpyBackend(HostTensors(), torch.get_num_threads())


@functools.cache
def _on_gpu(device: torch.device) -> Backend[Tensor, Any]:
    return CudaBackend(GpuTensors(device), driver_for(device.index))


def as_tensor(array: Tensor | HostArray, device: torch.device = _CPU) -> Tensor:
    if isinstance(array, Tensor):
        return array
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def _to_numpy(name: str, tensor: Tensor) -> HostArray:
    """By way of an alias, because ``numpy()`` would mark the caller's storage as never to be resized again."""
    on_host = (
        tensor if tensor.is_cpu else tensor.detach().cpu()
    )  # A device's failure is not the fault of the tensor's type.
    try:
        alias = from_dlpack(to_dlpack(on_host.resolve_neg()))
        return alias.view(torch.int16).numpy().view(BFLOAT16) if alias.dtype == torch.bfloat16 else alias.numpy()
    except (TypeError, RuntimeError, BufferError) as error:
        raise TypeError(f"{name} is a {tensor.layout} tensor of {tensor.dtype}. Convert it: {error}") from None


class HostTensors(NumpyDevice):
    """Tensors on the CPU, or on an accelerator that has no kernels, whose results are copied back to it."""

    def adopt(self, name: str, array: object) -> HostArray:
        if isinstance(array, Tensor) and not has_kernels(array):
            return _to_numpy(name, array)
        return super().adopt(name, array)

    # PyTorch's own BLAS, whose threads would otherwise spin beside those of NumPy's.
    def matmul(self, left: HostArray, right: HostArray, out: HostArray, bias: HostArray | None = None) -> None:
        cells, layer, result = map(as_tensor, (left, right, out))
        addend = None if bias is None else as_tensor(bias)
        done = _onednn.matmul(cells, layer, result, addend)
        _matmul(cells[done:], layer, result[done:], addend)

    def add_matmul(self, left: HostArray, right: HostArray, total: HostArray) -> None:
        done = _onednn.add_matmul(as_tensor(left), as_tensor(right), as_tensor(total))
        if done < len(right):
            as_tensor(total).addmm_(as_tensor(left[:, done:]), as_tensor(right[done:]))

    def batched_matmul(self, left: HostArray, right: HostArray) -> HostArray:
        return torch.bmm(as_tensor(left), as_tensor(right)).numpy()


class GpuTensors:
    """Tensors on one GPU, as a ``Gpu``. All memory comes from PyTorch's allocator, and none from CuPy's."""

    half_matmul = True

    def __init__(self, device: torch.device) -> None:
        self.place = device
        self.gpu: int | None = device.index

    def adopt(self, name: str, array: Any) -> Tensor | HostArray:
        if array.device == self.place:
            return array  # type: ignore[no-any-return]  # Autograd is off wherever an operation runs on a leaf.
        dlpack.check_same_gpu(name, array.device.index if array.is_cuda else None, self.gpu)
        return _to_numpy(name, array)

    def spec(self, array: Tensor) -> Spec:
        return Spec(tuple(array.shape), NAMES[array.dtype])

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=DTYPES[dtype], device=self.place)

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.zeros(shape, dtype=DTYPES[dtype], device=self.place)

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array if array.dtype == DTYPES[dtype] else array.to(DTYPES[dtype])

    def from_bytes(self, memory: Tensor, dtype: str) -> Tensor:
        return memory.view(DTYPES[dtype])

    def set_to_minus_one(self, integers: Tensor) -> None:
        integers.fill_(-1)

    # PyTorch's own, with no Python frame round them.
    is_contiguous = staticmethod(Tensor.is_contiguous)
    contiguous = staticmethod(Tensor.contiguous)
    address = staticmethod(Tensor.data_ptr)

    def assign(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def to_host(self, array: Tensor) -> HostArray:
        return _to_numpy("an input", array)

    def to_device(self, array: HostArray) -> Tensor:
        return as_tensor(array.copy(), self.place)

    def upload(self, target: Tensor, source: HostArray) -> None:
        target.copy_(torch.from_numpy(source), non_blocking=True)  # CUDA takes pageable bytes at once.

    def matmul(self, left: Tensor, right: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
        """Multiply under the user's settings, as an unfused layer would.

        By default cuBLAS may add the partial sums of a half result in that half type. The screen's proof does not mind:
        see docs/mathematics.md. The switch is shared by all threads, so it is not ours to turn off, even briefly. The
        long sums over the cells go through ``add_matmul``, whose result and partial sums are float32.
        """
        _matmul(left, right, out, bias)

    def add_matmul(self, left: Tensor, right: Tensor, total: Tensor) -> None:
        if left.dtype != total.dtype and self._sums_in_float32(left.dtype):
            torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        else:
            total.addmm_(left.to(total.dtype), right.to(total.dtype))

    def _sums_in_float32(self, half: torch.dtype) -> bool:
        """Whether cuBLAS, as PyTorch calls it, will write a product of halves as float32."""
        if half == torch.float16:
            return not torch.backends.cuda.matmul.allow_fp16_accumulation
        return _capability(self.place) >= (8, 0)

    def batched_matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def stream(self) -> int:
        return _private.current_stream(self.place.index)

    def view(self, array: Tensor) -> View:
        return array.data_ptr(), array.stride(), NAMES[array.dtype]

    def share(self, floats: Tensor) -> int:
        return dlpack.address_of(to_dlpack(floats))  # A bare capsule: the handshake would involve CuPy's stream.


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def _matmul(left: Tensor, right: Tensor, out: Tensor, bias: Tensor | None) -> None:
    """Autocast leaves a call with ``out`` alone."""
    if bias is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(bias, left, right, out=out)
