"""The commands of docs/install.md, run by pip on empty wheels that depend on each other as the real ones do."""

import configparser
import re
import shlex
import subprocess
import sys
import venv
import zipfile

import pytest

from support import ROOT


def write_wheel(folder, name, version, needs=(), extras=None):
    stem, extras = f"{name.replace('-', '_')}-{version}", extras or {}
    needs = [*needs, *(f'{need}; extra == "{extra}"' for extra in extras for need in extras[extra])]
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [*(f"Provides-Extra: {extra}" for extra in extras), *(f"Requires-Dist: {need}" for need in needs)]
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


@pytest.mark.parametrize(
    ("cuda", "torches", "careless"),
    [
        (12, {"2.8": ["nvidia-cublas==12.0"]}, ["pip install torch", 'pip install ".[cuda12]"']),
        # The older one is built for CUDA 12, and so is content with any CUDA 13.
        (13, {"2.10": [], "2.11": ["cuda-toolkit[cublas]==13.0"]}, ['pip install ".[torch,cuda13]"']),
    ],
    ids=["cuda12", "cuda13"],
)
def test_the_documented_commands_keep_the_newest_pytorch_and_its_cublas(tmp_path, cuda, torches, careless):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = {name: setup["options.extras_require"][name].split() for name in ("torch", f"cuda{cuda}")}
    write_wheel(tmp_path, "cupy_rnnt", "1", extras=extras)
    write_wheel(tmp_path, f"cupy-cuda{cuda}x", "14")
    for version, needs in torches.items():
        write_wheel(tmp_path, "torch", version, needs)
    for version in (f"{cuda}.0", f"{cuda}.1"):
        write_wheel(tmp_path, "nvidia-cublas", version)
        parts = {"cublas": [f"nvidia-cublas=={version}"], "cudart": [], "nvrtc": []}
        write_wheel(tmp_path, "cuda-toolkit", version, extras=parts)

    def installed_by(commands, folder):
        venv.create(folder)
        for command in commands:
            arguments = shlex.split(command.replace('".[', '"cupy_rnnt['), comments=True)[1:]
            pip = [sys.executable, "-m", "pip", "--python", folder, "--isolated", *arguments]
            subprocess.run([*pip, "--no-index", "--find-links", tmp_path], check=True, env={})
        return {path.stem for path in folder.rglob("*.dist-info")}

    page = (ROOT / "docs" / "install.md").read_text(encoding="utf-8")
    commands = re.findall(r"^pip install .*", page.replace("cuda13", f"cuda{cuda}"), re.MULTILINE)
    kept = {f"torch-{list(torches)[-1]}", f"nvidia_cublas-{cuda}.0", f"cupy_cuda{cuda}x-14"}
    assert kept <= installed_by(commands, tmp_path / "advised")
    assert f"nvidia_cublas-{cuda}.1" in installed_by(careless, tmp_path / "careless")
