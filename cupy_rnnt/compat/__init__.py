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


_K2_MODULES = ("mutual_information", "rnnt_loss")
_NEMO_LOSSES = ("RNNTLossNumba", "TDTLossNumba", "MultiblankRNNTLossNumba")
_LIBRARIES = {
    "fast_rnnt": _Library(submodules=_K2_MODULES),
    "k2": _Library({"k2": None}, submodules=_K2_MODULES),
    "nemo": _Library(
        {
            "nemo.collections.asr.losses.rnnt": _NEMO_LOSSES,
            "nemo.collections.asr.parts.numba.rnnt_loss": _NEMO_LOSSES,
        },
        stands_in=False,
    ),
    "optimized_transducer": _Library(submodules=("transducer_loss",)),
    "speechbrain": _Library({"speechbrain.nnet.losses": None}, stands_in=False),
    "torchaudio": _Library(
        {"torchaudio.functional": ("rnnt_loss",), "torchaudio.transforms": ("RNNTLoss",)},
        submodules=("functional", "functional.functional", "transforms", "transforms._transforms"),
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
            for path in library.submodules:  # Where it defines them.
                if inner := sys.modules.get(f"{name}.{path}"):
                    defined = [key for key in drop_in.__all__ if callable(vars(inner).get(key))]
                    vars(inner).update({key: getattr(drop_in, key) for key in defined})
            continue
        if imported := sys.modules.get(name):  # Other modules may hold it.
            _replace(imported, drop_in, None)
        _stand_in(name, drop_in, library.submodules)


def _stand_in(name: str, drop_in: ModuleType, submodules: tuple[str, ...]) -> None:
    """``import a.b.c as x`` finds the module by its name, and then follows the attributes from ``a``."""
    sys.modules.update(dict.fromkeys([name, *(f"{name}.{path}" for path in submodules)], drop_in))
    for path in submodules:
        package, _, module = path.rpartition(".")
        vars(drop_in).setdefault(module, drop_in)
        if package and (function := getattr(drop_in, package)) is not drop_in:  # The package has a function's name.
            vars(function).update({public: getattr(drop_in, public) for public in (*drop_in.__all__, module)})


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
