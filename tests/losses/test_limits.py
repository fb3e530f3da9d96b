"""Past a size limit, a call is refused at once, with the sizes and the way out."""

import math
import re
import subprocess
import sys
import threading
import time
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch

import cupy_rnnt
from cupy_rnnt import TDT, MultiBlank
from cupy_rnnt._core import limits, memory
from cupy_rnnt._numpy import pool
from cupy_rnnt.compat import k2
from support import python_path
from support.expectations import assert_enumerated
from support.front_ends import ArrayFrontEnd, EmulatedTensors, GuardedArrays, TorchFrontEnd, on_emulator
from support.reference import random_batch

GIB = 1 << 30
CALLS = {
    "rnnt_loss": "padded",
    "rnnt_align": "padded",
    "rnnt_occupancy": "padded",
    "rnnt_loss_and_grad": "band",
    "ctc_loss_and_grad": "ctc",
    "joint_rnnt_loss": "fused",
    "joint_rnnt_loss_and_grad": "fused",
    "joint_rnnt_align": "fused",
    "joint_rnnt_occupancy": "fused",
    "additive_rnnt_loss": "additive",
    "additive_rnnt_loss_and_grad": "additive",
    "choose_band_starts": "additive",
}

each_call = pytest.mark.parametrize("name", CALLS)


def call(module, name, frames, labels, batch=1, **more):
    """Call a function on inputs that are small beside its lattice."""
    library = np if module is cupy_rnnt else torch

    def floats(*shape):
        return library.zeros(shape, dtype=library.float32)

    sides = floats(batch, frames, 2), floats(batch, labels + 1, 2)
    starts = np.tile(np.arange(frames) * (labels - 1) // (frames - 1), (batch, 1))
    given, options = {
        "padded": ([library.broadcast_to(floats(2), (batch, frames, labels + 1, 2))], {}),
        "band": ([floats(batch, frames, 2, 2)], {"band_starts": starts}),
        "ctc": (sides[:1], {} if name == "ctc_align" else {"reduction": "sum"}),
        "fused": ([*sides, floats(2, 2), None], {"activation": "relu", "chunk_bytes": 1 << 20}),
        "additive": (sides, {"band_width": 5} if name == "choose_band_starts" else {}),
    }["ctc" if name == "ctc_align" else CALLS[name]]
    transcripts = np.ones((batch, labels), np.int8), [frames] * batch, [labels] * batch
    if library is torch:
        given[0].requires_grad_(name.endswith("_and_grad"))
        name = name.removesuffix("_and_grad")
    return getattr(module, name)(*given, *transcripts, blank=0, **options, **more)


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def refusal(function):
    with pytest.raises(MemoryError, match=r"GB is available.*segments") as caught:
        function()
    return str(caught.value)


@each_call
@pytest.mark.parametrize("module", [cupy_rnnt, cupy_rnnt.torch], ids=["arrays", "tensors"])
def test_a_lattice_that_cannot_fit_is_refused_before_it_is_filled(monkeypatch, module, name):
    monkeypatch.setattr(memory, "available", lambda: 8e9)
    messages = []
    peak = peak_of(lambda: messages.append(refusal(lambda: call(module, name, 45000, 9000))))
    assert re.search(r"B = 1, T = 45000 and U = 9000 needs about \d\d\.\d+ GB, but only 8\.00 GB", messages[0])
    assert peak < 2e7


def test_the_certified_aligners_refusal_names_the_search(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 8e9)
    assert "piece_frames" in refusal(lambda: call(cupy_rnnt, "joint_rnnt_align", 45000, 9000))


LONG_CALLS = {"ctc_align": {}, "joint_rnnt_align": {"piece_frames": 64}}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_the_long_aligners_need_no_lattice_even_for_their_padding(monkeypatch, name):
    monkeypatch.setattr(memory, "available", lambda: 3e7)
    frames, labels, options = [5000, 0], [1000, 0], LONG_CALLS[name]
    floats = [np.zeros((2, 20000, 2), "f4")]
    if name != "ctc_align":
        floats, options = [*floats, floats[0][:, :2001], np.eye(2, dtype="f4"), None], {**options, "activation": "relu"}
    given, found = (*floats, np.ones((2, 2000), int), frames, labels), []
    assert peak_of(lambda: found.append(getattr(cupy_rnnt, name)(*given, blank=0, **options))) < 3e7
    assert found[0].scores[0] == pytest.approx((5000 + 1000 * (name != "ctc_align")) * math.log(0.5))


@pytest.mark.parametrize("name", LONG_CALLS)
def test_the_long_aligners_refuse_at_once_what_even_they_cannot_hold(monkeypatch, name):
    monkeypatch.setattr(memory, "available", lambda: 1e7)
    assert "T = 1000000 and U = 200000" in refusal(lambda: call(cupy_rnnt, name, 10**6, 200000, **LONG_CALLS[name]))


def test_a_search_that_cannot_fit_is_not_told_to_search(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 1e7)
    message = refusal(lambda: call(cupy_rnnt, "joint_rnnt_align", 10**6, 200000, piece_frames=256))
    assert "cut long recordings" in message and "rough path" in message and "piece_frames" not in message


def test_a_piece_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 1e8)
    assert "smaller piece_frames" in refusal(lambda: call(cupy_rnnt, "joint_rnnt_align", 9000, 2000, piece_frames=9000))


def test_ctrl_c_leaves_the_other_threads_nothing_more_to_do():
    done, started = [], threading.Event()

    def task(item):
        if threading.current_thread() is threading.main_thread():
            assert started.wait(60)
            raise KeyboardInterrupt
        started.set()
        time.sleep(0.01)
        done.append(item)

    with pytest.raises(KeyboardInterrupt):
        pool.for_each(range(300), 2, task)
    assert 0 < len(done) < 299


def test_the_k2_losses_refuse_it_too(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 8e9)
    am, lm, symbols = torch.zeros(1, 45000, 2), torch.zeros(1, 9001, 2), torch.ones(1, 9000, dtype=torch.int64)
    band = torch.zeros(1, 45000, 2, 2), symbols, torch.arange(2).expand(1, 45000, 2)
    assert "U = 9000" in refusal(lambda: k2.rnnt_loss_smoothed(lm, am, symbols, 0))
    assert "U = 9000" in refusal(lambda: k2.rnnt_loss_pruned(*band, 0, use_hat_loss=True, return_grad=True))


@each_call
def test_the_estimate_is_near_the_peak_and_refuses_nothing_that_fits(monkeypatch, name):
    monkeypatch.setattr(limits, "LARGE_CELLS", 0)
    peak = peak_of(lambda: call(cupy_rnnt, name, 2000, 300))
    monkeypatch.setattr(memory, "available", lambda: 0.7 * peak)
    refusal(lambda: call(cupy_rnnt, name, 2000, 300))
    monkeypatch.setattr(memory, "available", lambda: peak)
    call(cupy_rnnt, name, 2000, 300)


def test_padding_beyond_the_longest_utterance_counts_for_little(monkeypatch):
    logits = np.broadcast_to(np.zeros(2, np.float32), (1, 3000, 1000, 2))
    monkeypatch.setattr(memory, "available", lambda: 20 * 3000 * 1000)
    assert cupy_rnnt.rnnt_loss(logits, [[1]], [1], [1], blank=0) == pytest.approx(np.log(4))


_UNDER_A_CAP = """
import resource, numpy as np, cupy_rnnt
resource.setrlimit(resource.RLIMIT_{}, (8 * 10**9,) * 2)
model = [np.zeros(shape, np.float32) for shape in ((1, 45000, 2), (1, 9001, 2), (2, 2), (2,))]
try:
    cupy_rnnt.joint_rnnt_loss(*model, np.ones((1, 9000), int), [45000], [9000], blank=0, activation="tanh")
except MemoryError as error:
    print(error)
"""


@pytest.mark.parametrize("kind", ["AS", "DATA"])
def test_a_real_cap_on_the_process(kind):
    command, environment = [sys.executable, "-c", _UNDER_A_CAP.format(kind)], {"PYTHONPATH": python_path()}
    done = subprocess.run(command, env=environment | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert re.search(r"T = 45000.*but only [0-7]\.\d+ GB", done.stdout), done.stderr


MACHINE = {"proc/meminfo": "MemTotal: 67108864 kB\nMemAvailable:   33554432 kB\nSwapFree: 0 kB\n"}
GROUPS = MACHINE | {"proc/self/cgroup": "0::/job/step\n", "sys/fs/cgroup/job/step/memory.max": "max\n"}
GROUPS |= {"sys/fs/cgroup/job/memory.max": f"{8 * GIB}\n", "sys/fs/cgroup/job/memory.stat": f"anon {GIB}\nfile {GIB}\n"}
SYSTEMS = {
    "not Linux": ({}, math.inf),
    "no limit": (MACHINE | {"proc/self/limits": "Max address space   unlimited   unlimited   bytes\n"}, 32 * GIB),
    "swap": ({"proc/meminfo": "MemAvailable: 1048576 kB\nSwapFree: 1048576 kB\n"}, 2 * GIB),
    "a parent group": (GROUPS, 7 * GIB),
    "a group with little swap": (
        GROUPS | {"proc/meminfo": "SwapFree: 9999999 kB\n", "sys/fs/cgroup/job/memory.swap.max": f"{GIB}\n"},
        8 * GIB,
    ),
    "a container with version 1": (
        MACHINE
        | {"proc/self/cgroup": "5:cpu:/docker/a\n4:memory:/docker/a\n"}
        | {"sys/fs/cgroup/memory/memory.limit_in_bytes": f"{4 * GIB}\n"}
        | {"sys/fs/cgroup/memory/memory.stat": f"rss 1\ntotal_rss_huge 2\ntotal_rss {GIB}\n"},
        3 * GIB,
    ),
}


@pytest.mark.parametrize(("files", "expected"), SYSTEMS.values(), ids=SYSTEMS)
def test_the_available_memory_is_the_least_that_any_limit_leaves(monkeypatch, tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "ROOT", tmp_path)
    assert memory.available() == expected


def test_numpys_own_refusal_is_explained(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: math.inf)
    with pytest.raises(MemoryError, match=r"(?s)B = 1024, T = 1048576 and U = 1048575 .*segments.*Unable to allocate"):
        cupy_rnnt.rnnt_occupancy(
            np.broadcast_to(np.float32(0), (2**10, 2**20, 2**20, 2)), [[1]] * 2**10, [1] * 2**10, [1] * 2**10, blank=0
        )


def full(device, error, fits):
    """A device whose allocator raises ``error`` for the shapes that ``fits`` rejects."""
    allocate = device.empty

    def empty(self, shape, dtype):
        if not fits(shape):
            raise error
        return allocate(self, shape, dtype)

    return mock.patch.multiple(device, empty=empty, zeros=empty)


@each_call
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_full_gpu_raises_its_librarys_error_with_the_sizes(name, library):
    if library == "cupy":
        error = pytest.importorskip("cupy.cuda.memory").OutOfMemoryError(10**9, 0)
        device, module = GuardedArrays, cupy_rnnt
    else:
        error = torch.OutOfMemoryError("CUDA out of memory.")
        device, module = EmulatedTensors, cupy_rnnt.torch
    original = str(error)
    with (
        on_emulator(),
        full(device, error, lambda shape: math.prod(shape) < 10**7),
        pytest.raises(type(error)) as caught,
    ):
        call(module, name, 45000, 9000, batch=2)
    assert re.match(
        r"A lattice with B = 2, T = 45000 and U = 9000 needs about \d\d\.\d+ GB.*segments", str(caught.value)
    )
    assert str(caught.value).endswith(original)


def test_a_gradient_that_does_not_fit_the_gpu_is_named():
    logits, error = torch.zeros(1, 3, 2, 5, requires_grad=True), torch.OutOfMemoryError("CUDA out of memory.")
    with on_emulator(), full(EmulatedTensors, error, lambda shape: shape != logits.shape):
        loss = cupy_rnnt.torch.rnnt_loss(logits, [[1]], [3], [1], blank=0)
        with pytest.raises(torch.OutOfMemoryError, match=r"gradient of logits \[1, 3, 2, 5\] needs"):
            loss.backward()


def never(variant, *launch):
    assert variant.graph is None, "a lattice's kernel was compiled"


def test_more_frames_than_the_kernels_can_count():
    logits = np.broadcast_to(np.float32(0), (1, 2**31, 1, 2))
    with on_emulator(launch=never), pytest.raises(ValueError, match=r"T = 2147483648.*2\^30"):
        cupy_rnnt.rnnt_loss(logits, [[]], [1], [0], blank=0)


@pytest.mark.parametrize("kind", [TDT, MultiBlank])
def test_too_many_durations_are_refused_on_a_gpu_alone(kind):
    options = {"blank": -1, "topology": kind(range(1, 66))}
    batch = random_batch([3], [1], 70, **options)
    sides = batch.logits[:, :, 0], batch.logits[:, 0]
    for front_end in (ArrayFrontEnd("numpy"), TorchFrontEnd("torch")):
        assert_enumerated(front_end, batch, **options)
        with on_emulator(launch=never):
            for function, floats, more in (
                (front_end.rnnt_loss, batch[:1], {}),
                (front_end.rnnt_align, batch[:1], {}),
                (front_end.additive_rnnt_loss, sides, {}),
                (front_end.joint_rnnt_loss, (*sides, np.eye(70, dtype="f4"), None), {"activation": "tanh"}),
            ):
                with pytest.raises(ValueError, match=r"65 durations.*at most 64.*CPU"):
                    function(*floats, *batch[1:], **options, **more)


def test_the_most_durations_on_a_gpu(cuda_backend):
    options = {"blank": -1, "topology": TDT(range(64))}
    assert_enumerated(cuda_backend, random_batch([4], [1], 67, **options), **options)
