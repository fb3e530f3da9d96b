"""A call described by shapes, types and options alone, and the errors about those."""

from __future__ import annotations

import math
from typing import NamedTuple

from cupy_rnnt._core.graph import Graph
from cupy_rnnt._core.options import Options
from cupy_rnnt._core.specs import Spec, Specs, least, sum_type

_EXACT_IN_FLOAT32 = 2**24  # Records hold class and utterance numbers as floats.

LENGTHS = ("targets", "logit_lengths", "target_lengths")
TRANSCRIPTS = (*LENGTHS, "band_starts")


class Names(NamedTuple):
    """What a message calls each axis of the logits, which some losses never build."""

    batch: str
    frames: str
    nodes: str
    classes: str
    swapped: str  # The hint for when the frames and the nodes would fit each other's axis.


LOGITS = Names(
    "logits",
    "the second axis of logits",
    "the third axis of logits",
    "the last axis of logits",
    "The frame and label axes look swapped: the order is [B, T, U + 1, V].",
)


class Problem(NamedTuple):
    """Which cell (b, t, u) each row of the logits is, and what to compute.

    Unless the rows are packed, row ``(b * max_frames + t) * span + s`` is the cell (b, t, s), or
    (b, t, band_starts[b, t] + s) in a band. A CTC row serves all the nodes of its frame, so its span is 1.
    """

    options: Options
    graph: Graph
    names: Names
    dtype: str  # Of the logits.
    real: str  # Of the loss and the records.
    packed: bool
    banded: bool
    node_axis: bool  # Whether an axis of a float input, and not the targets, sets max_labels.
    rows: int
    classes: int
    batch: int
    max_frames: int  # 0 for packed rows, until their lengths are read.
    max_labels: int
    span: int
    target_columns: int
    open_end: bool = False  # Whether any arc may enter frame T, because the utterance goes on from there.
    kept_bytes: int = 0  # The fused loss's room for logits: see _core/kept.py.

    @property
    def tokens(self) -> int:
        """Classes under the token softmax; durations follow them."""
        return self.classes - self.graph.duration_count

    @property
    def blank(self) -> int:
        return self.options.blank % self.tokens

    @property
    def width(self) -> int:
        """Nodes per frame."""
        return 2 * self.max_labels + 1 if self.graph.ctc else self.max_labels + 1

    @property
    def max_targets(self) -> int:
        """The most labels that fit both the lattice and the targets."""
        return least(self.max_labels, self.target_columns)

    @property
    def loss(self) -> Spec:
        return Spec((self.batch,) if self.options.reduction == "none" else (), self.real)

    def of_batch(self, batch: int) -> Problem:
        """For this many of its utterances, unless the rows are packed."""
        return self._replace(batch=batch, rows=batch * self.max_frames * self.span)


def describe(logits: Spec, specs: Specs, options: Options, names: Names = LOGITS, nodes: int | None = None) -> Problem:
    """``nodes`` is U + 1 where something other than the logits fixes it."""
    shape, packed, banded = logits.shape, len(logits.shape) == 2, "band_starts" in specs
    batch, columns = specs["targets"].shape
    if nodes is None and len(shape) == 4 and not banded:
        nodes = shape[2]
    return Problem(
        options=options,
        graph=options.graph(),
        names=names,
        dtype=logits.dtype,
        real=options.result_dtype or sum_type(logits.dtype),
        packed=packed,
        banded=banded,
        node_axis=nodes is not None,
        rows=math.prod(shape[:-1]),
        classes=shape[-1],
        batch=batch,
        max_frames=0 if packed else shape[1],
        max_labels=columns if nodes is None else nodes - 1 if nodes else 0,
        span=shape[2] if len(shape) == 4 else 1,
        target_columns=columns,
    )


def check_shapes(
    shape: tuple[int, ...], specs: Specs, options: Options, names: Names = LOGITS, nodes: int | None = None
) -> None:
    """Refuse what ``describe`` could not describe, for logits of this shape."""
    graph, banded = options.graph(), "band_starts" in specs
    _check_rank(shape, graph, banded)
    batch = _check_batch(specs, None if len(shape) == 2 else shape, names)
    _check_classes(shape[-1], options, graph, names)
    if max(batch, shape[-1]) > _EXACT_IN_FLOAT32:
        raise ValueError(f"At most {_EXACT_IN_FLOAT32} utterances and classes fit; got {batch} and {shape[-1]}.")
    if batch and (nodes == 0 or (len(shape) == 4 and not banded and not shape[2])):
        raise ValueError(f"{names.nodes} has length 0, but must be U + 1: one more than the most labels.")


def token_classes(tokens: int, graph: Graph) -> str:
    return f"{tokens} token classes" + (f" before the {graph.duration_count} durations" if graph.duration_count else "")


def _check_rank(shape: tuple[int, ...], graph: Graph, banded: bool) -> None:
    if graph.ctc:
        ranks, expected = [3], "[B, T, V]"
    elif banded:
        ranks, expected = [4], "[B, T, S, V] when band_starts is given"
    else:
        ranks, expected = [4, 2], "padded [B, T, U + 1, V] or packed [sum of T_b * (U_b + 1), V]"
    if len(shape) not in ranks:
        hint = " For one utterance, add a batch axis." if len(shape) == ranks[0] - 1 else ""
        raise ValueError(f"logits must be {expected}; got shape {shape}.{hint}")


def _check_batch(specs: Specs, shape: tuple[int, ...] | None, names: Names) -> int:
    """Return the number of utterances, on which every argument must agree."""
    targets, starts = specs["targets"].shape, specs.get("band_starts")
    if len(targets) != 2:
        raise ValueError(f"targets must be [B, U]; got shape {targets}. Pad the transcripts to one length.")
    batch = targets[0]
    if shape is not None and shape[0] != batch:
        hint = " If time comes first, swap the first two axes." if shape[1] == batch else ""
        raise ValueError(f"{names.batch} has {shape[0]} utterances on its first axis, but targets has {batch}.{hint}")
    for name in ("logit_lengths", "target_lengths"):
        if specs[name].shape != (batch,):
            raise ValueError(f"{name} must have shape ({batch},), one length per utterance; got {specs[name].shape}.")
    if shape is not None and starts is not None and starts.shape != shape[:2]:
        raise ValueError(
            f"band_starts must have shape [B, T] = {shape[:2]}; got {starts.shape}. "
            "Give each frame's first label position only."
        )
    return batch


def _check_classes(classes: int, options: Options, graph: Graph, names: Names) -> None:
    tokens = classes - graph.duration_count
    if tokens < 1 + graph.big_blanks:
        extra = graph.duration_count + graph.big_blanks
        raise ValueError(
            f"{names.classes} has length {classes}, too short for a blank"
            + (f" and the {extra} durations {list(options.durations)}, which need a class each." if extra else ".")
        )
    if not -tokens <= options.blank < tokens:
        raise ValueError(
            f"blank is {options.blank}, but {names.classes} holds {token_classes(tokens, graph)}, so blank "
            f"must lie in [{-tokens}, {tokens - 1}]. The model's output needs a class for the blank too; "
            "blank=-1 is the last token class."
        )
    if options.blank % tokens < graph.big_blanks:
        raise ValueError(
            f"blank is {options.blank}, which leaves {options.blank % tokens} classes below it for "
            f"{graph.big_blanks} big blanks. Big blank i is class blank - 1 - i, so put the blank last: blank=-1."
        )
