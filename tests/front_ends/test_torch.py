"""The losses among PyTorch's autograd modes, mixed precision and modules."""

import copy
import io
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cupy_rnnt.torch
from cupy_rnnt import MultiBlank
from cupy_rnnt.torch import _operators
from support import python_path
from support.reference import by_enumeration, random_batch, relative_error
from support.torch_steps import DURATIONS, STEPS, assert_near, exact, gradients, logits_of, run, tensors

ROUNDING = {torch.float16: 2**-11, torch.bfloat16: 2**-8}
every_step = pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)


@pytest.fixture(params=["direct", "dispatcher"])
def inputs(request, torch_backend, monkeypatch):
    """Eager calls skip the dispatcher unless something observes them. Both routes must behave alike."""
    if request.param == "dispatcher":
        monkeypatch.setattr(_operators, "_observed", lambda tensors: True)
    with torch_backend.active():
        yield tensors(torch_backend)


@pytest.mark.parametrize("name", ["plain", "joint"])
def test_autograd_reaches_the_model(inputs, name):
    result = run(STEPS[name], inputs)
    assert_near(result, exact(inputs), 2e-5)
    assert {tensor.device for tensor in result} == {inputs[0].device}


@every_step
def test_targets_and_lengths_may_stay_on_the_cpu(inputs, step):
    expected = run(step, inputs)
    for convert in (torch.Tensor.cpu, torch.Tensor.tolist, lambda tensor: tensor.numpy(force=True)):
        assert_near(run(step, [*inputs[:4], *map(convert, inputs[4:])]), expected, 0)


@every_step
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(inputs, step, mode):
    expected = step(*inputs)
    with mode():
        loss = step(*(tensor.clone() for tensor in inputs))
    assert not loss.requires_grad
    assert_near([loss], [expected])


@every_step
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(inputs, step, reentrant):
    loss, *grads = run(step, inputs)
    again = checkpoint(step, *inputs, use_reentrant=reentrant)
    again.backward(torch.linspace(0.5, 2, 3, device=loss.device))
    found = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in inputs[:4]]
    assert_near([again, *found], [loss, *grads])


@every_step
def test_deterministic_algorithms(inputs, step, monkeypatch):
    """This mode also fills new tensors with NaN."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Older versions of PyTorch insist on it.
    expected = run(step, inputs)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = run(step, inputs), run(step, inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_near(first, second, 0)
    assert_near(first, expected)


@every_step
def test_backward_twice_gives_the_same_bits_and_modifies_nothing(inputs, step):
    saved = []

    def remember(tensor):
        saved.append((tensor, tensor.detach().clone()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(remember, lambda tensor: tensor):
        loss = step(*inputs)
    first = gradients(loss, inputs, retain_graph=True)
    assert_near(gradients(loss, inputs), first, 0)
    assert saved
    for tensor, before in saved:
        torch.testing.assert_close(tensor.detach(), before, rtol=0, atol=0, equal_nan=True)


@every_step
def test_saved_tensors_can_be_offloaded(inputs, step):
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.device, tensor.to("cpu", copy=True)), lambda packed: packed[1].to(packed[0])
    ):
        loss = step(*inputs)
    assert_near(gradients(loss, inputs), run(step, inputs)[1:])


@every_step
def test_double_backward_raises(inputs, step):
    grad = gradients(step(*inputs), inputs, create_graph=True)[0]
    with pytest.raises(RuntimeError, match="second derivative"):
        grad.square().sum().backward()


@pytest.mark.parametrize("name", ["joint", "additive", "ctc"])
def test_an_input_modified_before_backward_is_noticed(inputs, name):
    encoder = inputs[0].clone()
    loss = STEPS[name](encoder, *inputs[1:]).sum()
    encoder += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_step
def test_the_loss_can_be_modified_in_place(inputs, step):
    def halved(*inputs):
        loss = step(*inputs)
        loss /= 2
        return loss

    assert_near(run(halved, inputs), [tensor / 2 for tensor in run(step, inputs)])


@every_step
def test_the_default_type_and_device_do_not_matter(inputs, step):
    expected = run(step, inputs)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            result = run(step, [*inputs[:4], *(tensor.tolist() for tensor in inputs[4:])])
    finally:
        torch.set_default_dtype(torch.float32)
    assert result[0].dtype == torch.float32
    assert_near(result, expected, 0)


@every_step
@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
def test_autocast(inputs, step, dtype):
    """As after a layer under autocast, the activations are half while the parameters are not."""
    expected = run(step, inputs)
    with torch.autocast(inputs[0].device.type, dtype):
        loss = step(inputs[0].to(dtype), inputs[1].to(dtype), *inputs[2:])
        inside = gradients(loss, inputs, retain_graph=True)
    assert loss.dtype == torch.float32
    assert_near([loss, *gradients(loss, inputs)], expected, 6 * ROUNDING[dtype])
    assert_near(inside, expected[1:], 6 * ROUNDING[dtype])


@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
def test_autocast_sets_the_type_of_the_fused_matmuls_on_a_gpu_alone(inputs, dtype):
    rounded = [tensor.to(dtype) for tensor in inputs[:4]] if inputs[0].is_cuda else inputs[:4]
    expected = STEPS["joint"](*rounded, *inputs[4:])
    with torch.autocast(inputs[0].device.type, dtype):
        assert_near([STEPS["joint"](*inputs)], [expected])


@pytest.mark.parametrize("name", ["plain", "joint", "additive", "ctc"])
@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
def test_a_grad_scaler_steps_past_no_alignment_and_skips_a_nan(inputs, name, dtype):
    device = inputs[0].device.type
    optimizer = torch.optim.SGD(inputs[:4], lr=0.01)
    scaler = torch.amp.GradScaler(device, init_scale=256.0)

    def train(noise):
        before = inputs[0].detach().clone()
        optimizer.zero_grad()
        with torch.autocast(device, dtype):
            loss = STEPS[name]((inputs[0] + noise).to(dtype), inputs[1].to(dtype), *inputs[2:])
        scaler.scale(loss.mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss, (inputs[0] != before).flatten(1).any(1).tolist()

    inputs[5][1] = 0
    loss, moved = train(0)
    assert loss.isposinf().tolist() == [False, True, False]
    assert (moved, scaler.get_scale()) == ([True, False, True], 256)

    noise = torch.zeros_like(inputs[0])
    noise[2, 1, 3] = torch.nan
    loss, moved = train(noise)
    assert loss.isnan().tolist() == [False, False, True]
    assert (moved, scaler.get_scale()) == ([False] * 3, 128)


def _through_a_file(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), _through_a_file],
    ids=["deepcopy", "pickle", "save"],
)
@pytest.mark.parametrize("topology", ["modified", DURATIONS, MultiBlank([2, 4, 8], 0.1)], ids=["named", "tdt", "multi"])
def test_a_used_module_can_be_copied_with_all_its_options(torch_backend, duplicate, topology):
    options = {"blank": -1, "topology": topology, "fastemit_lambda": 0.1, "delay_penalty": 0.2, "clamp": 0.3}
    batch = random_batch((4, 3), (2, 1), 11, blank=-1, topology=topology)
    expected = by_enumeration(*batch, **options)
    logits = torch_backend.put(batch.logits).requires_grad_()
    module = cupy_rnnt.torch.RNNTLoss(**options, reduction="sum")
    with torch_backend.active():
        module(logits, *batch[1:])
        loss = duplicate(module)(logits, *batch[1:])
        loss.backward()
    assert relative_error(loss, expected.losses.sum()) < 2e-5
    assert relative_error(logits.grad, expected.grad) < 2e-5
    assert not module.state_dict()


def test_the_module_checks_its_options_at_once_and_reads_them_at_each_call(inputs):
    with pytest.raises(ValueError, match="reduction"):
        cupy_rnnt.torch.RNNTLoss(blank=0, reduction="average")
    module = cupy_rnnt.torch.RNNTLoss(blank=-1)
    arguments, losses = (logits_of(*inputs[:4]), *inputs[4:]), exact(inputs)[0]
    assert_near([module(*arguments)], [losses.mean()])
    module.reduction = "none"
    assert_near([module(*arguments)], [losses])


def test_an_array_in_place_of_a_tensor_is_sent_to_the_array_functions():
    with pytest.raises(TypeError, match=r"logits must be a torch\.Tensor.*cupy_rnnt itself"):
        cupy_rnnt.torch.rnnt_loss(*random_batch([2], [1], 3), blank=0)


# PyTorch's lazy device stands in for MPS: NumPy cannot see its memory. It can be started once per process.
_ON_ANOTHER_DEVICE = """
import types, torch, torch._lazy.ts_backend
from support.torch_steps import STEPS, assert_near, run, tensors

torch._lazy.ts_backend.init()
for name in ("plain", "dropout", "pruned", "ctc"):
    expected, result = (run(STEPS[name], tensors(types.SimpleNamespace(device=d))) for d in ("cpu", "lazy"))
    assert_near(result, expected)
    print(*{tensor.device.type for tensor in result})
"""


def test_another_accelerator_gets_its_results_copied_back():
    command, environment = [sys.executable, "-c", _ON_ANOTHER_DEVICE], os.environ | {"PYTHONPATH": python_path()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.split()) == (0, ["lazy"] * 4), done.stderr
