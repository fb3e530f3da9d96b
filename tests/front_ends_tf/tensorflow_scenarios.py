"""TensorFlow's memory under CuPy's real host code, whose launches land on the emulator."""

import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from support.tensorflow_double import CUDA_NUMBER, DOUBLE, GPU, MEMORY, has_kernels, on_gpu

# isort: split
import tensorflow as tf

import cupy_rnnt
from cupy_rnnt._cuda import driver
from cupy_rnnt.tensorflow import RNNTLoss, _devices, ctc_loss, joint_rnnt_loss, rnnt_loss
from support.expectations import assert_close, ragged_batch
from support.reference import by_enumeration

BATCH = ragged_batch()
KERNELS = ["prepare", "score", "sweep", "finish", "gradient"]
cupy = driver.cupy()


@pytest.fixture(autouse=True)
def double():
    for record in (DOUBLE.launches, DOUBLE.mallocs, DOUBLE.synchronisations):
        record.clear()
    yield DOUBLE
    DOUBLE.finish()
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

    _devices._cuda_number(MEMORY)  # Its probe is made once.
    note(tf.experimental.dlpack, "to_dlpack", "export")
    note(driver.CupyDriver, "launch", "launch")
    monkeypatch.setattr(_devices, "_empty", watched)
    waits = SimpleNamespace(append=lambda call: call == "streamSynchronize" and log.append("wait"))
    monkeypatch.setattr(DOUBLE, "synchronisations", waits)
    return log


def step(logits, *transcripts, **options):
    with on_gpu(), tf.GradientTape() as tape:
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
    assert [launch.name for launch in double.launches] == KERNELS
    assert {launch.device for launch in double.launches} == {CUDA_NUMBER}
    assert cupy.cuda.runtime.getDevice() == 0


def test_keras_fit_runs_the_kernels(double):
    inputs = [tf.keras.Input(array.shape[1:], dtype=array.dtype.name) for array in BATCH]
    shift = tf.keras.layers.Dense(7, kernel_initializer="identity")
    finite = BATCH._replace(logits=np.nan_to_num(BATCH.logits))

    class OnGpu(RNNTLoss):
        def call(self, *inputs):
            with tf.device(GPU):  # Where TensorFlow would place it, if this were a GPU.
                return super().call(*inputs)

    model = tf.keras.Model(inputs, OnGpu(blank=0, reduction="sum")(shift(inputs[0]), *inputs[1:]))
    model.compile(tf.keras.optimizers.SGD(1.0))
    model.fit(list(finite), verbose=0)
    assert_close(shift.bias.numpy(), -by_enumeration(*BATCH, blank=0).grad.sum((0, 1, 2)))
    assert [launch.name for launch in double.launches] == KERNELS


def test_ctc_in_a_graph(double):
    arrays = BATCH.logits[:, :, 0], *BATCH[1:]

    @tf.function
    def losses(*arrays):
        with on_gpu():
            return ctc_loss(*arrays, blank=0, reduction="none")

    assert_close(losses(*arrays).numpy(), cupy_rnnt.ctc_loss(*arrays, blank=0, reduction="none").astype(np.float64))
    assert [launch.name for launch in double.launches] == KERNELS[:-1]


def test_the_logits_and_the_gradient_are_not_copied():
    with tf.device(MEMORY):
        logits = tf.identity(BATCH.logits)
    with mock.patch.object(driver.CupyDriver, "launch", autospec=True, side_effect=driver.CupyDriver.launch) as spy:
        losses, grad = step(logits, *BATCH[1:])
    addresses = [int(argument) for argument in spy.call_args.args[4] if isinstance(argument, (int, np.integer))]
    assert _devices._address(logits) in addresses
    assert _devices._address(grad) in addresses
    assert losses.device == grad.device == MEMORY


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
    with _devices.entered(MEMORY):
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


@pytest.mark.parametrize("run", [lambda function: function, tf.function], ids=["eager", "graph"])
def test_the_fused_joiner(double, run):
    rng = np.random.default_rng(0)
    model = [rng.standard_normal(shape, np.float32) for shape in [(3, 5, 6), (3, 4, 6), (7, 6), (7,)]]
    options = {"blank": 0, "activation": "tanh", "dropout": 0.25, "seed": 5, "chunk_bytes": 1000}

    @run
    def joint_step(*model):
        with on_gpu(), tf.GradientTape() as tape:
            tape.watch(model)
            loss = joint_rnnt_loss(*model, *BATCH[1:], **options)
            return loss, *tape.gradient(loss, model)

    loss, grads = cupy_rnnt.joint_rnnt_loss_and_grad(*(a.astype(np.float64) for a in model), *BATCH[1:], **options)
    for actual, expected in zip(joint_step(*map(tf.constant, model)), (loss, *grads), strict=True):
        assert_close(actual.numpy(), expected)
    assert {"join", "unjoin"} <= {launch.name for launch in double.launches}


@pytest.mark.parametrize("run", [lambda function: function, tf.function], ids=["eager", "graph"])
def test_backward_runs_where_forward_did(double, run):
    @run
    def loss(logits):
        with on_gpu():
            return rnnt_loss(logits, *BATCH[1:], blank=0, reduction="none")

    logits = tf.constant(BATCH.logits)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        losses = loss(logits)
    with tf.device("CPU:0"):
        assert_right((losses, tape.gradient(losses, logits)), BATCH)
    assert [launch.name for launch in double.launches] == KERNELS


def test_a_tensor_that_stayed_on_the_host_is_not_given_to_a_kernel():
    stray = tf.identity(BATCH.logits)
    with _devices.entered(MEMORY) as place, pytest.raises(RuntimeError, match=r"keeps logits .* on the host"):
        place.view("logits", stray)


@pytest.mark.parametrize("run", [lambda function: function, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize("fused", [False, True], ids=["working memory", "a result"])
def test_too_little_memory_is_explained(run, fused):
    size = 3_000_000  # The lattice would not fit in the address space.
    transcripts, rows = (np.ones((1, size), int), [size], [size]), np.zeros((1, size + 1, 2), np.float32)

    @run
    def loss(rows, targets):
        with on_gpu():
            if fused:
                weight = tf.eye(2)
                return joint_rnnt_loss(
                    rows[:, 1:], rows, weight, None, targets, *transcripts[1:], blank=0, activation="relu"
                )
            return rnnt_loss(rows[:, 1:, None], targets, *transcripts[1:], blank=0, band_starts=targets)

    with pytest.raises(tf.errors.ResourceExhaustedError, match=rf"T = {size} and U = {size} needs about"):
        loss(tf.constant(rows), tf.constant(transcripts[0]))


def test_no_utterances():
    losses, grad = step(*(array[:0] for array in BATCH))
    assert (losses.shape, grad.shape) == ((0,), (0, 5, 4, 7))


@pytest.mark.parametrize("run", [rnnt_loss, tf.function(rnnt_loss)], ids=["eager", "graph"])
def test_tensors_on_the_cpu_stay_there(double, run):
    assert_close(run(*BATCH, blank=0, reduction="none").numpy(), by_enumeration(*BATCH, blank=0).losses)
    assert not double.launches


@pytest.mark.parametrize("cuda", [True, False])
def test_only_the_gpus_of_a_cuda_build_have_kernels(monkeypatch, cuda):
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: cuda)
    assert [has_kernels(name) for name in (MEMORY, GPU, MEMORY.replace("CPU", "GPU"))] == [False, False, cuda]
