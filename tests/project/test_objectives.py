"""The examples' objectives, against the same quantities on stored logits, and the command that measures them."""

import numpy as np
import pytest
import torch

from benchmarks import objectives as benchmark
from cupy_rnnt.torch import JointRNNTLoss, rnnt_occupancy
from examples.objectives import Hypotheses, Joiner, distillation_loss, expected_errors, hypothesis_losses
from support.joint_reference import TOPOLOGIES, random_joint, trained_joint
from support.reference import by_enumeration, by_recursion, relative_error

both_topologies = pytest.mark.parametrize("name", ["regular", "tdt"])


def joiner_of(joint):
    """Its output layer has a hook, which the layer's ``weight`` would leave out."""
    encoded, predicted, weight, bias = (torch.tensor(array, requires_grad=True) for array in joint[:4])
    layer = torch.nn.Linear(*weight.shape[::-1])
    layer.load_state_dict({"weight": weight / 2, "bias": bias / 2})
    layer.register_forward_hook(lambda layer, inputs, output: 2 * output)
    return Joiner(encoded, predicted, torch.tanh, layer)


def loss_for(topology):
    return JointRNNTLoss(blank=-1, activation="tanh", topology=topology, reduction="none")


def logits_of(encoded, predicted, activation, output):
    return output(activation(encoded[:, :, None] + predicted[:, None])).double()


def assert_same(actual, expected, joiner, tolerance=2e-5):
    leaves = joiner.encoded, joiner.predicted, *joiner.output.parameters()
    ours, theirs = ([total, *torch.autograd.grad(total, leaves)] for total in (actual, expected))
    assert max(map(relative_error, ours, theirs)) < tolerance


def divergence(student, teacher, occupancy, topology):
    durations = len(getattr(topology, "durations", ()))
    heads = [slice(-durations), slice(-durations, None)] if durations else [slice(None)]
    taught, learnt = logits_of(*teacher).detach(), logits_of(*student)
    pairs = [[torch.distributions.Categorical(logits=z[..., head]) for z in (taught, learnt)] for head in heads]
    return sum((occupancy * torch.distributions.kl_divergence(*pair)).sum() for pair in pairs)


@both_topologies
@pytest.mark.parametrize("least", [0.0, 0.2])
def test_distillation_weighs_each_cell_by_the_paths_through_it(name, least):
    topology = TOPOLOGIES[name]
    joint = random_joint(topology=topology)
    teacher, student = joiner_of(joint), joiner_of(random_joint(topology=topology, size=4, seed=5))
    paths = by_enumeration(logits_of(*teacher).detach(), *joint[4:], blank=-1, topology=topology)
    occupancy = torch.tensor(np.where(paths.occupancy > least, paths.occupancy, 0))
    actual = distillation_loss(loss_for(topology), student, teacher, *joint[4:], min_occupancy=least)
    assert torch.autograd.grad(actual, teacher.encoded, retain_graph=True, allow_unused=True) == (None,)
    assert_same(actual, divergence(student, teacher, occupancy, topology), student)


@both_topologies
def test_the_default_leaves_out_little_of_a_trained_teacher(name):
    topology = TOPOLOGIES[name]
    joint = trained_joint(topology=topology, classes=140)
    teacher, student = joiner_of(joint), joiner_of(random_joint((44, 37), (30, 26), topology=topology, classes=140))
    occupancy = rnnt_occupancy(logits_of(*teacher), *joint[4:], blank=-1, topology=topology)
    actual = distillation_loss(loss_for(topology), student, teacher, *joint[4:])
    # No cell that is left out holds more than 1e-3, beside about 1 for each frame and label.
    assert_same(actual, divergence(student, teacher, occupancy, topology), student, tolerance=2e-3)


@both_topologies
def test_expected_errors_over_lists_of_any_length(name):
    topology, utterances, frames = TOPOLOGIES[name], torch.tensor([0, 2, 0, 1, 0, 2]), torch.tensor([5, 3, 4])
    joint = random_joint(frames[utterances].tolist(), (2, 1, 2, 3, 0, 1), topology=topology)
    joiner = joiner_of(joint._replace(encoder_out=joint.encoder_out[:3]))
    hypotheses = Hypotheses(torch.tensor(joint.targets), torch.tensor(joint.target_lengths), utterances)
    errors = torch.tensor([0.0, 1, 3, 2, 1, 4])

    losses = hypothesis_losses(loss_for(topology), joiner, frames, hypotheses)
    true = by_recursion(logits_of(joiner.encoded[utterances], *joiner[1:]), *joint[4:], blank=-1, topology=topology)
    assert relative_error(losses, true) < 1e-6
    chances = torch.exp(-true)
    expected = sum(chances[rows] @ errors[rows].double() / chances[rows].sum() for rows in ([0, 2, 4], [3], [1, 5]))
    assert_same(expected_errors(losses, errors, utterances), expected, joiner)


def test_what_would_give_a_wrong_objective_is_refused():
    joint = random_joint()
    joiner, longer = joiner_of(joint), joiner_of(random_joint((9, 3, 4)))
    with pytest.raises(ValueError, match="student has 9 frames, and teacher 5"):
        distillation_loss(loss_for("regular"), longer, joiner, *joint[4:])
    hypotheses = Hypotheses(torch.tensor(joint.targets), torch.tensor(joint.target_lengths), torch.arange(3))
    for options in ({}, {"reduction": "none", "zero_infinity": True}):
        loss = JointRNNTLoss(blank=-1, activation="tanh", **options)
        with pytest.raises(ValueError, match='reduction="none" and zero_infinity=False'):
            hypothesis_losses(loss, joiner, torch.tensor(joint.logit_lengths), hypotheses)


def test_a_class_that_both_models_forbid_adds_nothing_to_the_divergence():
    def with_bias(bias):
        joints = random_joint(), random_joint(seed=5)
        for joint in joints:
            joint.bias[0], joint.targets[joint.targets == 0] = bias, 1
        return distillation_loss(loss_for("regular"), *map(joiner_of, joints), *joints[0][4:])

    torch.testing.assert_close(with_bias(-np.inf), with_bias(-60))


def test_a_hypothesis_with_no_path_is_never_drawn():
    losses = torch.tensor([1.0, torch.inf, 1.0, torch.inf], requires_grad=True)
    total = expected_errors(losses, torch.tensor([1.0, 9, 2, 7]), torch.tensor([0, 0, 0, 1]))
    assert total.item() == 1.5
    assert torch.autograd.grad(total, losses)[0].tolist() == [0.25, 0, -0.25, 0]


@pytest.mark.parametrize(("name", "durations"), [("regular", ""), ("tdt_without_zero", "1 2 4")])
def test_the_benchmark_measures_the_same_quantities_both_ways(tmp_path, capsys, monkeypatch, name, durations):
    monkeypatch.setattr(benchmark.meters, "release", lambda: None)
    monkeypatch.setattr(benchmark, "SECONDS", 0)
    np.savez(tmp_path / "own.npz", **random_joint((9, 12, 8), (4, 5, 3), topology=TOPOLOGIES[name])._asdict())
    command = [str(tmp_path / "own.npz"), "--activation", "tanh", "--durations", *durations.split(), "--rows"]
    benchmark.main([*command, "0", "2"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-4:]]
    assert [row[0] for row in rows] == ["distillation", "word_errors", "rescoring", "ranking"]
    assert all(float(row[-1]) < 1e-4 for row in rows)
    with pytest.raises(SystemExit):
        benchmark.main([*command, "3"])
    assert "own.npz: index 3 is out of bounds" in capsys.readouterr().err
