"""One training step for each loss in ``cupy_rnnt.torch``, all on the fused joiner's arguments."""

import torch

import cupy_rnnt.torch as losses
from cupy_rnnt import TDT
from support.joint_reference import joiner_logits, random_joint
from support.reference import by_recursion, relative_error

DURATIONS = TDT([0, 1, 2, 3, 4], sigma=0.05)
TDT_LOSS = losses.RNNTLoss(blank=-1, topology=DURATIONS, reduction="none")
EACH = {"blank": -1, "reduction": "none"}


def tensors(backend, frames=(5, 3, 4), labels=(2, 2, 0), **options):
    """The width equals the number of classes, so that the inputs also serve as additive logits."""
    joint = random_joint(frames, labels, size=11, topology=DURATIONS, **options)
    return [torch.tensor(array, device=backend.device, requires_grad=i < 4) for i, array in enumerate(joint)]


def logits_of(encoder, predictor, weight, bias):
    return torch.nn.functional.linear(torch.tanh(encoder[:, :, None] + predictor[:, None]), weight, bias)


def plain(*inputs):
    return losses.rnnt_loss(logits_of(*inputs[:4]), *inputs[4:], **EACH)


def tdt(*inputs):
    return TDT_LOSS(logits_of(*inputs[:4]), *inputs[4:])


def joint(*inputs):
    return losses.joint_rnnt_loss(*inputs, **EACH, activation="tanh")


def dropout(*inputs):
    return losses.joint_rnnt_loss(*inputs, **EACH, activation="tanh", dropout=0.25, seed=5, chunk_bytes=1000)


def additive(*inputs):
    return losses.additive_rnnt_loss(*inputs[:2], *inputs[4:], **EACH)


def pruned(*inputs):
    starts = losses.choose_band_starts(*inputs[:2], *inputs[4:], blank=-1, band_width=2)
    exact = losses.joint_rnnt_loss(*inputs, **EACH, activation="tanh", band_starts=starts, band_width=2)
    return exact + 0.5 * additive(*inputs)


def ctc(*inputs):
    return losses.ctc_loss(inputs[0], *inputs[4:], **EACH)


STEPS = {step.__name__: step for step in (plain, tdt, joint, dropout, additive, pruned, ctc)}


def gradients(loss, inputs, **options):
    """With another weight for each utterance. An input that the loss does not use gets zeros."""
    weights = torch.linspace(0.5, 2, len(loss), dtype=loss.dtype, device=loss.device)
    return torch.autograd.grad(loss, inputs[:4], weights, materialize_grads=True, **options)


def run(step, inputs):
    loss = step(*inputs)
    return loss.detach(), *gradients(loss, inputs)


def exact(inputs):
    """What ``run`` should give for ``plain`` and ``joint``, in float64 and without the package."""
    model = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs[:4]]
    transcripts = [tensor.tolist() for tensor in inputs[4:]]
    return run(lambda *model: by_recursion(joiner_logits(*model, "tanh"), *transcripts, blank=-1), model)


def assert_near(actual, expected, tolerance=2e-6):
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error <= tolerance for error in errors), errors
