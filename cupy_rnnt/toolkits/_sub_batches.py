"""Joining NeMo's sub-batches again, where one fused call gives the same loss and gradients as several."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from cupy_rnnt.torch import _private
from cupy_rnnt.torch._output_layer import over, shared_rows, take_sides


class Run:
    """Sub-batches, one after another, that have the same output layer. ``start`` is the first utterance's number."""

    def __init__(self, first: Tensor, start: int) -> None:
        self.first, self.start, self.rows = first, start, shared_rows(first)
        self.sides = [] if self.rows is None else [take_sides(first, first, 0)]  # None can follow if it is empty.

    def add(self, logits: Tensor, start: int) -> bool:
        """Add the next sub-batch, if its layer had the same weights, which came from the same parameters."""
        rows = shared_rows(logits)
        if rows is None or self.rows is None or not (torch.equal(self.rows, rows) and _same_graph(self.rows, rows)):
            return False
        self.sides.append(take_sides(logits, self.first, start - self.start))
        return True

    def joined(self) -> Tensor:
        if len(self.sides) < 2:
            return self.first
        return over(self.first, *(_padded_together(parts) for parts in zip(*self.sides, strict=True)))


def _padded_together(parts: tuple[Tensor, ...]) -> Tensor:
    longest = max(part.shape[1] for part in parts)
    return torch.cat([nn.functional.pad(part, (0, 0, 0, longest - part.shape[1])) for part in parts])


def _same_graph(first: Tensor, second: Tensor) -> bool:
    """Whether a gradient given to either would reach the same parameters in the same way."""
    pairs: list[tuple[Any, Any]] = [(first.grad_fn, second.grad_fn)]
    seen = set()
    while pairs:
        one, other = pair = pairs.pop()
        if one is other or pair in seen:
            continue
        seen.add(pair)
        is_opaque = isinstance(one, torch.autograd.function.FunctionCtx)  # A custom function may keep anything.
        if type(one) is not type(other) or is_opaque or not 0 < len(one.next_functions) == len(other.next_functions):
            return False
        if not _same(_private.saved_by(one), _private.saved_by(other)):
            return False
        for (node, output), (other_node, other_output) in zip(one.next_functions, other.next_functions, strict=True):
            if output != other_output:
                return False
            pairs.append((node, other_node))
    return True


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return first is second or (type(first) is type(second) and torch.equal(first, second))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return bool(first == second)
