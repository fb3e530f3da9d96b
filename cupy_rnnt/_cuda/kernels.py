"""One entry for each kernel: the headers that it needs, what is compiled into it, and its parameters."""

from __future__ import annotations

from typing import NamedTuple

from cupy_rnnt._core.graph import Graph
from cupy_rnnt._cuda.structs import (
    Batch,
    FrameLogits,
    HiddenLayer,
    Layer,
    Paths,
    Rounding,
    Scaling,
    Sides,
    Transcripts,
    Walk,
)

BLOCK = 256  # Threads per block, unless a kernel says otherwise.
SWEEP_THREADS = 512
WIDEST_STEP = 2  # The most nodes of a level that an arc crosses, as CTC's longest does.
JOIN_LANES = 8  # Threads per cell: enough to fill a cache line, and few enough to share the index arithmetic.
SCREEN_POSITIONS = 16  # A block of the screen takes this many label positions, and as many groups of frames.
SUMMING_ROWS = 8  # cuBLAS uses its fast kernels only when a row is a multiple of 16 bytes.

POINTER, LONG, INT, DOUBLE = "pointer", "long long", "int", "double"


class Kernel(NamedTuple):
    headers: tuple[str, ...]
    compiled: tuple[str, ...]  # The fields of a Variant that it depends on.
    parameters: dict[str, str | type]


class Variant(NamedTuple):
    """What is compiled into a kernel. Shapes and options are arguments, so a new batch never recompiles."""

    name: str
    stored: str | None = None  # The type of the caller's floats.
    real: str = "float32"
    graph: Graph | None = None
    viterbi: bool = False
    activation: str | None = None


def screen_frames(graph: Graph) -> int:
    """The frames in a thread's group. Its registers hold a sum for each frame and emission."""
    return 4 if graph.emissions <= 8 else 1


def _pointers(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), POINTER)


def _on_lattice(compiled: str, headers: str = "", **parameters: str | type) -> Kernel:
    return Kernel(("lattice.cuh", *headers.split()), ("graph", *compiled.split()), {"batch": Batch, **parameters})


def _additive(**parameters: str) -> Kernel:
    return _on_lattice("stored real", "additive.cuh", sides=Sides, **parameters)


def _on_frames(headers: str = "", **parameters: str | type) -> Kernel:
    return _on_lattice("stored real", f"{headers} frames.cuh", frames=FrameLogits, **parameters)


def _hidden(pointers: str, **more: str) -> Kernel:
    return Kernel(
        ("joiner.cuh",), ("stored", "real", "activation"), {"joiner": HiddenLayer, **_pointers(pointers), **more}
    )


_ROWS = {**_pointers("logits chosen"), "count": LONG, "classes": INT, "tile": INT, "lanes": INT}

KERNELS = {
    "prepare": _on_lattice("", given=Transcripts, columns=INT, normalised=INT, flag=POINTER),
    "score": _on_lattice("stored real", "softmax.cuh", **_ROWS),
    "sweep": _on_lattice("real viterbi", ring_levels=INT),
    "backtrace": _on_lattice("real viterbi", "paths.cuh", paths=Paths),
    "frame_norms": _on_frames("softmax.cuh"),
    "frame_sweep": _on_frames(**_pointers("before after"), first=INT, levels=INT, tiles=INT),
    "frame_walk": _on_frames("paths.cuh", walk=Walk, paths=Paths, kept=POINTER, first=INT),
    "finish": _on_lattice(
        "real", "record.cuh", reduction=INT, zero_infinity=INT, **_pointers("loss factor records occupancies weights")
    ),
    "gradient": Kernel(
        (),
        ("stored", "real"),
        {"scaling": Scaling, **_pointers("logits out"), "count": LONG, "classes": INT, "tile": INT},
    ),
    "additive_exp": _additive(),
    "additive_emit": _additive(**_pointers("sums emissions targets"), columns=INT),
    "additive_weigh": _additive(**_pointers("d_emissions sums values direct")),
    "additive_collect": _additive(**_pointers("values direct encoder_product predictor_product d_encoder d_predictor")),
    "layer": Kernel(
        (),
        ("stored", "real"),
        {"out": Layer, "weight": POINTER, "weight_type": INT, "bias": POINTER, "bias_type": INT, "classes": INT},
    ),
    "screen": _on_lattice(
        "stored real activation",
        "softmax.cuh joiner.cuh layer.cuh",
        joiner=HiddenLayer,
        layer=Layer,
        marks=POINTER,
        rounding=Rounding,
    ),
    "mark": _on_lattice("real", **_pointers("weights marks counts"), threshold=DOUBLE, pick_above=DOUBLE, tiles=INT),
    "list_rows": _on_lattice(
        "", **_pointers("marks choices rows cells kept_rows"), slots=LONG, first_row=LONG, tiles=INT
    ),
    "recall": Kernel(
        (), (), {**_pointers("kept_rows kept_logits chosen"), "count": LONG, "logits": POINTER, "words": INT}
    ),
    "rescore": _on_lattice(
        "stored real", "softmax.cuh record.cuh", **_ROWS, **_pointers("weights records bias_inputs")
    ),
    "occupied": _on_lattice("real", weights=POINTER, rows=POINTER, count=LONG, cells=POINTER, occupancy=POINTER),
    "split_upstream": Kernel(
        ("layer.cuh",),
        ("stored", "real"),
        {
            "layer": Layer,
            "factor": POINTER,
            "upstream": POINTER,
            "upstream_stride": LONG,
            **_pointers("choices recalls"),
            "batch": INT,
            "tiles": INT,
            "fastemit_lambda": DOUBLE,
            **_pointers("gains side_scales shares layer_scale weight_scale"),
        },
    ),
    "weigh_rows": _on_lattice(
        "stored real", chosen=POINTER, count=LONG, shares=POINTER, hidden=POINTER, size=INT, bias_inputs=POINTER
    ),
    "join": _hidden("hidden"),
    "unjoin": _hidden("d_hidden d_encoder d_predictor", first_utterance=INT, utterances=INT, lanes=INT),
}
