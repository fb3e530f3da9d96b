"""Running a step of a fused model beside its unfused twin."""

import random
from typing import NamedTuple

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

JOINT_WIDTH = 13  # No other axis in these tests has this size.


class Outcome(NamedTuple):
    loss: torch.Tensor
    gradients: dict
    made_lattice: bool


class LatticeWatch(TorchDispatchMode):
    """Sees any [B, T, U + 1, H] tensor, from which alone the logits can be made."""

    seen = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.dim() == 4 and tensor.shape[3] == JOINT_WIDTH:
                self.seen |= min(tensor.shape[1:3]) > 1
        return result


def checkpointed(model, place, reentrant):
    """The model, with PyTorch's checkpoint round one of its parts."""
    parent, _, name = place.rpartition(".")
    parent = getattr(model, "get_base_model", lambda: model)().get_submodule(parent)
    kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
    setattr(parent, name, checkpoint_wrapper(parent.get_submodule(name), kind))
    return model


def outcome(model, step):
    torch.manual_seed(1)
    random.seed(1)
    model.zero_grad()
    with LatticeWatch() as watch:
        loss = step(model)
    loss.sum().backward()
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return Outcome(loss.detach(), gradients, watch.seen)


def assert_same_tensors(actual, expected, tolerance=1e-4):
    """Each is held to its own size, down to the rounding of the largest, which is all that a zero gradient holds."""
    assert actual.keys() == expected.keys()
    floor = 1e-2 * max(tensor.abs().max() for tensor in expected.values())
    assert floor > 0
    for name, tensor in expected.items():
        assert (actual[name] - tensor).abs().max() <= tolerance * max(tensor.abs().max(), floor), name


def assert_same_step(fused, plain, step, *, stored=False, tolerance=1e-4):
    actual, expected = outcome(fused, step), outcome(plain, step)
    torch.testing.assert_close(actual.loss, expected.loss, rtol=tolerance / 10, atol=0)
    assert_same_tensors(actual.gradients, expected.gradients, tolerance)
    assert (actual.made_lattice, expected.made_lattice) == (stored, True)
