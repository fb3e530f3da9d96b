"""The benchmark's machinery, on tiny shapes. No test looks at how long anything took."""

import contextlib
import json
import os
import signal
import sys
import time
from dataclasses import replace
from unittest import mock

import pytest

from benchmarks import __main__ as command
from benchmarks import steps, suites, tables
from benchmarks.cases import OURS, Case, Entry, Peer, Row, speech_lengths
from benchmarks.runner import Runner

CASE = Case(((9, 4), (6, 2)), 12)
LOSS = Entry(OURS, "benchmarks.steps:loss")


def faulty(inputs, fault=None):
    """A peer that is right but for its fault."""
    right = steps.loss(inputs)

    def step():
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            time.sleep(60)
        if fault == "memory":
            raise MemoryError("no room")
        losses, (gradient,) = right()
        factors = {"loss": (1.01, 1), "gradient": (1, 1.1), "nan": (1, float("nan"))}.get(fault, (1, 1))
        return losses * factors[0], (gradient * factors[1],)

    return step


@pytest.fixture(scope="module")
def runner():
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):  # On tiny shapes, threads only wait for each other.
        runner = Runner(None)
    runner.budget = 0
    with contextlib.closing(runner):
        yield runner


def against(runner, fault):
    peer = Entry("peer", f"{__name__}:faulty", (("fault", fault),), library="peer")
    record = runner.run("loss", Row("tiny", CASE, [LOSS, peer]))
    return record["results"]["peer"], tables.section("loss", [record])


@pytest.mark.parametrize("fault", ["loss", "gradient", "nan"])
def test_a_wrong_peer_is_caught_and_gives_no_speed_up(runner, fault):
    result, table = against(runner, fault)
    assert result["failure"].startswith("disagrees")
    assert "| disagrees |" in table and "speed-up" not in table


def test_the_run_outlives_a_peer_that_crashes_raises_or_hangs(runner, monkeypatch):
    assert against(runner, "crash")[0]["failure"].startswith("crashed")
    assert against(runner, "memory")[0]["failure"] == "failed: MemoryError: no room"
    with monkeypatch.context() as patch:
        patch.setattr(runner, "timeout", 0.1)
        hung = runner.run("ctc", Row("tiny", CASE, [Entry("peer", f"{__name__}:faulty", (("fault", "hang"),), "peer")]))
    assert hung["results"]["peer"]["failure"].startswith("timed out")
    result, table = against(runner, None)
    assert result["gradient_error"] == 0 and result["repeats"] >= 3
    assert "speed-up over peer" in table


@pytest.mark.parametrize(
    ("suite", "only"),
    [
        ("loss", "peaked"),
        ("variants", ""),
        ("joint", "trained-like"),
        ("ctc", ""),
        ("memory", ""),
        ("growth", "U >> T"),
        ("large-joint", ""),
        ("tune", "characters"),
        ("host", "host time"),
        ("host", "characters"),
        ("host", "new shapes"),
        ("host", "trained-like V=500, bfloat16"),
    ],
)
def test_the_rows_planned_for_a_gpu_run_on_any_device(runner, suite, only):
    rows = suites.rows_of(suite, suites.Plan(True, speech_lengths(None)), only, quick=True)
    records = [runner.run(suite, replace(row, entries=row.entries[:4])) for row in rows]
    assert not [result for record in records for result in record["results"].values() if "failure" in result]
    table = tables.section(suite, records)
    assert all(row.title in table for row in rows)
    assert len({line.count("|") for line in table.splitlines() if line.startswith("|")}) == 1


def test_peaked_logits_occupy_about_a_tenth_of_the_cells(runner):
    assert 0.05 < runner.run("loss", Row("peaked", Case(((200, 70),), 40, peaked=True)))["occupied"] < 0.15


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_gradient_of_untouched_zeros_counts_in_full(runner):
    mostly_padding = Case(((100, 1), (1, 50)), 1000)
    record = runner.run("memory", Row("sparse", mostly_padding, [LOSS._replace(job="weigh")]))
    assert 0.95 < record["results"][OURS]["peak_bytes"] / record["logits_bytes"] < 1.2


def test_the_command_writes_tables_json_and_a_chart(tmp_path, capsys, monkeypatch):
    stand_in = Peer("torchaudio", LOSS.step)  # So that the chart has its peer, wherever torchaudio does not import.
    monkeypatch.setattr(Runner, "importable", lambda *_: [stand_in])
    lengths = tmp_path / "lengths.csv"
    lengths.write_text("frames,tokens\n" + "160,32\n" * 64, encoding="utf-8-sig")
    arguments = ["--quick", "--suite", "loss", "--only", "peaked", "--lengths", str(lengths)]
    assert command.main([*arguments, "--output", str(tmp_path)]) == 0
    run = json.loads((tmp_path / "results.json").read_text())
    assert {"torch", "numpy", "cupy_rnnt"} <= set(run["machine"]["versions"])
    assert run["rows"][0]["sizes"] == [2, 12, 3, 40]
    assert {"ms", "spread", "loss_error"} <= set(run["rows"][0]["results"]["torchaudio"])
    assert capsys.readouterr().out.strip() == (tmp_path / "results.md").read_text().strip()
    assert "not a measurement" in (tmp_path / "results.md").read_text()
    assert command.main(["--chart-from", *[str(tmp_path / "results.json")] * 2, "--output", str(tmp_path / "two")]) == 0
    for folder in (tmp_path, tmp_path / "two"):
        assert (folder / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        ("--lengths", "frames,tokens\n" + "160,-1\n" * 64, "0 or more tokens"),
        ("--chart-from", "{}", "results.json of earlier runs"),
        ("--output", "", "cannot make the folder"),
    ],
    ids=["lengths", "chart", "output"],
)
def test_the_command_explains_bad_files(tmp_path, capsys, flag, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(SystemExit):
        command.main([flag, str(tmp_path / "file")])
    assert message in capsys.readouterr().err
