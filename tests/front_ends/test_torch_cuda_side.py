"""The few lines that need PyTorch's CUDA side, against its own source and with stand-ins for its C++."""

import ast
import concurrent.futures
import contextlib
import ctypes
import functools
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from cupy_rnnt._cuda import driver
from cupy_rnnt._cuda.backend import CudaBackend
from cupy_rnnt.torch import _tensors


def on_gpu(number):
    return SimpleNamespace(is_cuda=True, device=torch.device("cuda", number))


def test_these_tests_cover_every_use_of_torch_cuda():
    uses = {
        (path.name, node.attr)
        for path in Path(_tensors.__file__).parents[1].rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "torch.cuda" and path.name != "__main__.py"
    }
    names = "current_device", "device", "Event", "is_current_stream_capturing"
    assert uses == {("_tensors.py", name) for name in names}


def test_pytorchs_own_compiler_launches_on_the_same_raw_stream():
    folder = Path(torch.__file__).parent
    stubs = (folder / "_C" / "__init__.pyi").read_text(encoding="utf-8")
    assert "def _cuda_getCurrentRawStream(device: _int) -> _int" in stubs
    inductor = (folder / "_inductor" / "codegen" / "cuda" / "device_op_overrides.py").read_text(encoding="utf-8")
    assert "from torch._C import _cuda_getCurrentRawStream" in inductor


def test_each_call_launches_on_the_stream_that_is_then_current_on_the_tensors_gpu(monkeypatch):
    current = {0: 0x1000, 1: 0x2000}
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", current.get, raising=False)
    monkeypatch.setattr(driver, "launch", lambda stream: stream.ptr)

    def stream_of_a_launch(gpu):
        backend = _tensors.backend_for(on_gpu(gpu))
        assert isinstance(backend, CudaBackend)
        return backend._launcher()

    assert [stream_of_a_launch(gpu) for gpu in (1, 0)] == [0x2000, 0x1000]
    current[1] = 0
    with concurrent.futures.ThreadPoolExecutor(1) as backward_thread:
        assert backward_thread.submit(stream_of_a_launch, 1).result() == 0


@pytest.mark.parametrize("failure", [None, KeyError])
@pytest.mark.parametrize("start", [0, 1])
def test_both_libraries_enter_the_tensors_gpu_and_leave_it_again(monkeypatch, failure, start):
    """PyTorch's own ``device`` runs, down to its calls into C++."""
    current = {"torch": start, "cupy": 0}

    def exchange(gpu):
        before, current["torch"] = current["torch"], gpu
        return before

    @contextlib.contextmanager
    def cupy_device(gpu):
        before, current["cupy"] = current["cupy"], gpu
        try:
            yield
        finally:
            current["cupy"] = before

    monkeypatch.setattr(torch.cuda, "current_device", lambda: current["torch"])
    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    monkeypatch.setattr(driver, "cupy", lambda: mock.Mock(**{"cuda.Device": cupy_device}))
    with contextlib.suppress(KeyError), _tensors.DeviceTensors(on_gpu(1).device).scope():
        assert current == {"torch": 1, "cupy": 1}
        if failure:
            raise failure
    assert current == {"torch": start, "cupy": 0}


def test_the_flag_is_pinned_and_read_only_after_the_event_on_the_current_stream(monkeypatch):
    event, zeros, capturing = mock.create_autospec(torch.cuda.Event, instance=True), torch.zeros, [False]
    monkeypatch.setattr(torch.cuda, "Event", lambda: event)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing[0])
    monkeypatch.setattr(torch, "zeros", lambda *size, pin_memory, **rest: pin_memory and zeros(*size, **rest))
    monkeypatch.setattr(_tensors, "_flag", functools.cache(_tensors._flag.__wrapped__))
    arrays = _tensors.DeviceTensors(on_gpu(1).device)

    flag = arrays.flag()
    flag.post()
    event.record.assert_called_once_with()
    event.synchronize.side_effect = lambda: ctypes.memset(flag.address, 1, 1)  # The kernel runs late.
    assert flag.is_raised()
    event.synchronize.side_effect = None
    assert not arrays.flag().is_raised()
    capturing[0] = True
    with pytest.raises(RuntimeError, match="check=False"):
        flag.is_raised()


def test_memory_is_asked_of_pytorch_on_the_tensors_gpu():
    arrays = _tensors.DeviceTensors(on_gpu(1).device)
    for name, arguments in (("empty", ((2, 3), "bfloat16")), ("zeros", ((2, 3), "float32")), ("arange", (4,))):
        with mock.patch.object(torch, name) as allocate:
            assert getattr(arrays, name)(*arguments) is allocate.return_value
        assert allocate.call_args.kwargs["device"] == torch.device("cuda:1")


def test_a_tensor_on_another_gpu_is_refused():
    with pytest.raises(ValueError, match="targets is on GPU 0, but the logits are on GPU 1"):
        _tensors.DeviceTensors(on_gpu(1).device).adopt("targets", on_gpu(0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_are_summed_in_float32_by_an_operator_that_pytorch_has(dtype):
    """Only CUDA implements it, but PyTorch parses the call, and names the overload, on any device."""
    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.append((operator, *args, kwargs["out"]))
            return kwargs["out"]

    left, right, total = torch.ones(2, 3, dtype=dtype), torch.ones(3, 4, dtype=dtype), torch.ones(2, 4)
    with Recorder():
        _tensors.DeviceTensors(total.device).add_matmul(left, right, total)
    assert calls == [(torch.ops.aten.addmm.dtype_out, total, left, right, torch.float32, total)]
