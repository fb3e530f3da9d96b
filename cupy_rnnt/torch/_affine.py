"""The weight and bias that an output layer really applies.

``layer.weight`` misses adapters, hooks and learned scales, and is only a shard under FSDP. So the layer is called on
a row of zeros, which gives the bias, and on the unit vectors, which give the weight. Autograd carries both gradients
back through that call. A few random rows, in the same call, show whether the layer is affine at all.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cupy_rnnt.torch._private import has_backward_hook, has_global_hook, is_intercepted, untraced

_STRETCH = 256  # The unit vectors' length. A power of two adds no rounding, and a large one dwarfs that of the bias.
_RANGES = (0.25, 1, 4, 4, 4, 16, 64, 1024)  # Of the random rows. float16 would overflow beyond 64.
_SAMPLES = len(_RANGES)


class NotAffineError(ValueError):
    """``reason`` completes the sentence "The output layer ..."."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"output_layer must be affine, as nn.Linear is, but it {self.reason}. The fused loss adds its own "
            "activation and dropout before the layer, and the log-softmax after it. For any other joiner, make the "
            "logits and call rnnt_loss."
        )


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def affine_form(layer: nn.Module, encoder_out: Tensor, predictor_out: Tensor) -> Affine:
    """Read a layer that is meant for the sum of these two, calling it at most once."""
    if (
        type(layer) is nn.Linear
        and type(layer.weight) is nn.Parameter
        and not is_intercepted(layer)
        and not has_global_hook()
    ):
        return Affine(layer.weight, layer.bias)
    form: Affine = _measure(layer, encoder_out, predictor_out)
    return form


def _tolerance(device: torch.device, *dtypes: torch.dtype) -> float:
    """The relative error that rounding explains in a few matmuls of these types."""
    # A float32 matmul may run in TF32 or bfloat16. Several settings decide that, so it is measured.
    with torch.autocast(device.type, enabled=False):
        exact = torch.linspace(1, 2, 64 * 64, dtype=torch.float32, device=device).view(64, 64)
        rounding = float((exact @ torch.eye(64, dtype=torch.float32, device=device) - exact).abs().max())
    return max(1e-4, 8 * rounding, *(4 * torch.finfo(dtype).eps for dtype in dtypes))


@untraced
def _measure(layer: nn.Module, encoder_out: Tensor, predictor_out: Tensor) -> Affine:
    width, device = encoder_out.shape[-1], encoder_out.device
    dtypes = {parameter.dtype for parameter in layer.parameters() if parameter.is_floating_point()}
    # A layer of one type runs in it, which keeps its weights whole. One of several may rely on autocast.
    uniform = len(dtypes) == 1
    dtype = next(iter(dtypes)) if uniform else torch.promote_types(encoder_out.dtype, predictor_out.dtype)
    if any(map(has_backward_hook, layer.modules())):
        raise NotAffineError("has a backward hook, which would not see the joiner's gradient")
    narrow = torch.float16 in {dtype, *dtypes} or (not uniform and torch.is_autocast_enabled(device.type))
    probe = _probe(width, dtype, device, 64 if narrow else max(_RANGES))
    with (
        torch.autocast(device.type, enabled=False) if uniform else contextlib.nullcontext(),
        torch.compiler.set_stance("force_eager"),  # A compiled layer would trace our hooks.
        _random_state_kept_on_error(device),
        _inner_values(layer, probe) as inner,
    ):
        output = layer(probe.clone())  # The layer may work in place.
        if not isinstance(output, Tensor) or output.shape[:-1] != probe.shape[:-1]:
            got = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise NotAffineError(f"returns {got} for an input of shape {tuple(probe.shape)}")
        _check(probe, [*inner, _Value(type(layer).__name__, output.detach())])
    transposed, bias = _split(output, width)
    return Affine(transposed.T.to(output.dtype), bias.to(output.dtype))


def _probe(width: int, dtype: torch.dtype, device: torch.device, largest: float) -> Tensor:
    """Zeros, the unit vectors and the samples, as the cells [1, 2, n, H] of two frames."""
    generator = torch.Generator("cpu").manual_seed(0)
    samples = 2 * torch.rand(_SAMPLES, width, generator=generator, device="cpu") - 1
    samples *= torch.tensor(_RANGES, device="cpu").clamp(max=largest)[:, None]
    units = _STRETCH * torch.eye(width, dtype=torch.float32, device=device)
    filler = units.new_zeros((1 + width + _SAMPLES) % 2, width)
    return torch.cat([units.new_zeros(1, width), units, filler, samples.to(units)]).view(1, 2, -1, width).to(dtype)


def _is_masked(logits: Tensor) -> Tensor:
    """Adding to such a bias is lost to rounding, or overflows."""
    return logits < torch.finfo(logits.dtype).min / 2


def _split(answers: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The transposed weight and the bias, from the answers to the probe."""
    rows = answers.flatten(0, 2).to(torch.promote_types(answers.dtype, torch.float32))
    return torch.where(_is_masked(answers[0, 0, 0]), 0, (rows[1 : 1 + width] - rows[0]) / _STRETCH), rows[0]


class _Value(NamedTuple):
    source: str  # The class of the module that made it.
    tensor: Tensor


@contextlib.contextmanager
def _inner_values(layer: nn.Module, probe: Tensor) -> Iterator[list[_Value]]:
    """Collect what passes between the layer's parts.

    A new adapter ends in zeros, which hide its dropout or activation from the output, but not from its gradient.
    """
    values: list[_Value] = []

    def collect(part: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        for source, tensor in ((type(layer).__name__, inputs[0] if inputs else None), (type(part).__name__, output)):
            if isinstance(tensor, Tensor) and tensor.shape[:-1] == probe.shape[:-1] and tensor.device == probe.device:
                values.append(_Value(source, tensor.detach().clone()))

    with contextlib.ExitStack() as hooks:
        for part in layer.modules():
            if part is not layer and not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_hook(collect))
        yield values


@contextlib.contextmanager
def _random_state_kept_on_error(device: torch.device) -> Iterator[None]:
    """So that a caller who then makes the logits gets the dropout mask that it would have had."""
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    on_host, on_device = torch.get_rng_state(), accelerator and accelerator.get_rng_state(device)
    try:
        yield
    except NotAffineError:
        torch.set_rng_state(on_host)
        if accelerator:
            accelerator.set_rng_state(on_device, device)
        raise


def _check(probe: Tensor, values: list[_Value]) -> None:
    width = probe.shape[-1]
    values = [value for value in values if value.tensor.is_floating_point()]
    allowed = _tolerance(probe.device, probe.dtype, *{value.tensor.dtype for value in values})
    verdicts = []
    with torch.autocast(probe.device.type, enabled=False):
        for value in values:
            transposed, bias = _split(value.tensor, width)
            samples, actual = (cells.flatten(0, 2)[-_SAMPLES:] for cells in (probe.to(bias.dtype), value.tensor))
            expected, sizes = torch.addmm(bias, samples, transposed), samples.abs().sum(1, keepdim=True) / max(width, 1)
            # Each weight that was read carries the bias's rounding too.
            spread = torch.linalg.vector_norm(transposed, dim=0) + bias.abs() * width**0.5 / _STRETCH
            close = (actual - expected).abs() <= allowed * (2 * sizes * spread + bias.abs())
            close |= _is_masked(value.tensor[0, 0, 0]) & _is_masked(actual)
            # NaN or infinite weights belong to the loss, which reports them as any layer's.
            verdicts.append(torch.where(expected.isfinite(), close, ~actual.isfinite()).all())
    for value, affine in zip(values, torch.stack(verdicts).tolist(), strict=True):
        if not affine:
            raise NotAffineError(f"has a step that is random or not linear, in {value.source}")
