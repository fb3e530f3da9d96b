"""The operations that are deferred, each with the rule that gives its result as an affine map of the hidden layer.

A rule takes its operation's arguments, with a ``Form`` for each deferred tensor. It decides from them and their shapes,
never from values. A call with an argument that the rule does not name is not deferred.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cupy_rnnt.torch._functional import draw_seed
from cupy_rnnt.torch._output_layer.hidden import Hidden, autocast_type


class NotDeferred(Exception):
    """The operation must run on values."""


def defer_only_if(condition: object) -> None:
    if not condition:
        raise NotDeferred


class Form(NamedTuple):
    """The array ``bias + hidden @ weight.T + dropped_for_adapter(hidden) @ adapter_weight.T``.

    ``rows`` is [1 + H, classes]: the bias, then the transposed weight. With dropout in an adapter, H more rows hold
    the adapter's. They are float32 or wider whatever ``dtype`` is, so no half type rounds them on the way.
    """

    hidden: Hidden
    rows: Tensor
    sides: tuple[Tensor, Tensor]  # encoder_out, perhaps without its last frames, and predictor_out.
    dtype: torch.dtype
    products: frozenset[torch.dtype | None] = frozenset()  # The autocast type of each matrix product so far.
    is_hidden: bool = False  # The map is the identity.
    is_rounded: bool = False  # It has just been cast to a narrower type.
    is_normalised: bool = False  # A log-softmax follows the map. The loss is the same without it.

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.hidden.shape[0], self.sides[0].shape[1], self.hidden.shape[2], self.rows.shape[1]


Rule = Callable[..., Form]


def _mapped(rows: Tensor, *operands: Any) -> Form:
    """The form that has these rows, and is made of these operands."""
    first, *_ = forms = [operand for operand in operands if isinstance(operand, Form)]
    for form in forms:
        defer_only_if(form.hidden is first.hidden and form.shape[1] == first.shape[1] and not form.is_normalised)
    return Form(first.hidden, rows, first.sides, first.dtype, frozenset().union(*(form.products for form in forms)))


def _row(constant: Any, rows: Tensor) -> Tensor:
    """A constant that is the same for every cell, as one row."""
    if isinstance(constant, Real):
        return rows.new_full((1, 1), float(constant))
    defer_only_if(isinstance(constant, Tensor) and constant.dim() <= 4 and set(constant.shape[:-1]) <= {1})
    return constant.reshape(1, -1).to(rows)  # type: ignore[no-any-return]


def _aligned(*operands: Any) -> list[Tensor]:
    """The rows of each operand, as many for all. A constant is a bias with no weight."""
    longest = max((operand.rows for operand in operands if isinstance(operand, Form)), key=len)
    each = (operand.rows if isinstance(operand, Form) else _row(operand, longest) for operand in operands)
    return [functional.pad(rows, (0, 0, 0, len(longest) - len(rows))) if rows is not longest else rows for rows in each]


def linear(input: Any, weight: Any, bias: Any = None) -> Form:
    defer_only_if(isinstance(input, Form) and isinstance(weight, Tensor) and weight.dim() == 2)
    transposed = weight.to(input.rows).T
    with torch.autocast(transposed.device.type, enabled=False):
        rows = functional.pad(transposed, (0, 0, 1, 0)) if input.is_hidden else input.rows @ transposed
    form = _mapped(rows, input)._replace(products=input.products | {autocast_type(rows.device)})
    return form if bias is None else add(form, bias)


def _matmul(input: Any, other: Any) -> Form:
    defer_only_if(isinstance(other, Tensor) and other.dim() == 2)
    return linear(input, other.T)


def add(input: Any, other: Any, *, alpha: Any = 1) -> Form:
    defer_only_if(isinstance(alpha, Real))
    return _mapped(torch.add(*_aligned(input, other), alpha=alpha), input, other)


def _scaled(scale: Callable[..., Tensor], input: Any, constant: Any) -> Form:
    defer_only_if(isinstance(input, Form))
    return _mapped(scale(input.rows, _row(constant, input.rows)), input)


def _cat(tensors: Sequence[Any], dim: Any = 0) -> Form:
    defer_only_if(dim in (-1, 3) and all(isinstance(part, Form) and part.products for part in tensors))
    return _mapped(torch.cat(_aligned(*tensors), 1), *tensors)


def dropout(input: Form, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Form:
    """Defer ``lora_dropout``, for which the fused loss can draw one more mask over the hidden layer."""
    if not training or not p:
        return input
    hidden = input.hidden
    defer_only_if(input.is_hidden and p == hidden.adapter_dropout < 1 and not inplace)
    ticket = int(draw_seed())  # A checkpoint that runs this call again draws the same one. Another call does not.
    if hidden.adapter_ticket is None and hidden.in_layer:
        hidden.adapter_ticket, hidden.seed = ticket, ticket if hidden.seed is None else hidden.seed
    defer_only_if(ticket == hidden.adapter_ticket)
    return _mapped(functional.pad(input.rows, (0, 0, hidden.shape[3], 0)), input)


def cast(input: Any, *target: Any, memory_format: Any = torch.preserve_format, **options: Any) -> Form:
    """Keep the map. The result's type and device are PyTorch's choice, as they are for every rule."""
    defer_only_if(isinstance(input, Form) and memory_format in (torch.preserve_format, torch.contiguous_format))
    return input  # type: ignore[no-any-return]


def view(input: Any, *index: Any, **options: Any) -> Form:
    """Let through what can only be a view. PyTorch works out which entries it has."""
    items = index[0] if index and isinstance(index[0], tuple) else index[:1]
    defer_only_if(isinstance(input, Form) and all(item is ... or type(item) in (int, slice) for item in items))
    return input  # type: ignore[no-any-return]


def viewed(form: Form, whole: Tensor, part: Tensor) -> tuple[Form, Any]:
    """The form of a view that keeps the first frames and a slice of the classes, and its index."""
    defer_only_if(part.dim() == 4 and part.numel() and part.stride()[:3] == whole.stride()[:3])
    defer_only_if(part.shape[0] == whole.shape[0] and part.shape[2] == whole.shape[2])
    start, step = (part.storage_offset() - whole.storage_offset()) / whole.stride(3), part.stride(3) // whole.stride(3)
    last = start + (part.shape[3] - 1) * step
    defer_only_if(last <= whole.shape[3] - 1 and (form.products or part.shape == whole.shape))
    every, frames, classes = slice(None), slice(part.shape[1]), slice(int(start), int(last) + 1, step)
    sides = form.sides[0][:, frames], form.sides[1]
    return form._replace(rows=form.rows[:, classes], sides=sides), (every, frames, every, classes)


def typed(form: Form, like: Any, is_cast: bool) -> Form:
    """The form with the type and the device that PyTorch has chosen for a result."""
    defer_only_if(getattr(like, "dtype", None) in (torch.float16, torch.bfloat16, torch.float32, torch.float64))
    old, new, own = (torch.finfo(dtype).eps for dtype in (form.dtype, like.dtype, form.hidden.dtype))
    defer_only_if(not (form.is_rounded and form.hidden.in_layer and new < old))  # A way to round on purpose.
    rows = form.rows.to(like.device, torch.promote_types(form.rows.dtype, like.dtype))
    return form._replace(rows=rows, dtype=like.dtype, is_rounded=form.is_rounded or (is_cast and new > max(old, own)))


RULES: dict[str, Rule] = {
    "linear": linear,
    "matmul": _matmul,
    "add": add,
    "sub": lambda input, other, *, alpha=1: add(input, other, alpha=-alpha),
    "__rsub__": lambda input, other: add(other, input, alpha=-1),
    "mul": lambda input, other: _scaled(torch.mul, *((input, other) if isinstance(input, Form) else (other, input))),
    "neg": lambda input: _scaled(torch.mul, input, -1),
    "div": lambda input, other: _scaled(torch.div, input, other),
    "cat": _cat,
    "dropout": dropout,
    **dict.fromkeys(["to", "type", "type_as", "double", "float", "half", "bfloat16", "cpu", "cuda"], cast),
    **dict.fromkeys(["clone", "contiguous"], cast),
    **dict.fromkeys(["__getitem__", "narrow", "squeeze"], view),
}
_signature = functools.cache(inspect.signature)


def rule_for(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Rule:
    try:
        _signature(RULES[name]).bind(*args, **kwargs)
    except (KeyError, TypeError):
        raise NotDeferred from None
    return RULES[name]
