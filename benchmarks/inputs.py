"""Seeded inputs, made on the device, so that every worker has the same ones without a transfer."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.cases import Case, Recording
from cupy_rnnt import TDT

_BLANKS = 4  # The last classes are never labels: the blank, and room for big blanks.
_MARGIN = 4.0  # Nats by which a peaked model prefers the right arc. About a tenth of the cells then matter.
# The same for a joiner's tokens and durations. With these, the fused loss scores no fewer cells than it does for
# Parakeet TDT 0.6B v3: 11%, and 6% with durations.
_JOINER_MARGIN, _TDT_MARGIN, _DURATION_MARGIN = 4.0, 6.5, 6.5
_COPIES = 8  # Of each hidden unit that steers a joiner, so that dropout leaves some.
_SUBSAMPLING, _MEL_BINS = 8, 128  # Of Parakeet's encoder.


class Inputs(NamedTuple):
    case: Case
    floats: list[Tensor]  # The logits; or the joiner's two inputs, weight and bias; or a model's features.
    integers: tuple[Tensor, Tensor, Tensor]  # Targets, frames and labels.


def make_inputs(case: Case, device: str) -> Inputs:
    torch.manual_seed(0)
    if case.recording:
        return _recorded(case, case.recording, device)
    batch, frames, labels, tokens = case.sizes
    following = torch.randint(tokens - _BLANKS, (batch, labels + 1), device=device)  # The label after each position.
    lengths = torch.tensor(case.lengths, device=device)
    # How many labels a trained model would have emitted by the end of each frame.
    due = torch.arange(1, frames + 1, device=device) * lengths[:, 1:] // lengths[:, :1]
    make_floats = {"joint": _joiner, "model": _features}.get(case.kind, _logits)
    floats = make_floats(case, following, due.minimum(lengths[:, 1:]))
    targets, frame_counts, label_counts = (x.int().contiguous() for x in (following[:, :-1], *lengths.T))
    return Inputs(case, [tensor.requires_grad_() for tensor in floats], (targets, frame_counts, label_counts))


def _recorded(case: Case, recording: Recording, device: str) -> Inputs:
    rows, outputs, (_, frames, labels, _) = list(recording.rows), list(recording.outputs), case.sizes
    with np.load(recording.path) as file:
        sides = file["encoder_out"][rows, :frames], file["predictor_out"][rows, : labels + 1]
        layer, targets = (file["weight"][outputs], file["bias"][outputs]), file["targets"][rows, :labels]
    floats = [torch.tensor(side, dtype=getattr(torch, case.dtype), device=device) for side in sides]
    floats += [torch.tensor(array, dtype=torch.float32, device=device) for array in layer]
    integers = np.searchsorted(outputs[: case.blank], targets), *zip(*case.lengths, strict=True)
    targets, frame_counts, label_counts = (torch.tensor(x, dtype=torch.int32, device=device) for x in integers)
    return Inputs(case, [x.contiguous().requires_grad_() for x in floats], (targets, frame_counts, label_counts))


def _features(case: Case, following: Tensor, due: Tensor) -> list[Tensor]:
    batch, frames = due.shape
    return [torch.randn(batch, _SUBSAMPLING * frames, _MEL_BINS, dtype=getattr(torch, case.dtype), device=due.device)]


def _logits(case: Case, following: Tensor, due: Tensor) -> list[Tensor]:
    logits = torch.randn(case.shape, dtype=getattr(torch, case.dtype), device=due.device)
    if case.peaked:
        behind = torch.arange(following.shape[1], device=due.device) < due[:, :, None]
        label = following[:, None, :].expand_as(behind)
        level = math.log(case.tokens) + _MARGIN
        logits.scatter_(-1, label[..., None], level)
        logits[..., case.blank] += torch.where(behind, level - _MARGIN, level + _MARGIN)
    return [logits]


def _joiner(case: Case, following: Tensor, due: Tensor) -> list[Tensor]:
    """The two inputs have the case's type and the parameters are float32, as under autocast."""
    device, outputs = due.device, case.shape[-1]
    encoder = torch.randn(*due.shape, case.hidden, device=device) / 2
    predictor = torch.randn(*following.shape, case.hidden, device=device) / 2
    weight = torch.randn(outputs, case.hidden, device=device) / math.sqrt(case.hidden)
    bias = torch.randn(outputs, device=device) / 10
    if case.peaked:
        durations = case.topology.durations if isinstance(case.topology, TDT) else ()
        weight[:, : _COPIES * (1 + len(durations))] = 0
        # The predictor points at the next label's weights, which lifts that label far above the others.
        predictor += weight[following].sign()
        bias[case.blank] = (torch.tanh(encoder[:, :1] + predictor) * weight[following]).sum(-1).mean()
        # The first units are near 1 where a label is due and near -1 elsewhere, and put the blank below or above it.
        middle = following.shape[1] // 2  # Counting from there, bfloat16 is exact for twice as many labels.
        encoder[..., :_COPIES] = 4 * (due[..., None] - middle)
        predictor[..., :_COPIES] = 4 * (middle - torch.arange(following.shape[1], device=device)[:, None]) - 2
        weight[case.blank, :_COPIES] = -(_TDT_MARGIN if durations else _JOINER_MARGIN) / _COPIES
        # The next are near 1 for the duration that leads to the next label's frame, or as far towards it as any does.
        ends = torch.tensor(case.lengths, device=device)[:, :1]
        wait = torch.searchsorted(due, due, right=True).minimum(ends) - torch.arange(due.shape[1], device=device)
        for number, duration in enumerate(durations):
            units = slice(_COPIES * (number + 1), _COPIES * (number + 2))
            encoder[..., units] = torch.where(wait.clamp(max=max(durations)) == duration, 4, -4)[..., None]
            weight[case.tokens + number, units] = _DURATION_MARGIN / 2 / _COPIES
    dtype = getattr(torch, case.dtype)
    return [encoder.to(dtype), predictor.to(dtype), weight, bias]
