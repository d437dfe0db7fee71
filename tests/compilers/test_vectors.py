import csv
import io

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

import fp8kit as fp8
from fp8kit._spec.hard_inputs import hard_inputs
from fp8kit.compilers._vectors import vectors

from support import inputs, oracle

SOURCES = ["float16", "bfloat16", "float32", "float64"]


def read(text, source):
    """The inputs, and each column."""
    rows = list(csv.DictReader(io.StringIO(text)))
    columns = {
        name: [float(row[name]) if name == "value" else int(row[name], 16) for row in rows]
        for name in rows[0]
    }
    dtype = np.dtype(getattr(ml_dtypes, source, source))
    return np.array(columns["bits"], f"u{dtype.itemsize}").view(dtype), columns


def test_the_text():
    lines = vectors("e4m3fn").splitlines(keepends=True)
    assert lines[:3] == ["bits,value,code\n", "0x00000000,0.0,0x00\n", "0x80000000,-0.0,0x80\n"]
    assert {"0x43e80000,464.0,0x7e\n", "0x43f00000,480.0,0x7f\n"} < set(lines)
    assert lines[-2:] == ["0x7fffffff,nan,0x7f\n", "0xffffffff,-nan,0xff\n"]
    lines = vectors("e5m2", "float16", "stochastic").splitlines()
    assert lines[:2] == ["bits,value,random,code", "0x0000,0.0,0xe8d5,0x00"]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e8m0fnu", "e2m1fn"])
def test_codes_equal_ml_dtypes_and_values_read_back(name, source):
    x, columns = read(vectors(name, source), source)
    with np.errstate(all="ignore"):
        expected = x.astype(fp8.Format.of(name).dtype).view(np.uint8)
    assert columns["code"] == expected.tolist()
    np.testing.assert_array_equal(columns["value"], oracle.widen(x))
    np.testing.assert_array_equal(np.signbit(columns["value"]), np.signbit(x))


@pytest.mark.parametrize(("rounding", "overflow"), oracle.MODES)
def test_codes_equal_the_cores_in_every_mode(rounding, overflow):
    seed = 2**63 + 5 if rounding == "stochastic" else None
    x, columns = read(vectors("binary8p4se", "float32", rounding, overflow, seed), "float32")
    actual = fp8.encode(x, "binary8p4se", rounding=rounding, overflow=overflow, seed=seed)
    assert columns["code"] == actual.tolist()


def test_the_random_column_gives_the_codes_in_gfloat():
    x, columns = read(vectors("e5m2", "float32", "stochastic", "saturate", 7), "float32")
    format, mode = gfloat.formats.format_info_ocp_e5m2, gfloat.RoundMode.StochasticFastest
    random = np.array(columns["random"])
    expected = gfloat.round_ndarray(format, oracle.widen(x), mode, True, random, 16)
    np.testing.assert_array_equal(fp8.decode(columns["code"], "e5m2"), expected)


@pytest.mark.parametrize("source", SOURCES)
def test_hard_inputs_are_distinct_and_sorted_and_hold_every_edge(source):
    for format in inputs.FORMATS:
        x = hard_inputs(format, source)
        words, values = x.view(f"u{x.itemsize}"), oracle.widen(x)
        assert x.dtype.name == source
        assert (words[2::2] > words[:-2:2]).all()
        np.testing.assert_array_equal(values[1::2], -values[::2])
        assert np.isnan(values).any() == (format.nan is not None)
        if x.itemsize > 2:
            edges = inputs.edges(format, x.dtype.type)
            assert np.isin(edges[np.abs(edges) <= format.max], x).all(), format


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("e4m3",), "ambiguous"),
        (("e5m2", "int8"), "source must be one of"),
        (("e5m2", "float32", "up"), "rounding must be one of"),
        (("e5m2", "float32", "nearest_even", "clip"), "overflow must be one of"),
        (
            ("e5m2", "float32", "nearest_even", "saturate", 1),
            "`seed` needs `rounding='stochastic'`",
        ),
        (("e5m2", "float32", "stochastic", "saturate", -1), "`seed` must lie in"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        vectors(*arguments)
