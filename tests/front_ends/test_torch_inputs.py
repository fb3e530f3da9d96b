"""Every call leaves its tensors as it found them, hands their hooks a gradient, and works where float64 does not."""

import contextlib
import functools
import os
import subprocess
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

import cupy_rnnt.torch as losses
from cupy_rnnt.compat import k2, torchaudio, warp_rnnt
from support import python_path, released
from support.torch_steps import STEPS


def _module(name, *given):
    make, call = released.MODULES[name]
    return call(make(), *given)


def _k2_pipeline(am, lm, symbols, boundary, logits, ranges):
    loss, posteriors = k2.rnnt_loss_smoothed(lm, am, symbols, 8, 0.25, 0.1, boundary, return_grad=True)
    chosen = k2.get_rnnt_prune_ranges(*posteriors, boundary, 2)
    loss = loss + k2.rnnt_loss_pruned(sum(k2.do_rnnt_pruning(am, lm, chosen)), symbols, chosen, 8, boundary)
    loss = loss + k2.rnnt_loss_pruned(logits, symbols, ranges, 8, boundary, use_hat_loss=True)
    loss = loss + k2.rnnt_loss_simple(lm, am, symbols, 8, boundary) + k2.rnnt_loss(logits, symbols, 8, boundary)
    return loss + k2.mutual_information_recursion(*posteriors, boundary).sum(), posteriors, chosen


def k2_inputs(device):
    am, lm, _, _, symbols, *_ = released.inputs()
    boundary, ranges = torch.tensor([[0, 0, 2, 5], [0, 0, 1, 4]]), torch.arange(3).repeat(2, 5, 1)
    return copies([am, lm, symbols, boundary, am[:, :, None] + lm[:, None], ranges], device)


def copies(tensors, device):
    return [tensor.detach().to(device, copy=True).requires_grad_(tensor.is_floating_point()) for tensor in tensors]


def assert_resizable(tensors):
    for tensor in tensors:
        tensor.detach().untyped_storage().resize_(0)  # As FSDP does.
        tensor.data.resize_(1000)


CALLS = STEPS | {name: functools.partial(_module, name) for name in released.MODULES}
CALLS["alignment"] = lambda *given: tuple(vars(losses.rnnt_align(*released.stored(*given), blank=-1)).values())
CALLS["occupancy"] = released.PROGRAMS["occupancy"]
CALLS["ctc_align"] = lambda *given: losses.ctc_align(given[0], *given[4:], blank=-1)
CALLS["joint_align"] = lambda *given: losses.joint_rnnt_align(*given, blank=-1, activation="tanh")
CALLS["warp_rnnt"] = lambda *given: warp_rnnt.rnnt_loss(*released.stored(*given), blank=8, average_frames=True)


@pytest.mark.parametrize("name", CALLS)
def test_inputs_can_still_be_resized(torch_backend, name):
    given = copies(released.inputs(), torch_backend.device)
    with torch_backend.active():
        result = CALLS[name](*given)
        if torch.is_tensor(result) and result.requires_grad:
            upstream = torch.ones_like(result)
            result.backward(upstream)
            given.append(upstream)
    assert_resizable(given)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_and_band_starts_can_still_be_resized(torch_backend, dtype):
    logits, *transcripts = released.stored(*released.inputs())
    given = copies([logits.to(dtype), *transcripts, torch.zeros(2, 5, dtype=torch.int32)], torch_backend.device)
    with torch_backend.active():
        losses.rnnt_loss(*given[:4], blank=-1, band_starts=given[4]).backward()
    assert_resizable(given)


def test_the_k2_pipelines_inputs_can_still_be_resized(torch_backend):
    given = k2_inputs(torch_backend.device)
    with torch_backend.active():
        _k2_pipeline(*given)[0].backward()
    assert_resizable(given)


@pytest.mark.parametrize("name", ["plain", "joint", "additive", "ctc", "torchaudio.RNNTLoss"])
@pytest.mark.parametrize("dispatched", [False, True], ids=["direct", "dispatched"])
def test_a_hook_gets_a_tensor_when_the_loss_has_no_gradient(torch_backend, name, dispatched):
    """gradcheck ends with such a pass, and torchaudio's own tests clone the gradient in a hook."""
    first, *others = (t.detach().double() if t.is_floating_point() else t for t in released.inputs())
    first, *others = (tensor.to(torch_backend.device) for tensor in (first, *others))
    seen = []

    def function(first):
        logits, *transcripts = released.stored(first, *others)
        hooked = logits if name in ("plain", "torchaudio.RNNTLoss") else first.clone()
        if hooked.requires_grad:
            hooked.register_hook(lambda grad: seen.append(grad.clone()))
        if name == "plain":
            return losses.rnnt_loss(hooked, *transcripts, blank=-1)
        return torchaudio.rnnt_loss(hooked, *transcripts) if hooked is logits else CALLS[name](hooked, *others)

    with torch_backend.active(), _Watching() if dispatched else contextlib.nullcontext():
        assert torch.autograd.gradcheck(function, first.requires_grad_(), fast_mode=True)
    assert any(not grad.any() for grad in seen)


class _Watching(TorchFunctionMode):
    """Under a mode, a call goes through the dispatcher. Like MPS, this one refuses float64 on its device."""

    def __init__(self, device=None):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        for result in results if isinstance(results, (tuple, list)) else [results]:
            if torch.is_tensor(result) and (result.device.type, result.dtype) == (self.device, torch.float64):
                raise TypeError(f"{function} made a float64 tensor on {self.device}")
        return results


def run_without_float64():
    """PyTorch's lazy device stands in for MPS. It can be started once per process."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()

    def outcomes(device):
        given = k2_inputs(device)
        loss, posteriors, ranges = _k2_pipeline(*given)
        yield from (loss, *posteriors, ranges, *torch.autograd.grad(loss, [t for t in given if t.requires_grad]))
        for step in STEPS.values():
            given = copies(released.inputs(), device)
            loss = step(*given)
            yield from (loss, *torch.autograd.grad(loss.sum(), given[0]))

    with _Watching("lazy"):
        with pytest.raises(TypeError, match="float64"):
            torch.zeros(1, device="lazy").double()
        found = list(outcomes("lazy"))
    assert {tensor.device.type for tensor in found} == {"lazy"}
    torch.testing.assert_close([tensor.cpu() for tensor in found], list(outcomes("cpu")))


def test_a_device_without_float64():
    done = subprocess.run(
        [sys.executable, __file__], env=os.environ | {"PYTHONPATH": python_path()}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    run_without_float64()
