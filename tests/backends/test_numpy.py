"""The NumPy backend on both sides of its thresholds, and as a guest in a process with threads and forks."""

import os
import subprocess
import sys
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import cupy_rnnt
from cupy_rnnt import TDT, MultiBlank
from cupy_rnnt._numpy import backend as numpy_backend
from cupy_rnnt._numpy import pool, running_sum, sweep
from support.expectations import (
    FLOAT_TYPES,
    LAYOUTS,
    TOPOLOGIES,
    assert_close,
    assert_enumerated,
    assert_same_bits,
    in_layout,
    ragged_batch,
    random_problem,
)
from support.front_ends import ArrayFrontEnd, TorchFrontEnd
from support.reference import by_enumeration, by_scan, random_batch, relative_error

NUMPY = ArrayFrontEnd("numpy")
every_topology = pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)


def use_threads(monkeypatch, count):
    monkeypatch.setattr(pool, "available_threads", lambda: count)


def threaded_batch(dtype=np.float32, seed=0):
    """Some 17 blocks of live rows."""
    return random_batch([30, 21], [19, 22], 1025, dtype=dtype, seed=seed)


def assert_all_enumerated(batch, **options):
    expected = by_enumeration(*batch, **options)
    losses, grad = NUMPY.rnnt_loss_and_grad(*batch, reduction="none", **options)
    assert_close(losses, expected.losses)
    assert_close(grad, expected.grad)
    np.testing.assert_array_equal(NUMPY.rnnt_align(*batch, **options).frames, expected.frames)
    assert_close(NUMPY.rnnt_occupancy(*batch, **options), expected.occupancy)


def assert_scanned(batch):
    losses, expected = by_scan(*batch, blank=0)
    loss, grad = cupy_rnnt.rnnt_loss_and_grad(*batch, blank=0, reduction="none")
    assert_close(loss, losses)
    assert relative_error(grad, expected) < 2e-5


@pytest.mark.parametrize("kind", [TDT, MultiBlank])
@pytest.mark.parametrize("seed", range(30))
def test_any_set_of_durations(kind, seed):
    """Here a new set compiles nothing."""
    rng = np.random.default_rng(seed)
    durations = rng.permutation([0, 1, 2, 3, 5, 100][kind is MultiBlank :])[: rng.integers(kind is TDT, 5)]
    for layout in LAYOUTS:
        batch, options = random_problem(rng, kind(durations, 0.05), layout, FLOAT_TYPES[2 + seed % 2])
        assert_all_enumerated(batch, **options)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param([(pool, "BLOCK_ELEMENTS", 1)], id="one row per block"),
        pytest.param([(pool, "BLOCK_ELEMENTS", 20), (pool, "_MOST_INDICES", 14)], id="short spans"),
        pytest.param([(sweep, "NARROW_LEVEL", 0)], id="wide levels"),
        pytest.param([(numpy_backend, "_GROUP_NODES", 1)], id="one utterance per group"),
        pytest.param([(numpy_backend, "_GROUP_NODES", 50), (sweep, "NARROW_LEVEL", 0)], id="small wide groups"),
    ],
)
@every_topology
def test_tiny_problems_with_tiny_thresholds(topology, settings, monkeypatch):
    use_threads(monkeypatch, 3)
    for setting in settings:
        monkeypatch.setattr(*setting)
    rng = np.random.default_rng(2)
    for layout in LAYOUTS:
        for dtype in (np.float16, np.float32, np.float64):
            batch, options = random_problem(rng, topology, layout, dtype)
            assert_all_enumerated(batch, **options)


@pytest.mark.parametrize("extra", [-1, 0, 1])
@pytest.mark.parametrize("blocks", [1, 2 * pool._BLOCKS_PER_THREAD])
def test_rows_around_whole_blocks(blocks, extra, monkeypatch):
    use_threads(monkeypatch, 2)
    assert_scanned(random_batch([blocks * pool.block_rows(2000) + extra], [0], 2000))


@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_a_row_as_long_as_a_block(extra):
    assert_scanned(random_batch([3, 2], [1, 1], pool.BLOCK_ELEMENTS + extra))


@pytest.mark.parametrize("extra", [-1, 0, 1])
@pytest.mark.parametrize("name", ["regular", "modified", "constrained"])
def test_levels_around_the_narrow_limit(name, extra):
    size = sweep.NARROW_LEVEL // 4 + extra  # Two directions, of two nodes per utterance.
    assert_enumerated(NUMPY, random_batch([3] * size, [1] * size, 4), blank=0, topology=name)


@pytest.mark.parametrize("extra", [0, 1])
def test_batches_around_one_group(extra):
    size = numpy_backend._GROUP_NODES // (128 * 128) + extra
    tight = random_batch([4] * size, [2] * size, 2)
    batch = tight._replace(logits=np.pad(tight.logits, ((0, 0), (0, 123), (0, 125), (0, 0))))
    expected = by_enumeration(*tight, blank=0)
    upstream = np.linspace(-1, 1, size)
    losses, grad = cupy_rnnt.rnnt_loss_and_grad(*batch, blank=0, reduction="none", grad_output=upstream)
    assert_close(losses, expected.losses)
    assert_close(grad[:, :4, :3], expected.grad * upstream[:, None, None, None])


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_rows_on_both_sides_of_the_safe_range_in_one_block(dtype):
    batch = random_batch([5] * 6, [3] * 6, 7, dtype=dtype)
    shifts = np.linspace(-120, 120, 120).reshape(6, 5, 4, 1)
    assert_enumerated(NUMPY, batch._replace(logits=(batch.logits + shifts).astype(dtype)), blank=0)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("limit", [0, 10**9], ids=["wide", "narrow"])
def test_nan_stays_in_its_lane_of_the_sweep(limit, poison, monkeypatch):
    monkeypatch.setattr(sweep, "NARROW_LEVEL", limit)
    batch = random_batch([4] * 3, [3] * 3, 5)
    expected = by_enumeration(*batch, blank=0)
    batch.logits[1] = poison
    losses, grad = cupy_rnnt.rnnt_loss_and_grad(*batch, blank=0, reduction="none")
    assert_close(losses, expected.losses * [1, np.nan, 1])
    assert_close(grad[::2], expected.grad[::2])


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_any_number_of_threads_gives_the_same_bits(dtype, monkeypatch):
    batch = threaded_batch(dtype)
    batch.logits[:, ::3] += 50  # These rows need their maximum, and their neighbours do not.
    results = []
    for threads in (1, 2, 3, 8, 64):
        use_threads(monkeypatch, threads)
        out = np.full_like(batch.logits, np.nan)
        results.append(cupy_rnnt.rnnt_loss_and_grad(*batch, blank=0, reduction="none", out=out))
        assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize("threads", [1, 2, 5, 64])
@pytest.mark.parametrize("rows", [0, 1, 63, 64, 65, 1000, 70_000])
def test_spans_cover_each_row_once_in_whole_blocks(rows, threads):
    spans = []
    pool.for_each_span(rows, pool.BLOCK_ELEMENTS // 16, threads, spans.append)
    assert sorted(row for span in spans for row in range(span.start, span.stop)) == list(range(rows))
    assert all(span.start % 16 == 0 for span in spans)


def test_an_error_on_a_helper_thread_reaches_the_caller():
    caller, failed = threading.current_thread(), threading.Event()

    def task(_):
        if threading.current_thread() is caller:
            failed.wait(60)
        else:
            failed.set()
            raise MemoryError

    with pytest.raises(MemoryError):
        pool.for_each_span(100, pool.BLOCK_ELEMENTS, 2, task)


@pytest.mark.parametrize(
    ("setting", "expected"), [(None, 6), ("1", 1), ("4", 4), ("99", 6), (" 3,2", 3), ("", 6), ("0", 6), ("many", 6)]
)
def test_threads_follow_omp_num_threads_and_affinity(setting, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if setting is not None:
        monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert _threads_asked_for(NUMPY, monkeypatch) == {expected}


def test_tensors_follow_pytorchs_number_of_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert _threads_asked_for(TorchFrontEnd("torch"), monkeypatch) == {5}


def _threads_asked_for(front_end, monkeypatch):
    asked, for_each_span = set(), pool.for_each_span

    def record(rows, columns, threads, *rest):
        asked.add(threads)
        for_each_span(rows, columns, threads, *rest)

    monkeypatch.setattr(pool, "for_each_span", record)
    front_end.rnnt_loss_and_grad(*ragged_batch(), blank=0)
    return asked


def test_concurrent_callers(monkeypatch):
    use_threads(monkeypatch, 4)
    batches = [threaded_batch(seed=seed) for seed in range(3)]
    expected = [cupy_rnnt.rnnt_loss_and_grad(*batch, blank=0) for batch in batches]
    with ThreadPoolExecutor(12) as callers:
        results = list(callers.map(lambda batch: cupy_rnnt.rnnt_loss_and_grad(*batch, blank=0), batches * 4))
    for result, alone in zip(results, expected * 4, strict=True):
        assert_same_bits(result, alone)


_PROCESS = """
import atexit, os, threading
import numpy as np
import cupy_rnnt

os.sched_getaffinity = lambda _: range(4)
os.environ["OMP_NUM_THREADS"] = "4"
logits = np.random.default_rng(0).standard_normal((1, 30, 20, 1025), np.float32)

def compute():
    return cupy_rnnt.rnnt_loss_and_grad(logits, [range(1, 20)], [30], [19], blank=0)[1].tobytes()

first = compute()
"""


def _output_of(script):
    command = [sys.executable, "-c", _PROCESS + script]
    root = Path(cupy_rnnt.__file__).parents[1]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_starts_threads_of_its_own():
    script = """
if os.fork() == 0:
    print(compute() == first, threading.active_count() > 1, flush=True)
    os._exit(0)
os.wait()
print(compute() == first)
"""
    assert _output_of(script) == ["True"] * 3


def test_a_call_while_the_interpreter_exits():
    assert _output_of("atexit.register(lambda: print(compute() == first))") == ["True"]


@pytest.mark.parametrize("front_end", [NUMPY, TorchFrontEnd("torch")], ids=repr)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("name", ["regular", "tdt-without-0"])
def test_no_floating_point_warning_or_error_leaks(front_end, name, dtype, monkeypatch):
    use_threads(monkeypatch, 3)
    monkeypatch.setattr(pool, "BLOCK_ELEMENTS", 32)
    options = {"blank": 0, "topology": TOPOLOGIES[name]}
    batch = random_batch([5] * 6, [2] * 6, 7, dtype=dtype, **options)
    batch.logits[0] *= 1e4
    batch.logits[1, 2, 1, 0], batch.logits[2, 1], batch.logits[3], batch.logits[4] = np.nan, np.inf, -np.inf, -6e4
    with warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error", RuntimeWarning)
        losses, _ = front_end.rnnt_loss_and_grad(*batch, reduction="none", grad_output=1e30, **options)
        front_end.rnnt_loss_and_grad(*batch, from_log_probs=True, clamp=0.1, **options)
        front_end.rnnt_align(*batch, **options)
        front_end.rnnt_occupancy(*batch, **options)
        assert set(np.geterr().values()) == {"raise"}
    assert np.isfinite(losses).tolist() == [True, False, False, False, True, True]


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("dtype", FLOAT_TYPES[:3])
def test_in_place_needs_no_copy_of_the_logits(dtype, strided, monkeypatch):
    use_threads(monkeypatch, 1)
    _, *transcripts = random_batch([40], [24], 9)
    logits = np.zeros((1, 40, 25, 8192 + strided), dtype)[..., :8192]
    tracemalloc.start()
    try:
        cupy_rnnt.rnnt_loss_and_grad(logits, *transcripts, blank=0, out=logits)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert logits[0, 0, 0, 0] < 0
    assert peak < logits.nbytes / 4


def test_offsets_past_two_to_the_31():
    """Untouched zeros take no memory."""
    small = random_batch([3], [1], 2**16, dtype=np.float16)
    logits = np.zeros((33, 32, 32, 2**16), np.float16)
    logits[32, :3, :2] = small.logits[0]
    last = np.arange(33) == 32
    loss, grad = cupy_rnnt.rnnt_loss_and_grad(
        logits, small.targets.repeat(33, 0), 3 * last, 1 * last, blank=0, reduction="sum"
    )
    expected = by_enumeration(*small, blank=0)
    assert_close(loss, expected.losses[0])
    assert_close(grad[32:, :3, :2], expected.grad)


def test_logits_in_the_other_byte_order_and_as_lists():
    batch = ragged_batch(np.float64)
    for logits in (batch.logits.astype(batch.logits.dtype.newbyteorder()), batch.logits.tolist()):
        assert_enumerated(NUMPY, batch._replace(logits=logits), blank=0)


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_memory_mapped_logits(layout, tmp_path):
    batch, _ = in_layout(ragged_batch(), layout)
    np.save(tmp_path / "logits.npy", batch.logits)
    assert_enumerated(NUMPY, batch._replace(logits=np.load(tmp_path / "logits.npy", mmap_mode="r")), blank=0)


@pytest.mark.parametrize("topology", ["regular", "modified", "constrained"])
@pytest.mark.parametrize(
    ("scale", "masked", "by_column"),
    [(1, False, True), (300, False, True), (1e5, False, False), (1, True, False)],
    ids=["plain sums", "sums that would overflow", "a climb too high", "a forbidden blank"],
)
def test_a_small_batch_is_swept_by_column_only_where_that_is_exact(topology, scale, masked, by_column, monkeypatch):
    logits, *transcripts = random_batch([30, 17, 0], [6, 9, 0], 7)
    logits = (scale * logits).astype(np.float32)
    if masked:
        logits[0, 4, 2, 0] = -np.inf
    options = {"blank": 0, "reduction": "none", "topology": topology}
    wanted = cupy_rnnt.rnnt_loss_and_grad(logits.astype(np.float64), *transcripts, **options)  # Always by level.
    calls, original = [], running_sum.sweep
    monkeypatch.setattr(running_sum, "sweep", lambda *arguments: calls.append(1) or original(*arguments))
    loss, grad = cupy_rnnt.rnnt_loss_and_grad(logits, *transcripts, **options)
    assert bool(calls) == by_column
    np.testing.assert_allclose(loss, wanted[0], rtol=1e-6)
    np.testing.assert_allclose(grad, wanted[1], atol=2e-6)


def test_packed_logits_pay_nothing_for_wide_targets():
    logits, peaks = np.zeros((200 * 5, 7), np.float32), []
    for columns in (4, 4, 400):  # The first call fills the caches.
        tracemalloc.start()
        try:
            cupy_rnnt.rnnt_loss_and_grad(logits, np.ones((1, columns), int), [200], [4], blank=0)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]
