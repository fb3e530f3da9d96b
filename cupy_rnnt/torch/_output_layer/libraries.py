"""All that is assumed of FSDP, DeepSpeed, bitsandbytes and peft. Where a check fails, the logits are stored.

- A sharder's hooks and autograd functions are *marks*: they change nothing, and only learn how far backward has come.
- DeepSpeed's linear function, and bitsandbytes' products with a frozen weight, have the gradient of ``linear``.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cupy_rnnt.torch import _private
from cupy_rnnt.torch._output_layer.rules import Form, Rule, add, defer_only_if, linear

_ZERO = "deepspeed.runtime.zero."
_ZERO_LINEAR = "deepspeed.runtime.zero.linear"
_SHARDERS = ("torch.distributed.fsdp.", "torch.distributed.utils", _ZERO)
_QUANTISED = "bitsandbytes.autograd._functions"
_PLUMBING = ("cupy_rnnt.torch.", "torch._", "torch.overrides", "torch.nn.functional", "torch.autograd.function")
SHARDERS_QUESTIONS = "requires_grad", "_base", "register_hook"
FOUR_BIT = "bitsandbytes::gemm_4bit.default"


def callers() -> Iterator[tuple[str, FrameType]]:
    """The frames that led to the present operation, each with its module's name, the nearest first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(_PLUMBING) and frame.f_code.co_name != "__torch_function__":
            yield module, frame
        frame = frame.f_back


def is_sharder_calling() -> bool:
    module, _ = next(callers())
    return module.startswith(_SHARDERS) and module != _ZERO_LINEAR


def is_zeros_hook(hook: Any) -> bool:
    """Whether DeepSpeed ZeRO put it there. Its hooks fetch their module's own parameters, and no others."""
    return str(getattr(hook, "__module__", "")).startswith((_ZERO, "deepspeed.utils.nvtx"))


def lora_dropout_of(parts: dict[str, nn.Module]) -> float:
    """The share that a layer's adapter drops, from the layer's named modules. It is 0 unless just one adapter drops."""
    endings = ["lora_dropout"]
    for part in parts.values():
        if isinstance(active := getattr(part, "active_adapters", None), list):
            endings += [f"lora_dropout.{adapter}" for adapter in active]
    dropouts = [part for name, part in parts.items() if name.endswith(tuple(endings)) and type(part) is nn.Dropout]
    shares = [dropout.p for dropout in dropouts if dropout.training and dropout.p]
    return shares[0] if len(shares) == 1 else 0.0


def _trained_parts(form: Form) -> list[Tensor]:
    """Where a fused backward pass enters the module that returns this. For a whole joiner, that is the sides too."""
    return [part for part in (form.rows, *(() if form.hidden.in_layer else form.sides)) if part.requires_grad]


def answer_sharder(name: str, form: Form, tensor: Tensor, *hook: Any) -> Any:
    """Answer one of ``SHARDERS_QUESTIONS`` for the tensors that a fused backward pass reaches."""
    parts = _trained_parts(form)
    if name != "register_hook":
        return bool(parts) if name == "requires_grad" else None
    handles = [part.register_hook(*hook) for part in (*parts, tensor)]  # type: ignore[no-untyped-call]
    return handles[0]


class Known(NamedTuple):
    """An operation inside one of these libraries' autograd functions."""

    rule: Rule
    operands: list[Any]  # The function must send its gradients to these, and to no others.

    def accepts(self, node: Any, form: Form) -> bool:
        """Whether the form can stand for the function's node. A mark is then called when backward reaches the form."""
        expected = {id(each.grad_fn or each) for each in self.operands if getattr(each, "requires_grad", False)}
        if node is None:
            return not (expected and form.hidden.trains)
        reached = {id(getattr(edge, "variable", edge)) for edge, _ in node.next_functions if edge}
        if reached != expected or not _private.module_of_function(node).startswith((*_SHARDERS, _QUANTISED)):
            return False

        def call_mark(gradient: Tensor) -> None:
            node.apply(None)

        if self.rule is _mark and (parts := _trained_parts(form)):
            parts[0].register_hook(call_mark)  # type: ignore[no-untyped-call]
        return True


def known(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Known | None:
    """Recognise the present operation, if it is inside such a function, or is bitsandbytes' own."""
    if not (_private.in_autograd_function() or name == FOUR_BIT):
        return None
    module, frame = next(callers())
    if name in ("view_as", "detach") and is_sharder_calling():
        return Known(_mark, [args[0]])
    if module == _ZERO_LINEAR and name == "matmul" and len(args) == 2:
        weight = frame.f_locals.get("weight")  # The operand should be its transpose, which has no gradient in there.
        if isinstance(weight, Tensor) and type(args[1]) is Tensor and args[1].is_set_to(weight.t()):
            return Known(lambda input, _: linear(input, weight), [args[0], weight])
    if module == _QUANTISED and name in ("linear", FOUR_BIT):
        return Known(linear if name == "linear" else functools.partial(_by_kernel, function), [*args, *kwargs.values()])
    return None


def add_zeros_bias(output: Any, bias: Any) -> Any:
    """Finish DeepSpeed's linear function, which adds its bias in place to a product that nothing else has used yet."""
    hidden, product = output.form.hidden, output.call.function
    defer_only_if(output.known and next(callers())[0] == _ZERO_LINEAR and not hidden.obstacle)
    defer_only_if(isinstance(bias, Tensor) and hidden.waiting[-1]() is output.call)
    with torch.set_grad_enabled(hidden.trains):
        output.form, copy = add(output.form, bias), bias.detach().clone()
    output.call.function = lambda *operands: product(*operands).add_(copy)
    output.known.operands.append(bias)
    return output


def _mark(input: Form, *_: Any) -> Form:
    """Give the mark tensors of its own to watch, so that backward meets marks in their order."""
    rows, encoder_out, predictor_out = (part.view_as(part) for part in (input.rows, *input.sides))
    return input._replace(rows=rows, sides=(encoder_out, predictor_out))


def _by_kernel(kernel: Any, input: Form, *packed: Any, bias: Any = None, **options: Any) -> Form:
    """Read a packed weight as its product with the identity."""
    with torch.no_grad():
        weight = kernel(torch.eye(input.shape[3], dtype=input.dtype, device=input.rows.device), *packed, **options).T
    return linear(input, weight, bias)
