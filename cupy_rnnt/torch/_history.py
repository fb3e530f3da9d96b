"""How a deferred tensor came from others, so that its values can pass through theirs, as they would unfused.

A form leads straight to the hidden layer, so a gradient that takes it passes no tensor on the way. That matters only
to a hook on one of those, which may be added at any time. So values are made by running the operation again, on
copies of its constants, and a hook that would be passed by is an error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cupy_rnnt.torch import _private


@dataclass(eq=False)
class Ancestry:
    parents: list[Ancestry] = field(default_factory=list)
    has_hook: bool = False
    is_passed_by: bool = False

    def add_hook(self) -> None:
        self.has_hook = True
        self._check()

    def pass_by(self) -> None:
        """This tensor, and all that it came from."""
        if not self.is_passed_by:
            self.is_passed_by = True
            self._check()
            self.pass_parents_by()

    def pass_parents_by(self) -> None:
        for parent in self.parents:
            parent.pass_by()

    def _check(self) -> None:
        if self.has_hook and self.is_passed_by:
            raise RuntimeError(
                "register_hook, retain_grad or autograd.grad asks for the gradient of a tensor in the joiner after it "
                "has been used, and the fused joiner has none to give. Call its retain_grad() as soon as it is made."
            )


class Recipe(NamedTuple):
    function: Callable[..., Any]
    arguments: Any  # The positional ones, and the keywords.
    autocast: Any  # The type, or None.
    changes: list[int]  # How often each deferred argument had been changed in place.


def tensors_in(value: Any, kind: type = Tensor) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item, kind)


def replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """The same arguments, with something else for each tensor of this kind."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, dict):
        return {key: replaced(item, kind, replace) for key, item in value.items()}
    if isinstance(value, list) or (isinstance(value, tuple) and not isinstance(value, torch.Size)):
        return (list if isinstance(value, list) else tuple)(replaced(item, kind, replace) for item in value)
    return value


def same_graph(first: Tensor, second: Tensor) -> bool:
    """Whether a gradient given to either would reach the same parameters in the same way."""
    pairs: list[tuple[Any, Any]] = [(first.grad_fn, second.grad_fn)]
    seen = set()
    while pairs:
        one, other = pair = pairs.pop()
        if one is other or pair in seen:
            continue
        seen.add(pair)
        is_opaque = isinstance(one, torch.autograd.function.FunctionCtx)  # A custom function may keep anything.
        if type(one) is not type(other) or is_opaque or not 0 < len(one.next_functions) == len(other.next_functions):
            return False
        if not _same(_private.saved_by(one), _private.saved_by(other)):
            return False
        for (node, output), (other_node, other_output) in zip(one.next_functions, other.next_functions, strict=True):
            if output != other_output:
                return False
            pairs.append((node, other_node))
    return True


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return first is second or (type(first) is type(second) and torch.equal(first, second))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return bool(first == second)
