"""The inputs of the cases in ``long_speech``."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.cases import Case
from benchmarks.inputs import Inputs
from benchmarks.long_speech import names_of
from cupy_rnnt import TDT


def make_inputs(case: Case, device: str) -> Inputs:
    torch.manual_seed(0)
    floats, targets = _made_up(case) if case.speech is None else _repeated(case, case.speech)
    frames, labels = (torch.tensor([count], dtype=torch.int32, device=device) for count in case.lengths[0])
    return Inputs(case, [x.float().to(device) for x in floats], (targets[None].int().to(device), frames, labels))


def _repeated(case: Case, speech: Path) -> tuple[list[Tensor], Tensor]:
    """The classes are put in the case's order, which has the blank last."""
    _, frames, labels, _ = case.sizes
    with np.load(speech) as file:
        one, targets = (torch.tensor(file[name]) for name in names_of(case.kind)[:2])
        states = torch.tensor(file["predictor_out"][:-1])
    encoder, positions = one[torch.arange(frames) % len(one)][None], torch.arange(labels + 1) % len(targets)
    if case.recording is None:
        return [encoder.roll(-1, 2)], targets[positions[:-1]] - 1
    outputs = list(case.recording.outputs)
    with np.load(case.recording.path) as file:
        layer = [torch.tensor(file[name][outputs]) for name in ("weight", "bias")]
    return [encoder, states[positions][None], *layer], torch.searchsorted(
        torch.tensor(outputs[: case.blank]), targets[positions[:-1]]
    )


def _made_up(case: Case) -> tuple[list[Tensor], Tensor]:
    """Each label is heard in one frame, and the blank is likeliest in all the others."""
    _, frames, labels, _ = case.sizes
    heard = torch.randperm(frames - 1)[:labels].sort().values
    following = torch.multinomial(1 / torch.arange(1, case.tokens), labels + 1, replacement=True)  # By Zipf's law.
    if case.kind == "long-ctc":
        logits = torch.randn(frames, case.tokens)
        logits[:, case.blank], logits[heard, following[:-1]] = 5, 10
        return [logits.log_softmax(1)[None]], following[:-1]

    # Both sides point at a label's weights. Only the two together lift it above the blank.
    assert isinstance(case.topology, TDT)
    durations = torch.tensor(case.topology.durations)
    weight = 2 * torch.randn(case.shape[-1], case.hidden) / math.sqrt(case.hidden)
    weight[:, : len(durations)] = weight[case.blank :] = 0
    encoder, predictor = torch.randn(frames, case.hidden) / 5, weight[following].sign() / 2
    encoder[heard] += predictor[:-1]
    bias = torch.zeros(len(weight))
    bias[case.blank] = 0.75 * weight[0].abs().sum() * math.tanh(1)
    # The first units choose the duration that leads to the next label's frame, or as far towards it as any does.
    t = torch.arange(frames)
    wait = torch.cat([heard, torch.tensor([frames])])[torch.searchsorted(heard, t, right=True)] - t
    encoder[:, : len(durations)] = torch.where(wait.clamp(max=durations.max())[:, None] == durations, 4, -4)
    weight[case.tokens :, : len(durations)] = 2 * torch.eye(len(durations))
    return [encoder[None], predictor[None], weight, bias], following[:-1]
