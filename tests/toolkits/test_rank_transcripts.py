"""The example that ranks a manifest, on a tiny random model."""

import json
import runpy
import sys

import pytest
import soundfile
import soxr
import torch
import transformers
from fusing import LatticeWatch
from test_finetune_parakeet import folder  # noqa: F401

from cupy_rnnt import TDT
from support import ROOT
from support.reference import by_recursion


@pytest.fixture
def rank(folder, tmp_path, monkeypatch, capsys):  # noqa: F811
    def rank(*entries, model=folder / "model"):
        (tmp_path / "m.jsonl").write_text("\n".join(map(json.dumps, entries)))
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", ["rank", str(tmp_path / "m.jsonl"), "--model", str(model)])
        runpy.run_path(str(ROOT / "examples" / "rank_transcripts.py"), run_name="__main__")
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return rank


def test_the_order_is_that_of_the_losses_on_stored_logits(rank, folder):  # noqa: F811
    texts = {"one": [3], "two One three": [4, 0, 5], "": [], 'caf\xe9 "': [0, 0], "seven seven": [9, 9]}
    paths = sorted((folder / "digits").iterdir())[: len(texts)]
    with LatticeWatch() as watch:
        rows = rank(*({"audio_filepath": str(path), "text": text} for path, text in zip(paths, texts, strict=True)))

    processor = transformers.AutoProcessor.from_pretrained(folder / "model")
    model = transformers.ParakeetForTDT.from_pretrained(folder / "model").eval()
    expected = {}
    for path, (text, labels) in zip(paths, texts.items(), strict=True):
        audio = processor(soxr.resample(*soundfile.read(path, dtype="float32"), 16000), sampling_rate=16000)
        output = model(**audio, decoder_input_ids=torch.tensor([[10, *labels, 2]]))
        frames = model.encoder(**audio).attention_mask.sum(1)
        loss = by_recursion(
            output.logits, [labels], frames, [len(labels)], blank=10, topology=TDT(model.config.durations)
        )
        expected[text] = loss.item() / max(len(labels), 1)

    assert [row["text"] for row in rows] == sorted(texts, key=expected.get, reverse=True)
    assert {row["text"]: row["loss_per_label"] for row in rows} == pytest.approx(expected, rel=1e-5)
    assert all(row["where"].endswith(f"line {[*texts].index(row['text']) + 1}") for row in rows)
    assert not watch.seen


def test_mistakes_get_a_message(rank, tmp_path):
    with pytest.raises(SystemExit, match="line 1: there is no file"):
        rank({"audio_filepath": "absent.wav", "text": "one"})
    with pytest.raises(SystemExit, match="has no utterances"):
        rank()
    soundfile.write(tmp_path / "a.wav", [0.1, -0.1] * 4000, 8000)
    with pytest.raises(SystemExit, match="cannot load the model"):
        rank({"audio_filepath": "a.wav", "text": "one"}, model=tmp_path)


def test_a_clip_too_short_to_score_comes_first(rank, folder):  # noqa: F811
    whole = {"audio_filepath": str(folder / "digits" / "1_ann_0.wav"), "text": "one"}
    rows = rank(whole, {**whole, "duration": 0.001}, {**whole, "duration": 0.012}, whole)
    assert [(row["where"][-1], row["loss_per_label"] is None) for row in rows] == [
        ("2", True),
        ("3", True),
        ("1", False),
        ("4", False),
    ]
