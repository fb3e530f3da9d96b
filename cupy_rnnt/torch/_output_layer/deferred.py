"""A tensor with a row for each cell, whose values are made only if something needs them.

An output layer is called once, on a ``Deferred`` that stands for the hidden layer. Each operation is seen before it
runs. One in ``RULES`` gives another ``Deferred``. Any other, and so any change in place, first gives values to all the
step's deferred tensors, and then PyTorch goes on as it would unfused.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cupy_rnnt.torch import _private
from cupy_rnnt.torch._output_layer import libraries, rules
from cupy_rnnt.torch._output_layer.replay import Call, Node, own_graph, run_waiting_calls
from cupy_rnnt.torch._output_layer.rules import Form, NotDeferred, defer_only_if
from cupy_rnnt.torch._unfused import Unfusable

# fmt: off
_READS = {  # Of what a tensor knows without its values.
    "shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride", "is_contiguous", "dtype",
    "element_size", "is_floating_point", "is_complex", "device", "get_device", "is_cuda", "is_cpu", "is_meta", "is_mps",
    "is_xpu", "layout", "is_nested", "is_sparse", "is_quantized", "is_leaf", "requires_grad",
}
# fmt: on
_MAKERS = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}
_ORDINARY = Tensor, nn.Parameter  # A subclass may do anything.
_NO_NODE = object()


class Deferred(Tensor):
    form: Form
    call: Call
    # The ordinary tensor of which this is a view, and on which other operations run. An autograd function may not
    # return such a view, so a tensor that comes out of one has None, and stands for itself.
    plain: Tensor | None
    node: Any  # The ``grad_fn`` for which the form stands.
    known: libraries.Known | None  # Until the library's function that made it has been checked.

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _apply(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Run an operation that came from C++. Autograd has already recorded it."""
        with torch.overrides.enable_reentrant_dispatch():  # The values need autograd.
            for tensor in _deferred_among(_private.flattened(args, kwargs)[0]):
                with_values(tensor, function.__name__.partition(".")[0])
        with _private.without_dispatch():
            return function(*args, **(kwargs or {})) if len(kinds) == 1 else NotImplemented

    def fill(self, values: Tensor) -> None:
        with _private.without_subclasses(), _private.without_dispatch():
            _own(self).data = self.data = values


def defer(form: Form, function: Callable[..., Tensor], *operands: Any, view: Tensor | None = None) -> Deferred:
    """Defer ``function(*operands)``, whose result has this form. ``view`` is that result, if PyTorch has made it."""
    call = Call(form.hidden, function, list(operands), form.rows.device)
    with _private.without_subclasses():
        in_function, kind = _private.in_autograd_function(), (form.shape, form.dtype, form.rows.device)
        make_blank = functools.partial(_private.without_memory, Deferred, *kind, plain=not in_function)
        plain = Node.apply(call, make_blank, *map(_own, operands)) if view is None else view
        with torch.enable_grad():
            tensor: Deferred = plain if isinstance(plain, Deferred) else _private.alias(plain, Deferred)
        tensor.plain, tensor.node, tensor.known = None if in_function else plain, tensor.grad_fn, None
        tensor.form, tensor.call, call.result = form, call, weakref.ref(tensor)
        if form.hidden.obstacle:
            run_waiting_calls(form.hidden)
    return tensor


def is_taken_over(tensor: Deferred) -> bool:
    """Whether an unknown autograd function has returned it, or it has changed, so that its form no longer holds."""
    with _private.without_subclasses():
        if (known := tensor.known) is not None:
            tensor.known, tensor.node = None, tensor.grad_fn if known.accepts(tensor.grad_fn, tensor.form) else _NO_NODE
        return tensor.grad_fn is not tensor.node


def form_of(tensor: Any) -> Form | None:
    """The form of a deferred tensor, as long as its step can be fused."""
    is_valid = isinstance(tensor, Deferred) and not tensor.form.hidden.obstacle and not is_taken_over(tensor)
    return tensor.form if is_valid else None


def with_values(tensor: Any, operation: str | None = None) -> Any:
    """An ordinary tensor in place of a deferred one. Naming the operation that needs it allows a warning."""
    if not isinstance(tensor, Deferred):
        return tensor
    hidden = tensor.form.hidden
    if not hidden.obstacle:  # In evaluation, or after a fused loss, reading the logits is no mistake.
        trains = hidden.owner is not None and hidden.owner.training and (hidden.trains or torch.is_grad_enabled())
        warns = bool(operation) and (hidden.in_layer or trains) and not (hidden.is_fused or _private.in_backward())
        hidden.give_up(_obstacle(tensor, operation or "a read"), warns=warns)
    run_waiting_calls(hidden)
    return _private.alias(tensor) if tensor.plain is None else tensor.plain


def _obstacle(tensor: Deferred, operation: str) -> Unfusable:
    modules, frames = zip(*libraries.callers(), strict=True)
    in_function = tensor.form.hidden.trains and _private.in_autograd_function()
    if modules[0] == "torch.utils.hooks":
        return Unfusable("a backward hook needs the gradient of every cell", "remove that hook")
    if is_taken_over(tensor) or (in_function and "torch.utils.checkpoint" in modules):
        cause = "its logits pass a reentrant checkpoint, or another custom autograd function"
        return Unfusable(cause, "pass use_reentrant=False, or take that function out")
    what = "a custom autograd function" if in_function else operation.removeprefix("__").removesuffix("__")
    if not tensor.form.hidden.in_layer:
        return Unfusable(f"{what} is applied to the logits before the loss", "give the logits to the loss alone")
    selves = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name in ("forward", "_call_impl"))
    inside = next((f" in {type(value).__name__}" for value in selves if isinstance(value, nn.Module)), "")
    fix = "use only the operations that docs/joiner.md lists, none in place, and lora_dropout in a single adapter"
    return Unfusable(f"its output layer applies {what}{inside}", fix)


@_private.untraced
def _apply(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = _private.name_of_operation(function)
    with _private.without_subclasses(), contextlib.suppress(NotDeferred):
        if name in libraries.SHARDERS_QUESTIONS and libraries.is_sharder_calling() and form_of(args[0]):
            return libraries.answer_sharder(name, args[0].form, _own(args[0]), *args[1:])
        if name == "_backward_hooks=":  # Autograd resets them when it gives a view a new node.
            return function(*args)
        if name in _READS or (name == "grad_fn" and not args[0].requires_grad):
            return function(*map(_own, args), **kwargs)
        with own_graph():
            return _without_values(function, name, args, kwargs)
    return _on_values(function, name, args, kwargs)


def _without_values(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Give an operation's result with no values, or raise ``NotDeferred``."""
    operands, apply = _private.flattened(args, kwargs)
    tensors, deferred = [each for each in operands if isinstance(each, Tensor)], _deferred_among(operands)
    is_ordinary = all(type(each) in (Deferred, *_ORDINARY) and each.layout == torch.strided for each in tensors)
    defer_only_if(deferred and is_ordinary and not _private.transformed(tensors))
    first, hidden = deferred[0], deferred[0].form.hidden
    # Once there are values, only a checkpoint needs more deferred: its second run must save what its first one did.
    defer_only_if(not hidden.obstacle or _private.has_saving_hooks())
    if len(deferred) == 1 and name in (_MAKERS if operands[0] is first else ("to", "type_as")):
        return apply(function, *map(_empty, operands))  # It only lends its type and device.
    if name == "add_" and operands[0] is first and len(deferred) == 1 and len(operands) == 2:
        return libraries.add_zeros_bias(*operands)
    defer_only_if(not any(map(is_taken_over, deferred)))
    known = libraries.known(function, name, args, kwargs)
    defer_only_if(known or torch.is_grad_enabled() or not any(each.requires_grad for each in deferred))
    rule = known.rule if known else rules.rule_for(name, args, kwargs)
    with torch.set_grad_enabled(hidden.trains if known else torch.is_grad_enabled()):
        form = apply(rule, *(each.form if isinstance(each, Deferred) else each for each in operands))

    if rule is rules.view:
        with _private.without_dispatch():
            view = apply(function, *map(_own, operands))
        form, index = rules.viewed(form, _own(first), view)
        return defer(form, lambda whole: whole.detach()[index], first, view=view)
    if rule is rules.dropout:
        return first if form is first.form else defer(form, functools.partial(hidden.dropped, for_adapter=True), first)
    # An optimizer or a running mean may change a constant before the call is run.
    copies = [each.clone() if type(each) in _ORDINARY else each for each in operands]
    empties = [_empty(each) for each in copies]  # Autocast would cache a parameter's cast, here with no gradient.
    with torch.no_grad():  # No cells at all are enough for PyTorch to check the call, and to choose the result's type.
        like = empties[0] if name == libraries.FOUR_BIT else apply(function, *empties)
    if rule is rules.cast and like is empties[0] and (name != "contiguous" or first.is_contiguous()):
        return first
    result = defer(rules.typed(form, like, rule is rules.cast), functools.partial(apply, function), *copies)
    result.known = known
    return result


def _on_values(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operation on the ordinary tensors behind its deferred operands."""
    operands, apply = _private.flattened(args, kwargs)
    plains = [with_values(each, name or getattr(function, "__name__", "a script")) for each in operands]
    deferred, changes = _deferred_among(operands), name.endswith(("_", "=")) and not name.endswith("__")
    watched = {"register_hook": args[:1], "retain_grad": args[:1], "grad": args[1:2], "backward": kwargs.get("inputs")}
    if any(each.form.hidden.is_fused for each in _deferred_among(_private.flattened(watched.get(name))[0])):
        raise RuntimeError(
            "register_hook, retain_grad or autograd.grad asks for the gradient of a tensor in the joiner after it has "
            "been used, and the fused loss has none to give. Call its retain_grad() as soon as it is made."
        )
    needs_itself = changes or name in watched or getattr(function, "__name__", "") == "__get__"  # A view would not do.
    with _private.without_subclasses():
        if not deferred or (needs_itself and any(each.plain is None for each in deferred)):
            return function(*args, **kwargs)
        if _private.in_autograd_function() and any(each.requires_grad != _own(each).requires_grad for each in deferred):
            raise RuntimeError("A custom autograd function gets a tensor of the joiner after detach_(). Use detach().")
    result = apply(function, *plains)
    if changes and isinstance(target := operands[0], Deferred):
        target.node = _NO_NODE
        target.fill(_own(target))  # Its shape or its memory may have been replaced.
    return next((each for each, plain in zip(operands, plains, strict=True) if plain is result), result)


def _own(operand: Any) -> Any:
    """The tensor that holds an operand's place in autograd's graph."""
    return operand.plain if isinstance(operand, Deferred) and operand.plain is not None else operand


def _empty(operand: Any) -> Any:
    if not isinstance(operand, Deferred):
        return operand
    return torch.empty((0, 1, 1, operand.form.shape[3]), dtype=operand.dtype, device=operand.device)


def _deferred_among(operands: Any) -> list[Deferred]:
    return [operand for operand in operands if isinstance(operand, Deferred)]
