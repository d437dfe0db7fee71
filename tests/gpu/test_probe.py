"""A kernel that converts in hardware is tried once, and is not used if its bytes are wrong."""

import numpy as np
import pytest
import torch

import fp8kit as fp8
from fp8kit import Scheme
from fp8kit._backends import choose
from fp8kit.torch import Recipe
from fp8kit.torch._training.quantizing import quantize_operand

from support import pretend
from support.training import PRESETS, normal


def assert_suits(given, real):
    """An argument has all that Triton may have assumed in compiling for the real one."""
    if isinstance(real, tuple):
        for pair in zip(given, real, strict=True):
            assert_suits(*pair)
    elif isinstance(real, torch.Tensor):
        assert (given.dtype, given.device, given.data_ptr() % 16) == (real.dtype, real.device, 0)
    elif real in (None, 1):
        assert given == real
    elif real % 16 == 0:
        assert given % 16 == 0


@pytest.fixture
def probed(device, monkeypatch):
    """The outcome of each probe, on a Hopper card in a process that has used no kernel."""
    from fp8kit._backends.triton import launch, probes, training

    def forget():
        launch.launcher.cache_clear()
        training._plan.cache_clear()

    def noting(call):
        def noted(probe, run, *real):
            def checked(*arguments):
                assert_suits(arguments, real)
                run(*arguments)

            outcomes.append(call(probe, checked, *real))
            return outcomes[-1]

        return noted

    outcomes = []
    pretend.card("hopper", device, monkeypatch)
    for kind in probes.OneWay, probes.TwoWays:
        monkeypatch.setattr(kind, "__call__", noting(kind.__call__))
    forget()
    yield outcomes
    forget()


@pytest.fixture
def fault(probed, device, monkeypatch):
    """One code in eight comes from elsewhere."""
    if device != "cpu":
        pytest.skip("the fault is planted in Triton's interpreter")
    from triton.runtime.interpreter import InterpreterBuilder

    def convert(*arguments):
        result = right(*arguments)
        result.get_result(0).data.reshape(-1)[5::8] ^= np.uint8(0x10)
        return result

    right = InterpreterBuilder.create_inline_asm
    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", convert)


def both_ways(recipe, role="input"):
    def call(x):
        state = None, None, None, True, ""
        *found, _ = quantize_operand(x, Recipe.of(recipe)._key, role, True, True, *state)
        return found[0]

    return call


def quantize(scheme, **options):
    return lambda x: fp8.quantize(x, scheme, **options).data


CALLS = {
    "cast": lambda x: fp8.cast(x, "e5m2"),
    "tensor": quantize("tensor"),
    "tile": quantize("tile"),
    "mxfp8": quantize("mxfp8"),
    "given": quantize(Scheme(scale_format="float16"), scale=0.5),
    "both weights": both_ways("blockwise", "weight"),
    **{f"both {name}": both_ways(name) for name in PRESETS if name != "delayed"},
}


def assert_cpus_bytes(call, x, device):
    found = call(x.to(device)).cpu()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choose, "forced", None)
        assert torch.equal(found.view(torch.uint8), call(x).view(torch.uint8))


@pytest.mark.parametrize("name", CALLS)
def test_a_miscompiled_kernel_is_not_used(name, fault, probed, device):
    with pytest.warns(RuntimeWarning, match=r"Triton \d.* with torch \d.* miscompiles"):
        assert_cpus_bytes(CALLS[name], normal(32, 128), device)
    assert_cpus_bytes(CALLS[name], normal(32, 128, seed=1), device)
    assert probed == [False]


@pytest.mark.parametrize("shape", [(1, 1), (1, 130), (130, 1), (5, 32), (144, 160)], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_a_sound_kernel_passes_once(name, shape, probed, device):
    for seed in 0, 1:
        assert_cpus_bytes(CALLS[name], normal(*shape, seed=seed).bfloat16(), device)
    assert probed == [True]


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32", "uint8", "bool", "float8_e5m2"])
def test_a_probe_takes_every_type(dtype, probed, device):
    x = normal(2, 3, 40).abs().mul(9).to(getattr(torch, dtype))
    for call in CALLS["cast"], quantize(Scheme(block=(2, 3, 24))):
        assert_cpus_bytes(call, x, device)
    assert probed == [True, True]


def test_a_fault_in_the_transposed_codes_alone(probed, device, monkeypatch):
    """As that of ptxas 12, which leaves the forward pass right."""
    if device != "cpu":
        pytest.skip("the fault is planted in Triton's interpreter")
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    def store(builder, pointers, value, *others):
        if value.data.ndim == 2 and np.diff(pointers.data[:2, 0]) == 1 and not probed:
            value.data = np.roll(value.data, 1, 0)
        return right(builder, pointers, value, *others)

    right, x = Builder.create_masked_store, normal(32, 128)
    monkeypatch.setattr(Builder, "create_masked_store", store)
    with pytest.warns(RuntimeWarning, match="miscompiles"):
        both_ways("current")(x)
    assert probed == [False]


def test_delayed_scaling_survives_a_fault(fault, probed, device, monkeypatch):
    def train(layer):
        for size in 1, 3, 2:
            y = layer(x := normal(16, 32).mul(size).requires_grad_())
            found = torch.autograd.grad(y, (x, layer.weight), normal(16, 48))
        return y, *found

    layer, plain = (fp8.torch.Linear(32, 48, recipe="delayed") for _ in range(2))
    plain.load_state_dict(layer.state_dict())
    with pytest.warns(RuntimeWarning, match="miscompiles"):
        found = train(layer)
    assert set(probed) == {False}
    monkeypatch.setattr(choose, "forced", None)
    for ours, theirs in zip(found, train(plain), strict=True):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("name", ["tile", "both current"])
def test_a_capture_takes_no_probe_and_no_untried_kernel(name, fault, probed, device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fp8kit._backends.triton.launch.is_capturing", lambda _: True)
        assert_cpus_bytes(CALLS[name], normal(32, 128), device)
    assert probed == []
    with pytest.warns(RuntimeWarning, match="miscompiles"):
        assert_cpus_bytes(CALLS[name], normal(32, 128), device)


def test_a_probe_leaves_torchs_state_alone(probed, device):
    x, before = normal(32, 128).to(device), torch.get_rng_state()
    with torch.device("meta"), torch.inference_mode():
        fp8.quantize(x, "tile"), both_ways("rowwise")(x)
    assert probed == [True, True]
    assert torch.equal(torch.get_rng_state(), before)
