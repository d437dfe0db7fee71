"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import warnings

import pytest
import torch


@pytest.fixture
def device(monkeypatch):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        yield "cuda"
        return
    monkeypatch.setattr("fp8kit._backends.choose.forced", "triton")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # the interpreter computes with NumPy
        yield "cpu"
