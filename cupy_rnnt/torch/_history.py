"""How a deferred tensor came from others, so that its values can pass through theirs, as they would unfused.

A form leads straight to the hidden layer, so a gradient that takes it passes no tensor on the way. That matters only
to a hook on one of those, which may be added at any time. So values are made by running the operation again wherever
its operands are as they were, and a hook that would be passed by is an error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor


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
                "register_hook or retain_grad was called on a tensor of the joiner after it had been used, and the "
                "fused joiner has no gradient to give it. Call that as soon as the tensor is made."
            )


class Recipe(NamedTuple):
    function: Callable[..., Any]
    arguments: Any  # The positional ones, and the keywords.
    autocast: Any  # The type, or None.
    stamps: list[Any]  # Of the tensors among the arguments.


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
    if not list(tensors_in(value, kind)):
        return value
    if isinstance(value, dict):
        return {key: replaced(item, kind, replace) for key, item in value.items()}
    return (list if isinstance(value, list) else tuple)(replaced(item, kind, replace) for item in value)
