"""The fused joiner under autocast, with any upstream gradient, and where the screen and a matmul round differently."""

import ml_dtypes
import numpy as np
import pytest
import torch

import cupy_rnnt
from support import screen
from support.joint_reference import TOPOLOGIES, assert_agree, bits, random_joint, trained_joint, unfused
from support.reference import relative_error

TANH = {"blank": -1, "activation": "tanh"}


def fused(backend, joint, **options):
    return backend.joint_rnnt_loss_and_grad(*joint, **{**TANH, "reduction": "none", **options})


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_autocast_to_float32_is_full_precision(torch_backend, dtype):
    joint = random_joint(size=32, dtype=dtype)
    with torch_backend.autocast(torch.float32):
        np.testing.assert_allclose(fused(torch_backend, joint)[0], unfused(joint, **TANH)[0], rtol=2e-6)


UPSTREAMS = [1e-30, 1e-6, 65536, -1e26, [1e-6, 1, 65536], [3e-20, -1e-20, 0]]


@pytest.mark.parametrize("upstream", UPSTREAMS, ids=str)
@pytest.mark.parametrize("size", [16, 19])
def test_under_float16_autocast_the_upstreams_size_costs_no_accuracy(torch_backend, upstream, size):
    joint = random_joint(size=size)
    with torch_backend.autocast(torch.float16):
        _, grads = fused(torch_backend, joint, grad_output=upstream, chunk_bytes=1000)
    weights, largest = np.broadcast_to(upstream, 3), np.abs(upstream).max()
    _, expected = unfused(joint, **TANH, weights=weights / largest)
    for found, true in zip(grads[2:], expected[2:], strict=True):
        assert relative_error(found.astype("f8") / largest, true) < 2e-3
    for b, weight in enumerate(weights):  # Each utterance's own gradients, however small beside the others'.
        for found, true in zip(grads[:2], expected[:2], strict=True):
            assert relative_error(found[b].astype("f8") / largest, true[b]) < 2e-3 if weight else not found[b].any()


@pytest.mark.parametrize("scale", [1e-3, 3000])
def test_under_float16_autocast_a_loss_scale_overflows_nothing_for_any_weights(torch_backend, scale):
    joint = random_joint(size=16)
    joint = joint._replace(weight=joint.weight * scale, encoder_out=joint.encoder_out / scale / 10)
    joint = joint._replace(predictor_out=joint.predictor_out / scale / 10).astype("f2").astype("f4")
    with torch_backend.autocast(torch.float16):
        _, grads = fused(torch_backend, joint, activation="identity", grad_output=65536)
    for found, true in zip(grads, unfused(joint, blank=-1, activation="identity", weights=65536)[1], strict=True):
        assert relative_error(found, true) < 2e-3


def test_in_float16_an_upstream_without_a_path_counts_for_nothing_and_a_nan_one_shows(torch_backend):
    joint, options = random_joint((5, 1, 4), (2, 2, 1)), {"topology": "modified"}
    with torch_backend.autocast(torch.float16):
        plain = fused(torch_backend, joint, **options, grad_output=[1, 0, 2])
        assert bits(fused(torch_backend, joint, **options, grad_output=[1, np.inf, 2])) == bits(plain)
        _, grads = fused(torch_backend, joint, **options, grad_output=[1, 0, np.nan])
    np.testing.assert_allclose(grads[0][0], plain[1][0][0], rtol=1e-6)
    assert all(np.isnan(grad).any() for grad in (grads[0][2], grads[2], grads[3]))


def with_a_large_bias(joint):
    joint.bias[...] += 10_000


def with_large_units_that_cancel(joint):
    """Each is nearly 1, and how the two round decides between the blank and the labels."""
    joint.encoder_out[..., 2:4], joint.predictor_out[..., 2:4] = 0, 0
    joint.encoder_out[..., 2:4] = 1 + np.random.default_rng(0).integers(0, 2, (*joint.encoder_out.shape[:2], 2)) / 128
    joint.predictor_out[..., 2:4] = 2.0**-8 * np.random.default_rng(1).uniform(
        0.5, 1.5, joint.predictor_out[..., :2].shape
    )
    joint.weight[:, 2:4], joint.weight[-1, 2:4] = 0, (8192, -8192)


@pytest.mark.parametrize("activation", ["tanh", "hardtanh"])
@pytest.mark.parametrize("spoil", [with_a_large_bias, with_large_units_that_cancel])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_the_screen_scores_wherever_a_half_types_rounding_could_matter(torch_backend, dtype, spoil, activation):
    joint = trained_joint(margin=12)
    spoil(joint)
    joint.encoder_out[..., 2:4] /= 2
    joint.predictor_out[..., 2:4] /= 2
    joint, options = joint.astype(dtype), {"activation": activation}
    with screen.forced():
        screened = torch_backend.joint_rnnt_loss(*joint, blank=-1, reduction="none", **options)
    np.testing.assert_allclose(screened, fused(torch_backend, joint, min_occupancy=0, **options)[0], rtol=2e-6)


@pytest.mark.parametrize("name", ["regular", "tdt"])
def test_and_wherever_float32s_could(backend, name):
    joint, options = trained_joint(margin=12, topology=TOPOLOGIES[name]), {"topology": TOPOLOGIES[name]}
    joint.bias[...] += 3e8
    with screen.forced():
        screened = fused(backend, joint, **options)
    assert_agree(screened, fused(backend, joint, **options, min_occupancy=0))


@pytest.mark.parametrize("dropout", [0, 0.05])
@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "relu"])
@pytest.mark.parametrize("offset", [0, 19, 45, 1000])
def test_large_inputs_that_cancel_leave_the_screen_right_and_in_use(array_backend, activation, offset, dropout):
    """The screen takes exponentials of each side apart, or for ReLU a maximum of the two."""
    joint = trained_joint((70, 60), (58, 46), margin=16, size=70)
    if activation != "tanh":  # Eight units steer, so that dropout leaves some.
        joint.bias[-1] += 16
        joint.weight[-1, 0] *= 2 if activation == "sigmoid" else 1
    for array in joint[:2]:
        array[..., 1:8] = array[..., :1]
    joint.weight[:, :8] = joint.weight[:, :1] / 8
    joint.encoder_out[..., 40:45] += offset
    joint.predictor_out[..., 40:45] -= offset
    options = {"activation": activation, "dropout": dropout, "seed": 2}
    with screen.forced(), screen.rounds_of_scoring() as rounds:
        found = fused(array_backend, joint, **options)
    assert np.sum(rounds) < sum(screen.live_cells(joint)) / 3
    assert_agree(found, fused(cupy_rnnt, joint.astype("f8"), **options))
