"""Certified best paths without the logits."""

import pickle
from unittest import mock

import numpy as np
import pytest

import cupy_rnnt
from cupy_rnnt._cuda.stages import Stages
from cupy_rnnt._numpy import sweep as numpy_sweep
from support import screen
from support.joint_reference import (
    TOPOLOGIES,
    band_of,
    joiner_logits,
    leaf,
    random_joint,
    trained_joint,
    with_a_roadblock,
)
from support.reference import by_enumeration
from support.screen import live_cells, rounds_of_scoring

TANH = {"blank": -1, "activation": "tanh"}
every_topology = pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)


def logits_of(joint):
    return joiner_logits(*map(leaf, joint[:4]), "tanh").detach().numpy()


def assert_same_path(actual, expected):
    np.testing.assert_array_equal(actual.frames, expected.frames, strict=True)
    np.testing.assert_array_equal(actual.durations, expected.durations, strict=True)
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=2e-5)
    np.testing.assert_allclose(actual.label_scores, expected.label_scores, rtol=2e-5, atol=2e-5)


@every_topology
@pytest.mark.parametrize("case", ["plain", "screened", "ties", "band", "gaps"])
def test_the_fused_alignment_matches_enumeration(backend, topology, case):
    joint = random_joint((6, 4, 1, 0), (3, 0, 3, 1), topology=topology)
    options, band = {"topology": topology, "delay_penalty": 0.1 * (case == "band")}, {}
    if case == "ties":
        joint.weight[...] = joint.bias[...] = 0
    if case == "gaps":
        options |= {"gaps": np.tile([True, False, True, False], (4, 1)), "gap_penalty": 1.5}
    logits = logits_of(joint)
    if case == "band":
        options["band_starts"], band = np.tile([0, 0, 0, 1, 1, 1], (4, 1)), {"band_width": 3}
        logits = band_of(logits, options["band_starts"], 3)
    with screen.forced() if case != "plain" else rounds_of_scoring():
        actual = backend.joint_rnnt_align(*joint, **TANH, **options, **band)
    assert_same_path(actual, by_enumeration(logits, *joint[4:], blank=-1, **options))


@every_topology
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_screen_finds_the_path_round_a_class_that_it_does_not_read(array_backend, topology, dtype):
    joint = trained_joint((75, 37), (48, 26), classes=135, margin=16, topology=topology, dtype=dtype)
    unblocked = cupy_rnnt.rnnt_align(logits_of(joint), *joint[4:], blank=-1, topology=topology)
    with_a_roadblock(joint, slice(22, 29), slice(12, 21))
    expected = cupy_rnnt.rnnt_align(logits_of(joint), *joint[4:], blank=-1, topology=topology)
    assert (expected.frames[0] != unblocked.frames[0]).any()
    with rounds_of_scoring() as rounds:
        assert_same_path(array_backend.joint_rnnt_align(*joint, **TANH, topology=topology), expected)
    assert len(rounds) > 1
    assert np.sum(rounds, axis=0)[1] < live_cells(joint)[1] / 3


@every_topology
def test_the_screen_certifies_a_path_through_gaps(array_backend, topology):
    """The roadblock is cheaper to wait out in a gap than to go round."""
    joint = trained_joint((75,), (48,), classes=135, margin=16, topology=topology)
    with_a_roadblock(joint, slice(22, 29), slice(12, 21))
    options = {"topology": topology, "gaps": np.arange(49)[None] % 14 == 0, "gap_penalty": 0.5}
    expected = cupy_rnnt.rnnt_align(logits_of(joint), *joint[4:], blank=-1, **options)
    assert expected.scores > cupy_rnnt.rnnt_align(logits_of(joint), *joint[4:], blank=-1, topology=topology).scores
    assert_same_path(array_backend.joint_rnnt_align(*joint, **TANH, **options), expected)


def test_the_walk_back_uses_the_last_rounds_sweep(array_backend):
    owner = Stages if array_backend.is_cuda else numpy_sweep
    joint = trained_joint((44,), (30,), classes=130, margin=16)
    with (
        rounds_of_scoring() as rounds,
        mock.patch.object(owner, "sweep", autospec=True, side_effect=owner.sweep) as sweep,
    ):
        array_backend.joint_rnnt_align(*joint, **TANH)
    assert sweep.call_count == 1 + len(rounds) > 1


def test_nan_and_bad_labels_give_no_fused_path(backend):
    joint = trained_joint((44, 37, 40), (30, 26, 25), classes=130)
    joint.encoder_out[0, 0, 3], joint.targets[1, 0] = np.nan, 500
    with pytest.raises(ValueError, match=r"targets\[1, 0\] is 500"):
        backend.joint_rnnt_align(*joint, **TANH)
    best = backend.joint_rnnt_align(*joint, **TANH, check=False)
    assert np.isnan(best.scores).tolist() == [True, True, False]
    assert (best.frames[:2] == -1).all()
    assert (best.durations[:2] == -1).all()


@pytest.mark.parametrize("field", ["durations", "label_scores"])
def test_an_alignment_made_or_pickled_without_a_later_field_has_none(field):
    alignment = cupy_rnnt.Alignment(np.zeros((1, 1), int), np.zeros(1))
    assert getattr(alignment, field) is None
    del vars(alignment)[field]
    assert getattr(pickle.loads(pickle.dumps(alignment)), field) is None
