"""The fused joiner on awkward, empty, broken and wrong inputs."""

import numpy as np
import pytest

from support.joint_reference import ACTIVATIONS, TOPOLOGIES, Joint, assert_agree, bits, padding, random_joint, unfused
from support.reference import relative_error

TANH = {"blank": -1, "activation": "tanh"}


def fused(backend, joint, **options):
    return backend.joint_rnnt_loss_and_grad(*joint, **{**TANH, "reduction": "none", **options})


@pytest.mark.parametrize("name", ["regular", "constrained", "tdt"])
@pytest.mark.parametrize("filler", [np.nan, np.inf])
def test_padding_is_never_used(backend, name, filler):
    options = {"topology": TOPOLOGIES[name]}
    joint = random_joint((7, 7, 7), (4, 4, 4), **options)
    joint = joint._replace(logit_lengths=np.array([5, 3, 4]), target_lengths=np.array([2, 1, 0]))
    expected = unfused(joint, **TANH, **options)
    late, beyond = padding(*joint[:2], *joint[5:])
    joint.encoder_out[late] = joint.predictor_out[beyond] = filler
    joint.targets[beyond[:, 1:]] = -100
    loss, grads = fused(backend, joint, **options)
    assert_agree((loss, grads), expected)
    assert not grads[0][late].any()
    assert not grads[1][beyond].any()


@pytest.mark.parametrize("columns", [2, 6])
def test_targets_may_be_padded_differently_from_the_predictor(backend, columns):
    joint = random_joint((5, 3), (4, 4))._replace(target_lengths=np.array([2, 1]))
    targets = np.pad(joint.targets, ((0, 0), (0, 2)))[:, :columns]
    assert_agree(fused(backend, joint._replace(targets=targets)), unfused(joint, **TANH))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("side", [0, 1], ids=["encoder", "predictor"])
def test_nan_in_a_live_cell_spoils_its_utterance_and_the_shared_weights(backend, activation, side):
    joint = random_joint()
    losses, expected = unfused(joint, blank=-1, activation=activation)
    joint[side][1, 2, 4] = np.nan
    loss, grads = fused(backend, joint, activation=activation, zero_infinity=True, min_occupancy=0.0)
    assert np.isnan(loss[1])
    np.testing.assert_allclose(loss[::2], losses[::2], rtol=2e-5)
    for grad, wanted in zip(grads[:2], expected[:2], strict=True):
        assert np.isnan(grad[1]).any()
        assert relative_error(grad[::2], wanted[::2]) < 2e-5
    assert np.isnan(grads[2]).any()
    assert np.isnan(grads[3]).any()


def test_nan_in_a_cell_on_no_path_is_not_skipped(backend):
    joint = random_joint((2, 3), (3, 1))
    joint.predictor_out[0, 3, 0] = np.nan
    loss, grads = fused(backend, joint, topology="modified", zero_infinity=True, min_occupancy=0.5)
    assert np.isnan(loss).tolist() == [True, False]
    assert np.isnan(grads[2]).any()


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_an_infinite_logit_gives_nan(backend, dtype):
    joint = random_joint(dtype=dtype)
    joint.bias[3] = np.inf
    loss, grads = fused(backend, joint, zero_infinity=True)
    assert np.isnan(loss).all()
    assert all(np.isnan(grad).any() for grad in grads)


def test_an_upstream_gradient_of_zero_drops_a_nan_utterance(backend):
    joint, weights = random_joint(), np.float32([2, 0, 1])
    _, expected = unfused(joint, **TANH, weights=weights)
    joint.encoder_out[1] = np.nan
    _, grads = fused(backend, joint, grad_output=weights)
    assert all(relative_error(*pair) < 2e-5 for pair in zip(grads, expected, strict=True))
    assert not grads[0][1].any()
    assert not grads[1][1].any()
    assert not any(grad.any() for grad in fused(backend, joint, reduction="sum", grad_output=0.0)[1])


def test_a_bias_of_minus_infinity_forbids_its_class(backend):
    joint = random_joint()
    joint.targets[...] = [[1, 2], [4, 3], [3, 3]]
    joint.bias[3] = -np.inf
    loss, grads = fused(backend, joint)
    assert np.isposinf(loss).tolist() == [False, True, False]
    assert_agree((loss, grads), unfused(joint, **TANH))
    assert not grads[2][3].any()
    assert grads[3][3] == 0


def test_huge_logits(backend):
    joint = random_joint()
    joint.weight[...] *= 1e8
    loss, grads = fused(backend, joint)
    np.testing.assert_allclose(loss, unfused(joint, **TANH)[0], rtol=2e-5)
    assert all(np.isfinite(grad).all() for grad in grads)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_utterances_with_no_alignment_or_no_frames(backend, zero_infinity):
    joint = random_joint((4, 2, 0, 0), (2, 3, 1, 0))
    losses, expected = unfused(joint, **TANH, topology="modified")
    assert losses[1:].tolist() == [np.inf, np.inf, 0]
    loss, grads = fused(backend, joint, topology="modified", zero_infinity=zero_infinity)
    assert_agree((loss, grads), (np.nan_to_num(losses, posinf=0) if zero_infinity else losses, expected))
    assert not grads[0][1:].any()
    assert not grads[1][1:].any()


@pytest.mark.parametrize(
    ("frames", "labels", "losses"), [((), (), []), ((0, 0), (0, 2), [0, np.inf])], ids=["no_batch", "no_frames"]
)
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_nothing_to_compute(backend, frames, labels, losses, dtype):
    joint = random_joint(frames, labels, dtype=dtype)
    loss, grads = fused(backend, joint)
    assert loss.tolist() == losses
    assert [grad.shape for grad in grads] == [array.shape for array in joint[:4]]
    assert not any(grad.any() for grad in grads)
    assert backend.joint_rnnt_loss(*joint, **TANH, zero_infinity=True) == 0


def _unaligned(array):
    shifted = np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
    shifted[...] = array
    return shifted


LAYOUTS = {
    "transposed": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "unaligned": _unaligned,
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape) if array.ndim == 3 else array,
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-5), ("f2", 2e-3)])
def test_memory_layouts(backend, layout, dtype, tolerance):
    joint = random_joint(size=8, classes=16, dtype=dtype)
    joint = Joint(*map(layout, joint[:4]), *joint[4:])
    assert_agree(fused(backend, joint), unfused(joint, **TANH), tolerance)


@pytest.mark.parametrize("kind", ["list", "uint8", "int16", "int64", "strided"])
def test_integers_of_any_kind(backend, kind):
    joint = random_joint()
    convert = {"list": np.ndarray.tolist, "strided": LAYOUTS["strided"]}.get(kind, lambda array: array.astype(kind))
    assert bits(fused(backend, (*joint[:4], *map(convert, joint[4:])))) == bits(fused(backend, joint))


def test_a_label_equal_to_the_blank_warns_and_gets_the_true_gradient(backend):
    joint = random_joint()
    joint.targets[1, 0] = 10
    with pytest.warns(UserWarning, match=r"targets\[1, 0\]"):
        assert_agree(fused(backend, joint), unfused(joint, **TANH))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("targets", 11),
        ("targets", -1),
        ("logit_lengths", 6),
        ("logit_lengths", -1),
        ("target_lengths", 3),
        ("target_lengths", -1),
    ],
)
def test_a_value_out_of_range_is_refused_or_gives_nan_unchecked(backend, name, value):
    joint = random_joint()
    losses, expected = unfused(joint, **TANH)
    getattr(joint, name)[1] = value
    with pytest.raises(ValueError, match=rf"{name}\[1.* is {value}.*utterance 1"):
        fused(backend, joint)
    loss, grads = fused(backend, joint, check=False)
    assert np.isnan(loss[1])
    assert np.isnan(grads[2]).any()
    np.testing.assert_allclose(loss[::2], losses[::2], rtol=2e-5)
    assert relative_error(grads[0][::2], expected[0][::2]) < 2e-5


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("encoder_out", (3, 5, 9), "width 9.*predictor_out 6.*project"),
        ("predictor_out", (3, 3, 9), "width 6.*predictor_out 9.*project"),
        ("weight", (6, 11), "transposed"),
        ("bias", (10,), "bias has 10.*weight has 11"),
        ("bias", (1, 11), r"bias must be \[V\]"),
        ("encoder_out", (3, 5, 1, 6), r"encoder_out must be \[B, T, H\]"),
        ("predictor_out", (2, 3, 6), "3 utterances.*predictor_out has 2"),
        ("predictor_out", (3, 2, 6), r"predictor_out has 2.*U \+ 1, not U"),
        ("encoder_out", (3, 4, 6), r"logit_lengths\[0\] is 5.*encoder_out has only 4"),
    ],
)
def test_wrong_shapes(backend, name, shape, message):
    with pytest.raises(ValueError, match=message):
        fused(backend, random_joint()._replace(**{name: np.zeros(shape, np.float32)}))


@pytest.mark.parametrize("name", Joint._fields)
def test_wrong_types(backend, name):
    joint = random_joint()
    array = getattr(joint, name)
    with pytest.raises(TypeError, match=name):
        backend.joint_rnnt_loss(*joint._replace(**{name: array.astype("i4" if array.dtype == "f4" else "f4")}), **TANH)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("activation", "softmax"),
        ("activation", np.tanh),
        ("blank", 11),
        ("dropout", 1.0),
        ("dropout", -0.1),
        ("dropout", np.nan),
        ("seed", 1.5),
        ("seed", 2**64),
        ("min_occupancy", -1e-3),
        ("min_occupancy", 1),
        ("chunk_bytes", 0),
        ("chunk_bytes", "1GB"),
        ("band_width", 2),
        ("band_starts", [[0] * 5] * 3),
    ],
    ids=lambda value: str(value)[:14],
)
def test_wrong_options(backend, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        fused(backend, random_joint(), **{name: value})


@pytest.mark.parametrize("given", TANH)
def test_blank_and_activation_have_no_default(backend, given):
    (missing,) = set(TANH) - {given}
    with pytest.raises(TypeError, match=missing):
        backend.joint_rnnt_loss(*random_joint(), **{given: TANH[given]})
