"""Other libraries' files cannot name these dtypes. They must refuse them, and keep their codes."""

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

import fp8kit as fp8

from support.compare import assert_same_bytes

DTYPE = fp8.Format(4, 3, bias=9).dtype
EVERY = np.arange(256, dtype=np.uint8).view(DTYPE)


def through_hdf5(x, path):
    with h5py.File(path, "w") as file:
        file["x"] = x
    with h5py.File(path) as file:
        return file["x"][:]


def through_zarr(x, path):
    zarr.save(path, x)
    return zarr.load(path)


def through_parquet(x, path):
    pd.DataFrame({"x": x}).to_parquet(path)
    return pd.read_parquet(path)["x"].to_numpy()


@pytest.mark.parametrize("through", [through_hdf5, through_zarr, through_parquet])
def test_the_dtype_is_refused_and_its_codes_return(through, tmp_path):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=r"(?i)type"):
        through(EVERY, tmp_path / "direct")
    assert_same_bytes(through(EVERY.view(np.uint8), tmp_path / "codes").view(DTYPE), EVERY)
    numbers = EVERY[~np.isnan(EVERY)]
    assert_same_bytes(through(numbers.astype("float32"), tmp_path / "wide").astype(DTYPE), numbers)
