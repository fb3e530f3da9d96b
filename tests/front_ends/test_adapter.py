"""The fused loss with an adapter that has its own dropout. Its masks are read back from gradients."""

import numpy as np
import pytest
import torch

from cupy_rnnt.torch._adapter import joint_rnnt_loss_with_adapter
from support import screen
from support.joint_reference import ACTIVATIONS, assert_agree, backpropagate, leaf, random_joint, trained_joint


def masks(shape, dropout, adapter_dropout):
    """What multiplies each unit [B, T, U + 1, H] on its way to the layer, and to the adapter."""
    batch, frames, nodes, size = shape
    found, tiny = np.empty((2, *shape)), torch.full((2, size), 1e-9, dtype=torch.float64)
    transcripts = np.ones((batch, nodes - 1), int), [frames] * batch, [nodes - 1] * batch
    options = {"blank": 0, "activation": "relu", "from_log_probs": True, "seed": 5, "reduction": "sum"}

    def gradient(u, weight, adapter_weight, dropout, adapter_dropout):
        encoder = torch.zeros(batch, frames, size, dtype=torch.float64, requires_grad=True)
        predictor = torch.where(torch.arange(nodes) == u, 1.0, -1.0)[:, None].expand(batch, nodes, size).double()
        model = encoder, predictor, weight, None, adapter_weight, adapter_dropout
        return torch.autograd.grad(
            joint_rnnt_loss_with_adapter(*model, *transcripts, dropout=dropout, **options), encoder
        )[0]

    for u in range(nodes):
        whole = gradient(u, tiny, 0 * tiny, 0, 0)
        for mask, weights in zip(found, ((tiny, 0 * tiny), (0 * tiny, tiny)), strict=True):
            mask[:, :, u] = gradient(u, *weights, dropout, adapter_dropout) / whole
    return found


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_the_adapter_drops_independently_from_what_the_joiner_has_kept(dropout):
    first, second = masks((8, 16, 4, 128), dropout, 0.2)
    np.testing.assert_allclose(first[first != 0], 1 / (1 - dropout), rtol=1e-4)
    np.testing.assert_allclose(second[second != 0], 1 / (1 - dropout) / 0.8, rtol=1e-4)
    assert not second[first == 0].any()
    assert (first == 0).mean() == pytest.approx(dropout, abs=0.008)
    assert (second[first != 0] == 0).mean() == pytest.approx(0.2, abs=0.008)
    assert ((second == 0) == np.roll(second == 0, 1, axis=3)).mean() == pytest.approx(
        (second == 0).mean() ** 2 + (second != 0).mean() ** 2, abs=0.008
    )


@pytest.mark.parametrize(("activation", "dropout"), [("relu", 0), ("tanh", 0.1), ("gelu", 0.1)])
@pytest.mark.parametrize("screened", [False, True])
def test_the_loss_and_gradients_are_those_of_the_two_masks(torch_backend, activation, dropout, screened):
    joint = trained_joint((12, 9), (7, 5), size=10) if screened else random_joint(size=7)
    arrays = *joint[:4], np.random.default_rng(0).normal(0, 0.3, joint.weight.shape).astype("f4")
    first, second = masks((*joint.encoder_out.shape[:2], *joint.predictor_out.shape[1:]), dropout, 0.4)
    first, second = (first != 0) / (1 - dropout), (second != 0) / (1 - dropout) / 0.6
    encoder, predictor, weight, bias, adapter = leaves = [leaf(array) for array in arrays]
    hidden = ACTIVATIONS[activation](encoder[:, :, None] + predictor[:, None])
    logits = hidden * torch.tensor(first) @ weight.T + hidden * torch.tensor(second) @ adapter.T + bias
    options = {"blank": -1, "from_log_probs": screened}  # Raw scores show the screen's own products.
    expected = backpropagate(logits, leaves, joint[4:], long=screened, **options)

    model = [torch_backend.put(array).requires_grad_() for array in arrays]
    with torch_backend.active(), screen.forced(screened):
        loss = joint_rnnt_loss_with_adapter(
            *model, 0.4, *joint[4:], activation=activation, dropout=dropout, seed=5, reduction="none", **options
        )
        grads = torch.autograd.grad(loss.sum(), model)
    assert_agree((torch_backend.get(loss), [torch_backend.get(grad) for grad in grads]), expected)
