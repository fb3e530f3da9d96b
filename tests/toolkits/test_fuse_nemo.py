"""``fuse`` on NeMo's models. Its TDT and multi-blank kernels need a GPU, so its PyTorch forms of them stand in."""

import copy
import json
import tarfile
from pathlib import Path

import lightning.pytorch as lightning
import numpy as np
import pytest
import soundfile
import torch
from fusing import LatticeWatch, assert_same_step, assert_same_tensors, outcome
from nemo.collections.asr.losses import rnnt as nemo_losses
from nemo.collections.asr.losses.rnnt_pytorch import MultiblankRNNTLossPytorch, RNNTLossPytorch, TDTLossPytorch
from nemo.collections.asr.models import EncDecHybridRNNTCTCModel, EncDecRNNTModel
from nemo.collections.common.parts.adapter_modules import LinearAdapterConfig
from omegaconf import OmegaConf

from cupy_rnnt import compat
from cupy_rnnt.compat import nemo as drop_in
from cupy_rnnt.toolkits import fuse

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


def step(model):
    model.set_trainer(trainer())
    model.log_dict = lambda logs: None
    return model.training_step(BATCH, 0)["loss"]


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
        encoded, frames = model(input_signal=BATCH[0], input_signal_length=BATCH[1])
        predicted, _, _ = model.decoder(targets=BATCH[2], target_length=BATCH[3])
        return model.joint(encoder_outputs=encoded, decoder_outputs=predicted), frames

    def by_hand(model):
        logits, frames = logits_of(model)
        return model.loss(log_probs=logits, targets=BATCH[2], input_lengths=frames, target_lengths=BATCH[3])

    model, plain = fuse(build()), build()
    assert_same_step(model, plain, by_hand)
    with pytest.raises(AttributeError, match=r"does not make its logits.*argmax"):
        logits_of(model)[0].argmax(-1)
    assert torch.equal(logits_of(fuse(build()).eval())[0], logits_of(build().eval())[0])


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
        before, fitter = copy.deepcopy(model.state_dict()), trainer(max_epochs=3, log_every_n_steps=1)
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
