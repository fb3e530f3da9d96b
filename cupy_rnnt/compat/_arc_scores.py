"""The smoothed and HAT joiners, as each cell's two arc scores: [..., 0] the next label's and [..., 1] the blank's.

The scores are float64, in which a huge one keeps its last digits.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from cupy_rnnt._core import checks
from cupy_rnnt._core.options import Options
from cupy_rnnt._core.problem import TRANSCRIPTS
from cupy_rnnt._losses import stored
from cupy_rnnt._losses.operation import described
from cupy_rnnt.torch._devices import HostTensors
from cupy_rnnt.torch._private import untraced


def smoothed_scores(given: dict[str, Tensor], blank: int, lm_scale: float, am_scale: float) -> Tensor:
    """Mix the additive joiner's scores, given as the logits [B, T, U + 1, 2], with those of each side alone."""
    simple = given["logits"]
    if not (lm_scale or am_scale):
        return simple
    am, lm = given["encoder_logits"], given["predictor_logits"]
    nodes, classes = lm.shape[1:]
    labels = _next_labels(given["targets"].to(lm.device), nodes, classes)
    columns = torch.stack([labels, torch.full_like(labels, blank % classes)], dim=2)
    # k2 defines the unigram over the padding too. A row that has no softmax is left out of it.
    counted = lm.detach().amax(2, keepdim=True).isfinite()
    unused = _padding(lm, given["target_lengths"] + 1)
    lm_alone = lm.masked_fill(unused & ~counted if am_scale else unused, 0).log_softmax(2, dtype=simple.dtype)

    # A term of weight 0 is left out, because 0 * -inf is NaN.
    rest = 1 - lm_scale - am_scale
    scores = simple * rest if rest else torch.zeros_like(simple)
    if lm_scale:
        scores = scores.add(lm_alone.gather(2, columns)[:, None], alpha=lm_scale)
    if am_scale:
        least = torch.finfo(simple.dtype).min
        unigram = lm_alone.masked_fill(~counted, least).clamp(min=least).logsumexp((0, 1))
        am_alone = (am.masked_fill(_padding(am, given["logit_lengths"]), 0) + unigram).log_softmax(2)
        scores = scores.add(take_rows(am_alone.mT, columns).permute(0, 3, 1, 2), alpha=am_scale)
    return scores


def hat_scores(given: dict[str, Tensor], options: Options) -> Tensor:
    """The blank of a band [B, T, R, V] has a sigmoid of its own, and the labels share what it leaves."""
    logits, (labels, padding) = given["logits"], _band_rows(given, options)
    real, classes = torch.promote_types(logits.dtype, torch.float32), logits.shape[3]
    gate = logits[..., options.blank].masked_fill(padding, 0).double()
    hidden = padding[..., None] | (torch.arange(classes, device=logits.device) == options.blank % classes)
    others = logits.masked_fill(hidden, torch.finfo(logits.dtype).min)
    # The likeliest class's log-share is small, and so exact enough. The label's differs from it as their logits do.
    columns = torch.stack([labels, others.argmax(3)], dim=3)
    own, top = others.gather(3, columns).double().unbind(3)
    top_share = others.log_softmax(3, dtype=real).gather(3, columns[..., 1:])[..., 0]
    label = functional.logsigmoid(-gate) + (own - top) + top_share
    return torch.stack([label, functional.logsigmoid(gate)], dim=3)


@untraced
def _band_rows(given: dict[str, Tensor], options: Options) -> tuple[Tensor, Tensor]:
    """Check the call. Return each row's next label and whether the row is padding, both [B, T, R]."""
    logits = given["logits"]
    on_host = {name: given[name].cpu() for name in TRANSCRIPTS}
    on_host["logits"] = logits.new_zeros((), device="cpu").expand(logits.shape)  # Only its shape and type are checked.
    problem, buffers = described(stored.LOSS, HostTensors(), on_host, options)
    checks.check_values(problem, buffers.on_host.__getitem__)
    targets, frame_counts, label_counts, starts = (given[name].to(logits.device).long() for name in TRANSCRIPTS)
    in_time = torch.arange(problem.max_frames, device=logits.device) < frame_counts[:, None]
    positions = band_positions(starts, problem.max_labels, problem.span)
    padding = ~in_time[:, :, None] | (positions > label_counts[:, None, None])
    labels = _next_labels(targets, problem.max_labels + problem.span, problem.tokens)
    return labels.gather(1, positions.flatten(1)).view(positions.shape), padding


def take_rows(table: Tensor, index: Tensor) -> Tensor:
    """``table[b, index[b, i, j]]`` as an embedding: unlike gather's, its gradient is summed in a fixed order."""
    # Numbering the rows by index first keeps an index that is out of range from reading another utterance.
    rows = index.to(table.device) * len(table) + torch.arange(len(table), device=table.device)[:, None, None]
    return functional.embedding(rows, table.transpose(0, 1).flatten(0, 1))


def band_positions(starts: Tensor, labels: int, width: int) -> Tensor:
    """The u of each row of a band, [B, T, width]: below ``labels + width``, whatever the padding holds."""
    return starts.long().clamp(0, labels)[:, :, None] + torch.arange(width, device=starts.device)


def _next_labels(targets: Tensor, nodes: int, classes: int) -> Tensor:
    """Checked targets as [B, nodes] indices. Where there is no next label, any class will do."""
    return functional.pad(targets.long(), (0, nodes - targets.shape[1])).clamp(0, classes - 1)


def _padding(logits: Tensor, lengths: Tensor) -> Tensor:
    """Which rows are padding, [B, rows, 1]."""
    return (torch.arange(logits.shape[1], device=logits.device) >= lengths.to(logits.device)[:, None])[:, :, None]
