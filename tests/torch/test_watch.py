"""`watch`, on tensors whose fate is known."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8kit.torch import Linear, Recipe, watch

from support.training import PRESETS, STOCHASTIC, assert_same, batch, mlp, normal, step


def test_the_figures():
    model = nn.Sequential(Linear(4, 2, recipe="delayed"))
    model(torch.full((4,), 448.0)).sum().backward()
    with watch(model) as stats:
        model(torch.tensor([896, 1e-5, 0, 17])).backward(torch.tensor([1, math.inf]))
    seen = stats.layers["0"]["input"]
    assert (seen.amax, seen.flushed, seen.clipped) == (896, 0.25, 0.25)
    assert seen.error == pytest.approx(math.hypot(448, 1) / math.hypot(896, 17))
    assert stats.flat()["0/gradient/amax"] == math.inf
    assert [line.split()[1] for line in str(stats).splitlines()[1:]] == [
        "gradient",
        "input",
        "weight",
    ]


def test_it_changes_nothing_and_leaves_nothing():
    wanted = step(mlp(STOCHASTIC), batch(0))
    with watch(model := mlp(STOCHASTIC)) as stats:
        assert_same(step(model, batch(0)), wanted)
    before = stats.flat()
    step(model, batch(2))
    assert stats.flat() == before
    assert len(before) == 2 * 3 * 4


def test_a_model_that_is_already_compiled_is_watched_too():
    calls = []

    def counting(graph, _):
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    with watch(eager := mlp("current")) as wanted:
        step(eager, batch(0))
    torch.compiler.reset()
    compiled = torch.compile(model := mlp("current"), backend=counting, fullgraph=True)
    step(model, batch(0), compiled)
    with watch(model) as stats:
        step(model, batch(0), compiled)
    assert len(stats.layers) == 2
    assert stats.flat() == wanted.flat()
    step(model, batch(0), compiled)
    assert calls == [calls[0]] * 2  # the same compiled graph, before and after


def error(found, exact):
    return pytest.approx(float((found - exact).detach().norm() / exact.detach().norm()), rel=1e-4)


@pytest.mark.parametrize("mode", [nn.Module.train, nn.Module.eval])
@pytest.mark.parametrize("rounding", ["nearest_even", "toward_zero", "stochastic"])
@pytest.mark.parametrize("preset", [*PRESETS, "nvfp4"])
def test_the_error_is_that_of_the_layers_own_products(preset, rounding, mode):
    """The other operands are wide identities, so the products are the input as it was quantized."""
    scheme = "nvfp4" if preset == "nvfp4" else Recipe.of(preset).input
    recipe = Recipe(scheme, None, None, input_rounding=rounding, history=8 * (preset == "delayed"))
    layer, x = Linear(64, 64, bias=False, recipe=recipe), normal(64, 64)
    nn.init.eye_(layer.weight)
    layer(1e5 * x).sum().backward()
    mode(layer).zero_grad()
    with watch(layer) as stats:
        (y := layer(x)).backward(torch.eye(64))
    worse = max(y, layer.weight.grad, key=lambda each: (each - x).norm().item())
    assert stats.layers[""].keys() == {"input"}
    assert stats.layers[""]["input"].error == error(worse, x)


def test_values_that_only_the_weights_gradient_loses_are_reported():
    layer = Linear(2, 1, recipe="rowwise")
    with watch(layer) as stats:
        layer(torch.tensor([[1.0, 1.0], [1e-9, 1e-9]])).sum().backward()
    assert stats.layers[""]["input"].flushed == 0.5  # under each column's scale, and no row's


@pytest.mark.parametrize("mode", [nn.Module.train, nn.Module.eval])
def test_a_delayed_weight_and_gradient(mode):
    for role, schemes in ("weight", (None, "tensor", None)), ("gradient", (None, None, "tensor")):
        layer = Linear(64, 64, bias=False, recipe=Recipe(*schemes, history=8))
        layer.weight.data = 1e5 * normal(64, 64)
        layer(torch.eye(64)).backward(1e5 * normal(64, 64))
        layer.weight.data, layer.weight.grad = (x := normal(64, 64)), None
        with watch(mode(layer)) as stats:
            (y := layer(torch.eye(64))).backward(x)
        quantized = y if role == "weight" else layer.weight.grad
        assert stats.layers[""][role].error == error(quantized.T, x)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_and_another_watch_change_no_figure(use_reentrant):
    with watch(model := mlp("rowwise")) as wanted:
        step(model, batch(0))
    with watch(model) as outer:
        with watch(model) as inner:
            step(model, batch(0), lambda x: checkpoint(model, x, use_reentrant=use_reentrant))
        assert inner.flat() == pytest.approx(wanted.flat())
        model(1e3 * batch(0))
    assert outer.layers["0"]["input"].amax == pytest.approx(1e3 * inner.layers["0"]["input"].amax)


def test_a_copy_of_the_model_is_not_watched():
    with watch(model := mlp("current")) as stats:
        step(copy.deepcopy(model), batch(0))
    assert stats.layers == {}


def test_layers_that_were_copied_inside_it_share_their_compiled_code():
    with watch(layer := Linear(40, 40)):
        copies = [copy.deepcopy(layer) for _ in range(3)]
    torch.compiler.reset()
    graphs = []
    run = torch.compile(lambda f, x: f(x), backend=lambda graph, _: graphs.append(graph) or graph)
    for each in copies:
        assert_same(run(each, batch(0)), layer(batch(0)))
    assert len(graphs) == 1
