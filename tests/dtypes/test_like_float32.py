"""Calls into NumPy, SciPy and pandas that treat dtypes specially, with float32 as the control."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.fft
import scipy.linalg
import scipy.stats

import fp8kit as fp8

DTYPE = fp8.Format(4, 3, bias=9).dtype
VALUES = [4, 0.3125, -2, 1.5, 1.5, 0.5, 3, 0.3125, 7]
GAPPED = [4, np.nan, -2, 1.5, 1.5, np.nan, 3, 0.3125, 7]

ARRAYS = {
    "solve": lambda x: np.linalg.solve(x.reshape(3, 3), x[:3]),
    "inv": lambda x: np.linalg.inv(x.reshape(3, 3)),
    "det": lambda x: np.linalg.det(x.reshape(3, 3)),
    "svdvals": lambda x: np.linalg.svdvals(x.reshape(3, 3)),
    "eigvals": lambda x: np.sort_complex(np.linalg.eigvals(x.reshape(3, 3))),
    "lstsq": lambda x: np.linalg.lstsq(x[:8].reshape(4, 2), x[:4])[0],
    "histogram": lambda x: np.histogram(x, 3)[0],
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x[::-2], 2),
    "toeplitz": scipy.linalg.toeplitz,
    "fft": scipy.fft.fft,
    "fft by keyword": lambda x: scipy.fft.rfft(x=x, n=16),
    "fft of a list": lambda x: scipy.fft.fft2([x, x[::-1]]),
    "fft of a mixed list": lambda x: scipy.fft.fft([x[0], 1j]),
    "fft in a thread": lambda x: ThreadPoolExecutor(1).submit(scipy.fft.fft, x).result(),
    "dct": scipy.fft.dct,
}
WITH_NAN = {
    "masked max": lambda x: np.ma.masked_invalid(x).max(),
    "masked argmin": lambda x: np.ma.masked_invalid(x).argmin(),
    "masked sort": lambda x: np.ma.sort(np.ma.masked_invalid(x)).filled(0),
    "to_csv": lambda x: pd.read_csv(io.StringIO(pd.DataFrame({"x": x}).to_csv()))["x"],
    "unique": lambda x: pd.Series(x).unique(),
    "nunique": lambda x: pd.Series(x).nunique(),
    "factorize": lambda x: pd.factorize(x)[0],
    "rank": lambda x: pd.Series(x).rank(),
    "drop_duplicates": lambda x: pd.DataFrame({"x": x}).drop_duplicates(),
    "sort_values": lambda x: pd.Series(x).sort_values(),
    "as groups": lambda x: pd.DataFrame({"x": x, "y": range(9)}).groupby("x")["y"].mean(),
    "isna of scalars": lambda x: [pd.isna(item) for item in x],
    "numeric_only": lambda x: pd.DataFrame({"x": x}).max(numeric_only=True),
    "round": lambda x: pd.Series(x).round(),
    "transpose": lambda x: pd.DataFrame({"x": x, "y": x}).T,
}


def assert_like_float32(call, values, dtype=DTYPE):
    actual, expected = (np.asarray(call(np.array(values, t)), complex) for t in (dtype, np.float32))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", ARRAYS | WITH_NAN)
def test_numbers(name):
    assert_like_float32((ARRAYS | WITH_NAN)[name], VALUES)


@pytest.mark.parametrize("name", WITH_NAN)
def test_with_nan(name):
    assert_like_float32(WITH_NAN[name], GAPPED)


@pytest.mark.parametrize("method", ["min", "max"])
def test_masks_in_a_format_without_infinity(method):
    def call(x):
        return getattr(np.ma.masked_array(x, [True, False, False, True]), method)()

    assert_like_float32(call, [-7, 1, 2, 7], fp8.Format(2, 2, nan=None).dtype)


@pytest.mark.parametrize("keys", [[0] * 1000 + [1] * 1000, [0, 1] * 1000], ids=["sorted", "mixed"])
def test_the_mean_of_groups_is_right_or_refused(keys):
    """pandas 3.1 reduces sorted groups with NumPy. Its own loops have no floats of one byte."""
    groups = pd.Series(np.resize(np.array([1, 1, 2, 2], DTYPE), 2000)).groupby(keys)
    if keys == sorted(keys) and np.lib.NumpyVersion(pd.__version__) >= "3.1.0":
        assert groups.mean().tolist() == [1.5, 1.5]
    else:
        with pytest.raises(TypeError):
            groups.mean()


def test_other_types_keep_their_own_transform():
    assert scipy.fft.fft(np.ones(4, np.float32)).dtype == np.complex64


def test_scipy_is_not_needed():
    program = (
        "import sys; sys.modules['scipy'] = None; import fp8kit;"
        "assert fp8kit.Format(4, 3, bias=9).dtype.type(2) == 2"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", ["rankdata", "tvar", "moment"])
def test_statistics_see_nan_or_refuse(name):
    """SciPy asks `np.isdtype`, which takes only NumPy's own dtypes before NumPy 2.6."""
    if np.lib.NumpyVersion(np.__version__) >= "2.6.0":
        assert np.isdtype(DTYPE, "real floating")
        assert_like_float32(getattr(scipy.stats, name), GAPPED)
    else:
        with pytest.raises(TypeError, match="must be a NumPy dtype"):
            getattr(scipy.stats, name)(np.array(GAPPED, DTYPE))
