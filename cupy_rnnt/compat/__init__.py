"""Drop-in replacements with other libraries' signatures, one module per library."""

from __future__ import annotations

import importlib
import inspect
import sys
from types import ModuleType
from typing import NamedTuple

from cupy_rnnt._core.scalars import one_of

__all__ = ["install"]


class _Library(NamedTuple):
    # A library that is more than a loss: its modules that hold losses, each with their names. None is all of ours.
    losses: dict[str, tuple[str, ...] | None] | None = None
    # Whether the drop-in can be imported in its place, and as which of its submodules too.
    stands_in: bool = True
    submodules: tuple[str, ...] = ()


_LIBRARIES = {
    "fast_rnnt": _Library(),
    "k2": _Library({"k2": None}),
    "nemo": _Library(
        {"nemo.collections.asr.losses.rnnt": ("RNNTLossNumba", "TDTLossNumba", "MultiblankRNNTLossNumba")},
        stands_in=False,
    ),
    "optimized_transducer": _Library(),
    "speechbrain": _Library({"speechbrain.nnet.losses": None}, stands_in=False),
    "torchaudio": _Library(
        {"torchaudio.functional": ("rnnt_loss",), "torchaudio.transforms": ("RNNTLoss",)},
        submodules=("functional", "transforms"),
    ),
    "warp_rnnt": _Library(),
    "warpctc_pytorch": _Library(),
    "warprnnt_numba": _Library(submodules=("rnnt_loss", "rnnt_loss.rnnt_pytorch")),
    "warprnnt_pytorch": _Library(),
    "warprnnt_tensorflow": _Library(),
}


def install(*names: str) -> None:
    """Make unmodified code in this process use the drop-ins for these libraries.

    A library that is only a loss, such as ``"warprnnt_pytorch"``, becomes importable as the drop-in. A real
    ``"k2"``, ``"torchaudio"``, ``"speechbrain"`` or ``"nemo"`` has its transducer losses replaced, and keeps the rest.
    Call this first: a name that ``from ... import`` has already copied stays as it was.
    """
    if not names:
        raise TypeError('install needs the name of a library, as in install("warprnnt_pytorch").')
    for name in names:
        one_of("Each name", name, tuple(_LIBRARIES))
    for name in names:
        library, drop_in = _LIBRARIES[name], importlib.import_module(f"{__name__}.{name}")
        if library.losses and _real(name, drop_in, required=not library.stands_in):
            for module, losses in library.losses.items():
                _replace(importlib.import_module(module), drop_in, losses)
            continue
        if imported := sys.modules.get(name):  # Other modules may hold it.
            _replace(imported, drop_in, None)
        sys.modules.update(dict.fromkeys([name, *(f"{name}.{part}" for part in library.submodules)], drop_in))


def _real(name: str, drop_in: ModuleType, required: bool) -> bool:
    try:
        return importlib.import_module(name) is not drop_in
    except ModuleNotFoundError as error:
        if required or error.name != name:
            raise
        return False


def _replace(module: ModuleType, drop_in: ModuleType, names: tuple[str, ...] | None) -> None:
    older = getattr(module, "transducer_loss", None) if module.__name__ == "speechbrain.nnet.losses" else None
    if older and "use_torchaudio" in inspect.signature(older).parameters:
        raise RuntimeError(
            "This SpeechBrain's transducer_loss calls torchaudio by default, whose loss has another scale than the "
            'drop-in for SpeechBrain 1.1. Call install("torchaudio") instead.'
        )
    for name in names or drop_in.__all__:
        setattr(module, name, getattr(drop_in, name))
