"""The kernels compile for real GPUs, with none present."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
from packaging.version import Version

from support import byte_trace
from support.needs import ROOT

NARROW = ("tile by block", "transposed", "mxfp8 product")
WIDE = ("one token", "e5m2 weights", "float32 tokens")
WIDE += ("nvfp4 token", "nvfp4 backward", "tile backward", "long prompt")


def shared_memory(text):
    return max(map(int, re.findall(r"shared memory: (\d+)", text)))


@functools.cache
def assembly(target, *labels, triton=""):
    """`triton` is the folder of another version than the installed one."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONSAFEPATH": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [triton, os.getenv("PYTHONPATH")]))
    command = [sys.executable, ROOT / "tests" / "support" / "compile_kernels.py", target, *labels]
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.heavy
@pytest.mark.parametrize("target", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"])
def test_nvidia(target):
    ptx = assembly(target)
    for label, name in {"e4m3fn": "e4m3", "e5m2": "e5m2", "tile": "e4m3", "mxfp8": "e4m3"}.items():
        assert (f"cvt.rn.satfinite.{name}x2.f32" in ptx[label]) == (target == "sm_90")
        assert "ld.global.v4" in ptx[label]
    assert "satfinite" not in ptx["stochastic"]
    for label in NARROW:
        hopper = r"wgmma\.mma_async\S+f32\.e4m3\.e4m3"
        assert re.search(hopper if target == "sm_90" else r"mma\.sync\S+f32\.f16\.f16", ptx[label])
    for label in WIDE:
        assert re.search(r"mma\S+f32\.bf16\.bf16", ptx[label])
    for label in NARROW + WIDE:
        assert "cp.async" in ptx[label]  # the loads run ahead of the sums
        # The least that a card of each kind has.
        assert shared_memory(ptx[label]) <= (227 if target == "sm_90" else 99) << 10
    assert "div.rn.f32" in ptx["tile"]
    for label, text in ptx.items():
        assert f".target {target}" in text
        assert not re.search(r"\.ftz|div\.(full|approx)", text), label
    if target == "sm_90":
        assert "cvt.rn.f16x2.e5m2x2" in ptx["e5m2 weights"]  # which keeps Inf and NaN
        if Version(version("triton")) >= Version("3.9"):  # 3.6 takes a few instructions more
            assert_lean(ptx)


def assert_lean(kernels):
    """Each thread of `quantize_both` takes its share of 128 by 128 elements, with no loop."""
    # The most instructions for an element. Most of them go to each division, of which two differ.
    once = dict.fromkeys(("both current", "both delayed", "both block", "columns alone"), 20)
    twice = dict.fromkeys(("both rowwise", "both blockwise", "both mxfp8"), 2 * 14)
    for label, most in (once | twice).items():
        names = re.findall(r"/\*[0-9a-f]{4}\*/\s+(?:@!?U?P\d+ )?([A-Z]+)", kernels[label])
        elements = 128 * 128 // (32 * int(re.findall(r"warps: (\d+)", kernels[label])[-1]))
        assert elements < len(names) - names.count("NOP") <= most * elements, label


# The calls that convert in hardware: how many codes a thread makes, and how often it stores each.
CONVERSIONS = {
    **dict.fromkeys(("both current", "both delayed", "first delayed"), (64, 2)),
    **dict.fromkeys(("both gradients", "both block"), (64, 2)),
    **dict.fromkeys(("both rowwise", "both blockwise", "both mxfp8"), (128, 1)),
    **dict.fromkeys(("columns alone", "current columns"), (64, 1)),
    **dict.fromkeys(("e4m3fn", "e5m2", "tensor", "channel", "tile", "mxfp8", "given"), (16, 1)),
    "columns": (16, 1),
    "block": (32, 1),
}
TRITONS = ["3.6.0", "3.7.0", "3.7.1", "3.8.0", "3.9.0"]  # each brings a ptxas of its own


@pytest.mark.heavy
@pytest.mark.parametrize(
    "other", [None, *(pytest.param(v, marks=pytest.mark.slow) for v in TRITONS)]
)
def test_hopper_stores_each_code_and_nothing_else(other, tmp_path):
    """ptxas 12 has put other registers' bytes among transposed codes. Nor may a kernel spill."""
    if other:
        install = ["install", "-q", "--no-deps", "--no-compile", "--target", tmp_path]
        subprocess.run([sys.executable, "-m", "pip", *install, f"triton=={other}"], check=True)
    wanted = CONVERSIONS | {f"from float32: {k}": v for k, v in CONVERSIONS.items() if other}
    kernels = assembly("sm_90", *wanted, triton=str(tmp_path) if other else "")
    shutil.rmtree(tmp_path)
    for label, (made, times) in wanted.items():
        stores, foreign = byte_trace.trace(kernels[label])
        assert (foreign, list(stores.values())) == (0, [times] * made), label
        assert re.findall(r"STACK:(\d+)", kernels[label]) == ["0"], label
        assert f"Triton {other or version('triton')}" in kernels[label]


@pytest.mark.heavy
@pytest.mark.parametrize("target", [pytest.param("sm_89", marks=pytest.mark.slow), "sm_100"])
def test_ada_and_blackwell_multiply_fp8_itself(target):
    ptx = assembly(target, "tile by block", "one token", "both mxfp8")
    assert re.search(r"mma\.sync\S+e4m3\.e4m3|tcgen05\.mma\S+f8f6f4", ptx["tile by block"])
    assert "e4m3x2" in ptx["one token"]
    assert ("cvt.rn.satfinite" in ptx["both mxfp8"]) == (target == "sm_100")
    assert shared_memory(ptx["tile by block"] + ptx["one token"]) <= 99 << 10


@pytest.mark.slow
def test_amd():
    for label, text in assembly("gfx942").items():
        assert "gfx942" in text
        assert ("v_mfma_f32" in text) == (label in NARROW + WIDE)
        assert shared_memory(text) <= 64 << 10
        # Mode 3 keeps subnormals.
        assert set(re.findall(r"amdhsa_float_denorm_mode_32 (\d)", text)) == {"3"}, label
