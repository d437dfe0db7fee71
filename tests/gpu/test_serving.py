"""A loaded model's layers stay on the tensor cores both ways, and round no weight."""

import dataclasses

import pytest
import torch

import fp8kit as fp8
from fp8kit import Scheme
from fp8kit._backends import choose
from fp8kit.torch._model.linear import FrozenLinear

from support import pretend
from support.training import normal

FEW, SOME, MANY = 3, 70, 257  # tokens
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture
def card():
    return "hopper"


@pytest.fixture
def routes(card, device, monkeypatch):
    """Who made each product, and what its scales multiplied."""
    from fp8kit._backends.triton import weight_only

    pretend.card(card, device, monkeypatch)
    taken = []
    for name in ("kernel", "vendor"):
        run = getattr(weight_only, f"_by_{name}")

        def noted(*arguments, name=name, run=run):
            taken.append(f"{name}:{arguments[4]}")
            return run(*arguments)

        monkeypatch.setattr(weight_only, f"_by_{name}", noted)
    return taken


def on_the_cpu(verb, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choose, "forced", None)
        return verb(*arguments)


def weight_of(scheme, outputs=134, inputs=150):
    """Neighbouring blocks have different scales, so that a wrong one shows."""
    steps = 2.0 ** (torch.arange(outputs)[:, None] % 7 + torch.arange(inputs) // 16 % 5 - 12)
    return on_the_cpu(fp8.quantize, normal(outputs, inputs) * steps, scheme)


def layer_of(weight, dtype, device):
    bias = torch.nn.Parameter(normal(weight.shape[0], seed=3).to(dtype) / 64)
    return FrozenLinear(weight, bias, None, dtype).to(device)


def assert_exact(actual, a, b, bias=0.0):
    """As near as float32 sums come. A weight rounded to bfloat16 would err by 2^-9."""
    a, b = a.detach().cpu().double(), b.double()
    expected, size = a @ b + bias, a.abs() @ b.abs() + abs(bias)
    assert actual.shape == expected.shape
    actual, kind = actual.detach().cpu(), torch.finfo(actual.dtype)
    assert torch.equal(actual.isnan(), expected.isnan())
    rounding = kind.eps / 2 * expected.abs().clamp(min=kind.smallest_normal)
    assert not ((actual.double() - expected).abs() > 2.0**-19 * size + rounding).any()


def check_both_ways(weight, tokens, dtype, device):
    layer, values = layer_of(weight, dtype, device), on_the_cpu(fp8.dequantize, weight)
    x = normal(1, tokens, layer.in_features, seed=1).to(device, dtype)
    bias, gradient = layer.bias.detach(), normal(1, tokens, len(values), seed=2).to(device, dtype)
    y = layer(x.requires_grad_())
    y.backward(gradient)
    assert y.dtype == dtype
    assert_exact(y, x, values.T, bias.cpu().double())
    assert_exact(x.grad, gradient, values)


WAYS = {  # forward and backward with few tokens, then with many
    "channel": "kernel:sums kernel:inputs vendor:sums vendor:inputs",
    "block": "kernel:sums kernel:sums kernel:sums kernel:sums",
    "tile": "kernel:sums kernel:inputs kernel:sums kernel:inputs",
    "mxfp8": "kernel:sums kernel:weights vendor:weights vendor:weights",
    "mxfp4": "kernel:weights kernel:weights vendor:weights vendor:weights",
    "nvfp4": "kernel:weights kernel:weights vendor:weights vendor:weights",
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", WAYS)
def test_a_layer_stays_on_tensor_cores_both_ways(scheme, dtype, device, routes):
    for tokens in (FEW, MANY):
        check_both_ways(weight_of(scheme), tokens, dtype, device)
    assert routes == WAYS[scheme].split()


@pytest.mark.parametrize("scheme", ["nvfp4", "channel"])
def test_so_does_a_compiled_layer(scheme, device, routes):
    weight = weight_of(scheme)
    layer, values = layer_of(weight, torch.float32, device), on_the_cpu(fp8.dequantize, weight)
    x, gradient = (normal(FEW, n).to(device) for n in (layer.in_features, layer.out_features))
    y = torch.compile(layer, backend="aot_eager", fullgraph=True)(x.requires_grad_())
    y.backward(gradient)
    assert_exact(y, x, values.T, layer.bias.detach().cpu().double())
    assert_exact(x.grad, gradient, values)
    assert routes == WAYS[scheme].split()[:2]


@pytest.mark.parametrize("tokens", [1, 48, 200])
@pytest.mark.parametrize("scheme", ["nvfp4", "channel", "tile"])
def test_each_tile_at_aligned_sizes(scheme, tokens, device, routes):
    side = 1024 if device == "cuda" else 128
    check_both_ways(weight_of(scheme, side, side), tokens, torch.bfloat16, device)
    assert len(routes) == 2


@pytest.mark.parametrize("card", ["ampere"])
@pytest.mark.parametrize("scheme", WAYS)
def test_large_tiles_and_cards_without_fp8(scheme, device, routes):
    check_both_ways(weight_of(scheme, outputs=131), SOME, torch.bfloat16, device)
    assert routes == WAYS[scheme].split()[:2]


@pytest.mark.parametrize(
    ("scheme", "count"),
    [
        (Scheme("e2m1fn", (1, -1), packed=True), 4),
        (Scheme("e2m1fn", (6, 1), scale_format="e8m0fnu", packed=True), 4),
        (Scheme("e5m2", (3, 24), scale_format="e8m0fnu"), 4),
        (Scheme.of("mxfp8", format="e5m2"), 4),
        (Scheme("e4m3fn", (1, 16), scale_format="e4m3fn", tensor_scale=True), 4),
        (Scheme("e4m3fn", (1, -1), scale_format="e4m3fn", tensor_scale=True), 4),
        (dataclasses.replace(Scheme.of("nvfp4"), packed=False), 4),
        # bfloat16 would round these weights, so they are multiplied in float32.
        (Scheme("e3m4", (1, 16), scale_format="e4m3fn", tensor_scale=True), 0),
        (Scheme("e4m3fn", (1, 16), scale_format="bfloat16"), 0),
    ],
    ids=str,
)
def test_other_schemes(scheme, count, device, routes):
    for tokens in (FEW, MANY):
        check_both_ways(weight_of(scheme, 70, 50), tokens, torch.float32, device)
    assert len(routes) == count


@pytest.mark.parametrize("scheme", WAYS)
def test_a_nan_scale_reaches_only_its_results(scheme, device, routes):
    weight = weight_of(scheme)
    word = {"nvfp4": 0x7F, "mxfp4": 0xFF, "mxfp8": 0xFF}.get(scheme)
    (weight.scale.view(torch.uint8) if word else weight.scale)[-1, -1] = word or torch.nan
    assert on_the_cpu(fp8.dequantize, weight).isnan().any()
    for tokens in (FEW, MANY):
        check_both_ways(weight, tokens, torch.bfloat16, device)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "channel"])
def test_k_is_shared_out(scheme, device, routes):
    for shape in ((6, 1100), (1100, 6)):
        check_both_ways(weight_of(scheme, *shape), 1, torch.float32, device)


@pytest.mark.parametrize(("scheme", "ways"), [("nvfp4", ["kernel:weights"]), ("mxfp4", [])])
def test_fp4_activations(scheme, ways, device, routes):
    """Two MXFP4 operands go the way of two MXFP8 ones."""
    a, w = weight_of(scheme, 5), weight_of(scheme)
    left, right = (layer_of(x, torch.float32, device).scaled for x in (a, w))
    product = fp8.matmul(left, right.T, accumulator="native")
    assert_exact(product, on_the_cpu(fp8.dequantize, a), on_the_cpu(fp8.dequantize, w).T)
    assert routes == ways


def large_layer(scheme, device):
    """Of 8192 by 8192 weights, whose values mean nothing."""
    small = weight_of(scheme, 128, 128)
    block = small.scheme.block or (-1, -1)
    scales = small.scale.repeat([1 if size == -1 else 64 for size in block])
    data = small.data.new_empty([64 * length for length in small.data.shape])
    weight = fp8.ScaledArray._unchecked(data, scales, small.scheme, small.tensor_scale)
    return layer_of(weight, torch.bfloat16, device)


@pytest.mark.parametrize("way", ["forward", "backward"])
@pytest.mark.parametrize("scheme", ["tensor", *WAYS])
def test_a_token_reads_each_weight_once(scheme, way, device, routes, monkeypatch):
    from fp8kit._backends.triton.launch import Launcher

    layer = large_layer(scheme, device)
    x, weight = torch.empty(1, 1, 8192, dtype=torch.bfloat16, device=device), layer.scaled

    def run():
        if way == "forward":
            return layer(x)
        return fp8.matmul(x, weight, accumulator="native")

    with pretend.launches(monkeypatch) as found:
        run()
    assert found == ["kernel", "kernel"]

    moved = []
    monkeypatch.setattr(Launcher, "__call__", lambda _, *rest: moved.extend(rest))
    run()
    each = sum(t.nbytes for t in moved if isinstance(t, torch.Tensor)) / 8192**2
    assert 0.5 < each <= 0.6 if scheme.endswith("fp4") else 1 < each <= 1.1


@pytest.mark.parametrize("scheme", ["nvfp4", "channel"])
def test_many_tokens_take_three_launches(scheme, device, routes, monkeypatch):
    layer = layer_of(weight_of(scheme), torch.bfloat16, device)
    x = torch.zeros(MANY, layer.in_features, dtype=torch.bfloat16, device=device)
    with pretend.launches(monkeypatch) as found:
        layer(x)
    assert found == ["kernel", "mm", "kernel"]
