"""`watch`, on tensors whose fate is known."""

import math

import pytest
import torch
from torch import nn

from fp8kit.torch import Linear, watch

from support.training import STOCHASTIC, assert_same, batch, mlp, step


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
