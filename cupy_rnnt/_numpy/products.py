"""The screen's dot products: a patch's hidden layer times the few rows of the weight that each position needs.

The hidden layer of a patch is T x U x H, but its inputs are only (T + U) x H. So as much of the activation as
possible is done to the inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cupy_rnnt._core.activations import ACTIVATIONS, LARGEST_FACTORED, Logistic
from cupy_rnnt._core.joiner import Joiner
from cupy_rnnt._numpy import pool
from cupy_rnnt._numpy.dropout import Mask, Words
from cupy_rnnt._numpy.rows import Floats, Indices

_BLAS_COLUMNS = 8  # A matmul with fewer columns than this takes longer.
_BLOCKS_AT_ONCE = 4  # These passes are so short that, on one block, threads would queue for the GIL.


class Patch(NamedTuple):
    encoder: Floats  # [frames, units]
    predictor: Floats  # [positions, units]
    weights: Floats  # [positions, emissions, units]
    units: Indices
    keys: Words | None  # [positions, frames], with dropout.

    def only(self, chosen: Indices) -> Patch:
        """Some of its units."""
        encoder, predictor, weights, units = (array.take(chosen, axis=-1) for array in self[:-1])
        return Patch(encoder, predictor, weights, units, self.keys)


def products(joiner: Joiner[Floats], patch: Patch, exact: bool) -> Floats:
    """Return [positions, frames, emissions]. Unless ``exact``, the errors may be those of sums with larger terms."""
    activation = ACTIVATIONS[joiner.activation]
    exact = exact or len(patch.encoder) * patch.predictor.size < pool.BLOCK_ELEMENTS  # Too few to repay more calls.
    if activation.logistic and not exact:
        return _of_logistic(joiner, patch, activation.logistic)
    if joiner.activation == "relu" and not exact and not joiner.drops:  # relu(e + p) = max(e, -p) + p.
        lowest = -patch.predictor
        found = _dot(joiner, patch, lambda block, out: np.maximum(patch.encoder, lowest[block, None], out=out))
        found += np.matmul(patch.weights, patch.predictor[..., None]).swapaxes(1, 2)
        return found
    return _plain(joiner, patch)


def _plain(joiner: Joiner[Floats], patch: Patch) -> Floats:
    activate = ACTIVATIONS[joiner.activation].apply
    return _dot(
        joiner, patch, lambda block, out: activate(np.add(patch.encoder, patch.predictor[block, None], out=out))
    )


def _of_logistic(joiner: Joiner[Floats], patch: Patch, form: Logistic) -> Floats:
    """Compute the activation as offset + gain * c / (a + c), where a = exp(rate * e) and c = exp(-rate * p)."""
    largest = np.maximum(np.abs(patch.encoder).max(axis=0), np.abs(patch.predictor).max(axis=0))
    if (large := largest > LARGEST_FACTORED).any():  # There the exponentials could overflow though the sum is small.
        plain = _plain(joiner, patch.only(np.flatnonzero(large)))
        if large.all():
            return plain
        small = np.logical_not(large).astype(patch.encoder.dtype)
        patch = patch._replace(
            encoder=patch.encoder * small, predictor=patch.predictor * small, weights=patch.weights * small
        )
        return plain + _of_logistic(joiner, patch, form)
    a, c = np.exp(form.rate * patch.encoder), np.exp(-form.rate * patch.predictor)
    numerators = form.gain * c
    if joiner.drops:

        def fill(block: slice, out: Floats) -> None:
            np.divide(numerators[block, None], np.add(a, c[block, None], out=out), out=out)
            out += form.offset

        return _dot(joiner, patch, fill)
    # All but the reciprocal moves into the weights.
    folded = patch._replace(weights=patch.weights * numerators[:, None])
    found = _dot(joiner, folded, lambda block, out: np.divide(1, np.add(a, c[block, None], out=out), out=out))
    found += form.offset * patch.weights.sum(axis=2)[:, None]
    return found


def _dot(joiner: Joiner[Floats], patch: Patch, fill: Callable[[slice, Floats], object]) -> Floats:
    """``fill`` writes the hidden layer [positions, frames, units] of a block of positions, before dropout."""
    (positions, emissions, size), frames, real = patch.weights.shape, len(patch.encoder), patch.encoder.dtype
    blocks = pool.blocks(positions, frames * size // _BLOCKS_AT_ONCE)
    buffer = np.empty((blocks[0].stop, frames, size), real)
    mask = Mask(joiner, patch.units, len(buffer) * frames) if joiner.drops else None
    one_by_one = emissions <= 3  # Then a product with each vector is faster than one with their matrix.
    if one_by_one:
        found = np.empty((positions, emissions, frames, 1), real)
        weights = patch.weights[..., None]
    else:
        found = np.empty((positions, 1, frames, max(emissions, _BLAS_COLUMNS)), real)
        weights = np.zeros((positions, 1, size, found.shape[3]), real)
        weights[:, 0, :, :emissions] = patch.weights.swapaxes(1, 2)
    with pool.unbuffered(size):
        for block in blocks:
            hidden = buffer[: block.stop - block.start]
            fill(block, hidden)
            if mask and patch.keys is not None:
                mask.drop(patch.keys[block].reshape(-1), hidden.reshape(len(hidden) * frames, size))
            np.matmul(hidden[:, None], weights[block], out=found[block])
    found *= joiner.keep_scale
    return found[..., 0].swapaxes(1, 2) if one_by_one else found[:, 0, :, :emissions]
