"""A weight of `gather="fp8"` behaves as any other parameter, and is safe across streams."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fp8kit.torch import convert

from support.ranks import GATHERABLE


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


class OnACard(torch.Tensor):
    """Stands for memory of a GPU's allocator, which only `record_stream` tells of other streams."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu = False
    streams = ()

    def record_stream(self, stream):
        self.streams += (stream,)


@pytest.mark.parametrize("is_first", [True, False], ids=["first gather", "later gather"])
@pytest.mark.parametrize("recipe", GATHERABLE)
def test_what_one_stream_hands_to_another_outlives_its_use(recipe, is_first, monkeypatch):
    """FSDP2 calls the two methods on different streams, and then drops what the first gave."""
    layer = convert(nn.Linear(256, 130), recipe, gather="fp8")
    weight, policy = layer.weight, SimpleNamespace(param_dtype=None)
    mesh = SimpleNamespace(size=lambda: 1, get_local_rank=lambda: 0, get_group=lambda: None)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_: None)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: "copy-in")
    codes, facts = weight.fsdp_pre_all_gather(mesh, weight.shape, weight.stride(), layer, policy)

    facts = [x.as_subclass(OnACard) if isinstance(x, torch.Tensor) else x for x in facts]
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: "compute")
    out = None if is_first else torch.empty(weight.shape)
    weight.fsdp_post_all_gather(codes, facts, torch.float32, out=out)
    assert {x.streams for x in facts if isinstance(x, torch.Tensor)} == {("compute",)}
