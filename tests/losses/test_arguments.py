"""The types and memory layouts that the loss accepts, the upstream gradient, and where the gradient goes."""

import ml_dtypes
import numpy as np
import pytest
import torch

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
from support.front_ends import TorchFrontEnd
from support.reference import by_enumeration, random_batch

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class OnlyDLPack:
    """An array of a library that the package has never heard of."""

    def __init__(self, backend, array):
        self.tensor = TorchFrontEnd("torch-cuda" if backend.device == "cuda" else "torch").put(array)

    def __dlpack__(self, **keywords):
        return self.tensor.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


class OldDLPack(OnlyDLPack):
    """From before the protocol had versions."""

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)


def every_other(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


def at_byte(array, offset):
    memory = np.zeros(array.nbytes + 32, np.uint8)
    moved = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 16 + offset)
    moved[...] = array
    return moved


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


# Each returns the same values, stored differently.
WRITABLE_VIEWS = {
    "every other class": every_other,
    "cut from a larger array": lambda x: np.pad(x, 1)[1:-1, 1:-1, 1:-1, 1:-1],
    "time first": lambda x: x.swapaxes(0, 1).copy().swapaxes(0, 1),
    "column-major": np.asfortranarray,
    "reversed": lambda x: x[:, ::-1, :, ::-1].copy()[:, ::-1, :, ::-1],
    "one element off a vector": lambda x: at_byte(x, x.itemsize),
    "one byte off an element": lambda x: at_byte(x, 1),
}
VIEWS = {**WRITABLE_VIEWS, "read-only": read_only}


@pytest.mark.parametrize("from_log_probs", [False, True])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_float_types(backend, dtype, from_log_probs):
    batch = random_batch([5, 4], [3, 1], 37, dtype=dtype)
    losses, grad = assert_enumerated(backend, batch, blank=0, from_log_probs=from_log_probs)
    assert losses.dtype == (np.float64 if dtype == np.float64 else np.float32)
    assert grad.dtype == dtype
    assert backend.rnnt_loss(*batch, blank=0).dtype == losses.dtype


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_autocast_changes_nothing(torch_backend, dtype):
    batch = ragged_batch(dtype)
    with torch.autocast(torch_backend.device, torch.bfloat16):
        inside = torch_backend.rnnt_loss_and_grad(*batch, blank=0)
    assert_same_bits(inside, torch_backend.rnnt_loss_and_grad(*batch, blank=0))


def test_float16_is_rounded_only_after_the_upstream_gradient(backend):
    batch = ragged_batch(np.float16)
    batch.targets[...] = 1
    batch.logits[..., 6] = -15
    unscaled = by_enumeration(*batch, blank=0).grad[..., 6]
    assert unscaled.max() < 1e-6  # A few steps of the smallest float16.
    _, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction="sum", grad_output=32768.0)
    np.testing.assert_allclose(grad[..., 6].astype(np.float64), 32768 * unscaled, rtol=5e-4, atol=6e-8)


def test_a_float16_gradient_that_overflows_is_infinite(backend):
    """A loss scaler relies on it."""
    batch = ragged_batch(np.float16)
    expected = by_enumeration(*batch, blank=0).grad * 2.0**20
    _, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction="sum", grad_output=2.0**20)
    assert np.isinf(grad).any()
    np.testing.assert_array_equal(np.isinf(grad), np.abs(expected) >= 65520)


@pytest.mark.parametrize("dtype", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)])
def test_integer_types(backend, dtype):
    batch, options = in_layout(ragged_batch(), "band")
    expected = backend.rnnt_loss_and_grad(*batch, blank=0, **options)
    *transcripts, starts = (array.astype(dtype) for array in (*batch[1:], options["band_starts"]))
    assert_same_bits(backend.rnnt_loss_and_grad(batch.logits, *transcripts, blank=0, band_starts=starts), expected)


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize(("dtype", "most"), [(np.int8, 127), (np.uint8, 255)])
def test_narrow_integers_at_their_limit(backend, dtype, most, layout):
    padded = random_batch([most, 2], [1, most], 2)
    batch, _ = in_layout(padded, layout)
    narrow = (array.astype(dtype) for array in batch[1:])
    losses = backend.rnnt_loss(batch.logits, *narrow, blank=0, reduction="none")
    assert_close(losses, backend.rnnt_loss(padded.logits.astype(np.float64), *padded[1:], blank=0, reduction="none"))


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(np.ndarray.tolist, id="lists"),
        pytest.param(lambda x: tuple(x.tolist()), id="tuples"),
        pytest.param(every_other, id="strided"),
        pytest.param(np.asfortranarray, id="column-major"),
        pytest.param(lambda x: x[::-1].copy()[::-1], id="reversed"),
        pytest.param(lambda x: at_byte(x, 1), id="unaligned"),
        pytest.param(torch.from_numpy, id="tensors on the CPU"),
    ],
)
def test_integer_containers(backend, convert):
    batch, options = in_layout(ragged_batch(), "band")
    expected = backend.rnnt_loss_and_grad(*batch, blank=0, **options)
    *transcripts, starts = map(convert, (*batch[1:], options["band_starts"]))
    assert_same_bits(backend.rnnt_loss_and_grad(batch.logits, *transcripts, blank=0, band_starts=starts), expected)


@pytest.mark.parametrize("convert", [read_only, every_other, lambda x: x.astype(">i4")], ids=["plain", "strided", ">"])
def test_numpy_integers_beside_logits_on_any_device(backend, convert):
    batch = ragged_batch()
    with backend.active():
        losses = backend.module.rnnt_loss(
            backend.put(batch.logits), *map(convert, batch[1:]), blank=0, reduction="none"
        )
    assert_close(backend.get(losses), by_enumeration(*batch, blank=0).losses)


def test_broadcast_integers(backend):
    batch = random_batch([4] * 3, [2] * 3, 5)
    integers = (np.broadcast_to(array[:1], array.shape) for array in batch[1:])
    assert_enumerated(backend, (batch.logits, *integers), blank=0)


def test_empty_lists_as_targets(backend):
    batch = random_batch([3, 2], [0, 0], 5)
    losses = backend.rnnt_loss(batch.logits, [[], []], [3, 2], [0, 0], blank=0, reduction="none")
    assert_close(losses, by_enumeration(*batch, blank=0).losses)


def test_numpy_scalars_as_options(backend):
    batch = ragged_batch(blank=-1)
    options = {"blank": np.int64(-1), "from_log_probs": np.True_, "clamp": np.float32(0.25), "delay_penalty": 1}
    assert_enumerated(backend, batch, **options)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_logits_stored_in_any_way(backend, view, dtype):
    batch = random_batch([4, 3], [2, 1], 21, dtype=dtype)
    assert_enumerated(backend, batch._replace(logits=view(batch.logits)), blank=0)


@pytest.mark.parametrize("axis", range(4))
def test_broadcast_logits(backend, axis):
    batch = ragged_batch()
    logits = np.broadcast_to(batch.logits.take([0], axis), batch.logits.shape)
    assert_enumerated(backend, batch._replace(logits=logits), blank=0)


@pytest.mark.parametrize("view", [every_other, np.asfortranarray])
def test_strided_packed_logits(backend, view):
    batch, _ = in_layout(ragged_batch(), "packed")
    assert_enumerated(backend, batch._replace(logits=view(batch.logits)), blank=0)


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_dlpack_arrays(array_backend, dtype, wrap):
    batch = ragged_batch(dtype)
    upstream = np.array([1, 2, -3], np.float32)
    expected = array_backend.rnnt_loss_and_grad(*batch, blank=0, grad_output=upstream)
    *foreign, foreign_upstream = (wrap(array_backend, array) for array in (*batch, upstream))
    assert_same_bits(array_backend.rnnt_loss_and_grad(*foreign, blank=0, grad_output=foreign_upstream), expected)


@pytest.mark.parametrize("view", [np.copy, every_other])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_a_dlpack_array_can_take_its_own_gradient(array_backend, dtype, view):
    batch = ragged_batch(dtype)
    logits = OnlyDLPack(array_backend, view(batch.logits))
    _, grad = array_backend.rnnt_loss_and_grad(logits, *batch[1:], blank=0, reduction="sum", out=logits)
    assert_close(grad, by_enumeration(*batch, blank=0).grad)
    assert_same_bits([TorchFrontEnd("torch").get(logits.tensor)], [grad])


def test_results_are_the_devices_own_arrays(backend):
    logits, *transcripts = map(backend.put, ragged_batch())
    with backend.active():
        for reduction, shape in [("none", (3,)), ("mean", ())]:
            loss = backend.module.rnnt_loss(logits, *transcripts, blank=0, reduction=reduction)
            assert (type(loss), tuple(loss.shape)) == (type(logits), shape)
            assert getattr(loss, "device", None) == getattr(logits, "device", None)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_upstream_gradient_per_utterance(backend, layout, dtype):
    padded = ragged_batch(dtype)
    batch, options = in_layout(padded, layout)
    upstream = np.array([0.1, -2, 3])
    factors = np.broadcast_to(upstream[:, None, None], padded.logits.shape[:-1])
    factors = factors[is_live(padded)] if layout == "packed" else factors[..., :1]
    expected = by_enumeration(*batch, blank=0, **options)
    losses, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction="none", grad_output=upstream, **options)
    assert_close(losses, expected.losses)
    assert_close(grad, expected.grad * factors[..., None], scale=3)


@pytest.mark.parametrize(("reduction", "divisor"), [("none", 1), ("sum", 1), ("mean", 3), ("token_mean", 6)])
def test_a_scalar_upstream_gradient(backend, reduction, divisor):
    batch = ragged_batch()
    _, grad = backend.rnnt_loss_and_grad(*batch, blank=0, reduction=reduction, grad_output=-2.5)
    assert_close(grad, by_enumeration(*batch, blank=0).grad * -2.5 / divisor)


@pytest.mark.parametrize(
    "upstream",
    [
        2,
        np.float16(2),
        np.array(2.0),
        [1, 0, -2],
        np.array([1, 0, -2]),
        np.array([True, False, True]),
        np.array([1, 0, -2], np.float16),
        np.array([1, 0, -2], ml_dtypes.bfloat16),
        every_other(np.array([1, 0, -2], np.float32)),
        np.array([1, 0, -2], np.float32)[::-1],
        np.broadcast_to(np.float32(2), 3),
    ],
    ids=repr,
)
def test_forms_of_grad_output(array_backend, upstream):
    batch = ragged_batch()
    _, grad = array_backend.rnnt_loss_and_grad(*batch, blank=0, grad_output=upstream)
    factors = np.asarray(upstream).astype(np.float64).reshape(-1, 1, 1, 1)
    assert_close(grad, by_enumeration(*batch, blank=0).grad * factors / 3)


@pytest.mark.parametrize("in_place", [False, True])
def test_out_is_returned(array_backend, in_place):
    batch = ragged_batch()
    expected = by_enumeration(*batch, blank=0).grad
    logits, *transcripts = map(array_backend.put, batch)
    out = logits if in_place else array_backend.put(np.full_like(batch.logits, np.nan))
    with array_backend.active():
        _, grad = array_backend.module.rnnt_loss_and_grad(logits, *transcripts, blank=0, reduction="sum", out=out)
    assert grad is out
    assert_close(array_backend.get(out), expected)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("view", [np.copy, *WRITABLE_VIEWS.values()], ids=["contiguous", *WRITABLE_VIEWS])
def test_out_stored_in_any_way(array_backend, view, in_place, dtype):
    batch = random_batch([4, 3], [2, 1], 21, dtype=dtype)
    batch.logits[~is_live(batch)] = np.nan
    expected = by_enumeration(*batch, blank=0)
    out = view(batch.logits if in_place else np.full_like(batch.logits, np.nan))
    logits = out if in_place else batch.logits
    losses, grad = array_backend.rnnt_loss_and_grad(logits, *batch[1:], blank=0, reduction="none", out=out)
    assert_close(losses, expected.losses)
    assert_close(out, expected.grad)
    assert_same_bits([grad], [out])


def test_a_strided_out_leaves_the_elements_between_alone(array_backend):
    batch = ragged_batch()
    both = array_backend.put(np.stack([batch.logits, batch.logits], -1))
    out = both[..., 0]
    with array_backend.active():
        array_backend.module.rnnt_loss_and_grad(out, *batch[1:], blank=0, reduction="sum", out=out)
    assert_close(array_backend.get(both)[..., 0], by_enumeration(*batch, blank=0).grad)
    assert_same_bits([array_backend.get(both)[..., 1]], [batch.logits])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)
def test_in_place_gives_the_same_gradient_with_every_topology(array_backend, topology, layout):
    """The logits are peaked, so that many rows are too unlikely to be read, and must be cleared."""
    batch, options = in_layout(random_batch([14, 9], [5, 3], 9, blank=-1, topology=topology), layout, 4)
    batch.logits[...] *= 10
    options.update(blank=-1, topology=topology, reduction="none", grad_output=[2, -1], clamp=0.5)
    losses, grad = array_backend.rnnt_loss_and_grad(*batch, **options)
    again, _ = array_backend.rnnt_loss_and_grad(*batch, out=batch.logits, **options)
    assert grad.any()
    assert_same_bits((again, batch.logits), (losses, grad))
