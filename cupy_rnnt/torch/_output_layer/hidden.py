"""A joiner's hidden layer, described by the fused loss's arguments, and made only if something needs its values."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cupy_rnnt._core.joiner import Joiner
from cupy_rnnt._numpy.dropout import keys_of, multipliers_of
from cupy_rnnt.torch._unfused import Unfusable, warn_once

_IN_PYTORCH = "tanh", "relu", "sigmoid", "gelu", "leaky_relu", "silu", "mish", "selu", "hardtanh"
ACTIVATIONS = {name: getattr(functional, name) for name in _IN_PYTORCH}
ACTIVATIONS |= {"identity": torch.clone, "gelu_tanh": functools.partial(functional.gelu, approximate="tanh")}


@dataclass(eq=False)
class Hidden:
    """``dropout(activation(encoder_out[:, :, None] + predictor_out[:, None]))``, for one call of one output layer.

    All that a fused step remembers is here, so nothing is kept in a module, and threads share nothing.
    """

    encoder_out: Tensor
    predictor_out: Tensor
    activation: str
    dropout: float = 0.0
    seed: int | None = None
    band: Tensor | None = None  # [B, T, S]: the label position of each cell.
    owner: nn.Module | None = None  # Is named in the warning. With none, an obstacle is raised.

    adapter_dropout: float = 0.0  # The share that the layer's one dropping adapter is set to drop.
    adapter_ticket: int | None = None  # A number that was drawn when it did.
    in_layer: bool = True  # Until the output layer returns.
    is_fused: bool = False  # Once the fused loss has taken it.
    obstacle: Unfusable | None = None  # The first thing that needed values.
    waiting: list[Any] = field(default_factory=list)  # Weak references to the calls that have not run.

    def __post_init__(self) -> None:
        self.trains = torch.is_grad_enabled()
        # The values may be wanted after the caller has reused its own tensors.
        self.encoder_out, self.predictor_out = self.encoder_out.clone(), self.predictor_out.clone()
        self.dtype = torch.promote_types(self.encoder_out.dtype, self.predictor_out.dtype)
        batch, frames, width = self.encoder_out.shape
        self.shape = batch, frames, self.predictor_out.shape[1] if self.band is None else self.band.shape[2], width

    def values(self, encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
        """Make the hidden layer, from the two sides or from views of them."""
        if self.band is None:
            beside = predictor_out[:, None]
        else:
            beside = predictor_out[torch.arange(len(self.band), device=self.band.device)[:, None, None], self.band]
        activated = ACTIVATIONS[self.activation](encoder_out[:, :, None] + beside).to(self.dtype).contiguous()
        if self.seed is None or not self.dropout:  # A step that was never deferred, as under a tracer, draws no seed.
            return functional.dropout(activated, self.dropout)
        return self.dropped(activated)

    def dropped(self, values: Tensor, *, for_adapter: bool = False) -> Tensor:
        """Apply the fused loss's own mask, which ``_core/joiner.py`` describes: the joiner's, or then the adapter's."""
        assert self.seed is not None
        joiner: Any = Joiner(None, None, self.activation, self.dropout, self.adapter_dropout, self.seed % 2**64)
        b, t, u, h = np.indices(self.shape, sparse=True)
        u = u if self.band is None else self.band.cpu().numpy()[..., None]
        # PyTorch multiplies only signed words. Adding 2^31 to a key adds it to the product, and so keeps the order.
        words = keys_of(joiner, b, t, u) + np.uint32(2**31), multipliers_of(h)
        keys, multipliers = (torch.from_numpy(part.view(np.int32)).to(values.device) for part in words)
        is_kept: Tensor = keys * multipliers >= (joiner.cutoffs.odd if for_adapter else joiner.cutoffs.even) - 2**31
        return values * is_kept / (1 - (self.adapter_dropout if for_adapter else self.dropout))

    def give_up(self, obstacle: Unfusable, *, warns: bool = True) -> None:
        """Note why the step's logits must be stored."""
        if self.owner is None:
            raise obstacle
        self.obstacle = obstacle
        if warns:
            warn_once(self.owner, obstacle)


def autocast_type(device: torch.device) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None
