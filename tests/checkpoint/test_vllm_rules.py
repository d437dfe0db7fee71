"""The rules for vLLM and SGLang. `test_vllm_loading.py` compares the former with vLLM itself."""

import json
import subprocess
import sys

import pytest
import torch

from fp8kit import checkpoint
from fp8kit.checkpoint._model import vllm

from support.checkpoints import config_of, edit_config, tensors_in, write_llama, write_model
from support.commands import command

pytestmark = pytest.mark.usefixtures("fragments")

DOWN = "model.layers.0.mlp.down_proj"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BERT = "bert.encoder.layer.0"


def judged(path, loader="vllm"):
    """The verdict, and the codes of the faults."""
    report = checkpoint.check(path, loader=loader)
    assert all(finding.cause and finding.remedy for finding in report.findings)
    return report.verdicts[loader], {f.code for f in report.findings if f.severity == "fault"}


def wide(folder, architecture, model_type, modules, **settings):
    tensors = {f"{module}.weight": torch.ones(128, 128) for module in modules}
    config = {"architectures": [architecture], "model_type": model_type, **settings}
    return write_model(folder, tensors, config)


def one_layer(folder, architecture, quantization, module=DOWN, model_type="llama", **scales):
    tensors = {f"{module}.{name}": torch.ones(shape) for name, shape in scales.items()}
    tensors[f"{module}.weight"] = torch.ones(256, 256).to(torch.float8_e4m3fn)
    config = {"architectures": [architecture], "model_type": model_type}
    return write_model(folder, tensors, config | {"quantization_config": quantization})


def llama(folder, architecture="LlamaForCausalLM", **options):
    checkpoint.quantize(write_llama(folder / "in", layers=1), folder / "out", **options)
    config = config_of(folder / "out") | {"architectures": [architecture]}
    (folder / "out" / "config.json").write_text(json.dumps(config))
    return folder / "out"


def test_every_line_of_the_table_is_whole():
    table = vllm.survey()
    assert len(table.lines) >= 100
    assert vllm.form_of("compressed-tensors", "channel", "weight_scale", "dynamic") in table.forms
    for name, line in table.lines.items():
        assert vllm.family_of(name) in table.families
        for marks in json.loads(line)[2].get("forms", {}).values():
            assert len(marks) == len(table.forms)


def test_the_rules_need_no_torch(tmp_path):
    script = (
        "import sys; from fp8kit import checkpoint as c; c.quantize(*sys.argv[1:]);"
        "assert c.check(sys.argv[2], loader='vllm').ok and 'torch' not in sys.modules"
    )
    source = write_llama(tmp_path / "in", layers=1)
    subprocess.run([sys.executable, "-c", script, source, tmp_path / "out"], check=True)


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({}, "loads"),
        ({"scheme": "block"}, "loads"),
        ({"scheme": "block", "dialect": "fp8"}, "loads"),
        ({"scheme": "tensor", "dialect": "fp8"}, "fails"),
        ({"scheme": "nvfp4"}, "loads"),
        ({"scheme": "mxfp4"}, "loads"),
    ],
)
def test_llama(tmp_path, options, verdict):
    assert judged(llama(tmp_path, **options))[0] == verdict


@pytest.mark.parametrize(("skip", "verdict"), [((), "fails"), ("wk", "unverified")])
def test_fp4_does_not_fail_for_a_layer_that_is_left_wide(tmp_path, skip, verdict):
    modules = [DOWN, "model.layers.0.self_attn.indexer.wk"]
    source = wide(tmp_path / "in", "DeepseekV32ForCausalLM", "deepseek_v32", modules)
    checkpoint.quantize(source, tmp_path / "out", scheme="mxfp4", skip=skip, force=True)
    assert judged(tmp_path / "out")[0] == verdict


def test_fp4_in_a_float16_model_is_unverified(tmp_path):
    out = llama(tmp_path, scheme="mxfp4")
    (out / "config.json").write_text(json.dumps(config_of(out) | {"dtype": "float16"}))
    assert judged(out) == ("unverified", set())


@pytest.mark.parametrize("loader", ["vllm", "sglang"])
def test_an_unknown_architecture_is_unverified(tmp_path, loader):
    done = command("check", llama(tmp_path, "NewForCausalLM"), "--loader", loader, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdicts"]) == (0, {loader: "unverified"})
    assert any("Serve it with" in finding["remedy"] for finding in report["findings"])


def test_a_layer_that_was_not_rehearsed_is_unverified(tmp_path):
    one_layer(tmp_path, "LlamaForCausalLM", FP8, "model.layers.0.extra", weight_scale=())
    assert judged(tmp_path) == ("unverified", set())


@pytest.mark.parametrize(
    ("architecture", "model_type", "settings"),
    [
        ("T5ForConditionalGeneration", "t5", {"is_encoder_decoder": True}),
        ("DistilBertModel", "distilbert", {}),
    ],
)
def test_an_architecture_that_vllm_lacks_fails(tmp_path, architecture, model_type, settings):
    wide(tmp_path, architecture, model_type, [], **settings)
    assert judged(tmp_path) == ("fails", {"unsupported-model"})


@pytest.mark.parametrize("dialect", ["compressed-tensors", "fp8"])
def test_berts_fused_layer_is_skipped_under_its_own_name(tmp_path, dialect):
    modules = [f"{BERT}.attention.self.{leaf}" for leaf in ("query", "key", "value")]
    modules += [f"{BERT}.output.dense", "bert.pooler.dense"]
    source = wide(tmp_path / "in", "BertForSequenceClassification", "bert", modules)
    out = tmp_path / "out"
    result = checkpoint.quantize(source, out, dialect=dialect, skip="query", force=True)
    assert set(result.changed) == {f"{BERT}.output.dense.weight"}
    assert judged(out) == ("loads", set())

    for key, entries in config_of(out)["quantization_config"].items():
        if isinstance(entries, list):
            edit_config(out, **{key: [e for e in entries if "qkv_proj" not in str(e)]})
    assert judged(out) == ("fails", {"not-on-skip-list"})


def test_a_layer_without_a_place_for_a_scale(tmp_path):
    architecture = "BertForSequenceClassification"
    one_layer(tmp_path, architecture, FP8, "bert.pooler.dense", "bert", weight_scale=())
    assert judged(tmp_path) == ("fails", {"no-place-for-scale"})


def test_mistral3_takes_the_names_that_llama_does_not(tmp_path):
    def mistral(name, settings, **scales):
        architecture, module = "Mistral3ForConditionalGeneration", f"language_model.{DOWN}"
        return one_layer(tmp_path / name, architecture, settings, module, "mistral3", **scales)

    static = FP8 | {"activation_scheme": "static", "weight_block_size": None}
    scales = {"weight_scale_inv": (), "activation_scale": ()}
    assert judged(mistral("tensor", static, **scales)) == ("loads", set())
    one_layer(tmp_path / "llama", "LlamaForCausalLM", static, **scales)
    assert judged(tmp_path / "llama") == ("fails", {"unsupported-form"})
    blocks = mistral("block", FP8 | {"weight_block_size": [128, 128]}, weight_scale_inv=(2, 2))
    assert judged(blocks) == ("fails", {"unsupported-form"})


@pytest.mark.parametrize(
    ("architecture", "model_type", "module", "verdict"),
    [
        ("DeepseekV4ForCausalLM", "deepseek_v4", "layers.0.attn.wq_b", "loads"),
        ("LlamaForCausalLM", "llama", DOWN, "fails"),
    ],
)
def test_scales_called_scale(tmp_path, architecture, model_type, module, verdict):
    settings = FP8 | {"weight_block_size": [128, 128]}
    one_layer(tmp_path, architecture, settings, module, model_type, scale=(2, 2))
    assert judged(tmp_path)[0] == verdict


@pytest.mark.parametrize("loader", ["vllm", "sglang"])
def test_configs_that_raise(tmp_path, loader):
    def judge(name, settings, **scales):
        return judged(one_layer(tmp_path / name, "Qwen3ForCausalLM", settings, **scales), loader)

    assert judge("bare", {"quant_method": "fp8"}, weight_scale=())[1] == {"incomplete-config"}
    static = FP8 | {"activation_scheme": "static", "weight_block_size": [128, 128]}
    faults = judge("static", static, weight_scale_inv=(2, 2), input_scale=())[1]
    assert faults == {"unsupported-scheme"}
    weights = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 128}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    assert judge("group", settings, weight_scale=(256, 2))[1] == {"unsupported-scheme"}


def test_modelopts_list_matches_substrings(tmp_path):
    ignored = ["lm_head", "model.layers.1"]
    settings = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ignored}
    for layer, expected in ((2, ("loads", set())), (10, ("fails", {"wrongly-skipped"}))):
        module, scales = DOWN.replace("0", str(layer)), {"weight_scale": (), "input_scale": ()}
        one_layer(tmp_path, "LlamaForCausalLM", settings, module, **scales)
        assert judged(tmp_path) == expected


@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4"])
def test_weights_only_mx_is_a_warning(tmp_path, scheme):
    report = checkpoint.check(llama(tmp_path, scheme=scheme, weights_only=True), loader="vllm")
    assert [(f.code, f.severity) for f in report.findings] == [("activations-quantized", "warning")]


def test_routers_and_experts(tmp_path):
    mlp, out = "model.layers.0.mlp", tmp_path / "out"
    experts = [f"{mlp}.experts.{n}.{x}_proj" for n in (0, 1) for x in ("gate", "up", "down")]
    source = wide(tmp_path / "in", "Qwen3MoeForCausalLM", "qwen3_moe", [f"{mlp}.gate", *experts])
    checkpoint.quantize(source, out, dialect="fp8", force=True)
    assert judged(out) == ("loads", set())

    name = f"{experts[-1]}.weight"
    tensors = tensors_in(out) | {name: torch.ones(128, 128)}
    del tensors[f"{name}_scale_inv"]
    assert "partly-fused" in judged(write_model(tmp_path / "half", tensors, config_of(out)))[1]
    # transformers' router is no Linear, and vLLM's is.
    edit_config(out, ignored_layers=["lm_head"], modules_to_not_convert=["lm_head"])
    assert judged(out) == ("fails", {"not-on-skip-list"})


@pytest.mark.parametrize(
    ("architecture", "options", "expected"),
    [
        ("LlamaForCausalLM", {}, ("unverified", set())),
        ("LlamaForCausalLM", {"dialect": "fp8"}, ("fails", {"scale-name"})),
        ("LlamaForCausalLM", {"dialect": "fp8", "scheme": "tensor"}, ("unverified", set())),
        ("Qwen3ForCausalLM", {"dialect": "fp8", "skip": "q_proj"}, ("unverified", set())),
        ("Qwen3ForCausalLM", {"dialect": "fp8", "scheme": "tensor"}, ("fails", {"scale-name"})),
        ("LlamaForCausalLM", {"scheme": "mxfp8"}, ("unverified", set())),
        (
            "LlamaForCausalLM",
            {"scheme": "block", "weights_only": True},
            ("fails", {"unsupported-scheme"}),
        ),
    ],
)
def test_sglang(tmp_path, architecture, options, expected):
    out = llama(tmp_path, architecture, **options)
    assert judged(out, "sglang") == expected
    assert "sglang" not in checkpoint.check(out).verdicts


@pytest.mark.parametrize(
    ("architecture", "faults"),
    [
        ("LlamaForCausalLM", set()),
        ("Qwen2ForCausalLM", {"dropped-scale"}),
        ("Qwen3ForCausalLM", {"dropped-scale"}),
    ],
)
def test_sglangs_qwen_drops_the_scales_of_the_cache(tmp_path, architecture, faults):
    out = llama(tmp_path, architecture)
    scales = {f"model.layers.0.self_attn.{x}_scale": torch.ones(1) for x in "kv"}
    cached = write_model(tmp_path / "cached", tensors_in(out) | scales, config_of(out))
    assert judged(cached, "sglang")[1] == set()  # the cache stays wide, and needs no scales
    edit_config(cached, kv_cache_scheme={"num_bits": 8, "type": "float", "strategy": "tensor"})
    assert judged(cached, "sglang")[1] == faults


def test_sglangs_skip_list_takes_parts_of_names_and_no_patterns(tmp_path):
    out = llama(tmp_path, "Qwen3ForCausalLM", dialect="fp8", skip="o_proj")
    for entry, faults in [("o_proj", set()), (".*o_proj", {"not-on-skip-list"})]:
        edit_config(out, ignored_layers=["lm_head", entry])
        assert judged(out, "sglang")[1] == faults
    edit_config(out, ignored_layers=["lm_head", "o_proj", "mlp"])
    assert judged(out, "sglang")[1] == {"wrongly-skipped"}
