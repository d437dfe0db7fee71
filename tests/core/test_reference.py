"""The reference against peers, and the tests' oracle against the reference."""

import gfloat
import gfloat.formats
import numpy as np
import pytest

from fp8kit import Format
from fp8kit._spec import reference

from support import inputs, oracle
from support.compare import assert_same_bytes
from support.needs import shared

GFLOAT_FORMATS = {
    "e4m3fn": gfloat.formats.format_info_ocp_e4m3,
    "e5m2": gfloat.formats.format_info_ocp_e5m2,
    "e2m3fn": gfloat.formats.format_info_ocp_e2m3,
    "e3m2fn": gfloat.formats.format_info_ocp_e3m2,
    "e2m1fn": gfloat.formats.format_info_ocp_e2m1,
} | {
    f"binary8p{p}{sign.name[0]}{domain.name[0]}".lower(): gfloat.formats.format_info_p3109(
        8, p, sign, domain
    )
    for sign in gfloat.Signedness
    for domain in gfloat.Domain
    for p in range(1, 8 + (sign == gfloat.Signedness.Unsigned))
}


@pytest.mark.parametrize("format", inputs.FORMATS, ids=str)
def test_the_oracle_gives_the_references_codes(format):
    rng = np.random.default_rng(0)
    x = np.append(rng.choice(inputs.edges(format, np.float64), 150), [0, -0.0, np.inf, -np.inf])
    x = np.append(x, inputs.spread_out(rng, 150, format))
    random = rng.integers(65536, size=x.shape)
    for mode in oracle.MODES:
        pairs = zip(x.tolist(), random.tolist(), strict=True)
        expected = np.uint8([reference.encode(value, format, *mode, bits) for value, bits in pairs])
        assert_same_bytes(oracle.encode(x, format, *mode, random), expected, x, mode)


@pytest.mark.parametrize(
    "format", [f for f in inputs.IN_ML_DTYPES if f.zero or not inputs.HAS_OLD_ML_DTYPES], ids=str
)
def test_equal_to_ml_dtypes(format):
    halves = [inputs.all_16_bit(name).astype(np.float32) for name in ("float16", "bfloat16")]
    x = inputs.accepted(np.concatenate([*halves, inputs.edges(format, np.float32)]), format)
    if not format.zero:  # ml_dtypes misrounds float32's subnormals, as 1.25 * 2^-127 shows
        x = x[~((x > 0) & (x < 2.0**-126))]
    elif not format.signed:  # where a negative value rounds to zero, ml_dtypes gives NaN
        x = x[~((x < 0) & (x >= -format.smallest_subnormal / 2))]
    with np.errstate(all="ignore"):
        assert_same_bytes(oracle.encode(x, format), x.astype(format.dtype), x)


@pytest.mark.parametrize("name", GFLOAT_FORMATS)
def test_equal_to_gfloat(name):
    format, rng = Format.of(name), np.random.default_rng(0)
    x = np.append(inputs.edges(format, np.float64), inputs.spread_out(rng, 2000, format))
    x = x[(np.abs(x) < 1e200) & ((np.abs(x) > 1e-200) | (x == 0))]  # gfloat works in float64
    x = x if format.signed else np.abs(x)
    random = rng.integers(65536, size=x.shape)
    for rounding, their_name in oracle.IN_GFLOAT.items():
        mode = gfloat.RoundMode[their_name]
        for overflow in ("saturate", "nonfinite") if format.nan else ("saturate",):
            saturate = overflow == "saturate"
            expected = gfloat.round_ndarray(GFLOAT_FORMATS[name], x, mode, saturate, random, 16)
            actual = format.values[oracle.encode(x, format, rounding, overflow, random)]
            np.testing.assert_array_equal(actual, expected, f"{rounding} {overflow}")


def test_equal_to_the_sycl_and_cuda_headers():
    data = np.load(shared("vendor-casts.npz"))
    assert len(data.files) == 13
    for key in data.files[1:]:
        _, name, rounding, overflow = key.split()
        format = Format.of(name)
        # They spell NaN differently, and to e8m0fnu they drop the sign and take zero.
        chosen = np.ones(len(data["x"]), bool) if format.signed else data["x"] > 0
        actual = oracle.encode(data["x"][chosen], format, rounding, overflow)
        np.testing.assert_array_equal(format.values[actual], format.values[data[key][chosen]], key)


def test_philox_gives_the_published_words():
    halves = np.uint16([reference.random_bits(0, index) for index in range(8)])
    assert halves.view("<u4").tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_float_rounding_equals_numpys():
    x = inputs.spread_out(np.random.default_rng(0), 3000)
    for dtype, scale in (("float16", 2.0**-6), ("float32", 2.0**-135), ("float32", 1)):
        actual = [reference.to_float(value, dtype) for value in (x * scale).tolist()]
        assert_same_bytes(np.array(actual), (x * scale).astype(dtype).astype(float))
