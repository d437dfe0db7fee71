"""Wrote `models.pt`, under the first release. Never run it again with a later one."""

import sys

import torch
from fp8kit.torch._activations import Activations
from fp8kit.torch._loading.experts import Experts
from fp8kit.torch._loading.linear import FrozenLinear
from torch import nn

import fp8kit as fp8

torch.manual_seed(0)
x = torch.randn(3, 8)
converted = fp8.torch.convert(nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2)), "delayed")
converted(x).square().sum().backward()
amax = fp8.torch.scaling_state(converted)["amax"]
before = converted(x * 3)
before.square().sum().backward()
advanced = fp8.torch.scaling_state(converted)["amax"]
fp8.torch.load_scaling_state(converted, {"version": 1, "amax": amax})

weight = fp8.quantize(torch.randn(4, 8), "tensor")
activations = Activations.beside(weight.scheme, 0.01)
served = FrozenLinear(weight, nn.Parameter(torch.randn(4)), activations, torch.float32)
stacked = nn.Module()
stacked.has_gate, stacked.act_fn = False, nn.ReLU()
down = FrozenLinear(fp8.quantize(torch.randn(8, 4), "mxfp8"), None, None, torch.float32)
experts = Experts(stacked, [{"up_proj": served, "down_proj": down}])
routed = x, torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1)

with torch.no_grad():
    saved = {
        "converted": (converted, x * 3, before.detach(), advanced),
        "loaded": (experts, routed, experts(*routed)),
        "verb": fp8.round,
    }
torch.save(saved, sys.argv[1])
