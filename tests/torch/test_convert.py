import copy
import pickle

import pytest
import torch
from torch import nn

from fp8kit import Scheme
from fp8kit.torch import Linear, Recipe, convert, scaling_state

from support.training import PRESETS, STOCHASTIC, Gated, assert_same, batch, mlp, normal, step


def converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, Linear)]


@pytest.mark.parametrize("recipe", PRESETS)
def test_parameters_ties_hooks_and_keys_are_kept(recipe):
    model, calls = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)), []
    model[1].weight = model[0].weight
    model[1].register_forward_hook(lambda layer, *_: calls.append(layer))
    plain, parameters = copy.deepcopy(model), list(map(id, model.parameters()))
    assert convert(model, recipe) is model
    assert list(map(id, model.parameters())) == parameters
    assert model[1].weight is model[0].weight
    assert model[1].recipe == Recipe.of(recipe)
    model(torch.arange(3)).sum().backward()
    assert calls == [model[1]]
    assert_same(model.state_dict(), plain.state_dict())
    plain.load_state_dict(model.state_dict())
    model.load_state_dict(plain.state_dict())


def test_skip():
    def model():
        return nn.ModuleDict({"layers": nn.ModuleList([mlp(), mlp()]), "head": nn.Linear(2, 2)})

    assert converted(convert(model(), skip=["head", "layers.*.2"])) == ["layers.0.0", "layers.1.0"]
    assert converted(convert(model(), skip="re:layers$")) == ["head"]
    mixed = convert(convert(model()), "mxfp8", skip="head")
    assert (mixed.head.recipe, mixed.layers[0][0].recipe) == tuple(map(Recipe.of, PRESETS[::4]))


def test_layers_that_would_not_run_in_fp8_are_named():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.Linear(2, 2), Doubled(2, 2), Doubled(2, 2))
    with pytest.warns(UserWarning, match=r"'1' and 1 more \(Doubled\)"):
        assert converted(convert(model)) == ["0"]


def test_a_parametrized_layer_takes_a_new_recipe():
    model = mlp("delayed")
    nn.utils.parametrizations.weight_norm(model[0])
    assert convert(model, "mxfp8")[0].recipe == Recipe.of("mxfp8")
    assert step(model, batch(0))[3].shape == (136, 1)


def test_torchs_encoder_uses_the_layers_in_inference_too():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    model, x = convert(nn.TransformerEncoder(layer, 1), skip="self_attn").eval(), normal(2, 5, 16)
    padding = torch.zeros(2, 5, dtype=torch.bool)
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model(x, src_key_padding_mask=padding), expected)


def test_a_model_can_start_on_meta():
    with torch.device("meta"):
        model = mlp("delayed")
        assert model(torch.empty(5, 40)).shape == (5, 40)
    model.to_empty(device="cpu").load_state_dict(mlp().state_dict())
    assert_same(step(model, batch(0)), step(mlp("delayed"), batch(0)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alone(duplicate):
    model = mlp("delayed")
    step(model, batch(2))
    twin, before = duplicate(model), scaling_state(model)
    results = step(twin, batch(0))
    assert_same(scaling_state(model), before)
    assert_same(step(model, batch(0)), results)
    assert_same(scaling_state(model), scaling_state(twin))


@pytest.mark.parametrize("recipe", [*PRESETS, STOCHASTIC])
def test_compiles_whole(recipe):
    torch.compiler.reset()
    eager, model = mlp(recipe), mlp(recipe)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for seed, x in enumerate([batch(1), batch(0), batch(2)[:2], batch(3)[:0]]):
        torch.manual_seed(seed)
        expected = step(eager, x)
        torch.manual_seed(seed)
        assert_same(step(compiled, x), expected)
    assert_same(scaling_state(compiled), scaling_state(eager))


@pytest.mark.heavy
@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
def test_inductor_compiles_once(recipe):
    torch.compiler.reset()
    eager, compiled = mlp(recipe), torch.compile(mlp(recipe), fullgraph=True)
    for seed in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            torch.testing.assert_close(step(compiled, batch(seed)), step(eager, batch(seed)))
    assert_same(scaling_state(compiled), scaling_state(eager))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: mlp("fast"), "recipe must be one of 'current'"),
        (lambda: mlp("current", skip="head"), "'head' matches no module"),
        (lambda: mlp("current", skip=[nn.Linear]), "names of modules"),
        (lambda: mlp("current", skip=["0", "2"]), "no nn.Linear left"),
        (lambda: mlp("delayed", group=3), "process group"),
        (lambda: torch.vmap(mlp("delayed"))(batch(0)), "inside vmap"),
        (lambda: convert(mlp().state_dict()), "got OrderedDict"),
        (lambda: Recipe.of("rowwise", history=16), "one scale for a tensor"),
        (lambda: Recipe.of("delayed", history=-1), "negative"),
        (lambda: Recipe.of("current", weight="e4m3fn"), "is a format"),
        (lambda: Recipe.of("current", gradient_rounding="random"), "gradient_rounding must be"),
        (lambda: Recipe.of("current", input=Scheme(block=(2, 2, 2))), "is a matrix"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


def test_an_unsigned_format_is_remarked_on():
    with pytest.warns(UserWarning, match="every negative value of the gradient"):
        Recipe.of("current", gradient=Scheme("e5m3fnu"))


@pytest.mark.parametrize(
    ("recipe", "options"), [("delayed", {"persistent": True, "gather": "fp8"}), ("nvfp4", {})]
)
def test_none_makes_layers_wide_in_the_middle_of_a_run(recipe, options):
    def train(model, optimizer, run=None):
        results = step(model, batch(0), run)
        optimizer.step()
        return results, model.state_dict()

    model, plain = Gated(recipe, **options), Gated()
    optimizer, other = (torch.optim.AdamW(each.parameters()) for each in (model, plain))
    compiled = torch.compile(model, backend="aot_eager")
    train(model, optimizer, compiled)
    convert(model, None, skip="gate_proj")
    assert [type(layer) for layer in model.children()] == [Linear, nn.Linear, nn.Linear]
    train(model, optimizer)
    assert convert(model, None) is model
    plain.load_state_dict(model.state_dict())
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_same(train(model, optimizer, compiled), train(plain, other))
    model.load_state_dict(plain.state_dict())
    assert_same(
        step(convert(model, "rowwise"), batch(1)), step(convert(plain, "rowwise"), batch(1))
    )


def test_none_changes_nothing_if_a_layer_cannot_be_made_wide():
    model = mlp("current")
    nn.utils.parametrize.register_parametrization(model[2], "weight", nn.Tanh())
    with pytest.raises(ValueError, match="'2' is a ParametrizedLinear"):
        convert(model, None)
    assert isinstance(model[0], Linear)
