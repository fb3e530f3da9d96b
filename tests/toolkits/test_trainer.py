"""A fused model under transformers' ``Trainer``: accumulation, evaluation, and the recipe of docs/toolkits.md."""

import concurrent.futures
import copy
import functools
import itertools
import json
import re

import numpy as np
import pytest
import soundfile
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


class OwnSteps(transformers.Trainer):
    """It calls neither of the methods that it overrides."""

    def get_batch_samples(self, batches, count, device):
        return list(itertools.islice(batches, count)), None

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**self._prepare_inputs(inputs)).loss / self.current_gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


def test_accumulation_under_a_trainer_with_steps_of_its_own(tmp_path):
    trainer = trainer_for(fuse(steady("RNNT")), "RNNT", tmp_path, 3, 2)
    trainer.__class__ = OwnSteps
    assert_same_training(trained(trainer), trained(trainer_for(steady("RNNT"), "RNNT", tmp_path)))
    assert not {"training_step", "get_batch_samples"} & vars(trainer).keys()


def on_three_replicas(parallel, **inputs):
    """What ``DataParallel.forward`` does, with no GPUs to copy the parameters to."""

    def replica_of(module):
        replica = module._replicate_for_data_parallel()
        replica._modules = {
            name: None if child is None else replica_of(child) for name, child in module._modules.items()
        }
        vars(replica).update({name: p if p is None else p.view_as(p) for name, p in module._parameters.items()})
        return replica

    parts = [dict(zip(inputs, part, strict=True)) for part in zip(*(t.chunk(3) for t in inputs.values()), strict=True)]
    replicas = [replica_of(parallel.module) for _ in parts]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return {"loss": torch.stack(list(pool.map(lambda replica, part: replica(**part).loss, replicas, parts)))}


@pytest.mark.parametrize(("size", "accumulated"), [(2, 1), (1, 2)], ids=["two replicas", "three, then one"])
def test_the_replicas_of_data_parallel_give_the_larger_batch(size, accumulated, tmp_path, monkeypatch):
    expected = trained(trainer_for(steady("RNNT"), "RNNT", tmp_path))
    monkeypatch.setattr(torch.nn.DataParallel, "forward", on_three_replicas)
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 3)
    assert_same_training(trained(trainer_for(fuse(steady("RNNT")), "RNNT", tmp_path, size, accumulated)), expected)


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


@pytest.mark.filterwarnings("error:.*deprecated.*(v6|transformers)")
def test_the_recipe_resumes_the_model_that_it_evaluated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_with_processor(parakeet("TDT"), tmp_path / "nvidia" / "parakeet-tdt-0.6b-v3")
    page = (ROOT / "docs" / "toolkits.md").read_text(encoding="utf-8")
    recipe = re.search("## transformers.*?```py(.*?)```", page, re.DOTALL)[1]
    texts = ["one", "two three", "four five six", "seven one"] * 5
    (folder := tmp_path / "data").mkdir()
    talk = np.concatenate([np.sin(np.arange(4410) * (1 + n % 4) / 7) for n in range(len(texts))])
    soundfile.write(folder / "talk.wav", np.stack([talk, talk], 1), 22050)
    soundfile.write(folder / "one.flac", talk[:4410], 22050)
    # As cupy-rnnt-align writes them, and as the examples' shortest line.
    spans = [{"offset": n / 5, "duration": 0.12 + n / 300, "text": text, "score": -0.1} for n, text in enumerate(texts)]
    lines = [json.dumps({"audio_filepath": str(folder / "talk.wav"), **span}) for span in spans]
    (folder / "train.jsonl").write_text("\n".join(lines) + "\n\n")
    (folder / "dev.jsonl").write_text("\n".join([*lines[1:6], '{"audio_filepath": "one.flac", "text": "one"}']))
    first, second = {}, {}
    with LatticeWatch() as watch:
        exec(recipe, first)
    assert not watch.seen
    losses = [entry["eval_loss"] for entry in first["trainer"].state.log_history if "eval_loss" in entry]
    assert len(first["samples_of"](first["trainer"].train_dataset[3])) == pytest.approx(0.13 * 16000, abs=2)
    assert len(losses) == 3 and losses[2] < losses[0]

    exec(recipe, second)  # It finds the last checkpoint, and has nothing left to do.
    assert second["trainer"].evaluate()["eval_loss"] == losses[2]
    torch.testing.assert_close(second["model"].state_dict(), first["model"].state_dict(), rtol=0, atol=0)
