"""The joints between the layers: a front end's Device holds arrays, and a Backend computes on them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from numpy.typing import NDArray

from cupy_rnnt._core.checks import Read
from cupy_rnnt._core.joiner import Joiner, Layer
from cupy_rnnt._core.kept import Kept
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.records import GradientProblem
from cupy_rnnt._core.specs import Spec

HostArray = NDArray[Any]
AnyArray = Any  # In a public signature: NumPy's, CuPy's, a list, or anything that speaks DLPack.


class Sliceable(Protocol):
    """What NumPy, CuPy and PyTorch spell alike."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __getitem__(self: Array, index: Any, /) -> Array: ...
    def __mul__(self: Array, factor: Any, /) -> Array: ...
    def reshape(self: Array, shape: tuple[int, ...], /) -> Array: ...
    def swapaxes(self: Array, first: int, second: int, /) -> Array: ...


Array = TypeVar("Array", bound=Sliceable)
Lattice = TypeVar("Lattice")


class Device(Protocol[Array]):
    """One library's arrays, in one place."""

    gpu: int | None
    half_matmul: bool  # Whether it multiplies half types well. NumPy takes 200 times as long as in float32.

    def adopt(self, name: str, array: object) -> Array | HostArray:
        """Return a caller's array as this library's, or as NumPy's if it is on the CPU, without a copy."""

    def spec(self, array: Array) -> Spec: ...
    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...
    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array: ...
    def cast(self, array: Array, dtype: str) -> Array: ...
    def from_bytes(self, memory: Array, dtype: str) -> Array:
        """The same memory, as a vector of this type."""

    def set_to_minus_one(self, integers: Array) -> None: ...
    def is_contiguous(self, array: Array) -> bool: ...
    def contiguous(self, array: Array) -> Array: ...
    def assign(self, target: Array, source: Array) -> None:
        """Copy, converting the type if need be."""

    def to_host(self, array: Array) -> HostArray: ...
    def to_device(self, array: HostArray) -> Array: ...
    def matmul(self, left: Array, right: Array, out: Array, bias: Array | None = None) -> None:
        """out = left @ right + bias."""

    def add_matmul(self, left: Array, right: Array, total: Array) -> None:
        """total += left @ right, summed in the type of ``total``."""

    def batched_matmul(self, left: Array, right: Array) -> Array: ...


View = tuple[int, tuple[int, ...], str]  # An array's address, its strides in elements, and its type.


class Gpu(Device[Array], Protocol[Array]):
    def upload(self, target: Array, source: HostArray) -> None:
        """Copy bytes from the host, without waiting for the stream."""

    def stream(self) -> int:
        """The caller's current stream. It is asked at every call, since backward may run on another thread."""

    def view(self, array: Array) -> View: ...
    def address(self, array: Array) -> int: ...
    def share(self, floats: Array) -> int:
        """The address of the caller's own floats, which cross by DLPack."""


@dataclass
class Selection(Generic[Array]):
    """Some live rows of the fused joiner, in order, and their cells, each numbered (b * T + t) * (U + 1) + u."""

    rows: Array
    cells: Array
    ends: HostArray  # [B]: where each utterance's rows end in those lists.
    places: Array | None = None  # For a backend whose ``unjoin`` looks cells up: ``join`` notes their places here.
    keep_in: Array | None = None  # In forward: the slots for the logits of its first rows.
    recall_from: Kept[Array] | None = None  # In backward, if all its rows' logits are there.

    def part(self, start: int, stop: int) -> Selection[Array]:
        """Some of the rows, for one chunk."""
        rows = self.rows[start:stop]
        cells = rows if self.cells is self.rows else self.cells[start:stop]
        return Selection(rows, cells, self.ends.clip(start, stop) - start, self.places)


@dataclass
class Chunk(Generic[Array]):
    selection: Selection[Array]
    hidden: Array
    logits: Array


class Counts(NamedTuple):
    """What a sweep finds in each utterance. All but the last count the rows with that mark."""

    unscored: HostArray
    picked: HostArray
    matters: HostArray
    recalled: HostArray
    unscored_occupancy: HostArray  # Infinite if it cannot be trusted.


class Needed(NamedTuple):
    """How many rows of each utterance matter to backward."""

    made: HostArray
    recalled: HostArray  # It may be empty, if no logits are kept.


class Ledger(Protocol[Array, Lattice]):
    """The fused joiner's forward work on the buffer that ``_core/ledger.py`` describes.

    A pass begins with either ``screen`` or ``take_live``. The last three methods act on the marks of the last sweep.
    If logits are kept, the rows that it lists for scoring get the slots that are still free.
    """

    lattice: Lattice

    def screen(self, joiner: Joiner[Array], layer: Layer[Array]) -> None:
        """Mark every live row as unscored, and give it upper bounds on its emissions."""

    def take_live(self) -> Selection[Array]:
        """List every live row, for the caller to score."""

    def sum_loss(self) -> None:
        """Write the loss alone, once every row is scored."""

    def sweep(self, best: bool, pick_above: float) -> Counts:
        """Write the weights and any loss, and mark the rows by their occupancy.

        With ``best``, maxima stand for sums: a weight is the best path through its emission over the best of all.
        """

    def take(self, wanted: HostArray) -> Selection[Array]:
        """List the rows that have the mark that is ``wanted`` in their utterance, for the caller to score."""

    def save(self, before: Needed) -> None:
        """Leave in the buffer whatever backward will need to list its rows, after those of the groups ``before``."""

    def occupied(self) -> tuple[Array, Array]:
        """The (b, t, u) [N, 3] and the occupancy [N] of the rows that matter."""


class SavedLedger(Protocol[Array]):
    """The fused joiner's backward work on that buffer."""

    mattering: list[Selection[Array]]  # The rows that matter: those to make, and then any to recall.
    # In float16, ``differentiate`` leaves the upstream's size out of the logits' gradient. These restore it.
    weight: Array  # For the hidden layer's gradient.
    side_scales: Array | None  # For ``unjoin``.
    layer_scale: Array | None  # For the layer's gradients.

    def differentiate(self, chunk: Chunk[Array]) -> Array:
        """Turn the logits into their gradient, in place. Return each row's input to the bias, [n, summing_rows]."""


class Backend(Protocol[Array, Lattice]):
    """The three stages: score the rows, sweep the lattice, and turn records into a gradient.

    Buffers come by name. Where a method takes ``rows``, the logits are a matrix of just those rows of the layout.
    """

    chunk_bytes: int  # The fused joiner's default working memory. Half types take half, for as many rows.
    piece_cells: int  # The most cells in a batch of the search's pieces, unless one piece has more.
    summing_rows: int  # The thinnest matrix that its matmul likes.
    reads_hidden: bool  # Whether ``unjoin`` reads a chunk's hidden layer, whose gradient then needs another buffer.
    checks_first: bool  # Whether it needs lengths and labels checked before it starts. If not, it looks as it runs.
    writes_strided: bool  # Whether ``gradient`` can write into an array that is not contiguous.

    @property
    def device(self) -> Device[Array]: ...
    def scope(self) -> AbstractContextManager[object]:
        """The context in which to call the other methods."""

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        """A buffer for one of its results."""

    def lattice_bytes(self, problem: Problem, with_weights: bool) -> int:
        """About the least memory that scoring and sweeping take, beyond the inputs and the results."""

    def check_size(self, problem: Problem, needed: Callable[[Problem], int], read: Read) -> None:
        """Refuse a lattice that it cannot index, or whose ``needed`` bytes its allocator would wrongly promise."""

    def lattice(self, problem: Problem, transcripts: Mapping[str, Array]) -> Lattice:
        """Make room for the emissions, and mark the utterances whose lengths or labels are out of range."""

    def met_odd_values(self) -> bool:
        """Whether this thread's last lattice with ``check`` met a value that the checks might report."""

    def score(self, lattice: Lattice, logits: Array, rows: Array | None = None) -> None: ...
    def sum_paths(self, lattice: Lattice, results: Mapping[str, Array]) -> object:
        """Write those that are given of: loss, records and factor, weights [rows, emissions], occupancy."""

    def best_paths(self, lattice: Lattice, results: Mapping[str, Array], is_swept: bool) -> None:
        """Write a transducer's ``path_results`` or ``piece_results``, perhaps from a ledger's last sweep for maxima."""

    def ctc_paths(self, problem: Problem, inputs: Mapping[str, Array], results: Mapping[str, Array]) -> None:
        """Write CTC's ``path_results``, without a lattice."""

    def ctc_path_bytes(self, problem: Problem) -> int: ...
    def rough_frames(self, logits: Array, labels: HostArray) -> HostArray:
        """Each label's frame on the regular topology's best path, if every cell of a frame had the logits [T, K].

        A blank is free, and no label scores less than ``ROUGH_FLOOR``.
        """

    def gradient(self, problem: GradientProblem, inputs: Mapping[str, Array], out: Array) -> None:
        """The inputs are logits, records, factor and any upstream."""

    def additive_emissions(self, lattice: Lattice, sides: Joiner[Array], emissions: Array, targets: Array) -> None:
        """Write the log-probabilities [B, T, U + 1, emissions] of encoder + predictor, and targets for them.

        The order is: label, big blanks and blank by class, durations. Padding is 0. The targets are 0, but the
        blank's emission for a label that is the blank, and -1 for a bad utterance.
        """

    def additive_gradients(
        self, lattice: Lattice, sides: Joiner[Array], d_emissions: Array, d_encoder: Array, d_predictor: Array
    ) -> None: ...

    def layer(self, weight: Array, bias: Array | None, dtype: str) -> Layer[Array]: ...
    def ledger(self, problem: Problem, memory: Array, transcripts: Mapping[str, Array]) -> Ledger[Array, Lattice]: ...
    def group_size(self, problem: Problem) -> int:
        """How many utterances of a fused loss it takes at once."""

    def ledgers(
        self, problem: Problem, memory: Array, kept: Kept[Array] | None, transcripts: Mapping[str, Array], loss: Array
    ) -> Iterator[tuple[slice, Ledger[Array, Lattice]]]:
        """Each such group and its part of the ledger. Once they have all been summed or swept, the loss is written."""

    def saved_ledger(
        self,
        problem: Problem,
        memory: Array,
        kept: Kept[Array] | None,
        needed: Needed,
        layer: Layer[Array],
        upstream: Array | None,
    ) -> SavedLedger[Array]: ...
    def recall(self, kept: Kept[Array], rows: Array, logits: Array) -> None:
        """Copy the kept logits of these rows, which are ascending, into ``logits`` [n, V]."""

    def join(self, joiner: Joiner[Array], selection: Selection[Array], hidden: Array) -> None:
        """Fill ``hidden`` [n, H]."""

    def unjoin(
        self,
        joiner: Joiner[Array],
        chunk: Chunk[Array],
        d_hidden: Array,
        d_encoder: Array | None,
        d_predictor: Array | None,
    ) -> None:
        """Add the gradient of ``join`` to the two totals, in a fixed order. May overwrite both hidden layers."""
