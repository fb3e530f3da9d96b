"""Reading and writing chosen rows of an array of any strides and float type, without copying the whole."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cupy_rnnt._core import halves
from cupy_rnnt._core.specs import sum_type

Floats = NDArray[Any]
Indices = NDArray[np.intp]


class Rows:
    """An array seen as a matrix whose columns are its last axis. Row numbers are always ascending."""

    def __init__(self, array: Floats) -> None:
        self.dtype = halves.name_of(array.dtype)
        self.real = np.dtype(sum_type(self.dtype))
        self.half = array.itemsize == 2
        self.columns = array.shape[-1]
        self.dense = array.flags.c_contiguous
        if self.half:
            array = array.view(np.uint16)
        self.array = array.reshape(-1, self.columns) if self.dense else array

    def _index(self, rows: Indices) -> Any:
        if not self.dense:
            return np.unravel_index(rows, self.array.shape[:-1])
        first, last = rows[0], rows[-1]
        return slice(first, last + 1) if last - first == len(rows) - 1 else rows

    def read(self, rows: Indices) -> Floats:
        """The rows as they are stored, which may be a view."""
        index = self._index(rows)
        return self.array.take(index, axis=0) if index is rows else self.array[index]

    def pick(self, rows: Indices, columns: Indices) -> Floats:
        """The widened elements [rows[i], columns[k, i]]."""
        if self.dense:
            return self.widen(self.array.reshape(-1).take(rows * self.columns + columns))
        return self.widen(self.array[(*self._index(rows), columns)])

    def widen(self, stored: Floats) -> Floats:
        return _values(self.dtype).take(stored, mode="wrap") if self.half else stored

    def exp(self, stored: Floats, out: Floats) -> None:
        if self.half:
            _exponentials(self.dtype).take(stored, out=out, mode="wrap")
        else:
            np.exp(stored, out=out)

    def write(self, rows: Indices, values: Floats) -> None:
        if self.half:
            narrow = halves.to_float16 if self.dtype == "float16" else halves.to_bfloat16
            values = narrow(values).view(np.uint16)
        index = self._index(rows)
        if index is rows:
            as_items(self.array).put(rows, as_items(values))
        else:
            self.array[index] = values

    def clear(self, rows: Indices) -> None:
        self.array[self._index(rows)] = 0


def as_items(matrix: Floats) -> Floats:
    """Each row of a contiguous matrix as one opaque item, which NumPy scatters several times faster."""
    return matrix.view(f"V{matrix.shape[1] * matrix.itemsize}")[:, 0]


@functools.cache
def _values(dtype: str) -> Floats:
    """Every 16-bit pattern as a float32: a look-up is faster than NumPy's conversion."""
    bits = np.arange(1 << 16, dtype=np.uint16)
    return bits.view(np.float16).astype(np.float32) if dtype == "float16" else halves.from_bfloat16(bits)


@functools.cache
def _exponentials(dtype: str) -> Floats:
    return np.exp(_values(dtype))
