"""A pytest plugin for check_gpu.py: it keeps the tests that run the CUDA backend, and counts each kernel's launches.

With --toolkits it keeps the tests that are marked ``on_device``, and each of them must launch a kernel and pass.
"""

import collections
import contextlib
import importlib.util
import json
import re
from pathlib import Path
from unittest import mock

import pytest

from cupy_rnnt._cuda import driver
from cupy_rnnt._cuda.backend import CudaBackend

MARKER = "on_device"
# What the marked tests need beside the library's own tests.
TOOLKIT_LIBRARIES = ("accelerate", "peft", "sentencepiece", "soxr", "torchaudio", "transformers")
IMPORT_ERROR = re.compile(r"^E +(?:Import|ModuleNotFound)Error: *(?:\nE +)?(.+)", re.MULTILINE)  # As pytest prints it.

_outcomes, _launches = collections.Counter(), collections.Counter()
_failures, _without_kernels = [], []  # The names of tests.
_import_errors = []  # Such as that of an older transformers, which needs librosa.
_errors = {}  # The figures that tests record under this name.


def pytest_addoption(parser):
    parser.addoption("--findings", type=Path, help="the JSON file to write")
    parser.addoption("--no-memory-pool", action="store_true", help="so that memcheck sees where each array ends")
    parser.addoption("--toolkits", action="store_true", help=f"keep the tests that are marked {MARKER}")
    parser.addoption("--emulate", action="store_true", help="send CPU tensors to the emulated kernels")


def pytest_ignore_collect(collection_path, config):
    """Leave a file without the marker unimported, since it may need a toolkit that this machine lacks."""
    if config.getoption("toolkits") and collection_path.match("test_*.py"):
        return MARKER not in collection_path.read_text(encoding="utf-8") or None
    return None


def pytest_collection_modifyitems(config, items):
    def runs_kernels(item):
        if config.getoption("toolkits"):
            return item.get_closest_marker(MARKER)
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        return item.path.name == "test_gpu.py" or any(getattr(value, "is_cuda", False) for value in parameters)

    items[:] = filter(runs_kernels, items)
    if config.getoption("no_memory_pool"):
        driver.cupy().cuda.set_allocator(None)


@contextlib.contextmanager
def _emulated():
    """Send CPU tensors to the emulated kernels, which then take the CPU's autocast for that of a GPU."""
    import torch  # Not before conftest.py has prepared the environment.

    from support.front_ends import on_emulator

    enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    of_the_cpu = {"is_autocast_enabled": lambda *_: enabled("cpu"), "get_autocast_dtype": lambda *_: dtype("cpu")}
    with on_emulator(), mock.patch.multiple(torch, **of_the_cpu):
        yield


@pytest.fixture(autouse=True)
def _count_launches(record_property, pytestconfig):
    launch, counts = CudaBackend.launch, collections.Counter()

    def counted(backend, name, plan, stream, grid, /, *arguments, **keywords):
        counts[name] += bool(grid[0])
        return launch(backend, name, plan, stream, grid, *arguments, **keywords)

    placed = _emulated if pytestconfig.getoption("emulate") else contextlib.nullcontext
    with mock.patch.object(CudaBackend, "launch", counted), placed():
        yield
    record_property("launches", dict(+counts))


def pytest_collectreport(report):
    if not report.passed:
        _count(report)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _count(report)
    if report.when == "teardown":
        properties = dict(report.user_properties)
        _launches.update(properties.get("launches"))
        _errors.update(properties.get("errors", {}))
        if not properties.get("launches"):
            _without_kernels.append(report.nodeid)


def _count(report):
    _outcomes[report.outcome] += 1
    if report.failed:
        _failures.append(report.nodeid)
        _import_errors.extend(IMPORT_ERROR.findall(report.longreprtext))


def _toolkits_fault():
    """Why the marked tests prove less than they should, even if none has failed."""
    if missing := [name for name in TOOLKIT_LIBRARIES if not importlib.util.find_spec(name)]:
        return f"lacks {', '.join(missing)} (install what is lacking, or pass --toolkits-python)"
    if _import_errors:
        return f"lacks a library ({_import_errors[0]})"
    if _outcomes["skipped"]:
        return f"skipped {_outcomes['skipped']} of its tests"
    if _without_kernels and not _failures:
        return f"launched no kernel in {_without_kernels[0]}"
    return None


def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"):
        return
    findings = {"tests": _outcomes, "failures": _failures[:100], "launches": _launches}
    if session.config.getoption("toolkits"):
        findings["errors against float64"] = _errors
        if fault := _toolkits_fault():
            findings["outcome"] = fault
    session.config.getoption("findings").write_text(json.dumps(findings))
