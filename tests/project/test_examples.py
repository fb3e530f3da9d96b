"""Every example, run briefly. Most run in this process, because importing PyTorch takes longer than they do."""

import importlib
import json
import os
import random
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import filelock
import ml_dtypes
import numpy as np
import pytest
import soundfile
import torch

import cupy_rnnt

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
SPEECH = ROOT / "tests" / "vectors" / "trained_speech.npz"
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


@pytest.fixture(autouse=True)
def _as_a_script_runs(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The models are tiny, and other tests may be using the cores.
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def data():
    return importlib.import_module("speech_data")


def printed_losses(output):
    return [float(loss) for loss in re.findall(r"^ +\d+ +\d+ +\d+ +(\S+)$", output, re.MULTILINE)]


def write_audio(path, rate=8000, channels=1):
    """Write half a second: a low tone, and then a high one. Only the last channel has sound."""
    time = np.arange(rate // 2) / rate
    samples = np.zeros((len(time), channels))
    samples[:, -1] = np.sin(np.pi * time * 4) ** 2 * np.sin(2 * np.pi * np.where(time < 0.25, 400, 1500) * time) / 2
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate)


def entry(audio="a.wav", text="one", **others):
    return json.dumps({"audio_filepath": audio, "text": text, **others}, ensure_ascii=False)


def test_quickstart_needs_only_numpy():
    code = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['cupy', 'torch', 'matplotlib', 'ml_dtypes']));"
        f"runpy.run_path({str(EXAMPLES / 'quickstart.py')!r}, run_name='__main__')"
    )
    output = subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT, text=True)
    assert "Device: CPU" in output and " ms" in output
    assert np.isfinite(printed_losses(output)).tolist() == [True] * 4


def test_quickstart_reads_joiner_inputs_and_logits(run):
    saved = dict(np.load(SPEECH))
    assert printed_losses(run("quickstart.py", SPEECH)) == pytest.approx(saved["losses"], abs=4e-5)

    hidden = np.tanh(saved["encoder_out"][:, :, None] + saved["predictor_out"][:, None])
    logits = np.roll(hidden @ saved["weight"].T + saved["bias"], -1, axis=-1)
    np.savez("last.npz", **{**saved, "logits": logits, "targets": saved["targets"] - 1})
    assert printed_losses(run("quickstart.py", "last.npz", "--blank", -1)) == pytest.approx(saved["losses"], abs=4e-5)


def test_quickstart_uses_or_names_everything_in_the_file(run):
    saved = dict(np.load(SPEECH))
    assert "Not used: alphabet\nNot used: losses\n" in run("quickstart.py", SPEECH)
    floats = {name: saved[name].astype(ml_dtypes.bfloat16) for name in ("encoder_out", "predictor_out", "weight")}
    transcripts = {name: saved[name] for name in ("logit_lengths", "target_lengths")} | {
        "targets": saved["targets"] - 1
    }
    np.savez("own.npz", **floats, **transcripts, bias=saved["bias"], blank=16, activation="relu", topology="modified")

    encoder, predictor, weight = (array.astype(np.float64) for array in floats.values())
    logits = np.maximum(encoder[:, :, None] + predictor[:, None], 0) @ weight.T + saved["bias"]
    true = cupy_rnnt.rnnt_loss(logits, **transcripts, blank=16, topology="modified", reduction="none")
    for flags in ((), ("--blank", 16)):
        assert printed_losses(run("quickstart.py", "own.npz", *flags)) == pytest.approx(true, rel=1e-5)
    with pytest.raises(SystemExit, match="its activation is relu, but --activation is tanh"):
        run("quickstart.py", "own.npz", "--activation", "tanh")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"targets": None}, "lacks targets"),
        ({"logits": None, "weight": np.zeros((3, 2))}, "lacks encoder_out, predictor_out"),
        ({"targets": np.array([[1], [1, 2]], dtype=object)}, "cannot read targets"),
        ({"targets": [[7]]}, "targets"),
        ({"logit_lengths": [0.5]}, "logit_lengths"),
        ({"blank_id": 2}, "has blank_id, and no blank"),
        ({"Blank": 2}, "has Blank, and no blank"),
        ({"blank": np.array(None)}, "cannot read blank.*leave it out if it is None"),
        ({"blank": [0, 1]}, "blank must be an integer"),
    ],
)
def test_quickstart_explains_bad_arrays(run, changes, message):
    arrays = {
        "logits": np.zeros((1, 2, 2, 3)),
        "targets": [[1]],
        "logit_lengths": [2],
        "target_lengths": [1],
        **changes,
    }
    np.savez("bad.npz", **{name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(SystemExit, match=f"bad.npz: .*{message}"):
        run("quickstart.py", "bad.npz")


def test_quickstart_explains_bad_files(run):
    Path("cut.npz").write_bytes(SPEECH.read_bytes()[:1000])
    np.save("one.npy", np.zeros(3))
    for name, message in [("cut.npz", "numpy.savez"), ("one.npy", "numpy.savez"), ("absent.npz", "No such file")]:
        with pytest.raises(SystemExit, match=f"{name}: .*{message}"):
            run("quickstart.py", name)


def test_training_on_arrays_learns_without_torch(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert int(re.search(r"(\d+) of 16 new", run("train_arrays.py"))[1]) >= 15


@pytest.mark.parametrize(
    ("loss", "topology"), [("fused", "tdt"), ("plain", "regular"), ("pruned", "regular"), ("pruned", "tdt")]
)
def test_recogniser_trains_and_reports(run, loss, topology):
    output = run("train_speech.py", "--loss", loss, "--topology", topology, "--steps", 10, "--batch-size", 4)
    assert "in 70 held-out words" in output
    losses = np.loadtxt("runs/speech/losses.txt")
    assert len(losses) == 10 and 0 < losses[-1] < losses[0]
    for picture in ("loss.png", "alignment.png"):
        assert Path("runs/speech", picture).read_bytes().startswith(b"\x89PNG")


def test_recogniser_follows_torchaudios_losses(run):
    for loss in ("fused", "torchaudio"):
        run("train_speech.py", "--loss", loss, "--steps", 50, "--batch-size", 2, "--seed", 3, "--output", loss)
    np.testing.assert_allclose(np.loadtxt("fused/losses.txt"), np.loadtxt("torchaudio/losses.txt"), rtol=0.01)


@pytest.mark.parametrize("command", [["train_speech.py"], ["distil.py", "old"], ["train_on_word_errors.py", "old"]])
def test_a_model_is_replaced_only_when_asked(run, command):
    write_audio("a.wav")
    Path("m.jsonl").write_text(f"{entry()}\n{entry()}")
    short = "--data", "m.jsonl", "--steps", 1, "--batch-size", 1, "--output", "old"
    run("train_speech.py", *short, "--width", 4)
    before = {path: path.read_bytes() for path in Path("old").iterdir()}
    with pytest.raises(SystemExit, match=r"model\.pt already exists.*--overwrite"):
        run(*command, *short, "--data", "absent.jsonl")  # It stops before it reads anything.
    with filelock.FileLock("old/.lock"), pytest.raises(SystemExit, match="another run is writing to old"):
        run(*command, *short, "--overwrite")
    assert before == {path: path.read_bytes() for path in Path("old").iterdir()}
    run(*command, *short, "--overwrite")
    assert Path("old/model.pt").read_bytes() != before[Path("old/model.pt")]


def error_rates(output):
    return [float(rate) for rate in re.findall(r"Word error rate: ([\d.]+)%", output)]


def test_recogniser_learns_to_decode_and_can_be_tuned_on_word_errors(run):
    (trained,) = error_rates(run("train_speech.py", "--topology", "tdt", "--steps", 200, "--batch-size", 6))
    before, *others = error_rates(run("train_on_word_errors.py", "runs/speech", "--steps", 3, "--draws", 1))
    assert before == trained and len(others) == 3 and max(trained, *others) < 20
    old, new = (torch.load(f"runs/{name}/model.pt")["state"]["output.weight"] for name in ("speech", "word_errors"))
    assert 0 < (new - old).abs().max() < 1e-3


def test_a_student_adds_its_divergence_to_its_own_loss(run):
    short = "--steps", 3, "--batch-size", 2
    run("train_speech.py", *short, "--topology", "tdt", "--loss", "pruned", "--width", 16, "--output", "teacher")
    run("train_speech.py", *short, "--topology", "tdt", "--width", 8, "--output", "alone")
    for weight in (0, 2):
        run("distil.py", "teacher", *short, "--width", 8, "--weight", weight, "--output", weight)
    alone, untaught, taught = (np.loadtxt(f"{name}/losses.txt") for name in ("alone", 0, 2))
    np.testing.assert_allclose(untaught, alone, rtol=1e-5)
    assert (taught > 1.01 * alone).all()

    write_audio("a.wav")
    Path("m.jsonl").write_text(f"{entry()}\n{entry()}")
    with pytest.raises(SystemExit, match="teacher has other characters than this data"):
        run("distil.py", "teacher", "--data", "m.jsonl")
    with pytest.raises(SystemExit, match=r"absent must be the --output of train_speech\.py"):
        run("distil.py", "absent")


def test_the_rescorer_weighs_and_chooses_by_the_losses_on_stored_logits(monkeypatch):
    example, alphabet = importlib.import_module("train_on_word_errors"), ["<blank>", " ", "a", "b"]
    torch.manual_seed(0)
    model, features = example.Transducer(4, 4, "regular", "plain", 8), [torch.randn(9, 4), torch.randn(5, 4)]
    said, heard, errors = ["a b", "b"], [["a", "a b", "ab", ""], ["b b", "a a"]], [[1, 0, 2, 2], [1, 2]]
    lists = {len(x): [[*map(alphabet.index, text)] for text in texts] for x, texts in zip(features, heard, strict=True)}
    rescorer = example.Rescorer(model, alphabet, draws=3)
    monkeypatch.setattr(rescorer, "search", lambda features: lists[len(features)])

    def batch(features, texts):
        return importlib.import_module("train_speech").collate(features, texts, alphabet, "cpu")

    expected = example.OWN_WEIGHT * model(batch(features, said))
    for frames, texts, counts in zip(features, heard, errors, strict=True):
        losses = torch.stack([model(batch([frames], [text])) for text in texts])
        expected = expected + (-losses).softmax(0) @ torch.tensor(counts).float()
        assert rescorer.decode(frames) == lists[len(frames)][losses.argmin()]
    totals = rescorer(batch(features, said)), expected
    torch.testing.assert_close(*([total, *torch.autograd.grad(total, [*model.parameters()])] for total in totals))


def test_sampled_decoding_draws_from_the_softmax():
    torch.manual_seed(0)
    model = importlib.import_module("speech_model").Transducer(4, 3, "regular", "fused", 4)
    chances = torch.tensor([0.5, 0.4, 0.1])
    model.output.load_state_dict({"weight": torch.zeros_like(model.output.weight), "bias": chances.log()})
    labels = model.decode(torch.zeros(4000, 4), sample=True)  # 1,000 frames, each of which ends on a blank.
    assert [labels.count(1), labels.count(2)] == pytest.approx([800, 200], rel=0.2)


def test_recogniser_runs_under_torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    result = subprocess.run(
        [sys.executable, "-m", *torchrun, EXAMPLES / "train_speech.py", "--steps=3", "--batch-size=2"],
        env={**ENVIRONMENT, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Word error rate") == 1
    assert np.isfinite(np.loadtxt("runs/speech/losses.txt")).tolist() == [True] * 3


@pytest.mark.parametrize(
    ("topology", "scores", "labels"),
    [
        ("regular", [0, 0, 1], [2] * 30),  # Never a blank: the cap of 10 labels a frame moves it on.
        (cupy_rnnt.TDT([2, 0]), [0, 1, 0, 1, 0], [1, 1]),  # A label on frames 0 and 2.
        (cupy_rnnt.TDT([2, 0]), [1, 0, 0, 0, 1], []),  # A blank must advance, even with duration 0.
    ],
)
def test_greedy_decoding(topology, scores, labels):
    model = importlib.import_module("speech_model").Transducer(4, 3, topology, "fused")
    model.output.load_state_dict({"weight": torch.zeros_like(model.output.weight), "bias": torch.tensor(scores)})
    assert model.decode(torch.zeros(12, 4)) == labels


def test_word_errors():
    edit_distance = importlib.import_module("train_speech").edit_distance
    assert [edit_distance("abc", heard) for heard in ("abc", "ac", "axbc", "axc", "", "cab")] == [0, 1, 1, 1, 3, 2]


def test_digit_folder_holds_out_indexes_below_five(data):
    with pytest.raises(data.DataError, match="7_speaker_12"):
        data.load(Path())
    for name in ("1_ann_0", "2_ann_4", "3_ann_5", "._3_ann_6"):
        write_audio(f"digits/recordings/{name}.wav")
    for folder in ("digits", "digits/recordings"):
        corpus = data.load(Path(folder))
        assert [sorted(utterance.text.split()) for utterance in corpus.held_out] == [["one", "two"]]
        assert set(corpus.draw(random.Random(0)).text.split()) == {"three"}


@pytest.mark.parametrize("loss", ["fused", "pruned"])
def test_manifest_from_windows_with_mixed_audio(run, loss):
    write_audio("corpus/audio/a b.wav", 44100, channels=2)
    write_audio("corpus/b.flac", 16000)
    lines = [entry("audio/a b.wav", " =Caf\xe9  one"), "", entry(str(Path("corpus/b.flac").resolve())), " "]
    lines += [entry("b.flac", ""), entry("b.flac", "too many labels for one frame", offset=0.1, duration=0.005), ""]
    Path("corpus/manifest.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert "in 2 held-out words" in run(
        "train_speech.py", "--data", "corpus/manifest.jsonl", "--steps", 2, "--loss", loss
    )
    assert "\n'=caf\xe9 one\t" in Path("runs/speech/transcripts.tsv").read_text(encoding="utf-8")
    assert np.isfinite(np.loadtxt("runs/speech/losses.txt")).all()


@pytest.mark.parametrize(
    ("span", "samples"),
    [
        ({"offset": 0.1, "duration": 0.25}, 2000),
        ({"offset": 0.1}, 3200),
        ({"duration": 0.4}, 3200),
        ({"duration": 0.51}, 4000),
    ],
)
def test_manifest_offset_and_duration_cut_a_segment(data, span, samples):
    write_audio("a.wav")
    Path("m.jsonl").write_text(f"{entry(**span)}\n{entry()}")
    assert len(data.load(Path("m.jsonl")).held_out[0].samples) == samples


@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (44100, 2)])
def test_features_do_not_depend_on_the_audio_format(data, rate, channels):
    write_audio("a.wav")
    write_audio("b.wav", rate, channels)
    wanted, features = (data.log_mel(data.Segment("", Path(name), "").read()) for name in ("a.wav", "b.wav"))
    assert (features - wanted).norm() < 0.1 * wanted.norm()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"a.wav,one", "not JSON"),
        (b"[1]", '"audio_filepath" is missing'),
        (b'{"audio_filepath": "a.wav"}', '"text" is missing'),
        (entry(text="caf\xe9").encode("cp1252"), "not UTF-8"),
        (rb'{"audio_filepath": "a.wav", "text": "cut \ud83d"}', '"text" holds .* half of a character'),
        (entry("absent.wav").encode(), "there is no file absent.wav"),
        (entry("m.jsonl").encode(), "cannot read m.jsonl"),
        (entry(offset="1").encode(), '"offset" must be a number'),
        (entry(offset=9).encode(), "a.wav has no audio"),
        (entry("nan.wav").encode(), "nan.wav holds NaN"),
    ],
)
def test_manifest_names_the_bad_line(run, line, message):
    write_audio("a.wav")
    soundfile.write("nan.wav", [0, np.nan, 0], 8000, "FLOAT")
    Path("m.jsonl").write_bytes(entry().encode() + b"\n\n" + line)
    with pytest.raises(SystemExit, match=f"m.jsonl, line 3: {message}"):
        run("train_speech.py", "--data", "m.jsonl")


def test_missing_and_empty_manifests(run):
    Path("empty.jsonl").touch()
    for name, message in [("absent.jsonl", "No such file"), ("empty.jsonl", "at least 2")]:
        with pytest.raises(SystemExit, match=f"{name}.*{message}"):
            run("train_speech.py", "--data", name)
