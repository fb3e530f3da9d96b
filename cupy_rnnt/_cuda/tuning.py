"""Launch parameters, as one value that the benchmark's ``--tune`` varies."""

from __future__ import annotations

from typing import NamedTuple

from cupy_rnnt._core.specs import ceil_div, round_up
from cupy_rnnt._cuda.kernels import BLOCK, SWEEP_THREADS


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


class Tuning(NamedTuple):
    score_lane_bytes: int = 128  # A row gets the fewest threads that leave each at most this much of it.
    score_fewest_lanes: int = 2
    score_tile_bytes: int = 128 << 10  # Logits per block.
    gradient_tile_bytes: int = 32 << 10
    sweep_threads: int = SWEEP_THREADS
    ring_bytes: int = 48 << 10  # The most shared memory that every GPU gives without being asked.
    lattice_bytes: int = 768 << 20  # A fused loss whose lattice is larger takes its utterances in groups.

    def score_shape(self, row_bytes: int) -> tuple[int, int]:
        """Return the rows per block and the threads per row."""
        lanes = min(32, max(_power_of_two(ceil_div(row_bytes, self.score_lane_bytes)), self.score_fewest_lanes))
        at_once = BLOCK // lanes
        return min(BLOCK, at_once * max(1, self.score_tile_bytes // (at_once * row_bytes))), lanes

    def gradient_tile(self, row_bytes: int) -> int:
        return min(BLOCK, max(1, self.gradient_tile_bytes // row_bytes))

    def sweep_shape(self, positions: int, reach: int) -> tuple[int, int]:
        """Return the threads per block, and the levels to keep in shared memory: 0 if they do not fit."""
        levels = _power_of_two(reach + 1)
        threads = min(round_up(positions, 32), self.sweep_threads)
        return threads, levels if positions <= threads and 8 * levels * positions <= self.ring_bytes else 0


CURRENT = Tuning()  # Read at every call, and part of a plan's key.
CANDIDATES = {
    "score_lane_bytes": (32, 64, 128, 256, 512),
    "score_fewest_lanes": (1, 2, 4, 8),
    "score_tile_bytes": (16 << 10, 32 << 10, 64 << 10, 128 << 10, 256 << 10),
    "gradient_tile_bytes": (8 << 10, 16 << 10, 32 << 10, 64 << 10, 128 << 10),
    "sweep_threads": (128, 256, 512),
}
