"""What is written for ComfyUI, and what `check` says of it. test_comfyui_itself.py runs ComfyUI."""

import json

import pytest
import torch
from safetensors.torch import save_file

from fp8kit import checkpoint
from fp8kit.torch import load

from support.checkpoints import config_of, dequantized, tensors_in, write_llama
from support.commands import command

FLUX = ["double_blocks.0.img_attn.qkv", "img_in", "txt_in", "time_in.in_layer"]
CLIP = ["text_model.encoder.layers.0.mlp.fc1", "text_projection"]
OPEN_CLIP = ["transformer.resblocks.0.ln_1", "transformer.resblocks.0.mlp.c_fc"]
DIFFUSERS = ["x_embedder", "transformer_blocks.0.attn.add_q_proj"]
T5 = ["encoder.block.0.layer.0.SelfAttention.k", "encoder.block.23.layer.1.DenseReluDense.wi_1"]
E4M3 = {"format": "float8_e4m3fn"}
# The best outcome of a file with a marker for each layer, since no ComfyUI was run on those.
NO_FAULT = "unverified", {"unverified"}


def weights(modules, prefix="", rows=8):
    generator = torch.Generator().manual_seed(0)
    return {f"{prefix}{m}.weight": torch.randn(rows, 4, generator=generator) for m in modules}


def marker(content):
    return torch.tensor(list(json.dumps(content).encode()), dtype=torch.uint8)


def scaled(tensors, content=E4M3):
    """The weights as another tool would store them."""
    stored = {}
    for name, weight in tensors.items():
        stored[name] = weight.to(torch.float8_e4m3fn)
        stored[f"{name}_scale"] = torch.tensor(0.5)
        stored[name.replace(".weight", ".comfy_quant")] = marker(content)
    return stored


def outcome(path):
    report = checkpoint.check(path, loader="comfyui")
    return report.verdicts["comfyui"], {finding.code for finding in report.findings}


@pytest.fixture
def file(tmp_path):
    def write(tensors):
        save_file(tensors, tmp_path / "in.safetensors")
        return tmp_path / "in.safetensors"

    return write


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_flux_is_written_with_one_warning_and_its_activations_stay_wide(file, out, prefix):
    summary = checkpoint.quantize(file(weights(FLUX, prefix)), out)
    (warning,) = summary.warnings
    assert (len(summary.changed), "only read" in warning.cause) == (len(FLUX), True)
    for module in FLUX:
        stored = tensors_in(out)[f"{prefix}{module}.comfy_quant"].numpy().tobytes()
        assert json.loads(stored) == E4M3 | {"full_precision_matrix_mult": True}
    assert outcome(out) == NO_FAULT


@pytest.mark.parametrize("modules", [CLIP, OPEN_CLIP, T5], ids=["CLIP", "OpenCLIP", "T5-base"])
def test_an_encoder_whose_scales_are_ignored_is_not_quantized(file, out, modules):
    source = file(weights(modules))
    with pytest.raises(checkpoint.CheckpointError, match=r"nothing to quantize.*ComfyUI ignores"):
        checkpoint.quantize(source, out)
    with pytest.raises(checkpoint.CheckpointError, match="returns garbage"):
        checkpoint.quantize(source, out, include=modules[1])
    assert not out.exists()
    checkpoint.quantize(source, out, include=modules[1], force=True)
    assert outcome(out) == ("fails", {"scale-ignored"})


@pytest.mark.parametrize(
    ("modules", "prefix"),
    [
        (CLIP, "text_encoders.clip_l.transformer."),
        (CLIP, "cond_stage_model.transformer."),
        (OPEN_CLIP, "conditioner.embedders.1.model."),
        (["decoder.conv_in", "decoder.mid_block.attentions.0.to_q"], "vae."),
    ],
)
def test_an_all_in_one_file_keeps_clip_and_the_vae_wide(file, out, modules, prefix):
    kept = weights(modules, prefix)
    rest = weights(FLUX, "model.diffusion_model.")
    rest |= weights(T5, "text_encoders.t5xxl.transformer.", rows=10240)
    summary = checkpoint.quantize(file(kept | rest), out)
    assert (set(summary.changed), set(summary.skipped)) == (set(rest), set(kept))
    assert all(torch.equal(tensors_in(out)[name], weight) for name, weight in kept.items())
    assert outcome(out) == NO_FAULT

    report = checkpoint.check(file(scaled(kept | rest)))
    assert {f.tensor for f in report.findings if f.severity == "fault"} == set(kept)


def test_a_large_clip_is_not_advised_to_be_included(file, out):
    tensors = weights(FLUX, "model.diffusion_model.") | weights(CLIP, "cond_stage_model.")
    doubt, warning = checkpoint.quantize(file(tensors), out).warnings
    assert (doubt.code, warning.code, "CLIP" in warning.cause) == (
        "unverified",
        "mostly-wide",
        True,
    )
    assert "include" not in warning.remedy


def test_diffusers_names_are_refused_with_the_way_out(file, out):
    source = file(weights(DIFFUSERS))
    with pytest.raises(checkpoint.CheckpointError, match=r"diffusers' names.*single-file.*ModelS"):
        checkpoint.quantize(source, out)
    assert not out.exists()
    checkpoint.quantize(source, out, force=True)
    assert outcome(out) == ("fails", {"diffusers-names"})
    with pytest.raises(checkpoint.CheckpointError, match="diffusers' names"):
        checkpoint.convert(out, out.with_stem("again"), dialect="comfyui")


@pytest.mark.parametrize("modules", [FLUX, CLIP, DIFFUSERS])
def test_fp8_without_scales_has_none_to_lose(file, modules):
    tensors = {name: w.to(torch.float8_e4m3fn) for name, w in weights(modules).items()}
    assert outcome(file(tensors)) == ("loads", set())


def test_activations_at_scale_one_are_found_and_put_right(file, out):
    source = file(scaled(weights(FLUX)))
    assert outcome(source) == ("unverified", {"unverified", "unscaled-activations"})
    checkpoint.convert(source, out, dialect="comfyui")
    assert outcome(out) == NO_FAULT
    assert all(torch.equal(dequantized(out)[n], w) for n, w in dequantized(source).items())


def test_activations_at_scale_one_are_run_so_and_convert_to_dynamic(tmp_path):
    folder, up = write_llama(tmp_path / "llama", layers=1), "model.layers.0.mlp.up_proj"
    tensors = tensors_in(folder)
    tensors |= scaled({f"{up}.weight": tensors[f"{up}.weight"]})
    save_file(tensors, folder / "model.safetensors")
    x = torch.linspace(-900, 900, 256)[None]
    rounded = x.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    layer = load(folder, dtype=torch.float32, activations=True).get_submodule(up)
    torch.testing.assert_close(layer(x), rounded @ (tensors[f"{up}.weight"].float() / 2).T)

    summary = checkpoint.convert(folder, tmp_path / "out", dialect="compressed-tensors", force=True)
    assert "activations-changed" in {warning.code for warning in summary.warnings}
    (group,) = config_of(tmp_path / "out")["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["dynamic"]


def test_an_input_scale_is_kept(file, out):
    inputs = {f"{module}.input_scale": torch.tensor(0.25) for module in FLUX}
    checkpoint.convert(file(scaled(weights(FLUX)) | inputs), out, dialect="comfyui")
    assert outcome(out) == NO_FAULT
    assert torch.equal(tensors_in(out)["img_in.comfy_quant"], marker(E4M3))
    assert tensors_in(out)["img_in.input_scale"] == 0.25


def test_a_text_encoder_never_has_its_activations_cast(file):
    assert outcome(file(scaled(weights(T5, rows=10240)))) == NO_FAULT


@pytest.mark.parametrize(
    ("size", "input_scale", "cast"), [(0, None, True), (0, 1, True), (0, 3, False), (2, 1, False)]
)
def test_activations_in_the_old_form(file, size, input_scale, cast):
    tensors = {name: w.to(torch.float8_e4m3fn) for name, w in weights(FLUX).items()}
    tensors |= {f"{module}.scale_weight": torch.tensor(0.5) for module in FLUX}
    if input_scale:
        tensors |= {f"{module}.scale_input": torch.tensor(float(input_scale)) for module in FLUX}
    path = file(tensors | {"scaled_fp8": torch.zeros(size)})
    assert outcome(path) == ("loads", {"unscaled-activations"} if cast else set())


@pytest.mark.parametrize("tensors", [weights(["fc"]), weights(FLUX, "mine.")])
def test_a_model_that_comfyui_may_not_recognise_is_unverified(file, out, tensors):
    source = file(tensors)
    warnings = checkpoint.quantize(source, out).warnings
    assert {warning.code for warning in warnings} == {"unverified"}
    assert "not known to recognise" in warnings[0].cause
    assert outcome(out) == outcome(source) == ("unverified", {"unverified"})


@pytest.mark.parametrize("name", ["int4", "mxfp6"])
def test_another_format_is_unverified(file, name):
    path = file(scaled(weights(FLUX), {"format": name}))
    assert checkpoint.check(path).verdicts == {"comfyui": "unverified"}
    done = command("check", path)
    assert (done.returncode, name in done.stdout) == (0, True)
    with pytest.raises(checkpoint.CheckpointError, match=name):
        checkpoint.open(path)


@pytest.mark.parametrize("content", [{}, {"format": 8}, []])
def test_a_marker_without_a_format_is_damage(file, content):
    tensors = scaled(weights(FLUX), {"format": "nvfp4"}) | {"txt_in.comfy_quant": marker(content)}
    assert outcome(file(tensors)) == ("fails", {"unreadable"})


def test_a_lone_file_into_a_folder_is_told_to_name_a_file(file, tmp_path):
    source = file({"fc.weight": torch.ones(16, 16)})
    with pytest.raises(checkpoint.CheckpointError, match=r"write a \.safetensors file for ComfyUI"):
        checkpoint.quantize(source, tmp_path / "folder")
    assert checkpoint.quantize(source, tmp_path / "B.SAFETENSORS").out.is_file()
