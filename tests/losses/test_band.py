"""The pruned loss: logits in a band, and the choice of that band."""

import numpy as np
import pytest
import torch

import cupy_rnnt.torch
from support.front_ends import ArrayFrontEnd
from support.joint_reference import TOPOLOGIES, assert_agree, band_of, padding, random_joint, unfused
from support.reference import by_enumeration, load_vector, random_batch, relative_error

NUMPY = ArrayFrontEnd("numpy")
TANH = {"blank": -1, "activation": "tanh"}
FRAMES, LABELS = (7, 5, 4), (4, 2, 0)
# The second utterance's band overhangs its labels. -9 is padding.
STARTS = np.array([[0, 0, 1, 1, 1, 2, 2], [0, 0, 1, 1, 2, -9, -9], [0, 0, 0, 0, -9, -9, -9]])
PRUNED_VECTORS = [f"fast_rnnt_pruned_{name}" for name in ("regular", "modified", "constrained")]


def banded_batch(topology="regular"):
    logits, *transcripts = random_batch(FRAMES, LABELS, 11, blank=-1, topology=topology)
    return band_of(logits, STARTS, 3), *transcripts


def read_vector(name):
    vector = load_vector(name)
    given = vector["options"]
    options = {"blank": given["blank"], "topology": given["rnnt_type"], "delay_penalty": given["delay_penalty"]}
    return vector, [vector[key] for key in ("targets", "logit_lengths", "target_lengths")], options


@pytest.mark.parametrize("name", PRUNED_VECTORS)
def test_the_pruned_loss_of_fast_rnnt(backend, name):
    vector, transcripts, options = read_vector(name)
    simple = backend.additive_rnnt_loss(vector["am"], vector["lm"], *transcripts, **options, reduction="none")
    np.testing.assert_allclose(simple, vector["simple_loss"], rtol=1e-5)

    options |= {"reduction": "none", "band_starts": vector["ranges"][:, :, 0]}
    loss, grad = backend.rnnt_loss_and_grad(vector["logits"], *transcripts, **options)
    np.testing.assert_allclose(loss, vector["loss"], rtol=1e-5)
    np.testing.assert_allclose(grad, vector["grad"], rtol=0, atol=1e-4)

    model = vector["am"], vector["lm"], 3 * np.eye(grad.shape[3], dtype=np.float32), None
    loss, grads = backend.joint_rnnt_loss_and_grad(
        *model, *transcripts, **options, activation="tanh", band_width=grad.shape[2]
    )
    np.testing.assert_allclose(loss, vector["loss"], rtol=1e-5)
    np.testing.assert_allclose(grads[0], vector["grad_am"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(grads[1], vector["grad_lm"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)
def test_the_loss_alignment_and_occupancy_use_only_paths_in_the_band(backend, topology):
    batch = banded_batch(topology)
    options = {"blank": -1, "topology": topology, "delay_penalty": 0.1, "band_starts": STARTS}
    expected = by_enumeration(*batch, **options)
    assert np.isfinite(expected.losses).all()
    unused = (STARTS < 0)[:, :, None] | (STARTS[:, :, None] + np.arange(3) > batch[3][:, None, None])
    batch[0][unused] = np.nan

    loss, grad = backend.rnnt_loss_and_grad(*batch, **options, reduction="none")
    assert_agree((loss, [grad]), (expected.losses, [expected.grad]))
    assert not grad[unused].any()
    assert relative_error(backend.rnnt_occupancy(*batch, **options), expected.occupancy) < 2e-5
    best = backend.rnnt_align(*batch, **options)
    np.testing.assert_array_equal(best.frames, expected.frames)
    np.testing.assert_allclose(best.scores, expected.scores, rtol=2e-5)


@pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)
def test_the_fused_joiner_in_a_band(backend, topology):
    joint = random_joint(FRAMES, LABELS, topology=topology)
    options = {**TANH, "topology": topology, "band_starts": STARTS, "band_width": 3, "fastemit_lambda": 0.1}
    expected = unfused(joint, **options)
    late, beyond = padding(*joint[:2], *joint[5:])
    joint.encoder_out[late] = joint.predictor_out[beyond] = np.nan
    assert_agree(backend.joint_rnnt_loss_and_grad(*joint, **options, reduction="none", chunk_bytes=700), expected)


@pytest.mark.parametrize("name", ["regular", "modified", "constrained", "tdt"])
def test_any_starts_at_all(backend, name):
    """Bands that jump, fall back, overhang the predictor or miss every path."""
    rng, topology = np.random.default_rng(0), TOPOLOGIES[name]
    joint = random_joint([4] * 24, rng.integers(0, 4, 24).tolist(), topology=topology)
    starts = (np.arange(4) // 2 + rng.integers(-2, 3, (24, 4))).clip(0, 3) * (rng.random((24, 4)) < 0.5)
    options = {**TANH, "topology": topology, "band_starts": starts, "band_width": 3}
    expected = unfused(joint, **options)
    assert 3 <= np.isfinite(expected[0]).sum() <= 21
    assert_agree(backend.joint_rnnt_loss_and_grad(*joint, **options, reduction="none"), expected)


@pytest.mark.parametrize("width", [5, 7])
def test_a_band_as_wide_as_the_lattice_gives_the_full_loss(backend, width):
    starts = np.zeros_like(STARTS)
    logits, *transcripts = random_batch(FRAMES, LABELS, 11)
    full = by_enumeration(logits, *transcripts, blank=0)
    loss, grad = backend.rnnt_loss_and_grad(
        band_of(logits, starts, width), *transcripts, blank=0, reduction="none", band_starts=starts
    )
    assert_agree((loss, [grad]), (full.losses, [np.pad(full.grad, [(0, 0), (0, 0), (0, width - 5), (0, 0)])]))

    joint = random_joint(FRAMES, LABELS)
    result = backend.joint_rnnt_loss_and_grad(*joint, **TANH, reduction="none", band_starts=starts, band_width=width)
    assert_agree(result, unfused(joint, **TANH))


@pytest.mark.parametrize(
    "row", [[1, 1, 1, 1, 2, 2, 2], [0, 0, 0, 3, 3, 3, 3], [0, 0, 0, 1, 1, 1, 1]], ids=["late", "gap", "short"]
)
def test_a_band_that_holds_no_path(backend, row):
    batch, options = banded_batch(), {"blank": -1, "band_starts": np.array([row, *STARTS[1:]])}
    loss, grad = backend.rnnt_loss_and_grad(*batch, **options, reduction="none")
    assert np.isposinf(loss).tolist() == [True, False, False]
    assert not grad[0].any()
    assert backend.rnnt_loss(*batch, **options, reduction="none", zero_infinity=True).tolist() == [0, *loss[1:]]
    assert not backend.rnnt_occupancy(*batch, **options)[0].any()
    best = backend.rnnt_align(*batch, **options)
    assert (best.scores[0], best.frames[0].tolist()) == (-np.inf, [-1] * 4)


@pytest.mark.parametrize("start", [-1, 5, 2**32])
def test_a_start_out_of_range_is_refused_or_gives_nan_unchecked(backend, start):
    batch, joint, starts = banded_batch(), random_joint(FRAMES, LABELS), STARTS.copy()
    starts[1, 4] = start
    calls = {
        "rnnt_loss_and_grad": (batch, {"blank": -1, "reduction": "none"}),
        "joint_rnnt_loss_and_grad": (joint, {**TANH, "reduction": "none", "band_width": 3}),
        "rnnt_align": (batch, {"blank": -1}),
        "rnnt_occupancy": (batch, {"blank": -1}),
    }
    for name, (arguments, options) in calls.items():
        function = getattr(backend, name)
        with pytest.raises(ValueError, match=rf"band_starts\[1, 4\] is {start}.*\[0, 4\]"):
            function(*arguments, **options, band_starts=starts)
        if name.endswith("grad"):
            loss, _ = function(*arguments, **options, band_starts=starts, check=False)
            assert np.isnan(loss).tolist() == [False, True, False]


def test_the_last_label_position_is_a_legal_start(backend):
    logits, *transcripts = random_batch([3], [2], 11)
    options = {"blank": 0, "band_starts": np.array([[0, 2, 2]])}
    expected = by_enumeration(logits, *transcripts, **options).losses
    np.testing.assert_allclose(backend.rnnt_loss(logits, *transcripts, **options), expected[0], rtol=2e-5)


@pytest.mark.parametrize(
    "starts",
    [STARTS.tolist(), STARTS.astype(np.int8), STARTS.astype(np.uint8), np.asfortranarray(STARTS)],
    ids=["list", "int8", "uint8", "transposed"],
)
def test_starts_of_any_kind(backend, starts):
    joint = random_joint(FRAMES, LABELS)
    result = backend.joint_rnnt_loss_and_grad(*joint, **TANH, reduction="none", band_starts=starts, band_width=3)
    assert_agree(result, unfused(joint, **TANH, band_starts=STARTS, band_width=3))


def test_starts_of_the_wrong_shape_or_type(backend):
    batch = banded_batch()
    for starts in (STARTS[:, :6], STARTS[:, :, None] + np.arange(3)):
        with pytest.raises(ValueError, match=r"band_starts must have shape \[B, T\]"):
            backend.rnnt_loss(*batch, blank=-1, band_starts=starts)
    with pytest.raises(TypeError, match="band_starts must hold integers"):
        backend.rnnt_loss(*batch, blank=-1, band_starts=STARTS.astype(float))
    with pytest.raises(ValueError, match="when band_starts is given"):
        backend.rnnt_loss(batch[0].reshape(-1, 11), *batch[1:], blank=-1, band_starts=STARTS)


def most_labels(name, frames, width):
    """How many labels some band of this width has a path for."""
    if name == "modified":
        return frames
    if name == "constrained":
        return frames if width > 1 else 0
    return frames - 1 if name == "tdt_without_zero" else frames * (width - 1)


@pytest.mark.parametrize("name", TOPOLOGIES)
@pytest.mark.parametrize("width", [1, 2, 3, 5])
def test_the_chosen_band_always_holds_a_path(backend, name, width):
    """Sharp random posteriors jump about, and every other utterance has as many labels as can fit."""
    rng, topology = np.random.default_rng(width), TOPOLOGIES[name]
    frames = rng.integers(1, 8, 6 if backend.is_emulated else 40).tolist()
    limits = [min(most_labels(name, count, width), 12) for count in frames]
    labels = [limit if b % 2 else int(rng.integers(limit + 1)) for b, limit in enumerate(limits)]
    joint = random_joint(frames, labels, size=11, topology=topology, seed=width)
    options = {"blank": -1, "topology": topology}
    starts = backend.choose_band_starts(8 * joint[0], 8 * joint[1], *joint[4:], **options, band_width=width)
    assert (starts.dtype, starts.shape) == (np.int64, joint.encoder_out.shape[:2])
    assert (np.diff(starts) >= 0).all()
    assert starts.min() == 0
    assert (starts <= np.maximum(joint.target_lengths - width + 1, 0)[:, None]).all()
    logits = np.zeros((*starts.shape, width, 11))
    assert np.isfinite(NUMPY.rnnt_loss(logits, *joint[4:], **options, reduction="none", band_starts=starts)).all()


def trained_like(frames, labels, seed):
    """An additive joiner that emits each label near a frame of its own, at uneven intervals."""
    rng = np.random.default_rng(seed)
    encoder = rng.normal(0, 0.5, (len(frames), max(frames), max(labels) + 1))
    predictor = rng.normal(0, 0.5, (len(frames), max(labels) + 1, max(labels) + 1))
    targets = np.stack([1 + rng.permutation(max(labels)) for _ in frames])
    encoder[..., 0] += 10
    for b, (length, count) in enumerate(zip(frames, labels, strict=True)):
        for u, t in enumerate(np.sort(rng.choice(length - 1, count, replace=False))):
            encoder[b, t : t + 2, targets[b, u]] += 7
            predictor[b, u, targets[b, u]] += 6
    return encoder.astype(np.float32), predictor.astype(np.float32), targets, np.array(frames), np.array(labels)


@pytest.mark.parametrize("topology", ["regular", "modified", "constrained"])
def test_the_chosen_band_keeps_most_of_the_probability(backend, topology):
    encoder, predictor, *transcripts = trained_like((50, 41, 30), (18, 20, 6), seed=0)
    options = {"blank": 0, "topology": topology}
    starts = backend.choose_band_starts(encoder, predictor, *transcripts, **options, band_width=5)
    logits = encoder[:, :, None] + predictor[:, None]
    full = NUMPY.rnnt_loss(logits, *transcripts, **options, reduction="none")

    def kept(starts):
        band = band_of(logits, starts, 5)
        return np.exp(full - NUMPY.rnnt_loss(band, *transcripts, **options, reduction="none", band_starts=starts))

    assert (kept(starts) > 0.95).all()
    diagonal = (np.arange(50) * transcripts[2][:, None] // transcripts[1][:, None] - 1).clip(0)
    assert kept(diagonal).min() < 0.1


def test_the_delay_penalty_moves_the_band_earlier(backend):
    joint = random_joint((20,), (8,), size=11)
    plain, hurried = (
        backend.choose_band_starts(*joint[:2], *joint[4:], blank=-1, band_width=3, delay_penalty=penalty)
        for penalty in (0, 5)
    )
    assert hurried[0, :5].tolist() == [0, 2, 4, 6, 6]
    assert plain.sum() < hurried.sum()


def test_padding_and_broken_neighbours_do_not_move_the_band(backend):
    encoder, predictor, *transcripts = trained_like((20, 14, 17), (8, 5, 6), seed=1)
    expected = backend.choose_band_starts(encoder, predictor, *transcripts, blank=0, band_width=3)
    late, beyond = padding(encoder, predictor, *transcripts[1:])
    encoder[late] = predictor[beyond] = encoder[2, 3] = np.nan
    starts = backend.choose_band_starts(encoder, predictor, *transcripts, blank=0, band_width=3)
    np.testing.assert_array_equal(starts[:2], expected[:2])
    assert 0 <= starts[2].min() <= starts[2].max() <= 6


@pytest.mark.parametrize(("frames", "labels"), [((), ()), ((0, 0), (0, 2)), ((3, 0), (0, 0)), ((4, 3), (2, 1))])
def test_empty_axes_and_bands_wider_than_the_lattice(backend, frames, labels):
    joint = random_joint(frames, labels, size=11)
    starts = backend.choose_band_starts(*joint[:2], *joint[4:], blank=-1, band_width=5)
    assert starts.shape == joint.encoder_out.shape[:2]
    assert not starts.any()
    result = backend.joint_rnnt_loss_and_grad(*joint, **TANH, reduction="none", band_starts=starts, band_width=5)
    assert_agree(result, unfused(joint, **TANH))


def test_a_band_too_narrow_for_the_labels_is_refused_with_the_width_that_fits(backend):
    joint = random_joint((4, 2), (2, 5), size=11)
    with pytest.raises(ValueError, match=r"utterance 1 has 5 labels in 2 frames.*band_width=4"):
        backend.choose_band_starts(*joint[:2], *joint[4:], blank=-1, band_width=3)
    with pytest.raises(ValueError, match=r"constrained.*band_width=2"):
        backend.choose_band_starts(*joint[:2], *joint[4:], blank=-1, band_width=1, topology="constrained")
    for width in (0, 2.0):
        with pytest.raises((ValueError, TypeError), match="band_width"):
            backend.choose_band_starts(*joint[:2], *joint[4:], blank=-1, band_width=width)


@pytest.mark.parametrize("name", PRUNED_VECTORS)
def test_the_chosen_band_is_as_good_as_that_of_fast_rnnt(torch_backend, name):
    vector, transcripts, options = read_vector(name)
    encoder, predictor = (torch_backend.put(vector[key]).requires_grad_() for key in ("am", "lm"))
    width = vector["ranges"].shape[2]
    with torch_backend.active():
        starts = cupy_rnnt.torch.choose_band_starts(encoder, predictor, *transcripts, **options, band_width=width)
    assert (starts.device, starts.dtype, starts.requires_grad) == (encoder.device, torch.int64, False)
    logits = vector["am"][:, :, None] + vector["lm"][:, None]
    ours, theirs = (
        NUMPY.rnnt_loss(band_of(logits, band, width), *transcripts, **options, band_starts=band)
        for band in (torch_backend.get(starts), vector["ranges"][:, :, 0])
    )
    assert ours < theirs + 0.1


def test_a_band_that_tdts_durations_would_miss_is_refused(backend):
    rng, options, refused = np.random.default_rng(0), {"blank": -1, "topology": cupy_rnnt.TDT([0, 4])}, 0
    transcripts = rng.integers(0, 3, (1, 9)), [12], [9]
    for width in (2, 3, 4, 5, 10):
        sides = (3 * rng.standard_normal((1, length, 6)).astype("f4") for length in (12, 10))
        try:
            starts = backend.choose_band_starts(*sides, *transcripts, band_width=width, **options)
        except ValueError as error:
            assert f"band_width is {width}, but with durations [0, 4]" in str(error)
            refused += 1
        else:
            band = np.zeros((1, 12, width, 6))
            assert np.isfinite(cupy_rnnt.rnnt_loss(band, *transcripts, band_starts=starts, **options))
    assert 2 <= refused < 5  # Three frames are visited, so a band below 4 cannot emit nine labels.
