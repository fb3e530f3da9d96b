"""Best paths, occupancy and their picture."""

import dataclasses
import io
import sys

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure

import cupy_rnnt
from support.expectations import (
    FLOAT_TYPES,
    LAYOUTS,
    TOPOLOGIES,
    assert_close,
    in_layout,
    is_live,
    ragged_batch,
    random_problem,
    speech_batch,
)
from support.reference import by_enumeration, by_scan, load_vector, random_batch

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
every_topology = pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)


def assert_path(alignment, expected):
    np.testing.assert_array_equal(alignment.frames, expected.frames, strict=True)
    np.testing.assert_array_equal(alignment.durations, expected.durations, strict=True)
    assert_close(alignment.scores, expected.scores)
    assert_close(alignment.label_scores, expected.label_scores)


def assert_aligned(backend, batch, **options):
    expected = by_enumeration(*batch, **options)
    alignment = backend.rnnt_align(*batch, **options)
    assert_path(alignment, expected)
    occupancy = backend.rnnt_occupancy(*batch, **options)
    assert_close(occupancy, expected.occupancy)
    assert not occupancy[expected.occupancy == 0].any()
    return alignment, occupancy


@pytest.mark.parametrize("layout", LAYOUTS)
@every_topology
def test_random_problems_match_enumeration(backend, topology, layout):
    rng = np.random.default_rng([1, list(TOPOLOGIES.values()).index(topology), LAYOUTS.index(layout)])
    for _ in range(10):
        batch, options = random_problem(rng, topology, layout, np.float32)
        assert_aligned(backend, batch, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@every_topology
def test_gaps_match_enumeration(backend, topology, layout):
    rng, used = np.random.default_rng([2, list(TOPOLOGIES.values()).index(topology), LAYOUTS.index(layout)]), 0
    for _ in range(6):
        batch, options = random_problem(rng, topology, layout, np.float32)
        gaps = rng.random((len(batch.targets), batch.targets.shape[1] + 1)) < 0.5
        gapped = {**options, "gaps": gaps, "gap_penalty": rng.choice([0.25, 1.25, 2.75])}
        expected = by_enumeration(*batch, **gapped)
        assert_path(backend.rnnt_align(*batch, **gapped), expected)
        used += (expected.scores > by_enumeration(*batch, **options).scores).sum()
    assert used


@every_topology
@pytest.mark.parametrize(("frames", "count"), [(3, 6), (7, 2)], ids=["by frame", "by label"])
def test_a_gap_ties_as_a_blank_of_one_frame(backend, topology, frames, count):
    topology = topology if isinstance(topology, str) else dataclasses.replace(topology, sigma=0)
    batch = random_batch([frames] * 6, [count, count - 1] * 3, 6, blank=-1, topology=topology)
    batch.logits[...] = np.where(batch.logits > 0, -1, 0)
    gaps = np.random.default_rng(0).random((count + 1, 6)).T < 0.5  # Not contiguous.
    options = {"blank": -1, "topology": topology, "from_log_probs": True, "gaps": gaps}
    assert_path(backend.rnnt_align(*batch, **options), by_enumeration(*batch, **options))


@pytest.mark.parametrize("width", [4, 6], ids=["as the logits", "as the targets"])
def test_gaps_may_be_a_list_as_wide_as_either_input(backend, width):
    batch = ragged_batch()
    batch, gaps = batch._replace(targets=np.pad(batch.targets, ((0, 0), (0, 2)))), [[True, False] * (width // 2)] * 3
    assert_path(backend.rnnt_align(*batch, blank=0, gaps=gaps), by_enumeration(*batch, blank=0, gaps=gaps))
    assert backend.rnnt_align(*random_batch([], [], 4), blank=0, gaps=[]).label_scores.shape == (0, 0)


@pytest.mark.parametrize("name", ["rnnt_align", "ctc_align", "joint_rnnt_align"])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gaps": np.ones((3, 3), bool)}, ValueError, r"gaps must have shape \[B, U \+ 1\] = \(3, 4\); got \(3, 3\)"),
        ({"gaps": np.ones(4, bool)}, ValueError, r"gaps must have shape .* got \(4,\)"),
        ({"gaps": [[0, 1, 2, 3]] * 3}, TypeError, "gaps must hold booleans; got int64"),
        ({"gaps": "ends"}, TypeError, "gaps must hold booleans"),
        ({"gap_penalty": -1}, ValueError, "gap_penalty must be finite and not negative; got -1"),
    ],
)
def test_wrong_gaps_are_refused(backend, name, options, error, message):
    logits, *transcripts = ragged_batch()
    floats = {"rnnt_align": [logits], "ctc_align": [logits[:, :, 0]]}.get(name)
    if floats is None:
        floats, options = [logits[:, :, 0], logits[:, 0], np.eye(7), None], {**options, "activation": "tanh"}
    with pytest.raises(error, match=message):
        getattr(backend, name)(*floats, *transcripts, blank=0, **options)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_float_types(backend, dtype):
    alignment, occupancy = assert_aligned(backend, ragged_batch(dtype), blank=0)
    assert (
        alignment.scores.dtype
        == alignment.label_scores.dtype
        == occupancy.dtype
        == (np.float64 if dtype == np.float64 else np.float32)
    )


@pytest.mark.parametrize(("columns", "positions"), [(3, 7), (6, 4)])
def test_frames_is_shaped_like_targets_and_occupancy_like_logits(backend, columns, positions):
    batch = ragged_batch()
    batch = batch._replace(
        logits=np.pad(batch.logits, ((0, 0), (0, 2), (0, positions - 4), (0, 0))),
        targets=np.pad(batch.targets, ((0, 0), (0, columns - 3))),
    )
    alignment, occupancy = assert_aligned(backend, batch, blank=0)
    assert (alignment.frames.shape, occupancy.shape) == ((3, columns), (3, 7, positions))


def test_packed_logits_with_wide_targets(backend):
    tight = in_layout(ragged_batch(), "packed")[0]
    wide = tight._replace(targets=np.pad(tight.targets, ((0, 0), (0, 4))))
    frames, occupancy = backend.rnnt_align(*tight, blank=0).frames, backend.rnnt_occupancy(*tight, blank=0)
    assert np.array_equal(
        backend.rnnt_align(*wide, blank=0).frames, np.pad(frames, ((0, 0), (0, 4)), constant_values=-1)
    )
    assert np.allclose(backend.rnnt_occupancy(*wide, blank=0), np.pad(occupancy, ((0, 0), (0, 0), (0, 4))))
    assert np.array_equal(*(backend.rnnt_loss_and_grad(*batch, blank=0)[1] for batch in (tight, wide)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("frames", "counts"), [([], []), ([0, 0], [0, 2]), ([3, 1], [0, 0]), ([0, 2], [1, 1])])
def test_empty_input(backend, frames, counts, layout):
    batch, options = in_layout(random_batch(frames, counts, 4), layout)
    assert_aligned(backend, batch, blank=0, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_labels_come_first_when_all_paths_tie(backend, dtype):
    """Each cell has the same softmax, but a shift of its own, so the paths' scores differ by rounding."""
    batch = random_batch([30, 9], [12, 20], 5, dtype=dtype)
    batch.logits[...] = np.random.default_rng(0).integers(-40, 40, (2, 30, 21, 1)) / 8 + np.arange(5) / 4
    frames = backend.rnnt_align(*batch, blank=0).frames
    assert frames.tolist() == [[0] * 12 + [-1] * 8, [0] * 20]


@pytest.mark.parametrize("topology", ["modified", "constrained"])
def test_tied_labels_take_the_first_frames(backend, topology):
    batch = random_batch([9], [4], 5)
    batch.logits[...] = 0
    assert backend.rnnt_align(*batch, blank=0, topology=topology).frames.tolist() == [[0, 1, 2, 3]]


@every_topology
def test_ties_go_to_a_blank_and_then_to_the_shorter_arc(backend, topology):
    """Scores of 0 and -1 make many exact ties."""
    topology = topology if isinstance(topology, str) else dataclasses.replace(topology, sigma=0)
    batch = random_batch([6, 5, 7] * 8, [2, 3, 2] * 8, 6, blank=-1, topology=topology)
    batch.logits[...] = np.where(batch.logits > 0.7, -1, 0)
    assert_aligned(backend, batch, blank=-1, topology=topology, from_log_probs=True)


def test_a_small_lead_is_not_a_tie(backend):
    logits = np.zeros((1, 4, 2, 2), np.float32)
    logits[0, 2, 0, 1] = 1e-4
    assert backend.rnnt_align(logits, [[1]], [4], [1], blank=0, from_log_probs=True).frames.tolist() == [[2]]


@pytest.mark.parametrize(("frames", "count"), [(300, 70), (4, 1100)])
def test_a_planted_path_is_found(backend, frames, count):
    batch = random_batch([frames], [count], 3)
    planted = np.sort(np.random.default_rng(0).integers(frames, size=count))
    batch.logits[0, planted, np.arange(count), batch.targets[0]] += 30
    batch.logits[0, np.arange(frames), np.searchsorted(planted, np.arange(frames), "right"), 0] += 30
    alignment = backend.rnnt_align(*batch, blank=0)
    np.testing.assert_array_equal(alignment.frames[0], planted)
    np.testing.assert_allclose(alignment.scores, 0, atol=(frames + count) * 1e-6)


@pytest.mark.parametrize(("value", "score"), [(-np.inf, -np.inf), (np.nan, np.nan), (np.inf, np.nan)])
def test_an_utterance_with_no_path_or_a_nan(backend, value, score):
    batch = ragged_batch()
    expected = by_enumeration(*batch, blank=0)
    expected.frames[1] = expected.durations[1] = -1
    expected.scores[1] = expected.label_scores[1, 0] = score
    batch.logits[1, 2] = value
    alignment, occupancy = backend.rnnt_align(*batch, blank=0), backend.rnnt_occupancy(*batch, blank=0)
    assert_path(alignment, expected)
    expected.occupancy[1][is_live(batch)[1]] = np.nan if np.isnan(score) else 0
    assert_close(occupancy, expected.occupancy)


def test_every_path_crosses_each_diagonal_once(backend):
    batch = random_batch([40, 25], [15, 33], 6)
    t, u = np.indices((40, 34))
    for occupancy, steps in zip(backend.rnnt_occupancy(*batch, blank=0), [55, 58], strict=True):
        np.testing.assert_allclose(np.bincount((t + u).ravel(), occupancy.ravel()), np.arange(73) < steps, atol=1e-5)


def test_results_are_frozen_and_carry_no_gradient(torch_backend):
    logits, *transcripts = map(torch_backend.put, ragged_batch())
    with torch_backend.active():
        alignment = torch_backend.module.rnnt_align(logits.requires_grad_(), *transcripts, blank=0)
        occupancy = torch_backend.module.rnnt_occupancy(logits, *transcripts, blank=0)
    for result in (alignment.frames, alignment.scores, occupancy):
        assert (result.device, result.requires_grad) == (logits.device, False)
    with pytest.raises(dataclasses.FrozenInstanceError):
        alignment.frames = None


def test_a_trained_models_alignment(backend):
    batch = speech_batch()
    alignment = backend.rnnt_align(*batch, blank=0)
    log_probs = torch.tensor(batch.logits).double().log_softmax(-1).numpy()
    for b, (frames, count) in enumerate(zip(batch.logit_lengths, batch.target_lengths, strict=True)):
        emitted = alignment.frames[b, :count]
        assert (np.diff([0, *emitted, frames - 1]) >= 0).all()
        labels = log_probs[b, emitted, np.arange(count), batch.targets[b, :count]]
        blanks = log_probs[b, np.arange(frames), np.searchsorted(emitted, np.arange(frames), "right"), 0]
        np.testing.assert_allclose(alignment.scores[b], labels.sum() + blanks.sum(), atol=3e-5)
    assert (alignment.scores <= -by_scan(*batch, blank=0)[0] + 3e-5).all()


def test_the_picture_shows_occupancy_path_and_tokens_without_padding(backend):
    batch = speech_batch()
    frames, count = batch.logit_lengths[0], batch.target_lengths[0]
    text = "".join(str(load_vector("trained_speech")["alphabet"])[label] for label in batch.targets[0, :count])
    with backend.active():
        occupancy = backend.module.rnnt_occupancy(*map(backend.put, batch), blank=0)[0]
        emitted = backend.module.rnnt_align(*map(backend.put, batch), blank=0).frames[0]
    given = Figure().subplots()
    ax = cupy_rnnt.plot_alignment(occupancy, emitted, text, ax=given)
    assert ax is given
    np.testing.assert_array_equal(ax.images[0].get_array(), backend.get(occupancy)[:frames, : count + 1].T)
    path, marks = ax.lines
    assert path.get_xydata()[[0, -1]].tolist() == [[0, 0], [frames - 1, count]]
    np.testing.assert_array_equal(marks.get_xdata(), backend.get(emitted)[:count])
    assert "".join(label.get_text() for label in ax.get_yticklabels()) == "eight\u2423zero\u2423nine"


@pytest.mark.parametrize("tokens", [None, ["$\\bad$", 7, "a b", "unused"]], ids=["no names", "odd names"])
@pytest.mark.parametrize("count", [0, 3])
def test_the_picture_renders_on_a_figure_of_its_own(count, tokens):
    pyplot.switch_backend("agg")
    batch = random_batch([5], [count], 7)
    occupancy, frames = cupy_rnnt.rnnt_occupancy(*batch, blank=0)[0], cupy_rnnt.rnnt_align(*batch, blank=0).frames[0]
    figure = cupy_rnnt.plot_alignment(occupancy, frames, tokens).figure
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=20)
    pyplot.close(figure)
    assert picture.getvalue().startswith(b"\x89PNG")


def test_the_picture_names_a_tensor_of_tokens_by_their_numbers():
    ax = cupy_rnnt.plot_alignment(np.ones((5, 3)), [0, 1], torch.tensor([4, 5]), ax=Figure().add_subplot())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["4", "5"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((2, 5, 3)), [[0, 1], [0, 1]]), r"\(2, 5, 3\) and \(2, 2\).*one utterance"),
        ((np.zeros((5, 3)), [-1, -1]), "no alignment"),
        ((np.full((5, 3), np.nan), [-1, -1]), "no alignment"),
        ((np.ones((5, 3)), [0, 1, 2]), r"3 labels.*\(5, 3\).*same utterance"),
        ((np.ones((5, 3)), [0, 5]), r"frame 5.*\(5, 3\)"),
        ((np.ones((5, 3)), [0, 1], "a"), "tokens has 1 names.*2 labels"),
    ],
)
def test_the_picture_refuses_what_it_cannot_draw(arguments, message):
    with pytest.raises(ValueError, match=message):
        cupy_rnnt.plot_alignment(*arguments)


def test_the_picture_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        cupy_rnnt.plot_alignment(np.ones((5, 3)), [0, 1])
