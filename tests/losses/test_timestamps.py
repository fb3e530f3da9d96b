"""Best paths without the logits, and for CTC."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from torchaudio.functional import forced_align, merge_tokens

import cupy_rnnt
from support import screen
from support.expectations import assert_close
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


@every_topology
@pytest.mark.parametrize("case", ["plain", "screened", "ties", "band"])
def test_the_fused_alignment_matches_enumeration(backend, topology, case):
    joint = random_joint((6, 4, 1, 0), (3, 0, 3, 1), topology=topology)
    options, band = {"topology": topology, "delay_penalty": 0.1 * (case == "band")}, {}
    if case == "ties":
        joint.weight[...] = joint.bias[...] = 0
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


def test_nan_and_bad_labels_give_no_fused_path(backend):
    joint = trained_joint((44, 37, 40), (30, 26, 25), classes=130)
    joint.encoder_out[0, 0, 3], joint.targets[1, 0] = np.nan, 500
    with pytest.raises(ValueError, match=r"targets\[1, 0\] is 500"):
        backend.joint_rnnt_align(*joint, **TANH)
    best = backend.joint_rnnt_align(*joint, **TANH, check=False)
    assert np.isnan(best.scores).tolist() == [True, True, False]
    assert (best.frames[:2] == -1).all()
    assert (best.durations[:2] == -1).all()


def best_ctc_path(log_probs, labels, blank, columns):
    """Try every string of classes. Of those that tie, take the one whose labels end, and then start, earliest."""
    found = []
    for path in itertools.product(range(log_probs.shape[1]), repeat=len(log_probs)):
        runs = [list(run) for label, run in itertools.groupby(range(len(path)), path.__getitem__) if label != blank]
        if [path[run[0]] for run in runs] == labels:
            score = log_probs[np.arange(len(path)), list(path)].sum() if path else 0.0
            found.append((-round(score, 9), [(run[-1], run[0]) for run in reversed(runs)], runs))
    cost, _, runs = min(found, default=(np.inf, [], []))
    padding = [-1] * (columns - len(runs))
    return [run[0] for run in runs] + padding, [len(run) for run in runs] + padding, -cost


@pytest.mark.parametrize("seed", range(8))
def test_ctc_matches_enumeration(backend, seed):
    rng, blank = np.random.default_rng(seed), seed % 3
    logits = rng.normal(size=(5, 6, 3)).astype("f4" if seed % 2 else "f8") * (seed > 0)
    targets = (blank + rng.integers(1, 3, (5, 4))) % 3
    frames, counts = np.array([6, 6, 5, *rng.integers(0, 5, 2)]), np.array([3, 2, *rng.integers(0, 5, 3)])
    raw = seed == 7
    log_probs = logits.astype("f8") if raw else torch.tensor(logits).double().log_softmax(-1).numpy()
    paths = [best_ctc_path(log_probs[b, : frames[b]], targets[b, : counts[b]].tolist(), blank, 4) for b in range(5)]
    starts, durations, scores = map(np.array, zip(*paths, strict=True))
    actual = backend.ctc_align(logits, targets, frames, counts, blank=blank, from_log_probs=raw)
    assert_same_path(actual, cupy_rnnt.Alignment(starts, scores, durations))


def test_ctc_matches_torchaudios_forced_align(backend):
    rng = np.random.default_rng(0)
    logits, targets = 3 * rng.normal(size=(3, 700, 6)).astype("f4"), rng.integers(1, 6, (3, 270))
    frames, counts = [700, 90, 41], [270, 20, 1]
    best = backend.ctc_align(logits, targets, frames, counts, blank=0)
    for b, (length, count) in enumerate(zip(frames, counts, strict=True)):
        log_probs = torch.tensor(logits[b : b + 1, :length]).double().log_softmax(-1)
        path, scores = forced_align(log_probs, torch.tensor(targets[b : b + 1, :count]), blank=0)
        spans = merge_tokens(path[0], scores[0])
        assert best.frames[b, :count].tolist() == [span.start for span in spans]
        assert best.durations[b, :count].tolist() == [span.end - span.start for span in spans]
        assert_close(best.scores[b], scores.sum().numpy())


def test_an_alignment_made_or_pickled_without_durations_has_none():
    alignment = cupy_rnnt.Alignment(np.zeros((1, 1), int), np.zeros(1))
    assert alignment.durations is None
    del vars(alignment)["durations"]
    assert pickle.loads(pickle.dumps(alignment)).durations is None
