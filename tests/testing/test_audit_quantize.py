"""Quantizers in plain NumPy, with faults planted, and the real ones of other libraries."""

import dataclasses
import functools
import runpy

import ml_dtypes
import numpy as np
import pytest

import fp8kit as fp8
from fp8kit import Scheme
from fp8kit.testing import audit_quantize

from support import fp4, oracle
from support.needs import ROOT

E2M1, E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn


def nvfp4(x, bug=None):
    """A careful quantizer, by ml_dtypes' casts."""
    blocks = x.reshape(len(x), -1, 16).astype(np.float64)
    amax = np.abs(blocks).max(2, keepdims=True)
    finite = np.isfinite(amax)
    whole = np.float32(np.where(finite, amax, 0).max() / 2688)
    whole = whole if bug == "no floor" else max(whole, np.float32(2.0**-126))
    if bug == "half the block":
        amax = np.abs(blocks[..., :8]).max(2, keepdims=True)
    if bug == "hides":
        amax = np.nan_to_num(amax, nan=1)
    scale = np.clip(amax / 6 / whole, 0 if bug == "zero scale" else 2.0**-6, 448)
    scale = np.where(finite | (bug == "hides"), scale, np.nan).astype("f4").astype(E4M3)
    quotient = blocks / (scale.astype(float) * whole)
    if bug == "ties down":
        quotient = quotient * (1 - 2.0**-22)
    if bug == "flushes":
        quotient = np.where(np.abs(quotient) < 1, 0, quotient)
    codes = np.nan_to_num(quotient).clip(-6, 6).astype("f4").astype(E2M1).view(np.uint8)
    even, odd = (
        (codes[..., :8], codes[..., 8:]) if bug == "halves" else (codes[..., ::2], codes[..., 1::2])
    )
    data = (odd | even << 4 if bug == "high first" else even | odd << 4).reshape(len(x), -1)
    scale = scale[..., 0]
    if bug == "swizzled":
        scale = scale.reshape(-1, 4, 32, scale.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4).ravel()
    scale = {"transposed": scale.T, "noise": scale[::-1]}.get(bug, scale)
    return codes if bug == "unpacked" else data, scale, 1 / whole if bug == "divisor" else whole


@pytest.mark.parametrize(
    ("bug", "faults", "finding"),
    [
        (None, [], ("scale_rule", "nearest")),
        ("zero scale", [], ("packing", "low_first")),
        ("high first", ["swapped nibbles"], ("packing", "high_first")),
        ("halves", ["packed in halves"], ("packing", "halves")),
        ("unpacked", ["not packed"], ("packing", "unpacked")),
        ("swizzled", ["swizzled scales"], ("scale_layout", "swizzled")),
        ("transposed", ["transposed scales"], ("scale_layout", "transposed")),
        ("divisor", ["inverted tensor scale"], ("scale_rule", "nearest")),
        ("noise", ["unreadable"], ("scale_rule", None)),
        ("half the block", ["wrong scale", "wrong huge block"], ("rounding", "nearest_even")),
        ("ties down", ["wrong tie"], ("rounding", "nearest_even")),
        ("flushes", ["flushed subnormal"], ("scale_rule", "nearest")),
        ("no floor", ["wrong zero tensor"], ("scale_rule", "nearest")),
        ("hides", ["lost NaN", "lost Inf"], ("scale_rule", "nearest")),
    ],
)
def test_planted_faults(bug, faults, finding):
    audit = audit_quantize(functools.partial(nvfp4, bug=bug), "nvfp4", shape=(128, 128))
    assert (bool(audit), list(audit.faults)) == (not faults, faults), str(audit)
    assert getattr(audit, finding[0]) == finding[1]


def test_an_example_shows_its_fault_again():
    example = audit_quantize(functools.partial(nvfp4, bug="ties down"), "nvfp4").examples[
        "wrong tie"
    ]
    x = np.zeros((2, 16), np.float32)
    x[0, :2], x[1, 0] = (example.input, example.amax), 336
    data, scale, whole = nvfp4(x, "ties down")
    again = fp8.dequantize(fp8.ScaledArray(data, scale, "nvfp4", tensor_scale=whole))[0, 0]
    assert example.actual == again != fp8.dequantize(fp8.quantize(x, "nvfp4"))[0, 0]


def by_rows(x, scale_of, saturates=True):
    """FP8 with a float32 scale for each row."""
    scale = scale_of(np.abs(x).max(1, keepdims=True)).astype(np.float32)
    quotient = (
        np.where(np.isfinite(x), np.clip(x / scale, -448, 448), x) if saturates else x / scale
    )
    return quotient.astype(E4M3), scale


def test_fp8_with_float_scales():
    def audit(function):
        return audit_quantize(function, "channel", shape=(128, 64))

    def safe(amax):
        return np.maximum(amax / 448, 1e-30)

    naive = audit(lambda x: by_rows(x, lambda amax: amax / 448))
    assert naive.faults == ("wrong zero block", "wrong tiny block")
    powers = audit(lambda x: by_rows(x, lambda amax: 2 ** np.ceil(np.log2(safe(amax)))))
    assert (powers.faults, powers.scale_rule) == ((), "power_of_two")
    inverted = audit(lambda x: (by_rows(x, safe)[0], 1 / by_rows(x, safe)[1]))
    assert inverted.faults == ("inverted scales",)
    clipped = audit(lambda x: by_rows(x, lambda amax: np.minimum(safe(amax), 1e20)))
    assert "wrong huge block" in clipped.faults
    assert clipped.examples["wrong huge block"].amax == 2.0**77
    unclamped = audit(lambda x: by_rows(x, lambda amax: safe(amax) * 0.9, saturates=False))
    assert unclamped.faults[:2] == ("wrong scale", "no saturation")


OURS = [
    *map(Scheme.of, ("tensor", "channel", "block", "mxfp8")),
    *fp4.UNSEARCHED,
    *fp4.SEARCHED[:3],
]
OURS += [Scheme("e5m2", (1, 32), scale_format="float16"), Scheme("e5m3fnu", (1, 32))]


@pytest.mark.parametrize("scheme", OURS, ids=repr)
def test_we_pass_and_are_described(scheme):
    source = ["float32", "bfloat16", "float16", "float64"][OURS.index(scheme) % 4]
    audit = audit_quantize(
        lambda x: fp8.quantize(x, scheme), scheme, source=source, shape=(140, 70)
    )
    assert audit, str(audit)
    assert (audit.scale_rule, audit.rounding) == (scheme.scale_rule, "nearest_even")


@pytest.mark.parametrize("rounding", oracle.ROUNDINGS)
def test_each_rounding_is_found(rounding):
    seed = {"seed": 0} if rounding == "stochastic" else {}
    audit = audit_quantize(lambda x: fp8.quantize(x, "mxfp4", rounding=rounding, **seed), "mxfp4")
    assert (audit.faults, audit.rounding) == ((), rounding)


def test_too_few_random_bits_are_a_bias():
    def coarse(x):
        bits = np.random.default_rng(0).integers(4, size=x.shape, dtype=np.uint16) << 14
        return fp8.quantize(x, "mxfp4", rounding="stochastic", random_bits=bits)

    assert audit_quantize(coarse, "mxfp4").faults == ("biased",)


def test_another_rule_than_the_schemes_is_reported_and_passes():
    floor = dataclasses.replace(Scheme.of("mxfp4"), scale_rule="floor")
    audit = audit_quantize(lambda x: fp8.quantize(x, floor), "mxfp4")
    assert (audit.ok, audit.scale_rule) == (True, "floor")


def test_a_refused_kind_of_block_is_no_fault():
    def strict(x):
        return fp8.quantize(np.asarray_chkfinite(x), "mxfp4")

    audit = audit_quantize(strict, "mxfp4")
    assert audit
    assert audit.blocks["NaN"].remark.startswith("refused (ValueError")


def test_torchao_and_compressed_tensors_as_their_sources_say():
    peers = runpy.run_path(str(ROOT / "benchmarks" / "quantize_audits.py"))

    def audit(name, scheme, **options):
        return audit_quantize(functools.partial(peers[name], scheme=scheme, **options), scheme)

    for mode, rule in {
        "FLOOR": "floor",
        "RCEIL": "ceil",
        "CEIL": "ceil_of_amax",
        "EVEN": "even",
    }.items():
        found = audit("torchao", "mxfp4", mode=mode)
        assert (found.scale_rule, found.rounding, found.faults) == (rule, "nearest_even", ())
    found = audit("compressed_tensors", "nvfp4")
    assert (found.ok, found.scale_rule, found.blocks["zero block"].scale) == (
        True,
        "nearest",
        0.125,
    )


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: nvfp4(x)[:2], r"must return \(data, scale, tensor_scale\)"),
        (lambda x: (x, *nvfp4(x)[1:]), "its data holds float32"),
        (lambda x: (nvfp4(x)[0][:5], *nvfp4(x)[1:]), r"not \(256, 64\) and \(256, 8\)"),
        (lambda x: (None, None, None), "cannot convert an array of object"),
        (lambda x: x.cuda(), "AttributeError"),
    ],
)
def test_what_cannot_be_judged_is_an_error(function, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        audit_quantize(function, "nvfp4")


@pytest.mark.parametrize(
    "largest",
    [
        lambda x: x.max(),
        lambda x: np.abs(x[:64]).max(),
        lambda x: np.abs(x[-1]).max(),
        lambda x: np.abs(x).max() / 1.9,
        lambda x: np.abs(x).max() * 448,
    ],
    ids=["no abs", "first tile", "last row", "too small", "448 forgotten"],
)
def test_a_wrong_tensor_amax_is_a_fault(largest):
    def kernel(x):
        amax = largest(np.where(np.isfinite(x), x, 0).astype(float))
        return fp8.quantize(x, "nvfp4", tensor_scale=max(amax / 2688, 2.0**-126))

    assert "wrong tensor scale" in audit_quantize(kernel, "nvfp4", shape=(128, 64)).faults


def test_a_fixed_tensor_scale_passes():
    audit = audit_quantize(lambda x: fp8.quantize(x, "nvfp4", tensor_scale=1.0), "nvfp4")
    assert (audit.faults, audit.scale_rule) == ((), "nearest"), str(audit)
    assert "tensor scale: always 1" in str(audit)


def with_mx_scale(scheme, scale_of):
    def kernel(x):
        amax = np.abs(np.where(np.isfinite(x), x, 0)).reshape(len(x), -1, 32).max(2).astype(float)
        scale = np.clip(scale_of(amax) / Scheme.of(scheme).format.max, 2.0**-127, 2.0**127)
        return fp8.quantize(np.asarray_chkfinite(x), scheme, scale=scale)

    return audit_quantize(kernel, scheme, shape=(128, 64))


def test_a_scale_that_is_twice_too_large_is_no_search():
    assert with_mx_scale("mxfp8", lambda amax: amax)
    assert "wrong scale" in with_mx_scale("mxfp8", lambda amax: 2 * amax).faults


def test_a_large_epsilon_is_a_fault():
    assert with_mx_scale("mxfp4", lambda amax: np.maximum(amax, 1e-12))
    large = with_mx_scale("mxfp4", lambda amax: np.maximum(amax, 2e-2))
    assert large.faults == ("wrong tiny block",)
