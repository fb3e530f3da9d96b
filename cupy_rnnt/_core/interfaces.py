"""The joints between the layers: a front end's Device holds arrays, and a Backend computes on them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from numpy.typing import NDArray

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
class Joiner(Generic[Array]):
    """hidden[b, t, u] = dropout(activation(encoder[b, t] + predictor[b, u])), both contiguous and of one type."""

    encoder: Array
    predictor: Array
    activation: str = "identity"
    dropout: float = 0.0
    seed: int = 0
    upstream: Array | None = None  # In backward. An utterance whose upstream is 0 must not spread its NaN.

    @property
    def cutoff(self) -> int:
        """An element is dropped when its 32-bit hash is below this."""
        return min(round(self.dropout * 2**32), 2**32 - 1)


@dataclass
class Layer(Generic[Array]):
    """The output layer in the type of the matmuls. Any classes added at the end have a logit of -inf."""

    weight: Array
    bias: Array | None
    sizes: Array | None = None  # Each class's squared norm, for a backend whose screen needs them.


class Ledger(Protocol[Array, Lattice]):
    """The fused joiner's work on the buffer that ``_core/ledger.py`` describes. A tally is [B, tiles, 4]."""

    def lattice(self, transcripts: Mapping[str, Array]) -> Lattice:
        """The backend's, and a copy in the ledger of what backward needs of it."""

    def census(self, lattice: Lattice) -> HostArray:
        """Mark every live row as unscored and unsure, and return the tally."""

    def screen(self, lattice: Lattice, joiner: Joiner[Array], layer: Layer[Array]) -> None:
        """Give every live row a mark, and the emissions of a softmax over just the classes that its arcs use."""

    def survey(self, lattice: Lattice, loss: Array | None) -> HostArray:
        """Sweep, write the weights and the loss, mark the rows by their occupancy, and return the tally.

        With no loss, maxima stand for sums: a weight is the best path through its emission over the best of all.
        """

    def choose(self, marks: HostArray, counts: HostArray) -> int:
        """Choose each utterance's rows that have its mark, given their number in each tile. Return the total."""

    def chosen(self, count: int, joiner: Joiner[Array]) -> tuple[Array, Array]:
        """List those rows and their cells in order, and count them as scored."""

    def differentiate(self, logits: Array, rows: Array, upstream: Array | None) -> Array:
        """Turn the logits of these rows into their gradient, in place. Return ones [n, summing_rows]."""


class Backend(Protocol[Array, Lattice]):
    """The three stages: score the rows, sweep the lattice, and turn records into a gradient.

    Buffers come by name. Where a method takes ``rows``, the logits are a matrix of just those rows of the layout.
    """

    chunk_bytes: int  # The fused joiner's default working memory. Half types take half, for as many rows.
    summing_rows: int  # The thinnest matrix that its matmul likes.
    queues: bool  # Whether it runs behind the host, as a GPU does. If not, results' buffers must hold zeros.

    @property
    def device(self) -> Device[Array]: ...
    def scope(self) -> AbstractContextManager[object]:
        """The context in which to call the other methods."""

    def lattice(self, problem: Problem, transcripts: Mapping[str, Array]) -> Lattice:
        """Make room for the emissions, and mark the utterances whose lengths or labels are out of range."""

    def has_doubts(self) -> bool:
        """Whether this thread's last lattice with ``check`` met a value that the checks might report."""

    def score(self, lattice: Lattice, logits: Array, rows: Array | None = None) -> None: ...
    def sum_paths(self, lattice: Lattice, results: Mapping[str, Array]) -> object:
        """Write those that are given of: loss, records and factor, weights [rows, emissions], occupancy."""

    def best_paths(self, lattice: Lattice, results: Mapping[str, Array]) -> None:
        """Write frames, scores and, if it is given, durations."""

    def gradient(self, problem: GradientProblem, inputs: Mapping[str, Array], out: Array) -> None:
        """The inputs are logits, records, factor and any upstream. On a GPU, ``out`` is contiguous."""

    def additive_emissions(self, lattice: Lattice, sides: Joiner[Array], emissions: Array, targets: Array) -> None:
        """Write the log-probabilities [B, T, U + 1, emissions] of encoder + predictor, and targets for them.

        The order is: label, big blanks and blank by class, durations. Padding is 0. The targets are 0, but the
        blank's emission for a label that is the blank, and -1 for a bad utterance.
        """

    def additive_gradients(
        self, lattice: Lattice, sides: Joiner[Array], d_emissions: Array, d_encoder: Array, d_predictor: Array
    ) -> None: ...

    def layer(self, weight: Array, bias: Array | None, dtype: str) -> Layer[Array]: ...
    def ledger(self, problem: Problem, memory: Array) -> Ledger[Array, Lattice]: ...
    def join(self, joiner: Joiner[Array], cells: Array, hidden: Array) -> None:
        """Fill ``hidden`` [n, H] for n ascending cells, each numbered (b * T + t) * (U + 1) + u."""

    def unjoin(
        self, joiner: Joiner[Array], cells: Array, d_hidden: Array, d_encoder: Array | None, d_predictor: Array | None
    ) -> None:
        """Add the gradient of ``join`` to the two totals, in a fixed order. May overwrite ``d_hidden``."""
