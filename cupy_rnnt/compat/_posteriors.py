"""A loss together with the arc posteriors of the same sweep, in k2's layout."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from cupy_rnnt._core.graph import BLANK, LABEL
from cupy_rnnt._core.options import Options
from cupy_rnnt.compat._arc_scores import band_positions
from cupy_rnnt.torch import _operators

WithPosteriors = tuple[Tensor, tuple[Tensor, Tensor]]


def loss_and_posteriors(given: dict[str, Tensor], options: Options) -> WithPosteriors:
    """Return the loss, and the posteriors of the label arcs [B, U, T] and the blank arcs [B, U + 1, T].

    In the regular topology the label arcs get a further frame of zeros: that is how k2 tells it from the others.
    """
    results = _operators.posteriors(given, options)
    loss, weights = results["loss"], results["weights"].view(*given["logits"].shape[:3], 2)
    if "band_starts" in given:
        weights = _spread(weights, given["band_starts"].to(weights.device), given["targets"].shape[1])
    labels, blanks = weights[:, :, :-1, LABEL].mT, weights[..., BLANK].mT
    if options.topology == "constrained":  # A blank's weight includes the label arc that ends on it.
        blanks = (blanks - functional.pad(labels, (0, 0, 1, 0))).clamp(min=0)
    if options.topology == "regular":
        labels = functional.pad(labels, (0, 1))
    return loss, (labels.contiguous(), blanks.contiguous())


def _spread(weights: Tensor, starts: Tensor, labels: int) -> Tensor:
    """Place a band's rows in the whole lattice, [B, T, U + 1, 2]."""
    batch, frames, width, pair = weights.shape
    positions = band_positions(starts, labels, width)[..., None].expand_as(weights)
    return weights.new_zeros(batch, frames, labels + width, pair).scatter_(2, positions, weights)[:, :, : labels + 1]
