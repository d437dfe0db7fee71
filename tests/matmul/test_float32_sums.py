import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8kit as fp8
from fp8kit._backends.native import _core, panels, runtime

from support import inputs
from support.compare import assert_same_bytes
from support.products import assert_within_bound, features_of

PRESETS = ["tensor", "channel", "tile", "block", "mxfp8"]


def normal(*shape, seed=0):
    rng = np.random.default_rng([seed, *shape])
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-3, 4, shape)).astype(np.float32)


def both_layouts(depth, columns, scheme):
    return fp8.quantize(normal(columns, depth), scheme).T, fp8.quantize(
        normal(depth, columns), scheme
    )


@pytest.mark.parametrize("scheme", [*PRESETS, fp8.Scheme("e5m2", (3, 20), scale_format="bfloat16")])
def test_any_number_of_rows(isa, scheme):
    for w in both_layouts(300, 135, scheme):
        for rows in (1, 2, 3, 4, 5, 7, 64, 65):
            x = normal(rows, 300)
            assert_within_bound(fp8.matmul(x, w), x, w)
        assert_within_bound(fp8.matmul(w.T, x[:6].T), w.T, x[:6].T)


@pytest.mark.parametrize("scheme", PRESETS)
@pytest.mark.parametrize("x_power", [-140, -100, 0, 60, 120])
def test_one_row_times_weights_of_any_size(isa, scheme, x_power):
    """Its kernel scales sums instead of values, where that keeps the bound."""
    x = normal(1, 320) * np.float32(2.0**x_power)
    for power in range(-140, min(120, 105 - x_power), 13):
        w = fp8.quantize(normal(9, 320).astype(float) * 2.0**power, scheme).T
        assert_within_bound(fp8.matmul(x, w), x, w)


@pytest.mark.parametrize("format", ["e4m3fn", "e5m2", "e3m4"])
@pytest.mark.parametrize("x_power", [-149, -126, 15, 22, 23, 30, 31])
def test_one_row_times_subnormal_codes(isa, format, x_power):
    """One kernel magnifies the row, which must neither overflow it nor lose tiny products."""
    codes = np.resize(np.uint8([1, 2, 3, 129, 0, 7, 9]), (5, 96))
    x = np.linspace(0.5, 2, 96, dtype=np.float32) * np.float32(2.0**x_power)
    for scale in 2.0**-100, 1, 256:
        w = fp8.ScaledArray(codes, np.float32(scale), fp8.Scheme(format)).T
        assert_within_bound(fp8.matmul(x, w), x, w)


@pytest.mark.parametrize("shape", [(17000, 9), (9, 17000), (900, 801)])
def test_long_lines_are_taken_in_pieces(isa, shape):
    for w in both_layouts(*shape, fp8.Scheme("e4m3fn", (5, 96))):
        for rows in (1, 6):
            x = normal(rows, shape[0])
            assert_within_bound(fp8.matmul(x, w), x, w)


def test_every_code_of_every_format_is_read_exactly(isa):
    for format in inputs.FORMATS:
        values = format.values
        for codes in (np.flatnonzero(np.isfinite(values)), np.arange(len(values))):
            matrix = np.zeros((len(codes), 64), np.uint8) + np.nanargmin(np.abs(values)).astype(
                "u1"
            )
            matrix[:, 37] = codes
            w = fp8.ScaledArray(matrix, np.float32(1), fp8.Scheme(format))
            transposed = fp8.ScaledArray(matrix.T.copy(), np.float32(1), fp8.Scheme(format))
            for rows in (1, 5):
                x = np.eye(1, 64, 37, np.float32).repeat(rows, 0)
                for right in (w.T, transposed):
                    product = fp8.matmul(x, right)[-1]
                    assert np.array_equal(product, values[codes], equal_nan=True), format


@pytest.mark.parametrize("rows", [1, 8, 70])
@pytest.mark.parametrize("format", ["e4m3fn", "e5m2", "e4m3fnuz"])
def test_nan_and_inf_reach_just_their_outputs(isa, rows, format):
    x, w = normal(rows, 256), normal(256, 96)
    x[:, 5], w[9] = 0, 0  # zero times NaN is NaN
    w[5, 3], w[6, 40], w[7, 41] = np.nan, np.inf, -np.inf
    for codes in (fp8.cast(w, format), fp8.cast(w.T, format).T):
        product = fp8.matmul(x, codes)
        assert np.isfinite(product).sum() == rows * 93
        assert_within_bound(product, x, codes)
    scaled = fp8.quantize(w.T, fp8.Scheme.of("tile", format=format)).T
    assert_within_bound(fp8.matmul(x, scaled), x, scaled)
    x[-1, 9] = np.inf
    assert np.isnan(fp8.matmul(x, codes)[-1]).all()


@pytest.mark.parametrize("rows", [1, 8, 70])
@pytest.mark.parametrize(("x_size", "w_size"), [(1e30, 1e-38), (1e-30, 1e37), (1e-20, 1e-20)])
def test_extreme_scales(isa, rows, x_size, w_size):
    x = normal(rows, 256) * np.float32(x_size)
    for scheme in ("channel", "mxfp8"):
        w = fp8.quantize(normal(80, 256).astype(float) * w_size, scheme).T
        assert_within_bound(fp8.matmul(x, w), x, w)


@st.composite
def operands(draw, shape):
    order = draw(st.permutations(range(len(shape))))
    step = draw(st.sampled_from([1, 1, -1, 2]))
    stored = [shape[axis] * abs(step) for axis in order]

    def laid_out(array):
        return array[(slice(None, None, step),) * len(shape)].transpose(np.argsort(order))

    x = normal(*stored, seed=draw(st.integers(0, 9)))
    kind = draw(st.sampled_from(["scaled", "scaled", "fp8", "wide"]))
    if kind == "wide":
        return laid_out(x.astype(draw(inputs.dtypes | st.just(">f4"))))
    if kind == "fp8":
        format = draw(st.sampled_from(inputs.WITH_DTYPE))
        return laid_out(fp8.cast(x, format, overflow="saturate"))
    scaled = fp8.quantize(laid_out(x), draw(inputs.schemes()))
    laid_out(memory := np.zeros(stored, np.uint8))[...] = scaled.data.view(np.uint8)
    return fp8.ScaledArray(laid_out(memory), np.asfortranarray(scaled.scale), scaled.scheme)


@st.composite
def products(draw):
    rows, depth, columns = (draw(st.sampled_from([1, 2, 5, 33, 70, 0, 130])) for _ in range(3))
    batch = draw(st.lists(st.sampled_from([1, 2, 3, 0]), max_size=2))

    def shape(*matrix):
        leading = [draw(st.sampled_from([size, 1])) for size in batch][draw(st.integers(0, 2)) :]
        return (depth,) if draw(st.integers(0, 5)) == 5 else (*leading, *matrix)

    return draw(operands(shape(rows, depth))), draw(operands(shape(depth, columns)))


@pytest.mark.heavy
@settings(max_examples=600)
@given(
    products(),
    st.sampled_from([1 << 21, 3000, 700]),
    st.booleans(),
    st.sampled_from(_core.instruction_sets()),
)
def test_any_shapes_layouts_and_schemes(product, panel, started, isa):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "isa", _core.instruction_sets().index(isa))
        patch.setattr(_core, "product_features", lambda _: features_of(isa))
        patch.setattr(panels, "_PANEL", panel)
        patch.setattr(panels, "_LONGEST", 50)
        initial = None
        if started:
            initial = normal(*np.matmul(*(np.zeros(each.shape) for each in product)).shape[-1:])
        actual = fp8.matmul(*product, initial=initial)
    assert_within_bound(actual, *product, 0 if initial is None else initial)


def test_a_stack_of_large_matrices():
    w = fp8.quantize(normal(3, 260, 256), "block").mT
    for x in (normal(3, 2, 256), normal(2, 1, 2, 256), normal(256)):
        assert_within_bound(fp8.matmul(x, w), x, w)


def test_few_rows_do_not_depend_on_the_threads(monkeypatch):
    for w in both_layouts(700, 3000, "block"):
        for x in (normal(1, 700), normal(9, 700)):
            results = []
            for threads in (1, 2, 7):
                monkeypatch.setattr(runtime, "threads", threads)
                results.append(fp8.matmul(x, w))
            assert_same_bytes(results[1:], [results[0]] * 2)


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize("kind", ["scaled", "stepped", "bfloat16"])
def test_a_large_operand_is_not_copied(rows, kind):
    codes = np.full((8192, 8192), 0x38, np.uint8)
    w = {
        "scaled": lambda: fp8.ScaledArray(codes, np.ones((64, 64), "f4"), "block").T,
        "stepped": lambda: codes.view(ml_dtypes.float8_e4m3fn)[:, ::-1],
        "bfloat16": lambda: np.ones((8192, 8192), ml_dtypes.bfloat16),
    }[kind]()
    x = np.ones((rows, 8192), np.float32)
    tracemalloc.start()
    product = fp8.matmul(x, w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (product == 8192).all()
    assert peak < codes.nbytes / 4


def test_a_few_long_rows_are_not_copied():
    a = np.full((64, 1 << 20), 0x38, np.uint8).view(ml_dtypes.float8_e4m3fn)
    tracemalloc.start()
    product = fp8.matmul(a, a.T)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (product == 1 << 20).all()
    assert peak < a.nbytes / 3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@np.errstate(over="ignore")
def test_the_result_is_rounded_once(dtype):
    x, w = normal(9, 64) * 200, fp8.quantize(normal(64, 70) * 9, "tensor")
    assert_same_bytes(fp8.matmul(x, w, dtype=dtype), fp8.matmul(x, w).astype(dtype))
