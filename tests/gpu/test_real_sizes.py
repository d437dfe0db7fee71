"""Training at the sizes of real layers, for which a compiler makes other code than for small ones.

Triton's interpreter compiles nothing and is slow, so it runs the same tests at one toy size.
"""

import pytest
import torch

import fp8kit as fp8
from fp8kit._backends import choose
from fp8kit._backends.protocol import Delay
from fp8kit._spec.recipe import ROLES
from fp8kit.torch import Recipe
from fp8kit.torch._training import delayed
from fp8kit.torch._training.quantizing import quantize_operand

from support import pretend
from support.training import PRESETS, normal

SIDES = (1024, 4096) if torch.cuda.is_available() else (128,)
pytestmark = [
    pytest.mark.parametrize("side", SIDES),
    pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"]),
    pytest.mark.parametrize("preset", PRESETS),
]


@pytest.fixture(autouse=True)
def card(device, monkeypatch):
    """A real card runs as itself, whatever its kind."""
    if device == "cpu":
        pretend.card("hopper", device, monkeypatch)


def uneven(rows, columns, dtype, seed):
    """Rows and columns differ in size, so that a scale in the wrong place shows."""
    sizes = normal(rows, 1, seed=seed + 10).exp() * normal(columns, seed=seed + 20).exp()
    return (normal(rows, columns, seed=seed) * sizes).to(dtype)


def assert_same_words(actual, expected, what):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    word = {1: torch.uint8, 4: torch.int32}[expected.element_size()]
    wrong = (actual.cpu().view(word) != expected.view(word)).nonzero()
    count = len(wrong)
    assert count == 0, f"{what}: {count} of {expected.numel()} differ, first {wrong[:4].tolist()}"


@pytest.mark.parametrize("role", ROLES)
def test_bytes_are_the_cpus(preset, role, dtype, side, device, monkeypatch):
    recipe, x = Recipe.of(preset), uneven(side, side, dtype, seed=0)
    # A delayed scale comes from a full history, whose peak a few values exceed.
    peaks = x.abs().max().float().mul(0.7).repeat(len(ROLES)) if recipe.history else None
    monkeypatch.setattr(delayed, "Delay", lambda peak, _, amax: Delay(peak, True, amax))

    def quantized(x, by_rows, by_columns):
        state = None, None if peaks is None else peaks.to(x.device), None, True, ""
        return quantize_operand(x, recipe._key, role, by_rows, by_columns, *state)

    with monkeypatch.context() as patch:
        patch.setattr(choose, "forced", None)
        expected = *quantized(x, True, False)[:2], *quantized(x, False, True)[2:]
    names = "codes", "scales", "transposed codes", "transposed scales", "amax"
    for by_rows, by_columns in (True, True), (True, False), (False, True):  # each has its kernel
        found = quantized(x.to(device), by_rows, by_columns)
        wanted = by_rows, by_rows, by_columns, by_columns, peaks is not None
        for name, ours, theirs, is_wanted in zip(names, found, expected, wanted, strict=True):
            if is_wanted:
                assert_same_words(ours, theirs, f"{name} with {by_rows=}, {by_columns=}")


def test_gradients_are_float64s(preset, dtype, side, device, monkeypatch):
    recipe, tokens, outputs = Recipe.of(preset), side * 2, side
    x, weight = uneven(tokens, side, dtype, seed=0), uneven(outputs, side, dtype, seed=1)
    gradient = uneven(tokens, outputs, dtype, seed=2)
    layer = fp8.torch.Linear(side, outputs, bias=False, recipe=recipe, device=device, dtype=dtype)
    layer.load_state_dict({"weight": weight})
    given = x.to(device, copy=True).requires_grad_()
    for _ in range(2 if recipe.history else 1):  # the second step has the first one's maxima
        y = layer(given)
        found = y.detach(), *torch.autograd.grad(y, (given, layer.weight), gradient.to(device))

    def product(*factors):
        """In float64, of two matrices that the CPU has quantized along the axis of the sum."""
        left, right = (
            fp8.dequantize(fp8.quantize(matrix.contiguous(), scheme)).to(device).double()
            for matrix, scheme in factors
        )
        return left @ right.T

    monkeypatch.setattr(choose, "forced", None)
    expected = {
        "output": product((x, recipe.input), (weight, recipe.weight)),
        "input's gradient": product((gradient, recipe.gradient), (weight.T, recipe.weight)),
        "weight's gradient": product((gradient.T, recipe.gradient), (x.T, recipe.input)),
    }
    errors = {
        name: float((ours - theirs).norm() / theirs.norm())
        for ours, (name, theirs) in zip(found, expected.items(), strict=True)
    }
    # Rounding a result to bfloat16 gives 2e-3, and quantizing by other scales 3e-2.
    limit = 1e-3 if dtype == torch.float32 else 4e-3
    assert all(error < limit for error in errors.values()), errors
