"""llama.cpp's own converter and runtime are the judges of what `check` says about it.

Set LLAMA_CPP to its source, and LLAMA_CPP_BIN to the folder of its programs.
"""

import os
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from numpy.linalg import norm

from fp8kit import checkpoint

from support import llama_cpp
from support import llama_cpp_cases as cases

pytestmark = pytest.mark.slow

# What the converter says as it refuses a checkpoint, for each of our codes.
REFUSALS = {
    "ragged-block": "cannot reshape",
    "unsupported-dialect": "is not yet supported|requires a block layout",
    "unsupported-scheme": "multiple config groups",
    "unsupported-form": "Can not map tensor .*k_scale",
}


@pytest.fixture(scope="module")
def checkout():
    found = Path(os.environ.get("LLAMA_CPP", ""))
    if not (found / "convert_hf_to_gguf.py").is_file():
        pytest.skip("LLAMA_CPP does not name the source of llama.cpp")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(found)
        patch.syspath_prepend(found / "gguf-py")
        yield found


@pytest.fixture(scope="module")
def program():
    found = shutil.which("llama-debug", path=os.environ.get("LLAMA_CPP_BIN"))
    return found or pytest.skip("LLAMA_CPP_BIN does not name a folder that has llama-debug")


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    pytest.importorskip("sentencepiece")
    return llama_cpp.write_tokenizers(tmp_path_factory.mktemp("text"), cases.SIZES["vocab_size"])


def assert_same_weights(file, wide_file):
    """The converter renames and reorders tensors, so ours go through it too, in float32."""
    theirs, ours = llama_cpp.weights_in(file), llama_cpp.weights_in(wide_file)
    assert theirs.keys() == ours.keys()
    for name, (values, kind) in theirs.items():
        # NVFP4's two scales may be multiplied in either order, and FP8 is rounded to bfloat16.
        tolerance = {"F32": 0, "NVFP4": 2**-22, "BF16": 2**-8}[kind]
        np.testing.assert_allclose(values, ours[name][0], rtol=tolerance, err_msg=name)
    return [kind for _, kind in theirs.values()]


def departure(program, file, wide, original):
    """How far llama.cpp's logits are from ours, over how far ours are from the original's.

    It is not zero, because llama.cpp rounds each layer's input to 8 or 16 bits.
    """
    tokens, theirs = llama_cpp.run(program, file)
    ours = llama_cpp.logits_of(wide, tokens)
    return norm(theirs - ours) / norm(llama_cpp.logits_of(original, tokens) - ours)


@pytest.mark.parametrize("case", cases.FORMS + cases.ARCHITECTURES, ids=str)
def test_each_verdict(checkout, program, tokenizers, tmp_path, case):
    original = cases.write_original(tmp_path / "original", **case.model)
    shutil.copytree(tokenizers, original, dirs_exist_ok=True)
    out = cases.write_quantized(original, tmp_path / "out", **case.form)
    cases.assert_verdict(case, out)
    if case.outcome in REFUSALS:
        with pytest.raises((ValueError, NotImplementedError), match=REFUSALS[case.outcome]):
            llama_cpp.convert(checkout, out)
        return

    options = ("--outtype", "bf16") if case.outcome == "one scale" else ()
    file = llama_cpp.convert(checkout, out, *options)
    wide = checkpoint.dequantize(out, tmp_path / "wide", dtype="float32", force=True).out
    wide_file = llama_cpp.convert(checkout, wide, "--outtype", "f32")
    assert ("NVFP4" in assert_same_weights(file, wide_file)) == ("scheme" not in case.form)
    if case.outcome in ("loads", "one scale"):
        assert departure(program, file, wide, original) < 0.25
    else:  # the result is garbage or NaN, although the same weights run when they are wide
        assert not departure(program, file, wide, original) < 2
        assert departure(program, wide_file, wide, original) < 0.25


def test_a_published_model(checkout, program, tmp_path):
    """Its width of 576 is a multiple of GGUF's 64, and not of 128."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    summary = checkpoint.quantize(name, tmp_path / "out", scheme="nvfp4")
    assert checkpoint.check(summary.out, loader="llama.cpp").verdicts == {"llama.cpp": "loads"}
    file = llama_cpp.convert(checkout, summary.out)
    wide = checkpoint.dequantize(summary.out, tmp_path / "wide", dtype="float32").out
    kinds = assert_same_weights(file, llama_cpp.convert(checkout, wide, "--outtype", "f32"))
    assert kinds.count("NVFP4") == len(summary.changed) == 210
    assert departure(program, file, wide, name) < 0.25
