"""Who applies an operation to deferred logits: a library whose ways are known, or a module to name in the warning."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from cupy_rnnt.torch._forms import Form, require
from cupy_rnnt.torch._rules import RULES, Rule, linear
from cupy_rnnt.torch._unfused import Unfusable

_PLUMBING = ("cupy_rnnt.torch.", "torch._", "torch.overrides", "torch.nn.functional", "torch.functional")
_ZERO = "deepspeed.runtime.zero."
# Their hooks and autograd functions change no value or gradient. They only learn how far backward has come.
_SHARDERS = ("torch.distributed.fsdp.", "torch.distributed.utils", _ZERO)
_ZERO_LINEAR = "deepspeed.runtime.zero.linear"
_QUANTISED = "bitsandbytes.autograd._functions"


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if not _module_of(frame).startswith(_PLUMBING) and frame.f_code.co_name != "__torch_function__":
            yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_sharder() -> bool:
    """Whether FSDP or DeepSpeed ZeRO made the call, to mark a point of the backward pass."""
    module = _module_of(next(_frames()))
    return module.startswith(_SHARDERS) and module != _ZERO_LINEAR


def is_zeros_hook(hook: Any) -> bool:
    """DeepSpeed ZeRO puts hooks on every module. They fetch that module's own parameters, and no others."""
    return str(getattr(hook, "__module__", "")).startswith((_ZERO, "deepspeed.utils.nvtx"))


def library_rule(function: Any, name: str) -> Rule | None:
    """For the autograd functions that are ``linear`` by another name, and have its gradient."""
    frame = next(_frames())
    module, variables = _module_of(frame), frame.f_locals
    if module == _ZERO_LINEAR and "weight" in variables:
        weight = variables["weight"]  # The operation gets a transpose, which has no gradient in there.
        rules: dict[str, Rule] = {
            "matmul": lambda input, _: linear(input, weight),
            "addmm": lambda bias, input, _: linear(input, weight, bias),
            "add": RULES["add"],
        }
        return rules.get(name)
    if module == _QUANTISED and "B" in variables and not variables["B"].requires_grad:
        if name == "linear":
            return linear
        if str(function) == "bitsandbytes.gemm_4bit.default":
            return lambda input, *rest, bias=None, **options: _through_kernel(function, input, rest, options, bias)
    return None


def _through_kernel(kernel: Any, input: Form, rest: tuple[Any, ...], options: dict[str, Any], bias: Any) -> Form:
    """A product with a frozen weight gives that weight back for the identity."""
    require(isinstance(input, Form))
    with torch.no_grad():
        identity = torch.eye(input.shape[-1], dtype=input.dtype, device=input.rows.device)
        weight = kernel(identity, *rest, **options).T
    return linear(input, weight, bias)


def obstacle(name: str, in_layer: bool, in_function: bool, taken_over: bool) -> Unfusable:
    """What to tell the user about an operation that needed values."""
    if taken_over:
        cause = "its logits come out of a reentrant checkpoint, or another custom autograd function"
        return Unfusable(cause, "pass use_reentrant=False, or put the loss inside the checkpoint too")
    frames = list(_frames())
    modules = [_module_of(frame) for frame in frames]
    if in_function and modules[0] == "torch.utils.hooks":
        return Unfusable("a backward hook needs the gradient of every cell", "remove that hook")
    if (in_function and "torch.utils.checkpoint" in modules) or modules[0] == "torch.utils.checkpoint":
        return Unfusable("a reentrant checkpoint needs the value of every cell", "pass use_reentrant=False")
    what = "a custom autograd function" if in_function else name.strip("_")
    if not in_layer:
        return Unfusable(f"{what} is applied to the logits before the loss", "give the logits to the loss alone")
    selves = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name in ("forward", "_call_impl"))
    inside = next((f" in {type(value).__name__}" for value in selves if isinstance(value, nn.Module)), "")
    cause = f"its output layer applies {what}{inside}, which is not known to be the same affine map in each cell"
    if name == "dropout":
        return Unfusable(cause, "use the joiner's own dropout, or lora_dropout in a single adapter")
    return Unfusable(cause, "take that step out of the layer and its hooks")
