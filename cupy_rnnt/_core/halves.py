"""16-bit floats by integer arithmetic, which NumPy and CuPy both vectorize."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Stands for bfloat16 inside the package, so that only a caller who wants such arrays needs ml_dtypes.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])

_FLOAT16_OVERFLOW = 65520.0  # The least value that rounds to infinity.


def from_bfloat16(array: Any) -> Any:
    bits = array.view("uint16").astype("uint32")
    bits <<= 16
    return bits.view("float32")


def to_bfloat16(array: Any) -> Any:
    """Round float32 to the nearest bfloat16, ties to even."""
    bits = array.view("uint32")
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    narrow = rounded.astype("uint16")
    narrow[array != array] = 0x7FC0  # Rounding could carry a NaN's payload into its sign.
    return narrow.view(BFLOAT16)


def to_float16(array: NDArray[np.float32]) -> NDArray[np.float16]:
    """Equal to ``astype(float16)``, which is 50 times slower on values as small as gradients are."""
    size = np.abs(array)
    if not size.max(initial=0) < _FLOAT16_OVERFLOW:
        return array.astype(np.float16)
    # Adding 2^13 times a value's leading power of two leaves its rounded mantissa in the low bits. The addend's own
    # low bits hold the float16 exponent. Subnormals count as 2^-14, whose float32 exponent is 113.
    addend = size.view(np.int32) >> 23
    addend.clip(np.int32(113), np.int32(255), out=addend)  # Three times as fast as maximum with a scalar.
    addend *= (1 << 23) + (1 << 10)
    addend += (13 << 23) - (113 << 10)
    size += addend.view(np.float32)
    bits: NDArray[np.int32] = np.right_shift(array.view(np.int32), 16, out=addend)
    bits &= 0x8000
    bits |= size.view(np.int32)
    return bits.astype(np.uint16).view(np.float16)


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def dtype_of(name: str) -> np.dtype[Any]:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def cast(array: Any, dtype: str) -> Any:
    """``astype`` for NumPy and CuPy, which knows bfloat16."""
    if name_of(array.dtype) == dtype:
        return array
    if name_of(array.dtype) == "bfloat16":
        array = from_bfloat16(array)
    return to_bfloat16(array.astype("float32")) if dtype == "bfloat16" else array.astype(dtype, copy=False)
