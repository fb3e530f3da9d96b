"""The peers' recorded results, and comparisons with them."""

import json
from pathlib import Path

import numpy as np
import torch


class Vector:
    """A file of vectors, whose arrays are fresh tensors on a backend's device."""

    def __init__(self, backend, name, prefix=""):
        with np.load(Path(__file__).parents[1] / "vectors" / f"{name}.npz") as arrays:
            self.arrays = {key.removeprefix(prefix): arrays[key] for key in arrays}
        self.backend, self.options = backend, json.loads(str(self.arrays["options"]))

    def __getitem__(self, key):
        return self.backend.put(self.arrays[key])

    def leaf(self, key="logits"):
        return self[key].requires_grad_()

    def batch(self):
        return self.leaf(), self["targets"], self["logit_lengths"], self["target_lengths"]

    def pick(self, *names):
        return {name: self.options[name] for name in names if name in self.options}


def assert_loss(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, check_dtype=False)


def assert_grad(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4, check_dtype=False)


def grad_of(loss, leaf):
    return torch.autograd.grad(loss.sum(), leaf)[0]


def live_cells(logits, frames, counts):
    t, u = (torch.arange(size, device=logits.device) for size in logits.shape[1:3])
    return (t < frames[:, None])[:, :, None] & (u <= counts[:, None])[:, None]


def live_labels(targets, counts):
    return torch.arange(targets.shape[1], device=targets.device) < counts[:, None]


def check(vector, make, reductions=("none", "sum", "mean")):
    """``make(reduction)`` is the loss as a callable. Shapes are compared too."""
    for reduction in reductions:
        batch = vector.batch()
        loss = make(reduction)(*batch)
        assert_loss(loss, vector["loss" if reduction == "none" else f"loss_{reduction}"])
        assert_grad(grad_of(loss, batch[0]), vector["grad"] / (len(batch[1]) if reduction == "mean" else 1))
