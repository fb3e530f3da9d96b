"""``JointRNNTLoss`` gives the unfused step's loss, gradients and state, whatever the layer is."""

import concurrent.futures
import inspect
import pickle
import random
import threading
import warnings
from typing import NamedTuple

import pytest
import torch
from output_layers import CLASSES, FUSED, STORED, WIDTH, Adapted, Layer, after, before, checkpointed, linear
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from cupy_rnnt import TDT
from cupy_rnnt.compat.nemo import TDTLossNumba
from cupy_rnnt.toolkits import fuse
from cupy_rnnt.toolkits._joiner import affine_form
from cupy_rnnt.torch import JointRNNTLoss, _output_layer, _private, joint_rnnt_loss, rnnt_loss
from support.reference import by_recursion
from support.torch_steps import assert_near

pytestmark = pytest.mark.filterwarnings(
    "error:.*cannot be fused", "ignore:.*(weight_norm|torch.jit|quantiz|quant_min|num_features)"
)
every_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)

TRANSCRIPTS = [[1, 2, 3], [4, 5, 0]], [5, 3], [3, 2]
CURVED = STORED["soft cap"][0]


@pytest.fixture
def either_way():
    warnings.filterwarnings("ignore", ".*cannot be fused")


def module(**options):
    return JointRNNTLoss(**{"blank": 0, "activation": "tanh", "reduction": "sum", **options})


def unfused(encoder, predictor, layer, *transcripts, topology="regular", dropout=0.0):
    logits = layer(nn.functional.dropout(torch.tanh(encoder[:, :, None] + predictor[:, None]), dropout))
    return by_recursion(logits, *transcripts, blank=0, topology=topology).sum()


class Step(NamedTuple):
    results: list  # The loss, and the gradients of both inputs and of every parameter that got one.
    state: list  # The layer's, and the next random numbers.


def step(make, loss, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    random.seed(0)
    layer = make().to(device, dtype)
    sides = [torch.randn(2, length, WIDTH).to(device, dtype).requires_grad_() for length in (5, 4)]
    value = loss(*sides, layer, *TRANSCRIPTS)
    value.backward()
    gradients = [leaf.grad for leaf in (*sides, *layer.parameters()) if leaf.grad is not None]
    return Step([value.detach(), *gradients], [*layer.state_dict().values(), torch.rand(1) + random.random()])


def assert_same_step(actual, expected, tolerance=1e-5):
    assert_near(actual.results, expected.results, tolerance)
    torch.testing.assert_close(actual.state, expected.state, check_device=False)


def tolerance_of(dtype):
    return max(1e-5, 3 * torch.finfo(dtype).eps)


class LatticeWatch(TorchDispatchMode):
    """Sees the sum of the two sides, from which alone the logits can be made."""

    seen = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen |= isinstance(result, torch.Tensor) and result.shape[1:] == (5, 4, WIDTH)
        return result


@every_type
@pytest.mark.parametrize("name", FUSED)
def test_an_affine_layer_is_fused(name, dtype):
    with LatticeWatch() as watch:
        actual = step(FUSED[name], module(), dtype=dtype)
    assert not watch.seen
    assert_same_step(actual, step(FUSED[name], unfused, dtype=dtype), tolerance_of(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", STORED)
def test_any_other_layer_gets_stored_logits_and_one_warning(name, dtype):
    make, why = STORED[name]
    loss = module()
    with pytest.warns(UserWarning, match=f"JointRNNTLoss cannot be fused, since [^.]*{why}") as caught:
        actual = [step(make, loss, dtype=dtype) for _ in range(2)][1]
    assert ["To fuse it, " in str(w.message) for w in caught if "cannot be fused" in str(w.message)] == [True]
    assert_same_step(actual, step(make, unfused, dtype=dtype), tolerance_of(dtype))


def test_the_watch_sees_stored_logits():
    with pytest.warns(UserWarning, match="tanh"), LatticeWatch() as watch:
        step(CURVED, module())
    assert watch.seen


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("make", [linear, Adapted, FUSED["compiled"], FUSED["a class forbidden by a sum"], CURVED])
def test_every_backend(torch_backend, make):
    with torch_backend.active():
        assert_same_step(step(make, module(), torch_backend.device), step(make, unfused))


def test_float64_keeps_its_precision():
    assert_same_step(step(Adapted, module(), dtype=torch.float64), step(Adapted, unfused, dtype=torch.float64), 1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_half_layer_with_a_large_bias_is_read_exactly(dtype):
    layer = FUSED["a bias near -8"]().to(dtype)
    weight, bias = affine_form(layer, *torch.zeros(2, 1, 3, WIDTH, dtype=dtype))
    assert torch.equal(weight, layer.weight.float()) and torch.equal(bias, layer.bias.float())


def test_a_small_float16_gradient_does_not_underflow():
    def scaled(loss):
        return lambda *given: loss(*given) / 2**11

    exact = step(Adapted, scaled(unfused)).results
    assert_near(step(Adapted, scaled(module()), dtype=torch.float16).results[3:], exact[3:], 3e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype):
    cast = torch.autocast("cpu", dtype)
    assert_same_step(step(Adapted, cast(module())), step(Adapted, unfused))  # The layer is read in float32.
    with pytest.warns(UserWarning, match="cannot be fused"):
        assert_same_step(step(CURVED, cast(module())), step(CURVED, cast(unfused)), tolerance_of(dtype))


def test_a_layer_that_needs_autocast():
    def loss(encoder, predictor, layer, *transcripts):
        layer.up.bfloat16()
        with torch.autocast("cpu", torch.bfloat16):
            return module()(encoder, predictor, layer, *transcripts)

    assert_near(step(Adapted, loss).results, step(Adapted, unfused).results, tolerance_of(torch.bfloat16))


def test_rounding_through_a_half_type_is_not_left_out():
    make = before(lambda x: x.bfloat16().float())
    with pytest.warns(UserWarning, match="cannot be fused.*float"):
        assert_same_step(step(make, module()), step(make, unfused))


def test_products_of_lower_precision_are_no_obstacle(monkeypatch):
    class AsTF32(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
                args = [(factor.contiguous().view(torch.int32) & -(2**13)).view(torch.float32) for factor in args]
            return function(*args, **(kwargs or {}))

    with AsTF32():
        actual = step(Adapted, module())
    assert_same_step(actual, step(Adapted, unfused), 5e-3)


def test_a_hook_on_every_module():
    with nn.modules.module.register_module_forward_hook(lambda m, _, out: 2 * out if type(m) is nn.Linear else None):
        assert_same_step(step(linear, module()), step(linear, unfused))


def test_a_hook_that_keeps_the_logits_for_another_loss():
    def with_penalty(loss):
        def both(encoder, predictor, layer, *transcripts):
            kept = []
            layer.register_forward_hook(lambda _, inputs, output: kept.append((*inputs, output)))
            value = loss(encoder, predictor, layer, *transcripts)
            ((hidden, logits),) = kept
            with torch.no_grad():
                largest = logits.max()
            return value + logits.square().sum() / largest + hidden.abs().sum()

        return both

    assert_same_step(step(Adapted, with_penalty(module())), step(Adapted, with_penalty(unfused)))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("make", [linear, Adapted, CURVED, STORED["output reversed"][0]])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_round_the_loss(make, reentrant):
    def loss(*given):
        return checkpoint(module(), *given, use_reentrant=reentrant)

    assert_same_step(step(make, loss), step(make, unfused))


def test_a_hook_that_comes_after_the_fused_loss_is_an_error():
    layer, kept = linear(), []
    layer.register_forward_hook(lambda _, inputs, output: kept.append(inputs[0]))
    module()(torch.randn(2, 5, WIDTH, requires_grad=True), torch.randn(2, 4, WIDTH), layer, *TRANSCRIPTS)
    with pytest.raises(RuntimeError, match="gradient of a tensor in the joiner after it has been used"):
        kept[0].retain_grad()
    loss = module()(torch.randn(2, 5, WIDTH, requires_grad=True), torch.randn(2, 4, WIDTH), layer, *TRANSCRIPTS)
    with pytest.raises(RuntimeError, match=r"Call its retain_grad\(\) as soon as it is made"):
        torch.autograd.grad(loss + kept[1].sum(), kept[1])


def test_kept_logits_are_those_of_their_own_step_and_have_no_pointer():
    layer, kept, sides = linear(), [], (torch.randn(2, 5, WIDTH), torch.randn(2, 4, WIDTH))
    layer.register_forward_hook(lambda _, inputs, output: kept.append(output))
    for loss in (module(), unfused):
        loss(*sides, layer, *TRANSCRIPTS)
    layer.weight.data += 1
    if _private._refuse_reads:
        with pytest.raises(RuntimeError, match="no data pointer"):
            (other := torch.empty(0)).data = kept[0]
            other.sum()
    try:  # Some versions of PyTorch make the values first.
        assert torch.equal(torch.from_dlpack(torch.utils.dlpack.to_dlpack(kept[0])), kept[1])
    except RuntimeError as error:
        assert "data pointer" in str(error)
    assert torch.equal(*kept)


def test_a_layer_may_turn_autocast_off(monkeypatch):
    seen = []
    monkeypatch.setattr(
        _output_layer, "joint_rnnt_loss", lambda *_, **__: seen.append(torch.is_autocast_enabled("cpu"))
    )
    precise = Layer(lambda self, x: torch.autocast("cpu", enabled=False)(self.inner)(x.float()))
    with torch.autocast("cpu", torch.bfloat16):
        for layer in (precise, nn.Sequential(precise, nn.Linear(CLASSES, CLASSES)), Adapted()):
            module()(torch.randn(2, 5, WIDTH), torch.randn(2, 4, WIDTH), layer, *TRANSCRIPTS)
    assert seen == [False, False, True]


def test_threads_leave_the_compiler_on():
    graphs, layer = [], FUSED["compiled"]()
    sides = torch.randn(2, 5, WIDTH), torch.randn(2, 4, WIDTH)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: module()(*sides, layer, *TRANSCRIPTS).item(), range(16)))) == 1
    torch.compile(lambda x: x.sin() + 19, backend=lambda graph, _: graphs.append(graph) or graph)(sides[0])
    assert graphs


@pytest.mark.parametrize("reentrant", [False, True])
def test_omega_keeps_its_draw_under_a_checkpoint(reentrant):
    loss = TDTLossNumba(0, [0, 1, 2], "sum", omega=0.5)

    def gradients(run):
        random.seed(1)  # The first draw is below omega, and the second above.
        logits = torch.randn(2, 5, 4, 9, generator=torch.Generator().manual_seed(0)).requires_grad_()
        (run(loss, logits, *TRANSCRIPTS) + 2 * run(loss, logits, *TRANSCRIPTS)).backward()
        return [logits.grad, torch.tensor(random.random())]

    expected = gradients(lambda loss, *given: loss(*given))
    assert_near(gradients(lambda *given: checkpoint(*given, use_reentrant=reentrant)), expected)
    with pytest.raises(RuntimeError, match="omega would choose another loss"):
        gradients(lambda *given: checkpoint(*given, use_reentrant=reentrant, preserve_rng_state=False))


def slope_and_difference(loss, layer):
    """Along one direction, by autograd and from two values, with the same random state for all three."""
    torch.manual_seed(0)
    layer, encoder, predictor = layer().double(), *torch.randn(2, 2, 5, WIDTH, dtype=torch.float64)
    leaves = [encoder.requires_grad_(), *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    directions = [torch.randn_like(leaf) for leaf in leaves]

    def value_after(distance):
        for leaf, direction in zip(leaves, directions, strict=True):
            leaf.data += distance * direction
        torch.manual_seed(1)
        return loss(encoder, predictor[:, :4], layer, *TRANSCRIPTS)

    value_after(0).backward()
    slope = sum((leaf.grad * direction).sum() for leaf, direction in zip(leaves, directions, strict=True))
    return slope.item(), (value_after(1e-6) - value_after(-2e-6)).item() / 2e-6


def dropping_and_normalised():
    layer = Adapted(lora_dropout=0.3)
    nn.utils.parametrizations.weight_norm(layer.up)
    return layer


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "make", [dropping_and_normalised, STORED["dropout"][0], lambda: Adapted(torch.sin, lora_dropout=0.3)]
)
def test_a_checkpoint_sees_the_same_masks_again(make, reentrant):
    slope, difference = slope_and_difference(module(dropout=0.2), checkpointed(make, reentrant))
    assert slope == pytest.approx(difference, rel=1e-6)


def test_lora_dropout_is_fused_with_the_same_distribution():
    torch.manual_seed(0)
    layer, copies = Adapted(lora_dropout=0.3), 4000
    nn.init.normal_(layer.up.weight)
    encoder, predictor = (torch.randn(1, length, WIDTH).expand(copies, -1, -1) for length in (3, 2))
    transcripts = [[1]] * copies, [3] * copies, [1] * copies
    ours = module(reduction="none", dropout=0.1)(encoder, predictor, layer, *transcripts)
    logits = layer(nn.functional.dropout(torch.tanh(encoder[:, :, None] + predictor[:, None]), 0.1))
    theirs = rnnt_loss(logits, *transcripts, blank=0, reduction="none")
    assert abs(ours.mean() - theirs.mean()) < 4 * theirs.std() * (2 / copies) ** 0.5
    assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.06)
    assert_near(
        *(torch.autograd.grad(losses.mean(), [layer.up.weight, layer.down.weight]) for losses in (ours, theirs)), 0.04
    )
    slope, difference = slope_and_difference(module(), lambda: Adapted(lora_dropout=0.3))
    assert slope == pytest.approx(difference, rel=1e-6)


def test_threads_share_nothing():
    """Each waits inside the layer for the other, and only one of them leaves the fused path."""
    meeting, loss = threading.Barrier(2, timeout=60), module()

    def formula(self, hidden):
        logits = self.inner(hidden)
        meeting.wait()
        logits = logits.tanh() if len(hidden) == 1 else logits
        meeting.wait()
        return logits

    layer, sides = Layer(formula), (torch.randn(2, 5, WIDTH), torch.randn(2, 4, WIDTH))

    def run(loss, count):
        with LatticeWatch() as watch:
            value = loss(*(side[:count] for side in sides), layer, *(part[:count] for part in TRANSCRIPTS))
        return value.item(), watch.seen

    with pytest.warns(UserWarning, match="tanh"), concurrent.futures.ThreadPoolExecutor(2) as pool:
        ours, theirs = (list(pool.map(run, [each, each], [1, 2])) for each in (loss, unfused))
    assert [value for value, _ in ours] == pytest.approx([value for value, _ in theirs])
    assert [seen for _, seen in ours] == [True, False]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "name", ["lora", "heads joined", "blank penalty", "input reversed", "soft cap", "changed through a view"]
)
def test_evaluation(mode, name):
    layer, sides = FUSED.get(name, STORED.get(name, [None])[0])(), (torch.randn(2, 5, WIDTH), torch.randn(2, 4, WIDTH))
    with mode(), warnings.catch_warnings():
        warnings.simplefilter("error" if name in FUSED else "ignore")
        assert_near([module()(*sides, layer, *TRANSCRIPTS)], [unfused(*sides, layer, *TRANSCRIPTS)], 1e-5)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("make", [Adapted, FUSED["heads joined"], CURVED])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 3, 1), (2, 1, 3), (1, 4, 2), (0, 3, 2)], ids=str)
def test_axes_of_one_cell_and_of_none(make, sizes):
    batch, frames, positions = sizes
    layer, sides = CURVED() if not batch else make(), [torch.randn(batch, n, WIDTH) for n in (frames, positions)]
    transcripts = [torch.full(shape, n) for shape, n in (((batch, positions - 1), 1), ((batch,), frames))]
    transcripts.append(torch.full((batch,), positions - 1))
    expected = unfused(*sides, layer, *transcripts).item() if batch else 0
    assert module()(*sides, layer, *transcripts).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("make", [Adapted, CURVED])
def test_a_band(make):
    starts = torch.tensor([[0, 0, 1, 1, 2], [0, 1, 1, 9, -5]])

    def banded(encoder, predictor, layer, *transcripts):
        logits = layer(torch.tanh(encoder[:, :, None] + predictor[:, None]))
        inside = (torch.arange(4) - starts[..., None]).div(2, rounding_mode="floor") == 0
        scores = logits.log_softmax(-1).masked_fill(~inside[..., None], -torch.inf)
        return rnnt_loss(scores, *transcripts, blank=0, reduction="sum", from_log_probs=True)

    loss = module(band_width=2, chunk_bytes=2**20, min_occupancy=0)
    assert_same_step(step(make, lambda *given: loss(*given, band_starts=starts)), step(make, banded))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("make", [linear, Adapted, CURVED])
def test_occupancy(make):
    torch.manual_seed(0)
    layer, encoder, predictor = make(), torch.randn(2, 5, WIDTH), torch.randn(2, 4, WIDTH)
    scores = layer(torch.tanh(encoder[:, :, None] + predictor[:, None])).log_softmax(-1)
    loss = by_recursion(scores, *TRANSCRIPTS, blank=0, from_log_probs=True).sum()
    expected = -torch.autograd.grad(loss, scores)[0].sum(-1)
    cells, occupancy = module(dropout=0.5).occupancy(encoder, predictor, layer, *TRANSCRIPTS, min_occupancy=0.2)
    assert torch.equal(cells, (expected > 0.2).nonzero()) and not occupancy.requires_grad
    assert_near([occupancy], [expected[expected > 0.2]], 1e-5)


def test_a_nan_weight_is_a_nan_loss():
    def broken():
        layer = Adapted()
        layer.weight[3, 3] = torch.nan
        return layer

    assert step(broken, module()).results[0].isnan()


@pytest.mark.parametrize("make", [linear, after(torch.clone)])
def test_dropout_follows_the_mode(make):
    def function(encoder, predictor, layer, *rest):
        options = {"blank": 0, "activation": "tanh", "dropout": 0.5, "reduction": "sum"}
        return joint_rnnt_loss(encoder, predictor, layer.weight, layer.bias, *rest, **options)

    assert_same_step(step(make, module(dropout=0.5)), step(make, function), 0)
    assert step(make, module(dropout=0.5)).results[0] != step(make, module()).results[0]
    assert_same_step(step(make, module(dropout=0.5).eval()), step(make, unfused))


def test_options_are_the_functions_and_are_read_at_each_call():
    keywords = {**inspect.signature(JointRNNTLoss).parameters, **inspect.signature(module().forward).parameters}
    for name, parameter in inspect.signature(joint_rnnt_loss).parameters.items():
        assert name in ("weight", "bias") or keywords[name].default == parameter.default, name
    loss = pickle.loads(pickle.dumps(module()))
    loss.topology = TDT([0, 1, 2], sigma=0.05)
    assert_same_step(step(Adapted, loss), step(Adapted, lambda *given: unfused(*given, topology=loss.topology)))
    assert loss.state_dict() == {}


@pytest.mark.parametrize(("make", "whole"), [(linear, True), (Adapted, False)])
def test_compiled(make, whole):
    assert_same_step(step(make, torch.compile(module(), backend="aot_eager", fullgraph=whole)), step(make, unfused))


def test_torch_func_and_a_pytorch_that_cannot_defer(monkeypatch):
    def by_func(encoder, predictor, layer, *transcripts):
        gradient = torch.func.grad(module())(encoder.detach(), predictor.detach(), layer, *transcripts)
        return (gradient.detach() * encoder).sum()

    expected = step(Adapted, unfused)
    with pytest.warns(UserWarning, match="cannot be fused.*torch.func"):
        assert_near(step(Adapted, by_func).results[1:], expected.results[1:2], 1e-5)
    monkeypatch.setattr(_private, "_wrapper", None)
    with pytest.warns(UserWarning, match="cannot be fused.*cannot defer"):
        assert_same_step(step(Adapted, module()), expected)


@pytest.mark.usefixtures("either_way")
def test_mistakes_are_named():
    sides, loss = (torch.zeros(2, 5, WIDTH), torch.zeros(2, 4, WIDTH)), module()
    with pytest.raises(TypeError, match=r"output_layer must be a torch\.nn\.Module; got Parameter"):
        loss(*sides, linear().weight, *TRANSCRIPTS)
    with pytest.raises(ValueError, match=r"encoder_out must be \[B, T, H\]"):
        loss(sides[0][0], sides[1], Adapted(), *TRANSCRIPTS)
    with pytest.raises(ValueError, match=r"predictor_out must be .*got shape \(2, 4, 11\)"):
        loss(sides[0], sides[1][..., 1:], Adapted(), *TRANSCRIPTS)
    with pytest.raises(ValueError, match="band_starts and band_width go together"):
        module(band_width=2)(*sides, Adapted(), *TRANSCRIPTS)
    with pytest.raises(ValueError, match="output_layer returns a tuple"):
        loss(*sides, after(lambda y: (y,))(), *TRANSCRIPTS)
    with pytest.raises(ValueError, match=rf"output_layer returns shape \(40, {CLASSES}\)"):
        loss(*sides, after(lambda y: y.flatten(0, 2))(), *TRANSCRIPTS)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        loss(*sides, nn.Sequential(nn.Linear(WIDTH + 1, CLASSES)), *TRANSCRIPTS)
    with pytest.raises(ValueError, match="activation must be one of"):
        JointRNNTLoss(blank=0, activation="cube")
    for model in (linear(), "parakeet"):
        with pytest.raises(TypeError, match=r"model must be a transducer of .*JointRNNTLoss"):
            fuse(model)
