"""``fuse`` on ESPnet's two transducers. Their warp-transducer must be compiled, so torchaudio's loss stands in."""

import contextlib
import copy
import importlib
import re
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torchaudio
import yaml
from espnet2.asr.ctc import CTC
from espnet2.asr.decoder.transducer_decoder import TransducerDecoder
from espnet2.asr.encoder.rnn_encoder import RNNEncoder
from espnet2.asr.espnet_model import ESPnetASRModel
from espnet2.asr_transducer.decoder.rnn_decoder import RNNDecoder
from espnet2.asr_transducer.encoder.encoder import Encoder
from espnet2.asr_transducer.espnet_transducer_model import ESPnetASRTransducerModel
from espnet2.asr_transducer.joint_network import JointNetwork
from fusing import JOINT_WIDTH, LatticeWatch, assert_same_step, assert_same_tensors, checkpointed, outcome

from cupy_rnnt import MultiBlank, compat
from cupy_rnnt.toolkits import fuse
from support import ROOT
from support.reference import by_recursion

TOKENS = ["<blank>", "<unk>", "<space>", "a", "b", "c", "<sos/eos>"]
BODY = [{"block_type": "conformer", "hidden_size": 8, "linear_size": 8, "conv_mod_kernel_size": 3, "heads": 2}]
UNUSED = {"frontend": None, "specaug": None, "normalize": None}


@pytest.fixture(autouse=True)
def installed():
    compat.install("warprnnt_pytorch")
    yield
    sys.modules.pop("warprnnt_pytorch", None)


def transducer(joint=None, **options):
    torch.manual_seed(0)
    return ESPnetASRTransducerModel(
        len(TOKENS),
        TOKENS,
        **UNUSED,
        encoder=Encoder(12, BODY, input_conf={"conv_size": 4}),
        decoder=RNNDecoder(len(TOKENS), embed_size=4, hidden_size=6),
        joint_network=JointNetwork(len(TOKENS), 8, 6, JOINT_WIDTH, **(joint or {})),
        **options,
    )


def asr(joint=None, tokens=TOKENS, **options):
    torch.manual_seed(0)
    return ESPnetASRModel(
        len(tokens),
        tokens,
        **UNUSED,
        preencoder=None,
        encoder=RNNEncoder(12, num_layers=2, hidden_size=8, output_size=8),
        postencoder=None,
        decoder=TransducerDecoder(len(tokens), hidden_size=6),
        ctc=CTC(len(tokens), 8),
        joint_network=JointNetwork(len(tokens), 8, 6, JOINT_WIDTH, **(joint or {})),
        **options,
    )


class Reference(torch.nn.Module):
    def __init__(self, loss=None):
        super().__init__()
        self.loss = loss or (lambda *batch: torchaudio.functional.rnnt_loss(*batch, blank=0))

    def forward(self, *batch):
        return self.loss(*batch)


def with_reference(model, loss=None):
    model.criterion_transducer = Reference(loss)
    return model


def call(model):
    speech = torch.randn(3, 44, 12, generator=torch.Generator().manual_seed(0))
    text = torch.tensor([[3, 4, 5, 3], [5, 3, -1, -1], [4, 4, 3, -1]])
    return model(speech, torch.tensor([44, 36, 28]), text, torch.tensor([4, 2, 3]))


def step(model):
    return call(model)[0]


both_models = pytest.mark.parametrize("build", [transducer, asr])


@both_models
@pytest.mark.parametrize("activation", ["tanh", "relu", "identity", "leaky_relu", "swish", "mish", "selu", "hardtanh"])
def test_the_step_is_the_same(build, activation):
    joint = {"joint_activation_type": activation}
    assert_same_step(copy.deepcopy(fuse(fuse(build(joint)))), with_reference(build(joint)), step)


@both_models
def test_install_alone_runs_the_unmodified_model(build):
    assert_same_step(build(), with_reference(build()), step, stored=True)


@both_models
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
@pytest.mark.parametrize("place", ["joint_network", "joint_network.lin_out"])
def test_a_checkpoint(build, place, reentrant):
    fused, plain = (checkpointed(build(), place, reentrant) for _ in range(2))
    with pytest.warns(UserWarning, match="reentrant checkpoint") if reentrant else contextlib.nullcontext():
        assert_same_step(fuse(fused), with_reference(plain), step, stored=reentrant)


def test_auxiliary_losses_with_no_warp_transducer():
    del sys.modules["warprnnt_pytorch"]
    options = {"transducer_weight": 0.7, "auxiliary_ctc_weight": 0.3, "auxiliary_lm_loss_weight": 0.2}
    assert_same_step(fuse(transducer(**options)), with_reference(transducer(**options)), step)


def test_fastemit_changes_the_gradient_only():
    model = fuse(transducer(fastemit_lambda=0.2))
    assert_same_step(model, transducer(fastemit_lambda=0.2), step)
    hurried, plain = outcome(model, step), outcome(with_reference(transducer()), step)
    assert hurried.loss.item() == pytest.approx(plain.loss.item())
    name = "joint_network.lin_out.bias"
    assert (hurried.gradients[name] - plain.gradients[name]).abs().max() > 0.01


def test_multi_blank():
    """ESPnet's own multi-blank loss needs a GPU."""
    options = {
        "tokens": ["<blank3>", "<blank2>", *TOKENS],
        "transducer_multi_blank_durations": [2, 3],
        "ctc_weight": 0.0,
    }

    def loss(*batch):
        return by_recursion(*batch, blank=2, topology=MultiBlank([2, 3], sigma=0.05)).mean().float()

    assert_same_step(fuse(asr(**options)), with_reference(asr(**options), loss), step)


@both_models
@pytest.mark.parametrize(
    "joint",
    [
        {"joint_activation_type": "ftswish"},
        {"joint_activation_type": "smish"},
        {"joint_activation_type": "swish", "swish_beta": 1.5},
        {"joint_activation_type": "leaky_relu", "leakyrelu_neg_slope": 0.02},
        {"joint_activation_type": "hardtanh", "hardtanh_max_val": 2.0},
    ],
    ids=str,
)
def test_other_activations_get_stored_logits_and_one_warning(build, joint):
    with pytest.warns(UserWarning, match="cannot be fused.*does not have its activation") as caught:
        assert_same_step(fuse(build(joint)), with_reference(build(joint)), step, stored=True)
    assert sum("cannot be fused" in str(warning.message) for warning in caught) == 1


@both_models
def test_validation_and_checkpoints_are_unchanged(build):
    fused, plain = (
        fuse(build(report_cer=True, report_wer=True)),
        with_reference(build(report_cer=True, report_wer=True)),
    )
    with torch.no_grad():
        ours, theirs = ({k: v.item() for k, v in call(m.eval())[1].items() if v is not None} for m in (fused, plain))
    assert {"loss_transducer", "cer_transducer", "wer_transducer"} <= ours.keys()
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert list(fused.state_dict()) == list(plain.state_dict())


TASKS = {
    "asr_transducer.ASRTransducerTask": {
        "encoder_conf": {"input_conf": {"conv_size": 4}, "body_conf": BODY},
        "decoder_conf": {"embed_size": 4, "hidden_size": 6},
        "joint_network_conf": {"joint_space_size": JOINT_WIDTH},
    },
    "asr.ASRTask": {
        "encoder_conf": {"num_layers": 2, "hidden_size": 8, "output_size": 8},
        "decoder": "transducer",
        "decoder_conf": {"hidden_size": 6},
        "joint_net_conf": {"joint_space_size": JOINT_WIDTH},
    },
}


@pytest.mark.parametrize("task", TASKS)
def test_the_docs_script_trains_as_espnets_does(task, tmp_path, monkeypatch):
    for name in ("g2p_en", "jaconv", "jamo", "tacotron_cleaner", "tacotron_cleaner.cleaners"):
        monkeypatch.setitem(sys.modules, name, mock.Mock())  # The tasks import these for speech synthesis.
    monkeypatch.chdir(tmp_path)
    for number in range(3):
        np.save(f"{number}.npy", np.random.default_rng(number).normal(size=(40, 12)).astype("f4"))
    files = {"features": "0 0.npy\n1 1.npy\n2 2.npy\n", "text": "0 ab c\n1 ca\n2 bba\n", "shape": "0 40\n1 40\n2 40\n"}
    data = [["features", "speech", "npy"], ["text", "text", "text"]]
    config = {"token_list": TOKENS, "token_type": "char", "input_size": 12, "normalize": None, "num_workers": 0}
    config |= {"max_epoch": 2, "optim": "sgd", "use_tensorboard": False, "use_matplotlib": False, **TASKS[task]}
    for part in ("train", "valid"):
        config |= {f"{part}_data_path_and_name_and_type": data, f"{part}_shape_file": ["shape"]}
    for name, text in {**files, "config.yaml": yaml.dump({**config, "batch_type": "sorted"})}.items():
        (tmp_path / name).write_text(text)

    module, _, name = task.partition(".")
    page = (ROOT / "docs" / "toolkits.md").read_text(encoding="utf-8")
    script = re.search("## ESPnet.*?```py(.*?)```", page, re.DOTALL)[1]
    script = script.replace("asr_transducer import", f"{module} import").replace("ASRTransducerTask", name)
    monkeypatch.setattr(sys, "argv", ["train", "--config", "config.yaml", "--output_dir", "fused"])
    with LatticeWatch() as watch:
        exec(script, {"__name__": "__main__"})
    monkeypatch.setattr(sys, "argv", ["train", "--config", "config.yaml", "--output_dir", "plain"])
    getattr(importlib.import_module(f"espnet2.tasks.{module}"), name).main()

    assert not watch.seen
    assert_same_tensors(*(torch.load(f"{folder}/2epoch.pth") for folder in ("fused", "plain")))
    assert not any(b"cupy_rnnt" in path.read_bytes() for path in (tmp_path / "fused").glob("*.*"))


def test_what_cannot_work_is_an_error():
    with pytest.raises(TypeError, match="use_k2_pruned_loss"):
        fuse(transducer(use_k2_pruned_loss=True))
    with pytest.raises(TypeError, match=r"loss is a .*Reference"):
        fuse(with_reference(asr()))
    model = asr()
    model.use_transducer_decoder = False
    with pytest.raises(TypeError, match="no joint network"):
        fuse(model)
