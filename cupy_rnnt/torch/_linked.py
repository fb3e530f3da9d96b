"""A tensor that has a form in place of values, and is a true node of autograd's graph all the same.

The fused loss reads the form and never passes that node. The node serves whatever takes the tensor unseen: custom
autograd functions, reentrant checkpoints and C++ code. Call these functions with tensor subclasses turned off.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from cupy_rnnt.torch import _callers, _private
from cupy_rnnt.torch._forms import Form, Layout, Move
from cupy_rnnt.torch._hidden import Hidden, autocast_type
from cupy_rnnt.torch._history import Ancestry, Recipe, replaced, tensors_in
from cupy_rnnt.torch._unfused import Unfusable, warn_once


@dataclass(eq=False)
class Shared:
    """What a tensor shares with its views."""

    form: Form
    normalised: bool = False  # A log-softmax follows the form. The loss is the same without it.
    narrowed: bool = False  # It is a copy in a type that rounds.
    values: Tensor | None = None
    exposed: bool = False  # Others can change the values, or their gradient, so the form no longer holds.
    form_changes: int = 0
    first_version: int = 0  # Of the values.
    ancestry: Ancestry = field(default_factory=Ancestry)
    recipe: Recipe | None = None
    dependents: list[weakref.ref[Linked]] = field(default_factory=list)  # Its views, and what was made from them.

    @property
    def changes(self) -> int:
        """How often it has been changed in place."""
        return self.form_changes + (0 if self.values is None else _private.version(self.values) - self.first_version)


class Linked(Tensor):
    shared: Shared
    view_layout: Layout
    moves: tuple[Move, ...]  # From the shared array to this view of it.
    parent: Linked | None
    made: Tensor | None  # Its values. A view keeps its own, which may have a hook.
    node: Any  # Its ``grad_fn``, unless a custom autograd function has returned it since.
    node_changes: int  # The changes in place that the node knows of.
    adopt: Callable[[Any], None] | None  # Gets the node of the function that is about to return it, if that is known.


Kind = TypeVar("Kind", bound=Linked)


def new(kind: type[Kind], shared: Shared, layout: Layout, strides: Sequence[int], dtype: torch.dtype) -> Kind:
    """It is yet to be linked."""
    tensor: Kind = _private.without_values(kind, layout.shape, strides, dtype=dtype, device=shared.form.rows.device)
    tensor.shared, tensor.view_layout, tensor.moves, tensor.parent, tensor.adopt = shared, layout, (), None, None
    tensor.made = None
    return tensor


def hidden_of(tensor: Linked) -> Hidden:
    return tensor.shared.form.hidden


def own_form(tensor: Linked) -> Form:
    return tensor.shared.form.part(tensor.view_layout)


def is_taken_over(tensor: Linked) -> bool:
    """Whether an unknown autograd function has returned it, so that its gradient belongs to that function."""
    if tensor.grad_fn is not tensor.node and tensor.adopt:
        tensor.adopt(tensor.grad_fn)
        tensor.node, tensor.adopt = tensor.grad_fn, None
    return tensor.grad_fn is not tensor.node


def is_affine(tensor: Linked) -> bool:
    return not is_taken_over(tensor) and not tensor.shared.exposed


def own_graph() -> contextlib.AbstractContextManager[Any]:
    """Keeps a checkpoint from counting what is saved here, since its second run need not save the same."""
    if _private.has_saving_hooks():
        return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    return contextlib.nullcontext()


@contextlib.contextmanager
def _for_later() -> Iterator[None]:
    """Values are kept, so they must not depend on the modes of whoever asks first."""
    leave_inference = torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()
    with leave_inference, torch.enable_grad(), own_graph():
        yield


def note_obstacle(tensor: Linked, operation: str) -> Unfusable:
    """The first one of its step. A copy is returned, since a traceback on the original would keep the values alive."""
    hidden = hidden_of(tensor)
    if not hidden.obstacle:
        in_function = hidden.in_autograd_function()
        hidden.obstacle = _callers.obstacle(operation, hidden.in_layer, in_function, is_taken_over(tensor))
    return copy.copy(hidden.obstacle)


def values_of(tensor: Linked, operation: str | None, unseen: bool = False) -> Tensor:
    """Make them, once. ``unseen`` says that their gradient will come to the tensor's own node."""
    shared, hidden = tensor.shared, hidden_of(tensor)
    obstacle = note_obstacle(tensor, operation or "a read")
    if hidden.owner is None:
        raise obstacle
    # The loss may never hear of this. In evaluation, or after a fused loss, reading the logits is no mistake.
    in_training = (hidden.trains and hidden.owner.training) or is_taken_over(tensor)
    if operation and in_training and not (hidden.in_layer or hidden.is_fused or _private.in_backward()):
        warn_once(hidden.owner, obstacle)
    if unseen and tensor.requires_grad and tensor.node_changes != shared.changes:
        raise RuntimeError(
            "The output layer changes a tensor in place through one view, and gives another view of it to a custom "
            "autograd function, whose gradient cupy_rnnt cannot follow. Change it out of place."
        )
    if unseen and not shared.exposed:
        shared.ancestry.pass_parents_by()
    with _for_later():
        values = _made(tensor)
        if is_taken_over(tensor):
            values = tensor.made = _Fill.apply(tensor, values.detach())
            tensor.shared, tensor.moves, tensor.parent = Shared(shared.form, values=values, exposed=True), (), None
            tensor.node, tensor.node_changes = tensor.grad_fn, tensor.shared.changes
        # Whoever gets these values may change them unseen, as through ``.data``.
        while shared.dependents:
            if (dependent := shared.dependents.pop()()) is not None:
                _made(dependent)
        return values


def _made(tensor: Linked) -> Tensor:
    shared = tensor.shared
    if tensor.made is None and tensor.parent is not None:
        tensor.made = tensor.moves[-1](_made(tensor.parent))
    elif tensor.made is None:
        tensor.made = shared.values = _first_values(shared)
        shared.first_version, shared.recipe = _private.version(shared.values), None
    return tensor.made


def _first_values(shared: Shared) -> Tensor:
    hidden, recipe = shared.form.hidden, shared.recipe
    if recipe is None or hidden.is_sharded or recipe.changes != _changes(recipe.arguments):
        shared.ancestry.pass_parents_by()
        return _evaluate(shared.form, shared.normalised, hidden.encoder_out, hidden.predictor_out)
    args, kwargs = replaced(recipe.arguments, Linked, _made)
    with torch.autocast(shared.form.rows.device.type, recipe.autocast, enabled=recipe.autocast is not None):
        values: Tensor = recipe.function(*args, **kwargs)
    return values.contiguous()


def _changes(arguments: Any) -> list[int]:
    return [tensor.shared.changes for tensor in tensors_in(arguments, Linked)]


def remember(result: Linked, function: Callable[..., Any] | None, arguments: Any) -> None:
    """Note where it came from, and the function that makes its values from theirs, if there is one."""
    shared = result.shared
    operands = [operand.shared for operand in tensors_in(arguments, Linked)]
    shared.ancestry.parents += [operand.ancestry for operand in operands if operand is not shared]
    if result.parent is not None:
        shared.dependents.append(weakref.ref(result))
    elif function and hidden_of(result).trains and torch.is_grad_enabled() and shared not in operands:
        # An optimizer or a running mean may change a constant without PyTorch counting it.
        copies = replaced(arguments, Tensor, lambda given: given if isinstance(given, Linked) else given.clone())
        shared.recipe = Recipe(function, copies, autocast_type(shared.form.rows.device), _changes(arguments))
        for operand in operands:
            operand.dependents.append(weakref.ref(result))


def take_as_fused(tensor: Linked) -> None:
    hidden_of(tensor).is_fused = True
    tensor.shared.ancestry.pass_by()


def expose(tensor: Linked) -> None:
    tensor.shared.exposed = True
    if not hidden_of(tensor).in_autograd_function():
        with _for_later():
            link_with_parents(tensor)


def _evaluate(form: Form, normalised: bool, encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
    with torch.autocast(form.rows.device.type, enabled=False):
        values = form.values(form.hidden.values(encoder_out, predictor_out))
        return values.log_softmax(-1) if normalised else values


def _moved(moves: tuple[Move, ...], values: Tensor) -> Tensor:
    return functools.reduce(lambda array, move: move(array), moves, values)


def link(tensor: Linked) -> None:
    """Give it a node that is right for what it holds now."""
    shared, hidden = tensor.shared, hidden_of(tensor)
    form, normalised, moves = shared.form, shared.normalised, tensor.moves

    def from_form(rows: Tensor, encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
        return _moved(moves, _evaluate(form._replace(rows=rows), normalised, encoder_out, predictor_out))

    make: Callable[..., Tensor]
    if shared.exposed:
        make, inputs = Tensor.clone, [_made(tensor)]
    else:
        make, inputs = from_form, [form.rows, hidden.encoder_out, hidden.predictor_out]
    if torch.is_grad_enabled() and any(given.requires_grad for given in inputs):
        _Link.apply(tensor, make, *inputs)
    tensor.node, tensor.node_changes = tensor.grad_fn, shared.changes


def link_with_parents(tensor: Linked | None) -> None:
    while tensor is not None:
        link(tensor)
        tensor = tensor.parent


class _Link(torch.autograd.Function):
    """Gives a tensor the gradient of ``make(*inputs)``, which is worked out only if backward comes here."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, make: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.make, ctx.inputs = make, [given.detach() for given in inputs]
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        inputs = [given.detach().requires_grad_() for given in ctx.inputs]
        with torch.enable_grad():
            grads = torch.autograd.grad(ctx.make(*inputs), inputs, upstream, allow_unused=True)
        return None, None, *grads


class _Fill(torch.autograd.Function):
    """A tensor's values, with that tensor's place in the graph."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None
