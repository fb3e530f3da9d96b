"""NumPy arrays, as a ``Device``."""

from __future__ import annotations

import numpy as np

from cupy_rnnt._core import dlpack, halves
from cupy_rnnt._core.interfaces import HostArray
from cupy_rnnt._core.specs import Spec


class NumpyDevice:
    gpu: int | None = None
    half_matmul = False

    def adopt(self, name: str, array: object) -> HostArray:
        dlpack.check_same_gpu(name, dlpack.gpu_of(name, array), None)
        return dlpack.to_numpy(name, array)  # type: ignore[no-any-return]

    def spec(self, array: HostArray) -> Spec:
        return Spec(array.shape, halves.name_of(array.dtype))

    def empty(self, shape: tuple[int, ...], dtype: str) -> HostArray:
        return np.empty(shape, halves.dtype_of(dtype))

    def zeros(self, shape: tuple[int, ...], dtype: str) -> HostArray:
        return np.zeros(shape, halves.dtype_of(dtype))

    def cast(self, array: HostArray, dtype: str) -> HostArray:
        return halves.cast(array, dtype)  # type: ignore[no-any-return]

    def from_bytes(self, memory: HostArray, dtype: str) -> HostArray:
        return memory.view(halves.dtype_of(dtype))

    def set_to_minus_one(self, integers: HostArray) -> None:
        integers.fill(-1)

    def is_contiguous(self, array: HostArray) -> bool:
        return array.flags.c_contiguous and array.flags.aligned

    def contiguous(self, array: HostArray) -> HostArray:
        return array if self.is_contiguous(array) else array.copy(order="C")

    def assign(self, target: HostArray, source: HostArray) -> None:
        source = self.cast(source, halves.name_of(target.dtype))
        target.view(source.dtype)[...] = source  # The two may name bfloat16 differently.

    def to_host(self, array: HostArray) -> HostArray:
        return array

    to_device = to_host

    def matmul(self, left: HostArray, right: HostArray, out: HostArray, bias: HostArray | None = None) -> None:
        np.dot(left, right, out=out)
        if bias is not None:
            out += bias

    def add_matmul(self, left: HostArray, right: HostArray, total: HostArray) -> None:
        total += left @ right

    def batched_matmul(self, left: HostArray, right: HostArray) -> HostArray:
        return left @ right
