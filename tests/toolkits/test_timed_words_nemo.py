"""``align`` on NeMo's models."""

from pathlib import Path

import pytest
import torch
from nemo.collections.asr import models
from nemo.collections.asr.models.rnnt_bpe_models_prompt import EncDecRNNTBPEModelWithPrompt
from omegaconf import OmegaConf
from parakeets import with_lora
from timing import PLAIN, SAMPLES, TEXT, assert_follow_the_logits, assert_left_alone
from vocabularies import JAPANESE, sentencepiece_model

from cupy_rnnt import TDT, MultiBlank
from cupy_rnnt.toolkits import align, fuse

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


def test_a_prompt_for_each_language(pieces):
    prompts = {"initialize_prompt_feature": True, "num_prompts": 4, "prompt_dictionary": {"auto": 0, "de": 2}}
    model = build(EncDecRNNTBPEModelWithPrompt, pieces, {"model_defaults": prompts})
    labels = model.tokenizer.text_to_ids(PLAIN)
    for language, prompt in ((None, 0), ("de", 2)):
        words = align(model, SAMPLES, TEXT, language=language)
        assert_as_its_logits(words, model, labels, prompt_indices=torch.tensor([prompt]))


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
