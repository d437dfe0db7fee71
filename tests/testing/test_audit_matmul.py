"""Each fault is injected by plain NumPy that shares no code with the audit."""

import tracemalloc

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import fp8kit as fp8
from fp8kit._spec.accumulator import TENSOR_CORES
from fp8kit.testing import audit_matmul
from fp8kit.testing._matmul import product

BF16, F16, F32 = ml_dtypes.bfloat16, np.float16, np.float32
OUTPUTS = [F32, BF16, F16, np.float64]

# M, K, N and the schemes of a and of the weights b.T. Every block scheme ends ragged.
CASES = {
    "tensor": (24, 96, 40, "tensor", "tensor"),
    "channel": (33, 520, 17, "channel", "channel"),
    "block": (20, 300, 140, "tile", "block"),
    "mxfp8": (9, 80, 30, "mxfp8", "mxfp8"),
    "one row": (1, 384, 200, "tile", "tile"),
}


def draw(shape, kind, seed):
    random = np.random.default_rng(seed)
    x = random.standard_normal(shape) if kind == "normal" else random.random(shape)
    return (x * 2 ** random.uniform(-1, 1, (*shape[:-1], 1))).astype(F32)


def operands(m, k, n, left=None, right=None, kind="normal", format="e4m3fn"):
    a, w = (
        fp8.quantize(x, fp8.Scheme.of(scheme, format=format)) if scheme else fp8.cast(x, format)
        for x, scheme in ((draw((m, k), kind, 1), left), (draw((n, k), kind, 2), right))
    )
    return a, w.T


def spread(x, scale=None):
    """A scale for each element."""
    if not isinstance(x, fp8.ScaledArray):
        return np.ones(x.shape, F32)
    scale = (x.scale if scale is None else scale).astype(F32)
    for axis, size in enumerate(x.scheme.block or (-1, -1)):
        scale = scale.take(np.arange(x.shape[axis]) // size * (size > 0), axis)
    return scale


def raw(x):
    return x.data if isinstance(x, fp8.ScaledArray) else x


def dense(x):
    return fp8.dequantize(x) if isinstance(x, fp8.ScaledArray) else x.astype(F32)


def summed(a, b, group, dtype=F32, order=None):
    """Groups of products, each added to a running sum of a type."""
    starts = np.arange(0, a.shape[1], group)
    total = np.zeros((a.shape[0], b.shape[1]), dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        for k in starts if order is None else order(starts):
            total = (total.astype(F32) + a[:, k : k + group] @ b[k : k + group]).astype(dtype)
    return total


def tensor_core(a, b, group, every=None):
    """The published model. Scales are applied one after the other, unlike in `matmul`."""
    x, y = raw(a).astype(float), raw(b).astype(float)
    least = [ml_dtypes.finfo(raw(side).dtype).minexp for side in (a, b)]

    def exponent(v, lowest=-126):
        return np.where(v == 0, -500, np.maximum(np.frexp(v)[1] - 1, lowest))

    def chop(v, top):
        return np.trunc(v / 2.0 ** (top - 13)) * 2.0 ** (top - 13)

    total, length = F32(0), x.shape[1]
    for start in range(0, length, every or length):
        partial = np.zeros((x.shape[0], y.shape[1]))
        for k in range(start, min(start + (every or length), length), group):
            u, v = x[:, k : k + group, None], y[None, k : k + group]
            top = (exponent(u, least[0]) + exponent(v, least[1])).max(1)
            top = np.maximum(top, exponent(partial))
            partial = chop(partial, top) + chop(u * v, top[:, None]).sum(1)
            partial = chop(partial, exponent(partial))
        total = total + partial.astype(F32) * spread(a)[:, start, None] * spread(b)[start]
    return total


def stored(x, dtype):
    with np.errstate(over="ignore"):
        return x.astype(dtype)


def assert_plain(audit, usual=True):
    assert (audit.ok, audit.causes, audit.wrong.any()) == (True, (), False), str(audit)
    assert audit.is_float32 or not usual, str(audit)


def assert_fails(audit, *causes):
    assert (audit.ok, audit.causes) == (False, causes), str(audit)


@pytest.mark.parametrize("kind", ["normal", "uniform"])
@pytest.mark.parametrize("case", [*CASES.values(), (5, 4096, 7), (3, 1, 2)], ids=str)
def test_correct_products_raise_no_alarm(case, kind):
    a, b = operands(*case, kind=kind)
    x, y = dense(a), dense(b)
    results = [
        x @ y,
        (torch.tensor(x) @ torch.tensor(y)).numpy(),
        summed(x, y, 1),
        summed(x, y, 1, order=np.flip),
        summed(x, y, -(-x.shape[1] // 4)),
        sum(summed(x[:, lane::8], y[lane::8], 1) for lane in range(8)),
        fp8.matmul(a, b),
    ]
    for result in results:
        for dtype in OUTPUTS:
            assert_plain(audit_matmul(a, b, stored(result, dtype)))


def test_a_float32_sum_that_swallows_its_tail_is_correct():
    a, b = np.full((5, 4000), 2.0**-24, F32), np.ones((4000, 5), F32)
    a[:, 0] = 1
    result = summed(a, b, 1)
    assert (result == 1).all()
    audit = audit_matmul(a, b, result)
    assert_plain(audit, usual=False)
    assert 0.99 < audit.ratio < 1


@pytest.mark.parametrize("seed", range(4))
def test_a_biased_float32_sum_is_not_a_dropped_tail(seed):
    """Few distinct products, all of one sign, round the same way again and again."""
    random, signs = np.random.default_rng(seed), np.repeat([1, -1], 16384)
    a, w = (fp8.quantize((random.random((n, 32768)) + 1) * signs) for n in (2, 3))
    terms = dense(a)[:, None] * dense(w)
    assert_plain(audit_matmul(a, w.T, np.cumsum(terms, axis=2)[..., -1]), usual=False)


@pytest.mark.parametrize(("left", "right"), [(1e-20, 1e-20), (1e18, 1e18), (1e-30, 1e30)])
@pytest.mark.parametrize("scheme", ["tensor", "mxfp8"])
def test_correct_products_at_the_ends_of_the_range(left, right, scheme):
    a = fp8.quantize(draw((9, 300), "normal", 1) * left, scheme)
    b = fp8.quantize(draw((7, 300), "normal", 2) * right, scheme).T
    x, y = dense(a), dense(b)
    for result in (summed(x, y, 1), np.asarray(jnp.matmul(x, y)), fp8.matmul(a, b)):
        for dtype in OUTPUTS:
            assert_plain(audit_matmul(a, b, stored(result, dtype)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_scaled_mm_is_correct(dtype):
    a, w = (fp8.quantize(torch.tensor(draw((n, 512), "normal", n))) for n in (16, 32))
    actual = torch._scaled_mm(a.data, w.data.T, a.scale, w.scale.T, out_dtype=dtype)
    assert_plain(audit_matmul(a, w.T, actual))
    actual = torch._scaled_mm(a.data, w.data.T, a.scale, 1 / w.scale.T, out_dtype=dtype)
    assert_fails(audit_matmul(a, w.T, actual), "scales_inverted")


def test_the_bound_is_exact_for_each_output():
    a, b = draw((6, 50), "normal", 1), draw((50, 7), "normal", 2)
    a[2] *= 2.0**-40  # a global tolerance would not see this row
    x, y = a.astype(float), b.astype(float)
    bound = 58 * 2.0**-24 * (abs(x) @ abs(y))
    actual = x @ y - 0.999 * bound
    assert audit_matmul(a, b, actual).ok
    actual[2, 3] += 2 * bound[2, 3]
    audit = audit_matmul(a, b, actual)
    assert_fails(audit)
    assert np.argwhere(audit.wrong).tolist() == [[2, 3]]
    assert audit.ratio == pytest.approx(1.001)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("sign", [1, -1])
def test_only_the_nearest_output_passes(dtype, sign):
    step = float(ml_dtypes.finfo(dtype).eps)
    exact = sign * np.array([1 - 0.3 * step, 1 - 0.2 * step, 1 + 0.45 * step, 1 + 0.55 * step])
    audit = audit_matmul(exact[:, None], [1.0], np.full(4, sign, dtype))
    assert audit.wrong.tolist() == [True, False, False, True]


def test_a_float16_output_overflows_where_rounding_does():
    audit = audit_matmul([[65519.0], [65521.0], [-1e6], [1e6]], [1.0], F16([np.inf] * 3 + [65504]))
    assert audit.wrong.tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    "shapes",
    [
        ((70,), (70,)),
        ((70,), (3, 70, 5)),
        ((2, 3, 4, 70), (70,)),
        ((3, 1, 5, 70), (4, 70, 6)),
        ((700, 2, 70), (700, 70, 2)),
    ],
    ids=str,
)
@pytest.mark.parametrize("block", [None, (2, 3, 32)])
def test_batches_and_vectors(shapes, block, monkeypatch):
    monkeypatch.setattr(product, "_TILE_ELEMENTS", 70 * (3 if shapes[0][0] < 700 else 300))
    a, b = (fp8.quantize(draw(s, "normal", len(s)), fp8.Scheme("e5m2", block)) for s in shapes)
    x, y = dense(a), dense(b)
    actual = np.array(x @ y)
    assert_plain(audit_matmul(a, b, actual))
    actual.flat[-1] += 100
    audit = audit_matmul(a, b, actual)
    assert audit.wrong.shape == actual.shape
    assert np.flatnonzero(audit.wrong).tolist() == [actual.size - 1]
    assert f"worst at {tuple(n - 1 for n in actual.shape)}" in str(audit)
    x[..., 64:] = 0
    assert_fails(audit_matmul(a, b, x @ y), "dropped_tail")


def test_empty_products():
    assert_plain(audit_matmul(np.ones((0, 3)), np.ones((3, 2)), np.ones((0, 2))))
    assert_plain(audit_matmul(np.ones((2, 0)), np.ones((0, 2)), np.zeros((2, 2))))
    assert_fails(audit_matmul(np.ones((2, 0)), np.ones((0, 2)), np.ones((2, 2))))


@pytest.mark.parametrize("move", [torch.tensor, jnp.asarray], ids=["torch", "jax"])
def test_other_libraries(move):
    x, w = move(draw((8, 64), "normal", 1)), move(draw((9, 64), "normal", 2))
    q = fp8.quantize(w, "mxfp8")
    assert_plain(audit_matmul(x, q.T, x @ fp8.dequantize(q).T))
    assert_fails(audit_matmul(x, q.T, x @ fp8.cast(q.data, "float32").T), "scales_missing")


def test_bad_arguments_raise():
    a, b = np.ones((2, 3)), np.ones((3, 4))
    for arguments, error, text in [
        ((a, a, a), ValueError, "K is 3 in a and 2 in b"),
        ((a, b, (a @ b).T), ValueError, r"shape \(2, 4\), and actual has \(4, 2\)"),
        ((np.ones((2, 2, 3)), np.ones((3, 3, 4)), a), ValueError, "do not broadcast"),
        ((1.0, b, a), ValueError, "at least one axis"),
        ((a, fp8.encode(b, "e5m2"), a @ b), TypeError, "b holds uint8"),
        ((a, b, fp8.cast(a @ b, "e5m2")), TypeError, "actual must be.*got float8_e5m2"),
        ((a, b, fp8.quantize(a @ b)), TypeError, "got ScaledArray"),
    ]:
        with pytest.raises(error, match=text):
            audit_matmul(*arguments)


@pytest.mark.filterwarnings("error")
def test_nan_and_inf_must_be_just_where_they_belong():
    a, b = draw((6, 40), "normal", 1), draw((40, 6), "uniform", 2)
    a[0, 3], a[1, 4], b[4, 0] = np.nan, np.inf, 0
    with np.errstate(invalid="ignore"):
        right = summed(a, b, 1)
    assert_plain(audit_matmul(a, b, right))
    changes = [((0, 1), 0), ((0, 1), np.inf), ((1, 0), np.inf), ((1, 1), -np.inf)]
    changes += [((1, 1), np.nan), ((1, 1), 3e38), ((2, 2), np.nan), ((2, 2), np.inf)]
    for index, value in changes:
        actual = right.copy()
        actual[index] = value
        audit = audit_matmul(a, b, actual)
        assert_fails(audit)
        assert (np.argwhere(audit.wrong).tolist(), audit.ratio) == ([list(index)], np.inf)
    assert_fails(audit_matmul(a, b, summed(a[:, :32], b[:32], 1)), "dropped_tail")


def test_a_sum_that_can_overflow_may_be_inf_but_not_any_number():
    a, b = F32([3e38, 3e38, -3e38]), np.ones(3, F32)
    assert_plain(audit_matmul(a, b, F32(3e38)))
    assert "ok" in (text := str(audit_matmul(a, b, F32(np.inf))))
    assert "can overflow" in text
    assert not audit_matmul(a, b, F32(1))


def read_as_fnuz(x):
    return raw(x).view(ml_dtypes.float8_e4m3fnuz).astype(F32) * spread(x)


MISTAKES = {
    "last product": ("dropped_tail", lambda a, b: dense(a)[:, :-1] @ dense(b)[:-1]),
    "all past 64": ("dropped_tail", lambda a, b: dense(a)[:, :64] @ dense(b)[:64]),
    "b as fnuz": ("fn_as_fnuz", lambda a, b: dense(a) @ read_as_fnuz(b)),
    "both as fnuz": ("fn_as_fnuz", lambda a, b: read_as_fnuz(a) @ read_as_fnuz(b)),
    "a inverted": ("scales_inverted", lambda a, b: dense(raw(a)) / spread(a) @ dense(b)),
    "both inverted": (
        "scales_inverted",
        lambda a, b: (dense(raw(a)) / spread(a)) @ (dense(raw(b)) / spread(b)),
    ),
    "b unscaled": ("scales_missing", lambda a, b: dense(a) @ dense(raw(b))),
    "both unscaled": ("scales_missing", lambda a, b: dense(raw(a)) @ dense(raw(b))),
}


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes(mistake, case, dtype):
    cause, kernel = MISTAKES[mistake]
    a, b = operands(*CASES[case])
    # Halving an operand is also what one more in the bias of its scales does.
    ties = ["wrong_exponent_bias"] if (cause, case) == ("fn_as_fnuz", "mxfp8") else []
    assert_fails(audit_matmul(a, b, kernel(a, b).astype(dtype)), cause, *ties)


def test_fnuz_mistakes_in_both_directions():
    a, b = operands(8, 40, 8)
    a[3, 5] = -0.0
    actual = read_as_fnuz(a) @ dense(b)
    assert np.isnan(actual[3]).all()
    assert "a is read as float8_e4m3fnuz\n  worst" in str(audit_matmul(a, b, actual))
    a, b = operands(8, 40, 8, format="e5m2fnuz")
    actual = dense(a.view(ml_dtypes.float8_e5m2)) @ dense(b)
    assert_fails(audit_matmul(a, b, actual), "fnuz_as_fn")


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("case", [(4, 256, 256), (3, 300, 140), (5, 130, 400)])
def test_scales_in_the_other_memory_order(case, dtype):
    a, b = operands(*case, "tile", "block")
    for wrote, read in ("CF", "FC"):
        x, y = (
            dense(q.data) * spread(q, q.scale.ravel(wrote).reshape(q.scale.shape, order=read))
            for q in (a, b)
        )
        for actual in (x @ dense(b), dense(a) @ y, x @ y):
            assert_fails(audit_matmul(a, b, actual.astype(dtype)), "scales_transposed")


def test_channel_scales_on_the_wrong_axis():
    a, b = operands(48, 48, 48, "channel", "channel")
    along_k = dense(a) @ (dense(b.data) * b.scale.T)
    exchanged = dense(a.data) @ dense(b.data) * a.scale.T * b.scale.T
    for actual in (along_k, exchanged):
        assert_fails(audit_matmul(a, b, actual), "scales_transposed")


def test_a_mistake_inside_the_bound_of_a_long_sum():
    a, b = operands(8, 16384, 8, kind="uniform")
    audit = audit_matmul(a, b, dense(a)[:, :-1] @ dense(b)[:-1])
    assert audit.ratio < 1
    assert_fails(audit, "dropped_tail")


def test_a_remark_does_not_excuse_a_mistake_inside_the_bound():
    a, b = operands(8, 16384, 8)
    audit = audit_matmul(fp8.ScaledArray(a, F32(1.01), "tensor"), b, dense(a) @ dense(b))
    assert audit.ratio < 1
    assert "times the exact ones" in str(audit)
    assert_fails(audit, "scales_missing")


def test_mistakes_with_the_same_effect_are_all_named():
    a, b = operands(8, 40, 8, kind="uniform")
    doubled = fp8.ScaledArray(a, F32(2), "tensor")
    audit = audit_matmul(doubled, b, dense(a) @ dense(b))
    assert_fails(audit, "fn_as_fnuz", "scales_missing")
    assert "cannot tell them apart" in str(audit)


@pytest.mark.parametrize(("name", "group"), [("hopper", 32), ("ada", 16)])
@pytest.mark.parametrize(
    ("case", "every"),
    [
        (CASES["tensor"], None),
        (CASES["channel"], None),
        (CASES["channel"], 128),
        (CASES["block"], 128),
        (CASES["one row"], 64),
        (CASES["mxfp8"], 32),
        ((12, 4096, 12), 128),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["normal", "uniform"])
def test_tensor_cores(name, group, case, every, kind):
    a, b = operands(*case, kind=kind)
    audit = audit_matmul(a, b, tensor_core(a, b, group, every))
    assert audit.causes == (f"{name}_promoted" if every else name,), str(audit)
    assert (f"promote_every={every}" in str(audit)) == bool(every)
    assert audit.ok == (not audit.wrong.any())


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(("name", "group"), [("hopper", 32), ("ada", 16)])
def test_tensor_cores_behind_a_16_bit_output(name, group, dtype):
    a, b = operands(40, 1024, 40, "channel", "channel", format="e5m2")
    actual = tensor_core(a, b, group).astype(dtype)
    assert audit_matmul(a, b, actual).causes == (name,)
    assert audit_matmul(a, b, actual.astype(F32)).causes == (name,)


def test_one_group_cannot_tell_hopper_from_ada():
    a, b = operands(30, 16, 30, "tensor", "tensor")
    assert_fails(audit_matmul(a, b, tensor_core(a, b, 32)), "hopper", "ada")


def test_exact_sums_are_not_blamed_on_a_tensor_core():
    a = fp8.cast(np.random.default_rng(0).integers(-3, 4, (20, 64)), "e4m3fn")
    assert_plain(audit_matmul(a, a.T, tensor_core(a, a.T, 32)))


def test_a_new_chip_is_one_line(monkeypatch):
    hopper = TENSOR_CORES["hopper"]
    monkeypatch.setitem(TENSOR_CORES, "next", type(hopper)("next", 8, 13, hopper.formats))
    a, b = operands(*CASES["tensor"])
    assert_fails(audit_matmul(a, b, tensor_core(a, b, 8)), "next")


def test_a_mistake_on_a_tensor_core():
    a, b = operands(16, 150, 16, "channel", "channel")
    audit = audit_matmul(a, b, tensor_core(a.data, b, 32))
    assert_fails(audit, "scales_missing")
    assert "accumulator='hopper'" in str(audit)
    short = a.data.copy()
    short[:, 128:] = 0
    short = fp8.ScaledArray(short, a.scale, "channel")
    assert_fails(audit_matmul(a, b, tensor_core(short, b, 16, 64)), "dropped_tail")


@pytest.mark.parametrize("kind", ["normal", "uniform"])
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize(("case", "group"), [("tensor", 16), ("channel", 1), ("block", 32)])
def test_16_bit_sums_in_common_orders(case, group, dtype, kind):
    a, b = operands(*CASES[case], kind=kind)
    actual = summed(dense(a), dense(b), group, dtype)
    for output in (dtype, F32):
        audit = audit_matmul(a, b, actual.astype(output))
        assert_fails(audit, f"{np.dtype(dtype).name}_accumulator")


@pytest.mark.parametrize("kind", ["normal", "uniform"])
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("group", [1, 7, 48])
def test_16_bit_sums_in_any_order(group, dtype, kind):
    a, b = operands(*CASES["channel"], kind=kind)
    shuffle, name = np.random.default_rng(0).permutation, np.dtype(dtype).name
    actual = summed(dense(a), dense(b), group, dtype, shuffle)
    assert_fails(audit_matmul(a, b, actual.astype(F32)), f"{name}_accumulator")
    # In its own type, the sum shows nothing but the size of its errors.
    audit = audit_matmul(a, b, actual)
    assert_fails(audit)
    assert f"A {name} accumulator errs this much" in str(audit)


def test_16_bit_sums_that_are_scaled_afterwards():
    a, b = operands(*CASES["channel"])
    for order, output in [(np.flip, F32), (None, BF16)]:
        sums = summed(dense(a.data), dense(b.data), 16, BF16, order).astype(F32)
        actual = (sums * a.scale * b.scale).astype(output)
        assert_fails(audit_matmul(a, b, actual), "bfloat16_accumulator")
    overflowed = summed(dense(a.data), dense(b.data), 16, F16) * a.scale * b.scale
    assert np.isinf(overflowed).mean() > 0.9
    assert_fails(audit_matmul(a, b, overflowed), "float16_accumulator")


def test_16_bit_sums_that_are_promoted():
    a, b = operands(*CASES["block"])
    x, y = dense(a.data), dense(b.data)
    actual = sum(
        summed(x[:, k : k + 128], y[k : k + 128], 32, BF16) * spread(a)[:, k, None] * spread(b)[k]
        for k in (0, 128, 256)
    )
    assert_fails(audit_matmul(a, b, actual), "bfloat16_accumulator")


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_widened_output_is_not_a_16_bit_sum(dtype):
    a, b = operands(*CASES["channel"])
    actual = (dense(a) @ dense(b)).astype(dtype).astype(F32)
    assert_fails(audit_matmul(a, b, actual), "rounded_output")


def test_a_sum_that_is_rounded_once_before_scaling_is_not_a_16_bit_sum():
    x, w = torch.tensor(draw((32, 512), "normal", 1)).bfloat16(), draw((32, 512), "normal", 2)
    b = fp8.quantize(torch.tensor(w)).T
    actual = ((x @ b.data.bfloat16()) * b.scale).bfloat16()
    assert_fails(audit_matmul(x, b, actual), "rounded_output")


@pytest.mark.parametrize("output", [F32, BF16])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_operands_that_are_dequantized_to_16_bits(dtype, output):
    a, b = operands(*CASES["block"])
    x, y = (dense(each).astype(dtype).astype(F32) for each in (a, b))
    for who, actual in [("b", dense(a) @ y), ("a and b", x @ y)]:
        audit = audit_matmul(a, b, actual.astype(output))
        assert audit.causes == ("rounded_operands",), str(audit)
        assert f"values of {who} were rounded to {np.dtype(dtype).name}" in str(audit)


def test_unknown_faults_inside_the_bound_are_reported():
    a, b = operands(16, 16384, 16)
    x, y = dense(a), dense(b)
    hole = x @ y
    hole[3, 5] *= 1.01
    for actual, remark in [(x @ y * 1.02, "are 1.02 times the exact"), (hole, "rows: 3 (1 of 16)")]:
        audit = audit_matmul(a, b, actual)
        assert (audit.ok, audit.is_float32, audit.causes) == (True, False, ())
        assert "unusually large" in repr(audit)
        assert remark in str(audit)


def test_half_the_product_may_also_be_a_wrong_scale():
    a, b = operands(*CASES["mxfp8"])
    audit = audit_matmul(a, b, dense(a) @ dense(b) / 2)
    assert_fails(audit, "fn_as_fnuz", "wrong_exponent_bias")
    assert "0.5 times the exact ones, as a wrong scale" in str(audit)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("kind", ["normal", "uniform"])
def test_other_faults_get_no_name(kind, dtype):
    a, b = operands(*CASES["channel"], kind=kind)
    x, y = dense(a), dense(b)
    right = x @ y
    for actual in [
        right * 1.01,
        right + 0.02 * right.std() * draw(right.shape, "normal", 3),
        np.roll(right, 1, axis=1),
        x[:, 1:] @ y[1:],
        draw(x.shape, kind, 1) @ y,  # the unquantized operand
        np.zeros_like(right),
        np.full_like(right, np.nan),
    ]:
        assert_fails(audit_matmul(a, b, actual.astype(dtype)))


@pytest.mark.parametrize(
    "kernel",
    [
        lambda a, b: tensor_core(a, b, 32),
        lambda a, b: summed(dense(a), dense(b), 4, F16).astype(F32),
        lambda a, b: summed(dense(a), dense(b), 3, F16, np.flip).astype(F32),
        MISTAKES["all past 64"][1],
        MISTAKES["b unscaled"][1],
    ],
)
def test_a_cause_must_fit_outside_the_samples(kernel, monkeypatch):
    monkeypatch.setattr(product, "_TILE_OUTPUTS", 64 * 64)
    a, b = operands(100, 96, 100, "channel", "channel")
    actual = kernel(a, b)
    assert audit_matmul(a, b, actual).causes
    actual[99, 98] += 8
    assert_fails(audit_matmul(a, b, actual))


def test_zeros_are_not_blamed_on_scales_that_would_underflow():
    a, b = operands(8, 40, 8)
    large = fp8.ScaledArray(a, F32(1e20), "tensor")
    assert_fails(audit_matmul(large, b, np.zeros((8, 8), F16)))


def test_an_unknown_fault_is_located():
    a, b = operands(40, 32, 70)
    actual = dense(a) @ dense(b)
    actual[16:32, 64:], actual[3, 2] = 0, np.nan
    audit = audit_matmul(a, b, actual)
    lines = [line.strip() for line in str(audit).splitlines()]
    assert lines[0] == "FAILED: 97 of 2800 outputs miss the float32 bound; no known cause fits"
    assert lines[1].startswith("worst at (3, 2): actual nan, exact ")
    assert lines[2:] == [
        "rows: 3, 16:32 (17 of 40)",
        "columns: 2, 64:70 (7 of 70)",
        "96 of the wrong outputs are zero",
        "1 of the wrong outputs are NaN or Inf",
        "tiles of 16 x 16 (# all wrong, + some, . none):",
        "+ . . . .",
        ". . . . #",
        ". . . . .",
    ]
    with pytest.raises(AssertionError, match="97 of 2800 outputs miss"):
        assert audit


def test_memory_follows_the_tile_and_not_the_product(monkeypatch):
    monkeypatch.setattr(product, "_TILE_OUTPUTS", 128 * 128)
    a, b = operands(1024, 32, 1024)
    actual = dense(a)[:, :16] @ dense(b)[:16]
    tracemalloc.start()
    try:
        assert_fails(audit_matmul(a, b, actual), "dropped_tail")
        assert tracemalloc.get_traced_memory()[1] < actual.nbytes
    finally:
        tracemalloc.stop()
