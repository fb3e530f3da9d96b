"""CuPy arrays on one GPU, as a ``Gpu``. bfloat16 is held as plain 16-bit words, which every CuPy can move."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from cupy_rnnt._core import dlpack, halves
from cupy_rnnt._core.interfaces import HostArray, View
from cupy_rnnt._core.specs import Spec
from cupy_rnnt._cuda import capture, driver

CupyArray = Any


class CupyDevice:
    """Made for one call, because it keeps the arrays that other libraries lend to that call."""

    half_matmul = False

    def __init__(self, gpu: int) -> None:
        self.cupy = driver.cupy()
        self.gpu: int | None = gpu
        self.borrowed: list[CupyArray] = []
        self.read_only: set[str] = set()

    def adopt(self, name: str, array: Any) -> CupyArray:
        native = isinstance(array, self.cupy.ndarray)
        gpu = array.device.id if native else dlpack.gpu_of(name, array)
        if gpu is None:
            return dlpack.to_numpy(name, array)
        dlpack.check_same_gpu(name, gpu, self.gpu)
        if native:
            return array.view(halves.BFLOAT16) if halves.name_of(array.dtype) == "bfloat16" else array
        offer = dlpack.Offer(name, array)
        self.borrowed.append(offer.accept(self.cupy.from_dlpack))
        self._check_place(name, self.borrowed[-1])
        if offer.read_only:
            self.read_only.add(name)
        return self.borrowed[-1]

    def _check_place(self, name: str, array: CupyArray) -> None:
        """TensorFlow numbers only the GPUs that it was told to use, and may split one in several."""
        runtime = self.cupy.cuda.runtime
        memory = runtime.pointerGetAttributes(array.data.ptr) if array.size else None
        if memory is not None and memory.type == runtime.memoryTypeDevice and memory.device != self.gpu:
            raise ValueError(
                f"{name} says that it is on GPU {self.gpu}, but CUDA calls its GPU {memory.device}. Choose GPUs with "
                "CUDA_VISIBLE_DEVICES, or for TensorFlow's tensors call cupy_rnnt.tensorflow."
            )

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Keeps a call's memory from being reused while its kernels may still run."""
        runtime, stream = self.cupy.cuda.runtime, self.stream()
        capturing = runtime.streamIsCapturing(stream)
        capture.free_unused()
        try:
            with capture.memory_kept_for_graph(stream) if capturing else contextlib.nullcontext():
                yield
        finally:
            if self.borrowed and not capturing:  # A lender knows nothing of our stream.
                runtime.streamSynchronize(stream)
            self.borrowed.clear()

    def spec(self, array: CupyArray) -> Spec:
        return Spec(array.shape, halves.name_of(array.dtype))

    def empty(self, shape: tuple[int, ...], dtype: str) -> CupyArray:
        return self.cupy.empty(shape, halves.dtype_of(dtype))

    def zeros(self, shape: tuple[int, ...], dtype: str) -> CupyArray:
        array = self.empty(shape, dtype)
        array.data.memset_async(0, array.nbytes)
        return array

    def cast(self, array: CupyArray, dtype: str) -> CupyArray:
        return halves.cast(array, dtype)

    def from_bytes(self, memory: CupyArray, dtype: str) -> CupyArray:
        return memory.view(halves.dtype_of(dtype))

    def set_to_minus_one(self, integers: CupyArray) -> None:
        integers.data.memset_async(0xFF, integers.nbytes)

    def is_contiguous(self, array: CupyArray) -> bool:
        return bool(array.flags.c_contiguous)

    def contiguous(self, array: CupyArray) -> CupyArray:
        return array if array.flags.c_contiguous else _words(array).copy(order="C").view(array.dtype)

    def assign(self, target: CupyArray, source: CupyArray) -> None:
        _words(target)[...] = _words(halves.cast(source, halves.name_of(target.dtype)))

    def to_host(self, array: CupyArray) -> HostArray:
        return array.get()  # type: ignore[no-any-return]

    def to_device(self, array: HostArray) -> CupyArray:
        return self.cupy.asarray(_words(array), order="C").view(array.dtype)

    def upload(self, target: CupyArray, source: HostArray) -> None:
        target.data.copy_from_host_async(source.ctypes.data, source.nbytes)  # CUDA takes pageable bytes at once.

    def matmul(self, left: CupyArray, right: CupyArray, out: CupyArray, bias: CupyArray | None = None) -> None:
        self.cupy.dot(left, right, out=out)
        if bias is not None:
            out += bias

    def add_matmul(self, left: CupyArray, right: CupyArray, total: CupyArray) -> None:
        total += left @ right

    def batched_matmul(self, left: CupyArray, right: CupyArray) -> CupyArray:
        return left @ right

    def stream(self) -> int:
        return int(self.cupy.cuda.get_current_stream().ptr)

    def view(self, array: CupyArray) -> View:
        return array.data.ptr, tuple([s // array.itemsize for s in array.strides]), halves.name_of(array.dtype)

    def address(self, array: CupyArray) -> int:
        return int(array.data.ptr)

    share = address


def _words(array: Any) -> Any:
    return array.view("uint16") if array.dtype == halves.BFLOAT16 else array
