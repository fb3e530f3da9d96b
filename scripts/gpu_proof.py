"""For check_gpu.py: show that one front end's results are right, and that our kernels computed them.

Right results alone prove nothing, since a front end that fell back to the CPU would give them too.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import cupy_rnnt
from cupy_rnnt import _self_check
from cupy_rnnt.__main__ import _with_cupy, _with_torch
from cupy_rnnt._cuda import driver
from cupy_rnnt._cuda.kernels import KERNELS

HALF_MATMUL_KERNELS = {"split_upstream", "weigh_rows"}  # Only PyTorch multiplies in half types.
LOSS_KERNELS = {"prepare", "score", "sweep", "finish", "gradient"}
JOINER_KERNELS = {"screen", "join", "unjoin"}

_launches: list[str] = []


class Way(NamedTuple):
    """One way to call a front end."""

    name: str
    faults: Callable[[], list[str]]
    kernels: set[str]  # Those that it must launch.


class NotForCuda(Exception):
    pass


def _self_checked(compute: _self_check.Compute, offered: list[str] = cupy_rnnt.__all__) -> Callable[[], list[str]]:
    def watched(call: _self_check.Call) -> list[Any]:
        before, results = len(_launches), compute(call)
        if len(_launches) == before or (call.is_loss and "gradient" not in _launches[before:]):
            raise RuntimeError(f"{call.title or call.function} was not computed by the kernels")
        return results

    return lambda: _self_check.faults(watched, offered)


def cupy(rehearse: bool) -> Iterator[Way]:
    if rehearse:
        from support import cupy_double

        cupy_double.install()
    yield Way("arrays", _self_checked(_with_cupy(0)), set(KERNELS) - HALF_MATMUL_KERNELS)


def torch(rehearse: bool) -> Iterator[Way]:
    import torch

    if not torch.version.cuda:
        raise NotForCuda
    if rehearse:
        from support import cupy_double, front_ends

        front_ends.send_tensors_to(cupy_double.install())
    yield Way("eager", _self_checked(_with_torch("cpu" if rehearse else "cuda")), set(KERNELS))


def tensorflow(rehearse: bool) -> Iterator[Way]:
    if rehearse:
        from support.tensorflow_double import on_gpu as placed
    else:
        placed = contextlib.nullcontext  # TensorFlow must choose the GPU by itself, as it does for users.
    import tensorflow as tf

    import cupy_rnnt.tensorflow as losses

    if not rehearse and not tf.test.is_built_with_cuda():
        raise NotForCuda

    def computing(mode: Callable[[Any], Any]) -> _self_check.Compute:
        def compute(call: _self_check.Call) -> list[Any]:
            @mode
            def step(floats: list[Any], transcripts: list[Any]) -> list[Any]:
                with placed(), tf.GradientTape() as tape:
                    tape.watch(floats)
                    loss = getattr(losses, call.function)(*floats, *transcripts, blank=0, **call.options)
                    return [loss, *tape.gradient(loss, floats, tf.constant(call.upstream))]

            transcripts = [tf.constant(array, tf.int32) for array in call.transcripts]  # As users have them.
            return [result.numpy() for result in step([*map(tf.constant, call.floats)], transcripts)]

        return compute

    class Layer(losses.RNNTLoss):
        def call(self, *inputs: Any) -> Any:
            with placed():
                return super().call(*inputs)

    def fit() -> list[str]:
        call, (_, grad) = _self_check._known()
        batch = [*call.floats, *(array.astype(np.int32) for array in call.transcripts)]
        inputs = [tf.keras.Input(array.shape[1:], dtype=array.dtype.name) for array in batch]
        shift = tf.keras.layers.Dense(grad.shape[-1], kernel_initializer="identity")
        model = tf.keras.Model(inputs, Layer(blank=0)(shift(inputs[0]), *inputs[1:]))
        model.compile(tf.keras.optimizers.SGD(1.0))
        model.fit(batch, verbose=0)
        error = np.abs(shift.bias.numpy() + grad.sum((0, 1, 2))).max()
        return [] if error < 1e-4 else [f"after one step, the bias is off by {error:.1e}"]

    tf.config.experimental.enable_tensor_float_32_execution(False)  # For that Dense layer. Our matmuls are CuPy's.
    for name, mode in (("eager", lambda function: function), ("tf.function", tf.function(autograph=False))):
        yield Way(name, _self_checked(computing(mode), losses.__all__), LOSS_KERNELS | JOINER_KERNELS)
    yield Way("Keras fit", fit, LOSS_KERNELS)


FRONT_ENDS = {front_end.__name__: front_end for front_end in (cupy, torch, tensorflow)}


def _counted(gpu: driver.CupyDriver, variant: Any, *rest: Any, launch: Any = driver.CupyDriver.launch) -> None:
    launch(gpu, variant, *rest)
    _launches.append(variant.name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("front_end", choices=FRONT_ENDS)
    parser.add_argument("findings", type=Path, help="the JSON file to write")
    parser.add_argument("--rehearse", action="store_true", help="on the double of CuPy's driver")
    options, ways = parser.parse_args(), {}
    try:
        with mock.patch.object(driver.CupyDriver, "launch", _counted):
            for way in FRONT_ENDS[options.front_end](options.rehearse):
                _launches.clear()
                faults = way.faults()
                faults += [f"{kernel} was never launched" for kernel in sorted(way.kernels - set(_launches))]
                if options.rehearse:  # A real GPU raises an error after a kernel's fault. The double only notes it.
                    from support import cupy_double

                    faults += map(str, cupy_double.take_failures())
                ways[way.name] = {"faults": faults, "launches": collections.Counter(_launches)}
                options.findings.write_text(json.dumps({"ways": ways}))
                print(f"{way.name}: {'; '.join(faults) or f'{len(_launches)} launches, all right'}")
    except NotForCuda:
        options.findings.write_text(json.dumps({"outcome": "not built for CUDA"}))
    return int(any(way["faults"] for way in ways.values()))


if __name__ == "__main__":
    sys.exit(main())
