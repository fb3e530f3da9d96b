"""The structs that kernels take by value. Each class gives both the bytes that Python packs and the C declaration.

A field is annotated with its C type. A pointer is an address, and 0 for null.
"""

from __future__ import annotations

import functools
import struct
from typing import Annotated, Any, NamedTuple, get_type_hints

import numpy as np

Int = Annotated[int, "int"]
Long = Annotated[int, "long long"]
Double = Annotated[float, "double"]
Floats = Annotated[int, "const Stored*"]
Reals = Annotated[int, "const real*"]
Doubles = Annotated[int, "double*"]
Ints = Annotated[int, "int*"]
Longs = Annotated[int, "long long*"]

_CODES = {"int": "i", "unsigned": "I", "long long": "q", "unsigned long long": "Q", "double": "d"}


class Batch(NamedTuple):
    utterances: Annotated[int, "struct Utterance*"]  # [batch]
    labels: Ints  # [batch, max_labels + 1]; -1 from an utterance's last position on.
    band_starts: Ints  # [batch, max_frames], or null.
    first_rows: Longs  # [batch] for packed rows, or null.
    next_same: Ints  # CTC only: [batch, max_labels + 1], see prepare.cu.
    norms: Annotated[int, "struct Norm*"]  # [rows], or null if no record will need them.
    emissions: Annotated[int, "struct Emissions*"]  # [batch, slots], like alpha and beta, stored level by level.
    alpha: Doubles
    beta: Doubles
    gaps: Annotated[int, "const bool*"]  # [batch, gap_columns], or null.
    rows: Long
    slots: Long
    sigma: Double
    delay_penalty: Double
    fastemit_lambda: Double
    gap_penalty: Double
    batch: Int
    max_frames: Int
    span: Int
    max_labels: Int
    width: Int
    t_stride: Int
    u_stride: Int
    tokens: Int
    blank: Int
    from_log_probs: Int
    gap_columns: Int
    open_end: Int


class Integers(NamedTuple):
    """A vector or matrix of any integer type and strides."""

    address: Annotated[int, "const void*"]
    row_stride: Long
    column_stride: Long
    size: Long  # In bytes, and negative for a signed type.


class Transcripts(NamedTuple):
    targets: Integers
    logit_lengths: Integers
    target_lengths: Integers
    band_starts: Integers


class Paths(NamedTuple):
    """The results of _core/paths.py."""

    frames: Longs  # [batch, columns], like the next two.
    durations: Longs
    label_scores: Annotated[int, "real*"]
    scores: Annotated[int, "real*"]  # [batch]
    entries: Longs  # [batch, max_frames], like the next; or null, like the next two.
    blank_arcs: Doubles
    label_arcs: Doubles  # [batch, columns]
    tolerance: Double  # Within which paths tie.
    columns: Long


class FrameLogits(NamedTuple):
    """Scores that depend on the frame alone."""

    logits: Floats  # [batch, max_frames, classes]
    norms: Annotated[int, "struct LogNorm*"]  # [batch, max_frames]
    floor: Double  # The least that a label scores.
    classes: Long


class Walk(NamedTuple):
    """The working memory of a walk back through one stretch."""

    ring: Doubles  # [batch, 2, window]: two levels of alpha.
    steps: Annotated[int, "unsigned char*"]  # [batch, stretch, window]: how many nodes the best arc into each crosses.
    reached: Ints  # [batch]: the node where the walk stands between launches, or -1 with no path.
    stretch: Int
    window: Int


class Scaling(NamedTuple):
    records: Reals
    factor: Reals  # Null for 1.
    upstream: Reals  # Null for 1.
    upstream_stride: Long
    clamp: Double
    threshold: Double
    pairs: Int
    tokens: Int


class HiddenLayer(NamedTuple):
    encoder: Floats  # [batch, max_frames, size]
    predictor: Floats  # [batch, width, size]
    cells: Annotated[int, "const long long*"]  # [count], ascending.
    places: Ints  # [batch, max_frames, width], or null: where join notes each cell's place among those.
    side_scales: Reals  # [batch], or null for 1.
    upstream: Reals  # Or null.
    upstream_stride: Long
    seed: Annotated[int, "unsigned long long"]
    keep_scale: Double
    count: Int  # type: ignore[assignment]
    batch: Int
    max_frames: Int
    width: Int
    size: Int
    first_utterance: Int  # This and the rest are the dropout mask's: see _core/joiner.py.
    has_copies: Int
    even_cutoff: Annotated[int, "unsigned"]
    odd_cutoff: Annotated[int, "unsigned"]


class Rounding(NamedTuple):
    """What the screen allows for in a matmul's logits."""

    room: Double  # What a logit's square must stay below, to be finite.
    operands: Double  # This and the next are relative to the product of the hidden layer's and the weights' norms.
    sums: Double
    logits: Double  # Relative to the logit.


class Layer(NamedTuple):
    weight: Annotated[int, "Stored*"]  # [classes, size]
    bias: Annotated[int, "Stored*"]  # [classes]
    squared_norms: Annotated[int, "real*"]  # [classes]
    classes: Int
    size: Int


class Sides(NamedTuple):
    encoder: Floats  # [batch, max_frames, classes]
    predictor: Floats  # [batch, width, classes]
    encoder_exp: Doubles  # [batch, max_frames, tokens]: exp(logit - peak), and 0 in padding.
    predictor_exp: Doubles  # [batch, width, tokens]
    peaks: Annotated[int, "real*"]  # The encoder's rows, then the predictor's.
    classes: Long


class Layout:
    """One struct's bytes and C text. Its fields are either all structs or all plain."""

    def __init__(self, declared: type) -> None:
        hints = get_type_hints(declared, include_extras=True)
        self.parts = [layout_of(hint) for hint in hints.values() if not hasattr(hint, "__metadata__")]
        types = {name: hint.__name__ if self.parts else hint.__metadata__[0] for name, hint in hints.items()}
        codes = [part.codes for part in self.parts] or ["Q" if "*" in c else _CODES[c] for c in types.values()]
        self.codes: str = "".join(codes) + "0q"
        self._packer = struct.Struct(self.codes)
        self.dtype = np.dtype((np.void, self._packer.size))
        fields = "".join(f" {c_type} {name};" for name, c_type in types.items())
        self.lines: list[str] = [line for part in self.parts for line in part.lines]
        self.lines.append(f"struct {declared.__name__} {{{fields} }};")

    def pack(self, fields: tuple[Any, ...]) -> Any:
        """CuPy passes an array of one element by value."""
        return np.frombuffer(self._packer.pack(*(sum(fields, ()) if self.parts else fields)), self.dtype)


layout_of = functools.cache(Layout)
