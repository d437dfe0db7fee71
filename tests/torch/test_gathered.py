"""Without FSDP2, a weight of `gather="fp8"` behaves as any other parameter."""

import pytest
import torch
from torch import nn

from fp8kit.torch import convert


@pytest.fixture
def layer():
    return convert(nn.Linear(4, 2, bias=False), gather="fp8")


def test_its_data_can_be_replaced(layer):
    nn.utils.vector_to_parameters(torch.ones(8), layer.parameters())
    assert layer(torch.ones(4)).tolist() == pytest.approx([4, 4])
    layer.weight.data = 2 * layer.weight.data.bfloat16()
    assert layer.weight.dtype == layer.state_dict()["weight"].dtype == torch.bfloat16
    assert layer.weight.tolist() == [[2] * 4] * 2


def test_its_memory_can_be_reached(layer):
    layer.share_memory()
    assert layer.weight.is_shared()
    layer.weight.detach().numpy()[:] = 3
    assert (layer.weight == 3).all()


def test_it_keeps_its_gradient_and_attributes():
    layer = nn.Linear(4, 2)
    layer.weight.grad, layer.weight.no_decay = torch.ones(2, 4), True
    for gather in ("fp8", "wide"):
        convert(layer, gather=gather)
        assert layer.weight.no_decay
        assert (layer.weight.grad == 1).all()
