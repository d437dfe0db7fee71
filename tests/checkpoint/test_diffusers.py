"""The torchao and bfl dialects, and what `check` says of diffusers, against diffusers itself."""

import json
import shutil
import subprocess
import sys

import diffusers
import numpy as np
import pytest
import torch
from diffusers.quantizers.bfl import utils as bfl
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, PerRow, PerTensor

import fp8kit
import fp8kit.torch
from fp8kit import checkpoint
from fp8kit.checkpoint._checks.loaders.diffusers import LOADER
from fp8kit.checkpoint._model.diffusers import table

from diffusers_survey import inputs, tiny, trial
from support.checkpoints import config_of, edit_config, tensors_in, write_llama

Flux = diffusers.FluxTransformer2DModel
FILE = "diffusion_pytorch_model.safetensors"
LAYER = "transformer_blocks.0.attn.to_q"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tiny.model_of(Flux).bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("flux"))
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def metadata_in(folder):
    with safe_open(folder / FILE, "pt") as file:
        return file.metadata()


def outcome(path, **options):
    report = checkpoint.check(path, **options)
    return report.verdicts["diffusers"], {finding.code for finding in report.findings}


def by_diffusers(source, out, config, kind=Flux):
    settings = diffusers.TorchAoConfig(config)
    kind.from_pretrained(source, quantization_config=settings).save_pretrained(out)
    return out


def values(weight):
    return torch.from_numpy(np.asarray(fp8kit.dequantize(weight, dtype="float32")))


@pytest.mark.parametrize("scheme", [None, "tensor", {"attn": "tensor", "*": "channel"}])
def test_a_model_loads_with_no_argument_and_stays_in_fp8(source, out, scheme):
    summary = checkpoint.quantize(source, out, scheme=scheme)
    assert (summary.dialect, summary.warnings) == ("torchao", ())
    assert summary.skipped["proj_out.weight"] == "outside the blocks"
    assert outcome(out) == ("loads", set())
    trial.require_right(Flux, source, out)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_file_for_another_type_fails_until_it_is_converted(source, tmp_path, out, dtype):
    settings = diffusers.TorchAoConfig(Float8WeightOnlyConfig())
    model = Flux.from_pretrained(source, quantization_config=settings, dtype=dtype)
    model.save_pretrained(out)
    assert outcome(out) == ("fails", {"dtype-clash"})
    with pytest.raises(RuntimeError, match="same dtype"):
        inputs.outputs_of(Flux.from_pretrained(out))
    converted = checkpoint.convert(out, tmp_path / "converted", dialect="torchao").out
    trial.require_right(Flux, source, converted)


def test_writing_needs_no_torch(source, out):
    script = (
        "import sys; sys.modules.update(torch=None, diffusers=None, torchao=None)\n"
        "from fp8kit import checkpoint as c\n"
        "print(c.check(c.quantize(*sys.argv[1:]).out).verdicts)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, source, out], text=True)
    assert printed == "{'diffusers': 'loads'}\n"


@pytest.mark.parametrize("options", [{"max_shard_size": "60KB"}, {}])
def test_shards_and_variants_get_the_names_that_load(source, tmp_path, out, options):
    Flux.from_pretrained(source).save_pretrained(tmp_path / "in", variant="fp16", **options)
    checkpoint.quantize(tmp_path / "in", out)
    assert (len(list(out.glob("*.safetensors"))) > 1) == bool(options)
    assert not list(out.glob("*fp16*"))  # diffusers would not download those
    assert outcome(out) == ("loads", set())
    trial.require_right(Flux, source, out)


@pytest.mark.parametrize(("scheme", "granularity"), [("channel", PerRow), ("tensor", PerTensor)])
def test_what_diffusers_writes_is_read_and_is_what_we_write(
    source, tmp_path, out, scheme, granularity
):
    config = Float8WeightOnlyConfig(granularity=granularity())
    theirs = by_diffusers(source, tmp_path / "theirs", config)
    assert outcome(theirs) == ("loads", set())
    weight = Flux.from_pretrained(theirs).get_submodule(LAYER).weight.dequantize(torch.float32)
    assert torch.equal(values(checkpoint.open(theirs)[f"{LAYER}.weight"]), weight)

    checkpoint.quantize(source, out, scheme=scheme, include="*")
    assert config_of(out)["quantization_config"] == config_of(theirs)["quantization_config"]
    ours, wanted = metadata_in(out), metadata_in(theirs)
    names = [sorted(json.loads(each.pop("tensor_names"))) for each in (ours, wanted)]
    assert (ours, names[0]) == (wanted, names[1])

    plain = checkpoint.dequantize(theirs, tmp_path / "plain", dtype="float32").out
    assert metadata_in(plain) == {"format": "pt"}
    assert torch.equal(Flux.from_pretrained(plain).get_submodule(LAYER).weight, weight)


def test_integer_weights_are_not_read_and_not_called_damaged(source, out):
    by_diffusers(source, out, Int8WeightOnlyConfig())
    assert outcome(out) == ("unverified", {"unverified"})
    with pytest.raises(checkpoint.CheckpointError, match="is a Int8Tensor"):
        checkpoint.open(out)


def test_another_dialect_is_refused_and_can_be_converted(source, tmp_path, out):
    with pytest.raises(checkpoint.CheckpointError, match=r"Instead, use .*dialect='torchao'"):
        checkpoint.quantize(source, out, dialect="compressed-tensors")
    checkpoint.quantize(source, out, dialect="compressed-tensors", force=True)
    assert outcome(out, loader="diffusers") == ("fails", {"unsupported-dialect"})
    with pytest.raises(ValueError, match="quantiz"):
        Flux.from_pretrained(out)
    converted = checkpoint.convert(out, tmp_path / "converted", dialect="torchao").out
    trial.require_right(Flux, source, converted)


def test_a_model_of_transformers_is_refused(tmp_path, out):
    with pytest.raises(checkpoint.CheckpointError, match="only for a model of diffusers"):
        checkpoint.quantize(write_llama(tmp_path / "in", layers=1), out, dialect="torchao")


def test_the_table_says_what_stays_wide(tmp_path):
    wanted = {
        "WanTransformer3DModel": ("condition_embedder.time_proj", "outside the blocks"),
        "Kandinsky5Transformer3DModel": (
            "visual_transformer_blocks.0.visual_modulation.out_layer",
            "diffusers keeps it in float32",
        ),
        "DiTTransformer2DModel": (
            "transformer_blocks.0.norm1.emb.class_embedder.embedding_table",
            "embedding",
        ),
    }
    for name, (module, reason) in wanted.items():
        tiny.model_of(getattr(diffusers, name)).save_pretrained(tmp_path / name)
        summary = checkpoint.quantize(tmp_path / name, tmp_path / "out", dry_run=True)
        assert summary.skipped[f"{module}.weight"] == reason
    with pytest.raises(checkpoint.CheckpointError, match="scales only Linear layers"):
        checkpoint.quantize(tmp_path / name, tmp_path / "out", include="embedding_table")


@pytest.mark.parametrize(
    ("name", "layer"),
    [("WanTransformer3DModel", "time_embedder.linear_2"), ("HunyuanDiT2DModel", "pooler.c_proj")],
)
def test_include_passes_over_layers_that_must_stay_wide(tmp_path, out, name, layer):
    kind = getattr(diffusers, name)
    trial.run(kind, tmp_path, include="*")
    with pytest.raises(checkpoint.CheckpointError, match="with this layer quantized"):
        checkpoint.quantize(tmp_path / "source", out, include=layer, overwrite=True)
    checkpoint.quantize(tmp_path / "source", out, include=layer, overwrite=True, force=True)
    assert outcome(out) == ("fails", {"needed-wide"})
    with pytest.raises(RuntimeError):
        inputs.outputs_of(kind.from_pretrained(out))


def test_other_kinds_of_block_are_quantized(tmp_path, out):
    kind = diffusers.UNet2DConditionModel
    trial.run(kind, tmp_path, tiny.VARIANTS[kind.__name__][0])
    assert "mid_block.attentions.0.add_k_proj._weight_qdata" in tensors_in(out)
    assert outcome(out) == ("loads", set())


@pytest.mark.parametrize(
    ("change", "plain", "rehearsed"),
    [
        ({}, None, None),
        ({"num_layers": 1}, "unverified", "unused-tensor"),
        ({"guidance_embeds": False}, None, "unused-tensor"),
        ({"num_attention_heads": 4}, None, "size-mismatch"),
        ({"dtype": "bfloat16"}, "dtype-setting", "dtype-setting"),
    ],
)
def test_a_config_that_does_not_fit_the_tensors(source, tmp_path, out, change, plain, rehearsed):
    checkpoint.quantize(source, out)
    for folder in out, shutil.copytree(source, tmp_path / "in"):
        (folder / "config.json").write_text(json.dumps(config_of(folder) | change))
    assert outcome(out)[1] == {plain} - {None}
    assert outcome(out, rehearse=True) == (("fails", {rehearsed}) if change else ("loads", set()))
    if change:
        with pytest.raises(checkpoint.CheckpointError, match="would not load"):
            checkpoint.quantize(tmp_path / "in", tmp_path / "again", rehearse=True)


def test_errors_speak_of_diffusers(source, out):
    with pytest.raises(checkpoint.CheckpointError, match="torchao dialect has no block scheme"):
        checkpoint.quantize(source, out, scheme="block")
    with pytest.raises(checkpoint.CheckpointError, match="is a model of diffusers"):
        fp8kit.torch.load(checkpoint.quantize(source, out).out)


def test_a_folder_with_bfls_tensors_fails(source, out):
    tensors = tensors_in(shutil.copytree(source, out))
    weight = tensors[f"{LAYER}.weight"]
    tensors[f"{LAYER}.weight"], tensors[f"{LAYER}.weight_scale"] = bfl.quantize_fp8r(weight)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, out / FILE)
    assert outcome(out) == ("fails", {"unsupported-dialect"})
    assert Flux.from_pretrained(out).get_submodule(LAYER).weight.float().norm() > 9 * weight.norm()


def test_early_names_of_attention_are_replaced(tmp_path, out):
    kind, source = diffusers.UNet2DModel, tmp_path / "in"
    tiny.model_of(kind).save_pretrained(source)
    tensors = load_file(source / FILE)
    for new, old in {
        "to_q": "query",
        "to_k": "key",
        "to_v": "value",
        "to_out.0": "proj_attn",
    }.items():
        tensors = {name.replace(new, old): tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, source / FILE)
    assert "mid_block.attentions.0.to_q.weight" in checkpoint.quantize(source, out).changed
    trial.require_right(kind, source, out)


def test_a_tensor_that_the_metadata_lacks_fails(source, tmp_path, out):
    checkpoint.quantize(source, out)
    metadata = metadata_in(out)
    names = [name for name in json.loads(metadata["tensor_names"]) if name != "proj_out.bias"]
    tensors = {name: tensor.clone() for name, tensor in tensors_in(out).items()}
    save_file(tensors, out / FILE, metadata | {"tensor_names": json.dumps(names)})
    assert outcome(out) == ("fails", {"undescribed-tensor"})
    assert Flux.from_pretrained(out).proj_out.bias.is_meta
    repaired = checkpoint.convert(out, tmp_path / "repaired", dialect="torchao").out
    trial.require_right(Flux, source, repaired)


@pytest.mark.parametrize("lost", ["proj_out.weight", f"{LAYER}.bias", "transformer_blocks.1."])
def test_an_incomplete_model_does_not_pass(source, tmp_path, out, lost):
    shutil.copytree(source, tmp_path / "in")
    kept = {name: x for name, x in tensors_in(source).items() if not name.startswith(lost)}
    save_file(kept, tmp_path / "in" / FILE)
    assert lost.rstrip(".") in {
        f.tensor for f in checkpoint.quantize(tmp_path / "in", out).warnings
    }
    assert outcome(out)[0] == "unverified"


def test_what_was_not_run_is_unverified(source, out):
    checkpoint.quantize(source, out)
    config = config_of(out)
    (out / "config.json").write_text(json.dumps(config | {"_class_name": "NewTransformer"}))
    assert outcome(out) == ("unverified", {"unverified"})
    (out / "config.json").write_text(json.dumps(config))
    edit_config(out, quant_type={"default": {"_type": "Float8DynamicActivationFloat8WeightConfig"}})
    assert outcome(out) == ("unverified", {"unverified"})


@pytest.mark.parametrize("form", ["fp8r", "nvfp4"])
def test_a_bfl_file_is_read_as_diffusers_reads_it(tmp_path, form):
    parts = getattr(bfl, f"quantize_{form}")(torch.randn(128, 64))
    names = ("fc.weight", "fc.weight_scale", "fc.weight_scale_2")
    extra = {"fc.input_scale": torch.tensor(0.5)} if form == "nvfp4" else {}
    save_file(dict(zip(names, parts, strict=False)) | extra, file := tmp_path / "a.safetensors")
    wanted = getattr(bfl, f"dequantize_{form}")(*parts)
    assert torch.equal(values(checkpoint.open(file)["fc.weight"]), wanted)
    assert checkpoint.check(file).dialect == "bfl"
    assert outcome(file) == ("unverified", {"unverified"})


def test_comfyuis_nvfp4_would_misload_as_bfl(tmp_path):
    sizes = {"attention_head_dim": 64, "axes_dims_rope": (16, 24, 24)}
    tiny.model_of(Flux, **sizes).bfloat16().save_pretrained(source := tmp_path / "in")
    file = tmp_path / "comfy.safetensors"
    checkpoint.quantize(source, file, scheme={LAYER: "nvfp4"}, skip=f"re:(?!{LAYER})", force=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    # As published files are: with a scale for the input, and the marker in the metadata.
    marker = json.loads(tensors.pop(f"{LAYER}.comfy_quant").numpy().tobytes())
    metadata = {"_quantization_metadata": json.dumps({"layers": {LAYER: marker}})}
    save_file(tensors | {f"{LAYER}.input_scale": torch.tensor(1.0)}, file, metadata)

    model = Flux.from_single_file(
        str(file), config=str(source), quantization_config=diffusers.BFLQuantizationConfig()
    )
    assert inputs.outputs_of(model).isfinite().all()  # nothing is raised
    layer, wanted = model.get_submodule(LAYER), values(checkpoint.open(file)[f"{LAYER}.weight"])
    found = bfl.dequantize_nvfp4(layer.weight, layer.weight_scale, layer.weight_scale_2)
    assert (found - wanted).norm() > wanted.norm()
    assert outcome(file, loader="diffusers") == ("fails", {"misread-layout"})


def test_the_rules_name_the_versions_that_were_surveyed():
    assert table()["versions"]["diffusers"] == diffusers.__version__
    assert all(version in LOADER.version for version in table()["versions"].values())
