"""The fused joiner's logits, made for some rows a chunk at a time, and then thrown away."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator
from typing import Generic

from cupy_rnnt._core.interfaces import Array, Backend, Chunk, Lattice, Selection
from cupy_rnnt._core.joiner import Joiner
from cupy_rnnt._core.options import changed
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.specs import FLOAT_SIZES, ceil_div
from cupy_rnnt._losses.operation import Buffers

MODEL = ("encoder_out", "predictor_out", "weight", "bias")
_MOST_ROWS = 1 << 24


class JointModel(Generic[Array, Lattice]):
    """A call's joiner and output layer, in the type of the matmuls, which is the type of ``problem``."""

    def __init__(self, backend: Backend[Array, Lattice], problem: Problem, buffers: Buffers[Array]) -> None:
        self.backend, device, inputs, options = backend, backend.device, buffers.inputs, problem.options
        dtypes = {device.spec(inputs[name]).dtype for name in MODEL if name in inputs}
        dtype = problem.real
        if dtype == "float32" and device.half_matmul and (options.autocast or len(dtypes) == 1):
            dtype = options.autocast or dtypes.pop()
        self.problem = problem._replace(dtype=dtype, options=changed(options, save=False))  # No norms are saved.
        self.joiner = Joiner(
            encoder=device.contiguous(device.cast(inputs["encoder_out"], dtype)),
            predictor=device.contiguous(device.cast(inputs["predictor_out"], dtype)),
            activation=options.activation,
            dropout=options.dropout,
            copy_dropout=options.copy_dropout,
            seed=int(buffers.on_host.get("seed", 0)) % 2**64,
            upstream=inputs.get("upstream"),
        )
        self.layer = backend.layer(inputs["weight"], inputs.get("bias"), dtype)

    def of(self, group: slice) -> JointModel[Array, Lattice]:
        """For some of the utterances."""
        if group.stop - group.start == self.problem.batch:
            return self
        part, joiner = copy.copy(self), self.joiner
        part.problem = self.problem.of_batch(group.stop - group.start)
        part.joiner = dataclasses.replace(
            joiner, encoder=joiner.encoder[group], predictor=joiner.predictor[group], first_utterance=group.start
        )
        return part

    def chunks(self, selection: Selection[Array]) -> Iterator[Chunk[Array]]:
        """Make the logits of these rows, in two buffers that every chunk reuses."""
        backend, (classes, size), dtype = self.backend, self.layer.weight.shape, self.problem.dtype
        count, entry = selection.rows.shape[0], FLOAT_SIZES[dtype]
        if not count:
            return
        budget = self.problem.options.chunk_bytes or backend.chunk_bytes // (2 if entry == 2 else 1)
        most = min(max(budget // ((classes + size) * entry), 1), _MOST_ROWS)
        step = ceil_div(count, ceil_div(count, most))  # Equal chunks, so that none is tiny.
        hidden, logits = backend.device.empty((step, size), dtype), backend.device.empty((step, classes), dtype)
        transposed = self.layer.weight.swapaxes(0, 1)
        for start in range(0, count, step):
            if count - start < step:
                hidden, logits = hidden[: count - start], logits[: count - start]
            part = selection if step == count else selection.part(start, start + step)
            backend.join(self.joiner, part, hidden)
            backend.device.matmul(hidden, transposed, logits, self.layer.bias)
            yield Chunk(part, hidden, logits)
