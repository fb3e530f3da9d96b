"""The fused joiner inside the models of transformers, NeMo and ESPnet, and long recordings aligned with them."""

import importlib
from typing import TYPE_CHECKING

from cupy_rnnt.toolkits._words import Word

__all__ = ["Word", "align", "fuse"]

if TYPE_CHECKING:
    from cupy_rnnt.toolkits._aligner.align import align
    from cupy_rnnt.toolkits._fuse import fuse
else:
    # These import PyTorch when they are first used, so that cupy-rnnt-align can start without it and say what it lacks.
    _HOMES = {"align": "_aligner.align", "fuse": "_fuse"}

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return [*globals(), *_HOMES]
