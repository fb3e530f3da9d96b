"""Naming a toolkit's activation by what it computes, whatever its class and constants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cupy_rnnt.torch import _private
from cupy_rnnt.torch._output_layer import ACTIVATIONS

# Each acts on single entries, keeps no state, and has its true derivative.
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "rdiv", "neg", "pow", "exp", "erf", "softplus", "clamp", "clone"}
_KNOWN = _ARITHMETIC | ACTIVATIONS.keys()


class _Unknown(Exception):
    pass


class _OnlyKnown(TorchFunctionMode):
    """Refuses unknown operations, since values cannot show a changed gradient, a random draw or a use of the shape."""

    def __init__(self) -> None:
        self.was_in_function = _in_function()  # As in a checkpoint's first run, where no gradient is at stake.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "").strip("_") not in _KNOWN or _in_function() != self.was_in_function:
            raise _Unknown
        return function(*args, **(kwargs or {}))


def _in_function() -> bool:
    return _private.can_defer() and _private.in_autograd_function()


def activation_name(activation: Callable[[Tensor], Tensor]) -> str | None:
    """Find the fused joiner's name for an activation, if it has one. No hook on the activation itself is called."""
    if isinstance(activation, nn.Module):
        inner = [part for part in activation.modules() if part is not activation]
        if [*activation.parameters(), *activation.buffers()] or any(map(_private.is_intercepted, inner)):
            return None
        activation = type(activation).forward.__get__(activation)
    points = torch.linspace(-10, 10, 201, dtype=torch.float64, device="cpu").sinh()  # Dense near 0, out to 11,000.
    given = points.clone()
    try:
        with _OnlyKnown():
            values = activation(given)
    except (_Unknown, RuntimeError):
        return None
    if values.shape != points.shape:
        return None
    matches = (name for name, function in ACTIVATIONS.items() if torch.allclose(values, function(points), 1e-7, 1e-7))
    return next(matches, None)
