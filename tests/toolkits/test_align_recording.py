"""The example that writes a recording's CTM, subtitles and manifest."""

import json
import random
import re
import runpy
import sys

import numpy as np
import pytest
import sentencepiece
import soundfile
import soxr
import srt
from speakers import coded, decoder_of_levels, tokenizer, transducer
from vocabularies import ENGLISH, sentencepiece_model

from support import ROOT

SPLITTER = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run an example in a folder that holds a model which hears levels."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    for part in decoder_of_levels(monkeypatch):
        part.save_pretrained("model")

    def run(*arguments, script="align_recording.py"):
        monkeypatch.setattr(sys, "argv", [script, "--model", "model", "--output", "out", *arguments])
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")

    return run


def manifest(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_the_three_files_and_training_on_them(run, tmp_path, capsys):
    rng, vocabulary = random.Random(0), [word for word in ENGLISH.split() if word.isalpha()]
    long, short, unspoken = rng.choices(vocabulary, k=150), ["jumps", "over", "the", "lazy", "dog"], ["489"] * 12
    labels, times = SPLITTER.encode("$12 " * 20), []
    for passage in (long, short):
        labels += [0] * 20
        for word in passage:
            times.append((0.08 * len(labels), 0.08 * len(SPLITTER.encode(word))))
            labels += [*SPLITTER.encode(word), 0]
    stereo = soxr.resample(np.stack([coded(labels)] * 2, 1), 16000, 22050)
    soundfile.write("my talk.flac", stereo, 22050)
    text = "\r\n".join(" ".join(passage) for passage in (long, unspoken, short))
    (tmp_path / "talk.txt").write_bytes(text.encode("utf-8-sig"))
    run("my talk.flac", "talk.txt")
    assert "167 words, of which 12 seem never to be spoken" in capsys.readouterr().out

    rows = [line.split() for line in (tmp_path / "out/my talk.ctm").read_text(encoding="utf-8").splitlines()]
    assert [(row[0], row[1], row[4]) for row in rows] == [("my_talk", "1", word) for word in text.split()]
    said = np.array([(row[2], row[3], row[5]) for row in rows if row[4] != "489"], float)
    np.testing.assert_allclose(said, [(*pair, 0.99) for pair in times], atol=0.081)

    cues = list(srt.parse((tmp_path / "out/my talk.srt").read_text(encoding="utf-8")))
    assert [word for cue in cues for word in cue.content.split()] == long + short
    assert cues[-1].start.total_seconds() == pytest.approx(times[-5][0], abs=0.081)
    assert all(0 < (cue.end - cue.start).total_seconds() <= 7 and cue.content.count("\n") < 2 for cue in cues)

    entries = manifest(tmp_path / "out/my talk.jsonl")
    assert len(entries) > 2 and " ".join(entry["text"] for entry in entries).split() == long + short
    for entry in entries:
        start, stop = (round(time / 0.08) for time in (entry["offset"], entry["offset"] + entry["duration"]))
        assert SPLITTER.decode([label for label in labels[start:stop] if label]) == entry["text"]
        assert entry["duration"] <= 20 and -0.1 < entry["min_score"] <= entry["score"]
    rejected = manifest(tmp_path / "out/my talk.rejected.jsonl")
    assert [entry["text"] for entry in rejected] == [" ".join(unspoken)] and rejected[0]["score"] < -5

    run("my talk.flac", "talk.txt", "--output", "strict", "--min-score", "0")
    assert manifest(tmp_path / "strict/my talk.jsonl") == [] and "No segment was kept" in capsys.readouterr().out

    model, _ = transducer("TDT")
    model.generation_config.decoder_start_token_id = model.config.blank_token_id
    model.generation_config.suppress_tokens = list(range(model.config.vocab_size, model.joint.head.out_features))
    model.save_pretrained("model")
    run("--data", "out/my talk.jsonl", "--steps", "1", "--batch-size", "1", script="finetune_parakeet.py")
    assert np.isfinite(np.loadtxt("out/losses.txt"))


def test_text_stays_text(run, tmp_path):
    text = r'<i>one</i> {\an8}two --> "dog" \N &amp; ;; <blank> cafe' + "\u0301 東京 \u201cfox\u201d"
    soundfile.write("a.wav", coded(SPLITTER.encode("ionei an8two dog n amp blank café fox")), 16000)
    (tmp_path / "a.txt").write_text(text, encoding="utf-16")
    run("a.wav", "a.txt", "--encoding", "utf-16", "--keep-all")

    rows = [line.split() for line in (tmp_path / "out/a.ctm").read_text(encoding="utf-8").splitlines()]
    assert [row[4] for row in rows] == text.replace("東京", "東 京").split() and {len(row) for row in rows} == {6}
    entries = manifest(tmp_path / "out/a.jsonl")
    assert " ".join(entry["written_text"] for entry in entries) == text
    labels = tokenizer().encode(" ".join(entry["text"] for entry in entries))
    assert len(labels) > 10 and not set(labels) & set(tokenizer().all_special_ids)
    shown = " ".join(cue.content for cue in srt.parse((tmp_path / "out/a.srt").read_text(encoding="utf-8")))
    assert shown.replace("\N{WORD JOINER}", "").split() == text.split()
    assert not re.search(r"</?[a-z]|\{\\|-->|\\N|&amp", shown)


@pytest.mark.parametrize("text", ["Stop.", "* * *", "the lazy dog " * 5])
def test_nothing_is_trained_on_silence(run, tmp_path, text):
    soundfile.write("a.wav", np.zeros(32000), 16000)
    (tmp_path / "a.txt").write_text(text)
    run("a.wav", "a.txt")
    assert manifest(tmp_path / "out/a.jsonl") == []
    assert [entry["written_text"] for entry in manifest(tmp_path / "out/a.rejected.jsonl")] == [text.strip()]
    assert (tmp_path / "out/a.srt").read_text() == ""


@pytest.mark.parametrize(
    ("transcript", "arguments", "message"),
    [
        ("café".encode("cp1252"), "a.wav a.txt", "a.txt is not utf-8-sig text .* --encoding cp1252"),
        ("dog".encode("utf-16-le"), "a.wav a.txt", "a.txt is not plain"),
        (rb"{\rtf1\ansi dog}", "a.wav a.txt", "a.txt is not plain"),
        (b"\x1b[32mdog", "a.wav a.txt", "a.txt is not plain"),
        (b"\r\n", "a.wav a.txt", "a.txt holds no words"),
        ("мир".encode(), "a.wav a.txt", "can write none of the text"),
        (b"dog", "a.wav absent.txt", "cannot read absent.txt"),
        (b"dog", "absent.wav a.txt", "absent.wav: No such file"),
        (b"dog", "a.txt a.txt", "cannot read a.txt as audio"),
        (b"dog", "a.wav a.txt --model out", "cannot load the model out"),
        (b"dog", "a.wav a.srt --output .", "would overwrite a.srt"),
    ],
)
def test_mistakes_get_a_message(run, tmp_path, transcript, arguments, message):
    soundfile.write("a.wav", np.zeros(16000), 16000)
    for name in ("a.txt", "a.srt"):
        (tmp_path / name).write_bytes(transcript)
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        run(*arguments.split())
