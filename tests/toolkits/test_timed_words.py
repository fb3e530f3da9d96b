"""``align`` on transformers' models."""

import math
import random

import numpy as np
import pytest
import sentencepiece
import soxr
import torch
from parakeets import KINDS, with_lora
from speakers import MUMBLE, coded, decoder_of_levels, transducer
from timing import PLAIN, SAMPLES, TEXT, assert_follow_the_logits, assert_left_alone
from vocabularies import ENGLISH, sentencepiece_model

from cupy_rnnt import TDT
from cupy_rnnt.toolkits import align, fuse
from cupy_rnnt.toolkits._aligner.recording import chunks_of, encode_chunk, read_recording
from cupy_rnnt.toolkits._aligner.transformers import Transducer

SPLITTER = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())


def assert_as_its_logits(words, model, processor, **prompt):
    labels, blank = SPLITTER.encode(PLAIN), model.config.blank_token_id
    batch = processor(SAMPLES, sampling_rate=16000, **prompt).to(model.device)
    with torch.no_grad():
        logits = model(**batch, decoder_input_ids=torch.tensor([[blank, *labels]], device=model.device)).logits[:, :38]
    topology = TDT(model.config.durations) if hasattr(model.config, "durations") else "regular"
    assert [word.text for word in words] == TEXT.split()
    assert_follow_the_logits(words, logits, labels, SPLITTER.id_to_piece(labels), 0.08, blank=blank, topology=topology)


@pytest.mark.on_device
@pytest.mark.parametrize("lora", [False, True], ids=["plain", "lora"])
@pytest.mark.parametrize("kind", KINDS)
def test_words_get_the_times_and_scores_of_the_models_own_logits(kind, lora):
    model, processor = transducer(kind)
    model = with_lora(model).eval() if lora else model
    words = align(model, SAMPLES, TEXT, processor)
    assert_as_its_logits(words, model, processor)
    assert align(fuse(model), SAMPLES, TEXT, processor) == words


def test_a_joiner_that_peft_has_copied():
    model, processor = transducer("TDT")
    model = with_lora(model, target_modules=["q_proj"], modules_to_save=["joint"]).eval()
    torch.nn.init.normal_(model.joint.modules_to_save["default"].head.weight)
    assert_as_its_logits(align(model, SAMPLES, TEXT, processor), model, processor)


def test_the_language_prompts_a_model_that_takes_one():
    model, processor = transducer("Prompted")
    torch.nn.init.normal_(next(model.prompt_projector.parameters()), std=3)
    words = align(model, SAMPLES, TEXT, processor, language="de-DE")
    assert_as_its_logits(words, model, processor, language="de-DE")
    assert words != align(model, SAMPLES, TEXT, processor)
    with pytest.raises(ValueError, match="Klingon"):
        align(model, SAMPLES, TEXT, processor, language="Klingon")


@pytest.mark.parametrize("lora", [False, True], ids=["plain", "lora"])
def test_the_model_is_left_as_it_was(lora):
    model, processor = transducer("TDT")
    model = fuse(with_lora(model, lora_dropout=0.5)) if lora else model
    assert_left_alone(model, lambda model: align(model, SAMPLES, TEXT, processor))


def test_chunks_join_into_what_the_encoder_makes_of_the_whole():
    """This encoder hears less than the chunks' overlap, and its features are not normalised."""
    model, processor = transducer("Streaming", {"sliding_window": 5})
    processor.default_num_lookahead_tokens = 0
    samples = np.random.default_rng(0).normal(0, 0.1, 65 * 16000 + 700).astype(np.float32)
    model, recording = Transducer(model, processor, None), read_recording(samples, 16000)
    with torch.no_grad():
        parts = [encode_chunk(recording, model, frames) for frames in chunks_of(recording, model)]
        whole = model.encode(torch.from_numpy(samples))
    assert [part.shape[1] for part in parts] == [271, 271, 272]
    torch.testing.assert_close(torch.cat(parts, 1), whole[:, :814], rtol=1e-3, atol=1e-3)


@pytest.fixture
def hear(monkeypatch):
    model, processor = decoder_of_levels(monkeypatch)
    return lambda samples, text, **options: align(model, samples, text, processor, **options)


def spoken(words, labels):
    """Add the words to a recording's labels, and return their times."""
    times = []
    for word in words:
        start = len(labels)
        labels += SPLITTER.encode(word)
        times.append((0.08 * start, 0.08 * len(labels)))
        labels += [0]
    return times


@pytest.mark.on_device
def test_minutes_with_an_intro_missing_speech_unspoken_text_and_a_wrong_word(hear):
    rng, labels, text, truth = random.Random(0), [], [], []
    vocabulary = [word for word in ENGLISH.split() if word.isalpha()]
    for part in ("missing", "right", "unspoken", "right", "silence", "right", "missing", "right", "unspoken"):
        words = rng.choices(["67", "489", "30"] if part == "unspoken" else vocabulary, k=60)
        if part == "silence":
            labels += [0] * 500
        elif part == "missing":
            spoken(rng.choices(["$12", "5%"], k=60), labels)
        else:
            text += words
            truth += [None] * len(words) if part == "unspoken" else spoken(words, labels)
    text[30] = "777"
    words = hear(coded(labels), " ".join(text))

    assert len(labels) * 0.08 > 120 and [word.text for word in words] == text
    assert [word.spoken for word in words] == [times is not None for times in truth]
    assert words.pop(30).score < -5 and truth.pop(30)
    right = [(word, times) for word, times in zip(words, truth, strict=True) if times]
    np.testing.assert_allclose([(word.start, word.end) for word, _ in right], [times for _, times in right], atol=0.08)
    assert min(word.score for word, _ in right) > -0.1


@pytest.mark.parametrize(("before", "after"), [(200, 0), (0, 200), (300, 300)])
def test_a_long_unspoken_passage_drags_no_words_to_a_frame_that_suits_it(hear, before, after):
    first, second = ["The", "quick", "brown", "fox"], ["jumps", "over", "the", "lazy", "dog"]
    labels = []
    times = spoken(first, labels)
    labels += [MUMBLE]
    times += spoken(second, labels)
    words = hear(coded(labels), " ".join(["489"] * before + first + second + ["67"] * after))
    assert [word.spoken for word in words] == [False] * before + [True] * 9 + [False] * after
    np.testing.assert_allclose([(word.start, word.end) for word in words[before : before + 9]], times, atol=0.081)


def test_a_word_that_was_heard_in_part_stays_whole_beside_an_unspoken_passage(hear):
    labels = [0] * 100
    times = spoken(["jumps", "over", "the", "lazy", "dog"], labels)
    words = hear(coded(labels + [0] * 100), "489 " * 20 + "bumps over the lazy dot" + " 67" * 20)
    np.testing.assert_allclose([(word.start, word.end) for word in words[20:25]], times, atol=0.17)


FOX, DOG = "The quick brown fox jumps", "over the lazy dog, she said"
OTHER = "Version three was published in June"
BABBLE = " ".join([DOG[::-1]] * 3)


@pytest.mark.parametrize(
    ("said", "text"),
    [
        ([f"The {OTHER}", FOX, DOG], [None, FOX, DOG]),
        ([FOX, OTHER, FOX, DOG], [None, None, FOX, DOG]),
        ([FOX, DOG, f"{OTHER} said"], [FOX, DOG, None]),
        ([f"{OTHER} {FOX}.", f"over {BABBLE}", f"{DOG} {FOX}"], [f"{OTHER} {FOX}.", None, f"{DOG} {FOX}"]),
        (
            [f"quick brown fox {BABBLE}", f"The quick crown fox jumps {DOG} {OTHER}"],
            [None, f"{FOX} {DOG} {OTHER}"],
        ),
        ([None, None, FOX, DOG], [FOX, "489 " * 20, FOX, DOG]),
    ],
    ids=["intro", "teaser", "ending", "missing sentence", "said better in the intro", "title"],
)
def test_a_copy_of_some_words_does_not_take_their_place(hear, said, text):
    labels, expected = [], []
    for speech, written in zip(said, text, strict=True):
        times = spoken(speech.split(), labels) if speech else [None] * len(written.split())
        expected += times if written else []
        labels += [0] * 5
    words = hear(coded(labels), " ".join(filter(None, text)))
    found = [(word.start, word.end) for word, times in zip(words, expected, strict=True) if times]
    np.testing.assert_allclose(found, list(filter(None, expected)), atol=0.081)


@pytest.mark.parametrize(
    ("text", "opens"),
    [("fox\n— dog", True), ("fox « dog", True), ("fox. я dog", True), ("fox. » dog", False), ("fox я dog", False)],
)
def test_a_word_without_labels_stays_with_its_sentence(hear, text, opens):
    labels = []
    spoken([text.split()[0]], labels)
    labels += [0] * 60
    spoken(["dog"], labels)
    fox, word, dog = hear(coded(labels), text)
    assert (word.start == fox.end, word.end == dog.start) == (not opens, opens)


@pytest.mark.parametrize(
    ("change", "rate"),
    [
        (lambda x: x.astype(np.float64).tolist(), None),
        (lambda x: torch.tensor(x, requires_grad=True)[None], None),
        (lambda x: torch.tensor(x).bfloat16(), None),
        (lambda x: (x * 2**15).astype(np.int16), 16000),
        (lambda x: (x * 128 + 128).astype(np.uint8), None),
        (lambda x: np.stack([2 * x, 0 * x]), None),
        (lambda x: np.stack([0 * x, 2 * x], 1), None),
        (lambda x: x[::2], 8000),
        (lambda x: soxr.resample(np.stack([x, x], 1), 16000, 44100), 44100),
    ],
    ids=["list", "tensor", "bfloat16", "int16", "uint8", "channels first", "channels last", "8 kHz", "44.1 kHz"],
)
def test_every_form_of_audio_gives_the_same_times(hear, change, rate):
    labels = [0] * 450
    times = spoken(["the", "lazy", "dog"], labels)
    words = hear(change(coded(labels)), "the lazy dog", sample_rate=rate)
    np.testing.assert_allclose([(word.start, word.end) for word in words], times)


def test_words_that_the_model_cannot_write_get_the_time_between_their_neighbours(hear):
    labels = [0] * 50
    (fox,) = spoken(["fox"], labels)
    labels += [0] * 4
    (dog,) = spoken(["dog"], labels)
    words = hear(coded(labels + [0] * 50), "да fox — я ты dog нет")
    pause = (dog[0] - fox[1]) / 3
    expected = [fox[0] - 1, *fox, fox[1], fox[1] + pause, *dog]
    np.testing.assert_allclose([word.start for word in words], expected, atol=1e-5)
    assert words[-1].end == pytest.approx(dog[1] + 1.5)
    assert [word.score for word in words if word.text not in ("fox", "dog")] == [-math.inf, 0, *[-math.inf] * 3]


def test_silence_and_texts_without_words(hear):
    silence = np.zeros(16000)
    words = hear(silence, "The quick brown fox jumps over the lazy dog. " * 20)
    assert len(words) == 180 and not any(word.spoken for word in words)
    assert all(0 <= word.start < word.end <= 1 and word.score < -5 for word in words)
    assert not hear(silence, "Stop.")[0].spoken
    assert hear(silence, "") == hear([], " \r\n") == []
    assert [word[:4] for word in hear(silence, "* …")] == [("*", 0, 0, 0), ("…", 0, 0, 0)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("samples", [np.zeros(16000), SAMPLES[:1600], SAMPLES[:2561]], ids=["silence", "0.1 s", "odd"])
def test_the_real_features_of_silence_and_of_a_moment(kind, samples):
    model, processor = transducer(kind)
    words = align(model, samples, TEXT, processor)
    assert all(0 <= word.start < word.end <= len(samples) / 16000 + 1e-6 and word.score > -50 for word in words)


@pytest.mark.on_device
def test_half_precision_gives_nearly_the_same_scores():
    model, processor = transducer("TDT")
    expected = np.mean([word.score for word in align(model, SAMPLES, TEXT, processor)])
    words = align(model.bfloat16(), SAMPLES, TEXT, processor)
    assert np.mean([word.score for word in words]) == pytest.approx(expected, rel=0.05)


def test_progress_shows_on_long_work_only(hear, capsys):
    hear(np.zeros(16000), "dog")
    hear(np.zeros(70 * 16000), "dog", progress=False)
    assert capsys.readouterr().err == ""
    hear(np.zeros(70 * 16000), "dog")
    shown = capsys.readouterr().err
    assert all(text in shown for text in ("encoding: 100%", "decoding: 100%", "aligning: 100%"))


def test_matching_text_is_aligned_in_stretches_that_change_no_time(hear, monkeypatch, capsys):
    monkeypatch.setattr("cupy_rnnt.toolkits._aligner.stretches._REST_FRAMES", 300)
    text, labels = random.Random(0).choices([word for word in ENGLISH.split() if word.isalpha()], k=220), []
    times = spoken(text, labels)
    words = hear(coded(labels), " ".join(text))
    np.testing.assert_allclose([(word.start, word.end) for word in words], times, atol=0.081)
    stretches = math.ceil(len(labels) / 300)
    assert stretches > 2 and f"| {stretches}/{stretches} " in capsys.readouterr().err.rpartition("aligning")[-1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": torch.nn.Linear(1, 1)}, TypeError, "model must be one transducer .* got Linear"),
        ({"processor": None}, TypeError, "needs its processor"),
        ({"text": ["one", "two"]}, TypeError, "text must be .* got list"),
        ({"text": "Привет, мир"}, ValueError, "can write none of the text, which starts 'Привет"),
        ({"samples": "talk.wav"}, TypeError, "samples must be an array .* got str"),
        ({"samples": (SAMPLES, 16000)}, TypeError, "samples must be an array .* got tuple"),
        ({"samples": []}, ValueError, "samples must last at least"),
        ({"samples": np.zeros((200, 80))}, ValueError, r"one recording.* \(200, 80\)"),
        ({"samples": np.r_[SAMPLES[:8000], np.nan]}, ValueError, "NaN or infinity, first at 0.500 s"),
        ({"sample_rate": 44.1}, ValueError, "sample_rate must be .* got 44.1"),
    ],
)
def test_bad_arguments(change, error, message):
    model, processor = transducer("TDT")
    with pytest.raises(error, match=message):
        align(**{"model": model, "samples": SAMPLES, "text": TEXT, "processor": processor, **change})


def test_models_that_cannot_align_the_text():
    model, processor = transducer("TDT", durations=[1, 2])
    with pytest.raises(ValueError, match=r"no way to emit the text's \d+ labels in the recording's 2 frames"):
        align(model, SAMPLES[:2560], TEXT, processor)
    with model.joint.register_forward_hook(lambda *call: 2 * call[-1]), pytest.raises(TypeError, match="does more"):
        align(model, SAMPLES, "dog", processor)
    with torch.no_grad():
        model.encoder_projector.bias[0] = math.nan
    with pytest.raises(ValueError, match="gives NaN"):
        align(model, SAMPLES, "dog", processor)
    model.config.vocab_size = 5
    with pytest.raises(ValueError, match="processor that belongs to the model"):
        align(model, SAMPLES, "dog", processor)
    model, processor = transducer("RNNT", hidden_act="relu2")
    with pytest.raises(TypeError, match="does not have its activation"):
        align(model, SAMPLES, "dog", processor)
