"""Each Operation as a differentiable TensorFlow computation: a plain call when eager, a ``py_function`` in a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from cupy_rnnt._core.options import Options, changed
from cupy_rnnt._core.specs import Spec, Specs
from cupy_rnnt._losses.operation import Operation, described, execute, explained_lack
from cupy_rnnt.tensorflow import _devices
from cupy_rnnt.tensorflow._recomputing import is_recomputed

Tensors = Mapping[str, tf.Tensor]

# Only the backend that saved a result can read it, and TensorFlow may place backward elsewhere than forward. So each
# pass has one more result, the index here of its device, which backward is given.
_DEVICES: list[str] = []
_PLACE = "place"


def differentiable(operation: Operation[Any], given: Tensors, options: Options, repeatable: bool) -> tf.Tensor:
    """Return the first result. TensorFlow does not tell which gradients it will want, so all are prepared for.

    A call is ``repeatable`` unless it draws a seed.
    """
    backward = operation.backward
    assert backward is not None
    options = changed(options, save=True, wanted=[name in given for name in backward.outputs])
    results = _call(operation, given, options)
    first, known = operation.outputs[0], {**given, **results}
    saved = {name: known[name] for name in (*backward.inputs[1:], _PLACE) if name in known}
    floats = {name: given[name] for name in backward.outputs if name in given}
    if not tf.executing_eagerly():
        results[first].set_shape([size or None for size in _sketch(operation, given, options)[first].shape])

    def gradients(upstream: Any) -> list[tf.Tensor]:
        if not repeatable and is_recomputed():  # Here, since the forward pass may have been traced before.
            raise ValueError(
                "Under tf.recompute_grad or a RematScope, dropout with seed=None would draw another mask for the "
                "gradient. Draw seed = tf.random.uniform((), maxval=2**62, dtype=tf.int64) outside the recomputed "
                "function, and pass it in. Or leave the fused loss out of it: it already recomputes its logits."
            )
        upstream = tf.convert_to_tensor(upstream)  # After a gather it is IndexedSlices.
        sources = [upstream, *floats.values()]
        with tf.device(results[first].device):
            grads = _call(backward, {backward.inputs[0]: upstream, **saved}, options)
            for name, tensor in floats.items():
                grads[name].set_shape(tensor.shape)
            return [_with_gradient(grads[name], sources, lambda _: _refuse(sources)) for name in floats]

    return _with_gradient(results[first], list(floats.values()), gradients)


def _with_gradient(result: tf.Tensor, sources: list[tf.Tensor], rule: Callable[[Any], list[tf.Tensor]]) -> tf.Tensor:
    return tf.custom_gradient(lambda *_: (tf.identity(result), rule))(*sources)


def _refuse(sources: list[tf.Tensor]) -> list[tf.Tensor]:
    """Fail when run and not when traced, since TensorFlow traces derivatives that nobody asks for."""
    message = "cupy_rnnt's losses have no second derivative: do not differentiate their gradient."
    with tf.control_dependencies([tf.debugging.Assert(False, [message])]):
        return [tf.identity(source) for source in sources]


def _call(operation: Operation[Any], given: Tensors, options: Options) -> dict[str, tf.Tensor]:
    given = {name: tf.stop_gradient(tensor) for name, tensor in given.items()}
    if tf.executing_eagerly():  # Under an eager tape, py_function would keep its arguments for good.
        return _run(operation, given, options)
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise RuntimeError(
            "XLA cannot compile cupy_rnnt's losses. Pass jit_compile=False to model.compile or tf.function, or use "
            "the layer RNNTLoss, which tells Keras 3 so. A function that holds only the network can still be compiled."
        )
    _forbid_export()
    names, specs = list(given), {**_sketch(operation, given, options), _PLACE: Spec((), "int64")}

    def run(*tensors: tf.Tensor) -> list[tf.Tensor]:
        results = _run(operation, dict(zip(names, tensors, strict=True)), options)
        return [results[name] for name in specs]

    types = [tf.as_dtype(spec.dtype) for spec in specs.values()]
    results = tf.py_function(run, list(given.values()), types, name=f"cupy_rnnt_{operation.name}")
    # Or a persistent tape would differentiate the py_function itself, by way of the saved results.
    return dict(zip(specs, map(tf.stop_gradient, results), strict=True))


def _forbid_export() -> None:
    """A SavedModel would hold only the py_function's name. The branch or the body of a loop marks its callers too."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        graph.mark_as_unsaveable(
            "cupy_rnnt's losses are Python functions, which a SavedModel cannot hold. Export the network without the "
            "loss, such as keras.Model(inputs, logits), and keep the whole model in a .keras file or a checkpoint."
        )
        graph = graph.outer_graph


def _sketch(operation: Operation[Any], given: Tensors, options: Options) -> Specs:
    """The results for stand-ins that keep only each input's type and first axis, with 0 for an unknown length.

    Even ranks may be unknown while tracing, and wrong shapes are reported by the run.
    """
    specs = {
        name: Spec(((tensor.shape[0] if tensor.shape.rank else None) or 0, 1), tensor.dtype.name)
        for name, tensor in given.items()
    }
    return operation.results(operation.describe(specs, options))


def _run(operation: Operation[Any], given: Tensors, options: Options) -> dict[str, tf.Tensor]:
    # Inside a py_function, a tensor's ``device`` is the CPU wherever its memory is.
    device = _DEVICES[int(given[_PLACE])] if _PLACE in given else given[operation.inputs[0]].backing_device
    if device not in _DEVICES:
        _DEVICES.append(device)
    with _devices.entered(device) as place:
        arrays = {name: place.view(name, tf.identity(tensor)) for name, tensor in given.items()}  # It moves strays.
        problem, _ = described(operation, place.backend.device, arrays, options)
        specs = operation.results(problem)
        try:
            made = {name: place.allocate(spec) for name, spec in specs.items() if name not in operation.on_host}
        except MemoryError as error:
            raise explained_lack(error, operation, place.backend, problem) from None
        buffers = execute(operation, place.backend, arrays, options, {name: made[name].array for name in made})
        results = {name: result.as_tensor() for name, result in made.items()}
        results |= {name: tf.constant(buffers.on_host[name]) for name in specs if name not in made}
        return results | {_PLACE: tf.constant(_DEVICES.index(device), tf.int64)}
