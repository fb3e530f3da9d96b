"""A fused model under transformers' ``Trainer``: accumulation, evaluation, and the recipe of docs/toolkits.md."""

import copy
import functools
import re

import numpy as np
import pytest
import torch
import transformers
from fusing import LatticeWatch, assert_same_tensors
from parakeets import KINDS, batch, parakeet, save_with_processor, with_lora

from cupy_rnnt.toolkits import fuse
from support import ROOT
from support.device import DEVICE


def steady(kind, wrap=lambda model: model):
    """With no dropout and no batch statistics, which would differ from one way of cutting a batch to another."""
    model = wrap(parakeet(kind))
    encoder = model.encoder.eval()
    encoder.train = lambda mode=True: encoder
    return model


def trainer_for(model, kind, folder, size=4, accumulated=1, bf16=False, **given):
    inputs = batch(kind)
    data = [{name: tensor[row].cpu() for name, tensor in inputs.items()} for row in range(4)]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=2,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=size,
        gradient_accumulation_steps=accumulated,
        optim="sgd",
        learning_rate=0.05,
        max_grad_norm=1e6,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        bf16=bf16,
        use_cpu=DEVICE.type == "cpu",
    )
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, **given)


def trained(trainer):
    """Each step's loss and gradient norm, and how far each parameter moved."""
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    figures = [entry[name] for entry in trainer.state.log_history[:2] for name in ("loss", "grad_norm")]
    return figures, {name: tensor.detach() - before[name] for name, tensor in trainer.model.named_parameters()}


def assert_same_training(actual, expected):
    assert actual[0] == pytest.approx(expected[0], rel=1e-4)
    assert_same_tensors(actual[1], expected[1], 1e-3)  # Each is a difference of two float32 weights.


@pytest.mark.on_device
@pytest.mark.parametrize(("wrap", "size", "accumulated"), [(with_lora, 1, 4), (lambda model: model, 3, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_accumulation_gives_the_larger_batch(kind, wrap, size, accumulated, tmp_path):
    whole = steady(kind, wrap) if kind in ("RNNT", "TDT") else fuse(steady(kind, wrap))
    with LatticeWatch() as watch:
        actual = trained(trainer_for(fuse(steady(kind, wrap)), kind, tmp_path, size, accumulated))
    assert not watch.seen
    assert_same_training(actual, trained(trainer_for(whole, kind, tmp_path)))


@pytest.mark.on_device
def test_lora_in_bfloat16_strays_from_float32_no_more_than_unfused(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # oneDNN has no bfloat16 LSTM for AVX2.

    def moves(model, bf16):
        _, moved = trained(trainer_for(model, "TDT", tmp_path, bf16=bf16))
        return torch.cat([tensor.flatten() for tensor in moved.values()])

    with LatticeWatch() as watch:
        ours = moves(fuse(steady("TDT", with_lora)), True)
    theirs, exact = (moves(steady("TDT", with_lora), bf16) for bf16 in (True, False))
    assert not watch.seen and 0 < (ours - exact).norm() < 2 * (theirs - exact).norm()


@pytest.mark.parametrize("reduction", ["mean_volume", "mean_batch", "sum"])
def test_accumulation_with_another_reduction_and_a_trainer_made_first(reduction, tmp_path):
    models = steady("TDT"), steady("TDT")
    for model in models:
        model.loss_function = functools.partial(model.loss_function, reduction=reduction)
    trainer = trainer_for(models[0], "TDT", tmp_path, 3, 2)
    fuse(trainer.model)
    assert_same_training(trained(trainer), trained(trainer_for(models[1], "TDT", tmp_path)))


def test_accumulation_under_a_trainer_that_calls_the_model_itself(tmp_path):
    def compute_loss(model, inputs, **_):
        return model(**{name: tensor.to(model.device) for name, tensor in inputs.items()}, reduction="sum").loss

    trainers = trainer_for(fuse(steady("TDT")), "TDT", tmp_path, 3, 2), trainer_for(steady("TDT"), "TDT", tmp_path)
    for trainer in trainers:
        trainer.compute_loss = compute_loss
    assert_same_training(*map(trained, trainers))


@pytest.mark.on_device
@pytest.mark.parametrize("kind", ["RNNT", "TDT"])
def test_evaluation_makes_the_logits_only_for_a_metric(kind, tmp_path):
    fused, plain = fuse(steady(kind, with_lora)), steady(kind, with_lora)
    with LatticeWatch() as watch:
        loss = trainer_for(fused, kind, tmp_path).evaluate()["eval_loss"]
    assert not watch.seen

    def metrics(result):
        return {f"part {n}": np.abs(part).sum() for n, part in enumerate(result.predictions)}

    ours, theirs = (trainer_for(model, kind, tmp_path, compute_metrics=metrics).evaluate() for model in (fused, plain))
    names = "eval_loss", "eval_part 0", "eval_part 1", "eval_part 2"
    assert [loss, *map(ours.get, names)] == pytest.approx([theirs["eval_loss"], *map(theirs.get, names)], rel=1e-5)


def test_the_recipe_resumes_the_model_that_it_evaluated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_with_processor(parakeet("TDT"), tmp_path / "nvidia" / "parakeet-tdt-0.6b-v3")
    page = (ROOT / "docs" / "toolkits.md").read_text(encoding="utf-8")
    recipe = re.search("## transformers.*?```py(.*?)```", page, re.DOTALL)[1]
    texts = ["one", "two three", "four five six", "seven one"] * 5
    clips = [
        {"audio": np.sin(np.arange(2000 + 100 * n) * (1 + n % 4) / 5), "text": text} for n, text in enumerate(texts)
    ]
    first, second = ({"train_set": clips, "eval_set": clips[:6]} for _ in range(2))
    with LatticeWatch() as watch:
        exec(recipe, first)
    assert not watch.seen
    losses = [entry["eval_loss"] for entry in first["trainer"].state.log_history if "eval_loss" in entry]
    assert len(losses) == 3 and losses[2] < losses[0]

    exec(recipe, second)  # It finds the last checkpoint, and has nothing left to do.
    assert second["trainer"].evaluate()["eval_loss"] == losses[2]
    torch.testing.assert_close(second["model"].state_dict(), first["model"].state_dict(), rtol=0, atol=0)
