"""Output layers and wrappers: those that must be fused, and those that must not, with a word of their warning."""

import random

import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

WIDTH, CLASSES = 12, 13  # As many classes as a form has rows, so that no axis can be told by its size.


def linear(bias=True):
    return nn.Linear(WIDTH, CLASSES, bias)


class Layer(nn.Module):
    """``formula(self, hidden)``, with a Linear named ``inner`` and any other parts."""

    def __init__(self, formula, **parts):
        super().__init__()
        self.formula = formula
        for name, part in {"inner": linear(), **parts}.items():
            setattr(self, name, part)

    def forward(self, hidden):
        return self.formula(self, hidden)


def before(change):
    return lambda: Layer(lambda self, x: self.inner(change(x)))


def after(change):
    """As a forward hook."""

    def make():
        layer = linear()
        layer.register_forward_hook(lambda _, inputs, output: change(output))
        return layer

    return make


class Adapted(nn.Linear):
    """LoRA, whose ``weight`` is the frozen part."""

    def __init__(self, between=None, new=False, lora_dropout=0.0):
        super().__init__(WIDTH, CLASSES)
        self.requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 2, False), nn.Linear(2, CLASSES, False)
        self.between, self.lora_dropout = between or nn.Identity(), nn.Dropout(lora_dropout)
        if new:
            nn.init.zeros_(self.up.weight)

    def forward(self, hidden):
        return super().forward(hidden) + self.up(self.between(self.down(self.lora_dropout(hidden))))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor

    @staticmethod
    def backward(ctx, gradient):
        return -10 * gradient


class RectifiedInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        ctx.mark_dirty(tensor)
        return tensor.relu_()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class HalvedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return hidden @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight = ctx.saved_tensors
        return gradient @ weight, gradient.flatten(0, 2).T @ hidden.flatten(0, 2) / 2


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Clipping(torch.Tensor):
    """A weight that changes what it is multiplied with, as one that quantises activations does."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is functional.linear:
            return functional.linear(args[0].clamp(-0.5, 0.5), args[1].as_subclass(torch.Tensor))
        return super().__torch_function__(function, types, args, kwargs)


def changed(make, change):
    def made():
        layer = make()
        change(layer)
        return layer

    return made


def replace_forward(layer):
    layer.forward = lambda hidden: 3 * nn.Linear.forward(layer, hidden)


def with_tensor_hook(tensor):
    tensor.register_hook(lambda gradient: gradient / 10)
    return tensor


def hook_input_afterwards(layer):
    def hook(_, inputs, output):
        with_tensor_hook(inputs[0])

    layer.register_forward_hook(hook)


def scaled_by_its_slope(self, hidden):
    logits = self.inner(hidden)
    return logits * torch.autograd.grad(logits.sum(), hidden, retain_graph=True)[0].abs().mean()


def centred_by_a_running_mean(self, hidden):
    logits = self.inner(hidden)
    centred = logits - self.inner.bias
    self.inner.bias.data.lerp_(logits.detach().mean((0, 1, 2)), 0.5)
    return centred


def clamped_after_use(logits):
    doubled = 2 * logits
    logits.data.clamp_(-0.2, 0.2)
    return logits + doubled


def binarised(hidden):
    rows = hidden.view(-1, WIDTH)
    rows.data = rows.data.sign()
    return rows.view_as(hidden)


def reshaped_in_place(logits):
    logits = logits.clone()
    logits.unsqueeze_(0)
    return logits[0] * logits.dim()


def written_into_zeros(self, hidden):
    logits = hidden.new_zeros(*hidden.shape[:-1], CLASSES)
    logits[..., 1:] = self.inner(hidden)[..., 1:]
    return logits


def penalised(logits):
    logits[..., 0] -= 2
    return logits


def forbidding(logits):
    logits[..., [7, 9]] = -torch.inf


def first_frame_scaled(logits):
    logits[:, 0] *= 2


def rectified_through_a_view(logits):
    logits.view(-1, CLASSES)[:, 3:].relu_()


def counted(self, hidden):
    self.calls += 1
    self.plain_calls = getattr(self, "plain_calls", 0) + 1
    return self.inner(hidden) * (self.calls + self.plain_calls) / 4


def counting(finish):
    return changed(
        lambda: Layer(lambda self, x: finish(counted(self, x))),
        lambda self: self.register_buffer("calls", torch.ones(())),
    )


def normalised(norm):
    return lambda: Layer(lambda self, x: self.inner(self.norm(x.flatten(0, 2)).view_as(x)), norm=norm())


def settled_batch_norm():
    norm = nn.BatchNorm1d(WIDTH, momentum=0.9)
    norm(2 * torch.randn(5, WIDTH) + 1)
    return norm.eval()


def qat():
    """PyTorch's observers work in float32 alone."""
    layer = nn.Sequential(linear())
    layer.qconfig = quantization.get_default_qat_qconfig("x86", 0)
    return Layer(lambda self, x: self.inner.float()(x.float()), inner=quantization.prepare_qat(layer))


def checkpointed(make, reentrant):
    return lambda: Layer(lambda self, x: checkpoint(self.inner, x, use_reentrant=reentrant), inner=make())


def spectral(*rest):
    return nn.Sequential(parametrizations.spectral_norm(linear()), *rest)


def scripted_mean(hidden: torch.Tensor):
    return hidden.mean()


SEVEN = torch.arange(CLASSES) == 7

FUSED = {
    "linear": linear,
    "no bias": lambda: linear(False),
    "frozen": lambda: nn.Sequential(linear()).requires_grad_(False),
    "lazy": lambda: nn.LazyLinear(CLASSES),
    "two layers": lambda: nn.Sequential(nn.Linear(WIDTH, 5), nn.Linear(5, CLASSES)),
    "lora": Adapted,
    "new lora": lambda: Adapted(new=True),
    "idle dropout": lambda: Adapted(nn.Dropout(0.5), lora_dropout=0.5).eval(),
    "compiled": lambda: torch.compile(linear(), backend="eager", fullgraph=True),
    "forward": changed(linear, replace_forward),
    "weight_norm": lambda: parametrizations.weight_norm(linear()),
    "old weight_norm": lambda: nn.utils.weight_norm(linear()),
    "spectral_norm": spectral,
    "old spectral_norm": lambda: nn.utils.spectral_norm(linear()),
    "parametrized": lambda: parametrize.register_parametrization(linear(), "weight", Doubled()),
    "pruned": lambda: prune.l1_unstructured(linear(), "weight", 0.5),
    "hook on the weight": changed(lambda: nn.Sequential(linear()), lambda layer: with_tensor_hook(layer[0].weight)),
    "dropped weights": lambda: Layer(
        lambda s, x: functional.linear(x, functional.dropout(s.inner.weight), s.inner.bias)
    ),
    "a bias near -8": changed(after(torch.clone), lambda layer: nn.init.normal_(layer.bias, -8, 0.1)),
    "hook": after(lambda y: 1 - y / 2),
    "pre-hook": changed(linear, lambda layer: layer.register_forward_pre_hook(lambda _, x: 2 * x[0] + 1)),
    "a temperature": lambda: Layer(lambda s, x: s.inner(x) / s.heat.exp(), heat=nn.Parameter(torch.tensor(0.3))),
    "a penalty for one class": after(lambda y: y - 2 * SEVEN.to(y)),
    "a class forbidden by a sum": after(lambda y: y + y.new_zeros(CLASSES).masked_fill(SEVEN.to(y.device), -torch.inf)),
    "heads joined": lambda: Layer(
        lambda s, x: torch.cat([s.blank(x), s.inner(x)[..., 1:]], -1), blank=nn.Linear(WIDTH, 1)
    ),
    "scaled by the frames": after(lambda y: y * y.shape[1] / y.size(2)),
    "scaled at random": after(lambda y: y * (random.random() + 0.5)),
    "counting": counting(torch.clone),
    "widened": after(lambda y: y.float() + torch.ones(CLASSES).type_as(y) + y.new_ones(1)),
    "matmul": lambda: Layer(lambda s, x: x @ s.inner.weight.T + s.inner.bias),
    "checkpoint": checkpointed(Adapted, False),
    "checkpoint of weight_norm": checkpointed(lambda: parametrizations.weight_norm(linear()), False),
}

STORED = {
    "batch norm with fixed statistics": (normalised(settled_batch_norm), "flatten"),
    "flipped by a pre-hook": (
        changed(linear, lambda layer: layer.register_forward_pre_hook(lambda _, x: x[0].flip(-1) + 1)),
        "flip",
    ),
    "in place": (after(lambda y: y.mul_(2).add_(torch.arange(CLASSES) / 8)), "mul_"),
    "blank penalty": (after(penalised), "getitem"),
    "forbidden classes": (after(forbidding), "setitem"),
    "masked with -inf": (after(lambda y: y.masked_fill(SEVEN.to(y.device), -torch.inf)), "masked_fill"),
    "centred": (before(lambda x: x - x.mean(-1, keepdim=True)), "mean"),
    "shuffled classes": (after(lambda y: y[..., list(range(CLASSES))[::-1]].roll(2, -1)), "getitem"),
    "one more class": (after(lambda y: functional.pad(y[..., 1:], (1, 0), value=0.5)), "pad"),
    "flattened": (lambda: Layer(lambda s, x: s.inner(x.reshape(-1, WIDTH)).view(*x.shape[:3], -1)), "reshape"),
    "time first": (lambda: Layer(lambda s, x: s.inner(x.transpose(0, 1).contiguous()).transpose(0, 1)), "transpose"),
    "einsum": (lambda: Layer(lambda s, x: torch.einsum("...h,vh->...v", x, s.inner.weight) + s.inner.bias), "einsum"),
    "convolution": (
        lambda: Layer(lambda s, x: s.inner(x.movedim(-1, 1)).movedim(1, -1), inner=nn.Conv2d(WIDTH, CLASSES, 1)),
        "movedim",
    ),
    "two heads": (
        lambda: Layer(
            lambda s, x: torch.cat([s.blank(x), s.inner(x).split([1, CLASSES - 1], -1)[1]], -1),
            blank=nn.Linear(WIDTH, 1),
        ),
        "split",
    ),
    "a fixed blank": (after(lambda y: torch.cat([torch.full_like(y[..., :1], 0.5), y[..., 1:]], -1)), "full_like"),
    "written into zeros": (lambda: Layer(written_into_zeros), "setitem"),
    "repeated units": (before(lambda x: x[..., :3].repeat(1, 1, 1, 2).repeat_interleave(2, -1)), "getitem"),
    "hidden layer": (lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(True), linear()), "relu in ReLU"),
    "layer norm": (lambda: nn.Sequential(nn.LayerNorm(WIDTH), linear()), "layer_norm in LayerNorm"),
    "batch norm": (normalised(lambda: nn.BatchNorm1d(WIDTH)), "flatten"),
    "instance norm": (lambda: nn.Sequential(nn.InstanceNorm2d(5), linear()), "instance_norm"),
    "scaled by the largest": (before(lambda x: x / x.abs().max()), "abs"),
    "log-softmax": (lambda: nn.Sequential(linear(), nn.LogSoftmax(-1)), "log_softmax"),
    "soft cap": (after(lambda y: 30 * torch.tanh(y / 30)), "tanh"),
    "distant clamp": (after(lambda y: y.clamp(-1e4, 1e4)), "clamp"),
    "square": (before(lambda x: x * x), "mul"),
    "rounded": (before(lambda x: x + ((4 * x).round() / 4 - x).detach()), "round"),
    "rounded by a cast": (before(lambda x: x + (x.to(torch.float8_e4m3fn).to(x.dtype) - x).detach()), "applies to"),
    "a branch on a value": (after(lambda y: 2 * y if y.sum().item() > 0 else y / 2), "sum"),
    "across frames": (after(lambda y: y.cumsum(1)), "cumsum"),
    "across labels": (after(lambda y: y - y.mean(2, keepdim=True) / 2), "mean"),
    "frames reversed": (after(lambda y: y.flip(1)), "flip"),
    "less the first frame": (after(lambda y: y - y[:, :1] / 2), "sub"),
    "cells mixed with classes": (after(lambda y: y.reshape(2, CLASSES, 5, 4).movedim(1, -1)), "reshape"),
    "cells in another order": (after(lambda y: y.view(2, 4, 5, CLASSES).transpose(1, 2)), "view"),
    "a bias for each utterance": (after(lambda y: y + torch.randn(2, 1, 1, CLASSES).to(y)), "add"),
    "a scale for each frame": (after(lambda y: y * torch.linspace(1, 2, 5).to(y)[:, None, None]), "mul"),
    "one frame changed in place": (after(first_frame_scaled), "getitem"),
    "changed through a view": (after(rectified_through_a_view), "view"),
    "wide convolution": (lambda: nn.Sequential(nn.Conv2d(5, 5, 3, padding=1), linear()), "conv2d"),
    "dropout": (lambda: nn.Sequential(nn.Dropout(0.3), linear()), "dropout in Dropout.*single adapter"),
    "noise": (before(lambda x: x + torch.randn_like(x) / 100), "randn_like"),
    "dropout in a new adapter": (lambda: Adapted(lambda x: functional.dropout(x, 0.3), new=True), "dropout"),
    "relu in a new adapter": (lambda: Adapted(torch.relu, new=True), "relu"),
    "quantisation-aware": (qat, "FakeQuantize"),
    "a weight that clips": (
        lambda: Layer(lambda s, x: functional.linear(x, s.inner.weight.as_subclass(Clipping))),
        "lin",
    ),
    "spectral_norm, then a curve": (lambda: spectral(nn.Tanh()), "tanh"),
    "counting, then a curve": (counting(torch.tanh), "tanh"),
    "counting, then reversed": (counting(Reversed.apply), "custom autograd function"),
    "input reversed": (before(Reversed.apply), "custom autograd function"),
    "output reversed": (after(Reversed.apply), "custom autograd function"),
    "penalised, then reversed": (after(lambda y: Reversed.apply(penalised(y))), "getitem"),
    "hooked, then reversed": (after(lambda y: Reversed.apply(with_tensor_hook(y))), "register_hook"),
    "a function in place": (after(RectifiedInPlace.apply), "custom autograd function"),
    "a product of its own": (lambda: Layer(lambda s, x: HalvedProduct.apply(x, s.inner.weight)), "custom autograd"),
    "partly detached": (before(lambda x: 0.1 * x + 0.9 * x.detach()), "detach"),
    "data": (before(lambda x: 0.1 * x + 0.9 * x.data), "data"),
    "a branch without gradients": (lambda: Layer(lambda s, x: s.inner(x) + torch.no_grad()(s.inner)(x)), "linear"),
    "hook on the input": (before(with_tensor_hook), "register_hook"),
    "hook on the input, afterwards": (changed(Adapted, hook_input_afterwards), "register_hook"),
    "hook on a curve's input, afterwards": (changed(after(torch.tanh), hook_input_afterwards), "tanh"),
    "scaled by its slope": (lambda: Layer(scaled_by_its_slope), "sum"),
    "hook on a view": (before(lambda x: with_tensor_hook(x.view(-1, WIDTH)).view_as(x)), "view"),
    "a running mean": (lambda: Layer(centred_by_a_running_mean), "detach"),
    "clamped after use": (after(clamped_after_use), "data"),
    "binarised": (before(binarised), "view"),
    "reshaped in place": (after(reshaped_in_place), "unsqueeze"),
    "one unit's cells shuffled": (before(lambda x: x + x[..., :1].transpose(1, 2).reshape(2, 5, 4, 1)), "getitem"),
    "hook on the output": (after(with_tensor_hook), "register_hook"),
    "backward hook": (
        changed(linear, lambda layer: layer.register_full_backward_hook(lambda _, grads, __: (grads[0] / 10,))),
        "backward hook.*remove that hook",
    ),
    "script": (lambda: nn.Sequential(torch.jit.script(linear())), "applies (a script|forward)"),
    "scripted function": (before(lambda x: x * (2 + torch.jit.script(scripted_mean)(x))), "mean"),
    "compiled curve": (lambda: torch.compile(nn.Sequential(linear(), nn.Tanh()), backend="eager"), "tanh"),
    "reentrant checkpoint": (checkpointed(Adapted, True), "reentrant checkpoint.*use_reentrant=False"),
    "checkpoint of a curve": (checkpointed(lambda: Layer(lambda s, x: s.inner(x) + s.inner(x.sin())), False), "sin"),
    "checkpoint of dropout": (checkpointed(lambda: nn.Sequential(nn.Dropout(0.3), linear()), False), "dropout"),
}
