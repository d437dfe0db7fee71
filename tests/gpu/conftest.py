"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import warnings

import pytest
import torch


def _patch_once_in_a_launch(monkeypatch):
    """The interpreter swaps in its language anew at each call, which takes half of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture
def device(monkeypatch):
    pytest.importorskip("triton")
    with warnings.catch_warnings():
        if not torch.cuda.is_available():
            monkeypatch.setattr("fp8kit._backends.choose.forced", "triton")
            _patch_once_in_a_launch(monkeypatch)
            warnings.simplefilter("ignore", RuntimeWarning)  # the interpreter computes with NumPy
        # Otherwise the kernel in integers would stand in for a faulty one, and pass.
        warnings.filterwarnings("error", "Triton .* miscompiles")
        yield "cuda" if torch.cuda.is_available() else "cpu"
