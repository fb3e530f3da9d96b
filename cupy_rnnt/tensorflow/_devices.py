"""How eager tensors reach the backends: as NumPy views on the CPU, and as CuPy views on a GPU."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from cupy_rnnt._core import dlpack, halves
from cupy_rnnt._core.interfaces import AnyArray, Backend
from cupy_rnnt._core.specs import Spec, ceil_div
from cupy_rnnt._cuda import driver
from cupy_rnnt._cuda.backend import CudaBackend
from cupy_rnnt._cuda.device import CupyDevice
from cupy_rnnt._numpy import pool
from cupy_rnnt._numpy.backend import NumpyBackend
from cupy_rnnt._numpy.device import NumpyDevice

_ALIGNMENT = 64  # TensorFlow's kernels abort the process on a tensor that has less.
_LONGEST_ROW_BYTES = 1 << 32  # Working memory is a matrix, because ``Empty`` takes its sizes as int32.


class OutOfMemoryError(tf.errors.ResourceExhaustedError, MemoryError):
    """TensorFlow's error, with room for an explanation. A py_function keeps the kind only of a MemoryError."""

    def __init__(self, message: str) -> None:
        super().__init__(None, None, message)
        self.args = (message,)

    def __str__(self) -> str:
        return str(self.args[0])


class Result(NamedTuple):
    array: AnyArray
    as_tensor: Callable[[], tf.Tensor]  # To be called once the array is written.


class Host:
    def __init__(self) -> None:
        threads = tf.config.threading.get_intra_op_parallelism_threads()
        self.backend: Backend[Any, Any] = NumpyBackend(NumpyDevice(), max(threads, 0) or pool.available_threads())

    def scope(self) -> contextlib.AbstractContextManager[object]:
        return self.backend.scope()

    def view(self, name: str, tensor: tf.Tensor) -> AnyArray:
        return dlpack.to_numpy(name, tensor)

    def allocate(self, spec: Spec) -> Result:
        """NumPy's zeros, unlike TensorFlow's, cost nothing until they are touched."""
        dtype = halves.dtype_of(spec.dtype)
        size = math.prod(spec.shape) * dtype.itemsize
        memory = np.zeros(size + _ALIGNMENT, np.uint8)
        words = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(f"int{8 * dtype.itemsize}")

        def as_tensor() -> tf.Tensor:  # As integers, since NumPy cannot export bfloat16.
            return tf.reshape(
                tf.bitcast(tf.experimental.dlpack.from_dlpack(words.__dlpack__()), spec.dtype), spec.shape
            )

        return Result(words.view(dtype).reshape(spec.shape), as_tensor)


class _Loan:
    """Keeps a tensor while CuPy's arrays use its memory, and then returns it to the spare ones."""

    def __init__(self, tensor: tf.Tensor, spare: list[tf.Tensor]) -> None:
        self.tensor, self.spare = tensor, spare

    def __del__(self) -> None:
        self.spare.append(self.tensor)


class Gpu:
    """All memory is TensorFlow's, which by default has reserved the whole GPU.

    Our kernels are not on TensorFlow's stream. Exporting a tensor waits for that stream, and ``scope`` for ours.
    """

    def __init__(self, device: str) -> None:
        self.cupy, self.name, self.number = driver.cupy(), device, _cuda_number(device)
        self.backend: Backend[Any, Any] = CudaBackend(CupyDevice(self.number), driver.driver_for(self.number))
        self.spare: dict[int, list[tf.Tensor]] = {}  # By size. TensorFlow must not have these while our kernels run.

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with self.backend.scope(), self.cupy.cuda.using_allocator(self._lend):
            try:
                yield
            finally:
                self.cupy.cuda.get_current_stream().synchronize()
                self.spare.clear()

    def _lend(self, size: int) -> Any:
        """CuPy's allocator. Its own pool would hold blocks after the call."""
        spare = self.spare.setdefault(size, [])
        rows = 1 + size // _LONGEST_ROW_BYTES
        tensor = spare.pop() if spare else _empty(Spec((rows, ceil_div(size, 4 * rows)), "float32"))
        return self._pointer(tensor, _Loan(tensor, spare))

    def _pointer(self, tensor: tf.Tensor, owner: object) -> Any:
        size, cuda = tensor.shape.num_elements() * tensor.dtype.size, self.cupy.cuda
        return cuda.MemoryPointer(cuda.UnownedMemory(_address(tensor), size, owner, self.number), 0)

    def view(self, name: str, tensor: tf.Tensor) -> AnyArray:
        if tensor.backing_device != self.name:  # TensorFlow moves an operation that has no GPU kernel, in silence.
            raise RuntimeError(f"TensorFlow keeps {name} ({tensor.dtype.name}) on the host, and not on {self.name}.")
        dtype = halves.dtype_of(tensor.dtype.name)
        return self.cupy.ndarray(tuple(tensor.shape), dtype, self._pointer(tensor, tensor))

    def allocate(self, spec: Spec) -> Result:
        tensor = _empty(spec)
        return Result(self.view("a result", tensor), lambda: tensor)


def _empty(spec: Spec) -> tf.Tensor:
    """``Empty`` has GPU kernels for every float type, but for few others."""
    dtype = tf.as_dtype(spec.dtype)
    try:
        if dtype.is_floating:
            return tf.raw_ops.Empty(shape=tf.constant(spec.shape, tf.int32), dtype=dtype)
        return tf.zeros(spec.shape, dtype)
    except tf.errors.ResourceExhaustedError as error:
        raise OutOfMemoryError(error.message) from None


def _address(tensor: tf.Tensor) -> int:
    return dlpack.address_of(tf.experimental.dlpack.to_dlpack(tensor))


@functools.cache
def _cuda_number(device: str) -> int:
    """TensorFlow, in its capsules too, numbers only the GPUs that it was told to use, and may split one in several."""
    with tf.device(device):
        probe = _empty(Spec((1,), "float32"))
    return int(driver.cupy().cuda.runtime.pointerGetAttributes(_address(probe)).device)


def has_kernels(device: str) -> bool:
    """ROCm's devices and those of plugins call themselves GPUs too."""
    return bool(tf.DeviceSpec.from_string(device).device_type == "GPU" and tf.test.is_built_with_cuda())


@contextlib.contextmanager
def entered(device: str) -> Iterator[Host | Gpu]:
    """Compute there if we have kernels for it, and else on its host. Tensors made inside are in that place."""
    spec = tf.DeviceSpec.from_string(device)
    place = Gpu(device) if has_kernels(device) else Host()
    if isinstance(place, Host) and spec.device_type != "CPU":
        spec = spec.replace(device_type="CPU", device_index=0)
    with tf.device(spec.to_string()), place.scope():
        yield place
