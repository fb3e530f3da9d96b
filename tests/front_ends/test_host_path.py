"""What a step costs a GPU's host: its Python calls, its reads from the device, and the plans that it makes."""

import sys
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cupy_rnnt
import cupy_rnnt.torch as losses
from benchmarks.cases import Case
from benchmarks.suites import FLASH_BATCHES
from cupy_rnnt import TDT
from cupy_rnnt._core.interfaces import Counts
from cupy_rnnt._cuda import tuning
from cupy_rnnt._cuda.backend import CudaBackend
from cupy_rnnt._cuda.ledger import CudaLedger
from cupy_rnnt._cuda.plan import plan_for
from cupy_rnnt.torch import _devices, _operators


class Tensors(_devices.GpuTensors):
    def stream(self):
        return 0

    def share(self, floats):
        return 0 if floats.is_meta else super().share(floats)


@pytest.fixture
def driver(monkeypatch):
    """It only notes its calls. Tensors of any device stand for a GPU's."""
    driver = mock.MagicMock()
    driver.scope().__exit__.return_value = driver.flag().is_raised.return_value = False
    monkeypatch.setattr(_devices, "backend_for", lambda tensor: CudaBackend(Tensors(tensor.device), driver))
    return driver


def batch(size=2, frames=5, labels=3, classes=9, **kind):
    logits = torch.zeros(size, frames, labels + 1, classes, requires_grad=True, **kind)
    integers = torch.ones(size, labels), torch.full((size,), frames), torch.full((size,), labels)
    return logits, *(tensor.to(logits.device, torch.int32) for tensor in integers)


def step(logits, *transcripts, **options):
    loss = losses.ctc_loss if logits.ndim == 3 else losses.rnnt_loss
    loss(logits, *transcripts, **{"blank": 0, "reduction": "mean"} | options).backward()


@pytest.mark.parametrize(("check", "ctc"), [(False, False), (True, False), (True, True)])
def test_the_packages_python_calls_in_a_step_are_few(driver, check, ctc):
    package, calls = str(Path(cupy_rnnt.__file__).parent), []

    def note(frame, event, _):
        code = frame.f_code  # Before Python 3.12 a comprehension is a call too.
        if event == "call" and code.co_filename.startswith(package) and not code.co_name.endswith("comp>"):
            calls.append(code.co_name)

    for frames in (5, 6):
        logits, *transcripts = batch(frames=frames)
        calls.clear()
        previous = sys.getprofile()
        sys.setprofile(note)
        try:
            step(logits[:, :, 0] if ctc else logits, *transcripts, check=check)
        finally:
            sys.setprofile(previous)
    assert calls.count("launch") == 5
    assert len(calls) <= 160


WITHOUT_READS = {
    "padded": step,
    "token mean": lambda *given, **options: step(*given, reduction="token_mean", zero_infinity=True, **options),
    "TDT": lambda *given, **options: step(*given, topology=TDT([0, 1, 2]), **options),
    "banded": lambda x, *rest, **options: step(x, *rest, band_starts=rest[0].new_zeros(x.shape[:2]), **options),
    "CTC": lambda x, *rest, **options: step(x[:, :, 0], *rest, **options),
    "additive": lambda x, *rest, **options: losses.additive_rnnt_loss(
        x[:, :, 0], x[:, 0], *rest, blank=0, **options
    ).backward(),
    "alignment": lambda *given, **options: losses.rnnt_align(*given, blank=0, **options),
    "occupancy": lambda *given, **options: losses.rnnt_occupancy(*given, blank=0, **options),
}


@pytest.fixture
def unreadable(monkeypatch):
    """Meta tensors have no values, so that any kind of read raises: a copy, item, tolist, a branch or a mask."""
    monkeypatch.setattr(_operators, "_observed", lambda _: False)
    return batch(device="meta")


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("name", WITHOUT_READS)
def test_nothing_is_read_from_the_device_and_only_the_check_waits(driver, unreadable, name, check):
    WITHOUT_READS[name](*unreadable, check=check)
    assert driver.launch.call_count >= 4
    assert driver.flag().is_raised.call_count == check


def test_packed_rows_and_a_failed_check_do_read(driver, unreadable):
    logits, *transcripts = unreadable
    with pytest.raises(NotImplementedError, match="meta tensor"):
        step(logits.flatten(0, 2), *transcripts, check=False)
    driver.flag().is_raised.return_value = True
    with pytest.raises(NotImplementedError, match="meta tensor"):
        step(*unreadable)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("picked", "chunks"), [(100_000, 1), (140_000, 2)])
def test_a_trained_batch_of_speech_fits_one_chunk(driver, unreadable, monkeypatch, dtype, picked, chunks):
    """The benchmark's trained-like joiner scores under 100,000 cells of 30 LibriSpeech lengths."""
    sweeps = iter([Counts(700_000, picked, 0, 0, unscored_occupancy=1), Counts(0, 0, 0, 0, unscored_occupancy=0)])

    def mark(ledger, weights, pick_above):
        first_tile = np.arange(30 * ledger.tiles).reshape(30, -1) == 0
        ledger.by_tile = Counts(*(count * first_tile for count in next(sweeps)))

    monkeypatch.setattr(CudaLedger, "_mark", mark)
    monkeypatch.setattr(CudaBackend, "join", mock.Mock())
    model = [torch.empty(shape, dtype=dtype, device="meta") for shape in ((30, 437, 512), (30, 102, 512), (500, 512))]
    transcripts = [torch.empty(shape, dtype=torch.int32, device="meta") for shape in ((30, 101), (30,), (30,))]
    losses.joint_rnnt_loss(*model, None, *transcripts, blank=0, activation="tanh", check=False)
    assert CudaBackend.join.call_count == chunks


class PeakBytes(TorchDispatchMode):
    """The most that the tensors made inside it hold at once."""

    def __init__(self, inputs):
        super().__init__()
        self.inputs, self.made, self.peak = [tensor.untyped_storage() for tensor in inputs], weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.is_meta and result.untyped_storage() not in self.inputs:
            self.made.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.made))
        return result


@pytest.mark.parametrize(("name", "gibibytes"), [("short", 0.7), ("medium", 1.0), ("long", 1.7)])
def test_a_step_on_flash_rnnts_batches_allocates_no_more_than_it_does(driver, unreadable, monkeypatch, name, gibibytes):
    """The kernels' counts are given here: a quarter of the cells are picked, and matter."""
    case = Case(FLASH_BATCHES[name], 1024)
    batch, frames, labels, classes = case.sizes

    def mark(ledger, weights, pick_above):
        rows = np.full((ledger.problem.batch, ledger.tiles), case.live_cells / batch // ledger.tiles // 4)
        ledger.by_tile = Counts(
            4 * rows, rows, rows, 0 * rows, unscored_occupancy=rows * (not hasattr(ledger, "by_tile"))
        )

    monkeypatch.setattr(CudaLedger, "_mark", mark)
    monkeypatch.setattr(_devices.GpuTensors, "add_matmul", lambda *_: None)  # cuBLAS adds in place.
    shapes = (batch, frames, 640), (batch, labels + 1, 640), (classes, 640), (classes,)
    model = [torch.empty(shape, dtype=torch.float16, device="meta", requires_grad=True) for shape in shapes]
    transcripts = [
        torch.empty(shape, dtype=torch.int32, device="meta") for shape in ((batch, labels), (batch,), (batch,))
    ]
    with PeakBytes(model) as counted:
        loss = losses.joint_rnnt_loss(*model, *transcripts, blank=0, activation="relu", dropout=0.1, check=False)
        torch.autograd.grad(loss, model)
    assert 4 * sum(tensor.numel() for tensor in model) < counted.peak < gibibytes * 2**30


def test_a_plan_serves_every_shape_and_scheduled_option_of_its_kind(driver, monkeypatch):
    def new_plans(*given, **options):
        before = plan_for.cache_info().misses
        step(*given, **options)
        return plan_for.cache_info().misses - before

    plan_for.cache_clear()
    assert new_plans(*batch())
    for n in (1, 2, 40):
        assert not new_plans(*batch(n, 3 * n, n + 1), delay_penalty=n / 100, fastemit_lambda=n / 50, clamp=n)
    assert new_plans(*batch(classes=10))
    assert new_plans(*batch(dtype=torch.bfloat16))
    assert new_plans(*batch(), topology=TDT([0, 1], sigma=0.1))
    assert not new_plans(*batch(), topology=TDT([0, 1], sigma=0.2))

    def gradient_blocks():
        step(*batch())
        _, (blocks,), *_ = driver.launch.call_args.args
        return blocks

    usual = gradient_blocks()
    monkeypatch.setattr(tuning, "CURRENT", tuning.CURRENT._replace(gradient_tile_bytes=1))
    assert (usual, gradient_blocks()) == (1, 2 * 5 * 4)
