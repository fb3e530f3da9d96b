"""Skipping cells trains the same model: the weights stay as near to float64's as those of stored logits do."""

import numpy as np
import pytest
import torch

from cupy_rnnt.torch import joint_rnnt_loss, rnnt_loss
from support.joint_reference import TOPOLOGIES, trained_joint
from support.screen import live_cells, rounds_of_scoring

STEPS = 40
FACTOR = 3


def stored_loss(encoder_out, predictor_out, weight, bias, *transcripts, **options):
    logits = torch.tanh(encoder_out[:, :, None] + predictor_out[:, None]) @ weight.T + bias
    return rnnt_loss(logits, *transcripts, **options)


def fused_loss(*arguments, **options):
    return joint_rnnt_loss(*arguments, activation="tanh", **options)


def trained(joint, loss, dtype, **options):
    """Return the four arrays after training."""
    weights = [torch.tensor(array, dtype=dtype, requires_grad=True) for array in joint[:4]]
    transcripts = [torch.tensor(array) for array in (joint.targets, joint.logit_lengths, joint.target_lengths)]
    optimizer = torch.optim.Adam(weights, lr=0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(*weights, *transcripts, blank=-1, reduction="token_mean", **options).backward()
        optimizer.step()
    return [array.detach().double().numpy() for array in weights]


def distances(ones, others):
    return np.array([np.linalg.norm(one - other) for one, other in zip(ones, others, strict=True)])


@pytest.mark.parametrize("name", ["regular", "tdt"])
def test_the_screen_trains_the_same_weights(name):
    topology = TOPOLOGIES[name]
    joint = trained_joint((56, 48), (40, 36), classes=140, size=8, topology=topology)
    if name == "tdt":  # With one certain duration, the gradients of the duration rows would be nothing but rounding.
        joint.bias[-5:] = [-10, 0, -10, -10, -10]
    exact = trained(joint, stored_loss, torch.float64, topology=topology)
    rounding = distances(trained(joint, stored_loss, torch.float32, topology=topology), exact)
    with rounds_of_scoring() as rounds:
        fused = trained(joint, fused_loss, torch.float32, topology=topology)
    careless = trained(joint, fused_loss, torch.float32, topology=topology, min_occupancy=1e-4)

    assert 0 < np.sum(rounds) < STEPS * sum(live_cells(joint)) / 3, "The screen must spare most cells."
    assert (distances(joint[:4], exact) > 1000 * rounding).all(), "Training must move the weights far beyond rounding."
    assert (distances(fused, exact) < FACTOR * rounding).all()
    assert (distances(careless, exact) > FACTOR * rounding).any(), "Skipping too many cells must show."
