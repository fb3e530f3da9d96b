"""What differs between Keras 3 and tf_keras, which ``TF_USE_LEGACY_KERAS=1`` makes ``tf.keras``."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from packaging.version import Version  # TensorFlow brings it.

_KERAS = importlib.import_module(tf.keras.Model.__module__.partition(".")[0])
IS_LEGACY = _KERAS.__name__ == "tf_keras"


def require_supported_keras() -> None:
    """Refuse a Keras 3 that sums added losses over replicas. The layer relies on their being averaged."""
    if not IS_LEGACY and Version(_KERAS.__version__).release < (3, 8):
        raise RuntimeError(
            f"The layer RNNTLoss needs Keras 3.8 or later, but this is Keras {_KERAS.__version__}, which scales its "
            'gradient wrongly on several devices. Run pip install "keras>=3.8", or call rnnt_loss instead.'
        )


def compiled_with(model: Any, argument: str) -> Any:
    """Return the argument that ``compile`` was given, or None if the model is not compiled."""
    is_compiled = model._is_compiled if IS_LEGACY else model.compiled
    return model._compile_config.config[argument] if is_compiled else None


@contextlib.contextmanager
def added_losses_replaced(model: Any, replace: Callable[[tf.Tensor], tf.Tensor]) -> Iterator[None]:
    """Make ``model.losses`` give ``replace(loss)`` for each loss that a layer has added."""
    if IS_LEGACY:
        lists = [layer._eager_losses for layer in model._flatten_layers()]  # In a graph too, despite the name.
        replacements = [[replace(loss) for loss in losses] for losses in lists]
    else:
        lists = [model._losses_override]  # Keras reads this in place of the layers' own. An outer call may have set it.
        replacements = [list(model._losses_override) or [replace(loss) for loss in model.losses]]
    originals = [list(losses) for losses in lists]
    _fill(lists, replacements)
    try:
        yield
    finally:
        _fill(lists, originals)


def _fill(lists: list[list[tf.Tensor]], contents: list[list[tf.Tensor]]) -> None:
    for target, content in zip(lists, contents, strict=True):
        target.clear()
        target.extend(content)
