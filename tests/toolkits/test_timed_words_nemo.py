"""``align`` on NeMo's models."""

import json
from pathlib import Path

import nemo
import numpy as np
import pytest
import soundfile
import torch
from nemo.collections.asr import models
from nemo.collections.asr.models.rnnt_bpe_models_prompt import EncDecRNNTBPEModelWithPrompt
from omegaconf import OmegaConf
from parakeets import with_lora
from timing import PLAIN, SAMPLES, TEXT, assert_follow_ctc, assert_follow_the_logits, assert_left_alone
from vocabularies import JAPANESE, sentencepiece_model

from cupy_rnnt import TDT, MultiBlank
from cupy_rnnt.toolkits import align, fuse
from cupy_rnnt.toolkits._aligner.command import main

DURATIONS = [0, 1, 2]
TOPOLOGIES = {
    "regular": {},
    TDT(DURATIONS): {
        "loss": {"loss_name": "tdt", "tdt_kwargs": {"durations": DURATIONS, "sigma": 0.05}},
        "joint": {"num_extra_outputs": len(DURATIONS)},
        "decoding": {"model_type": "tdt", "durations": DURATIONS},
    },
    MultiBlank([2, 4]): {
        "loss": {"loss_name": "multiblank_rnnt", "multiblank_rnnt_kwargs": {"big_blank_durations": [2, 4]}},
        "joint": {"num_extra_outputs": 2},
        "decoding": {"big_blank_durations": [2, 4]},
    },
}


def build(cls, *changes):
    torch.manual_seed(0)
    model = cls(OmegaConf.merge(OmegaConf.load(Path(__file__).with_name("nemo_model.yaml")), *changes)).eval()
    for parameter in model.joint.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model


def ctc_model(tokenizer=None):
    torch.manual_seed(0)
    config = OmegaConf.load(Path(__file__).with_name("nemo_model.yaml"))
    parts = {"preprocessor": config.preprocessor, "encoder": config.encoder, "decoder": config.aux_ctc.decoder}
    if tokenizer:
        return models.EncDecCTCModelBPE(OmegaConf.merge(parts, tokenizer, {"decoder": {"num_classes": -1}})).eval()
    return models.EncDecCTCModel(OmegaConf.create(parts)).eval()


def saved_tokenizer(folder, model):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model)
    for name in ("vocab.txt", "tokenizer.vocab"):  # NeMo only copies these.
        (folder / name).write_text("")
    return {"dir": str(folder), "type": "bpe"}


@pytest.fixture
def pieces(tmp_path):
    return {"tokenizer": saved_tokenizer(tmp_path, sentencepiece_model())}


def assert_as_its_logits(words, model, labels, step=0.04, topology="regular", **prompt):
    with torch.no_grad():
        signal = {"input_signal": torch.tensor(SAMPLES)[None], "input_signal_length": torch.tensor([len(SAMPLES)])}
        encoded, frames = model.forward(**signal, **prompt)
        predicted, *_ = model.decoder(targets=torch.tensor([labels]), target_length=torch.tensor([len(labels)]))
        logits = model.joint.joint(encoded.transpose(1, 2), predicted.transpose(1, 2))[:, : int(frames)]
    if hasattr(model, "tokenizer"):
        names = model.tokenizer.ids_to_tokens(labels)
    else:
        names = [model.joint.vocabulary[label] for label in labels]
    assert_follow_the_logits(words, logits, labels, names, step, blank=model.loss._blank, topology=topology)


@pytest.mark.parametrize("lora", [False, True], ids=["plain", "lora"])
@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
def test_words_get_the_times_and_scores_of_the_models_own_logits(pieces, topology, lora):
    model = build(models.EncDecRNNTBPEModel, pieces, TOPOLOGIES[topology], {"joint": {"fuse_loss_wer": lora}})
    model = with_lora(model).eval() if lora else model
    words = align(model, SAMPLES, TEXT)
    assert [word.text for word in words] == TEXT.split()
    assert_as_its_logits(words, model, model.tokenizer.text_to_ids(PLAIN), topology=topology)
    assert align(fuse(model), SAMPLES, TEXT) == words


@pytest.mark.parametrize(
    ("cls", "change", "step"),
    [
        (models.EncDecRNNTModel, {"joint": {"jointnet": {"dropout": 0.2}}}, 0.04),
        (models.EncDecHybridRNNTCTCModel, {"encoder": {"subsampling": "dw_striding", "subsampling_factor": 8}}, 0.08),
        (models.EncDecRNNTModel, {"preprocessor": {"window_stride": 0.0125}}, 0.05),
    ],
    ids=["dropout", "hybrid", "stride"],
)
def test_models_of_characters(cls, change, step):
    model = build(cls, change)
    model.joint.temperature = 2.0
    words = align(model, SAMPLES, "\u201cAbé, bad CAB!\u201d")
    assert [word.text for word in words] == ["\u201cAbé,", "bad", "CAB!\u201d"]
    assert_as_its_logits(words, model, [" abcde".index(letter) for letter in "abe bad cab"], step)


def test_a_tokenizer_that_marks_no_first_word(tmp_path):
    tokenizer = saved_tokenizer(tmp_path, sentencepiece_model(add_dummy_prefix=False))
    model = build(models.EncDecRNNTBPEModel, {"tokenizer": tokenizer})
    assert_as_its_logits(align(model, SAMPLES, TEXT), model, model.tokenizer.text_to_ids(PLAIN))


def test_characters_of_a_script_without_spaces():
    words = align(build(models.EncDecRNNTModel, {"labels": list("你好世界")}), SAMPLES, "你好。 世界")
    assert [word.text for word in words] == ["你", "好。", "世", "界"]
    assert all(word.start < word.end and -50 < word.score < 0 for word in words)


def test_a_tokenizer_for_each_language(pieces, tmp_path):
    languages = {"ja": saved_tokenizer(tmp_path / "ja", sentencepiece_model(JAPANESE, 14)), "en": pieces["tokenizer"]}
    model = build(models.EncDecRNNTBPEModel, {"tokenizer": {"type": "agg", "langs": languages}})
    assert_as_its_logits(align(model, SAMPLES, TEXT, language="en"), model, model.tokenizer.text_to_ids(PLAIN, "en"))
    with pytest.raises(ValueError, match="language= to be one of ja, en; got None"):
        align(model, SAMPLES, TEXT)


def test_a_prompt_for_each_language(pieces, monkeypatch):
    prompts = {"initialize_prompt_feature": True, "num_prompts": 4, "prompt_dictionary": {"auto": 0, "de": 2}}
    model = build(EncDecRNNTBPEModelWithPrompt, pieces, {"model_defaults": prompts})
    labels = model.tokenizer.text_to_ids(PLAIN)
    for language, prompt in ((None, 0), ("de", 2)):
        words = align(model, SAMPLES, TEXT, language=language)
        assert_as_its_logits(words, model, labels, prompt_indices=torch.tensor([prompt]))
    monkeypatch.setattr(nemo, "__version__", "2.7.3")
    with pytest.raises(RuntimeError, match=r"needs nemo 3\.0\.0 or later"):
        align(model, SAMPLES, TEXT)


@pytest.mark.parametrize("kind", ["characters", "pieces", "hybrid"])
def test_ctc_models_get_the_times_and_scores_of_their_own_logits(pieces, kind):
    if kind == "hybrid":
        model = build(models.EncDecHybridRNNTCTCModel)
        model.change_decoding_strategy(decoder_type="ctc")
    else:
        model = ctc_model(pieces if kind == "pieces" else None)
    words = align(model, SAMPLES, "bad, cab dab")
    with torch.no_grad():
        logits, frames, *_ = model(input_signal=torch.tensor(SAMPLES)[None], input_signal_length=torch.tensor([48000]))
        logits = (model.ctc_decoder(encoder_output=logits) if kind == "hybrid" else logits)[:, : int(frames)]
    labels = model.tokenizer.text_to_ids("bad, cab dab") if kind == "pieces" else [*map(" abcde".index, "bad cab dab")]
    names = model.tokenizer.ids_to_tokens(labels) if kind == "pieces" else "bad cab dab"
    assert_follow_ctc(words, logits, labels, names, 0.04, blank=logits.shape[2] - 1)


@pytest.mark.parametrize("topology", list(TOPOLOGIES)[1:], ids=str)
def test_a_changed_vocabulary_aligns_as_the_same_weights_built_anew(pieces, tmp_path, topology):
    old = {"tokenizer": saved_tokenizer(tmp_path / "old", sentencepiece_model(JAPANESE, 14))}
    changed, anew = (build(models.EncDecRNNTBPEModel, own, TOPOLOGIES[topology]) for own in (old, pieces))
    changed.change_vocabulary(pieces["tokenizer"]["dir"], "bpe")
    changed.load_state_dict(anew.state_dict())
    assert align(changed, SAMPLES, TEXT) == align(anew, SAMPLES, TEXT)


def test_a_model_that_its_wrapper_has_moved(pieces):
    model = build(models.EncDecRNNTBPEModel, pieces)
    expected, weights = align(model, SAMPLES, TEXT), {**model.state_dict(), **dict(model.named_buffers())}
    wrapper = torch.nn.Sequential(model.to("meta")).to_empty(device="cpu")  # As peft's does, it goes round model.to.
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            tensor.copy_(weights[name])
    assert model.device.type == "meta" and align(wrapper, SAMPLES, TEXT) == expected


def test_aligning_in_a_process_group_waits_for_no_other_process(monkeypatch):
    model, calls = build(models.EncDecRNNTModel), []
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: calls.append("all_reduce"))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert len(align(model, SAMPLES, "bad cab")) == 2 and not calls
        model(input_signal=torch.tensor(SAMPLES)[None], input_signal_length=torch.tensor([len(SAMPLES)]))
        assert calls  # Training still does.
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("lhotse", [False, True], ids=["plain", "lhotse"])
def test_nemos_loaders_train_on_the_commands_manifest_of_stereo_in_a_language(pieces, tmp_path, lhotse):
    languages = {"ja": saved_tokenizer(tmp_path / "ja", sentencepiece_model(JAPANESE, 14)), "en": pieces["tokenizer"]}
    model = ctc_model({"tokenizer": {"type": "agg", "langs": languages}})
    model.save_to(str(tmp_path / "model.nemo"))
    soundfile.write(tmp_path / "a.wav", np.stack([SAMPLES, SAMPLES], 1), 22050)
    (tmp_path / "a.txt").write_text("The lazy dog.")
    options = ["--model", tmp_path / "model.nemo", "--language", "en", "--keep-all", "--output", tmp_path / "out"]
    main([*map(str, [tmp_path / "a.wav", *options])])

    data = {"manifest_filepath": str(tmp_path / "out/a.jsonl"), "sample_rate": 16000, "batch_size": 1, "num_workers": 0}
    model.setup_training_data(OmegaConf.create({**data, "shuffle": False, "use_lhotse": lhotse}))
    signal, length, labels, count = next(iter(model.train_dataloader()))
    entry = json.loads((tmp_path / "out/a.jsonl").read_text().splitlines()[0])
    assert signal.shape == (1, round(16000 * entry["duration"]))
    assert labels[0].tolist() == model.tokenizer.text_to_ids(entry["text"], "en")
    logits, frames, _ = model(input_signal=signal, input_signal_length=length)
    model.loss(log_probs=logits, targets=labels, input_lengths=frames, target_lengths=count).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.decoder.parameters())


def test_the_model_is_left_as_it_was(pieces):
    masks = {"_target_": "nemo.collections.asr.modules.SpectrogramAugmentation", "freq_masks": 2, "time_masks": 2}
    model = build(models.EncDecRNNTBPEModel, pieces, {"spec_augment": masks, "joint": {"masking_prob": 0.5}})
    assert_left_alone(model, lambda model: align(model, SAMPLES, TEXT))


def test_refusals():
    with pytest.raises(TypeError, match="takes no processor"):
        align(build(models.EncDecRNNTModel), SAMPLES, "bad", 16000)
    hat = {"joint": {"_target_": "nemo.collections.asr.modules.HATJoint"}}
    with pytest.raises(TypeError, match="HAT scores the blank"):
        align(build(models.EncDecRNNTModel, hat), SAMPLES, "bad")
