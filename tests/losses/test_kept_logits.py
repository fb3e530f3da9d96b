"""With many classes, backward copies the logits that forward has kept, makes the others, and gives the same results."""

import contextlib
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cupy_rnnt
import cupy_rnnt.torch as losses
from cupy_rnnt._core import kept
from cupy_rnnt._cuda import tuning
from cupy_rnnt._losses import fused, screening
from cupy_rnnt._losses.chunks import JointModel
from support import screen
from support.joint_reference import (
    TOPOLOGIES,
    assert_agree,
    bits,
    random_joint,
    trained_joint,
    unfused,
    with_a_roadblock,
)

TANH = {"blank": -1, "activation": "tanh"}
EACH = {**TANH, "reduction": "none"}


@pytest.fixture
def few_classes(monkeypatch):
    """The rules stay, but for the number of classes, which would only slow the emulator."""
    monkeypatch.setattr(kept, "FEWEST_CLASSES", 12)
    with screen.forced():
        yield


@contextlib.contextmanager
def counted_rows():
    """Count the rows that forward keeps, and those that backward recalls and makes."""
    rows, score, add_gradients = Counter(kept=0, recalled=0, made=0), screening._score, fused._add_gradients

    def forward(model, ledger, selection):
        rows["kept"] += 0 if selection.keep_in is None else len(selection.keep_in)
        score(model, ledger, selection)

    def backward(model, ledger, selection, totals):
        rows["made" if selection.recall_from is None else "recalled"] += len(selection.rows)
        add_gradients(model, ledger, selection, totals)

    with mock.patch.object(screening, "_score", forward), mock.patch.object(fused, "_add_gradients", backward):
        yield rows


def test_by_default_with_many_classes(backend):
    joint = random_joint(classes=1027)
    with counted_rows() as rows:
        result = backend.joint_rnnt_loss_and_grad(*joint, **EACH)
    assert rows == {"kept": 45 // 8, "recalled": 45 // 8, "made": 15 + 9 + 4 - 45 // 8}
    assert_agree(result, unfused(joint, **TANH))


@pytest.mark.parametrize(
    ("classes", "size", "options"), [(1023, 6, {}), (1100, 551, {}), (1100, 6, {"from_log_probs": True})]
)
def test_no_room_is_set_aside_where_it_would_not_pay(classes, size, options):
    leaves = [torch.tensor(array) for array in random_joint((20,), (9,), classes=classes, size=size)]
    leaves[0].requires_grad_()
    assert saved_bytes(lambda: losses.joint_rnnt_loss(*leaves, **TANH, **options)) < 4 * classes


def saved_bytes(forward):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel() * (x.dtype == torch.uint8)), id):
        forward()
    return sum(sizes)


@pytest.mark.parametrize(("chunk_bytes", "budget"), [(None, 112 << 20), (1 << 40, 112 << 20), (1 << 20, 1 << 20)])
def test_the_budget(chunk_bytes, budget):
    model = [torch.empty(shape, device="meta", requires_grad=True) for shape in ((8, 200, 64), (8, 50, 64), (8193, 64))]
    transcripts = [torch.empty(shape, dtype=torch.int32, device="meta") for shape in ((8, 49), (8,), (8,))]
    saved = saved_bytes(lambda: losses.joint_rnnt_loss(*model, None, *transcripts, **TANH, chunk_bytes=chunk_bytes))
    ledger = 9 * 8 * 200 * 50
    assert saved - ledger == pytest.approx(budget, abs=4 * 8193)


@pytest.mark.parametrize("name", ["regular", "tdt", "multiblank"])
def test_a_trained_model_with_signed_upstreams(backend, few_classes, name):
    topology = TOPOLOGIES[name]
    joint = trained_joint((44, 37, 41), (30, 26, 25), classes=21, margin=16, topology=topology)
    with counted_rows() as rows:
        result = backend.joint_rnnt_loss_and_grad(*joint, **EACH, topology=topology, grad_output=[-2, 0, 0.5])
    assert rows["recalled"] > 100
    assert_agree(result, unfused(joint, **TANH, topology=topology, weights=[-2, 0, 0.5], long=True))


def test_rows_of_several_rounds_and_chunks_and_rows_that_were_never_scored(backend, few_classes, monkeypatch):
    monkeypatch.setattr(kept, "ONE_ROW_IN", 1)
    joint = with_a_roadblock(trained_joint((80, 70), (56, 50), classes=20), slice(30, 33), slice(19, 24))
    monkeypatch.setattr(JointModel, "_chunk_rows", lambda model, count: min(count, 300))
    with counted_rows() as rows, screen.rounds_of_scoring() as rounds:
        result = backend.joint_rnnt_loss_and_grad(*joint, **EACH)
    assert len(rounds) > 1 and rows["kept"] == np.sum(rounds) > rows["recalled"] > 300
    assert_agree(result, unfused(joint, **TANH, long=True), 1e-4)


def test_a_row_that_matters_but_was_never_scored_is_made(backend, few_classes, monkeypatch):
    monkeypatch.setattr(kept, "ONE_ROW_IN", 1)
    monkeypatch.setattr(screening, "_pick_above", lambda problem, tolerance: 2e-8)
    joint = trained_joint(classes=20, margin=12)
    with counted_rows() as rows, screen.rounds_of_scoring() as rounds:
        result = backend.joint_rnnt_loss_and_grad(*joint, **EACH)
    assert rows["kept"] == np.sum(rounds) and rows["made"] > 0
    assert_agree(result, unfused(joint, **TANH, long=True))


@pytest.mark.parametrize("slots", [1, 4, 7])
def test_a_budget_that_ends_inside_a_band_with_dropout(backend, few_classes, slots):
    joint = random_joint((9, 7, 8), (4, 2, 3), classes=13, dtype="f8")
    options = {**EACH, "dropout": 0.3, "seed": 1, "band_starts": np.tile(np.arange(9) // 4, (3, 1)), "band_width": 3}
    with counted_rows() as rows:
        result = backend.joint_rnnt_loss_and_grad(*joint, **options, chunk_bytes=slots * (8 * 13 + 8))
    assert rows["recalled"] >= slots and rows["made"]
    with mock.patch.object(kept, "FEWEST_CLASSES", 14):
        assert_agree(result, cupy_rnnt.joint_rnnt_loss_and_grad(*joint, **options), 1e-12)


@pytest.mark.parametrize("lattice_bytes", [1, 1 << 30], ids=["in groups", "whole"])
def test_float16_where_an_utterance_has_only_kept_rows(torch_backend, few_classes, monkeypatch, lattice_bytes):
    monkeypatch.setattr(tuning, "CURRENT", tuning.Tuning(lattice_bytes=lattice_bytes))
    joint = random_joint((2, 3, 12, 9), (1, 1, 3, 2), classes=13, dtype="f2")
    with counted_rows() as rows:
        result = torch_backend.joint_rnnt_loss_and_grad(*joint, **EACH, grad_output=[3, -1, 0.5, 2])
    assert rows["recalled"] > 4 + 6 and rows["made"]
    assert_agree(result, unfused(joint, **TANH, weights=[3, -1, 0.5, 2]), 5e-3)


def test_a_nan_stays_in_its_utterance(backend, few_classes):
    joint = random_joint((2, 12, 9), (1, 3, 2), classes=13)
    expected = unfused(joint, **TANH, weights=[0, 1, 1])
    joint.encoder_out[0, 1, 0] = np.nan
    loss, grads = backend.joint_rnnt_loss_and_grad(*joint, **EACH, check=False, grad_output=[0, 1, 1])
    assert np.isnan(loss[0])
    assert_agree((loss[1:], grads), (expected[0][1:], expected[1]))


def test_live_losses_a_second_backward_and_checkpointing(torch_backend, few_classes):
    joints = [random_joint((9, 7), (4, 2), classes=13, seed=seed) for seed in (0, 1)]
    given = [[torch_backend.put(array) for array in joint] for joint in joints]

    def step(*inputs):
        return losses.joint_rnnt_loss(*inputs, **EACH)

    def backward(loss, inputs):
        grads = torch.autograd.grad(loss.sum(), inputs[:4], retain_graph=True)
        return torch_backend.get(loss), [torch_backend.get(grad) for grad in grads]

    with torch_backend.active(), counted_rows() as rows:
        live = [step(*[x.requires_grad_() for x in inputs[:4]], *inputs[4:]) for inputs in given]
        for loss, inputs, joint in zip(live, given, joints, strict=True):
            first = backward(loss, inputs)
            assert_agree(first, unfused(joint, **TANH))
            assert bits(backward(loss, inputs)) == bits(first)
            assert bits(backward(checkpoint(step, *inputs, use_reentrant=False), inputs)) == bits(first)
    assert rows["recalled"]


class Step(torch.nn.Module):
    def forward(self, encoder, predictor, weight, bias, targets, frames, labels):
        return losses.joint_rnnt_loss(encoder, predictor, weight, bias, targets, frames, labels, **EACH)


def tensors(joint):
    return [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in joint]


def exported(example, folder):
    batch, frames, labels = (torch.export.Dim(name, min=2, max=10**4) for name in ("batch", "frames", "labels"))
    shapes = [{0: batch, 1: frames}, {0: batch, 1: labels + 1}, None, None, {0: batch, 1: labels}, *[{0: batch}] * 2]
    torch.export.save(torch.export.export(Step(), tuple(example), dynamic_shapes=shapes), folder / "step.pt2")
    return torch.export.load(folder / "step.pt2").module()


def compiled(example, folder):
    torch.compiler.reset()
    return torch.compile(Step(), fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.mark.parametrize("make", [exported, compiled])
def test_one_program_serves_shapes_on_both_sides_of_the_budget(make, tmp_path, monkeypatch):
    monkeypatch.setattr(kept, "BUDGET", 50_000)
    shapes = [((9, 7, 4), (4, 2, 3)), ((2, 1), (2, 1)), ((20, 9, 9, 3, 8), (6, 2, 1, 1, 2))]
    joints = [random_joint(*shape, classes=1027, size=11) for shape in shapes]
    program, counts = make(tensors(joints[0]), tmp_path), []
    for joint in joints:
        inputs = tensors(joint)
        with counted_rows() as rows, torch._dynamo.config.patch(error_on_recompile=True):
            loss = program(*inputs)
            grads = torch.autograd.grad(loss.sum(), inputs[:4])
        assert_agree((loss.detach().numpy(), [grad.numpy() for grad in grads]), unfused(joint, **TANH, long=True))
        assert rows["recalled"]
        counts.append(rows["kept"])
    assert counts == [12, 1, 12]  # The budget's rows, or an eighth of the 12 that there are.
