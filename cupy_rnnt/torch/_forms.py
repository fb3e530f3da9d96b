"""An array with a row for each cell, held as one affine map of the hidden layer that all cells share."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cupy_rnnt.torch import _private
from cupy_rnnt.torch._hidden import Hidden

Move = Callable[[Tensor], Tensor]  # Makes a view.


class NotAffine(Exception):
    """An operation is not known to be the same affine map in each cell."""


def require(condition: object) -> None:
    if not condition:
        raise NotAffine


class Steps(NamedTuple):
    """Strides and an offset, as a view has. An axis of size 1 has a stride of 0."""

    strides: tuple[int, ...]
    offset: int = 0


def in_order(shape: Sequence[int]) -> Steps:
    return Steps(tuple(math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape)))


class Layout(NamedTuple):
    """Where an array's entries come from. Each axis runs over cells, or over the channels of a cell, never both."""

    shape: tuple[int, ...]
    cells: Steps  # Through the hidden layer's cells.
    channels: Steps  # Through the map's outputs.

    @classmethod
    def of(cls, shape: Sequence[int], cells: Steps) -> Layout:
        """With all of a map's outputs, in order."""
        return cls(tuple(shape), cells, in_order(cls(tuple(shape), cells, cells).cell_shape))

    @property
    def cell_shape(self) -> tuple[int, ...]:
        """The shape of one cell's entries."""
        return tuple(1 if stride else size for size, stride in zip(self.shape, self.cells.strides, strict=True))

    @property
    def cell_axes(self) -> dict[int, int]:
        """The sizes of the axes that run over cells, by their negative numbers."""
        rank = len(self.shape)
        return {axis - rank: self.shape[axis] for axis, stride in enumerate(self.cells.strides) if stride}

    def moved(self, move: Move, dtype: torch.dtype) -> Layout:
        """PyTorch works out the view, on two tensors that have no memory."""
        with on_shadows():
            views = [move(shadow(self.shape, steps, dtype)) for steps in (self.cells, self.channels)]
        shape = tuple(views[0].shape)
        cells, channels = (
            Steps(tuple(s * (n > 1) for s, n in zip(view.stride(), shape, strict=True)), int(view.storage_offset()))
            for view in views
        )
        # A reshape that mixes cells with channels, or puts either in another order, has to copy.
        require(all(map(_private.is_view, views)) and views[0].dtype == dtype and math.prod(shape))
        return Layout(shape, cells, channels)


@contextlib.contextmanager
def on_shadows() -> Iterator[None]:
    """Profilers should not count them, and inference mode would not say which are views."""
    with torch.inference_mode(False), _private.without_dispatch_modes():
        yield


def shadow(shape: Sequence[int], steps: Steps, dtype: torch.dtype) -> Tensor:
    size = 1 + steps.offset + sum((n - 1) * stride for n, stride in zip(shape, steps.strides, strict=True))
    return torch.empty(size, dtype=dtype, device="meta").as_strided(shape, steps.strides, steps.offset)


def moved_strides(shape: Sequence[int], strides: Sequence[int], move: Move) -> tuple[int, ...] | None:
    """The strides that a stored array would have after the move, or None if it would be copied."""
    with on_shadows():
        whole = torch.empty_strided(shape, strides, device="meta")
        view = move(whole)
    return view.stride() if view is whole or _private.is_view(view) else None


class Form(NamedTuple):
    """The array ``bias + hidden @ weight.T + dropped_for_adapter(hidden) @ adapter_weight.T``.

    ``rows`` is [1 + H, *cell_shape]: the bias, then the transposed weight. With dropout in an adapter, H more rows
    hold the adapter's. They are float32 or wider whatever ``dtype`` is, so no half type rounds them on the way.
    """

    hidden: Hidden
    rows: Tensor
    layout: Layout
    dtype: torch.dtype
    is_hidden: bool = False  # The map is the identity.
    autocasts: frozenset[torch.dtype | None] = frozenset()  # Under which its products ran.

    @classmethod
    def of(cls, hidden: Hidden) -> Form:
        kind = torch.promote_types(hidden.dtype, torch.float32)
        rows = functional.pad(torch.eye(hidden.width, dtype=kind, device=hidden.device), (0, 0, 1, 0))
        return cls(hidden, rows[:, None, None, None], whole_lattice(hidden, hidden.width), hidden.dtype, is_hidden=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def autocast(self) -> torch.dtype | None:
        """For the fused matmuls. A layer may turn it off, for precision."""
        autocasts = self.autocasts or {self.hidden.autocast}
        return next(iter(autocasts)) if len(autocasts) == 1 else None

    def moved(self, move: Move) -> Form:
        """A moved copy."""
        whole = self.alone()
        return whole.part(whole.layout.moved(move, self.dtype)).alone()

    def with_rows(self, count: int) -> Tensor:
        """The rows, with an adapter's weight of zero if that is what ``count`` asks for."""
        if count == len(self.rows):
            return self.rows
        return torch.cat([self.rows, self.rows.new_zeros(count - len(self.rows), *self.rows.shape[1:])])

    def part(self, layout: Layout) -> Form:
        """A view of a form that has all of its map's outputs. The rows are a view too."""
        if layout == self.layout:
            return self
        rows, outputs = self.rows.contiguous(), self.rows[0].numel()
        strides, offset = layout.channels
        view = rows.as_strided((len(rows), *layout.cell_shape), (outputs, *strides), rows.storage_offset() + offset)
        whole = layout.shape[-1:] == (outputs,) and math.prod(layout.cell_shape) == outputs and strides[-1] == 1
        return self._replace(rows=view, layout=layout, is_hidden=self.is_hidden and whole)

    def alone(self) -> Form:
        """The same array, as all of a map's outputs."""
        return self._replace(layout=Layout.of(self.shape, self.layout.cells))

    def weights(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
        """The weight, the bias and the adapter's weight."""
        bias, weight, adapter = self.rows.flatten(1).tensor_split([1, 1 + self.hidden.width])
        weight, adapter = (part.T.to(dtype).contiguous() for part in (weight, adapter))
        return weight, bias[0].to(dtype), adapter if adapter.shape[1] else None

    def values(self, hidden: Tensor) -> Tensor:
        """The array itself, from the hidden layer's values, for a form that has all of its map's outputs."""
        if self.is_hidden:
            every = hidden.to(self.rows.device, self.dtype, copy=True)
        else:
            weight, bias, adapter = self.weights(self.dtype)
            every = functional.linear(hidden.to(weight), weight, bias)
            if adapter is not None:
                every = every + functional.linear(self.hidden.dropped_for_adapter(hidden).to(weight), adapter)
        outputs, (shape, cells, channels) = every.shape[-1], self.layout
        if self.layout == whole_lattice(self.hidden, outputs):
            return every.contiguous()
        strides = [cell * outputs + channel for cell, channel in zip(cells.strides, channels.strides, strict=True)]
        return every.contiguous().as_strided(shape, strides, cells.offset * outputs).contiguous()


def whole_lattice(hidden: Hidden, channels: int) -> Layout:
    """[B, T, U + 1, channels], in order."""
    lattice = hidden.shape[:3]
    return Layout.of((*lattice, channels), Steps((*in_order(lattice).strides, 0)))
