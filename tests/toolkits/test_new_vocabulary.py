"""The Parakeet example teaches tiny random models text that their tokenizer cannot write."""

import importlib
import json
import runpy
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch
import transformers
from parakeets import parakeet
from vocabularies import converted, sentencepiece_model

from cupy_rnnt.toolkits import align
from support import ROOT

TEXTS = ["東京 Zoo", "The 大阪。", "one 3時"]
NEW_CHARACTERS = "東京Z大阪。時"
RECIPES = {
    "TDT characters": ("TDT", ["--freeze-encoder"]),
    "RNNT characters": ("RNNT", []),
    "TDT tokenizer": ("TDT", ["--new-tokenizer", 30]),
    "RNNT tokenizer": ("RNNT", ["--new-tokenizer", 30, "--freeze-encoder"]),
}
WITHOUT_THE_LIBRARY = """
import json, sys
sys.modules["cupy_rnnt"] = sys.modules["peft"] = None
import soundfile, transformers
for folder in sys.argv[1:]:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, name).from_pretrained(folder)
    batch = processor([soundfile.read(f"{number}.wav")[0] for number in range(3)], sampling_rate=16000)
    print(json.dumps(processor.batch_decode(model.generate(**batch).sequences, skip_special_tokens=True)))
"""


@pytest.fixture(scope="module", autouse=True)
def _examples_on_the_path():
    with mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):
        yield


@pytest.fixture
def vocabulary():
    return importlib.import_module("parakeet_vocabulary")


def pretrained(kind):
    """A model and a processor as Parakeet's are: a converted SentencePiece vocabulary, and then the blank."""
    tokenizer = converted(sentencepiece_model())
    model = parakeet(kind)
    config = model.config
    config.vocab_size, config.decoder_hidden_size = len(tokenizer), 32
    config.blank_token_id, config.pad_token_id = tokenizer.convert_tokens_to_ids(["<blank>", "<pad>"])
    model = type(model)(config).eval()
    model.generation_config.decoder_start_token_id = config.blank_token_id
    model.generation_config.suppress_tokens = list(range(len(tokenizer), model.joint.head.out_features)) or None
    return model, transformers.ParakeetProcessor(transformers.ParakeetFeatureExtractor(feature_size=16), tokenizer)


def audio(number):
    """A tone in noise. Each has its own pitch, length and rhythm."""
    time = np.arange(6000 + 2500 * number) / 16000
    tone = np.sin(2 * np.pi * 400 * 3**number * time) * np.sin((9 + 7 * number) * time)
    return (tone / 2 + np.random.default_rng(number).normal(0, 0.01, len(time))).astype(np.float32)


def finetune(*arguments):
    script = ROOT / "examples" / "finetune_parakeet.py"
    with mock.patch.object(sys, "argv", [script.name, *map(str, arguments)]):
        runpy.run_path(str(script), run_name="__main__")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """The options that name a manifest as Windows saves it, in a folder that also has the pretrained models."""
    folder = tmp_path_factory.mktemp("vocabulary")
    for kind in ("TDT", "RNNT"):
        for part in pretrained(kind):
            part.save_pretrained(folder / kind)
    lines = []
    for number, text in enumerate(TEXTS):
        soundfile.write(folder / f"{number}.wav", audio(number), 16000)
        lines.append(json.dumps({"audio_filepath": f"{number}.wav", "text": text, "score": 0}, ensure_ascii=False))
    (folder / "m.jsonl").write_bytes("\r\n".join([*lines, ""]).encode("utf-8-sig"))
    return folder


def options(corpus, kind):
    data = corpus / "m.jsonl"
    return "--model", corpus / kind, "--data", data, "--held-out-data", data, "--cache", corpus / "cache"


@pytest.fixture(scope="module")
def saved(corpus):
    for name, (kind, recipe) in RECIPES.items():
        training = "--steps", 80, "--batch-size", 4, "--learning-rate", 0.02
        finetune(*options(corpus, kind), *recipe, *training, "--output", corpus / name)
    return {name: corpus / name / "model" for name in RECIPES}


def test_the_saved_models_write_the_text_without_this_library(corpus, saved):
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_THE_LIBRARY, *saved.values()], cwd=corpus)
    assert dict(zip(saved, map(json.loads, output.splitlines()), strict=True)) == dict.fromkeys(saved, TEXTS)
    assert not list(corpus.glob("*/adapter"))  # One would lack the new tokens.


@pytest.mark.parametrize("name", RECIPES)
def test_the_saved_models_align(saved, name):
    model = getattr(transformers, f"ParakeetFor{RECIPES[name][0]}").from_pretrained(saved[name])
    words = align(model, audio(0), TEXTS[0], transformers.AutoProcessor.from_pretrained(saved[name]))
    assert "".join(word.text for word in words) == "東京Zoo"
    assert all(word.score > -1 for word in words)


@pytest.mark.parametrize("kind", ["TDT", "RNNT"])
def test_added_characters_leave_the_old_logits_as_they_were(vocabulary, kind):
    model, processor = pretrained(kind)
    tokens, english = model.config.vocab_size, "The quick brown fox"
    batch = processor(audio(0), english, sampling_rate=16000)
    del batch["labels"]
    before = model(**batch).logits

    new_processor, added = vocabulary.add_characters(model, processor, [*TEXTS, english])
    after = model(**batch).logits
    assert sorted(added) == sorted(NEW_CHARACTERS)
    assert new_processor.tokenizer.convert_tokens_to_ids(["<blank>", *added]) == list(range(tokens - 1, tokens + 7))
    assert new_processor.tokenizer(english).input_ids == processor.tokenizer(english).input_ids
    torch.testing.assert_close(torch.cat([after[..., :tokens], after[..., tokens + 7 :]], -1), before)
    assert (after[..., : tokens + 7].argmax(-1) < tokens).all()
    assert model.config.vocab_size == model.joint.vocab_size == tokens + 7
    assert model.generation_config.suppress_tokens == (list(range(tokens + 7, tokens + 12)) if kind == "TDT" else None)


@pytest.mark.parametrize("new_tokenizer", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "It cost $1,250 in 1999",
        "你好\uff0c世界\uff01",  # Full-width punctuation, which NFKC would rewrite.
        "น้ำ ทำงาน",
        "می\u200cروم",  # With a zero-width non-joiner.
        "क्षत्रिय ज़िंदगी",
        "안녕하세요 𠮷 👩\u200d👩\u200d👧",
        "a <unk> and <blank>, <pad> or <|pnc|>",
    ],
)
def test_any_text_comes_back_from_the_saved_tokenizer(vocabulary, tmp_path, text, new_tokenizer):
    model, processor = pretrained("TDT")
    if new_tokenizer:
        processor = vocabulary.replace_tokenizer(model, processor, [text] * 3, ["ß"], 200)
    else:
        processor, _ = vocabulary.add_characters(model, processor, [text, "ß"])
    processor.save_pretrained(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    labels = [vocabulary.labels_of(each, processor.tokenizer) for each in (text, "ß")]
    assert processor.batch_decode(labels, skip_special_tokens=True) == [text, "ß"]
    assert len(processor.tokenizer) == model.config.vocab_size == model.decoder.embedding.num_embeddings
    assert processor.blank_token_id == model.config.blank_token_id


def test_text_that_cannot_come_back_is_refused(vocabulary):
    with pytest.raises(vocabulary.DataError, match="writes 'a▁b' as 'a b'"):
        vocabulary.add_characters(*pretrained("TDT"), ["a▁b"])


def test_it_says_how_many_and_can_go_on_from_its_own_model(corpus, tmp_path, capsys):
    short = *options(corpus, "TDT"), "--freeze-encoder", "--steps", 1, "--output", tmp_path
    finetune(*short)
    assert f"Added {len(NEW_CHARACTERS)} characters" in capsys.readouterr().out
    first = (tmp_path / "model" / "model.safetensors").read_bytes()
    finetune(*short, "--model", tmp_path / "model", "--overwrite")
    assert "Added 0 characters" in capsys.readouterr().out
    assert (tmp_path / "model" / "model.safetensors").read_bytes() != first


def test_a_frozen_encoder_is_saved_as_it_was(corpus, saved):
    before, after = (
        transformers.ParakeetForTDT.from_pretrained(at) for at in (corpus / "TDT", saved["TDT characters"])
    )
    torch.testing.assert_close(after.encoder.state_dict(), before.encoder.state_dict(), rtol=0, atol=0)


def test_the_cache_encodes_once_and_is_never_stale(tmp_path):
    cache_class = importlib.import_module("frozen_encoder").EncoderCache
    model, processor = pretrained("TDT")
    calls = []
    model.encoder.register_forward_hook(lambda *_: calls.append(1))

    def encodings_needed(samples):
        output = model.eval().encoder(**processor(samples, sampling_rate=16000))
        calls.clear()
        frames = cache_class(model.train().encoder, processor.feature_extractor, tmp_path).frames(samples)
        torch.testing.assert_close(frames, output.last_hidden_state[0, : output.attention_mask.sum()])
        return len(calls)

    assert [encodings_needed(audio(0)), encodings_needed(audio(0)), encodings_needed(-audio(0))] == [1, 0, 1]
    for damage in (lambda old: b"", lambda old: old[:-100], lambda old: bytes(len(old))):
        for path in tmp_path.glob("*/*.pt"):
            path.write_bytes(damage(path.read_bytes()))
        assert [encodings_needed(audio(0)), encodings_needed(audio(0))] == [1, 0]
    model.encoder.layers[0].norm_out.bias[-1] += 1
    assert encodings_needed(audio(0)) == 1
    model.encoder.layers[0].conv.norm.running_mean += 1
    assert encodings_needed(audio(0)) == 1
    processor.feature_extractor.preemphasis = 0.5
    assert encodings_needed(audio(0)) == 1
