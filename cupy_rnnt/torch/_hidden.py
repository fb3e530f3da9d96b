"""A joiner's hidden layer, described by the fused loss's arguments, and made only if something needs its values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from cupy_rnnt.torch import _private
from cupy_rnnt.torch._unfused import Unfusable

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": torch.clone,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "leaky_relu": functional.leaky_relu,
    "silu": functional.silu,
    "mish": functional.mish,
    "selu": functional.selu,
    "hardtanh": functional.hardtanh,
}
_SEEDS = 2**62
_JOINER, _ADAPTER = range(2)  # The two dropout masks.


def autocast_type(device: torch.device) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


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

    lora_dropouts: frozenset[float] = frozenset()  # The shares that the layer's adapters are set to drop.
    adapter_dropout: float = 0.0  # The share that one of them has dropped.
    obstacle: Unfusable | None = None  # The first thing that needed values.
    in_layer: bool = True  # Until the output layer returns.
    is_fused: bool = False  # Once the fused loss has taken it.
    is_sharded: bool = False  # FSDP or DeepSpeed waits for the gradient of the rows.
    _masks: dict[int, Tensor] = field(default_factory=dict, init=False)
    _drawn_in_turn: set[int] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        self.trains = torch.is_grad_enabled()
        # The values may be wanted after the caller has reused its own tensors.
        self.encoder_out, self.predictor_out = self.encoder_out.clone(), self.predictor_out.clone()
        self.dtype = torch.promote_types(self.encoder_out.dtype, self.predictor_out.dtype)
        self.device = self.encoder_out.device
        self.autocast = autocast_type(self.device)  # Toolkits turn it off round their loss.
        batch, frames, self.width = self.encoder_out.shape
        positions = self.predictor_out.shape[1] if self.band is None else self.band.shape[2]
        self.shape = batch, frames, positions, self.width

    def between(self, encoder_out: Tensor, predictor_out: Tensor) -> Hidden:
        return replace(self, encoder_out=encoder_out, predictor_out=predictor_out)

    def in_autograd_function(self) -> bool:
        """Without gradients, a custom function is no more than its operations."""
        return self.trains and _private.in_autograd_function()

    def values(self, encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
        """The sides are arguments so that backward can pass its own copies."""
        if self.band is None:
            beside = predictor_out[:, None]
        else:
            beside = predictor_out[torch.arange(len(self.band), device=self.device)[:, None, None], self.band]
        activated = ACTIVATIONS[self.activation](encoder_out[:, :, None] + beside).to(self.dtype)
        if self.dropout:
            activated = activated * self._mask(_JOINER, self.dropout)
        if self.adapter_dropout:
            self._mask(_ADAPTER, self.adapter_dropout)  # Now, since unfused it would have been drawn already.
        return activated

    def dropped_for_adapter(self, values: Tensor) -> Tensor:
        return values * self._mask(_ADAPTER, self.adapter_dropout)

    def leave_layer(self) -> None:
        """Settle the masks now: a checkpoint round the joiner restores the random state only this far."""
        self.in_layer = False
        needed = {mask for mask, share in ((_JOINER, self.dropout), (_ADAPTER, self.adapter_dropout)) if share}
        if self.seed is None and needed - self._drawn_in_turn:
            self.seed = int(torch.randint(_SEEDS, (), device="cpu"))

    def _mask(self, which: int, share: float) -> Tensor:
        if which not in self._masks:
            self._masks[which] = self._draw(which, share)
        return self._masks[which]

    def _draw(self, which: int, share: float) -> Tensor:
        ones = torch.ones(self.shape, dtype=self.dtype, device=self.device)
        seed = self.seed
        if seed is None:
            # This is the unfused model's own mask. But a checkpoint inside the layer would not draw it again.
            if not (_private.can_defer() and (self.in_autograd_function() or _private.has_saving_hooks())):
                self._drawn_in_turn.add(which)
                return functional.dropout(ones, share)
            ahead = torch.Generator("cpu").set_state(torch.get_rng_state())
            seed = int(torch.randint(_SEEDS, (), generator=ahead, device="cpu"))
        generator = torch.Generator(self.device).manual_seed((seed + which) % 2**64)
        return ones.bernoulli_(1 - share, generator=generator) / (1 - share)
