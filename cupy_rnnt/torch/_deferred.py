"""A tensor with a row for each cell, whose values are made only if something needs them.

An output layer is called once, on a ``Deferred`` that stands for the hidden layer and has its true shape. Each
operation is seen before it runs. One that is known to be affine gives another ``Deferred``. For any other the values
are made, and the layer goes on as it would unfused. So nothing is guessed, and nothing is undone or run twice.
"""

from __future__ import annotations

import contextlib
import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cupy_rnnt.torch import _callers, _linked, _private
from cupy_rnnt.torch._forms import Form, Layout, Move, NotAffine, moved_strides, on_shadows, require
from cupy_rnnt.torch._history import replaced, tensors_in
from cupy_rnnt.torch._linked import Linked, Shared, hidden_of, own_form
from cupy_rnnt.torch._rules import FLOATS, RULES, Rule, put
from cupy_rnnt.torch._unfused import Unfusable

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# fmt: off
_READS = {
    "shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride", "is_contiguous", "dtype",
    "element_size", "is_floating_point", "is_complex", "device", "get_device", "is_cuda", "is_cpu", "is_meta", "is_mps",
    "is_xpu", "layout", "is_nested", "is_sparse", "is_quantized",
}
_OWN_READS = {"is_leaf", "requires_grad", "_base", "__hash__"}
_MAKERS = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "clone", "contiguous"}
_MOVES = {
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose",
    "swapaxes", "movedim", "t", "T", "mT", "narrow", "select", "split", "chunk", "tensor_split", "unbind",
    "expand", "expand_as", "__getitem__",
}
# fmt: on
_BUILT_IN = types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType
# If the arguments are at fault, the operation on values raises PyTorch's own error.
_UNKNOWN = NotAffine, TypeError, ValueError, IndexError, AttributeError, RuntimeError


class Deferred(Linked):
    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _apply(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """An operation that came from C++. Autograd has already recorded it."""
        name = function.__name__.partition(".")[0]
        with torch.overrides.enable_reentrant_dispatch(), _private.without_subclasses():  # The values need autograd.
            given = _replaced((args, kwargs or {}), lambda each: _linked.values_of(each, name, unseen=True).detach())
        return function(*given[0], **given[1])


def defer(form: Form, *, normalised: bool = False, narrowed: bool = False) -> Deferred:
    with _private.without_subclasses():
        tensor = _linked.new(Deferred, Shared(form, normalised, narrowed), form.layout, _dense(form.shape), form.dtype)
        _linked.link(tensor)
    return tensor


def form_of(tensor: Deferred) -> Form:
    """The form that gives the same loss. Raise ``Unfusable`` if any values have been needed."""
    with _private.without_subclasses():
        if hidden_of(tensor).obstacle or _linked.is_taken_over(tensor):
            raise _linked.note_obstacle(tensor, "the loss")
    return own_form(tensor)


def stored(tensor: Any) -> Any:
    """An ordinary tensor in place of a deferred one."""
    if not isinstance(tensor, Deferred):
        return tensor
    with _private.without_subclasses():
        values = _linked.values_of(tensor, None)
        _linked.expose(tensor)
    return values


def log_softmax(logits: Tensor) -> Tensor:
    """Over the classes, for a loss that normalises again."""
    if isinstance(logits, Deferred):
        with contextlib.suppress(Unfusable), _linked.own_graph():
            dtype = _empty_like(logits).log_softmax(-1).dtype  # Autocast may widen it.
            normalised = defer(form_of(logits).alone()._replace(dtype=dtype), normalised=True)
            _linked.remember(normalised, Tensor.log_softmax, ((logits, -1), {}))
            return normalised
    return logits.log_softmax(-1)


@_private.untraced
def _apply(function: Any, args: Arguments, kwargs: Keywords) -> Any:
    name, tensors = _name_of(function), _deferred_in((args, kwargs))
    with _private.without_subclasses():
        if name == "requires_grad" and _callers.is_sharder() and _linked.is_affine(args[0]):
            return bool(_trained_parts(args[0]))
        if name in _READS:  # The values may have changed their shape in place.
            args = _replaced(
                args, lambda tensor: tensor.made if tensor.shared.exposed and tensor.made is not None else tensor
            )
        if name in _READS or name in _OWN_READS or not tensors:
            return function(*args, **kwargs)
        if all([_linked.is_affine(tensor) for tensor in tensors]):
            with contextlib.suppress(*_UNKNOWN), _linked.own_graph():
                result = _without_values(function, name, args, kwargs)
                # What a sharder or a quantised product did cannot be done again, nor can a draw.
                can_repeat = name and name != "dropout" and not hidden_of(tensors[0]).in_autograd_function()
                for made in _deferred_in(args[0] if name == "__setitem__" else result):
                    _linked.remember(made, function if can_repeat else None, (args, kwargs))
                return result
    # From here, other tensor subclasses among the arguments have their say.
    is_model = len(tensors) == 1 and not (args and isinstance(args[0], Deferred))  # For another tensor to be like.
    if name.endswith("_as") and name in _MOVES and is_model:
        return getattr(args[0], name.removesuffix("_as"))(tensors[0].shape)
    if (name in ("to", "type_as") and is_model) or (name in _MAKERS and len(tensors) == 1 and not is_model):
        args, kwargs = _replaced((args, kwargs), _empty_like)
        return function(*args, **kwargs)
    return _with_values(function, name or getattr(function, "__name__", "a script"), args, kwargs)


def _with_values(function: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    tensors = _deferred_in((args, kwargs))
    unseen = hidden_of(tensors[0]).in_autograd_function()
    with _private.without_subclasses():
        values = {id(tensor): _linked.values_of(tensor, name, unseen) for tensor in tensors}
    if name in ("register_hook", "retain_grad") and not _callers.is_sharder():
        tensors[0].shared.ancestry.add_hook()
    if function in (torch.autograd.grad, torch.autograd.backward):
        for tensor in _deferred_in((args[1:2], kwargs.get("inputs"))):
            tensor.shared.ancestry.add_hook()
    changes = [tensor.shared.changes for tensor in tensors]
    args, kwargs = _replaced((args, kwargs), lambda tensor: values[id(tensor)])
    result = function(*args, **kwargs)
    for tensor, before in zip(tensors, changes, strict=True):
        if not _is_apart(result, values[id(tensor)]) or tensor.shared.changes != before:
            with _private.without_subclasses():
                _linked.expose(tensor)
        if result is values[id(tensor)] and _is_in_place(name):
            with _private.without_subclasses():
                result = tensor if result.shape == tensor.shape else result
    return result


def _is_apart(result: Any, values: Tensor) -> bool:
    """Whether the result is a new tensor, and so no view of the values, nor a handle on their gradient."""
    if type(result) is not Tensor or result.layout != torch.strided:
        return False
    return result.untyped_storage().data_ptr() != values.untyped_storage().data_ptr()


def _without_values(function: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Or raise one of ``_UNKNOWN``, before anything is changed."""
    first, *others = _deferred_in((args, kwargs))
    in_function = hidden_of(first).in_autograd_function()
    if name == "register_hook" and _callers.is_sharder():
        hidden_of(first).is_sharded = True
        handles = [part.register_hook(args[1]) for part in _trained_parts(first)]  # type: ignore[no-untyped-call]
        return handles[0]
    if name in ("view_as", "detach") and in_function and _callers.is_sharder():
        return _marked(first)
    trains = any(tensor.requires_grad for tensor in (first, *others))
    require(in_function or torch.is_grad_enabled() or not trains)  # A form cannot say that it has no gradient.
    if rule := _callers.library_rule(function, name.removesuffix("_")):
        with torch.set_grad_enabled(in_function or torch.is_grad_enabled()):
            result = _by_rule(rule, name, args, kwargs)
        result.adopt = (lambda node: None) if in_function else None
        return result
    require(not in_function)
    if name == "detach" and not trains and _callers.is_sharder():
        return _view(first, lambda array: array)
    if name == "grad_fn" and not trains:
        return None
    if name == "requires_grad_" and trains and all([*args[1:], *kwargs.values()]):
        return first
    if name == "__setitem__":
        return _set(*args)
    if name in _MOVES and args[0] is first and (name != "__getitem__" or _is_basic(args[1])):
        return _move(function, name, args, kwargs)
    if name in _CASTS and args[0] is first:
        return _cast(function, name, args, kwargs)
    if name == "where" and isinstance(function, types.MethodDescriptorType):
        args = args[1], args[0], *args[2:]
    rule = RULES.get(name.removesuffix("_") if _is_in_place(name) else name)
    if rule is None:
        raise NotAffine
    return _by_rule(rule, name, args, kwargs)


def _by_rule(rule: Rule, name: str, args: Arguments, kwargs: Keywords) -> Any:
    require(not any(tensor.shared.normalised for tensor in _deferred_in((args, kwargs))))
    forms, options = _replaced((args, kwargs), own_form)
    form = rule(*forms, **options)
    if _is_in_place(name):
        return _overwrite(args[0], form)
    return args[0] if args and form is forms[0] else defer(form)


def _overwrite(target: Deferred, form: Form) -> Deferred:
    shared, old = target.shared, target.shared.form
    has_every_cell = math.prod(target.view_layout.cell_axes.values()) == math.prod(old.layout.cell_axes.values())
    require(has_every_cell and form.shape == target.view_layout.shape and shared.values is None)
    rows = old.with_rows(max(len(form.rows), len(old.rows))).clone(memory_format=torch.contiguous_format)
    new = old._replace(rows=rows, is_hidden=False)
    new.part(target.view_layout).rows.copy_(form.with_rows(len(rows)))
    shared.form, shared.narrowed, shared.recipe = new, False, None
    shared.form_changes += 1
    _linked.link_with_parents(target)
    return target


def _set(target: Deferred, index: Any, value: Any) -> None:
    if _is_basic(index):
        _by_rule(RULES["copy"], "copy_", (_view(target, lambda array: array[index]), value), {})
    else:
        _by_rule(put, "put_", (target, index, value), {})


def _move(function: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    tensor, *rest = args
    if name.endswith("_as"):
        function, rest = getattr(Tensor, name.removesuffix("_as")), [rest[0].shape]
    require(not _deferred_in((rest, kwargs)))
    # A tensor here is a length.
    rest = [int(value) if isinstance(value, Tensor) else value for value in rest]
    kwargs = {key: int(value) if isinstance(value, Tensor) else value for key, value in kwargs.items()}

    def move(array: Tensor, part: int | None = None) -> Any:
        moved = function(array, *rest, **kwargs)
        return moved if part is None else moved[part]

    with on_shadows():
        parts = move(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"))
    if isinstance(parts, Tensor):
        return _view(tensor, move)
    return tuple(_view(tensor, functools.partial(move, part=part)) for part in range(len(parts)))


def _view(tensor: Deferred, move: Move) -> Deferred:
    strides = moved_strides(tensor.shape, tensor.stride(), move)
    if strides is None:
        require(not tensor.shared.normalised)
        return defer(own_form(tensor).moved(move))
    return _derived(tensor, move, tensor.view_layout.moved(move, tensor.dtype), strides, tensor.dtype)


def _derived(parent: Deferred, move: Move, layout: Layout, strides: Sequence[int], dtype: torch.dtype) -> Deferred:
    tensor = _linked.new(Deferred, parent.shared, layout, strides, dtype)
    tensor.parent, tensor.moves = parent, (*parent.moves, move)
    _linked.link(tensor)
    return tensor


def _cast(function: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    tensor = args[0]
    empties, options = _replaced((args, kwargs), _empty_like)
    like = function(*empties, **options)
    if not isinstance(like, Tensor):  # The name of its type.
        return like
    if like is empties[0] and (name != "contiguous" or tensor.is_contiguous()):
        return tensor
    require(like.dtype in FLOATS)
    if tensor.shared.normalised:
        require(like.device == tensor.device and name != "clone")
        layout = tensor.view_layout
        return _derived(tensor, lambda array: array.to(like).contiguous(), layout, _dense(layout.shape), like.dtype)
    form = own_form(tensor).alone()
    old, new, hidden = (torch.finfo(dtype).eps for dtype in (form.dtype, like.dtype, form.hidden.dtype))
    # To a narrower type and straight back is a way to round on purpose.
    require(not (tensor.shared.narrowed and form.hidden.in_layer and new < old))
    rows = form.rows.to(like.device, torch.promote_types(form.rows.dtype, like.dtype))
    return defer(form._replace(rows=rows, dtype=like.dtype), narrowed=new > max(old, hidden))


def _trained_parts(tensor: Deferred) -> list[Tensor]:
    """Where backward enters the module that returns this: at the rows, and for the whole joiner at the sides too."""
    form = tensor.shared.form
    parts = [form.rows] if form.hidden.in_layer else [form.rows, form.hidden.encoder_out, form.hidden.predictor_out]
    return [part for part in parts if part.requires_grad]


def _marked(tensor: Deferred) -> Deferred:
    """The result of a sharder's autograd function. No gradient will pass its node, so a hook calls it in its turn."""
    with torch.enable_grad():
        if tensor.shared.normalised:
            marked = _view(tensor, lambda array: array)
        else:
            form = own_form(tensor).alone()
            marked = defer(form._replace(rows=form.rows.view_as(form.rows)))
    hidden_of(marked).is_sharded = True
    parts = _trained_parts(marked)[:1]

    def adopt(node: Any) -> None:
        def call(gradient: Tensor) -> None:
            node.apply(None)

        for part in parts:
            part.register_hook(call)  # type: ignore[no-untyped-call]

    marked.adopt = adopt
    return marked


def _name_of(function: Any) -> str:
    """Empty for what is not PyTorch's own, which may have any name."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "")
    in_python = getattr(function, "__module__", None) in ("torch._tensor", "torch.functional", "torch.nn.functional")
    return name if in_python or isinstance(function, _BUILT_IN) else ""


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _is_basic(index: Any) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    return all(item is None or item is Ellipsis or type(item) in (int, slice) for item in items)


def _dense(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def _deferred_in(arguments: Any) -> list[Deferred]:
    return list(tensors_in(arguments, Deferred))


def _replaced(arguments: Any, replace: Callable[[Deferred], Any]) -> Any:
    return replaced(arguments, Deferred, replace)
