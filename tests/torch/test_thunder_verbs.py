"""The verbs inside the real `thunder.jit`, compared with eager mode as bytes."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8kit as fp8
from fp8kit._spec.cast import OVERFLOWS, ROUNDINGS
from fp8kit.torch import thunder_executor

from support.compare import assert_same_bytes
from support.needs import ROOT
from support.tensors import to_torch, to_words
from support.thunder import import_thunder

thunder = import_thunder()
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:thunder")

E4M3 = torch.float8_e4m3fn
HALVES = to_torch(np.arange(2**16, dtype=np.uint16).view(np.float16), "cpu")
CODES = torch.arange(256, dtype=torch.uint8)
X = torch.linspace(-600, 600, 256).reshape(8, 32)


def jit(function, **options):
    return thunder.jit(function, executors=[thunder_executor()], **options)


def assert_same(actual, expected):
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert actual is None
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert_same_bytes(to_words(actual), to_words(expected))


def assert_as_in_eager(function, *calls, **options):
    """Each call is a tuple of arguments. All go through one compiled function."""
    compiled = jit(function, **options)
    for number, arguments in enumerate(calls):
        torch.manual_seed(number)
        actual = compiled(*arguments), torch.get_rng_state()
        torch.manual_seed(number)
        assert_same(actual, (function(*arguments), torch.get_rng_state()))
    return compiled


@pytest.mark.parametrize(
    ("verb", "format"),
    [
        (fp8.cast, "e4m3fn"),
        (fp8.round, "e5m6"),
        pytest.param(fp8.cast, "e5m2", marks=pytest.mark.slow),
        pytest.param(fp8.cast, "bfloat16", marks=pytest.mark.slow),
        pytest.param(fp8.round, "e4m3fnuz", marks=pytest.mark.slow),
        pytest.param(fp8.encode, "e5m6", marks=pytest.mark.slow),
    ],
)
def test_every_mode(verb, format):
    modes = list(itertools.product(ROUNDINGS, OVERFLOWS))

    def function(x):
        return [verb(x, format, rounding=mode[0], overflow=mode[1]) for mode in modes]

    assert_as_in_eager(function, (HALVES,))


def test_other_types_and_layouts():
    def function(x, narrow, codes):
        return (
            fp8.cast(x * 1.001, "bfloat16", rounding="to_odd"),
            fp8.cast(to=torch.float8_e5m2, x=x.T),
            fp8.cast(narrow, "float64"),
            fp8.cast(narrow, torch.float16),
            fp8.cast(x, narrow.dtype),
            fp8.round(narrow, "e5m2"),
            fp8.round(codes, format=fp8.Format.of("e3m4")),
            fp8.round(x[:0], "e4m3fn"),
            fp8.round(x[0, 0], "e5m2", out=None),
            fp8.encode(x, "tf32"),
            fp8.decode(fp8.encode(x, "e5m6"), "e5m6"),
            fp8.decode(codes, "e3m4", dtype=torch.bfloat16),
        )

    assert_as_in_eager(function, (X, CODES.view(E4M3), CODES))


def test_sources_of_randomness():
    def function(x, seed, bits):
        return (
            fp8.cast(x, "e5m2", rounding="stochastic", seed=2**64 - 1, offset=2**63 + 5),
            fp8.round(x, "e5m2", rounding="stochastic", seed=seed),
            fp8.round(x, "e5m2", rounding="stochastic", random_bits=bits),
            fp8.cast(x, "e5m2", rounding="stochastic", random_bits=(x * 0 + 9).to(torch.uint16)),
            fp8.round(x, "e5m2", rounding="stochastic", offset=3),
            fp8.round(x, "e5m2", rounding="stochastic", offset=3),
        )

    bits = torch.randint(2**16, (2, *X.shape)).to(torch.uint16)
    calls = [(X, torch.tensor(-number), bits[number]) for number in range(2)]
    compiled = assert_as_in_eager(function, *calls)
    assert thunder.cache_misses(compiled) == 1
    first, second = compiled(*calls[0]), compiled(*calls[0])
    assert not torch.equal(first[-1], first[-2])
    assert not torch.equal(first[-1], second[-1])


@pytest.mark.parametrize(
    "cache", ["constant values", pytest.param("symbolic values", marks=pytest.mark.slow)]
)
def test_no_argument_is_kept_as_a_constant(cache):
    def function(x, format, seed):
        return fp8.round(x, format, rounding="stochastic", seed=seed)

    formats = fp8.Format.of("e5m2"), fp8.Format.of("e5m6"), E4M3, torch.float8_e5m2, "e3m4", "e5m6"
    calls = [(X, format, None) for format in formats]
    calls += [(X, "e5m6", seed) for seed in (1, 2, np.int64(3), np.int64(4))]
    assert_as_in_eager(function, *calls, cache=cache)


def test_follows_a_modules_format():
    class Rounder(nn.Module):
        def forward(self, x):
            return fp8.round(x, self.format)

    model = Rounder()
    compiled = jit(model)
    for name in ("e5m2", "e5m6", "e5m2"):
        model.format = fp8.Format.of(name)
        assert_same(compiled(X), model(X))
    assert thunder.cache_misses(compiled) == 2


def gradients(function, *inputs):
    torch.manual_seed(0)
    inputs = [x.clone().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    torch.autograd.backward(outputs, [(X * 1.001).to(each.dtype) for each in outputs])
    return outputs, [x.grad for x in inputs]


def test_gradients():
    def function(a, b, c, narrow, unused):
        codes = fp8.encode(unused, "e5m2")
        return (
            fp8.round(a, "e4m3fn", overflow="saturate") + fp8.decode(codes, "e5m2"),
            fp8.cast(b, "e5m2"),
            fp8.cast(fp8.cast(c, "e4m3fn"), "bfloat16"),
            fp8.cast(narrow, "float32"),  # its gradient overflows
        )

    inputs = X, X.half(), X, fp8.cast(X / 2, "e4m3fn"), X
    assert_same(gradients(jit(function), *inputs), gradients(function, *inputs))


def test_a_checkpoint_keeps_its_seeds():
    def block(x):
        with torch.no_grad():
            constant = fp8.round(x, "e5m2", rounding="stochastic")
        return x * constant * fp8.round(x, "e5m2", rounding="stochastic")

    def function(x):
        return (checkpoint(block, x, use_reentrant=False),)

    compiled = jit(function)
    x = torch.arange(256.0).reshape(X.shape)
    actual, expected = gradients(compiled, x), gradients(function, x)
    assert_same(actual, expected)
    backward = str(thunder.last_backward_traces(compiled)[-1])
    assert "fp8kit_round(" in backward
    assert "fp8kit_fresh_seed(" not in backward


def test_decode_has_no_gradient():
    output = jit(lambda x: fp8.decode(x, "e4m3fn"))(CODES.view(E4M3).requires_grad_())
    with pytest.raises(RuntimeError, match=r"fp8kit\.decode has no gradient"):
        output.backward(torch.ones(256))


ARRAY, SCALED = np.zeros(X.shape, np.uint16), fp8.quantize(X)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: fp8.quantize(x), NotImplementedError, "quantize does not work inside thunder"),
        (lambda x: fp8.dequantize(SCALED), NotImplementedError, "dequantize does not work inside"),
        (lambda x: fp8.matmul(ARRAY, ARRAY.T), NotImplementedError, "matmul does not work inside"),
        (lambda x: fp8.round(x, "e5m2", out=x), NotImplementedError, "takes no `out`"),
        (lambda x: fp8.round(ARRAY, "e5m2"), TypeError, "needs a torch tensor as `x`"),
        (lambda x: fp8.round(x, "e5m2", random_bits=ARRAY), TypeError, "as `random_bits`"),
        (lambda x: fp8.cast(x, "e3m4"), TypeError, "torch has no dtype for"),
        (lambda x: fp8.round(x, "e5m2", seed=1), ValueError, "`seed` needs `rounding="),
        (lambda x: fp8.round(x, "e5m2", rounding="up"), ValueError, "rounding must be one of"),
    ],
)
def test_refusals_name_the_cause(function, error, message):
    with pytest.raises(error, match=message):
        jit(function)(X)


def test_a_verb_does_not_run_without_the_executor():
    thunder_executor()
    with pytest.raises(NotImplementedError, match="without fp8kit's executor"):
        thunder.jit(lambda x: fp8.round(x, "e5m2"))(X)


@pytest.mark.slow
def test_nor_before_the_executor_is_made():
    code = (
        "from support.thunder import import_thunder; import fp8kit, torch; "
        "import_thunder().jit(lambda x: fp8kit.round(x, 'e5m2'))(torch.ones(1))"
    )
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert "without fp8kit's executor" in result.stderr.splitlines()[-1]
