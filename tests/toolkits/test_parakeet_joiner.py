"""The fused loss at the sizes of Parakeet TDT 0.6B v3's joiner, in each float type, against float64.

CUPY_RNNT_TEST_JOINER may name an .npz of the real joiner, as the benchmark's --joiner does. It is then tested too.
"""

import functools
import os

import numpy as np
import pytest
import torch

from benchmarks.recorded import ARRAYS
from cupy_rnnt import TDT, rnnt_loss_and_grad
from cupy_rnnt.torch import JointRNNTLoss
from support import screen
from support.device import DEVICE
from support.joint_reference import Joint, trained_joint
from support.reference import relative_error

WIDTH, BLANK, TOPOLOGY = 640, 8192, TDT([0, 1, 2, 3, 4])
REAL_FILE = os.environ.get("CUPY_RNNT_TEST_JOINER")
RESULTS = "loss", "d_encoder_out", "d_predictor_out", "d_weight", "d_bias"
FLOORS = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}


@functools.cache
def joiner(weights):
    if weights == "real":
        with np.load(REAL_FILE) as file:
            return Joint(*(file[name] for name in ARRAYS))
    joint = trained_joint((40, 9), (24, 3), size=WIDTH, classes=BLANK + 6, topology=TOPOLOGY)
    joint.bias[BLANK] += 9  # Where no label is due, ReLU gives 0 and not the -1 of tanh.
    return joint


@functools.cache
def unfused(weights, dtype):
    """The losses and their sum's gradients from stored logits, with the inputs and each layer rounded to ``dtype``.

    PyTorch does the joiner and the softmax. The lattice is summed by NumPy in float64, over the classes in use.
    """
    joint, wide = joiner(weights), torch.promote_types(dtype, torch.float32)
    leaves = [torch.tensor(array, dtype=wide, device=DEVICE, requires_grad=True) for array in joint[:4]]
    losses = []
    for b, (frames, count) in enumerate(zip(joint.logit_lengths, joint.target_lengths, strict=True)):
        encoder, predictor, weight, bias = (leaf.to(dtype).to(wide) for leaf in leaves)
        hidden = (encoder[b, :frames, None] + predictor[b, : count + 1]).relu().to(dtype).to(wide)
        logits = torch.nn.functional.linear(hidden, weight, bias).to(dtype).to(wide)
        used, labels = np.unique(joint.targets[b, :count], return_inverse=True)
        tokens = logits[..., : BLANK + 1].log_softmax(-1)[..., [*used.tolist(), BLANK]]
        scores = torch.cat([tokens, logits[..., BLANK + 1 :].log_softmax(-1)], -1)[None].double().cpu()
        loss, gradient = rnnt_loss_and_grad(
            scores.detach().numpy(), labels[None], [frames], [count], blank=-1, topology=TOPOLOGY, from_log_probs=True
        )
        scores.backward(torch.from_numpy(gradient))
        losses.append(loss)
    return [np.array(losses), *(leaf.grad for leaf in leaves)]


def fused(weights, dtype, autocast):
    """Under autocast the two inputs are halves and the layer is float32, as in a model."""
    joint = joiner(weights)
    layer = torch.nn.Linear(WIDTH, len(joint.bias), device=DEVICE, dtype=torch.float32 if autocast else dtype)
    layer.load_state_dict({"weight": torch.tensor(joint.weight), "bias": torch.tensor(joint.bias)})
    sides = [torch.tensor(array, dtype=dtype, device=DEVICE, requires_grad=True) for array in joint[:2]]
    criterion = JointRNNTLoss(blank=BLANK, activation="relu", topology=TOPOLOGY, reduction="none")
    with torch.autocast(DEVICE.type, dtype if autocast else None, enabled=autocast):
        losses = criterion(*sides, layer, *(torch.tensor(array, device=DEVICE) for array in joint[4:]))
    return [losses, *torch.autograd.grad(losses.sum(), [*sides, layer.weight, layer.bias])]


@pytest.mark.on_device
@pytest.mark.parametrize(
    ("dtype", "autocast"), [*((dtype, False) for dtype in FLOORS), (torch.float16, True), (torch.bfloat16, True)]
)
@pytest.mark.parametrize("weights", ["drawn", "real"] if REAL_FILE else ["drawn"])
def test_the_error_is_at_most_twice_that_of_stored_logits(weights, dtype, autocast, record_property):
    with screen.rounds_of_scoring() as rounds:
        found = fused(weights, dtype, autocast)
    assert dtype == torch.float64 or np.sum(rounds) < sum(screen.live_cells(joiner(weights))), "no cell was left out"

    exact = unfused(weights, torch.float64)
    errors = {
        name: {"fused": relative_error(ours, true), "stored logits": relative_error(theirs, true)}
        for name, ours, theirs, true in zip(RESULTS, found, unfused(weights, dtype), exact, strict=True)
    }
    record_property("errors", {f"{weights} weights, {dtype}{' autocast' * autocast}": errors})
    assert all(error["fused"] <= 2 * error["stored logits"] + FLOORS[dtype] for error in errors.values()), errors
