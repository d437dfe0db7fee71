"""Products on a device, against float64 products of what the CPU quantizes."""

from functools import partial

import numpy as np
import pytest
import torch

import fp8kit as fp8
from fp8kit import Scheme
from fp8kit._backends import choose

from support import pretend
from support.training import normal

E5M2 = Scheme("e5m2")


def values(x):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choose, "forced", None)
        if isinstance(x, fp8.ScaledArray):
            x = fp8.dequantize(fp8.ScaledArray(x.data.cpu(), x.scale.cpu(), x.scheme))
        return x.cpu().double()


def quantized(x, scheme, device):
    """By the CPU, which is quicker than the interpreter."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choose, "forced", None)
        q = fp8.quantize(x, scheme)
    return fp8.ScaledArray(q.data.to(device), q.scale.to(device), q.scheme)


def assert_near(actual, a, b, addend=0.0, kept_bits=9):
    """Tensor cores keep 13 bits of a sum, and lose a little at each step."""
    a, b = values(a), values(b)
    expected, size = a @ b + addend, a.abs() @ b.abs() + abs(addend)
    assert actual.shape == expected.shape
    assert actual.is_contiguous()
    bound = 2.0**-kept_bits * size + torch.finfo(actual.dtype).eps * expected.abs()
    assert ((values(actual) - expected).abs() <= bound).all()


def spread(rows, depth, seed):
    """Neighbouring blocks have very different scales, so that a wrong one shows."""
    steps = 2.0 ** normal(rows, 1, seed=seed).mul(2) * 2.0 ** (torch.arange(depth) // 32 % 5 - 2)
    return normal(rows, depth, seed=seed + 1) * steps


@pytest.fixture(params=list(pretend.CARDS))
def routes(request, device, monkeypatch):
    """Which way each product went, and the name of the card that is pretended."""
    from fp8kit._backends.triton import tensor_cores, vendor, weight_only

    pretend.card(request.param, device, monkeypatch)
    taken = []

    def note(module, name, route):
        def noted(*arguments):
            result = run(*arguments)
            taken.extend([route] * (result is not None))
            return result

        run = getattr(module, name)
        monkeypatch.setattr(module, name, noted)

    note(vendor, "in_fp8", "vendor")
    note(vendor, "in_bfloat16", "bf16")
    note(tensor_cores, "_by_kernel", "ours")
    note(weight_only, "_by_kernel", "wide")
    return taken, request.param


MX_BY_128 = Scheme(block=(1, 128), scale_format="e8m0fnu")


@pytest.mark.parametrize(
    ("left", "right", "dtype", "ways"),
    [  # on Ampere, Ada, Hopper and Blackwell
        ("tile", "block", "bfloat16", "ours ours vendor ours"),
        ("tile", "tile", "float32", "ours ours vendor ours"),
        ("block", "tile", "float16", "ours ours ours ours"),  # 264 rows are no whole blocks
        ("block", "channel", "float16", "ours ours ours ours"),
        ("mxfp8", "mxfp8", "bfloat16", "bf16 bf16 bf16 vendor"),
        ("mxfp8", "mxfp8", "float64", "bf16 bf16 bf16 bf16"),
        (MX_BY_128, MX_BY_128, "float32", "bf16 ours vendor ours"),
        (
            Scheme("e5m2", (3, 64)),
            Scheme(block=(50, 96), scale_format="bfloat16"),
            "float32",
            "ours " * 4,
        ),
        (Scheme("binary8p4se", (1, 128)), Scheme("e2m1fn"), "float32", "ours " * 4),
        (E5M2, "tensor", "float16", "ours vendor vendor vendor"),
        ("channel", "channel", "bfloat16", "ours vendor vendor vendor"),
        ("tensor", "channel", "bfloat16", "ours vendor vendor vendor"),
        ("channel", "channel", "float32", "ours ours vendor ours"),
        (E5M2, E5M2, "bfloat16", "ours " * 4),
        (Scheme(block=(1, 20)), "tensor", "float32", ""),
        (Scheme(fp8.Format(4, 3, bias=-100)), "tensor", "float32", ""),
    ],
    ids=str,
)
def test_native_sums(left, right, dtype, ways, device, routes):
    taken, card = routes
    for rows, depth, columns in [(264, 300, 128), (5, 384, 19)][: 1 + (card == "hopper")]:
        a = quantized(spread(rows, depth, 0), left, device)
        b = quantized(spread(columns, depth, 2) / 64, right, device).T
        bias = normal(columns).bfloat16()
        product = fp8.matmul(a, b, accumulator="native", bias=bias.to(device), dtype=dtype)
        assert (product.device.type, product.dtype) == (device, getattr(torch, dtype))
        assert_near(product, a, b, bias.double())
    if card == "hopper":
        pretend.require_library_blocks(device)
    assert taken[:1] == ways.split()[list(pretend.CARDS).index(card) :][:1]
    assert "vendor" not in taken[1:]  # it takes columns in multiples of 16


@pytest.mark.parametrize("routes", ["hopper"], indirect=True)
def test_the_vendor_takes_blocks_on_the_left(device, routes):
    pretend.require_library_blocks(device)
    a = quantized(spread(256, 640, 0), "block", device)
    b = fp8.quantize(spread(16, 640, 2).to(device), "tile").T
    assert_near(fp8.matmul(a, b, accumulator="native"), a, b)
    assert routes[0] == ["vendor"]


@pytest.mark.parametrize("routes", ["ampere", "hopper"], indirect=True)
@pytest.mark.parametrize(
    ("shape", "scheme", "dtype"),
    [
        ((1, 2100), "channel", torch.bfloat16),
        ((1100,), "block", torch.float16),
        ((2, 3, 1056), "mxfp8", torch.float32),
        ((70, 130), Scheme("e4m3fnuz"), torch.float32),
    ],
    ids=str,
)
def test_wide_activations_are_not_rounded(shape, scheme, dtype, device, routes):
    x, bias = normal(*shape).to(device, dtype), normal(70).to(device)
    w = quantized(spread(70, shape[-1], 2), scheme, device).T
    product = fp8.matmul(x, w, accumulator="native", bias=bias)
    assert_near(product, x, w, bias.cpu().double(), kept_bits=19)
    x.view(-1)[0], x.view(-1)[-1] = torch.inf, torch.nan
    product = fp8.matmul(x, w, accumulator="native").view(-1, 70)
    assert product[-1].isnan().all()
    assert not product[0].isfinite().any()
    assert product[1:-1].isfinite().all()
    assert routes[0] == ["wide"] * 2


@pytest.mark.heavy
@pytest.mark.parametrize("routes", ["ampere", "hopper"], indirect=True)
def test_layouts_batches_and_addends(device, routes):
    x, w = spread(1100, 130, 0).to(device), spread(70, 130, 2).to(device)
    start = normal(2, 1, 70)
    pairs = [
        (fp8.quantize(x, "tile"), fp8.quantize(w.T.contiguous(), Scheme(block=(128, 1)))),
        (fp8.quantize(x.T.contiguous(), "block").T, fp8.cast(w, "e5m2").T),
        (fp8.cast(x, "e4m3fn")[1:40:3, 1:], fp8.cast(w, "e4m3fn")[:, 1:].T),
    ]
    for a, b in pairs:
        assert_near(fp8.matmul(a, b, accumulator="native"), a, b)
    b = fp8.quantize(w, "block").T
    for scheme in ("tile", "tensor", "block"):
        a = fp8.quantize(x[:12].reshape(2, 6, 130), scheme)
        product = fp8.matmul(a, b, accumulator="native", initial=start.numpy(), bias=1.5)
        assert_near(product, a, b, start.double() + 1.5)
    assert len(routes[0]) == 5  # blocks of rows do not flatten


def test_nan_reaches_every_result_of_its_block(device, routes):
    x = normal(3, 256)
    x[1, 200] = torch.inf
    a, b = fp8.quantize(x.to(device), "tile"), fp8.quantize(normal(16, 256).to(device), "block").T
    product = fp8.matmul(a, b, accumulator="native", dtype="bfloat16")
    assert product.isnan().sum(1).tolist() == [0, 16, 0]


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((70, 300), (300, 33)), ((2, 1, 5, 9), (3, 9, 4)), ((9,), (9,)), ((4, 0), (0, 3))],
)
@pytest.mark.parametrize("accumulator", ["float32", "native"])
def test_float32_keeps_its_bound_whatever_torch_is_set_to(
    a_shape, b_shape, accumulator, device, request
):
    matmul = (torch.backends.cuda if device == "cuda" else torch.backends.mkldnn).matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    a, b = normal(*a_shape).to(device), fp8.quantize(normal(*b_shape, seed=1).to(device), "tile")
    with torch.autocast(device, torch.bfloat16):
        product = fp8.matmul(a, b, accumulator=accumulator)
    assert product.dtype == torch.float32
    assert_near(product, a, b, kept_bits=24 - np.log2(a_shape[-1] + 8))


@pytest.mark.parametrize("routes", ["hopper"], indirect=True)
def test_the_vendor_takes_tiles_in_eights(device, routes):
    a, b = (
        quantized(spread(12, 256, 0), "tile", device),
        quantized(spread(16, 256, 2), "tile", device).T,
    )
    assert_near(fp8.matmul(a, b, accumulator="native"), a, b)
    assert routes[0] == ["ours"]


@pytest.mark.parametrize("routes", ["ampere", "hopper"], indirect=True)
def test_nonfinite_weights_stay_so(device, routes):
    w = torch.ones(3, 64)
    w[1, 5], w[2, 6] = torch.inf, torch.nan
    x, w = (
        torch.ones(1, 64, dtype=torch.bfloat16, device=device),
        w.to(torch.float8_e5m2).to(device),
    )
    finite, infinite, nan = fp8.matmul(x, w.T, accumulator="native")[0].tolist()
    assert (finite, infinite) == (64, torch.inf)
    assert np.isnan(nan)


@pytest.mark.parametrize("routes", ["hopper"], indirect=True)
def test_the_vendor_gets_a_whole_row_and_an_aligned_bias(device, routes):
    a, b = (
        quantized(normal(32, 1), "tensor", device).T,
        quantized(normal(16, 32), "tensor", device).T,
    )
    bias = normal(17).to(device, torch.bfloat16)[1:]
    product = fp8.matmul(a, b, accumulator="native", bias=bias, dtype="bfloat16")
    assert_near(product, a, b, bias.cpu().double())
    assert routes[0] == ["vendor"]
