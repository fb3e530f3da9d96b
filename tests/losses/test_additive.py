"""The additive loss equals the plain loss of the sum that it never builds."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import cupy_rnnt
from support.joint_reference import TOPOLOGIES, assert_agree, backpropagate, bits, leaf, padding, random_joint
from support.reference import load_vector, relative_error


def random_sum(frames=(5, 3, 4), labels=(2, 2, 0), **options):
    """The positional arguments, with 11 classes. Pass ``blank=-1``."""
    joint = random_joint(frames, labels, size=11, **options)
    return [*joint[:2], *joint[4:]]


def additive(backend, inputs, **options):
    return backend.additive_rnnt_loss_and_grad(*inputs, **{"blank": -1, "reduction": "none", **options})


def summed(inputs, **options):
    encoder, predictor = leaves = [leaf(array) for array in inputs[:2]]
    return backpropagate(encoder[:, :, None] + predictor[:, None], leaves, inputs[2:], **{"blank": -1, **options})


def test_the_simple_loss_of_fast_rnnt(backend):
    vector = load_vector("fast_rnnt_simple")
    inputs = [vector[name] for name in ("am", "lm", "targets", "logit_lengths", "target_lengths")]
    loss, grads = additive(backend, inputs, blank=0)
    np.testing.assert_allclose(loss, vector["loss"], rtol=1e-5)
    np.testing.assert_allclose(grads[0], vector["grad_am"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(grads[1], vector["grad_lm"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)
@pytest.mark.parametrize("options", [{}, {"fastemit_lambda": 0.3, "delay_penalty": 0.2}], ids=["plain", "regularised"])
def test_topologies_and_options(backend, topology, options):
    inputs = random_sum((5, 3, 9), topology=topology)
    expected = summed(inputs, topology=topology, **options)
    assert_agree(additive(backend, inputs, topology=topology, **options), expected)
    alone = backend.additive_rnnt_loss(*inputs, blank=-1, topology=topology, **options)
    np.testing.assert_allclose(alone, expected[0].mean(), rtol=2e-5)


@pytest.mark.parametrize(("name", "blank", "label"), [("regular", 0, 3), ("multiblank", 5, 9), ("tdt", 2, 5)])
def test_any_blank_and_repeated_labels(backend, name, blank, label):
    inputs, options = random_sum(), {"topology": TOPOLOGIES[name], "blank": blank}
    inputs[2][...] = label
    assert_agree(additive(backend, inputs, **options), summed(inputs, **options))


@pytest.mark.parametrize(("name", "blank"), [("regular", 0), ("constrained", 4), ("multiblank", 5), ("tdt", 2)])
def test_a_label_that_is_the_blank(backend, name, blank):
    inputs, options = random_sum(), {"topology": TOPOLOGIES[name], "blank": blank, "fastemit_lambda": 0.3}
    inputs[2][...] = blank, 1
    with pytest.warns(UserWarning, match="which is the blank"):
        assert_agree(additive(backend, inputs, **options), summed(inputs, **options))


@pytest.mark.parametrize(("reduction", "factor"), [("sum", 1), ("mean", 1 / 3), ("token_mean", 1 / 4)])
def test_reductions(backend, reduction, factor):
    inputs = random_sum()
    losses, grads = summed(inputs, weights=-3 * factor)
    assert_agree(additive(backend, inputs, reduction=reduction, grad_output=-3.0), (losses.sum() * factor, grads))


@pytest.mark.parametrize("name", ["regular", "tdt"])
@pytest.mark.parametrize("gap", [120, 600, 730, 2000])
def test_peaks_that_disagree(backend, name, gap):
    """The product of the two softmaxes underflows float32 at 87 nats, and float64 at 708."""
    inputs = random_sum(topology=TOPOLOGIES[name])
    inputs[0][:, 1:, [0, 7]] += gap
    inputs[1][:, :2, [1, 9]] += gap
    inputs[0][:, 0, [1, 9]] -= gap
    # Float32 resolves a score of 2000 nats to 1e-4, and a posterior no better.
    for dtype, tolerance in (("f4", 2e-5 + gap * 2.0**-23), ("f8", 1e-10))[: 2 if name == "regular" else 1]:
        typed = [array.astype(dtype) for array in inputs[:2]] + inputs[2:]
        result = additive(backend, typed, topology=TOPOLOGIES[name])
        assert_agree(result, summed(typed, topology=TOPOLOGIES[name]), tolerance, min(tolerance, 2e-5))


@pytest.mark.parametrize("shift", [1e4, 1e30])
@pytest.mark.parametrize("topology", ["regular", cupy_rnnt.TDT([0, 1, 2])], ids=["regular", "tdt"])
def test_shifted_logits(backend, shift, topology):
    inputs = random_sum(topology=topology)
    inputs[0] += np.float32(shift)
    expected = summed([inputs[0] - np.float32(shift), *inputs[1:]], topology=topology)
    assert_agree(additive(backend, inputs, topology=topology), expected)


def test_errors_name_the_likely_mistake(backend):
    encoder, predictor, *transcripts = random_sum()
    for sides, message in [
        ((predictor, encoder), "encoder_logits and predictor_logits look swapped"),
        ((encoder.swapaxes(0, 1), predictor), "batch first"),
        ((encoder[..., 1:], predictor), "Project both"),
    ]:
        with pytest.raises(ValueError, match=message):
            additive(backend, [*sides, *transcripts])


def test_minus_infinity_forbids_arcs_and_kills_cells(backend):
    inputs = random_sum((5, 3, 4, 3), (2, 2, 1, 1))
    encoder, predictor, targets = inputs[:3]
    targets[...] = [2, 7]
    encoder[0, 1, 2] = predictor[0, 1, 5] = -np.inf
    encoder[1, 0, 1:-1] = predictor[1, 2, [0, -1]] = -np.inf
    encoder[2, 2] = -np.inf
    encoder[3, 1, :5] = predictor[3, 0, 5:] = -np.inf  # Neither row is dead, but their cell is.
    loss, grads = additive(backend, inputs)
    assert np.isposinf(loss).tolist() == [False, True, True, False]
    assert_agree((loss, grads), summed(inputs))
    assert not grads[0][np.isneginf(encoder)].any()
    assert not grads[1][np.isneginf(predictor)].any()


@pytest.mark.parametrize("side", [0, 1], ids=["encoder", "predictor"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_broken_logit_spoils_its_utterance_alone_until_it_is_dropped(backend, side, value):
    inputs, weights = random_sum(), np.float32([2, 0, 1])
    losses, expected = summed(inputs, weights=weights)
    inputs[side][1, 1, 4] = value
    loss, grads = additive(backend, inputs, zero_infinity=True, grad_output=np.float32([2, 1, 1]))
    assert np.isnan(loss[1])
    np.testing.assert_allclose(loss[::2], losses[::2], rtol=2e-5)
    for grad, dropped, wanted in zip(grads, additive(backend, inputs, grad_output=weights)[1], expected, strict=True):
        assert np.isnan(grad[1]).any()
        assert relative_error(grad[::2], wanted[::2]) < 2e-5
        assert relative_error(dropped, wanted) < 2e-5
        assert not dropped[1].any()


@pytest.mark.parametrize("name", ["regular", "constrained", "tdt"])
@pytest.mark.parametrize("columns", [2, 4, 6])
def test_padding_is_never_used(backend, name, columns):
    topology = TOPOLOGIES[name]
    inputs = [*random_sum((7, 7, 7), (4, 4, 4), topology=topology)[:3], np.array([5, 3, 4]), np.array([2, 1, 0])]
    expected = summed(inputs, topology=topology)
    late, beyond = padding(*inputs[:2], *inputs[3:])
    inputs[0][late] = inputs[1][beyond] = np.nan
    inputs[2][beyond[:, 1:]] = -100
    inputs[2] = np.pad(inputs[2], ((0, 0), (0, 2)), constant_values=999)[:, :columns]
    loss, grads = additive(backend, inputs, topology=topology)
    assert_agree((loss, grads), expected)
    assert not grads[0][late].any()
    assert not grads[1][beyond].any()


@pytest.mark.parametrize(
    ("dtypes", "tolerance"),
    [
        ((np.float16, np.float16), 2**-11),
        ((ml_dtypes.bfloat16, ml_dtypes.bfloat16), 2**-8),
        ((ml_dtypes.bfloat16, np.float32), 2**-8),
        ((np.float32, np.float64), 1e-7),
        ((np.float64, np.float64), 1e-12),
    ],
    ids=["float16", "bfloat16", "mixed", "mixed_double", "float64"],
)
def test_types(backend, dtypes, tolerance):
    inputs = random_sum(dtype="f8")
    inputs[:2] = [np.asfortranarray(array.astype(dtype)) for array, dtype in zip(inputs, dtypes, strict=False)]
    loss, grads = additive(backend, inputs)
    assert loss.dtype == (np.float64 if np.float64 in dtypes else np.float32)
    assert tuple(grad.dtype for grad in grads) == dtypes
    assert_agree((loss, grads), summed(inputs), tolerance, min(tolerance, 2e-5))


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_utterances_with_no_alignment_or_no_frames(backend, zero_infinity):
    inputs = random_sum((4, 2, 0, 0), (2, 3, 1, 0))
    losses, expected = summed(inputs, topology="modified")
    loss, grads = additive(backend, inputs, topology="modified", zero_infinity=zero_infinity)
    assert_agree((loss, grads), (np.nan_to_num(losses, posinf=0) if zero_infinity else losses, expected))
    assert not any(grad[1:].any() for grad in grads)


@pytest.mark.parametrize(
    ("frames", "labels"), [((), ()), ((0, 0), (0, 2)), ((3, 1), (0, 0))], ids=["no_batch", "no_frames", "no_labels"]
)
def test_empty_axes(backend, frames, labels):
    inputs = random_sum(frames, labels)
    assert_agree(additive(backend, inputs), summed(inputs))


def test_a_label_equal_to_the_blank_warns_and_gets_the_true_gradient(backend):
    inputs = random_sum()
    inputs[2][1, 0] = 10
    with pytest.warns(UserWarning, match=r"targets\[1, 0\]") as caught:
        assert_agree(additive(backend, inputs), summed(inputs))
    assert sum("targets" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(("index", "value"), [(2, 11), (2, -1), (2, 8), (3, 6), (3, -1), (4, 3), (4, -1)])
def test_a_value_out_of_range_is_refused_or_gives_nan_unchecked(backend, index, value):
    """Class 8 is a big blank."""
    topology = TOPOLOGIES["multiblank"]
    inputs = random_sum(topology=topology)
    losses, expected = summed(inputs, topology=topology)
    inputs[index][1] = value
    with pytest.raises(ValueError, match=rf"\[1.* is {value}.*utterance 1"):
        additive(backend, inputs, topology=topology)
    loss, grads = additive(backend, inputs, topology=topology, check=False)
    assert np.isnan(loss[1])
    np.testing.assert_allclose(loss[::2], losses[::2], rtol=2e-5)
    for grad, wanted in zip(grads, expected, strict=True):
        assert np.isnan(grad[1]).any()
        assert relative_error(grad[::2], wanted[::2]) < 2e-5


@pytest.mark.parametrize(
    ("shape", "message"),
    [((3, 3, 12), "same B and V"), ((2, 3, 11), "same B and V"), ((3, 1, 3, 11), "got"), ((3, 2, 11), "not U")],
)
def test_wrong_shapes(backend, shape, message):
    inputs = random_sum()
    inputs[1] = np.zeros(shape, np.float32)
    with pytest.raises(ValueError, match=f"predictor_logits.*{message}"):
        additive(backend, inputs)


def test_the_same_bits_from_any_kind_of_integers(backend):
    inputs = random_sum((12, 9), (7, 5))
    first = bits(additive(backend, inputs))
    assert bits(additive(backend, inputs[:2] + [array.tolist() for array in inputs[2:]])) == first
    assert bits(additive(backend, inputs[:2] + [array.astype(np.uint8) for array in inputs[2:]])) == first


def test_the_sum_is_never_built():
    joint = random_joint((300,), (199,), size=500)
    tracemalloc.start()
    try:
        cupy_rnnt.additive_rnnt_loss_and_grad(*joint[:2], *joint[4:], blank=-1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 300 * 200 * 500 * 4 / 4
