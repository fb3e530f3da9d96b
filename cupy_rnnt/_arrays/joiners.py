"""The public losses that make their own logits, for NumPy, CuPy and DLPack arrays."""

from __future__ import annotations

from cupy_rnnt._arrays import calls
from cupy_rnnt._core.interfaces import AnyArray
from cupy_rnnt._core.options import Topology
from cupy_rnnt._core.scalars import positive_integer
from cupy_rnnt._losses import Alignment, aligners, band, fused


def joint_rnnt_loss(
    encoder_out: AnyArray,
    predictor_out: AnyArray,
    weight: AnyArray,
    bias: AnyArray | None,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    activation: str,
    dropout: float = 0.0,
    seed: int | None = None,
    reduction: str = "mean",
    from_log_probs: bool = False,
    zero_infinity: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    clamp: float | None = None,
    band_starts: AnyArray | None = None,
    band_width: int | None = None,
    min_occupancy: float | None = None,
    chunk_bytes: int | None = None,
) -> AnyArray:
    """Return :func:`rnnt_loss` of the joiner's output, without ever holding that output whole.

    The logits are ``dropout(activation(encoder_out[b, t] + predictor_out[b, u])) @ weight.T + bias``.
    Arguments that are not described here are those of :func:`rnnt_loss`.

    Parameters
    ----------
    encoder_out, predictor_out : [B, T, H] and [B, U + 1, H] arrays
        Both already projected to the joiner's width.
    weight, bias : [V, H] array, and [V] array or None
    activation : str
        "tanh", "relu", "sigmoid", "identity", "gelu", "gelu_tanh", "leaky_relu", "silu", "mish", "selu" or
        "hardtanh", with PyTorch's default constants.
    dropout : float
        The share of hidden units to drop. Pass 0 when evaluating.
    seed : int, optional
        Determines the dropout mask, on every device. By default each call draws a new one.
    band_starts, band_width : [B, T] integers and int, optional
        Compute only the label positions ``band_starts[b, t] + range(band_width)``.
    min_occupancy : float, optional
        The gradient leaves out cells whose occupancy is at most this; 0 leaves out none. The default is
        1e-8, and 0 for float64. Anything less also makes forward score every cell.
    chunk_bytes : int, optional
        The most memory for one chunk's hidden layer and logits. The default suits the device.
    """
    return calls.results_of(fused.LOSS, locals())["loss"]


def joint_rnnt_loss_and_grad(
    encoder_out: AnyArray,
    predictor_out: AnyArray,
    weight: AnyArray,
    bias: AnyArray | None,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    activation: str,
    dropout: float = 0.0,
    seed: int | None = None,
    reduction: str = "mean",
    from_log_probs: bool = False,
    zero_infinity: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    clamp: float | None = None,
    band_starts: AnyArray | None = None,
    band_width: int | None = None,
    min_occupancy: float | None = None,
    chunk_bytes: int | None = None,
    grad_output: AnyArray | None = None,
) -> tuple[AnyArray, tuple[AnyArray, AnyArray, AnyArray, AnyArray | None]]:
    """Return :func:`joint_rnnt_loss` and ``(d_encoder_out, d_predictor_out, d_weight, d_bias)``.

    Each gradient has its input's type; ``d_bias`` is None when ``bias`` is. ``grad_output`` is the upstream
    gradient, a scalar or [B].
    """
    loss, grads = calls.joint_loss_and_grads(locals())
    return loss, (grads["encoder_out"], grads["predictor_out"], grads["weight"], grads.get("bias"))


def joint_rnnt_align(
    encoder_out: AnyArray,
    predictor_out: AnyArray,
    weight: AnyArray,
    bias: AnyArray | None,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    activation: str,
    from_log_probs: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    delay_penalty: float = 0.0,
    band_starts: AnyArray | None = None,
    band_width: int | None = None,
    chunk_bytes: int | None = None,
    gaps: AnyArray | None = None,
    gap_penalty: float = 0.0,
    piece_frames: int | None = None,
) -> Alignment:
    """Return :func:`rnnt_align` of the joiner's output, without ever holding that output whole.

    Arguments that are not described here are those of :func:`joint_rnnt_loss` and :func:`rnnt_align`.

    Parameters
    ----------
    piece_frames : int, optional
        Search in pieces of this many frames, such as 256, so that hours of audio fit. The result is a valid path with
        its true score, but is not proven to be the best. Without it, the whole lattice is stored, and the path is.
    """
    return Alignment(**calls.results_of(aligners.JOINT_PATHS, locals()))


def joint_rnnt_occupancy(
    encoder_out: AnyArray,
    predictor_out: AnyArray,
    weight: AnyArray,
    bias: AnyArray | None,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    activation: str,
    min_occupancy: float | None = None,
    from_log_probs: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    delay_penalty: float = 0.0,
    band_starts: AnyArray | None = None,
    band_width: int | None = None,
    chunk_bytes: int | None = None,
) -> tuple[AnyArray, AnyArray]:
    """Return ``(cells, occupancy)``: the cells that alignments use, without ever holding the joiner's output whole.

    The other arguments are those of :func:`joint_rnnt_loss`.

    Parameters
    ----------
    min_occupancy : float, optional
        Only the cells whose occupancy is above this are listed. The default is 1e-8, and 0 for float64.

    Returns
    -------
    cells : [N, 3] int64 array
        Each cell's (b, t, u), in order.
    occupancy : [N] array
        The probability that an alignment uses the cell, as :func:`rnnt_occupancy` gives it.
    """
    results = calls.results_of(fused.OCCUPANCY, locals())
    return results["cells"], results["occupancy"]


def additive_rnnt_loss(
    encoder_logits: AnyArray,
    predictor_logits: AnyArray,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    reduction: str = "mean",
    zero_infinity: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> AnyArray:
    """Return :func:`rnnt_loss` of ``encoder_logits[b, t] + predictor_logits[b, u]``, which is never built.

    The inputs are [B, T, V] and [B, U + 1, V]. The other arguments are those of :func:`rnnt_loss`.
    """
    return calls.additive_loss(locals())


def additive_rnnt_loss_and_grad(
    encoder_logits: AnyArray,
    predictor_logits: AnyArray,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    reduction: str = "mean",
    zero_infinity: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    grad_output: AnyArray | None = None,
) -> tuple[AnyArray, tuple[AnyArray, AnyArray]]:
    """Return :func:`additive_rnnt_loss` and ``(d_encoder_logits, d_predictor_logits)``."""
    loss, grads = calls.additive_loss_and_grads(locals())
    return loss, (grads["encoder_logits"], grads["predictor_logits"])


def choose_band_starts(
    encoder_logits: AnyArray,
    predictor_logits: AnyArray,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    band_width: int,
    check: bool = True,
    topology: Topology = "regular",
    delay_penalty: float = 0.0,
) -> AnyArray:
    """Return ``band_starts`` [B, T], int64: in each frame, the ``band_width`` label positions to keep.

    They are those that the additive joiner's alignments use most, adjusted so that a path runs through the
    band. The other arguments are those of :func:`additive_rnnt_loss`.
    """
    positive_integer("band_width", band_width)
    return calls.results_of(band.BAND_STARTS, locals())["band_starts"]
