"""The Parakeet example, on a tiny random model."""

import json
import os
import runpy
import shutil
import sys

import numpy as np
import peft
import pytest
import soundfile
from fusing import LatticeWatch
from parakeets import parakeet, save_with_processor

from support import ROOT


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parakeet")
    save_with_processor(parakeet("TDT"), folder / "model")

    (folder / "digits").mkdir()
    lines = []
    for digit, word in ((1, "one"), (2, "two"), (3, "three")):
        for index in (0, 5):
            name = f"digits/{digit}_ann_{index}.wav"
            soundfile.write(folder / name, 0.3 * np.sin(np.arange(3000 + 100 * index) * digit / 3), 8000)
            lines.append(json.dumps({"audio_filepath": name, "text": word}))
    (folder / "manifest.jsonl").write_text("\n".join(lines))
    return folder


@pytest.fixture
def example(folder, monkeypatch):
    def run(*arguments):
        script = ROOT / "examples" / "finetune_parakeet.py"
        monkeypatch.syspath_prepend(script.parent)
        monkeypatch.setattr(sys, "argv", [script.name, "--model", *map(str, (folder / "model", *arguments))])
        runpy.run_path(str(script), run_name="__main__")

    return run


@pytest.mark.parametrize("data", ["digits", "manifest.jsonl"])
def test_it_learns_as_the_unfused_model_does(example, folder, tmp_path, capsys, data):
    options = "--data", folder / data, "--steps", 8, "--batch-size", 2, "--seconds", 1, "--learning-rate", 0.01
    with LatticeWatch() as watch:
        example(*options, "--output", tmp_path / "fused")
    printed = capsys.readouterr()
    example(*options, "--output", tmp_path / "plain", "--no-fuse")

    fused, plain = (np.loadtxt(tmp_path / name / "losses.txt") for name in ("fused", "plain"))
    assert len(fused) == 8 and fused[-2:].mean() < fused[:2].mean() and not watch.seen
    np.testing.assert_allclose(fused, plain, rtol=1e-4)
    assert all(text in printed.out for text in ("Word error rate before: ", "Word error rate after: ", "Peak memory"))
    assert "training: 100%" in printed.err
    assert (tmp_path / "fused" / "transcripts_after.tsv").read_text().startswith("reference\thypothesis\n")
    tuned = peft.PeftModel.from_pretrained(parakeet("TDT"), tmp_path / "fused" / "adapter")
    assert tuned.joint.head.lora_B["default"].weight.any()


@pytest.mark.parametrize("recipe", [[], ["--freeze-encoder"]])
def test_silence_and_a_clip_of_a_few_samples_train(example, folder, tmp_path, recipe):
    audio = str(folder / "digits" / "1_ann_0.wav")
    lines = [{"audio_filepath": audio, "text": text, "duration": 0.001} for text in ("", "one two", "")]
    (tmp_path / "m.jsonl").write_text("\n".join(map(json.dumps, lines)))
    options = "--data", tmp_path / "m.jsonl", "--steps", 6, "--batch-size", 2, "--cache", tmp_path / "cache"
    example(*options, *recipe, "--output", tmp_path)
    assert np.isfinite(np.loadtxt(tmp_path / "losses.txt")).all()


def test_a_model_is_replaced_only_when_asked(example, folder, tmp_path):
    options = "--data", folder / "digits", "--steps", 1, "--output", tmp_path / "run"
    example(*options)
    before = {path: path.read_bytes() for path in tmp_path.glob("run/**/*.*")}
    with pytest.raises(SystemExit, match=r"model already exists.*--overwrite"):
        example(*options, "--model", "absent")  # It stops before it loads anything.
    assert before == {path: path.read_bytes() for path in tmp_path.glob("run/**/*.*")}

    example(*options, "--overwrite", "--freeze-encoder", "--cache", tmp_path / "cache")
    weights = tmp_path / "run" / "model" / "model.safetensors"
    assert weights.read_bytes() != before[weights] and not (tmp_path / "run" / "adapter").exists()


def test_mistakes_get_a_message(example, folder, tmp_path):
    with pytest.raises(SystemExit, match=r"error: cannot read .*absent\.jsonl"):
        example("--data", tmp_path / "absent.jsonl", "--output", tmp_path)
    with pytest.raises(SystemExit, match="error: cannot load the model"):
        example("--data", folder / "digits", "--output", tmp_path, "--model", tmp_path)
    cut_short = shutil.copytree(folder / "model", tmp_path / "cut_short")
    os.truncate(cut_short / "model.safetensors", 5000)
    with pytest.raises(SystemExit, match=r"error: cannot load the model .*cut_short"):
        example("--data", folder / "digits", "--output", tmp_path, "--model", cut_short)
