"""NVRTC, which needs no GPU, compiles the kernels for every architecture from sm_75 up.

Every variant for every architecture would take ten minutes. So the oldest and the newest get every variant,
and each of the others gets one variant of every kernel, a different one each time.
"""

import itertools
import re
import struct

import numpy as np
import pytest

from cupy_rnnt import _backend, _topology
from cupy_rnnt._arrays import FLOAT_SIZES
from cupy_rnnt._cuda import kernels
from cupy_rnnt._cuda.kernels import COMPILE_OPTIONS, SIGNATURES, Struct, Variant, source_folder, source_of
from cupy_rnnt._options import REDUCTIONS
from cupy_rnnt._topology import graph_of

nvrtc = pytest.importorskip("cupy.cuda").nvrtc

ARCHITECTURES = [number for number in nvrtc.getSupportedArchs() if number >= 75]
GRAPHS = {graph: name for name, graph in _topology._FIXED.items()}
GRAPHS |= {graph_of("tdt", (0, 1, 2, 3, 4)): "tdt", graph_of("multiblank", (2, 4, 8)): "multiblank"}
TRANSDUCERS = [graph for graph in GRAPHS if not graph.ctc]
BY_EMISSIONS = [graph for graph, name in GRAPHS.items() if name in ("regular", "tdt", "multiblank")]
SUMS = ("float32", "float64")


def _variants(name, dtypes, graphs=(None,), viterbi=False, activations=(None,)):
    return [Variant(name, d, g, viterbi, a) for d, g, a in itertools.product(dtypes, graphs, activations)]


VARIANTS = {
    "prepare": _variants("prepare", ["float32"], GRAPHS),
    "score": _variants("score", FLOAT_SIZES, GRAPHS),
    "sweep": _variants("sweep", SUMS, GRAPHS) + _variants("sweep", SUMS, TRANSDUCERS, viterbi=True),
    "backtrace": _variants("backtrace", SUMS, TRANSDUCERS),
    "finish": _variants("finish", SUMS, GRAPHS),
    "gradient": _variants("gradient", FLOAT_SIZES),
    # Of the topology, the additive joiner knows only the emissions.
    **{name: _variants(name, FLOAT_SIZES, BY_EMISSIONS) for name in SIGNATURES if name.startswith("additive")},
    "mark": _variants("mark", ["float32"], TRANSDUCERS),
    "join": _variants("join", FLOAT_SIZES, activations=_backend.ACTIVATIONS),
    "unjoin": _variants("unjoin", FLOAT_SIZES, activations=_backend.ACTIVATIONS),
}
# The fewest 16-byte loads and stores. Up to two of score's loads fetch an utterance's lengths, not logits.
VECTOR_ACCESSES = {"score": (3, 0), "gradient": (2, 2), "join": (2, 1)}
PTX_TYPES = {int: "u64", np.int32: "u32", np.float64: "f64"}


def compile_source(source, architecture):
    """Return the assembler's report and the PTX, with the options that CuPy adds."""
    options = (*COMPILE_OPTIONS, "-ftz=true", "--device-as-default-execution-space", f"-arch=sm_{architecture}")
    if nvrtc.getVersion() >= (12, 9):
        options += ("--no-cache",)  # A binary from the driver's cache comes without a report.
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*options, "--ptxas-options=-v"))
        return nvrtc.getProgramLog(program), nvrtc.getPTX(program).decode()
    except nvrtc.NVRTCError:
        raise AssertionError(nvrtc.getProgramLog(program)) from None
    finally:
        nvrtc.destroyProgram(program)


def parameters_in(ptx, name):
    """Each parameter's PTX type, or its size in bytes if it is a struct."""
    listed = re.search(rf"\.entry {name}\((.*?)\)", ptx, re.DOTALL)[1].split(",")
    sizes = [re.search(r"\.align 8 \.b8 \w+\[(\d+)\]", parameter) for parameter in listed]
    return [int(size[1]) if size else text.split()[1][1:] for size, text in zip(sizes, listed, strict=True)]


def vector_accesses_in(ptx):
    pattern = r"\.global[\w.:]*\.(?:v4\.[a-z]32|v2\.[a-z]64)\s"
    return len(re.findall("ld" + pattern, ptx)), len(re.findall("st" + pattern, ptx))


def faults_of(variant, architecture):
    report, ptx = compile_source(source_of(variant), architecture)
    frames = re.findall(r"\d+ bytes stack frame.*", report)
    assert frames, report
    yield from (line for line in frames if re.search("[1-9]", line))
    declared = [kind.layout.size if isinstance(kind, Struct) else PTX_TYPES[kind] for kind in SIGNATURES[variant.name]]
    if (found := parameters_in(ptx, variant.name)) != declared:
        yield f"it takes {found}, but Python passes {declared}"
    found, fewest = vector_accesses_in(ptx), VECTOR_ACCESSES.get(variant.name, (0, 0))
    if found[0] < fewest[0] or found[1] < fewest[1]:
        yield f"it has only {found} 16-byte loads and stores"
    yield from re.findall(r"\b(?:atom|red)\.\S*f(?:16|32|64)\b", ptx)  # These would make reruns differ.


def test_every_kernel_is_listed():
    assert set(VARIANTS) == set(SIGNATURES) == {path.stem for path in source_folder().glob("*.cu")}
    assert ARCHITECTURES[0] == 75


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("architecture", ARCHITECTURES, ids="sm_{}".format)
def test_kernels_stay_in_registers_use_vectors_and_take_what_python_passes(architecture, name):
    variants = VARIANTS[name]
    if architecture not in (ARCHITECTURES[0], ARCHITECTURES[-1]):
        variants = [variants[5 * ARCHITECTURES.index(architecture) % len(variants)]]
    faults = [
        f"{variant._replace(graph=GRAPHS.get(variant.graph))}: {fault}"
        for variant in variants
        for fault in faults_of(variant, architecture)
    ]
    assert not faults, "\n".join(faults)


def assert_in_cuda(variant, claims):
    traits = "template <class T> constexpr bool floating(T*) { return false; }\n"
    traits += "constexpr bool floating(double*) { return true; }\n"
    checks = "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    compile_source(f"{source_of(variant)}\n{traits}{checks}", ARCHITECTURES[0])


def layout_claims(declared):
    yield f"sizeof({declared.name}) == {declared.layout.size}"
    codes = "@"
    for field, code in declared.fields.items():
        codes += code
        size, member = struct.calcsize(code), f"{declared.name}::{field}"
        yield f"__INTADDR__(&(({declared.name}*)0)->{field}) == {struct.calcsize(codes) - size}"
        yield f"sizeof({member}) == {size}"
        yield f"floating((decltype({member})*)0) == {int(code == 'd')}"


STRUCTS = {kind: name for name, kinds in SIGNATURES.items() for kind in kinds if isinstance(kind, Struct)}


@pytest.mark.parametrize("declared", STRUCTS, ids=lambda declared: declared.name)
def test_struct_fields_lie_where_python_packs_them(declared):
    variant = VARIANTS[STRUCTS[declared]][0]
    assert_in_cuda(variant, layout_claims(declared))
    backwards = Struct(declared.name, **dict(reversed(declared.fields.items())))
    with pytest.raises(AssertionError, match="static assertion failed"):
        assert_in_cuda(variant, layout_claims(backwards))


def _named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def _numbered(names):
    return {name.upper(): number for number, name in enumerate(names)}


SHARED_CONSTANTS = {
    "sweep": _named(kernels, "BLOCK SWEEP_THREADS") | _named(_topology, "LABEL BLANK"),
    "gradient": _named(_backend, "UTTERANCE PEAK INVERSE_SUM OCCUPANCY PAIRS"),
    "finish": _numbered("no_reduction" if name == "none" else name for name in REDUCTIONS),
    "join": _numbered(_backend.ACTIVATIONS) | _named(kernels, "JOIN_LANES"),
    # What `Lattice` allocates for each, with two emissions and float32 sums.
    "prepare": {"sizeof(Utterance)": 16, "sizeof(Norm)": 8, "sizeof(Emissions)": 16},
}


@pytest.mark.parametrize("name", SHARED_CONSTANTS)
def test_constants_that_both_sides_declare_agree(name):
    assert_in_cuda(VARIANTS[name][0], [f"{key} == {value}" for key, value in SHARED_CONSTANTS[name].items()])
