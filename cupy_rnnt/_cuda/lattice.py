"""A batch's working memory, and the struct that tells the kernels of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Generic

from cupy_rnnt._core.graph import Skewed, skewed
from cupy_rnnt._core.interfaces import Array, Gpu
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._cuda import structs
from cupy_rnnt._cuda.plan import plan_of, workspace

_NULL = dict.fromkeys(structs.Batch._fields[: structs.Batch._fields.index("rows")], 0)
pack_batch = structs.layout_of(structs.Batch).pack


class Lattice(Generic[Array]):
    """One allocation, carved into the buffers of ``Batch`` that are not ``placed`` elsewhere."""

    def __init__(
        self, device: Gpu[Array], problem: Problem, placed: Mapping[str, int], gaps: Array | None, has_nodes: bool
    ) -> None:
        self.problem, self.stream, self.plan = problem, device.stream(), plan_of(problem)
        layout = skewed(problem.graph, problem.max_frames, problem.width) if has_nodes else Skewed(0, 0, 0, 0)
        offsets, size = workspace(problem, layout.levels * layout.positions)
        self.positions, self.memory = layout.positions, device.empty((size,), "uint8")
        base = device.address(self.memory)
        self.fields = batch_fields(problem, layout, {**{name: base + at for name, at in offsets.items()}, **placed})
        if gaps is not None:
            self.gaps = device.contiguous(gaps)  # Any copy must last as long as the lattice.
            self.fields = self.fields._replace(gaps=device.address(self.gaps), gap_columns=gaps.shape[1])
        self.batch = pack_batch(self.fields)


def batch_fields(problem: Problem, layout: Skewed, addresses: dict[str, int]) -> structs.Batch:
    options = problem.options
    return structs.Batch(
        **(_NULL | addresses),
        rows=problem.rows,
        slots=layout.levels * layout.positions,
        sigma=options.sigma,
        delay_penalty=options.delay_penalty,
        fastemit_lambda=options.fastemit_lambda,
        gap_penalty=options.gap_penalty,
        batch=problem.batch,
        max_frames=problem.max_frames,
        span=problem.span,
        max_labels=problem.max_labels,
        width=problem.width,
        t_stride=layout.t_stride,
        u_stride=layout.u_stride,
        tokens=problem.tokens,
        blank=problem.blank,
        from_log_probs=options.from_log_probs,
        gap_columns=0,
        open_end=problem.open_end,
    )
