"""Making values late, by running the layer's own calls again on copies of their constants.

Each deferred result is a true node of autograd's graph from the start, with an edge to each operand. The fused loss
never passes those nodes. Once the calls have run, the tensors have memory, and each node has its call's own gradient.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from cupy_rnnt.torch import _private
from cupy_rnnt.torch._output_layer.hidden import Hidden, autocast_type


def own_graph() -> contextlib.AbstractContextManager[Any]:
    """Keep a checkpoint from counting what is run and saved here, since its second run need not do the same."""
    stack = contextlib.ExitStack()
    if _private.has_saving_hooks():
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        if _private.in_selective_checkpoint():
            stack.enter_context(_private.without_dispatch())
    return stack


class Call:
    """``function(*operands)``, in the modes that hold now."""

    result: Callable[[], Any]  # A weak reference to the deferred tensor.

    def __init__(self, hidden: Hidden, function: Callable[..., Tensor], operands: list[Any], device: torch.device):
        self.hidden, self.function, self.operands, self.has_run = hidden, function, operands, False
        self.device_type, self.autocast = device.type, autocast_type(device)
        self.trains, self.infers = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        hidden.waiting.append(weakref.ref(self))

    def values_and_graph(self) -> tuple[Tensor, Any]:
        """Make the call. Its graph is given as edges, at the result and at the operands, which keep no tensor alive."""
        autocast = torch.autocast(self.device_type, self.autocast, enabled=self.autocast is not None)
        with torch.inference_mode(self.infers), torch.set_grad_enabled(self.trains), autocast, own_graph():
            operands = [_private.alias(each) if isinstance(each, Tensor) else each for each in self.operands]
            values = self.function(*operands)
            if not (values.requires_grad and self.trains):
                return values, None
            trained = [each for each in operands if getattr(each, "requires_grad", False)]
            return values, ([get_gradient_edge(values)], [get_gradient_edge(each) for each in trained])

    def run(self) -> None:
        values, graph = self.values_and_graph()
        if (result := _private.revived(self.result)) is not None:
            result.fill(values)
        self.has_run = True
        # Backward makes the hidden layer again, since an activation's graph would not notice a change to its result.
        if any(type(each) is not Tensor for each in self.operands):
            self.operands, self.graph = [], graph


def run_waiting_calls(hidden: Hidden) -> None:
    """Give values to all of a step's deferred tensors, so that none is left to miss a change in place."""
    with _private.without_functions(), _private.without_transforms():
        for reference in hidden.waiting:
            if (call := reference()) and not call.has_run:
                call.run()
    hidden.waiting = []


class Node(torch.autograd.Function):
    """Gives a tensor that has no values yet the gradient of a call."""

    @staticmethod
    def forward(ctx: Any, call: Call, make_blank: Callable[[], Tensor], *operands: Any) -> Tensor:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return make_blank()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        call, is_differentiated = ctx.call, torch.is_grad_enabled()
        run_waiting_calls(call.hidden)  # A custom function may have used the tensor without reading it.
        outputs, inputs = call.values_and_graph()[1] if call.operands else call.graph
        keeps = _private.keeps_graph() or is_differentiated
        gradients = iter(torch.autograd.grad(outputs, inputs, [upstream], keeps, is_differentiated, allow_unused=True))
        return tuple(next(gradients) if is_needed else None for is_needed in ctx.needs_input_grad)
