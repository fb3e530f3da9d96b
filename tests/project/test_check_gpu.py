"""Rehearsals of scripts/check_gpu.sh. Its proof for TensorFlow is rehearsed among that front end's tests."""

import json
import os
import re
import runpy
import subprocess
import sys

import numpy as np

from benchmarks import suites
from benchmarks.cases import OURS
from benchmarks.lengths import speech_lengths
from cupy_rnnt._cuda.kernels import KERNELS
from support import ROOT, python_path


def check_gpu(folder, *arguments, status, **environment):
    environment = (
        os.environ | environment | {"PYTHON": sys.executable, "CUPY_RNNT_COMMIT": "abc1234", "OMP_NUM_THREADS": "1"}
    )
    script = ["bash", ROOT / "scripts" / "check_gpu.sh", folder, "--rehearse", *arguments]
    result = subprocess.run(script, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads((folder / "check.json").read_text())


def test_a_rehearsal_of_the_gpu_check_goes_on_past_a_failure(tmp_path):
    choice = (
        "test_gradients_go_only_where_they_are_needed"  # It is not among the sanitizer's tests, so that part fails.
    )
    report = check_gpu(tmp_path, "--parts", "memcheck", "tests", "benchmark", "-k", choice, "--suite", "host", status=1)
    assert (report["commit"], report["rehearsal"], report["versions"]["numpy"]) == ("abc1234", True, np.__version__)
    parts = report["parts"]
    assert [parts[name]["outcome"] for name in ("memcheck", "tests", "benchmark")] == ["failed", "passed", "passed"]
    assert "not found" not in (tmp_path / "memcheck.log").read_text(), "a test that it names has been renamed"
    assert set(parts["tests"]["tests"]) == {"passed"}
    assert (
        {"sweep", "unjoin"}
        <= set(parts["tests"]["launches"])
        == set(KERNELS) - set(parts["tests"]["kernels_not_launched"])
    )
    assert parts["benchmark"]["rows"][0]["results"][OURS]["over_empty"]["check=False"] > 0
    assert re.search(r"step / empty step = [\d.]+ with check=False", (tmp_path / "benchmark.log").read_text())


def test_the_gpu_check_ends_each_part_that_runs_out_of_time(tmp_path):
    parts = check_gpu(tmp_path, "--seconds", "0.01", "--front-ends", "cupy", "torch", status=1)["parts"]
    assert list(parts) == [
        "cupy",
        "torch",
        "headline",
        "tests",
        "memcheck",
        "racecheck",
        "toolkits",
        "model",
        "benchmark",
    ]
    assert {part["outcome"] for part in parts.values()} == {"timed out"}


def test_the_parts_that_need_a_missing_library_name_it_and_fail(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(transformers=None, peft=None)")
    arguments = "--parts", "toolkits", "model", "-k", "no_test_has_this_name"
    parts = check_gpu(tmp_path, *arguments, status=1, PYTHONPATH=str(tmp_path))["parts"]
    assert re.match("lacks .*peft.*transformers", parts["toolkits"]["outcome"])
    assert parts["model"]["outcome"] == "failed" and "needs transformers" in (tmp_path / "model.log").read_text()


def test_the_first_part_times_flash_rnnts_three_batches_untrained_and_trained_like(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    only = runpy.run_path(str(ROOT / "scripts" / "check_gpu.py"))["HEADLINE_ROWS"]
    cases = [row.case for row in suites.rows_of("joint", suites.Plan(True, speech_lengths(None)), only)]
    assert [(case.lengths, case.peaked) for case in cases] == [
        (lengths, peaked) for lengths in suites.FLASH_BATCHES.values() for peaked in (False, True)
    ]
    assert {(case.dtype, case.hidden, case.tokens, case.dropout) for case in cases} == {("float16", 640, 1024, 0.1)}


def test_the_proof_for_pytorch_goes_through_cupys_own_launches(tmp_path):
    command = [sys.executable, ROOT / "scripts" / "gpu_proof.py", "torch", tmp_path / "found.json", "--rehearse"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": python_path()}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert set(json.loads((tmp_path / "found.json").read_text())["ways"]["eager"]["launches"]) == set(KERNELS)


def test_the_proof_fails_for_right_results_that_no_kernel_computed(tmp_path):
    """Here the arrays never leave the CPU."""
    program = "import gpu_proof as p; p._with_cupy = lambda _: p._self_check.with_arrays; raise SystemExit(p.main())"
    command = [sys.executable, "-c", program, "cupy", tmp_path / "found.json"]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": python_path(ROOT / "scripts")}).returncode == 1
    faults = json.loads((tmp_path / "found.json").read_text())["ways"]["arrays"]["faults"]
    assert "not computed by the kernels" in faults[0]
    assert "sweep was never launched" in faults
