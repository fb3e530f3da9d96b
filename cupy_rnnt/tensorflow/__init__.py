"""The losses for TensorFlow tensors, differentiable eagerly and in ``tf.function``, and a Keras layer."""

from cupy_rnnt.tensorflow._functional import ctc_loss, joint_rnnt_loss, rnnt_loss
from cupy_rnnt.tensorflow._layers import RNNTLoss

__all__ = ["RNNTLoss", "ctc_loss", "joint_rnnt_loss", "rnnt_loss"]
