"""A training step on a device has the CPU's operands, and takes few launches and kernels."""

import copy

import pytest
import torch

import fp8kit as fp8
from fp8kit import Scheme
from fp8kit._backends import choose
from fp8kit.torch import Recipe, scaling_state
from fp8kit.torch._training.quantizing import quantize_operand

from support import pretend
from support.training import PRESETS, STOCHASTIC, Gated, assert_same, normal

SCHEMES = [
    *map(Scheme.of, ("tensor", "channel", "tile", "block", "mxfp8")),
    Scheme("e5m2", (8, 32), scale_format="bfloat16"),
    Scheme("binary8p4se", (1, -1), scale_format="float16"),
    Scheme("e2m1fn", (1, 24)),  # for which there is no kernel that goes both ways
]


@pytest.fixture(params=["ampere", "hopper"])
def card(request, device, monkeypatch):
    pretend.card(request.param, device, monkeypatch)


def words(x):
    return x.cpu().view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[x.element_size()])


@pytest.mark.parametrize("rounding", ["nearest_even", "stochastic"])  # in hardware, and not
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_both_ways_have_the_cpus_bytes(scheme, rounding, device, monkeypatch):
    pretend.card("hopper", device, monkeypatch)
    recipe, seeds = Recipe(*[scheme] * 3, input_rounding=rounding), torch.tensor([-5, 0, 0])
    options = {"rounding": rounding, "seed": 2**64 - 5} if rounding == "stochastic" else {}
    for shape, dtype, poison in (
        ((130, 200), torch.bfloat16, 0),
        ((5, 131), torch.float32, torch.inf),
    ):
        x = (normal(*shape) * normal(shape[0], 1, seed=1).mul(4).exp()).to(dtype)
        x[3], x[4, 130] = 0, poison
        state = seeds.to(device) if options else None, None, None, True, ""
        *found, _ = quantize_operand(x.to(device), recipe._key, "input", True, True, *state)
        assert found[2].T.is_contiguous()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(choose, "forced", None)
            rows = fp8.quantize(x, scheme, **options)
            columns = fp8.quantize(x, fp8.quantize(x.T, scheme).T.scheme, **options)
            for data, scale, expected in (*found[:2], rows), (*found[2:], columns):
                assert_same(words(scale), words(expected.scale))
                counts = ~fp8.dequantize(expected).isnan()  # under a NaN scale, any code will do
                assert_same(words(data)[counts], words(expected.data)[counts])


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        *((recipe, "hopper") for recipe in (*PRESETS, STOCHASTIC, "nvfp4")),
        *(("delayed", "ampere"), ("blockwise", "ada"), ("mxfp8", "blackwell")),
        ("nvfp4", "blackwell"),
    ],
)
def test_a_layer_trains_as_on_the_cpu(recipe, name, device, monkeypatch):
    pretend.card(name, device, monkeypatch)
    torch.manual_seed(0)
    layer, x = fp8.torch.Linear(128, 80, recipe=recipe), normal(2, 36, 128)
    gradient, on_device = normal(2, 36, 80, seed=1), copy.deepcopy(layer).to(device)
    # A device's generator would draw other seeds.
    monkeypatch.setattr(torch, "randint", lambda *_, device: torch.arange(3, device=device))

    def train(layer, x):
        for size in (1, 0.5, 2) if layer.recipe.history else (1,):
            y = layer(scaled := (x * size).requires_grad_())
            found = torch.autograd.grad(y, (scaled, *layer.parameters()), gradient.to(x.device))
        return [each.cpu() for each in (y, *found)]

    actual = train(on_device, x.to(device))
    monkeypatch.setattr(choose, "forced", None)
    for ours, theirs in zip(actual, train(layer, x), strict=True):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()  # one wrong scale or seed gives 3e-2
    assert_same(scaling_state(on_device), scaling_state(layer))


def test_joined_layers_share_their_tensor_scale_as_on_the_cpu(device, monkeypatch):
    pretend.card("hopper", device, monkeypatch)
    model, x = Gated("nvfp4"), normal(5, 40)
    with torch.no_grad():
        actual = copy.deepcopy(model).to(device).gate_proj(x.to(device)).cpu()
        monkeypatch.setattr(choose, "forced", None)
        assert (actual - model.gate_proj(x)).norm() < 1e-3 * actual.norm()


@pytest.mark.parametrize("format", ["e4m3fn", "e2m1fn"])
def test_delayed_scales_after_zero_and_nonfinite_steps(format, device, card, monkeypatch):
    recipe = Recipe(*[Scheme(format)] * 3, history=2)
    model = fp8.torch.convert(
        torch.nn.Sequential(torch.nn.Linear(70, 16), torch.nn.Linear(16, 16)), recipe
    )
    on_device = copy.deepcopy(model).to(device)

    def train(model, device):
        for size in (0, 1e-3, 1e30, torch.inf, 1, 1):
            x = normal(70, 70)
            x[69, 69] *= size
            y = model[0](x.mul(size != 0).to(device))
            y.backward(torch.full_like(y, size))
            yield y.detach().cpu()

    actual = list(train(on_device, device))
    monkeypatch.setattr(choose, "forced", None)
    for ours, theirs in zip(actual, train(model, "cpu"), strict=True):
        torch.testing.assert_close(
            ours,
            theirs,
            rtol=1e-3,
            atol=1e-3 * theirs.nan_to_num().abs().max().item(),
            equal_nan=True,
        )
    assert actual[3].isnan().all()
    assert_same(scaling_state(on_device), scaling_state(model))


def step(layer, x, gradient):
    return torch.autograd.grad(layer(x), (x, layer.weight), gradient)


@pytest.mark.parametrize(
    ("recipe", "most"), [("blockwise", 3), ("delayed", 4), ("current", 6), ("rowwise", 6)]
)
def test_the_launches_of_a_step(recipe, most, device, monkeypatch):
    """So there is no copy, no fill and no wait either."""
    pretend.card("hopper", device, monkeypatch)
    if recipe == "blockwise":
        pretend.require_library_blocks(device)
    options = {"device": device, "dtype": torch.bfloat16}
    layer = fp8.torch.Linear(384, 640, bias=False, recipe=recipe, **options)
    x, gradient = normal(384, 384).to(**options).requires_grad_(), normal(384, 640).to(**options)
    if recipe == "delayed":
        fp8.torch.load_scaling_state(layer, {"version": 1, "amax": {"": torch.ones(3, 1024)}})
    monkeypatch.setattr("fp8kit._backends.triton.launch._unused", {})
    for _ in range(2):  # the first step fills the pool of zeros
        with pretend.launches(monkeypatch) as found:
            step(layer, x, gradient)
    found = ["scaled_mm" if name == "_scaled_mm_v2" else name for name in found]
    assert set(found) == {"kernel", "scaled_mm"}
    assert found.count("scaled_mm") == 3
    assert found.count("kernel") <= most


@pytest.mark.parametrize("recipe", PRESETS)
def test_token_counts_share_kernels(recipe, device, monkeypatch):
    from fp8kit._backends.triton import launch

    pretend.card("hopper", device, monkeypatch)
    kernels = set()
    monkeypatch.setattr(
        launch.Launcher, "__call__", lambda self, _, *rest: kernels.add((self, launch._kind(rest)))
    )

    def product(a, b, *_, output_dtype=None, **options):
        return a.new_empty((len(a), b.shape[1]), dtype=output_dtype or options["out_dtype"])

    monkeypatch.setattr(torch.nn.functional, "scaled_mm", product)
    layer = fp8.torch.Linear(256, 384, bias=False, recipe=recipe, device=device)
    for tokens in range(1, 513):
        x = torch.empty(tokens, 256, device=device, requires_grad=True)
        step(layer, x, torch.empty(tokens, 384, device=device))
    assert 0 < len(kernels) <= 40


def test_a_frozen_layer_gives_the_cpus_values(device, card, monkeypatch):
    from fp8kit.torch._model.linear import FrozenLinear

    weight, x = fp8.quantize(normal(70, 256).to(device), "tile"), normal(2, 3, 256)
    layer = FrozenLinear(weight, torch.nn.Parameter(normal(70).to(device)), None, torch.float32)
    actual = layer(x.to(device)).detach().cpu()
    monkeypatch.setattr(choose, "forced", None)
    with torch.no_grad():
        torch.testing.assert_close(actual, layer.cpu()(x), rtol=1e-4, atol=1e-4)


def test_amd_compiles_anew_for_a_large_storage(device, monkeypatch):
    from fp8kit._backends.triton.launch import _kind

    small, large = (torch.empty(n, dtype=torch.uint8, device="meta") for n in (2**31 - 1, 2**31))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert _kind(small) != _kind(large[:16])
