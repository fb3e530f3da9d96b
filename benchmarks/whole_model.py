"""A whole training step of transformers' Parakeet TDT with random weights: forward, backward and AdamW."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks import steps
from benchmarks.inputs import Inputs
from cupy_rnnt import TDT
from cupy_rnnt.toolkits import fuse


def _model(inputs: Inputs) -> Any:
    """The same weights in every worker. Only the sizes that the case names differ from transformers' defaults."""
    case, (features,) = inputs.case, inputs.floats
    assert isinstance(case.topology, TDT)
    encoder = transformers.ParakeetEncoderConfig(
        num_hidden_layers=case.encoder_layers,
        hidden_size=case.encoder_width,
        intermediate_size=4 * case.encoder_width,
        num_mel_bins=features.shape[-1],
        layerdrop=0.0,  # Every step does the same work.
    )
    config = transformers.ParakeetTDTConfig(
        encoder_config=encoder,
        vocab_size=case.tokens,
        blank_token_id=case.blank,
        pad_token_id=case.blank - 1,  # No label has this class.
        decoder_hidden_size=case.hidden,
        durations=list(case.topology.durations),
    )
    torch.manual_seed(0)
    with torch.device(features.device):
        return transformers.ParakeetForTDT(config).train()


def _audio(inputs: Inputs) -> dict[str, Tensor]:
    features = inputs.floats[0].detach()
    mask = torch.ones(features.shape[:2], dtype=torch.long, device=features.device)
    return {"input_features": features.float(), "attention_mask": mask}


def _training(inputs: Inputs, model: Any, forward: Callable[[], Tensor], compared: list[Tensor]) -> steps.Step:
    """Make a step that returns the losses and the gradients of ``compared``."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()  # AdamW's state now exists, so the peak memory of a step counts it no more than the weights.
    optimizer.zero_grad()

    def step() -> steps.Outputs:
        with steps.autocast(inputs.floats[0]):
            losses = forward()
        losses.mean().backward()
        optimizer.step()
        gradients = [parameter.grad for parameter in compared]
        optimizer.zero_grad()
        return losses, gradients

    return step


def transducer(inputs: Inputs, fused: bool) -> steps.Step:
    model = fuse(_model(inputs)) if fused else _model(inputs)
    labels = inputs.integers[0].long()
    started = torch.nn.functional.pad(labels, (1, 0), value=inputs.case.blank)
    batch = {**_audio(inputs), "labels": labels, "decoder_input_ids": started}
    compared = [model.joint.head.weight, model.encoder_projector.weight]
    return _training(inputs, model, lambda: model(**batch, reduction="none").loss, compared)


def encoder_alone(inputs: Inputs) -> steps.Step:
    """What a step would cost if the predictor, the joiner and the loss were free."""
    encoder, audio = _model(inputs).encoder, _audio(inputs)
    return _training(inputs, encoder, lambda: encoder(**audio).last_hidden_state.float().square().mean((1, 2)), [])
