"""The parts of scripts/check_gpu.sh that need a toolkit."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks import agreement, jobs, suites
from benchmarks.cases import Task
from support import ROOT, python_path

# The check does not ask a machine with a GPU for these.
ABSENT = "av", "bitsandbytes", "deepspeed", "espnet2", "jiwer", "keras", "nemo", "speechbrain", "srt", "tensorflow"


def toolkits_part(folder, *arguments):
    """Run pytest as that part does, and return the ended process and what it has found."""
    program = f"import sys, pytest; sys.modules.update(dict.fromkeys({ABSENT})); sys.exit(pytest.main())"
    command = [sys.executable, "-c", program, "-q", "-p", "gpu_tests", "--toolkits", f"--findings={folder}/found.json"]
    environment = os.environ | {"PYTHONPATH": python_path(ROOT / "scripts")}
    result = subprocess.run([*command, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    return result, json.loads((folder / "found.json").read_text())


def test_the_marked_tests_cover_what_users_call_and_need_no_other_toolkit(tmp_path):
    result, findings = toolkits_part(tmp_path, "--collect-only", "tests/toolkits")
    assert result.returncode == 0, result.stdout + result.stderr
    files = {line.partition("::")[0] for line in result.stdout.splitlines() if "::" in line}
    sources = "".join((ROOT / file).read_text(encoding="utf-8") for file in files)
    assert [
        call for call in ("JointRNNTLoss(", ".train()", "with_lora", "fuse(", "align(") if call not in sources
    ] == []
    assert "outcome" not in findings


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ("pytest.skip()", "skipped 1"),
        ("pass", "launched no kernel"),
        ("import nemo", "lacks a library (import of nemo"),
    ],
)
def test_a_marked_test_that_proves_nothing_fails_the_part(tmp_path, body, outcome):
    (tmp_path / "test_idle.py").write_text(f"import pytest\n@pytest.mark.on_device\ndef test_idle(): {body}")
    assert toolkits_part(tmp_path, tmp_path / "test_idle.py")[1]["outcome"].startswith(outcome)


def test_the_benchmarks_whole_model_takes_the_same_step_fused_and_unfused():
    (row,) = suites.rows_of("model", suites.Plan(False, (), with_built_in=True), quick=True)
    samples = {entry.label: jobs.verify(Task(entry, row.case, "cpu", 0, None))["sample"] for entry in row.entries}
    errors = agreement.compare(samples["fused"], samples["unfused"], row.case)
    assert errors["loss_error"] < 1e-5 and 0 < errors["gradient_error"] < 1e-4
    assert samples["encoder alone"][0].shape == (1,)
