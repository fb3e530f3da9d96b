"""Every use of a private PyTorch name. Each has a public fallback, which is as right and is slower."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # As Inductor gets it, in a tenth of the time.
_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", None)
_mode_count = getattr(torch._C, "_len_torch_dispatch_stack", None)
is_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", None) or torch.jit.is_tracing  # type: ignore[attr-defined]
_disable_dynamo = getattr(torch, "_disable_dynamo", None)  # The public one loads the whole compiler at once.


def current_stream(gpu: int) -> int:
    return int(_raw_stream(gpu) if _raw_stream else torch.cuda.current_stream(gpu).cuda_stream)


def transformed(tensors: Sequence[Tensor]) -> bool:
    """Whether a torch.func transform or forward mode is at work."""
    level = getattr(forward_ad, "_current_level", None)
    if _transforms_active and level is not None:
        return bool(_transforms_active() or level >= 0)
    unpack: Any = forward_ad.unpack_dual
    return any(torch.func.debug_unwrap(t) is not t or unpack(t).tangent is not None for t in tensors)


def may_have_dispatch_mode() -> bool:
    return bool(_mode_count()) if _mode_count else True


def untraced(function: Callable[..., Any]) -> Any:
    """For a function that reads its tensors' values, on which torch.compile would specialise."""
    return (_disable_dynamo or torch.compiler.disable)(function)
