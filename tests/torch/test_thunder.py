"""Casts and converted models under the real Lightning Thunder."""

import copy
import doctest
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8kit as fp8
from fp8kit.torch import Recipe, convert, scaling_state, thunder_executor, watch

from support import oracle
from support.compare import assert_same_bytes
from support.needs import ROOT
from support.tensors import to_torch, to_words
from support.thunder import import_thunder
from support.training import Gated

thunder = import_thunder()
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:thunder")

NAMES = "e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"
RECIPES = {name: name for name in ("current", "delayed", "rowwise", "blockwise", "mxfp8")} | {
    "stochastic": Recipe.of("delayed", input_rounding="stochastic", gradient_rounding="stochastic"),
    "no-torch-dtype": Recipe(*[fp8.Scheme.of("tile", format="e3m4")] * 3),
}
E4M3 = torch.float8_e4m3fn
HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)


def jit(function):
    return thunder.jit(function, executors=[thunder_executor()])


def trace(compiled):
    return str(thunder.last_traces(compiled)[-1])


def every_code(name):
    return np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, f"float8_{name}"))


def assert_same(actual, expected):
    assert (actual is None) == (expected is None)
    if expected is not None:
        assert actual.dtype == expected.dtype
        assert_same_bytes(to_words(actual), to_words(expected))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_narrowing_follows_the_reference(name, requires_grad):
    dtype = getattr(torch, f"float8_{name}")
    compiled = jit(lambda x: x.to(dtype))
    result = compiled(to_torch(HALVES, "cpu").requires_grad_(requires_grad))
    assert (result.dtype, result.requires_grad) == (dtype, requires_grad)
    assert_same_bytes(to_words(result), oracle.encode(HALVES, fp8.Format.of(name)))
    assert "fp8kit_cast(" in trace(compiled)
    assert f"f8_{name}[65536]" in trace(compiled)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_widening_follows_ml_dtypes(name, requires_grad):
    codes = every_code(name)
    compiled = jit(
        lambda a, b, c, d, e: (a.float(), b.half(), c.bfloat16(), d.double(), e.to(torch.float32))
    )
    results = compiled(*(to_torch(codes, "cpu").requires_grad_(requires_grad) for _ in range(5)))
    dtypes = torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.float32
    for result, dtype in zip(results, dtypes, strict=True):
        expected = torch.from_numpy(codes.astype(np.float64)).to(dtype)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert trace(compiled).count("fp8kit_cast(") == 5


@pytest.mark.parametrize("name", NAMES)
def test_between_formats(name):
    codes, others = every_code(name), [other for other in NAMES if other != name]
    dtypes = [getattr(torch, f"float8_{other}") for other in others]
    results = jit(lambda x: [x.to(dtype) for dtype in dtypes])(to_torch(codes, "cpu"))
    for result, other in zip(results, others, strict=True):
        assert_same_bytes(to_words(result), oracle.encode(codes, fp8.Format.of(other)))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, like: x.to(dtype=E4M3),
        lambda x, like: x.to("cpu", E4M3),
        lambda x, like: x.to(E4M3, copy=True),
        lambda x, like: x.to(E4M3, memory_format=torch.channels_last),
        lambda x, like: x.to(like),
        lambda x, like: x.type_as(like),
        lambda x, like: x.type(E4M3),
    ],
)
def test_every_spelling_overflows_to_nan(spelling, requires_grad):
    x = torch.tensor([0.3, 500.0]).reshape(1, 2, 1, 1).requires_grad_(requires_grad)
    result = jit(spelling)(x, torch.empty(1, dtype=E4M3))
    assert (result.dtype, result.shape) == (E4M3, x.shape)
    assert to_words(result).ravel().tolist() == [0x2A, 0x7F]


@pytest.mark.parametrize(
    "x",
    [
        torch.tensor(500.0),
        torch.empty(0, 3),
        torch.tensor([[1.0, 500.0], [3.0, 4.0]]).T,
        torch.tensor([1.0625 + 2**-40], dtype=torch.float64),  # torch rounds this twice
        torch.tensor([17, 500]),
        torch.tensor([True, False]),
    ],
)
def test_other_sources(x):
    result = jit(lambda x: x.to(E4M3))(x)
    expected = oracle.encode(x.double().numpy(), fp8.Format.of("e4m3fn"))
    assert_same_bytes(to_words(result), expected)


def test_the_rest_of_to_is_kept():
    x = torch.ones(2, 3, 4, 5)
    result = jit(lambda x: x.to(E4M3, memory_format=torch.channels_last))(x)
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert jit(lambda x: x.to("meta", E4M3))(x).is_meta


def test_other_conversions_are_left_to_torch():
    def function(x, narrow):
        return x.to(torch.float16), x.half(), x.to("cpu"), narrow.to(torch.int32), narrow.to(E4M3)

    compiled, x = jit(function), torch.tensor([0.3, 40.0])
    for actual, expected in zip(compiled(x, x.to(E4M3)), function(x, x.to(E4M3)), strict=True):
        assert_same(actual, expected)
    assert "fp8kit_cast" not in trace(compiled)


@pytest.mark.parametrize("widen", [lambda x: x.float(), lambda x: x.half()])
def test_a_gradient_is_converted_too(widen):
    x = torch.ones(2, requires_grad=True)
    output = jit(lambda x: widen(x.to(E4M3)))(x)
    output.backward(torch.tensor([0.3, 500.0], dtype=output.dtype))
    torch.testing.assert_close(x.grad, torch.tensor([0.3125, torch.nan]), equal_nan=True)


def make(recipe="current", **options):
    torch.manual_seed(0)
    layers = nn.Linear(40, 136), nn.ReLU(), nn.Linear(136, 24, bias=False)
    return convert(nn.Sequential(*layers), recipe, **options)


def step(model, run, seed, *, dtype=torch.float32, requires_grad=True):
    """Inputs shrink from step to step, so that delayed scales differ from current ones."""
    torch.manual_seed(seed)
    model.zero_grad()
    x = (torch.randn(3, 11, 40) / 3**seed).to(dtype).requires_grad_(requires_grad)
    output = run(x)
    output.backward(torch.randn_like(output) / 5**seed)
    histories = scaling_state(model)["amax"].values()
    gradients = [each.grad for each in (x, *model.parameters())]
    return output, *gradients, *histories, torch.get_rng_state()


def assert_trains_as_in_eager(model, wrap=lambda run: run, **options):
    twin = copy.deepcopy(model)
    compiled = jit(model)
    for seed in range(3):
        actual = step(model, wrap(compiled), seed, **options)
        for pair in zip(actual, step(twin, wrap(twin), seed, **options), strict=True):
            assert_same(*pair)
    assert thunder.cache_misses(compiled) == 1
    return compiled


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_model_trains_as_in_eager(recipe):
    compiled = assert_trains_as_in_eager(make(recipe))
    assert trace(compiled).count("fp8kit_linear_forward(") == 2
    assert str(thunder.last_backward_traces(compiled)[-1]).count("fp8kit_linear_backward(") == 2


def test_nvfp4_with_a_shared_tensor_scale():
    assert_trains_as_in_eager(model := Gated("nvfp4"))
    assert model.up_proj._tensor_scales.input_amax > 0


def test_bfloat16_and_autocast():
    assert_trains_as_in_eager(make().bfloat16(), dtype=torch.bfloat16)
    assert_trains_as_in_eager(make(), torch.autocast("cpu", torch.bfloat16))


class Wrapped(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call
        self.shift = nn.Parameter(torch.zeros(3, 11, 40))

    def forward(self, x):
        return self.call(self, x)


def in_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return self.model(x)


@pytest.mark.parametrize(
    "call",
    [
        in_autocast,
        lambda self, x: self.model(x + self.shift),  # Thunder says this needs no gradient
        lambda self, x: self.model(x) + self.model(x * 2),
        lambda self, x: checkpoint(self.model, x, use_reentrant=False),
    ],
    ids=["autocast", "computed-input", "used-twice", "checkpoint"],
)
def test_inside_a_larger_model(call):
    assert_trains_as_in_eager(Wrapped(make(RECIPES["stochastic"]), call), requires_grad=False)


@pytest.mark.parametrize("frozen", [["0.weight"], ["0.weight", "0.bias"], ["0.bias", "2.weight"]])
def test_frozen_parameters(frozen):
    model = make("delayed")
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    assert_trains_as_in_eager(model, requires_grad=False)


def test_follows_changes_to_the_model():
    model = make("delayed")
    compiled = jit(model)
    step(model, compiled, 0)
    before = scaling_state(model)["amax"]["0"]
    assert before.count_nonzero() == 3
    step(model.eval(), compiled, 1)
    assert_same(scaling_state(model)["amax"]["0"], before)
    x = torch.randn(5, 40)
    with torch.no_grad():
        for recipe in ("rowwise", "mxfp8"):
            convert(model, recipe)
            assert_same(compiled(x), model(x))
        assert_same(compiled(x[:0]), model(x[:0]))


def test_watch_sees_what_it_sees_in_eager():
    model, twin = make("delayed"), make("delayed")
    compiled = jit(model)
    step(model, compiled, 0), step(twin, twin, 0)
    with watch(model) as stats, watch(twin) as wanted:
        step(model, compiled, 1), step(twin, twin, 1)
    assert stats.flat() == wanted.flat() != {}


def test_plain_layers_stay_plain():
    model, x = make(skip="2"), torch.randn(5, 40)
    compiled = jit(model)
    assert_same(compiled(x), model(x))
    assert trace(compiled).count("fp8kit_linear_forward(") == 1
    assert trace(compiled).count("torch.nn.functional.linear(") == 1


def test_a_layer_does_not_run_without_the_executor():
    with pytest.raises(NotImplementedError, match="fp8kit"):
        thunder.jit(make())(torch.randn(5, 40))


def test_bad_input_is_named():
    with pytest.raises(RuntimeError, match=r"must have shape \(\.\.\., 40\)"):
        jit(make())(torch.randn(5, 41))
    with pytest.raises(RuntimeError, match="use one dtype"):
        jit(make())(torch.randn(5, 40).double())


def test_the_manual(capsys):
    page = (ROOT / "docs" / "thunder.md").read_text()
    exec(page.split("```python")[1].split("```")[0], {})
    printed = capsys.readouterr().out
    assert printed.startswith("[0.3125, nan]")
    assert "f8_e4m3fn[2]" in printed


def test_docstring():
    names = {"torch": torch, "thunder_executor": thunder_executor}
    (example,) = doctest.DocTestFinder().find(thunder_executor, globs=names)
    assert doctest.DocTestRunner().run(example) == (0, 4)


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("sys.modules['thunder'] = None", "thunder"),
        pytest.param(
            "pass",
            "align_as",
            marks=pytest.mark.skipif(hasattr(torch.Tensor, "align_as"), reason="Thunder imports"),
        ),
    ],
    ids=["not-installed", "torch-too-new"],
)
def test_the_error_says_which_torch(setup, cause):
    code = f"import sys; {setup}; import fp8kit.torch; fp8kit.torch.thunder_executor()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    message = result.stderr.splitlines()[-1]
    assert message.startswith("ImportError: Lightning Thunder cannot be imported")
    assert cause in message.partition(").")[0]
    assert "Install lightning-thunder" in message
    assert "needs torch 2.12 or earlier" in message
