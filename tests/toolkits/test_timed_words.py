"""``align`` on transformers' models."""

import math
import random

import accelerate
import numpy as np
import pytest
import soxr
import torch
from parakeets import KINDS, with_lora
from speakers import (
    MUMBLE,
    SPLITTER,
    coded,
    decoder_of_levels,
    levels,
    parakeet_ctc,
    spoken,
    tokenizer,
    transducer,
    wav2vec2,
)
from timing import PLAIN, SAMPLES, TEXT, assert_follow_ctc, assert_follow_the_logits, assert_left_alone
from vocabularies import ENGLISH

from cupy_rnnt import TDT
from cupy_rnnt.toolkits import Word, align, fuse
from cupy_rnnt.toolkits._aligner.asides import find_asides, listen_for
from cupy_rnnt.toolkits._aligner.decoding import Decoding
from cupy_rnnt.toolkits._aligner.model import Heard
from cupy_rnnt.toolkits._aligner.opening import opened
from cupy_rnnt.toolkits._aligner.recording import chunks_of, encode_chunk, read_recording
from cupy_rnnt.toolkits._aligner.transformers import Transducer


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


@pytest.mark.on_device
@pytest.mark.parametrize("lora", [False, True], ids=["plain", "lora"])
def test_parakeets_ctc_gets_the_times_and_scores_of_its_own_logits(lora):
    model, processor = parakeet_ctc()
    model = with_lora(model).eval() if lora else model
    with torch.no_grad():
        logits = model(**processor(SAMPLES, sampling_rate=16000).to(model.device)).logits[:, :38]
    words, labels = (
        align(model, SAMPLES, "Don\u2019t stop, she said", processor),
        SPLITTER.encode("Don't stop, she said"),
    )
    assert_follow_ctc(words, logits, labels, SPLITTER.id_to_piece(labels), 0.08, model.config.pad_token_id)


@pytest.mark.parametrize(
    ("family", "letters", "spelled"),
    [
        ("Wav2Vec2", "ABCDE'", "ABE'D BAD CAB"),
        ("Hubert", "abcde", "abed bad cab"),
        ("Wav2Vec2", {"fra": "abcdeé'", "eng": "edcba"}, "abé'd bad cab"),
    ],
    ids=["wav2vec2", "HuBERT", "MMS"],
)
def test_ctc_models_of_letters_get_the_times_and_scores_of_their_own_logits(tmp_path, family, letters, spelled):
    model, processor = wav2vec2(tmp_path, letters, family)
    words = align(model, SAMPLES, "\u201cAbé\u2019d, b|ad CAB!\u201d", processor)
    assert " ".join(word.spelling for word in words) == spelled
    with torch.no_grad():
        logits = model(**processor(SAMPLES, sampling_rate=16000, return_tensors="pt").to(model.device)).logits
    assert_follow_ctc(words, logits, processor.tokenizer.encode(spelled), spelled, 0.02, blank=0)
    if isinstance(letters, dict):
        assert align(model, SAMPLES, "Abé'd bad cab", processor, language="fra")[0][1:4] == words[0][1:4]
        with pytest.raises(ValueError, match=r"set to the language 'fra'.*load_adapter\('eng'\)"):
            align(model, SAMPLES, "bad", processor, language="eng")


@pytest.mark.parametrize("offloaded", ["encoder", "everything"])
@pytest.mark.parametrize("make", [lambda: transducer("TDT"), parakeet_ctc], ids=["TDT", "CTC"])
def test_a_model_whose_weights_are_offloaded(tmp_path, make, offloaded):
    model, processor = make()
    expected = align(model.cpu(), SAMPLES, TEXT, processor)
    places = {name: "disk" if offloaded in (name, "everything") else "cpu" for name, _ in model.named_children()}
    model = accelerate.dispatch_model(model, places, main_device="cpu", offload_dir=tmp_path)
    assert model.device.type == "meta" and align(model, SAMPLES, TEXT, processor) == expected


def test_the_predictor_is_never_given_more_steps_than_cudnn_takes():
    model, processor = transducer("TDT")
    labels, steps = torch.randint(1, 50, (1, 66000), generator=torch.Generator().manual_seed(0)), []
    own = Transducer(model.cpu(), processor, None)
    with torch.no_grad():
        whole = own.predict(labels)
        model.decoder.lstm.register_forward_pre_hook(lambda _, inputs: steps.append(inputs[0].shape[1]))
        torch.testing.assert_close(own._predict_in_blocks(labels), whole)
    assert max(steps) < 65536


@pytest.mark.parametrize("kind", ["RNNT", "TDT"])
def test_decoding_is_the_toolkits_own(monkeypatch, kind):
    monkeypatch.setattr("cupy_rnnt.toolkits._aligner.transducer._CLIP_CONTEXT", 400)
    model, processor = transducer(kind, **({"durations": [0, 1, 2, 3]} if kind == "TDT" else {}))
    blank, own = model.config.blank_token_id, Transducer(model, processor, None)
    model.generation_config.decoder_start_token_id = blank
    model.generation_config.suppress_tokens = list(range(blank + 1, model.joint.head.out_features)) or None
    with torch.no_grad():
        for parameter in (*model.decoder.parameters(), model.joint.head.weight):
            torch.nn.init.normal_(parameter, std=0.6)
        model.joint.head.bias[blank] = 6 if kind == "RNNT" else 2
        _, heard = own.decode_clips([own.encode(torch.tensor(clip)) for clip in (SAMPLES[9000:], SAMPLES)])
    batch = processor(SAMPLES, sampling_rate=16000).to(model.device)
    theirs = model.generate(**batch, return_dict_in_generate=True).sequences[0].tolist()
    assert len(heard) > 10 and [one.label for one in heard] == [label for label in theirs if label != blank]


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


@pytest.fixture(params=["TDT", "CTC"])
def hear_either(monkeypatch, request):
    model, processor = decoder_of_levels(monkeypatch, request.param)
    return lambda samples, text: align(model, samples, text, processor)


@pytest.mark.on_device
def test_minutes_with_an_intro_missing_speech_unspoken_text_and_a_wrong_word(hear_either):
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
    text[30] = "787"
    words = hear_either(coded(labels), " ".join(text))

    assert len(labels) * 0.08 > 120 and [word.text for word in words] == text
    assert [word.spoken for word in words] == [times is not None for times in truth]
    assert words.pop(30).score < -5 and truth.pop(30)
    right = [(word, times) for word, times in zip(words, truth, strict=True) if times]
    np.testing.assert_allclose([(word.start, word.end) for word, _ in right], [times for _, times in right], atol=0.08)
    assert min(word.score for word, _ in right) > -0.1


@pytest.mark.parametrize(("before", "after"), [(200, 0), (0, 200), (300, 300)])
def test_a_long_unspoken_passage_drags_no_words_to_a_frame_that_suits_it(hear_either, before, after):
    first, second = ["The", "quick", "brown", "fox"], ["jumps", "over", "the", "lazy", "dog"]
    labels = []
    times = spoken(first, labels)
    labels += [MUMBLE]
    times += spoken(second, labels)
    words = hear_either(coded(labels), " ".join(["489"] * before + first + second + ["67"] * after))
    assert [word.spoken for word in words] == [False] * before + [True] * 9 + [False] * after
    np.testing.assert_allclose([(word.start, word.end) for word in words[before : before + 9]], times, atol=0.081)


def test_a_word_that_was_heard_in_part_stays_whole_beside_an_unspoken_passage(hear):
    labels = [0] * 100
    times = spoken(["jumps", "over", "the", "lazy", "dog"], labels)
    words = hear(coded(labels + [0] * 100), "489 " * 20 + "bumps over the lazy dot" + " 67" * 20)
    np.testing.assert_allclose([(word.start, word.end) for word in words[20:25]], times, atol=0.17)


@pytest.mark.parametrize("mistake", [0, SPLITTER.encode("the")[0]], ids=["missed", "misheard"])
def test_a_word_that_is_heard_only_in_a_short_cut_is_found(monkeypatch, mistake):
    """Between two long silences, Parakeet misses a word, and wav2vec2 mishears it."""

    def encode(samples):
        return levels(samples if (samples != 0).float().mean() > 0.05 else (samples != 0) * mistake / 128)

    model, processor = decoder_of_levels(monkeypatch, encode=encode)
    text, labels, times = [FOX, "dog.", DOG], [], []
    for part in text:
        times += spoken(part.split(), labels)
        labels += [0] * 370
    words = align(model, coded(labels), " ".join(text), processor)
    np.testing.assert_allclose([word.start for word in words], [start for start, _ in times], atol=1e-5)
    assert all(word.spoken and word.score > -0.1 for word in words)


def test_a_language_tag_that_the_model_emits_is_on_the_path(monkeypatch):
    tag = tokenizer().convert_tokens_to_ids("<en-US>")
    model, processor = decoder_of_levels(monkeypatch)
    shown, labels = [], []
    model.decoder.register_forward_pre_hook(lambda _, inputs: shown.append(inputs[0][0, 1:].tolist()))
    times = spoken(["the", "fox."], labels)
    labels += [tag, 0]
    times += spoken(["The", "dog"], labels)
    words = align(model, coded(labels), "the fox. The dog", processor)
    assert shown[-1] == [label for label in labels if label]
    assert [word.spelling for word in words] == ["the", "fox.", "The", "dog"] and words[1].end < times[1][1]
    np.testing.assert_allclose([word.start for word in words], [start for start, _ in times], atol=1e-5)


@pytest.mark.parametrize(
    "aside",
    [
        "[00:00:01]",
        "00:01:02,500",
        "ANNA:",
        "The dog:",
        "Speaker 2  0:07\n",
        "Speaker 2  0:07",
        "Dr. Anna Smith (01:07):",
        "[00:07] SPEAKER_01: (LAUGHTER),",
        "ANNA\n",
        "[inaudible 00:01:02]",
        "<NOISE>",
        "(the dog\nsaid)",
    ],
)
def test_an_aside_that_is_not_spoken_changes_nothing(hear_either, aside):
    labels = []
    spoken(f"{OTHER} {OTHER}".split(), labels)  # An intro that the text lacks.
    spoken(f"{FOX} {DOG}".split(), labels)
    clean = hear_either(coded(labels), f"{FOX}\n{DOG}")
    text = f"{aside} {FOX}\r\n{aside} {DOG}"
    words = hear_either(coded(labels), text)
    assert [word.text for word in words] == text.split()
    assert [word._replace(offset=0) for word in words if word.spoken] == [word._replace(offset=0) for word in clean]
    assert all(word.start == word.end and not word.spelling for word in words if not word.spoken)
    times = [time for word in words for time in (word.start, word.end)]
    assert times == sorted(times)


@pytest.mark.parametrize(
    ("said", "text", "unspoken"),
    [
        ("fox the lazy dog jumps", "fox (the lazy dog) jumps [dog]", "[dog]"),
        ("fox the hazy dog jumps", "fox [quick] (the lazy dog) jumps", "[quick]"),
        ("she said stop Is it 12 30", "she said: stop\nANNA: Is it 12:30", "ANNA:"),
        ("fox one two jumps", "fox (12) jumps (34)", "(34)"),
        ("The fox jumps", "The: The fox jumps", "The:"),
        ("the fox jumps", "[00:01]the fox[12] jumps", "[00:01] [12]"),
        ("fox one two jumps", "fox\n0:07 jumps", "0:07"),
        ("the the fox", "the (the) fox", ""),
        ("the fox", "(the fox)", ""),
    ],
)
def test_the_audio_decides_which_asides_are_spoken(hear_either, said, text, unspoken):
    labels = [0] * 5
    spoken(said.split(), labels)
    words = hear_either(coded(labels), text)
    assert " ".join(word.text for word in words if word.start == word.end) == unspoken
    assert all(word.spoken == bool(word.spelling) == (word.start < word.end) for word in words)
    assert all(text.startswith(word.text, word.offset) for word in words)


def test_a_spoken_aside_is_found_under_a_word_that_has_taken_its_time(monkeypatch):
    """Without the aside, Parakeet holds the last label of the word before it back until the sentence ends."""
    labels = []
    times = spoken(["jumps", "over", "the", "lazy", "dog", "fox"], labels)
    with opened(*decoder_of_levels(monkeypatch), None) as model:
        decoding = Decoding(model, [Heard(frame, label) for frame, label in enumerate(labels) if label])
    text = "jumps (over the hazy dog) fox"
    words = [Word("jumps", 0, times[-1][0], 0, True, 0, "jumps"), Word("fox", *times[-1], 0, True, 26, "fox")]
    assert listen_for(text, find_asides(text), words, decoding).doubtful == find_asides(text) != []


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
        (lambda x: np.stack([x, -x], 1), None),
        (lambda x: (np.stack([-0.9 * x, x]) * 128 + 128).astype(np.uint8), None),
        (lambda x: x[::2], 8000),
        (lambda x: soxr.resample(np.stack([x, x], 1), 16000, 44100), 44100),
    ],
    ids=["list", "tensor", "bfloat16", "int16", "uint8", "[2, n]", "[n, 2]", "cancel", "nearly", "8 kHz", "44.1 kHz"],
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


def test_ctc_takes_more_text_than_it_has_frames(monkeypatch):
    model, processor = decoder_of_levels(monkeypatch, "CTC")
    words = align(model, np.zeros(16000), "The well-known dog. " * 50, processor)
    times = [time for word in words for time in (word.start, word.end)]
    assert len(words) == 150 and not any(word.spoken for word in words) and times == sorted(times) and times[-1] <= 1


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


def test_matching_text_is_aligned_in_sections_that_change_no_time(hear, monkeypatch, capsys):
    monkeypatch.setattr("cupy_rnnt.toolkits._aligner.sections._REST_FRAMES", 300)
    text, labels = random.Random(0).choices([word for word in ENGLISH.split() if word.isalpha()], k=220), []
    times = spoken(text, labels)
    words = hear(coded(labels), " ".join(text))
    np.testing.assert_allclose([(word.start, word.end) for word in words], times, atol=0.081)
    sections = math.ceil(len(labels) / 300)
    assert sections > 2 and f"| {sections}/{sections} " in capsys.readouterr().err.rpartition("aligning")[-1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": torch.nn.Linear(1, 1)}, TypeError, "model must be one transducer .* got Linear"),
        ({"processor": None}, TypeError, "needs its processor"),
        ({"text": ["one", "two"]}, TypeError, "text must be .* got list"),
        ({"text": "Привет, мир"}, ValueError, "can write none of the text, which starts 'Привет"),
        ({"text": "dog " * 250_000}, ValueError, "1,000,000 characters, which is far too much .* 3.0 s"),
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
