"""Builds shared libraries with g++, and keeps them on disk between runs."""

import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_SOURCE_NAME = "kernel.cu"

_COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-exceptions", f"-iquote{_HERE}")
_KERNEL_FLAGS = (
    "-g1",  # line tables only, to say where a stray access was
    "-fsanitize=alignment,bounds,signed-integer-overflow",
    "-fno-sanitize-recover=all",
    "-fno-strict-aliasing",  # vector loads read through another type
    "-fno-math-errno",
    "-fno-stack-protector",
    "-fno-gnu-unique",  # or kernels that share a template would share its `__shared__` variables
    "-fvisibility=hidden",
    "-Werror=return-type",
    "-nostdlib",  # links faster, and leaves out libubsan, for which faults.h stands in
    "-Wl,--no-undefined",
)


class BuildError(RuntimeError):
    """g++ rejected a source."""


def is_supported() -> bool:
    """Whether the emulator can run on this machine."""
    return (platform.system(), platform.machine()) == ("Linux", "x86_64") and shutil.which("g++") is not None


@functools.cache
def scheduler_library() -> Path:
    """The part that is the same for every kernel, and so is built only once."""
    return build_library('#include "scheduler.cpp"\n', ("-O2", "-fno-semantic-interposition"))


def kernel_library(source: str, name: str, optimize: bool) -> Path:
    unit = f'#include "cuda.h"\n#line 1 "{_SOURCE_NAME}"\n{source}\n#define SIMT_KERNEL {name}\n#include "entry.h"\n'
    flags = ("-O1" if optimize else "-O0", *_KERNEL_FLAGS)
    return build_library(unit, flags, libraries=(str(scheduler_library()), "-lm", "-lc", "-lgcc"))


def build_library(source: str, flags: tuple[str, ...] = (), libraries: tuple[str, ...] = ()) -> Path:
    """Returns the path of a shared library made from C++ source, building it unless it is cached."""
    options = (*_COMMON_FLAGS, *flags, "-x", "c++", "-", "-x", "none", *libraries)
    key = hashlib.sha256(repr((source, options, _toolchain_digest())).encode()).hexdigest()
    library = _cache_folder() / f"{key[:32]}.so"
    if library.exists():
        return library
    # Renaming a finished file into place means that a parallel test process never loads half of one.
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        output = Path(scratch) / library.name
        result = subprocess.run(
            ["g++", *options, "-o", output], input=source, capture_output=True, encoding="utf-8", check=False
        )
        if result.returncode != 0:
            raise BuildError(f"g++ failed:\n{result.stderr}")
        output.replace(library)
    return library


def source_line(library: Path, instruction: int) -> int | None:
    """The line of the kernel's source behind the instruction at this offset, if it can be told."""
    if not shutil.which("addr2line"):
        return None
    command = ["addr2line", "--inlines", "--exe", library, hex(instruction)]
    frames = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    # Innermost first, so the first frame that is not in one of the emulator's headers is the one to blame.
    for file, line in re.findall(r"^(.+?):(\d+)", frames, re.MULTILINE):
        if Path(file).parent != _HERE:
            return int(line) or None
    return None


@functools.cache
def _toolchain_digest() -> str:
    digest = hashlib.sha256(subprocess.run(["g++", "--version"], capture_output=True, check=True).stdout)
    for path in sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cpp")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _cache_folder() -> Path:
    folder = Path(tempfile.gettempdir()) / f"cupy_rnnt-emulator-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    # Its name can be guessed, and what is in it gets executed.
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user: set TMPDIR to a folder of your own")
    return folder
