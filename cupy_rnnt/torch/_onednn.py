"""The fused joiner's float32 matmuls by oneDNN, on the processors where PyTorch's own are slow.

PyTorch multiplies with MKL, which uses AVX-512 only on Intel's processors. On AMD's, oneDNN is twice as fast. But it
compiles and caches a kernel for every shape, about 0.4 MB each, and it makes a new array for every result. So it gets
tiles of a few small shapes. Each function returns how many cells it has done, and the caller multiplies the rest.
"""

from __future__ import annotations

import functools
from pathlib import Path

import torch
from torch import Tensor

from cupy_rnnt._core.joiner import ROW_MULTIPLE
from cupy_rnnt.torch import _private

_MOST_CELLS, _MOST_CLASSES = 512, 2048  # In a tile.
_SMALLEST_LAYER = 1 << 15  # With fewer weights, a call costs more than it saves.


@functools.cache
def is_faster() -> bool:
    """Return whether oneDNN beats MKL here. The processor's name decides, so that every run gives the same bits."""
    if not (_private.onednn_linear and torch.backends.mkl.is_available()):  # type: ignore[no-untyped-call]
        return False
    about = Path("/proc/cpuinfo")
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512" and about.exists() and b"AuthenticAMD" in about.read_bytes()
    )


def matmul(cells: Tensor, layer: Tensor, out: Tensor, bias: Tensor | None) -> int:
    """out = cells @ layer + bias, for the first cells."""
    done = _share(len(cells), layer)
    for rows in _tiles(done, _MOST_CELLS):
        for columns in _tiles(layer.shape[1], _MOST_CLASSES):
            out[rows, columns] = _product(cells[rows], layer[:, columns], None if bias is None else bias[columns])
    return done


def add_matmul(left: Tensor, cells: Tensor, total: Tensor) -> int:
    """total += left @ cells, summed over the first cells."""
    done = _share(len(cells), total)
    for rows in _tiles(done, _MOST_CELLS):
        for classes in _tiles(len(total), _MOST_CLASSES):
            total[classes].add_(_product(left[classes, rows], cells[rows], None))
    return done


def _share(cells: int, layer: Tensor) -> int:
    suits = layer.dtype == torch.float32 and layer.numel() >= _SMALLEST_LAYER and min(layer.shape) > 1
    return cells - cells % ROW_MULTIPLE if suits and torch.backends.mkldnn.enabled and is_faster() else 0


def _tiles(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    weight = right.T if right.is_contiguous() else right.T.contiguous()  # Either order will do, but with no gaps.
    product: Tensor = _private.onednn_linear(left.contiguous(), weight, bias, "none", [], "")
    return product
