"""The fused joiner's search in pieces."""

import contextlib
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import cupy_rnnt
from cupy_rnnt import TDT
from cupy_rnnt._core import paths
from cupy_rnnt._cuda import tuning
from cupy_rnnt._losses import pieces, search
from support.joint_reference import TOPOLOGIES, Joint, joiner_logits, leaf, random_joint, trained_joint
from support.reference import best_score

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
every_topology = pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)
TANH = {"blank": -1, "activation": "tanh"}


@contextlib.contextmanager
def passes():
    """Collect the pieces of each pass of each utterance."""
    seen, real = [], pieces.search

    def watched(*arguments):
        for asked in real(*arguments):
            if any(piece.label_count for piece in asked):  # Not the pauses at the end.
                seen.append(asked)
            yield asked

    with mock.patch.object(pieces, "search", watched):
        yield seen


def assert_valid(best, joint, gaps=None, **options):
    """Each utterance has a path if any exists, with the score and the labels' scores that the logits give it."""
    logits = joiner_logits(*map(leaf, joint[:4]), "tanh").detach()
    tokens = logits.shape[-1] - len(options["topology"].durations if isinstance(options["topology"], TDT) else ())
    log_probs = logits[..., :tokens].log_softmax(-1).numpy()
    for b, (frames, count) in enumerate(zip(joint.logit_lengths, joint.target_lengths, strict=True)):
        given = logits[b, :frames, : count + 1].numpy(), joint.targets[b, :count].tolist()
        rules = {"blank": -1, "gaps": () if gaps is None else gaps[b], **options}
        starts, durations, label_scores = (x[b, :count] for x in (best.frames, best.durations, best.label_scores))
        assert (best.frames[b, count:] == -1).all() and (best.durations[b, count:] == -1).all()
        assert not best.label_scores[b, count:].any()
        if best.scores[b] == -np.inf:
            assert best_score(*given, **rules) == -np.inf
            assert (starts == -1).all() and (durations == -1).all() and (label_scores == -np.inf).all()
            continue
        true = best_score(*given, **rules, spans=list(zip(starts.tolist(), durations.tolist(), strict=True)))
        np.testing.assert_allclose(best.scores[b], true, rtol=1e-5)
        np.testing.assert_allclose(label_scores, log_probs[b, starts, np.arange(count), given[1]], atol=1e-5)


def assert_certified(best, joint, **options):
    true = cupy_rnnt.joint_rnnt_align(*joint, **TANH, **options)
    np.testing.assert_array_equal(best.frames, true.frames, strict=True)
    np.testing.assert_array_equal(best.durations, true.durations, strict=True)
    np.testing.assert_allclose(best.scores, true.scores, rtol=1e-5, atol=1e-5)


def speech(heard, labels, topology="regular"):
    """A joiner whose encoder hears a class, or the blank as -1, in each frame, and whose predictor adds only noise."""
    durations = topology.durations if isinstance(topology, TDT) else ()
    rng, tokens = np.random.default_rng(0), 44
    encoder = rng.normal(0, 0.05, (1, len(heard), tokens))
    encoder[0, np.arange(len(heard)), heard] += 2
    weight = np.concatenate([12 * np.eye(tokens), rng.normal(0, 0.3, (len(durations), tokens))])
    bias = np.array([0] * (tokens - 1) + [4] + [4 * (duration == 1) for duration in durations])
    floats = encoder, rng.normal(0, 0.05, (1, len(labels) + 1, tokens)), weight, bias
    return Joint(*floats, np.array([labels]), np.array([len(heard)]), np.array([len(labels)])).astype("f4")


def sentence(count, seed):
    """Labels, and the frames that hold them, with a blank or two after each."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 40, count).tolist()
    return [v for label in labels for v in [label] + [-1] * rng.integers(1, 3)], labels


@every_topology
@pytest.mark.parametrize("case", ["plain", "gaps and delay"])
def test_a_ragged_batch_of_noise_gets_valid_paths_with_their_true_scores(backend, topology, case):
    joint = random_joint((41, 26, 7, 19, 0, 0, 20), (13, 24, 3, 0, 0, 1, 24), topology=topology)
    options = {"topology": topology}
    if case != "plain":
        gaps = np.random.default_rng(0).random((7, 25)) < 0.2
        options |= {"gaps": gaps, "gap_penalty": 2.0, "delay_penalty": 0.05}
    with mock.patch.object(pieces, "_MOST_PASSES", 3):
        assert_valid(backend.joint_rnnt_align(*joint, **TANH, **options, piece_frames=8), joint, **options)


@pytest.mark.parametrize("topology", [*TOPOLOGIES.values(), TDT([2, 4]), TDT([3, 5]), TDT([0, 7]), TDT([0])], ids=str)
@pytest.mark.parametrize("piece_frames", [1, 2, 5])
def test_pieces_shorter_than_an_arc_and_lengths_that_few_paths_fit(topology, piece_frames):
    joint = random_joint((28, 29, 16, 13, 21), (5, 6, 7, 12, 6), topology=topology)
    best = cupy_rnnt.joint_rnnt_align(*joint, **TANH, topology=topology, piece_frames=piece_frames)
    assert_valid(best, joint, topology=topology)


@every_topology
def test_a_piece_as_long_as_the_utterance_is_certified(backend, topology):
    joint = random_joint((12, 9), (5, 4), topology=topology)
    best = backend.joint_rnnt_align(*joint, **TANH, topology=topology, piece_frames=12)
    assert_certified(best, joint, topology=topology)


@every_topology
def test_clear_speech_takes_two_passes_to_the_certified_path(array_backend, topology):
    """The pauses put the path far from the diagonal. The rough path takes several stretches and tiles."""
    (first, one), (second, two) = sentence(30, 0), sentence(25, 1)
    joint = speech([-1] * 70 + first + [-1] * 40 + second, one + two, topology)
    with (
        passes() as seen,
        mock.patch.object(paths, "SHORTEST_STRETCH", 1),
        mock.patch.object(tuning, "CURRENT", tuning.Tuning(sweep_threads=32)),
    ):
        best = array_backend.joint_rnnt_align(*joint, **TANH, topology=topology, piece_frames=32)
    assert_certified(best, joint, topology=topology)
    assert len(seen) == 2
    assert max(piece.frame_count for asked in seen for piece in asked) < 32 + 8


@pytest.mark.parametrize("name", ["regular", "modified", "tdt"])
def test_an_intro_missing_text_and_text_that_was_never_spoken(name):
    intro, first, missing, second, unspoken, third = (sentence(40, seed) for seed in range(6))
    heard = intro[0] + first[0] + missing[0] + second[0] + [-1] * 50 + third[0]
    joint = speech(heard, first[1] + second[1] + unspoken[1] + third[1], TOPOLOGIES[name])
    options = {"topology": TOPOLOGIES[name], "gaps": np.arange(161)[None] % 40 == 0}
    best = cupy_rnnt.joint_rnnt_align(*joint, **TANH, **options, piece_frames=64)
    assert_valid(best, joint, **options)
    spoken = np.flatnonzero(np.array(heard) >= 0).reshape(5, 40)
    assert (best.frames.reshape(4, 40)[[0, 1, 3]] == spoken[[1, 3, 4]]).mean() > 0.9  # Equal labels may share a frame.
    means = best.label_scores.reshape(4, 40).mean(axis=1)
    assert means[2] < means[[0, 1, 3]].min() - 3


def test_the_rough_path_needs_only_the_commoner_classes():
    heard, labels = sentence(200, 0)
    joint = speech([-1] * 200 + heard, labels)
    with mock.patch.object(search, "ROUGH_CLASSES", 20), passes() as seen:
        assert_certified(cupy_rnnt.joint_rnnt_align(*joint, **TANH, piece_frames=64), joint)
    assert len(seen) == 2


@pytest.mark.parametrize("topology", [TOPOLOGIES[name] for name in ("regular", "tdt", "multiblank")], ids=str)
def test_further_passes_mend_a_rough_path_that_is_far_out(topology):
    """Only encoder and predictor together say when a label is due here, so the rough path has nothing to go by."""
    joint = trained_joint((300,), (120,), topology=topology)
    with passes() as seen:
        best = cupy_rnnt.joint_rnnt_align(*joint, **TANH, topology=topology, piece_frames=32)
    assert len(seen) > 3
    assert_certified(best, joint, topology=topology)


def test_a_long_run_of_unspoken_labels_does_not_widen_the_other_pieces():
    (first, one), (second, two) = sentence(100, 0), sentence(100, 1)
    joint, shapes, gather = speech(first + second, one + [41] * 300 + two), [], search.Search._gather

    def watched(self, batch):
        shapes.append((len(batch), max(piece.label_count for piece in batch)))
        return gather(self, batch)

    with (
        mock.patch.object(search.Search, "_gather", watched),
        mock.patch("cupy_rnnt._numpy.backend.NumpyBackend.piece_cells", 15000),
    ):
        best = cupy_rnnt.joint_rnnt_align(*joint, **TANH, piece_frames=32)
    assert best.frames[0, :90].tolist() == np.flatnonzero(np.array(first) >= 0)[:90].tolist()
    assert {count for count, labels in shapes if labels > 250} == {1}


@pytest.mark.parametrize("cause", ["too many labels", "an odd length", "a forbidden label"])
def test_an_utterance_that_can_have_no_path_is_not_searched_whole(cause):
    topology = {"too many labels": "modified", "an odd length": TDT([2, 4])}.get(cause, "regular")
    joint = random_joint((61,), (62 if cause == "too many labels" else 9,), topology=topology)
    if cause == "a forbidden label":
        joint.bias[joint.targets[0, 4]] = -np.inf
    with passes() as seen:
        best = cupy_rnnt.joint_rnnt_align(*joint, **TANH, topology=topology, piece_frames=8)
    assert (best.scores.tolist(), len(seen)) == ([-np.inf], 1)
    assert_valid(best, joint, topology=topology)


def test_nan_and_values_out_of_range_spoil_only_their_own_utterance(backend):
    joint = random_joint((30,) * 6, (9,) * 6)
    clean = backend.joint_rnnt_align(*joint, **TANH, piece_frames=8)
    joint.encoder_out[0, 20, 1], joint.predictor_out[1, 9, 0], joint.targets[2, 4] = np.nan, np.nan, 500
    with pytest.raises(ValueError, match=r"targets\[2, 4\] is 500"):
        backend.joint_rnnt_align(*joint, **TANH, piece_frames=8)
    joint.logit_lengths[3], joint.target_lengths[4] = 31, -1
    best = backend.joint_rnnt_align(*joint, **TANH, piece_frames=8, check=False)
    assert np.isnan(best.scores[:5]).all() and np.isnan(best.label_scores[:5]).all()
    assert (best.frames[:5] == -1).all() and (best.durations[:5] == -1).all()
    np.testing.assert_array_equal(best.frames[5], clean.frames[5])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_float_types_strides_hostile_padding_and_no_bias(backend, dtype):
    joint = speech(*sentence(20, 0))._replace(bias=None).astype(dtype)
    encoder, predictor = (np.pad(x, ((0, 0), (0, 3), (0, 0)), constant_values=np.nan) for x in joint[:2])
    targets = np.pad(joint.targets, ((0, 0), (0, 5)), constant_values=-100)
    joint = joint._replace(encoder_out=np.asfortranarray(encoder), predictor_out=predictor, targets=targets)
    best = backend.joint_rnnt_align(*joint, **TANH, topology="modified", piece_frames=16)
    whole = backend.joint_rnnt_align(*joint, **TANH, topology="modified")
    for name, expected in vars(whole).items():
        np.testing.assert_allclose(getattr(best, name), expected, rtol=1e-5, atol=1e-6)
        assert (getattr(best, name).shape, getattr(best, name).dtype) == (expected.shape, expected.dtype)


def test_a_label_that_is_the_blank_is_reported_once(backend):
    joint = random_joint((30,), (9,))
    joint.targets[0, 3] = 10
    with pytest.warns(UserWarning, match=r"targets\[0, 3\] is 10") as caught:
        backend.joint_rnnt_align(*joint, **TANH, piece_frames=8)
    assert len(caught) == 1


def test_an_empty_batch(backend):
    best = backend.joint_rnnt_align(*random_joint((), ()), **TANH, piece_frames=8)
    assert [array.shape for array in vars(best).values()] == [(0, 0), (0,), (0, 0), (0, 0)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"piece_frames": 0}, ValueError, "piece_frames must be at least 1; got 0"),
        ({"piece_frames": 2.5}, TypeError, "piece_frames must be an integer; got 2.5"),
        (
            {"piece_frames": 4, "band_width": 2, "band_starts": np.zeros((3, 5), int)},
            ValueError,
            "piece_frames=4 and band_starts cannot go together",
        ),
    ],
)
def test_wrong_pieces_are_refused(backend, options, error, message):
    with pytest.raises(error, match=message):
        backend.joint_rnnt_align(*random_joint(), **TANH, **options)
