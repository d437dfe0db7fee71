"""Habits of ml_dtypes' own types that other libraries rely on."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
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
