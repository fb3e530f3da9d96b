"""Stage 2 for CTC, where a frame's emission belongs to the node that it enters, and not to an arc.

That lets the three arcs into a node be summed in two steps of two, and gives a posterior for each node from one
exponential. In a frame, a path is either in the blank after u labels, or in label u:

    done[u]     = blank[u] + label[u]                     u labels are complete
    entering[u] = label[u] + done[u - 1]                  or + blank[u - 1], if label u repeats label u - 1
    blank'[u]   = done[u] * the frame's blank
    label'[u]   = entering[u] * the frame's label u

Beta is the same from the other end. There, place u stands for label u + 1, and takes from place u + 1.
"""

from __future__ import annotations

import numpy as np

from cupy_rnnt._numpy import sweep
from cupy_rnnt._numpy.lattice import Lattice
from cupy_rnnt._numpy.rows import Floats, Indices

_ALPHA, _BETA = 0, 1


class CtcSums:
    """The sums over the paths of a group of utterances, trimmed to the longest.

    ``done`` and ``entering`` are [steps, directions, B, U + 1]. At each step, alpha moves forward and beta backward.
    """

    def __init__(self, lattice: Lattice, group: slice, with_beta: bool) -> None:
        self.real, self.with_beta = lattice.real, with_beta
        self.frame_counts, self.label_counts = lattice.frame_counts[group], lattice.label_counts[group]
        batch, frames, width = len(self.frame_counts), int(self.frame_counts.max()), int(self.label_counts.max()) + 1
        self.shape, self.labels = (batch, frames, width), lattice.columns[1:width, group, 0].T

        scores = lattice.scores[:width, group, :frames, 0].T
        self.blank_scores = scores[..., :1].copy()
        memory = np.empty(scores.size + 1)
        self.label_scores, self.next_label_scores = memory[:-1].reshape(scores.shape), memory[1:].reshape(scores.shape)
        self.label_scores[...] = scores
        self.label_scores[..., 0] = memory[-1] = -np.inf  # There is no label 0, so no path passes between utterances.

        self.done = np.empty((frames + 1, 1 + with_beta, batch, width))
        self.entering = np.empty((frames, 1 + with_beta, batch, width))
        self._sweep()

    def log_z(self) -> Floats:
        at_end: Floats = self.done[self.frame_counts, _ALPHA, np.arange(len(self.frame_counts)), self.label_counts]
        return at_end

    def _sweep(self) -> None:
        """A step's places lie end to end, alpha's and then beta's, so that it costs few calls."""
        (batch, frames, width), directions = self.shape, 1 + self.with_beta
        size = batch * width
        into_label, into_done = np.full((2, 2, directions * size), -np.inf)  # Each sum overwrites its two terms.
        (staying, arriving), (blank, label) = into_label, into_done
        narrow = 2 * size < sweep.NARROW_LEVEL  # Whether or not beta is wanted, so that the loss has the same bits.
        sum_entering, sum_done = (sweep.combiner(terms, self.real, narrow) for terms in (into_label, into_done))

        done, entering = (table.reshape(len(table), directions * size) for table in (self.done, self.entering))
        alpha_scores = self.label_scores.reshape(frames, size)
        beta_scores = self.next_label_scores.reshape(frames, size)[::-1]
        blank_scores = np.stack([self.blank_scores, self.blank_scores[::-1]][:directions], axis=1)
        blank_by_utterance, origins = blank.reshape(directions, batch, width), self._origins()
        repeats, blanks_between = self._repeats()

        for step in range(frames + 1):
            if step in origins:
                blank[origins[step]] = 0
            staying[...], only_blanks = label, blank[blanks_between]
            sum_done(done[step])
            if step == frames:
                break
            arriving[0] = arriving[-1] = -np.inf
            arriving[1:size] = done[step, : size - 1]
            arriving[size:-1] = done[step, size + 1 :]
            arriving[repeats] = only_blanks
            sum_entering(entering[step])
            np.add(self.done[step], blank_scores[step], blank_by_utterance)
            np.add(entering[step, :size], alpha_scores[step], label[:size])
            if self.with_beta:
                np.add(entering[step, size:], beta_scores[step], label[size:])

    def _origins(self) -> dict[int, list[int]]:
        """By step, the places at which an utterance's alpha or beta starts."""
        batch, frames, width = self.shape
        origins = {0: [b * width for b in range(batch)]}
        for b in range(batch if self.with_beta else 0):
            origins.setdefault(frames - self.frame_counts[b], []).append((batch + b) * width + self.label_counts[b])
        return origins

    def _repeats(self) -> tuple[Indices, Indices]:
        """The places that only a blank leads to, since a label repeats there, and the places of those blanks."""
        batch, _, width = self.shape
        b, first = np.nonzero((self.labels[:, :-1] == self.labels[:, 1:]) & (self.labels[:, 1:] >= 0))
        between = b * width + first + 1
        if not self.with_beta:
            return between + 1, between
        for_beta = batch * width + between
        return np.concatenate([between + 1, for_beta - 1]), np.concatenate([between, for_beta])

    def emission_weights(self, log_z: Floats, b: slice, t: slice) -> Floats:
        """Return [U + 1, b, t, 1]: the probability that a path emits the blank, or each label; all 0 with no path."""
        total = np.where(log_z[b] > -np.inf, log_z[b], np.inf)[:, None]
        done_after, entering_after = self.done[:-1, _BETA][::-1], self.entering[::-1, _BETA]

        in_blank = self.done[:-1][t, _ALPHA, b] + (self.blank_scores[t, b] - total)
        in_blank += done_after[t, b]
        in_label = self.entering[t, _ALPHA, b, 1:] - total
        in_label += self.label_scores[t, b, 1:]
        in_label += entering_after[t, b, :-1]

        weights = np.empty(in_blank.shape[::-1], self.real)
        weights[0] = sweep.probabilities(in_blank, self.real).sum(axis=2).T
        weights[1:] = sweep.probabilities(in_label, self.real).T
        return weights[..., None]


def by_class(weights: Floats, columns: Indices) -> Indices:
    """Move each of the weights [K, b, t, 1] onto the first of the emissions [K, b] that has its class.

    Return the classes as [K, b, 1, 1], with -1 for the others.
    """
    # Each class's first emission takes the weights of its second, then of its third, and so on.
    earlier = np.tril((columns.T[:, :, None] == columns.T[:, None, :]) & (columns.T[:, :, None] >= 0), -1)
    ranks, firsts = earlier.sum(axis=2), earlier.argmax(axis=2)
    for rank in range(1, ranks.max() + 1):
        b, k = np.nonzero(ranks == rank)
        weights[firsts[b, k], b] += weights[k, b]
        weights[k, b] = 0
    return np.where(ranks.T == 0, columns, -1)[..., None, None]
