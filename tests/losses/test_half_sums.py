"""The screen beside a matmul that adds its partial sums in a half type, as PyTorch lets cuBLAS do by default."""

from unittest import mock

import numpy as np
import pytest
import torch

from cupy_rnnt._cuda.backend import CudaBackend
from cupy_rnnt.torch import _devices, joint_rnnt_loss
from support import screen
from support.front_ends import on_emulator
from support.joint_reference import trained_joint
from support.reference import by_scan


def linear(hidden, weight, bias, parts):
    """Sum each part of the hidden units in float64, and round the running total to the half type after each."""
    total = bias
    for units in torch.arange(hidden.shape[-1]).chunk(parts):
        total = (total + hidden[..., units].double() @ weight[:, units].double().T).to(hidden.dtype)
    return total


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_loss_is_exact_for_that_matmuls_logits_where_scored_and_for_well_summed_ones_elsewhere(dtype):
    joint = trained_joint((60,), (40,), size=16, margin=12)
    # Two large terms cancel, one from each half of the hidden layer. Their partial sums round by up to half a nat.
    joint.encoder_out[..., [1, 15]], joint.predictor_out[..., [1, 15]] = 1, 0
    joint.weight[:, 1] = 0.75 / torch.finfo(dtype).eps
    joint.weight[:, 15] = -joint.weight[:, 1]
    encoder, predictor, weight, bias = (torch.tensor(array).to(dtype) for array in joint[:4])
    scored, join = torch.zeros(1, 60, 41, dtype=torch.bool), CudaBackend.join

    def watched_join(backend, joiner, selection, hidden):
        scored.view(-1)[selection.cells] = True
        join(backend, joiner, selection, hidden)

    def matmul(device, left, right, out, bias):
        out.copy_(linear(left, right.T, bias, parts=2))

    with (
        on_emulator(),
        screen.forced(),
        mock.patch.object(CudaBackend, "join", watched_join),
        mock.patch.object(_devices.GpuTensors, "matmul", matmul),
    ):
        found = joint_rnnt_loss(encoder, predictor, weight, bias, *joint[4:], blank=-1, activation="hardtanh").item()

    hidden = (encoder[:, :, None] + predictor[:, None]).clamp(-1, 1)
    coarse, fine = (linear(hidden, weight, bias, parts).double() for parts in (2, 1))
    mixed, all_fine = (
        by_scan(logits, *joint[4:], blank=len(bias) - 1)[0].item()
        for logits in (torch.where(scored[..., None], coarse, fine), fine)
    )
    assert scored.float().mean() < 0.5 and abs(mixed - all_fine) > 0.01
    np.testing.assert_allclose(found, mixed, rtol=1e-6)
