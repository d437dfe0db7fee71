"""`torch.func` and batched gradients, against loops of ordinary calls."""

import pytest
import torch
from torch import func

import fp8kit as fp8
from fp8kit.torch import Recipe, matmul

from support.training import NEAREST_NVFP4, Gated, assert_same, batch, mlp, normal

RECIPES = {name: Recipe.of(name) for name in ("current", "rowwise", "blockwise", "mxfp8")}
RECIPES |= {"nvfp4": NEAREST_NVFP4, "weights": Recipe(None, "channel", None)}
EACH_RECIPE = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def gradient_function(model):
    return func.grad(
        lambda values, x: func.functional_call(model, values, (x,)).sin().sum(), (0, 1)
    )


def ordinary_gradients(model, x):
    x, parameters = x.clone().requires_grad_(), dict(model.named_parameters())
    of_x, *others = torch.autograd.grad(model(x).sin().sum(), (x, *parameters.values()))
    return dict(zip(parameters, others, strict=True)), of_x


@EACH_RECIPE
def test_gradients_for_each_sample(recipe):
    model, x = Gated(recipe), batch(0) * torch.tensor([1, 30, 0.1])[:, None, None]
    parameters = {name: each.detach() for name, each in model.named_parameters()}
    of_parameters, of_x = func.vmap(gradient_function(model), (None, 0))(parameters, x)
    for number, sample in enumerate(x):
        expected = ordinary_gradients(model, sample)
        assert_same(gradient_function(model)(parameters, sample), expected)
        found = {name: each[number] for name, each in of_parameters.items()}, of_x[number]
        torch.testing.assert_close(found, expected)


def test_autograd_through_vmap_over_another_axis():
    model, x = mlp("current"), batch(0).requires_grad_()
    mapped, looped = func.vmap(model, 1, 1)(x), torch.stack([model(x[:, i]) for i in range(23)], 1)
    assert_same(mapped, looped)
    found = [torch.autograd.grad(y.sin().sum(), (x, *model.parameters())) for y in (mapped, looped)]
    torch.testing.assert_close(*found)


def test_a_compiled_transform():
    model, x = mlp("rowwise"), batch(0)
    function = func.vmap(func.grad(lambda x: model(x).sin().sum()))
    assert_same(torch.compile(function, backend="aot_eager")(x), function(x))


def test_an_ensemble():
    members = [Gated(NEAREST_NVFP4) for _ in range(2)]
    members[1].up_proj.weight.data *= 1.7
    (stacked, _), x = func.stack_module_state(members), batch(0)
    found = func.vmap(lambda values: func.functional_call(members[0], values, (x,)))(stacked)
    assert_same(found, torch.stack([member(x) for member in members]))


@EACH_RECIPE
def test_jacobians_and_batched_gradients(recipe):
    model, x = Gated(recipe), normal(2, 40).requires_grad_()
    expected = torch.autograd.functional.jacobian(model, x)
    assert_same(torch.autograd.functional.jacobian(model, x, vectorize=True), expected)
    assert_same(func.jacrev(model)(x), expected)
    y, vectors, inputs = model(x), normal(3, 2, 40), (x, *model.parameters())

    def pull(vector):
        return torch.autograd.grad(y, inputs, vector, retain_graph=True)

    looped = tuple(map(torch.stack, zip(*map(pull, vectors), strict=True)))
    assert_same(func.vmap(pull)(vectors), looped)
    assert_same(torch.autograd.grad(y, inputs, vectors, is_grads_batched=True), looped)
    assert_same(func.vjp(model, x)[1](vectors[0])[0], looped[0][0])


def test_groups():
    def function(x):
        return matmul(x, normal(2, 16, 4), "rowwise", offsets=torch.tensor([1, 3]))

    x = normal(3, 16)
    expected = torch.autograd.functional.jacobian(function, x)
    assert_same(func.jacrev(function)(x), expected)
    assert_same(torch.autograd.functional.jacobian(function, x, vectorize=True), expected)


def test_stochastic_layers_follow_vmaps_randomness():
    model, x = Gated("nvfp4"), batch(0)[:1].expand(2, -1, -1)
    gradient = func.grad(lambda x: model(x).sin().sum())
    assert torch.equal(*func.vmap(gradient, randomness="same")(x))
    assert not torch.equal(*func.vmap(gradient, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(gradient)(x)


def test_what_has_no_answer_is_refused():
    delayed, model, x = mlp("delayed"), mlp("current"), normal(40)
    for call in (
        lambda: func.jacrev(delayed)(x),
        lambda: torch.autograd.functional.jacobian(delayed, x, vectorize=True),
    ):
        with pytest.raises(TypeError, match="delayed scaling does not work"):
            call()
    with pytest.raises(RuntimeError, match="no second derivative"):
        func.grad(lambda x: func.grad(lambda x: model(x).sin().sum())(x).sum())(x)
    with pytest.raises(TypeError, match="no forward-mode"):
        func.jacfwd(model)(x)


@pytest.mark.parametrize("compiled", [False, True])
def test_round(compiled):
    def loss(x):
        return fp8.round(x, "e4m3fn").square().sum()

    x, function = normal(5, 7), func.vmap(func.grad(loss), 1, 1)
    run = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    assert_same(run(x), 2 * fp8.round(x, "e4m3fn"))
    assert_same(func.jacrev(func.grad(loss))(x[0]), 2 * torch.eye(7))


def test_stochastic_rounding_under_vmap():
    def noisy(x, seed=None):
        return fp8.round(x, "e5m2", rounding="stochastic", seed=seed)

    x, seeds = normal(1, 99).expand(2, -1), torch.tensor([4, 5])
    assert_same(func.vmap(noisy)(x, seeds), torch.stack([noisy(x[0], 4), noisy(x[0], 5)]))
    assert torch.equal(*func.vmap(noisy, randomness="same")(x))
    assert not torch.equal(*func.vmap(noisy, randomness="different")(x))
