"""Formats above 8 bits and accumulators, beside their peers: `python benchmarks/wide.py`.

It uses one thread, and every call allocates its result. Figures are billions of elements, or of
products, a second. Each peer's result is first compared with ours, where both are deterministic.
"""

import apytypes
import gfloat
import numpy as np
import pychop
import torch

import fp8kit as fp8

from products import describe_machine
from rows import Row

SIZE, SIDE = 1 << 24, 512

E5M6 = gfloat.FormatInfo(
    "e5m6",
    k=12,
    precision=7,
    bias=15,
    is_signed=True,
    domain=gfloat.Domain.Extended,
    has_nz=True,
    num_high_nans=63,
    has_subnormals=True,
    is_twos_complement=False,
)


def rounding(dtype: type) -> Row:
    x = np.random.default_rng(0).standard_normal(SIZE, dtype)
    chop = pychop.Chop(exp_bits=5, sig_bits=6, rmode=1)
    contenders = {
        "fp8kit": lambda: fp8.round(x, "e5m6"),
        "gfloat": lambda: gfloat.round_ndarray(E5M6, x),
        "pychop": lambda: chop(x),
    }
    require_equal(contenders)
    groups = [("gfloat", "pychop"), ("copy",)]
    return Row(f"Round {x.dtype} to e5m6", SIZE, contenders | {"copy": x.copy}, groups)


def stochastic_bfloat16() -> Row:
    x = torch.randn(SIZE)
    contenders = {
        "fp8kit": lambda: fp8.cast(x, "bfloat16", rounding="stochastic", seed=0),
        "torch to nearest": lambda: x.to(torch.bfloat16),
    }
    return Row("Stochastic bfloat16", SIZE, contenders, [("torch to nearest",)])


def float16_sums() -> Row:
    a, b = fp8.cast(np.random.default_rng(0).standard_normal((2, SIDE, SIDE)), "e4m3fn")
    left, right = a.astype(np.float16), b.astype(np.float16)
    theirs = [apytypes.APyFloatArray.from_float(x.astype(float), 5, 10) for x in (a, b)]
    apytypes.reset_thread_pool(1)

    def in_apytypes() -> np.ndarray:
        with apytypes.APyFloatAccumulatorContext(exp_bits=5, man_bits=10):
            return (theirs[0] @ theirs[1]).to_numpy()

    def in_numpy() -> np.ndarray:
        sums = np.zeros((SIDE, SIDE), np.float16)
        for k in range(SIDE):  # float16 holds these products exactly
            sums += left[:, k, None] * right[k]
        return sums

    def through_float32() -> np.ndarray:
        """Quicker, but it rounds twice."""
        sums, (x, y) = np.zeros((SIDE, SIDE), np.float16), np.float32([left, right])
        for k in range(SIDE):
            sums = (sums + x[:, k, None] * y[k]).astype(np.float16)
        return sums

    contenders = {
        "fp8kit": lambda: fp8.matmul(a, b, accumulator=fp8.Accumulator("float16")),
        "APyTypes": in_apytypes,
        "NumPy loop": in_numpy,
    }
    require_equal(contenders)
    contenders["NumPy loop in float32"] = through_float32
    return Row(f"{SIDE}³ with a float16 accumulator", SIDE**3, contenders, [tuple(contenders)[1:]])


def require_equal(contenders: dict) -> None:
    ours = contenders["fp8kit"]()
    for name, call in contenders.items():
        np.testing.assert_array_equal(call(), ours, name)


if __name__ == "__main__":
    describe_machine()
    print("\n| Work | fp8kit | Peers | Ratio |\n|---|---|---|---|")
    for row in rounding(np.float32), rounding(np.float64), stochastic_bfloat16(), float16_sums():
        row.measure()
        print(row.markdown(), flush=True)
