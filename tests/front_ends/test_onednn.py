"""The fused joiner's matmuls by oneDNN, whichever processor runs these tests."""

import numpy as np
import pytest
import torch

from cupy_rnnt.torch import _onednn, _private
from cupy_rnnt.torch._devices import HostTensors
from support.front_ends import TorchFrontEnd
from support.joint_reference import assert_agree, random_joint, unfused
from support.reference import relative_error

TANH = {"blank": -1, "activation": "tanh"}


@pytest.fixture
def shapes(monkeypatch):
    """The shapes of the operands that oneDNN has been given."""
    seen, linear = set(), _private.onednn_linear

    def watched(left, weight, *rest):
        seen.add((left.shape, weight.shape))
        return linear(left, weight, *rest)

    monkeypatch.setattr(_onednn, "is_faster", lambda: True)
    monkeypatch.setattr(_private, "onednn_linear", watched)
    return seen


@pytest.mark.parametrize("cells", [63, 64, 65, 600])
@pytest.mark.parametrize(("classes", "size"), [(2100, 17), (17, 2100), (2049, 16)])
def test_each_of_the_three_matmuls(shapes, cells, classes, size):
    rng, device = np.random.default_rng(0), HostTensors()
    hidden, weight, bias, total, logits = (
        rng.standard_normal(shape, np.float32)
        for shape in ((cells, size), (classes, size), (classes,), (classes, size), (cells, classes))
    )
    wide = np.float64
    expected_total, d_hidden = total + logits.T.astype(wide) @ hidden, np.full_like(hidden, np.nan)
    device.add_matmul(logits.T, hidden, total)
    assert relative_error(total, expected_total) < 2e-6
    device.matmul(logits, weight, d_hidden)
    assert relative_error(d_hidden, logits.astype(wide) @ weight) < 2e-6
    device.matmul(hidden, weight.T, logits, bias)
    assert relative_error(logits, hidden.astype(wide) @ weight.T + bias) < 2e-6
    assert bool(shapes) == (cells >= 64)


def test_it_compiles_few_kernels_however_the_batches_vary(shapes):
    device, weight = HostTensors(), np.zeros((256, 128), np.float32)
    for cells in range(1, 1200, 7):
        hidden, logits = np.zeros((cells, 128), np.float32), np.empty((cells, 256), np.float32)
        device.matmul(hidden, weight.T, logits)
    assert len(shapes) == 512 // 64


def test_a_step_keeps_float32s_digits_under_autocast_and_lets_the_user_turn_it_off(shapes, monkeypatch):
    joint = random_joint((20, 17), (7, 5), classes=1030, size=33)
    joint.bias[np.setdiff1d(np.arange(1000), joint.targets)[0]] = -np.inf
    expected, run = unfused(joint, **TANH, long=True), TorchFrontEnd("torch").joint_rnnt_loss_and_grad
    with torch.autocast("cpu", torch.bfloat16):
        assert_agree(run(*joint, **TANH, reduction="none"), expected)
    assert shapes
    shapes.clear()
    assert_agree(run(*joint.astype("f8"), **TANH, reduction="none"), expected, 1e-12)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_agree(run(*joint, **TANH, reduction="none"), expected)
    assert not shapes


def test_aligning_in_pieces_compiles_no_kernel_for_each_new_transcript(shapes):
    joint = random_joint((128,), (80,), classes=100, size=512)
    joint.targets[0], counts = np.arange(80), []
    for labels in (66, 73, 80):  # The rough path's layer has a class for each.
        TorchFrontEnd("torch").joint_rnnt_align(*joint[:6], np.array([labels]), **TANH, piece_frames=64)
        counts.append(len({weight for _, weight in shapes}))
    assert counts == [2, 2, 2]  # That layer and the model's own.
