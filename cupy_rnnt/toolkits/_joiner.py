"""What is done to every toolkit's joiner: for the length of a step, it defers its logits to the loss."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cupy_rnnt._core.checks import warn
from cupy_rnnt.toolkits._activations import activation_name
from cupy_rnnt.toolkits._mixins import Mixin, empty_instance, lineage, mix_in, moved, name_of, own_classes, require
from cupy_rnnt.torch._affine import NotAffineError, affine_form
from cupy_rnnt.torch._deferred import DeferredLogits, Logits
from cupy_rnnt.torch._private import untraced

_TRIAL_WIDTH = 4


class Unfusable(Exception):
    """The message says why, as a clause."""


class UnfusedWarning(UserWarning):
    """Beside peft, NeMo drops every warning whose class is exactly UserWarning."""


class Layers(NamedTuple):
    """What follows the sum: ``output(dropout(activation(sum))) / temperature``."""

    activation: Callable[[Tensor], Tensor]
    output: nn.Module
    dropout: float = 0.0
    temperature: float = 1.0


class Joiner(Mixin):
    """A toolkit's subclass describes its joiner here, and overrides one of its methods to call ``logits``."""

    KIND = ""  # The toolkit's class, as ``lineage`` names it.
    FORMULA: tuple[str, ...] = ()  # The methods that deferring goes round.
    PARTS: tuple[str, ...] = ()  # The submodules that hold its parameters.
    IDLE_PARTS: tuple[str, ...] = ()  # Further ones, which ``layers`` refuses while they are in use.
    NEEDS: tuple[str, ...] = ()  # The other attributes that are read.

    _deferring = False
    _reached = False
    _warned: frozenset[str] = frozenset()

    def layers(self: Any) -> Layers:
        """Or raise ``Unfusable``."""
        raise NotImplementedError

    def projected(self: Any, encoded: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        """The two terms of the sum, from [B, T, D] and [B, U + 1, D]."""
        raise NotImplementedError

    def stored(self: Any, encoded: Tensor, predicted: Tensor) -> Tensor:
        """The toolkit's own logits, from the same."""
        raise NotImplementedError

    def small_parts(self, width: int) -> dict[str, nn.Module]:
        """Stand-ins for ``PARTS``, for a trial."""
        return {name: nn.Linear(width, width) for name in self.PARTS}

    @untraced
    def logits(self, encoded: Tensor, predicted: Tensor) -> Logits:
        self._reached = True
        try:
            return self._deferred(encoded, predicted)
        except Unfusable as error:
            self._warn(error)
        return self.stored(encoded, predicted)

    def _deferred(self, encoded: Tensor, predicted: Tensor) -> DeferredLogits:
        layers, activation = self._examined()
        sides = self.projected(encoded, predicted)
        try:
            weight, bias = affine_form(layers.output, *sides)
        except NotAffineError as error:
            raise Unfusable(f"its output layer {error.reason}") from None
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        # Dividing also copies them, as it must: FSDP may free the joiner's parameters before the loss is called.
        weight, bias = weight / layers.temperature, bias / layers.temperature
        device = weight.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        return DeferredLogits(*sides, weight, bias, activation, layers.dropout, autocast)

    def _examined(self) -> tuple[Layers, str]:
        """The layers and the activation's name. Modes and adapters change, so this is asked at each step."""
        layers = self.layers()
        classes = own_classes(self)
        original = next(cls for cls in reversed(classes) if name_of(cls) == self.KIND)
        for name in self.FORMULA:
            in_subclass = any(name in vars(cls) for cls in classes[: classes.index(original)])
            if in_subclass or (name in vars(self) and name not in self.OVERRIDES):
                raise Unfusable(f"its {name} is overridden")
        for name, _ in self.named_parameters():
            if name.partition(".")[0] not in (*self.PARTS, *self.IDLE_PARTS):
                raise Unfusable(f"it has a further parameter, {name}")
        if activation := activation_name(layers.activation):
            return layers, activation
        raise Unfusable(f"the fused joiner does not have its activation, {layers.activation}")

    def _warn(self, reason: Unfusable) -> None:
        if str(reason) not in self._warned:
            self._warned |= {str(reason)}
            message = (
                f"{type(self).__name__} cannot be fused, since {reason}. It gets cupy_rnnt's loss on stored logits."
            )
            warn(message, UnfusedWarning)


def fuse_joiners(model: nn.Module, attribute: str, mixin: type[Joiner]) -> list[Joiner]:
    """Return the model's joiner, fused. It may be in a wrapper, and peft's may hold several copies."""
    require(model, attribute)
    joiners: list[Any] = [part for part in getattr(model, attribute).modules() if mixin.KIND in lineage(part)]
    if not joiners:
        raise moved(model, f"its {attribute} is a {type(getattr(model, attribute)).__name__}, not a {mixin.KIND}")
    for joiner in joiners:
        if isinstance(joiner, mixin):
            continue
        require(joiner, *mixin.FORMULA, *mixin.PARTS, *mixin.NEEDS)
        obstacle = _trial(joiner, mixin)
        mix_in(joiner, mixin)
        if obstacle:
            joiner._warn(obstacle)
    return joiners


def _trial(joiner: nn.Module, mixin: type[Joiner]) -> Unfusable | None:
    """Compare the toolkit's code with our description of it, on a copy with small layers, which touches nothing."""
    copy: Any = empty_instance(mixin, type(joiner))
    vars(copy).update(vars(joiner), training=True)
    try:
        copy._examined()
    except Unfusable as obstacle:
        return obstacle
    with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        vars(copy).update({name: part.double() for name, part in copy.small_parts(_TRIAL_WIDTH).items()})
        encoded, predicted = torch.randn(2, 2, 8, _TRIAL_WIDTH, dtype=torch.float64)
        with torch.random.fork_rng([]):
            theirs = copy.stored(encoded, predicted)
        layers, (first, second) = copy.layers(), copy.projected(encoded, predicted)
        ours = layers.output(layers.activation(first[:, :, None] + second[:, None])) / layers.temperature
    if theirs.shape != ours.shape or not torch.allclose(theirs.log_softmax(-1), ours.log_softmax(-1)):
        raise moved(joiner, "it does more than add, activate and project")
    return None


@contextlib.contextmanager
def deferring(joiners: list[Joiner], must_join: bool = True) -> Iterator[None]:
    """Inside, the joiner's result goes to our loss and nowhere else."""
    before = [joiner._deferring for joiner in joiners]
    for joiner in joiners:
        joiner._deferring, joiner._reached = True, False
    try:
        yield
    finally:
        for joiner, was in zip(joiners, before, strict=True):
            joiner._deferring = was
    if must_join and not any(joiner._reached for joiner in joiners):
        raise moved(joiners[0], "the model's step did not call it in the expected way")
