"""The operations that keep an array affine in the hidden layer, cell by cell. Any other is unknown.

Each rule takes its operation's own arguments, with a ``Form`` for each deferred one, and returns the result's form or
raises ``NotAffine``. It decides from the operation and its shapes, never from values. An argument that a rule does
not name is a ``TypeError``, which counts as unknown too.
"""

from __future__ import annotations

import functools
import math
import operator
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cupy_rnnt.torch import _private
from cupy_rnnt.torch._forms import Form, Layout, Steps, require
from cupy_rnnt.torch._hidden import autocast_type

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
Rule = Callable[..., Form]


class Added(NamedTuple):
    """An operand that, if it is a constant, goes into the bias alone."""

    value: Any


def _map(operation: Callable[..., Tensor], *operands: Any, layout: Layout | None = None) -> Form:
    """Apply an operation that is linear in its forms and added constants together, and leaves the cells' axes alone.

    It gets the rows on an extra first axis, so it must count axes from the end. ``layout`` says where the cells'
    axes are afterwards, if they are not where they were.
    """
    values = [operand.value if isinstance(operand, Added) else operand for operand in operands]
    forms = [value for value in values if isinstance(value, Form)]
    tensors = [value for value in values if isinstance(value, Tensor)]
    first, count = forms[0], max(len(form.rows) for form in forms)
    cells, cell_axes = first.layout.cells, first.layout.cell_axes
    require(all(f.hidden is first.hidden and (f.layout.cells, f.layout.cell_axes) == (cells, cell_axes) for f in forms))
    require(all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors))  # A subclass may compute anything.

    # No rows at all are enough for PyTorch to choose the result's type, under autocast too.
    with torch.no_grad():
        dtype = operation(*[_without_rows(value) for value in values]).dtype
    require(dtype in FLOATS)
    wide = functools.reduce(torch.promote_types, [form.rows.dtype for form in forms], dtype)
    for_bias, for_weights = [], []
    bias: Any
    weights: Any
    for operand, value in zip(operands, values, strict=True):
        if isinstance(value, Form):
            bias, weights = value.with_rows(count).to(wide).split_with_sizes([1, count - 1])
        else:
            bias = weights = value.to(wide) if isinstance(value, Tensor) and value.is_floating_point() else value
            if isinstance(operand, Added) and value is not None:
                weights = torch.zeros_like(bias) if isinstance(bias, Tensor) else 0
        for_bias.append(bias)
        for_weights.append(weights)
    with torch.autocast(first.rows.device.type, enabled=False):
        rows = torch.cat([operation(*for_bias), operation(*for_weights)])

    layout = layout or first.layout
    require(len(rows) == count and rows.dim() == len(layout.shape) + 1)
    shape = list(rows.shape[1:])
    for axis, size in layout.cell_axes.items():
        require(shape[axis] == 1)  # Or a constant differs from cell to cell.
        shape[axis] = size
    autocasts = frozenset().union(*(form.autocasts for form in forms))
    return Form(first.hidden, rows, Layout.of(shape, layout.cells), dtype, autocasts=autocasts)


def _product(operation: Callable[..., Tensor], *operands: Any, layout: Layout | None = None) -> Form:
    form = _map(operation, *operands, layout=layout)
    return form._replace(autocasts=form.autocasts | {autocast_type(form.rows.device)})


def _without_rows(value: Any) -> Any:
    if isinstance(value, Form):
        return value.rows[:0].to(value.dtype)
    return value.detach() if isinstance(value, Tensor) else value  # Or autocast would cache a copy with no gradient.


def _constants(*values: Any) -> None:
    require(not any(isinstance(value, Form) for value in values))


def _channel_axis(form: Form, axis: int | Sequence[int]) -> int:
    """Counted from the end."""
    (single,) = [axis] if isinstance(axis, int) else axis
    rank = len(form.shape)
    require(-rank <= single < rank and single % rank - rank not in form.layout.cell_axes)
    return single % rank - rank


def _each(operation: Callable[..., Tensor], *operands: Any) -> Form:
    """An operation on single entries. Its constants must be the same for all cells."""
    values = [operand.value if isinstance(operand, Added) else operand for operand in operands]
    form = next(value for value in values if isinstance(value, Form))
    narrowed = [_for_one_cell(value, form) for value in values]
    return _map(
        operation, *(Added(new) if isinstance(old, Added) else new for old, new in zip(operands, narrowed, strict=True))
    )


def _for_one_cell(constant: Any, form: Form) -> Any:
    if isinstance(constant, Tensor):
        require(constant.dim() <= len(form.shape))
        for axis, size in form.layout.cell_axes.items():
            if -axis <= constant.dim() and constant.shape[axis] != 1:
                require(constant.shape[axis] == size and not constant.stride(axis))  # It was expanded.
                require(constant.grad_fn or not constant.requires_grad)  # Or each entry has a gradient of its own.
                constant = constant.narrow(axis, 0, 1)
    return constant


def _filled(input: Form, shape: Sequence[int], entry: Tensor) -> Form:
    """An array of this shape, over the cells of ``input``, that has one value everywhere."""
    require(len(shape) == len(input.shape) and entry.dtype in FLOATS and not entry.requires_grad and math.prod(shape))
    require(input.layout.cell_axes and all(shape[axis] == size for axis, size in input.layout.cell_axes.items()))
    layout = Layout.of(shape, input.layout.cells)
    wide = torch.promote_types(entry.dtype, torch.float32)
    rows = entry.new_zeros((1 + input.hidden.width, *layout.cell_shape), dtype=wide)
    rows[0] = entry
    return Form(input.hidden, rows, layout, entry.dtype)


def _filled_like(value: float) -> Rule:
    def rule(input: Form, *, dtype: Any = None, device: Any = None) -> Form:
        return _new_filled(value)(input, input.shape, dtype=dtype, device=device)

    return rule


def _new_filled(value: float) -> Rule:
    def rule(input: Form, *size: Any, dtype: Any = None, device: Any = None) -> Form:
        entry = torch.full((), value, dtype=dtype or input.dtype, device=device or input.rows.device)
        return _filled(input, size if isinstance(size[0], int) else size[0], entry)

    return rule


def _add(input: Any, other: Any, *, alpha: float = 1) -> Form:
    return _each(lambda a, b: torch.add(a, b, alpha=alpha), Added(input), Added(other))


def _sub(input: Any, other: Any, *, alpha: float = 1) -> Form:
    return _add(input, other, alpha=-alpha)


def _mul(input: Any, other: Any) -> Form:
    require(isinstance(input, Form) != isinstance(other, Form))
    return _each(operator.mul, input, other)


def _div(input: Form, other: Any) -> Form:
    _constants(other)
    return _each(operator.truediv, input, other)


def _masked_fill(input: Form, mask: Tensor, value: Any) -> Form:
    _constants(mask, value)
    return _each(torch.masked_fill, input, mask, Added(value))


def _where(condition: Tensor, input: Any, other: Any) -> Form:
    _constants(condition)
    require(condition.dtype == torch.bool)
    return _each(torch.where, condition, Added(input), Added(other))


def _copy(input: Form, other: Any) -> Form:
    return _each(lambda a, b: a.clone().copy_(torch.as_tensor(b, dtype=a.dtype)), input, Added(other))


def linear(input: Form, weight: Tensor, bias: Any = None) -> Form:
    _constants(weight, bias)
    _channel_axis(input, -1)
    require(weight.dim() == 2 and (bias is None or bias.dim() == 1))

    def product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if input.is_hidden and len(rows) == input.hidden.width > 1:  # They are the identity.
            return weight.T.reshape(*rows.shape[:-1], -1)
        return functional.linear(rows, weight, bias)

    return _product(product, input, weight, Added(bias))


def _last_two_swapped(view: Tensor) -> Tensor:
    return view.mT


def _matmul(input: Any, other: Any) -> Form:
    if isinstance(other, Form):  # A weight on the left, of columns that each hold one cell.
        require(input.dim() == 2)
        return linear(other.moved(_last_two_swapped), input).moved(_last_two_swapped)
    if other.dim() == 1:
        return linear(input, other[None]).moved(lambda view: view.squeeze(-1))
    require(other.dim() == 2)
    return linear(input, other.T)


def _addmm(input: Any, mat1: Form, mat2: Tensor) -> Form:
    product = _matmul(mat1, mat2)
    return _add(product, input)._replace(dtype=product.dtype)


def _convolution(function: Callable[..., Tensor]) -> Rule:
    """A kernel of size 1, with the channels on the second axis."""

    def rule(
        input: Form, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, _: Any = 1, groups: int = 1
    ) -> Form:
        _constants(weight, bias)
        _channel_axis(input, 1)
        steps, margins = ({value} if isinstance(value, int | str) else set(value) for value in (stride, padding))
        require(
            weight.dim() == len(input.shape)
            and set(weight.shape[2:]) == steps == {1}
            and margins <= {0, "same", "valid"}
        )

        def product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return torch.unflatten(function(rows.flatten(0, 1), weight, bias, groups=groups), 0, rows.shape[:2])

        return _product(product, input, weight, Added(bias))

    return rule


def _einsum(equation: str, *operands: Any) -> Form:
    """The cells' axes must pass through, and meet no constant."""
    operands = tuple(operands[0]) if type(operands[0]) in (list, tuple) else operands
    ((place, form),) = [pair for pair in enumerate(operands) if isinstance(pair[1], Form)]
    extra, *spare = (letter for letter in string.ascii_letters if letter not in equation)
    left, result = equation.replace(" ", "").split("->")
    terms = left.split(",")
    unnamed = "".join(spare[: len(form.shape) - len(terms[place].replace("...", ""))])
    own, result = terms[place].replace("...", unnamed), result.replace("...", unnamed)
    others = "".join(terms[:place] + terms[place + 1 :])
    strides = {letter: stride for letter, stride in zip(own, form.layout.cells.strides, strict=True) if stride}
    require("." not in others and all(own.count(x) == result.count(x) == 1 and x not in others for x in strides))
    shape = [form.shape[own.index(letter)] if letter in strides else 1 for letter in result]
    cells = Steps(tuple(strides.get(letter, 0) for letter in result), form.layout.cells.offset)
    terms[place] = extra + own
    operation = functools.partial(torch.einsum, f"{','.join(terms)}->{extra}{result}")
    return _product(operation, *operands, layout=Layout.of(shape, cells))


def _cat(tensors: Sequence[Any], dim: int = 0) -> Form:
    require(all(isinstance(tensor, Form) for tensor in tensors))
    axis = _channel_axis(tensors[0], dim)
    return _map(lambda *parts: torch.cat(parts, axis), *tensors)


def _stack(tensors: Sequence[Form], dim: int = 0) -> Form:
    return _cat([form.moved(lambda view: view.unsqueeze(dim)) for form in tensors], dim)


def _tensordot(input: Form, other: Tensor, dims: Any, out: None = None) -> Form:
    _constants(other)
    (own,), (theirs,) = ([-1], [0]) if dims == 1 else dims
    require(out is None and _channel_axis(input, own) == -1)
    return linear(input, other.movedim(theirs, -1))


def _into(function: Callable[..., Tensor]) -> Rule:
    def rule(input: Form, dim: int, index: Tensor, source: Form) -> Form:
        _constants(index)
        require(isinstance(source, Form))
        axis = _channel_axis(input, dim)
        return _map(lambda rows, part: function(rows, axis, index, part), input, source)

    return rule


def _repeat(input: Form, *counts: Any) -> Form:
    counts = counts if isinstance(counts[0], int) else tuple(counts[0])
    require(len(counts) == len(input.shape))
    return _map(lambda rows: rows.repeat(1, *counts), input)


def _along(function: Callable[..., Tensor], input: Form, dim: Any, *rest: Any) -> Form:
    axis = _channel_axis(input, dim)
    _constants(*[value.value if isinstance(value, Added) else value for value in rest])
    return _map(lambda rows, *rest: function(rows, axis, *rest), input, *rest)


def _reduction(function: Callable[..., Tensor]) -> Rule:
    def rule(input: Form, dim: Any, keepdim: bool = False) -> Form:
        kept = _along(lambda rows, axis: function(rows, axis, keepdim=True), input, dim)
        return kept if keepdim else kept.moved(lambda view: view.squeeze(dim))

    return rule


def _pad(input: Form, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Form:
    require(len(pad) == 2)
    return _along(lambda rows, _, value: functional.pad(rows, pad, mode, value), input, -1, Added(value))


def _last_index(input: Form, index: Any) -> Any:
    """The list or tensor with which ``index`` picks along the last axis."""
    *before, last = index
    require(all(item is Ellipsis or (isinstance(item, slice) and item == slice(None)) for item in before))
    require(any(item is Ellipsis for item in before) or len(index) == len(input.shape))
    _constants(last)
    require(torch.as_tensor(last).dim() == 1)
    _channel_axis(input, -1)
    return last


def _get(input: Form, index: Any) -> Form:
    last = _last_index(input, index)
    return _map(lambda rows: rows[..., last], input)


def put(input: Form, index: Any, value: Any) -> Form:
    """``input`` after ``input[index] = value``."""
    last = _last_index(input, index)
    require(not isinstance(value, Tensor) or value.dim() <= 1)

    def replaced(rows: Tensor, value: Any) -> Tensor:
        rows = rows.clone()
        rows[..., last] = value
        return rows

    return _map(replaced, input, Added(value))


def _batch_norm(
    input: Form,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Form:
    """With fixed statistics."""
    _constants(running_mean, running_var, weight, bias)
    require(not training)
    shape = -1, *[1] * (-_channel_axis(input, 1) - 1)
    scale = (1 if weight is None else weight) * (running_var.to(input.rows.dtype) + eps).rsqrt()
    shift = (0 if bias is None else bias) - running_mean * scale
    return _add(_mul(input, scale.view(shape)), shift.view(shape))._replace(dtype=input.dtype)


def _idle_dropout(input: Form, p: float = 0.5, training: bool = True, inplace: bool = False) -> Form:
    require(not training or not p)
    return input


def _dropout(input: Form, p: float = 0.5, training: bool = True, inplace: bool = False) -> Form:
    """The fused loss can draw one more mask over the hidden layer. That serves ``lora_dropout``."""
    hidden = input.hidden
    if not training or not p:
        return input
    require(input.is_hidden and p in hidden.lora_dropouts and p < 1 and not inplace)
    is_first = hidden.in_layer and not hidden.adapter_dropout
    is_repeated = _private.in_backward() and not hidden.in_layer and hidden.adapter_dropout == p  # By a checkpoint.
    require(is_first or is_repeated)
    hidden.adapter_dropout = p
    identity = input.rows[1:].detach()
    rows = torch.cat([torch.zeros_like(input.rows), identity])
    return input.alone()._replace(rows=rows, is_hidden=False)


RULES: dict[str, Rule] = {
    "add": _add,
    "sub": _sub,
    "subtract": _sub,
    "__rsub__": lambda input, other: _add(_mul(input, -1), other),
    "neg": lambda input: _mul(input, -1),
    "positive": lambda input: input,
    "addcmul": lambda input, first, second, value=1: _add(input, _mul(first, second), alpha=value),
    "lerp": lambda input, end, weight: _add(_mul(_sub(end, input), weight), input),
    "mul": _mul,
    "multiply": _mul,
    "div": _div,
    "divide": _div,
    "true_divide": _div,
    "masked_fill": _masked_fill,
    "where": _where,
    "copy": _copy,
    "fill": _copy,
    "zero": lambda input: _copy(input, 0),
    "linear": linear,
    "matmul": _matmul,
    "linalg_matmul": _matmul,
    "tensordot": _tensordot,
    "mm": _matmul,
    "addmm": _addmm,
    "conv1d": _convolution(functional.conv1d),
    "conv2d": _convolution(functional.conv2d),
    "einsum": _einsum,
    "cat": _cat,
    "stack": _stack,
    "repeat": _repeat,
    "repeat_interleave": lambda input, repeats, dim: _along(
        lambda rows, axis: rows.repeat_interleave(repeats, axis), input, dim
    ),
    "index_add": _into(torch.index_add),
    "index_copy": _into(torch.index_copy),
    "zeros_like": _filled_like(0),
    "ones_like": _filled_like(1),
    "full_like": lambda input, fill_value, **kind: _filled_like(fill_value)(input, **kind),
    "new_zeros": _new_filled(0),
    "new_ones": _new_filled(1),
    "new_full": lambda input, size, fill_value, **kind: _new_filled(fill_value)(input, size, **kind),
    "concat": _cat,
    "concatenate": _cat,
    "flip": lambda input, dims: _along(lambda rows, axis: rows.flip(axis), input, dims),
    "roll": lambda input, shifts, dims: _along(lambda rows, axis: rows.roll(shifts, axis), input, dims),
    "cumsum": lambda input, dim: _along(torch.cumsum, input, dim),
    "index_select": lambda input, dim, index: _along(torch.index_select, input, dim, index),
    "index_fill": lambda input, dim, index, value: _along(torch.index_fill, input, dim, index, Added(value)),
    "sum": _reduction(torch.sum),
    "mean": _reduction(torch.mean),
    "pad": _pad,
    "__getitem__": _get,
    "batch_norm": _batch_norm,
    "dropout": _dropout,
    **dict.fromkeys(["dropout1d", "dropout2d", "alpha_dropout"], _idle_dropout),
}
