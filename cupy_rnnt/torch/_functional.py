"""The public functions for tensors. Each checks its options and calls an operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from cupy_rnnt._core import dlpack
from cupy_rnnt._core.options import Options, Topology, changed, emission_options, parse_options, parse_seed
from cupy_rnnt._core.scalars import positive_integer
from cupy_rnnt._core.specs import sum_type
from cupy_rnnt._losses import Alignment
from cupy_rnnt._losses.additive import SIDES
from cupy_rnnt.torch import _devices, _operators

Integers = Tensor | np.ndarray[Any, Any] | Sequence[Any]


def rnnt_loss(
    logits: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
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
    band_starts: Integers | None = None,
) -> Tensor:
    """The differentiable :func:`cupy_rnnt.rnnt_loss`."""
    options = parse_options(
        blank=blank,
        reduction=reduction,
        from_log_probs=from_log_probs,
        zero_infinity=zero_infinity,
        check=check,
        topology=topology,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        clamp=clamp,
    )
    return _operators.loss(tensors(targets, logit_lengths, target_lengths, band_starts, logits=logits), options)["loss"]


def ctc_loss(
    logits: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    *,
    blank: int,
    reduction: str,
    from_log_probs: bool = False,
    zero_infinity: bool = False,
    check: bool = True,
) -> Tensor:
    """The differentiable :func:`cupy_rnnt.ctc_loss`."""
    options = parse_options(
        blank=blank, reduction=reduction, from_log_probs=from_log_probs, zero_infinity=zero_infinity, check=check
    )
    given = tensors(targets, logit_lengths, target_lengths, logits=logits)
    return _operators.loss(given, changed(options, topology="ctc"))["loss"]


def joint_rnnt_loss(
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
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
    band_starts: Integers | None = None,
    band_width: int | None = None,
    min_occupancy: float | None = None,
    chunk_bytes: int | None = None,
) -> Tensor:
    """The differentiable :func:`cupy_rnnt.joint_rnnt_loss`.

    The default ``seed`` is drawn from PyTorch's CPU generator, so ``torch.manual_seed`` and activation
    checkpointing reproduce the mask. On a GPU, autocast chooses the type of the matmuls.

    A layer's ``.weight`` and ``.bias`` leave out its LoRA adapter and its hooks, which then never train. For anything
    but a plain ``nn.Linear``, give the layer itself to :class:`JointRNNTLoss`.
    """
    options = parse_options(
        blank=blank,
        reduction=reduction,
        from_log_probs=from_log_probs,
        zero_infinity=zero_infinity,
        check=check,
        topology=topology,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        clamp=clamp,
        activation=activation,
        dropout=dropout,
        band_width=band_width,
        min_occupancy=min_occupancy,
        chunk_bytes=chunk_bytes,
    )
    given = tensors(
        targets, logit_lengths, target_lengths, band_starts, **_model(encoder_out, predictor_out, weight, bias)
    )
    return fused_loss(given, options, seed)


def additive_rnnt_loss(
    encoder_logits: Tensor,
    predictor_logits: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    *,
    blank: int,
    reduction: str = "mean",
    zero_infinity: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> Tensor:
    """The differentiable :func:`cupy_rnnt.additive_rnnt_loss`."""
    options = parse_options(
        blank=blank,
        reduction=reduction,
        zero_infinity=zero_infinity,
        check=check,
        topology=topology,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
    )
    given = tensors(
        targets, logit_lengths, target_lengths, encoder_logits=encoder_logits, predictor_logits=predictor_logits
    )
    return _operators.loss(*with_emissions(given, options))["loss"].to(encoder_logits.device)


def choose_band_starts(
    encoder_logits: Tensor,
    predictor_logits: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    *,
    blank: int,
    band_width: int,
    check: bool = True,
    topology: Topology = "regular",
    delay_penalty: float = 0.0,
) -> Tensor:
    """:func:`cupy_rnnt.choose_band_starts` for tensors."""
    band_width = positive_integer("band_width", band_width)
    options = parse_options(
        blank=blank, band_width=band_width, check=check, topology=topology, delay_penalty=delay_penalty
    )
    given = tensors(
        targets, logit_lengths, target_lengths, encoder_logits=encoder_logits, predictor_logits=predictor_logits
    )
    return _operators.band_starts(_detached(given), options)["band_starts"]


def rnnt_align(
    logits: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    *,
    blank: int,
    from_log_probs: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    delay_penalty: float = 0.0,
    band_starts: Integers | None = None,
    gaps: Integers | None = None,
    gap_penalty: float = 0.0,
) -> Alignment:
    """:func:`cupy_rnnt.rnnt_align` for tensors. The result carries no gradient."""
    options = parse_options(
        blank=blank,
        from_log_probs=from_log_probs,
        check=check,
        topology=topology,
        delay_penalty=delay_penalty,
        gap_penalty=gap_penalty,
    )
    given = tensors(targets, logit_lengths, target_lengths, band_starts, logits=logits)
    return Alignment(**_operators.paths(_with_gaps(given, gaps), options))


def joint_rnnt_align(
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    *,
    blank: int,
    activation: str,
    from_log_probs: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    delay_penalty: float = 0.0,
    band_starts: Integers | None = None,
    band_width: int | None = None,
    chunk_bytes: int | None = None,
    gaps: Integers | None = None,
    gap_penalty: float = 0.0,
    piece_frames: int | None = None,
) -> Alignment:
    """:func:`cupy_rnnt.joint_rnnt_align` for tensors. The result carries no gradient."""
    options = parse_options(
        blank=blank,
        activation=activation,
        from_log_probs=from_log_probs,
        check=check,
        topology=topology,
        delay_penalty=delay_penalty,
        band_width=band_width,
        chunk_bytes=chunk_bytes,
        gap_penalty=gap_penalty,
        piece_frames=piece_frames,
    )
    given = tensors(
        targets, logit_lengths, target_lengths, band_starts, **_model(encoder_out, predictor_out, weight, bias)
    )
    return Alignment(**_operators.joint_paths(_with_gaps(given, gaps), _under_autocast(options, encoder_out)))


def ctc_align(
    logits: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    *,
    blank: int,
    from_log_probs: bool = False,
    check: bool = True,
    gaps: Integers | None = None,
    gap_penalty: float = 0.0,
) -> Alignment:
    """:func:`cupy_rnnt.ctc_align` for tensors. The result carries no gradient."""
    options = parse_options(blank=blank, from_log_probs=from_log_probs, check=check, gap_penalty=gap_penalty)
    given = tensors(targets, logit_lengths, target_lengths, logits=logits)
    return Alignment(**_operators.paths(_with_gaps(given, gaps), changed(options, topology="ctc")))


def rnnt_occupancy(
    logits: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    *,
    blank: int,
    from_log_probs: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    delay_penalty: float = 0.0,
    band_starts: Integers | None = None,
) -> Tensor:
    """:func:`cupy_rnnt.rnnt_occupancy` for tensors. The result carries no gradient."""
    options = parse_options(
        blank=blank, from_log_probs=from_log_probs, check=check, topology=topology, delay_penalty=delay_penalty
    )
    given = tensors(targets, logit_lengths, target_lengths, band_starts, logits=logits)
    return _operators.occupancy(_detached(given), options)["occupancy"]


def joint_rnnt_occupancy(
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    *,
    blank: int,
    activation: str,
    min_occupancy: float | None = None,
    from_log_probs: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    delay_penalty: float = 0.0,
    band_starts: Integers | None = None,
    band_width: int | None = None,
    chunk_bytes: int | None = None,
) -> tuple[Tensor, Tensor]:
    """:func:`cupy_rnnt.joint_rnnt_occupancy` for tensors. The results carry no gradient."""
    options = parse_options(
        blank=blank,
        activation=activation,
        min_occupancy=min_occupancy,
        from_log_probs=from_log_probs,
        check=check,
        topology=topology,
        delay_penalty=delay_penalty,
        band_width=band_width,
        chunk_bytes=chunk_bytes,
    )
    given = tensors(
        targets, logit_lengths, target_lengths, band_starts, **_model(encoder_out, predictor_out, weight, bias)
    )
    results = _operators.joint_occupancy(_detached(given), _under_autocast(options, encoder_out))
    return results["cells"], results["occupancy"]


def with_emissions(given: dict[str, Tensor], options: Options) -> tuple[dict[str, Tensor], Options]:
    """The inputs and options with which the ordinary loss reads the additive joiner, on a device that has float64."""
    given = {name: _devices.with_float64(tensor) for name, tensor in given.items()}
    trains = torch.is_grad_enabled() and any([given[name].requires_grad for name in SIDES])
    made = _operators.additive_emissions(given, changed(options, result_dtype="float64", save=trains))
    emitted = {**given, "logits": made["emissions"], "targets": made["emission_targets"]}
    return emitted, emission_options(options, sum_type(*[_devices.NAMES[given[name].dtype] for name in SIDES]))


def draw_seed() -> Tensor:
    """Draw the seed of a dropout mask, from the generator that ``manual_seed`` sets and a checkpoint restores."""
    return torch.randint(2**62, (), device="cpu")


def fused_loss(given: dict[str, Tensor], options: Options, seed: int | None) -> Tensor:
    if seed is not None:
        given["seed"] = torch.full((), parse_seed(seed), dtype=torch.int64, device="cpu")
    elif options.dropout or options.copy_dropout:
        given["seed"] = draw_seed()
    return _operators.joint_loss(given, _under_autocast(options, given["encoder_out"]))["loss"]


def _model(encoder_out: Tensor, predictor_out: Tensor, weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    model = {"encoder_out": encoder_out, "predictor_out": predictor_out, "weight": weight}
    return model if bias is None else {**model, "bias": bias}


def _under_autocast(options: Options, first: Tensor) -> Options:
    if _devices.has_kernels(first) and torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")  # Toolkits ask for float32 to force full precision.
        half = dtype in (torch.float16, torch.bfloat16)
        return changed(options, autocast=_devices.NAMES[dtype] if half else "float32")
    return options


def _detached(given: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in given.items()}


def _with_gaps(given: dict[str, Tensor], gaps: Integers | None) -> dict[str, Tensor]:
    """An aligner's inputs."""
    return _detached(given if gaps is None else {**given, "gaps": as_tensor("gaps", gaps)})


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            fix = "Pass the tensor itself, not a layer or a tuple that holds it."
            if hasattr(value, "__dlpack__") or isinstance(value, list):
                fix = "The functions in cupy_rnnt itself take NumPy and CuPy arrays."
            raise TypeError(f"{name} must be a torch.Tensor; got {type(value).__name__}. {fix}")


def tensors(
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    band_starts: Integers | None = None,
    **floats: Tensor,
) -> dict[str, Tensor]:
    """An operator's inputs, by name."""
    require_tensors(**floats)
    floats["targets"] = as_tensor("targets", targets)
    floats["logit_lengths"] = as_tensor("logit_lengths", logit_lengths)
    floats["target_lengths"] = as_tensor("target_lengths", target_lengths)
    if band_starts is not None:
        floats["band_starts"] = as_tensor("band_starts", band_starts)
    return floats


def as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if torch.compiler.is_compiling():
        return torch.as_tensor(value, device="cpu")
    if dlpack.gpu_of(name, value) is not None:
        return from_dlpack(value)
    array = dlpack.to_numpy(name, value)
    if array.dtype.kind not in "iufb":
        kind = "booleans" if name == "gaps" else "integers"
        raise TypeError(f"{name} must hold {kind}; got {value!r}. Pass a tensor or a list of {kind}.")
    return torch.from_numpy(array.copy())
