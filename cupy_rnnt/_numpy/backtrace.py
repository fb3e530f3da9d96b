"""The walk back through a Viterbi alpha, for all of a batch's utterances at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from cupy_rnnt._core.graph import GAP, LABEL
from cupy_rnnt._core.paths import tie_tolerance
from cupy_rnnt._numpy.lattice import Lattice
from cupy_rnnt._numpy.rows import Floats, Indices


class _Steps(NamedTuple):
    """One arc of each of some utterances' paths, from the node (t, u)."""

    b: Indices
    t: Indices
    u: Indices
    dt: Indices
    du: Indices
    score: Floats


def backtrace(lattice: Lattice, results: Mapping[str, Floats]) -> None:
    """Write the results of ``path_results`` or ``piece_results``, from the lattice's alpha."""
    if (alpha := lattice.alpha) is None:  # The batch is empty.
        return
    best = alpha[np.arange(len(alpha)), lattice.frame_counts, lattice.label_counts]
    found = start_results(lattice, best, results)
    if "entries" in results:
        results["entries"][...] = -1
        results["label_arcs"][...] = results["blank_arcs"][...] = 0
    if not (steps := list(_walk(lattice, alpha, found, to_origin="entries" in results))):
        return
    b, t, u, dt, du, score = map(np.concatenate, zip(*steps, strict=True))
    label = b[du > 0], u[du > 0]
    results["frames"][label], results["durations"][label] = t[du > 0], dt[du > 0]
    results["label_scores"][label] = lattice.scores[LABEL, b, t, u][du > 0]
    if "entries" in results:
        results["entries"][b, t] = lattice.problem.width
        np.minimum.at(results["entries"], (b, t), u)
        results["label_arcs"][label] = score[du > 0]
        results["blank_arcs"][b[du == 0], t[du == 0]] = score[du == 0]


def start_results(lattice: Lattice, best: Floats, results: Mapping[str, Floats]) -> Indices:
    """Write the scores, and for each label what stands if its utterance has no path. Return those that have one."""
    scores, label_scores = results["scores"], results["label_scores"]
    scores[...] = lattice.reported(best)
    results["frames"][...] = results["durations"][...] = -1
    live = np.arange(label_scores.shape[1]) < lattice.label_counts[:, None]
    label_scores[...] = np.where(live, scores[:, None], 0)
    return np.flatnonzero((scores > -np.inf) & (best < np.inf))


def _walk(lattice: Lattice, alpha: Floats, b: Indices, to_origin: bool) -> Iterator[_Steps]:
    """At each node, take the first arc that ties for the best. Stop at the first label, or go on to the origin."""
    arcs, tolerance = _Arcs(lattice), tie_tolerance(lattice.problem.real)
    t, u = lattice.frame_counts[b], lattice.label_counts[b]
    while (going := (u > 0) | (to_origin & (t > 0))).any():
        b, t, u = b[going], t[going], u[going]
        exist = arcs.can_enter(b, t, u)
        from_t, from_u = (t - arcs.dt) * exist, (u - arcs.du) * exist
        scores = arcs.scores(b, from_t, from_u)
        paths = np.where(exist, alpha[b, from_t, from_u] + scores, -np.inf)
        choice = (paths >= paths.max(axis=0) - tolerance).argmax(axis=0)
        chosen = choice, np.arange(len(b))
        t, u = from_t[chosen], from_u[chosen]
        yield _Steps(b, t, u, arcs.dt[choice, 0], arcs.du[choice, 0], scores[chosen])


class _Arcs:
    """A lattice's table of arcs as columns [arcs, 1], to be looked at from a row of nodes."""

    def __init__(self, lattice: Lattice) -> None:
        self.lattice, arcs = lattice, lattice.arcs
        self.dt, self.du = np.array([[arc.dt] for arc in arcs]), np.array([[arc.du] for arc in arcs])
        self.may_end = np.array([[arc.dt > 0 and (arc.may_end or lattice.problem.open_end)] for arc in arcs])
        self.is_gap = np.array([[arc == GAP] for arc in arcs])
        # [terms, arcs, 1]: every arc is given as many terms as any has, of which only its own count.
        shape = max(len(arc.terms) for arc in arcs), len(arcs), 1
        self.emissions, self.aheads, self.counts = np.zeros(shape, int), np.zeros(shape, int), np.zeros(shape, bool)
        for k, arc in enumerate(arcs):
            for i, (emission, ahead) in enumerate(arc.terms):
                self.emissions[i, k], self.aheads[i, k], self.counts[i, k] = emission, ahead, True

    def can_enter(self, b: Indices, t: Indices, u: Indices) -> Floats:
        exist: Floats = (t >= self.dt) & (u >= self.du) & (self.may_end | (t < self.lattice.frame_counts[b]))
        return exist

    def scores(self, b: Indices, t: Indices, u: Indices) -> Floats:
        """Each arc's score from its own source (t, u)."""
        lattice = self.lattice
        terms = lattice.scores[self.emissions, b, t, np.minimum(u + self.aheads, lattice.problem.max_labels)]
        scores: Floats = terms.sum(axis=0, where=self.counts)
        if (bonus := lattice.bonus(b, t, self.du > 0)) is not None:
            scores += bonus
        return scores if lattice.gaps is None else np.where(self.is_gap, lattice.gap_scores(b, t, u), scores)
