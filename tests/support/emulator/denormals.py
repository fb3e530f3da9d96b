"""CuPy compiles with -ftz=true, under which a float32 denormal is read and written as zero.

The processor's flags do that to float64 as well, which is stricter than a GPU.
"""

import contextlib
import ctypes
import functools

from . import build

_FLUSH_RESULTS, _FLUSH_OPERANDS = 0x8000, 0x40  # Bits of MXCSR, which belongs to the thread.
_SOURCE = """
extern "C" unsigned read_flags() { return __builtin_ia32_stmxcsr(); }
extern "C" void write_flags(unsigned flags) { __builtin_ia32_ldmxcsr(flags); }
"""


@functools.cache
def _library():
    return ctypes.CDLL(str(build.build_library(_SOURCE)))


@contextlib.contextmanager
def flushing_to_zero():
    before = _library().read_flags()
    _library().write_flags(before | _FLUSH_RESULTS | _FLUSH_OPERANDS)
    try:
        yield
    finally:
        _library().write_flags(before)
