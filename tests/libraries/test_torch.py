import io
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

import fp8kit as fp8

from support.compare import assert_same_bytes

X = torch.randn(70, 130, generator=torch.Generator().manual_seed(0))
NAMES = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


def codes(tensor):
    return tensor.view(torch.uint8).numpy()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int32])
def test_casts_equal_torchs_own_inside_the_range(name, dtype):
    target = getattr(torch, name)
    x = (X.abs() * 20 + 1).to(dtype).T[::2]
    q = fp8.cast(x, target)
    assert q.dtype == target
    assert q.is_contiguous()
    assert_same_bytes(codes(q), codes(x.to(target)))
    assert torch.equal(fp8.cast(q, torch.bfloat16), q.bfloat16())
    assert torch.equal(fp8.decode(fp8.encode(x, name), name), q.float())
    assert torch.equal(fp8.round(x, name).float(), q.float())
    assert f'"{fp8.Format.of(target).name_in("safetensors")}"'.encode() in save({"q": q})


@pytest.mark.parametrize("preset", ["tensor", "channel", "tile", "block", "mxfp8"])
def test_scaling_gives_numpys_bytes(preset):
    q, expected = fp8.quantize(X, preset), fp8.quantize(X.numpy(), preset)
    assert q.data.dtype == torch.float8_e4m3fn
    assert str(q.scale.dtype) == f"torch.{expected.scale.dtype}"
    assert_same_bytes(codes(q.data), expected.data)
    assert_same_bytes(fp8.dequantize(q.T).numpy(), fp8.dequantize(expected).T)
    again = fp8.quantize(X, preset, scale=q.scale)
    assert_same_bytes(codes(again.data), expected.data)

    file = io.BytesIO()
    torch.save(q, file)
    file.seek(0)
    with torch.serialization.safe_globals([fp8.ScaledArray, fp8.Scheme, fp8.Format]):
        loaded = torch.load(file)
    for copy in (pickle.loads(pickle.dumps(q)), loaded):
        assert torch.equal(fp8.dequantize(copy), fp8.dequantize(q))


def test_formats_that_torch_lacks():
    with pytest.raises(TypeError, match=r"torch has no dtype for float8_e3m4.*round\(\)"):
        fp8.cast(X, "e3m4")
    assert fp8.quantize(X, fp8.Scheme("e3m4")).data.dtype == torch.uint8


def test_scalars_empty_tensors_and_lazy_negation():
    assert fp8.round(torch.tensor(0.3), "e4m3fn") == 0.3125
    assert fp8.quantize(torch.empty(3, 0)).scale.tolist() == [[1], [1], [1]]
    negated = torch.tensor([1 + 2j]).conj().imag
    assert negated.is_neg()
    assert fp8.round(negated, "e4m3fn") == -2


def test_tensors_stay_resizable():
    x = X.clone()
    assert fp8.round(x, "e4m3fn").resize_(100_000).numel() == x.resize_(100_000).numel()


def test_torchs_generator_seeds_stochastic_rounding():
    def draws():
        torch.manual_seed(1)
        return torch.stack([fp8.encode(X, "e5m2", rounding="stochastic") for _ in range(2)])

    first = draws()
    assert torch.equal(first, draws())
    assert not torch.equal(first[0], first[1])


def test_gradients():
    x = torch.tensor([0.3, 1e6], requires_grad=True)
    weights = torch.tensor([2.0, 3.3])
    (rounded,) = torch.autograd.grad(fp8.round(x, "e4m3fn", overflow="saturate") @ weights, x)
    assert torch.equal(rounded, weights)
    (ours,) = torch.autograd.grad(fp8.cast(fp8.cast(x, "e5m2"), "float32") @ weights, x)
    (theirs,) = torch.autograd.grad(x.to(torch.float8_e5m2).float() @ weights, x)
    assert torch.equal(ours, theirs)
    with pytest.raises(RuntimeError, match="dequantize has no gradient"):
        fp8.dequantize(fp8.quantize(x)).sum().backward()
    with pytest.raises(RuntimeError, match="quantize has no gradient"):
        fp8.quantize(x).scale.sum().backward()
    with torch.no_grad():
        assert not fp8.quantize(x).scale.requires_grad


def test_autograd_notices_a_write_through_out():
    weight, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * saved).sum()
    assert fp8.round(torch.zeros(3), "e5m2", out=saved) is saved
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fp8.round(X, "e5m2", out=X), "overlaps"),
        (lambda: fp8.round(X, "e5m2", out=torch.empty(130, 70).T), "contiguous"),
        (lambda: fp8.round(X, "e5m2", out=np.empty(X.shape, "f4")), "torch array"),
        (lambda: fp8.round(X.clone().requires_grad_(), "e5m2", out=X.clone()), "differentiated"),
        (lambda: fp8.round(X.to_sparse(), "e5m2"), "sparse"),
        (lambda: fp8.round(X + 1j, "e5m2"), "complex64"),
        (
            lambda: fp8.ScaledArray(fp8.cast(X, "e4m3fn"), np.ones((1, 1), "f4"), "tensor"),
            "library",
        ),
    ],
)
def test_refusals(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


def rounded(x):
    return fp8.round(x, "e4m3fn")


def with_a_tangent():
    with forward_ad.dual_level():
        rounded(forward_ad.make_dual(X, X))


def freed():
    x = X.clone()
    x.untyped_storage().resize_(0)
    rounded(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: rounded(TwoTensor(X, X)), "a TwoTensor"),
        (lambda: fp8.round(X, "e5m2", out=TwoTensor(X + 1, X + 1)), "a TwoTensor"),
        (lambda: torch.func.functionalize(rounded)(X), "torch.func"),
        (lambda: torch.vmap(lambda x: fp8.encode(x, "e4m3fn"))(X), "vmap"),
        (lambda: torch.jit.trace(rounded, X), "use torch.export"),
        (with_a_tangent, "forward-mode"),
        (freed, "freed"),
    ],
)
def test_what_relies_on_the_dispatcher_is_refused(call, cause):
    with pytest.raises(TypeError, match=cause):
        call()


@pytest.mark.parametrize("rows", [1, 7, 70])
@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp8"])
def test_a_thread_that_flushes_subnormals_gets_the_same_product(scheme, rows):
    w = fp8.quantize(torch.full((80, 64), 6 * 2.0**110), scheme).T
    x = torch.full((rows, 64), 2.0**-130)
    torch.set_flush_denormal(True)
    try:
        product = fp8.matmul(x, w)
    finally:
        torch.set_flush_denormal(False)
    assert (product == 64 * 6 * 2.0**-20).all()
