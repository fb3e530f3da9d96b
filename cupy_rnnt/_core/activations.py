"""The fused joiner's activations, with PyTorch's default constants and its slopes at the kinks.

Each is given for NumPy, and as C expressions of ``x`` in the words of joiner.cuh. All of them keep a NaN, and none
but the sigmoid exceeds 2 * |x| in size, on which the screen's allowance for overflow and rounding relies.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Values = Any  # A NumPy array of float32 or float64.

_LEAK = 0.01
_SELU, _SELU_FLOOR = 1.0507009873554805, 1.7580993408473766
_CUBIC = 1.5957691216057308, 0.07135481627260025  # gelu_tanh is x * sigmoid(a * x + b * x^3).
_DENSITY = 1 / math.sqrt(2 * math.pi)
# Abramowitz and Stegun's 26.2.17, which is within 7.5e-8.
_TAIL_SCALE, _TAIL_TERMS = 0.2316419, (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)


class Logistic(NamedTuple):
    """offset + gain / (1 + exp(rate * x)). For a sum x, the exponential is a product of one factor from each term."""

    offset: float
    gain: float
    rate: float


LARGEST_FACTORED = 20.0  # For larger terms the factors lose accuracy, and then overflow.


class Activation(NamedTuple):
    apply: Callable[[Values], object]  # In place.
    slope: Callable[[Values], Values]  # May overwrite its argument.
    c_value: str
    c_slope: str
    slope_takes_result: bool = False  # Whether ``slope`` takes the activation's result, in place of x.
    logistic: Logistic | None = None


def _sigmoid(x: Values, out: Values = None) -> Values:
    out = np.negative(x, out=out)
    np.exp(out, out=out)
    out += 1
    return np.reciprocal(out, out=out)


def _spread(share: Values) -> Values:
    return share * (1 - share)


def _density(x: Values) -> Values:
    return _DENSITY * np.exp(-0.5 * x * x)


def _normal_cdf(x: Values) -> Values:
    if x.dtype == np.float64:  # NumPy has no erf.
        return 0.5 * np.vectorize(math.erfc, [float])(-math.sqrt(0.5) * x)
    ratio, tail = 1 / (1 + _TAIL_SCALE * np.abs(x)), np.zeros_like(x)
    for term in _TAIL_TERMS:
        tail += term
        tail *= ratio
    tail *= _density(x)
    return np.abs(np.subtract(x > 0, tail, out=tail), out=tail)


def _cubic_gate(x: Values) -> Values:
    linear, cubic = _CUBIC
    return _sigmoid(x * (linear + cubic * x * x))


def _gelu_tanh_slope(x: Values) -> Values:
    (linear, cubic), gate = _CUBIC, _cubic_gate(x)
    return gate + x * _spread(gate) * (linear + 3 * cubic * x * x)


def _mish_gate(x: Values) -> Values:
    """tanh(softplus(x))."""
    grown = np.exp(np.minimum(x, 20))
    grown *= grown + 2
    return grown / (grown + 2)


def _mish_slope(x: Values) -> Values:
    gate = _mish_gate(x)
    return gate + x * (1 - gate * gate) * _sigmoid(x)


def _silu_slope(x: Values) -> Values:
    gate = _sigmoid(x)
    return gate + x * _spread(gate)


def _gated(gate: Callable[[Values], Values]) -> Callable[[Values], object]:
    return lambda x: np.multiply(x, gate(x), out=x)


_C_CUBIC_GATE = "sigmoid(x * (real({}) + real({}) * x * x))".format(*_CUBIC)
_C_CUBIC_SLOPE = "(real({}) + 3 * real({}) * x * x)".format(*_CUBIC)

ACTIVATIONS = {
    "identity": Activation(lambda x: x, lambda y: 1, "x", "1", slope_takes_result=True),
    "tanh": Activation(
        lambda x: np.tanh(x, out=x),
        lambda y: np.subtract(1, np.square(y, out=y), out=y),
        "hyperbolic_tangent(x)",
        "1 - square(hyperbolic_tangent(x))",
        slope_takes_result=True,
        logistic=Logistic(offset=1, gain=-2, rate=2),
    ),
    # Against a row of zeros, NumPy's maximum is vectorized. Against a number it is not.
    "relu": Activation(
        lambda x: np.maximum(x, np.zeros(x.shape[-1], x.dtype), out=x),
        lambda y: y > 0,
        "positive_part(x)",
        "x > 0",
        slope_takes_result=True,
    ),
    "sigmoid": Activation(
        lambda x: _sigmoid(x, x),
        _spread,
        "sigmoid(x)",
        "spread(sigmoid(x))",
        slope_takes_result=True,
        logistic=Logistic(offset=0, gain=1, rate=-1),
    ),
    "gelu": Activation(
        _gated(_normal_cdf),
        lambda x: _normal_cdf(x) + x * _density(x),
        "x * normal_cdf(x)",
        f"normal_cdf(x) + x * real({_DENSITY}) * exponential(-x * x / 2)",
    ),
    "gelu_tanh": Activation(
        _gated(_cubic_gate),
        _gelu_tanh_slope,
        f"x * {_C_CUBIC_GATE}",
        f"{_C_CUBIC_GATE} + x * spread({_C_CUBIC_GATE}) * {_C_CUBIC_SLOPE}",
    ),
    "leaky_relu": Activation(
        lambda x: np.maximum(x, _LEAK * x, out=x),
        lambda x: np.maximum(x > 0, _LEAK, out=x),
        f"x > 0 ? x : real({_LEAK}) * x",
        f"x > 0 ? 1 : real({_LEAK})",
    ),
    "silu": Activation(_gated(_sigmoid), _silu_slope, "x * sigmoid(x)", "sigmoid(x) + x * spread(sigmoid(x))"),
    "mish": Activation(
        _gated(_mish_gate),
        _mish_slope,
        "x * mish_gate(x)",
        "mish_gate(x) + x * (1 - square(mish_gate(x))) * sigmoid(x)",
    ),
    "selu": Activation(
        lambda x: np.add(_SELU * np.maximum(x, 0), _SELU_FLOOR * np.expm1(np.minimum(x, 0)), out=x),
        lambda x: np.where(x > 0, _SELU, _SELU_FLOOR * np.exp(x)),
        f"x > 0 ? real({_SELU}) * x : real({_SELU_FLOOR}) * expm1(x)",
        f"x > 0 ? real({_SELU}) : real({_SELU_FLOOR}) * exponential(x)",
    ),
    "hardtanh": Activation(
        lambda x: np.clip(x, -1, 1, out=x), lambda x: np.abs(x) < 1, "x < -1 ? -1 : x > 1 ? 1 : x", "x > -1 && x < 1"
    ),
}
