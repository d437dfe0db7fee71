"""Published FP8 checkpoints in miniature. Expected values are spelled out here with plain torch.

The configs and layouts are those that vLLM 0.35's and transformers 5.27's loaders take for them.
"""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fp8kit
from fp8kit import checkpoint

from support.checkpoints import tensors_in, write_model

pytestmark = pytest.mark.usefixtures("fragments")

GENERATOR = torch.Generator().manual_seed(0)
M, ATTENTION = "model.layers.0.mlp.down_proj", "model.layers.0.self_attn"
EXPERTS = "model.layers.0.mlp.experts"


def codes(*shape):
    return (torch.randn(shape, generator=GENERATOR) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)


def scales(*shape, dtype=torch.float32):
    return (torch.rand(shape, generator=GENERATOR) + 0.1).to(dtype)


def blocks(grid, shape, height=128, width=128):
    spread = grid.float().repeat_interleave(height, -2).repeat_interleave(width, -1)
    return spread[..., : shape[-2], : shape[-1]]


def layer(settings, shape, scale, spread, names=(f"{M}.weight", f"{M}.weight_scale"), **others):
    """`spread` turns the stored scale into one that broadcasts over the weight."""
    weight, beside = codes(*shape), others.pop("beside", {})
    config = {"model_type": "llama", "quantization_config": settings, **others}
    tensors = {names[0]: weight, names[1]: scale, **beside}
    return config, tensors, {names[0]: weight.float() * spread(scale).float()}


def same(scale):
    return scale


def column(scale):
    return scale[:, None]


def in_blocks(shape, settings=None, name=M, dtype=torch.float32, **others):
    grid = scales(-(-shape[0] // 128), -(-shape[1] // 128), dtype=dtype)
    names = f"{name}.weight", f"{name}.weight_scale_inv"
    return layer(FP8 | (settings or {}), shape, grid, lambda s: blocks(s, shape), names, **others)


def stack(settings, shape, scale, spread, end="_scale_inv", leaf="down_proj", **others):
    names = f"{EXPERTS}.{leaf}", f"{EXPERTS}.{leaf}{end}"
    return layer(settings, shape, scale, spread, names, **others)


def quark(**weight):
    config = {"weight": {"dtype": "fp8_e4m3", **weight}, "input_tensors": {"is_dynamic": True}}
    return {"quant_method": "quark", "exclude": ["lm_head"], "global_quant_config": config}


def slabs(rows, count, model_type="mimo_v2"):
    each = -(-rows // 128)
    names = f"{ATTENTION}.qkv_proj.weight", f"{ATTENTION}.qkv_proj.weight_scale_inv"

    def spread(grid):
        return torch.cat([blocks(part, (rows, 256)) for part in grid.chunk(count)])

    others = {"num_key_value_heads": count, "model_type": model_type}
    return layer(FP8, (rows * count, 256), scales(each * count, 2), spread, names, **others)


def shards():
    table, scale = "model.layers.1.ple.ple_embedding.ngram_embedding", scales(1).bfloat16()
    parts = {f"{table}.shard_{n}.weight": codes(rows, 32) for n, rows in enumerate((50, 50, 7))}
    settings = FP8 | {"modules_to_convert": ["ple.ple_embedding.ngram_embedding"]}
    wanted = {name: part.float() * scale.float() for name, part in parts.items()}
    config = {"model_type": "qwen4_exp", "quantization_config": settings}
    return config, parts | {f"{table}.weight_scale": scale}, wanted


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
FP8 |= {"weight_block_size": [128, 128]}
STATIC = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
CHANNELS = {"num_bits": 8, "type": "float", "strategy": "channel"}
RED_HAT = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]}
RED_HAT |= {"config_groups": {"FP8_DYNAMIC": {"targets": ["Linear"], "weights": CHANNELS}}}
FBGEMM = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
MIXED |= {"quantized_layers": {EXPERTS: {"quant_algo": "FP8_PB_WO", "group_size": 64}}}
OTHER = {"quant_method": "novel"}
INVERSE = f"{M}.weight", f"{M}.weight_scale_inv"
CACHE = {f"{ATTENTION}.{x}_proj.{x}_scale": scales() for x in "kv"}
EXPONENTS = torch.randint(115, 130, (64, 4), generator=GENERATOR).byte()

LAYOUTS = {
    "Qwen3.6": in_blocks((256, 384), name=f"{EXPERTS}.3.up_proj", dtype=torch.bfloat16),
    "Qwen3-VL-MoE": stack(FP8, (3, 256, 128), scales(3, 2, 1), lambda s: blocks(s, (256, 128))),
    "Qwen4's n-gram table": shards(),
    "DeepSeek-V3.1": in_blocks((576, 256), {"scale_fmt": "ue8m0"}),
    "GLM-5": in_blocks((128, 256), {"modules_to_not_convert": ["lm_head", "model.norm"]}),
    "MiniMax-M2": in_blocks(
        (128, 128), {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate"]}
    ),
    "MiniMax-M3": layer(
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        (64, 128),
        EXPONENTS,
        lambda s: blocks(2.0 ** (s.float() - 127), (64, 128), 1, 32),
        INVERSE,
    ),
    "Red Hat's FP8-dynamic": layer(RED_HAT, (64, 32), scales(64, 1).bfloat16(), same),
    "ModelOpt": layer(
        {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
        (64, 32),
        scales(),
        same,
        beside={f"{M}.input_scale": scales(), **CACHE},
    ),
    "ModelOpt, mixed, in blocks of 64": layer(
        MIXED,
        (96, 128),
        scales(2, 1, 2, 1),
        lambda s: blocks(s[:, 0, :, 0], (96, 128), 64, 64),
        (f"{EXPERTS}.0.up_proj.weight", f"{EXPERTS}.0.up_proj.weight_scale"),
    ),
    "Devstral": layer(
        STATIC,
        (64, 32),
        scales().bfloat16(),
        same,
        INVERSE,
        beside={f"{M}.activation_scale": scales()},
    ),
    "Mistral Small 4": stack(
        STATIC,
        (4, 64, 32),
        scales(4, 1, 1),
        same,
        beside={f"{EXPERTS}.down_proj_activation_scale": scales(4)},
    ),
    "a vector of experts' scales": stack(STATIC, (4, 4, 4), scales(4), lambda s: s[:, None, None]),
    "a scale for gate and one for up": stack(
        STATIC,
        (3, 64, 32),
        scales(3, 2, 1),
        lambda s: s.repeat_interleave(32, 1),
        leaf="gate_up_proj",
    ),
    "MiMo-V2.5": slabs(320, 4),
    "MiMo, where the count of scales fits either reading": slabs(96, 2),
    "FBGEMM": layer(FBGEMM, (64, 32), scales(64, 1), same),
    "FBGEMM's gate and up": stack(
        FBGEMM, (2, 8, 16), scales(2, 1, 16), same, "_scale", "gate_up_proj"
    ),
    "FBGEMM's square down": stack(FBGEMM, (2, 8, 8), scales(2, 8, 1), lambda s: s.mT, "_scale"),
    "Quark by tensor": layer(quark(qscheme="per_tensor"), (64, 32), scales(), same),
    "Quark by row": layer(quark(qscheme="per_channel", ch_axis=0), (32, 32), scales(32), column),
    "Quark by column": layer(quark(qscheme="per_channel", ch_axis=1), (32, 32), scales(32), same),
    "an unknown method that names its block": in_blocks((192, 192), OTHER),
    "Quark by block": layer(
        quark(qscheme="per_block", block_size=[128, 128]),
        (192, 128),
        scales(2, 1),
        lambda s: blocks(s, (192, 128)),
    ),
    "groups in a third axis": layer(
        None,
        (16, 192),
        scales(16, 3, 1),
        lambda s: s[..., 0].repeat_interleave(64, 1),
        (f"{M}.weight", f"{M}.scale_weight"),
    ),
    "a scale in a submodule": layer(
        None, (16, 32), scales(1), same, (f"{M}.weight", f"{M}.weight_quantizer.scale")
    ),
    "an unknown method, by row": layer(OTHER, (64, 32), scales(64), column),
    "an unknown method, in ragged blocks": layer(
        OTHER, (576, 256), scales(5, 2), lambda s: blocks(s, (576, 256))
    ),
}


@pytest.mark.parametrize(("config", "tensors", "wanted"), LAYOUTS.values(), ids=LAYOUTS)
def test_it_opens_and_dequantizes(tmp_path, config, tensors, wanted):
    source = write_model(tmp_path / "in", tensors, config)
    opened = checkpoint.open(source)
    found = tensors_in(checkpoint.dequantize(source, tmp_path / "out", dtype="float32").out)
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        assert torch.equal(found[name], values)
        assert np.array_equal(fp8kit.dequantize(opened[name]), values)
    damage = {"unreadable", "missing-scale", "orphaned-scale", "misshapen-scale", "unknown-block"}
    assert not damage & {finding.code for finding in checkpoint.check(source).findings}


def test_only_mimo_is_read_in_slabs_where_both_readings_fit(tmp_path):
    config, tensors, _ = slabs(96, 2, "phi3")
    weight, grid = tensors.values()
    (opened,) = checkpoint.open(write_model(tmp_path, tensors, config)).values()
    assert np.array_equal(fp8kit.dequantize(opened), weight.float() * blocks(grid, weight.shape))


@pytest.mark.parametrize("name", ["FBGEMM", "Quark by row", "an unknown method, by row"])
def test_forms_without_loader_rules_are_unverified_and_can_be_converted(tmp_path, name):
    config, tensors, wanted = LAYOUTS[name]
    source = write_model(tmp_path / "in", tensors, config)
    assert set(checkpoint.check(source).verdicts.values()) == {"unverified"}
    out = checkpoint.convert(source, tmp_path / "out", dialect="compressed-tensors").out
    found = tensors_in(out)
    assert torch.equal(
        found[f"{M}.weight"].float() * found[f"{M}.weight_scale"], wanted[f"{M}.weight"]
    )


PACKED = torch.zeros(8, 8, dtype=torch.uint8)
K = f"{ATTENTION}.k_proj"
NOT_UNDERSTOOD = {
    "MiMo-V2-Flash": (FP8, {f"{K}.weight": codes(768, 128), f"{K}.weight_scale_inv": scales(8, 1)}),
    "two readings": (OTHER, {f"{M}.weight": codes(192, 256), f"{M}.weight_scale": scales(2, 2)}),
    "an expert's halves, or its blocks": (
        OTHER,
        {f"{EXPERTS}.down_proj": codes(3, 192, 128), f"{EXPERTS}.down_proj_scale": scales(3, 2, 1)},
    ),
    "no scale in an unknown form of Quark's": (
        quark(qscheme="novel"),
        {f"{M}.weight": codes(8, 8)},
    ),
    "no scale outside the layers of a mixed precision": (MIXED, {f"{M}.weight": codes(8, 8)}),
    "no scale that we know": (OTHER, {f"{M}.weight": codes(8, 8)}),
    "FP4 beside FP8": (
        FP8,
        {
            **LAYOUTS["GLM-5"][1],
            f"{K}.weight": PACKED,
            f"{K}.weight_scale": codes(8, 1),
            f"{K}.weight_scale_2": scales(),
        },
    ),
}


@pytest.mark.parametrize(("settings", "tensors"), NOT_UNDERSTOOD.values(), ids=NOT_UNDERSTOOD)
def test_a_valid_file_that_is_refused_is_not_called_damaged(tmp_path, settings, tensors):
    source = write_model(
        tmp_path, tensors, {"model_type": "novel", "quantization_config": settings}
    )
    with pytest.raises(checkpoint.CheckpointError) as raised:
        checkpoint.open(source)
    assert not any(word in str(raised.value) for word in ("damaged", "lost", "orphaned", "again"))
    assert checkpoint.check(source, loader="transformers").verdicts == {
        "transformers": "unverified"
    }


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    "stray",
    [
        *(f"{M}.{end}" for end in ("weight_scale_2", "pre_quant_scale", "scale_weight_tensor")),
        *(f"{M}.{end}" for end in ("quantizer.inner.scales", "weight_quantizer._amax")),
        *(f"{M}.{end}" for end in ("inv_scale", "block_scale", "dq_scale", "Scale", "weight_sf")),
        *(f"{M}.{end}" for end in ("input_quantizer._pre_quant_scale", "input_smooth_scale")),
        *(f"{M}.weight_multiplier", f"{M}.weight_exponent"),
        *(f"{M}.input_rotation", f"scales.{M}.weight", "model.layers.0.mlp.w2_scale"),
    ],
)
def test_a_tensor_that_looks_like_a_scale_is_never_just_copied(tmp_path, stray, scaled):
    tensors = {f"{M}.weight": codes(8, 8), stray: scales(1)}
    tensors |= {f"{M}.weight_scale": scales()} if scaled else {}
    save_file(tensors, source := tmp_path / "in.safetensors")
    with pytest.raises(checkpoint.CheckpointError, match=stray):
        checkpoint.dequantize(source, tmp_path / "out.safetensors")
    assert not checkpoint.check(source).ok


def test_ordinary_parameters_named_scale_are_kept(tmp_path):
    tensors = {"a.qkv.weight": codes(8, 8), "a.scale_shift_table": codes(6, 8)}
    tensors |= {
        "a.norm.query_norm.scale": scales(8),
        "logit_scale": scales(),
        "a.qkv_scale": scales(8),
    }
    tensors |= {"upscale.conv.weight": codes(8, 8), "upscale.conv.bias": scales(8)}
    save_file(tensors, source := tmp_path / "in.safetensors")
    found = tensors_in(checkpoint.dequantize(source, tmp_path / "out", dtype="float32").out)
    assert all(torch.equal(found[name], tensor.float()) for name, tensor in tensors.items())


def test_mistrals_own_form(tmp_path):
    weight, scale, name = codes(64, 64), scales(), "layers.0.attention.wo"
    tensors = {
        f"{name}.weight": weight,
        f"{name}.qscale_weight": scale,
        f"{name}.qscale_act": scales(),
    }
    tensors["layers.0.attention.k_fake_quantizer.qscale_act"] = scales()
    (source := tmp_path / "in").mkdir()
    save_file(tensors, source / "consolidated.safetensors")
    declared = {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}
    (source / "params.json").write_text(json.dumps({"dim": 64, **declared}))
    report = checkpoint.check(source)
    assert (report.dialect, report.verdicts) == ("mistral", {"vllm": "unverified"})
    out = checkpoint.dequantize(source, tmp_path / "out", dtype="float32").out
    assert {path.name for path in out.iterdir()} == {"consolidated.safetensors", "params.json"}
    assert json.loads((out / "params.json").read_text()) == {"dim": 64}
    assert tensors_in(out).keys() == {f"{name}.weight"}
    assert torch.equal(tensors_in(out)[f"{name}.weight"], weight.float() * scale)
    with pytest.raises(checkpoint.CheckpointError, match="Mistral's own form"):
        checkpoint.convert(source, tmp_path / "other", dialect="fp8")

    # With the files for transformers beside them, those are read, and params.json follows suit.
    write_model(source, LAYOUTS["Devstral"][1], LAYOUTS["Devstral"][0])
    both = checkpoint.dequantize(source, tmp_path / "both").out
    assert json.loads((both / "params.json").read_text()) == {"dim": 64}
