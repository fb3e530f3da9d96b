"""``fuse`` on NeMo's models. Its TDT and multi-blank kernels need a GPU, so its PyTorch forms of them stand in."""

import contextlib
import copy
import json
import tarfile
from pathlib import Path
from unittest import mock

import lightning.pytorch as lightning
import numpy as np
import peft
import pytest
import sentencepiece
import soundfile
import torch
from fusing import LatticeWatch, assert_same_step, assert_same_tensors, checkpointed, outcome
from nemo.collections.asr import models
from nemo.collections.asr.data.audio_to_eou_label_lhotse import AudioToTextEOUBatch
from nemo.collections.asr.losses import rnnt as nemo_losses
from nemo.collections.asr.losses.rnnt_pytorch import MultiblankRNNTLossPytorch, RNNTLossPytorch, TDTLossPytorch
from nemo.collections.asr.models import (
    EncDecHybridRNNTCTCModel,
    EncDecRNNTModel,
    asr_eou_models,
    multitalker_asr_models,
    rnnt_bpe_models_prompt,
)
from nemo.collections.common.callbacks import EMA
from nemo.collections.common.parts.adapter_modules import LinearAdapterConfig
from omegaconf import OmegaConf
from torch.nn.utils import parametrizations

from cupy_rnnt import compat
from cupy_rnnt.compat import nemo as drop_in
from cupy_rnnt.toolkits import fuse
from cupy_rnnt.torch import _output_layer

BLANK, DURATIONS = 6, [0, 1, 2]
BATCH = (
    torch.randn(3, 4800, generator=torch.Generator().manual_seed(0)),
    torch.tensor([4000, 2900, 4400]),
    torch.tensor([[1, 2, 0, 3], [4, 5, 0, 0], [2, 2, 1, 0]]),
    torch.tensor([4, 2, 3]),
)
both_routes = pytest.mark.parametrize("fuse_loss_wer", [False, True], ids=["separate", "fuse_loss_wer"])


@pytest.fixture(autouse=True)
def cuda_is_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)


def build(*changes, cls=EncDecRNNTModel, fuse_loss_wer=False):
    torch.manual_seed(0)
    config = OmegaConf.load(Path(__file__).with_name("nemo_model.yaml"))
    model = cls(OmegaConf.merge(config, {"joint": {"fuse_loss_wer": fuse_loss_wer}}, *changes))
    model.setup_optimization()
    return model


def tdt(**options):
    return {
        "loss": {"loss_name": "tdt", "tdt_kwargs": {"durations": DURATIONS, **options}},
        "joint": {"num_extra_outputs": len(DURATIONS)},
        "decoding": {"model_type": "tdt", "durations": DURATIONS},
    }


def with_loss(model, loss):
    model.loss._loss = loss
    return model


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lightning.Trainer(accelerator="cpu", enable_model_summary=False, **quiet, **options)


def fresh_batch():
    """NeMo dithers the samples in place."""
    return BATCH[0].clone(), *BATCH[1:]


def step(model, batch=None):
    model.set_trainer(trainer())
    model.log_dict = lambda logs: None
    return model.training_step(batch or fresh_batch(), 0)["loss"]


@both_routes
@pytest.mark.parametrize(
    "change",
    [
        *({"rnnt_reduction": name} for name in ("mean_batch", "mean", "mean_volume", "sum")),
        {"loss": {"warprnnt_numba_kwargs": {"fastemit_lambda": 0.1}}},
        {"loss": {"loss_name": "pytorch"}},
        {"joint": {"jointnet": {"activation": "tanh"}, "masking_prob": 0.4}},
        {"joint": {"jointnet": {"activation": "sigmoid"}, "log_softmax": False}},
    ],
    ids=str,
)
def test_rnnt(change, fuse_loss_wer):
    assert_same_step(fuse(build(change, fuse_loss_wer=fuse_loss_wer)), build(change, fuse_loss_wer=fuse_loss_wer), step)


def test_clamp():
    """With a sum and raw logits, NeMo's CPU clips what its GPU does."""
    change = {"rnnt_reduction": "sum", "joint": {"log_softmax": False}}
    clamp = {"loss": {"warprnnt_numba_kwargs": {"clamp": 0.05}}}
    model = fuse(build(change, clamp))
    assert_same_step(model, build(change, clamp), step)
    with pytest.raises(AssertionError):
        assert_same_step(model, build(change), step)


@pytest.mark.parametrize("log_softmax", [None, False, True])
def test_temperature(log_softmax):
    fused, plain = (build({"joint": {"log_softmax": log_softmax}}) for _ in range(2))
    fuse(fused).joint.temperature = plain.joint.temperature = 1.7
    assert_same_step(fused, plain, step)


class TokensOnly(RNNTLossPytorch):
    def forward(self, acts, labels, act_lens, label_lens):
        return super().forward(acts[..., : BLANK + 1], labels, act_lens, label_lens)


@both_routes
@pytest.mark.parametrize("cls", [EncDecRNNTModel, EncDecHybridRNNTCTCModel])
@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({"sigma": 0.05}, TDTLossPytorch(BLANK, DURATIONS, None, sigma=0.05)),
        ({"sigma": 0.05, "omega": 1.0}, TokensOnly(BLANK, None)),
        # Only NeMo's GPU has these together. The drop-in is tested against its recorded results.
        (
            {"sigma": 0.05, "omega": 0.5, "fastemit_lambda": 0.1, "clamp": 0.1},
            drop_in.TDTLossNumba(BLANK, DURATIONS, None, 0.1, 0.1, 0.05, 0.5),
        ),
    ],
    ids=["sigma", "omega", "all"],
)
def test_tdt(options, reference, cls, fuse_loss_wer):
    raw = {"joint": {"log_softmax": False}}
    fused, plain = (build(tdt(**options), raw, cls=cls, fuse_loss_wer=fuse_loss_wer) for _ in range(2))
    plain.joint.set_fused_batch_size(3)  # omega is drawn once for each call of the loss.
    assert_same_step(fuse(fused), with_loss(plain, reference), step)


def test_multi_blank():
    options = {"big_blank_durations": [2, 3], "sigma": 0.05}
    change = {
        "loss": {"loss_name": "multiblank_rnnt", "multiblank_rnnt_kwargs": options},
        "joint": {"num_extra_outputs": 2},
        "decoding": {"model_type": "multiblank", "big_blank_durations": [2, 3]},
    }
    reference = MultiblankRNNTLossPytorch(BLANK + 2, reduction=None, **options)
    assert_same_step(fuse(build(change)), with_loss(build(change), reference), step)


def test_dropout_acts_in_training_only():
    change = {"joint": {"jointnet": {"dropout": 0.5}}}
    model, plain = fuse(build(change)), build(change)
    dropped = outcome(model, step)
    model.joint.eval(), plain.joint.eval()
    assert_same_step(model, plain, step)
    assert not dropped.made_lattice and abs(dropped.loss - outcome(model, step).loss) > 1e-3


def hat(fuse_loss_wer):
    return build({"joint": {"_target_": "nemo.collections.asr.modules.HATJoint"}}, fuse_loss_wer=fuse_loss_wer)


def sampled(fuse_loss_wer):
    """It renumbers one label as the blank, a case in which only NeMo's PyTorch loss has the true gradient."""
    joint = {"_target_": "nemo.collections.asr.modules.SampledRNNTJoint", "n_samples": 4}
    return build({"joint": joint, "loss": {"loss_name": "pytorch"}}, fuse_loss_wer=fuse_loss_wer)


def adapted(fuse_loss_wer):
    model = build(fuse_loss_wer=fuse_loss_wer)
    model.joint.add_adapter("accent", LinearAdapterConfig(in_features=13, dim=4))
    return model


@pytest.mark.parametrize(
    ("make", "why", "fuse_loss_wer"),
    [
        (hat, "HAT", False),
        (hat, "HAT", True),
        (adapted, "adapter", False),
        (adapted, "adapter", True),
        (sampled, "samples", True),
    ],
)
def test_other_joiners_get_stored_logits_and_one_warning(make, why, fuse_loss_wer):
    with pytest.warns(UserWarning, match=f"cannot be fused.*{why}") as caught:
        model = fuse(make(fuse_loss_wer))
        for _ in range(2):
            assert_same_step(model, make(fuse_loss_wer), step, stored=True)
    assert sum("cannot be fused" in str(warning.message) for warning in caught) == 1
    assert type(model.loss._loss) is drop_in.RNNTLossNumba


def test_an_adapter_that_is_turned_off_is_no_obstacle():
    fused, plain = adapted(False), adapted(False)
    for model in (fused, plain):
        model.joint.set_enabled_adapters(enabled=False)
    assert_same_step(fuse(fused), plain, step)


@both_routes
def test_copying_fusing_twice_and_changing_the_vocabulary(fuse_loss_wer):
    original = fuse(fuse(build(fuse_loss_wer=fuse_loss_wer)))
    model, plain = copy.deepcopy(original), build(fuse_loss_wer=fuse_loss_wer)
    assert_same_step(model, plain, step)
    assert all(parameter.grad is None for parameter in original.parameters())
    for each in (model, plain):
        torch.manual_seed(0)
        each.change_vocabulary(list(" abcdefgh"))
    assert_same_step(model, plain, step)


def test_a_hand_written_loop():
    def logits_of(model):
        encoded, frames = model(input_signal=BATCH[0].clone(), input_signal_length=BATCH[1])
        predicted, _, _ = model.decoder(targets=BATCH[2], target_length=BATCH[3])
        return model.joint(encoder_outputs=encoded, decoder_outputs=predicted), frames

    def by_hand(model):
        logits, frames = logits_of(model)
        return model.loss(log_probs=logits, targets=BATCH[2], input_lengths=frames, target_lengths=BATCH[3])

    model, plain = fuse(build()), build()
    assert_same_step(model, plain, by_hand)
    assert torch.equal(logits_of(fuse(build()).eval())[0], logits_of(build().eval())[0])

    def with_entropy(model):
        logits, frames = logits_of(model)
        loss = model.loss(log_probs=logits, targets=BATCH[2], input_lengths=frames, target_lengths=BATCH[3])
        return loss - (logits.exp() * logits).mean()

    assert_same_step(model, plain, with_entropy, stored=True)  # The loss itself is fused, so there is no warning.


@both_routes
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
@pytest.mark.parametrize("place", ["joint", "joint.joint_net", "joint.joint_net.1"])
def test_a_checkpoint(place, reentrant, fuse_loss_wer):
    change = {"joint": {"jointnet": {"activation": "tanh"}}}  # Its ReLU works in place, which no checkpoint allows.
    fused, plain = (checkpointed(build(change, fuse_loss_wer=fuse_loss_wer), place, reentrant) for _ in range(2))
    stored = place == "joint.joint_net" or (reentrant and (place, fuse_loss_wer) != ("joint", True))
    with pytest.warns(UserWarning, match="cannot be fused") if stored else contextlib.nullcontext():
        assert_same_step(fuse(fused), plain, step, stored=stored)


def test_a_reentrant_checkpoint_round_the_joint_drops_the_same_units_again():
    change = {"joint": {"jointnet": {"dropout": 0.5}}}
    stored = fuse(build(change))
    stored.joint.register_forward_hook(lambda *given: given[-1].log_softmax(-1))
    with pytest.warns(UserWarning, match="cannot be fused"):
        actual, expected = outcome(fuse(checkpointed(build(change), "joint", True)), step), outcome(stored, step)
    torch.testing.assert_close(actual.loss, expected.loss)
    assert_same_tensors(
        {name.replace("_checkpoint_wrapped_module.", ""): g for name, g in actual.gradients.items()}, expected.gradients
    )


def with_head(change, **options):
    model = build({"joint": {"fused_batch_size": 1}, "rnnt_reduction": "mean_volume"}, fuse_loss_wer=True, **options)
    model.joint.joint_net[1] = change(model.joint.joint_net[1])
    return model


def gated_in_turn(head):
    head.gates, turns = torch.nn.Parameter(torch.ones(3)), iter(range(3))
    head.register_forward_hook(lambda head, _, logits: logits * head.gates[next(turns)])
    return head


def warming_up(head):
    head.register_buffer("calls", torch.zeros(()))
    head.register_forward_hook(lambda head, _, logits: logits * head.calls.add_(1).clone())
    return head


def with_lora(head):
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, torch.nn.Sequential(head))


class CountingCalls(torch.nn.Sequential):
    calls = 0

    def forward(self, hidden):
        self.calls += 1
        return super().forward(hidden) * self.calls


@pytest.mark.parametrize(
    ("change", "calls"),
    [
        (lambda head: head, 1),
        (parametrizations.weight_norm, 1),
        (with_lora, 1),
        (parametrizations.spectral_norm, 3),
        (warming_up, 3),
        (gated_in_turn, 3),
        (CountingCalls, 3),
    ],
)
def test_a_batch_is_one_fused_call_unless_its_layer_may_change(change, calls):
    fused, plain = fuse(with_head(change)), with_head(change)
    with mock.patch.object(_output_layer, "joint_rnnt_loss", wraps=_output_layer.joint_rnnt_loss) as loss:
        assert_same_step(fused, plain, step)
    assert loss.call_count == calls
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())


def test_kept_logits_of_each_sub_batch_have_the_mask_of_its_loss():
    model, kept = fuse(build({"joint": {"fused_batch_size": 1, "jointnet": {"dropout": 0.5}}}, fuse_loss_wer=True)), []
    model.joint.joint_net[-1].register_forward_hook(lambda *given: kept.append(given[-1]))
    actual = outcome(model, step)
    parts = (logits for logits in kept if logits.dim() == 4 and min(logits.shape[1:3]) > 1)
    losses = []
    for logits, labels, count in zip(parts, *BATCH[2:], strict=True):
        lengths = {"input_lengths": torch.tensor([logits.shape[1]]), "target_lengths": count[None]}
        losses.append(build().loss(log_probs=logits.log_softmax(-1), targets=labels[None, :count], **lengths))
    assert not actual.made_lattice and actual.loss.item() == pytest.approx(sum(losses).item() / 3, rel=1e-5)


def test_stored_logits_keep_nemos_sub_batches():
    def normalised(head):
        """It mixes the utterances of one call."""
        return torch.nn.Sequential(torch.nn.Softmax(0), head)

    with pytest.warns(UserWarning, match="cannot be fused.*softmax"):
        assert_same_step(fuse(with_head(normalised)), with_head(normalised), step, stored=True)


def test_a_wrapper_that_is_put_on_the_joint_after_fuse_sees_every_sub_batch():
    fused, plain = fuse(with_head(lambda head: head)), with_head(lambda head: head)
    for model in (fused, plain):
        model.joint.joint = lambda f, g, joint=model.joint.joint: joint(2 * f, g)
    assert_same_step(fused, plain, step)


def test_a_replica():
    """As DataParallel makes them, with no GPU to copy the parameters to."""

    def replica_of(module):
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: replica_of(child) if child else child for name, child in module._modules.items()}
        vars(replica).update({name: None if p is None else p.view_as(p) for name, p in module._parameters.items()})
        return replica

    def by_replica(model):
        generator = torch.Generator().manual_seed(0)
        encoded, predicted = torch.randn(3, 16, 6, generator=generator), torch.randn(3, 8, 5, generator=generator)
        logits = replica_of(model.joint)(encoder_outputs=encoded, decoder_outputs=predicted)
        return model.loss(
            log_probs=logits, targets=BATCH[2], input_lengths=torch.tensor([6, 4, 5]), target_lengths=BATCH[3]
        )

    assert_same_step(fuse(build()), build(), by_replica)


def test_bf16_true(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # oneDNN has no bfloat16 LSTM for AVX2.

    def halved(model):
        for part in (model.decoder, model.joint):
            part.bfloat16()
        model.encoder.register_forward_hook(lambda *given: (given[-1][0].bfloat16(), given[-1][1]))
        return model

    assert_same_step(fuse(halved(build())), halved(build()), step, tolerance=0.1)


def write_tokenizer(folder, size):
    texts, options = ["ab c de", "a a b ced", "dab bed cab"] * 9, {"bos_id": -1, "eos_id": -1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_prefix=folder / "tokenizer",
        vocab_size=size,
        model_type="bpe",
        user_defined_symbols=["<EOU>", "<EOB>"],
        **options,
    )
    (folder / "vocab.txt").write_text("")
    return str(folder)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return [write_tokenizer(tmp_path_factory.mktemp("tokenizer"), size) for size in (10, 14)]


def build_bpe(cls, tokenizer, *changes, **options):
    config = {
        "tokenizer": {"dir": tokenizer, "type": "bpe"},
        "aux_ctc": {"decoder": {"num_classes": -1}},
        "model_defaults": {"initialize_prompt_feature": True, "num_prompts": 3, "prompt_dictionary": {"en": 0}},
        "preprocessor": {"window_stride": 0.01},
        "encoder": {"subsampling_factor": 4},
        "spk_kernel_type": "ff",
        "spk_kernel_layers": [0],
    }
    return build(config, *changes, cls=lambda config: cls(config, None), **options)


def eou_batch():
    samples, lengths, labels, counts = fresh_batch()
    return AudioToTextEOUBatch(
        audio_signal=samples, audio_lengths=lengths, text_tokens=labels, text_token_lengths=counts
    )


# EncDecRNNTModel and its hybrid stand in the tests above.
BPE_MODELS = {
    models.EncDecRNNTBPEModel: fresh_batch,
    models.EncDecHybridRNNTCTCBPEModel: fresh_batch,
    rnnt_bpe_models_prompt.EncDecRNNTBPEModelWithPrompt: lambda: (*fresh_batch(), torch.tensor([0, 2, 1])),
    models.EncDecHybridRNNTCTCBPEModelWithPrompt: lambda: (*fresh_batch(), torch.tensor([0, 2, 1])),
    multitalker_asr_models.EncDecMultiTalkerRNNTBPEModel: lambda: (*fresh_batch(), *torch.rand(2, 3, 8)),
    asr_eou_models.EncDecRNNTBPEEOUModel: eou_batch,
    asr_eou_models.EncDecHybridRNNTCTCBPEEOUModel: eou_batch,
}


@both_routes
@pytest.mark.parametrize("cls", BPE_MODELS, ids=lambda cls: cls.__name__)
def test_every_other_model(cls, fuse_loss_wer, tokenizers):
    fused, plain = (build_bpe(cls, tokenizers[0], fuse_loss_wer=fuse_loss_wer) for _ in range(2))
    assert_same_step(fuse(fused), plain, lambda model: step(model, BPE_MODELS[cls]()))


@pytest.mark.parametrize(
    ("fuse_first", "fuse_loss_wer"), [(True, True), (False, False)], ids=["fuse first", "fuse last"]
)
@pytest.mark.parametrize("cls", [EncDecRNNTModel, models.EncDecRNNTBPEModel, models.EncDecHybridRNNTCTCBPEModel])
def test_a_new_vocabulary_keeps_the_configured_loss(cls, fuse_first, fuse_loss_wer, tokenizers):
    changes, options = (tdt(sigma=0.05), {"rnnt_reduction": "mean_volume"}), {"fuse_loss_wer": fuse_loss_wer}
    if cls is EncDecRNNTModel:
        vocabulary = [list(" abcdefghijklm")]
        model, new = build(*changes, **options), build(*changes, {"labels": vocabulary[0]}, **options)
    else:
        vocabulary = tokenizers[1], "bpe"
        model, new = (build_bpe(cls, tokenizer, *changes, **options) for tokenizer in tokenizers)
    with pytest.warns(UserWarning, match="dropped the configured loss.*'tdt', with blank 14, reduction 'mean_volume'"):
        (fuse(model) if fuse_first else model).change_vocabulary(*vocabulary)
        fuse(model)
    new.load_state_dict(model.state_dict())
    assert_same_step(model, with_loss(new, TDTLossPytorch(14, DURATIONS, None, sigma=0.05)), step)


def test_a_vocabulary_that_was_changed_first_keeps_the_reduction_of_nemos_pytorch_loss():
    model = build({"loss": {"loss_name": "pytorch"}, "rnnt_reduction": "sum"})
    model.change_vocabulary(list(" abcdefghijklm"))
    with pytest.warns(UserWarning, match="dropped the configured loss.*'pytorch'"):
        assert fuse(model).loss.reduction == "sum"


@pytest.mark.parametrize("cls", [EncDecRNNTModel, models.EncDecRNNTBPEModel])
def test_a_vocabulary_that_was_changed_first_keeps_fastemit_and_the_reduction(cls, tokenizers):
    change = {"loss": {"warprnnt_numba_kwargs": {"fastemit_lambda": 0.1}}, "rnnt_reduction": "sum"}
    if cls is EncDecRNNTModel:
        vocabulary = [list(" abcdefghijklm")]
        model, new = build(change), build(change, {"labels": vocabulary[0]})
    else:
        vocabulary = tokenizers[1], "bpe"
        model, new = (build_bpe(cls, tokenizer, change) for tokenizer in tokenizers)
    model.change_vocabulary(*vocabulary)
    with pytest.warns(UserWarning, match="dropped the configured loss.*reduction 'sum'.*fastemit_lambda"):
        fuse(model)
    new.load_state_dict(model.state_dict())
    assert_same_step(model, new, step)


def test_a_loss_that_the_user_has_set_is_kept():
    model = build({"rnnt_reduction": "sum"})
    model.loss = nemo_losses.RNNTLoss(BLANK, loss_kwargs={"fastemit_lambda": 0.3})
    assert (fuse(model).loss.reduction, model.loss._loss.fastemit_lambda) == ("mean_batch", 0.3)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("speech"), []
    for number, text in enumerate(["ab c", "de", "a a b", "ced"]):
        path, samples = folder / f"{number}.wav", 4000 + 500 * number
        soundfile.write(path, np.random.default_rng(number).normal(0, 0.1, samples), 16000)
        lines.append(json.dumps({"audio_filepath": str(path), "text": text, "duration": samples / 16000}))
    (folder / "speech.json").write_text("\n".join(lines))
    return folder / "speech.json"


@pytest.mark.parametrize(
    ("topology", "cls", "fuse_loss_wer"),
    [
        ("rnnt", EncDecRNNTModel, False),
        ("rnnt", EncDecHybridRNNTCTCModel, True),
        ("tdt", EncDecRNNTModel, True),
        ("tdt", EncDecHybridRNNTCTCModel, False),
    ],
)
def test_fit_validate_and_transcribe(manifest, topology, cls, fuse_loss_wer):
    data = {"manifest_filepath": str(manifest), "sample_rate": 16000, "batch_size": 4, "shuffle": False}
    changes = {"train_ds": data, "validation_ds": data}, tdt(sigma=0.05) if topology == "tdt" else {}

    def run(model):
        before, fitter = (
            copy.deepcopy(model.state_dict()),
            trainer(max_epochs=3, log_every_n_steps=1, callbacks=[EMA(0.5)]),
        )
        model.set_trainer(fitter)
        with LatticeWatch() as watch:
            fitter.fit(model)
        moves = {name: tensor.detach() - before[name] for name, tensor in model.named_parameters()}
        texts = [result.text for result in model.transcribe(str(manifest), verbose=False)]
        return {name: float(value) for name, value in fitter.callback_metrics.items()}, moves, texts, watch.seen

    fused, plain = (build(*changes, cls=cls, fuse_loss_wer=fuse_loss_wer) for _ in range(2))
    if topology == "tdt":
        with_loss(plain, TDTLossPytorch(BLANK, DURATIONS, None, sigma=0.05))
    torch.manual_seed(1)
    metrics, moves, texts, made_lattice = run(fuse(fused))
    torch.manual_seed(1)
    expected = run(plain)
    assert {"train_loss", "training_batch_wer", "val_loss", "val_wer"} <= metrics.keys()
    assert metrics == pytest.approx(expected[0], rel=1e-5)
    assert_same_tensors(moves, expected[1], 1e-3)  # Each is a difference of two float32 weights.
    assert (texts, made_lattice, expected[3]) == (expected[2], False, True)


def test_checkpoints_know_nothing_of_this_library(tmp_path):
    model = fuse(build(fuse_loss_wer=True))
    assert list(model.state_dict()) == list(build(fuse_loss_wer=True).state_dict())
    model.save_to(tmp_path / "model.nemo")
    with tarfile.open(tmp_path / "model.nemo") as archive:
        assert not any(b"cupy_rnnt" in archive.extractfile(member).read() for member in archive if member.isfile())
    restored = EncDecRNNTModel.restore_from(tmp_path / "model.nemo")
    restored.setup_optimization()
    assert type(restored) is EncDecRNNTModel
    assert_same_step(model, restored, step)

    fitter = trainer()
    fitter.strategy.connect(model)
    fitter.save_checkpoint(tmp_path / "model.ckpt")
    assert b"cupy_rnnt" not in (tmp_path / "model.ckpt").read_bytes()


def test_export(tmp_path):
    for name, model in (("fused", fuse(build())), ("plain", build())):
        (tmp_path / name).mkdir()
        model.export(str(tmp_path / name / "model.onnx"))
    sizes = [(tmp_path / name / "decoder_joint-model.onnx").stat().st_size for name in ("fused", "plain")]
    assert sizes[0] == sizes[1]


def test_what_cannot_work_is_an_error():
    with pytest.raises(TypeError, match=r"loss is a .*TokensOnly"):
        fuse(with_loss(build(), TokensOnly(BLANK, None)))
    model = build()
    del model.loss._loss
    with pytest.raises(RuntimeError, match="no attribute '_loss'"):
        fuse(model)


def test_install_gives_new_models_the_drop_ins(monkeypatch):
    plain = build()
    for name in ("RNNTLossNumba", "TDTLossNumba", "MultiblankRNNTLossNumba"):
        monkeypatch.setattr(nemo_losses, name, getattr(nemo_losses, name))  # To be put back afterwards.
    compat.install("nemo")
    model = build()
    assert type(model.loss._loss) is drop_in.RNNTLossNumba
    assert_same_step(model, plain, step, stored=True)
    reference = with_loss(build(tdt()), TDTLossPytorch(BLANK, DURATIONS, None))
    assert_same_step(build(tdt()), reference, step, stored=True)
