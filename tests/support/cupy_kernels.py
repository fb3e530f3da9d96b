"""NumPy in place of cuBLAS and of those of CuPy's own kernels that `CupyDevice` uses. Neither can be emulated."""

import functools

import numpy as np

from cupy_rnnt._cuda.device import CupyDevice
from cupy_rnnt._numpy.device import NumpyDevice


def replace(cupy, gpus):
    """Each is queued on the current stream. Like a kernel, it holds addresses, and keeps no array alive."""
    host = NumpyDevice()

    def on_host(array):
        if not isinstance(array, cupy.ndarray):
            return array
        assert array.device.id == gpus.current.device, "CuPy refuses an array of another GPU"
        interface = {"data": (array.data.ptr or 1, False), "shape": array.shape, "strides": array.strides}
        interface |= {"typestr": f"|V{array.itemsize}", "version": 3}
        return np.asarray(type("Memory", (), {"__array_interface__": interface})).view(array.dtype)

    def queue(function, *arrays):
        work = np.errstate(all="ignore")(functools.partial(function, *map(on_host, arrays)))
        gpus.queue(cupy.cuda.get_current_stream().ptr, work)

    def copy(device, array, dtype):
        result = device.empty(array.shape, dtype)
        queue(host.assign, result, array)
        return result

    def cublas(function, *arrays):
        if cupy.cuda.get_current_stream().is_capturing():
            raise NotImplementedError("calling cuBLAS API during stream capture is currently unsupported")
        queue(function, *arrays)

    def batched_matmul(device, left, right):
        out = cupy.empty((*left.shape[:-1], right.shape[-1]), np.result_type(left.dtype, right.dtype))
        cublas(np.matmul, left, right, out)
        return out

    def to_device(device, array, real=CupyDevice.to_device):
        if array.ndim:
            return real(device, array)
        result = cupy.empty((), array.dtype)  # CuPy sends a scalar by its kernel `fill`.
        queue(host.assign, result, array.copy())
        return result

    CupyDevice.cast = lambda self, array, dtype: array if self.spec(array).dtype == dtype else copy(self, array, dtype)
    CupyDevice.contiguous = lambda self, x: x if self.is_contiguous(x) else copy(self, x, self.spec(x).dtype)
    CupyDevice.assign = lambda _, *arrays: queue(host.assign, *arrays)
    CupyDevice.matmul = lambda _, *arrays: cublas(host.matmul, *arrays)
    CupyDevice.add_matmul = lambda _, *arrays: cublas(host.add_matmul, *arrays)
    CupyDevice.batched_matmul, CupyDevice.to_device = batched_matmul, to_device
