"""What the extras install, by pip and by uv, from empty wheels that depend on each other as the real ones do."""

import configparser
import subprocess
import sys
import venv
import zipfile

import pytest

from support import ROOT

LIBRARIES = ("nvidia-cublas", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime")
TORCHES = {
    # Built for CUDA 12, and so content with any library of CUDA 13.
    "2.10": [*(f"{name}-cu12==12.8" for name in LIBRARIES), "cuda-bindings==12.8"],
    "2.15": ["cuda-toolkit[cublas,cudart,nvrtc]==13.2", "cuda-bindings==13.*"],
    # Its cuBLAS is not that of its toolkit.
    "2.16": ["cuda-toolkit[cudart,nvrtc]==13.2", "nvidia-cublas==13.4", "cuda-bindings==13.*"],
}
NEWEST = {"torch-2.16", "nvidia_cublas-13.4", "nvidia_cuda_nvrtc-13.2", "nvidia_cuda_runtime-13.2"}


def write_wheel(folder, name, version, needs=(), extras=None):
    stem, extras = f"{name.replace('-', '_')}-{version}", extras or {}
    needs = [*needs, *(f'{need}; extra == "{extra}"' for extra in extras for need in extras[extra])]
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [*(f"Provides-Extra: {extra}" for extra in extras), *(f"Requires-Dist: {need}" for need in needs)]
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder, setup = tmp_path_factory.mktemp("wheels"), configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = {name: needs.split() for name, needs in setup["options.extras_require"].items() if "cuda" in name}
    write_wheel(folder, "cupy_rnnt", "1", extras=extras | {"torch": setup["options.extras_require"]["torch"].split()})
    for version, needs in TORCHES.items():
        write_wheel(folder, "torch", version, needs)
    for cuda in (12, 13):
        write_wheel(folder, f"cupy-cuda{cuda}x", "14.2")
        write_wheel(folder, f"cupy-cuda{cuda}x", "14.3", [f"cuda-bindings=={cuda}.9"])
    for version in ("12.8", "12.9"):
        for name in (*(f"{name}-cu12" for name in LIBRARIES), "cuda-bindings"):
            write_wheel(folder, name, version)
    for version in ("13.2", "13.4", "13.9"):
        for name in (*LIBRARIES, "cuda-bindings"):
            write_wheel(folder, name, version)
        parts = zip(("cublas", "nvrtc", "cudart"), LIBRARIES, strict=True)
        write_wheel(folder, "cuda-toolkit", version, extras={part: [f"{name}=={version}"] for part, name in parts})
    return folder


@pytest.fixture(params=["pip", "uv"])
def install(request, wheels, tmp_path):
    """A function that installs into one new environment, and returns all that is then in it."""
    venv.create(tmp_path, symlinks=sys.platform != "win32")
    commands = {
        "pip": ["pip", "--python", tmp_path, "--isolated", "install"],
        "uv": ["uv", "pip", "install", "--python", tmp_path, "--no-config", "--no-cache"],
    }

    def install(*requirements):
        command = [sys.executable, "-m", *commands[request.param], "--no-index", "--find-links", wheels]
        subprocess.run([*command, *requirements], check=True, env={})
        return {path.stem for path in tmp_path.rglob("*.dist-info")}

    return install


@pytest.mark.parametrize(
    ("torch", "extras"), [("2.10", "cuda12"), ("2.16", "cuda13"), ("2.16", "torch,cuda13"), ("2.16", "torch,cuda12")]
)
def test_an_extra_changes_nothing_that_pytorch_installed(install, torch, extras):
    before = install(f"torch=={torch}")
    after = install(f"cupy_rnnt[{extras}]")
    assert before | {f"cupy_cuda{extras[-2:]}x-14.2"} <= after


@pytest.mark.parametrize("requirements", [["cupy_rnnt[torch,cuda13]"], ["cupy_rnnt[cuda13]", "torch"]], ids=" ".join)
def test_one_command_gives_the_newest_pytorch_and_its_libraries(install, requirements):
    assert install(*requirements) >= NEWEST | {"cupy_cuda13x-14.2"}


@pytest.mark.parametrize(("extra", "ending"), [("cuda12", "_cu12-12.9"), ("cuda13", "-13.9")])
def test_without_pytorch_an_extra_brings_the_libraries(install, extra, ending):
    assert install(f"cupy_rnnt[{extra}]") >= {name.replace("-", "_") + ending for name in LIBRARIES}
