"""The hot kernels' machine code, counted without a GPU. A count is not a time."""

from __future__ import annotations

import importlib.metadata
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from cupy_rnnt._core.graph import graph_of
from cupy_rnnt._core.specs import FLOAT_SIZES
from cupy_rnnt._cuda.kernels import Variant
from cupy_rnnt._cuda.source import COMPILE_OPTIONS, source_of

ARCHITECTURES = (90, 89)
_REGULAR, _TDT = graph_of("regular", ()), graph_of("tdt", (0, 1, 2, 3, 4))
_LOAD_BYTES = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


class Loop(NamedTuple):
    """The instructions between a backward branch and its target, each without its operands."""

    instructions: list[str]

    def count(self, prefix: str) -> int:
        return sum(instruction.startswith(prefix) for instruction in self.instructions)

    def loads(self) -> list[int]:
        """The bytes of each load from global or shared memory."""
        loads = [name.split(".") for name in self.instructions if name.startswith(("LDG", "LDS"))]
        return [next((_LOAD_BYTES[part] for part in parts if part in _LOAD_BYTES), 4) for parts in loads]


class Hot(NamedTuple):
    """A kernel, and how to know its hot loop: the shortest innermost one, for each element, that has elements."""

    title: str
    variant: Variant
    elements: Callable[[Loop], float]  # In one turn. 0 for another loop.


class Counted(NamedTuple):
    registers: int
    spilled_bytes: int
    widest_load: int
    instructions: float  # For each element.


def _screen(title: str, dtype: str, activation: str, graph: object, drops: bool) -> Hot:
    def units(loop: Loop) -> float:
        """Only dropout compares unsigned numbers, and only the factored tanh has no exponential."""
        is_it = (loop.count("ISETP.GE.U32") + loop.count("ISETP.LT.U32") > 4) == drops and not loop.count("MUFU.EX2")
        return loop.count("MUFU.RCP" if activation == "tanh" else "FMNMX") * is_it * bool(loop.count("LDS"))

    return Hot(f"screen, {title}, {dtype}", Variant("screen", dtype, graph=graph, activation=activation), units)


def _streaming(title: str, variant: Variant, arrays: int, drops: bool | None = None) -> Hot:
    """Each turn loads whole vectors from this many arrays."""

    def elements(loop: Loop) -> float:
        is_it = drops is None or (loop.count("ISETP.GE.U32") + loop.count("ISETP.LT.U32") > 4) == drops
        vectors = sum(name.startswith("LDG") and ".128" in name for name in loop.instructions)
        return is_it * vectors * 16 / FLOAT_SIZES[variant.stored] / arrays

    return Hot(f"{variant.name}, {title}{variant.stored}", variant, elements)


HOT = [
    _screen("tanh", "bfloat16", "tanh", _REGULAR, drops=False),
    _screen("tanh", "float32", "tanh", _REGULAR, drops=False),
    _screen("ReLU with dropout", "bfloat16", "relu", _REGULAR, drops=True),
    _screen("ReLU with dropout", "float16", "relu", _REGULAR, drops=True),
    _screen("TDT, ReLU with dropout", "bfloat16", "relu", _TDT, drops=True),
    _streaming("ReLU with dropout, ", Variant("join", "bfloat16", activation="relu"), 2, drops=True),
    _streaming("ReLU with dropout, ", Variant("unjoin", "bfloat16", activation="relu"), 2, drops=True),
    _streaming("tanh, ", Variant("unjoin", "bfloat16", activation="tanh"), 2, drops=False),
    _streaming("", Variant("score", "bfloat16", graph=_REGULAR), 1),
    _streaming("", Variant("gradient", "bfloat16"), 1),
]


def compiler() -> str:
    return importlib.metadata.version("nvidia-cuda-nvrtc")


def _compile(variant: Variant, architecture: int) -> tuple[str, str]:
    """Return the assembler's report and the machine code, with the options that CuPy adds."""
    from cupy.cuda import nvrtc

    options = "-ftz=true", "--device-as-default-execution-space", "--no-cache", "--ptxas-options=-v"
    program = nvrtc.createProgram(source_of(variant), "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*COMPILE_OPTIONS, *options, f"-arch=sm_{architecture}"))
        report, binary = nvrtc.getProgramLog(program), nvrtc.getCUBIN(program)
    finally:
        nvrtc.destroyProgram(program)
    tool = next(file for file in importlib.metadata.files("nvidia-cuda-nvdisasm") if file.stem == "nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(binary + b"\0")  # CuPy drops the last byte.
        return report, subprocess.run([tool.locate(), "-c", path], capture_output=True, text=True, check=True).stdout


def innermost_loops(code: str) -> Iterator[Loop]:
    instructions: list[str] = []
    labels: dict[str, int] = {}
    last_end = 0
    for line in code.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(instructions)
        elif found := re.match(r"\s*/\*\w+\*/\s+(?:@!?\w+\s+)?([\w.]+)(?:.*`\((\.L\w+)\))?", line):
            instructions.append(found[1])
            if found[1].startswith("BRA") and found[2] in labels:
                if labels[found[2]] >= last_end:
                    yield Loop(instructions[labels[found[2]] :])
                last_end = len(instructions)


def count(hot: Hot, architecture: int) -> Counted:
    report, code = _compile(hot.variant, architecture)
    loops = [loop for loop in innermost_loops(code) if hot.elements(loop)]
    if not loops:
        raise RuntimeError(f"{hot.title} has no loop that looks like its hot one. Has it lost its 16-byte loads?")
    loop = min(loops, key=lambda loop: len(loop.instructions) / hot.elements(loop))
    return Counted(
        registers=int(re.findall(r"Used (\d+) registers", report)[0]),
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes (?:spill stores|stack frame)", report))),
        widest_load=max(loop.loads()),
        instructions=len(loop.instructions) / hot.elements(loop),
    )


def table(only: str = "") -> str:
    lines = [
        f"### kernels\n\nCounted in the machine code of NVRTC {compiler()}. An element is a hidden unit or a logit.\n",
        "| kernel | architecture | registers | spilled bytes | load bytes | instructions an element |",
        "| --- " * 6 + "|",
    ]
    for hot in (hot for hot in HOT if only.lower() in hot.title.lower()):
        for architecture in ARCHITECTURES:
            registers, spilled, widest, instructions = count(hot, architecture)
            lines.append(
                f"| {hot.title} | sm_{architecture} | {registers} | {spilled} | {widest} | {instructions:.1f} |"
            )
    return "\n".join(lines) + "\n"
