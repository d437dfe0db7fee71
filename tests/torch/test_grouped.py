"""`matmul` and experts, against float64 products of operands that are quantized in plain torch."""

import copy
import itertools
import pickle

import pytest
import torch
import transformers
from torch import nn

from fp8kit.torch import Linear, Recipe, convert, matmul, watch

from support.needs import ROOT
from support.training import NEAREST_NVFP4, assert_same, normal

MOE = {"vocab_size": 256, "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
MOE |= {"num_hidden_layers": 1, "num_experts_per_tok": 2, "head_dim": 32, "intermediate_size": 64}


def by_rows(x):
    scale = x.abs().amax(-1, keepdim=True) / 448
    return ((x / scale).to(torch.float8_e4m3fn).float() * scale).double()


def expected(a, b, gradient, rounded=(by_rows,) * 3):
    x, w, g = rounded
    return x(a) @ w(b.T).T, g(gradient) @ w(b).T, x(a.T) @ g(gradient.T).T


def results(run, a, b, gradient):
    a, b = (x.clone().requires_grad_() for x in (a, b))
    (y := run(a, b)).backward(gradient)
    return [x.double() for x in (y.detach(), a.grad, b.grad)]


def close(found, wanted):
    torch.testing.assert_close(list(found), list(wanted), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_groups(compiled):
    a, b, gradient = normal(20, 40), normal(4, 40, 24, seed=1), normal(20, 24, seed=2)
    run = torch.compile(matmul, fullgraph=True, backend="aot_eager") if compiled else matmul
    for ends in ([7, 7, 8, 18], [0, 20, 20, 20]):
        wanted = [torch.zeros_like(x).double() for x in (gradient, a, b)]
        for n, rows in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends]))):
            if len(a[rows]):
                wanted[0][rows], wanted[1][rows], wanted[2][n] = expected(
                    a[rows], b[n], gradient[rows]
                )
        offsets = torch.tensor(ends, dtype=torch.int32)
        close(
            results(lambda a, b, o=offsets: run(a, b, "rowwise", offsets=o), a, b, gradient), wanted
        )


def test_batches_broadcast():
    a, b, gradient = normal(9, 40), normal(3, 40, 24, seed=1), normal(3, 9, 24, seed=2)
    y, of_a, of_b = map(torch.stack, zip(*map(expected, [a] * 3, b, gradient), strict=True))
    close(results(lambda a, b: matmul(a, b, "rowwise"), a, b, gradient), (y, of_a.sum(0), of_b))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("wide", [(0,), (1,), (2,), (0, 2)])
def test_none_leaves_an_operand_wide(wide, compiled):
    a, b, gradient = normal(9, 40), normal(40, 24, seed=1), normal(9, 24, seed=2)
    recipe = pickle.loads(
        pickle.dumps(Recipe(*(None if n in wide else "channel" for n in range(3))))
    )
    rounded = [torch.Tensor.double if n in wide else by_rows for n in range(3)]
    run = lambda a, b: matmul(a, b, recipe)  # noqa: E731
    run = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    close(results(run, a, b, gradient), expected(a, b, gradient, rounded))


def test_a_wide_gradient_still_advances_the_history():
    layer = Linear(4, 4, recipe=Recipe.of("delayed", gradient=None))
    layer(torch.full((2, 4), 3.0)).sum().backward()
    assert layer.amax_history[:, 0].tolist() == [3, layer.weight.abs().max().item(), 0]


@pytest.mark.parametrize("ends", [[2, 1], [-1, 3], [1, 4], [3]])
def test_bad_offsets(ends):
    with pytest.raises(ValueError, match="offsets"):
        matmul(torch.ones(3, 4), torch.ones(2, 4, 5), offsets=torch.tensor(ends))


def mixture(kind="Qwen3Moe"):
    torch.manual_seed(0)
    sizes = (
        {"moe_intermediate_size": 64, "num_experts": 4}
        if kind == "Qwen3Moe"
        else {"num_local_experts": 4}
    )
    config = getattr(transformers, f"{kind}Config")(**MOE, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


@pytest.mark.parametrize("kind", ["Qwen3Moe", "GptOss"])
def test_converted_experts_compute_what_the_originals_do(kind):
    model = mixture(kind)
    experts, keys = model.model.layers[0].mlp.experts, list(model.state_dict())
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.1)
    given = normal(30, 64), normal(30, 3, seed=1).topk(2).indices, normal(30, 2, seed=2)
    wide = experts(*given)
    convert(model, "delayed")
    assert list(model.state_dict()) == keys
    found = experts(*given)
    assert 0.01 < (found - wide).norm() / wide.norm() < 0.1
    assert_same(copy.deepcopy(experts)(*given), found)
    assert_same(torch.compile(experts, fullgraph=True, backend="aot_eager")(*given), found)
    with watch(model) as stats:
        experts(*given).sum().backward()
    assert [*stats.layers["model.layers.0.mlp.experts.down_proj"]] == [
        "input",
        "weight",
        "gradient",
    ]


@pytest.mark.slow
def test_experts_in_nvfp4_and_wide_again():
    model = mixture("Qwen3Moe")
    experts = model.model.layers[0].mlp.experts
    given = normal(30, 64), normal(30, 3, seed=1).topk(2).indices, normal(30, 2, seed=2)

    def gradient(run):
        return torch.autograd.grad(run(*given).square().sum(), experts.down_proj)[0]

    wide, compiled = gradient(experts), torch.compile(experts, backend="aot_eager")
    convert(model, NEAREST_NVFP4)
    found = gradient(experts)
    assert 0.05 < (found - wide).norm() / wide.norm() < 0.5
    assert_same(gradient(torch.compile(experts, fullgraph=True, backend="aot_eager")), found)
    convert(model, None)
    assert_same(gradient(experts), wide)
    torch.testing.assert_close(gradient(compiled), wide)


@pytest.mark.heavy
def test_a_mixture_learns_as_in_float32():
    text, losses = torch.tensor(list((ROOT / "LICENSE").read_bytes())).unfold(0, 32, 1), []
    for model in (mixture(), convert(mixture(), "rowwise", skip="lm_head")):
        optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
        for number in range(200):
            optimizer.param_groups[0]["lr"] = 2e-3 * (1 - number / 200)
            batch = text[torch.randint(len(text), (16,), generator=torch.manual_seed(number))]
            model(batch, labels=batch).loss.backward()
            optimizer.step(), optimizer.zero_grad()
        losses.append(model(text[::32], labels=text[::32]).loss.item())
    print(losses)
    assert losses[1] == pytest.approx(losses[0], rel=0.005)


def test_a_warning_gives_the_share_that_stays_wide():
    model = nn.Sequential(nn.Embedding(999, 9), nn.Conv2d(10, 10, 3), nn.Linear(10, 10))
    with pytest.warns(UserWarning, match=r"90% of the model's weights stay wide \(90% in Conv2d"):
        convert(model)
