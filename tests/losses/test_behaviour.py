"""What the loss does with padding, empty input, infinities, NaN and unchecked values."""

import warnings

import numpy as np
import pytest
import torch

import cupy_rnnt
from cupy_rnnt import TDT, MultiBlank
from cupy_rnnt._cuda.device import CupyDevice
from cupy_rnnt.torch._devices import GpuTensors
from support.expectations import (
    FLOAT_TYPES,
    LAYOUTS,
    TOPOLOGIES,
    assert_close,
    assert_enumerated,
    assert_same_bits,
    in_layout,
    is_live,
    ragged_batch,
)
from support.front_ends import all_backends, on_emulator
from support.reference import by_enumeration, random_batch

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error:targets")


def assert_only_utterance_1_is_nan(losses, grad, expected):
    assert np.isnan(losses[1])
    assert np.isnan(grad[1].astype(np.float32)).any()
    assert_close(losses[::2], expected.losses[::2])
    assert_close(grad[::2], expected.grad[::2])


@pytest.mark.parametrize("from_log_probs", [False, True])
@pytest.mark.parametrize("filler", [np.nan, np.inf, -np.inf, 1e38])
def test_padding_is_never_used(backend, filler, from_log_probs):
    tight = ragged_batch()
    batch = tight._replace(
        logits=np.pad(tight.logits, ((0, 0), (0, 3), (0, 2), (0, 0))), targets=np.pad(tight.targets, ((0, 0), (0, 2)))
    )
    batch.logits[~is_live(batch)] = filler
    batch.targets[np.arange(5) >= batch.target_lengths[:, None]] = [-100, 0, 7, 2**31 - 1, -1, -(2**31), 0, 0, 99]
    _, grad = assert_enumerated(backend, batch, blank=0, from_log_probs=from_log_probs)
    assert not grad[~is_live(batch)].any()


@pytest.mark.parametrize(("columns", "positions"), [(3, 7), (6, 4)])
def test_targets_and_logits_may_be_padded_differently(backend, columns, positions):
    batch = ragged_batch()
    batch = batch._replace(
        logits=np.pad(batch.logits, ((0, 0), (0, 0), (0, positions - 4), (0, 0))),
        targets=np.pad(batch.targets, ((0, 0), (0, columns - 3))),
    )
    assert_enumerated(backend, batch, blank=0)


def test_an_utterance_gives_the_same_answer_alone(backend):
    """Not the same bits: the order of a row's sum may follow its address."""
    batch = ragged_batch(np.float64)
    losses, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction="none")
    loss, alone = backend.rnnt_loss_and_grad(
        batch.logits[1:2, :4, :2].copy(), batch.targets[1:2, :1], [4], [1], blank=0
    )
    assert_close(loss, losses[1])
    assert_close(alone, grad[1:2, :4, :2])


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("from_log_probs", [False, True])
def test_minus_infinity_forbids_an_arc_or_a_cell(backend, from_log_probs, dtype):
    batch = ragged_batch(dtype)
    batch.logits[0, 1, 1] = -np.inf
    batch.logits[1, 0, 0, batch.targets[1, 0]] = -np.inf
    batch.logits[2, 1, 0, 0] = -np.inf
    batch.logits[2, :, :, np.setdiff1d(range(1, 7), batch.targets[2])] = -np.inf
    losses, grad = assert_enumerated(backend, batch, blank=0, from_log_probs=from_log_probs)
    assert np.isfinite(losses).all()
    assert not grad[batch.logits == -np.inf].any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("scale", "shift"), [(30, 0), (1, 1e4), (1, -1e4), (1, 85), (1, -100), (0, 1e30), (0, -1e30)])
def test_shifted_logits(backend, scale, shift, dtype):
    batch = ragged_batch(dtype)
    assert_enumerated(backend, batch._replace(logits=batch.logits * scale + shift), blank=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [1e4, 1e8, 1e30])
def test_huge_logits(backend, scale, dtype):
    batch = ragged_batch(dtype)
    batch.logits[...] *= scale
    expected = by_enumeration(*batch, blank=0)
    losses, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction="none")
    assert_close(losses, expected.losses)
    assert np.abs(grad).max() <= 2  # Posteriors are capped at 1, and a cell has two arcs.
    accurate = expected.losses < 1e9
    np.testing.assert_allclose(grad[accurate], expected.grad[accurate], rtol=0, atol=3e-6)


def test_the_largest_float16_logits(backend):
    batch = ragged_batch(np.float16)
    batch.logits[...] = np.where(batch.logits > 0, 65504, -65504)
    assert_enumerated(backend, batch, blank=0)


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("cause", ["no frames", "no last blank", "a dead frame", "all dead"])
def test_an_utterance_with_no_alignment(backend, cause, zero_infinity):
    batch = ragged_batch()
    if cause == "no frames":
        batch.logit_lengths[1] = 0
    else:
        batch.logits[{"no last blank": (1, 3, 1, 0), "a dead frame": (1, 2), "all dead": 1}[cause]] = -np.inf
    expected = by_enumeration(*batch, blank=0)
    losses = np.array([expected.losses[0], 0 if zero_infinity else np.inf, expected.losses[2]])
    for reduction, reduced, divisor in [("none", losses, 1), ("mean", losses.mean(), 3)]:
        loss, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction=reduction, zero_infinity=zero_infinity)
        assert_close(loss, reduced)
        assert_close(grad, expected.grad / divisor)
        assert not grad[1].any()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("frames", "counts", "expected"), [([0, 0], [0, 0], [0, 0]), ([0, 0], [2, 0], [np.inf, 0]), ([], [], [])]
)
def test_no_frames_or_no_utterances(backend, frames, counts, expected, layout):
    batch, options = in_layout(random_batch(frames, counts, 4), layout)
    for reduction in ("none", "sum", "mean", "token_mean"):
        loss, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction=reduction, **options)
        assert loss.tolist() == (expected if reduction == "none" else sum(expected))
        assert (loss.dtype, grad.dtype, grad.shape) == (np.float32, np.float32, batch.logits.shape)


def test_an_empty_utterance_beside_others(backend):
    losses, grad = assert_enumerated(backend, random_batch([0, 3, 0], [0, 2, 0], 4), blank=0)
    assert not losses[::2].any()
    assert not np.signbit(losses).any()
    assert not grad[::2].any()


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("place", ["blank", "label", "unused class", "unreachable cell", "no path"])
def test_nan_or_infinity_in_a_live_cell_spoils_that_utterance_alone(backend, place, poison, dtype):
    batch = ragged_batch(dtype)
    batch.targets[1] = 2
    expected = by_enumeration(*batch, blank=0)
    if place == "unreachable cell":
        batch.logits[1, 0, 0, 0] = -np.inf
    if place == "no path":
        batch.logits[1, 3] = -np.inf
    batch.logits[1, 2, 0, {"blank": 0, "label": 2}.get(place, 6)] = poison
    losses, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction="none", zero_infinity=True)
    assert_only_utterance_1_is_nan(losses, grad, expected)
    assert not grad[~is_live(batch)].any()


@pytest.mark.parametrize("options", [{}, {"clamp": 0.1}, {"fastemit_lambda": 0.5}], ids=str)
@pytest.mark.parametrize("reduction", ["sum", "mean", "token_mean"])
def test_nan_survives_reductions_and_options(backend, reduction, options):
    batch = ragged_batch()
    batch.logits[1, 2, 0, 3] = np.nan
    loss, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction=reduction, zero_infinity=True, **options)
    assert np.isnan(loss)
    assert np.isnan(grad).any(axis=(1, 2, 3)).tolist() == [False, True, False]


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)
def test_nan_in_the_last_class_with_every_topology(backend, topology, poison):
    """For TDT, that class is a duration."""
    batch = ragged_batch(blank=-1, topology=topology)
    expected = by_enumeration(*batch, blank=-1, topology=topology)
    batch.logits[1, 3, 0, -1] = poison
    losses, grad = backend.rnnt_loss_and_grad(*batch, blank=-1, reduction="none", topology=topology)
    assert_only_utterance_1_is_nan(losses, grad, expected)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_from_log_probs_reads_only_the_emissions(backend, poison):
    batch = ragged_batch()
    batch.targets[...] = 2
    batch.logits[..., [1, 3, 4, 5, 6]] = poison
    batch.logits[np.arange(3), :, batch.target_lengths, 2] = poison  # No label follows the last.
    expected = by_enumeration(*batch, blank=0, from_log_probs=True)
    assert np.isfinite(assert_enumerated(backend, batch, blank=0, from_log_probs=True)[0]).all()
    batch.logits[1, 1, 0, 2] = poison
    losses, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction="none", from_log_probs=True)
    assert_only_utterance_1_is_nan(losses, grad, expected)


@pytest.mark.parametrize("options", [{}, {"clamp": 0.1}, {"from_log_probs": True}], ids=str)
def test_an_upstream_gradient_of_zero_drops_a_nan_utterance(backend, options):
    batch = ragged_batch()
    upstream = np.array([2, 0, -1], np.float32)
    expected = by_enumeration(*batch, blank=0, **options).grad * upstream[:, None, None, None]
    batch.logits[1] = np.nan
    _, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction="none", grad_output=upstream, **options)
    assert_close(grad, expected)
    assert not grad[1].any()
    assert not backend.rnnt_loss_and_grad(*batch, blank=0, grad_output=0.0, **options)[1].any()


@pytest.mark.parametrize("options", [{}, {"from_log_probs": True}, {"fastemit_lambda": 0.5, "clamp": 0.2}], ids=str)
@pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)
def test_a_label_equal_to_the_blank_warns_and_both_arcs_add(backend, topology, options):
    batch = ragged_batch(blank=3, topology=topology)
    batch.targets[2, 1] = 3
    with pytest.warns(UserWarning, match=r"targets\[2, 1\] is 3 \(utterance 2.*the blank.*blank=3") as caught:
        assert_enumerated(backend, batch, blank=3, topology=topology, **options)
    assert sum("the blank" in str(warning.message) for warning in caught) == 1


def test_the_blank_warning_points_at_the_caller_and_check_false_silences_it(backend):
    batch = ragged_batch(blank=-1)
    batch.targets[0, 0] = 6
    with pytest.warns(UserWarning, match="the blank") as caught, backend.active():
        loss = backend.module.rnnt_loss(*map(backend.put, batch), blank=-1)
    assert [warning.filename for warning in caught if "the blank" in str(warning.message)] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert backend.rnnt_loss(*batch, blank=-1, check=False) == backend.get(loss)


# 2^32 + 1 would be a valid value if it were narrowed to 32 bits.
_FAR_OUT = [-1, -(2**31), 2**31 - 1, 2**32 + 1, -(2**63), 2**63 - 1]
_JUST_OUT = {"targets": 7, "logit_lengths": 6, "target_lengths": 4, "band_starts": 4}


def _unchecked_calls(argument, layout):
    """Yield the arguments of calls in which one value of utterance 1 is out of range, and what the rest give."""
    batch, options = in_layout(ragged_batch(), layout)
    expected = by_enumeration(*batch, blank=0, **options)
    for value in (_JUST_OUT[argument], *_FAR_OUT):
        given = {**batch._asdict(), **options}
        given[argument] = given[argument].astype(np.int64)
        given[argument][(1, 0)[: given[argument].ndim]] = value
        positional = [given.pop(field) for field in batch._fields]
        yield positional, {**given, "blank": 0, "check": False}, expected


_UNCHECKED = [(name, layout) for name in _JUST_OUT for layout in ("padded", "band")]
_UNCHECKED.remove(("band_starts", "padded"))


@pytest.mark.parametrize(("argument", "layout"), _UNCHECKED)
def test_unchecked_bad_values_give_nan_for_that_utterance_alone(backend, argument, layout):
    for batch, options, expected in _unchecked_calls(argument, layout):
        losses, grad = backend.rnnt_loss_and_grad(*batch, reduction="none", zero_infinity=True, **options)
        assert_only_utterance_1_is_nan(losses, grad, expected)


@pytest.mark.parametrize(("argument", "layout"), _UNCHECKED)
def test_unchecked_bad_values_in_alignment_and_occupancy(array_backend, argument, layout):
    for batch, options, expected in _unchecked_calls(argument, layout):
        alignment = array_backend.rnnt_align(*batch, **options)
        occupancy = array_backend.rnnt_occupancy(*batch, **options)
        assert_close(alignment.scores, expected.scores * [1, np.nan, 1])
        assert alignment.frames.tolist() == [expected.frames[0].tolist(), [-1] * 3, expected.frames[2].tolist()]
        assert_close(occupancy[::2], expected.occupancy[::2])
        assert np.isnan(occupancy[1]).any()


if "emulator" in map(repr, all_backends()):

    @pytest.mark.parametrize(("argument", "layout"), _UNCHECKED)
    def test_unchecked_bad_values_reach_nothing_before_a_buffer(argument, layout):
        """The other tests have the faulting page after each buffer."""
        for batch, options, expected in _unchecked_calls(argument, layout):
            with on_emulator(side="start"):
                losses, grad = cupy_rnnt.rnnt_loss_and_grad(*batch, reduction="none", **options)
            assert_only_utterance_1_is_nan(losses, grad, expected)


@pytest.mark.parametrize(("topology", "label"), [(MultiBlank([2, 4, 8]), 3), (TDT([1, 2, 4]), 4)], ids=str)
def test_an_unchecked_label_that_is_a_big_blank_or_a_duration_gives_nan(backend, topology, label):
    batch = ragged_batch(blank=-1, topology=topology)
    expected = by_enumeration(*batch, blank=-1, topology=topology)
    batch.targets[1, 0] = label
    losses, grad = backend.rnnt_loss_and_grad(*batch, blank=-1, reduction="none", topology=topology, check=False)
    assert_only_utterance_1_is_nan(losses, grad, expected)


def test_an_unchecked_bad_label_in_packed_logits(backend):
    padded = ragged_batch()
    expected = by_enumeration(*padded, blank=0)
    padded.targets[1, 0] = 7
    losses, rows = backend.rnnt_loss_and_grad(*in_layout(padded, "packed")[0], blank=0, reduction="none", check=False)
    grad = np.zeros_like(padded.logits)
    grad[is_live(padded)] = rows
    assert_only_utterance_1_is_nan(losses, grad, expected)


@pytest.mark.parametrize("layout", ["padded", "band"])
def test_check_false_changes_no_bit_and_reads_nothing_back(backend, layout, monkeypatch):
    batch, options = in_layout(ragged_batch(), layout)
    checked = backend.rnnt_loss_and_grad(*batch, blank=0, reduction="token_mean", **options)
    for device in (CupyDevice, GpuTensors):
        monkeypatch.setattr(device, "to_host", lambda *_: pytest.fail("waited for the device"))
    unchecked = backend.rnnt_loss_and_grad(*batch, blank=0, reduction="token_mean", check=False, **options)
    assert_same_bits(unchecked, checked)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_the_same_call_twice_gives_the_same_bits(backend, dtype):
    batch = random_batch([20, 13], [35, 9], 29, dtype=dtype)
    first = backend.rnnt_loss_and_grad(*batch, blank=0)
    assert_same_bits(backend.rnnt_loss_and_grad(*batch, blank=0), first)
    assert_same_bits([backend.rnnt_loss(*batch, blank=0)], first[:1])


@pytest.mark.parametrize("transposed", [False, True])
def test_backward_twice_gives_the_same_bits(torch_backend, transposed):
    batch = ragged_batch()
    logits, *transcripts = map(torch_backend.put, batch)
    logits = (logits.mT.contiguous().mT if transposed else logits).requires_grad_()
    with torch_backend.active():
        loss = torch_backend.module.rnnt_loss(logits, *transcripts, blank=0, reduction="sum")
        first, second = (torch.autograd.grad(loss, logits, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert_close(torch_backend.get(second), by_enumeration(*batch, blank=0).grad)
    assert_same_bits([torch_backend.get(logits)], [batch.logits])


def test_double_backward_raises(torch_backend):
    logits, *transcripts = map(torch_backend.put, ragged_batch())
    with torch_backend.active():
        loss = torch_backend.module.rnnt_loss(logits.requires_grad_(), *transcripts, blank=0)
        (grad,) = torch.autograd.grad(loss, logits, create_graph=True)
        with pytest.raises(RuntimeError, match="second derivative"):
            grad.square().sum().backward()


def test_an_empty_batch_given_as_lists(backend):
    assert backend.rnnt_loss(np.zeros((0, 5, 3, 4), np.float32), [], [], [], blank=0, reduction="none").shape == (0,)


def test_a_confident_model_has_no_negative_loss(backend):
    logits = np.zeros((40, 100, 1, 5), np.float32)
    logits[..., 0] = np.linspace(20, 34, 40)[:, None, None]
    losses = backend.rnnt_loss(logits, np.zeros((40, 0), int), [100] * 40, [0] * 40, blank=0, reduction="none")
    assert 0 <= losses.min() <= losses.max() < 2e-5
