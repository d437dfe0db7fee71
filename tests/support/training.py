"""A small model, and one training step of it."""

import torch
from torch import nn

from fp8kit.torch import Recipe, convert

PRESETS = ["current", "delayed", "rowwise", "blockwise", "mxfp8"]
STOCHASTIC = Recipe.of("delayed", gradient_rounding="stochastic", input_rounding="stochastic")
NEAREST_NVFP4 = Recipe.of("nvfp4", gradient_rounding="nearest_even")


class Square(torch.autograd.Function):
    """A node of the same kind as a reentrant checkpoint's, but which reruns nothing."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def mlp(recipe=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(40, 136), nn.ReLU(inplace=True), nn.Linear(136, 40))
    return convert(model, recipe, **options) if recipe else model


class Gated(nn.Module):
    """Two of its layers have names that servers join."""

    def __init__(self, recipe=None, **options):
        super().__init__()
        torch.manual_seed(0)
        self.gate_proj, self.up_proj = nn.Linear(40, 48), nn.Linear(40, 48)
        self.down_proj = nn.Linear(48, 40)
        self.up_proj.weight.data[-1, -1] = 0.9  # in the last rank's shard
        if recipe:
            convert(self, recipe, **options)

    def forward(self, x):
        return self.down_proj(self.gate_proj(x).relu() * self.up_proj(x))


def batch(seed):
    """Its range differs from one seed to the next, so that delayed scales matter."""
    return normal(3, 23, 40, seed=seed) * (1 + seed % 3)


def step(model, x, run=None):
    """The output and every gradient."""
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = (model if run is None else run)(x)
    y.backward(y.detach().sin())
    return [y.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
