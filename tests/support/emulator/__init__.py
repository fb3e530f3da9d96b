"""Runs unchanged CUDA kernels on the CPU, and is stricter about mistakes than a GPU is.

g++ builds each kernel against `cuda.h`. `scheduler.cpp` then runs one block at a time, with one fiber per
thread, in an order that a seed shuffles. A race shows only as a wrong value, so try several seeds.

Not modelled: races between blocks, streams, fused multiply-adds, the rounding of the device's
math functions and inline PTX. A write is seen at once by every thread, so a shuffle orders memory here as it need
not on a GPU: the emulator cannot show that a `__syncwarp` beside a shuffle is missing.

Needs Linux on x86-64, and g++ (12 or later for `_Float16`).
"""

from .build import BuildError, is_supported
from .kernel import Kernel, KernelFault
from .memory import forbid, guarded, sparse

__all__ = ["BuildError", "Kernel", "KernelFault", "forbid", "guarded", "is_supported", "sparse"]
