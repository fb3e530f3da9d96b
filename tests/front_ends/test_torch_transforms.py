"""The losses under torch.func and forward mode, and beside meta tensors: the right answer or an error, never zeros."""

import pytest
import torch
from torch.autograd import forward_ad

from support.torch_steps import STEPS, assert_near, joint, plain, run, tensors

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
every_step = pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)


@pytest.fixture
def inputs(torch_backend):
    with torch_backend.active():
        yield tensors(torch_backend)


def weighted(step, rest):
    def total(*model):
        losses = step(*model, *rest)
        return losses @ torch.linspace(0.5, 2, len(losses), device=losses.device)

    return total


@every_step
def test_func_grad_equals_backward(inputs, step):
    grads = torch.func.grad(weighted(step, inputs[4:]), (0, 1, 2, 3))(*(tensor.detach() for tensor in inputs[:4]))
    assert_near(grads, run(step, inputs)[1:])


@pytest.mark.parametrize("step", [plain, STEPS["additive"], STEPS["ctc"]])
def test_vmap_inside_and_outside_a_gradient(inputs, step):
    encoders = torch.stack([inputs[0], inputs[0].flip(2)]).detach()
    expected = [run(step, [encoder.clone().requires_grad_(), *inputs[1:]])[1] for encoder in encoders]
    total = weighted(step, [tensor.detach() for tensor in inputs[1:]])
    assert_near(torch.vmap(torch.func.grad(total))(encoders), expected)
    assert_near(torch.func.grad(lambda many: torch.vmap(total)(many).sum())(encoders), expected)
    assert_near(torch.autograd.grad(torch.vmap(total)(encoders.requires_grad_()).sum(), encoders)[0], expected)


@every_step
def test_forward_mode_is_refused(inputs, step):
    encoder, total = inputs[0].detach(), weighted(step, [tensor.detach() for tensor in inputs[1:]])
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(total, (encoder,), (encoder,))
    with forward_ad.dual_level():
        assert total(encoder).isfinite()
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            total(forward_ad.make_dual(encoder, encoder))


def test_a_second_derivative_is_refused(inputs):
    first = torch.func.grad(weighted(plain, inputs[1:]))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.func.grad(lambda encoder: first(encoder).square().sum())(inputs[0])


@pytest.mark.parametrize(("index", "name"), [(1, "predictor_out"), (2, "weight"), (3, "bias"), (4, "targets")])
def test_a_meta_tensor_beside_real_ones_is_refused(inputs, index, name):
    inputs[index] = inputs[index].to("meta")
    with pytest.raises(ValueError, match=f"{name} is on the meta device.*encoder_out is on"):
        joint(*inputs)


@every_step
def test_a_meta_model_gives_a_meta_loss(inputs, step):
    losses = step(*(tensor.to("meta") for tensor in inputs[:4]), *inputs[4:])
    assert (losses.is_meta, losses.shape) == (True, (3,))
