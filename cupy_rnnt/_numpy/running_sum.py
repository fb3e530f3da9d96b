"""Stage 2 for a small batch, where the cost is the number of calls: one step for each label, not for each level."""

from __future__ import annotations

import numpy as np

from cupy_rnnt._numpy.arcs import Trellis
from cupy_rnnt._numpy.rows import Floats

# Differences of running sums below this lose less than 1e-10.
_HIGHEST_CLIMB = 1e5


def climb_of(trellis: Trellis) -> Floats | None:
    """Return the running sum [W, B, T + 1] of each column's blank scores, if ``sweep`` can rely on it."""
    if [(arc.du, arc.du or arc.dt) for arc, _, _ in trellis.arcs] != [(0, 1), (1, 1)]:
        return None
    blanks = trellis.arcs[0].scores.transpose(2, 0, 1)
    allowed = blanks > -np.inf
    if np.count_nonzero(allowed) != trellis.frame_counts @ (trellis.ends + 1):
        return None
    climb = np.zeros((trellis.width, trellis.batch, trellis.max_frames + 1))
    np.copyto(climb[..., 1:], blanks, where=allowed)
    np.add.accumulate(climb, axis=2, out=climb)
    return climb if max(climb.max(), -climb.min()) < _HIGHEST_CLIMB else None


def sweep(trellis: Trellis, climb: Floats, directions: int) -> list[Floats]:
    """Return alpha and, with two directions, beta, each [B, T + 1, W].

    Measured against ``climb``, a blank scores 0, so a column is the running log-sum of the labels that enter it.
    Beta is the same on the reversed lattice.
    """
    arc, _, scores = trellis.arcs[1]
    width, batch, nodes = climb.shape
    frames, values = scores.shape[1], np.empty((width, directions, batch, nodes))
    leaving, entering = values[..., : nodes - arc.dt], values[..., arc.dt :]

    def write_gains() -> None:
        """Each node starts as the score of the label that enters it."""
        values.fill(-np.inf)
        for direction in (entering[1:, 0], entering[:0:-1, -1, :, ::-1])[:directions]:
            gains = direction[..., :frames]
            np.subtract(climb[:-1, :, :frames], climb[1:, :, arc.dt : arc.dt + frames], out=gains)
            gains += scores.transpose(2, 0, 1)[:-1]

    origins: dict[int, list[tuple[int, int, int]]] = {0: [(0, b, 0) for b in range(batch)]}
    if directions == 2:
        for b, (t, u) in enumerate(zip(trellis.frame_counts.tolist(), trellis.ends.tolist(), strict=True)):
            origins.setdefault(width - 1 - u, []).append((1, b, nodes - 1 - t))

    def run(times: np.ufunc, plus: np.ufunc, one: float) -> None:
        for u, column in enumerate(values):
            if u:
                times(leaving[u - 1], entering[u], entering[u])
            for origin in origins.get(u, ()):
                column[origin] = one
            plus.accumulate(column, 2, None, column)

    write_gains()
    try:  # Plain sums and products are several times faster, and as exact unless the processor objects.
        with np.errstate(over="raise", under="raise"):
            np.exp(values, out=values)
            run(np.multiply, np.add, 1.0)
        if not values.max() < np.inf:  # Older NumPy does not report an overflow in accumulate.
            raise FloatingPointError
        np.log(values, out=values)
    except FloatingPointError:
        write_gains()
        run(np.add, np.logaddexp, 0.0)
    paths = [values[:, 0], values[::-1, -1, :, ::-1]][:directions]
    paths[0] += climb
    if directions == 2:
        climb -= climb[trellis.ends, np.arange(batch), trellis.frame_counts][:, None]
        paths[1] -= climb
    return [path.transpose(1, 2, 0) for path in paths]
