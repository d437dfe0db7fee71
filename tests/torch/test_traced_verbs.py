"""The verbs under torch.compile and torch.export, against the same calls run eagerly."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fp8kit as fp8
import fp8kit.torch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = torch.randn(70, 130, generator=torch.Generator().manual_seed(0)) * 100
CUSTOM = fp8.Scheme(fp8.Format(4, 3, bias=9), (2, 16))
WEIGHT = fp8.quantize(X, "block")
LAST = {"rounding": "stochastic", "seed": 2**64 - 1, "offset": 2**63 + 5}

CALLS = {
    "round": lambda x: fp8.round(x, "e4m3fn", rounding="toward_zero"),
    "integers": lambda x: fp8.round(x.int(), format="e5m2"),
    "cast": lambda x: fp8.cast(fp8.cast(x, torch.float8_e5m2fnuz, **LAST), "bfloat16"),
    "codes": lambda x: fp8.decode(fp8.encode(x, CUSTOM.format), CUSTOM.format, dtype=torch.half),
    "new format": lambda x: fp8.round(x, fp8.Format(3, 4, bias=2), overflow="saturate"),
    "limits": lambda x: fp8.round(x / fp8.Format.of("e4m3fn").max, "e5m2"),
    "out": lambda x: fp8.round(x, "e5m2", out=torch.empty(x.shape)),
    "bits": lambda x: fp8.encode(
        x, "e5m2", rounding="stochastic", random_bits=x.abs().int().to(torch.uint16)
    ),
    "transposed": lambda x: fp8.dequantize(fp8.quantize(x.T, "mxfp8", **LAST).T),
    "custom": lambda x: fp8.dequantize(fp8.quantize(x, CUSTOM).mT),
    "given scale": lambda x: fp8.dequantize(
        fp8.quantize(x, fp8.Scheme("e5m2", (1, 32), scale_format="bfloat16"), scale=0.01)
    ),
    "wrapped": lambda x: fp8.dequantize(
        fp8.ScaledArray(fp8.encode(x, "e4m3fn"), torch.tensor(2.0), "tensor")
    ),
    "product": lambda x: fp8.matmul(fp8.quantize(x[None], "tile"), WEIGHT.T, bias=1.5),
    "tensor core": lambda x: fp8.matmul(
        fp8.quantize(x, "tile"), WEIGHT.T, accumulator="hopper", promote_every=128
    ),
}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def everything(x):
    return [call(x) for call in CALLS.values()]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.heavy)]
)
def test_every_verb_compiles_whole(backend):
    compiled = torch.compile(everything, fullgraph=True, backend=backend)
    assert_same(compiled(X), everything(X))


def test_sizes_can_stay_symbolic():
    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    first = X.clone()
    torch._dynamo.mark_dynamic(first, 0)
    assert_same(compiled(first), everything(X))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(X[:50].clone()), everything(X[:50]))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    shapes = {"x": {0: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(Calling(everything), (X,), dynamic_shapes=shapes, strict=strict)
    assert_same(program.module()(X[:40] * 3), everything(X[:40] * 3))


def test_make_fx_records_the_ops():
    assert_same(make_fx(everything)(X)(X * 3), everything(X * 3))


def test_an_exported_program_opens_in_a_new_process(tmp_path):
    model = fp8.torch.convert(torch.nn.Linear(130, 4), "delayed")
    model(X).sum().backward()
    model = torch.nn.Sequential(model.eval(), Calling(CALLS["custom"]))
    torch.export.save(torch.export.export(model, (X,)), tmp_path / "model.pt2")
    torch.save((X / 3, model(X / 3)), tmp_path / "case.pt")
    program = (
        "import torch, fp8kit.torch; x, y = torch.load('case.pt');"
        "assert torch.equal(torch.export.load('model.pt2').module()(x), y)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.heavy
@pytest.mark.parametrize("modules", ["fp8kit, torch", "fp8kit, jax, torch"])
def test_the_first_tensor_may_be_a_traced_one(modules):
    program = (
        f"import {modules};"
        "f = torch.compile(lambda x: fp8kit.quantize(x).T, fullgraph=True, backend='eager');"
        "assert f(torch.ones(2, 3)).scale.shape == (1, 2)"
    )
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], check=True)


@pytest.mark.parametrize("scheme", ["mxfp8", CUSTOM])
def test_scaled_arrays_go_in_and_out(scheme):
    def again(scaled):
        return fp8.quantize(fp8.dequantize(scaled) * 3, scheme).T

    expected = again(WEIGHT)
    exported = torch.export.export(Calling(again), (WEIGHT,)).module()
    for traced in (torch.compile(again, fullgraph=True, backend="aot_eager"), exported):
        scaled = traced(WEIGHT)
        assert scaled.scheme == expected.scheme
        assert_same(fp8.dequantize(scaled), fp8.dequantize(expected))


def test_each_compiled_call_draws_a_seed():
    @torch.compile(fullgraph=True)
    def twice(x):
        return [fp8.encode(x, "e5m2", rounding="stochastic") for _ in range(2)]

    def draws():
        torch.manual_seed(1)
        return torch.stack(twice(X) + twice(X))

    assert torch.equal(first := draws(), draws())
    assert len(first.unique(dim=0)) == 4


def test_a_seed_that_changes_is_no_constant():
    def encode(x, seed):
        return fp8.encode(x, "e5m2", rounding="stochastic", seed=seed)

    compiled = torch.compile(encode, fullgraph=True, backend="aot_eager")
    for seed in (*range(12), torch.tensor(5), torch.tensor(-1)):
        assert torch.equal(compiled(X, seed), encode(X, int(seed) % 2**64))


def test_gradients():
    def loss(x):
        narrow = fp8.cast(fp8.cast(x, "e5m2"), "float32")
        return ((fp8.round(x, "e4m3fn", overflow="saturate") + narrow) * X).sum()

    x = (X * 9).requires_grad_()
    torch.compile(loss, fullgraph=True, backend="aot_eager")(x).backward()
    assert torch.equal(x.grad, X + X.to(torch.float8_e5m2).float())

    values = torch.compile(CALLS["custom"], fullgraph=True, backend="aot_eager")(x)
    with pytest.raises(RuntimeError, match="quantize has no gradient"):
        values.sum().backward()


def test_compiled_forward_mode_is_refused():
    def tangent(x):
        return torch.func.jvp(CALLS["round"], (x,), (x,))[1]

    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.compile(tangent, backend="aot_eager")(X)


def test_mistakes_are_named_as_in_eager_code():
    with pytest.raises(ValueError, match="rounding must be one of"):
        torch.compile(lambda x: fp8.round(x, "e5m2", rounding="up"), backend="aot_eager")(X)
    with pytest.raises(TypeError, match="torch has no dtype"):
        torch.compile(lambda x: fp8.cast(x, "e3m4"), backend="aot_eager")(X)


def test_numpy_arrays_break_the_graph():
    def shifted(x):
        return x + torch.from_numpy(fp8.round(np.array([0.3], np.float32), "e4m3fn"))

    assert torch.equal(torch.compile(shifted, backend="aot_eager")(X), X + 0.3125)


def samples():
    """FP8 inputs are given as codes, since opcheck compares inputs by arithmetic."""
    x, seed = X[:5, :40].clone(), torch.tensor(-3)
    scaled = fp8.quantize(x, "mxfp8")
    parts = scaled.data.view(torch.uint8), scaled.scale.view(torch.uint8), scaled.scheme._key
    live, random = x.clone().requires_grad_(), ("stochastic", seed, 3)
    yield "cast", (x, "float8_e5m2", *random, "saturate", None)
    yield "round", (live, CUSTOM.format._key, *random, "saturate", None)
    yield "encode", (x.T, "float8_e3m4", *random, "saturate", None)
    yield "decode", (parts[0], "float8_e4m3fn", torch.bfloat16)
    yield "quantize", (x, CUSTOM._key, *random, None)
    yield "quantize", (x, CUSTOM._key, *random, torch.ones(3, 3))
    yield "dequantize", (*parts, torch.float16)
    yield "matmul", (*parts, x.T, None, None, "float32", None, None, x[:, 0], torch.float32)
    fp4 = fp8.quantize(x, "nvfp4")
    left = fp4.data.view(torch.uint8), fp4.scale.view(torch.uint8), fp4.scheme._key
    options = "native", None, None, None, torch.float32
    yield "matmul_with_tensor_scales", (*left, x.T, None, None, *options, fp4.tensor_scale, None)
    recipe = fp8.torch.Recipe(CUSTOM, CUSTOM, CUSTOM)._key
    yield "linear", (x[None], x, x[:, 0], recipe, None, None, None, torch.float32, True, False)
    rest = None, None, None, True, ""
    yield "quantize_operand", (x[None], recipe, "input", True, True, *rest)
    operand = torch.ops.fp8kit.quantize_operand(x, recipe, "input", True, False, *rest)[:2]
    shape = [1, len(x), len(x)]
    yield "multiply_operands", (*operand, *operand, None, recipe, "output", shape, torch.bfloat16)


@pytest.mark.parametrize(("name", "arguments"), list(samples()))
def test_opcheck(name, arguments):
    results = torch.library.opcheck(getattr(torch.ops.fp8kit, name), arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_wide_formats_and_accumulators_compile_and_export():
    accumulator = fp8.Accumulator("e5m6", rounding="to_odd", group=2)

    class Wide(torch.nn.Module):
        def forward(self, x):
            codes = fp8.encode(x, "tf32")
            return (
                codes,
                fp8.decode(codes, "tf32"),
                fp8.round(x, "e5m6", rounding="to_odd"),
                fp8.encode(x, "Binary12p7se"),
                fp8.cast(x, torch.bfloat16, rounding="stochastic", seed=1),
                fp8.matmul(x, x.T, accumulator=accumulator),
                fp8.matmul(x, x.T, accumulator=fp8.Accumulator("bfloat16")),
            )

    x, module = torch.randn(5, 9), Wide()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for traced in compiled, torch.export.export(module, (x,)).module():
        for actual, expected in zip(traced(x), module(x), strict=True):
            assert actual.dtype == expected.dtype
            assert actual.tolist() == expected.tolist()
