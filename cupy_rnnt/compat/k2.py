"""k2's transducer losses: those of :mod:`cupy_rnnt.compat.fast_rnnt`, but for one argument's position.

Any other name, such as ``RaggedTensor``, is the real k2's.
"""

from __future__ import annotations

import importlib
from typing import Any

from torch import Tensor

from cupy_rnnt.compat import fast_rnnt
from cupy_rnnt.compat.fast_rnnt import (
    do_rnnt_pruning,
    get_rnnt_prune_ranges,
    mutual_information_recursion,
    rnnt_loss,
    rnnt_loss_simple,
    rnnt_loss_smoothed,
)
from cupy_rnnt.torch._functional import Integers

__all__ = [
    "do_rnnt_pruning",
    "get_rnnt_prune_ranges",
    "mutual_information_recursion",
    "rnnt_loss",
    "rnnt_loss_pruned",
    "rnnt_loss_simple",
    "rnnt_loss_smoothed",
]


def rnnt_loss_pruned(
    logits: Tensor,
    symbols: Integers,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Integers | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    use_hat_loss: bool = False,
    return_grad: bool = False,
) -> fast_rnnt.Result:
    """:func:`cupy_rnnt.compat.fast_rnnt.rnnt_loss_pruned`, with ``use_hat_loss`` before ``return_grad``."""
    shared = termination_symbol, boundary, rnnt_type, delay_penalty, reduction
    return fast_rnnt.rnnt_loss_pruned(logits, symbols, ranges, *shared, return_grad, use_hat_loss)


def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    message = f"k2.{name} needs the real k2: {__name__} has only its transducer losses. Install k2."
    try:
        real = importlib.import_module("k2")
    except ImportError as error:
        raise AttributeError(message) from error
    if real.__name__ == __name__:  # install("k2") found no real one.
        raise AttributeError(message)
    return getattr(real, name)
