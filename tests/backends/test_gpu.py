"""What only a real GPU can show: streams, graphs, allocators, devices and sizes. Skipped without one."""

import contextlib
import functools
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import cupy_rnnt
import cupy_rnnt.torch
from cupy_rnnt._core import dlpack
from cupy_rnnt._cuda import driver
from cupy_rnnt.compat import torchaudio as compat_torchaudio
from cupy_rnnt.torch import _devices
from support import python_path
from support.front_ends import has_gpu
from support.joint_reference import random_joint, trained_joint
from support.reference import relative_error

pytestmark = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")

KINDS = ("padded", "banded", "ctc")
ROUNDING = {torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8, torch.float32: 0.0, torch.float64: 0.0}
# Keeps a stream busy while the host queues a whole pass, so that a launch on any other stream runs too early.
DELAY_CYCLES = 500_000_000
SPIN = """
extern "C" __global__ void spin(long long cycles) {
    for (const long long start = clock64(); clock64() - start < cycles;) {}
}
"""


@pytest.fixture
def cupy():
    return driver.cupy()


def make_batch(kind="padded", seed=0, frames=24, labels=7, classes=29):
    """Keyword arguments as NumPy arrays. The first utterance fills every axis."""
    rng = np.random.default_rng(seed)
    rows = {"padded": (labels + 1,), "banded": (4,), "ctc": ()}[kind]
    batch = {
        "logits": rng.standard_normal((3, frames, *rows, classes), np.float32),
        "targets": rng.integers(1, classes, (3, labels)),
        "logit_lengths": np.array([frames, *rng.integers(2 * labels, frames, 2)]),
        "target_lengths": np.array([labels, *rng.integers(3, labels, 2)]),
    }
    if kind == "banded":
        progress = np.minimum(np.arange(frames) / (batch["logit_lengths"][:, None] - 1), 1)
        batch["band_starts"] = np.round(progress * (batch["target_lengths"][:, None] - 3)).astype(np.int64)
    return batch


def to_torch(batch, device="cuda"):
    return {name: torch.from_numpy(array).to(device) for name, array in batch.items()}


def to_cupy(batch):
    return {name: driver.cupy().asarray(array) for name, array in batch.items()}


def to_host(array):
    if isinstance(array, torch.Tensor):
        return array.detach().cpu().double().numpy()
    return np.asarray(array if isinstance(array, np.ndarray) else array.get(), np.float64)


def array_step(batch, **options):
    function = cupy_rnnt.ctc_loss_and_grad if batch["logits"].ndim == 3 else cupy_rnnt.rnnt_loss_and_grad
    return function(**batch, blank=0, reduction="none", **options)


def torch_forward(batch, **options):
    function = cupy_rnnt.torch.ctc_loss if batch["logits"].ndim == 3 else cupy_rnnt.torch.rnnt_loss
    leaf = batch["logits"].detach().requires_grad_()
    return function(**batch | {"logits": leaf}, blank=0, reduction="none", **options), leaf


def torch_step(batch, **options):
    loss, leaf = torch_forward(batch, **options)
    return loss.detach(), torch.autograd.grad(loss.sum(), leaf)[0]


def assert_right(results, batch, rounding=0.0, **options):
    """Compare a loss and a gradient with the CPU's, in float64."""
    loss, grad = array_step(batch | {"logits": to_host(batch["logits"])}, **options)
    assert np.isfinite(loss).all()
    np.testing.assert_allclose(to_host(results[0]), loss, rtol=1e-5)
    assert relative_error(to_host(results[1]), grad) < rounding + 2e-5


@pytest.mark.parametrize("kind", KINDS)
def test_torch_waits_for_a_slow_producer_on_a_side_stream(kind):
    stream = torch.cuda.Stream()
    for seed in (0, 1):  # The first round loads the kernels and fills the allocator, which both may wait.
        batch, weights = make_batch(kind, seed), np.float32([1, 2, 3]) + seed
        tensors, true_upstream = to_torch(batch), torch.from_numpy(weights).cuda()
        true_logits = tensors["logits"]
        tensors["logits"] = torch.full_like(true_logits, torch.nan)
        upstream = torch.full_like(true_upstream, torch.nan)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY_CYCLES)
            tensors["logits"].copy_(true_logits)
            loss, leaf = torch_forward(tensors, check=False)
            torch.cuda._sleep(DELAY_CYCLES)
            upstream.copy_(true_upstream)
            (grad,) = torch.autograd.grad(loss, leaf, upstream)
        torch.cuda.synchronize()
        assert_right((loss, grad), batch, grad_output=weights)


@pytest.mark.parametrize("kind", KINDS)
def test_cupy_waits_for_a_slow_producer_on_a_side_stream(cupy, kind):
    stream, spin = cupy.cuda.Stream(non_blocking=True), cupy.RawKernel(SPIN, "spin")
    for seed in (0, 1):
        batch = make_batch(kind, seed)
        arrays = to_cupy(batch)
        true_logits = arrays["logits"]
        arrays["logits"] = cupy.asarray(np.full_like(batch["logits"], np.nan))
        cupy.cuda.Device().synchronize()
        with stream:
            spin((1,), (1,), (np.int64(DELAY_CYCLES),))
            arrays["logits"][...] = true_logits
            results = array_step(arrays, check=False)
        cupy.cuda.Device().synchronize()
        assert_right(results, batch)


@pytest.mark.parametrize("ours", ["null", "ptds"])
def test_dlpack_waits_for_a_slow_producer_on_the_other_librarys_stream(cupy, ours):
    stream = torch.cuda.Stream()
    for seed in (0, 1):
        batch = make_batch(seed=seed)
        tensors = to_torch(batch)
        true_logits = tensors["logits"]
        tensors["logits"] = torch.full_like(true_logits, torch.nan)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), getattr(cupy.cuda.Stream, ours):
            torch.cuda._sleep(DELAY_CYCLES)
            tensors["logits"].copy_(true_logits)
            results = array_step(tensors, check=False)
        assert_right(results, batch)


def test_a_lender_may_read_and_reuse_its_memory_as_soon_as_the_call_returns(cupy):
    """PyTorch's stream here is idle, and knows nothing of the busy one on which the kernels are queued."""
    stream, spin = cupy.cuda.Stream(non_blocking=True), cupy.RawKernel(SPIN, "spin")
    for seed in (0, 1):
        batch = make_batch(seed=seed)
        tensors = to_torch(batch)
        out = torch.zeros_like(tensors["logits"])
        with stream:
            spin((1,), (1,), (np.int64(DELAY_CYCLES),))
            loss, _ = array_step(tensors, out=out, check=False)
        grad = out.clone()
        tensors["logits"].fill_(torch.nan)
        assert_right((loss, grad), batch)


class Lender:
    """Another library's view of a CuPy array. Like TensorFlow it may refuse streams, and like JAX forbid writing."""

    def __init__(self, array, takes_streams=True, writable=True):
        self.array, self.takes_streams, self.writable = array, takes_streams, writable
        self.__dlpack_device__ = array.__dlpack_device__
        self.ndim = array.ndim

    def __dlpack__(self, *, stream=None, **options):
        if stream is not None and not self.takes_streams:
            raise RuntimeError("no export with a stream")
        capsule = self.array.__dlpack__(stream=stream, **options)
        if not self.writable:
            if not options.get("max_version"):
                raise BufferError("this version of DLPack cannot mark an array as read-only")
            dlpack._word_at(dlpack._capsule_pointer(capsule, b"dltensor_versioned") + 24).value |= 1
        return capsule


def test_a_lender_that_refuses_streams_is_asked_again():
    batch = make_batch()
    lent = {name: Lender(array, takes_streams=False) for name, array in to_cupy(batch).items()}
    assert_right(array_step(lent), batch)


def test_a_read_only_out_is_refused(cupy):
    arrays = to_cupy(make_batch())
    out = cupy.zeros_like(arrays["logits"])
    with pytest.raises(ValueError, match="out is read-only"):
        array_step(arrays, out=Lender(out, writable=False))
    assert not out.get().any()


def test_an_out_that_overlaps_borrowed_logits_is_refused():
    batch = make_batch()
    tensors = to_torch(batch)
    shape, size = batch["logits"].shape, batch["logits"].size
    memory = tensors["logits"].flatten().repeat(2)
    tensors["logits"], after, across = (memory[start : start + size].view(shape) for start in (0, size, 5))
    with pytest.raises(ValueError, match="out overlaps logits"):
        array_step(tensors, out=across)
    assert_right((array_step(tensors, out=after)[0], after), batch)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_a_second_gpu_is_used_while_the_first_stays_current(cupy):
    batch = make_batch()
    tensors = to_torch(batch, "cuda:1")
    with cupy.cuda.Device(1):
        arrays = to_cupy(batch)
    from_torch, from_cupy = torch_step(tensors), array_step(arrays)
    assert torch.cuda.current_device() == cupy.cuda.Device().id == 0
    assert [result.device.index for result in from_torch] == [result.device.id for result in from_cupy] == [1, 1]
    assert_right(from_torch, batch)
    assert_right(from_cupy, batch)
    with pytest.raises(ValueError, match="targets is on GPU 0, but the logits are on GPU 1"):
        torch_step(tensors | {"targets": tensors["targets"].to("cuda:0")})
    with pytest.raises(ValueError, match="targets is on GPU 0, but the logits are on GPU 1"):
        array_step(arrays | {"targets": cupy.asarray(batch["targets"])})


def run_python(*arguments, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables | {"PYTHONPATH": python_path()}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


UNUSED_FIRST_GPU = """
import numpy as np, torch, cupy_rnnt
logits = torch.zeros(1, 2, 2, 3, device="cuda:1") + 1
loss, grad = cupy_rnnt.rnnt_loss_and_grad(logits, [[1]], [2], [1], blank=0)
assert (loss.device.id, grad.device.id, torch.cuda.current_device()) == (1, 1, 0)
assert abs(float(loss) - np.log(27 / 2)) < 1e-5
"""


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_the_array_functions_take_tensors_of_a_second_gpu_when_the_first_was_never_used():
    run_python("-c", UNUSED_FIRST_GPU)


@contextlib.contextmanager
def synchronisation_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", KINDS)
def test_only_a_failed_check_synchronises(kind):
    batch = make_batch(kind)
    tensors = to_torch(batch)
    with synchronisation_forbidden():
        results = torch_step(tensors, check=False)
        checked = torch_step(tensors, check=True)  # Waits for its first kernel's event, but copies nothing back.
        with pytest.raises(RuntimeError, match="synchroniz"):
            torch_step(tensors | {"targets": -tensors["targets"]}, check=True)
    assert_right(results, batch)
    assert_right(checked, batch)


def test_the_check_waits_for_a_busy_stream_and_recovers_after_an_error():
    batch = make_batch()
    tensors = to_torch(batch)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda._sleep(DELAY_CYCLES)
        with pytest.raises(ValueError, match=r"logit_lengths\[0\] is 25"):
            torch_step(tensors | {"logit_lengths": tensors["logit_lengths"] + 1})
        assert_right(torch_step(tensors), batch)


@pytest.mark.parametrize("kind", KINDS)
def test_a_torch_graph_replays_on_new_logits_and_transcripts(kind):
    tensors = to_torch(make_batch(kind))
    torch_step(tensors, check=False)  # Kernels are loaded before the capture.
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = torch_step(tensors, check=False)
    for seed in (1, 2):
        batch = make_batch(kind, seed)
        for name, array in batch.items():
            tensors[name].copy_(torch.from_numpy(array))
        graph.replay()
        assert_right(results, batch)
        assert all(map(torch.equal, results, torch_step(tensors)))


def test_a_capture_with_the_check_says_to_turn_it_off():
    batch = make_batch()
    tensors = to_torch(batch)
    torch_step(tensors)
    with pytest.raises(RuntimeError, match="check=False"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch_step(tensors | {"logits": tensors["logits"] + 1})
    assert_right(torch_step(tensors), batch)


def _fused(logits, *transcripts):
    weight = torch.eye(logits.shape[-1], dtype=logits.dtype, device=logits.device)
    sides = logits[:, :, 0], logits[:, 0]
    return cupy_rnnt.torch.joint_rnnt_loss(*sides, weight, None, *transcripts, blank=0, activation="tanh")


COMPILED = {
    "unchecked": functools.partial(cupy_rnnt.torch.rnnt_loss, blank=0, check=False),
    "checked": functools.partial(cupy_rnnt.torch.rnnt_loss, blank=0),
    "drop-in": lambda logits, *rest: compat_torchaudio.rnnt_loss(logits, *(part.int() for part in rest), blank=0),
    "fused": _fused,
}


@pytest.mark.parametrize("name", COMPILED)
def test_reduce_overhead_captures_what_does_not_wait_and_runs_the_rest(monkeypatch, name):
    def model(logits, *transcripts):
        return 3 * COMPILED[name](2 * logits, *transcripts)

    def step(function, logits, *transcripts):
        loss = function(logits.requires_grad_(), *transcripts)
        return to_host(loss), to_host(torch.autograd.grad(loss, logits)[0])

    launches, launch = [], driver.CupyDriver.launch
    monkeypatch.setattr(driver.CupyDriver, "launch", lambda *given: launches.append(None) or launch(*given))
    torch.compiler.reset()
    compiled = torch.compile(model, mode="reduce-overhead")
    for seed in range(5):  # It warms up, records, and then replays.
        logits, *transcripts = to_torch(make_batch(seed=seed), "cpu").values()
        launches.clear()
        torch.compiler.cudagraph_mark_step_begin()
        found = step(compiled, *(tensor.cuda() for tensor in (logits, *transcripts)))
        for ours, true in zip(found, step(model, logits.double(), *transcripts), strict=True):
            assert relative_error(ours, true) < 2e-5
    assert bool(launches) == (name != "unchecked"), "only a replay launches nothing from Python"
    torch.compiler.reset()


def test_the_additive_loss_replays_in_a_graph_captured_under_autocast():
    def step(batch):
        logits, *transcripts = batch.values()
        sides = [side.detach().requires_grad_() for side in (logits[:, :, 0], logits[:, 0])]
        with torch.autocast("cuda"):
            loss = cupy_rnnt.torch.additive_rnnt_loss(*sides, *transcripts, blank=0, check=False)
        return loss.detach(), *torch.autograd.grad(loss, sides)

    tensors = to_torch(make_batch())
    step(tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(tensors)
    fresh = to_torch(make_batch(seed=1), "cpu")
    for name, tensor in fresh.items():
        tensors[name].copy_(tensor)
    graph.replay()
    for found, true in zip(results, step(fresh | {"logits": fresh["logits"].double()}), strict=True):
        assert relative_error(to_host(found), to_host(true)) < 2e-5


@pytest.mark.parametrize("kind", KINDS)
def test_a_cupy_graph_replays_on_new_logits_and_transcripts(cupy, kind):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = to_cupy(make_batch(kind))
        array_step(arrays, check=False)
        stream.synchronize()
        stream.begin_capture()
        try:
            results = array_step(arrays, check=False)
        finally:
            graph = stream.end_capture()
        for seed in (1, 2):
            batch = make_batch(kind, seed)
            for name, array in batch.items():
                arrays[name].set(array)
            graph.launch(stream)
            stream.synchronize()
            assert_right(results, batch)


def test_a_cupy_graph_changes_no_later_array_and_gives_its_memory_back(cupy):
    batch, pool = make_batch(), cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        arrays = to_cupy(batch)
        array_step(arrays)
        before = pool.used_bytes()
        stream.begin_capture()
        try:
            array_step(arrays, check=False)  # Its results are dropped.
            results = array_step(arrays, check=False)
        finally:
            graph = stream.end_capture()
        later = [cupy.asarray(np.full(512, 7, np.uint8)) for _ in range(1000)]
        array_step(arrays)
        graph.launch(stream)
        assert_right(results, batch)
        assert all((array.get() == 7).all() for array in later)

        del graph, results, later
        for _ in range(100):  # The driver reports a graph's end from a thread of its own.
            array_step(arrays)
            if pool.used_bytes() == before:
                break
            time.sleep(0.05)
        assert pool.used_bytes() == before


def test_the_additive_loss_cannot_be_captured_with_cupy_arrays(cupy):
    """As docs/behaviour.md says. CuPy refuses cuBLAS during a capture."""
    with cupy.cuda.Stream(non_blocking=True) as stream:
        logits, *transcripts = to_cupy(make_batch()).values()
        sides = logits[:, :, 0].copy(), logits[:, 0].copy()
        cupy_rnnt.additive_rnnt_loss(*sides, *transcripts, blank=0, check=False)
        stream.synchronize()
        stream.begin_capture()
        try:
            with pytest.raises(RuntimeError, match="capture"):
                cupy_rnnt.additive_rnnt_loss(*sides, *transcripts, blank=0, check=False)
        finally:
            stream.end_capture()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_torch_path_copies_no_logits_and_takes_no_memory_from_cupy(cupy, dtype):
    tensors = to_torch(make_batch(frames=100, labels=30))
    tensors["logits"] = torch.randn((3, 100, 31, 4096), dtype=dtype, device="cuda")
    requests, allocate = [], cupy.cuda.get_allocator()
    # Not `using_allocator`, which would miss the thread that runs backward.
    cupy.cuda.set_allocator(lambda size: requests.append(size) or allocate(size))
    try:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda"):
            loss, leaf = torch_forward(tensors)
        forward_peak = torch.cuda.max_memory_allocated() - before
        loss.sum().backward()
        peak = torch.cuda.max_memory_allocated() - before
        cupy.empty(123, "uint8")
    finally:
        cupy.cuda.set_allocator(allocate)
    assert requests == [123]
    assert forward_peak < 0.1 * leaf.nbytes
    assert peak < 1.1 * leaf.nbytes
    assert (loss.dtype, leaf.grad.dtype) == (torch.float32, dtype)


@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
def test_the_array_front_end_takes_tensors_without_a_copy(cupy, dtype):
    batch = make_batch()
    tensors = to_torch(batch)
    logits = tensors["logits"] = tensors["logits"].to(dtype)
    batch["logits"] = to_host(logits)
    loss, grad = array_step(tensors)
    assert isinstance(loss, cupy.ndarray)
    assert isinstance(grad, cupy.ndarray)
    assert f"torch.{grad.dtype.name}" == str(dtype)
    grad = torch.from_dlpack(grad.view("uint8")).view(dtype)
    assert_right((loss, grad), batch, ROUNDING[dtype])

    _, in_place = array_step(tensors, out=logits)
    assert in_place.data.ptr == logits.data_ptr()
    assert torch.equal(logits, grad)


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, torch.from_numpy], ids=["numpy", "list", "tensor"])
@pytest.mark.parametrize("kind", KINDS)
def test_transcripts_may_stay_on_the_cpu(kind, convert, check):
    batch = make_batch(kind)
    on_cpu = {name: convert(array) for name, array in batch.items()}
    assert_right(torch_step(on_cpu | {"logits": to_torch(batch)["logits"]}, check=check), batch)
    assert_right(array_step(on_cpu | {"logits": to_cupy(batch)["logits"]}, check=check), batch)


def test_transcripts_on_a_gpu_are_refused_beside_logits_on_the_cpu():
    batch = make_batch()
    with pytest.raises(ValueError, match="targets is on GPU 0, but the logits are on the CPU"):
        torch_step(to_torch(batch) | {"logits": torch.from_numpy(batch["logits"])})


@pytest.mark.parametrize("classes", [29, 500])
def test_torchaudio_agrees(classes):
    from torchaudio.functional import rnnt_loss

    logits, *integers = (tensors := to_torch(make_batch(classes=classes))).values()
    leaf = logits.clone().requires_grad_()
    theirs = rnnt_loss(leaf, *(tensor.int() for tensor in integers), blank=0, reduction="none")
    theirs.sum().backward()
    loss, grad = torch_step(tensors)
    np.testing.assert_allclose(to_host(loss), to_host(theirs), rtol=1e-5)
    assert relative_error(grad, leaf.grad) < 2e-4  # Its sums are in float32.


def test_more_than_two_to_the_31_live_elements():
    batch, frames, nodes, classes = shape = 3, 350, 128, 16_401
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs a GPU with 10 GiB free")
    generator = torch.Generator("cuda").manual_seed(0)
    logits = torch.randn(shape, dtype=torch.bfloat16, device="cuda", generator=generator)
    labels = torch.randint(1, classes, (batch, nodes), device="cuda", generator=generator)
    lengths = {"logit_lengths": [frames] * batch, "target_lengths": [nodes - 1] * batch}
    assert logits.numel() > 2**31
    loss, grad = torch_step({"logits": logits, "targets": labels[:, :-1], **lengths})

    # PyTorch takes each frame's softmax, and the CPU sweeps the two log-probabilities that each cell emits.
    columns = torch.stack([torch.zeros_like(labels), labels], dim=-1)
    all_frames = list(np.ndindex(batch, frames))
    emissions = torch.stack([logits[b, t].double().log_softmax(-1).gather(1, columns[b]) for b, t in all_frames])
    arcs = {"logits": to_host(emissions).reshape(*shape[:3], 2), "targets": np.ones((batch, nodes - 1), int)}
    true_loss, d_emissions = array_step(arcs | lengths, from_log_probs=True)
    np.testing.assert_allclose(to_host(loss), true_loss, rtol=1e-6)
    d_emissions = torch.from_numpy(d_emissions).cuda()
    for b, t in all_frames:
        true = logits[b, t].double().softmax(-1) * -d_emissions[b, t].sum(-1, keepdim=True)
        true.scatter_add_(1, columns[b], d_emissions[b, t])
        assert (grad[b, t] - true).norm() < (ROUNDING[torch.bfloat16] + 2e-5) * true.norm(), (b, t)


@pytest.mark.parametrize("chunk_bytes", [None, 100_000])
@pytest.mark.parametrize("classes", [29, 504])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_fused_joiner_under_autocast_matches_the_unfused_model(dtype, classes, chunk_bytes):
    _, *transcripts = to_torch(make_batch(classes=classes)).values()
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    # As in a model under autocast, the activations are halves and the parameters are not.
    model = draw(3, 24, 64).to(dtype), draw(3, 8, 64).to(dtype), draw(classes, 64) / 8, draw(classes)

    def fused(*model):
        options = {"blank": 0, "reduction": "none", "activation": "tanh", "chunk_bytes": chunk_bytes}
        return cupy_rnnt.torch.joint_rnnt_loss(*model, *transcripts, **options)

    def unfused(encoder, predictor, weight, bias):
        logits = torch.nn.functional.linear(torch.tanh(encoder[:, :, None] + predictor[:, None]), weight, bias)
        return cupy_rnnt.torch.rnnt_loss(logits, *transcripts, blank=0, reduction="none")

    def step(function, model, autocast):
        leaves = [tensor.cuda().requires_grad_() for tensor in model]
        with torch.autocast("cuda", dtype, enabled=autocast):
            loss = function(*leaves)
        return loss, *torch.autograd.grad(loss.sum(), leaves)

    found = step(fused, model, autocast=True)
    usual = step(unfused, model, autocast=True)
    exact = step(unfused, [tensor.double() for tensor in model], autocast=False)
    assert [result.dtype for result in found] == [torch.float32, *(tensor.dtype for tensor in model)]
    assert relative_error(found[0], exact[0]) < ROUNDING[dtype]
    for ours, theirs, true in zip(found[1:], usual[1:], exact[1:], strict=True):
        assert relative_error(ours, true) < 2 * relative_error(theirs, true) + ROUNDING[dtype]
    assert not torch.equal(found[0], step(fused, model, autocast=False)[0]), "autocast was ignored"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_fused_backward_widens_where_cublas_cannot_sum_halves_in_float32(monkeypatch, request, dtype):
    _, *transcripts = to_torch(make_batch()).values()
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    model = [part.to(dtype) for part in (draw(3, 24, 64), draw(3, 8, 64), draw(29, 64) / 8, draw(29))]

    def gradients(dtype):
        leaves = [tensor.to("cuda", dtype).requires_grad_() for tensor in model]
        loss = cupy_rnnt.torch.joint_rnnt_loss(*leaves, *transcripts, blank=0, activation="tanh")
        return map(to_host, torch.autograd.grad(loss, leaves))

    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    monkeypatch.setattr(_devices, "_capability", lambda _: (7, 5))
    for found, true in zip(gradients(dtype), gradients(torch.float64), strict=True):
        assert relative_error(found, true) < 8 * ROUNDING[dtype]


def fused_step(joint, dtype=None, upstream=1.0):
    """The loss and the gradients on the GPU, under any autocast."""
    leaves = [torch.tensor(array).cuda().requires_grad_() for array in joint[:4]]
    with torch.autocast("cuda", dtype) if dtype else contextlib.nullcontext():
        loss = cupy_rnnt.torch.joint_rnnt_loss(*leaves, *map(torch.tensor, joint[4:]), blank=-1, activation="tanh")
    return [to_host(result) for result in (loss, *torch.autograd.grad(loss * upstream, leaves))]


def exact_step(joint):
    loss, grads = cupy_rnnt.joint_rnnt_loss_and_grad(*joint.astype("f8"), blank=-1, activation="tanh")
    return [loss, *grads]


def worst_error(found, expected):
    return max(map(relative_error, found, expected))


def test_autocast_to_float32_keeps_the_fused_joiner_in_float32():
    joint = random_joint((24, 20), (7, 5), size=64, classes=40)
    assert worst_error(fused_step(joint, torch.float32), exact_step(joint)) < 2e-5


@pytest.mark.parametrize("upstream", [1e-6, 1e-30, 65536.0, 1e26])
def test_float16_autocast_is_as_accurate_for_any_upstream_gradient(upstream):
    joint = random_joint((24, 20), (7, 5), size=64, classes=40)
    grads = [grad / upstream for grad in fused_step(joint, torch.float16, upstream)[1:]]
    assert worst_error(grads, exact_step(joint)[1:]) < 8 * ROUNDING[torch.float16]


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("shift", [0, 100, 10_000])
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16], ids=["tf32", "float16", "bfloat16"])
def test_the_screen_allows_for_the_rounding_of_cublas(tf32, dtype, shift):
    """A shift of every bias changes no probability, but coarsens the logits that the screen must bound."""
    joint = trained_joint((96, 80), (40, 33), size=64, classes=136)
    model = [torch.tensor(array).cuda() for array in joint._replace(bias=joint.bias + shift)]
    with torch.autocast("cuda", dtype) if dtype else contextlib.nullcontext():
        screened, whole = (
            cupy_rnnt.torch.joint_rnnt_loss(*model, blank=-1, activation="tanh", min_occupancy=least)
            for least in (None, 0)
        )
    torch.testing.assert_close(screened, whole, rtol=1e-4, atol=0)


def test_with_tf32_the_fused_joiner_errs_by_its_rounding(tf32):
    joint = random_joint((24, 20), (7, 5), size=64, classes=40)
    assert worst_error(fused_step(joint), exact_step(joint)) < 8 * ROUNDING[torch.float16]


@pytest.mark.parametrize("name", ["joint_rnnt_loss", "joint_rnnt_align"])
def test_a_lattice_too_large_for_the_card_is_named(name):
    frames, labels = 2_000_000, 1_000_000
    sides = [torch.zeros(1, rows, 1).cuda() for rows in (frames, labels + 1)]
    rest = torch.zeros(2, 1).cuda(), None, torch.ones(1, labels, dtype=torch.int32), [frames], [labels]
    with pytest.raises(torch.OutOfMemoryError, match=rf"T = {frames} and U = {labels}.* GB"):
        getattr(cupy_rnnt.torch, name)(*sides, *rest, blank=0, activation="tanh")
    assert_right(torch_step(to_torch(make_batch())), make_batch())


@pytest.mark.parametrize("tf32_on", "01", ids=["float32", "tf32"])
def test_the_self_check_passes_on_every_gpu(tf32_on):
    output = run_python("-m", "cupy_rnnt", TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=tf32_on, CUPY_TF32=tf32_on)
    for gpu in range(torch.cuda.device_count()):
        assert f"CuPy on GPU {gpu}: ok" in output
        assert f"PyTorch on cuda:{gpu}: ok" in output
