"""The joiner written out in full, in float64, and inputs for it."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from cupy_rnnt import TDT, MultiBlank
from support.reference import by_enumeration, by_recursion, random_batch, relative_error

ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu, "sigmoid": torch.sigmoid, "identity": torch.clone}
ACTIVATIONS |= {name: getattr(functional, name) for name in ("gelu", "leaky_relu", "silu", "mish", "selu", "hardtanh")}
ACTIVATIONS["gelu_tanh"] = torch.nn.GELU("tanh")
TOPOLOGIES = {
    "regular": "regular",
    "modified": "modified",
    "constrained": "constrained",
    "tdt": TDT([0, 1, 2, 3, 4], sigma=0.05),
    "tdt_without_zero": TDT([1, 2, 4]),
    "multiblank": MultiBlank([2, 4, 8], sigma=0.05),
}


class Joint(NamedTuple):
    """The positional arguments of the fused joiner."""

    encoder_out: np.ndarray
    predictor_out: np.ndarray
    weight: np.ndarray
    bias: np.ndarray | None
    targets: np.ndarray
    logit_lengths: np.ndarray
    target_lengths: np.ndarray

    def astype(self, *dtypes):
        """One type for all the floats, or one for each."""
        pairs = zip(self[:4], dtypes * (4 // len(dtypes)), strict=True)
        return Joint(*(None if array is None else array.astype(dtype) for array, dtype in pairs), *self[4:])


def random_joint(frames=(5, 3, 4), labels=(2, 2, 0), *, size=6, classes=11, topology="regular", dtype="f4", seed=0):
    """The labels leave out the last token class, so pass ``blank=-1``."""
    logits, *transcripts = random_batch(frames, labels, classes, blank=-1, topology=topology, seed=seed)
    rng = np.random.default_rng(seed + 1)
    return Joint(
        rng.standard_normal((len(frames), logits.shape[1], size)),
        rng.standard_normal((len(frames), logits.shape[2], size)),
        rng.standard_normal((classes, size)) / size**0.5,
        rng.standard_normal(classes),
        *transcripts,
    ).astype(dtype)


def trained_joint(frames=(44, 37), labels=(30, 26), *, margin=9.0, topology="regular", **options):
    """For tanh. Unit 0 says whether a label is due, and puts the blank ``margin`` nats below or above it."""
    joint = random_joint(frames, labels, topology=topology, **options)
    encoder, predictor, weight, bias = joint[:4]
    blank = len(weight) - 1 - (len(topology.durations) if isinstance(topology, TDT) else 0)
    due = np.arange(2, encoder.shape[1] + 2) * np.array(labels)[:, None] // np.maximum(frames, 1)[:, None]
    encoder[..., 0], predictor[..., 0] = 4 * due, -4 * np.arange(predictor.shape[1]) - 2
    weight[:, 0] = 0
    joint.targets[joint.targets > 9] %= 10  # However many classes there are, only a few compete.
    bias[10:blank] -= margin
    weight[blank, 0] = -margin
    if isinstance(topology, TDT):  # One frame at a time.
        bias[blank + 1 :] -= [2 * margin * (duration != 1) for duration in topology.durations]
    if isinstance(topology, MultiBlank):
        bias[blank - len(topology.durations) : blank] -= 2 * margin
    return joint


def with_a_roadblock(joint, frames, positions, height=150):
    """Class 0 leaves the transcripts, and takes all the probability of a rectangle of utterance 0's cells."""
    encoder, predictor, weight, bias, targets = joint[:5]
    targets[targets == 0] = 1
    encoder[..., 1], predictor[..., 1], weight[:, 1] = -20, -10, 0
    encoder[0, frames, 1], predictor[0, positions, 1] = 0, 10
    weight[0, 1], bias[0] = height / 2, height / 2
    return joint


def padding(encoder, predictor, logit_lengths, target_lengths):
    """Which frames [B, T] and which label positions [B, U + 1] are not live."""
    return (
        np.arange(encoder.shape[1]) >= np.asarray(logit_lengths)[:, None],
        np.arange(predictor.shape[1]) > np.asarray(target_lengths)[:, None],
    )


def leaf(array):
    return None if array is None else torch.tensor(array.astype(np.float64), requires_grad=True)


def band_of(logits, band_starts, band_width):
    """Cut [B, T, S, V] out of padded logits. Past the last label position, that position is repeated."""
    b, t, s = np.indices((*logits.shape[:2], band_width))
    return logits[b, t, (band_starts[:, :, None] + s).clip(0, logits.shape[2] - 1)]


def joiner_logits(encoder, predictor, weight, bias, activation, mask=None):
    hidden = ACTIVATIONS[activation](encoder[:, :, None] + predictor[:, None])
    return torch.nn.functional.linear(hidden if mask is None else hidden * torch.tensor(mask), weight, bias)


def backpropagate(logits, leaves, transcripts, *, weights=1.0, long=False, min_occupancy=0, **options):
    """Return the [B] losses, and the gradients of their weighted sum. ``long`` ones have too many paths to list."""
    weights = torch.tensor(np.broadcast_to(weights, len(logits)).astype(np.float64))
    if long:
        losses = by_recursion(logits, *transcripts, **options)
        losses.backward(weights)
        losses = losses.detach().numpy()
    else:
        losses, grad, *_, occupancy = by_enumeration(logits.detach().numpy(), *transcripts, **options)
        if min_occupancy:
            grad[occupancy <= min_occupancy] = 0
        logits.backward(torch.tensor(grad) * weights[:, None, None, None])
    return losses, tuple(None if tensor is None else tensor.grad.numpy() for tensor in leaves)


def unfused(joint, *, activation, mask=None, band_width=None, **options):
    """What ``joint_rnnt_loss_and_grad`` should return with ``reduction="none"``. ``mask`` scales the hidden layer."""
    leaves = [leaf(array) for array in joint[:4]]
    logits = joiner_logits(*leaves, activation, mask)
    if band_width is not None:
        logits = band_of(logits, options["band_starts"], band_width)
    return backpropagate(logits, leaves, joint[4:], **options)


def assert_agree(actual, expected, tolerance=2e-5, loss_tolerance=None):
    """Compare two results of the form (loss, gradients)."""
    np.testing.assert_allclose(actual[0], expected[0], rtol=loss_tolerance or tolerance, equal_nan=False)
    for index, (grad, wanted) in enumerate(zip(actual[1], expected[1], strict=True)):
        assert grad is None if wanted is None else relative_error(grad, wanted) < tolerance, f"gradient {index}"


def bits(result):
    return [array.tobytes() for array in (result[0], *result[1]) if array is not None]
