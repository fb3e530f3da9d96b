"""The benchmark's machinery, on tiny shapes. No test looks at how long anything took."""

import contextlib
import json
import os
import re
import signal
import sys
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torchaudio

from benchmarks import __main__ as command
from benchmarks import aligners, long_inputs, long_speech, steps, suites, tables
from benchmarks.cases import OURS, Case, Entry, Peer, Row
from benchmarks.inputs import make_inputs
from benchmarks.lengths import speech_lengths
from benchmarks.recorded import recorded_case
from benchmarks.runner import Runner
from cupy_rnnt import TDT
from cupy_rnnt.torch import rnnt_occupancy
from support import ROOT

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
        ("align", ""),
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


@pytest.mark.parametrize(
    ("topology", "least"), [("regular", 0.083), (TDT((0, 1, 2, 3, 4)), 0.045)], ids=["regular", "TDT"]
)
def test_a_trained_like_joiner_is_no_kinder_to_the_screen_than_a_real_one(topology, least):
    """The screen's softmax is over a cell's own emissions. ``least`` is the share that it picks for Parakeet."""
    case = Case(((340, 70),), 40, kind="joint", peaked=True, topology=topology)
    _, floats, integers = make_inputs(case, "cpu")
    logits, own = steps.joiner_logits(*floats).detach(), torch.zeros(71, case.shape[-1], dtype=torch.bool)
    own[:, case.blank :] = own[range(70), integers[0][0]] = True
    screened = rnnt_occupancy(logits.masked_fill(~own, -torch.inf), *integers, blank=case.blank, topology=topology)
    assert least <= (screened > 1e-10).float().mean() < 1.5 * least


def test_the_peers_three_batches_have_its_sizes():
    sizes = [(128, 69, 50, 1), (128, 244, 96, 1), (128, 885, 458, 1)]
    for lengths, most, cells in zip(
        suites.FLASH_BATCHES.values(), sizes, (282_687, 2_300_131, 41_122_726), strict=True
    ):
        assert Case(lengths, 1).sizes == most
        assert Case(lengths, 1).live_cells == pytest.approx(cells, rel=0.01)


def unfused(encoder, predictor, weight, bias, *transcripts, blank, activation, dropout, durations):
    """A --peer as a user would write it."""
    if durations:
        raise NotImplementedError("it has no TDT")
    hidden = getattr(torch, activation)(encoder[:, :, None] + predictor[:, None])
    logits = torch.nn.functional.linear(torch.nn.functional.dropout(hidden, dropout), weight, bias)
    return torchaudio.functional.rnnt_loss(logits.float(), *transcripts, blank, reduction="none")


def with_another_activation(*arguments, **options):
    return unfused(*arguments, **options | {"activation": "relu"})


def summed(*arguments, **options):
    return unfused(*arguments, **options).sum()


@pytest.mark.parametrize(
    ("function", "only", "failure"),
    [
        ("unfused", "trained-like V=500, float32", None),
        ("unfused", "trained-like V=1025, dropout, bfloat16", None),
        ("unfused", "untrained Flash RNN-T short", None),
        ("unfused", "trained-like V=8193 TDT, dropout, float32", "not offered: it has no TDT"),
        ("with_another_activation", "untrained V=500, float32", "disagrees"),
        ("with_another_activation", "untrained Flash RNN-T short", "disagrees"),
        ("summed", "untrained V=500, float32", "each utterance's loss, [2]; got the shape []"),
    ],
)
def test_an_outside_peer_gets_a_speed_up_only_if_it_agrees(runner, function, only, failure):
    name = f"{__name__}:{function}"
    (row,) = suites.rows_of("joint", suites.Plan(True, speech_lengths(None), outside_peers=[name]), only, quick=True)
    record = runner.run("joint", row)
    result = record["results"][name]
    assert failure in result["failure"] if failure else "failure" not in result and "gradient_error" in result
    assert ("fused speed-up" in tables.section("joint", [record])) == (failure is None)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:loss", "No module named 'absent'"),
        ("math:loss", "has no attribute 'loss'"),
        ("math:sqrt", r"cannot be called as function\(encoder_out, predictor_out"),
    ],
)
def test_an_outside_peer_that_cannot_be_called_ends_the_run_with_the_reason(runner, name, message):
    with pytest.raises(SystemExit, match=f"Cannot use --peer {name}: .*{message}"):
        runner.load_peer(name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--peer peer.py:loss", "write my_peer:loss"),
        ("--peer peer", "write my_peer:loss"),
        ("--peer peer:loss --suite ctc", "needs a suite with a joiner"),
    ],
)
def test_the_command_explains_a_misplaced_peer(capsys, arguments, message):
    with pytest.raises(SystemExit):
        command.main(arguments.split())
    assert message in capsys.readouterr().err


def test_the_kernels_suite_prints_counts_for_both_architectures(tmp_path, capsys):
    assert command.main(["--suite", "kernels", "--only", "score", "--output", str(tmp_path)]) == 0
    assert re.findall(r"\| score, bfloat16 \| sm_(\d+) \| \d+ \| 0 \| 16 \| [\d.]+ \|", capsys.readouterr().out) == [
        "90",
        "89",
    ]


def test_the_cells_of_an_untrained_joiner_are_all_counted_as_scored(runner):
    record = runner.run("joint", Row("tiny", replace(CASE, kind="joint"), [Entry("fused", "benchmarks.steps:fused")]))
    assert record["scored"] == 1
    assert runner.gpu or "fused / matmul" in tables.section("joint", [record])


@pytest.fixture
def joiner_file(tmp_path):
    """The speech example's joiner, whose blank is class 0, with a condition for each row."""
    saved = dict(np.load(ROOT / "tests" / "vectors" / "trained_speech.npz"))
    np.savez(tmp_path / "joiner.npz", **saved, condition=["own", "wrong", "own", "own"])
    return tmp_path / "joiner.npz"


def test_a_recorded_joiner_keeps_its_losses_and_can_be_cut(joiner_file):
    def losses(classes):
        case = recorded_case(joiner_file, "tanh", [], 0, ["wrong"], classes)
        assert case.tokens == (classes or 17)
        return steps.fused(make_inputs(case, "cpu"))()[0].detach().numpy()

    true = np.load(joiner_file)["losses"][[0, 2, 3]]
    np.testing.assert_allclose(losses(None), true, atol=4e-5)
    assert ((losses(16) > 0) & (losses(16) < true + 4e-5)).all()  # A class fewer can only raise the others.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs --durations"),
        ("--durations --blank 0 --without right", "conditions: ['own', 'wrong']"),
        ("--durations --blank 0 --classes 3", "--classes must lie between"),
        ("--durations 0 1 2 3 4", "check --blank and --durations"),
    ],
)
def test_the_command_explains_what_does_not_fit_a_recorded_joiner(joiner_file, capsys, arguments, message):
    with pytest.raises(SystemExit):
        command.main(["--joiner", str(joiner_file), *arguments.split()])
    assert message in capsys.readouterr().err


def test_a_real_recording_is_repeated_and_cut_after_a_whole_sentence(joiner_file, tmp_path):
    """Two sentences in 4 seconds, for 7 seconds. CTC's frames are four times as many, and its blank is class 0."""
    saved, heard = np.load(joiner_file), np.zeros(200, int)
    heard[[10, 20, 160]] = targets = [1, 2, 3]
    arrays = {"encoder_out": np.resize(saved["encoder_out"][0], (50, saved["weight"].shape[1]))}
    arrays |= {"predictor_out": saved["predictor_out"][0, :4], "sentence_seconds": [[0, 1], [3, 3.5]]}
    arrays |= {"ctc_log_probs": 9 * np.eye(4)[heard] - 9}
    for prefix in ("", "ctc_"):
        arrays |= {f"{prefix}targets": targets, f"{prefix}sentence": [0, 0, 1]}
    np.savez(tmp_path / "speech.npz", **arrays)
    joiner = recorded_case(joiner_file, "tanh", [], 0, [], None)
    ctc, joint = (
        long_inputs.make_inputs(long_speech.case_of(kind, 7 / 60, tmp_path / "speech.npz", joiner), "cpu")
        for kind in ("long-ctc", "long-joint")
    )
    assert aligners.ctc(ctc)[0].tolist() == [10, 20, 160, 210, 220]
    assert joint.case.lengths == ((88, 5),)
    np.testing.assert_array_equal(joint.floats[2][joint.integers[0][0]], saved["weight"][[1, 2, 3, 1, 2]])
    np.testing.assert_array_equal(joint.floats[1][0], saved["predictor_out"][0, [0, 1, 2, 0, 1, 2]])


def late(inputs):
    starts, durations = aligners.ctc(inputs)
    return starts + 1, durations


def test_an_aligner_with_another_path_is_caught(runner):
    row = suites.rows_of("align", suites.Plan(False, (), suites.PEERS[:1]), "CTC, 10", quick=True)[0]
    record = runner.run("align", replace(row, entries=[*row.entries, Entry("late", f"{__name__}:late", job="align")]))
    assert record["results"]["torchaudio"]["same_path"] == 1
    assert record["results"]["late"]["failure"] == "disagrees: on 100.0% of the labels"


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
        ("--lengths", "frames,tokens\n" + "160,-1\n" * 64, "line 2 has '-1' for tokens"),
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


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Frames,Tokens", "{},{}"),
        ("frames, tokens", "{}, {}"),
        ("frames;tokens", "{};{}"),
        ("frames\ttokens", "{}\t{}"),
        ('"frames","tokens"', '"{}","{}"\r'),
        ("frames,tokens", "{},{}\n   \n,"),
        ('"frames", "tokens"', "{}, {}"),
        ("frames   tokens", "{}     {}"),
        ("frames,tokens,", "{},{},"),
        ("frames,tokens", "{}.0,{}.0"),
        ("name,tokens,frames", "a,{1},{0}"),
        ("frames,tokens", "{:.18e},{:.18e}"),
        (",frames,tokens", "{1},{0},{1}"),
        ("\nframes,tokens", "{},{}"),
        ("\ufeff \r\n;\r\nframes;tokens", "{};{}"),
    ],
)
def test_a_table_of_lengths_reads_as_a_clean_one_does(tmp_path, header, row):
    lengths = tuple((1290 + n, n) for n in range(64))
    (tmp_path / "table.csv").write_text("\n".join([header, *(row.format(*pair) for pair in lengths)]), "utf-8")
    assert speech_lengths(tmp_path / "table.csv") == lengths


@pytest.mark.parametrize("text", ["frames,tokens", "frames,tokens\n", "frames;tokens\n\n;\n"])
def test_a_table_of_lengths_with_no_rows_is_too_short(tmp_path, text):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(ValueError, match="it has 0 utterances; give at least 64"):
        speech_lengths(tmp_path / "table.csv")


@pytest.mark.parametrize("above", [0, 2])
@pytest.mark.parametrize("line", [2, 70])
@pytest.mark.parametrize("row", ["1,234,56", "12.5,3", "1.000,3", "12.000,3", "0,3", "12", "many,3", "inf,3"])
def test_a_bad_row_of_lengths_is_named_by_its_line(tmp_path, row, line, above):
    lines = ["frames,tokens", "160,32", "", *["160,32"] * 70]
    lines.insert(line - 1, row)
    (tmp_path / "table.csv").write_text("\n" * above + "\n".join(lines))
    with pytest.raises(ValueError, match=rf"line {line + above}\b"):
        speech_lengths(tmp_path / "table.csv")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("frames,tokens,", "more cells than the header has names"),
        ("frames,tokens,frames", "line 1 names the columns"),
        ("frames,tokens,Tokens", "line 1 names the columns"),
        ("frames,labels,words", "line 1 names the columns"),
    ],
)
def test_a_table_whose_columns_are_in_doubt_is_refused(tmp_path, header, message):
    (tmp_path / "table.csv").write_text(f"{header}\n1,234,56\n" + "160,32,\n" * 64)
    with pytest.raises(ValueError, match=message):
        speech_lengths(tmp_path / "table.csv")
