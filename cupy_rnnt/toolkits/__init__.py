"""The fused joiner inside the models of transformers, NeMo and ESPnet."""

from cupy_rnnt.toolkits._fuse import fuse

__all__ = ["fuse"]
