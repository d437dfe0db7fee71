"""A repeated small cast takes a shortcut, which must change nothing."""

import numpy as np
import pytest
import torch

import fp8kit as fp8
from fp8kit._ops import casts, small_casts

from support.compare import assert_same_bytes

X = np.float32([[0.3, -500.0, np.nan], [np.inf, -0.0, 1e-3]])


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    monkeypatch.setattr(small_casts, "_CASTERS", {})


@pytest.mark.parametrize("x", [X, X.T, X[0, 0, ...], X[:0], torch.from_numpy(X), torch.tensor(3)])
@pytest.mark.parametrize("options", [{}, {"overflow": "saturate", "rounding": "toward_zero"}])
def test_the_second_call_gives_the_same_quickly(x, options, monkeypatch):
    narrow = fp8.cast(x, "e4m3fn", **options)
    wide = fp8.cast(narrow, "float32")
    monkeypatch.delattr(casts, "_cast")
    for again, first in (
        (fp8.cast(x, "e4m3fn", **options), narrow),
        (fp8.cast(narrow, "float32"), wide),
    ):
        assert (type(again), again.dtype, again.shape) == (type(x), first.dtype, first.shape)
        assert_same_bytes(fp8.encode(again, "e4m3fn"), fp8.encode(first, "e4m3fn"))


def test_unusual_arrays_of_a_known_kind_keep_their_treatment():
    x = torch.tensor([[0.3, 2.0], [4.0, -1.0]])
    wanted = fp8.cast(x, "e4m3fn").float()
    assert torch.equal(fp8.cast(x.T, "e4m3fn").float(), wanted.T)
    assert torch.equal(fp8.cast(torch._neg_view(x), "e4m3fn").float(), -wanted)
    assert fp8.cast(x.clone().requires_grad_(), "e4m3fn").requires_grad
    with pytest.raises(TypeError, match="sparse"):
        fp8.cast(x.to_sparse(), "e4m3fn")
    with pytest.raises(TypeError, match="vmap"):
        torch.vmap(lambda row: fp8.cast(row, "e4m3fn"))(x)
    for _ in range(2):
        assert fp8.cast(x.numpy().astype(">f4"), "e4m3fn").tolist() == wanted.tolist()


def test_errors_and_randomness_are_kept():
    fp8.cast(X[0, :1], "e2m1fn")
    with pytest.raises(ValueError, match="holds NaN"):
        fp8.cast(X, "e2m1fn")
    x = np.full(999, 0.3, np.float32)
    assert len({fp8.cast(x, "e4m3fn", rounding="stochastic").tobytes() for _ in range(3)}) == 3
