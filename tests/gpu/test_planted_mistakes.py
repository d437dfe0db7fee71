"""Block-scaled FP4 kernels with the usual mistakes planted, which `audit_matmul` must name.

The kernel decodes and addresses its operands by itself, and shares no code with the audit.
"""

# ruff: noqa: N803  # Triton's constants are written in capitals

import numpy as np
import pytest
import torch

import fp8kit as fp8
from fp8kit.testing import audit_matmul

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def _small_float(code, MANTISSA: tl.constexpr, BIAS: tl.constexpr):
    field, digits = code >> MANTISSA, (code & (1 << MANTISSA) - 1).to(tl.float32) / (1 << MANTISSA)
    return tl.where(field > 0, 1 + digits, 2 * digits) * tl.exp2((field - BIAS).to(tl.float32))


@triton.jit
def _tile(data, scales, size, lines, k, count, K, BLOCK: tl.constexpr, BUG: tl.constexpr):
    """The values of some lines of an operand, without the tensor scale."""
    inside = (lines < count) & (k < K)
    byte = tl.load(data + lines * (K // 2) + k // 2, inside, other=0).to(tl.int32)
    code = byte >> 4 * (k % 2 ^ (BUG == "nibbles")) & 15
    values = _small_float(code & 7, 1, 1) * (1 - 2 * (code >> 3))

    columns = K // BLOCK
    column = (k % 64 if BUG == "stuck" else k) // (2 * BLOCK if BUG == "block" else BLOCK)
    at = lines * columns + column
    if BUG == "axis":
        at = k * tl.cdiv(count, BLOCK) + lines // BLOCK
    if BUG == "expects swizzled" or BUG == "none, swizzled":
        tile = lines // 128 * tl.cdiv(columns, 4) + column // 4
        at = 512 * tile + 16 * (lines % 32) + 4 * (lines % 128 // 32) + column % 4
    word = tl.load(scales + at, inside & (at < size), other=0).to(tl.int32)
    if BLOCK == 16 and BUG != "type":
        scale = _small_float(word, 3, 8 if BUG == "bias" else 7)
    elif BLOCK == 32 and BUG == "type":
        scale = word.to(tl.float32)
    else:
        scale = tl.exp2((word - (128 if BUG == "bias" else 127)).to(tl.float32))
    return tl.where(inside, values * scale, 0.0)


@triton.jit
def _product(
    a,
    a_scales,
    a_size,
    b,
    b_scales,
    b_size,
    out,
    factor,
    M,
    N,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    BUG: tl.constexpr,
):
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    columns = tl.program_id(1) * 128 + tl.arange(0, 128)[:, None]
    sums = tl.zeros((128, 128), tl.float32)
    for start in tl.static_range(0, K, 64):
        k = start + tl.arange(0, 64)[None, :]
        left = _tile(a, a_scales, a_size, rows, k, M, K, BLOCK, "")
        right = _tile(b, b_scales, b_size, columns, k, N, K, BLOCK, BUG)
        sums += tl.dot(left, tl.trans(right), input_precision="ieee")
    tl.store(
        out + rows * N + tl.trans(columns), sums * factor, (rows < M) & (tl.trans(columns) < N)
    )


def audit(bug, scheme, shape, device, dtype=torch.float32):
    (m, k, n), random = shape, torch.Generator().manual_seed(0)
    # Scales differ from block to block, as they do in real tensors.
    x, w = (
        torch.randn(size, k, generator=random) * 2 ** torch.randn(size, k, generator=random)
        for size in (m, n)
    )
    a, b = fp8.quantize(x.numpy(), scheme), fp8.quantize(w.numpy() / 7, scheme)
    scale = fp8.swizzle(b.scale) if bug in ("given swizzled", "none, swizzled") else b.scale
    power = {"no tensor scale": 0, "divides": -1, "twice": 2}.get(bug, 1)
    factor = float(a.tensor_scale or 1) * float(b.tensor_scale or 1) ** power

    def words(array):
        return torch.from_numpy(array.view(np.uint8)).to(device)

    out = torch.empty(m, n, device=device)
    operands = words(a.data), words(a.scale), a.scale.size, words(b.data), words(scale), scale.size
    _product[-(-m // 128), -(-n // 128)](*operands, out, factor, m, n, k, a.scheme.block[1], bug)
    return audit_matmul(a, b.T, out.to(dtype))


SHAPES = [(128, 256, 128), (16, 128, 256), (40, 160, 72)]
MISTAKES = {
    "nibbles": "nibbles_swapped",
    "given swizzled": "swizzled_as_plain",
    "expects swizzled": "plain_as_swizzled",
    "no tensor scale": "tensor_scale_missing",
    "divides": "tensor_scale_inverted",
    "twice": "tensor_scale_twice",
    "block": "wrong_block_size",
    "axis": "scales_transposed",
    "stuck": "scales_not_advanced",
    "bias": "wrong_exponent_bias",
    "type": "wrong_scale_type",
}
CASES = [("nvfp4", bug) for bug in MISTAKES]
CASES += [("mxfp4", bug) for bug, cause in MISTAKES.items() if not cause.startswith("tensor")]


@pytest.mark.parametrize(("scheme", "bug"), CASES)
def test_each_mistake_is_named(scheme, bug, device):
    # An e4m3fn scale with one more in its bias is also one of e4m3fnuz.
    ties = ["wrong_scale_type"] if (scheme, bug) == ("nvfp4", "bias") else []
    for shape, dtype in zip(SHAPES, (torch.float32, torch.bfloat16, torch.float32), strict=True):
        found = audit(bug, scheme, shape, device, dtype)
        expected = {MISTAKES[bug], *ties}
        if "swizzled" in bug and (scheme, shape[1]) == ("nvfp4", 256):
            # With 16 scales in a row, swizzling is its own inverse.
            expected = {"swizzled_as_plain", "plain_as_swizzled"}
        assert (found.ok, set(found.causes)) == (False, expected), f"{shape}: {found}"


@pytest.mark.parametrize("bug", ["none", "none, swizzled"])
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_no_correct_kernel_is_accused(scheme, bug, device):
    for shape in SHAPES:
        for dtype in torch.float32, torch.bfloat16:
            found = audit(bug, scheme, shape, device, dtype)
            assert (found.ok, found.causes) == (True, ()), f"{shape}: {found}"


@pytest.mark.parametrize("scales_first", [True, False])
@pytest.mark.parametrize(
    "cause", [None, "nibbles_swapped", "nibbles_in_halves", "subnormals_flushed"]
)
def test_a_kernel_that_works_in_bfloat16(cause, scales_first):
    torch.manual_seed(0)
    x, w = torch.randn(40, 256).bfloat16(), fp8.quantize(torch.randn(72, 256), "nvfp4")
    low, high = (half.unflatten(1, (-1, 8)) for half in (w.data & 15, w.data >> 4))
    codes = {
        "nibbles_swapped": torch.stack([high, low], 3).flatten(2),
        "nibbles_in_halves": torch.cat([low, high], 2),
    }.get(cause, torch.stack([low, high], 3).flatten(2))
    sizes = torch.tensor([0, 0.5 * (cause != "subnormals_flushed"), 1, 1.5, 2, 3, 4, 6])
    weight = (torch.cat([sizes, -sizes])[codes.long()] * w.scale.float()[..., None]).flatten(1)
    if scales_first:
        actual = x @ (weight * w.tensor_scale).bfloat16().T
    else:
        actual = (x @ weight.bfloat16().T) * w.tensor_scale
    rounding = "rounded_operands" if scales_first else "rounded_output"
    assert audit_matmul(x, w.T, actual).causes == (cause or rounding,)
