"""The checks on ``out=``."""

from __future__ import annotations

from typing import Any

import numpy as np

from cupy_rnnt._core import halves
from cupy_rnnt._core.interfaces import AnyArray, Device
from cupy_rnnt._cuda.device import CupyDevice

_READ_ONLY = "out is read-only or broadcast. Pass a writable array, or leave it out."


def adopt(device: Device[Any], out: object, logits: AnyArray) -> AnyArray:
    if not hasattr(out, "__dlpack__"):
        raise TypeError(f"out must be an array like logits; got {type(out).__name__}.")
    try:
        target = device.adopt("out", out)
    except BufferError as error:  # A read-only array cannot be offered to CuPy 13, which knows no such flag.
        raise ValueError(f"{_READ_ONLY} {error}") from None
    on_cpu, dtypes = isinstance(target, np.ndarray), [halves.name_of(array.dtype) for array in (logits, target)]
    if on_cpu and device.gpu is not None:
        raise ValueError(f"out is on the CPU, but the logits are on GPU {device.gpu}. Move it there.")
    if len(set(dtypes)) > 1:
        raise TypeError("out must have the type of logits, {}; got {}.".format(*dtypes))
    if target.shape != logits.shape:
        raise ValueError(f"out must have the shape of logits, {logits.shape}; got {target.shape}.")
    if isinstance(out, np.ndarray) and not out.dtype.isnative:
        raise TypeError(f"out has the byte order {out.dtype.str!r}; pass an array in the machine's own order.")
    if not target.size:
        return target
    repeats = any(n > 1 and abs(s) < target.itemsize for n, s in zip(target.shape, target.strides, strict=True))
    if repeats or ("out" in device.read_only if isinstance(device, CupyDevice) else not target.flags.writeable):
        hint = " Before DLPack 1.0 every array reaches NumPy read-only: pass a NumPy view, such as tensor.numpy()."
        raise ValueError(_READ_ONLY + (hint if on_cpu and not repeats and not isinstance(out, np.ndarray) else ""))
    written, read = _bytes_of(target), _bytes_of(logits)
    if (written, target.strides) != (read, logits.strides):
        meet = written.start < read.stop and read.start < written.stop
        if np.shares_memory(target, logits) if on_cpu else meet:
            raise ValueError("out overlaps logits without being the same array. Pass out=logits, or a separate array.")
    return target


def _bytes_of(array: AnyArray) -> range:
    """The addresses that an array spans. CuPy's own test of overlap fails on two imports of one buffer."""
    start = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    return range(start + sum(min(r, 0) for r in reaches), start + sum(max(r, 0) for r in reaches) + array.itemsize)
