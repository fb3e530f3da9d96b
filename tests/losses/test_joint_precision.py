"""The fused joiner under autocast, with any upstream gradient, and where the screen and a matmul round differently."""

import ml_dtypes
import numpy as np
import pytest
import torch

import cupy_rnnt
from cupy_rnnt._core.options import parse_options
from cupy_rnnt._losses import screening
from cupy_rnnt._losses.chunks import JointModel
from cupy_rnnt._losses.fused import OCCUPANCY, open_ledger
from cupy_rnnt._losses.operation import described
from cupy_rnnt.torch import _devices
from support import screen
from support.joint_reference import TOPOLOGIES, assert_agree, bits, random_joint, trained_joint, unfused
from support.reference import relative_error

TANH = {"blank": -1, "activation": "tanh"}


def fused(backend, joint, **options):
    return backend.joint_rnnt_loss_and_grad(*joint, **{**TANH, "reduction": "none", **options})


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.filterwarnings("ignore:In CPU autocast")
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


def test_in_float16_a_rare_class_keeps_its_gradient_beside_large_weights(torch_backend):
    joint = random_joint(size=16)
    joint.targets[joint.targets == 0] = 1
    joint.encoder_out[..., 0] = joint.predictor_out[..., 0] = 0
    joint.weight[:, 0], joint.bias[0] = 60, -18
    joint = joint.astype("f2").astype("f4")
    with torch_backend.autocast(torch.float16):
        _, grads = fused(torch_backend, joint)
    rare = unfused(joint, **TANH)[1][2][0]
    assert np.abs(rare).max() < 1e-7
    assert relative_error(grads[2][0], rare) < 2e-2  # Its logits round to 1/64.


def test_in_float16_neither_an_unused_bias_nor_an_infinite_upstream_spreads(torch_backend):
    joint = random_joint()
    joint.targets[joint.targets == 0] = 1
    joint.bias[0] = 1e5
    with torch_backend.autocast(torch.float16):
        _, grads = fused(torch_backend, joint, from_log_probs=True, grad_output=[1, np.inf, 1])
    assert relative_error(grads[0][0], unfused(joint, **TANH, from_log_probs=True)[1][0][0]) < 2e-3
    assert not grads[0][1, joint.logit_lengths[1] :].any()


def bounds_and_scores(torch_backend, joint, **options):
    """Every emission after the screen, and again once every cell is scored, in the backend's own order."""
    given = {name: torch_backend.put(array) for name, array in joint._asdict().items()}
    with torch_backend.active():
        backend = _devices.backend_for(given["weight"])
        with backend.scope():
            problem, buffers = described(OCCUPANCY, backend.device, given, parse_options(blank=-1, **options))
            model = JointModel(backend, problem, buffers)
            ledger = open_ledger(model, buffers)

            def emissions(lattice=ledger.lattice):
                if not torch_backend.is_cuda:
                    return lattice.scores.copy()
                start = lattice.fields.emissions - lattice.memory.data_ptr()
                size = 8 * problem.graph.emissions * problem.batch * lattice.fields.slots
                return torch_backend.get(lattice.memory[start : start + size]).view("f8").copy()

            ledger.screen(model.joiner, model.layer)
            bounds = emissions()
            screening.score_everything(model, ledger)
            return bounds, emissions()


@pytest.mark.parametrize(("activation", "name"), [("tanh", "regular"), ("relu", "tdt")])
@pytest.mark.parametrize("large", ["bias", "weight"])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_no_bound_is_below_the_score_that_a_matmul_rounds(torch_backend, dtype, large, activation, name):
    """With one label and the blank, the screen's softmax is the whole one, so rounding is the only difference."""
    topology = TOPOLOGIES[name]
    joint = random_joint((50,), (22,), size=64, classes=7 if name == "tdt" else 2, topology=topology)
    if large == "bias":
        joint.bias[...] += 300
    else:  # Pairs of large terms that nearly cancel.
        for array in joint[:2]:
            array[..., 1::2] = array[..., ::2] * 1.01
        joint.weight[:, 1::2] = -joint.weight[:, ::2]
        joint.weight[...] *= 300
    options = {"activation": activation, "topology": topology, "dropout": 0.1 * (large == "bias")}
    bounds, scores = bounds_and_scores(torch_backend, joint.astype(dtype), **options)
    assert np.count_nonzero(bounds > scores) > 50 * 22
    assert not (bounds < scores - 1e-6).any()


def test_so_the_loss_is_the_unscreened_one_however_coarse_the_logits(torch_backend):
    joint = trained_joint((90,), (70,), margin=20)
    joint.bias[...] += 10_000
    joint = joint.astype(ml_dtypes.bfloat16)
    with screen.forced():
        screened = torch_backend.joint_rnnt_loss(*joint, **TANH, reduction="none")
    np.testing.assert_allclose(screened, fused(torch_backend, joint, min_occupancy=0)[0], rtol=2e-6)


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
