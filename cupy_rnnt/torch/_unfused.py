"""Why a joiner is not fused, and the one warning that says so."""

from __future__ import annotations

import weakref

from torch import nn

from cupy_rnnt._core.checks import warn

_WARNED: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


class Unfusable(ValueError):
    """``cause`` completes "It cannot be fused, since ...", and ``fix`` completes "To fuse it, ..."."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return self.cause


class UnfusedWarning(UserWarning):
    """Beside peft, NeMo drops every warning whose class is exactly UserWarning."""


def warn_once(owner: nn.Module, obstacle: Unfusable) -> None:
    warned = _WARNED.setdefault(owner, set())
    if obstacle.cause not in warned:
        warned.add(obstacle.cause)
        warn(
            f"{type(owner).__name__} cannot be fused, since {obstacle.cause}. It gets cupy_rnnt's loss on stored "
            f"logits, which is as right and needs more memory. To fuse it, {obstacle.fix}.",
            UnfusedWarning,
        )
