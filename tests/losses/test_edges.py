"""Losses at the ends of their type: next to 0, past its largest number, and beside huge scores and scales."""

import numpy as np
import pytest
import torch

from cupy_rnnt import TDT, MultiBlank
from cupy_rnnt.compat import k2
from support.expectations import LAYOUTS, assert_close, in_layout
from support.joint_reference import assert_agree, backpropagate, leaf, random_joint, unfused
from support.reference import Batch, by_enumeration, by_recursion, by_scan, random_batch, relative_error

EACH = {"blank": 0, "reduction": "none"}
LAST = {"blank": -1, "reduction": "none"}
TOPOLOGIES = {name: name for name in ("regular", "modified", "constrained")}
TOPOLOGIES |= {"tdt": TDT([0, 1, 2, 3, 4]), "multiblank": MultiBlank([2, 4, 8])}

each_topology = pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)
each_real = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def confident(topology="regular", dtype=np.float32, count=64):
    """The two sides of a model that is sure of its one label, class 0, but not of the frame. The blank is class 5.

    Every true loss is above 0 by less than 1e-20, so about half of them round to below it.
    """
    durations = 5 * isinstance(topology, TDT)
    encoder, predictor = np.zeros((count, 4, 6 + durations)), np.zeros((count, 2, 6 + durations))
    encoder[..., 0] = np.random.default_rng(0).normal(0, 2, (count, 4))
    encoder[..., 1:5] = encoder[..., 6:] = -60
    encoder[:, -1, 0], predictor[:, 1, 0] = 60, -120
    if durations:  # A frame at a time, but for a label in the last one.
        encoder[:, :, 7], encoder[:, -1, 6], predictor[:, 1, 6] = 0, 60, -120
    transcripts = np.zeros((count, 1), int), np.full(count, 4), np.ones(count, int)
    return encoder.astype(dtype), predictor.astype(dtype), *transcripts


def stored(encoder, predictor, *transcripts):
    return Batch(encoder[:, :, None] + predictor[:, None], *transcripts)


def fused(encoder, predictor, *transcripts):
    return encoder, predictor, np.eye(encoder.shape[2], dtype=encoder.dtype), None, *transcripts


def assert_just_above_zero(losses):
    assert not np.signbit(losses).any()
    assert losses.max() < 2e-6


def test_the_smallest_confident_models(backend):
    logits = np.array([[[[2, -1], [40, 0]], [[3, 2], [40, 0]], [[0, 40], [40, 0]]]], np.float32)
    assert_just_above_zero(backend.rnnt_loss(logits, [[1]], [3], [1], **EACH))
    assert_just_above_zero(backend.ctc_loss(np.array([[[0, 15]] * 2], np.float32), [[1]], [2], [1], **EACH))


@each_real
@each_topology
def test_a_confident_model_has_no_negative_loss(backend, topology, dtype):
    sides, options = confident(topology, dtype), {"blank": 5, "reduction": "none", "topology": topology}
    for layout in LAYOUTS:
        batch, band = in_layout(stored(*sides), layout, band_width=2)
        assert_just_above_zero(backend.rnnt_loss_and_grad(*batch, **band, **options)[0])
    assert_just_above_zero(backend.additive_rnnt_loss(*sides, **options))
    assert_just_above_zero(backend.joint_rnnt_loss(*fused(*sides), activation="identity", **options))


@each_real
def test_confident_ctc_has_no_negative_loss(backend, dtype):
    logits = np.zeros((64, 3, 2), dtype)
    logits[..., 1] = np.random.default_rng(0).normal([0, 60, 0], 2, (64, 3))
    assert_just_above_zero(backend.ctc_loss(logits, [[1]] * 64, [3] * 64, [1] * 64, **EACH))


def test_ctc_with_a_label_that_is_the_blank_may_be_negative(backend):
    """Each of two frames may be the label or the blank, but not both the blank: three paths of probability 1."""
    logits = np.array([[[40, 0]] * 2], np.float32)
    assert_close(backend.ctc_loss(logits, [[0]], [2], [1], **EACH, check=False), np.log([1 / 3]))


def test_a_best_path_scores_no_more_than_zero(backend):
    logits = np.zeros((64, 2, 1, 2), np.float32)
    logits[..., 0] = np.random.default_rng(0).uniform(15, 30, (64, 2, 1))
    scores = backend.rnnt_align(logits, np.zeros((64, 0), int), [2] * 64, [0] * 64, blank=0).scores
    assert_just_above_zero(0 - scores)


@pytest.mark.filterwarnings("ignore:.*which is the blank")
@pytest.mark.parametrize("cause", ["raw scores", "delay penalty", "blank label"])
def test_a_loss_that_is_truly_negative_stays_so(backend, cause):
    sides, options = confident(count=8), {"blank": 5}
    if cause == "blank label":
        sides[0][..., 0], sides[2][::2] = -9, 5
    else:
        options |= {"from_log_probs": True} if cause == "raw scores" else {"delay_penalty": 2.0}
    expected = by_enumeration(*stored(*sides), **options)
    assert expected.losses.min() < -0.5
    assert_close(backend.rnnt_align(*stored(*sides), **options).scores, expected.scores, 10)
    options["reduction"] = "none"
    assert_close(backend.rnnt_loss(*stored(*sides), **options), expected.losses, 10)
    assert_close(backend.joint_rnnt_loss(*fused(*sides), activation="identity", **options), expected.losses, 10)
    if cause != "raw scores":
        losses, grads = backend.additive_rnnt_loss_and_grad(*sides, **options)
        assert_close(losses, expected.losses, 10)
        assert_close(grads[0], expected.grad.sum(axis=2))


def test_the_k2_losses_are_negative_only_with_a_negative_weight(torch_backend):
    am, lm, symbols = (torch.tensor(array, device=torch_backend.device) for array in confident()[:3])
    ranges = torch.arange(2, device=am.device).expand(64, 4, 2)
    band = am[:, :, None] + lm[:, None]
    band[..., 5] = -band[..., 0]  # HAT's blank has a sigmoid of its own.
    band[..., 0] = 0
    with torch_backend.active():
        simple = k2.rnnt_loss_simple(lm, am, symbols, 5, reduction="none", return_grad=True)[0]
        smoothed = k2.rnnt_loss_smoothed(lm, am, symbols, 5, 1e-20, 0.0, reduction="none")
        hat = k2.rnnt_loss_pruned(band, symbols, ranges, 5, reduction="none", use_hat_loss=True)
        # With lm = 0, twice its uniform score less the joint one is log(1/4) + 30 for the label.
        am = torch.tensor([[[0.0, -30.0]]], device=am.device)
        raw = k2.rnnt_loss_smoothed(am.new_zeros(1, 2, 2), am, [[1]], 0, 2.0, 0.0)
    for losses in (simple, smoothed, hat):
        assert_just_above_zero(losses.numpy(force=True))
    assert raw.item() == pytest.approx(2 * np.log(4) - 30)


def masked(dtype, second):
    """Two sides whose first utterance must emit the masked class 2 twice. ``second`` is the other's transcript."""
    encoder, predictor = np.zeros((2, 4, 5), dtype), np.zeros((2, 3, 5), dtype)
    encoder[..., 2] = np.finfo(dtype).min
    return encoder, predictor, np.array([[2, 2], second]), np.array([4, 4]), np.array([2, 2])


def each_loss(backend, sides, **options):
    """Yield each kind of loss, with its gradients that have a batch axis."""
    for function, given in (
        (backend.rnnt_loss_and_grad, stored(*sides)),
        (backend.ctc_loss_and_grad, (sides[0], *sides[2:])),
    ):
        loss, grad = function(*given, blank=0, **options)
        yield loss, [grad]
    yield backend.additive_rnnt_loss_and_grad(*sides, blank=0, **options)
    loss, grads = backend.joint_rnnt_loss_and_grad(*fused(*sides), blank=0, activation="identity", **options)
    yield loss, grads[:2]


@each_real
@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean", "token_mean"])
def test_a_loss_that_overflows_is_infinite(backend, dtype, reduction, zero_infinity):
    """It equals that of a forbidden class, even where the mean of the true losses would fit."""
    sides, options = masked(dtype, [1, 3]), {"reduction": reduction, "zero_infinity": zero_infinity}
    alone = [np.log(4**6 / 10)] * 4  # Ten paths of six arcs; for CTC, fifteen of four.
    alone[1] = np.log(4**4 / 15)
    for (loss, grads), second in zip(each_loss(backend, sides, **options), alone, strict=True):
        losses = np.array([0 if zero_infinity else np.inf, second])
        assert_close(loss, {"none": losses, "mean": losses.mean(), "token_mean": losses.sum() / 4}[reduction])
        assert not any(grad[0].any() for grad in grads)
        assert all(grad[1].any() and np.isfinite(grad).all() for grad in grads)


@each_real
def test_a_score_that_overflows_has_no_path(backend, dtype):
    batch = stored(*masked(dtype, [1, 3]))
    best, occupancy = backend.rnnt_align(*batch, blank=0), backend.rnnt_occupancy(*batch, blank=0)
    assert best.frames.tolist() == [[-1, -1], [0, 0]]
    assert_close(best.scores, np.array([-np.inf, -6 * np.log(4)]))
    assert not occupancy[0].any() and occupancy[1].sum() == pytest.approx(6)


@each_real
def test_finite_losses_whose_sum_overflows(backend, dtype):
    sides = masked(dtype, [2, 3])
    sides[2][0] = 1, 2
    for loss, grads in each_loss(backend, sides, reduction="mean", zero_infinity=True):
        assert loss == np.finfo(dtype).max
        assert np.isfinite(grads[0]).all()
    for loss, grads in each_loss(backend, sides, reduction="sum", zero_infinity=True):
        assert loss == 0 and not any(grad.any() for grad in grads)
    assert all(loss == np.inf for loss, _ in each_loss(backend, sides, reduction="sum"))


def far_apart(side, column, shift):
    """Two sides with 6 classes, one of which lies far from the others. Pass ``blank=-1``."""
    joint = random_joint([30], [8], size=6, classes=6)
    joint[side][..., column] += shift
    return *joint[:2], *joint[4:]


@pytest.mark.parametrize(
    ("side", "column", "shift"), [(0, -1, -1e5), (0, -1, -1e7), (1, -1, 1e6), (0, 2, -1e7), (1, 2, 1e5)]
)
def test_the_additive_joiner_keeps_the_digits_of_a_huge_score(backend, side, column, shift):
    sides = far_apart(side, column, shift)
    losses, grad = by_scan(*stored(*(array.astype(np.float64) for array in sides[:2]), *sides[2:]), blank=-1)
    found = backend.additive_rnnt_loss_and_grad(*sides, **LAST)
    assert [array.dtype for array in (found[0], *found[1])] == [np.float32] * 3
    assert_agree(found, (losses, (grad.sum(axis=2), grad.sum(axis=1))))


def test_a_band_is_chosen_as_well_beside_a_huge_score(backend):
    """Every path has as many blanks, so once they are unlikely it does not matter how unlikely."""
    options = {"blank": -1, "band_width": 3}
    near, far = far_apart(0, -1, 0), far_apart(0, -1, 0)
    near[0][..., -1], far[0][..., -1] = -40, -1e8
    np.testing.assert_array_equal(*(backend.choose_band_starts(*sides, **options) for sides in (near, far)))


def smoothed_logits(am, lm):
    alone = 0.25 * lm.log_softmax(2)[:, None]
    alone = alone + 0.125 * (am + lm.log_softmax(2).logsumexp((0, 1))).log_softmax(2)[:, :, None]
    return 0.625 * (am[:, :, None] + lm[:, None]).log_softmax(3) + alone


def hat_logits(logits):
    gate = logits[..., -1:]
    labels = logits[..., :-1].log_softmax(3) + torch.nn.functional.logsigmoid(-gate)
    return torch.cat([labels, torch.nn.functional.logsigmoid(gate)], 3)


@pytest.mark.parametrize(("side", "column", "shift"), [(0, -1, -1e6), (1, -1, -1e6), (0, -1, 1e6), (0, 2, -1e6)])
def test_the_k2_joiners_keep_the_digits_of_a_huge_score(torch_backend, side, column, shift):
    sides = far_apart(side, column, shift)
    floats, transcripts = (*sides[:2], stored(*sides).logits), sides[2:]
    am, lm, logits = (torch.tensor(array, device=torch_backend.device, requires_grad=True) for array in floats)
    ranges = torch.arange(9, device=am.device).expand(1, 30, 9)
    with torch_backend.active():
        smoothed, posteriors = k2.rnnt_loss_smoothed(lm, am, transcripts[0], 5, 0.25, 0.125, return_grad=True)
        hat = k2.rnnt_loss_pruned(logits, transcripts[0], ranges, 5, use_hat_loss=True)
        (smoothed + hat).backward()
    assert {tensor.dtype for tensor in (smoothed, hat, *posteriors)} == {torch.float32}
    exact = [leaf(array) for array in floats]
    for loss, scores in ((smoothed, smoothed_logits(*exact[:2])), (hat, hat_logits(exact[2]))):
        true = by_recursion(scores, *transcripts, blank=-1, from_log_probs=True)
        true.backward()
        assert loss.item() == pytest.approx(true.item(), rel=1e-6)
    for found, true in zip((am, lm, logits), exact, strict=True):
        assert relative_error(found.grad, true.grad) < 2e-5


@pytest.mark.parametrize(
    ("dtype", "shift", "scale"),
    [("f4", 30, 1e-30), ("f4", -33, 1e26), ("f4", 30, -1e35), ("f8", 30, 1e-300), ("f8", -33, 1e300)],
)
def test_an_extreme_upstream_gradient_on_shifted_logits(backend, dtype, shift, scale):
    """The second utterance has an ordinary one."""
    batch, scales = random_batch([5, 4], [3, 2], 7, dtype=dtype), np.array([scale, 1], dtype)
    batch.logits[...] += shift
    grad = backend.rnnt_loss_and_grad(*batch, **EACH, grad_output=scales)[1]
    assert_close(grad / scales[:, None, None, None], by_enumeration(*batch, blank=0).grad)

    frames = batch.logits[:, :, 0]
    logits, transcripts = leaf(frames), map(torch.tensor, batch[1:])
    torch.nn.functional.ctc_loss(logits.log_softmax(2).transpose(0, 1), *transcripts, reduction="sum").backward()
    grad = backend.ctc_loss_and_grad(frames, *batch[1:], **EACH, grad_output=scales)[1]
    assert_close(grad / scales[:, None, None], logits.grad.numpy())

    joint = random_joint(size=11, dtype=dtype)
    joint.bias[...] += shift
    loss, grads = backend.joint_rnnt_loss_and_grad(*joint, activation="tanh", **LAST, grad_output=scales[0].item())
    assert_agree((loss, [grad / scales[0] for grad in grads]), unfused(joint, activation="tanh", blank=-1))

    sides = joint.encoder_out + scales.dtype.type(shift), joint.predictor_out
    loss, grads = backend.additive_rnnt_loss_and_grad(*sides, *joint[4:], **LAST, grad_output=scales[0].item())
    leaves = [leaf(side) for side in sides]
    expected = backpropagate(stored(*leaves, *joint[4:]).logits, leaves, joint[4:], blank=-1)
    assert_agree((loss, [grad / scales[0] for grad in grads]), expected)


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)], ids=["worst last", "worst first"])
def test_the_advised_band_width_suits_the_whole_batch(backend, order):
    joint = random_joint([3, 2, 0][order], [17, 19, 0][order], size=11)
    sides = *joint[:2], *joint[4:]
    for width in (5, 10):
        with pytest.raises(ValueError, match=r"utterance 1 has 19 labels in 2 frames.*band_width=11 or more"):
            backend.choose_band_starts(*sides, blank=-1, band_width=width)
    band = {"band_starts": backend.choose_band_starts(*sides, blank=-1, band_width=11), "band_width": 11}
    assert np.isfinite(backend.joint_rnnt_loss(*joint, blank=-1, activation="tanh", **band))
