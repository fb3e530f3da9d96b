"""The dropout mask that ``_core/joiner.py`` describes. joiner.cuh makes the same one."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from cupy_rnnt._core.joiner import HASH_START, Joiner
from cupy_rnnt._numpy.rows import Floats, Indices

Words = NDArray[np.uint32]


def keys_of(joiner: Joiner[Floats], b: Indices | int, t: Indices, u: Indices) -> Words:
    """The keys of the cells that these indices broadcast to."""
    keys = np.full(1, HASH_START, np.uint32)
    for part in (joiner.seed & 0xFFFFFFFF, joiner.seed >> 32, b + joiner.first_utterance, t, u):
        keys = _mix(keys + np.asarray(part).astype(np.uint32))
    return keys


def multipliers_of(units: Indices) -> Words:
    """The odd multipliers of these hidden units."""
    return _mix(units.astype(np.uint32) + np.uint32(HASH_START)) | np.uint32(1)


class Mask:
    """For some hidden units. It reuses its buffers, so it belongs to one thread."""

    def __init__(self, joiner: Joiner[Floats], units: Indices, most_cells: int) -> None:
        self.multipliers = multipliers_of(units // 2 if joiner.copy_dropout else units)
        cutoffs = np.array(joiner.cutoffs, np.uint32)
        self.cutoffs = cutoffs[units % 2] if joiner.copy_dropout else cutoffs[0]
        self.products = np.empty((most_cells, len(units)), np.uint32)
        self.kept = np.empty(self.products.shape, bool)

    def drop(self, keys: Words, values: Floats) -> None:
        """Multiply ``values`` [cells, units] by 0 or 1."""
        products, kept = self.products[: len(keys)], self.kept[: len(keys)]
        np.multiply(keys[:, None], self.multipliers, out=products)
        np.greater_equal(products, self.cutoffs, out=kept)
        factors = products.view(np.float32)  # Converting first is faster than multiplying by booleans.
        np.copyto(factors, kept)
        values *= factors


def _mix(words: Words) -> Words:
    """MurmurHash3's finaliser, in place."""
    words ^= words >> 16
    words *= np.uint32(0x85EBCA6B)
    words ^= words >> 13
    words *= np.uint32(0xC2B2AE35)
    words ^= words >> 16
    return words
