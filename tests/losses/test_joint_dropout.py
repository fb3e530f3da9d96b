"""The fused joiner's dropout mask: read back through the public interface, with no knowledge of its hash."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cupy_rnnt.torch
from support.front_ends import ArrayFrontEnd
from support.joint_reference import ACTIVATIONS, TOPOLOGIES, assert_agree, bits, random_joint, unfused

NUMPY = ArrayFrontEnd("numpy")
TANH = {"blank": -1, "activation": "tanh"}


def kept(backend, shape, dropout, seed, **options):
    """Return which units [B, T, U + 1, H] are kept.

    With a ReLU that is open at one label position alone, the encoder's gradient is zero just where that
    position's units are dropped.
    """
    batch, frames, nodes, size = shape
    transcripts = np.ones((batch, nodes - 1), int), [frames] * batch, [nodes - 1] * batch
    options |= {"blank": 0, "activation": "relu", "from_log_probs": True, "dropout": dropout, "seed": seed}
    mask = np.empty(shape, bool)
    for u in range(nodes):
        predictor = np.full((batch, nodes, size), -1.0)
        predictor[:, u] = 1
        model = np.zeros((batch, frames, size)), predictor, np.full((2, size), 1e-6), None
        mask[:, :, u] = backend.joint_rnnt_loss_and_grad(*model, *transcripts, **options)[1][0] != 0
    return mask


def scaled_mask(joint, dropout, seed):
    return kept(NUMPY, (*joint.encoder_out.shape[:2], *joint.predictor_out.shape[1:]), dropout, seed) / (1 - dropout)


def fused(backend, joint, **options):
    return backend.joint_rnnt_loss_and_grad(*joint, **{**TANH, "reduction": "none", "dropout": 0.3, **options})


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_both_passes_use_one_mask_after_the_activation(backend, activation):
    joint = random_joint(size=12)
    expected = unfused(joint, blank=-1, activation=activation, mask=scaled_mask(joint, 0.3, 7))
    assert_agree(fused(backend, joint, activation=activation, seed=7), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-5), ("f2", 2e-3), (ml_dtypes.bfloat16, 1.6e-2)])
@pytest.mark.parametrize("size", [7, 16, 520])
def test_every_type_and_width_uses_that_mask(backend, dtype, tolerance, size):
    joint = random_joint((3, 2), (1, 2), size=size, dtype=dtype)
    assert_agree(fused(backend, joint, seed=7), unfused(joint, **TANH, mask=scaled_mask(joint, 0.3, 7)), tolerance)


def test_a_band_in_small_chunks_uses_the_mask_of_its_cells(backend):
    options = {"topology": TOPOLOGIES["tdt"], "band_starts": np.array([[0, 0, 1, 1, 2], [0, 0, 1, 1, 1]])}
    joint = random_joint((5, 4), (3, 2), topology=options["topology"])
    expected = unfused(joint, **TANH, **options, band_width=2, mask=scaled_mask(joint, 0.3, 7))
    assert np.isfinite(expected[0]).all()
    assert_agree(fused(backend, joint, **options, band_width=2, seed=7, chunk_bytes=210), expected)


@pytest.mark.parametrize("seed", [0, 2**32 + 5, 2**64 - 1, -(2**63), np.int64(9)])
def test_every_backend_makes_the_same_mask(backend, seed):
    shape = 2, 3, 2, 10
    np.testing.assert_array_equal(kept(backend, shape, 0.5, seed), kept(NUMPY, shape, 0.5, seed))


def test_the_mask_does_not_depend_on_the_padding_or_the_chunks(backend):
    larger = kept(NUMPY, (3, 6, 5, 16), 0.5, 1)
    np.testing.assert_array_equal(kept(backend, (2, 4, 2, 9), 0.5, 1, chunk_bytes=300), larger[:2, :4, :2, :9])


@pytest.mark.parametrize("dropout", [0.001, 0.01, 0.1, 0.5, 0.9])
def test_the_rate_holds_overall_and_along_every_axis(dropout):
    dropped = ~kept(NUMPY, (8, 16, 8, 256), dropout, 0)
    for axes in [(0, 1, 2, 3), (3,), *itertools.combinations(range(4), 3)]:
        rates = np.atleast_1d(dropped.mean(axes))
        deviations = (rates - dropout) / np.sqrt(dropout * (1 - dropout) * rates.size / dropped.size)
        assert abs(np.square(deviations).sum() - rates.size) < 5 * np.sqrt(2 * rates.size) + 10, axes


def test_neighbouring_units_cells_and_seeds_are_independent():
    shape = 8, 8, 8, 256
    first = kept(NUMPY, shape, 0.5, 0)
    others = [np.roll(first, shift, axis) for axis in range(4) for shift in (1, 2)]
    others += [kept(NUMPY, shape, 0.5, seed) for seed in (1, 2, 2**32, 2**63)]
    others.append(np.roll(others[8], 1, axis=0))  # The next seed must not just shift the utterances.
    others.append(np.roll(first, (1, -1), axis=(1, 2)))
    for other in others:
        assert abs((first == other).mean() - 0.5) < 5 * 0.5 / np.sqrt(first.size)
    assert len(np.unique(first.reshape(-1, 256), axis=0)) == 8 * 8 * 8


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_no_pair_of_units_or_cells_and_no_rectangle_of_them_is_related(dropout):
    dropped = ~kept(NUMPY, (16, 64, 4, 640), dropout, 3).reshape(-1, 640)
    signs = (dropped - dropout) / np.sqrt(dropout * (1 - dropout))
    for rows in (signs.T, signs[:640]):
        scores = (rows @ rows.T / np.sqrt(rows.shape[1]))[np.triu_indices(640, 1)]
        assert np.abs(scores).max() < 6.5
        assert scores.std() == pytest.approx(1, abs=0.01)
    corners = signs[::2, ::2] * signs[1::2, ::2] * signs[::2, 1::2] * signs[1::2, 1::2]
    assert abs(corners.mean()) < 5 / np.sqrt(corners.size)
    assert dropped.sum(axis=1).var() == pytest.approx(640 * dropout * (1 - dropout), rel=0.1)


def test_without_a_seed_each_call_draws_one_mask_for_both_passes(backend):
    """With no activation or bias, the loss of a single cell is linear in the input, and so equals input . gradient."""
    joint = random_joint((1,), (0,), size=64, dtype="f8")._replace(bias=None)
    results = [fused(backend, joint, activation="identity", from_log_probs=True) for _ in range(2)]
    assert bits(results[0]) != bits(results[1])
    for loss, grads in results:
        np.testing.assert_allclose(loss, ((joint.encoder_out + joint.predictor_out) * grads[0]).sum(), rtol=1e-9)


def test_the_seed_means_nothing_without_dropout(backend):
    joint = random_joint()
    assert_agree(fused(backend, joint, dropout=0, seed=5), unfused(joint, **TANH))


def test_manual_seed_reproduces_the_mask(torch_backend):
    def run(seed):
        torch.manual_seed(seed)
        return bits(fused(torch_backend, random_joint()))

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize("options", [{"dropout": 0.0}, {"seed": 4}], ids=["no_dropout", "seed_given"])
def test_the_generator_is_left_alone_when_no_seed_is_needed(torch_backend, options):
    before = torch.get_rng_state()
    fused(torch_backend, random_joint(), **options)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_reproduces_the_mask(torch_backend, reentrant):
    joint = random_joint()

    def loss_of(*model):
        return cupy_rnnt.torch.joint_rnnt_loss(*model, *joint[4:], **TANH, dropout=0.3, reduction="none")

    torch.manual_seed(0)
    expected = fused(torch_backend, joint)
    torch.manual_seed(0)
    model = [torch_backend.put(array).requires_grad_() for array in joint[:4]]
    with torch_backend.active():
        loss = checkpoint(loss_of, *model, use_reentrant=reentrant)
        torch.rand(3)
        loss.sum().backward()
    assert_agree((torch_backend.get(loss), [tensor.grad for tensor in model]), expected, 1e-6)
