"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import warnings

import pytest
import torch


@pytest.fixture
def device(monkeypatch):
    pytest.importorskip("triton")
    with warnings.catch_warnings():
        if not torch.cuda.is_available():
            monkeypatch.setattr("fp8kit._backends.choose.forced", "triton")
            warnings.simplefilter("ignore", RuntimeWarning)  # the interpreter computes with NumPy
        # Otherwise the kernel in integers would stand in for a faulty one, and pass.
        warnings.filterwarnings("error", "Triton .* miscompiles")
        yield "cuda" if torch.cuda.is_available() else "cpu"
