"""Every use of a private PyTorch name.

Most are looked up with a default. Without those, the losses take a slower, public way, or store the logits.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
onednn_linear: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)  # What Inductor calls for a linear layer.
_BUILT_IN = types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # As Inductor gets it, in a tenth of the time.
_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", None)
_mode_count = getattr(torch._C, "_len_torch_dispatch_stack", None)
is_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", None) or torch.jit.is_tracing  # type: ignore[attr-defined]
_disable_dynamo = getattr(torch, "_disable_dynamo", None)  # The public one loads the whole compiler at once.

# Deferred logits need all of these. If one is missing, the logits are stored.
_wrapper: Any = getattr(Tensor, "_make_wrapper_subclass", None)
_forward_mode_enabled: Any = getattr(torch._C, "_is_fwd_grad_enabled", None)
_backward_pass: Any = getattr(torch._C, "_current_graph_task_id", None)
_saving_hooks: Any = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
_refuse_pointer: Any = getattr(torch._C, "_set_throw_on_mutable_data_ptr", None)
without_functions: Any = getattr(torch._C, "DisableTorchFunction", None)
without_transforms: Any = getattr(torch._C, "_DisableFuncTorch", None)
without_subclasses: Any = getattr(torch._C, "DisableTorchFunctionSubclass", None)
without_dispatch: Any = getattr(torch._C, "_DisableTorchDispatch", None)
keeps_graph: Any = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", None)
_refuse_reads: Any = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)  # Is optional.

# A method that was patched before this import is left out, so that no layer counts as plain.
_METHODS = (nn.Linear.forward, nn.modules.linear), (nn.Linear.__call__, nn.modules.module)
_OWN_METHODS = [method for method, home in _METHODS if getattr(method, "__globals__", None) is vars(home)]


def current_stream(gpu: int) -> int:
    return int(_raw_stream(gpu) if _raw_stream else torch.cuda.current_stream(gpu).cuda_stream)


def transformed(tensors: Sequence[Tensor]) -> bool:
    """Whether a torch.func transform or forward mode is at work."""
    level = getattr(forward_ad, "_current_level", None)
    if _transforms_active and level is not None:
        return bool(_transforms_active() or level >= 0)
    unpack: Any = forward_ad.unpack_dual
    return any(torch.func.debug_unwrap(t) is not t or unpack(t).tangent is not None for t in tensors)


def is_exporting() -> bool:
    """Whether torch.export is at work. Older PyTorch's public function also says so under torch.compile."""
    flag: bool | None = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def may_have_dispatch_mode() -> bool:
    return bool(_mode_count()) if _mode_count else True


def can_defer() -> bool:
    guards = without_functions, without_transforms, without_subclasses, without_dispatch
    return all((_wrapper, _forward_mode_enabled, _backward_pass, _saving_hooks, _refuse_pointer, keeps_graph, *guards))


def without_memory(cls: type, shape: Sequence[int], dtype: torch.dtype, device: torch.device, *, plain: bool) -> Any:
    """Make a contiguous tensor of this class, or a plain one, which no kernel may read until its ``data`` is set."""
    tensor = _wrapper(cls, shape, dtype=dtype, device=device)  # The class must have a ``__torch_dispatch__``.
    _refuse_pointer(tensor)  # Or DLPack and extensions would be handed a null pointer.
    with without_dispatch():
        # Or a kernel would follow that pointer, after ``other.data = tensor``. The profiler must see it, though.
        if _refuse_reads and not torch._C._autograd._profiler_enabled():
            _refuse_reads(tensor.untyped_storage()._cdata, "This tensor has no data pointer yet. Use its detach().")
        return tensor.detach() if plain else tensor


def alias(tensor: Tensor, cls: Any = Tensor) -> Any:
    """Make a view of the whole tensor, of this class, without reading it."""
    with without_dispatch():
        return tensor.as_subclass(cls)


def revived(reference: Callable[[], Any]) -> Any:
    """The tensor behind a weak reference, or None. Older PyTorch must be told if only C++ was holding it."""
    tensor = reference()
    getattr(tensor, "_fix_weakref", bool)()
    return tensor


def flattened(*arguments: Any) -> tuple[list[Any], Callable[..., Any]]:
    """Flatten a call's ``args`` and ``kwargs``. ``apply(function, *others)`` puts others in the leaves' places."""
    leaves, structure = _pytree.tree_flatten(arguments)

    def apply(function: Callable[..., Any], *given: Any) -> Any:
        args, kwargs = _pytree.tree_unflatten(given, structure)
        return function(*args, **kwargs)

    return leaves, apply


def name_of_operation(function: Any) -> str:
    """Name what ``__torch_function__`` was given. A setter ends in "=". Others' functions, of any name, get ""."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", "") + "=" * (name == "__set__")
    if isinstance(function, torch._ops.OpOverload):
        return f"{function.namespace}::{name}"
    in_python = getattr(function, "__module__", None) in ("torch._tensor", "torch.nn.functional", "torch.autograd")
    return name if in_python or isinstance(function, _BUILT_IN) else ""


def module_of_function(node: Any) -> str:
    """The name of the module that defines a node's custom autograd function."""
    return str(getattr(node, "_forward_cls", type(node)).__module__)


def in_autograd_function() -> bool:
    """Whether the ``forward`` of a custom autograd function is running. Inference mode looks the same."""
    return not _forward_mode_enabled()


def in_backward() -> bool:
    """Whether backward is running, which is where activation checkpointing runs a forward pass again."""
    return bool(_backward_pass) and _backward_pass() != -1


def has_saving_hooks() -> bool:
    """Whether something, such as a non-reentrant checkpoint, sees the tensors that autograd saves."""
    return _saving_hooks(False) is not None


def in_selective_checkpoint() -> bool:
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def hooks_of(module: nn.Module) -> Iterable[Any]:
    """The module's hooks. If PyTorch does not say what they are, the result is ``[None]``."""
    return [hook for hooks in _HOOKS for hook in getattr(module, hooks, {0: None}).values()]


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling this module may do more than its class's ``forward``. If PyTorch does not say, it may."""
    return "forward" in module.__dict__ or any(getattr(module, hooks, True) for hooks in _HOOKS)


def is_compiled(module: nn.Module) -> bool:
    """Whether ``torch.compile`` has been applied to the module, in any of the three ways."""
    wrapped = hasattr(module, "_orig_mod") or hasattr(module.forward, "_torchdynamo_orig_callable")
    return wrapped or getattr(module, "_compiled_call_impl", None) is not None


def has_global_hook() -> bool:
    return any(getattr(torch.nn.modules.module, f"_global{hooks}", True) for hooks in _HOOKS)


def has_function_mode() -> bool:
    """Whether a user's ``TorchFunctionMode`` is on. PyTorch's own, such as a default device, change no result."""
    modes = (torch._C._get_function_stack_at(place) for place in range(torch._C._len_torch_function_stack()))
    return any([not type(mode).__module__.startswith("torch.") for mode in modes])


def is_plain(layer: nn.Module) -> bool:
    """Whether calling the layer runs PyTorch's own ``linear`` on its ``weight`` and ``bias``, and nothing else."""
    return (
        type(layer) is nn.Linear
        and all([type(part) is nn.Parameter for part in (layer.weight, layer.bias) if part is not None])
        and [nn.Linear.forward, nn.Linear.__call__, nn.functional.linear] == [*_OWN_METHODS, torch._C._nn.linear]
        and not (is_intercepted(layer) or has_global_hook() or has_function_mode())
    )


def untraced(function: Callable[..., Any]) -> Any:
    """Keep torch.compile out of a function that reads its tensors' values, on which it would specialise."""
    return (_disable_dynamo or torch.compiler.disable)(function)
