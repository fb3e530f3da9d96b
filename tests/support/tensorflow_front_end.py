"""The front ends ``tensorflow`` and ``tensorflow-emulator``. Importing this imports TensorFlow."""

import contextlib
from unittest import mock

import tensorflow as tf

import cupy_rnnt.tensorflow
from cupy_rnnt._cuda.backend import CudaBackend
from cupy_rnnt.tensorflow import _devices
from support.front_ends import FLOATS, ArrayFrontEnd, EmulatedDriver, GuardedArrays, NotOffered, emulated_launch

# Two devices for the strategies. It cannot be changed once TensorFlow has run anything.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
tf.config.experimental.enable_tensor_float_32_execution(False)  # On a GPU, the models here would round their logits.


class EmulatedHost(_devices.Host):
    """The CUDA backend on tensors' own memory. Results are poisoned and guarded, and then copied."""

    def __init__(self):
        self.backend = CudaBackend(GuardedArrays(), EmulatedDriver(emulated_launch))

    def allocate(self, spec):
        array = self.backend.device.empty(*spec)
        return _devices.Result(array, lambda: tf.constant(array.view(tf.as_dtype(spec.dtype).as_numpy_dtype).copy()))


class _Module:
    def __getattr__(self, name):
        if name in cupy_rnnt.__all__ and name not in cupy_rnnt.tensorflow.__all__:
            raise NotOffered(name)
        return getattr(cupy_rnnt.tensorflow, name)


class TensorFlowFrontEnd(ArrayFrontEnd):
    """The ``_and_grad`` forms go through a tape. Tensors have no strides, so ``put`` copies."""

    module = _Module()
    is_array = False

    def active(self):
        return mock.patch.object(_devices, "Host", EmulatedHost) if self.is_emulated else contextlib.nullcontext()

    def put(self, array):
        return tf.constant(array.copy())

    def get(self, tensor):
        return tensor.numpy()[...]

    def _call(self, name, args, kwargs):
        if not name.endswith("_and_grad"):
            return super()._call(name, args, kwargs)
        name = name.removesuffix("_and_grad")
        count = FLOATS.get(name, 1)
        leaves = [a for a in args[:count] if tf.is_tensor(a) and a.dtype.is_floating]
        upstream = kwargs.pop("grad_output", None)
        with tf.GradientTape() as tape:
            tape.watch(leaves)
            loss = getattr(self.module, name)(*args, **kwargs)
        upstream = tf.cast(tf.convert_to_tensor(1 if upstream is None else upstream, dtype_hint=loss.dtype), loss.dtype)
        grads = tape.gradient(loss, leaves, tf.broadcast_to(upstream, loss.shape))
        return loss, grads[0] if count == 1 else (*grads, None)[:count]
