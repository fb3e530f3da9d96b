"""Every way to run a loss, behind one interface that takes and returns NumPy arrays.

``numpy`` and ``torch`` run on the CPU. ``emulator`` and ``torch-emulator`` run the CUDA kernels and the
product's own launch code on the SIMT emulator, with guard pages round every buffer. ``cupy`` and
``torch-cuda`` join when there is a GPU, and ``tensorflow`` and ``tensorflow-emulator`` only when they are named.
"""

import contextlib
import functools
import itertools
import os
from unittest import mock

import ml_dtypes
import numpy as np
import torch

import cupy_rnnt
import cupy_rnnt.torch
from cupy_rnnt._arrays import calls
from cupy_rnnt._core import halves
from cupy_rnnt._cuda.backend import CudaBackend
from cupy_rnnt._cuda.driver import driver_for
from cupy_rnnt._cuda.source import source_of
from cupy_rnnt._numpy.device import NumpyDevice
from cupy_rnnt.torch import _devices
from support import emulator, torch_double

_seeds = itertools.count()
# How many leading arguments of each function are floats.
FLOATS = {"joint_rnnt_loss": 4, "additive_rnnt_loss": 2, "choose_band_starts": 2}


@functools.cache
def _emulated_kernel(variant, optimize):
    return emulator.Kernel(source_of(variant), variant.name, optimize=optimize)


def as_cupy_passes(arguments):
    return tuple(np.int64(value) if type(value) is int else value for value in arguments)


def emulated_launch(variant, grid, threads, arguments, shared, optimize=True, only=None):
    """Each launch schedules its threads in another order."""
    _emulated_kernel(variant, optimize).launch(grid, (threads,), as_cupy_passes(arguments), shared, next(_seeds), only)


class GuardedArrays(NumpyDevice):
    """NumPy arrays as device memory: poisoned, and against a page that faults."""

    def __init__(self, side="end"):
        self.side = side

    def empty(self, shape, dtype):
        return emulator.guarded(tuple(shape), halves.dtype_of(dtype), side=self.side)

    def to_device(self, array):
        return array if array.flags.aligned else array.copy()

    def upload(self, target, source):
        target[...] = source

    def stream(self):
        return 0

    def view(self, array):
        return array.ctypes.data, tuple(s // array.itemsize for s in array.strides), halves.name_of(array.dtype)

    def address(self, array):
        return array.ctypes.data

    share = address


class EmulatedTensors(_devices.GpuTensors):
    """CPU tensors as device memory. Only what needs a real GPU is replaced."""

    def empty(self, shape, dtype):
        tensor = super().empty(shape, dtype)
        tensor.untyped_storage().fill_(255)
        return tensor

    def stream(self):
        return 0

    def _sums_in_float32(self, half):
        return False  # Only cuBLAS does.


class EmulatedDriver:
    """It is its own flag."""

    def __init__(self, launch):
        self._launch, self.word, self.posted = launch, emulator.guarded((1,), np.int32), False

    def scope(self):
        return np.errstate(all="ignore")

    def launch(self, variant, grid, threads, arguments, shared, stream):
        self._launch(variant, grid, threads, arguments, shared)

    def flag(self):
        return self

    def lower(self, stream):
        self.word[0] = 0
        return self.word.ctypes.data

    def post(self, stream):
        self.posted = True

    def arrived(self):
        assert self.posted

    def is_raised(self):
        assert self.posted
        return bool(self.word[0])


@contextlib.contextmanager
def on_emulator(side="end", launch=emulated_launch):
    """Send NumPy arrays and CPU tensors to the CUDA backend."""

    def backend(device):
        return CudaBackend(device, EmulatedDriver(launch))

    with (
        mock.patch.object(calls, "backend_for", lambda _: backend(GuardedArrays(side))),
        mock.patch.object(_devices, "backend_for", lambda tensor: backend(EmulatedTensors(tensor.device))),
        mock.patch.object(_devices, "has_kernels", lambda tensor: tensor.is_cpu),
    ):
        yield


def send_tensors_to(double):
    """For the rest of the process, CPU tensors are on GPU 0 of CuPy's double."""
    double.gpus.place(0, 2**47, device=0)
    double.gpus.launch_blocking = True  # PyTorch's own work, and its frees, do not queue behind the kernels.
    backend = CudaBackend(EmulatedTensors(torch.device("cpu")), driver_for(0))
    mock.patch.object(_devices, "backend_for", lambda _: backend).start()


def _storage(array):
    """The bytes that an array spans, and the offset of its first element among them."""
    low = sum((n - 1) * s for n, s in zip(array.shape, array.strides, strict=True) if s < 0)
    high = sum((n - 1) * s for n, s in zip(array.shape, array.strides, strict=True) if s > 0)
    corner = array[tuple(slice(-1, None) if s < 0 else slice(1) for s in array.strides)]
    words = corner.reshape(1).view(np.uint8)
    return np.lib.stride_tricks.as_strided(words, (high - low + array.itemsize,), (1,)), -low


class NotOffered(BaseException):
    """A test asked a front end for a function that it lacks. No test's ``except`` or ``raises`` should catch this."""


class ArrayFrontEnd:
    """``backend.rnnt_loss(...)`` calls ``cupy_rnnt.rnnt_loss``, and so on for every public function.

    NumPy arguments are moved to the device with their strides and, on a GPU too, their alignment. Lists stay
    lists. Results come back as NumPy arrays. ``out`` is honoured by the array front ends alone.
    """

    module = cupy_rnnt
    is_array = True
    is_torch = False
    device = "cpu"

    def __init__(self, name):
        self.name = name
        self.is_cuda = name not in ("numpy", "torch", "tensorflow")  # Whether the CUDA kernels compute it.
        self.is_emulated = name.endswith("emulator")

    def __repr__(self):
        return self.name

    def active(self):
        """The context in which to call ``self.module`` directly."""
        return on_emulator() if self.is_emulated else contextlib.nullcontext()

    def put(self, array):
        if not self.is_emulated or not array.size or not array.ndim or not array.flags.aligned:
            return array
        data, offset = _storage(array)
        copy = emulator.guarded(data.shape, np.uint8, offset=data.ctypes.data % 16)
        copy[...] = data
        return np.ndarray(array.shape, array.dtype, copy, offset, array.strides)

    def get(self, array):
        return array

    def _put(self, value):
        return self.put(value) if isinstance(value, np.ndarray) and value.dtype.kind not in "OUS" else value

    def _get(self, value):
        if isinstance(value, cupy_rnnt.Alignment):
            return cupy_rnnt.Alignment(**{name: self.get(array) for name, array in vars(value).items()})
        if isinstance(value, tuple):
            return tuple(map(self._get, value))
        return None if value is None else self.get(value)

    def _call(self, name, args, kwargs):
        return getattr(self.module, name)(*args, **kwargs)

    def __getattr__(self, name):
        if name not in cupy_rnnt.__all__:
            raise AttributeError(name)

        def call(*args, **kwargs):
            given = [value for value in (*args, *kwargs.values()) if isinstance(value, np.ndarray)]
            moved = {id(value): self._put(value) for value in given}
            before = {id(value): value.tobytes() for value in given if value is not kwargs.get("out")}
            with self.active():
                result = self._call(
                    name,
                    [moved.get(id(value), value) for value in args],
                    {key: moved.get(id(value), value) for key, value in kwargs.items()},
                )
            for key, data in before.items():
                after = moved[key] if isinstance(moved[key], np.ndarray) else self.get(moved[key])
                assert after.tobytes() == data, f"{name} modified an input"
            out = kwargs.get("out")
            if isinstance(out, np.ndarray) and moved[id(out)] is not out:
                out[...] = self.get(moved[id(out)])
            return self._get(result)

        return call


class CupyFrontEnd(ArrayFrontEnd):
    device = "cuda"

    def put(self, array):
        import cupy

        if not array.size:
            return cupy.empty(array.shape, array.dtype)
        array = array if array.flags.aligned else array.copy()
        data, offset = _storage(array) if array.ndim else (array.reshape(1).view(np.uint8), 0)
        shift = data.ctypes.data % 16
        memory = cupy.empty(shift + len(data), np.uint8)
        memory[shift:].set(np.array(data))
        return cupy.ndarray(array.shape, array.dtype, memory.data + shift + offset, array.strides)

    def get(self, array):
        if array.dtype == ml_dtypes.bfloat16:
            return array.view(np.uint16).get().view(ml_dtypes.bfloat16)
        return array.get()


class TorchFrontEnd(ArrayFrontEnd):
    """The ``_and_grad`` forms go through autograd."""

    module = cupy_rnnt.torch
    is_array = False
    is_torch = True

    def __init__(self, name):
        super().__init__(name)
        self.device = "cuda" if name == "torch-cuda" else "cpu"

    def autocast(self, dtype=None):
        """The autocast of the device that this stands for."""
        return torch_double.autocast(dtype) if self.is_emulated else torch.autocast(self.device, dtype)

    def put(self, array):
        dtype = getattr(torch, array.dtype.name)
        if not array.size:
            return torch.empty(array.shape, dtype=dtype, device=self.device)
        if not array.flags.aligned or any(stride < 0 for stride in array.strides):
            array = array.copy()  # Tensors have neither.
        data, _ = _storage(array) if array.ndim else (array.reshape(1).view(np.uint8), 0)
        shift = data.ctypes.data % 16
        memory = torch.zeros(shift + len(data), dtype=torch.uint8, device=self.device)
        memory[shift:] = torch.from_numpy(np.array(data))
        strides = [stride // array.itemsize for stride in array.strides]
        return memory.view(dtype).as_strided(array.shape, strides, shift // array.itemsize)

    def get(self, tensor):
        if tensor.dtype == torch.bfloat16:
            return tensor.detach().cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy(force=True)

    def _call(self, name, args, kwargs):
        if not name.endswith("_and_grad"):
            return super()._call(name, args, kwargs)
        name = name.removesuffix("_and_grad")
        count = FLOATS.get(name, 1)
        leaves = [a.requires_grad_() for a in args[:count] if torch.is_tensor(a) and a.is_floating_point()]
        upstream = kwargs.pop("grad_output", None)
        loss = getattr(self.module, name)(*args, **kwargs)
        upstream = torch.as_tensor(1 if upstream is None else upstream, dtype=loss.dtype, device=loss.device)
        grads = torch.autograd.grad(loss, leaves, upstream.expand(loss.shape))
        return loss, grads[0] if count == 1 else (*grads, None)[:count]


@functools.cache
def has_gpu():
    return torch.cuda.is_available()


def all_backends():
    """CUPY_RNNT_TEST_BACKENDS, a comma-separated list of names, narrows the choice."""
    found = [ArrayFrontEnd("numpy"), TorchFrontEnd("torch")]
    if emulator.is_supported():
        found += [ArrayFrontEnd("emulator"), TorchFrontEnd("torch-emulator")]
    if has_gpu():
        found += [CupyFrontEnd("cupy"), TorchFrontEnd("torch-cuda")]
    wanted = [name.strip() for name in os.environ.get("CUPY_RNNT_TEST_BACKENDS", "").split(",") if name.strip()]
    if {"tensorflow", "tensorflow-emulator"} & set(wanted):
        from support.tensorflow_front_end import TensorFlowFrontEnd

        found += [TensorFlowFrontEnd("tensorflow"), TensorFlowFrontEnd("tensorflow-emulator")]
    names = [backend.name for backend in found]
    if unknown := [name for name in wanted if name not in names]:
        raise ValueError(f"CUPY_RNNT_TEST_BACKENDS names {unknown}, but the backends on this machine are {names}.")
    return [backend for backend in found if not wanted or backend.name in wanted]
