"""CTC's best paths, which store no lattice."""

import contextlib
import itertools
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from torchaudio.functional import forced_align, merge_tokens

import cupy_rnnt
from cupy_rnnt._core import paths
from cupy_rnnt._cuda import tuning
from cupy_rnnt._numpy import ctc_paths
from support.expectations import FLOAT_TYPES, assert_close

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@contextlib.contextmanager
def short_stretches():
    """Even a few frames take several stretches, and on a GPU several hops of 4 levels, in tiles of 24 nodes."""
    with (
        mock.patch.object(paths, "SHORTEST_STRETCH", 1),
        mock.patch.object(ctc_paths, "_GROUP_NODES", 0),
        mock.patch.object(tuning, "CURRENT", tuning.Tuning(sweep_threads=32)),
    ):
        yield


STRETCHES = {"whole": contextlib.nullcontext, "in stretches": short_stretches}
either_way = pytest.mark.parametrize("stretches", STRETCHES.values(), ids=STRETCHES)


def log_softmax(logits):
    return torch.tensor(logits.astype("f8")).log_softmax(-1).numpy()


def by_enumeration(log_probs, labels, blank, gap_scores):
    """Try every string of classes. Of those that tie, take the one whose labels end, and then start, earliest."""
    found = []
    for path in itertools.product(range(log_probs.shape[1]), repeat=len(log_probs)):
        runs = [list(run) for label, run in itertools.groupby(range(len(path)), path.__getitem__) if label != blank]
        if [path[run[0]] for run in runs] == labels:
            floors = [
                gap_scores[sum(run[0] < t for run in runs)] if v == blank else -np.inf for t, v in enumerate(path)
            ]
            score = sum(max(row[v], floor) for row, v, floor in zip(log_probs, path, floors, strict=True))
            found.append((-round(score, 9), [(run[-1], run[0]) for run in reversed(runs)], score, runs))
    return min(found)[2:] if found else (-np.inf, None)


def by_recursion(log_probs, labels, blank, gap_scores):
    """The textbook's states, blank and label in turn, each with its best score and then the path that ties best."""
    states = [blank, *itertools.chain(*((label, blank) for label in labels))]
    best = {-1: (0.0, ())}
    for t, row in enumerate(log_probs):
        arriving = {}
        for source, (score, runs) in best.items():
            for state in range(max(source, 0), min(source + 3, len(states))):
                if state == source + 2 and source >= 0 and states[state] == states[source]:
                    continue
                if state % 2:
                    grown = ((t, runs[0][1]), *runs[1:]) if state == source else ((t, t), *runs)
                    way = score + row[states[state]], grown
                else:
                    way = score + max(row[blank], gap_scores[state // 2]), runs
                arriving.setdefault(state, []).append(way)
        best = {state: min(ways, key=lambda way: (-way[0], way[1])) for state, ways in arriving.items()}
    ends = [way for state, way in best.items() if state >= len(states) - 2 and way[0] > -np.inf]
    score, runs = min(ends, key=lambda way: (-way[0], way[1]), default=(-np.inf, None))
    return score, None if runs is None else [list(range(start, end + 1)) for end, start in reversed(runs)]


def assert_best(actual, reference, log_probs, targets, frames, counts, blank, gaps=None, gap_penalty=0.0):
    gaps = np.zeros((len(targets), targets.shape[1] + 1), bool) if gaps is None else gaps
    gap_scores = np.where(gaps, -gap_penalty, -np.inf)
    for b, (length, count) in enumerate(zip(frames, counts, strict=True)):
        labels, padding = targets[b, :count].tolist(), targets.shape[1] - count
        score, runs = reference(log_probs[b, :length], labels, blank, gap_scores[b])
        starts, lengths, means = [-1] * count, [-1] * count, [-np.inf] * count
        if runs is not None:
            starts, lengths = [run[0] for run in runs], [len(run) for run in runs]
            means = [log_probs[b, run, label].mean() for run, label in zip(runs, labels, strict=True)]
        assert actual.frames[b].tolist() == starts + [-1] * padding
        assert actual.durations[b].tolist() == lengths + [-1] * padding
        assert_close(actual.scores[b], np.float64(score), max(length, 1))
        assert_close(actual.label_scores[b], np.array(means + [0] * padding))


@either_way
@pytest.mark.parametrize("seed", range(8))
def test_paths_match_enumeration(backend, stretches, seed):
    rng, blank = np.random.default_rng(seed), seed % 3
    logits = rng.normal(size=(5, 6, 3)).astype("f4" if seed % 2 else "f8") * (seed > 0)
    targets = (blank + rng.integers(1, 3, (5, 4))) % 3
    frames, counts = np.array([6, 6, 5, *rng.integers(0, 5, 2)]), np.array([3, 2, *rng.integers(0, 5, 3)])
    raw, gaps = seed == 7, {"gaps": rng.random((5, 5)) < 0.5, "gap_penalty": seed % 2 / 2} if seed > 3 else {}
    with stretches():
        actual = backend.ctc_align(logits, targets, frames, counts, blank=blank, from_log_probs=raw, **gaps)
    log_probs = logits.astype("f8") if raw else log_softmax(logits)
    assert_best(actual, by_enumeration, log_probs, targets, frames, counts, blank, **gaps)


@either_way
@pytest.mark.parametrize("gapped", [False, True], ids=["no gaps", "gaps"])
def test_ties_repeats_forbidden_classes_and_tight_fits(backend, stretches, gapped):
    """Whole numbers tie exactly. Some utterances have no frame to spare, and some too few."""
    rng = np.random.default_rng(3)
    scores = -rng.integers(0, 3, (8, 70, 4)).astype("f4")
    scores[:2][rng.random((2, 70, 4)) < 0.1] = -np.inf
    targets, counts = rng.integers(1, 4, (8, 30)), np.array([12, 20, 30, 30, 30, 29, 0, 1])
    targets[4], targets[5] = 2, np.arange(30) % 3 + 1
    frames = np.array([70, 61, 70, 0, 59, 29, 33, 48])
    frames[3] = 30 + (np.diff(targets[3]) == 0).sum() - 1
    gaps = {"gaps": rng.random((8, 31)) < 0.3, "gap_penalty": 1.0} if gapped else {}
    for b, length in enumerate(frames):
        scores[b, length:] = np.nan
    with stretches():
        actual = backend.ctc_align(scores, targets, frames, counts, blank=0, from_log_probs=True, **gaps)
    assert np.isfinite(actual.scores).tolist() == [True, True, True, False, True, True, True, True]
    assert_best(actual, by_recursion, scores.astype("f8"), targets, frames, counts, 0, **gaps)


def test_paths_match_torchaudios_forced_align(backend):
    rng = np.random.default_rng(0)
    logits, targets = 3 * rng.normal(size=(3, 1100, 6)).astype("f4"), rng.integers(1, 6, (3, 400))
    frames, counts = [1100, 90, 41], [400, 20, 1]
    best = backend.ctc_align(logits, targets, frames, counts, blank=0)
    for b, (length, count) in enumerate(zip(frames, counts, strict=True)):
        log_probs = torch.tensor(log_softmax(logits[b : b + 1, :length]))
        path, scores = forced_align(log_probs, torch.tensor(targets[b : b + 1, :count]), blank=0)
        spans = merge_tokens(path[0], scores[0])
        assert best.frames[b, :count].tolist() == [span.start for span in spans]
        assert best.durations[b, :count].tolist() == [span.end - span.start for span in spans]
        assert_close(best.label_scores[b, :count], np.array([span.score for span in spans]))
        assert_close(best.scores[b], scores.sum().numpy())


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_float_types_with_time_first(backend, dtype):
    rng = np.random.default_rng(0)
    logits, targets = (3 * rng.normal(size=(20, 2, 37))).astype(dtype).swapaxes(0, 1), rng.integers(0, 36, (2, 5))
    best = backend.ctc_align(logits, targets, [20, 11], [5, 3], blank=-1)
    assert best.scores.dtype == best.label_scores.dtype == (np.float64 if dtype == np.float64 else np.float32)
    assert_best(best, by_recursion, log_softmax(logits), targets, [20, 11], [5, 3], 36)


@either_way
@pytest.mark.parametrize("raw", [False, True], ids=["logits", "log-probabilities"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_spoils_its_own_utterance_even_off_every_path(backend, stretches, raw, value):
    """The last label cannot be in frame 0. Class 4 is no label, so only a softmax reads it."""
    logits, targets = log_softmax(np.random.default_rng(0).normal(size=(4, 12, 5))), np.array([[1, 2, 3, 0]] * 4)
    clean, rest = logits.copy(), (targets, [12] * 4, [3] * 4)
    logits[0, 0, 3] = logits[1, 5, 4] = value
    with stretches():
        best = backend.ctc_align(logits, *rest[:2], [3, 3, 9, 3], blank=0, from_log_probs=raw, check=False)
    spoilt = np.array([True, not raw, True, False])
    assert np.isnan(best.scores).tolist() == spoilt.tolist()
    assert np.isnan(best.label_scores[spoilt, :3]).all()
    assert (best.frames[spoilt] == -1).all()
    kept = cupy_rnnt.Alignment(**{name: array[~spoilt] for name, array in vars(best).items()})
    assert_best(kept, by_recursion, clean[~spoilt], *(np.asarray(x)[~spoilt] for x in rest), 0)


@pytest.mark.parametrize(("batch", "length", "columns"), [(0, 3, 2), (2, 0, 2), (2, 3, 0), (2, 0, 0)])
def test_empty_input(backend, batch, length, columns):
    logits, targets = np.zeros((batch, length, 3), "f4"), np.ones((batch, columns), int)
    frames, counts = np.array([length, 0][:batch], int), np.array([0, columns][:batch], int)
    best = backend.ctc_align(logits, targets, frames, counts, blank=0)
    assert best.label_scores.shape == (batch, columns)
    assert_best(best, by_enumeration, log_softmax(logits), targets, frames, counts, 0)


def test_a_gap_keeps_the_labels_out_of_an_intro(backend):
    """The intro holds the first label and other speech, but no blank."""
    heard = np.array([1, 3, 3, 4, 4, 3, 0, 1, 1, 0, 2, 0])
    logits, rest = 5 * np.eye(5, dtype="f4")[heard][None], ([[1, 2]], [12], [2])
    logits[0, :6, 0] = -5
    assert backend.ctc_align(logits, *rest, blank=0).frames.tolist() == [[0, 10]]
    best = backend.ctc_align(logits, *rest, blank=0, gaps=[[True, False, False]], gap_penalty=0.5)
    assert (best.frames.tolist(), best.durations.tolist()) == ([[7, 10]], [[2, 1]])


def test_a_long_recording_takes_a_small_share_of_its_lattice():
    frames, count = 12000, 3000
    targets = np.random.default_rng(0).integers(1, 30, (1, count))
    logits = np.zeros((1, frames, 30), "f4")
    logits[0, :, 0], logits[0, 4 * np.arange(count) + 1, targets[0]] = 5, 10
    tracemalloc.start()
    try:
        best = cupy_rnnt.ctc_align(logits, targets, [frames], [count], blank=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(best.frames[0], 4 * np.arange(count) + 1)
    assert peak < frames * count / 3  # In bytes. A lattice of float64 would be 48 times that.
