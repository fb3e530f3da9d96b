"""Deferred logits: each rule's arguments, values that are made late, dropout's masks, and libraries that change."""

import functools
import gc
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from output_layers import CLASSES, WIDTH, Adapted, HalvedProduct, Layer, Reversed, after, before, linear
from test_joint_module import CURVED, TRANSCRIPTS, LatticeWatch, assert_same_step, module, step, unfused
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from cupy_rnnt.torch import _output_layer, rnnt_loss
from cupy_rnnt.torch._output_layer import Deferred, Hidden, logits_of, rules
from support.torch_steps import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:.*(cannot be fused|torch.jit|Casting complex)")

RAMP = torch.linspace(0.5, 2, CLASSES)
SQUARE = torch.linspace(-1, 1, CLASSES**2).sin().view(CLASSES, CLASSES)


def sides(frames=5, positions=4):
    return [torch.randn(2, length, WIDTH, requires_grad=True) for length in (frames, positions)]


def in_half(call):
    return lambda y, z: torch.autocast("cpu", torch.bfloat16)(call)(y)


# Each is a call on two deferred tensors, under the name of the rule that it tries. No argument has its default.
DEFERRED = {
    "linear": lambda y, z: functional.linear(y, SQUARE[:5]),
    "linear, bias": lambda y, z: functional.linear(input=y, weight=SQUARE, bias=RAMP),
    "linear, under autocast": in_half(lambda y: functional.linear(y, SQUARE, RAMP)),
    "matmul": lambda y, z: y @ SQUARE[:, :5],
    "matmul, a square matrix": lambda y, z: y @ SQUARE,
    "add": lambda y, z: y + z,
    "add, alpha": lambda y, z: torch.add(y, z, alpha=3),
    "add, alpha on a constant": lambda y, z: y.add(RAMP, alpha=-2),
    "add, to a constant": lambda y, z: torch.add(RAMP.double()[None], other=y, alpha=2),
    "add, one class to all": lambda y, z: y + z[..., 2:3],
    "sub": lambda y, z: y - 2,
    "sub, alpha": lambda y, z: torch.sub(y, z, alpha=3),
    "sub, from a constant": lambda y, z: RAMP - y,
    "__rsub__": lambda y, z: 2 - y,
    "mul": lambda y, z: y * 3,
    "mul, a constant first": lambda y, z: RAMP * y,
    "neg": lambda y, z: -y,
    "div": lambda y, z: y / RAMP,
    "cat": lambda y, z: torch.cat([z[..., :2], y], dim=-1),
    "cat, dim": lambda y, z: torch.cat((y, z), 3),
    "dropout, p": lambda y, z: functional.dropout(y, p=0.0),
    "dropout, training": lambda y, z: functional.dropout(y, training=False),
    "to": lambda y, z: y.to("cpu", torch.float64),
    "to, like another": lambda y, z: y.to(RAMP.bfloat16()),
    "to, copy": lambda y, z: y.to(copy=True),
    "type": lambda y, z: y.type(torch.float64),
    "type_as": lambda y, z: y.type_as(z.double()),
    **{name: lambda y, z, name=name: getattr(y, name)() for name in ("double", "half", "bfloat16", "cpu", "clone")},
    "float": lambda y, z: y.double().float(),
    "contiguous": lambda y, z: y[..., 1:].contiguous(),
    "__getitem__, classes": lambda y, z: y[..., 1:-1][..., 2:9:3],
    "__getitem__, classes of every other": lambda y, z: y[..., ::2][..., 1:6:2],
    "__getitem__, frames": lambda y, z: y[:, :3],
    "narrow, classes": lambda y, z: y.narrow(3, 2, 5),
    "narrow, frames": lambda y, z: torch.narrow(y, dim=1, start=0, length=torch.tensor(2)),
    "squeeze": lambda y, z: y.squeeze(2),
}
# The same rules, with an argument that they must refuse.
REFUSED = {
    "linear, a vector": lambda y, z: functional.linear(y, RAMP),
    "linear, a bias for each position": lambda y, z: functional.linear(y, SQUARE, SQUARE[:4]),
    "matmul, a matrix for each frame": lambda y, z: y @ SQUARE.expand(5, -1, -1).cumsum(0),
    "matmul, on the left": lambda y, z: SQUARE[:4, :4] @ y,
    "add, a constant for each position": lambda y, z: y + SQUARE[:4],
    "add, one more axis": lambda y, z: y + RAMP.view(1, 1, 1, 1, -1),
    "add, other frames": lambda y, z: y + z[:, :1],
    "add, alpha as a tensor": lambda y, z: torch.add(y, z, alpha=torch.tensor(3.0)),
    "mul, two of them": lambda y, z: y * z,
    "mul, complex": lambda y, z: (y * torch.tensor(1 + 2j)).imag,
    "div, rounding_mode": lambda y, z: torch.div(y, 0.1, rounding_mode="floor"),
    "div, by one of them": lambda y, z: RAMP / y,
    "cat, dim": lambda y, z: torch.cat([y, z], 1),
    "cat, the default dim": lambda y, z: torch.cat([y, z]),
    "cat, a constant": lambda y, z: torch.cat([y, torch.ones(2, 5, 4, 1)], -1),
    "dropout": lambda y, z: functional.dropout(y, 1.0),
    "to, integers": lambda y, z: (9 * y).to(torch.int64) * z,
    "to, memory_format": lambda y, z: y.to(memory_format=torch.channels_last),
    "clone, memory_format": lambda y, z: y.clone(memory_format=torch.channels_last),
    "contiguous, memory_format": lambda y, z: y.contiguous(memory_format=torch.channels_last),
    "float, after rounding": lambda y, z: y.bfloat16().clone().float(),
    "__getitem__, later frames": lambda y, z: y[:, 1:],
    "__getitem__, every other frame": lambda y, z: y[:, ::2],
    "__getitem__, utterances": lambda y, z: y[:1],
    "__getitem__, positions": lambda y, z: y[:, :, :3],
    "__getitem__, a list": lambda y, z: y[..., [0, 1]],
    "__getitem__, nothing": lambda y, z: torch.cat([y[..., :0], z], -1),
    "narrow, start": lambda y, z: y.narrow(1, 1, 2),
    "narrow, dim": lambda y, z: y.narrow(2, 0, 2),
    "squeeze, an axis of one": lambda y, z: y[..., :1].squeeze(),
}


def both_ways(call):
    """The call's result on deferred tensors and on ordinary ones, and the hidden layer's values."""
    torch.manual_seed(0)
    layer, given = Layer(lambda self, x: call(self.inner(x), self.other(x)), other=linear()), sides()
    hidden = torch.tanh(given[0][:, :, None] + given[1][:, None])
    return logits_of(layer, Hidden(*given, "tanh", owner=layer)), layer(hidden), hidden, [*given, *layer.parameters()]


def assert_same_values(actual, expected, leaves, tolerance=1e-5):
    assert actual.shape == expected.shape
    weights = torch.randn(expected.shape)
    options = {"retain_graph": True, "materialize_grads": True}
    gradients = [torch.autograd.grad((result * weights).sum(), leaves, **options) for result in (actual, expected)]
    torch.testing.assert_close(actual.double(), expected.double(), rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=10 * tolerance)


@pytest.mark.parametrize("name", DEFERRED)
def test_a_rule_gives_the_map_of_its_call(name):
    actual, expected, hidden, leaves = both_ways(DEFERRED[name])
    assert isinstance(actual, Deferred) and (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    encoder_out, _, weight, bias, *_ = _output_layer.fused_inputs(actual)
    mapped = functional.linear(hidden[:, : encoder_out.shape[1]].to(weight), weight, bias)
    assert_same_values(mapped, expected, leaves, max(1e-5, 4 * torch.finfo(expected.dtype).eps))
    assert_same_values(actual, expected, leaves)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("name", REFUSED)
def test_a_rule_refuses_what_it_cannot_follow(name):
    actual, expected, _, leaves = both_ways(REFUSED[name])
    assert type(actual) is torch.Tensor and actual.stride() == expected.stride()
    assert_same_values(actual, expected, leaves)


def test_every_rule_is_tried():
    assert {name.partition(",")[0] for name in DEFERRED} == rules.RULES.keys() - {"cuda"}


@pytest.mark.parametrize("operation", [torch.add, torch.sub, torch.mul, torch.div])
def test_a_result_is_written_to_out(operation):
    def written(y, z):
        operation(y, RAMP, out=z)
        return z

    with torch.no_grad():
        torch.testing.assert_close(*both_ways(written)[:2])


def test_joined_classes_are_written_to_out():
    def written(y, z):
        torch.cat([y[..., 3:], y[..., :3]], -1, out=z)
        return z

    with torch.no_grad():
        torch.testing.assert_close(*both_ways(written)[:2])


def deferred_by(layer):
    return logits_of(layer, Hidden(*sides(), "relu", owner=layer))


@pytest.mark.parametrize(
    ("share", "drop", "kind"),
    [
        (0.5, lambda x: functional.dropout(x, 0.5), Deferred),
        (0.5, lambda x: functional.dropout(x, 0.5, inplace=True), torch.Tensor),
        (0.5, lambda x: functional.dropout(x, 0.4), torch.Tensor),
        (0.5, lambda x: functional.dropout(x + 1, 0.5), torch.Tensor),
        (1.0, lambda x: functional.dropout(x, 1.0), torch.Tensor),
    ],
)
def test_only_the_adapters_own_dropout_of_the_hidden_layer_is_deferred(share, drop, kind):
    assert type(deferred_by(Layer(lambda self, x: self.inner(drop(x)), lora_dropout=nn.Dropout(share)))) is kind


def test_what_is_not_deferred_once_the_layer_has_returned():
    hidden = deferred_by(Layer(lambda self, x: x, lora_dropout=nn.Dropout(0.5)))
    assert type(functional.dropout(hidden, 0.5)) is torch.Tensor
    assert type(torch.cat([deferred_by(nn.Identity())] * 2, -1)) is torch.Tensor
    first, second = (deferred_by(linear()) for _ in range(2))
    total = first + second
    assert type(total) is torch.Tensor and torch.equal(total, first.detach() + second.detach())
    assert type(2 * _output_layer.log_softmax(deferred_by(linear()))) is torch.Tensor


def test_a_cast_chooses_the_weights_type_and_device():
    assert isinstance(deferred_by(after(torch.Tensor.bfloat16)()).float(), Deferred)  # As NeMo's loss widens them.
    assert deferred_by(linear()).to("meta").is_meta
    layer = after(lambda y: y.double() + 1e-12)()
    assert torch.equal(_output_layer.fused_inputs(deferred_by(layer)).bias, layer.bias.double() + 1e-12)


def split_at_a_tensor(logits):
    first, rest = logits.tensor_split(torch.tensor([2]), -1)
    return torch.cat([3 * first, rest], -1)


def written_to(logits):
    """The write is kept only where PyTorch's own strides let ``reshape`` make a view."""
    logits.reshape(-1, CLASSES)[:, 0] -= 2
    return logits.view(-1, CLASSES).view(logits.shape)


def convolved(self, hidden):
    return written_to(self.mix(self.inner(hidden).permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


def split_by_a_list_that_changes(logits):
    sizes = [4, CLASSES - 4]
    first, rest = logits.split(sizes, -1)
    sizes.reverse()
    return torch.cat([first.tanh(), rest], -1)


def with_arguments_that_change(logits):
    bound, index, factor, shape = torch.tensor(4), np.array(8), torch.tensor(2.0), [2, 5, 4, CLASSES]
    parts = [logits[..., :bound] * 2, logits.narrow(-1, 0, bound), logits[..., index:]]
    joined = torch.cat(parts, -1) + factor
    for argument in (bound, index, factor):
        argument += 1
    parts.reverse()
    viewed = joined.view(shape)
    shape.reverse()
    return viewed.tanh()


def with_a_hook_on_an_expanded_bias(self, hidden):
    bias = self.inner.bias.expand(*hidden.shape[:3], CLASSES)
    bias.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    return functional.linear(hidden, self.inner.weight) + bias


def hooked_between_changes(hidden):
    changing = hidden * 1
    changing.mul_(0.5)
    doubled = changing * 2
    changing.register_hook(lambda gradient: 2 * gradient)
    changing.mul_(0.5)
    return doubled + changing


def with_a_penalty_on_its_slope(self, hidden):
    logits = HalvedProduct.apply(2 * hidden, self.inner.weight)
    (slope,) = torch.autograd.grad(logits.square().sum(), hidden, create_graph=True)
    return logits * slope.square().mean()


def logged_after(use):
    def formula(self, hidden):
        logits = use(self, hidden)
        self.mean = hidden.detach().mean()
        return logits

    return lambda: Layer(formula)


def by_jvp(self, hidden):
    one = torch.ones(())
    return sum(torch.func.jvp(lambda scale: self.inner(hidden) * scale, (one,), (one,)))


def transposed_in_place(logits):
    part = logits[:, :4, :, :4]  # As many frames as positions, so that no shape would show a mistake.
    part.transpose_(1, 2)
    return logits * Reversed.apply(part)[0, 1, 2, 3]


def hooked_after_a_function(hidden):
    reversed_ = Reversed.apply(2 * hidden)
    hidden.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return reversed_ + hidden


def selectively(function, *given):
    """Backward is handed the products of the first run, in their order."""
    keep = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    )
    return checkpoint(function, *given, use_reentrant=False, context_fn=keep)


def read_in_a_selective_checkpoint(self, hidden):
    return selectively(lambda logits: functional.linear(logits.tanh(), SQUARE, RAMP).sin(), self.inner(hidden))


def read_after_a_selective_checkpoint(self, hidden):
    return selectively(lambda x: self.inner(x) @ (self.inner.weight.sin() @ self.inner.weight.T), hidden).sin()


AWKWARD = {
    "read in a selective checkpoint": lambda: Layer(read_in_a_selective_checkpoint),
    "read after a selective checkpoint": lambda: Layer(read_after_a_selective_checkpoint),
    "a sparse weight": lambda: Layer(lambda self, x: functional.linear(x, self.inner.weight.to_sparse())),
    "split at a tensor": after(split_at_a_tensor),
    "written after a convolution": lambda: Layer(convolved, mix=nn.Conv2d(CLASSES, CLASSES, 1)),
    "written after a scaled transpose": after(lambda y: written_to((2 * y.transpose(1, 2)).transpose(1, 2))),
    "split by a list that changes": after(split_by_a_list_that_changes),
    "arguments that change": after(with_arguments_that_change),
    "a hook on an expanded bias": lambda: Layer(with_a_hook_on_an_expanded_bias),
    "a hook between two changes": before(hooked_between_changes),
    "a hook after a function": before(hooked_after_a_function),
    "a penalty on its slope": lambda: Layer(with_a_penalty_on_its_slope),
    "saved, then logged": logged_after(lambda self, x: HalvedProduct.apply(x, self.inner.weight)),
    "checkpointed, then logged": logged_after(lambda self, x: checkpoint(self.inner, x, use_reentrant=True)),
    "zeros like it": after(lambda y: y * (2 + torch.zeros_like(y).requires_grad)),
    "jvp": lambda: Layer(by_jvp),
    "transposed in place": after(transposed_in_place),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_values_that_are_made_late_are_pytorchs_own(name):
    assert_same_step(step(AWKWARD[name], module()), step(AWKWARD[name], unfused))


def test_a_layer_may_change_the_hidden_layer_in_place():
    """Unfused, that is an error, because the backward of tanh reads its own result."""
    assert_same_step(step(before(lambda x: x.mul_(3)), module()), step(before(lambda x: 3 * x), unfused))


def test_a_hook_is_called_although_the_logits_then_change_in_place():
    """Unfused, the result of a linear map with a bias is a view, and PyTorch then drops its hooks."""

    def hooked_before(change):
        return after(lambda y: (y.register_hook(lambda gradient: gradient / 10), change(y))[1])

    assert_same_step(step(hooked_before(torch.relu_), module()), step(hooked_before(torch.relu), unfused))


def test_saved_tensors_may_be_offloaded_and_used_twice():
    def twice(loss):
        def run(*given):
            with torch.autograd.graph.save_on_cpu():
                value = loss(*given)
            value.backward(retain_graph=True)
            return value

        return run

    for make in (Adapted, CURVED):
        assert_same_step(step(make, twice(module())), step(make, twice(unfused)))


def test_the_profiler_records_a_deferred_step_quietly(capfd):
    with torch.profiler.profile(record_shapes=True):
        step(Adapted, module())
    assert "Exception" not in capfd.readouterr().err


def test_a_weight_that_is_used_again_under_the_same_autocast_gets_that_gradient():
    """Older PyTorch caches a parameter's cast even if it was made without gradients."""
    layer, (encoder, predictor) = nn.Sequential(linear()), sides()
    with torch.autocast("cpu", torch.bfloat16):
        module()(encoder, predictor, layer, *TRANSCRIPTS)
        layer(encoder).sum().backward()
    assert torch.equal(layer[0].bias.grad, torch.full((CLASSES,), 10.0))


def test_frozen_inputs_and_a_change_without_gradients():
    def formula(self, hidden):
        copy = hidden.clone()
        first = copy[..., :1]
        copy += self.shift
        with torch.no_grad():
            first.mul_(0.5)
        return self.inner(copy)

    def frozen(loss):
        return lambda encoder, predictor, *rest: loss(encoder.detach(), predictor.detach(), *rest)

    def make():
        return Layer(formula, shift=nn.Parameter(torch.ones(WIDTH)))

    assert_same_step(step(make, frozen(module())), step(make, frozen(unfused)))


def test_a_penalty_on_a_gradient_that_passes_a_custom_function():
    def penalised(loss):
        def both(encoder, predictor, layer, *transcripts):
            kept = []
            layer.register_forward_hook(lambda *given: kept.append(given[-1]))
            value = loss(encoder, predictor, layer, *transcripts)
            slopes = torch.autograd.grad(kept[0].square().sum(), [encoder, layer.inner.weight], create_graph=True)
            return value + sum(slope.square().mean() for slope in slopes) / 1e4

        return both

    def make():
        return Layer(lambda self, x: Reversed.apply(self.inner(x)))

    assert_same_step(step(make, penalised(module())), step(make, penalised(unfused)))


def test_a_function_of_a_tensor_that_was_detached_in_place_is_an_error():
    with pytest.raises(RuntimeError, match=r"after detach_\(\). Use detach\(\)"):
        step(after(lambda y: Reversed.apply(y.detach_())), module())


def test_a_forbidden_class_with_no_linear_map():
    encoder, predictor = sides()
    encoder = encoder.masked_fill(torch.arange(WIDTH) == 7, -torch.inf)
    expected = rnnt_loss(encoder[:, :, None] + predictor[:, None], *TRANSCRIPTS, blank=0, reduction="sum")
    with pytest.warns(UserWarning, match="no linear map"):
        assert module(activation="identity")(encoder, predictor, nn.Identity(), *TRANSCRIPTS) == expected < torch.inf


class DoublingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return 2 * result if function is functional.linear else result


def test_a_plain_layer_under_a_function_mode():
    with DoublingMode():
        assert_same_step(step(linear, module()), step(linear, unfused))
    with torch.device("cpu"), LatticeWatch() as watch:
        step(linear, module())
    assert not watch.seen


@pytest.mark.parametrize(("owner", "name"), [(nn.Linear, "forward"), (nn.Linear, "__call__"), (functional, "linear")])
def test_a_plain_layer_that_is_patched(owner, name, monkeypatch):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: 3 * original(*given))
    assert_same_step(step(linear, module()), step(linear, unfused))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, TypeError, KeyError])
def test_an_error_in_a_rule_is_not_swallowed(error, monkeypatch):
    def broken(input, other):
        raise error

    monkeypatch.setitem(rules.RULES, "mul", broken)
    with LatticeWatch() as watch, pytest.raises(error):
        step(after(lambda y: 2 * y), module())
    assert not watch.seen


def test_values_that_could_not_be_made_can_be_asked_for_again(monkeypatch):
    actual, expected, _, leaves = both_ways(DEFERRED["add"])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setitem(_output_layer.ACTIVATIONS, "tanh", lambda _: 1 / 0)
        actual.sum()
    assert_same_values(actual, expected, leaves)


@pytest.mark.parametrize("make", [Adapted, CURVED])
def test_a_step_is_freed_without_the_garbage_collector(make):
    step(make, module())
    layer, kept = make(), []
    layer.register_forward_pre_hook(lambda _, given: kept.append(weakref.ref(given[0].form.hidden)))
    gc.disable()
    try:
        module()(*sides(), layer, *TRANSCRIPTS).backward()
        assert kept[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("seed", [None, -3])
@pytest.mark.parametrize("banded", [False, True])
@pytest.mark.parametrize(("dropout", "lora_dropout"), [(0.4, 0), (0, 0.3), (0.4, 0.3)])
def test_a_step_has_one_mask_whoever_reads_its_logits_and_whenever(dropout, lora_dropout, banded, seed):
    band = {"band_starts": torch.tensor([[0, 0, 1, 1, 2], [0, 1, 1, 1, 1]])} if banded else {}

    def loss_when_read(when):
        def loss(encoder, predictor, layer, *transcripts):
            kept = []
            layer.register_forward_hook(lambda *given: kept.append(given[-1].sin() if when == "at once" else given[-1]))
            joint_loss = module(dropout=dropout, band_width=2 if banded else None)
            value = joint_loss(encoder, predictor, layer, *transcripts, seed=seed, **band)
            return rnnt_loss(kept[0], *transcripts, blank=0, reduction="sum", **band) if when == "afterwards" else value

        return step(lambda: Adapted(lora_dropout=lora_dropout), loss)

    with LatticeWatch() as watch:
        fused = loss_when_read("never")
    assert not watch.seen
    assert_same_step(loss_when_read("at once"), fused)
    assert_same_step(loss_when_read("afterwards"), fused)


def test_the_mask_of_stored_logits_does_not_change_with_the_padding():
    (encoder, predictor), layer, loss = sides(8, 6), CURVED(), module(dropout=0.5)
    padded = loss(encoder, predictor, layer, [[1, 2, 3, 0, 0], [4, 5, 0, 0, 0]], *TRANSCRIPTS[1:], seed=7)
    tight = [loss(encoder[:, :5], predictor[:, :4], layer, *TRANSCRIPTS, seed=seed) for seed in (7, 8)]
    assert padded.item() == pytest.approx(tight[0].item(), rel=1e-6) != tight[1].item()


def test_an_exported_step_draws_a_new_mask_at_each_call():
    class Joiner(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.loss = linear(), module(dropout=0.5)

        def forward(self, encoder, predictor, *transcripts):
            return self.loss(encoder, predictor, self.layer, *transcripts)

    given = *(side.detach() for side in sides()), *map(torch.tensor, TRANSCRIPTS)
    exported = torch.export.export(Joiner(), given).module()
    assert exported(*given) != exported(*given)


def test_a_second_call_of_an_adapter_drops_other_units():
    layer = Layer(lambda self, x: checkpoint(lambda x: self.inner(x) - self.inner(x), x, use_reentrant=False))
    layer.inner = Adapted(lora_dropout=0.5)
    logits = logits_of(layer, Hidden(*sides(), "tanh", owner=layer))
    (gradient,) = torch.autograd.grad(logits.sum(), layer.inner.up.weight)
    assert logits.any()
    assert_near([(gradient * layer.inner.up.weight).sum()], [logits.sum()], 1e-4)  # They are linear in that weight.


ZERO_LINEAR = """
import torch

class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, weight, bias):
        ctx.save_for_backward(input, weight)
        {}
        return output

    @staticmethod
    def backward(ctx, gradient):
        input, weight = ctx.saved_tensors
        return gradient @ weight, gradient.flatten(0, 2).T @ input.flatten(0, 2), gradient.sum((0, 1, 2))
"""


@pytest.mark.parametrize(
    ("body", "is_fused"),
    [
        ("output = input.matmul(weight.t()); output += bias", True),
        ("output = input.matmul(weight.t()); output.add_(bias)", True),
        ("output = input.matmul(2 * weight.t()); output += bias", False),
        ("weight = 2 * weight; output = input.matmul(weight.t()); output += bias", False),
        ("output = input.matmul(weight.t()); output += 2 * bias", False),
        ("output = input.matmul(weight.t()); output.add_(bias, alpha=2)", False),
        ("output = input.matmul(weight.t()) * 2; output += bias", False),
        ("output = (2 * input).matmul(weight.t()); output += bias", False),
    ],
)
def test_a_deepspeed_that_computes_something_else_gets_stored_logits(body, is_fused):
    """tests/toolkits has the real one."""
    library = types.ModuleType("deepspeed.runtime.zero.linear")
    exec(ZERO_LINEAR.format(body), vars(library))

    def make():
        return Layer(lambda self, x: library.Linear.apply(x, self.inner.weight, self.inner.bias))

    with LatticeWatch() as watch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = step(make, module())
    assert is_fused != any("cannot be fused" in str(warning.message) for warning in caught)
    assert not (is_fused and watch.seen)
    assert_same_step(actual, step(make, unfused))
