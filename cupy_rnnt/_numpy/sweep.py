"""Stage 2: a transducer's recursion over its table of arcs, for sums and for best paths alike."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cupy_rnnt._numpy import running_sum
from cupy_rnnt._numpy.arcs import Trellis
from cupy_rnnt._numpy.lattice import Lattice
from cupy_rnnt._numpy.rows import Floats

# Below this many nodes per level, the number of NumPy calls costs more than the arithmetic in them.
NARROW_LEVEL = 512

Combine = Callable[[Floats], object]


class ArcSums:
    """The sums over the paths of a group of utterances, or with ``best`` their maxima, which the lattice keeps."""

    def __init__(self, lattice: Lattice, group: slice, with_beta: bool, best: bool, threads: int) -> None:
        trellis = Trellis(lattice, group, threads)
        self.trellis, self.real = trellis, lattice.real
        self.shape = trellis.batch, trellis.max_frames, trellis.width
        self.paths = sweep(trellis, None if best else lattice.real, with_beta)
        if best:
            lattice.keep_alpha(group, self.paths[0])

    def log_z(self) -> Floats:
        return self.trellis.at_end(self.paths[0])

    def emission_weights(self, log_z: Floats, b: slice, t: slice) -> Floats:
        """Return [emissions, b, t, W]: the probability that a path uses each emission; all 0 with no path."""
        (alpha, beta), graph = self.paths, self.trellis.graph
        before = np.subtract(alpha[b, t], np.where(log_z[b] > -np.inf, log_z[b], np.inf)[:, None, None], order="C")
        after = np.ascontiguousarray(beta[b, t.start : t.stop + graph.reach])
        weights = np.zeros((graph.emissions, *before.shape), self.real)
        for arc, _, scores in self.trellis.arcs:
            if not arc.terms:
                continue
            landing = after[:, arc.dt : arc.dt + before.shape[1], arc.du :]
            _, frames, width = landing.shape
            through = np.add(before[:, :frames, :width], scores[b, t][:, :frames, :width], order="C")
            through += landing
            posterior = probabilities(through, self.real)
            for index, ahead in arc.terms:
                weights[index, :, :frames, ahead : ahead + width] += posterior
        return weights


def sweep(trellis: Trellis, real: np.dtype[np.generic] | None, with_beta: bool) -> list[Floats]:
    """Return alpha and, if asked, beta, each [B, T + 1, W]. Paths are summed, or maximised if ``real`` is None."""
    # The choice ignores whether beta is wanted, so that the loss has the same bits either way.
    narrow = 2 * trellis.size < NARROW_LEVEL
    climb = running_sum.climb_of(trellis) if narrow and real == np.float32 else None
    if climb is not None:
        return running_sum.sweep(trellis, climb, 1 + with_beta)
    return _by_level(trellis, real if len(trellis.arcs) > 1 else None, 1 + with_beta, narrow)


def _by_level(trellis: Trellis, real: np.dtype[np.generic] | None, directions: int, narrow: bool) -> list[Floats]:
    """One step for each level, in which alpha moves forward and beta backward.

    A row of ``table`` holds one step's level of alpha, and then its level of beta.
    """
    layout, size, margin = trellis.layout, trellis.size, trellis.margin
    pitch = directions * size
    table = np.empty((margin + layout.levels + 1, pitch))
    table[: margin + 1] = -np.inf

    def shifted(source: Floats, earlier: int, along: int) -> Floats:
        """[levels, size] of a table with a margin, from some rows earlier and some places further along."""
        row = source.shape[1]
        start = (margin - earlier) * row + along
        return np.ndarray((layout.levels, size), np.float64, source, 8 * start, (8 * row, 8))

    # For each arc and direction: the values at its other end and its scores, both by step, and where their sum goes.
    terms = np.full((max(len(trellis.arcs), 2), pitch), -np.inf)
    sums = []
    for scored, term in zip(trellis.arcs, terms, strict=False):
        ahead, across = trellis.hop(scored.arc)
        sums.append((shifted(table, ahead, -across), shifted(scored.levels, ahead, -across), term[:size]))
        if directions == 2:
            sums.append((shifted(table, ahead, size + across), scored.levels[margin:][::-1], term[size:]))
        table[:, :across] = -np.inf  # Beta's slice strays into the next row, perhaps before that is written.

    add, combine, origins = np.add, combiner(terms, real, narrow), _origins(trellis, directions)
    for step, out in enumerate(table[margin:-1]):
        for values, score, term in sums:
            add(values[step], score[step], term)
        combine(out)
        if step in origins:
            out[origins[step]] = 0

    paths = [trellis.nodes(table, margin * pitch, pitch)]
    if directions == 2:  # Beta's level 0 was the last step.
        paths.append(trellis.nodes(table, (margin + layout.levels) * pitch - size, -pitch))
    return paths


def _origins(trellis: Trellis, directions: int) -> dict[int, list[int]]:
    """By step, the places in its row at which an utterance's alpha or beta starts."""
    layout = trellis.layout
    first_nodes = np.arange(trellis.batch) * layout.positions
    origins = {0: first_nodes.tolist()}
    if directions == 2:
        for end in (first_nodes + trellis.frame_counts * layout.t_stride + trellis.ends * layout.u_stride).tolist():
            level, place = divmod(end, trellis.size)
            origins.setdefault(layout.levels - 1 - level, []).append(trellis.size + place)
    return origins


def combiner(terms: Floats, real: np.dtype[np.generic] | None, narrow: bool) -> Combine:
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


def probabilities(logs: Floats, real: np.dtype[np.generic]) -> Floats:
    """The exponentials of posteriors' logs, which it may overwrite."""
    least = -86.0 if real == np.float32 else -707.0
    posterior = logs.astype(real, copy=False)
    # Rounding in a huge loss must not become a huge gradient, and exp is twice as slow where it underflows.
    np.exp(posterior.clip(least, 0, out=posterior), out=posterior)
    posterior -= np.exp(np.full(1, least, real))  # So that what is forbidden gets exactly 0.
    return posterior
