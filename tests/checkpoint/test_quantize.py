"""The bytes, names and options of `quantize`."""

import json
import math

import pytest
import torch

from fp8kit import checkpoint
from fp8kit.checkpoint._files import tiles

from support import checkpoints
from support.checkpoints import TOY, config_of, files_in, tensors_in, write_llama, write_model
from support.commands import command

SCHEMES = ["tensor", "channel", "block", "mxfp8"]
LAYER = "model.layers.0"


def block_maxima(weight, scheme):
    magnitudes = weight.float().abs()
    block = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": (128, 128)}
    size = tuple(block.get(scheme, (1, 32)))
    return torch.nn.functional.max_pool2d(magnitudes[None], size, ceil_mode=True)[0]


@pytest.mark.parametrize(
    ("shape", "tile"),
    [
        *(((300, 416), tile) for tile in (None, (256, 256), (4000, 20_000))),
        *((shape, None) for shape in ((32, 64), (128, 128), (1, 416), (300, 32), (1, 32))),
    ],
    ids=str,
)
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_bytes_equal_torchs_however_tiled(tmp_path, monkeypatch, scheme, dtype, shape, tile):
    if tile:
        monkeypatch.setattr(tiles, "USUAL", tile[0])
        monkeypatch.setattr(tiles, "LARGEST", max(tile[1], 128 * 128 * (scheme == "block")))
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(shape, generator=generator) * torch.logspace(-2, 1, shape[0])[:, None]
    weight = weight.to(dtype)
    source, out = write_model(tmp_path / "source", {"fc.weight": weight}, TOY), tmp_path / "out"
    summary = checkpoint.quantize(source, out, scheme=scheme, weights_only=True)

    stored = tensors_in(out)
    scale, ideal = stored["fc.weight_scale"], block_maxima(weight, scheme) / 448
    if scheme == "mxfp8":
        assert torch.equal(scale, (ideal.double().log2().ceil() + 127).to(torch.uint8))
    else:
        assert (scale.dtype, scale.shape) == (dtype, (1,) if scheme == "tensor" else ideal.shape)
        assert (scale.float() >= ideal).all()
        assert (torch.nextafter(scale, torch.zeros_like(scale)).float() < ideal).all()
    scale = checkpoints.expanded(scale, weight.shape)
    codes = (weight.float() / scale).to(torch.float8_e4m3fn)
    assert torch.equal(stored["fc.weight"].view(torch.uint8), codes.view(torch.uint8))
    error = (codes.double() * scale - weight).norm() / weight.double().norm()
    assert math.isclose(summary.errors["fc.weight"], error, rel_tol=1e-4)


@pytest.mark.parametrize("factor", [0.0, 1e-30, 1e37])
def test_the_error_of_extreme_weights(tmp_path, factor):
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)) * factor
    source = write_model(tmp_path / "source", {"fc.weight": weight}, TOY)
    (error,) = checkpoint.quantize(source, tmp_path / "out").errors.values()
    assert 0.02 < error < 0.03 if factor else error == 0
    assert checkpoint.check(tmp_path / "out").ok


def test_fused_layers_share_a_scale_across_shards(tmp_path):
    source, out = write_llama(tmp_path / "source", shards=3), tmp_path / "out"
    checkpoint.quantize(source, out, scheme="tensor", dialect="fp8")
    before, after = tensors_in(source), tensors_in(out)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    places = index["weight_map"]
    for group in ([f"self_attn.{x}_proj" for x in "qkv"], ["mlp.gate_proj", "mlp.up_proj"]):
        names = [f"{LAYER}.{member}.weight" for member in group]
        assert len({places[name] for name in names}) == len(names)
        amax = max(before[name].float().abs().max() for name in names)
        assert all(after[f"{name}_scale_inv"] == amax / 448 for name in names)
    assert places.keys() == after.keys()
    assert all(places[name] == places[name.removesuffix("_scale_inv")] for name in places)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in after.values())


def test_a_skip_takes_its_fused_group_along(tmp_path):
    source, out = write_llama(tmp_path / "source"), tmp_path / "out"
    summary = checkpoint.quantize(source, out, skip=["layers.0.*.k_proj", "re:.*1.mlp.down"])
    assert summary.skipped == {
        "lm_head.weight": "output head",
        "model.embed_tokens.weight": "embedding",
        f"{LAYER}.self_attn.k_proj.weight": "--skip layers.0.*.k_proj",
        f"{LAYER}.self_attn.q_proj.weight": "fused with a skipped layer",
        f"{LAYER}.self_attn.v_proj.weight": "fused with a skipped layer",
        "model.layers.1.mlp.down_proj.weight": "--skip re:.*1.mlp.down",
    }
    before, after = tensors_in(source), tensors_in(out)
    assert all(torch.equal(after[name], before[name]) for name in before.keys() - summary.changed)
    listed = {f"{module}.weight" for module in config_of(out)["quantization_config"]["ignore"]}
    linears = summary.skipped.keys() - {"model.embed_tokens.weight"}
    assert listed == linears | {name.removeprefix("model.") for name in linears}  # `AutoModel`'s


def test_a_dry_run_tells_the_truth_and_writes_nothing(tmp_path):
    source, out = write_llama(tmp_path / "source", shards=2), tmp_path / "out"
    done = command("quantize", source, out, "--dry-run", "--skip", "o_proj", "--scheme", "block")
    assert "Would write" in done.stdout
    assert "model.layers.*.self_attn.o_proj.weight x2 (--skip o_proj)" in done.stdout
    planned = checkpoint.quantize(source, out, dry_run=True)
    assert not out.exists()
    checkpoint.quantize(source, out)
    assert planned.output_bytes == sum(path.stat().st_size for path in out.glob("*.safetensors"))


@pytest.mark.parametrize("weights_only", [False, True])
def test_comfyui_is_one_file_with_markers(tmp_path, weights_only):
    source, out = write_llama(tmp_path / "source", shards=2), tmp_path / "fp8.safetensors"
    summary = checkpoint.quantize(source, out, weights_only=weights_only)
    assert {path.name for path in tmp_path.iterdir()} == {"source", out.name}
    before, after = tensors_in(source), tensors_in(out)
    options = {"full_precision_matrix_mult": True}
    assert len(summary.changed) == 14
    for name in summary.changed:
        marker = after[name.replace(".weight", ".comfy_quant")].numpy().tobytes()
        assert json.loads(marker) == {"format": "float8_e4m3fn", **options}
        assert after[f"{name}_scale"].shape == ()
        assert after[f"{name}_scale"] == before[name].float().abs().max() / 448
    assert {f.code for f in checkpoint.check(out, loader="comfyui").findings} == {"unverified"}


def test_a_hub_cache_saved_on_windows_under_an_odd_path(tmp_path):
    blobs = write_llama(tmp_path / "blobs", shards=2)
    config = config_of(blobs) | {"_name_or_path": "C:\\modèles"}
    text = json.dumps(config, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (blobs / "config.json").write_bytes(text.encode("utf-8-sig"))
    (blobs / "tokenizer.model").write_bytes(b"\x00pieces")
    (blobs / "pytorch_model.bin").write_bytes(b"the same weights again")
    source, out = tmp_path / "mon modèle [v2]", tmp_path / "sortie été [8]" / "fp8"
    (source / "additional_chat_templates").mkdir(parents=True)
    (source / "additional_chat_templates" / "tools.jinja").write_text("{{ tools }}")
    for path in blobs.iterdir():
        (source / path.name).symlink_to(f"../blobs/{path.name}")
    assert command("quantize", source, out).returncode == 0
    written = files_in(out)
    assert written["tokenizer.model"] == b"\x00pieces"
    assert written["additional_chat_templates/tools.jinja"] == b"{{ tools }}"
    assert "pytorch_model.bin" not in written
    assert not any(path.is_symlink() for path in out.iterdir())
    del config["_name_or_path"]
    assert config.items() < config_of(out).items()
    assert "_name_or_path" not in config_of(out)
    assert checkpoint.check(out).findings == ()
