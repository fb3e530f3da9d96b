"""From a public function's arguments, by name, to operations on the backend that holds its first array."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from cupy_rnnt._arrays import out as out_buffer
from cupy_rnnt._core import dlpack, halves
from cupy_rnnt._core.interfaces import AnyArray, Array, Backend, Device
from cupy_rnnt._core.options import CHECKS, Options, changed, emission_options, parse_options, parse_seed
from cupy_rnnt._core.specs import sum_type
from cupy_rnnt._cuda.backend import CudaBackend
from cupy_rnnt._cuda.device import CupyDevice
from cupy_rnnt._cuda.driver import driver_for
from cupy_rnnt._losses import additive, fused, stored
from cupy_rnnt._losses.chunks import MODEL
from cupy_rnnt._losses.operation import Buffers, Operation, execute
from cupy_rnnt._numpy import pool
from cupy_rnnt._numpy.backend import NumpyBackend
from cupy_rnnt._numpy.device import NumpyDevice

Arguments = Mapping[str, Any]


def backend_for(gpu: int | None) -> Backend[Any, Any]:
    if gpu is None:
        return NumpyBackend(NumpyDevice(), pool.available_threads())
    return CudaBackend(CupyDevice(gpu), driver_for(gpu))


@contextlib.contextmanager
def entered(name: str, array: object) -> Iterator[Backend[Any, Any]]:
    backend = backend_for(dlpack.gpu_of(name, array))
    memory = backend.device.scope() if isinstance(backend.device, CupyDevice) else contextlib.nullcontext()
    with backend.scope(), memory:
        yield backend


def _parse(arguments: Arguments, **private: Any) -> tuple[Arguments, Options]:
    options = parse_options(**{name: value for name, value in arguments.items() if name in CHECKS})
    if "seed" in arguments:
        seed = secrets.randbits(63) if arguments["seed"] is None else parse_seed(arguments["seed"])
        arguments = {**arguments, "seed": seed}
    return arguments, changed(options, **private)


def results_of(operation: Operation[Any], arguments: Arguments, **private: Any) -> dict[str, AnyArray]:
    (arguments, options), first = _parse(arguments, **private), operation.inputs[0]
    with entered(first, arguments[first]) as backend:
        return execute(operation, backend, arguments, options).results


def _for_backward(device: Device[Array], forward: Buffers[Array], grad_output: object) -> dict[str, object]:
    """The inputs of a loss's backward pass, with the caller's ``grad_output`` in the type of the loss."""
    saved: dict[str, object] = {**forward.on_host, **forward.inputs, **forward.results}
    if grad_output is None:
        return saved
    upstream: AnyArray = device.adopt("grad_output", grad_output)
    shape, dtype = upstream.shape, halves.name_of(upstream.dtype)
    batch, real = forward.inputs["logit_lengths"].shape[0], device.spec(forward.results["loss"]).dtype
    if not dtype.startswith(("float", "bfloat", "int", "uint", "bool")):
        raise TypeError(f"grad_output must hold real numbers; got {grad_output!r}.")
    if shape not in ((), (batch,)):
        raise ValueError(
            f"grad_output must be a scalar or have shape ({batch},), one value per utterance; got shape {shape}."
        )
    return saved | {"upstream": halves.cast(upstream, real)}


def loss_and_grad(arguments: Arguments, **private: Any) -> tuple[AnyArray, AnyArray]:
    out = arguments["out"]
    arguments, options = _parse(arguments, save=True, overwrite=out is not None, **private)
    with entered("logits", arguments["logits"]) as backend:
        device = backend.device
        logits = device.adopt("logits", arguments["logits"])
        target = None if out is None else out_buffer.adopt(device, out, logits)
        forward = execute(stored.LOSS, backend, {**arguments, "logits": logits}, options)
        given = _for_backward(device, forward, arguments["grad_output"])
        direct = target is not None and (backend.writes_strided or device.is_contiguous(target))
        into = {"logits": target} if direct else None
        grad = execute(stored.GRADIENT, backend, given, options, into).results["logits"]
        if target is not None and not direct:
            device.assign(target, grad)
            grad = target
        return forward.results["loss"], out if isinstance(out, type(grad)) else _exported(grad)


def joint_loss_and_grads(arguments: Arguments) -> tuple[AnyArray, dict[str, AnyArray]]:
    wanted = {name: arguments[name] is not None for name in MODEL}
    arguments, options = _parse(arguments, save=True, wanted=tuple(wanted.values()))
    with entered("encoder_out", arguments["encoder_out"]) as backend:
        forward = execute(fused.LOSS, backend, arguments, options)
        given = _for_backward(backend.device, forward, arguments["grad_output"])
        grads = execute(fused.GRADIENTS, backend, given, options).results
        return forward.results["loss"], {name: _exported(grad) for name, grad in grads.items() if wanted[name]}


def _additive(backend: Backend[Array, Any], arguments: Arguments, options: Options) -> list[Buffers[Array]]:
    made = execute(additive.EMISSIONS, backend, arguments, changed(options, result_dtype="float64"))
    loss_dtype = sum_type(*[backend.device.spec(made.inputs[name]).dtype for name in additive.SIDES])
    given = {**made.inputs, "logits": made.results["emissions"], "targets": made.results["emission_targets"]}
    return [made, execute(stored.LOSS, backend, given, emission_options(options, loss_dtype))]


def additive_loss(arguments: Arguments) -> AnyArray:
    arguments, options = _parse(arguments)
    with entered("encoder_logits", arguments["encoder_logits"]) as backend:
        _, summed = _additive(backend, arguments, options)
        return summed.results["loss"]


def additive_loss_and_grads(arguments: Arguments) -> tuple[AnyArray, dict[str, AnyArray]]:
    arguments, options = _parse(arguments, save=True, overwrite=True)
    with entered("encoder_logits", arguments["encoder_logits"]) as backend:
        made, summed = _additive(backend, arguments, options)
        given, emissions = _for_backward(backend.device, summed, arguments["grad_output"]), made.results["emissions"]
        execute(stored.GRADIENT, backend, given, options, {"logits": emissions})
        given = {**made.inputs, "d_emissions": emissions}
        grads = execute(additive.GRADIENTS, backend, given, changed(options, result_dtype="float64")).results
        return summed.results["loss"], {name: _exported(grad) for name, grad in grads.items()}


def _exported(grad: AnyArray) -> AnyArray:
    if grad.dtype != halves.BFLOAT16:
        return grad
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError("A bfloat16 gradient needs a bfloat16 array type: pip install ml_dtypes") from None
    return grad.view(ml_dtypes.bfloat16)
