"""The 16-bit conversions give the bits that NumPy and ml_dtypes give."""

import ml_dtypes
import numpy as np
import pytest

from cupy_rnnt._core import halves

EVERY_PATTERN = np.arange(1 << 16, dtype=np.uint16)
CONVERSIONS = [(halves.to_float16, np.float16), (halves.to_bfloat16, ml_dtypes.bfloat16)]


def hard_cases(dtype):
    """Each finite value, each tie between two of them, the float32 neighbours of both, and random bits."""
    values = EVERY_PATTERN[: np.array(np.inf, dtype).view(np.uint16)].view(dtype).astype(np.float64)
    centres = np.concatenate([values, (values[:-1] + values[1:]) / 2]).astype(np.float32).view(np.int32)
    noise = np.random.default_rng(0).integers(centres.max(), size=100_000, dtype=np.int32)
    positive = np.concatenate([centres, centres + 1, centres[1:] - 1, noise]).view(np.float32)
    return np.concatenate([positive, -positive])


def assert_rounds_like_astype(convert, dtype, values):
    before = values.tobytes()
    with np.errstate(all="ignore"):
        actual, expected = convert(values).view(dtype), values.astype(dtype)
    assert values.tobytes() == before
    numbers = ~np.isnan(values)
    np.testing.assert_array_equal(actual.view(np.uint16)[numbers], expected.view(np.uint16)[numbers])
    assert np.isnan(actual[~numbers].astype(np.float32)).all()


def test_every_bfloat16_widens_exactly():
    expected = EVERY_PATTERN.view(ml_dtypes.bfloat16).astype(np.float32)
    for stored in (ml_dtypes.bfloat16, halves.BFLOAT16):
        assert halves.from_bfloat16(EVERY_PATTERN.view(stored)).tobytes() == expected.tobytes()


@pytest.mark.parametrize(("convert", "dtype"), CONVERSIONS)
def test_rounding_is_to_nearest_with_ties_to_even(convert, dtype):
    assert_rounds_like_astype(convert, dtype, hard_cases(dtype))


@pytest.mark.parametrize(("convert", "dtype"), CONVERSIONS)
@pytest.mark.parametrize(
    "bits",
    [0x477FEFFF, 0x477FF000, 0x7F7F7FFF, 0x7F7F8000, 0x7F800000, 0x7F800001, 0x7FC00000, 0x7FFFFFFF],
    ids=hex,
)
def test_overflow_infinity_and_nan_beside_ordinary_values(convert, dtype, bits):
    """The last values that stay finite in each type and the first that do not, then infinity and three NaNs."""
    values = np.array([bits, bits | 1 << 31, 0x3F801000, 0x33800001], np.uint32).view(np.float32)
    assert_rounds_like_astype(convert, dtype, values)


@pytest.mark.parametrize(("convert", "dtype"), CONVERSIONS)
def test_empty_and_strided_arrays(convert, dtype):
    values = np.random.default_rng(0).standard_normal((6, 10), np.float32)
    for view in (values[:0], values.T, values[::2, ::-3]):
        assert_rounds_like_astype(convert, dtype, view)
