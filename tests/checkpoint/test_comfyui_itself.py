"""ComfyUI's own loader is the judge of what `quantize` and `check` say about it.

Set COMFYUI to a checkout. Its requirements must be importable, here or by COMFYUI_PYTHON.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from fp8kit import checkpoint

from support.checkpoints import dequantized
from support.needs import ROOT

pytestmark = pytest.mark.slow

APPLIED = ["flux", "sd3", "wan", "t5-xxl", "all-in-one"]
RENAMED = [f"{model}-diffusers" for model in ("flux", "sd3", "unet", "auraflow", "pixart")]
# What scales the layers that `quantize` keeps wide, or refuses.
FORCED = {
    "all-in-one": {"include": ["clip_l.*.fc1", "to_q"]},
    "clip": {"include": ["fc1", "fc2"]},
    "controlnet": {"include": "qkv"},
    **{kind: {"include": "*"} for kind in ("open-clip", "t5-base", "t5-xl", "vae")},
    "clip-vision": {"include": "q_proj"},
    **{kind: {} for kind in RENAMED},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder for each kind of model, with our files and what ComfyUI made of each."""
    checkout = os.environ.get("COMFYUI")
    if not (checkout and Path(checkout, "comfy").is_dir()):
        pytest.skip("COMFYUI does not name a checkout of ComfyUI")
    folder = tmp_path_factory.mktemp("comfyui")

    def run(verb):
        python = os.environ.get("COMFYUI_PYTHON", sys.executable)
        subprocess.run([python, ROOT / "tools/comfyui_run.py", checkout, verb, folder], check=True)

    def write(kind, name, **options):
        out = folder / kind / f"{name}.safetensors"
        checkpoint.quantize(out.with_stem("original"), out, **options)
        save_file(dequantized(out, torch.float32), out.with_stem(f"{name}-meant"))

    run("make")
    for kind in APPLIED:
        write(kind, "default")
    for kind, options in FORCED.items():
        write(kind, "forced", force=True, **options)
    for kind in {*FORCED, *APPLIED} - {"flux"}:
        (folder / kind / "original.safetensors").unlink()

    bare = torch.tensor(list(json.dumps({"format": "float8_e4m3fn"}).encode()), dtype=torch.uint8)
    flux = load_file(folder / "flux/default.safetensors")
    markers = {name: bare.clone() for name in flux if name.endswith(".comfy_quant")}
    save_file(flux | markers, folder / "flux/unscaled.safetensors")
    run("load")
    return folder


def loaded(path):
    error = path.with_suffix(".error")
    assert not error.exists(), error.read_text()
    return load_file(path.with_suffix(".loaded"))


def distance(found, wanted):
    """The relative error, which is infinite for NaN."""
    return ((found - wanted).norm() / wanted.norm()).nan_to_num(torch.inf).item()


def distances(path):
    """How far each of ComfyUI's tensors is from what the file's codes and scales stand for."""
    found, meant = loaded(path), loaded(path.with_stem(f"{path.stem}-meant"))
    return {name: distance(found[name], meant[name]) for name in meant}


@pytest.mark.parametrize("kind", APPLIED)
def test_what_we_write_is_loaded_exactly(folder, kind):
    path = folder / kind / "default.safetensors"
    report = checkpoint.check(path)
    assert report.verdicts == {"comfyui": "unverified"}
    assert ["only read" in finding.cause for finding in report.findings] == [True]
    stored, found = load_file(path), distances(path)
    scaled = [name for name in stored if f"{name}_scale" in stored]
    assert scaled
    assert {found[name] for name in scaled} == {0}
    # Under the old form's one marker, ComfyUI rounds the Linear layers that are stored wide.
    assert max(found.values()) < 0.1
    assert found.get("output", 0) < 1e-4


def test_flux_computes_nearly_what_the_original_does(folder):
    original, ours = (loaded(folder / "flux" / name)["output"] for name in ("original", "default"))
    assert 0 < distance(ours, original) < 0.1


def test_clip_and_the_vae_are_untouched_in_an_all_in_one_file(folder):
    found = distances(folder / "all-in-one/default.safetensors")
    for part in ("text_encoders.clip_l.", "vae."):
        assert {value for name, value in found.items() if name.startswith(part)} == {0}
    forced = distances(folder / "all-in-one/forced.safetensors")
    for part in ("text_encoders.clip_l.", "vae."):
        assert max(value for name, value in forced.items() if name.startswith(part)) > 100


@pytest.mark.parametrize("kind", FORCED)
def test_what_we_refuse_is_garbage(folder, kind):
    path = folder / kind / "forced.safetensors"
    faults = {f.code for f in checkpoint.check(path).findings if f.severity == "fault"}
    assert faults == {"diffusers-names" if kind in RENAMED else "scale-ignored"}
    found = distances(path)
    assert max(found.values()) > 100
    assert found.get("output", 1) > 0.1


def test_a_marker_without_an_input_scale_has_activations_cast(folder):
    path = folder / "flux/unscaled.safetensors"
    codes = {finding.code for finding in checkpoint.check(path).findings}
    assert codes == {"unverified", "unscaled-activations"}
    assert distance(loaded(path)["output"], loaded(path.with_stem("default"))["output"]) > 0.01
