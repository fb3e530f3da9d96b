"""``fuse`` on transformers' Parakeet models, bare and under peft."""

import copy
import functools
import inspect
import json
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from fusing import assert_same_step, assert_same_tensors, outcome
from parakeets import batch, parakeet, with_lora
from transformers.models.parakeet.modeling_parakeet import ParakeetRNNTJointNetwork

from cupy_rnnt.toolkits import fuse

both_kinds = pytest.mark.parametrize("kind", ["RNNT", "TDT"])


def step(kind, **options):
    return lambda model: model(**batch(kind), **options).loss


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


def test_autocast(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # oneDNN has no bfloat16 LSTM for AVX2.
    plain = with_lora(parakeet("TDT"))
    exact = outcome(plain, step("TDT"))
    theirs, ours = (
        outcome(model, torch.autocast("cpu", torch.bfloat16)(step("TDT")))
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


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: with_lora(parakeet("RNNT"), lora_dropout=0.2), "random or not linear, in Dropout"),
        (lambda: with_lora(parakeet("RNNT"), lora_dropout=0.2, init_lora_weights=True), "in Dropout"),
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
        expected, actual = plain(**inputs), fused(**inputs)
    assert torch.equal(actual.logits, expected.logits) and actual.loss.item() == pytest.approx(expected.loss.item())
    del inputs["labels"]
    assert torch.equal(fused(**inputs).logits, plain(**inputs).logits)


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


@both_kinds
@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["bare", "lora"])
def test_trainer(kind, wrap, tmp_path):
    inputs = batch(kind)
    data = [{name: tensor[row] for name, tensor in inputs.items()} for row in range(4)] * 2
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=3,
        train_sampling_strategy="sequential",  # torchaudio needs the longest transcript in each batch.
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_steps=3,
        report_to=[],
        use_cpu=True,
    )

    def run(model):
        before = copy.deepcopy(model.state_dict())
        metrics = {"compute_metrics": lambda result: {"sizes": sum(part.size for part in result.predictions)}}
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, **metrics)
        trainer.train()
        scores = trainer.evaluate()
        figures = [entry["loss"] for entry in trainer.state.log_history[:3]]
        moves = {name: tensor.detach() - before[name] for name, tensor in model.named_parameters()}
        return [*figures, scores["eval_loss"], scores["eval_sizes"]], moves

    model = fuse(wrap(parakeet(kind)))
    (ours, our_moves), (theirs, their_moves) = run(model), run(wrap(parakeet(kind)))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert_same_tensors(our_moves, their_moves, 1e-3)  # Each is a difference of two float32 weights.
    assert not outcome(model, step(kind)).made_lattice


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

    model = fuse(parakeet("TDT"))
    model.joint.register_forward_hook(lambda joint, inputs, logits: torch.softmax(logits, -1))
    with pytest.raises(RuntimeError, match=r"does not make its logits.*softmax"):
        step("TDT")(model)

    monkeypatch.setattr(transformers.ParakeetForTDT, "forward", lambda self, **given: given)
    with pytest.raises(RuntimeError, match="did not call it in the expected way"):
        step("TDT")(model)
    monkeypatch.setattr(ParakeetRNNTJointNetwork, "forward", Gated.forward)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="does more than add, activate and project"):
            fuse(parakeet("RNNT"))


def test_no_toolkit_is_imported_before_its_model_is_passed():
    program = "import sys, cupy_rnnt.toolkits; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert not {"transformers", "nemo", "espnet2", "cupy_rnnt.toolkits._nemo"} & set(imported.split())
