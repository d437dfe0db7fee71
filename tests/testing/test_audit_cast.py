import functools
import runpy

import gfloat
import gfloat.formats
import jax.numpy as jnp
import numkong
import numpy as np
import pytest
import torch

import fp8kit as fp8
from fp8kit.testing import CastExample, audit_cast

from support import inputs, oracle
from support.needs import ROOT

E4M3, E5M2, E8M0 = map(fp8.Format.of, ("e4m3fn", "e5m2", "e8m0fnu"))
FLOAT32 = {"sources": ["float32"]}


@pytest.fixture(scope="module")
def peers():
    return runpy.run_path(str(ROOT / "benchmarks" / "cast_audits.py"))


def ours(format, rounding="nearest_even", overflow="nonfinite", verb=fp8.encode):
    seed = 1 if rounding == "stochastic" else None
    return lambda x: verb(x, format, rounding=rounding, overflow=overflow, seed=seed)


def test_finds_torchs_double_rounding(peers):
    audit = audit_cast(functools.partial(peers["with_torch"], format=E4M3), E4M3)
    assert (audit.rounding, audit.overflow) == ("nearest_even", "saturate")
    assert audit.examples == {
        "double rounding": CastExample("float64", np.nextafter(2.0**-10, 1), 0.0, 2.0**-9)
    }
    assert not audit
    assert str(audit).splitlines() == [
        "FAILED (double rounding): float8_e4m3fn, rounding nearest_even, overflow saturate",
        "  double rounding: float64 0.0009765625000000002 gives 0.0, not 0.001953125 "
        "(first rounded to float32)",
        "  tried: float32, float64, float16, bfloat16",
    ]


def test_finds_torchs_quirks_in_e8m0(peers):
    audit = audit_cast(functools.partial(peers["with_torch"], format=E8M0), E8M0)
    assert set(audit.faults) == {"wrong zero", "dropped sign", "wrong rounding", "double rounding"}


def test_finds_onnxruntimes_480(peers):
    cast = functools.partial(peers["with_onnxruntime"], format=E4M3)
    audit = audit_cast(functools.partial(cast, saturate=0), E4M3)
    assert (audit.overflow, audit.faults) == ("nonfinite", ("missed overflow",))
    assert "float32 480.0 gives 448.0, not nan" in str(audit)
    assert audit.sources == ("float32",)
    assert audit_cast(functools.partial(cast, saturate=1), E4M3)


def test_finds_numkongs_nan_on_its_vector_paths():
    enabled = [name for name, on in numkong.get_capabilities().items() if on and name != "serial"]
    if "haswell" not in enabled:
        pytest.skip("this CPU has no AVX2")
    try:
        for name in enabled:
            numkong.disable_capability(name)
        serial = audit_cast(lambda x: numkong.astype(x, "e4m3"), E4M3, **FLOAT32)
        numkong.enable_capability("haswell")
        avx2 = audit_cast(lambda x: numkong.astype(x, "e4m3"), E4M3)
    finally:
        for name in enabled:
            numkong.enable_capability(name)
    assert "lost NaN" not in serial.faults
    assert "lost NaN: float32 nan gives 448.0" in str(avx2)


@pytest.mark.parametrize("format", inputs.WITH_DTYPE, ids=str)
def test_passes_ml_dtypes(format):
    audit = audit_cast(lambda x: x.astype(format.dtype), format)
    assert audit, str(audit)
    assert audit.rounding == "nearest_even"
    assert audit.overflow == ("nonfinite" if format.nan else "saturate")
    assert len(audit.sources) == 4


@pytest.mark.parametrize(("rounding", "overflow"), oracle.MODES)
def test_passes_and_names_each_of_our_modes(rounding, overflow):
    audit = audit_cast(ours(E4M3, rounding, overflow), E4M3)
    assert audit, str(audit)
    # Toward zero no finite value overflows, so these two are the same.
    same = (rounding, overflow) == ("toward_zero", "propagate")
    assert (audit.rounding, audit.overflow) == (rounding, "nonfinite" if same else overflow)


def check_clean(format, modes, verb):
    for rounding, overflow in modes:
        audit = audit_cast(ours(format, rounding, overflow, verb), format)
        assert audit, f"{rounding} {overflow} {audit}"
        # Some modes are alike in some formats, so compare what they do.
        x = inputs.edges(format, np.float64)
        named = ours(format, audit.rounding, audit.overflow)(x)
        np.testing.assert_array_equal(named, ours(format, rounding, overflow)(x))


@pytest.mark.parametrize("index", [*range(0, 40, 4), *range(40, len(inputs.FORMATS))])
def test_passes_us_in_other_formats(index):
    mode = oracle.MODES[5 * index % len(oracle.MODES)]
    check_clean(inputs.FORMATS[index], [mode], (fp8.encode, fp8.round)[index // 3 % 2])


@pytest.mark.slow
@pytest.mark.parametrize("verb", [fp8.encode, fp8.round])
@pytest.mark.parametrize("format", inputs.FORMATS, ids=str)
def test_passes_us_in_every_format_and_mode(format, verb):
    check_clean(format, oracle.MODES, verb)


@pytest.mark.parametrize(
    ("mode", "bits", "rounding"),
    [("TiesToAway", 0, "nearest_away"), ("Stochastic", 8, "stochastic")],
)
def test_passes_gfloat(mode, bits, rounding):
    rng, format = np.random.default_rng(0), gfloat.formats.format_info_ocp_e5m2

    def cast(x):
        random = rng.integers(1 << bits, size=x.shape)
        return gfloat.round_ndarray(
            format, oracle.widen(x), gfloat.RoundMode[mode], True, random, bits
        )

    audit = audit_cast(cast, E5M2, sources=["float32", "float16"])
    assert audit, str(audit)
    assert (audit.rounding, audit.overflow) == (rounding, "saturate")


def changed(format, where, to, **modes):
    """Our cast, as values, with other results for some inputs."""

    def cast(x):
        x = oracle.widen(x)
        right = fp8.decode(ours(format, **modes)(x), format, dtype="float64")
        return np.where(where(x, right), to(x, right) if callable(to) else to, right)

    return cast


def carries(x, right):
    return (np.abs(right) > np.abs(x)) & (np.abs(np.frexp(right)[0]) == 0.5) & (np.abs(x) > 0.014)


def without_carry(x, right):
    return np.where(np.abs(right) == 2.0**-6, 0 * right, right / 2)


def through(dtype, format):
    return lambda x: fp8.encode(x.astype(dtype), format)


def ignoring_low_bits(x):
    top = (oracle.widen(x).view(np.int64) & -(1 << 45)).view(np.float64)
    return fp8.encode(np.where(np.isnan(x), np.nan, top), E4M3)


def after(value):
    return float(np.nextafter(np.float32(value), np.float32(np.inf)))


SEEDED = {
    "float64 through float32": (E5M2, through("f4", E5M2), "double rounding", 2.0**-17 + 2.0**-69),
    "through float16": (E4M3, through("f2", E4M3), "double rounding", after(2.0**-10)),
    "no sticky bits": (E4M3, ignoring_low_bits, "double rounding", after(2.0**-10)),
    "480": (E4M3, changed(E4M3, lambda x, _: x == 480, 448), "missed overflow", 480),
    "464": (E4M3, changed(E4M3, lambda x, _: x == 464, np.nan), "false overflow", 464),
    "NaN, saturating": (
        E4M3,
        changed(E4M3, lambda x, _: np.isnan(x), 448, overflow="saturate"),
        "lost NaN",
        np.nan,
    ),
    "-0 in fnuz": (
        "e4m3fnuz",
        lambda x: fp8.encode(x, "e4m3fnuz") | np.uint8(128) * (x < 0),
        "NaN for negative zero",
        -(2.0**-149),
    ),
    "no carry": (E4M3, changed(E4M3, carries, without_carry), "lost carry", 15 * 2.0**-10),
    "e8m0's lowest gap": (
        E8M0,
        changed(E8M0, lambda x, _: (x > 2.0**-127) & (x < 2.0**-126), 2.0**-126),
        "wrong rounding",
        after(2.0**-127),
    ),
    "stochastic underflow": (
        E5M2,
        changed(E5M2, lambda x, _: np.abs(x) < 2.0**-16, lambda x, _: 0 * x, rounding="stochastic"),
        "biased rounding",
        2.0**-22,
    ),
    "two random bits": (
        E5M2,
        lambda x: fp8.encode(
            x,
            E5M2,
            rounding="stochastic",
            random_bits=np.random.default_rng(0).integers(4, size=x.size, dtype=np.uint16) << 14,
        ),
        "biased rounding",
        2.0**-22,
    ),
    "flush to zero": (
        E4M3,
        changed(E4M3, lambda x, _: np.abs(x) < 2.0**-6, lambda x, _: 0 * x),
        "flushed subnormal",
        after(2.0**-10),
    ),
    "no -0": (E4M3, changed(E4M3, lambda _, right: right == 0, 0.0), "wrong sign of zero", -0.0),
    "a tie to odd": (E4M3, changed(E4M3, lambda x, _: x == 1.0625, 1.125), "wrong tie", 1.0625),
    "Inf as NaN": (E5M2, changed(E5M2, lambda x, _: np.isinf(x), np.nan), "wrong infinity", np.inf),
    "overflow as NaN": (
        E5M2,
        changed(E5M2, lambda x, right: np.isinf(right) & (np.abs(x) < 65536), np.nan),
        "wrong overflow",
        61440,
    ),
    "a shift that wraps": (
        E4M3,
        changed(E4M3, lambda x, _: x == 2.0**-41, 1),
        "wrong value",
        2**-41,
    ),
    "not rounded": (E4M3, changed(E4M3, lambda x, _: x == 17, 17), "not in the format", 17),
    "a high bit": (
        "e2m1fn",
        lambda x: fp8.encode(x, "e2m1fn") | np.uint8(128) * (x == -1),
        "invalid code",
        -1,
    ),
}


@pytest.mark.parametrize(("format", "cast", "fault", "smallest"), SEEDED.values(), ids=SEEDED)
def test_names_a_seeded_fault_and_no_other(format, cast, fault, smallest):
    audit = audit_cast(cast, format)
    assert audit.faults == (fault,), str(audit)
    np.testing.assert_equal(audit.examples[fault].input, float(smallest))
    assert f"\n  {fault}: " in str(audit)


@pytest.mark.parametrize("path", ["long", "short"])
def test_a_fault_in_one_path_of_a_kernel(path):
    def cast(x):
        in_body = np.arange(x.size) < x.size // 16 * 16
        faulty = np.isnan(x) & (in_body == (path == "long"))
        return np.where(faulty, np.uint8(0x7E), fp8.encode(x, E4M3, overflow="saturate"))

    assert f"not nan (only in {path} arrays)" in str(audit_cast(cast, E4M3, **FLOAT32))


def test_another_formats_codes_fit_no_rounding():
    audit = audit_cast(ours("e4m3fnuz"), E4M3, **FLOAT32)
    assert audit.rounding is None
    assert "wrong value" in audit.faults
    assert "rounding unknown" in repr(audit)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda codes: codes.view(np.int8),
        lambda codes: codes.tolist(),
        lambda codes: codes.reshape(-1, 1).view(E5M2.dtype),
        lambda codes: codes.reshape(-1, 32),  # whole blocks only
        lambda codes: fp8.decode(codes, E5M2, dtype="float16"),
        lambda codes: torch.from_numpy(codes).view(torch.float8_e5m2),
        lambda codes: torch.from_numpy(codes).view(torch.float8_e5m2).bfloat16().requires_grad_(),
        lambda codes: jnp.asarray(codes.view(E5M2.dtype)),
    ],
)
def test_each_kind_of_result(wrap):
    assert audit_cast(lambda x: wrap(fp8.encode(x, E5M2)), E5M2, **FLOAT32)
    faulty = audit_cast(lambda x: wrap(through("f2", E5M2)(x)), E5M2, **FLOAT32)
    assert faulty.faults == ("double rounding",)


def test_a_function_that_overwrites_its_input():
    def cast(x):
        x[:] = fp8.round(x, E4M3)
        return x

    assert audit_cast(cast, E4M3)


def test_types_that_the_function_refuses_or_misreads_are_left_out():
    def cast(x):
        if x.dtype == np.float16:
            raise TypeError("no halves")
        return fp8.encode(x.view(np.float32), E4M3)

    audit = audit_cast(cast, E4M3)
    assert audit
    assert audit.sources == ("float32",)
    assert "refused: float16 (TypeError: no halves)" in str(audit)
    assert "refused: float64 (it returned " in str(audit)


@pytest.mark.parametrize(
    ("takes", "left_out", "overflow"),
    [
        (lambda x: ~np.isnan(x), "NaN", "saturate"),
        (lambda x: ~np.isinf(x), "Inf", "saturate"),
        (np.isfinite, "NaN and Inf", "saturate"),
        (lambda x: np.abs(x) <= 448, "values out of range", None),
    ],
)
def test_values_that_the_function_refuses_are_left_out(takes, left_out, overflow):
    def cast(x):
        if not takes(x).all():
            raise ValueError("bad value")
        return fp8.encode(x, E4M3, overflow="saturate")

    audit = audit_cast(cast, E4M3, **FLOAT32)
    assert (audit.ok, audit.rounding, audit.overflow) == (True, "nearest_even", overflow)
    assert f"refused from float32: {left_out} (ValueError: bad value)" in str(audit)


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (lambda x: 1 / 0, {}, ValueError, "float32: ZeroDivisionError"),
        (lambda x: None, {}, ValueError, "cannot convert an array of object"),
        (lambda x: x[:1], {}, ValueError, "returned 1 results"),
        (ours(E5M2, verb=fp8.cast), {}, ValueError, "returned float8_e5m2, not float8_e4m3fn"),
        ("e4m3fn", {}, TypeError, "must be callable"),
        (ours(E4M3), {"sources": "float32"}, ValueError, "must be a list"),
        (ours(E4M3), {"sources": []}, ValueError, "must be a list"),
        (ours(E4M3), {"sources": ["int8"]}, ValueError, "each source must be one of"),
    ],
)
def test_bad_arguments(function, options, error, message):
    with pytest.raises(error, match=message):
        audit_cast(function, E4M3, **options)
