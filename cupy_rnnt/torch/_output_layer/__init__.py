"""From an output layer to its loss: fused if all of the layer's operations are deferred, and on stored logits if not.

The rest of the package imports only from this file.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cupy_rnnt.torch import _private
from cupy_rnnt.torch._adapter import joint_rnnt_loss_with_adapter
from cupy_rnnt.torch._devices import has_kernels
from cupy_rnnt.torch._functional import Integers, draw_seed, joint_rnnt_loss, rnnt_loss
from cupy_rnnt.torch._output_layer.deferred import Deferred, defer, form_of, with_values
from cupy_rnnt.torch._output_layer.hidden import ACTIVATIONS, Hidden
from cupy_rnnt.torch._output_layer.libraries import is_zeros_hook, lora_dropout_of
from cupy_rnnt.torch._output_layer.rules import Form
from cupy_rnnt.torch._unfused import Unfusable

__all__ = ["ACTIVATIONS", "Deferred", "Hidden", "is_zeros_hook", "with_values"]  # Beside the functions below.

_FUSED_ONLY = "band_width", "min_occupancy", "chunk_bytes"
_STANCE = threading.RLock()  # The compiler's stance holds for all threads, so they take turns.


class FusedInputs(NamedTuple):
    encoder_out: Tensor
    predictor_out: Tensor
    weight: Tensor
    bias: Tensor
    adapter_weight: Tensor | None  # For the hidden layer after ``lora_dropout``.
    autocast: torch.dtype | None


@_private.untraced
def logits_of(layer: nn.Module, hidden: Hidden) -> Any:
    """Call the layer, once. The result is deferred if it can be."""
    parts, sides = dict(layer.named_modules()), (hidden.encoder_out, hidden.predictor_out)
    if _private.transformed(sides) or _private.is_tracing():
        hidden.give_up(Unfusable("it runs under torch.func or a tracer", "call joint_rnnt_loss there"))
    elif not _private.can_defer():
        hidden.give_up(Unfusable(f"PyTorch {torch.__version__} cannot defer a tensor", "use a version in the docs"))
    elif _private.has_function_mode() or any(type(side) is not Tensor for side in sides):
        hidden.give_up(Unfusable("a TorchFunctionMode or a tensor subclass may change its operations", "use neither"))
    if hidden.obstacle or 0 in hidden.shape:
        return layer(hidden.values(*sides))
    if hidden.dropout and hidden.seed is None:
        hidden.seed = int(draw_seed())
    hidden.adapter_dropout = lora_dropout_of(parts) if hidden.owner else 0.0
    kind = torch.promote_types(hidden.dtype, torch.float32)
    identity = nn.functional.pad(torch.eye(hidden.shape[3], dtype=kind, device=sides[0].device), (0, 0, 1, 0))
    with contextlib.ExitStack() as stack:
        if any(map(_private.is_compiled, parts.values())):  # The compiler cannot trace a deferred tensor.
            stack.enter_context(_STANCE)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        logits = layer(defer(Form(hidden, identity, sides, hidden.dtype, is_hidden=True), hidden.values, *sides))
    hidden.in_layer = False
    return with_values(logits) if hidden.obstacle else logits


def fused_inputs(logits: Any) -> FusedInputs | None:
    """Take deferred logits for the fused loss. Return None if the logits have values, or must get them after all."""
    if not isinstance(logits, Deferred):
        return None
    form, hidden = form_of(logits), logits.form.hidden
    if form and not form.products:  # An identity matrix would turn one infinite unit into a row of NaN.
        hidden.give_up(Unfusable("its output layer has no linear map", "add one"))
    if not form or hidden.obstacle:
        with_values(logits)
        hidden.give_up(hidden.obstacle)  # type: ignore[arg-type]
        return None
    hidden.is_fused = True
    # A layer may turn autocast off. The weights keep their precision, unless their type chooses a GPU's matmuls.
    autocast = next(iter(form.products)) if len(form.products) == 1 else None
    dtype = form.dtype if has_kernels(form.rows) and not autocast else torch.promote_types(form.dtype, torch.float32)
    bias, weight, adapter = form.rows.to(form.sides[0].device, dtype).tensor_split([1, 1 + hidden.shape[3]])
    adapter_weight = adapter.T.contiguous() if len(adapter) else None
    return FusedInputs(*form.sides, weight.T.contiguous(), bias[0], adapter_weight, autocast)


def loss_of(logits: Tensor, *transcripts: Integers, **options: Any) -> Tensor:
    """Compute :func:`rnnt_loss` of logits that may be deferred. On values, the fused loss's own options are ignored."""
    if isinstance(logits, Deferred):
        return _deferred_loss(logits, transcripts, options)  # type: ignore[no-any-return]
    return rnnt_loss(logits, *transcripts, **{name: options[name] for name in options if name not in _FUSED_ONLY})


@_private.untraced
def _deferred_loss(logits: Deferred, transcripts: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    inputs, hidden = fused_inputs(logits), logits.form.hidden
    if inputs is None:
        return loss_of(with_values(logits), *transcripts, **options)
    model, adapter_weight, autocast = inputs[:4], inputs.adapter_weight, inputs.autocast
    options = {**options, "activation": hidden.activation, "dropout": hidden.dropout, "seed": hidden.seed}
    with torch.autocast(inputs.encoder_out.device.type, autocast, enabled=autocast is not None):
        if adapter_weight is None:
            return joint_rnnt_loss(*model, *transcripts, **options)
        return joint_rnnt_loss_with_adapter(*model, adapter_weight, hidden.adapter_dropout, *transcripts, **options)


def log_softmax(logits: Tensor) -> Tensor:
    """Normalise the classes, for a loss that will normalise them again."""
    if not (form := form_of(logits)):
        return logits.log_softmax(-1)
    dtype = logits.new_empty(0).log_softmax(-1).dtype  # Autocast may widen it.
    # The copy keeps a change in place away from the result that backward reads.
    return defer(form._replace(dtype=dtype, is_normalised=True), lambda x: x.log_softmax(-1).clone(), logits)
