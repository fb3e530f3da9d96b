"""What a user installs: the wheel's contents, its needs, its self-check and the direction of its imports."""

import ast
import email
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
# Lowest first. A module may import from its own part, and from the layers before its own.
LAYERS = (
    ("_core", "_topology"),
    ("_numpy", "_cuda"),
    ("_losses",),
    ("_arrays", "tensorflow", "torch"),
    ("compat",),
    ("toolkits",),
    ("__init__",),
    ("_self_check",),
    ("__main__",),
)
RUN_INSTALLED = """
import importlib.util
import cupy_rnnt
from cupy_rnnt._cuda.kernels import Variant
from cupy_rnnt._cuda.source import source_folder, source_of

assert not any(map(importlib.util.find_spec, ["cupy", "torch", "ml_dtypes"]))
assert "__global__" in source_of(Variant("gradient", "float32"))
print(source_folder())
"""


def run(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in found}


def expected_files():
    return files_in(ROOT / "cupy_rnnt") | {f"cuda_src/{name}" for name in files_in(ROOT / "cuda_src")}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A committed copy of the sources, so that a build neither uses nor leaves anything in the checkout."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("cupy_rnnt", "cuda_src"):
        shutil.copytree(ROOT / name, folder / name)
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml", "setup.cfg"):
        shutil.copy(ROOT / name, folder)
    environment = {"PATH": os.environ["PATH"]}  # None of the user's settings or hooks.
    for command in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *command, cwd=folder, env=environment)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, which must therefore be complete too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=repository)
    return next(folder.glob("*-py3-none-any.whl"))


def test_the_wheel_holds_the_tree_and_needs_only_numpy(wheel):
    with zipfile.ZipFile(wheel) as archive:
        notes = {Path(name).name: name for name in archive.namelist() if ".dist-info/" in name}
        assert set(archive.namelist()) - set(notes.values()) == {f"cupy_rnnt/{name}" for name in expected_files()}
        metadata = email.message_from_bytes(archive.read(notes["METADATA"]))
    assert "LICENSE" in notes
    assert "py.typed" in expected_files()
    assert metadata["Requires-Python"] == ">=3.10"
    assert {"cuda12", "cuda13", "torch", "test"} <= set(metadata.get_all("Provides-Extra"))
    (needed,) = (requirement for requirement in metadata.get_all("Requires-Dist") if "extra ==" not in requirement)
    assert needed.startswith("numpy")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_with_numpy_alone(request, repository, tmp_path, source):
    requirement = request.getfixturevalue("wheel") if source == "wheel" else f"git+{repository.as_uri()}"
    site = tmp_path / "site"
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)
    assert files_in(site / "cupy_rnnt") == expected_files()
    for name in ("numpy", "numpy.libs"):
        (site / name).symlink_to(Path(np.__file__).parents[1] / name)

    alone = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}  # With -S, nothing else can be found.
    assert Path(run(sys.executable, "-S", "-c", RUN_INSTALLED, **alone).strip()) == site / "cupy_rnnt" / "cuda_src"
    report = run(sys.executable, "-S", "-m", "cupy_rnnt", **alone)
    for line in ("NumPy: ok", "PyTorch: not installed", "Kernel cache: ", "No usable GPU", 'pip install ".[cuda12]"'):
        assert line in report


def test_a_loss_on_numpy_imports_neither_cupy_nor_torch():
    program = (
        "import sys, numpy, cupy_rnnt; from cupy_rnnt import *\n"
        "rnnt_loss_and_grad(numpy.zeros((1, 2, 2, 3)), [[1]], [2], [1], blank=0)\n"
        "print(*sys.modules)"
    )
    imported = set(run(sys.executable, "-c", program, cwd=ROOT).split())
    assert "cupy_rnnt" in imported
    assert not imported & {"cupy", "torch", "matplotlib", "ml_dtypes"}


def test_the_self_check_covers_pytorch():
    assert "PyTorch on cpu: ok" in run(sys.executable, "-m", "cupy_rnnt", cwd=ROOT)


@pytest.mark.parametrize("wrong", ["loss + 1e-3, grad", "loss, grad * 1.01", "loss, grad * float('nan')", "1 / 0"])
def test_the_self_check_fails_on_a_mismatch(wrong):
    program = (
        "import runpy, sys, cupy_rnnt\n"
        "sys.modules.update(torch=None, cupy=None)\n"
        "right = cupy_rnnt.rnnt_loss_and_grad\n"
        f"cupy_rnnt.rnnt_loss_and_grad = lambda *a, **k: (lambda loss, grad: ({wrong}))(*right(*a, **k))\n"
        "runpy.run_module('cupy_rnnt', run_name='__main__')"
    )
    assert "NumPy: FAILED" in run(sys.executable, "-c", program, status=1, cwd=ROOT)


def imports_of(path):
    """Every dotted name that a module imports, at any depth."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    package = ROOT / "cupy_rnnt"
    parts = {path.stem for path in package.iterdir()}
    layer = {part: number for number, members in enumerate(LAYERS) for part in members}
    assert set(layer) == parts - {"__pycache__", "py"}
    for path in package.rglob("*.py"):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for name in imports_of(path):
            library, part, *_ = (*name.split("."), "")
            message = f"{path.relative_to(ROOT)} imports {name}"
            assert library != "cupy" or path == package / "_cuda" / "driver.py", message
            assert library != "torch" or own in ("torch", "compat", "toolkits", "__main__"), message
            if library == "cupy_rnnt":
                part = part if part in parts else "__init__"
                assert layer[part] < layer[own] or part == own or {own, part} == set(LAYERS[0]), message


def test_private_names_of_pytorch_stand_in_one_file():
    for path in (ROOT / "cupy_rnnt").rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        names = [*imports_of(path), *(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))]
        private = [name for name in names if re.match(r"(torch|forward_ad)(\.\w+)*\._[A-Za-z]", name)]
        assert not private or path.name == "_private.py", (path, private)
