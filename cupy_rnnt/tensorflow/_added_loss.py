"""What a Keras model makes of the loss that the layer adds.

Keras shows a layer neither ``sample_weight`` nor the compiled loss. So three public methods of ``keras.Model`` are
wrapped once a layer has been made. For a model without the layer they do just what they did.
"""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

_NOTE = "_cupy_rnnt_call"  # The attribute of an added tensor that holds its LayerCall, as Keras attaches masks.


@dataclass
class LayerCall:
    """One call of the layer."""

    name: str
    losses: tf.Tensor  # [B]
    target_lengths: tf.Tensor
    reduction: str
    zero_infinity: bool
    recomputed: bool

    def __post_init__(self) -> None:
        self.result = tf.identity(self.losses) if self.reduction == "none" else self.reduced()

    def added(self) -> tf.Tensor:
        loss = self.reduced()
        setattr(loss, _NOTE, self)
        return loss

    def reduced(self, weights: tf.Tensor | None = None, replicas: Any = None) -> tf.Tensor:
        """Weights scale the losses and not the divisor, as in Keras. Given ``replicas``, Keras will average them."""
        losses = tf.cast(self.losses, tf.float64)
        total = tf.reduce_sum(losses if weights is None else tf.math.multiply_no_nan(losses, weights))
        count = 1 if replicas is None else replicas.num_replicas_in_sync
        if self.reduction == "sum":
            total *= count
        elif self.reduction == "token_mean":
            labels = tf.reduce_sum(tf.cast(self.target_lengths, tf.float64))
            total *= count / tf.maximum(replicas.all_reduce("sum", labels) if count > 1 else labels, 1)
        else:
            total /= tf.maximum(tf.cast(tf.size(losses), tf.float64), 1)
        total = tf.cast(total, self.losses.dtype)
        return tf.where(tf.math.is_inf(total), tf.zeros_like(total), total) if self.zero_infinity else total


@functools.cache
def inform_models_of(layer_type: type) -> None:
    def wrap(name: str, handler: Callable[[Callable[[], Any], dict[str, Any]], Any]) -> None:
        method = getattr(tf.keras.Model, name)
        signature = inspect.signature(method)

        @functools.wraps(method)
        def wrapped(model: Any, *args: Any, **kwargs: Any) -> Any:
            if not any(isinstance(layer, layer_type) for layer in model._flatten_layers()):
                return method(model, *args, **kwargs)
            bound = signature.bind(model, *args, **kwargs)
            bound.apply_defaults()
            return handler(lambda: method(*bound.args, **bound.kwargs), bound.arguments)

        setattr(tf.keras.Model, name, tf.autograph.experimental.do_not_convert(wrapped))

    wrap("fit", _keep_weights)
    wrap("evaluate", _keep_weights)
    wrap("compute_loss", _compute_loss)


def require_weights_kept() -> None:
    """For a new layer. If it is made during ``fit``, Keras has by then dropped weights that came with no ``y``."""
    running = {inspect.unwrap(method).__code__ for method in (tf.keras.Model.fit, tf.keras.Model.evaluate)}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code in running and frame.f_locals["y"] is None and frame.f_locals["sample_weight"] is not None:
            raise ValueError(
                "sample_weight cannot reach an RNNTLoss that is made during fit or evaluate. Make the layer in the "
                "model's __init__, or call the model once first."
            )


def _keep_weights(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """Keras drops weights that come with no ``y``. So they also stand in for ``y``, which no loss reads."""
    are_arrays = all(hasattr(part, "shape") for part in tf.nest.flatten(arguments["x"]) if part is not None)
    if are_arrays and arguments["y"] is None:
        arguments["y"] = arguments["sample_weight"]
    match arguments.get("validation_data"):
        case (x, None, weights):
            arguments["validation_data"] = x, weights, weights
    return proceed()


def _compute_loss(proceed: Callable[[], tf.Tensor], arguments: dict[str, Any]) -> tf.Tensor:
    model, replicas = arguments["self"], tf.distribute.get_replica_context()
    terms, calls = list(model.losses), []
    for index, term in enumerate(terms):
        if (call := getattr(term, _NOTE, None)) is None:
            continue
        if call.recomputed and arguments["training"]:
            raise ValueError(
                f"The layer {call.name} runs under tf.recompute_grad or a RematScope, where an added loss has no "
                "gradient. Make it, and the layers and the model that hold it, outside the scope."
            )
        calls.append(call)
        terms[index] = call.reduced(_weights_for(call, arguments["y_pred"], arguments["sample_weight"]), replicas)

    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch([call.result for call in calls])
        model._losses_override.extend(terms)  # Keras reads these in place of the layers' own.
        try:
            total = proceed()
        finally:
            model._losses_override.clear()
    for call in calls:
        slope = tape.gradient(total, call.result) if tf.executing_eagerly() else tf.gradients(total, call.result)[0]
        if slope is not None:
            raise ValueError(
                f"The model's loss would count {call.name} twice: the layer adds itself, and another loss reads its "
                "output. Leave loss= out of compile, or in a model with several outputs give this one the loss None."
            )
    return total


def _weights_for(call: LayerCall, outputs: Any, weights: Any) -> tf.Tensor | None:
    if weights is None:
        return None
    if tf.nest.is_nested(weights):
        weights = _entry_for(call, outputs, weights)
        if weights is None:
            return None
    weights = tf.cast(weights, tf.float64)
    if weights.shape.rank not in (None, 0, 1) and not weights.shape.is_compatible_with([None, 1]):
        raise ValueError(f"sample_weight for {call.name} must be [B], one for each utterance; got {weights.shape}.")
    return tf.broadcast_to(tf.reshape(weights, [-1]), tf.shape(call.losses))


def _entry_for(call: LayerCall, outputs: Any, weights: Any) -> Any:
    """Of weights for each of the model's outputs, those for the layer's."""
    entries = dict(weights) if isinstance(weights, Mapping) else dict(enumerate(weights))
    named = outputs.items() if isinstance(outputs, Mapping) else enumerate(tf.nest.flatten(outputs))
    for key in (call.name, *(key for key, output in named if output is call.result)):
        if key in entries:
            return entries[key]
    raise ValueError(
        f"sample_weight has the entries {list(entries)}, and none is for {call.name}. Make the layer's result an "
        "output of the model, with the loss None, and give it an entry in y, which is not read, and in sample_weight."
    )
