"""A fused loss that takes its utterances in groups gives what it gives on the whole batch."""

import numpy as np
import pytest

from cupy_rnnt._cuda import tuning
from support import screen
from support.joint_reference import TOPOLOGIES, assert_agree, random_joint, trained_joint

TANH = {"blank": -1, "activation": "tanh"}


@pytest.fixture
def grouped(monkeypatch):
    def call(function, *arguments, lattice_bytes, **options):
        with monkeypatch.context() as patch, screen.rounds_of_scoring() as rounds:
            patch.setattr(tuning, "CURRENT", tuning.Tuning(lattice_bytes=lattice_bytes))
            result = function(*arguments, **options)
        assert 0 < max(map(len, rounds)) < len(arguments[0])
        return result

    return call


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_reduction_with_dropout_a_band_and_no_path(cuda_backend, grouped, reduction, dtype):
    joint = random_joint((5, 3, 0, 4, 5), (2, 2, 1, 0, 3), dtype=dtype)
    options = {**TANH, "reduction": reduction, "dropout": 0.3, "seed": 1, "zero_infinity": True}
    if dtype == "f8":
        options |= {"band_starts": np.tile(np.arange(5) // 3, (5, 1)), "band_width": 3}
    expected = cuda_backend.joint_rnnt_loss_and_grad(*joint, **options)
    assert_agree(grouped(cuda_backend.joint_rnnt_loss_and_grad, *joint, **options, lattice_bytes=3000), expected, 1e-6)
    alone = grouped(cuda_backend.joint_rnnt_loss, *joint, **options, lattice_bytes=1)
    np.testing.assert_allclose(alone, expected[0], rtol=1e-6)


def test_the_screen_in_float16_with_an_upstream_for_each_utterance(torch_backend, grouped):
    topology = TOPOLOGIES["tdt"]
    joint = trained_joint((44, 37, 41), (30, 26, 25), classes=140, margin=16, topology=topology, dtype="f2")
    options = {**TANH, "topology": topology, "reduction": "none", "dropout": 0.01, "seed": 1, "grad_output": [1, 0, 3]}
    expected = torch_backend.joint_rnnt_loss_and_grad(*joint.astype("f8"), **options)
    run = torch_backend.joint_rnnt_loss_and_grad
    found = grouped(run, *joint, **options, lattice_bytes=1) if torch_backend.is_cuda else run(*joint, **options)
    assert_agree(found, expected, 5e-3)


def test_a_bad_label_in_any_group(cuda_backend, grouped):
    for b in (0, 2):
        joint = random_joint((5, 3, 4), (2, 2, 1))
        joint.targets[b, 0] = 99
        with pytest.raises(ValueError, match=rf"targets\[{b}, 0\] is 99"):
            grouped(cuda_backend.joint_rnnt_loss, *joint, **TANH, lattice_bytes=1)
        loss = grouped(cuda_backend.joint_rnnt_loss, *joint, **TANH, reduction="none", check=False, lattice_bytes=1)
        assert np.flatnonzero(np.isnan(loss)).tolist() == [b]
