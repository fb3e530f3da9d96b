"""PyTorch's CUDA side on CPU tensors. Its own Python code runs, over stand-ins for the C++ that needs a driver."""

import contextlib
from unittest import mock

import torch

from cupy_rnnt.torch._devices import GpuTensors
from support import cupy_double


@contextlib.contextmanager
def autocast(dtype=None):
    """``torch.autocast("cuda", dtype)``, which would turn itself off without a GPU, acting on CPU tensors too."""
    with (
        mock.patch.object(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        mock.patch.object(torch.cuda, "is_bf16_supported", lambda: True),
    ):
        on_cuda = torch.autocast("cuda", dtype)
    with on_cuda:
        dtype = torch.get_autocast_dtype("cuda")
        # Unlike CUDA's, the CPU's autocast takes half types only.
        with torch.autocast("cpu", dtype) if dtype.itemsize == 2 else torch.autocast("cpu", enabled=False):
            yield


def tf32(gain=1):
    """The fused joiner's float32 matmuls round their operands to 11 bits, as cuBLAS does with TF32 on."""

    def rounded(tensor):
        if tensor.dtype != torch.float32:
            return tensor
        return ((tensor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)

    def rounding(method):
        return lambda device, left, right, *rest: method(device, gain * rounded(left), rounded(right), *rest)

    methods = {name: rounding(getattr(GpuTensors, name)) for name in ("matmul", "add_matmul")}
    return mock.patch.multiple(GpuTensors, **methods)


class CudaTensor(torch.Tensor):
    """A CPU tensor that says it is on a GPU, so that ``Tensor.__dlpack__`` applies its rules for one."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = property(lambda self: torch.device("cuda", self.gpu))
    is_cuda = True

    def __dlpack__(self, **options):
        return cupy_double.lend(super().__dlpack__(**options), self.nbytes, self.gpu)


def on_gpu(tensor, gpu):
    result = tensor.as_subclass(CudaTensor)
    result.gpu = gpu
    return result


class Cuda:
    """The current device and stream of ``torch.cuda``, over CuPy's double, by the rules of c10's CUDAFunctions.cpp.

    PyTorch avoids making a context on a GPU that was never used: told to go back to one, it only notes its number.
    """

    def __init__(self, cupy):
        self.runtime, self.cuda = cupy.cuda.runtime, cupy.cuda
        self.used, self.noted, self.stream = set(), None, cupy.cuda.Stream.null

    def current_device(self):
        return self.runtime.getDevice() if self.noted is None else self.noted

    def _exchange_device(self, gpu):
        before, self.noted = self.current_device(), None
        self.runtime.setDevice(gpu)
        self.used.add(gpu)
        return before

    def _maybe_exchange_device(self, gpu):
        before = self.runtime.getDevice()
        if gpu in self.used:
            self.runtime.setDevice(gpu)
        elif gpu != before:
            self.noted = gpu
        return before

    def active(self):
        return mock.patch.multiple(
            torch.cuda,
            current_device=self.current_device,
            _exchange_device=self._exchange_device,
            _maybe_exchange_device=self._maybe_exchange_device,
            current_stream=lambda: self.stream,
            default_stream=lambda: self.cuda.Stream.null,
            ExternalStream=self.cuda.ExternalStream,
            Event=self.cuda.Event,
        )
