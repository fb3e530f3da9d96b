"""Whether ``tf.recompute_grad`` is at work, which TensorFlow does not tell. Keras rematerialises with it too."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterator
from types import CodeType

import tensorflow as tf


def _nested_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_in(constant)


_RUNNERS = frozenset(_nested_in(inspect.unwrap(tf.recompute_grad).__code__))


def is_recomputed() -> bool:
    """True in both runs of the wrapped function, and while the second is differentiated."""
    return any(frame.f_code in _RUNNERS for frame, _ in traceback.walk_stack(inspect.currentframe()))
