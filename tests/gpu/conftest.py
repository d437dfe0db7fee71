"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import warnings

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are imported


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
