"""`Accumulator`: the bits of the reference, which sums in exact fractions."""

import dataclasses
import functools
import pickle
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8kit as fp8
from fp8kit import Accumulator, Format, Scheme
from fp8kit._spec import reference

from support import inputs, oracle, wide
from support.compare import assert_same_bytes
from support.products import values

SUM_FORMATS = [f for f in wide.FORMATS if f.signed] + [
    *map(Format.of, ("e4m3fn", "e5m2fnuz", "e3m2fn"))
]


def expected(a, b, accumulator, initial=0.0):
    a, b = values(a), values(b)
    starts = np.broadcast_to(values(initial), (len(a), b.shape[1])).tolist()
    sums = [
        [
            reference.accumulate(row, column, accumulator, s)
            for column, s in zip(b.T.tolist(), line, strict=True)
        ]
        for row, line in zip(a.tolist(), starts, strict=True)
    ]
    return np.where(np.isnan(sums), np.nan, np.add(sums, 0.0)).astype(np.float32)


def check(a, b, accumulator, initial=None):
    actual = fp8.matmul(a, b, accumulator=accumulator, initial=initial)
    wanted = expected(a, b, accumulator, 0.0 if initial is None else initial)
    assert_same_bytes(actual, wanted, note=accumulator)


def test_the_reference_is_numpys_float16_and_exact_sums():
    a, b = fp8.cast(np.random.default_rng(0).standard_normal((2, 300)), "e4m3fn").astype(np.float16)
    lines = a.tolist(), b.tolist()
    assert reference.accumulate(*lines, Accumulator("float16")) == functools.reduce(np.add, a * b)
    once = reference.accumulate(*lines, Accumulator("float16", group=300))
    assert once == np.float16(float(sum(map(Fraction, (a * b).tolist()))))


@functools.cache
def cases(format):
    """Sums that stay in range, that underflow and that overflow, of short and of long products."""
    rng, found = np.random.default_rng(0), []
    levels = np.sqrt([format.smallest_subnormal * 4, min(1, format.max / 50), format.max / 3])
    for at, rounding in enumerate(oracle.DETERMINISTIC):
        for group, operand in (1, "e8m3"), (1, "float32"), (2 + at, "float32"):
            a = rng.standard_normal((3, 11)) * levels[:, None] ** 2
            a, b = (
                np.float32(fp8.round(x, operand, overflow="saturate"))
                for x in (a, rng.standard_normal((11, 17)))
            )
            accumulator = Accumulator(format, rounding=rounding, group=group)
            found.append((a, b, accumulator, expected(a, b, accumulator)))
    return found


@pytest.mark.parametrize("format", SUM_FORMATS, ids=str)
def test_every_rounding(format, isa):
    for a, b, accumulator, sums in cases(format):
        assert_same_bytes(fp8.matmul(a, b, accumulator=accumulator), sums, note=accumulator)
        for row in range(3):  # alone, a row of moderate values takes the loop in float32
            actual = fp8.matmul(a[row], b, accumulator=accumulator)
            assert_same_bytes(actual, sums[row], note=accumulator)


@pytest.mark.parametrize("rounding", oracle.DETERMINISTIC)
def test_a_tiny_term_decides_a_tie_whatever_cancels(rounding, isa):
    """No pair of float64 holds these sums."""
    terms = np.float32(
        [2.0**120, 2.0**60, 1, 2.0**-11, 2.0**-70, 2.0**-140, -(2.0**60), -(2.0**120), -(2.0**-70)]
    )
    rng = np.random.default_rng(0)
    a = np.stack(
        [rng.permutation(terms * [1, 1, 1, 1, 1, sign, 1, 1, 1]) for sign in (1, -1, 0) * 3]
    )
    b = np.float32([[1, -1, 2.0**-100, 2.0**100, 0]] * len(terms))
    check(np.float32(a), b, Accumulator("float16", rounding=rounding, group=len(terms)))
    for group in 1, 2:  # and one product, far below the running sum
        check(
            np.float32([[1, 2.0**-30]]),
            np.float32([[1, 1], [2.0**-30, -(2.0**-30)]]),
            Accumulator("bfloat16", rounding=rounding, group=group),
        )


@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize("name", ["float16", "e4m3fn", "binary12p7se", "e2m3fn"])
def test_nan_and_inf(name, group, isa):
    lines = np.float32(
        [
            [1, 2, 3],
            [np.inf, 1, 1],
            [np.inf, -np.inf, 1],
            [0, np.nan, 1],
            [0, 0, 0],
            [-3e38, 1, 3e38],
        ]
    )
    for rounding in "nearest_even", "toward_zero":
        check(lines, lines.T, Accumulator(name, rounding=rounding, group=group))


@pytest.mark.parametrize("format", inputs.FORMATS, ids=str)
def test_every_operand_format(format):
    finite = np.flatnonzero(np.isfinite(format.values)).astype(np.uint8)
    a, b = np.random.default_rng(0).choice(finite, (2, 3, 7)).view(format.dtype)
    for group in 1, 4:
        check(a, b.T, Accumulator("tf32", group=group))


@pytest.mark.parametrize("dtype", ["f8", "f2", ml_dtypes.bfloat16, ">f4", "i2"])
def test_wide_operands_and_initial(dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((2, 4, 9)) * 9).astype(dtype)
    check(a, b.T, Accumulator("bfloat16", group=2), initial=rng.standard_normal(4))


@settings(max_examples=25)
@given(
    sizes=st.tuples(*[st.sampled_from([0, 1, 5, 70])] * 3),
    group=st.sampled_from([1, 3, 65, 10**12]),
    threads=st.integers(1, 3),
)
def test_any_shape_layout_and_threads(sizes, group, threads):
    (rows, depth, columns), rng = sizes, np.random.default_rng(0)
    a = fp8.cast(rng.standard_normal((2, depth, rows)), "e4m3fnuz").mT
    b = rng.standard_normal((depth, columns)).astype(np.float32)[::-1]
    accumulator = Accumulator("e5m6", group=group)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fp8kit._backends.native.runtime.threads", threads)
        actual = fp8.matmul(a, b, accumulator=accumulator)
    assert actual.shape == (2, rows, columns)
    if actual.size:  # the reference is slow, so only some outputs
        assert_same_bytes(actual[1, ::23, ::23], expected(a[1, ::23], b[:, ::23], accumulator))


def test_threads_change_no_bit(monkeypatch):
    a, b = np.random.default_rng(0).standard_normal((2, 200, 300), np.float32)
    products = []
    for threads in 1, 3:
        monkeypatch.setattr("fp8kit._backends.native.runtime.threads", threads)
        products.append(fp8.matmul(a, b.T, accumulator=Accumulator("float16", group=4)))
    assert_same_bytes(*products)


@pytest.mark.parametrize(
    ("scheme", "every"),
    [("channel", None), ("channel", 24), ("mxfp8", 16), ("nvfp4", 16), ("mxfp4", 32)],
)
def test_scales_are_applied_at_each_promotion(scheme, every, isa):
    a, b = (fp8.quantize(x, scheme) for x in np.random.default_rng(0).standard_normal((2, 3, 64)))
    accumulator = Accumulator("bfloat16", rounding="toward_zero", group=4)

    def parts(x):
        """Each element's value and scale."""
        ones = fp8.ScaledArray(
            x.data,
            np.ones(x.scale.shape, "f4"),
            Scheme(x.scheme.format, x.scheme.block, packed=x.scheme.packed),
        )
        scales = x.scale.astype(np.float32) * (x.tensor_scale or np.float32(1))
        return fp8.dequantize(ones), scales.repeat(64 // scales.shape[1], 1)

    (x, x_scales), (y, y_scales), total = parts(a), parts(b), np.zeros((3, 3), np.float32)
    for start in range(0, 64, every or 64):
        span = slice(start, start + (every or 64))
        sums, scale = (
            expected(x[:, span], y[:, span].T, accumulator),
            np.outer(x_scales[:, start], y_scales[:, start]),
        )
        for at in np.ndindex(3, 3):
            total[at] = reference.to_float(
                Fraction(float(sums[at]) * float(scale[at])) + Fraction(float(total[at]))
            )
    actual = fp8.matmul(a, b.T, accumulator=accumulator, promote_every=every, bias=np.float32(0.1))
    assert_same_bytes(actual, total + np.float32(0.1))


def test_it_is_plain_data():
    mine = Accumulator(Format(5, 10), rounding="to_odd", group=4)
    assert repr(mine) == "Accumulator('float16', rounding='to_odd', group=4)"
    for each in mine, Accumulator("e5m6"), Accumulator(Format(3, 9, name="own")):
        assert {each: 1}[pickle.loads(pickle.dumps(each))] == 1
        assert eval(repr(each)) == each
    assert dataclasses.replace(mine, group=1, rounding="nearest_even") == Accumulator(np.float16)


X = np.ones((2, 64), np.float32)
MX = fp8.quantize(X, "mxfp8")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Accumulator("e8m0fnu"), "needs a format with a sign"),
        (lambda: Accumulator("float64"), "at most 32 bits"),
        (lambda: Accumulator("float16", rounding="stochastic"), "rounding must be one of"),
        (lambda: Accumulator("float16", group=0), "at least 1"),
        (lambda: fp8.matmul(X, X.T, accumulator="float16"), r"Accumulator\('float16'\)"),
        (lambda: fp8.matmul(MX, MX.T, accumulator=Accumulator("tf32")), "pass a promote_every"),
        (lambda: fp8.matmul(MX, MX.T, accumulator=Accumulator("tf32", group=5)), "adds 5 products"),
        (
            lambda: fp8.matmul(X, X.T, accumulator=Accumulator("tf32", group=4), promote_every=6),
            "multiple of 4",
        ),
        (
            lambda: fp8.matmul(
                np.uint8([16]).view(ml_dtypes.float4_e2m1fn), [1.0], accumulator=Accumulator("tf32")
            ),
            "have 4 bits",
        ),
    ],
)
def test_refusals_name_their_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
