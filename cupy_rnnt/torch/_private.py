"""Every use of a private PyTorch name. Each has a public fallback, which is as right and is slower."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
onednn_linear: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)  # What Inductor calls for a linear layer.
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # As Inductor gets it, in a tenth of the time.
_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", None)
_mode_count = getattr(torch._C, "_len_torch_dispatch_stack", None)
is_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", None) or torch.jit.is_tracing  # type: ignore[attr-defined]
_disable_dynamo = getattr(torch, "_disable_dynamo", None)  # The public one loads the whole compiler at once.

# Deferred logits need all of these. Their fallback is to store the logits.
_wrapper: Any = getattr(Tensor, "_make_wrapper_subclass", None)
_forward_mode_enabled: Any = getattr(torch._C, "_is_fwd_grad_enabled", None)
_backward_pass: Any = getattr(torch._C, "_current_graph_task_id", None)
_saving_hooks: Any = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
_refuse_pointer: Any = getattr(torch._C, "_set_throw_on_mutable_data_ptr", None)
without_subclasses: Any = getattr(torch._C, "DisableTorchFunctionSubclass", None)
without_dispatch_modes: Any = getattr(torch._C, "_DisableTorchDispatch", contextlib.nullcontext)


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


def can_defer() -> bool:
    return all((_wrapper, _forward_mode_enabled, _backward_pass, _saving_hooks, _refuse_pointer, without_subclasses))


def without_values(cls: type, shape: Sequence[int], strides: Sequence[int], **kind: Any) -> Any:
    """A tensor of this class that has no memory."""
    tensor = _wrapper(cls, shape, strides=strides, **kind)
    _refuse_pointer(tensor)  # Or DLPack and extensions would be handed a null pointer.
    return tensor


def in_autograd_function() -> bool:
    """Whether the ``forward`` of a custom autograd function is running. Inference mode looks the same."""
    return not _forward_mode_enabled()


def in_backward() -> bool:
    """That is where activation checkpointing runs a forward pass again."""
    return bool(_backward_pass) and _backward_pass() != -1


def has_saving_hooks() -> bool:
    """Whether something, such as a non-reentrant checkpoint, sees the tensors that autograd saves."""
    return _saving_hooks(False) is not None


def version(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def saved_by(node: Any) -> list[Any]:
    """The tensors and numbers that one of PyTorch's own autograd nodes keeps for backward."""
    return [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]


def hooks_of(module: torch.nn.Module) -> Iterable[Any]:
    """If PyTorch does not say what they are, there is one, None."""
    return [hook for hooks in _HOOKS for hook in getattr(module, hooks, {0: None}).values()]


def is_intercepted(module: torch.nn.Module) -> bool:
    """Whether calling this module may do more than its class's ``forward``. If PyTorch does not say, it may."""
    return "forward" in module.__dict__ or any(getattr(module, hooks, True) for hooks in _HOOKS)


def is_compiled(module: torch.nn.Module) -> bool:
    """By any of the three ways to apply ``torch.compile`` to a module."""
    wrapped = hasattr(module, "_orig_mod") or hasattr(module.forward, "_torchdynamo_orig_callable")
    return wrapped or getattr(module, "_compiled_call_impl", None) is not None


def has_global_hook() -> bool:
    return any(getattr(torch.nn.modules.module, f"_global{hooks}", True) for hooks in _HOOKS)


def has_backward_hook(module: torch.nn.Module) -> bool:
    return any(getattr(module, hooks, None) for hooks in _HOOKS if "backward" in hooks)


def untraced(function: Callable[..., Any]) -> Any:
    """For a function that reads its tensors' values, on which torch.compile would specialise."""
    return (_disable_dynamo or torch.compiler.disable)(function)
