"""``cupy-rnnt-align``, which writes recordings' CTM, subtitles and manifests."""

import configparser
import json
import os
import pkgutil
import random
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import soundfile
import soxr
import srt
import torch
from speakers import SPLITTER, coded, decoder_of_levels, spoken, tokenizer, transducer, wav2vec2
from timing import SAMPLES
from vocabularies import ENGLISH

from cupy_rnnt.toolkits import Word, align
from cupy_rnnt.toolkits._aligner import batch
from cupy_rnnt.toolkits._aligner.passages import sentences
from cupy_rnnt.toolkits._aligner.segments import disagreement
from support import ROOT

FOX, DOG = "The quick brown fox jumps", "over the lazy dog"


def console_script():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return re.search(r"cupy-rnnt-align = (\S+)", setup["options.entry_points"]["console_scripts"])[1]


@pytest.fixture
def run(tmp_path, monkeypatch, request):
    """Run the command in a folder that holds a model which hears levels."""
    monkeypatch.chdir(tmp_path)
    for part in decoder_of_levels(monkeypatch, getattr(request, "param", "TDT")):
        part.save_pretrained("model")
    return lambda *given: pkgutil.resolve_name(console_script())(["--model", "model", "--output", "out", *given])


def read(path):
    return Path(path).read_text(encoding="utf-8")


def manifest(path):
    return [json.loads(line) for line in read(path).splitlines()]


def texts(path):
    return [entry["text"] for entry in manifest(path)]


def cues(path):
    return [(cue.start.total_seconds(), cue.end.total_seconds(), cue.content) for cue in srt.parse(read(path))]


def record(path, *said, text=None, pause=20):
    """Write a recording of these sentences, with a transcript beside it."""
    labels, path = [0] * 5, Path(path)
    for sentence in said:
        spoken(sentence.split(), labels)
        labels += [0] * pause
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, coded(labels), 16000)
    path.with_suffix(".txt").write_text(text or "\n".join(said), encoding="utf-8")


def test_the_three_files_and_training_on_them(run, monkeypatch, capsys):
    rng, vocabulary = random.Random(0), [word for word in ENGLISH.split() if word.isalpha()]
    long, short, unspoken = rng.choices(vocabulary, k=150), ["jumps", "over", "the", "lazy", "dog"], ["489"] * 12
    labels, times = SPLITTER.encode("$12 " * 20), []
    for passage in (long, short):
        labels += [0] * 20
        times += spoken(passage, labels)
    soundfile.write("my talk.v2.flac", soxr.resample(np.stack([coded(labels)] * 2, 1), 16000, 22050), 22050)
    text = "\r\n".join(" ".join(passage) for passage in (long, unspoken, short))
    Path("talk.txt").write_bytes(text.encode("utf-8-sig"))
    run("my talk.v2.flac", "talk.txt")
    assert "167 words, of which 12 seem never to be spoken" in capsys.readouterr().out

    # The patterns are those of SCTK's validator.
    assert re.fullmatch(r"(my_talk_v2 1 \d+\.\d+ \d+\.\d+ \S+ \d\.\d+\n)+", read("out/my talk.v2.ctm"))
    rows = [line.split() for line in read("out/my talk.v2.ctm").splitlines()]
    assert [row[4] for row in rows] == text.split()
    said = np.array([(row[2], row[3], row[5]) for row in rows if row[4] != "489"], float)
    np.testing.assert_allclose(said, [(start, end - start, 0.99) for start, end in times], atol=0.081)

    shown = cues("out/my talk.v2.srt")
    assert [word for *_, content in shown for word in content.split()] == long + short
    assert shown[-1][0] == pytest.approx(times[-5][0], abs=0.081)
    assert all(0 < end - start <= 7 and content.count("\n") < 2 for start, end, content in shown)

    entries = manifest("out/my talk.v2.jsonl")
    assert len(entries) > 2 and " ".join(entry["text"] for entry in entries).split() == long + short
    for entry in entries:
        start, stop = (round(16000 * time) for time in (entry["offset"], entry["offset"] + entry["duration"]))
        clip, rate = soundfile.read(entry["audio_filepath"], start=start, stop=stop)
        assert rate == 16000 and clip.shape == (stop - start,)
        own = (128 * clip[(640 - start) % 1280 :: 1280]).round().astype(int).tolist()
        assert SPLITTER.decode([label for label in own if label]) == entry["text"] == entry["heard"]
        assert entry["duration"] <= 20 and -0.1 < entry["min_score"] <= entry["score"]
    [rejected] = manifest("out/my talk.v2.rejected.jsonl")
    assert (rejected["text"], rejected["reason"]) == (" ".join(unspoken), "it is not spoken") and rejected["score"] < -5

    model, _ = transducer("TDT")
    model.generation_config.decoder_start_token_id = model.config.blank_token_id
    model.generation_config.suppress_tokens = list(range(model.config.vocab_size, model.joint.head.out_features))
    model.save_pretrained("model")
    monkeypatch.syspath_prepend(ROOT / "examples")
    options = ["--model", "model", "--output", "out", "--steps", "1", "--batch-size", "1"]
    monkeypatch.setattr(sys, "argv", ["finetune_parakeet.py", "--data", "out/my talk.v2.jsonl", *options])
    runpy.run_path(str(ROOT / "examples/finetune_parakeet.py"), run_name="__main__")
    assert np.isfinite(np.loadtxt("out/losses.txt"))


@pytest.mark.parametrize("run", ["TDT", "CTC"], indirect=True)
def test_a_segment_is_kept_only_if_the_model_hears_its_text(run, capsys):
    written = [FOX, "The quick fox jumps", "The quick brown dog jumps", "The quick brown fox she jumps"]
    record("a.wav", *[FOX] * 4, text="\n".join(f"[0:0{n}] ANNA: {line}" for n, line in enumerate(written)))
    run("a.wav", "a.txt")
    [kept], rejected = manifest("out/a.jsonl"), manifest("out/a.rejected.jsonl")
    assert (kept["text"], kept["written_text"], kept["audio_filepath"]) == (FOX, FOX, str(Path("a.wav").resolve()))
    assert [(entry["heard"], entry["reason"]) for entry in rejected] == [
        (FOX, 'the model hears "brown", which the text lacks'),
        (FOX, 'the model hears "fox" for "dog"'),
        (FOX, 'the model does not hear "she"'),
    ]
    run("a.wav", "a.txt", "--keep-all")
    assert texts("out/a.jsonl") == written
    run("a.wav", "a.txt", "--min-score", "0")
    assert texts("out/a.jsonl") == [] and "No segment was kept" in capsys.readouterr().out
    assert manifest("out/a.rejected.jsonl")[0]["reason"] == "its score is below 0.0"


@pytest.mark.parametrize(
    ("text", "heard", "score", "agrees"),
    [
        ("wash water, Café", "washwater cafe.", -9, True),
        ("Carl lives", "Karl lives", -1, True),
        ("Carl lives", "Karl lives", -9, False),
        ("Woe betide", "woe be tied", -1, True),
        ("muskrat and tadpole", "muskrat in a tadpole", -1, False),
        ("ran on it", "ran away in it", -1, False),
        ("in 1985", "in 1986", -1, False),
        ("it cost twenty-five", "it cost 25 euros", -1, False),
        ("it cost twenty-five euros", "it cost 25 euros", -1, True),
        ("東京 に 行く", "東京に行く。", -9, True),
        ("東京 行く", "東京に行く。", 0, False),
    ],
)
def test_a_models_own_slip_is_forgiven_where_the_text_scores_well(text, heard, score, agrees):
    assert (not disagreement([Word(word, 0, 1, score, True, 0, word) for word in text.split()], heard)) == agrees


def test_no_sentence_ends_at_an_abbreviation():
    text = "On Mar. 3rd Dr. J. Smith left. He saw Tom. It was in the U.S. Navy."
    words = [Word(word, n, n + 0.5, 0, True, 0, word) for n, word in enumerate(text.split())]
    assert [sentence[-1].text for sentence in sentences(words)] == ["left.", "Tom.", "Navy."]


SRT = r"""1
00:09:00,000 --> 00:09:02,000
{\an8}<i>The quick</i>
brown fox jumps

2
00:09:02,000 --> 00:09:03,000
""".replace("\n", "\r\n")
VTT = "WEBVTT\n\nNOTE she said\n\nintro\n00:01.000 --> 00:02.000 line:0\n<v Anna>The quick&nbsp;brown fox jumps</v>\n\n"
ROLLING = f"""WEBVTT

00:01.000 --> 00:02.000
The<00:01.500><c> quick brown fox jumps</c>

00:02.000 --> 00:03.000
{FOX}
"""


@pytest.mark.parametrize(
    ("name", "text", "speakers"),
    [
        ("a.SRT", f"\ufeff{SRT}{DOG}\r\n", 1),
        ("a.txt", f"{SRT}- {DOG}", 2),
        ("a.vtt", f"{VTT}2\n00:02.000 --> 00:03.000\n<v Bob>{DOG}", 2),
        ("a.vtt", f"{VTT}00:02.000 --> 00:03.000\n<v Anna>{DOG}", 1),
        ("a.vtt", f"{ROLLING}over<00:02.500><c> the lazy dog</c>", 1),
        ("a.txt", f"Anna: {FOX}\nSpeaker 2  0:07\n{DOG}", 2),
    ],
    ids=["SRT", "SRT with a dash", "two voices", "one voice", "rolling", "labels"],
)
def test_subtitles_are_read_afresh_and_written_with_a_break_at_each_speaker(run, name, text, speakers):
    record("b.wav", FOX, DOG, pause=1)
    Path(name).write_bytes(text.encode())
    run("b.wav", name)
    assert texts("out/b.jsonl") == [f"{FOX} {DOG}"]
    shown = cues("out/b.srt")
    assert len(shown) == speakers and shown[0][0] == 0.4
    assert " ".join(content for *_, content in shown).replace("-", "").split() == f"{FOX} {DOG}".split()


def test_a_subtitle_stays_until_it_is_read_or_the_next_one_comes(run):
    record("a.wav", "The.", "The.", pause=3)
    run("a.wav")
    (start, end, _), (following, last, _) = cues("out/a.srt")
    assert end == following < start + 1 and last == soundfile.info("a.wav").duration
    record("a.wav", "The.", "The.", pause=30)
    run("a.wav")
    assert [end - start for start, end, _ in cues("out/a.srt")] == pytest.approx([1, 1])


def test_text_stays_text(run):
    text = r'<i>one</i> {\an8}two --> "dog" \N &amp; ;; <blank> cafe' + "\u0301 東京 \u201cfox\u201d"
    record("a.wav", "one two dog n amp blank café fox")
    Path("a.txt").write_text(text, encoding="utf-16")
    run("a.wav", "a.txt", "--encoding", "utf-16", "--keep-all")

    rows = [line.split() for line in read("out/a.ctm").splitlines()]
    assert [row[4] for row in rows] == text.replace("東京", "東 京").split() and {len(row) for row in rows} == {6}
    assert " ".join(entry["written_text"] for entry in manifest("out/a.jsonl")) == text
    labels = tokenizer().encode(" ".join(texts("out/a.jsonl")))
    assert len(labels) > 10 and not set(labels) & set(tokenizer().all_special_ids)
    shown = " ".join(content for *_, content in cues("out/a.srt"))
    assert shown.replace("\N{WORD JOINER}", "").split() == text.split()
    assert not re.search(r"</?[a-z]|\{\\|-->|\\N|&amp", shown)


@pytest.mark.parametrize("text", ["Stop.", "* * *", "the lazy dog " * 5, "[dog]"])
def test_nothing_is_trained_on_silence(run, text):
    record("a.wav", "", text=text)
    run("a.wav", "a.txt")
    assert texts("out/a.jsonl") == [] and read("out/a.srt") == ""
    assert [entry["written_text"] for entry in manifest("out/a.rejected.jsonl")] == [text.strip()] * (text != "[dog]")


def test_a_folder_with_bad_files_and_like_names_is_done_once(run, monkeypatch, capsys):
    loads, load = [], batch.load_model
    monkeypatch.setattr(batch, "load_model", lambda name: loads.append(name) or load(name))
    said = {"in/a.wav": FOX, "in/a.rejected.wav": "she said", "in/bad.wav": FOX, "in/more/a.WAV": DOG}
    for path, sentence in said.items():
        record(path, sentence)
    for name in ("bad.wav", "alone.mp3", "._a.wav"):
        Path("in", name).write_bytes(b"\0\5\26\7")

    def run_all():
        with pytest.raises(SystemExit, match="2 of 5 recordings could not be aligned"):
            run("in")
        out, errors = capsys.readouterr()
        assert "cannot read in/bad.wav as audio" in errors and "alone.mp3 has no transcript" in errors
        assert "recordings: 100%" in errors
        return out.count("already done")

    assert run_all() == 0 and len(loads) == 1
    assert texts("out/manifest.json") == ["she said", FOX, DOG] and len(list(Path("out").glob("*.ctm"))) == 3
    assert run_all() == 3 and texts("out/manifest.json") == ["she said", FOX, DOG]
    record("other/a.wav", "one two")
    run("other/a.wav")
    assert texts("out/a.jsonl") == [FOX] and len(list(Path("out").glob("*.ctm"))) == 4


def test_a_rerun_takes_nothing_outdated_or_unfinished_for_done(run, monkeypatch, capsys):
    def is_skipped(*options):
        run("a.wav", *options)
        return "already done" in capsys.readouterr().out

    record("a.wav", FOX)
    changes = [
        lambda: None,
        lambda: Path("a.txt").write_text(FOX.lower()),
        lambda: os.utime("a.wav", (0, 0)),
        lambda: os.utime("model/model.safetensors", (0, 0)),
        Path("out/a.srt").unlink,
    ]
    for change in changes:
        change()
        assert not is_skipped() and is_skipped()

    def stop_at_the_manifest(path, target, replace=Path.replace):
        if target.suffix == ".jsonl":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Path, "replace", stop_at_the_manifest)
        run("a.wav", "--keep-all")
    assert not is_skipped() and not is_skipped("--language", "en") and manifest("out/a.jsonl")[0]["lang"] == "en"


def test_no_file_that_a_user_wrote_or_edited_is_overwritten(run, capsys):
    record("in/a.wav", FOX, DOG)
    record("in/b.mono.flac", "she said")
    Path("out").mkdir()
    Path("out/a.srt").write_text("Mine")
    with pytest.raises(SystemExit, match=r"would overwrite out/a\.srt"):
        run("in/a.wav")
    Path("out/a.srt").rename("mine.srt")
    run("in")

    curated = read("out/a.jsonl").splitlines()[1].encode("utf-8-sig")
    Path("out/a.jsonl").write_bytes(curated)
    run("in")
    assert texts("out/manifest.json") == [DOG, "she said"]
    with pytest.raises(SystemExit, match="1 of 2 recordings could not"):
        run("in", "--keep-all")
    assert "would overwrite out/a.jsonl, which is edited" in capsys.readouterr().err
    Path("out/manifest.json").write_bytes(curated)
    with pytest.raises(SystemExit, match=r"would overwrite out/manifest\.json"):
        run("in")
    assert Path("out/a.jsonl").read_bytes() == Path("out/manifest.json").read_bytes() == curated


def test_results_beside_the_recordings_are_not_taken_for_inputs(run, capsys):
    record("in/a.aiff", FOX)
    Path("in/a.txt").unlink()
    Path("in/a.vtt").write_text(VTT)
    for _ in range(2):
        run("in", "--output", "in")
    assert "already done" in capsys.readouterr().out and texts("in/manifest.json") == [FOX]
    assert Path("in/a.mono.flac").exists()


def test_a_manifest_as_windows_saves_it_with_bad_lines(run, capsys):
    record("in/a.wav", FOX)
    record("in/b é.wav", DOG)
    lines = [
        json.dumps({"audio_filepath": "a.wav", "text": FOX, "duration": 3, "lang": "de"}),
        r'{"audio_filepath": "C:\audio\c.wav", "text": "dog"}',
        "",
        '{"audio_filepath": "absent.wav", "text": "dog"}',
        '{"audio_filepath": "c.wav", "text": 12}',
        '{"audio_filepath": "c.wav", "text": "dog", "offset": 2}',
        '{"audio_filepath": "a.wav", "text": "dog"}',
        '{"audio": "c.wav"}',
        '{"audio_filepath": "b é.wav", "text_filepath": "b é.txt"}',
    ]
    Path("in/list.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    with pytest.raises(SystemExit, match="6 of 8 recordings"):
        run("in/list.jsonl", "--language", "en")
    assert [(entry["text"], entry["lang"]) for entry in manifest("out/manifest.json")] == [(FOX, "de"), (DOG, "en")]
    causes = ["2: not JSON", "absent.wav: No such", '5: "text" must', '6: "offset"', "7: .* line 1", "8: it needs"]
    assert re.search(".*".join(causes), capsys.readouterr().err, re.DOTALL)


def test_mms_gets_the_adapter_of_each_recordings_language(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, processor = wav2vec2(tmp_path, {"eng": "abcde", "fra": "éedcba"}, "Wav2Vec2")
    for part in (model, processor):
        part.save_pretrained("model")
    adapter = {name: weight.detach().cpu() for name, weight in model._get_adapters().items()}
    safetensors.torch.save_file(adapter, "model/adapter.eng.safetensors")
    french = {name: torch.randn(len(w) + name.startswith("lm_head"), *w.shape[1:]) for name, w in adapter.items()}
    safetensors.torch.save_file(french, "model/adapter.fra.safetensors")
    lines = [{"audio_filepath": "fr.wav", "text": "bébé", "lang": "fra"}, {"audio_filepath": "en.wav", "text": "bébé"}]
    Path("list.json").write_text("\n".join(map(json.dumps, lines)))
    for name in ("fr.wav", "en.wav"):
        soundfile.write(name, SAMPLES, 16000, "FLOAT")
    pkgutil.resolve_name(console_script())(["list.json", "--model", "model", "--output", "out", "--keep-all"])
    assert texts("out/manifest.json") == ["bébé", "bebe"]
    assert manifest("out/en.jsonl")[0]["score"] == round(align(model, SAMPLES, "bebe", processor)[0].score, 3)


@pytest.mark.parametrize(
    ("transcript", "arguments", "message"),
    [
        ("café".encode("cp1252"), "a.wav a.txt", "a.txt is not utf-8-sig text .* --encoding cp1252"),
        ("dog".encode("utf-16-le"), "a.wav a.txt", "a.txt is not plain"),
        (rb"{\rtf1\ansi dog}", "a.wav a.txt", "a.txt is not plain"),
        (b"\x1b[32mdog", "a.wav a.txt", "a.txt is not plain"),
        (b"\r\n", "a.wav a.txt", "a.txt holds no words"),
        ("мир".encode(), "a.wav a.txt", "can write none of the text"),
        (b"dog", "a.wav a.srt", "a.srt is not valid SRT"),
        (f"{VTT}00:02,000 --> 00:03,000\ndog".encode(), "a.wav a.txt", "not valid SRT or WebVTT: .*00:02,000"),
        (b"dog", "a.wav absent.txt", "cannot read absent.txt"),
        (b"dog", "absent.wav a.txt", "absent.wav: No such file"),
        (b"dog", "a.txt a.txt", "cannot read a.txt as audio"),
        (b"dog", "a.wav a.txt --model out", "cannot load the model out"),
        (f"{SRT}dog".encode(), "a.wav a.srt --output .", "would overwrite a.srt, which is an input"),
        (b"dog", "a.wav a.txt --output .", "would overwrite a.srt"),
        (b"dog", ". a.txt", "a.txt cannot be their transcript"),
        (b"dog", "model", "model holds no recordings"),
        (b"[\n{}]", "manifest.json", "one whole JSON object on each line"),
        ("{}".encode("utf-16"), "manifest.json", "Save the manifest as UTF-8"),
        (b"{}", "manifest.json --output .", "would overwrite manifest.json"),
    ],
)
def test_mistakes_get_a_message(run, transcript, arguments, message):
    soundfile.write("a.wav", np.zeros(16000), 16000)
    for name in ("a.txt", "a.srt", "manifest.json"):
        Path(name).write_bytes(transcript)
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        run(*arguments.split())


def test_without_the_extra_the_command_says_what_to_install():
    hide = "import sys, pkgutil; sys.modules.update(torch=None, av=None)"
    code = f"{hide}; pkgutil.resolve_name({console_script()!r})(['a.wav'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT, check=False)
    assert done.returncode == 1 and re.fullmatch(r'error: .* needs av, torch\. .*"\.\[align\]".*\n', done.stderr)
