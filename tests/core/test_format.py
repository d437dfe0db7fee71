import csv
import dataclasses
import math
import pickle

import ml_dtypes
import numpy as np
import pytest

import fp8kit as fp8
from fp8kit import Format

from support import inputs, wide
from support.compare import assert_same_bytes
from support.needs import shared


@pytest.mark.parametrize("format", inputs.IN_ML_DTYPES, ids=str)
def test_values_and_limits_equal_ml_dtypes(format):
    dtype = getattr(ml_dtypes, format.name)
    info = ml_dtypes.finfo(dtype)
    assert format.dtype == dtype
    assert Format.of(dtype) is Format.of(np.dtype(dtype)) is format
    for limit in ("bits", "max", "smallest_normal", "smallest_subnormal", "eps"):
        assert getattr(format, limit) == float(getattr(info, limit)), limit
    codes = np.arange(2**format.bits, dtype=np.uint8)
    assert_same_bytes(format.values, codes.view(dtype).astype(np.float64))


def test_values_equal_the_p3109_tables():
    with shared("p3109-values.csv").open() as file:
        columns = list(zip(*csv.reader(file), strict=True))[1:]
    assert len(columns) == 30
    for name, *cells in columns:
        np.testing.assert_array_equal(Format.of(name).values, list(map(float.fromhex, cells)), name)


def test_the_catalogue_lists_each_format_once():
    assert len(set(fp8.formats())) == len(fp8.formats()) == 40
    assert Format.of("binary8p4sf").name == "float8_e4m3fnuz"
    assert Format.of("binary8p3sf").name == "float8_e5m2fnuz"


def test_defaults():
    assert Format(5, 2).name == "float8_e5m2"
    assert Format(4, 3, nan="negative_zero").name == "float8_e4m3fnuz"
    assert Format(4, 3, bias=9).name == "float8_e4m3b9"


def test_the_name_is_only_for_display():
    mine = Format(4, 3, nan="all_ones", name="mine")
    assert mine.name == "mine"
    assert {mine: 1}[Format.of("e4m3fn")] == 1
    assert mine.dtype == ml_dtypes.float8_e4m3fn
    assert mine.name_in("mlir") == "f8E4M3FN"
    assert fp8.cast([1], mine).dtype == mine.dtype


def test_without_subnormals():
    format = Format(2, 1, nan=None, subnormals=False)
    assert format.values[:8].tolist() == [0, 0, 1, 1.5, 2, 3, 4, 6]
    assert format.smallest_subnormal == format.smallest_normal == 1
    assert fp8.round([0.5, 0.51, -0.9], format).tolist() == [0, 1, -1]
    assert fp8.round([1e-9, 1.2], format, rounding="to_odd").tolist() == [1, 1.5]
    assert Format.of(format.name) == format != Format.of("e2m1fn")
    assert Format(3, 0, nan=None, subnormals=False) == Format(3, 0, nan=None)


@pytest.mark.parametrize("format", [*inputs.FORMATS, *wide.FORMATS], ids=str)
def test_repr_and_pickle_give_the_format_back(format):
    for copy in (eval(repr(format)), pickle.loads(pickle.dumps(format))):
        assert (copy, copy.name) == (format, format.name)
    assert Format.of(format._key) == format
    assert b"fp8kit._" not in pickle.dumps(format)


def test_formats_cannot_change():
    format = Format.of("e5m2")
    with pytest.raises(dataclasses.FrozenInstanceError):
        format.bias = 3
    with pytest.raises(ValueError, match="read-only"):
        format.values[0] = math.pi
    with pytest.raises(ValueError, match="belongs to another format"):
        dataclasses.replace(format, bias=3)
    assert dataclasses.replace(Format(3, 4, bias=1), bias=2).name == "float8_e3m4b2"
    assert dataclasses.replace(format, bias=3, name=None) == Format(5, 2, bias=3)


@pytest.mark.parametrize(
    ("bits", "options", "cause"),
    [
        ((9, 23), {}, "at most 32 bits"),
        ((1, 3), {"subnormals": False}, "no positive finite value"),
        ((0, 7), {}, "exponent_bits >= 1"),
        ((4, 3), {"infinity": False}, "needs infinity"),
        ((7, 0), {}, "mantissa bit"),
        ((4, 3), {"nan": None, "infinity": True}, "needs a NaN"),
        ((4, 3), {"signed": False, "nan": None}, "unsigned"),
        ((4, 3), {"signed": False, "nan": "negative_zero"}, "unsigned"),
        ((4, 3), {"zero": False}, "zero=False"),
        ((1, 0), {"nan": "all_ones"}, "no positive finite value"),
        ((4, 3), {"bias": 148}, "exact in float32"),
        ((4, 3), {"bias": -114}, "exact in float32"),
        ((4, 3), {"bias": -(10**9)}, "exact in float32"),
        ((4, 3), {"nan": "fn"}, "'ieee', 'all_ones', 'negative_zero', None"),
        ((4.0, 3), {}, "exponent_bits must be an integer"),
        ((4, 3), {"signed": "no"}, "True or False"),
    ],
)
def test_impossible_formats_are_refused(bits, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        Format(*bits, **options)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("e4m3", "'float8_e4m3fn'.*448.*'float8_e4m3'.*240"),
        ("E5M2", "did you mean 'e5m2'"),
        ("float8_e4m3fnz", "did you mean 'float8_e4m3fn"),
        ("f8_e4m3", r"'f8E4M3' \(float8_e4m3\)"),
        ("float64", "at most 32 bits"),
        ("e5m3", "did you mean"),
        ("banana", "unknown format 'banana'"),
    ],
)
def test_wrong_names_get_a_hint(name, hint):
    with pytest.raises(ValueError, match=hint):
        Format.of(name)


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("e4m3fn", "f8_e4m3fn f8E4M3FN FLOAT8E4M3FN F8_E4M3 fp8_e4m3 Float8E4M3EXT fp8e4nv 10"),
        ("e5m2", "f8_e5m2 f8E5M2 FLOAT8E5M2 F8_E5M2 fp8_e5m2 Float8E5M2EXT fp8e5 12"),
        ("e4m3fnuz", "f8_e4m3fnuz f8E4M3FNUZ FLOAT8E4M3FNUZ F8_E4M3FNUZ - - fp8e4b8 11"),
        ("e5m2fnuz", "f8_e5m2fnuz f8E5M2FNUZ FLOAT8E5M2FNUZ F8_E5M2FNUZ - - fp8e5b16 13"),
        ("e8m0fnu", "f8_e8m0fnu f8E8M0FNU FLOAT8E8M0 F8_E8M0 fp8_e8m0 - - 14"),
        ("float8_e4m3", "- f8E4M3 - - - - - 8"),
        ("e3m4", "- f8E3M4 - - - - - 7"),
        ("e4m3b11fnuz", "- f8E4M3B11FNUZ - - - - - 9"),
        ("e5m3fnu", "- f8E5M3FNU - - - - - -"),
        ("binary8p4se", "- - - - - - - -"),
    ],
)
def test_spellings(name, spellings):
    format = Format.of(name)
    systems = ("thunder", "mlir", "onnx", "safetensors", "sycl", "spirv", "triton", "dlpack")
    for system, spelling in zip(systems, spellings.split(), strict=True):
        if spelling == "-":
            with pytest.raises(ValueError, match=f"{system} has no type for"):
                format.name_in(system)
        elif system == "dlpack":
            assert format.name_in(system) == int(spelling)
        else:
            assert format.name_in(system) == spelling
            assert Format.of(spelling) is format
