"""One variant's source, as a single string, because CuPy's disk cache does not notice a change in an included file."""

from __future__ import annotations

import functools
from pathlib import Path

from cupy_rnnt._core import activations, graph, joiner, ledger, records
from cupy_rnnt._core.activations import ACTIVATIONS, Logistic
from cupy_rnnt._core.interfaces import Counts
from cupy_rnnt._core.options import REDUCTIONS
from cupy_rnnt._core.specs import FLOAT_SIZES
from cupy_rnnt._cuda import kernels
from cupy_rnnt._cuda.kernels import KERNELS, Variant
from cupy_rnnt._cuda.structs import layout_of

COMPILE_OPTIONS = ("--std=c++17",)

_SHARED = {
    kernels: "BLOCK SWEEP_THREADS WIDEST_STEP JOIN_LANES SCREEN_POSITIONS SUMMING_ROWS",
    graph: "LABEL BLANK",
    ledger: "UNSCORED UNSURE PICKED KEPT MATTERS RECALLED LARGEST_LOSS TILE",
    joiner: "HASH_START",
    activations: "LARGEST_FACTORED",
    records: "PAIRS SAFE_SUM SUM_SCALE",
}
_ENUMERATIONS = REDUCTIONS, FLOAT_SIZES
# Structs that lie in buffers, with the type of their fields.
_PLAIN_STRUCTS = {
    "alignas(16) Utterance": ("int", ledger.Utterance._fields),
    "alignas(16) Choice": ("long long", ledger.Choice._fields),
    "Counts": ("double", Counts._fields),
    "alignas(2 * sizeof(real)) RecordHead": ("real", records.HEAD),
}


@functools.cache
def source_of(variant: Variant) -> str:
    kernel = KERNELS[variant.name]
    constants = {name: getattr(module, name) for module, names in _SHARED.items() for name in names.split()}
    constants |= {name.upper(): number for names in _ENUMERATIONS for number, name in enumerate(names)}
    constants["VITERBI"] = int(variant.viterbi)
    lines = [f"using real = {'double' if variant.real == 'float64' else 'float'};"]
    if variant.stored is not None:
        lines.append(f"#define STORED {variant.stored}")
        constants["STORED_TYPE"] = constants[variant.stored.upper()]
    if variant.graph is not None:
        arcs = (graph.GAP, *variant.graph.arcs) if variant.viterbi else variant.graph.arcs
        lines.append(f"#define ARC_TABLE {', '.join(map(_arc_text, arcs))}")
        constants |= {"ARCS": len(arcs), **_graph_constants(variant.graph)}
    if variant.activation is not None:
        activation = ACTIVATIONS[variant.activation]
        lines += [f"#define ACTIVATION {activation.c_value}", f"#define SLOPE {activation.c_slope}"]
        form = activation.logistic or Logistic(0, 0, 0)
        constants |= {f"LOGISTIC_{name.upper()}": value for name, value in form._asdict().items()}
    lines += [f"constexpr auto {name} = {value};" for name, value in constants.items()]
    lines += [f"struct {name} {{ {kind} {', '.join(fields)}; }};" for name, (kind, fields) in _PLAIN_STRUCTS.items()]
    structs = [line for kind in kernel.parameters.values() if isinstance(kind, type) for line in layout_of(kind).lines]
    files = [_text(name) for name in (*kernel.headers, f"{variant.name}.cu")]
    return "\n".join([*lines, _text("common.cuh"), *dict.fromkeys(structs), *files])


def source_folder() -> Path:
    package = Path(__file__).parents[1]
    installed = package / "cuda_src"
    return installed if installed.is_dir() else package.parent / "cuda_src"  # The latter in a checkout.


def _text(name: str) -> str:
    return f'#line 1 "{name}"\n' + (source_folder() / name).read_text(encoding="utf-8")


def _arc_text(arc: graph.Arc) -> str:
    emissions, aheads = (", ".join(str(term[field]) for term in arc.terms) for field in (0, 1))
    return f"{{{arc.dt}, {arc.du}, {int(arc.may_end)}, {len(arc.terms)}, {{{emissions}}}, {{{aheads}}}}}"


def _graph_constants(table: graph.Graph) -> dict[str, int]:
    return {
        "TERMS": max(len(arc.terms) for arc in table.arcs),
        "EMISSIONS": table.emissions,
        "TOKEN_EMISSIONS": table.token_emissions,
        "BIG_BLANKS": table.big_blanks,
        "DURATIONS": table.duration_count,
        "SKEW": table.skew,
        "SCREEN_FRAMES": kernels.screen_frames(table),
        "CTC": int(table.ctc),
    }
