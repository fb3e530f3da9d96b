"""A GPU for TensorFlow, under CuPy's double. Import it before anything else runs TensorFlow, in a process of its own.

TensorFlow places work on its device XLA_CPU as on a GPU: inside a py_function there, only ``backing_device`` names it.
That device's memory cannot be exported, so the second logical CPU holds the GPU's, and only it has kernels.
"""

import os
from unittest import mock

os.environ["TF_XLA_FLAGS"] = "--tf_xla_enable_xla_devices"

import tensorflow as tf
import torch  # noqa: F401  It loads NVRTC, which CuPy would not find from the toolkits' environment.

from cupy_rnnt._core import dlpack
from cupy_rnnt.tensorflow import _devices
from support import cupy_double

GPU, MEMORY = (f"/job:localhost/replica:0/task:0/device:{name}" for name in ("XLA_CPU:0", "CPU:1"))
CUDA_NUMBER = 2  # Not TensorFlow's.

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
DOUBLE = cupy_double.install([(9, 0)] * 3)


def on_gpu():
    """Where TensorFlow would place the work by itself, if this were a GPU."""
    return tf.device(MEMORY if tf.executing_eagerly() else GPU)


def _to_dlpack(tensor, real=tf.experimental.dlpack.to_dlpack):
    capsule = real(tensor)
    if tensor.backing_device == MEMORY:
        DOUBLE.gpus.place(dlpack.address_of(capsule), tensor.shape.num_elements() * tensor.dtype.size, CUDA_NUMBER)
    return capsule


def _entered(device, real=_devices.entered):
    return real(MEMORY if device == GPU else device)


has_kernels = _devices.has_kernels
mock.patch.object(tf.experimental.dlpack, "to_dlpack", _to_dlpack).start()
mock.patch.multiple(_devices, entered=_entered, has_kernels=MEMORY.__eq__).start()
