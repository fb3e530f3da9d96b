"""Arrays that make a kernel's stray accesses fault, and its missing writes show."""

import contextlib
import ctypes
import math
import mmap
import os

import numpy as np

_ALIGNMENT = 16
_POISON = 0xFF  # NaN in every float type, and -1 in every integer type
_PROT_NONE = 0
_MAP_NORESERVE = 0x4000  # Linux's value: the mmap module lacks it before Python 3.13


class _Mapping(mmap.mmap):
    """Pages that belong to one array, so that changing their protection harms nothing else."""


def guarded(shape, dtype, *, side: str = "end", offset: int | None = None) -> np.ndarray:
    """An array of 0xff bytes that lies against an inaccessible page at its `side`, "end" or "start".

    Its address is `offset` (by default 0) modulo 16. That can leave up to 15 poisoned bytes before the guard,
    in which a stray access does not fault.
    """
    if side not in ("start", "end"):
        raise ValueError(f'side must be "start" or "end", not {side!r}')
    offset = offset or 0
    if not 0 <= offset < _ALIGNMENT:
        raise ValueError(f"offset must be between 0 and {_ALIGNMENT - 1}, not {offset}")
    size = _size_in_bytes(shape, dtype)
    mapping, usable = _map_between_guards(size + offset)
    usable.fill(_POISON)
    start = offset
    if side == "end":
        start += (usable.size - size - offset) // _ALIGNMENT * _ALIGNMENT
    return np.ndarray(shape, dtype, mapping, mmap.PAGESIZE + start)


def sparse(shape, dtype) -> np.ndarray:
    """An array of zeros of any size, of which only the pages that are written take up memory."""
    mapping, _ = _map_between_guards(_size_in_bytes(shape, dtype))
    return np.ndarray(shape, dtype, mapping, mmap.PAGESIZE)


@contextlib.contextmanager
def forbid(array_slice: np.ndarray):
    """Makes the whole pages inside a contiguous slice of a `guarded` or `sparse` array inaccessible.

    Yields how many bytes that is, which is 0 for a slice too short to hold a page. Only a kernel may touch
    them meanwhile: if NumPy does, even to print the array, the process crashes.
    """
    owner = array_slice
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, _Mapping) or not array_slice.flags.c_contiguous:
        raise ValueError("forbid() takes a contiguous slice of an array from guarded() or sparse()")
    start = _round_up_to_page(array_slice.ctypes.data)
    end = (array_slice.ctypes.data + array_slice.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    size = max(end - start, 0)
    _protect(start, size, _PROT_NONE)
    try:
        yield size
    finally:
        _protect(start, size, mmap.PROT_READ | mmap.PROT_WRITE)


def _size_in_bytes(shape, dtype) -> int:
    return math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize


def _round_up_to_page(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def _map_between_guards(size: int) -> tuple[_Mapping, np.ndarray]:
    """Returns a mapping whose first and last pages are inaccessible, and the bytes between those."""
    page = mmap.PAGESIZE
    mapping = _Mapping(-1, _round_up_to_page(size) + 2 * page, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    everything = np.frombuffer(mapping, np.uint8)
    _protect(everything.ctypes.data, page, _PROT_NONE)
    _protect(everything.ctypes.data + everything.size - page, page, _PROT_NONE)
    return mapping, everything[page:-page]


def _protect(address: int, size: int, protection: int) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), protection) != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"mprotect: {os.strerror(code)}")
