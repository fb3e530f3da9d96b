"""The additive joiner's emissions and their gradient, in float64, with one matmul for all the softmax sums."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cupy_rnnt._core.graph import LABEL
from cupy_rnnt._core.interfaces import Device
from cupy_rnnt._core.joiner import Joiner
from cupy_rnnt._core.records import SAFE_SUM
from cupy_rnnt._core.specs import sum_type
from cupy_rnnt._numpy import joiner, pool
from cupy_rnnt._numpy.lattice import Lattice
from cupy_rnnt._numpy.rows import Floats, Indices

_LOWEST = np.finfo(np.float64).min  # Peaks stay finite, because -inf - -inf is NaN.


class _Softmax:
    """Every cell's softmax over some ``classes``, of which the ``fixed`` ones are the cell's ``emissions``."""

    def __init__(
        self, device: Device[Floats], lattice: Lattice, sides: Joiner[Floats], classes: slice, fixed: slice, first: int
    ) -> None:
        self.classes, self.fixed = classes, fixed
        shifted = []
        for logits, counts in ((sides.encoder, lattice.frame_counts), (sides.predictor, lattice.label_counts + 1)):
            wide = np.array(device.cast(logits[..., classes], "float64"), order="C")
            wide[np.arange(wide.shape[1]) >= counts[:, None]] = 0
            wide -= wide.max(axis=2, keepdims=True, initial=_LOWEST)
            shifted.append(wide)
        self.encoder, self.predictor = shifted
        self.emissions = slice(first, first + self.encoder[..., fixed].shape[2])
        self.encoder_exp, self.predictor_exp = np.exp(self.encoder), np.exp(self.predictor)
        self.sums = device.batched_matmul(self.encoder_exp, self.predictor_exp.swapaxes(1, 2))
        self.unsafe = np.flatnonzero((self.sums < SAFE_SUM) & lattice.live())

    def direct(self) -> Iterator[tuple[Indices, Floats, Floats]]:
        """Yield blocks of the cells whose sum may have underflowed, with their softmax and its log-normaliser."""
        for block in pool.blocks(len(self.unsafe), self.encoder.shape[2]):
            cells = self.unsafe[block]
            logits = np.empty((len(cells), self.encoder.shape[2]))
            joiner.join(Joiner(self.encoder, self.predictor), cells, logits, threads=1)
            peaks = logits.max(axis=1, keepdims=True, initial=_LOWEST)
            exponentials = np.exp(logits - peaks)
            sums = np.maximum(exponentials.sum(axis=1, keepdims=True), 1)  # A cell of -inf stays at -inf.
            yield cells, exponentials / sums, (peaks + np.log(sums))[:, 0]


def _softmaxes(device: Device[Floats], lattice: Lattice, sides: Joiner[Floats]) -> Iterator[_Softmax]:
    """The tokens' softmax, and then any durations'."""
    problem, graph = lattice.problem, lattice.problem.graph
    blanks = slice(problem.blank - graph.big_blanks, problem.blank + 1)
    yield _Softmax(device, lattice, sides, slice(problem.tokens), blanks, LABEL + 1)
    if graph.duration_count:
        yield _Softmax(device, lattice, sides, slice(problem.tokens, None), slice(None), graph.token_emissions)


def emissions(device: Device[Floats], lattice: Lattice, sides: Joiner[Floats], out: Floats, targets: Indices) -> None:
    problem = lattice.problem
    targets[lattice.columns[LABEL, :, : targets.shape[1]] == problem.blank] = problem.graph.token_emissions - 1
    targets[lattice.bad] = -1
    for softmax in _softmaxes(device, lattice, sides):
        log_sums = np.log(softmax.sums)
        for cells, _, direct in softmax.direct():
            log_sums.reshape(-1)[cells] = direct
        if softmax.emissions.start == LABEL + 1:
            b, u = np.nonzero(lattice.columns[LABEL] >= 0)
            labels = lattice.columns[LABEL, b, u]
            logits = softmax.encoder[b, :, labels] + softmax.predictor[b, u, labels, None]
            out[b, :, u, LABEL] = logits - log_sums[b, :, u]
        logits = softmax.encoder[:, :, None, softmax.fixed] + softmax.predictor[:, None, :, softmax.fixed]
        out[..., softmax.emissions] = logits - log_sums[..., None]
    np.copyto(out, 0, where=~lattice.live()[..., None])


def gradients(device: Device[Floats], lattice: Lattice, sides: Joiner[Floats], d_emissions: Floats) -> list[Floats]:
    labels = lattice.columns[LABEL]
    grad = np.where(lattice.live(), np.moveaxis(d_emissions, 3, 0), 0).astype(np.float64, order="C", copy=False)
    grad[LABEL].swapaxes(1, 2)[labels < 0] = 0
    results = [np.empty(side.shape, sum_type(lattice.problem.dtype)) for side in (sides.encoder, sides.predictor)]
    for softmax in _softmaxes(device, lattice, sides):
        has_label = softmax.emissions.start == LABEL + 1
        occupancy = -grad[softmax.emissions.start - has_label : softmax.emissions.stop].sum(axis=0)
        ratios = np.where(softmax.sums < SAFE_SUM, 0, occupancy / softmax.sums)
        d_encoder = device.batched_matmul(ratios, softmax.predictor_exp)
        d_predictor = device.batched_matmul(ratios.swapaxes(1, 2), softmax.encoder_exp)
        d_encoder *= softmax.encoder_exp
        d_predictor *= softmax.predictor_exp
        for cells, probabilities, _ in softmax.direct():
            terms = probabilities * occupancy.reshape(-1)[cells, None]
            joiner.add_to_sides(Joiner(softmax.encoder, softmax.predictor), cells, terms, d_encoder, d_predictor)
        if has_label:  # A matmul scatters repeated labels in a fixed order.
            one_hot = (labels[..., None] == np.arange(d_encoder.shape[2])).astype(np.float64)
            d_encoder += device.batched_matmul(grad[LABEL], one_hot)
            d_predictor += grad[LABEL].sum(axis=1)[..., None] * one_hot
        d_encoder[..., softmax.fixed] += np.moveaxis(grad[softmax.emissions].sum(axis=3), 0, 2)
        d_predictor[..., softmax.fixed] += np.moveaxis(grad[softmax.emissions].sum(axis=2), 0, 2)
        results[0][..., softmax.classes], results[1][..., softmax.classes] = d_encoder, d_predictor
    # Zeros are written, not multiplied, in padding and where no gradient arrives.
    used = np.asarray(grad.any(axis=0))
    results[0][~used.any(axis=2)] = results[1][~used.any(axis=1)] = 0
    return results
