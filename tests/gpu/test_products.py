"""Products on a device, against float64 products of what the CPU quantizes."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

import fp8kit as fp8
from fp8kit import Scheme
from fp8kit._backends import choose
from fp8kit._backends.triton import cards

from support.training import PRESETS, STOCHASTIC, normal

E5M2 = Scheme("e5m2")


def values(x):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choose, "forced", None)
        if isinstance(x, fp8.ScaledArray):
            x = fp8.dequantize(fp8.ScaledArray(x.data.cpu(), x.scale.cpu(), x.scheme))
        return x.cpu().double()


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


@pytest.fixture(params=["without FP8", "with FP8"])
def routes(request, device, monkeypatch):
    """Which of torch's product and our kernel ran, on either kind of card."""
    from fp8kit._backends.triton import tensor_cores

    card = cards.Card()
    if request.param == "with FP8":
        card = cards.card_of(torch.device(device)) if device == "cuda" else cards.nvidia((9, 0))
    if device == "cpu":
        monkeypatch.setattr(torch, "_scaled_mm", _scaled_mm_on_a_cpu(torch._scaled_mm))
        monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot", _dot)
        monkeypatch.setattr(
            "fp8kit._backends.triton.constants._HARDWARE_FORMATS", ()
        )  # the interpreter's conversions are wrong
    monkeypatch.setattr(cards, "card_of", lambda _: card)
    taken = []
    for name in ("_by_library", "_by_kernel"):
        run = getattr(tensor_cores, name)
        monkeypatch.setattr(
            tensor_cores, name, lambda *a, name=name, run=run: taken.append(name[4:]) or run(*a)
        )
    yield taken, card
    fp8._backends.triton.constants.device_encoding.cache_clear()


def _scaled_mm_on_a_cpu(real):
    def multiply(a, b, a_scale, b_scale, bias, out_dtype):
        # On meta, torch checks the shapes, strides and types that CUDA asks for.
        meta = [x if x is None else x.to("meta") for x in (a, b, a_scale, b_scale, bias)]
        real(*meta, out_dtype=out_dtype)
        assert (a.stride(1), b.stride(0), a.shape[1] % 16, b.shape[1] % 16) == (1, 1, 0, 0)
        return (a.float() @ b.float() * a_scale * b_scale + (0 if bias is None else bias)).to(
            out_dtype
        )

    return multiply


def _dot(_, a, b, start, *options):
    """The interpreter's own misreads FP8."""

    def floats(x):
        if x.data.itemsize > 1:
            return x.data.astype(np.float32)
        return fp8.Format.of(x.dtype.name).values[x.data].astype(np.float32)

    return type(start)(floats(a) @ floats(b) + start.data, start.dtype.scalar)


@pytest.mark.parametrize(
    ("left", "right", "dtype", "route"),
    [
        ("tile", "block", "bfloat16", "kernel"),
        ("tile", "tile", "float32", "kernel"),
        ("block", "channel", "float16", "kernel"),
        ("mxfp8", "mxfp8", "float64", "kernel"),
        (
            Scheme("e5m2", (3, 64)),
            Scheme(block=(50, 96), scale_format="bfloat16"),
            "float32",
            "kernel",
        ),
        (Scheme("binary8p4se", (1, 128)), Scheme("e2m1fn"), "float32", "kernel"),
        (E5M2, "tensor", "float16", "library"),
        ("channel", "channel", "bfloat16", "library"),
        ("tensor", "channel", "bfloat16", "library"),
        ("channel", "channel", "float32", "kernel"),
        (E5M2, E5M2, "bfloat16", "kernel"),
        (Scheme(block=(1, 20)), "tensor", "float32", None),
        (Scheme(fp8.Format(4, 3, bias=-100)), "tensor", "float32", None),
    ],
    ids=str,
)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(270, 300, 144), (5, 384, 16)])
def test_native_sums(left, right, dtype, route, rows, depth, columns, device, routes):
    a = fp8.quantize(spread(rows, depth, 0).to(device), left)
    b = fp8.quantize(spread(columns, depth, 2).to(device) / 64, right).T
    bias = normal(columns).bfloat16()
    product = fp8.matmul(a, b, accumulator="native", bias=bias.to(device), dtype=dtype)
    assert (product.device.type, product.dtype) == (device, getattr(torch, dtype))
    assert_near(product, a, b, bias.double())
    taken, card = routes
    few_rows = card.has_fp8 and rows < 256 and right == "channel"
    takes = "float8_e4m3fn" in card.library_formats and not few_rows
    assert taken == ([] if not route else [route if takes else "kernel"])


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


@pytest.mark.parametrize("recipe", [*PRESETS, STOCHASTIC])
def test_a_layer_trains_as_on_the_cpu(recipe, device, routes, monkeypatch):
    torch.manual_seed(0)
    layer, x = fp8.torch.Linear(144, 80, recipe=recipe), normal(2, 40, 144)
    gradient, on_device = normal(2, 40, 80, seed=1), copy.deepcopy(layer).to(device)
    # A device's generator would draw other seeds.
    monkeypatch.setattr(torch, "randint", lambda *_, device: torch.arange(3, device=device))

    def train(layer, x):
        for size in (1, 0.5):
            y = layer(scaled := (x * size).requires_grad_())
            found = torch.autograd.grad(y, (scaled, *layer.parameters()), gradient.to(x.device))
        return [each.cpu() for each in (y, *found)]

    actual = train(on_device, x.to(device))
    assert len(routes[0]) == 6
    monkeypatch.setattr(choose, "forced", None)
    for ours, theirs in zip(actual, train(layer, x), strict=True):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()  # one wrong scale or seed gives 3e-2
