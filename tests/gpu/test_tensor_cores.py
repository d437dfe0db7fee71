"""The emulated accumulator and the audit, against cuBLAS on a real Hopper card."""

import pytest
import torch

import fp8kit as fp8

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
        reason="needs a Hopper GPU",
    ),
]


def subnormal(*shape):
    """Around the subnormals of both formats."""
    return torch.randn(shape) * 2.0 ** torch.randint(-17, -5, shape)


def large(*shape):
    return (torch.randn(shape) * 200).clamp(-448, 448)


DRAWS = [torch.rand, torch.randn, subnormal, large]


@pytest.mark.parametrize("draw", DRAWS)
def test_our_kernel_gives_the_emulated_bits(draw, monkeypatch):
    monkeypatch.setattr("fp8kit._backends.triton.vendor.in_fp8", lambda *_: None)
    torch.manual_seed(0)
    x, w = draw(200, 8192), draw(384, 8192)
    a, b = fp8.quantize(x.cuda(), "tile"), fp8.quantize(w.cuda(), "block").T
    actual = fp8.matmul(a, b, accumulator="native").cpu()
    a, b = fp8.quantize(x, "tile"), fp8.quantize(w, "block").T
    assert torch.equal(actual, fp8.matmul(a, b, accumulator="hopper", promote_every=128))


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("shape", [(128, 16384, 256), (16, 1040, 64), (512, 512, 512)])
@pytest.mark.parametrize("left", ["e4m3fn", "e5m2"])
@pytest.mark.parametrize(("fast", "promote_every"), [(True, None), (False, 128)])
def test_cublas_gives_the_emulated_bits(draw, shape, left, fast, promote_every):
    rows, length, columns = shape
    torch.manual_seed(0)
    a, b = fp8.cast(draw(rows, length), left), fp8.cast(draw(columns, length), "e4m3fn").T
    one = torch.ones((), device="cuda")
    actual = torch._scaled_mm(
        a.cuda(), b.cuda(), one, one, out_dtype=torch.float32, use_fast_accum=fast
    ).cpu()
    emulated = fp8.matmul(a, b, accumulator="hopper", promote_every=promote_every)
    assert torch.equal(actual, emulated), f"{(actual != emulated).float().mean():.1%} differ"
    if draw is torch.rand:  # where the loss is surest to show
        causes = fp8.testing.audit_matmul(a, b, actual).causes
        assert any(cause.startswith("hopper") for cause in causes)
