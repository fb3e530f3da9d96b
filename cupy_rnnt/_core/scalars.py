"""Checks of a single number, flag or name."""

from __future__ import annotations

import math
import numbers

import numpy as np


def is_integer(value: object) -> bool:
    return isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool)


def number(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number; got {value!r}.")
    return value


def non_negative(name: str, value: float) -> float:
    """Return an option as a float, refusing anything but a finite number of at least 0."""
    if not 0 <= number(name, value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative; got {value}. Leave it out to turn it off.")
    return float(value)


def one_of(name: str, value: str, choices: tuple[str, ...], others: str = "") -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}{others}; got {value!r}.")
    return value


def positive_integer(name: str, value: int) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    if value < 1:
        raise ValueError(f"{name} must be at least 1; got {value}.")
    return int(value)


def flag(name: str, value: bool) -> bool:
    if not isinstance(value, (int, np.bool_)) or value not in (False, True):
        raise TypeError(f"{name} must be True or False; got {value!r}.")
    return bool(value)
