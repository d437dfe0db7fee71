"""`FlopCounterMode` counts as much for an FP8 product as for torch's own."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fp8kit.torch import Recipe, matmul

from support.training import batch, mlp, normal, step


def flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


@pytest.mark.parametrize("recipe", ["delayed", "blockwise", Recipe(None, "nvfp4", None)])
def test_a_training_step(recipe):
    assert flops(step, mlp(recipe), batch(0)) == flops(step, mlp(), batch(0)) > 0


def test_an_exported_model():
    program = torch.export.export(mlp("current").eval(), (batch(0),))
    assert flops(program.module(), batch(0)) == flops(mlp(), batch(0)) > 0


@pytest.mark.parametrize("trains_weights", [False, True])
def test_a_batch_of_products(trains_weights):
    def both_passes(multiply):
        a, b = normal(3, 5, 7).requires_grad_(), normal(3, 7, 11).requires_grad_(trains_weights)
        multiply(a, b).sum().backward()

    assert flops(both_passes, matmul) == flops(both_passes, torch.matmul) > 0
