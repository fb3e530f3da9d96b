"""Batches and comparisons that the tests of the loss on stored logits share."""

import ml_dtypes
import numpy as np

from cupy_rnnt import TDT, MultiBlank
from support.reference import Batch, by_enumeration, live_cells, load_vector, random_batch

FLOAT_TYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
LAYOUTS = ["padded", "packed", "band"]
# Each set of durations compiles its own kernels, so the tests share these few.
TOPOLOGIES = {
    "regular": "regular",
    "modified": "modified",
    "constrained": "constrained",
    "tdt-unsorted-without-1": TDT([3, 0, 2], sigma=0.05),
    "tdt-without-0": TDT([1, 2, 4]),
    "multiblank": MultiBlank([2, 4, 8], sigma=0.1),
}


def ragged_batch(dtype=np.float32, **keywords):
    """Three utterances: one fills the logits [3, 5, 4, 7], and the others have padding on both axes."""
    return random_batch([5, 4, 3], [3, 1, 2], 7, dtype=dtype, **keywords)


def batch_of(vector, prefix=""):
    return Batch(*(vector[prefix + field] for field in Batch._fields))


def speech_batch():
    """A trained model's logits, with blank 0."""
    vector = load_vector("trained_speech")
    hidden = np.tanh(vector["encoder_out"][:, :, None] + vector["predictor_out"][:, None])
    return batch_of({**vector, "logits": hidden @ vector["weight"].T + vector["bias"]})


def is_live(batch):
    return live_cells(batch.logits, batch.logit_lengths, batch.target_lengths)


def in_layout(batch, layout, band_width=3):
    """Return a padded batch in another layout, and the keywords that it needs. A band follows the diagonal."""
    if layout != "band":
        return batch if layout == "padded" else batch._replace(logits=batch.logits[is_live(batch)]), {}
    _, frames, width, _ = batch.logits.shape
    last = np.maximum(batch.target_lengths + 1 - band_width, 0)[:, None]
    starts = np.minimum(np.arange(frames) * last // np.maximum(batch.logit_lengths - 1, 1)[:, None], last)
    positions = np.minimum(starts[..., None] + np.arange(band_width), width - 1)
    return batch._replace(logits=np.take_along_axis(batch.logits, positions[..., None], 2)), {"band_starts": starts}


def random_problem(rng, topology, layout, dtype):
    """Draw tiny lengths, -inf masks, hostile padding and the options that alignment shares with the loss."""
    size = rng.integers(1, 5)
    durations = len(getattr(topology, "durations", ()))
    classes = durations + int(rng.integers(2, 6))
    tokens = classes - durations if isinstance(topology, TDT) else classes
    blank = int(rng.integers(durations if isinstance(topology, MultiBlank) else 0, tokens))
    blank -= tokens * int(rng.integers(2))
    frames, counts = rng.choice([0, 1, 2, 3, 4, 5, 5, 6, 6], size), rng.integers(0, 4, size)
    spare = rng.integers(2, size=2)
    logits, targets, _, _ = random_batch(
        frames + spare[0], counts + spare[1], classes, blank=blank, topology=topology, dtype=dtype, seed=rng
    )
    logits *= rng.choice([1, 3])
    logits[rng.random(logits.shape) < rng.choice([0, 0, 0.05, 0.15])] = -np.inf
    logits[rng.random(logits.shape[:-1]) < rng.choice([0, 0, 0.08])] = -np.inf
    logits[~live_cells(logits, frames, counts)] = np.nan
    targets[np.arange(targets.shape[1]) >= counts[:, None]] = -100
    batch, options = in_layout(Batch(logits, targets, frames, counts), layout, int(rng.integers(2, 5)))
    if layout == "band":
        starts = options["band_starts"]
        if rng.random() < 0.4:  # A band need not be monotone, nor stay below an utterance's last label.
            starts[...] = (starts + rng.choice([-1, 0, 0, 0, 1], starts.shape)).clip(0, targets.shape[1])
            batch.logits[np.isnan(batch.logits)] = 0.5
        starts[np.arange(starts.shape[1]) >= frames[:, None]] = -100
    return batch, {
        **options,
        "blank": blank,
        "topology": topology,
        "from_log_probs": bool(rng.random() < 0.3),
        "delay_penalty": float(rng.choice([0, 0.2])),
    }


def assert_close(actual, expected, scale=1):
    """Compare with float64, allowing for rounding to the type of ``actual`` and for arithmetic on ``scale``."""
    assert actual.shape == np.shape(expected)
    if actual.dtype == np.float64:
        rtol, atol = 1e-12, 1e-12 * scale
    else:
        rtol, atol = 3e-6 + float(ml_dtypes.finfo(actual.dtype).eps) / 2, 3e-6 * scale
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol, atol)


def assert_same_bits(actual, expected):
    """Compare two sequences of arrays, such as two (loss, gradient) pairs."""
    for first, second in zip(actual, expected, strict=True):
        assert (first.shape, first.dtype) == (second.shape, second.dtype)
        assert first.tobytes() == second.tobytes()


def assert_enumerated(backend, batch, **options):
    """Check the losses and the gradient against path enumeration, and return them."""
    expected = by_enumeration(*batch, **options)
    losses, grad = backend.rnnt_loss_and_grad(*batch, reduction="none", **options)
    assert_close(losses, expected.losses)
    assert_close(grad, expected.grad)
    return losses, grad
