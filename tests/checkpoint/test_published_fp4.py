"""Whole models in each published form of FP4, through every verb."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torchao.prototype.mx_formats.utils import to_blocked

import fp8kit as fp8
from fp8kit import checkpoint

from support import models, packed
from support.checkpoints import config_of, edit_config
from support.packed import MIXTURE, assert_equal, dequantized, mxfp4, nvfp4

WHOLE = torch.tensor(2.0**-14)
KEPT = ["lm_head", "model.layers.0.mlp.gate"]
FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [32, 32],
    "modules_to_not_convert": [*KEPT, "model.layers.0.self_attn"],
}
NVFP4_EXPERTS = {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "group_size": 16}
GROUPS = {"dtype": "fp4", "qscheme": "per_group", "ch_axis": -1, "is_dynamic": False}
QUARK_MX = GROUPS | {"group_size": 32, "scale_format": "e8m0"}
QUARK_NV = [GROUPS | {"group_size": 16}, {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}]
AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:llm_compressor"}
AUTO_ROUND |= {"data_type": "mx_fp", "bits": 4, "group_size": 32}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def quark(weight, inputs=None):
    layer = {"weight": weight, "input_tensors": inputs}
    return {"quant_method": "quark", "exclude": KEPT, "global_quant_config": layer}


def as_mxfp4(scale, dtype=None, codes="weight"):
    def store(shape):
        weight = mxfp4(*shape)
        scales = (2 ** (weight.scales.float() - 127)).to(dtype) if dtype else weight.scales
        return {codes: weight.codes, scale: scales}, weight.values

    return store


def as_nvfp4(codes="weight", **scalars):
    def store(shape):
        weight = nvfp4(*shape)
        return {codes: weight.codes, "weight_scale": weight.scales} | scalars, weight.values * WHOLE

    return store


# The model's type, its quantization config, and how each layer of its MLP is stored.
FORMS = {
    "NVFP4 experts under fp8": (
        "qwen3_moe",
        FP8 | NVFP4_EXPERTS,
        as_nvfp4(weight_scale_2=WHOLE, input_scale=torch.tensor(2e-3)),
    ),
    "NVFP4 experts under mxfp8": (
        "qwen3_moe",
        FP8 | {"quant_method": "mxfp8", "weight_block_size": [1, 32], "moe_quant_algo": "NVFP4"},
        as_nvfp4("weight_packed", weight_global_scale=1 / WHOLE[None]),
    ),
    "MXFP4 experts left among NVFP4": ("qwen3_moe", FP8 | NVFP4_EXPERTS, as_mxfp4("scale")),
    "MiMo": ("qwen3_moe", FP8 | {"store_dtype": "mxfp4"}, as_mxfp4("weight_scale")),
    "ERNIE": ("qwen3_moe", FP8 | {"expert_dtype": "mxfp4"}, as_mxfp4("weight_scale_inv")),
    "float32 scales": (
        "qwen3_moe",
        FP8 | {"routed_experts_quant_method": "mxfp4"},
        as_mxfp4("weight_scale_inv", torch.float32),
    ),
    "bfloat16 scales": ("llama", quark(QUARK_MX), as_mxfp4("weight_scale", torch.bfloat16)),
    "Quark's MXFP4": (
        "llama",
        quark(QUARK_MX, QUARK_MX | {"is_dynamic": True}),
        as_mxfp4("weight_scale"),
    ),
    "Quark's NVFP4": (
        "llama",
        quark(QUARK_NV, [QUARK_NV[0] | {"is_dynamic": True}, QUARK_NV[1]]),
        as_nvfp4(weight_scale_2=WHOLE, input_scale_2=torch.tensor(2e-3)),
    ),
    "AutoRound": ("llama", AUTO_ROUND, as_mxfp4("weight_scale", codes="weight_packed")),
    "AutoRound's NVFP4": (
        "llama",
        AUTO_ROUND | {"data_type": "nv_fp", "group_size": 16, "act_bits": 4},
        as_nvfp4(
            "weight_packed",
            weight_global_scale=1 / WHOLE[None],
            input_global_scale=torch.tensor([500.0]),
        ),
    ),
}


def in_form(name, folder):
    """A checkpoint, and the values of the plain model."""
    model_type, settings, store = FORMS[name]
    model = packed.tiny_model(model_type, **MIXTURE if "moe" in model_type else {})
    wanted, config = packed.stored(model, folder / "wide")
    tensors = dict(wanted)
    for key in [key for key in wanted if ".mlp." in key and key.endswith("_proj.weight")]:
        parts, wanted[key] = store(tensors.pop(key).shape)
        tensors |= {key.removesuffix("weight") + end: part for end, part in parts.items()}
    return packed.write(folder / "in", tensors, config | {"quantization_config": settings}), wanted


def assert_loads_as(source, plain):
    ours = models.logits(fp8.torch.load(source, dtype="float32", activations=False))
    theirs = models.logits(models.load(plain, dtype=torch.float32))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("name", FORMS)
def test_every_verb_takes_it(name, tmp_path):
    source, wanted = in_form(name, tmp_path)
    scaled = {n: x for n, x in checkpoint.open(source).items() if isinstance(x, fp8.ScaledArray)}
    assert len(scaled) in (3, 12)
    for key, weight in scaled.items():
        assert np.array_equal(fp8.dequantize(weight), wanted[key])
    assert_equal(dequantized(source, tmp_path / "plain"), wanted)
    assert_loads_as(source, tmp_path / "plain")
    assert models.logits(fp8.torch.load(source)).isfinite().all()
    assert set(checkpoint.check(source).verdicts.values()) == {"unverified"}
    assert checkpoint.check(source, loader="sglang").verdicts == {"sglang": "unverified"}

    smaller = checkpoint.quantize(source, tmp_path / "smaller", scheme="channel").out
    for key, values in dequantized(smaller, tmp_path / "plain3").items():
        assert (values - wanted[key]).norm() <= 0.04 * wanted[key].float().norm()
    # transformers drops the tensor scales of NVFP4 experts, so that result is for vLLM alone.
    options = {"dialect": "compressed-tensors", "force": name.startswith("NVFP4 experts")}
    if FORMS[name][0] == "qwen3_moe" and not options["force"]:
        options["dialect"] = "fp8"  # MXFP4 with FP8 inputs becomes FP8
    converted = checkpoint.convert(source, tmp_path / "converted", **options).out
    assert_equal(dequantized(converted, tmp_path / "plain2"), wanted)


def test_experts_that_become_fp8_are_no_longer_declared_as_fp4(tmp_path):
    source, wanted = in_form("MiMo", tmp_path)
    out = checkpoint.convert(source, tmp_path / "out", dialect="fp8").out
    assert "store_dtype" not in config_of(out)["quantization_config"]
    assert_equal(dequantized(out, tmp_path / "plain"), wanted)


@pytest.mark.parametrize("name", ["Quark's NVFP4", "AutoRound's NVFP4"])
def test_a_static_input_scale_is_kept(name, tmp_path):
    source, _ = in_form(name, tmp_path)
    out = checkpoint.convert(source, tmp_path / "out", dialect="compressed-tensors").out
    stored = checkpoint.open(out)["model.layers.0.mlp.up_proj.input_global_scale"]
    assert stored.item() == pytest.approx(500)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_what_quark_itself_exports(scheme, tmp_path):
    tool = pytest.importorskip("quark.torch")
    quantizer = tool.ModelQuantizer(tool.LLMTemplate.get("llama").get_config(scheme))
    text = torch.utils.data.DataLoader(models.TOKENS)
    model = quantizer.quantize_model(packed.tiny_model("llama").float(), text)
    layer = model.model.layers[0].mlp.down_proj
    wanted = layer.get_quant_weight(layer.weight).detach().clone()
    tool.export_safetensors(quantizer.freeze(model), tmp_path)
    found = checkpoint.open(tmp_path)["model.layers.0.mlp.down_proj.weight"]
    assert np.array_equal(fp8.dequantize(found), wanted)
    assert models.logits(fp8.torch.load(tmp_path)).isfinite().all()


def stacked(folder, model_type, whole_shapes, transposed):
    """ModelOpt's NVFP4 stacks. Each of their tensor scales has another value."""
    if model_type == "llama4_text":
        model = packed.tiny_model(model_type, num_local_experts=4, intermediate_size=96)
    elif model_type == "gpt_oss":
        model = packed.tiny_model(model_type, num_local_experts=4, num_experts_per_tok=2)
    elif model_type == "qwen3_moe":
        model = packed.tiny_model(model_type, **MIXTURE)
    else:
        sizes = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}
        sizes |= {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 0}
        model = packed.tiny_model(model_type, enable_moe_block=True, **sizes)
    tensors, config = packed.stored(model, folder / "wide")
    tensors = {name: t for name, t in tensors.items() if ".experts." not in name or "bias" in name}
    wanted, stacks = dict(tensors), [x for x in model.named_parameters() if x[1].ndim == 3]
    for (name, stack), shape in zip(stacks, whole_shapes, strict=True):
        turn = (lambda x: x.mT) if transposed else (lambda x: x)
        weight = nvfp4(*turn(stack).shape)
        whole = WHOLE * 2.0 ** -torch.arange(np.prod(shape, dtype=int)).view(shape)
        by_part = whole.view(4, -1, 1) if shape else whole.view(1, 1, 1)
        rows = weight.values.shape[1]
        wanted[name] = turn(weight.values * by_part.repeat_interleave(rows // by_part.shape[1], 1))
        tensors |= {name: turn(weight.codes), f"{name}_weight_scale": turn(weight.scales)}
        tensors |= {f"{name}_weight_scale_2": whole, f"{name}_input_scale": torch.tensor(2e-3)}
    wide = [n.removesuffix(".weight") for n in wanted if n.endswith(".weight")]
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": [*wide, "lm_head"]}
    return packed.write(folder / "in", tensors, config | {"quantization_config": settings}), wanted


@pytest.mark.parametrize(
    ("model_type", "whole_shapes"),
    [
        ("llama4_text", [(), ()]),
        ("llama4_text", [(4, 2), (4, 1, 1)]),
        ("qwen3_moe", [(4, 2), (4,)]),
    ],
)
def test_stacks_with_their_tensor_scales(model_type, whole_shapes, tmp_path):
    is_llama = model_type == "llama4_text"
    source, wanted = stacked(tmp_path, model_type, whole_shapes, transposed=is_llama)
    assert_equal(dequantized(source, tmp_path / "plain"), wanted)
    assert_loads_as(source, tmp_path / "plain")
    name = next(name for name in wanted if name.endswith("gate_up_proj"))
    up = fp8.dequantize(checkpoint.open(source)[name.replace("gate_up_proj", "3.up_proj.weight")])
    assert np.array_equal(up, (wanted[name].mT if is_llama else wanted[name])[3, 96:])
    report = checkpoint.check(source)
    assert report.verdicts == {"transformers": "fails", "vllm": "unverified"}
    assert all(finding.loader for finding in report.findings)

    smaller = checkpoint.quantize(source, tmp_path / "smaller", scheme="channel").out
    assert checkpoint.check(smaller).verdicts["transformers"] == "loads"
    options = {"dialect": "compressed-tensors", "force": not is_llama}
    converted = checkpoint.convert(source, tmp_path / "converted", **options).out
    assert_loads_as(converted, tmp_path / "plain")
    if is_llama:  # whose experts stay Linear layers, and so keep their tensor scales
        theirs = models.load(converted)
        models.logits(theirs)
        found = theirs.get_submodule(name.replace("gate_up_proj", "3.up_proj")).weight
        assert np.array_equal(found.detach().float(), up)


def test_stacks_that_transformers_cannot_take_apart_are_loaded_whole(tmp_path):
    source, wanted = stacked(tmp_path, "gemma4_text", [(4, 2), (4,)], transposed=False)
    assert_equal(dequantized(source, tmp_path / "plain"), wanted)
    assert_loads_as(source, tmp_path / "plain")
    assert [f for f in checkpoint.check(source).findings if not f.loader] == []


def test_transposed_stacks_are_loaded_whole_with_their_biases(tmp_path):
    source, wanted = stacked(tmp_path, "gpt_oss", [(), ()], transposed=True)
    assert_equal(dequantized(source, tmp_path / "plain"), wanted)
    assert_loads_as(source, tmp_path / "plain")


def test_a_stack_that_lies_the_other_way_is_refused(tmp_path):
    source, _ = stacked(tmp_path, "llama4_text", [(), ()], transposed=False)
    with pytest.raises(checkpoint.CheckpointError, match="do not run along the inputs"):
        checkpoint.open(source)


M, STACK = "layers.0.mlp.up_proj", "layers.0.mlp.experts.gate_up_proj"
NV, MX, NV_STACK = nvfp4(32, 64), mxfp4(32, 64), nvfp4(2, 32, 64)
IN_NV = {f"{M}.weight": NV.codes, f"{M}.weight_scale": NV.scales, f"{M}.weight_scale_2": WHOLE}
IN_MX = {f"{M}.weight": MX.codes, f"{M}.weight_scale": MX.scales}
IN_STACK = {STACK: NV_STACK.codes, f"{STACK}_weight_scale": NV_STACK.scales}
E4M3 = torch.zeros(32, 64, dtype=torch.float8_e4m3fn)
IN_FP8 = {f"{M}.weight": E4M3, f"{M}.weight_scale": WHOLE}
IN_PACKED_MX = {f"{M}.weight_packed": MX.codes, f"{M}.weight_scale": MX.scales}
FP4_GROUP = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
COMPRESSED = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
COMPRESSED |= {"config_groups": {"g": {"targets": ["Linear"], "weights": FP4_GROUP}}}
# A config, tensors, and what the refusal must name.
UNRECOGNISED = {
    "scales that are no powers of two": (
        quark(QUARK_MX),
        IN_MX | {f"{M}.weight_scale": torch.full((32, 2), 0.3)},
        "powers of two",
    ),
    "wide block scales": (MODELOPT, IN_NV | {f"{M}.weight_scale": NV.scales.float()}, "float32"),
    "flat scales": (MODELOPT, IN_NV | {f"{M}.weight_scale": NV.scales.flatten()}, "order"),
    "padded scales": (MODELOPT, IN_NV | {f"{M}.weight_scale": NV.scales.repeat(4, 1)}, "order"),
    "tensor scales by row": (MODELOPT, IN_NV | {f"{M}.weight_scale_2": torch.ones(32)}, "[32]"),
    "another block": (MODELOPT | {"group_size": 32}, IN_NV, "group_size"),
    "another block in a group": (
        MODELOPT | {"config_groups": {"g": {"weights": {"group_size": 32}}}},
        IN_NV | {f"{M}.weight_scale": NV.scales[:, :2]},
        "group_size",
    ),
    "another name for the tensor scale": (
        MODELOPT,
        {f"{M}.weight": NV.codes, f"{M}.weight_scale": NV.scales, f"{M}.weight_amax": WHOLE},
        "weight_amax",
    ),
    "gate and up that may be interleaved": (
        MODELOPT,
        IN_STACK | {f"{STACK}_weight_scale_2": torch.ones(2, 2)},
        "which rows",
    ),
    "stacks in another dialect": (quark(QUARK_MX), IN_STACK, "does not read"),
    "Quark's FP6": (quark(QUARK_MX | {"dtype": "fp6_e2m3"}), IN_MX, "does not read"),
    "Quark's simulation": (
        quark(QUARK_MX) | {"export": {"weight_format": "fake_quantized"}},
        IN_MX | {f"{M}.weight": MX.values},
        "fake_quantized",
    ),
    "AutoRound's rotation": (AUTO_ROUND | {"rotation_config": {"size": 32}}, IN_MX, "rotated"),
    "AutoRound's SpinQuant": (
        AUTO_ROUND | {"spinquant_config": {"r1": True}},
        IN_PACKED_MX,
        "rotated",
    ),
    "Quark's rotation": (
        quark(QUARK_MX) | {"algo_config": [{"name": "rotation", "online_r1_rotation": True}]},
        IN_MX,
        "rotated",
    ),
    "Quark's scales among the codes": (quark({"dtype": "mx"}), {f"{M}.weight": MX.codes}, "in mx"),
    "a rotation beside MXFP4": (
        quark(QUARK_MX),
        IN_MX | {f"{M}.input_rotation": torch.eye(32)},
        "input_rotation",
    ),
    "smoothing beside NVFP4": (
        MODELOPT | {"quant_algo": "W4A16_NVFP4"},
        IN_NV | {f"{M}.pre_quant_scale": torch.ones(64)},
        "pre_quant_scale",
    ),
    "any tensor beside FP4": (AUTO_ROUND, IN_PACKED_MX | {f"{M}.r1_type": WHOLE}, "r1_type"),
    "any tensor beside FP8": (
        MODELOPT | {"quant_algo": "W8A16_FP8"},
        IN_FP8 | {f"{M}.low_rank": MX.values},
        "low_rank",
    ),
    "any tensor beside a stack": (
        MODELOPT | {"quant_algo": "W4A16_NVFP4"},
        IN_STACK | {f"{STACK}_weight_scale_2": WHOLE, f"{STACK}_order": torch.arange(32)},
        "_order",
    ),
    "another order of scales": (
        MODELOPT | {"checkpoint_weight_scale_layout": "tiled"},
        IN_NV,
        "tiled",
    ),
    "swapped MXFP4": (
        MODELOPT | {"quant_algo": "MXFP4", "swap_weight_nibbles": True},
        IN_MX,
        "swapped",
    ),
    "Four Over Six": (
        {"quant_method": "fouroversix"},
        {
            f"{M}.quantized_weight_values": NV.codes,
            f"{M}.quantized_weight_scale_factors": NV.scales,
        },
        "method",
    ),
    "Inkling's stacks": (
        MODELOPT,
        {"experts.w13_weight": NV_STACK.codes, "experts.w13_weight.scale": NV_STACK.scales},
        "does not read",
    ),
    "scales in e5m3": (
        COMPRESSED | {"format": "nvfp4-e5m3-pack-quantized"},
        {f"{M}.weight_packed": NV.codes, f"{M}.weight_scale": NV.scales.view(torch.uint8)},
        "e5m3",
    ),
    "a frozen simulation": (
        COMPRESSED | {"quantization_status": "frozen"},
        {f"{M}.weight": NV.values, f"{M}.weight_scale": NV.scales},
        "simulates",
    ),
    "bytes with scales, and no config": (None, IN_MX, "does not read"),
    "a preset for a group": (
        {"quant_method": "compressed-tensors", "config_groups": {"NVFP4": ["Linear"]}},
        IN_NV,
        "preset",
    ),
}


@pytest.mark.parametrize(("settings", "tensors", "what"), UNRECOGNISED.values(), ids=UNRECOGNISED)
def test_what_is_not_recognised_is_named_and_not_called_damaged(settings, tensors, what, tmp_path):
    source = packed.write(tmp_path, tensors, {"model_type": "new", "quantization_config": settings})
    with pytest.raises(checkpoint.CheckpointError) as raised:
        checkpoint.open(source)
    message = str(raised.value).replace(str(tmp_path), "")
    assert what in message
    assert not any(word in message for word in ("damaged", "lost", "orphaned", "again"))
    assert checkpoint.check(source, loader="vllm").verdicts == {"vllm": "unverified"}


@pytest.mark.parametrize(
    ("settings", "tensors", "code"),
    [
        (quark(QUARK_MX), {f"{M}.weight": MX.codes}, "missing-scale"),
        (quark(QUARK_MX), IN_MX | {f"{M}.weight_scale": MX.scales[:5]}, "misshapen-scale"),
        (quark(QUARK_MX), IN_MX | {f"{M}.weight_scale": MX.scales / 0}, "nonfinite-scale"),
        (MODELOPT, IN_STACK, "missing-scale"),
        ({"quant_method": "torchao"}, {f"{M}._weight_qdata": E4M3}, "missing-scale"),
        (
            MODELOPT,
            IN_STACK | {STACK: NV_STACK.codes.repeat(2, 1, 1), f"{STACK}_weight_scale_2": WHOLE},
            "misshapen-scale",
        ),
        (
            MODELOPT,
            IN_STACK
            | {f"{STACK}_weight_scale_2": WHOLE}
            | {n.replace("up_proj", "experts.0.gate_up_proj"): t for n, t in IN_NV.items()},
            "ambiguous-scale",
        ),
        (MODELOPT, IN_STACK | {f"{STACK}_weight_scale_2": torch.arange(2.0)}, "zero-scale"),
    ],
)
def test_damage_is_still_called_damage(settings, tensors, code, tmp_path):
    source = packed.write(tmp_path, tensors, {"model_type": "new", "quantization_config": settings})
    assert code in {f.code for f in checkpoint.check(source).findings if f.severity == "fault"}


def test_a_scale_under_an_unknown_name_is_not_called_lost(tmp_path):
    tensors = {f"{M}.weight": E4M3, f"{M}.weight_multiplier": WHOLE}
    source = packed.write(tmp_path, tensors, {"model_type": "new", "quantization_config": FP8})
    causes = [finding.cause for finding in checkpoint.check(source).findings]
    assert any("weight_multiplier is not one that it knows" in cause for cause in causes)
    assert not any("lost" in cause for cause in causes)


def test_modelopts_weights_only_fp8(tmp_path):
    tensors = {f"{M}.weight": MX.values.to(torch.float8_e4m3fn), f"{M}.weight_scale": WHOLE}
    config = {"model_type": "new", "quantization_config": MODELOPT | {"quant_algo": "W8A16_FP8"}}
    source = packed.write(tmp_path, tensors, config)
    found = fp8.dequantize(checkpoint.open(source)[f"{M}.weight"])
    assert np.array_equal(found, tensors[f"{M}.weight"].float() * WHOLE)
    assert checkpoint.check(source, loader="vllm").verdicts == {"vllm": "unverified"}


def one_layer(folder, settings, tensors):
    return packed.write(folder, tensors, {"model_type": "new", "quantization_config": settings})


def swizzled(scales):
    """By torchao, for scales that need no padding."""
    return to_blocked(scales.view(torch.uint8)).view(scales.shape).view(scales.dtype)


@pytest.mark.parametrize(
    ("switches", "swaps", "swizzles"),
    [
        ({"swap_weight_nibbles": True}, True, False),
        ({"checkpoint_uses_packed_qkv": True}, True, False),
        (
            {
                "checkpoint_uses_packed_qkv": True,
                "swap_weight_nibbles": False,
                "checkpoint_weight_scale_layout": "swizzled",
            },
            False,
            True,
        ),
    ],
)
@pytest.mark.parametrize("in_own_file", [False, True])
def test_modelopts_switches_of_layout(switches, swaps, swizzles, in_own_file, tmp_path):
    weight = nvfp4(128, 128)
    tensors = IN_NV | {
        f"{M}.weight": weight.codes << 4 | weight.codes >> 4 if swaps else weight.codes,
        f"{M}.weight_scale": swizzled(weight.scales) if swizzles else weight.scales,
        f"{M}.input_scale": WHOLE,
    }
    source = one_layer(tmp_path, None if in_own_file else MODELOPT | switches, tensors)
    if in_own_file:
        own = {"quantization": {"quant_algo": "NVFP4"}} | switches
        (source / "hf_quant_config.json").write_text(json.dumps(own))
    assert np.array_equal(
        fp8.dequantize(checkpoint.open(source)[f"{M}.weight"]), weight.values * WHOLE
    )
    assert checkpoint.check(source, loader="vllm").verdicts == {"vllm": "unverified"}


@pytest.mark.parametrize(
    ("algorithm", "tensors", "wanted"),
    [
        ("W4A16_MXFP4", IN_MX, MX.values),
        ("W4A8_MXFP4_FP8", IN_MX, MX.values),
        ("W4A8_MXFP4_FP8", IN_MX | {f"{M}.input_scale": WHOLE}, MX.values),
        ("W4A8_NVFP4_FP8", IN_NV | {f"{M}.input_scale": WHOLE}, NV.values * WHOLE),
    ],
)
def test_modelopts_fp4_with_wider_inputs(algorithm, tensors, wanted, tmp_path):
    source = one_layer(tmp_path / "in", MODELOPT | {"quant_algo": algorithm}, tensors)
    assert_equal(dequantized(source, tmp_path / "plain"), {f"{M}.weight": wanted})
    assert checkpoint.check(source, loader="vllm").verdicts == {"vllm": "unverified"}
    if "A8" in algorithm:
        with pytest.raises(checkpoint.CheckpointError, match="FP8 activations"):
            checkpoint.convert(source, tmp_path / "out", dialect="compressed-tensors")


@pytest.mark.parametrize(("inputs", "bits"), [({}, None), ({"act_bits": 4}, 4)])
def test_auto_rounds_inputs_are_wide_unless_it_says_otherwise(inputs, bits, tmp_path):
    source = one_layer(tmp_path / "in", AUTO_ROUND | inputs, IN_PACKED_MX)
    out = checkpoint.convert(source, tmp_path / "out", dialect="compressed-tensors").out
    (group,) = config_of(out)["quantization_config"]["config_groups"].values()
    assert (group["input_activations"] or {}).get("num_bits") == bits


def single_file(folder, tensors, **headers):
    metadata = {key: json.dumps(value) for key, value in headers.items()}
    save_file({n: t.clone() for n, t in tensors.items()}, folder / "in.safetensors", metadata)
    return folder / "in.safetensors"


@pytest.mark.parametrize("lists_layers", [False, True])
def test_modelopts_export_for_deployment_has_an_unknown_layout(lists_layers, tmp_path):
    weight = nvfp4(128, 128)
    tensors = IN_NV | {f"{M}.weight": weight.codes, f"{M}.weight_scale": weight.scales}
    listed = (
        {"_quantization_metadata": {"layers": {M: {"format": "nvfp4"}}}} if lists_layers else {}
    )
    source = single_file(
        tmp_path, tensors | {f"{M}.input_scale": WHOLE}, quantization_config=MODELOPT, **listed
    )
    with pytest.raises(checkpoint.CheckpointError, match="may swizzle"):
        checkpoint.open(source)
    assert checkpoint.check(source).ok


@pytest.mark.parametrize(
    ("listed", "options", "refusal"),
    [
        (["q", "stale"], {}, None),
        (["other.a.q"], {}, "order of these"),
        (["a.q"], {"convrot": True}, "convrot"),
    ],
)
def test_comfyuis_list_of_layers_is_followed_or_refused(listed, options, refusal, tmp_path):
    codes, scales = torch.randn(128, 128).to(torch.float8_e4m3fn), mxfp4(128, 128).scales
    layers = {module: {"format": "mxfp8"} | options for module in listed}
    tensors = {"a.q.weight": codes, "a.q.weight_scale": swizzled(scales)}
    source = single_file(tmp_path, tensors, _quantization_metadata={"layers": layers})
    if refusal:
        with pytest.raises(checkpoint.CheckpointError, match=refusal):
            checkpoint.open(source)
    else:
        wanted = codes.float() * (2 ** (scales.float() - 127)).repeat_interleave(32, 1)
        assert np.array_equal(fp8.dequantize(checkpoint.open(source)["a.q.weight"]), wanted)


def test_scales_of_undeclared_experts_are_not_taken_for_parameters(tmp_path):
    source, _ = in_form("MXFP4 experts left among NVFP4", tmp_path)
    edit_config(source, moe_quant_algo=None)
    assert checkpoint.check(source, loader="transformers").verdicts == {
        "transformers": "unverified"
    }


@pytest.mark.parametrize("scheme", ["tensor", "nvfp4"])
def test_what_we_write_opens_although_a_layer_has_further_parameters(scheme, tmp_path):
    tensors = {"fc.weight": torch.randn(32, 32), "fc.gain": torch.randn(32)}
    out = tmp_path / "out.safetensors"
    checkpoint.quantize(single_file(tmp_path, tensors), out, scheme=scheme)
    assert checkpoint.open(out)["fc.gain"].tolist() == tensors["fc.gain"].tolist()
    assert "fc.gain" in {finding.tensor for finding in checkpoint.check(out).findings}
