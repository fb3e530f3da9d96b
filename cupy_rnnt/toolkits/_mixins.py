"""Changing one module's methods by giving it a subclass of the same name.

Unlike methods set on the instance, that survives copying and ``DataParallel``. Unlike hooks, it is seen by peft, which
calls ``forward`` directly. Checkpoints that record the class's name record the toolkit's.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from cupy_rnnt.toolkits._versions import needs_version

_TRIED = {"transformers": "5.27.1", "nemo": "3.0.0", "espnet2": "202511"}  # As docs/toolkits.md lists them.
_SUBCLASSES: dict[tuple[type, type], type[nn.Module]] = {}


class Mixin(nn.Module):
    """A base for classes that override a toolkit's methods, and reach the originals through ``super()``."""

    OVERRIDES: tuple[str, ...] = ()

    def __reduce_ex__(self, protocol: Any) -> Any:
        made = super().__reduce_ex__(protocol)
        parts = vars(type(self)).get("_made_from")
        return (empty_instance, parts, *made[2:]) if parts else made


def name_of(cls: type) -> str:
    """Name a class by its package and its own name, which last longer than the path between them."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def lineage(module: object) -> list[str]:
    return [name_of(cls) for cls in type(module).__mro__]


def own_classes(module: nn.Module) -> list[type]:
    """A module's classes without those that are added here, the most derived first."""
    classes: Any = type(module).__mro__
    added = [vars(cls)["_made_from"][0] for cls in classes if "_made_from" in vars(cls)]
    return [cls for cls in classes if "_made_from" not in vars(cls) and not any(issubclass(a, cls) for a in added)]


def unknown_version(module: nn.Module, what: str) -> RuntimeError:
    """Make the error for a module that is not as expected. If its toolkit is old, raise one that names the version."""
    for package in _TRIED.keys() & {name.partition(".")[0] for name in lineage(module)}:
        needs_version(package, _TRIED[package], f"{type(module).__name__} cannot be fused: {what}. Fusing it")
    return RuntimeError(
        f"{type(module).__name__} cannot be fused: {what}. It differs from the versions that docs/toolkits.md lists. "
        "Use one of those, or call cupy_rnnt.torch.JointRNNTLoss yourself."
    )


def require_attributes(module: nn.Module, *names: str) -> None:
    for name in names:
        if not hasattr(module, name):
            raise unknown_version(module, f"it has no attribute {name!r}")


def is_replaced(module: nn.Module, method: str) -> bool:
    """Whether a wrapper on the instance would hide our method. A device map's does not: it calls the one it saved."""
    return method in vars(module) and not (method == "forward" and "_old_forward" in vars(module))


def mix_in(module: nn.Module, mixin: type[Mixin]) -> None:
    if isinstance(module, mixin):
        return
    for name in mixin.OVERRIDES:
        require_attributes(module, name)
        if is_replaced(module, name):
            raise RuntimeError(
                f"{type(module).__name__} cannot be fused: its {name} has been replaced on the instance. "
                "Call fuse before whatever wraps the model, such as a Trainer."
            )
    module.__class__ = _subclass(mixin, type(module))
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = types.MethodType(type(module).forward, module)


def _subclass(mixin: type[Mixin], base: type[nn.Module]) -> type[nn.Module]:
    if (mixin, base) in _SUBCLASSES:
        return _SUBCLASSES[mixin, base]
    namespace = {name: _signed_as(getattr(mixin, name), getattr(base, name)) for name in mixin.OVERRIDES}
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    made = type(base.__name__, (mixin, base), {**namespace, **names, "_made_from": (mixin, base)})
    return _SUBCLASSES.setdefault((mixin, base), made)


def _signed_as(method: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Give a method the original's signature, which trainers read. ``functools.wraps`` would let them unwrap it."""

    def signed(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    signed.__name__, signed.__doc__ = method.__name__, original.__doc__
    vars(signed)["__signature__"] = inspect.signature(original)
    return signed


def empty_instance(mixin: type[Mixin], base: type[nn.Module]) -> nn.Module:
    """Make a fused module with no state yet. Pickles of fused models name this function."""
    return object.__new__(_subclass(mixin, base))
