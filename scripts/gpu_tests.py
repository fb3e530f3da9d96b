"""A pytest plugin for check_gpu.py: it keeps the tests that run the CUDA backend, and counts each kernel's launches."""

import collections
import json
from pathlib import Path
from unittest import mock

import pytest

from cupy_rnnt._cuda import driver
from cupy_rnnt._cuda.backend import CudaBackend

_outcomes, _launches, _failures = collections.Counter(), collections.Counter(), []


def pytest_addoption(parser):
    parser.addoption("--findings", type=Path, help="the JSON file to write")
    parser.addoption("--no-memory-pool", action="store_true", help="so that memcheck sees where each array ends")


def pytest_collection_modifyitems(config, items):
    def runs_kernels(item):
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        return item.path.name == "test_gpu.py" or any(getattr(value, "is_cuda", False) for value in parameters)

    items[:] = filter(runs_kernels, items)
    if config.getoption("no_memory_pool"):
        driver.cupy().cuda.set_allocator(None)


@pytest.fixture(autouse=True)
def _count_launches(record_property):
    launch, counts = CudaBackend.launch, collections.Counter()

    def counted(backend, name, plan, stream, grid, /, *arguments, **keywords):
        counts[name] += bool(grid[0])
        return launch(backend, name, plan, stream, grid, *arguments, **keywords)

    with mock.patch.object(CudaBackend, "launch", counted):
        yield
    record_property("launches", dict(+counts))


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _outcomes[report.outcome] += 1
    if report.failed:
        _failures.append(report.nodeid)
    _launches.update(dict(report.user_properties).get("launches"))


def pytest_sessionfinish(session):
    if not hasattr(session.config, "workerinput"):
        findings = {"tests": _outcomes, "failures": _failures[:100], "launches": _launches}
        session.config.getoption("findings").write_text(json.dumps(findings))
