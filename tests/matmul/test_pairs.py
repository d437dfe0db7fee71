"""Large products by the CPU's bfloat16 dot product, and the cases that must not take it."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fp8kit as fp8
from fp8kit._backends.native import _core, methods, panels, runtime
from fp8kit._backends.native.settings import pack_product

from support import inputs
from support.compare import assert_same_bytes
from support.products import assert_within_bound, has_pairs, only_by

BFLOAT16 = ml_dtypes.bfloat16
MX_ACROSS_K = fp8.Scheme("e4m3fn", (32, 1), scale_format="e8m0fnu")  # as gradients meet a weight
SLOW = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("clang", "sanitized")]


@pytest.fixture(params=[None, *SLOW], autouse=True)
def pairs(request, use_isa):
    use_isa("avx512" if has_pairs() else _core.instruction_sets()[0], request.param)


@pytest.fixture
def without_blas(monkeypatch):
    """On other CPUs these tests still check the results, by whichever method."""
    if has_pairs():
        monkeypatch.delattr(panels, "multiply")


def normal(*shape):
    rng = np.random.default_rng(shape)
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-3, 4, shape)).astype(np.float32)


def layouts(rows, depth, scheme):
    if scheme is BFLOAT16:
        return [normal(rows, depth).astype(scheme, order=order) for order in "CF"]
    along = fp8.quantize(normal(rows, depth), scheme)
    across = map(np.asfortranarray, (along.data, along.scale))
    return [along, fp8.ScaledArray(*across, along.scheme)]


@pytest.mark.usefixtures("without_blas")
@pytest.mark.parametrize(
    "schemes",
    [
        ("tensor", "channel"),
        ("tile", "block"),
        ("mxfp8", "mxfp8"),
        ("tile", "mxfp8"),
        (BFLOAT16, "block"),
        ("mxfp8", BFLOAT16),
        (BFLOAT16, MX_ACROSS_K),
        (MX_ACROSS_K, fp8.Scheme("e5m2", (1, 1), scale_format="e8m0fnu")),
        (fp8.Scheme("e5m2", (3, 40), scale_format="bfloat16"), fp8.Scheme("e3m2fn", (7, 100))),
        (fp8.Scheme("e4m3fnuz", (-1, 600)), fp8.Scheme("e2m3fn", (5, 6), scale_format="e8m0fnu")),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(65, 1101, 407), (72, 1, 96), (131, 512, 66)], ids=str)
def test_ragged_edges_in_either_layout(schemes, shape):
    rows, depth, columns = shape
    for a in layouts(rows, depth, schemes[0]):
        for b in layouts(columns, depth, schemes[1]):
            assert_within_bound(fp8.matmul(a, b.T), a, b.T)


@pytest.mark.usefixtures("without_blas")
@pytest.mark.parametrize("scheme", ["tensor", "channel", "tile", "mxfp8", "nvfp4", "mxfp4"])
def test_zeros_and_small_gradients_stay_on_the_quick_path(scheme):
    x = normal(70, 256) * 1e-18
    x[::3], x[:, 128:] = 0, 0
    a, b = fp8.quantize(x, scheme), fp8.quantize(normal(80, 256) / 50, scheme).T
    assert_within_bound(fp8.matmul(a, b), a, b)


@pytest.mark.usefixtures("without_blas")
@pytest.mark.parametrize("shape", [(2100, 2300, 70), (66, 60000, 65)], ids=str)
def test_several_slabs_and_any_threads(shape, monkeypatch):
    rows, depth, columns = shape
    a, b = fp8.quantize(normal(rows, depth), "tile"), fp8.quantize(normal(columns, depth), "block")
    results, initial = [], normal(columns)
    for threads in (1, 2, 7):
        monkeypatch.setattr(runtime, "threads", threads)
        results.append(fp8.matmul(a, b.T, initial=initial))
    assert_within_bound(results[0], a, b.T, initial)
    assert_same_bytes(results[1:], [results[0]] * 2)


@pytest.mark.usefixtures("without_blas")
@pytest.mark.parametrize("batch", [(2, 1), (3, 5)])
def test_batches_broadcast(batch):
    a = fp8.quantize(normal(*batch, 70, 40), "mxfp8")
    b = fp8.quantize(normal(5, 40, 67), fp8.Scheme("e5m2", (2, 16, 16)))
    assert_within_bound(fp8.matmul(a, b), a, b)


@pytest.mark.usefixtures("without_blas")
@pytest.mark.parametrize("shape", [(1, 32, 256), (32, 1, 256), (2, 2, 4, 256)], ids=str)
@pytest.mark.parametrize("scheme", [BFLOAT16, "tensor", "tile"], ids=str)
def test_a_few_rows_in_a_batch_take_pairs_as_one_matrix_does(shape, scheme, monkeypatch):
    if has_pairs():
        only_by(monkeypatch, "pairs")
    a = (
        normal(*shape).astype(scheme)
        if scheme is BFLOAT16
        else fp8.quantize(normal(*shape), scheme)
    )
    w = fp8.quantize(normal(80, 256), "block").T
    assert_within_bound(fp8.matmul(a, w), a, w)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_wide_operands_are_never_rounded(dtype):
    x = normal(70, 277).astype(dtype)
    assert np.array_equal(fp8.matmul(x, fp8.cast(np.eye(277), "e4m3fn")), x.astype(np.float32))


def test_every_code_has_its_value():
    identity = np.eye(68, dtype=BFLOAT16)
    for format in inputs.FORMATS:
        codes = np.resize(np.flatnonzero(np.isfinite(format.values)), (68, 72)).astype(np.uint8)
        w = fp8.ScaledArray(codes, np.float32(1), fp8.Scheme(format))
        assert np.array_equal(fp8.matmul(identity, w), fp8.dequantize(w)), format


@pytest.mark.parametrize("left", ["tile", "mxfp8", BFLOAT16], ids=str)
@pytest.mark.parametrize("right", ["channel", "mxfp8"])
def test_no_range_is_flushed_or_overflows(left, right):
    """The instruction reads subnormals as zero, and writes zero for them."""
    exponents = [-140, -128, -118, -100, -64, -52, -20, 0, 12, 20, 60, 120]
    x, w = np.abs(normal(2, 17, 130)).astype(np.float64) / 32
    for first in exponents:
        a = x * 2.0**first
        a = a.astype(left) if left is BFLOAT16 else fp8.quantize(a, left)
        for second in exponents:
            b = fp8.quantize(w * 2.0**second, right).T
            assert_within_bound(fp8.matmul(a, b), a, b)


def repeated(values, format=None, scale=1.0):
    """Equal lines, so that their errors along K add up."""
    lines = np.resize(np.array(values, float), (16, 32))
    if format is None:
        return lines.astype(BFLOAT16)
    return fp8.ScaledArray(fp8.encode(lines, format), np.float32(scale), fp8.Scheme(format))


# Each would break the bound if pairs served it, and a single limit keeps it from them.
BEYOND_ONE_LIMIT = {
    "subnormal value": (([2.0**-130],), ([2.0**20], "e8m0fnu")),
    "subnormal product": (([2.0**-120],), ([2.0**-9], "e4m3fn", 2.0**20)),
    "subnormal sum": (([129 * 2.0**-133, -(2.0**-126)],), ([1], "e4m3fn", 2.0**20)),
    "large scaled value": (([1.5], "e4m3fn", 2.0**-149), ([2.0**15], "e5m2", 2.0**12)),
    "large scale": (([2.0**-16], "e5m2", 2.0**35), ([2.0**9], "e5m2", 2.0**-149)),
    "large element": (([2.0**70], "e8m0fnu", 2.0**-70),) * 2,
}


@pytest.mark.parametrize("case", BEYOND_ONE_LIMIT)
def test_each_limit_on_the_range_is_kept(case):
    a, b = (repeated(*side) for side in BEYOND_ONE_LIMIT[case])
    assert_within_bound(fp8.matmul(a, b.T), a, b.T)
    assert_within_bound(fp8.matmul(b, a.T), b, a.T)


@pytest.mark.parametrize("scale_format", ["float32", "e8m0fnu"])
@pytest.mark.parametrize("block", [1, 2, 14, 33])
def test_blocks_that_are_short_or_split_a_pair(block, scale_format):
    a = normal(70, 600).astype(BFLOAT16)
    w = fp8.quantize(normal(80, 600), fp8.Scheme("e4m3fn", (1, block), scale_format=scale_format))
    assert_within_bound(fp8.matmul(a, w.T), a, w.T)


def calls_of(method, factor):
    return (methods.Call(pack_product(method, (factor.element,) * 2, (None, None)), False),)


def test_the_cpu_decides_whether_pairs_are_taken(monkeypatch):
    monkeypatch.undo()  # the fixture forces them on any CPU that has the instruction
    is_quick = has_pairs() and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    monkeypatch.setattr(runtime, "isa", 0)
    factor = methods.Factor(fp8.Format.of("e4m3fn"), None, 256, 256, 256, "K")
    assert (methods.choose(factor, factor)[:1] == calls_of("pairs", factor)) == is_quick


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_nan_and_inf_propagate_and_the_start_is_kept(special):
    x, initial = normal(70, 1100), normal(70, 80)
    x[69, 1099] = special
    w = fp8.quantize(normal(80, 1100), "block").T
    for a in x.astype(BFLOAT16), fp8.cast(x, "e5m2"), fp8.quantize(x, "mxfp8"):
        assert_within_bound(fp8.matmul(a, w, initial=initial), a, w, initial)


def test_bytes_that_are_no_codes_are_refused():
    codes = np.zeros((70, 70), np.uint8)
    w = fp8.ScaledArray(codes, np.float32(1), fp8.Scheme("e3m2fn"))
    codes[69, 69] = 64
    with pytest.raises(ValueError, match="have 6 bits"):
        fp8.matmul(np.ones((70, 70), BFLOAT16), w)
