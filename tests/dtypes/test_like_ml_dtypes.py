"""Habits of ml_dtypes' own types that other libraries rely on."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pandas as pd
import pytest

import fp8kit as fp8

DTYPE = fp8.Format(4, 3, bias=9).dtype


@pytest.mark.parametrize("finfo", [ml_dtypes.finfo, jnp.finfo])
def test_finfo(finfo):
    for key in (DTYPE, DTYPE.type):
        assert (finfo(key).max, finfo(key).tiny, finfo(key).nmant) == (60, 2**-8, 3)
        assert "max=60.0" in repr(finfo(key))
        assert "60.0" in str(finfo(key))


def test_the_scalar_type_has_its_dtype():
    assert np.dtype(DTYPE.type.dtype) == DTYPE.type(1).dtype == DTYPE


def test_a_change_of_sign_keeps_every_other_bit():
    codes = np.arange(256, dtype=np.uint8)
    x = codes.view(DTYPE)
    assert ((-x).view(np.uint8) == codes ^ 0x80).all()
    assert (abs(x).view(np.uint8) == codes & 0x7F).all()
    assert (np.copysign(x[:, None], x).view(np.uint8) == codes[:, None] & 0x7F | codes & 0x80).all()


@pytest.mark.parametrize("other", ["1", b"1", None, object(), 1, 1.0, [1, 2], np.float32(2)])
def test_comparing_a_scalar_with_anything(other):
    ours, theirs = DTYPE.type(1), np.float32(1)
    assert np.array_equal(ours == other, theirs == other)
    assert np.array_equal(other != ours, other != theirs)


@pytest.mark.parametrize("code", np.typecodes["AllInteger"] + np.typecodes["Float"])
def test_a_safe_cast_loses_nothing(code):
    """ml_dtypes calls the cast from int8 safe, and rounds 101 to 104."""
    assert not np.can_cast(code, DTYPE)
    if np.can_cast(DTYPE, code):
        x = np.arange(256, dtype=np.uint8).view(DTYPE)
        np.testing.assert_array_equal(x.astype(code), fp8.Format.of(DTYPE).values)


def test_float_power_is_float64_as_for_numpys_floats():
    x = np.array([1.5, 3, 7], DTYPE)
    actual, expected = np.float_power(x, x), np.float_power(*[x.astype(np.float32)] * 2)
    assert (actual.dtype, actual.tolist()) == (expected.dtype, expected.tolist())


def test_pandas_never_makes_an_integer_of_nan():
    column = pd.Series(np.array([10, np.nan, 2.5], DTYPE))
    with pytest.raises(ValueError, match="NaN or Inf"):
        column.astype("int8")
    assert column.dropna().astype("int8").tolist() == [10, 2]
