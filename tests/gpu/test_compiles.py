"""The kernels compile for real GPUs, with none present."""

import json
import os
import re
import subprocess
import sys

import pytest

from support.needs import ROOT

PRODUCTS = ("tile by block", "transposed", "mxfp8 product")


def shared_memory(text):
    return max(map(int, re.findall(r"shared memory: (\d+)", text)))


def assembly(target):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONSAFEPATH": "1"}
    command = [sys.executable, ROOT / "tests" / "support" / "compile_kernels.py", target]
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_nvidia(target):
    ptx = assembly(target)
    for label, name in {"e4m3fn": "e4m3", "e5m2": "e5m2", "tile": "e4m3", "mxfp8": "e4m3"}.items():
        assert (f"cvt.rn.satfinite.{name}x2.f32" in ptx[label]) == (target == "sm_90")
        assert "ld.global.v4" in ptx[label]
    assert "satfinite" not in ptx["stochastic"]
    for label in PRODUCTS:
        hopper = r"wgmma\.mma_async\S+f32\.e4m3\.e4m3"
        assert re.search(hopper if target == "sm_90" else r"mma\.sync\S+f32\.f16\.f16", ptx[label])
        assert "cp.async" in ptx[label]  # the loads run ahead of the sums
        # The least that a card of each kind has.
        assert shared_memory(ptx[label]) <= (227 if target == "sm_90" else 99) << 10
    assert "div.rn.f32" in ptx["tile"]
    for label, text in ptx.items():
        assert f".target {target}" in text
        assert not re.search(r"\.ftz|div\.(full|approx)", text), label


def test_amd():
    for label, text in assembly("gfx942").items():
        assert "gfx942" in text
        assert ("v_mfma_f32" in text) == (label in PRODUCTS)
        assert shared_memory(text) <= 64 << 10
        # Mode 3 keeps subnormals.
        assert set(re.findall(r"amdhsa_float_denorm_mode_32 (\d)", text)) == {"3"}, label
