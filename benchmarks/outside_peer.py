"""--peer module:function: a joiner and loss that cannot be installed, behind a function that the user writes."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable

from torch import Tensor

from benchmarks import steps
from benchmarks.cases import PEER_CALL
from benchmarks.inputs import Inputs
from cupy_rnnt import TDT

_POSITIONAL_ARGUMENTS = 7
_KEYWORDS = ("blank", "activation", "dropout", "durations")


def load(name: str) -> Callable[..., Tensor]:
    """Import the function, and check that it takes the arguments that it will get."""
    function: Callable[..., Tensor] = pkgutil.resolve_name(name)
    try:
        inspect.signature(function).bind(*[None] * _POSITIONAL_ARGUMENTS, **dict.fromkeys(_KEYWORDS))
    except TypeError as error:
        raise TypeError(f"it cannot be called as {PEER_CALL}: {error}") from None
    return function


def step(inputs: Inputs, name: str) -> steps.Training:
    function, case = load(name), inputs.case
    durations = tuple(case.topology.durations) if isinstance(case.topology, TDT) else ()
    options = {"blank": case.blank, "activation": case.activation, "dropout": case.dropout, "durations": durations}

    def forward() -> Tensor:
        with steps.autocast(inputs.floats[0]):
            losses = function(*inputs.floats, *inputs.integers, **options)
        if not isinstance(losses, Tensor) or losses.shape != (len(case.lengths),):
            found = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise TypeError(f"it must return a tensor of each utterance's loss, [{len(case.lengths)}]; got {found}")
        return losses

    return steps.Training(inputs, forward)
