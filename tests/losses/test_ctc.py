"""CTC against PyTorch's, against a list of its paths, and on awkward inputs."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

from support.joint_reference import assert_agree, leaf
from support.reference import Batch, load_vector, random_batch, relative_error


def random_ctc(frames=(6, 4, 5), labels=(3, 2, 0), classes=5, *, blank=0, dtype=np.float32, seed=0):
    _, *transcripts = random_batch([0] * len(frames), labels, classes, blank=blank, seed=seed)
    logits = np.random.default_rng(seed).standard_normal((len(frames), max(frames, default=0), classes))
    return Batch(logits.astype(dtype), transcripts[0], np.array(frames, np.int32), transcripts[2])


def ctc(backend, batch, **options):
    loss, grad = backend.ctc_loss_and_grad(*batch, **{"blank": 0, "reduction": "none", **options})
    return loss, [grad]


def by_torch(batch, blank=0, weights=1.0):
    logits, integers = leaf(batch[0]), [torch.tensor(array, dtype=torch.int64) for array in batch[1:]]
    losses = torch.nn.functional.ctc_loss(logits.log_softmax(2).transpose(0, 1), *integers, blank, "none")
    (losses * torch.tensor(weights)).sum().backward()
    return losses.detach().numpy(), [logits.grad.numpy()]


def paths(frames, labels, blank):
    """Yield each path's classes: every label lasts a frame or more, and a blank parts two equal labels."""
    states = [blank, *itertools.chain.from_iterable((label, blank) for label in labels)]
    for path in itertools.combinations_with_replacement(range(len(states)), frames):
        has_all = all(2 * u + 1 in path for u in range(len(labels)))
        if has_all and all(2 * u in path for u in range(1, len(labels)) if labels[u - 1] == labels[u]):
            yield [states[state] for state in path]


def by_listing(batch, blank=0, from_log_probs=False):
    losses, grad = np.full(len(batch[0]), np.inf), np.zeros(batch[0].shape)
    for b, (logits, targets, frames, count) in enumerate(zip(*batch, strict=True)):
        rows = leaf(logits[:frames])
        log_probs = rows if from_log_probs else rows.log_softmax(1)
        listed = list(paths(frames, targets[:count].tolist(), blank))
        scores = log_probs[torch.arange(frames), torch.tensor(listed, dtype=torch.int64)].sum(1) if listed else None
        if listed and scores.max() > -np.inf:
            loss = -scores.logsumexp(0)
            losses[b], grad[b, :frames] = loss.item(), torch.autograd.grad(loss, rows)[0].numpy()
    return losses, [grad]


def test_the_two_references_agree():
    batch = random_ctc(classes=3)
    assert_agree(by_listing(batch), by_torch(batch), 1e-12)


def test_the_published_example(backend):
    logits = np.float32([[[0.1, 0.6, 0.1, 0.1, 0.1], [0.1, 0.1, 0.6, 0.1, 0.1]]])
    assert backend.ctc_loss(logits, [[1, 2]], [2], [2], blank=0, reduction="sum") == pytest.approx(2.462858, abs=2e-6)


def test_the_vector_of_torch(backend):
    vector = load_vector("torch_ctc")
    loss, (grad,) = ctc(backend, [vector[name] for name in Batch._fields])
    np.testing.assert_allclose(loss, vector["loss"], rtol=1e-5)
    np.testing.assert_allclose(grad, vector["grad"], rtol=0, atol=1e-4)


@pytest.mark.parametrize(("classes", "blank"), [(2, 0), (3, 1), (29, -1), (64, 5), (500, 0), (1025, -1)])
def test_vocabularies(backend, classes, blank):
    batch = random_ctc((19, 12, 1, 7), (6, 4, 1, 0), classes, blank=blank)
    assert_agree(ctc(backend, batch, blank=blank), by_torch(batch, blank % classes))


@pytest.mark.parametrize(("frames", "labels", "classes"), [(90, 40, 4), (330, 260, 9)])
def test_long_transcripts(backend, frames, labels, classes):
    batch = random_ctc((frames, 20), (labels, 3), classes)
    assert_agree(ctc(backend, batch), by_torch(batch))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float16, 2**-11), (ml_dtypes.bfloat16, 2**-8), (np.float64, 1e-12)]
)
def test_types(backend, dtype, tolerance):
    batch = random_ctc(classes=29, dtype=dtype)
    loss, (grad,) = ctc(backend, batch)
    assert (loss.dtype, grad.dtype) == (np.float64 if dtype == np.float64 else np.float32, dtype)
    assert_agree((loss, [grad]), by_torch(batch), tolerance, min(tolerance, 2e-5))


def test_the_upstream_gradient_is_applied_before_rounding(backend):
    batch = random_ctc(dtype=np.float16)
    batch.logits[..., 4], batch.targets[...] = -20, [1, 2, 3]
    _, (grad,) = ctc(backend, batch, grad_output=2.0**14)
    np.testing.assert_allclose(grad[..., 4], by_torch(batch, weights=2.0**14)[1][0][..., 4], rtol=1e-3, atol=6e-8)


@pytest.mark.parametrize(("reduction", "factor"), [("sum", 1), ("mean", 1 / 3), ("token_mean", 1 / 5)])
def test_reductions(backend, reduction, factor):
    batch = random_ctc()
    losses, grads = by_torch(batch, weights=-2 * factor)
    assert_agree(ctc(backend, batch, reduction=reduction, grad_output=-2.0), (losses.sum() * factor, grads))


def test_reduction_has_no_default(backend):
    with pytest.raises(TypeError, match="reduction"):
        backend.ctc_loss(*random_ctc(), blank=0)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_repeated_labels_need_a_blank_between_them(backend, zero_infinity):
    batch = random_ctc((5, 4, 3, 2, 6, 0, 0), (3, 3, 3, 3, 3, 1, 0))
    batch.targets[:5] = [[2, 2, 2], [2, 2, 2], [1, 2, 1], [1, 2, 3], [1, 1, 2]]
    losses, expected = by_listing(batch)
    impossible = np.isposinf(losses)
    assert impossible.tolist() == [False, True, False, True, False, True, False]
    loss, grads = ctc(backend, batch, zero_infinity=zero_infinity)
    assert_agree((loss, grads), (np.nan_to_num(losses, posinf=0) if zero_infinity else losses, expected))
    assert not grads[0][impossible].any()


@pytest.mark.parametrize("from_log_probs", [False, True])
def test_a_label_equal_to_the_blank_warns_and_gets_the_true_gradient(backend, from_log_probs):
    batch = random_ctc((6, 6, 5), (3, 3, 2))
    batch.targets[...] = [[1, 0, 1], [0, 0, 2], [3, 0, 4]]
    with pytest.warns(UserWarning, match=r"targets\[0, 1\]"):
        result = ctc(backend, batch, from_log_probs=from_log_probs)
    assert_agree(result, by_listing(batch, from_log_probs=from_log_probs))


def test_log_probabilities_are_used_as_they_are_and_only_where_emitted(backend):
    batch = random_ctc()
    batch.targets[...] = [1, 1, 2]
    expected = by_listing(batch, from_log_probs=True)
    batch.logits[..., 4] = np.nan
    assert_agree(ctc(backend, batch, from_log_probs=True), expected)


def test_minus_infinity_forbids_a_class_or_a_frame(backend):
    batch = random_ctc()
    batch.targets[...] = [1, 2, 3]
    batch.logits[0, 2, [0, 4]] = batch.logits[0, 1, 2] = batch.logits[1, 1] = -np.inf
    dead = batch._replace(logit_lengths=np.array([6, 0, 5]))  # Which has no path either.
    loss, grads = ctc(backend, batch)
    assert_agree((loss, grads), by_listing(dead))
    assert not grads[0][np.isneginf(batch.logits)].any()


@pytest.mark.parametrize(("scale", "shift"), [(1e8, 0), (1, 1e4), (0, 1e30)])
def test_huge_and_shifted_logits(backend, scale, shift):
    batch = random_ctc()
    logits = batch.logits * np.float32(scale) + np.float32(shift)
    losses, expected = by_listing(batch._replace(logits=logits - np.float32(shift)))
    loss, (grad,) = ctc(backend, batch._replace(logits=logits))
    np.testing.assert_allclose(loss, losses, rtol=2e-5)
    assert relative_error(grad, expected[0]) < 2e-5


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("frames", [4, 1], ids=["possible", "no_path"])
def test_a_broken_logit_spoils_its_utterance_alone_until_it_is_dropped(backend, value, frames):
    batch, weights = random_ctc((6, frames, 5)), np.float32([1, 0, 1])
    batch.targets[...] = [1, 2, 3]
    losses, (expected,) = by_listing(batch)
    batch.logits[1, 0, 4] = value
    loss, (grad,) = ctc(backend, batch, zero_infinity=True)
    assert np.isnan(loss[1])
    assert np.isnan(grad[1]).any()
    assert_agree((loss[::2], [grad[::2]]), (losses[::2], [expected[::2]]))
    _, (dropped,) = ctc(backend, batch, grad_output=weights)
    np.testing.assert_array_equal(dropped[::2], grad[::2])
    assert not dropped[1].any()


def test_padding_is_never_used(backend):
    batch = random_ctc((9, 9, 9), (5, 5, 5))._replace(logit_lengths=np.array([7, 4, 5]), target_lengths=[3, 2, 0])
    expected = by_torch(batch)
    late = np.arange(9) >= batch.logit_lengths[:, None]
    batch.logits[late], batch.targets[np.arange(5) >= np.array(batch.target_lengths)[:, None]] = np.nan, -100
    loss, grads = ctc(backend, batch)
    assert_agree((loss, grads), expected)
    assert not grads[0][late].any()


@pytest.mark.parametrize(
    ("frames", "labels"), [((), ()), ((0, 0), (0, 2)), ((3, 1), (0, 0))], ids=["no_batch", "no_frames", "no_labels"]
)
def test_empty_axes(backend, frames, labels):
    batch = random_ctc(frames, labels)
    losses, grads = by_listing(batch)
    assert_agree(ctc(backend, batch), (losses, grads))
    mean = backend.ctc_loss(*batch, blank=0, reduction="mean")
    np.testing.assert_allclose(mean, losses.sum() / max(len(frames), 1), rtol=2e-5)


def test_any_layout_and_integer_type_gives_the_same_result(backend):
    batch = random_ctc(classes=29)
    expected = by_torch(batch)
    time_major = batch.logits.swapaxes(0, 1).copy().swapaxes(0, 1)
    shifted = np.append(np.float32(0), batch.logits)[1:].reshape(batch.logits.shape)
    assert_agree(ctc(backend, [time_major, *(array.tolist() for array in batch[1:])]), expected)
    assert_agree(ctc(backend, [shifted, *(np.asfortranarray(array, np.uint8) for array in batch[1:])]), expected)


@pytest.mark.parametrize("from_log_probs", [False, True])
def test_the_gradient_can_overwrite_the_logits(array_backend, from_log_probs):
    batch = random_ctc(classes=29)
    expected = by_listing(batch, from_log_probs=from_log_probs)
    loss, _ = ctc(array_backend, batch, from_log_probs=from_log_probs, out=batch.logits)
    assert_agree((loss, [batch.logits]), expected)


def test_repeated_labels_are_summed_in_a_fixed_order(backend):
    batch = random_ctc((120, 100), (50, 40), classes=3)
    (first, (first_grad,)), (second, (second_grad,)) = ctc(backend, batch), ctc(backend, batch)
    assert first_grad.any()
    assert (first.tobytes(), first_grad.tobytes()) == (second.tobytes(), second_grad.tobytes())


@pytest.mark.parametrize(("index", "value"), [(1, 5), (1, -1), (2, 7), (2, -1), (3, 4), (3, -1)])
def test_a_value_out_of_range_is_refused_or_gives_nan_unchecked(backend, index, value):
    batch = random_ctc()
    losses, (expected,) = by_torch(batch)
    batch[index][1] = value
    with pytest.raises(ValueError, match=rf"{Batch._fields[index]}\[1.* is {value}.*utterance 1"):
        ctc(backend, batch)
    loss, (grad,) = ctc(backend, batch, check=False)
    assert np.isnan(loss[1])
    assert_agree((loss[::2], [grad[::2]]), (losses[::2], [expected[::2]]))


def test_the_conventions_of_torch_are_named_in_the_errors(backend):
    batch = random_ctc()
    with pytest.raises(ValueError, match="time comes first"):
        ctc(backend, batch._replace(logits=batch.logits.swapaxes(0, 1)))
    with pytest.raises(ValueError, match=r"targets must be \[B, U\]"):
        ctc(backend, batch._replace(targets=batch.targets.ravel()))
    with pytest.raises(ValueError, match=r"logits must be \[B, T, V\].*batch axis"):
        ctc(backend, batch._replace(logits=batch.logits[0]))
