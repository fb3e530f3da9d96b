"""From an output layer to its loss: fused if the layer's operations are affine, and on stored logits if not."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cupy_rnnt.torch import _private
from cupy_rnnt.torch._adapter import joint_rnnt_loss_with_adapter
from cupy_rnnt.torch._deferred import Deferred, defer, form_of, stored
from cupy_rnnt.torch._devices import has_kernels
from cupy_rnnt.torch._forms import Form, whole_lattice
from cupy_rnnt.torch._functional import Integers, joint_rnnt_loss, rnnt_loss
from cupy_rnnt.torch._hidden import Hidden
from cupy_rnnt.torch._history import same_graph
from cupy_rnnt.torch._linked import hidden_of, take_as_fused
from cupy_rnnt.torch._unfused import Unfusable, warn_once

_FUSED_ONLY = "band_width", "min_occupancy", "chunk_bytes"
_STANCE = threading.RLock()


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class FusedInputs(NamedTuple):
    encoder_out: Tensor
    predictor_out: Tensor
    weight: Tensor
    bias: Tensor
    adapter_weight: Tensor | None  # For the hidden layer after ``lora_dropout``.
    autocast: torch.dtype | None


def is_plain(layer: nn.Module) -> bool:
    """Whether ``weight`` and ``bias`` are all there is to it."""
    return (
        type(layer) is nn.Linear
        and type(layer.weight) is nn.Parameter
        and not _private.is_intercepted(layer)
        and not _private.has_global_hook()
    )


@_private.untraced
def affine_form(layer: nn.Module, encoder_out: Tensor, predictor_out: Tensor) -> Affine:
    """The weight and bias that a layer applies to the sum of these two. Raise ``Unfusable`` if there are none."""
    if is_plain(layer):
        return Affine(layer.weight, layer.bias)  # type: ignore[arg-type]
    hidden = Hidden(encoder_out, predictor_out, "identity")
    logits = logits_of(layer, hidden)
    if not isinstance(logits, Deferred):
        raise Unfusable("its output layer does not use its input", "give it one that does")
    weight, bias, _ = _weights(_lattice_form(logits))
    return Affine(weight, bias)


@_private.untraced
def logits_of(layer: Callable[[Tensor], Any], hidden: Hidden) -> Any:
    """Call the layer, once. The result is deferred if it can be."""
    parts = list(layer.named_modules()) if isinstance(layer, nn.Module) else []
    if hidden.owner is not None:
        dropouts = (part for name, part in parts if "lora_dropout" in name and isinstance(part, nn.Dropout))
        hidden.lora_dropouts = frozenset(dropout.p for dropout in dropouts)
    hidden.obstacle = _obstacle(hidden, [part for _, part in parts])
    if hidden.obstacle and hidden.owner is None:
        raise hidden.obstacle
    if hidden.obstacle or 0 in hidden.shape:
        logits = layer(hidden.values(hidden.encoder_out, hidden.predictor_out))
    else:
        with _eagerly() if any(_private.is_compiled(part) for _, part in parts) else contextlib.nullcontext():
            logits = layer(defer(Form.of(hidden)))
    hidden.leave_layer()
    if hidden.obstacle and hidden.owner is not None:
        warn_once(hidden.owner, hidden.obstacle)
        return stored(logits)
    return logits


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """The compiler cannot trace a deferred tensor. Its stance is the whole process's, so threads take turns."""
    with _STANCE, torch.compiler.set_stance("force_eager"):
        yield


def _obstacle(hidden: Hidden, parts: list[nn.Module]) -> Unfusable | None:
    if not _private.can_defer():
        return Unfusable(f"PyTorch {torch.__version__} cannot defer a tensor", "use a version that the docs list")
    if _private.transformed([hidden.encoder_out, hidden.predictor_out]) or _private.is_tracing():
        return Unfusable("it runs under torch.func or a tracer", "call joint_rnnt_loss there, with a weight and a bias")
    if any(map(_private.has_backward_hook, parts)):
        return Unfusable("a backward hook needs the gradient of every cell", "remove that hook")
    if any(type(side) not in (Tensor, nn.Parameter) for side in (hidden.encoder_out, hidden.predictor_out)):
        return Unfusable("its inputs are of a tensor subclass", "pass ordinary tensors")
    return None


def _lattice_form(logits: Deferred) -> Form:
    """Toolkits cut off the frames that no utterance has. Any other change to the cells is an obstacle."""
    form = form_of(logits)
    shape, whole = form.shape, whole_lattice(form.hidden, 1)
    if len(shape) == 4 and shape[0] == whole.shape[0] and shape[2] == whole.shape[2] and shape[1] <= whole.shape[1]:
        strides = tuple(stride * (size > 1) for stride, size in zip(whole.cells.strides, shape, strict=True))
        if form.layout.cells == (strides, 0) and form.layout.cell_shape[:3] == (1, 1, 1):
            return form
    raise Unfusable("its cells are rearranged before the loss", "keep the logits as [B, T, U + 1, V]")


def _weights(form: Form) -> tuple[Tensor, Tensor, Tensor | None]:
    """They keep their precision, unless their type is what chooses a GPU's matmuls."""
    chooses = has_kernels(form.rows) and not form.autocast
    return form.weights(form.dtype if chooses else torch.promote_types(form.dtype, torch.float32))


def loss_of(
    logits: Tensor, targets: Integers, logit_lengths: Integers, target_lengths: Integers, **options: Any
) -> Tensor:
    """:func:`rnnt_loss` of logits that may be deferred. It ignores the options that only the fused loss has."""
    transcripts = targets, logit_lengths, target_lengths
    if isinstance(logits, Deferred):
        loss: Tensor = _deferred_loss(logits, transcripts, options)
        return loss
    return rnnt_loss(logits, *transcripts, **{name: options[name] for name in options if name not in _FUSED_ONLY})


@_private.untraced
def _deferred_loss(logits: Deferred, transcripts: tuple[Any, Any, Any], options: dict[str, Any]) -> Tensor:
    inputs, hidden = fused_inputs(logits), hidden_of(logits)
    if inputs is None:
        return loss_of(stored(logits), *transcripts, **options)
    model, adapter_weight = inputs[:4], inputs.adapter_weight
    options = {**options, "activation": hidden.activation, "dropout": hidden.dropout, "seed": hidden.seed}
    with torch.autocast(hidden.device.type, inputs.autocast, enabled=inputs.autocast is not None):
        if adapter_weight is None:
            return joint_rnnt_loss(*model, *transcripts, **options)
        return joint_rnnt_loss_with_adapter(*model, adapter_weight, hidden.adapter_dropout, *transcripts, **options)


def fused_inputs(logits: Tensor) -> FusedInputs | None:
    """None if the logits are stored, or must be after all."""
    if not isinstance(logits, Deferred):
        return None
    hidden = hidden_of(logits)
    try:
        form = _lattice_form(logits)
    except Unfusable as obstacle:
        assert hidden.owner is not None
        warn_once(hidden.owner, obstacle)
        return None
    take_as_fused(logits)
    weights = _weights(form._replace(rows=form.rows.to(hidden.device)))
    return FusedInputs(hidden.encoder_out[:, : form.shape[1]], hidden.predictor_out, *weights, form.autocast)


def same_layer(first: Tensor, second: Tensor) -> bool:
    """Whether both are deferred, and one fused call can serve the cells of both."""
    if not (isinstance(first, Deferred) and isinstance(second, Deferred)):
        return False
    try:
        one, other = _lattice_form(first), _lattice_form(second)
    except Unfusable:
        return False
    if one.rows.requires_grad and (one.hidden.is_sharded or _private.has_saving_hooks()):
        return False  # What their graphs have saved cannot be read now.
    return torch.equal(one.rows, other.rows) and same_graph(one.rows, other.rows)


def over(logits: Tensor, encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
    """The same layer's deferred logits, for other utterances."""
    assert isinstance(logits, Deferred)
    form = _lattice_form(logits)
    hidden = form.hidden.between(encoder_out, predictor_out)
    return defer(form._replace(hidden=hidden, layout=whole_lattice(hidden, form.shape[3])))
