"""The calls that are timed. Each function takes the inputs, does its preparation, and returns a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import cupy_rnnt
import cupy_rnnt.torch as ours
from benchmarks.inputs import Inputs
from cupy_rnnt._cuda import driver, tuning

Outputs = tuple[Tensor, Sequence[Tensor]]  # Each utterance's loss, and the gradients of their sum.
Step = Callable[[], Outputs]
BAND_WIDTH = 5


class Training:
    """A forward and a backward pass."""

    def __init__(self, inputs: Inputs, forward: Callable[[], Tensor], *more_leaves: Tensor) -> None:
        self.forward, self.leaves = forward, (*inputs.floats, *more_leaves)
        self.ones = torch.ones(len(inputs.case.lengths), device=self.leaves[0].device)

    def backward(self, losses: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad(losses, self.leaves, self.ones)

    def __call__(self) -> Outputs:
        losses = self.forward()
        return losses, self.backward(losses)


def _options(inputs: Inputs, **more: Any) -> dict[str, Any]:
    return {"blank": inputs.case.blank, "reduction": "none", **more}


def autocast(like: Tensor) -> torch.autocast:
    half = like.dtype != torch.float32
    return torch.autocast(like.device.type, like.dtype if half else None, enabled=half)


def joiner_logits(encoder: Tensor, predictor: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    with autocast(encoder):
        return functional.linear(torch.tanh(encoder[:, :, None] + predictor[:, None]), weight, bias)


def loss(inputs: Inputs, check: bool = True) -> Training:
    options = _options(inputs, check=check, topology=inputs.case.topology)
    return Training(inputs, lambda: ours.rnnt_loss(*inputs.floats, *inputs.integers, **options))


def replayed(inputs: Inputs) -> Step:
    """Both passes as one CUDA graph, which takes the host out of the time. The CPU just runs them."""
    step = loss(inputs, check=False)
    if not inputs.floats[0].is_cuda:
        return step
    step()  # Kernels are loaded before the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step()

    def replay(_keeps_the_inputs: Step = step) -> Outputs:
        graph.replay()
        return outputs

    return replay


class _Nothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        return logits.new_empty(len(logits))

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Tensor:
        return torch.empty_like(ctx.saved_tensors[0])


def nothing(inputs: Inputs) -> Training:
    """What PyTorch charges for any loss written in Python. It launches no kernel."""
    return Training(inputs, lambda: _Nothing.apply(*inputs.floats))


def forward_only(inputs: Inputs, record: bool) -> Step:
    forward = torch.set_grad_enabled(record)(loss(inputs).forward)
    return lambda: (forward(), ())


def in_place(inputs: Inputs) -> Step:
    """Only its first call sees the logits, so it is weighed and never timed."""
    logits = inputs.floats[0].detach()
    convert = driver.cupy().from_dlpack if logits.is_cuda else Tensor.numpy
    arrays = [convert(tensor) for tensor in (logits, *inputs.integers)]

    def step() -> Outputs:
        losses, _ = cupy_rnnt.rnnt_loss_and_grad(*arrays, **_options(inputs, out=arrays[0]))
        return torch.tensor(losses.tolist()), (logits,)

    return step


def tuned(inputs: Inputs, **parameters: int) -> Step:
    plain, default = loss(inputs, check=False), tuning.CURRENT

    def step() -> Outputs:
        tuning.CURRENT = default._replace(**parameters)
        try:
            return plain()
        finally:
            tuning.CURRENT = default

    return step


def ctc(inputs: Inputs, check: bool = True) -> Training:
    options = _options(inputs, check=check)
    return Training(inputs, lambda: ours.ctc_loss(*inputs.floats, *inputs.integers, **options))


def _joiner_options(inputs: Inputs, **more: Any) -> dict[str, Any]:
    case = inputs.case
    return _options(inputs, activation=case.activation, dropout=case.dropout, topology=case.topology, **more)


def fused(inputs: Inputs, check: bool = True) -> Training:
    options = _joiner_options(inputs, check=check)

    def forward() -> Tensor:
        with autocast(inputs.floats[0]):
            return ours.joint_rnnt_loss(*inputs.floats, *inputs.integers, **options)

    return Training(inputs, forward)


def pruned(inputs: Inputs) -> Training:
    """The whole recipe: two projections and their additive loss, the choice of a band, and the fused loss in it."""
    (encoder, predictor), case = inputs.floats[:2], inputs.case
    heads = torch.nn.ModuleList(torch.nn.Linear(case.hidden, case.shape[-1], device=encoder.device) for _ in range(2))
    lattice = {"blank": case.blank, "topology": case.topology}

    def forward() -> Tensor:
        with autocast(encoder):
            sides = heads[0](encoder), heads[1](predictor)
            simple = ours.additive_rnnt_loss(*sides, *inputs.integers, reduction="none", **lattice)
            starts = ours.choose_band_starts(*sides, *inputs.integers, band_width=BAND_WIDTH, **lattice)
            options = _joiner_options(inputs, band_starts=starts, band_width=BAND_WIDTH)
            return ours.joint_rnnt_loss(*inputs.floats, *inputs.integers, **options) + simple / 2

    return Training(inputs, forward, *heads.parameters())


# The peers. Each is imported in its own worker only.


def _without_bfloat16(inputs: Inputs) -> Inputs:
    """The same numbers in float16."""
    floats = [x.detach().half().requires_grad_() if x.dtype == torch.bfloat16 else x for x in inputs.floats]
    return inputs._replace(floats=floats)


def torchaudio_loss(inputs: Inputs) -> Training:
    from torchaudio.functional import rnnt_loss

    inputs = _without_bfloat16(inputs)
    return Training(inputs, lambda: rnnt_loss(*inputs.floats, *inputs.integers, **_options(inputs)))


def torchaudio_joint(inputs: Inputs) -> Training:
    from torchaudio.functional import rnnt_loss

    inputs = _without_bfloat16(inputs)
    return Training(inputs, lambda: rnnt_loss(joiner_logits(*inputs.floats), *inputs.integers, **_options(inputs)))


def warprnnt_numba_loss(inputs: Inputs) -> Training:
    from warprnnt_numba import RNNTLossNumba

    module = RNNTLossNumba(**_options(inputs))
    return Training(inputs, lambda: module(*inputs.floats, *inputs.integers))


def warp_rnnt_loss(inputs: Inputs) -> Training:
    from warp_rnnt import rnnt_loss

    options = _options(inputs, gather=True)
    return Training(inputs, lambda: rnnt_loss(inputs.floats[0].log_softmax(-1), *inputs.integers, **options))


def fast_rnnt_loss(inputs: Inputs) -> Training:
    from fast_rnnt import rnnt_loss

    targets, frames, labels = (tensor.long() for tensor in inputs.integers)
    boundary = torch.stack([0 * labels, 0 * frames, labels, frames], 1)
    return Training(inputs, lambda: rnnt_loss(*inputs.floats, targets, inputs.case.blank, boundary, reduction="none"))


def torch_ctc(inputs: Inputs) -> Training:
    targets, frames, labels = inputs.integers
    integers = targets.long(), frames.tolist(), labels.tolist()  # It wants its lengths on the host.

    def forward() -> Tensor:
        return functional.ctc_loss(inputs.floats[0].log_softmax(-1).transpose(0, 1), *integers, **_options(inputs))

    return Training(inputs, forward)
