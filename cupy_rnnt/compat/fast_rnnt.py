"""The pruned transducer pipeline of fast_rnnt and k2.

The losses share these arguments.

symbols : [B, U] integers
termination_symbol : int
    The blank.
boundary : [B, 4] integers, optional
    Rows ``[0, 0, U_b, T_b]``, labels before frames. None means that nothing is padded.
rnnt_type : "regular", "modified" or "constrained"
return_grad : bool
    Return ``(loss, (px_grad, py_grad))``, the posteriors of the label and blank arcs. ``py_grad`` is
    [B, U + 1, T]; ``px_grad`` is [B, U, T + 1] for the regular type, and [B, U, T] for the others.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cupy_rnnt._core.checks import warn
from cupy_rnnt._core.options import Options, changed, emission_options, parse_options
from cupy_rnnt._core.scalars import non_negative, number, one_of, positive_integer
from cupy_rnnt._losses.band import best_windows, walkable
from cupy_rnnt.compat._arc_scores import hat_scores, smoothed_scores, take_rows
from cupy_rnnt.compat._posteriors import loss_and_posteriors
from cupy_rnnt.compat._shared import parse_reduction
from cupy_rnnt.torch import _operators
from cupy_rnnt.torch._devices import with_float64
from cupy_rnnt.torch._functional import Integers, as_tensor, require_tensors, tensors, with_emissions
from cupy_rnnt.torch._private import untraced

__all__ = [
    "do_rnnt_pruning",
    "get_rnnt_prune_ranges",
    "mutual_information_recursion",
    "rnnt_loss",
    "rnnt_loss_pruned",
    "rnnt_loss_simple",
    "rnnt_loss_smoothed",
]

# With return_grad it is (loss, (px_grad, py_grad)). Any spares a caller from narrowing the type at every call.
Result = Tensor | Any


def rnnt_loss(
    logits: Tensor,
    symbols: Integers,
    termination_symbol: int,
    boundary: Integers | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
) -> Result:
    """The loss of a whole joiner output, [B, T, U + 1, V]."""
    _require_axes("logits", logits, "B", "T", "U + 1", "V")
    options = _options(termination_symbol, rnnt_type, delay_penalty, reduction)
    given = _tensors(symbols, boundary, logits.shape[1], logits=logits)
    if boundary is None:
        _require_unpadded("logits", logits.shape[2], given, "The axes are [B, T, U + 1, V]")
    return _loss(given, options, return_grad, logits.device)


def rnnt_loss_simple(
    lm: Tensor,
    am: Tensor,
    symbols: Integers,
    termination_symbol: int,
    boundary: Integers | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
) -> Result:
    """The loss of the joiner ``am[b, t] + lm[b, u]``, with ``am`` [B, T, V] and ``lm`` [B, U + 1, V]."""
    return rnnt_loss_smoothed(
        lm, am, symbols, termination_symbol, 0.0, 0.0, boundary, rnnt_type, delay_penalty, reduction, return_grad
    )


def rnnt_loss_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Integers,
    termination_symbol: int,
    lm_only_scale: float = 0.1,
    am_only_scale: float = 0.1,
    boundary: Integers | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
) -> Result:
    """:func:`rnnt_loss_simple`, with each arc's score mixed with those that ``lm`` and ``am`` give alone.

    The ``am`` term uses a unigram averaged over every finite row of ``lm``, padding included.
    """
    _require_axes("am", am, "B", "T", "V")
    _require_axes("lm", lm, "B", "U + 1", "V")
    options = _options(termination_symbol, rnnt_type, delay_penalty, reduction)
    scales = non_negative("lm_only_scale", lm_only_scale), non_negative("am_only_scale", am_only_scale)
    given = _tensors(symbols, boundary, am.shape[1], encoder_logits=am, predictor_logits=lm)
    if boundary is None:
        _require_unpadded("lm", lm.shape[1], given, "lm comes before am")
    simple, reading = with_emissions(given, options)
    simple["logits"] = smoothed_scores({**simple, "targets": given["targets"]}, options.blank, *scales)
    # A weighted mean of log-probabilities leaves probabilities that sum to at most 1, if no weight is negative.
    return _loss(simple, changed(reading, normalised=scales[0] + scales[1] <= 1), return_grad, am.device)


@untraced
def get_rnnt_prune_ranges(px_grad: Tensor, py_grad: Tensor, boundary: Integers | None, s_range: int) -> Tensor:
    """Choose R consecutive label positions for each frame, [B, T, R], from the posteriors of ``return_grad``.

    R is ``s_range``, but raised until every utterance of the regular type fits, and at most U + 1.
    """
    regular = _is_regular(px_grad, py_grad, "_grad")
    batch, nodes, length = py_grad.shape
    lengths = _lengths(boundary, batch, length, nodes - 1, torch.device("cpu"))
    frames, counts = (length.to("cpu", copy=True) for length in lengths)  # numpy() would pin the boundary's size.
    width = positive_integer("s_range", s_range)
    needed = int(((counts - 1) // frames.clamp(min=1)).max()) + 2 if regular and batch else 0
    if needed > width:
        warn(f"s_range={width} leaves some utterance no path, so the ranges are {needed} wide.")
    width = min(max(width, needed), nodes)
    labels, blanks = (with_float64(posteriors.detach())[:, :, :length].mT for posteriors in (px_grad, py_grad))
    best = best_windows(blanks.double(), labels, width).cpu()
    last = (counts + 1 - width).clamp(0, nodes - width)
    starts = walkable(best.numpy(), frames.numpy(), last.numpy(), width - 1 if regular else 1)
    return torch.from_numpy(starts).to(py_grad.device)[:, :, None] + torch.arange(width, device=py_grad.device)


def do_rnnt_pruning(am: Tensor, lm: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    """Return the joiner's two inputs inside the ranges, each [B, T, R, its own width]. The first is a view."""
    _require_axes("am", am, "B", "T", "C")
    _require_axes("lm", lm, "B", "U + 1", "C")
    _require_axes("ranges", ranges, "B", "T", "R")
    if am.shape[:2] != ranges.shape[:2] or len(lm) != len(am):
        raise ValueError(
            f"am {tuple(am.shape)}, lm {tuple(lm.shape)} and ranges {tuple(ranges.shape)} must agree on B, "
            "and am and ranges on T. Here am comes first, unlike in the losses."
        )
    if ranges.is_floating_point():
        raise TypeError(f"ranges must hold integers; got {ranges.dtype}. Take them from get_rnnt_prune_ranges.")
    if ranges.numel() and not torch.compiler.is_compiling():
        low, high = torch.stack(ranges.aminmax()).tolist()
        if low < 0 or high >= lm.shape[1]:
            raise ValueError(
                f"ranges runs from {low} to {high}, but lm has {lm.shape[1]} rows. It needs U + 1: one for the "
                "start symbol, and one for each label."
            )
    return am[:, :, None].expand(*ranges.shape, -1), take_rows(lm, ranges)


def rnnt_loss_pruned(
    logits: Tensor,
    symbols: Integers,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Integers | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
    use_hat_loss: bool = False,
) -> Result:
    """The loss of a joiner output inside the ranges, [B, T, R, V].

    With ``use_hat_loss`` the blank has a sigmoid of its own, and the labels' softmax shares what it leaves.
    """
    _require_axes("logits", logits, "B", "T", "R", "V")
    _require_axes("ranges", ranges, "B", "T", "R")
    if ranges.shape != logits.shape[:3] or not ranges.shape[2]:
        raise ValueError(
            f"ranges must be [B, T, R] = {tuple(logits.shape[:3])}, as logits is, with R at least 1; "
            f"got {tuple(ranges.shape)}. Run the joiner on the output of do_rnnt_pruning."
        )
    options = _options(termination_symbol, rnnt_type, delay_penalty, reduction)
    given = _tensors(symbols, boundary, logits.shape[1], ranges[:, :, 0], logits=logits)
    if use_hat_loss:
        given = {name: with_float64(tensor) for name, tensor in given.items()}
        given = {**given, "logits": hat_scores(given, options), "targets": torch.zeros_like(given["targets"])}
        options = emission_options(options, "float64" if logits.dtype == torch.float64 else "float32")
    return _loss(given, options, return_grad, logits.device)


def mutual_information_recursion(
    px: Tensor, py: Tensor, boundary: Integers | None = None, return_grad: bool = False
) -> Result:
    """Return log Z [B], not negated, of label scores ``px`` and blank scores ``py``, shaped like their posteriors."""
    regular = _is_regular(px, py)
    batch, nodes, length = py.shape
    frames, counts = (lengths.to(py.device) for lengths in _lengths(boundary, batch, length, nodes - 1, py.device))
    if regular:  # Labels may also follow the last blank. They get a frame of their own, which is left for free.
        added = (torch.arange(length + 1, device=py.device) == frames[:, None])[:, None]
        py, frames = functional.pad(py, (0, 1)).masked_fill(added, 0), frames + 1
    scores = torch.stack([functional.pad(px, (0, 0, 0, 1)).mT, py.mT], dim=3)
    given = tensors(counts.new_zeros(batch, nodes - 1), frames, counts, logits=scores)
    topology = "regular" if regular else "modified"
    options = parse_options(blank=1, reduction="none", from_log_probs=True, check=False, topology=topology)
    if not return_grad:
        return -_operators.loss(given, options)["loss"]
    loss, (px_grad, py_grad) = loss_and_posteriors(given, options)
    if regular:
        px_grad, py_grad = px_grad[:, :, :-1].contiguous(), py_grad.masked_fill(added, 0)[:, :, :-1].contiguous()
    return -loss, (px_grad, py_grad)


def _loss(given: dict[str, Tensor], options: Options, return_grad: bool, device: torch.device) -> Result:
    if not return_grad:
        return _operators.loss(given, options)["loss"].to(device)
    loss, (px_grad, py_grad) = loss_and_posteriors(given, options)
    return loss.to(device), (px_grad.to(device), py_grad.to(device))


def _options(blank: int, rnnt_type: str, delay_penalty: float, reduction: str | None) -> Options:
    topology = one_of("rnnt_type", rnnt_type, ("regular", "modified", "constrained"))
    penalty = max(number("delay_penalty", delay_penalty), 0.0)
    return parse_options(blank=blank, reduction=parse_reduction(reduction), topology=topology, delay_penalty=penalty)


def _tensors(
    symbols: Integers, boundary: Integers | None, frames: int, starts: Tensor | None = None, **floats: Tensor
) -> dict[str, Tensor]:
    targets = as_tensor("symbols", symbols)
    _require_axes("symbols", targets, "B", "U")
    return tensors(
        targets, *_lengths(boundary, len(targets), frames, targets.shape[1], targets.device), starts, **floats
    )


def _require_unpadded(name: str, nodes: int, given: dict[str, Tensor], hint: str) -> None:
    labels = given["targets"].shape[1]
    if nodes != labels + 1:
        raise ValueError(
            f"{name} has {nodes} label positions, but the {labels} symbols need U + 1 = {labels + 1}. "
            f"{hint}; if there is padding, pass a boundary."
        )


def _lengths(
    boundary: Integers | None, batch: int, frames: int, labels: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return each utterance's T and U: where the boundary is, or else on ``device``."""
    if boundary is None:
        return torch.full((batch,), frames, device=device), torch.full((batch,), labels, device=device)
    lengths: tuple[Tensor, Tensor] = _read_boundary(boundary, batch, frames, labels)
    return lengths


@untraced
def _read_boundary(boundary: Integers, batch: int, frames: int, labels: int) -> tuple[Tensor, Tensor]:
    rows = as_tensor("boundary", boundary)
    if rows.shape != (batch, 4):
        raise ValueError(f"boundary must have shape ({batch}, 4), rows of [0, 0, U_b, T_b]; got {tuple(rows.shape)}.")
    if rows.is_floating_point():
        raise TypeError(f"boundary must hold integers; got {rows.dtype}. Create it with dtype=torch.int64.")
    for b, row in enumerate(rows.tolist()):
        if row[0] or row[1]:
            raise ValueError(
                f"boundary[{b}] is {row}, but nonzero begins are not supported. "
                f"Slice the inputs of utterance {b} so that it starts at 0."
            )
        if not (0 <= row[2] <= labels and 0 <= row[3] <= frames):
            raise ValueError(
                f"boundary[{b}] is {row}, but the inputs have room for {labels} labels and {frames} frames. "
                "A row is [0, 0, U_b, T_b], labels before frames, and the losses take lm before am."
            )
    return rows[:, 3].long(), rows[:, 2].long()


def _is_regular(px: Tensor, py: Tensor, suffix: str = "") -> bool:
    """Whether label arcs stay in their frame, which only the shapes tell."""
    _require_axes(f"px{suffix}", px, "B", "U", "T + 1 or T")
    _require_axes(f"py{suffix}", py, "B", "U + 1", "T")
    batch, nodes, frames = py.shape
    if px.shape[:2] != (batch, nodes - 1) or px.shape[2] - frames not in (0, 1):
        raise ValueError(
            f"py{suffix} is [B, U + 1, T] = {tuple(py.shape)}, so px{suffix} must be [B, U, T + 1] for the regular "
            f"type or [B, U, T] for the others; got {tuple(px.shape)}."
        )
    return px.shape[2] > frames


def _require_axes(name: str, tensor: Tensor, *axes: str) -> None:
    require_tensors(**{name: tensor})
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}]; got shape {tuple(tensor.shape)}.")
