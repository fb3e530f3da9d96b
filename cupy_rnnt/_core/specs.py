"""An array as a call's description sees it. Types are named by strings, such as "float32"."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

FLOAT_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
# Negative for a signed type.
INTEGER_SIZES = {f"{sign}int{8 * size}": size if sign else -size for sign in ("", "u") for size in (1, 2, 4, 8)}


class Spec(NamedTuple):
    """While a framework traces a call, the sizes are symbolic: compute with them, but do not compare them."""

    shape: tuple[int, ...]
    dtype: str


Specs = Mapping[str, Spec]


def bytes_of(specs: Specs) -> int:
    return sum(math.prod(shape) * abs((FLOAT_SIZES | INTEGER_SIZES)[dtype]) for shape, dtype in specs.values())


def sum_type(*dtypes: str) -> str:
    """The type of the loss, and of the arithmetic on a row, for inputs of these types."""
    return "float64" if "float64" in dtypes else "float32"


def least(first: int, second: int) -> int:
    """``min``, for sizes that may be PyTorch's symbolic ones."""
    for size, other in ((first, second), (second, first)):
        if hasattr(size, "__sym_min__"):
            return size.__sym_min__(other)  # type: ignore[no-any-return]
    return min(first, second)


def ceil_div(size: int, step: int) -> int:
    """How many steps cover a size."""
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
