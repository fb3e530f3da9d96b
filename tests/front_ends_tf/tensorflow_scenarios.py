"""TensorFlow's memory under CuPy's real host code, whose launches land on the emulator.

TensorFlow's CPUs stand for a GPU, which CUDA calls number 2.
"""

import ctypes
import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import cupy_rnnt
from cupy_rnnt._cuda import driver
from cupy_rnnt._cuda.device import CupyDevice
from cupy_rnnt.tensorflow import _devices, _operators, joint_rnnt_loss, rnnt_loss
from support import cupy_double
from support.expectations import assert_close, ragged_batch
from support.reference import by_enumeration

GPU, CUDA_NUMBER = "/job:localhost/replica:0/task:0/device:CPU:1", 2
BATCH = ragged_batch()

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
DOUBLE = cupy_double.install([(9, 0)] * 3)
cupy = driver.cupy()
has_kernels = _devices.has_kernels


@pytest.fixture(autouse=True)
def double(monkeypatch):
    monkeypatch.setattr(_devices, "has_kernels", lambda device: True)
    monkeypatch.setattr(cupy.cuda.runtime, "pointerGetAttributes", lambda _: SimpleNamespace(device=CUDA_NUMBER))
    for record in (DOUBLE.launches, DOUBLE.mallocs, DOUBLE.synchronisations):
        record.clear()
    yield DOUBLE
    assert not DOUBLE.failures
    assert not DOUBLE.mallocs, "memory was taken from CUDA, and not from TensorFlow"


@pytest.fixture
def events(monkeypatch):
    """In order: "export", "launch", "wait", and "free" for a tensor that the front end made."""
    log = []

    def note(owner, name, event):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: (log.append(event), function(*arguments))[1])

    def watched(spec, empty=_devices._empty):
        tensor = empty(spec)
        weakref.finalize(tensor, log.append, "free")
        return tensor

    monkeypatch.setattr(_devices, "_cuda_number", lambda device: CUDA_NUMBER)
    note(tf.experimental.dlpack, "to_dlpack", "export")
    note(driver.CupyDriver, "launch", "launch")
    monkeypatch.setattr(_devices, "_empty", watched)
    waits = SimpleNamespace(append=lambda call: call == "streamSynchronize" and log.append("wait"))
    monkeypatch.setattr(DOUBLE, "synchronisations", waits)
    return log


def step(logits, *transcripts, **options):
    with tf.device(GPU), tf.GradientTape() as tape:
        logits = tf.identity(logits)
        tape.watch(logits)
        losses = rnnt_loss(logits, *transcripts, blank=0, reduction="none", **options)
        return losses, tape.gradient(losses, logits)


def assert_right(results, batch):
    expected = by_enumeration(*batch, blank=0)
    assert_close(results[0].numpy(), expected.losses)
    assert_close(results[1].numpy(), expected.grad)
    assert results[1].dtype == batch.logits.dtype


@pytest.mark.parametrize("run", [step, tf.function(step)], ids=["eager", "graph"])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_our_kernels_run_on_the_gpu_that_cuda_names(double, dtype, run):
    batch = ragged_batch(dtype)
    assert_right(run(*map(tf.constant, batch)), batch)
    assert [launch.name for launch in double.launches] == ["prepare", "score", "sweep", "finish", "gradient"]
    assert {launch.device for launch in double.launches} == {CUDA_NUMBER}
    assert cupy.cuda.runtime.getDevice() == 0


def test_the_logits_and_the_gradient_are_not_copied():
    with tf.device(GPU):
        logits = tf.constant(BATCH.logits)
    with mock.patch.object(driver.CupyDriver, "launch", autospec=True, side_effect=driver.CupyDriver.launch) as spy:
        losses, grad = step(logits, *BATCH[1:])
    addresses = [int(argument) for argument in spy.call_args.args[4] if isinstance(argument, (int, np.integer))]
    assert _devices._address(logits) in addresses
    assert _devices._address(grad) in addresses
    assert losses.device == grad.device == GPU


@pytest.mark.parametrize("run", [step, tf.function(step)], ids=["eager", "graph"])
def test_each_pass_waits_before_it_returns_or_frees(events, run):
    """An export waits for TensorFlow's stream, and "wait" for ours."""
    results = run(*map(tf.constant, BATCH), check=False)
    forward, backward, rest = " ".join(events).split("wait")
    for work in (forward, backward):
        assert work.index("export") < work.index("launch")
        assert "free" not in work[work.index("launch") :]
    assert "launch" not in rest
    assert_right(results, BATCH)


def test_an_error_waits_too(events):
    with pytest.raises(ValueError, match=r"logit_lengths\[0\] is 9"):
        step(*BATCH._replace(logit_lengths=[9, 4, 3]))
    assert "launch" in events
    assert [event for event in events if event != "free"][-1] == "wait"
    assert "free" not in events[: len(events) - events[::-1].index("wait")]


def test_working_memory_is_reused_within_a_call_and_given_back_after_it(events):
    with _devices.entered(GPU):
        held = cupy.empty(1000)
        addresses = {cupy.empty(1000).data.ptr for _ in range(5)}
    assert len(addresses | {held.data.ptr}) == 2
    del held
    assert [event for event in events if event != "export"] == ["wait", "free", "free"]


def test_a_step_leaves_nothing_to_the_garbage_collector(events):
    gc.disable()
    try:
        with mock.patch.object(_devices, "_empty", side_effect=_devices._empty) as made:
            step(*BATCH)
        assert events.count("free") == made.call_count > 0
    finally:
        gc.enable()


def on_host(array):
    memory = (ctypes.c_char * array.nbytes).from_address(array.data.ptr)
    return np.ndarray(array.shape, array.dtype, memory, strides=array.strides)


@pytest.mark.parametrize("run", [lambda function: function, tf.function], ids=["eager", "graph"])
def test_the_fused_joiner(double, monkeypatch, run):
    """NumPy stands in for cuBLAS."""

    def matmul(_, left, right, out, bias=None):
        on_host(out)[...] = on_host(left) @ on_host(right) + (0 if bias is None else on_host(bias))

    def add_matmul(_, left, right, total):
        on_host(total)[...] += on_host(left) @ on_host(right)

    monkeypatch.setattr(CupyDevice, "matmul", matmul)
    monkeypatch.setattr(CupyDevice, "add_matmul", add_matmul)
    rng = np.random.default_rng(0)
    model = [rng.standard_normal(shape, np.float32) for shape in [(3, 5, 6), (3, 4, 6), (7, 6), (7,)]]
    options = {"blank": 0, "activation": "tanh", "dropout": 0.25, "seed": 5, "chunk_bytes": 1000}

    @run
    def joint_step(*model):
        with tf.device(GPU), tf.GradientTape() as tape:
            tape.watch(model)
            loss = joint_rnnt_loss(*model, *BATCH[1:], **options)
            return loss, *tape.gradient(loss, model)

    loss, grads = cupy_rnnt.joint_rnnt_loss_and_grad(*(a.astype(np.float64) for a in model), *BATCH[1:], **options)
    for actual, expected in zip(joint_step(*map(tf.constant, model)), (loss, *grads), strict=True):
        assert_close(actual.numpy(), expected)
    assert {"join", "unjoin"} <= {launch.name for launch in double.launches}


def test_backward_runs_where_forward_did(double, monkeypatch):
    monkeypatch.setattr(_devices, "has_kernels", GPU.__eq__)
    logits = tf.constant(BATCH.logits)
    with tf.device(GPU), tf.GradientTape() as tape:
        tape.watch(logits)
        losses = rnnt_loss(logits, *BATCH[1:], blank=0, reduction="none")
    with tf.device("CPU:0"):
        assert_right((losses, tape.gradient(losses, logits)), BATCH)
    assert double.launches[-1].name == "gradient"


def test_backward_in_a_graph_runs_where_forward_did(monkeypatch):
    """Every CPU has one name inside a py_function, so forward is given another."""
    monkeypatch.setattr(_operators, "_DEVICES", [])
    logits, places = tf.constant(BATCH.logits), mock.Mock(side_effect=_devices.entered)
    monkeypatch.setattr(_devices, "entered", places)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        losses = tf.function(lambda x: rnnt_loss(x, *BATCH[1:], blank=0, reduction="none"))(logits)
    _operators._DEVICES[:] = [GPU]
    assert_right((losses, tape.gradient(losses, logits)), BATCH)
    assert [call.args == (GPU,) for call in places.call_args_list] == [False, True]


def test_no_utterances():
    losses, grad = step(*(array[:0] for array in BATCH))
    assert (losses.shape, grad.shape) == ((0,), (0, 5, 4, 7))


def test_tensors_on_the_cpu_stay_there(double, monkeypatch):
    monkeypatch.setattr(_devices, "has_kernels", has_kernels)
    assert_close(rnnt_loss(*BATCH, blank=0, reduction="none").numpy(), by_enumeration(*BATCH, blank=0).losses)
    assert not double.launches
