"""A layer's three products, against float64 products of independently quantized operands."""

import copy
import dataclasses
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import fp8kit as fp8
from fp8kit import Format, Scheme
from fp8kit.torch import Linear, Recipe, convert

from support import oracle
from support.training import PRESETS, STOCHASTIC, assert_same, batch, mlp, normal, step

OTHERS = {
    "fnuz": Recipe(*(Scheme(name) for name in ("e4m3fnuz", "e4m3fnuz", "e5m2fnuz"))),
    "p3109": Recipe(
        Scheme("binary8p4se", (1, 16), scale_format="bfloat16"),
        Scheme(Format(3, 4, bias=1), (8, 32)),
        Scheme("binary8p3se", (1, -1)),
        weight_rounding="toward_zero",
    ),
    "fp4": Recipe(*[Scheme("e2m1fn", scale_format="e8m0fnu")] * 3, history=4),
}
RECIPES = {name: Recipe.of(name) for name in PRESETS} | OTHERS


def values(x, recipe, role):
    """With K as the last axis."""
    scheme, rounding = getattr(recipe, role), getattr(recipe, f"{role}_rounding")
    codes, _, scales = oracle.quantize(x.detach().double().numpy(), scheme, rounding)
    return scheme.format.values[codes] * scales


def assert_product(actual, a, b, bias=0.0):
    bound = (a.shape[1] + 8) * 2.0**-24 * (np.abs(a) @ np.abs(b).T + np.abs(bias))
    error = np.abs(actual.detach().double().numpy().reshape(bound.shape) - (a @ b.T + bias))
    assert (error <= bound).all()


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(
    ("tokens", "width", "height", "size"),
    [((2, 70), 150, 133, 1.0), ((5,), 33, 7, 1e-23), ((), 1, 1, 1.0), ((256,), 288, 256, 1e9)],
)
def test_all_three_products(name, tokens, width, height, size):
    torch.manual_seed(0)
    recipe = RECIPES[name]
    layer = Linear(width, height, recipe=recipe)
    x = (normal(*tokens, width) * normal(width, seed=1).exp()).requires_grad_()
    gradient = normal(*tokens, height, seed=2) * normal(*tokens, 1, seed=3).exp() * size
    y = layer(x)
    y.backward(gradient)
    assert y.shape == gradient.shape

    rows, g, w = x.reshape(-1, width), gradient.reshape(-1, height), layer.weight
    bias = layer.bias.detach().numpy()
    assert_product(y, values(rows, recipe, "input"), values(w, recipe, "weight"), bias)
    assert_product(x.grad, values(g, recipe, "gradient"), values(w.T, recipe, "weight"))
    assert_product(w.grad, values(g.T, recipe, "gradient"), values(rows.T, recipe, "input"))
    assert_product(layer.bias.grad, g.T.double().numpy(), np.ones((1, len(g))))


@pytest.mark.parametrize("recipe", PRESETS)
def test_torchs_threads_give_the_same_operands(recipe, request):
    """With an identity weight, a product is its other operand, in whatever order it is summed."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    request.addfinalizer(partial(fp8.set_num_threads, fp8.get_num_threads()))
    layer, results = Linear(512, 512, bias=False, recipe=recipe).eval(), []
    nn.init.eye_(layer.weight)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        fp8.set_num_threads(threads)
        results.append(step(layer, normal(600, 512))[:2])
    assert_same(*results)


@pytest.mark.parametrize(("ours", "theirs"), [("current", "tensorwise"), ("rowwise", "rowwise")])
def test_against_torchao(ours, theirs):
    config = Float8LinearConfig.from_recipe_name(theirs)
    config = dataclasses.replace(config, emulate=True, round_scales_to_power_of_2=False)
    torch.manual_seed(0)
    plain, x, gradient = (
        nn.Sequential(nn.Linear(64, 96, bias=False)),
        normal(80, 64),
        normal(80, 96),
    )

    def results(model):
        y = model(x.requires_grad_())
        return y, *torch.autograd.grad(y, (x, model[0].weight), gradient)

    peer = results(convert_to_float8_training(copy.deepcopy(plain), config=config))
    wide = results(plain)
    # torchao multiplies by a reciprocal scale, which moves a rare element by one step.
    for actual, expected, exact in zip(results(convert(plain, ours)), peer, wide, strict=True):
        assert (actual - expected).norm() < 0.05 * (exact - expected).norm()


@pytest.mark.parametrize("recipe", PRESETS)
def test_one_byte_an_element_is_saved(recipe):
    layer, x, saved = Linear(256, 384, recipe=recipe), normal(512, 256).requires_grad_(), []
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            run(x)
        elements = x.numel() + layer.weight.numel()
        assert elements < sum(t.untyped_storage().nbytes() for t in saved) < 1.04 * elements


@pytest.mark.parametrize("recipe", PRESETS)
@pytest.mark.parametrize("shape", [(0, 40), (3, 0, 40)])
def test_empty_batches(recipe, shape):
    assert_same(step(mlp(recipe), torch.empty(shape)), step(mlp(), torch.empty(shape)))


@pytest.mark.parametrize("recipe", PRESETS)
def test_frozen_parts_get_no_gradient_and_change_no_other(recipe):
    _, of_x, of_weight, *_ = step(mlp(recipe), batch(0))
    assert_same(step(mlp(recipe).requires_grad_(False), batch(0))[1:], [of_x, *[None] * 4])
    y = (model := mlp(recipe))(batch(0))
    y.backward(y.detach().sin())
    assert_same(model[0].weight.grad, of_weight)


@pytest.mark.parametrize("name", RECIPES)
def test_the_bias_alone_can_be_trained(name):
    layer = Linear(40, 8, recipe=RECIPES[name])
    layer.weight.requires_grad_(False)
    layer(torch.ones(5, 40)).sum().backward()
    assert layer.bias.grad.tolist() == [5.0] * 8


@pytest.mark.parametrize("recipe", PRESETS)
def test_autocast_rounds_the_results_alone(recipe):
    layer, x = Linear(40, 8, recipe=recipe).eval(), batch(0).requires_grad_()
    wide = layer(x)
    with torch.autocast("cpu", torch.bfloat16):
        narrow = layer(x)
        assert layer(x.bfloat16()).dtype == torch.bfloat16
    assert_same(narrow, wide.bfloat16())
    inputs, gradient = (x, *layer.parameters()), narrow.detach()
    expected = torch.autograd.grad(wide, inputs, gradient.float())
    assert_same(torch.autograd.grad(narrow, inputs, gradient), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_models_of_other_types(dtype):
    layer, x = Linear(40, 8, dtype=dtype), batch(0).to(dtype)
    assert {result.dtype for result in step(layer, x)} == {dtype}
    assert_same(layer(x), layer.float()(x.float()).to(dtype))


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("poison", [torch.inf, -torch.inf, torch.nan])
def test_grad_scaler_sees_overflow(name, poison):
    model, scaler = mlp(RECIPES[name]), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([model[0].weight], 0.1)
    step(model, batch(0))
    before, weights = model[0].weight.clone(), torch.ones(3, 23, 40)
    weights[1, 2, 3] = poison
    scaler.scale((model(batch(0)) * weights).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(model[0].weight, before)
    assert scaler.get_scale() == 2**15
    assert all(result.isfinite().all() for result in step(model, batch(0)))


def test_stochastic_rounding_follows_torchs_seed_and_has_no_bias():
    def run(seed):
        model = mlp(STOCHASTIC)
        torch.manual_seed(seed)
        return step(model, batch(0))

    assert_same(run(1), run(1))
    assert not torch.equal(run(1)[1], run(2)[1])

    layer = Linear(1, 1, recipe=Recipe.of("current", gradient_rounding="stochastic"))
    nn.init.ones_(layer.weight)
    x, gradient = torch.ones(100_000, 1, requires_grad=True), torch.full((100_000, 1), 1.1)
    gradient[0] = 57344
    layer(x).backward(gradient)
    assert x.grad[1:].mean().item() == pytest.approx(1.1, abs=0.002)


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (torch.ones(2, 5), r"shape \(\.\.\., 4\); got \(2, 5\)"),
        (torch.ones(4).double(), "float64 and the weight torch.float32"),
        (torch.ones(4, device="meta"), "on meta and the weight on cpu"),
    ],
)
def test_bad_input(x, cause):
    with pytest.raises(RuntimeError, match=cause):
        Linear(4, 4)(x)


@pytest.mark.parametrize("tokens", [2, 99])
def test_a_bias_that_was_never_loaded_is_not_skipped(tokens):
    layer = Linear(4, 99)
    layer.bias = nn.Parameter(layer.bias.to("meta"))
    with pytest.raises(RuntimeError, match="on cpu and the bias on meta"):
        layer(torch.ones(tokens, 4))


def test_second_derivatives_are_refused():
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.functional.hessian(lambda x: mlp("current")(x).sum(), torch.ones(40))
