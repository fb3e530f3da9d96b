"""NVRTC, which needs no GPU, compiles the kernels for every architecture from sm_75 up.

Every variant for every architecture would take ten minutes. So the oldest and the newest get every variant,
and each of the others gets one variant of every kernel, a different one each time.
"""

import itertools
import re

import pytest

from cupy_rnnt._core import graph
from cupy_rnnt._core.activations import ACTIVATIONS
from cupy_rnnt._core.graph import graph_of
from cupy_rnnt._core.options import Options
from cupy_rnnt._core.problem import describe
from cupy_rnnt._core.specs import FLOAT_SIZES, Spec, sum_type
from cupy_rnnt._cuda import kernels
from cupy_rnnt._cuda.kernels import KERNELS, Variant
from cupy_rnnt._cuda.plan import workspace
from cupy_rnnt._cuda.source import COMPILE_OPTIONS, source_folder, source_of
from cupy_rnnt._cuda.structs import layout_of

nvrtc = pytest.importorskip("cupy.cuda").nvrtc

ARCHITECTURES = [number for number in nvrtc.getSupportedArchs() if number >= 75]
GRAPHS = {table: name for name, table in graph._FIXED.items()}
GRAPHS |= {graph_of("tdt", (0, 1, 2, 3, 4)): "tdt", graph_of("multiblank", (2, 4, 8)): "multiblank"}
BY_EMISSIONS = [graph for graph, name in GRAPHS.items() if name in ("regular", "tdt", "multiblank")]
TRANSDUCERS = [graph for graph in GRAPHS if not graph.ctc]
SUMS = ("float32", "float64")


def _variants(name, dtypes, graphs=(None,), viterbi=False, activations=(None,), real=None):
    stored = "stored" in KERNELS[name].compiled
    choices = itertools.product(dtypes, graphs, activations)
    return [Variant(name, d if stored else None, real or sum_type(d), g, viterbi, a) for d, g, a in choices]


def _each_activation(name, graphs=(None,)):
    """tanh in every type and graph, and each other activation in two types."""
    types, variants = itertools.cycle(FLOAT_SIZES), _variants(name, FLOAT_SIZES, graphs, activations=["tanh"])
    for activation in (other for other in ACTIVATIONS if other != "tanh"):
        variants += _variants(name, [next(types), next(types)], graphs[:1], activations=[activation])
    return variants


VARIANTS = {
    "prepare": _variants("prepare", ["float32"], GRAPHS),
    "score": _variants("score", FLOAT_SIZES, GRAPHS) + _variants("score", ["float64"], BY_EMISSIONS, real="float32"),
    "sweep": _variants("sweep", SUMS, GRAPHS) + _variants("sweep", SUMS, TRANSDUCERS, viterbi=True),
    "backtrace": _variants("backtrace", SUMS, TRANSDUCERS, viterbi=True),
    # For CTC's best path, and for the rough one.
    **{
        name: _variants(name, FLOAT_SIZES, [graph_of("ctc", ())]) + _variants(name, ["float32"], BY_EMISSIONS[:1])
        for name in KERNELS
        if name.startswith("frame_")
    },
    "finish": _variants("finish", SUMS, GRAPHS),
    "gradient": _variants("gradient", FLOAT_SIZES) + _variants("gradient", ["float64"], real="float32"),
    # Of the topology, the additive joiner knows only the emissions.
    **{
        name: _variants(name, FLOAT_SIZES, BY_EMISSIONS, real="float64")
        + _variants(name, ["float32"], BY_EMISSIONS[:1])
        for name in KERNELS
        if name.startswith("additive")
    },
    "layer": _variants("layer", FLOAT_SIZES),
    "screen": _each_activation("screen", BY_EMISSIONS),
    "mark": _variants("mark", SUMS, BY_EMISSIONS),
    "occupied": _variants("occupied", SUMS, BY_EMISSIONS[:1]),
    "split_upstream": _variants("split_upstream", ["float16"]),
    "weigh_rows": _variants("weigh_rows", ["float16"], BY_EMISSIONS[:1]),
    "list_rows": _variants("list_rows", ["float32"], BY_EMISSIONS),
    "recall": [Variant("recall")],
    "rescore": _variants("rescore", FLOAT_SIZES, BY_EMISSIONS),
    "join": _each_activation("join"),
    "unjoin": _each_activation("unjoin"),
}
# The fewest 16-byte loads and stores. Up to two of score's loads fetch an utterance's lengths, not logits.
VECTOR_ACCESSES = {
    "score": (3, 0),
    "gradient": (2, 2),
    "join": (2, 1),
    "unjoin": (4, 0),
    "weigh_rows": (1, 1),
    "recall": (1, 1),
}
PTX_TYPES = {kernels.POINTER: "u64", kernels.LONG: "u64", kernels.INT: "u32", kernels.DOUBLE: "f64"}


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
    declared = [
        PTX_TYPES.get(kind) or layout_of(kind).dtype.itemsize for kind in KERNELS[variant.name].parameters.values()
    ]
    if (found := parameters_in(ptx, variant.name)) != declared:
        yield f"it takes {found}, but Python passes {declared}"
    found, fewest = vector_accesses_in(ptx), VECTOR_ACCESSES.get(variant.name, (0, 0))
    if found[0] < fewest[0] or found[1] < fewest[1]:
        yield f"it has only {found} 16-byte loads and stores"
    yield from re.findall(r"\b(?:atom|red)\.\S*f(?:16|32|64)\b", ptx)  # These would make reruns differ.


def test_every_kernel_is_listed():
    assert set(VARIANTS) == set(KERNELS) == {path.stem for path in source_folder().glob("*.cu")}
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


@pytest.mark.parametrize("name", KERNELS)
def test_python_names_the_parameters_in_the_kernels_order(name):
    listed = re.search(rf"\b{name}\(([^)]*)\) {{", (source_folder() / f"{name}.cu").read_text(encoding="utf-8"))[1]
    assert [parameter.split()[-1] for parameter in listed.split(",")] == list(KERNELS[name].parameters)


@pytest.mark.parametrize(("dtype", "topology"), [("float32", "regular"), ("float64", "tdt")])
def test_the_workspace_allows_for_each_structs_size(dtype, topology):
    """With 128 of everything, no buffer is padded. A struct that goes by value is compared with the PTX above."""
    options = Options(topology=topology, durations=(0, 1, 2) * (topology == "tdt"), save=True)
    problem = describe(Spec((128, 1, 1, 9), dtype), {"targets": Spec((128, 0), "int64")}, options)
    offsets, total = workspace(problem, slots=1)
    ends = [*offsets.values(), total][1:]
    source = source_of(Variant("sweep", real=dtype, graph=problem.graph))
    claim = "static_assert(sizeof(*Batch().{}) == {});"
    claims = [claim.format(name, (end - start) / 128) for (name, start), end in zip(offsets.items(), ends, strict=True)]
    assert {"utterances", "norms", "emissions"} < set(offsets)
    compile_source(source + "".join(claims), ARCHITECTURES[0])
    with pytest.raises(AssertionError, match="static assertion failed"):
        compile_source(source + claim.format("norms", 4), ARCHITECTURES[0])
