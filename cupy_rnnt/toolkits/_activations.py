"""Naming a toolkit's activation by what it computes, whatever its class and constants."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": torch.clone,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "leaky_relu": functional.leaky_relu,
    "silu": functional.silu,
    "mish": functional.mish,
    "selu": functional.selu,
    "hardtanh": functional.hardtanh,
}


def activation_name(activation: Callable[[Tensor], Tensor]) -> str | None:
    """The fused joiner's name for it, if it has one."""
    if isinstance(activation, nn.Module) and [*activation.parameters(), *activation.buffers()]:
        return None
    points = torch.linspace(-10, 10, 201, dtype=torch.float64, device="cpu").sinh()  # Dense near 0, out to 11,000.
    try:
        values = activation(points.clone())
    except (RuntimeError, IndexError):  # It depends on its input's shape, so it is none of ours.
        return None
    if values.shape != points.shape:
        return None
    matches = (name for name, function in _FUNCTIONS.items() if torch.allclose(values, function(points), 1e-7, 1e-7))
    return next(matches, None)
