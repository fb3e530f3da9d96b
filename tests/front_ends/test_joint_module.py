"""``JointRNNTLoss`` against the layer's own logits, whatever the layer is."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from cupy_rnnt import TDT
from cupy_rnnt.toolkits import fuse
from cupy_rnnt.torch import JointRNNTLoss, joint_rnnt_loss
from support.reference import by_recursion
from support.torch_steps import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|torch.jit)")

WIDTH, CLASSES = 12, 21  # As many classes as the layer is given rows, so that no weight is taken for an input.
TRANSCRIPTS = [[1, 2, 3], [4, 5, 0]], [5, 3], [3, 2]
LOSS = JointRNNTLoss(blank=0, activation="tanh", reduction="sum")


def linear(bias=True):
    return nn.Linear(WIDTH, CLASSES, bias)


class Adapted(nn.Linear):
    """LoRA, whose ``weight`` is the frozen part."""

    def __init__(self, between=None, new=False):
        super().__init__(WIDTH, CLASSES)
        self.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 2, False), between or nn.Identity(), nn.Linear(2, CLASSES, False))
        if new:
            nn.init.zeros_(self.adapter[2].weight)

    def forward(self, hidden):
        return super().forward(hidden) + self.adapter(hidden)


def hooked(change):
    layer = linear()
    layer.register_forward_hook(lambda _, inputs, output: change(output))
    return layer


def pre_hooked():
    layer = linear()
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(-1) + 1)
    return layer


def replaced():
    layer = linear()
    layer.forward = lambda hidden: 3 * nn.Linear.forward(layer, hidden)
    return layer


def masked(value):
    return hooked(lambda output: output.index_fill(-1, torch.tensor([7], device=output.device), value))


def with_backward_hook():
    layer = linear()
    layer.register_full_backward_hook(lambda _, grads, __: (grads[0] / 10,))
    return layer


def rounding():
    layer = linear()
    layer.register_forward_pre_hook(lambda _, inputs: (4 * inputs[0]).round() / 4)
    return layer


AFFINE = {
    "four axes": lambda: hooked(lambda output: torch.einsum("btuv->btuv", output)),
    "compiled": lambda: torch.compile(linear(), backend="eager"),
    "linear": linear,
    "no bias": lambda: linear(False),
    "lora": Adapted,
    "new lora": lambda: Adapted(new=True),
    "idle dropout": lambda: Adapted(nn.Dropout(0.5)).eval(),
    "hook": lambda: hooked(lambda output: output / 2 + 1),
    "pre-hook": pre_hooked,
    "forward": replaced,
    "-inf": lambda: masked(-torch.inf),
    "-1e9": lambda: masked(-1e9),
    "weight_norm": lambda: parametrizations.weight_norm(linear()),
    "old weight_norm": lambda: nn.utils.weight_norm(linear()),
    "spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "old spectral_norm": lambda: nn.utils.spectral_norm(linear()),
    "pruned": lambda: prune.l1_unstructured(linear(), "weight", 0.5),
    "two layers": lambda: nn.Sequential(nn.Linear(WIDTH, 5), nn.Linear(5, CLASSES)),
    "script": lambda: nn.Sequential(torch.jit.script(linear())),
}
NOT_AFFINE = {
    "hidden layer": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), linear()),
    "norm": lambda: nn.Sequential(nn.LayerNorm(WIDTH), linear()),
    "log-softmax": lambda: nn.Sequential(linear(), nn.LogSoftmax(-1)),
    "dropout": lambda: nn.Sequential(nn.Dropout(0.1), linear()),
    "dropout in a new adapter": lambda: Adapted(nn.Dropout(0.1), new=True),
    "relu in a new adapter": lambda: Adapted(nn.ReLU(), new=True),
    "soft cap": lambda: hooked(lambda output: 30 * torch.tanh(output / 30)),
    "abs": lambda: hooked(torch.abs),
    "log": lambda: hooked(torch.log),
    "across frames": lambda: hooked(lambda output: output.cumsum(1)),
    "across labels": lambda: hooked(lambda output: output.cumsum(2)),
    "distant clamp": lambda: hooked(lambda output: output.clamp(-200, 200)),
    "backward hook": with_backward_hook,
    "tuple": lambda: hooked(lambda output: (output,)),
    "other shape": lambda: hooked(lambda output: output.sum(1)),
}


def step(make, loss, device="cpu", dtype=torch.float32):
    """The loss, and the gradients of both inputs and of every trained parameter."""
    torch.manual_seed(0)
    layer = make().to(device, dtype)
    sides = [torch.randn(2, length, WIDTH).to(device, dtype).requires_grad_() for length in (5, 4)]
    value = loss(*sides, layer, *TRANSCRIPTS)
    leaves = [*sides, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    return value.detach(), *torch.autograd.grad(value, leaves)


def unfused(encoder, predictor, layer, *transcripts, topology="regular"):
    logits = layer(torch.tanh(encoder[:, :, None] + predictor[:, None]))
    return by_recursion(logits, *transcripts, blank=0, topology=topology).sum()


@pytest.mark.parametrize("name", AFFINE)
def test_any_affine_layer(torch_backend, name):
    with torch_backend.active():
        assert_near(step(AFFINE[name], LOSS, torch_backend.device), step(AFFINE[name], unfused), 1e-5)


def test_float64_keeps_its_precision():
    assert_near(step(Adapted, LOSS, dtype=torch.float64), step(Adapted, unfused, dtype=torch.float64), 1e-12)


def test_a_hook_on_every_module():
    with nn.modules.module.register_module_forward_hook(lambda m, _, out: 2 * out if type(m) is nn.Linear else None):
        assert_near(step(linear, LOSS), step(linear, unfused), 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types(dtype):
    exact = step(Adapted, unfused)
    assert_near(step(Adapted, LOSS, dtype=dtype), exact, 3 * torch.finfo(dtype).eps)
    assert_near(step(Adapted, torch.autocast("cpu", dtype)(LOSS)), exact, 1e-5)  # The layer is read in float32.


def test_a_layer_that_needs_autocast():
    def loss(encoder, predictor, layer, *transcripts):
        layer.adapter.bfloat16()
        with torch.autocast("cpu", torch.bfloat16):
            return LOSS(encoder, predictor, layer, *transcripts)

    assert_near(step(Adapted, loss), step(Adapted, unfused), 3 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_in_a_large_layer_is_not_taken_for_a_curve(dtype):
    torch.manual_seed(0)
    layer = nn.Sequential(nn.Linear(320, 8), nn.Linear(8, 1000)).to(dtype)
    nn.init.normal_(layer[1].bias, -5, 3)
    sides = torch.randn(2, 5, 320).to(dtype), torch.randn(2, 4, 320).to(dtype)
    expected = unfused(*(side.float() for side in sides), copy.deepcopy(layer).float(), *TRANSCRIPTS)
    assert LOSS(*sides, layer, *TRANSCRIPTS).item() == pytest.approx(expected.item(), rel=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NOT_AFFINE)
def test_any_other_layer_is_refused(name, dtype):
    with pytest.raises(ValueError, match=r"output_layer must be affine.*call rnnt_loss"):
        step(NOT_AFFINE[name], LOSS, dtype=dtype)


def test_a_layer_that_rounds_its_input_is_refused():
    with pytest.raises(ValueError, match="must be affine"):
        step(rounding, LOSS)


def test_a_float16_bias_may_mask_a_class():
    def make():
        layer = hooked(torch.clone)
        layer.weight.data[7], layer.bias.data[7] = -1, torch.finfo(torch.float16).min
        return layer

    assert_near(step(make, LOSS, dtype=torch.float16)[:1], step(make, unfused)[:1], 2e-3)


def test_a_nan_weight_is_a_nan_loss():
    def broken():
        layer = Adapted()
        layer.weight[3, 3] = torch.nan
        return layer

    assert step(broken, LOSS)[0].isnan()


def test_the_layer_is_called_once_and_nothing_is_left_behind():
    calls = []
    layer = nn.Sequential(hooked(calls.append))
    sides, state = (torch.zeros(2, 5, WIDTH), torch.zeros(2, 4, WIDTH)), torch.get_rng_state()
    LOSS(*sides, layer, *TRANSCRIPTS)
    assert (len(calls), len(layer[0]._forward_hooks), LOSS.state_dict()) == (1, 1, {})
    assert torch.equal(torch.get_rng_state(), state)


def test_dropout_follows_the_mode():
    loss = JointRNNTLoss(blank=0, activation="tanh", dropout=0.5, reduction="sum")

    def function(encoder, predictor, layer, *rest):
        options = {"blank": 0, "activation": "tanh", "dropout": 0.5, "reduction": "sum"}
        return joint_rnnt_loss(encoder, predictor, layer.weight, layer.bias, *rest, **options)

    assert_near(step(linear, loss), step(linear, function), 0)
    assert step(linear, loss)[0] != step(linear, LOSS)[0]
    assert_near(step(linear, loss.eval()), step(linear, unfused), 1e-5)


def test_options_are_the_functions_and_are_read_at_each_call():
    keywords = {**inspect.signature(JointRNNTLoss).parameters, **inspect.signature(LOSS.forward).parameters}
    for name, parameter in inspect.signature(joint_rnnt_loss).parameters.items():
        assert name in ("weight", "bias") or keywords[name].default == parameter.default, name
    loss = pickle.loads(pickle.dumps(LOSS))
    loss.topology = TDT([0, 1, 2], sigma=0.05)
    assert_near(step(Adapted, loss), step(Adapted, lambda *given: unfused(*given, topology=loss.topology)), 1e-5)


@pytest.mark.parametrize(("make", "whole"), [(linear, True), (Adapted, False)])
def test_compiled(make, whole):
    assert_near(step(make, torch.compile(LOSS, backend="aot_eager", fullgraph=whole)), step(make, unfused), 1e-5)


def test_mistakes_are_named():
    sides = torch.zeros(2, 5, WIDTH), torch.zeros(2, 4, WIDTH)
    with pytest.raises(TypeError, match=r"output_layer must be a torch\.nn\.Module; got Parameter"):
        LOSS(*sides, linear().weight, *TRANSCRIPTS)
    with pytest.raises(ValueError, match=r"encoder_out must be \[B, T, H\]"):
        LOSS(sides[0][0], sides[1], Adapted(), *TRANSCRIPTS)
    with pytest.raises(ValueError, match="activation must be one of"):
        JointRNNTLoss(blank=0, activation="cube")
    for model in (linear(), "parakeet"):
        with pytest.raises(TypeError, match=r"model must be a transducer of .*JointRNNTLoss"):
            fuse(model)
