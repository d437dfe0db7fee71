import numpy as np
import pytest

import fp8kit as fp8
from fp8kit._backends.native import runtime

from support.compare import assert_same_bytes
from support.needs import shared
from support.products import GROUPS, emulate, tensor_core_sum

CORES = pytest.mark.parametrize("core", ["hopper", "ada"])


def captures(core, format):
    data = np.load(shared(f"tensor-cores/{core}.npz"))
    a, b, start, result = (data[f"{format}_{part}"] for part in "abcd")
    dtype = fp8.Format.of(format).dtype
    return a.view(dtype), b.view(dtype), start, result


def any_codes(rng, shape, format):
    values = fp8.Format.of(format).values
    return fp8.cast(rng.choice(values[np.isfinite(values)], shape), format)


@CORES
@pytest.mark.parametrize("format", ["e4m3fn", "e5m2"])
def test_every_capture(isa, core, format):
    a, b, start, result = captures(core, format)
    assert len(result) == 5000
    actual = fp8.matmul(a[:, None], b[..., None], accumulator=core, initial=start[:, None, None])
    assert_same_bytes(actual.ravel(), result)


@CORES
def test_the_reference_gives_the_captures(core):
    for format in ("e4m3fn", "e5m2"):
        for a, b, start, result in zip(*(x[:200] for x in captures(core, format)), strict=True):
            assert tensor_core_sum(a, b, GROUPS[core], start) == result


@CORES
@pytest.mark.parametrize("formats", [("e4m3fn", "e5m2"), ("e5m2", "e5m2"), ("e4m3fn", "e4m3fn")])
def test_any_codes_and_starts(isa, core, formats):
    rng = np.random.default_rng(0)
    a, b = any_codes(rng, (6, 75), formats[0]), any_codes(rng, (75, 7), formats[1])
    a[0], a[1, 32:] = 0, 0
    a.view(np.uint8)[2] &= 0x83  # subnormals
    b.view(np.uint8)[:, 1] &= 0x83
    start = rng.standard_normal((6, 7)) * 2.0 ** np.array([-140, -120, -60, -20, 0, 25, 120])
    for initial in (0.0, start):
        actual = fp8.matmul(a, b, accumulator=core, initial=initial)
        assert_same_bytes(actual, emulate(a, b, core, initial=initial))


@CORES
@pytest.mark.parametrize(
    ("left", "right", "promote_every"),
    [
        ("tensor", "channel", None),
        ("channel", "channel", 96),
        ("tile", "block", 128),
        ("tile", "block", 64),
        ("mxfp8", "mxfp8", 32),
        (fp8.Scheme("e5m2", (2, 64), scale_format="bfloat16"), "channel", 64),
    ],
)
def test_scales_and_promotion(isa, core, left, right, promote_every):
    x, w = (np.random.default_rng(n).standard_normal((n, 200)) * 3 for n in (3, 4))
    a, b = fp8.quantize(x, left), fp8.quantize(w, right).T
    actual = fp8.matmul(a, b, accumulator=core, promote_every=promote_every, initial=1000)
    assert_same_bytes(actual, emulate(a, b, core, promote_every, 1000))


@CORES
def test_nan_and_inf(isa, core):
    a, b = np.ones((4, 70)), np.ones((70, 4))
    a[0, 3], a[1, 40], a[2, 0], a[2, 69], b[40, 1], b[40, 2] = (
        np.nan,
        np.inf,
        np.inf,
        -np.inf,
        0,
        -1,
    )
    a, b, initial = fp8.cast(a, "e5m2"), fp8.cast(b, "e4m3fn"), [0, 0, 0, -np.inf]
    actual = fp8.matmul(a, b, accumulator=core, initial=initial)
    assert np.array_equal(actual[1], [np.inf, np.nan, -np.inf, np.nan], equal_nan=True)
    assert_same_bytes(actual, emulate(a, b, core, initial=initial))


@pytest.mark.parametrize("threads", [1, 3])
def test_an_output_depends_on_its_row_and_column_alone(isa, monkeypatch, threads):
    monkeypatch.setattr(runtime, "threads", threads)
    rng = np.random.default_rng(0)
    a = fp8.quantize(rng.standard_normal((2, 1, 70, 150)), "tile")
    b = fp8.quantize(rng.standard_normal((3, 150, 131)), fp8.Scheme("e5m2", (2, 128, 50)))
    actual = fp8.matmul(a, b, accumulator="hopper", promote_every=128)
    assert actual.shape == (2, 3, 70, 131)
    for p, q, i, j in [*rng.integers(0, actual.shape, (20, 4)), (1, 2, 69, 130)]:
        row = fp8.ScaledArray(a.data[p, 0, i, None], a.scale[p, 0, i, None], "tile")
        scheme = fp8.Scheme("e5m2", (128, 1))
        column = fp8.ScaledArray(b.data[q, :, j, None], b.scale[q // 2, :, j // 50, None], scheme)
        assert actual[p, q, i, j] == emulate(row, column, "hopper", 128).item()


def test_vectors_and_empty_sums():
    x = fp8.cast(np.arange(40), "e4m3fn")
    product = fp8.matmul(x, x[::-1], accumulator="ada")
    assert (product.shape, product) == ((), tensor_core_sum(x, x[::-1], 16))
    assert fp8.matmul(x[:0], x[:0], accumulator="ada", initial=2.5) == 2.5


@pytest.mark.parametrize(
    ("scheme", "options", "error", "cause"),
    [
        ("tile", {}, ValueError, "scales change every 128 .* promote_every"),
        ("tile", {"promote_every": 96}, ValueError, "must divide 128"),
        ("channel", {"promote_every": 48}, ValueError, "multiple of 32"),
        ("channel", {"promote_every": 0}, ValueError, "positive"),
        ("channel", {"promote_every": 128.0}, TypeError, "integer"),
        (
            fp8.Scheme("e4m3fn", (1, 16)),
            {"promote_every": 32},
            ValueError,
            "cannot change every 16",
        ),
        (fp8.Scheme("e4m3fnuz"), {}, TypeError, "only e4m3fn and e5m2, and a holds .*e4m3fnuz"),
    ],
)
def test_what_the_hardware_cannot_run_is_refused(scheme, options, error, cause):
    a, b = fp8.quantize(np.ones((2, 256)), scheme), fp8.cast(np.ones((256, 2)), "e5m2")
    with pytest.raises(error, match=cause):
        fp8.matmul(a, b, accumulator="hopper", **options)
