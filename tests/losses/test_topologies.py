"""Every topology, with every layout and option."""

import dataclasses
import functools
import math
import pickle

import numpy as np
import pytest
import torch

from cupy_rnnt import TDT, MultiBlank
from support.expectations import (
    FLOAT_TYPES,
    LAYOUTS,
    TOPOLOGIES,
    assert_close,
    assert_enumerated,
    assert_same_bits,
    batch_of,
    in_layout,
    is_live,
    ragged_batch,
    random_problem,
)
from support.reference import by_enumeration, by_recursion, load_vector, random_batch, relative_error

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error:targets")
every_topology = pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)

VECTORS = [
    "fast_rnnt_constrained",
    "fast_rnnt_modified",
    "fast_rnnt_pruned_constrained",
    "fast_rnnt_pruned_modified",
    "fast_rnnt_pruned_regular",
    "fast_rnnt_regular_delay",
    "nemo_multiblank",
    "nemo_tdt",
    "nemo_tdt_fastemit_clamp",
    "nemo_tdt_no_zero",
    "nemo_tdt_sigma",
    "numba_clamp",
    "numba_fastemit",
    "numba_plain",
    "torchaudio_clamp",
]


def keywords_of(vector):
    """Our keywords for a peer's call."""
    peer = vector["options"]
    keywords = {key: peer[key] for key in ("blank", "fastemit_lambda", "delay_penalty") if key in peer}
    if peer["kind"] == "tdt":
        keywords["topology"] = TDT(peer["durations"], peer["sigma"])
    elif peer["kind"] == "multiblank":
        keywords["topology"] = MultiBlank(peer["big_blank_durations"], peer["sigma"])
    else:
        keywords["topology"] = peer.get("rnnt_type", "regular")
    if peer.get("clamp", 0) > 0:
        keywords["clamp"] = peer["clamp"]
    if "ranges" in vector:
        keywords["band_starts"] = vector["ranges"][..., 0]
    return keywords


def assert_like_the_peer(vector, losses, grad):
    boost = 1 + vector["options"].get("fastemit_lambda", 0)  # These peers scale the reported loss too.
    np.testing.assert_allclose(losses * boost, vector["loss"], rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(grad, vector["grad"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", VECTORS)
def test_vectors(backend, name):
    vector = load_vector(name)
    assert_like_the_peer(
        vector, *backend.rnnt_loss_and_grad(*batch_of(vector), reduction="none", **keywords_of(vector))
    )


@pytest.mark.parametrize(
    "name", ["fast_rnnt_pruned_constrained", "nemo_multiblank", "nemo_tdt_fastemit_clamp", "numba_fastemit"]
)
def test_enumeration_agrees_with_the_peers(name):
    """On every utterance but the first, whose paths are too many."""
    vector = {key: value[1:] if np.ndim(value) else value for key, value in load_vector(name).items()}
    assert_like_the_peer(vector, *by_enumeration(*batch_of(vector), **keywords_of(vector))[:2])


@pytest.mark.parametrize("name", ["torchaudio_clamp", "numba_clamp"])
def test_clamp_comes_before_the_mean(backend, name):
    vector = load_vector(name)
    _, grad = backend.rnnt_loss_and_grad(*batch_of(vector), **keywords_of(vector))
    np.testing.assert_allclose(grad, vector["grad_mean"], rtol=0, atol=1e-4)


def test_clamp_comes_before_the_upstream_gradient(backend):
    vector = load_vector("torchaudio_clamp")
    keywords = {**keywords_of(vector), "reduction": "none", "grad_output": vector["weights"]}
    _, grad = backend.rnnt_loss_and_grad(*batch_of(vector), **keywords)
    np.testing.assert_allclose(grad, vector["grad_weighted"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@every_topology
def test_random_problems_match_enumeration(backend, topology, layout):
    rng = np.random.default_rng([list(TOPOLOGIES.values()).index(topology), LAYOUTS.index(layout)])
    outcomes = set()
    for dtype in [np.float32, np.float64] * 10:
        batch, options = random_problem(rng, topology, layout, dtype)
        options.update(fastemit_lambda=float(rng.choice([0, 0.3])), clamp=rng.choice([None, None, 0.15]))
        reduction, zero_infinity = str(rng.choice(["none", "sum", "mean", "token_mean"])), bool(rng.integers(2))
        check, upstream = bool(rng.integers(2)), float(rng.choice([1, -2]))

        expected = by_enumeration(*batch, **options)
        outcomes.update(np.isfinite(expected.losses[batch.logit_lengths > 0]))
        losses = np.where(zero_infinity & np.isinf(expected.losses), 0, expected.losses)
        divisor = {"mean": len(losses), "token_mean": max(batch.target_lengths.sum(), 1)}.get(reduction, 1)
        options.update(reduction=reduction, zero_infinity=zero_infinity, check=check)
        loss, grad = backend.rnnt_loss_and_grad(*batch, grad_output=upstream, **options)
        assert_close(loss, losses if reduction == "none" else losses.sum() / divisor)
        assert_close(grad, expected.grad * upstream / divisor, scale=2)
        assert not grad[~np.isfinite(batch.logits)].any()
        assert_same_bits([backend.rnnt_loss(*batch, **options)], [loss])
    assert outcomes == {True, False}, "the draws should include utterances with and without a path"


@every_topology
def test_longer_utterances_match_the_recursion(backend, topology):
    batch, losses, expected = _by_recursion(topology)
    loss, grad = backend.rnnt_loss_and_grad(*batch, blank=-1, reduction="none", topology=topology, delay_penalty=0.02)
    assert_close(loss, losses)
    assert relative_error(grad, expected) < 2e-5


@functools.cache
def _by_recursion(topology):
    batch = random_batch([24, 3, 11], [7, 9, 0], 11, blank=-1, topology=topology)
    logits = torch.tensor(batch.logits, dtype=torch.float64, requires_grad=True)
    losses = by_recursion(logits, *batch[1:], blank=-1, topology=topology, delay_penalty=0.02)
    return batch, losses.detach().numpy(), torch.autograd.grad(losses.sum(), logits)[0]


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2])
@pytest.mark.parametrize("name", ["tdt-unsorted-without-1", "multiblank"])
def test_half_types_with_durations(backend, name, dtype):
    batch = ragged_batch(dtype, blank=-1, topology=TOPOLOGIES[name])
    assert_enumerated(backend, batch, blank=-1, topology=TOPOLOGIES[name], clamp=0.25, fastemit_lambda=0.1)


@every_topology
def test_gradcheck_with_a_delay_penalty(torch_backend, topology):
    batch, _ = in_layout(random_batch([4], [1], 5, blank=-1, topology=topology, dtype=np.float64), "packed")
    logits, *transcripts = map(torch_backend.put, batch)

    def loss(x):
        return torch_backend.module.rnnt_loss(x, *transcripts, blank=-1, topology=topology, delay_penalty=0.3)

    with torch_backend.active():
        assert torch.autograd.gradcheck(loss, logits.clone().requires_grad_(), nondet_tol=0, fast_mode=True)


@pytest.mark.parametrize(
    ("name", "frames", "count", "paths"),
    [
        ("regular", 4, 3, math.comb(6, 3)),
        ("modified", 6, 2, math.comb(6, 2)),
        ("modified", 3, 3, 1),
        ("modified", 2, 3, 0),
        ("constrained", 3, 3, 1),
        ("constrained", 2, 3, 0),
        ("tdt-without-0", 4, 3, 1),  # A label is never last.
        ("tdt-without-0", 3, 3, 0),
        ("tdt-without-0", 4, 0, 6),  # 1111, 112, 121, 211, 22 and 4.
        ("tdt-unsorted-without-1", 1, 0, 0),  # Nothing may overshoot the last frame.
        ("tdt-unsorted-without-1", 2, 5, 1),
        ("tdt-unsorted-without-1", 5, 0, 2),
        ("multiblank", 4, 0, 6),
        ("multiblank", 2, 1, 3),
    ],
)
def test_paths_counted_by_hand(backend, name, frames, count, paths):
    """With every arc's score 0, the loss is minus the logarithm of their number."""
    topology = TOPOLOGIES[name]
    topology = topology if isinstance(topology, str) else dataclasses.replace(topology, sigma=0)
    logits, targets = np.zeros((1, frames, count + 1, 6), np.float32), np.zeros((1, count), int)
    options = {"blank": -1, "topology": topology, "from_log_probs": True}
    loss, grad = backend.rnnt_loss_and_grad(logits, targets, [frames], [count], **options)
    assert_close(loss, -math.log(paths) if paths else np.inf)
    assert grad.any() == bool(paths)


@every_topology
def test_fastemit_and_clamp_change_the_gradient_and_not_the_loss(backend, topology):
    batch = ragged_batch(blank=-1, topology=topology)
    losses, grad = assert_enumerated(backend, batch, blank=-1, topology=topology)
    for option in ({"fastemit_lambda": 0.5}, {"clamp": 0.05}):
        same, changed = assert_enumerated(backend, batch, blank=-1, topology=topology, **option)
        assert_same_bits([same], [losses])
        assert relative_error(changed, grad) > 0.05
        if isinstance(topology, TDT):
            assert_close(changed[..., 4:], grad[..., 4:])


def test_the_delay_penalty_is_centred_on_each_utterance(backend):
    """One path each, with its label in the first frame."""
    logits = np.zeros((2, 5, 2, 2), np.float32)
    logits[:, 1:, :, 1] = -np.inf
    options = {"blank": 0, "reduction": "none", "from_log_probs": True, "delay_penalty": 0.25}
    assert_close(backend.rnnt_loss(logits, [[1], [1]], [5, 2], [1, 1], **options), [-0.5, -0.125])


def test_tdt_normalises_tokens_and_durations_apart(backend):
    topology = TOPOLOGIES["tdt-unsorted-without-1"]
    batch = ragged_batch(blank=0, topology=topology)
    batch.logits[0, ..., 4:] += 1e4
    batch.logits[1, ..., :4] += 1e4
    batch.logits[2, ..., 4:] = -1e30
    batch.logits[0, 2, 1, 4:] = batch.logits[0, 0, 2, :4] = -np.inf
    losses, _ = assert_enumerated(backend, batch, blank=0, topology=topology)
    assert np.isfinite(losses).all()


@every_topology
def test_packed_and_padded_logits_give_the_same_answer(backend, topology):
    padded = random_batch([9, 0, 1, 12, 0, 7], [4, 2, 0, 6, 0, 1], 9, blank=-1, topology=topology)
    options = {"blank": -1, "topology": topology, "reduction": "none"}
    losses, grad = backend.rnnt_loss_and_grad(*padded, **options)
    packed_losses, rows = backend.rnnt_loss_and_grad(*in_layout(padded, "packed")[0], **options)
    assert_close(packed_losses, losses)
    assert_close(rows, grad[is_live(padded)])


@pytest.mark.parametrize("band_width", [4, 6])
def test_a_band_that_covers_the_lattice_changes_nothing(backend, band_width):
    padded = ragged_batch()
    batch, options = in_layout(padded, "band", band_width)
    losses, grad = assert_enumerated(backend, batch, blank=0, **options)
    assert_close(losses, by_enumeration(*padded, blank=0).losses)
    assert not grad[:, :, 4:].any()


@pytest.mark.parametrize(
    ("topology", "possible"), [("regular", False), ("modified", True), ("constrained", False)], ids=str
)
def test_a_band_of_one_cell_per_frame(backend, topology, possible):
    logits = np.random.default_rng(0).standard_normal((1, 4, 1, 3)).astype(np.float32)
    options = {"blank": 0, "topology": topology, "band_starts": np.array([[0, 1, 1, 2]])}
    losses, _ = assert_enumerated(backend, (logits, np.array([[1, 2]]), [4], [2]), **options)
    assert np.isfinite(losses[0]) == possible


@pytest.mark.parametrize("kind", [TDT, MultiBlank])
def test_topologies_are_immutable_values(kind):
    durations = [4, 2]
    topology = kind(durations, 0.5)
    durations.append(8)
    equals = [kind((4, 2), sigma=0.5), kind(np.array([4, 2]), np.float32(0.5)), pickle.loads(pickle.dumps(topology))]
    assert {topology, *equals} == {topology}
    assert topology not in (kind([2, 4], 0.5), kind([4, 2]))
    with pytest.raises(dataclasses.FrozenInstanceError):
        topology.sigma = 0
