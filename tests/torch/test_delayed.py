import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8kit.torch import Linear, Recipe, convert, load_scaling_state, scaling_state

from support.training import PRESETS, STOCHASTIC, assert_same, batch, mlp, step


def unit(length):
    layer = Linear(1, 1, bias=False, recipe=Recipe.of("delayed", history=length))
    nn.init.ones_(layer.weight)
    return layer


def train(layer, x, gradient=1.0):
    x = torch.tensor([x], requires_grad=True)
    (y := layer(x)).backward(torch.tensor([gradient]))
    return y.item(), x.grad.item()


def history(layer):
    return scaling_state(layer)["amax"][""].tolist()


def filled(model):
    return {int(n) for amax in scaling_state(model)["amax"].values() for n in (amax > 0).sum(1)}


def test_scales_come_from_the_largest_of_the_last_few():
    layer = unit(2)
    assert train(layer, 7.0, -3.5) == (7, -3.5)  # its own amax
    assert train(layer, 14.0, 7.0) == (7, 3.5)  # clipped to the last one's
    assert history(layer) == [[14, 7], [1, 1], [7, 3.5]]
    assert train(layer, 1.1) == (1.125, 1)  # under a scale of 1/32
    train(layer, 1.75)
    assert train(layer, 14.0) == (1.75, 1)  # 14 has been forgotten


@pytest.mark.parametrize("useless", [0.0, torch.inf, torch.nan])
def test_a_useless_amax_keeps_the_old_scale(useless):
    layer = unit(1)
    train(layer, 2.0, 3.0)
    train(layer, useless, useless)
    assert history(layer) == [[2], [1], [3]]


def test_only_training_advances_it():
    model = mlp("delayed")
    model(batch(0))
    with torch.inference_mode():
        model(batch(0))
    step(model.eval(), batch(0))
    assert filled(model) == {0}
    for seed in range(3):  # gradient accumulation
        model.train()(batch(seed)).sum().backward()
    assert filled(model) == {3}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_failed_backward_pass_leaves_no_trace(compiled):
    model, other, x = mlp("delayed"), mlp("delayed"), (batch(0) * 1000).requires_grad_()
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(x).sum().backward()
    assert_same(step(model, batch(0), run), step(other, batch(0)))
    assert_same(scaling_state(model), scaling_state(other))


def test_compiled_autograd_is_refused():
    model = mlp("delayed")

    @torch.compile(backend="aot_eager")
    def train(x):
        model(x).sum().backward()

    with (
        torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")),
        pytest.raises(RuntimeError, match="compiled autograd"),
    ):
        train(batch(0))


@pytest.mark.parametrize("recipe", [*PRESETS, STOCHASTIC])
@pytest.mark.parametrize("how", ["reentrant", "by hooks", "compiled", "reentrant, compiled inside"])
def test_activation_checkpointing_changes_nothing(recipe, how):
    torch.compiler.reset()
    plain, model = mlp(recipe), mlp(recipe)
    block = torch.compile(model, backend="aot_eager") if "inside" in how else model

    def twice(x):  # the same layers in two segments
        for _ in range(2):
            x = checkpoint(block, x, use_reentrant="reentrant" in how)
        return x

    run = torch.compile(twice, fullgraph=True, backend="aot_eager") if how == "compiled" else twice
    for seed in range(3):
        torch.manual_seed(seed)
        expected = step(plain, batch(seed), lambda x: plain(plain(x)))
        torch.manual_seed(seed)
        assert_same(step(model, batch(seed), run), expected)
    assert_same(scaling_state(model), scaling_state(plain))
    assert filled(model) <= {3}


def test_training_resumes_with_the_same_bits():
    model, resumed, file = mlp("delayed"), mlp("delayed"), io.BytesIO()
    step(model, batch(2))
    torch.save(scaling_state(model), file)
    file.seek(0)
    load_scaling_state(resumed, torch.load(file, weights_only=True))
    expected = step(model, batch(0))
    assert_same(step(resumed, batch(0)), expected)
    assert not torch.equal(step(mlp("delayed"), batch(0))[0], expected[0])


def test_version_1_as_it_is_stored():
    layer = unit(2)
    load_scaling_state(
        layer, {"version": 1, "amax": {"": torch.tensor([[7.0, 0], [1, 0], [0, 0]])}}
    )
    assert train(layer, 14.0, 5.0) == (7, 5)


GOOD = torch.ones(3, 1024)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (mlp().state_dict(), "no scaling state"),
        ({"version": 2}, "version 2.*upgrade"),
        ({"version": 1, "amax": {"0": GOOD}}, "no history for '2'"),
        ({"version": 1, "amax": dict.fromkeys("0123", GOOD)}, "named '1' and 1 more"),
        ({"version": 1, "amax": {"0": GOOD, "2": GOOD[:, :9]}}, r"got \(3, 9\)"),
        ({"version": 1, "amax": {"0": GOOD, "2": GOOD / 0}}, "Inf or NaN"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(state, cause):
    model = mlp("delayed")
    with pytest.raises(ValueError, match=cause):
        load_scaling_state(model, state)
    assert filled(model) == {0}


def test_evaluation_never_clips_by_an_old_history():
    model, current = mlp("delayed"), mlp("current")
    step(model, batch(0))
    for each in (model, current):
        each[0].weight.data *= 3
        each[2].weight.data *= 3
    assert_same(step(model.eval(), 10 * batch(0)), step(current, 10 * batch(0)))


def test_a_persistent_history_resumes_exactly():
    model, resumed = (mlp("delayed", persistent=True) for _ in range(2))
    step(model, batch(2))
    resumed = copy.deepcopy(resumed)
    resumed.load_state_dict(model.state_dict())
    assert_same(step(resumed, batch(0)), step(model, batch(0)))
    resumed.load_state_dict(mlp().state_dict())
    assert_same(step(resumed, batch(0)), step(mlp("delayed"), batch(0)))


def test_frozen_fp8_weights_and_inference_mode():
    models = [mlp(), mlp()]
    with torch.inference_mode():
        for model, recipe in zip(models, ("delayed", "current"), strict=True):
            convert(model, recipe)(batch(0))
    found = []
    for model in models:
        model[0].weight = torch.nn.Parameter(model[0].weight.to(torch.float8_e4m3fn), False)
        with torch.autocast("cpu"):
            found.append([step(model, batch(0))[:2] for _ in range(2)])
    assert_same(*found)
