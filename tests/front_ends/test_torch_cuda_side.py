"""The few lines that need PyTorch's CUDA side, with stand-ins for its C++."""

import ast
import concurrent.futures
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import cupy_rnnt.torch as losses
from cupy_rnnt._cuda.backend import CudaBackend
from cupy_rnnt._numpy.backend import NumpyBackend
from cupy_rnnt.torch import _devices, _private
from support.torch_steps import STEPS, assert_near, run, tensors


def on_gpu(number):
    return SimpleNamespace(is_cuda=True, device=torch.device("cuda", number))


def test_these_tests_cover_every_use_of_torch_cuda():
    uses = {
        (path.name, node.attr)
        for path in Path(_devices.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "torch.cuda"
    }
    assert uses == {("_devices.py", "get_device_capability"), ("_private.py", "current_stream")}


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of PyTorch")
def test_the_stream_comes_from_the_function_that_pytorchs_own_compiler_calls():
    from torch._inductor.codegen.cuda.device_op_overrides import CUDADeviceOpOverrides

    generated = {}
    exec(CUDADeviceOpOverrides().import_get_raw_stream_as("get_raw_stream"), generated)
    assert _private._raw_stream is generated["get_raw_stream"]


@pytest.mark.parametrize("private", [True, False])
def test_each_call_asks_for_the_stream_that_is_then_current_on_the_tensors_gpu(monkeypatch, private):
    current = {0: 0x1000, 1: 0x2000}
    monkeypatch.setattr(_private, "_raw_stream", current.get if private else None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda gpu: private or SimpleNamespace(cuda_stream=current[gpu]))

    def stream_of(gpu):
        backend = _devices.backend_for(on_gpu(gpu))
        assert isinstance(backend, CudaBackend)
        assert backend.driver.gpu == gpu
        return backend.device.stream()

    assert [stream_of(gpu) for gpu in (1, 0)] == [0x2000, 0x1000]
    current[1] = 0
    with concurrent.futures.ThreadPoolExecutor(1) as backward_thread:
        assert backward_thread.submit(stream_of, 1).result() == 0


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_the_public_fallbacks_give_the_same_results(monkeypatch, step):
    inputs = tensors(SimpleNamespace(device="cpu"))
    expected = run(step, inputs)
    for name in ("_transforms_active", "_mode_count", "_disable_dynamo"):
        monkeypatch.setattr(_private, name, None)
    assert_near(run(_private.untraced(step), inputs), expected, 0)

    def total(encoder):
        return step(encoder, *inputs[1:]) @ torch.linspace(0.5, 2, 3)

    assert_near([torch.func.grad(total)(inputs[0].detach())], expected[1:2])
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(total, (inputs[0].detach(),), (inputs[0].detach(),))


def test_memory_is_asked_of_pytorch_on_the_tensors_gpu():
    device = _devices.GpuTensors(on_gpu(1).device)
    for name in ("empty", "zeros"):
        with mock.patch.object(torch, name) as allocate:
            assert getattr(device, name)((2, 3), "bfloat16") is allocate.return_value
        assert allocate.call_args.kwargs == {"device": torch.device("cuda:1"), "dtype": torch.bfloat16}


def test_a_tensor_on_another_gpu_is_refused():
    with pytest.raises(ValueError, match="targets is on GPU 0, but the logits are on GPU 1"):
        _devices.GpuTensors(on_gpu(1).device).adopt("targets", on_gpu(0))


def test_rocm_tensors_go_to_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    inputs = tensors(SimpleNamespace(device="cpu"))
    assert isinstance(_devices.backend_for(inputs[0]), NumpyBackend)
    found = run(STEPS["pruned"], inputs)
    monkeypatch.undo()
    assert_near(found, run(STEPS["pruned"], inputs), 0)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator)
        return kwargs["out"] if operator is torch.ops.aten.addmm.dtype_out else operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("dtype", "capability", "half_sums", "by_cublas"),
    [
        (torch.float16, (7, 5), False, True),
        (torch.float16, (9, 0), True, False),
        (torch.bfloat16, (7, 5), False, False),
        (torch.bfloat16, (8, 0), True, True),
    ],
)
def test_halves_are_widened_where_cublas_cannot_sum_them_in_float32(
    request, monkeypatch, dtype, capability, half_sums, by_cublas
):
    """Only CUDA implements ``out_dtype``, but PyTorch parses the call, and names the overload, on any device."""
    monkeypatch.setattr(_devices, "_capability", lambda _: capability)
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    torch.backends.cuda.matmul.allow_fp16_accumulation = half_sums
    left, right, total = torch.ones(2, 257, dtype=dtype), torch.ones(257, 4, dtype=dtype), torch.ones(2, 4) / 8
    with Recorder() as recorder:
        _devices.GpuTensors(total.device).add_matmul(left, right, total)
    assert (recorder.operators == [torch.ops.aten.addmm.dtype_out]) == by_cublas
    assert by_cublas or (total == 257.125).all()


WAITING = {
    "checked": lambda x, *rest: losses.rnnt_loss(x, *rest, blank=0),
    "packed": lambda x, *rest: losses.rnnt_loss(x.flatten(0, 2), *rest, blank=0, check=False),
    "checked CTC": lambda x, *rest: losses.ctc_loss(x[:, 0], *rest, blank=0, reduction="sum"),
    "checked alignment": lambda x, *rest: losses.rnnt_align(x, *rest, blank=0),
    "checked occupancy": lambda x, *rest: losses.rnnt_occupancy(x, *rest, blank=0),
    "checked additive": lambda x, *rest: losses.additive_rnnt_loss(x[:, 0], x[:, 0], *rest, blank=0),
    "band": lambda x, *rest: losses.choose_band_starts(x[:, 0], x[:, 0], *rest, blank=0, band_width=2, check=False),
    "fused": lambda x, *rest: losses.joint_rnnt_loss(
        x[:, 0], x[:, 0], x[0, 0], None, *rest, blank=0, activation="tanh", check=False
    ),
    "lengths from elsewhere": lambda x, *rest: losses.rnnt_loss(x.to("meta"), *rest, blank=0, check=False),
}
CAPTURABLE = {
    "padded": lambda x, *rest: losses.rnnt_loss(x, *rest, blank=0, check=False).backward(),
    "CTC": lambda x, *rest: losses.ctc_loss(x[:, 0], *rest, blank=0, reduction="sum", check=False).backward(),
    "additive": lambda x, *rest: losses.additive_rnnt_loss(x[:, 0], x[:, 0], *rest, blank=0, check=False).backward(),
    "alignment": lambda x, *rest: losses.rnnt_align(x, *rest, blank=0, check=False),
}


@pytest.mark.parametrize("name", WAITING | CAPTURABLE)
def test_just_the_operators_that_wait_are_kept_out_of_cuda_graphs(name):
    with FakeTensorMode(), Recorder() as recorder:
        lengths = torch.ones(2, dtype=torch.int64)
        (WAITING | CAPTURABLE)[name](torch.ones(2, 5, 3, 7, requires_grad=True), lengths.expand(2, 2), lengths, lengths)
    unsafe = [torch.Tag.cudagraph_unsafe in op.tags for op in recorder.operators if op.namespace == "cupy_rnnt"]
    assert unsafe
    assert any(unsafe) == (name in WAITING)
