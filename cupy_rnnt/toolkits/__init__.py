"""The fused joiner inside the models of transformers, NeMo and ESPnet, and long recordings aligned with them."""

from cupy_rnnt.toolkits._aligner.align import align
from cupy_rnnt.toolkits._fuse import fuse
from cupy_rnnt.toolkits._words import Word

__all__ = ["Word", "align", "fuse"]
