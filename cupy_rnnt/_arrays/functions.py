"""The public losses on stored logits, for NumPy, CuPy and DLPack arrays."""

from __future__ import annotations

from cupy_rnnt._arrays import calls
from cupy_rnnt._core.interfaces import AnyArray
from cupy_rnnt._core.options import Topology
from cupy_rnnt._losses import Alignment, aligners, stored


def rnnt_loss(
    logits: AnyArray,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    reduction: str = "mean",
    from_log_probs: bool = False,
    zero_infinity: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    clamp: float | None = None,
    band_starts: AnyArray | None = None,
) -> AnyArray:
    """Return the transducer loss: the negative log-probability of the targets, summed over all alignments.

    Parameters
    ----------
    logits : float16, bfloat16, float32 or float64 array
        The joiner's output: padded [B, T, U + 1, V], packed [sum of T_b * (U_b + 1), V], or a band
        [B, T, S, V] with ``band_starts``. It decides the device. Padding is never used.
    targets : [B, U] integers
        The labels, with no blank and no start symbol.
    logit_lengths, target_lengths : [B] integers
        Each utterance's number of frames and of labels.
    blank : int
        The blank's class. A negative value counts from the last token class.
    reduction : "none", "sum", "mean" or "token_mean"
        "mean" divides the sum by B, and "token_mean" by the number of labels (at least 1).
    from_log_probs : bool
        Use ``logits`` as the arcs' log-probabilities, with no softmax.
    zero_infinity : bool
        Report 0, not +inf, for an utterance with no alignment. Its gradient is 0 either way.
    check : bool
        Refuse lengths and labels that are out of range, which waits for the GPU. Without it, such an
        utterance's loss is NaN.
    topology : "regular", "modified", "constrained", TDT or MultiBlank
        Which arcs an alignment may take.
    fastemit_lambda : float
        Scales the labels' part of the gradient by 1 + lambda. The loss does not change.
    delay_penalty : float
        Adds ``delay_penalty * ((T_b - 1) / 2 - t)`` to a label emitted at frame t.
    clamp : float, optional
        Clips each utterance's token gradient to [-clamp, clamp], before any scaling.
    band_starts : [B, T] integers, optional
        ``logits[b, t, s]`` is the cell at label position ``band_starts[b, t] + s``.

    Returns
    -------
    array
        [B] or a scalar; float64 for float64 logits, else float32. NumPy's on the CPU, CuPy's on a GPU.
    """
    return calls.results_of(stored.LOSS, locals())["loss"]


def rnnt_loss_and_grad(
    logits: AnyArray,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    reduction: str = "mean",
    from_log_probs: bool = False,
    zero_infinity: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    clamp: float | None = None,
    band_starts: AnyArray | None = None,
    grad_output: AnyArray | None = None,
    out: AnyArray | None = None,
) -> tuple[AnyArray, AnyArray]:
    """Return :func:`rnnt_loss` and its gradient, which has the shape and type of ``logits``.

    With ``reduction="none"``, the gradient is that of the losses' sum.

    Parameters
    ----------
    grad_output : scalar or [B], optional
        The upstream gradient, applied before the gradient is rounded to its type.
    out : array, optional
        Where to write the gradient. With ``out=logits`` no second array of that size is needed.
    """
    return calls.loss_and_grad(locals())


def ctc_loss(
    logits: AnyArray,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    reduction: str,
    from_log_probs: bool = False,
    zero_infinity: bool = False,
    check: bool = True,
) -> AnyArray:
    """Return the CTC loss of ``logits`` [B, T, V], with the log-softmax fused.

    The arguments are those of :func:`rnnt_loss`. ``reduction`` has no default, because PyTorch's "mean"
    for CTC also divides each loss by its number of labels, and this one does not.
    """
    return calls.results_of(stored.LOSS, locals(), topology="ctc")["loss"]


def ctc_loss_and_grad(
    logits: AnyArray,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    reduction: str,
    from_log_probs: bool = False,
    zero_infinity: bool = False,
    check: bool = True,
    grad_output: AnyArray | None = None,
    out: AnyArray | None = None,
) -> tuple[AnyArray, AnyArray]:
    """Return :func:`ctc_loss` and its gradient, as :func:`rnnt_loss_and_grad` does."""
    return calls.loss_and_grad(locals(), topology="ctc")


def rnnt_align(
    logits: AnyArray,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    from_log_probs: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    delay_penalty: float = 0.0,
    band_starts: AnyArray | None = None,
    gaps: AnyArray | None = None,
    gap_penalty: float = 0.0,
) -> Alignment:
    """Return each utterance's best path. Arguments that are not described here are those of :func:`rnnt_loss`.

    Where paths tie, the walk back from the end prefers a blank to a label, and then a shorter arc, so
    labels come as early as they can.

    Parameters
    ----------
    gaps : [B, U + 1] booleans, optional
        Where the recording may hold speech that the transcript lacks. While exactly u labels are done and
        ``gaps[b, u]`` is set, a frame may pass whatever its logits say.
    gap_penalty : float
        What each such frame takes from the path's score.
    """
    return Alignment(**calls.results_of(aligners.PATHS, locals()))


def ctc_align(
    logits: AnyArray,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    from_log_probs: bool = False,
    check: bool = True,
    gaps: AnyArray | None = None,
    gap_penalty: float = 0.0,
) -> Alignment:
    """Return each utterance's best CTC path: where each label's run starts, and how many frames it lasts.

    It is exact, and stores no lattice, so it suits hours of audio. The arguments are those of :func:`rnnt_align`.
    """
    return Alignment(**calls.results_of(aligners.PATHS, locals(), topology="ctc"))


def rnnt_occupancy(
    logits: AnyArray,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    from_log_probs: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    delay_penalty: float = 0.0,
    band_starts: AnyArray | None = None,
) -> AnyArray:
    """Return [B, T, U + 1], for every layout: the probability that an alignment uses each cell.

    The arguments are those of :func:`rnnt_loss`.
    """
    return calls.results_of(stored.OCCUPANCY, locals())["occupancy"]
