"""A fused loss whose lattice is too large to hold at once, a group of utterances at a time.

Only the ledger outlasts a group, and it is about a fifth of the lattice's size.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from cupy_rnnt._core.interfaces import Array
from cupy_rnnt._core.kept import Kept
from cupy_rnnt._core.ledger import sections_of
from cupy_rnnt._core.options import changed
from cupy_rnnt._core.problem import TRANSCRIPTS, Problem
from cupy_rnnt._cuda.lattice import pack_batch
from cupy_rnnt._cuda.ledger import CudaLedger
from cupy_rnnt._cuda.stages import Stages


def in_groups(
    stages: Stages[Array],
    problem: Problem,
    memory: Array,
    kept: Kept[Array] | None,
    transcripts: Mapping[str, Array],
    loss: Array,
    size: int,
) -> Iterator[tuple[slice, CudaLedger[Array]]]:
    """Implements ``Backend.ledgers``."""
    device, spans = stages.device, sections_of(problem).spans
    losses = device.empty((problem.batch,), problem.real)
    each = problem._replace(options=changed(problem.options, reduction="none", zero_infinity=False, check=False))
    for start in range(0, problem.batch, size):
        group = slice(start, min(start + size, problem.batch))
        own_spans = {name: _part(span, group, problem.batch) for name, span in spans.items()}
        own_spans["factor"] = spans["factor"]  # The batch has only one.
        own = {name: transcripts[name][group] for name in TRANSCRIPTS if name in transcripts}
        part, first_row = each.of_batch(group.stop - start), problem.of_batch(start).rows
        yield group, CudaLedger(stages, part, memory, own_spans, own, losses[group], kept, first_row)

    # The reduction and the check see the whole batch, as a lattice with only each utterance's end node.
    wide: Any = device.cast(losses, "float64")
    log_z = -wide
    whole = stages.lattice(problem, transcripts, has_nodes=False)
    ends = pack_batch(whole.fields._replace(alpha=device.address(log_z), slots=1))
    results = {"loss": device.address(loss), "factor": device.address(memory) + spans["factor"].start}
    stages.finish(whole, ends, 0, results)


def _part(section: slice, group: slice, batch: int) -> slice:
    each = (section.stop - section.start) // batch
    return slice(section.start + each * group.start, section.start + each * group.stop)
