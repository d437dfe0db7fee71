"""The NVFP4 recipe and the Hadamard transform, against Transformer Engine's description."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import scipy.linalg
import torch
from torch.utils.checkpoint import checkpoint

import fp8kit as fp8
from fp8kit.torch import Linear, Recipe, convert, matmul, watch

from support.training import NEAREST_NVFP4, Gated, assert_same, batch, normal, step

SIGNS = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])


def mixed(x, size):
    """Exact for small integers where the size is a square, so that no order of sums matters."""
    runs = np.pad(x, [(0, -len(x) % size), (0, 0)]).reshape(-1, size, x.shape[1])
    matrix = scipy.linalg.hadamard(size) * np.resize(SIGNS, size) / size**0.5
    return (matrix @ runs).reshape(-1, x.shape[1])


def values(x, scheme, **given):
    """With K as the last axis."""
    if scheme is None:
        return x
    unpacked = dataclasses.replace(scheme, packed=False)
    return fp8.dequantize(fp8.quantize(np.float32(x), unpacked, **given)).astype(float)


def assert_product(actual, a, b):
    bound = (a.shape[1] + 8) * 2.0**-24 * (np.abs(a) @ np.abs(b).T)
    assert (np.abs(actual.detach().numpy() - a @ b.T) <= bound).all()


def integers(*shape, seed):
    return (normal(*shape, seed=seed) * normal(*shape, seed=seed + 9).exp() * 50).round()


def test_the_preset():
    recipe = Recipe.of("nvfp4")
    assert recipe.input == recipe.gradient == fp8.Scheme.of("nvfp4")
    assert recipe.weight == dataclasses.replace(recipe.input, block=(16, 16), packed=False)
    assert (recipe.gradient_rounding, recipe.hadamard) == ("stochastic", 16)
    assert pickle.loads(pickle.dumps(recipe)) == recipe != Recipe.of("nvfp4", hadamard=0)
    with pytest.raises(ValueError, match="hadamard must be 0, 16"):
        Recipe.of("mxfp8", hadamard=True + 7)


@pytest.mark.parametrize(
    "recipe",
    [
        NEAREST_NVFP4,
        Recipe("nvfp4", "nvfp4", "nvfp4"),
        Recipe("mxfp4", "mxfp4", None, hadamard=64),
        Recipe.of("delayed", hadamard=16),
        Recipe.of("blockwise", input=None, hadamard=16),
    ],
    ids=["preset", "plain", "mxfp4", "delayed", "blockwise"],
)
@pytest.mark.parametrize("shape", [(150, 96, 80), (5, 33, 7), (80, 1040, 70)])
def test_all_three_products(recipe, shape):
    tokens, width, height = shape
    layer = Linear(width, height, bias=False, recipe=recipe)
    x, gradient = integers(tokens, width, seed=0), integers(tokens, height, seed=1)
    y = layer(x.requires_grad_())
    y.backward(gradient)

    rows, g, w = (each.detach().double().numpy() for each in (x, gradient, layer.weight))
    assert_product(y, values(rows, recipe.input), values(w, recipe.weight))
    assert_product(x.grad, values(g, recipe.gradient), values(w.T, recipe.weight))
    if recipe.hadamard:
        rows, g = mixed(rows, recipe.hadamard), mixed(g, recipe.hadamard)
    assert_product(layer.weight.grad, values(g.T, recipe.gradient), values(rows.T, recipe.input))


@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_the_transform_cancels_and_a_history_does_not_clip_it(size):
    """Equal tokens with these signs become one that is much larger."""
    layer = Linear(8, 4, bias=False, recipe=Recipe.of("delayed", hadamard=size))
    signs = torch.tensor(np.resize(SIGNS, 3 * size))[:, None].float()
    for _ in range(2):
        layer.zero_grad()
        layer(signs.expand(-1, 8)).backward(signs.expand(-1, 4))
        torch.testing.assert_close(layer.weight.grad, torch.full((4, 8), 3.0 * size))
    assert layer.amax_history[[0, 2], :2].tolist() == [[1, 1], [1, 1]]


def test_stochastic_gradients_average_out():
    def mean_error(recipe, count):
        layer = Linear(32, 32, bias=False, recipe=recipe)
        for _ in range(count):
            layer(x).backward(gradient)
        return (layer.weight.grad / count - gradient.T @ x).norm()

    torch.manual_seed(0)
    x, gradient = normal(48, 32), normal(48, 32, seed=1)
    nearest = mean_error(Recipe.of("nvfp4", input=None, gradient_rounding="nearest_even"), 1)
    assert mean_error(Recipe.of("nvfp4", input=None), 100) < nearest / 3


def test_joined_layers_share_their_tensor_scale():
    model = Gated(Recipe.of("nvfp4", input=None))
    for layer, amax in (model.gate_proj, 0.9), (model.up_proj, 0.9), (model.down_proj, None):
        given = {"tensor_scale": np.float32(amax) / np.float32(2688)} if amax else {}
        expected = values(layer.weight.detach().numpy(), layer.recipe.weight, **given)
        layer.bias = None
        np.testing.assert_allclose(layer(torch.eye(layer.in_features)).detach().T, expected, 1e-6)
    other = copy.deepcopy(model)
    model.up_proj.weight.data *= 7
    before = other.gate_proj(batch(0))
    assert not torch.equal(model.gate_proj(batch(0)), before)
    convert(model.up_proj, None), convert(other.up_proj, "current")
    assert_same(model.gate_proj(batch(0)), other.gate_proj(batch(0)))


def seeded(model, run=None, x=None):
    torch.manual_seed(1)
    return step(model, batch(0) if x is None else x, run)


@pytest.mark.parametrize("way", ["compiled", "inductor", "checkpointed", "both", "pickled"])
def test_other_ways_to_run_it(way):
    # A compiler may draw the seeds in another order.
    recipe = "nvfp4" if way in ("checkpointed", "pickled") else NEAREST_NVFP4
    eager, model = Gated(recipe), Gated(recipe)
    if way == "pickled":
        model = pickle.loads(pickle.dumps(model))
    run = model
    if way in ("checkpointed", "both"):
        run = lambda x: checkpoint(model, x, use_reentrant=False)  # noqa: E731
    if way in ("compiled", "inductor", "both"):
        backend = "inductor" if way == "inductor" else "aot_eager"
        run = torch.compile(run, fullgraph=True, backend=backend, dynamic=way == "compiled")
    for x in [batch(0), batch(1)[:, :16]][: 1 + (way == "compiled")]:
        torch.testing.assert_close(seeded(model, run, x), seeded(eager, x=x))
    assert model.up_proj._tensor_scales.input_amax == x.abs().max()


def test_compiled_gradients_follow_torchs_seed():
    model = Gated("nvfp4")
    run = torch.compile(model, fullgraph=True, backend="aot_eager")
    first, later = seeded(model, run), step(model, batch(0), run)
    assert_same(seeded(model, run), first)
    assert_same(later[0], first[0])
    assert not torch.equal(later[1], first[1])


def test_an_exported_program_keeps_the_shared_scale():
    model = Gated(NEAREST_NVFP4).eval()
    program = torch.export.export(model, (batch(0),))
    assert_same(program.module()(batch(1)), model(batch(1)))


@pytest.mark.parametrize("shape", [(0, 40), (3, 0, 40)])
def test_empty_batches(shape):
    assert_same(step(Gated("nvfp4"), torch.empty(shape)), step(Gated(), torch.empty(shape)))


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_an_overflow_reaches_the_weights_gradient(poison):
    layer, gradient = Linear(32, 16, recipe="nvfp4"), normal(20, 16)
    gradient[17, 3] = poison
    layer(normal(20, 32)).backward(gradient)
    assert layer.weight.grad.isnan().any(1).tolist() == [row == 3 for row in range(16)]


def test_each_expert_is_a_layer_of_its_own():
    x, weights = normal(50, 32).requires_grad_(), normal(3, 32, 48, seed=1).requires_grad_()
    y = matmul(x, weights, NEAREST_NVFP4, offsets=torch.tensor([19, 19, 50]))
    first, last = (
        matmul(x[:19], weights[0], NEAREST_NVFP4),
        matmul(x[19:], weights[2], NEAREST_NVFP4),
    )
    found = [
        (each, *torch.autograd.grad(each, (x, weights), normal(50, 48, seed=2)))
        for each in (y, torch.cat([first, last]))
    ]
    assert_same(*found)


def test_watch_measures_the_transformed_copy():
    layer, x = Linear(32, 16, recipe=NEAREST_NVFP4), integers(40, 32, seed=0)
    with watch(torch.nn.Sequential(layer)) as stats:
        layer(x).sum().backward()
    copies = x.double().numpy(), mixed(x.double().numpy(), 16).T
    errors = [np.linalg.norm(values(x, layer.recipe.input) - x) / np.linalg.norm(x) for x in copies]
    assert stats.layers["0"]["input"].error == pytest.approx(max(errors))
    assert stats.layers["0"]["gradient"].amax == np.abs(mixed(np.ones((40, 1)), 16)).max()


def test_a_spike_in_the_inputs_fades_only_while_the_weight_learns():
    layer, x = Linear(16, 16, recipe="nvfp4"), torch.ones(1, 16)
    layer(1024 * x)
    with torch.no_grad():
        layer(x), layer(x * torch.inf)
    assert layer._tensor_scales.input_amax == 1024
    layer(x)
    assert layer._tensor_scales.input_amax == 1023


def test_joined_layers_cannot_be_offloaded_apart():
    model = Gated("nvfp4")
    model.up_proj.to("meta")
    with pytest.raises(RuntimeError, match="cannot be offloaded one by one"):
        model.gate_proj(batch(0))
