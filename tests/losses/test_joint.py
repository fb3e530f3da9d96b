"""The fused joiner computes what the unfused one does, for every option, type and size."""

import contextlib
import functools
import tracemalloc
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

import cupy_rnnt
from cupy_rnnt._cuda.backend import CudaBackend
from cupy_rnnt._numpy.backend import NumpyBackend
from support.joint_reference import (
    ACTIVATIONS,
    TOPOLOGIES,
    Joint,
    assert_agree,
    bits,
    joiner_logits,
    leaf,
    random_joint,
    unfused,
)
from support.reference import by_enumeration, load_vector, relative_error

TANH = {"blank": -1, "activation": "tanh"}
ROUNDING = {np.float16: 2**-11, ml_dtypes.bfloat16: 2**-8}


def fused(backend, joint, **options):
    return backend.joint_rnnt_loss_and_grad(*joint, **{**TANH, "reduction": "none", **options})


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
def test_activations(backend, activation, dtype, tolerance):
    joint = random_joint(dtype=dtype)
    loss, grads = fused(backend, joint, activation=activation)
    assert_agree((loss, grads), unfused(joint, blank=-1, activation=activation), tolerance)
    assert [array.dtype for array in (loss, *grads)] == [dtype] * 5
    alone = backend.joint_rnnt_loss(*joint, blank=-1, activation=activation, reduction="none")
    np.testing.assert_allclose(alone, loss, rtol=tolerance)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "selu", "hardtanh"])
def test_the_slope_at_a_kink_is_pytorchs(backend, activation):
    joint = random_joint()
    joint = joint._replace(encoder_out=joint.encoder_out.round(), predictor_out=joint.predictor_out.round())
    assert_agree(fused(backend, joint, activation=activation), unfused(joint, blank=-1, activation=activation))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_saturated_units(backend, activation):
    joint = random_joint()
    joint.encoder_out[..., 0], joint.encoder_out[..., 1] = 1e4, -1e4
    joint.weight[:, :2] *= 1 if activation in ("tanh", "sigmoid") else 1e-4
    assert_agree(fused(backend, joint, activation=activation), unfused(joint, blank=-1, activation=activation))


def test_no_bias(backend):
    joint = random_joint()._replace(bias=None)
    assert_agree(fused(backend, joint), unfused(joint, **TANH))


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (3,), (0, 3), (1, 2)], ids=str)
def test_gradients_go_only_where_they_are_needed(torch_backend, wanted):
    joint = random_joint()
    model = [torch_backend.put(array).requires_grad_(i in wanted) for i, array in enumerate(joint[:4])]
    with torch_backend.active(), spy_on(torch_backend, "unjoin") as calls:
        cupy_rnnt.torch.joint_rnnt_loss(*model, *joint[4:], **TANH, reduction="sum").backward()
    for i, (tensor, expected) in enumerate(zip(model, unfused(joint, **TANH)[1], strict=True)):
        assert relative_error(tensor.grad, expected) < 2e-5 if i in wanted else tensor.grad is None
    assert bool(calls) == (0 in wanted or 1 in wanted)


@pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)
@pytest.mark.parametrize(
    "options",
    [{}, {"fastemit_lambda": 0.3, "delay_penalty": 0.2, "clamp": 0.1}, {"from_log_probs": True}],
    ids=["plain", "regularised", "log_probs"],
)
def test_topologies_and_options(backend, topology, options):
    joint = random_joint(topology=topology)
    options = {**options, "topology": topology}
    assert_agree(fused(backend, joint, **options, chunk_bytes=600), unfused(joint, **TANH, **options))


@pytest.mark.parametrize(("reduction", "factor"), [("sum", 1), ("mean", 1 / 3), ("token_mean", 1 / 4)])
def test_reductions_scale_the_clamped_gradient(backend, reduction, factor):
    joint = random_joint()
    losses, grads = unfused(joint, **TANH, clamp=0.1, weights=-2.5 * factor)
    result = fused(backend, joint, reduction=reduction, clamp=0.1, grad_output=-2.5)
    assert result[0].shape == ()
    assert_agree(result, (losses.sum() * factor, grads))


def test_the_default_reduction_is_the_mean(backend):
    joint = random_joint()
    np.testing.assert_allclose(backend.joint_rnnt_loss(*joint, **TANH), unfused(joint, **TANH)[0].mean(), rtol=2e-5)


def test_an_upstream_gradient_for_each_utterance(backend):
    joint, weights = random_joint(), np.float32([0.5, -2, 3])
    assert_agree(fused(backend, joint, grad_output=weights), unfused(joint, **TANH, weights=weights))


@pytest.mark.parametrize("size", [1, 3, 4, 5, 8, 9, 127, 128, 132, 255, 257, 511, 512, 513, 1030])
def test_joiner_widths(backend, size):
    joint = random_joint((3, 2), (1, 2), size=size)
    assert_agree(fused(backend, joint), unfused(joint, **TANH))


@pytest.mark.parametrize("classes", [2, 8, 29, 500, 1025])
def test_vocabulary_sizes(backend, classes):
    joint = random_joint((3, 2), (1, 2), classes=classes)
    assert_agree(fused(backend, joint), unfused(joint, **TANH))


@functools.cache
def long_case(frames, labels):
    joint = random_joint(frames, labels, size=4, classes=5)
    return joint, unfused(joint, **TANH, long=True)


@pytest.mark.parametrize(
    ("frames", "labels"), [((259, 3), (1, 2)), ((2, 1), (260, 3)), ((1, 1), (0, 0))], ids=["T", "U", "one_cell"]
)
def test_axes_longer_than_a_block_and_as_short_as_can_be(backend, frames, labels):
    joint, expected = long_case(frames, labels)
    assert_agree(fused(backend, joint), expected)


def half_matmul(backend):
    return backend.is_torch and backend.is_cuda


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize(("size", "classes"), [(7, 8), (8, 11), (9, 29), (264, 17)])
def test_half_types(backend, dtype, size, classes):
    joint = random_joint(size=size, classes=classes, dtype=dtype)
    loss, grads = fused(backend, joint)
    assert loss.dtype == np.float32
    assert [grad.dtype for grad in grads] == [dtype] * 4
    # A half matmul also rounds the hidden layer, the logits and the gradients of both.
    tolerances = (4 * ROUNDING[dtype], 2 * ROUNDING[dtype]) if half_matmul(backend) else (ROUNDING[dtype], 2e-5)
    assert_agree((loss, grads), unfused(joint, **TANH), *tolerances)


@pytest.mark.parametrize("name", ["tdt", "multiblank"])
@pytest.mark.parametrize("bias", [True, False], ids=["bias", "no_bias"])
def test_half_types_find_the_last_classes_of_an_odd_vocabulary(backend, name, bias):
    joint = random_joint(topology=TOPOLOGIES[name], dtype=np.float16)
    joint = joint if bias else joint._replace(bias=None)
    options = {"topology": TOPOLOGIES[name], "clamp": 0.2}
    assert_agree(fused(backend, joint, **options), unfused(joint, **TANH, **options), 4 * ROUNDING[np.float16])


def test_half_types_sum_their_chunks_in_float32(backend):
    """The first cell adds 256 and each of the others 1/2, which a bfloat16 total would round away."""
    zeros = np.zeros((2, 8))
    joint = Joint(np.ones((2, 16, 8)), zeros[:, None], zeros, zeros[:, 0], np.zeros((2, 0), int), [1, 16], [0, 0])
    options = {"activation": "relu", "chunk_bytes": 1, "grad_output": np.float32([512, 1])}
    _, grads = fused(backend, joint.astype(ml_dtypes.bfloat16), **options)
    np.testing.assert_array_equal(grads[2].astype(float), np.repeat([[264], [-264]], 8, axis=1))
    np.testing.assert_array_equal(grads[3].astype(float), [264, -264])


@pytest.mark.parametrize(
    "dtypes",
    [
        (np.float16, np.float16, np.float32, np.float32),
        (ml_dtypes.bfloat16, np.float32, np.float16, np.float32),
        (np.float32, ml_dtypes.bfloat16, np.float64, np.float16),
    ],
    ids=["half_inputs", "both_halves", "double_weight"],
)
def test_mixed_types_compute_in_the_widest(backend, dtypes):
    joint = random_joint(dtype="f8").astype(*dtypes)
    loss, grads = fused(backend, joint)
    losses, expected = unfused(joint, **TANH)
    assert loss.dtype == (np.float64 if np.float64 in dtypes else np.float32)
    np.testing.assert_allclose(loss, losses, rtol=2e-5)
    for grad, wanted, dtype in zip(grads, expected, dtypes, strict=True):
        assert grad.dtype == dtype
        assert relative_error(grad, wanted) < ROUNDING.get(dtype, 2e-5)


@contextlib.contextmanager
def spy_on(backend, method):
    """Collect the number of cells in each call of the backend's ``join`` or ``unjoin``."""
    owner, counts = CudaBackend if backend.is_cuda else NumpyBackend, []
    original = getattr(owner, method)

    def counting(self, joiner, rows, hidden, *totals):
        counts.append(len(hidden))
        original(self, joiner, rows, hidden, *totals)

    with mock.patch.object(owner, method, counting):
        yield counts


def occupancy_of(joint):
    logits = joiner_logits(*map(leaf, joint[:4]), "tanh").detach()
    occupancy = by_enumeration(logits, *joint[4:], blank=-1).occupancy
    return occupancy[occupancy > 0]


@pytest.mark.parametrize("threshold", [0.003, 0.1])
def test_min_occupancy_leaves_out_those_cells_and_bounds_the_error(backend, threshold):
    joint = random_joint((6, 5), (4, 3))
    joint.weight[...] *= 3
    left_out = (occupancy_of(joint) <= threshold).sum()
    assert left_out > 3
    loss, grads = fused(backend, joint, min_occupancy=threshold)
    assert_agree((loss, grads), unfused(joint, **TANH, min_occupancy=threshold))
    # The gradient of a cell's logits has an L1 norm of at most twice its occupancy.
    assert 0 < np.abs(grads[3] - unfused(joint, **TANH)[1][3]).sum() <= 2 * threshold * left_out


@pytest.mark.parametrize(("dtype", "given", "used"), [("f4", None, 1e-8), ("f4", 0, 0), ("f8", None, 0)])
def test_forward_makes_the_live_cells_and_backward_those_that_matter(backend, dtype, given, used):
    joint = random_joint((6, 5), (4, 3), dtype=dtype)
    joint.weight[...] *= 4
    occupancy = occupancy_of(joint)
    assert 1e-30 < occupancy.min() < 1e-9
    with spy_on(backend, "join") as counts:
        fused(backend, joint, min_occupancy=given)
    assert counts == [6 * 5 + 5 * 4, (occupancy > used).sum()]


@pytest.mark.parametrize("rows", [0, 1, 2, 7, 27, 28, 10**9])
def test_chunk_bytes_caps_the_chunks_and_changes_nothing_else(backend, rows):
    joint = random_joint()
    with spy_on(backend, "join") as counts:
        result = fused(backend, joint, chunk_bytes=rows * 4 * (6 + 11) + 1)
    assert max(counts) <= max(rows, 1)
    assert_agree(result, unfused(joint, **TANH))


def test_the_logits_are_never_held_whole():
    joint = random_joint((100, 100), (39, 39), size=8, classes=2)
    joint = joint._replace(weight=np.resize(joint.weight, (2000, 8)), bias=None)
    tracemalloc.start()
    try:
        cupy_rnnt.joint_rnnt_loss_and_grad(*joint, **TANH, chunk_bytes=1 << 20)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * 100 * 40 * 2000 * 4 / 10


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_the_same_call_gives_the_same_bits(backend, dtype):
    joint = random_joint((12, 9), (5, 7), size=40, classes=29, dtype=dtype)
    first, second = (bits(fused(backend, joint, dropout=0.2, seed=3, chunk_bytes=12000)) for _ in range(2))
    assert first == second


@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_gradcheck(torch_backend, dropout):
    joint = random_joint((3, 2), (2, 1), size=3, classes=4, dtype="f8")

    def loss(*model):
        return cupy_rnnt.torch.joint_rnnt_loss(*model, *joint[4:], **TANH, dropout=dropout, seed=1, reduction="none")

    with torch_backend.active():
        assert torch.autograd.gradcheck(loss, [torch_backend.put(array).requires_grad_() for array in joint[:4]])


@functools.cache
def trained_speech():
    vector = load_vector("trained_speech")
    joint = Joint(*(vector[name] for name in Joint._fields))
    return joint, vector["losses"], unfused(joint, blank=0, activation="tanh", long=True)


def test_a_trained_model(backend):
    joint, published, (losses, expected) = trained_speech()
    loss, grads = fused(backend, joint, blank=0)
    np.testing.assert_allclose(loss, published, rtol=0, atol=3e-5)
    np.testing.assert_allclose(loss, losses, rtol=0, atol=3e-5)
    for grad, wanted in zip(grads, expected, strict=True):
        np.testing.assert_allclose(grad, wanted, rtol=0, atol=1e-5)
