"""Stage 2: the recursion over a table of arcs, for sums and for best paths alike."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cupy_rnnt._numpy.arcs import Trellis
from cupy_rnnt._numpy.rows import Floats, Indices

# Below this many nodes per level, the number of NumPy calls costs more than the arithmetic in them.
_NARROW_LEVEL = 512
# Differences of running sums below this lose less than 1e-10.
_HIGHEST_CLIMB = 1e5

Combine = Callable[[Floats], object]


def sweep(trellis: Trellis, real: np.dtype[np.generic] | None, with_beta: bool) -> list[Floats]:
    """Return alpha and, if asked, beta, each [B, T + 1, W]. Paths are summed, or maximised if ``real`` is None."""
    # The choice ignores whether beta is wanted, so that the loss has the same bits either way.
    narrow = 2 * trellis.size < _NARROW_LEVEL
    climb = _climb(trellis) if narrow and real == np.float32 else None
    if climb is not None:
        return _by_column(trellis, climb, 1 + with_beta)
    return _by_level(trellis, real if len(trellis.arcs) > 1 else None, 1 + with_beta, narrow)


def _by_level(trellis: Trellis, real: np.dtype[np.generic] | None, directions: int, narrow: bool) -> list[Floats]:
    """One step for each level, in which alpha moves forward and beta backward."""
    (levels, positions, t_stride, u_stride), size, margin = trellis.layout, trellis.size, trellis.margin

    def shifted(table: Floats, ahead: int, offset: int) -> Floats:
        """[levels, size] of a table with a margin, ``ahead`` levels earlier and ``offset`` places along."""
        pitch = table.shape[1]
        return np.ndarray((levels, size), np.float64, table, 8 * ((margin - ahead) * pitch + offset), (8 * pitch, 8))

    pitch = directions * size
    table = np.empty((margin + levels + 1, pitch))  # Each step's alpha, and then its beta.
    table[: margin + 1] = -np.inf
    terms = np.full((max(len(trellis.arcs), 2), pitch), -np.inf)
    sums = []
    for scored, term in zip(trellis.arcs, terms, strict=False):
        ahead, across = trellis.hop(scored.arc)
        sums.append((shifted(table, ahead, -across), shifted(scored.levels, ahead, -across), term[:size]))
        if directions == 2:
            sums.append((shifted(table, ahead, size + across), scored.levels[margin:][::-1], term[size:]))
        table[:, :across] = -np.inf  # Beta's slice strays into the next row, perhaps before that is written.

    lanes = np.arange(trellis.batch) * positions
    origins = {0: lanes.tolist()}  # By step.
    if directions == 2:
        for end in (lanes + trellis.frame_counts * t_stride + trellis.ends * u_stride).tolist():
            origins.setdefault(levels - 1 - end // size, []).append(size + end % size)

    add, combine = np.add, _combiner(terms, real, narrow)
    for step, out in enumerate(table[margin:-1]):
        for values, score, term in sums:
            add(values[step], score[step], term)
        combine(out)
        if step in origins:
            out[origins[step]] = 0
    alpha = trellis.nodes(table, margin * pitch, pitch)
    return [alpha, trellis.nodes(table, (margin + levels) * pitch - size, -pitch)] if directions == 2 else [alpha]


def _climb(trellis: Trellis) -> Floats | None:
    """Return the running sum [W, B, T + 1] of each column's blank scores, if ``_by_column`` can rely on it."""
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


def _by_column(trellis: Trellis, climb: Floats, directions: int) -> list[Floats]:
    """One step for each label, rather than for each level: in a small batch, the cost is the number of calls.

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


def _combiner(terms: Floats, real: np.dtype[np.generic] | None, narrow: bool) -> Combine:
    """Return a function that writes the log-sum, or the maximum, of the rows of ``terms``."""
    first, second, *others = terms
    if real is None:
        return lambda out: np.maximum.reduce(terms, out=out)
    if not others and (narrow or real == np.float64):
        return lambda out: np.logaddexp(first, second, out)

    # Sums stay in float64, but the gaps below the maximum are small, and float32 has vectorized exp and log.
    # A floor on the gaps replaces the NaN of -inf - -inf, and keeps exp off its slow path for underflow.
    rest = terms[1:]
    gaps, floor = np.empty(rest.shape, real), np.full(rest.shape, -60, real)
    total, *further = gaps
    spare, ones = np.empty_like(first), np.ones_like(total)

    def combine(out: Floats) -> None:
        top, free = spare, first
        np.maximum(first, second, out=top)
        np.minimum(first, second, out=second)
        for term in others:  # The largest term moves out, and needs no exp.
            np.maximum(top, term, out=free)
            np.minimum(top, term, out=term)
            top, free = free, top
        np.subtract(rest, top, rest)
        gaps[...] = rest
        np.fmax(gaps, floor, gaps)
        np.exp(gaps, gaps)
        for share in further:
            np.add(total, share, total)
        np.add(total, ones, total)
        np.log(total, total)
        free[...] = total
        np.add(top, free, out)

    return combine


def backtrace(
    trellis: Trellis, alpha: Floats, tolerance: float, labels: Indices, frames: Indices, durations: Indices
) -> None:
    """Write each label's first frame and duration on the best path, walking back by the first arc that ties.

    ``labels`` [arcs, B, W] says which label an arc from each node emits, or -1.
    """
    b = np.flatnonzero((trellis.at_end(alpha) > -np.inf) & (trellis.ends > 0))
    t, u = trellis.frame_counts[b], trellis.ends[b]
    steps = np.array([(scored.arc.dt, scored.arc.du) for scored in trellis.arcs], np.intp).reshape(-1, 2, 1)
    dt, du = steps[:, 0], steps[:, 1]
    while len(b):
        exists = (t >= dt) & (u >= du) & (t - dt < trellis.max_frames)
        from_t, from_u = (t - dt) * exists, (u - du) * exists
        paths = alpha[b, from_t, from_u]
        paths += [scored.scores[b, from_t[k], from_u[k]] for k, scored in enumerate(trellis.arcs)]
        choice = (exists & (paths >= alpha[b, t, u] - tolerance)).argmax(axis=0)
        t, u = t - dt[choice, 0], u - du[choice, 0]
        label = labels[choice, b, u]
        emits = label >= 0
        place = b[emits], label[emits]
        frames[place], durations[place] = t[emits], durations[place].clip(0) + dt[choice[emits], 0]
        going = (u > 0) & (t >= 0)
        b, t, u = b[going], t[going], u[going]
