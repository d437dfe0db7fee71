"""What `export` writes, against the weights that the trained layers multiply by."""

import copy
import functools

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fp8kit as fp8
from fp8kit.checkpoint import CheckpointError
from fp8kit.torch import Recipe, convert, export, load

from support import models
from support.checkpoints import dequantized, files_in
from support.training import PRESETS

SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def trained(recipe, config=None, skip="lm_head"):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config or transformers.LlamaConfig(**SIZES)
    )
    convert(model, recipe, skip=skip, persistent=True)
    model(models.TOKENS, labels=models.TOKENS).loss.backward()
    for parameter in model.parameters():
        parameter.data *= 0.9  # so that a history differs from the weights at hand
    return model.eval()


@pytest.mark.parametrize("name", PRESETS)
def test_the_checkpoint_computes_what_was_trained(name, tmp_path):
    model = trained(Recipe.of(name, input=None), skip=["lm_head", "o_proj"])
    summary = export(model, tmp_path)
    assert summary.skipped["model.layers.0.self_attn.o_proj.weight"] == "not trained in FP8"
    stored, identity = fp8.checkpoint.open(tmp_path), torch.eye(128)
    for layer in ("self_attn.q_proj", "self_attn.k_proj", "mlp.up_proj"):
        used = model.get_submodule(f"model.layers.0.{layer}")(identity).T
        assert (
            fp8.dequantize(stored[f"model.layers.0.{layer}.weight"]) == used.detach().numpy()
        ).all()
    torch.testing.assert_close(models.logits(load(tmp_path)), models.logits(model))
    verdicts = fp8.checkpoint.check(tmp_path, rehearse=True).verdicts
    assert verdicts == {"transformers": "loads", "vllm": "loads"}
    torch.testing.assert_close(models.logits(models.load(tmp_path)), models.logits(model))


@pytest.mark.parametrize("name", ["current", "rowwise"])
def test_by_default_both_loaders_keep_the_trained_values(name, tmp_path):
    summary = export(trained(name).bfloat16(), tmp_path)
    assert summary.warnings == ()
    assert fp8.checkpoint.check(tmp_path).verdicts == {"transformers": "loads", "vllm": "loads"}
    found = models.load(tmp_path).state_dict()
    assert all(torch.equal(found[name], x) for name, x in dequantized(tmp_path).items())


@pytest.mark.parametrize("name", ["current", "blockwise"])
def test_experts(name, tmp_path):
    config = transformers.Qwen3MoeConfig(
        **SIZES, moe_intermediate_size=128, num_experts=4, num_experts_per_tok=2
    )
    model = trained(name, config)
    assert sum(".experts." in weight for weight in export(model, tmp_path).changed) == 12
    convert(model, Recipe.of(name, input=None), skip="lm_head")
    torch.testing.assert_close(models.logits(load(tmp_path)), models.logits(model))


def test_what_loaders_would_change_is_said(tmp_path):
    with pytest.warns(UserWarning, match="lm_head.*is stored wide"):
        summary = export(trained("rowwise", skip=()).bfloat16(), tmp_path / "a")
    assert [finding.code for finding in summary.warnings] == ["stored-wide"]
    summary = export(trained("current"), tmp_path / "b", dialect="fp8")
    assert "rounded-again" in {finding.code for finding in summary.warnings}
    convert((apart := trained("nvfp4")).model.layers[0].mlp.up_proj, "nvfp4")
    with pytest.raises(CheckpointError, match="one tensor scale"):
        export(apart, tmp_path / "c", weights_only=True)
    with pytest.raises(CheckpointError, match="loaders take the weights of"):
        export(trained(Recipe("tile", "tile", "tile")), tmp_path / "c")


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("how", ["compiled", "checkpointed"])
def test_wrappers_leave_no_trace(how, inside, tmp_path):
    model = trained("delayed")
    export(model, tmp_path / "a")
    compiled = functools.partial(torch.compile, backend="aot_eager")
    wrap = compiled if how == "compiled" else checkpoint_wrapper
    if inside:
        model.model.layers[0] = wrap(model.model.layers[0])
    export(model if inside else nn.DataParallel(wrap(model)), tmp_path / "b")
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()


def test_a_tied_head_that_was_trained_is_named(tmp_path):
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    summary = export(trained("blockwise", config, skip=()), tmp_path)
    (finding,) = (f for f in summary.warnings if f.code == "stored-wide")
    assert "lm_head" in str(finding)


def test_a_plain_module_whose_experts_are_layers(tmp_path):
    expert = nn.ModuleDict({n: nn.Linear(128, 128, False) for n in ("gate_proj", "up_proj")})
    model = nn.ModuleDict({"mlp": nn.ModuleDict({"experts": nn.ModuleList([expert])})})
    expert.up_proj.weight.data *= 3
    for recipe, out in ("blockwise", "a.safetensors"), (Recipe(None, "tensor", None), "folder"):
        with pytest.raises(CheckpointError, match="ModuleDict is no model of transformers"):
            export(convert(model, recipe), tmp_path / out)
    export(model, file := tmp_path / "a.safetensors")
    for leaf, layer in expert.items():
        stored = fp8.dequantize(fp8.checkpoint.open(file)[f"mlp.experts.0.{leaf}.weight"])
        assert (stored == layer(torch.eye(128)).T.detach().numpy()).all()


def test_overwrite_keeps_the_tokenizer_and_the_config_has_no_path(tmp_path):
    model = trained("rowwise")
    export(model, tmp_path)
    kept = dict.fromkeys(["tokenizer.json", "chat_template.jinja", "processor_config.json"], b"{}")
    for name in [*kept, "pytorch_model.bin"]:
        (tmp_path / name).write_text("{}")
    model.config.teacher = {"_name_or_path": "/home/ada/teacher"}
    export(model, tmp_path, overwrite=True)
    found = files_in(tmp_path)
    assert found.items() > kept.items()
    assert "pytorch_model.bin" not in found
    assert b"/home/ada" not in found["config.json"]


MIXTURE = transformers.Qwen3MoeConfig(
    **SIZES, moe_intermediate_size=64, num_experts=4, num_experts_per_tok=2
)
WEIGHTS_ALONE = Recipe.of("nvfp4", input=None, gradient=None)


def assert_loads(summary, folder, has_experts=False):
    """transformers loses the tensor scales of any NVFP4 experts, which therefore need `force`."""
    verdicts = fp8.checkpoint.check(folder).verdicts
    assert verdicts["vllm"] != "fails"
    assert verdicts["transformers"] == ("fails" if has_experts else "loads")
    codes = {finding.code for finding in summary.warnings}
    assert not codes & {"weights-only", "rounded-again", "activations-changed", "stored-wide"}


@pytest.mark.parametrize(
    ("recipe", "config"),
    [(WEIGHTS_ALONE, None), (WEIGHTS_ALONE, MIXTURE), (Recipe(None, "nvfp4", None), None)],
    ids=["squares", "experts", "rows"],
)
def test_nvfp4_weights_give_the_trained_logits(recipe, config, tmp_path):
    model = trained(recipe, config)
    model.model.layers[0].self_attn.k_proj.weight.data *= 3.3  # after the last forward pass
    assert_loads(export(model, tmp_path, force=bool(config)), tmp_path, config)
    stored = fp8.checkpoint.open(tmp_path)
    fused = [stored[f"model.layers.0.self_attn.{each}_proj.weight"] for each in "qkv"]
    assert len({float(each.tensor_scale) for each in fused}) == 1
    assert fused[0].scheme == fp8.Scheme.of("nvfp4")
    torch.testing.assert_close(models.logits(load(tmp_path)), models.logits(model))


def input_scales(folder):
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    ending = ".input_global_scale"
    return {n.removesuffix(ending): 1 / x.item() for n, x in stored.items() if n.endswith(ending)}


@pytest.mark.parametrize("config", [None, MIXTURE], ids=["dense", "experts"])
def test_trained_nvfp4_inputs_get_their_scales(config, tmp_path):
    model, seen = trained("nvfp4", config), {}
    for name, module in model.named_modules():
        if name.endswith(("_proj", "experts")):
            module.register_forward_pre_hook(lambda _, x, name=name: seen.update({name: x[0]}))
    expected = models.logits(model)
    assert_loads(summary := export(model, tmp_path, force=bool(config)), tmp_path, config)
    scales = input_scales(tmp_path)
    assert len(scales) == len(summary.changed)
    for name, scale in scales.items():
        if not (config and name.endswith("down_proj")):
            amax = (
                seen[name.partition(".experts")[0] + ".experts" * ("experts" in name)].abs().max()
            )
            assert 2 * amax <= scale * 2688 < 8 * amax
    served, wide_inputs = (models.logits(load(tmp_path, activations=x)) for x in (True, False))
    assert (served - expected).norm() < 2 * (wide_inputs - expected).norm()


@pytest.mark.parametrize("config", [None, MIXTURE], ids=["dense", "experts"])
def test_inputs_that_other_weights_had_give_no_scale(config, tmp_path):
    model = trained("nvfp4", config, skip=["lm_head", *["self_attn"] * bool(config)])
    with pytest.raises(CheckpointError, match="has had no input since"):
        export(copy.deepcopy(model), tmp_path / "a", force=bool(config))
    models.logits(model := copy.deepcopy(model))
    export(model, tmp_path / "a", force=bool(config), dry_run=True)
    model.model.embed_tokens.load_state_dict(model.model.embed_tokens.state_dict())
    with pytest.raises(CheckpointError, match="has had no input since"):
        export(model, tmp_path / "a", force=bool(config))
    export(model, tmp_path / "b", weights_only=True, force=bool(config))
    assert not input_scales(tmp_path / "b")


def test_a_mix_of_nvfp4_fp8_and_wide_layers(tmp_path):
    model = trained("nvfp4")
    convert(model.model.layers[0].self_attn, "rowwise")
    convert(model.model.layers[0].mlp.down_proj, None)
    summary = export(model, tmp_path)
    assert_loads(summary, tmp_path)
    assert {name.rpartition(".")[2] for name in input_scales(tmp_path)} == {"gate_proj", "up_proj"}
    convert(model.model.layers[0].self_attn, Recipe.of("rowwise", input=None))
    convert(model.model.layers[0].mlp, WEIGHTS_ALONE, skip="down_proj")
    torch.testing.assert_close(models.logits(load(tmp_path)), models.logits(model))


def test_converting_after_adding_an_adapter_shares_the_scales_too(tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    merged = convert(model, WEIGHTS_ALONE, skip=["lm_head", "lora_?"]).merge_and_unload().eval()
    export(merged, tmp_path)
    torch.testing.assert_close(models.logits(load(tmp_path)), models.logits(merged))
