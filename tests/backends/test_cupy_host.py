"""CuPy's real host code, driven by the public functions and launching into the emulator.

The checks themselves are in cupy_scenarios.py. They run with the installed CuPy, and with the CuPy 13 that
scripts/test.sh puts in the folder named by CUPY_RNNT_CUPY13.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from cupy_scenarios import KERNELS

from support import emulator, python_path

TESTS = Path(__file__).parent

pytestmark = pytest.mark.skipif(not emulator.is_supported(), reason="needs the emulator")


@pytest.fixture(scope="module", params=["14", "13"], ids="cupy{}".format)
def run(request, tmp_path_factory):
    folder = None
    if request.param == "13":
        if not (folder := os.environ.get("CUPY_RNNT_CUPY13")):
            pytest.skip("needs CuPy 13 in the folder named by CUPY_RNNT_CUPY13")
    elif importlib.util.find_spec("cupy") is None:
        pytest.skip("needs CuPy")
    shared_cache = tmp_path_factory.mktemp("kernels")

    def run(scenario, *numbers, cache=shared_cache):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("CUPY_")} | {
            "PYTHONPATH": python_path(folder),
            "CUPY_CACHE_DIR": str(cache),
            "EXPECTED_CUPY": "13." if request.param == "13" else "",
        }
        command = [sys.executable, TESTS / "cupy_scenarios.py", scenario, *map(str, numbers)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.mark.parametrize(
    "scenario",
    [
        "cupy_arrays",
        "dlpack_arrays",
        "tensors",
        "streams",
        "two_devices",
        "only_the_check_synchronises",
        "lenders_are_waited_for",
        "bad_buffers_for_the_gradient",
        "a_lender_that_refuses_streams",
        "a_lender_that_numbers_gpus_in_its_own_way",
        "an_upload_from_where_a_lent_array_was",
        "tensors_as_arrays",
        "replays_change_no_other_array",
        "values_out_of_range",
        "too_little_memory",
        "cupy_arrays_cannot_capture_the_additive_joiner",
    ],
)
def test_calls(run, scenario):
    run(scenario)


@pytest.mark.parametrize("scenario", ["failed_launch", "failed_compile", "missing_cupy", "unusable_driver"])
def test_an_error_gives_the_cause_and_the_fix(run, scenario):
    run(scenario)


def test_an_unwritable_cache_is_named(run, tmp_path):
    (tmp_path / "file").touch()  # Permissions would not stop root.
    run("unwritable_cache", cache=tmp_path / "file" / "kernels")


def test_each_architecture_compiles_once_unless_its_cache_entry_is_damaged(run, tmp_path):
    run("compiles", len(KERNELS), cache=tmp_path)
    run("compiles", 0, cache=tmp_path)
    entries = sorted(tmp_path.glob("*.cubin"))
    assert len(entries) == 2 * len(KERNELS)
    for number, entry in enumerate(entries):
        entry.write_bytes(entry.read_bytes()[: 200 * number])
    run("compiles", len(KERNELS), cache=tmp_path)
    run("compiles", 0, cache=tmp_path)


def test_the_self_check_reports_on_each_gpu(run):
    output = run("self_check")
    assert "GPU 1: Emulated sm_80, compute capability 8.0" in output
    assert "CuPy on GPU 0: FAILED" in output
    assert "CuPy on GPU 1: ok" in output
