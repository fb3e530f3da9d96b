"""What a Keras model makes of the loss that the layer adds.

Keras shows a layer neither ``sample_weight`` nor the compiled loss. So some methods of ``keras.Model`` are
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

from cupy_rnnt.tensorflow._keras_versions import IS_LEGACY, added_losses_replaced, compiled_with

_NOTE = "_cupy_rnnt_call"  # The attribute of an added tensor that holds its LayerCall, as Keras attaches masks.
_Handler = Callable[[Callable[[], Any], dict[str, Any]], Any]  # Takes the method's call, and its arguments by name.


@dataclass
class LayerCall:
    """One call of the layer."""

    name: str
    losses: tf.Tensor  # [B]
    target_lengths: tf.Tensor
    reduction: str
    zero_infinity: bool

    def __post_init__(self) -> None:
        self.counted = False  # Whether compute_loss has summed the added loss.
        result = self.losses if self.reduction == "none" else self.reduced()
        self.result = tf.custom_gradient(lambda result: (tf.identity(result), self._unless_counted))(result)

    def _unless_counted(self, upstream: tf.Tensor) -> tf.Tensor:
        if self.counted:
            raise _counted_twice(self)
        return upstream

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
    """Wrap the methods of ``keras.Model``: all of them, or none if one is missing."""
    handlers: dict[str, _Handler] = {"fit": _keep_weights, "evaluate": _keep_weights, "compute_loss": _weighted_once}
    if IS_LEGACY:
        handlers |= {"train_on_batch": _keep_weights, "test_on_batch": _keep_weights}
        handlers |= {"train_step": _require_counted, "test_step": _require_counted}
    else:
        handlers["_compute_loss"] = _with_weights  # Round a subclass's compute_loss, which may read self.losses itself.
    methods = {name: _wrapped(getattr(tf.keras.Model, name), handlers[name], layer_type) for name in handlers}
    for name, method in methods.items():
        setattr(tf.keras.Model, name, method)


def _wrapped(method: Callable[..., Any], handler: _Handler, layer_type: type) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def wrapped(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(layer, layer_type) for layer in model._flatten_layers()):
            return method(model, *args, **kwargs)
        bound = signature.bind(model, *args, **kwargs)
        bound.apply_defaults()
        return handler(lambda: method(*bound.args, **bound.kwargs), bound.arguments)

    return wrapped


def require_weights_kept() -> None:
    """For a new layer. If it is made during ``fit``, Keras has by then dropped weights that came with no ``y``."""
    running = {inspect.unwrap(method).__code__ for method in (tf.keras.Model.fit, tf.keras.Model.evaluate)}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        given = frame.f_locals if frame.f_code in running else {}
        if any(given.get(f"{of}y") is None and given.get(f"{of}sample_weight") is not None for of in ("", "val_")):
            raise ValueError(
                "sample_weight cannot reach an RNNTLoss that is made during fit or evaluate. Make the layer in the "
                "model's __init__, or call the model once first."
            )


def _keep_weights(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """Keras drops weights that come with no ``y``. So they also stand in for ``y``, which no loss reads."""
    are_arrays = all(hasattr(part, "shape") for part in tf.nest.flatten(arguments["x"]) if part is not None)
    if are_arrays and arguments["y"] is None and arguments["sample_weight"] is not None:
        arguments["y"] = _as_targets(arguments["self"], arguments["sample_weight"])
    match arguments.get("validation_data"):
        case (x, None, weights) if weights is not None:
            arguments["validation_data"] = x, _as_targets(arguments["self"], weights), weights
    return proceed()


def _as_targets(model: Any, weights: Any) -> Any:
    readers = tf.nest.flatten([compiled_with(model, name) for name in ("loss", "metrics", "weighted_metrics")])
    if any(reader is not None for reader in readers):
        raise ValueError(
            "y is None beside sample_weight, but the model's compiled loss or metrics need targets. Pass y."
        )
    return weights


def _require_counted(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """Refuse a step of tf_keras whose ``compute_loss`` read the added loss without the weights or other replicas."""
    logs = proceed()
    _, _, weights = tf.keras.utils.unpack_x_y_sample_weight(arguments["data"])
    if weights is not None or tf.distribute.get_strategy().num_replicas_in_sync > 1:
        for call in _calls_in(arguments["self"]):
            if not call.counted:
                raise ValueError(
                    f"In tf_keras, sample_weight and the other replicas reach {call.name} only through "
                    "Model.compute_loss. Call super().compute_loss in your own, instead of summing self.losses."
                )
    return logs


def _calls_in(model: Any) -> list[LayerCall]:
    return [getattr(term, _NOTE) for term in model.losses if hasattr(term, _NOTE)]


def _weighted_once(proceed: Callable[[], tf.Tensor], arguments: dict[str, Any]) -> tf.Tensor:
    return _with_weights(lambda: _once(proceed, arguments), arguments)


def _with_weights(proceed: Callable[[], tf.Tensor], arguments: dict[str, Any]) -> tf.Tensor:
    model, outputs, replicas = arguments["self"], arguments["y_pred"], tf.distribute.get_replica_context()

    def weighted(term: tf.Tensor) -> tf.Tensor:
        if (call := getattr(term, _NOTE, None)) is None:
            return term
        term = call.reduced(_weights_for(call, outputs, arguments["sample_weight"]), replicas)
        term *= _loss_weight(model, call, outputs)
        setattr(term, _NOTE, call)
        return term

    with added_losses_replaced(model, weighted):
        return proceed()


def _once(proceed: Callable[[], tf.Tensor], arguments: dict[str, Any]) -> tf.Tensor:
    """Refuse a total that depends on the layer's result. An eager step shows that only when it is differentiated."""
    calls = _calls_in(arguments["self"])
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch([call.result for call in calls])
        total = proceed()
    for call in calls:
        slope = tape.gradient(total, call.result) if tf.executing_eagerly() else tf.gradients(total, call.result)[0]
        if slope is not None:
            raise _counted_twice(call)
        call.counted = True
    return total


def _counted_twice(call: LayerCall) -> ValueError:
    return ValueError(
        f"The model's loss would count {call.name} twice: the layer adds itself, and another loss reads its "
        "output. Leave loss= out of compile, or in a model with several outputs give this one the loss None."
    )


def _loss_weight(model: Any, call: LayerCall, outputs: Any) -> float:
    """The entry of compile's ``loss_weights`` for the layer's result, if that is an output and has one."""
    weights = compiled_with(model, "loss_weights")
    if tf.nest.is_nested(weights):
        weights = next(iter(_entries_for(call, outputs, weights)), None)
    elif not any(output is call.result for output in tf.nest.flatten(outputs)):
        weights = None
    return 1.0 if weights is None else float(weights)


def _weights_for(call: LayerCall, outputs: Any, weights: Any) -> tf.Tensor | None:
    if weights is None:
        return None
    if isinstance(weights, (list, tuple)) and not tf.nest.is_nested(outputs) and all(map(_is_scalar, weights)):
        weights = tf.stack([tf.cast(weight, tf.float64) for weight in weights])  # A plain list, by utterance.
    if tf.nest.is_nested(weights):
        if not (entries := _entries_for(call, outputs, weights)):
            raise ValueError(
                f"sample_weight has several entries, and none is for {call.name}. Make the layer's result an output of "
                "the model, with the loss None, and give it an entry in y, which is not read, and in sample_weight."
            )
        if (weights := entries[0]) is None:
            return None
    weights = tf.cast(weights, tf.float64)
    if weights.shape.rank not in (None, 0, 1) and not weights.shape.is_compatible_with([None, 1]):
        raise ValueError(f"sample_weight for {call.name} must be [B], one for each utterance; got {weights.shape}.")
    return tf.broadcast_to(tf.reshape(weights, [-1]), tf.shape(call.losses))


def _entries_for(call: LayerCall, outputs: Any, given: Any) -> list[Any]:
    """Of values for each of the model's outputs, those for the layer's: by its name, or by its place."""
    entries = dict(given) if isinstance(given, Mapping) else dict(enumerate(given))
    named = outputs.items() if isinstance(outputs, Mapping) else enumerate(tf.nest.flatten(outputs))
    keys = call.name, *(key for key, output in named if output is call.result)
    return [entries[key] for key in keys if key in entries]


def _is_scalar(weight: Any) -> bool:
    return weight is not None and tf.convert_to_tensor(weight).shape.rank == 0
