"""The TensorFlow binding of warp-transducer."""

from __future__ import annotations

import tensorflow as tf

import cupy_rnnt.tensorflow
from cupy_rnnt._core.interfaces import AnyArray

__all__ = ["rnnt_loss"]


def rnnt_loss(
    acts: AnyArray, labels: AnyArray, input_lengths: AnyArray, label_lengths: AnyArray, blank_label: int = 0
) -> tf.Tensor:
    """Each utterance's loss, for logits [B, T, U + 1, V].

    The softmax is applied on every device. The original left it out on a CPU; log-probabilities made for that give
    the same loss here.
    """
    return cupy_rnnt.tensorflow.rnnt_loss(
        acts, labels, input_lengths, label_lengths, blank=blank_label, reduction="none"
    )
