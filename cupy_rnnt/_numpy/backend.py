"""The NumPy backend: the stages, strung together over groups of utterances."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager

import numpy as np

from cupy_rnnt._core import limits, memory
from cupy_rnnt._core.checks import Read
from cupy_rnnt._core.graph import skewed
from cupy_rnnt._core.interfaces import Chunk, Device, Needed, Selection
from cupy_rnnt._core.joiner import Joiner, Layer
from cupy_rnnt._core.kept import Kept
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.records import OCCUPANCY, SUM_SCALE, UTTERANCE, GradientProblem, record_size
from cupy_rnnt._core.specs import FLOAT_SIZES, ceil_div
from cupy_rnnt._numpy import additive, ctc_paths, pool, records
from cupy_rnnt._numpy import joiner as hidden_layer
from cupy_rnnt._numpy.backtrace import backtrace
from cupy_rnnt._numpy.ctc import CtcSums
from cupy_rnnt._numpy.gradient import gradient
from cupy_rnnt._numpy.lattice import Lattice
from cupy_rnnt._numpy.ledger import CHUNK_BYTES, NumpyLedger, SavedNumpyLedger, recall
from cupy_rnnt._numpy.rough import rough_frames
from cupy_rnnt._numpy.rows import Floats, Rows
from cupy_rnnt._numpy.score import score
from cupy_rnnt._numpy.sweep import ArcSums

# Utterances are swept together, to share NumPy's calls, until their lattices hold this many nodes.
_GROUP_NODES = 1 << 20


class NumpyBackend:
    """Implements ``Backend``."""

    piece_cells = 1 << 20
    chunk_bytes = CHUNK_BYTES
    summing_rows = 1
    reads_hidden = checks_first = writes_strided = True

    def __init__(self, device: Device[Floats], threads: int) -> None:
        self.device, self.threads = device, threads

    def scope(self) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Floats:
        """Return zeros. They cost nothing until they are touched, and only what is not 0 will be written."""
        return self.device.zeros(shape, dtype)

    def lattice_bytes(self, problem: Problem, with_weights: bool) -> int:
        """Long utterances are swept one at a time, with a table for each arc, for alpha and perhaps for beta."""
        graph, real, save = problem.graph, FLOAT_SIZES[problem.real], problem.options.save
        per_cell = _score_bytes(problem)
        if save and not graph.ctc:
            per_cell += 0 if problem.options.from_log_probs else 2 * real  # The norms.
            per_cell += real * record_size(problem) if problem.packed or problem.banded else 0  # Written by cell first.
        layout = skewed(graph, problem.max_frames, problem.width)
        # CTC has its scores, and two tables for each direction, over half of its nodes.
        node_bytes = 4 * (3 + 2 * with_weights) if graph.ctc else 8 * (len(graph.arcs) + 1 + with_weights)
        return limits.cells(problem) * per_cell + node_bytes * layout.levels * layout.positions

    def check_size(self, problem: Problem, needed: Callable[[Problem], int], read: Read) -> None:
        """The host hands out pages that it may not have, so it is asked first."""
        frames = min(int(read("logit_lengths").max(initial=0)), problem.max_frames)
        labels = min(int(read("target_lengths").max(initial=0)), problem.max_labels)
        span = min(problem.span, labels + 1)
        rows = problem.rows if problem.packed else problem.batch * frames * span
        used = problem._replace(max_frames=frames, max_labels=labels, span=span, rows=rows)
        # Of the padding beyond the longest utterance, only the scores are filled, if a lattice is stored at all.
        size = min(needed(used) + _score_bytes(problem) * (limits.cells(problem) - limits.cells(used)), needed(problem))
        if size > (free := memory.available()):
            raise limits.TooLarge(size, free)

    def lattice(self, problem: Problem, transcripts: Mapping[str, Floats]) -> Lattice:
        return Lattice(problem, transcripts)

    def met_odd_values(self) -> bool:
        return False  # The checks have run already.

    def score(self, lattice: Lattice, logits: Floats, rows: Floats | None = None) -> None:
        places = lattice.live_rows() if rows is None else (np.arange(len(rows)), lattice.cells_of(rows))
        score(lattice, Rows(logits), *places, self.threads)

    def sum_paths(self, lattice: Lattice, results: Mapping[str, Floats], best: bool = False, parts: int = 1) -> Floats:
        """Return log Z, or with ``best`` the best path's score. More ``parts`` take more calls, and less memory."""
        problem = lattice.problem
        # Each result that has a row for each row of the logits, as [fields, rows] and as [fields, B, T, W].
        by_row = {"weights": results["weights"].T} if "weights" in results else {}
        if "records" in results:
            by_row["records"] = results["records"].reshape(results["records"].shape[::-1])
        scattered = problem.packed or problem.banded
        by_cell = {
            name: np.zeros((len(array), *lattice.shape), lattice.real)
            if scattered
            else array.reshape(len(array), *lattice.shape)
            for name, array in by_row.items()
        }

        def write(block: records.Block, weights: Floats) -> None:
            if "occupancy" in results:
                results["occupancy"][block] = weights[: problem.graph.token_emissions].sum(axis=0)
            if "weights" in by_cell:
                by_cell["weights"][(slice(None), *block)] = weights
            if "records" in by_cell:
                records.write(lattice, block, weights, by_cell["records"])

        log_z, lattice.alpha = np.empty(problem.batch), None
        for group in _groups(problem, parts):
            log_z[group] = self._weigh(
                lattice, group, write if by_cell or "occupancy" in results else None, best, parts
            )
        if lattice.bad.any():
            _spoil(lattice, results.get("occupancy"), by_cell)
        if scattered and by_row:
            rows, cells = lattice.live_rows()
            for name, array in by_row.items():
                for target, source in zip(array, by_cell[name], strict=True):
                    target[rows] = source.take(cells)
        if "loss" in results:
            _reduce(lattice, log_z, results)
        return log_z

    def _weigh(
        self,
        lattice: Lattice,
        group: slice,
        use: Callable[[records.Block, Floats], None] | None,
        best: bool,
        parts: int,
    ) -> Floats:
        """Return a group's log Z, and hand the weights of its emissions to ``use``, a block at a time."""
        sums: CtcSums | ArcSums = (
            CtcSums(lattice, group, with_beta=use is not None)
            if lattice.problem.graph.ctc
            else ArcSums(lattice, group, use is not None, best, self.threads)
        )
        log_z = sums.log_z()
        log_z[log_z.astype(lattice.real) == -np.inf] = -np.inf  # A loss that overflows its type counts as infinite.
        if use is not None:

            def task(block: records.Block) -> None:
                use(block.within(group), sums.emission_weights(log_z, block.utterances, block.frames))

            pool.for_each(records.blocks_of(sums.shape, parts), self.threads, task)
        return log_z

    def best_paths(self, lattice: Lattice, results: Mapping[str, Floats], is_swept: bool) -> None:
        if not is_swept:
            self.sum_paths(lattice, {}, best=True)
        backtrace(lattice, results)

    def ctc_paths(self, problem: Problem, inputs: Mapping[str, Floats], results: Mapping[str, Floats]) -> None:
        ctc_paths.write(Lattice(problem, inputs), Rows(inputs["logits"]), results, self.threads)

    def ctc_path_bytes(self, problem: Problem) -> int:
        return ctc_paths.needed_bytes(problem)

    def rough_frames(self, logits: Floats, labels: Floats) -> Floats:
        return rough_frames(logits, labels, self.threads)

    def gradient(self, problem: GradientProblem, inputs: Mapping[str, Floats], out: Floats) -> None:
        if out.size:
            fields = inputs["records"].reshape(inputs["records"].shape[::-1])
            scales = inputs["factor"] * inputs.get("upstream", 1)
            gradient(problem, Rows(inputs["logits"]), fields, scales, Rows(out), self.threads)

    def additive_emissions(self, lattice: Lattice, sides: Joiner[Floats], emissions: Floats, targets: Floats) -> None:
        additive.emissions(self.device, lattice, sides, emissions, targets)

    def additive_gradients(
        self, lattice: Lattice, sides: Joiner[Floats], d_emissions: Floats, d_encoder: Floats, d_predictor: Floats
    ) -> None:
        grads = additive.gradients(self.device, lattice, sides, d_emissions)
        for result, grad in zip((d_encoder, d_predictor), grads, strict=True):
            self.device.assign(result, grad)

    def layer(self, weight: Floats, bias: Floats | None, dtype: str) -> Layer[Floats]:
        weight = self.device.contiguous(self.device.cast(weight, dtype))
        return Layer(weight, None if bias is None else self.device.contiguous(self.device.cast(bias, dtype)))

    def ledger(self, problem: Problem, memory: Floats, transcripts: Mapping[str, Floats]) -> NumpyLedger:
        return NumpyLedger(Lattice(problem, transcripts), memory, None, None, self.threads, self.sum_paths)

    def group_size(self, problem: Problem) -> int:
        return problem.batch  # Its sweep has groups of its own.

    def ledgers(
        self,
        problem: Problem,
        memory: Floats,
        kept: Kept[Floats] | None,
        transcripts: Mapping[str, Floats],
        loss: Floats,
    ) -> Iterator[tuple[slice, NumpyLedger]]:
        lattice = Lattice(problem, transcripts)
        yield slice(0, problem.batch), NumpyLedger(lattice, memory, kept, loss, self.threads, self.sum_paths)

    def saved_ledger(
        self,
        problem: Problem,
        memory: Floats,
        kept: Kept[Floats] | None,
        needed: Needed,
        layer: Layer[Floats],
        upstream: Floats | None,
    ) -> SavedNumpyLedger:
        return SavedNumpyLedger(problem, memory, kept, layer.weight, upstream, self.threads)

    def recall(self, kept: Kept[Floats], rows: Floats, logits: Floats) -> None:
        recall(kept, rows, logits, self.threads)

    def join(self, joiner: Joiner[Floats], selection: Selection[Floats], hidden: Floats) -> None:
        hidden_layer.join(joiner, selection.cells, hidden, self.threads)

    def unjoin(
        self,
        joiner: Joiner[Floats],
        chunk: Chunk[Floats],
        d_hidden: Floats,
        d_encoder: Floats | None,
        d_predictor: Floats | None,
    ) -> None:
        hidden_layer.unjoin(joiner, chunk.selection.cells, chunk.hidden, d_hidden, d_encoder, d_predictor, self.threads)


def _score_bytes(problem: Problem) -> int:
    """For each cell. CTC has one score for each frame and label."""
    return 8 * (1 if problem.graph.ctc else problem.graph.emissions)


def _groups(problem: Problem, fewest: int = 1) -> Iterator[slice]:
    count = ceil_div(problem.batch * (problem.max_frames + 1) * problem.width, _GROUP_NODES)
    step = max(1, ceil_div(problem.batch, max(count, fewest)))
    return (slice(start, min(start + step, problem.batch)) for start in range(0, problem.batch, step))


def _spoil(lattice: Lattice, occupancy: Floats | None, by_cell: Mapping[str, Floats]) -> None:
    """Put NaN in the live cells of the bad utterances."""
    spoilt = np.where(lattice.live()[lattice.bad], np.nan, 0)
    if occupancy is not None:
        occupancy[lattice.bad] = spoilt
    if "weights" in by_cell:
        by_cell["weights"][:, lattice.bad] = spoilt
    if "records" in by_cell:
        by_cell["records"][OCCUPANCY, lattice.bad] = spoilt
        by_cell["records"][UTTERANCE, lattice.bad] = np.flatnonzero(lattice.bad)[:, None, None]


def _reduce(lattice: Lattice, log_z: Floats, results: Mapping[str, Floats]) -> None:
    options = lattice.problem.options
    losses = 0 - lattice.reported(log_z)
    if options.zero_infinity:
        losses[losses == np.inf] = 0
    divisor = {"mean": len(losses), "token_mean": lattice.label_counts.sum()}.get(options.reduction, 1) or 1
    loss, factor = results["loss"], 1 / divisor
    loss[...] = losses if options.reduction == "none" else (losses * SUM_SCALE).sum() / divisor / SUM_SCALE
    if options.zero_infinity and options.reduction != "none" and loss == np.inf:  # Finite losses overflowed.
        loss[...] = factor = 0
    if "factor" in results:
        results["factor"][...] = factor
