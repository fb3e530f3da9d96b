"""``fuse`` on transformers' transducers, bare and under peft."""

import concurrent.futures
import contextlib
import copy
import functools
import inspect
import json
import pickle
import subprocess
import sys
import threading

import numpy as np
import peft
import pytest
import torch
import torchaudio
from accelerate.hooks import ModelHook, add_hook_to_module
from fusing import JOINT_WIDTH, LatticeWatch, assert_same_step, assert_same_tensors, checkpointed, outcome
from parakeets import BLANK, PAD, batch, parakeet, with_lora
from torch import nn
from transformers.models.parakeet.modeling_parakeet import ParakeetRNNTJointNetwork

from cupy_rnnt.toolkits import fuse
from support.device import DEVICE

both_kinds = pytest.mark.parametrize("kind", ["RNNT", "TDT"])


def step(kind, **options):
    return lambda model: model(**batch(kind), **options).loss


@pytest.mark.on_device
@both_kinds
@pytest.mark.parametrize("reduction", [None, "mean_volume", "mean_batch", "mean", "sum", "none"])
def test_the_step_is_the_same(kind, reduction):
    options = {"reduction": reduction, "sigma": 0.05} if reduction else {}
    model = parakeet(kind)
    assert fuse(model) is model
    assert_same_step(model, parakeet(kind), step(kind, **options))


@pytest.mark.parametrize(
    "activation", ["tanh", "sigmoid", "linear", "gelu", "gelu_new", "gelu_fast", "silu", "mish", "leaky_relu"]
)
def test_activations(activation):
    model = parakeet("TDT", hidden_act=activation)
    assert_same_step(fuse(copy.deepcopy(model)), model, step("TDT"))


@pytest.mark.on_device
@both_kinds
@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True}, {"target_modules": ["q_proj"], "modules_to_save": ["joint"]}],
    ids=["lora", "dora", "whole joint"],
)
def test_peft_in_either_order(kind, fuse_first, options):
    model = with_lora(fuse(parakeet(kind)), **options) if fuse_first else fuse(with_lora(parakeet(kind), **options))
    assert_same_step(model, with_lora(parakeet(kind), **options), step(kind))
    assert any("head" in name and p.grad.any() for name, p in model.named_parameters() if p.grad is not None)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices={"head": [3, 4]}),
        peft.IA3Config(target_modules=["head"], feedforward_modules=["head"], init_ia3_weights=False),
        peft.LoHaConfig(target_modules=["head"], r=2, init_weights=False),
        peft.LoKrConfig(target_modules=["head"], r=2, init_weights=False),
        peft.VeraConfig(target_modules=["head"], r=2, init_weights=False),
    ],
    ids=["trainable tokens", "ia3", "loha", "lokr", "vera"],
)
def test_pefts_other_adapters(config):
    fused, plain = (peft.get_peft_model(parakeet("TDT"), copy.deepcopy(config)) for _ in range(2))
    assert_same_step(fuse(fused), plain, step("TDT"))


def with_quantised_head(bits, **options):
    """It has QLoRA's adapter, and a width that the kernels take."""
    import bitsandbytes  # Only here, so that a GPU machine can run the tests marked on_device without it.

    model = parakeet("RNNT")
    quantised = bitsandbytes.nn.Linear4bit if bits == 4 else bitsandbytes.nn.Linear8bitLt
    head = quantised(64, BLANK + 1, **options).to("cpu")
    model.joint.head = torch.nn.Sequential(torch.nn.Linear(JOINT_WIDTH, 64), head)
    setattr(model, f"is_loaded_in_{bits}bit", True)
    return with_lora(model, target_modules=["head.1", "encoder_projector"], bias="all")


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 4, "quant_type": "nf4"},
        {"bits": 4, "compress_statistics": False},
        {"bits": 8, "has_fp16_weights": False},
    ],
    ids=str,
)
def test_a_bitsandbytes_head(options):
    fused, plain = fuse(with_quantised_head(**options)), with_quantised_head(**options)
    for model in (fused, plain):
        model.get_submodule("joint.head.1").base_layer.bias.requires_grad_(False)  # It sums that gradient wrongly.
    assert_same_step(fused, plain, step("RNNT"))


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_lora_dropout_on_the_head_is_fused_with_the_same_distribution(options):
    model = with_lora(parakeet("RNNT"), lora_dropout=0.3, target_modules=["head"], **options)
    model.encoder.eval()
    inputs = {name: tensor[:1] for name, tensor in batch("RNNT").items()}
    encoded = model.get_audio_features(inputs["input_features"], inputs["attention_mask"])
    copies = 2000
    inputs = {name: inputs[name].repeat(copies, 1) for name in ("decoder_input_ids", "labels")}
    encoded = type(encoded)(**{name: tensor.expand(copies, *tensor.shape[1:]) for name, tensor in encoded.items()})
    results = []
    for each in (fuse(copy.deepcopy(model)), model):
        with LatticeWatch() as watch:
            losses = each(**inputs, encoder_outputs=encoded, reduction="none").loss
        trained = [parameter for parameter in each.parameters() if parameter.requires_grad]
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(losses.mean(), trained)])
        results.append((losses.detach(), gradient, watch.seen))
    (ours, our_gradient, seen), (theirs, their_gradient, _) = results
    assert not seen and abs(ours.mean() - theirs.mean()) < 4 * theirs.std() * (2 / copies) ** 0.5
    assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.1)
    assert (our_gradient - their_gradient).norm() < 0.05 * their_gradient.norm()


@pytest.mark.parametrize("kind", ["Streaming", "Prompted"])
@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["bare", "lora"])
def test_nemotron_trains_with_parakeets_loss(kind, wrap):
    inputs = batch(kind)
    inputs["labels"][0, 1] = inputs["decoder_input_ids"][0, 2] = PAD  # Inside a transcript, it is a label.
    counts = torch.tensor([4, 2, 3, 1], dtype=torch.int32)

    def by_torchaudio(model):
        logits = model(**{**inputs, "labels": None}).logits
        frames = model.encoder._get_subsampling_output_length(inputs["attention_mask"].sum(-1))
        logits = logits[:, : frames.max()].contiguous()
        return torchaudio.functional.rnnt_loss(logits, inputs["labels"].int(), frames, counts, BLANK, reduction="none")

    model = fuse(wrap(parakeet(kind)))
    expected = outcome(wrap(parakeet(kind)), lambda model: by_torchaudio(model).sum() / counts.sum())
    for each in (model, pickle.loads(pickle.dumps(model))):
        actual = outcome(each, lambda model: model(**inputs).loss)
        assert actual.loss.item() == pytest.approx(expected.loss.item(), rel=1e-5) and not actual.made_lattice
        assert_same_tensors(actual.gradients, expected.gradients)
    torch.testing.assert_close(model.eval()(**inputs, reduction="none").loss, by_torchaudio(model))
    assert model(**{**inputs, "attention_mask": None}).loss.isfinite()
    model = wrap(parakeet(kind)).eval()
    model.get_submodule("base_model.model" if wrap is with_lora else "").loss_function = functools.partial(
        model.loss_function, reduction="sum"
    )
    torch.testing.assert_close(fuse(model)(**inputs).loss, by_torchaudio(model).sum())


@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["bare", "lora"])
@pytest.mark.parametrize("place", ["joint", "joint.head"])
def test_a_checkpoint_round_the_joiner_or_its_head(place, wrap, reentrant):
    model = checkpointed(wrap(parakeet("TDT")), place, reentrant)
    with (
        pytest.warns(UserWarning, match="reentrant checkpoint.*use_reentrant=False")
        if reentrant
        else contextlib.nullcontext()
    ):
        assert_same_step(
            fuse(model), checkpointed(wrap(parakeet("TDT")), place, reentrant), step("TDT"), stored=reentrant
        )


@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
def test_a_checkpoint_round_the_model_or_its_encoder(reentrant):
    def whole(model):
        features, *rest = batch("TDT").items()
        run = lambda given: model(given, **dict(rest)).loss  # noqa: E731
        return torch.utils.checkpoint.checkpoint(run, features[1].requires_grad_(), use_reentrant=reentrant)

    assert_same_step(fuse(with_lora(parakeet("TDT"))), with_lora(parakeet("TDT")), whole)
    model = fuse(parakeet("TDT"))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(model, parakeet("TDT"), step("TDT"))


def test_threads_share_nothing():
    """One thread decodes while the other is in the middle of the joiner."""
    model, inputs = fuse(with_lora(parakeet("TDT"))).eval(), batch("TDT")
    audio = {name: inputs[name] for name in ("input_features", "attention_mask")}
    expected = model.generate(**audio, return_dict_in_generate=True).sequences, model(**inputs).loss
    trainer, decoded = threading.current_thread(), []

    def decode_meanwhile(*_):
        if threading.current_thread() is trainer:
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                decoded.append(pool.submit(model.generate, **audio, return_dict_in_generate=True).result().sequences)
                decoded.append(pool.submit(lambda: model(**inputs).loss).result())

    model.joint.head.register_forward_hook(decode_meanwhile)
    assert model(**inputs).loss == expected[1]
    torch.testing.assert_close(decoded, list(expected))


def test_lora_dropout_elsewhere_is_no_obstacle():
    fused, plain = (with_lora(parakeet("TDT"), lora_dropout=0.2, exclude_modules=["head"]) for _ in range(2))
    assert_same_step(fuse(fused), plain, step("TDT"))


def test_compiled():
    inputs, model, plain = batch("TDT"), fuse(parakeet("TDT")).eval(), parakeet("TDT").eval()
    model.encoder.forward = torch.compiler.disable(model.encoder.forward)  # Slow to trace, and not at stake.
    output = torch.compile(model, backend="eager")(**inputs)
    assert output.logits is None
    gradients = [
        torch.autograd.grad(o.loss, m.joint.head.weight) for o, m in ((output, model), (plain(**inputs), plain))
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.on_device
def test_autocast(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # oneDNN has no bfloat16 LSTM for AVX2.
    plain = with_lora(parakeet("TDT"))
    exact = outcome(plain, step("TDT"))
    theirs, ours = (
        outcome(model, torch.autocast(DEVICE.type, torch.bfloat16)(step("TDT")))
        for model in (plain, fuse(copy.deepcopy(plain)))
    )
    assert ours.loss.item() == pytest.approx(theirs.loss.item(), rel=2**-7) and not ours.made_lattice

    def error(result):
        return torch.cat([(result.gradients[name] - g).flatten() for name, g in exact.gradients.items()]).norm()

    assert error(ours) < 1.5 * error(theirs)


class Gated(ParakeetRNNTJointNetwork):
    def forward(self, decoder_hidden_states, encoder_hidden_states):
        return self.head(self.activation(encoder_hidden_states * decoder_hidden_states))


def gated():
    model = parakeet("RNNT")
    model.joint = Gated(model.config)
    return model


class Surrogate(torch.autograd.Function):
    """ReLU's values, with another gradient."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.relu()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def changed(change):
    def make():
        model = parakeet("RNNT")
        change(model.joint)
        return model

    return make


def activated_by(function):
    def change(joint):
        del joint.activation
        joint.activation = function

    return changed(change)


def with_oft():
    config = peft.OFTConfig(target_modules=["head"], r=1, oft_block_size=0, init_weights=False)
    return peft.get_peft_model(parakeet("RNNT"), config)


def two_dropping_adapters():
    model = with_lora(parakeet("RNNT"), lora_dropout=0.2)
    model.add_adapter("second", peft.LoraConfig(target_modules=["head"], lora_dropout=0.2, init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    return model


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (with_oft, "applies reshape"),
        (two_dropping_adapters, "dropout in Dropout.*a single adapter"),
        (changed(lambda joint: setattr(joint, "head", nn.Sequential(joint.head, nn.Dropout(0.2)))), "in Dropout"),
        (changed(lambda joint: joint.register_forward_hook(lambda *given: given[-1].tanh())), "tanh is applied to the"),
        (changed(lambda joint: joint.register_full_backward_hook(lambda *_: None)), "backward hook"),
        (changed(lambda joint: joint.activation.register_forward_hook(lambda *given: 2 * given[-1])), "has a hook"),
        (changed(lambda joint: joint.activation.register_full_backward_hook(lambda _, g, __: (g[0] / 9,))), "a hook"),
        (changed(lambda joint: setattr(joint.activation, "forward", torch.sin)), "activation is wrapped"),
        (activated_by(lambda x: x + (x.relu() - x).detach()), "does not have its activation"),
        (activated_by(Surrogate.apply), "does not have its activation"),
        (changed(lambda joint: setattr(joint, "activation", nn.RReLU(0.01, 0.010001))), "activation, RReLU"),
        (changed(lambda joint: setattr(joint, "forward", functools.partial(joint.forward))), "call fuse before"),
        (lambda: parakeet("RNNT", hidden_act="relu6"), "activation, ReLU6"),
        (lambda: parakeet("RNNT", hidden_act="gelu_10"), "activation, ClippedGELU"),
        (lambda: parakeet("RNNT", hidden_act="prelu"), "further parameter, activation.weight"),
        (gated, "forward is overridden"),
    ],
)
def test_other_joiners_get_stored_logits_and_one_warning(make, why):
    with pytest.warns(UserWarning, match=f"cannot be fused.*{why}") as caught:
        model = fuse(fuse(make()))
        for _ in range(2):
            assert_same_step(model, make(), step("RNNT"), stored=True)
    assert sum("cannot be fused" in str(warning.message) for warning in caught) == 1
    assert model.loss_function.__module__.startswith("cupy_rnnt")


@both_kinds
def test_decoding_and_evaluation_are_unchanged(kind):
    plain, fused = parakeet(kind).eval(), fuse(parakeet(kind)).eval()
    inputs = batch(kind)
    audio = {name: inputs[name] for name in ("input_features", "attention_mask")}
    decoded = [model.generate(**audio, return_dict_in_generate=True).sequences for model in (plain, fused)]
    assert torch.equal(*decoded)
    with torch.no_grad():
        with LatticeWatch() as watch:
            actual = fused(**inputs)
        expected = plain(**inputs)
    assert not watch.seen
    for logits in (pickle.loads(pickle.dumps(actual.logits)), copy.deepcopy(actual.logits), np.asarray(actual.logits)):
        assert np.array_equal(logits, expected.logits)
    assert torch.equal(actual.logits, expected.logits) and actual.loss.item() == pytest.approx(expected.loss.item())
    del inputs["labels"]
    logits = fused(**inputs).logits
    assert type(logits) is torch.Tensor and torch.equal(logits, plain(**inputs).logits)
    inputs |= {name: tensor[:1] for name, tensor in audio.items()}  # One recording, against four transcripts.
    assert torch.equal(fused(**inputs).logits, plain(**inputs).logits)


@both_kinds
def test_a_batch_with_no_labels_at_all(kind):
    inputs = batch(kind)
    inputs |= {"labels": torch.zeros(4, 0), "decoder_input_ids": inputs["decoder_input_ids"][:, :1]}
    padded = batch(kind)
    padded["labels"][:] = BLANK if kind == "RNNT" else PAD
    model = fuse(parakeet(kind)).eval()
    torch.testing.assert_close(model(**inputs, reduction="none").loss, model(**padded, reduction="none").loss)


def test_labels_follow_the_logits_to_their_device():
    class Elsewhere(torch.Tensor):
        """Of no use until it is moved."""

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            assert function is torch.Tensor.to
            with torch._C.DisableTorchFunctionSubclass():
                return args[0].as_subclass(torch.Tensor)

    logits, *transcripts = torch.randn(1, 3, 2, 4), torch.tensor([[1]]), torch.tensor([3]), torch.tensor([1])
    loss = fuse(parakeet("RNNT")).loss_function
    assert loss(logits, *(part.as_subclass(Elsewhere) for part in transcripts), 0) == loss(logits, *transcripts, 0)


def test_the_ways_to_call_it():
    model, inputs = fuse(parakeet("TDT")).eval(), batch("TDT")
    assert inspect.signature(model.forward) == inspect.signature(parakeet("TDT").forward)
    output = model(**inputs)
    assert output.logits is None and "logits" not in output
    *first, labels = inputs.values()
    as_tuple = model(*first, None, None, None, labels, return_dict=False)
    assert len(as_tuple) == len(output) and all(map(torch.equal, as_tuple, output.to_tuple()))


@pytest.mark.parametrize("duplicate", [fuse, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_fused_and_independent(duplicate):
    original = fuse(parakeet("TDT"))
    model, plain = duplicate(original), parakeet("TDT")
    for each in (model, plain):
        torch.nn.init.constant_(each.joint.head.bias[:3], 1.0)
    assert_same_step(model, plain, step("TDT"))
    assert type(model) is type(original) and (model is original or original.joint.head.weight.grad is None)
    assert outcome(parakeet("TDT"), step("TDT")).made_lattice


def test_a_checkpoint_opens_without_this_library(tmp_path):
    model = fuse(parakeet("TDT"))
    assert list(model.state_dict()) == list(parakeet("TDT").state_dict())
    for name, each in (("fused", model), ("plain", parakeet("TDT"))):
        each.save_pretrained(tmp_path / name)
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("fused", "plain")]
    assert files[0] == files[1]
    assert json.loads(files[0]["config.json"])["architectures"] == ["ParakeetForTDT"]


def test_a_loss_with_options_and_a_device_maps_hooks():
    models = parakeet("TDT"), parakeet("TDT")
    for model in models:
        model.loss_function = functools.partial(model.loss_function, sigma=0.1, reduction="sum")
        for module in (model, model.joint, model.joint.head):
            add_hook_to_module(module, ModelHook())
    assert_same_step(fuse(models[0]), models[1], step("TDT"))


def test_what_cannot_work_is_an_error(monkeypatch):
    with pytest.raises(TypeError, match="got ParakeetEncoder"):
        fuse(parakeet("TDT").encoder)
    model = parakeet("TDT")
    model.loss_function = lambda **given: 0
    with pytest.raises(TypeError, match="loss_function is <lambda>"):
        fuse(model)
    model = parakeet("TDT")
    model.forward = functools.partial(model.forward)
    with pytest.raises(RuntimeError, match="Call fuse before"):
        fuse(model)
    model = parakeet("TDT")
    del model.joint.head
    with pytest.raises(RuntimeError, match="no attribute 'head'"):
        fuse(model)

    monkeypatch.setattr(ParakeetRNNTJointNetwork, "forward", Gated.forward)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="does more than add, activate and project"):
            fuse(parakeet("RNNT"))


def test_an_old_version_is_named(monkeypatch):
    model = parakeet("TDT")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.9.0")
    with pytest.raises(
        RuntimeError, match=r"ParakeetForTDT.* needs transformers 5\.12\.0 or later, but this is .* 5\.9"
    ):
        fuse(model)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.12.0")
    del model.joint.head
    with pytest.raises(RuntimeError, match=r"no attribute 'head'\. Fusing it needs transformers 5\.27\.1"):
        fuse(model)


def test_no_toolkit_is_imported_before_its_model_is_passed():
    program = "import sys, cupy_rnnt.toolkits; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert not {"transformers", "nemo", "espnet2", "cupy_rnnt.toolkits._nemo"} & set(imported.split())
