"""Random layers of affine, curved, viewing and in-place operations give the unfused step's loss and gradients.

``python tests/front_ends/test_random_layers.py 10000`` tries that many.
"""

import collections
import random
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from cupy_rnnt.torch import JointRNNTLoss, rnnt_loss

SIZE = 4  # Of every axis but the first, so that no shape can show a mistake.
TRANSCRIPTS = [[1, 2, 3], [3, 1, 0]], [4, 3], [3, 2]


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def hooked(tensor, *others):
    if type(tensor) is torch.Tensor:
        _ = tensor.grad_fn  # PyTorch 2.14 can crash if register_hook is the first to renew a changed view's node.
    if tensor.requires_grad:
        tensor.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    return tensor


def halved_without_gradients(tensor):
    with torch.no_grad():
        tensor[..., :1].mul_(0.5)
    return tensor


def assigned(tensor, values):
    tensor[..., 1] = values
    return tensor


# Each takes two earlier tensors, a weight and a vector, and keeps the shape.
AFFINE = [
    lambda x, y, w, v: functional.linear(x, w, v),
    lambda x, y, w, v: functional.linear(x, w),
    lambda x, y, w, v: x @ w,
    lambda x, y, w, v: x + y,
    lambda x, y, w, v: torch.add(v, x, alpha=0.5),
    lambda x, y, w, v: torch.sub(x, y, alpha=0.3),
    lambda x, y, w, v: 1 - x,
    lambda x, y, w, v: -x * v,
    lambda x, y, w, v: x / (2 + v[0] ** 2),
    lambda x, y, w, v: x.clone(),
    lambda x, y, w, v: x.contiguous().double(),
    lambda x, y, w, v: functional.dropout(x, training=False),
    lambda x, y, w, v: x.squeeze(2)[:, :SIZE],
    lambda x, y, w, v: torch.cat([(x @ w)[..., 1:], (y @ w).narrow(-1, 0, 1)], -1),
    lambda x, y, w, v: functional.linear(x, torch.cat([w, w * v]))[..., 1::2],
    lambda x, y, w, v: checkpoint(lambda x: functional.linear(x, w * v), x, use_reentrant=False),
]
CURVED = [
    lambda x, y, w, v: x.tanh(),
    lambda x, y, w, v: x * y.sin(),
    lambda x, y, w, v: x.log_softmax(-1),
    lambda x, y, w, v: x - y.detach().mean(),
    lambda x, y, w, v: x + y[:, :1],
    lambda x, y, w, v: x * w,
    lambda x, y, w, v: torch.no_grad()(torch.add)(x, v),
    lambda x, y, w, v: functional.dropout(x, 0.3),
    lambda x, y, w, v: Halved.apply(x),
    hooked,
    lambda x, y, w, v: checkpoint(lambda x: x @ w + (x.sin() * v) @ w, x, use_reentrant=False),
    lambda x, y, w, v: checkpoint(lambda x, w: x @ w, x, w, use_reentrant=True),
]
VIEWING = [
    lambda x, y, w, v: x.transpose(1, 2),
    lambda x, y, w, v: x.permute(0, 3, 1, 2),
    lambda x, y, w, v: x.reshape(-1, SIZE).view(x.shape),
    lambda x, y, w, v: x[..., :1].expand_as(y),
    lambda x, y, w, v: x[...],
    lambda x, y, w, v: x.detach(),
    lambda x, y, w, v: torch.cat(x.split([1, 3], -1)[::-1], -1),
]
IN_PLACE = [
    lambda x, y, w, v: x.mul_(0.5),
    lambda x, y, w, v: x.add_(v),
    lambda x, y, w, v: x.sub_(0.5 * y),
    lambda x, y, w, v: x.relu_(),
    lambda x, y, w, v: x.transpose_(1, 2),
    lambda x, y, w, v: (x[..., 1:].mul_(2), x)[1],
    lambda x, y, w, v: (x.reshape(-1, SIZE)[:, 0].sub_(2), x)[1],
    lambda x, y, w, v: (x.data.clamp_(-0.5, 0.5), x)[1],
    lambda x, y, w, v: assigned(x, v[0]),
    lambda x, y, w, v: halved_without_gradients(x),
]


class RandomLayer(nn.Module):
    def __init__(self, choices):
        super().__init__()
        others = choices.choice([[], [], CURVED, VIEWING + IN_PLACE, CURVED + VIEWING + IN_PLACE])
        self.steps = [
            (choices.choice(others if others and choices.random() < 0.5 else AFFINE), *choices.choices(range(9), k=2))
            for _ in range(choices.randint(1, 8))
        ]
        self.steps.insert(choices.randint(0, len(self.steps)), (AFFINE[0], 0, 0))
        self.weights = nn.ParameterList(torch.randn(SIZE, SIZE, dtype=torch.float64) / 2 for _ in self.steps)
        self.vectors = nn.ParameterList(torch.randn(SIZE, dtype=torch.float64) for _ in self.steps)
        for parameter in self.parameters():
            parameter.requires_grad_(choices.random() < 0.8)

    def forward(self, hidden):
        self.tensors, hooked_views = [hidden], []
        for (operation, first, second), weight, vector in zip(self.steps, self.weights, self.vectors, strict=True):
            x, y = (self.tensors[-1 - back % len(self.tensors)] for back in (first // 3, second))
            self.tensors.append(operation(x, y, weight, vector))
            if operation is hooked and type(hidden) is torch.Tensor and x.requires_grad and x._is_view():
                hooked_views.append((x, x._version))
        if any(view._version != version for view, version in hooked_views):
            raise RuntimeError("PyTorch drops the hooks of a view that changes in place, so it is no reference.")
        return self.tensors[-1] + self.tensors[-2]


def unfused(encoder, predictor, layer, *transcripts):
    logits = layer(torch.tanh(encoder[:, :, None] + predictor[:, None]))
    return rnnt_loss(logits, *transcripts, blank=0)


def results_of(seed, loss):
    """The loss and every gradient. Some steps also use one of the layer's tensors after the loss."""
    choices = random.Random(seed)
    torch.manual_seed(seed)
    layer = RandomLayer(choices)
    sides = [torch.randn(2, SIZE, SIZE, dtype=torch.float64).requires_grad_(choices.random() < 0.7) for _ in range(2)]
    if any(step[0] in IN_PLACE for step in layer.steps):  # The backward of tanh reads its own result.
        layer.register_forward_pre_hook(lambda _, given: given[0].clone())
    value = loss(*sides, layer, *TRANSCRIPTS)
    if choices.random() < 0.3:
        value = value + choices.choice(layer.tensors).square().mean()
    if value.requires_grad:
        value.backward()
    leaves = [*sides, *layer.parameters()]
    return [value.detach(), *(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves)]


def compare(seed):
    """Say whether the layer was "fused" or "stored", or is "invalid" in PyTorch itself."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            expected = results_of(seed, unfused)
        except RuntimeError:  # Such as a change in place to a tensor that backward needs.
            return "invalid"
        actual = results_of(seed, JointRNNTLoss(blank=0, activation="tanh"))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9, msg=lambda text: f"Seed {seed}: {text}")
    return "stored" if any("cannot be fused" in str(warning.message) for warning in caught) else "fused"


@pytest.mark.parametrize("first", [0, 100, 200])
def test_random_layers(first):
    counts = collections.Counter(map(compare, range(first, first + 100)))
    assert min(counts["fused"], counts["stored"]) > 25


if __name__ == "__main__":
    print(collections.Counter(map(compare, range(int(sys.argv[1])))))
