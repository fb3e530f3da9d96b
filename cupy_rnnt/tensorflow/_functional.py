"""The public functions for tensors. Each checks its options and calls an operation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from cupy_rnnt._core import dlpack
from cupy_rnnt._core.interfaces import AnyArray
from cupy_rnnt._core.options import CHECKS, Topology, changed, parse_options, parse_seed
from cupy_rnnt._core.problem import TRANSCRIPTS
from cupy_rnnt._losses import fused, stored
from cupy_rnnt._losses.operation import OPTIONAL_INPUTS, Operation
from cupy_rnnt.tensorflow._operators import differentiable


def rnnt_loss(
    logits: AnyArray,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    reduction: str = "mean",
    from_log_probs: bool = False,
    zero_infinity: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    clamp: float | None = None,
    band_starts: AnyArray | None = None,
) -> tf.Tensor:
    """The differentiable :func:`cupy_rnnt.rnnt_loss`."""
    return _loss(stored.LOSS, locals())


def ctc_loss(
    logits: AnyArray,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    reduction: str,
    from_log_probs: bool = False,
    zero_infinity: bool = False,
    check: bool = True,
) -> tf.Tensor:
    """The differentiable :func:`cupy_rnnt.ctc_loss`."""
    return _loss(stored.LOSS, locals(), topology="ctc")


def joint_rnnt_loss(
    encoder_out: AnyArray,
    predictor_out: AnyArray,
    weight: AnyArray,
    bias: AnyArray | None,
    targets: AnyArray,
    logit_lengths: AnyArray,
    target_lengths: AnyArray,
    *,
    blank: int,
    activation: str,
    dropout: float = 0.0,
    seed: int | tf.Tensor | None = None,
    reduction: str = "mean",
    from_log_probs: bool = False,
    zero_infinity: bool = False,
    check: bool = True,
    topology: Topology = "regular",
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    clamp: float | None = None,
    band_starts: AnyArray | None = None,
    band_width: int | None = None,
    min_occupancy: float | None = None,
    chunk_bytes: int | None = None,
) -> tf.Tensor:
    """The differentiable :func:`cupy_rnnt.joint_rnnt_loss`.

    ``weight`` is [V, H], the transpose of a ``Dense`` layer's kernel. The default ``seed`` is drawn from
    ``tf.random`` at every step, in a graph too. It may also be a scalar tensor. Under ``tf.recompute_grad``,
    dropout needs one that was drawn outside.
    """
    return _loss(fused.LOSS, locals())


def _loss(operation: Operation[Any], arguments: Mapping[str, Any], **private: Any) -> tf.Tensor:
    # AutoGraph would rewrite all that we call. When eager, its wrapper would take the blame for the caller's warnings.
    call = _call if tf.executing_eagerly() else tf.autograph.experimental.do_not_convert(_call)
    return call(operation, arguments, private)


def _call(operation: Operation[Any], arguments: Mapping[str, Any], private: Mapping[str, Any]) -> tf.Tensor:
    options = parse_options(**{name: value for name, value in arguments.items() if name in CHECKS})
    inputs = {name: arguments.get(name) for name in operation.inputs}
    draws = "seed" in inputs and inputs["seed"] is None and options.dropout > 0
    if "seed" in inputs:
        inputs["seed"] = _seed(inputs["seed"], options.dropout)
    given = {
        name: _tensor(name, value) for name, value in inputs.items() if value is not None or name not in OPTIONAL_INPUTS
    }
    return differentiable(operation, given, changed(options, **private), repeatable=not draws)


def _seed(seed: Any, dropout: float) -> tf.Tensor | None:
    if seed is None:
        return tf.random.uniform((), maxval=2**62, dtype=tf.int64) if dropout else None
    if tf.is_tensor(seed) and seed.dtype.is_integer and seed.shape.rank == 0:
        return tf.cast(seed, tf.int64)
    return tf.constant(parse_seed(seed), tf.int64)


def _tensor(name: str, value: Any) -> tf.Tensor:
    if isinstance(value, (tf.RaggedTensor, tf.SparseTensor)):
        raise TypeError(f"{name} is a {type(value).__name__}. Pad it, with its to_tensor() or tf.sparse.to_dense.")
    is_native = any(tf.is_tensor(part) or hasattr(part, "__tf_tensor__") for part in tf.nest.flatten(value))
    source = value if is_native else dlpack.to_numpy(name, value)
    tensor = tf.convert_to_tensor(source) if is_native or source.dtype.kind not in "OSUMm" else None
    if tensor is None or not (tensor.dtype.is_floating or tensor.dtype.is_integer):
        wanted = "hold integers" if name in TRANSCRIPTS else "be float16, bfloat16, float32 or float64"
        raise TypeError(f"{name} must {wanted}; got {value!r}.")
    # TensorFlow keeps int32 on the host: one such argument would move a py_function, and the logits, to the CPU.
    return tf.cast(tensor, tf.int64) if name in TRANSCRIPTS and tensor.dtype.is_integer else tensor
