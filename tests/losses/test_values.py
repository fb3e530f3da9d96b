"""The regular loss and its gradient have the right values."""

import functools
import math

import numpy as np
import pytest
import torch

from support.expectations import TOPOLOGIES, assert_close, assert_enumerated, batch_of, ragged_batch, speech_batch
from support.reference import Batch, by_enumeration, by_recursion, by_scan, load_vector, random_batch, relative_error


@pytest.mark.parametrize("from_log_probs", [False, True])
@pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)
def test_enumeration_agrees_with_autograd_through_the_recursion(topology, from_log_probs):
    batch = random_batch([5, 2, 0, 0, 4], [2, 3, 0, 1, 0], 7, blank=-1, topology=topology, dtype=np.float64)
    batch.logits[0, 1, 1] = batch.logits[0, 2, 0, 1] = -np.inf
    options = {"blank": -1, "topology": topology, "from_log_probs": from_log_probs, "delay_penalty": 0.1}
    logits = torch.tensor(batch.logits, requires_grad=True)
    losses = by_recursion(logits, *batch[1:], **options)
    losses.sum().backward()
    expected = by_enumeration(*batch, **options)
    assert_close(losses.detach().numpy(), expected.losses)
    assert_close(logits.grad.numpy(), expected.grad)


def test_enumeration_and_the_scan_give_the_published_values():
    vector = load_vector("published")
    for reference in (by_enumeration, by_scan):
        losses, grad = reference(*batch_of(vector, "big_"), blank=0)[:2]
        np.testing.assert_allclose(losses, vector["big_loss"], rtol=1e-12)
        np.testing.assert_allclose(grad, vector["big_grad"], atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("from_log_probs", [False, True])
@pytest.mark.parametrize("blank", [0, 2, 4, -1, -5])
def test_every_tiny_lattice_matches_enumeration(backend, blank, from_log_probs, dtype):
    frames, counts = np.indices((4, 4)).reshape(2, -1)
    batch = random_batch(frames + 1, counts, 5, blank=blank, dtype=dtype)
    assert_enumerated(backend, batch, blank=blank, from_log_probs=from_log_probs)


@pytest.mark.parametrize(("frames", "count", "classes"), [(1, 0, 1), (7, 0, 2), (1, 9, 3), (40, 25, 29)])
def test_uniform_logits_count_the_paths(backend, frames, count, classes):
    logits, targets = np.zeros((1, frames, count + 1, classes)), np.ones((1, count), int)
    expected = (frames + count) * math.log(classes) - math.log(math.comb(frames - 1 + count, count))
    assert_close(backend.rnnt_loss(logits, targets, [frames], [count], blank=0), expected)


@pytest.mark.parametrize(("reduction", "divisor"), [("sum", 1), ("mean", 3), ("token_mean", 6), (None, 3)])
def test_reductions(backend, reduction, divisor):
    batch = ragged_batch()
    options = {"blank": 0} if reduction is None else {"blank": 0, "reduction": reduction}
    expected = by_enumeration(*batch, blank=0)
    loss, grad = backend.rnnt_loss_and_grad(*batch, **options)
    assert_close(loss, expected.losses.sum() / divisor)
    assert_close(grad, expected.grad / divisor)
    assert backend.rnnt_loss(*batch, **options) == loss


def test_token_mean_divides_by_at_least_one(backend):
    batch = random_batch([3, 2], [0, 0], 4)
    expected = by_enumeration(*batch, blank=0)
    loss, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction="token_mean")
    assert_close(loss, expected.losses.sum())
    assert_close(grad, expected.grad)


@pytest.mark.parametrize("from_log_probs", [False, True])
@pytest.mark.parametrize("reduction", ["none", "token_mean"])
def test_gradcheck(torch_backend, reduction, from_log_probs):
    logits, *transcripts = map(torch_backend.put, random_batch([3, 2], [2, 1], 3, blank=1, dtype=np.float64))

    def loss(x):
        return torch_backend.module.rnnt_loss(
            x, *transcripts, blank=1, reduction=reduction, from_log_probs=from_log_probs
        )

    with torch_backend.active():
        assert torch.autograd.gradcheck(loss, logits.clone().requires_grad_(), nondet_tol=0)


@pytest.mark.parametrize("case", ["small_", "big_"])
def test_published_values(backend, case):
    vector = load_vector("published")
    losses, grad = backend.rnnt_loss_and_grad(*batch_of(vector, case), blank=0, reduction="none")
    np.testing.assert_allclose(losses, vector[case + "loss"], rtol=0, atol=1e-12 if case == "big_" else 1e-6)
    np.testing.assert_allclose(grad, vector[case + "grad"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["torchaudio_default", "torchaudio_blank0", "torchaudio_logprobs"])
def test_torchaudio_vectors(backend, name):
    vector = load_vector(name)
    options = {"blank": vector["options"]["blank"], "from_log_probs": vector["options"]["input"] == "log_probs"}
    losses, grad = backend.rnnt_loss_and_grad(*batch_of(vector), reduction="none", **options)
    np.testing.assert_allclose(losses, vector["loss"], rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(grad, vector["grad"], rtol=0, atol=1e-4)
    for reduction in ("mean", "sum"):
        loss = backend.rnnt_loss(*batch_of(vector), reduction=reduction, **options)
        np.testing.assert_allclose(loss, vector[f"loss_{reduction}"], rtol=1e-5)


@functools.cache
def _long_utterance():
    batch = random_batch([1500], [300], 4)
    return batch, *by_scan(*batch, blank=0)


def test_float32_stays_accurate_on_a_long_utterance(backend):
    batch, losses, expected = _long_utterance()
    loss, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction="none")
    assert relative_error(loss, losses) < 2e-7
    assert relative_error(grad, expected) < 2e-5


def test_float64_stays_accurate_on_a_long_utterance(array_backend):
    batch, losses, expected = _long_utterance()
    wide = batch.logits.astype(np.float64)
    loss, grad = array_backend.rnnt_loss_and_grad(wide, *batch[1:], blank=0, reduction="none")
    assert relative_error(loss, losses) < 1e-13
    assert relative_error(grad, expected) < 1e-10


@pytest.mark.parametrize(("frames", "count"), [(1, 1100), (3, 1025), (1100, 2), (5, 40)])
def test_lopsided_lattices(backend, frames, count):
    batch = random_batch([frames, 1], [count, count // 2], 3)
    losses, expected = by_scan(*batch, blank=0)
    loss, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction="none")
    assert_close(loss, losses)
    assert relative_error(grad, expected) < 2e-5


def test_the_case_on_which_warp_transducers_devices_disagree(backend):
    logits = np.random.default_rng(0).standard_normal((2, 2, 3, 5)).astype(np.float32)
    batch = Batch(logits, np.array([[1, 2], [2, 2]]), np.array([2, 2]), np.array([2, 2]))
    with pytest.warns(UserWarning, match=r"targets\[0, 0\] is 1"):
        _, grad = assert_enumerated(backend, batch, blank=1)
    np.testing.assert_allclose(grad.sum(-1), 0, atol=1e-6)


def test_a_trained_models_logits(backend):
    batch = speech_batch()
    losses, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction="none")
    np.testing.assert_allclose(losses, load_vector("trained_speech")["losses"], rtol=0, atol=3e-5)
    np.testing.assert_allclose(grad, by_scan(*batch, blank=0)[1], rtol=0, atol=1e-5)


def test_a_callers_own_arc_scores(backend):
    """Two stacked scores per cell stand for the whole vocabulary."""
    batch = ragged_batch()
    log_probs = torch.tensor(batch.logits).log_softmax(-1).numpy()
    following = np.pad(batch.targets, ((0, 0), (0, 1)))[:, None, :, None]
    scores = np.concatenate([log_probs[..., :1], np.take_along_axis(log_probs, following, -1)], -1)
    stacked = batch._replace(logits=scores, targets=np.ones_like(batch.targets))
    losses, _ = assert_enumerated(backend, stacked, blank=0, from_log_probs=True)
    assert_close(losses, by_enumeration(*batch, blank=0).losses)
