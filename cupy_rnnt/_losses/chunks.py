"""The fused joiner's logits, made for some rows a chunk at a time."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Generic

from cupy_rnnt._core.interfaces import Array, Backend, Chunk, Lattice, Selection
from cupy_rnnt._core.joiner import ROW_MULTIPLE, Joiner
from cupy_rnnt._core.kept import NUMBER_BYTES, Kept
from cupy_rnnt._core.options import changed
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.specs import FLOAT_SIZES, ceil_div, round_up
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

    def kept_in(self, memory: Array) -> Kept[Array]:
        """The slots that fit these bytes."""
        device, classes, dtype = self.backend.device, self.layer.weight.shape[0], self.problem.dtype
        row_bytes = classes * FLOAT_SIZES[dtype]
        slots = memory.shape[0] // (row_bytes + NUMBER_BYTES)
        return Kept(
            rows=device.from_bytes(memory[-slots * NUMBER_BYTES :], "int64"),
            logits=device.from_bytes(memory[: slots * row_bytes], dtype).reshape((slots, classes)),
        )

    def _chunk_rows(self, count: int) -> int:
        """The rows in each chunk of a selection. The chunks are about equal, so that none is tiny."""
        (classes, size), entry = self.layer.weight.shape, FLOAT_SIZES[self.problem.dtype]
        budget = self.problem.options.chunk_bytes or self.backend.chunk_bytes // (2 if entry == 2 else 1)
        hidden_layers = 2 if self.backend.reads_hidden else 1  # The second is for backward's gradient.
        most = min(max(budget // ((classes + hidden_layers * size) * entry), 1), _MOST_ROWS)
        multiple = ROW_MULTIPLE if count > most >= 2 * ROW_MULTIPLE else 1
        return round_up(ceil_div(count, ceil_div(count, most - most % multiple)), multiple)

    def chunks(self, selection: Selection[Array]) -> Iterator[Chunk[Array]]:
        """Give the hidden layer and the logits of these rows. Every chunk reuses two buffers, but for kept logits."""
        backend, (classes, size), dtype = self.backend, self.layer.weight.shape, self.problem.dtype
        count, slots = selection.rows.shape[0], selection.keep_in
        if not count:
            return
        step, keeping = self._chunk_rows(count), 0 if slots is None else slots.shape[0]
        hidden_buffer = backend.device.empty((step, size), dtype)
        logits_buffer = backend.device.empty((min(step, count - keeping), classes), dtype)
        transposed = self.layer.weight.swapaxes(0, 1)
        for start, stop in itertools.pairwise([*range(0, keeping, step), *range(keeping, count, step), count]):
            part = selection if stop - start == count else selection.part(start, stop)
            hidden = _first(hidden_buffer, stop - start)
            logits = slots[start:stop] if slots is not None and start < keeping else _first(logits_buffer, stop - start)
            backend.join(self.joiner, part, hidden)
            if selection.recall_from is None:
                backend.device.matmul(hidden, transposed, logits, self.layer.bias)
            else:
                backend.recall(selection.recall_from, part.rows, logits)
            yield Chunk(part, hidden, logits)


def _first(buffer: Array, rows: int) -> Array:
    return buffer if buffer.shape[0] == rows else buffer[:rows]
