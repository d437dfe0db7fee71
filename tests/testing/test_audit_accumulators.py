"""`audit_matmul` holds a kernel to the accumulator that it is said to have."""

import numpy as np
import pytest

import fp8kit as fp8
from fp8kit import Accumulator
from fp8kit.testing import audit_matmul

A, B = fp8.cast(np.random.default_rng(0).standard_normal((2, 48, 96)), "e4m3fn")
HALF = Accumulator("float16")


def kernel(a, b, group=1):
    """NumPy's own float16 rounding of sums that float64 holds exactly."""
    a, b = a.astype(float), b.astype(float)
    sums = np.zeros((len(a), len(b)), np.float16)
    for k in range(0, a.shape[1], group):
        sums = (sums + a[:, k : k + group] @ b[:, k : k + group].T).astype(np.float16)
    return sums


@pytest.mark.parametrize("operands", [A.dtype, np.float16])
@pytest.mark.parametrize("output", [np.float16, np.float32, "bfloat16"])
def test_the_stated_sums_pass_where_the_bound_does_not(operands, output):
    a, b, actual = A.astype(operands), B.T.astype(operands), kernel(A, B).astype(output)
    audit = audit_matmul(a, b, actual, accumulator=HALF)
    assert (audit.ok, audit.causes, audit.wrong.any()) == (True, (), False)
    assert not audit_matmul(a, b, actual)


def test_one_wrong_last_bit_is_found():
    actual = kernel(A, B).astype(np.float32)
    actual[5, 7] = np.nextafter(actual[5, 7], np.float32(0))
    audit = audit_matmul(A, B.T, actual, accumulator=HALF)
    assert not audit
    assert np.argwhere(audit.wrong).tolist() == [[5, 7]]
    assert "first at (5, 7)" in str(audit)


def test_another_group_is_named():
    audit = audit_matmul(A, B.T, kernel(A, B, 16), accumulator=HALF)
    assert not audit
    assert str(audit).count("It fits") == 1
    assert "It fits accumulator=Accumulator('float16', group=16)" in str(audit)


def test_a_more_exact_sum_is_not_the_stated_one():
    audit = audit_matmul(A, B.T, fp8.matmul(A, B.T), accumulator=HALF)
    assert (audit.ok, audit.is_float32) == (False, True)
    assert "within the float32 bound" in str(audit)


def test_scales_may_be_applied_in_another_order():
    scales = np.random.default_rng(1).uniform(0.5, 2, (48, 3)).astype(np.float32)
    a, b = (fp8.ScaledArray(x, scales, fp8.Scheme("e4m3fn", (1, 32))) for x in (A, B))
    parts = [
        kernel(a.data[:, k : k + 32], b.data[:, k : k + 32])
        * a.scale[:, [k // 32]]
        * b.scale[:, k // 32]
        for k in (64, 0, 32)
    ]
    audit = audit_matmul(a, b.T, sum(parts), accumulator=HALF, promote_every=32)
    assert audit
    assert "within float32 roundings" in str(audit)
    assert not audit_matmul(a, b.T, sum(parts), accumulator=HALF, promote_every=16)
    with pytest.raises(ValueError, match="pass a promote_every"):
        audit_matmul(a, b.T, sum(parts), accumulator=HALF)


def test_truncation_does_not_hide_in_the_slack_of_promotion():
    a, b = np.random.default_rng(0).standard_normal((2, 32, 256), np.float32)
    cut = Accumulator("float32", rounding="toward_zero")
    actual = fp8.matmul(a, b.T, accumulator=cut, promote_every=32)
    audit = audit_matmul(a, b.T, actual, accumulator=Accumulator("float32"), promote_every=32)
    assert not audit
    assert f"It fits accumulator={cut}" in str(audit)


def test_overflow_is_no_proof():
    a, b = (fp8.quantize(x.astype("f4"), "tensor") for x in (A, B.T))
    audit = audit_matmul(a, b, fp8.matmul(a, b, accumulator=HALF), accumulator=HALF)
    assert "outputs are NaN or Inf, and prove little" in str(audit)


def test_tensor_cores_can_be_stated():
    actual = fp8.matmul(A, B.T, accumulator="ada")
    assert audit_matmul(A, B.T, actual, accumulator="ada")
    audit = audit_matmul(A, B.T, actual, accumulator="hopper")
    assert (audit.ok, audit.causes) == (False, ("ada",))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"accumulator": "native"}, "promises nothing"),
        ({"accumulator": "float16"}, "must be one of"),
        ({"promote_every": 32}, "promote_every needs"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(ValueError, match=cause):
        audit_matmul(A, B.T, kernel(A, B), **options)
