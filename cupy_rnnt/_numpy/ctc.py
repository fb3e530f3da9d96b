"""What is CTC's own: which of a frame's emissions each arc scores, and the sum of their weights by class."""

from __future__ import annotations

import numpy as np

from cupy_rnnt._numpy.lattice import Lattice
from cupy_rnnt._numpy.rows import Floats, Indices


def emissions(columns: Indices, step: int) -> Indices:
    """Return [B, 2U + 1]: which of the emissions [U + 1, B] a step from each node scores, or -1. See graph.py."""
    count, batch = columns.shape
    emitted = np.tile(np.arange(2 * count - 1) // 2 + 1, (batch, 1))
    b, u = np.nonzero((columns[1:-1] == columns[2:]).T)  # The labels that the next one repeats.
    emitted[:, -1] = -1
    if step == 0:
        emitted[:, 0::2] = 0
    elif step == 1:
        emitted[b, 2 * u + 1] = 0
    else:
        emitted[:, 1::2] = emitted[b, 2 * u] = -1
    return emitted


class FrameScores:
    """The emissions of a group of utterances, side by side in each frame, from which the arcs take their scores."""

    def __init__(self, lattice: Lattice, group: slice, frames: int, width: int) -> None:
        self.columns = lattice.columns[: width // 2 + 1, group, 0]
        self.scores = np.empty((frames, group.stop - group.start, len(lattice.scores) + 1))
        self.scores[..., :-1] = lattice.scores[:, group, :frames, 0].T
        self.scores[..., -1] = -np.inf  # For a step that is forbidden.

    def of_step(self, step: int, out: Floats) -> None:
        """Write [T, B * W]: the score of a step of this many nodes, from each node."""
        frames, batch, count = self.scores.shape
        places = emissions(self.columns, step) % count + count * np.arange(batch)[:, None]
        self.scores.reshape(frames, -1).take(places.reshape(-1), 1, out, "clip")


def by_class(weights: Floats, columns: Indices) -> tuple[Floats, Indices]:
    """Sum CTC's weights [3, b, t, nodes] onto the first of the emissions [K, b] that has their class.

    Return them as [K, b, t, 1], and the classes with -1 for the others.
    """
    count, batch = columns.shape
    stay, step, skip = weights
    used = np.empty((batch, count, weights.shape[2]), weights.dtype)
    used[:, 0] = stay[..., 0::2].sum(axis=2)
    b, node = np.nonzero(emissions(columns, 1) == 0)  # Between two equal labels, this step is a blank.
    np.add.at(used[:, 0], b, step[b, :, node])
    step[b, :, node] = 0
    used[:, 1:] = (stay[..., 1::2] + step[..., :-1:2] + step[..., 1::2] + skip[..., :-1:2]).swapaxes(1, 2)
    # Each class's first emission takes the weights of its second, then of its third, and so on.
    earlier = np.tril((columns.T[:, :, None] == columns.T[:, None, :]) & (columns.T[:, :, None] >= 0), -1)
    ranks, firsts = earlier.sum(axis=2), earlier.argmax(axis=2)
    for rank in range(1, ranks.max() + 1):
        b, k = np.nonzero(ranks == rank)
        used[b, firsts[b, k]] += used[b, k]
        used[b, k] = 0
    return used.swapaxes(0, 1)[..., None], np.where(ranks.T == 0, columns, -1)[..., None, None]
