"""The CUDA backend: the three stages, and the two joiners."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from cupy_rnnt._core import limits
from cupy_rnnt._core.checks import Read
from cupy_rnnt._core.graph import skewed
from cupy_rnnt._core.interfaces import Array, Chunk, HostArray, Needed, Selection
from cupy_rnnt._core.joiner import Joiner, Layer
from cupy_rnnt._core.kept import Kept
from cupy_rnnt._core.ledger import sections_of
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.specs import ceil_div
from cupy_rnnt._cuda import joiner as hidden_layer
from cupy_rnnt._cuda import paths, structs, tuning
from cupy_rnnt._cuda.groups import in_groups
from cupy_rnnt._cuda.kernels import BLOCK, SUMMING_ROWS
from cupy_rnnt._cuda.lattice import Lattice
from cupy_rnnt._cuda.ledger import CudaLedger, SavedCudaLedger
from cupy_rnnt._cuda.plan import workspace
from cupy_rnnt._cuda.stages import Stages


class CudaBackend(Stages[Array]):
    """Implements ``Backend``."""

    chunk_bytes = 512 << 20  # One chunk holds what the screen picks from 30 utterances of speech with 500 classes.
    piece_cells = 1 << 23  # One batch holds an hour of speech.
    summing_rows = SUMMING_ROWS
    reads_hidden = checks_first = writes_strided = False

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.device.empty(shape, dtype)

    def lattice_bytes(self, problem: Problem, with_weights: bool) -> int:
        layout = skewed(problem.graph, problem.max_frames, problem.width)
        return workspace(problem, layout.levels * layout.positions)[1]

    def check_size(self, problem: Problem, needed: Callable[[Problem], int], read: Read) -> None:
        """A GPU's allocator refuses what does not fit."""
        limits.check_gpu_levels(problem)

    def best_paths(self, lattice: Lattice[Array], results: Mapping[str, Array], is_swept: bool) -> None:
        paths.best_paths(self, lattice, results, is_swept)

    def ctc_paths(self, problem: Problem, inputs: Mapping[str, Array], results: Mapping[str, Array]) -> None:
        paths.frame_paths(self, problem, inputs, -math.inf, results)

    def ctc_path_bytes(self, problem: Problem) -> int:
        return paths.needed_bytes(problem)

    def rough_frames(self, logits: Array, labels: HostArray) -> HostArray:
        return paths.rough_frames(self, logits, labels)

    def _on_rows(self, name: str, lattice: Lattice[Array], threads: int, /, **given: Any) -> None:
        """Launch at least this many threads. Arrays among the arguments go by address."""
        given = {key: v if isinstance(v, (int, tuple)) else self.device.address(v) for key, v in given.items()}
        self.launch(name, lattice.plan, lattice.stream, (ceil_div(threads, BLOCK),), batch=lattice.batch, **given)

    def _exponentiate(self, lattice: Lattice[Array], sides: Joiner[Array]) -> tuple[dict[str, Array], Any, Array]:
        """Return the buffers of ``Sides``, the struct, and each cell's softmax sum."""
        device, problem = self.device, lattice.problem
        side_rows = problem.batch * (problem.max_frames + problem.width)
        buffers = {
            "encoder_exp": device.empty((problem.batch, problem.max_frames, problem.tokens), "float64"),
            "predictor_exp": device.empty((problem.batch, problem.width, problem.tokens), "float64"),
            "peaks": device.empty((side_rows,), problem.real),
        }
        addresses = {name: device.address(array) for name, array in buffers.items()}
        fields = structs.Sides(
            device.share(sides.encoder), device.share(sides.predictor), **addresses, classes=problem.classes
        )
        self._on_rows("additive_exp", lattice, 32 * side_rows, sides=fields)
        return buffers, fields, device.batched_matmul(buffers["encoder_exp"], buffers["predictor_exp"].swapaxes(1, 2))

    def additive_emissions(
        self, lattice: Lattice[Array], sides: Joiner[Array], emissions: Array, targets: Array
    ) -> None:
        problem = lattice.problem
        _buffers, fields, sums = self._exponentiate(lattice, sides)
        threads = max(problem.rows, problem.batch * problem.max_targets)
        results = {"emissions": emissions, "targets": targets, "columns": problem.max_targets}
        self._on_rows("additive_emit", lattice, threads, sides=fields, sums=sums, **results)

    def additive_gradients(
        self, lattice: Lattice[Array], sides: Joiner[Array], d_emissions: Array, d_encoder: Array, d_predictor: Array
    ) -> None:
        device, problem = self.device, lattice.problem
        buffers, fields, ratios = self._exponentiate(lattice, sides)
        shared = {
            "sides": fields,
            "values": device.empty((problem.rows, problem.graph.emissions + 1), problem.real),
            "direct": device.empty((problem.rows, 2), "float64"),
        }
        d_emissions = device.contiguous(d_emissions)
        self._on_rows("additive_weigh", lattice, problem.rows, d_emissions=d_emissions, sums=ratios, **shared)
        encoder_product = device.batched_matmul(ratios, buffers["predictor_exp"])
        predictor_product = device.batched_matmul(ratios.swapaxes(1, 2), buffers["encoder_exp"])
        shared |= {"encoder_product": encoder_product, "predictor_product": predictor_product}
        threads = BLOCK * problem.batch * (problem.max_frames + problem.width)
        self._on_rows("additive_collect", lattice, threads, d_encoder=d_encoder, d_predictor=d_predictor, **shared)

    def layer(self, weight: Array, bias: Array | None, dtype: str) -> Layer[Array]:
        return hidden_layer.layer(self, weight, bias, dtype)

    def ledger(self, problem: Problem, memory: Array, transcripts: Mapping[str, Array]) -> CudaLedger[Array]:
        return CudaLedger(self, problem, memory, sections_of(problem).spans, transcripts, None)

    def group_size(self, problem: Problem) -> int:
        groups = ceil_div(self.lattice_bytes(problem, True), tuning.CURRENT.lattice_bytes)
        return ceil_div(problem.batch, max(groups, 1))

    def ledgers(
        self, problem: Problem, memory: Array, kept: Kept[Array] | None, transcripts: Mapping[str, Array], loss: Array
    ) -> Iterator[tuple[slice, CudaLedger[Array]]]:
        if (size := self.group_size(problem)) < problem.batch:
            return in_groups(self, problem, memory, kept, transcripts, loss, size)
        whole = CudaLedger(self, problem, memory, sections_of(problem).spans, transcripts, loss, kept)
        return iter([(slice(0, problem.batch), whole)])

    def saved_ledger(
        self,
        problem: Problem,
        memory: Array,
        kept: Kept[Array] | None,
        needed: Needed,
        layer: Layer[Array],
        upstream: Array | None,
    ) -> SavedCudaLedger[Array]:
        return SavedCudaLedger(self, problem, memory, kept, needed, layer, upstream)

    def recall(self, kept: Kept[Array], rows: Array, logits: Array) -> None:
        hidden_layer.recall(self, kept, rows, logits)

    def join(self, joiner: Joiner[Array], selection: Selection[Array], hidden: Array) -> None:
        hidden_layer.join(self, joiner, selection, hidden)

    def unjoin(
        self,
        joiner: Joiner[Array],
        chunk: Chunk[Array],
        d_hidden: Array,
        d_encoder: Array | None,
        d_predictor: Array | None,
    ) -> None:
        hidden_layer.unjoin(self, joiner, chunk.selection, d_hidden, d_encoder, d_predictor)
