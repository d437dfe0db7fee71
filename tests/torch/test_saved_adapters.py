"""An adapter from a quantized model, wherever it goes: back onto it, dequantized, or merged."""

import copy
import functools
import subprocess
import sys
from typing import NamedTuple

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close

import fp8kit as fp8
from fp8kit.torch import load
from fp8kit.torch._model import adapters

from support import models
from support.checkpoints import files_in, tensors_in

# peft only warns of tensors and settings that it finds no place for.
pytestmark = pytest.mark.filterwarnings("error:.*(adapter keys|match|unexpected keyword)")

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LINEAR_ATTENTION = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
}
# Each type of model, with its settings and those of `quantize`.
KINDS = {
    "llama": ({"attention_bias": True}, {"include": "lm_head"}),
    "qwen2": ({}, {"include": "lm_head", "scheme": "nvfp4"}),
    "qwen3_moe": (EXPERTS | {"mlp_only_layers": [0]}, {}),
    "mixtral": ({"num_local_experts": 3}, {"scheme": "mxfp4"}),
    "qwen3_5_moe_text": (EXPERTS | LINEAR_ATTENTION | {"shared_expert_intermediate_size": 32}, {}),
    "llama4_text": ({"num_local_experts": 3, "intermediate_size_mlp": 96}, {}),
}
MLP = ["gate_proj", "up_proj", "down_proj"]
UNEVEN = {
    "target_modules": MLP,
    "rank_pattern": {"experts.1.up_proj": 3, "down_proj": 2},
    "alpha_pattern": {"gate_proj": 20, "experts.2.down_proj": 3},
    "exclude_modules": ["experts.0.gate_proj"],
}
ADAPTERS = {
    "rslora": ("qwen3_moe", {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": ("qwen3_moe", UNEVEN),
    "up alone": ("qwen3_moe", {"target_modules": ["up_proj"], "lora_dropout": 0.1}),
    "no experts": ("qwen3_moe", {"target_modules": MLP, "exclude_modules": r".*\.experts\..*"}),
    "fp4": ("mixtral", {"target_modules": ["w3", "w2"], "layers_to_transform": [1]}),
    "qwen3.5": (
        "qwen3_5_moe_text",
        {"target_modules": "all-linear", "modules_to_save": ["lm_head"]},
    ),
    "transposed": ("llama4_text", UNEVEN),
}


class Base(NamedTuple):
    folder: object
    quantized: object
    dequantized: object

    def narrow(self):
        return copy.deepcopy(self.quantized)

    def wide(self):
        return copy.deepcopy(self.dequantized)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    @functools.cache
    def base(kind):
        folder, (sizes, options) = tmp_path_factory.mktemp(kind), KINDS[kind]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES | sizes)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "source")
        fp8.checkpoint.quantize(folder / "source", narrow := folder / "narrow", **options)
        fp8.checkpoint.dequantize(narrow, folder / "wide", dtype="float32")
        return Base(narrow, load(narrow), models.load(folder / "wide", dtype=torch.float32))

    return base


def trained(model):
    """Give all that would train other values, as training does."""
    torch.manual_seed(0)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += torch.randn_like(parameter) * 0.05
    return model.eval()


def adapted(model, **settings):
    return trained(peft.get_peft_model(model, peft.LoraConfig(**copy.deepcopy(settings))))


def reloaded(make, folder):
    """The logits of a model with this adapter, by peft's loader and by transformers'."""
    yield models.logits(peft.PeftModel.from_pretrained(make(), folder))
    (model := make()).load_adapter(str(folder))
    yield models.logits(model)


def assert_loads_on_both(base, folder, model):
    wanted = models.logits(model)
    assert (wanted - models.logits(base.quantized)).abs().max() > 1e-3
    for found in (*reloaded(base.narrow, folder), *reloaded(base.wide, folder)):
        assert_close(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_of_experts_computes_the_same_everywhere(bases, name, tmp_path):
    kind, settings = ADAPTERS[name]
    base = bases(kind)
    (model := adapted(base.narrow(), **settings)).save_pretrained(folder := tmp_path / "adapter")
    assert_loads_on_both(base, folder, model)

    again = peft.PeftModel.from_pretrained(base.narrow(), folder, is_trainable=True)
    assert_close(
        *({n: p for n, p in m.named_parameters() if p.requires_grad} for m in (again, model))
    )
    assert again.peft_config["default"].lora_dropout == settings.get("lora_dropout", 0)

    fp8.checkpoint.quantize(base.folder, tmp_path / "merged", adapter=folder)
    merged = load(tmp_path / "merged")
    for path, layer in model.get_base_model().named_modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            change = merged.get_submodule(path).weight - layer.base_layer.weight
            update = layer.get_delta_weight("default").detach()
            assert abs((change * update).sum() / update.square().sum() - 1) < 0.1, path
        elif hasattr(layer, "scaled") and "base_layer" not in path:
            assert torch.equal(merged.get_submodule(path).weight + 0, layer.weight + 0), path


@pytest.mark.parametrize("name", ["rslora", "up alone", "dora"])
def test_an_adapter_from_an_earlier_release_loads_whole(bases, name, tmp_path):
    """Those releases saved the config and the matrices as they are in memory."""
    kind, settings = ADAPTERS.get(name, ("qwen3_moe", {"target_modules": MLP, "use_dora": True}))
    base = bases(kind)
    model = peft.get_peft_model(base.narrow(), peft.LoraConfig(**settings, inference_mode=True))
    for key, parameter in model.named_parameters():
        parameter.requires_grad_("default" in key)
    state = peft.get_peft_model_state_dict(trained(model))
    assert any(".experts.1.up_proj.lora_A" in key for key in state)
    model.peft_config["default"].save_pretrained(tmp_path)
    safetensors.torch.save_file(state, tmp_path / "adapter_model.safetensors")
    assert all(torch.equal(x, models.logits(model)) for x in reloaded(base.narrow, tmp_path))
    if name == "up alone":  # saving it again is the upgrade
        peft.PeftModel.from_pretrained(base.narrow(), tmp_path).save_pretrained(tmp_path / "new")
        assert_loads_on_both(base, tmp_path / "new", model)


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_experts_take_several_adapters(bases, tmp_path):
    base, wanted = bases("qwen3_moe"), {}
    for name in "patterns", "up alone":
        (model := adapted(base.narrow(), **ADAPTERS[name][1])).save_pretrained(tmp_path / name)
        wanted[name] = models.logits(model)
    in_peft = peft.PeftModel.from_pretrained(base.narrow(), tmp_path / "patterns", "first")
    (in_transformers := base.narrow()).load_adapter(str(tmp_path / "patterns"), "first")
    for model in in_peft, in_transformers:
        model.load_adapter(str(tmp_path / "up alone"), "second")
        for adapter, logits in zip(("first", "second"), wanted.values(), strict=True):
            model.set_adapter(adapter)
            assert_close(models.logits(model.eval()), logits)
    in_peft.save_pretrained(tmp_path / "both")
    assert_loads_on_both(base, tmp_path / "both" / "second", in_peft)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.LoraConfig(target_modules=MLP, use_dora=True), "DoRA on .*experts.0"),
        (peft.LoHaConfig(target_modules=MLP), "LOHA on .*experts.0"),
        (peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"]), "1.mlp in `modules_"),
        (peft.LoraConfig(target_modules=["q_proj"], modules_to_save=MLP), "gate_proj in `modules_"),
        (peft.LoraConfig(target_parameters=["experts.down_proj"]), "is for stacked experts"),
    ],
)
def test_what_stacks_cannot_hold_is_refused_before_training(bases, config, cause):
    with pytest.raises(ValueError, match=cause):
        peft.get_peft_model(bases("qwen3_moe").narrow(), config)


def test_an_adapter_that_went_on_training_on_stacks_is_merged_but_not_cut_to_fit(bases, tmp_path):
    base = bases("qwen3_moe")
    adapted(base.narrow(), target_modules=MLP, task_type="CAUSAL_LM").save_pretrained(tmp_path)
    model = trained(peft.PeftModel.from_pretrained(base.wide(), tmp_path, is_trainable=True))
    model.peft_config["default"].base_model_name_or_path = None
    model.save_pretrained(folder := tmp_path / "further", save_embedding_layers=False)
    with pytest.raises(ValueError, match="is for stacked experts"):
        peft.PeftModel.from_pretrained(base.narrow(), folder)
    with pytest.raises(ValueError, match="is for stacked experts"):
        base.narrow().load_adapter(str(folder))
    fp8.checkpoint.quantize(base.folder, tmp_path / "merged", adapter=folder)
    wanted = model.merge_and_unload().model.layers[1].mlp.experts.gate_up_proj[2, 32:]
    found = load(tmp_path / "merged").model.layers[1].mlp.experts[2].up_proj.weight
    assert (found - wanted).norm() < 0.08 * wanted.norm()


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_quantized_layers_in_modules_to_save_train_as_wide_ones_do(bases, kind, tmp_path):
    base = bases(kind)
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "v_proj", "mlp"]}
    gradients = []
    for make in base.wide, base.narrow:
        torch.manual_seed(0)
        model = adapted(make(), **settings)
        model(models.TOKENS, labels=models.TOKENS).loss.backward()
        gradients.append({n: p.grad for n, p in model.named_parameters() if p.requires_grad})
    assert_close(*gradients, rtol=1e-3, atol=1e-5)
    with model.disable_adapter():
        assert_close(models.logits(model), models.logits(base.quantized))
    model.save_pretrained(folder := tmp_path / "adapter")
    assert_loads_on_both(base, folder, model)


@pytest.mark.parametrize(("kind", "size"), [("llama", 5e-5), ("qwen2", 5e-4)])
def test_a_small_change_to_a_copy_survives_merging(bases, kind, size, tmp_path):
    """The change is far below the step between codes, so rounding to nearest would lose it."""
    base = bases(kind)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    head = (model := peft.get_peft_model(base.narrow(), config)).lm_head.weight
    torch.manual_seed(0)
    head.data += (change := torch.randn_like(head).sign() * size)
    model.save_pretrained(tmp_path / "a")
    summary = fp8.checkpoint.quantize(base.folder, tmp_path / "merged", adapter=tmp_path / "a")
    moved = load(tmp_path / "merged").lm_head.weight - base.quantized.lm_head.weight
    share = ((moved * change).sum() / change.square().sum()).item()
    assert share == pytest.approx(1, abs=0.15)
    assert summary.survived["lm_head.weight"] == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_the_quantized_copies_that_earlier_releases_saved_load(bases, kind, tmp_path):
    base, layer = bases(kind), "model.layers.0.self_attn.v_proj"
    model = adapted(base.narrow(), target_modules=["q_proj"])
    model.save_pretrained(tmp_path)
    frozen = trained(model.get_base_model().get_submodule(layer).requires_grad_())  # its bias
    state = peft.get_peft_model_state_dict(model)
    state |= frozen.state_dict(prefix=f"base_model.model.{layer}.")
    safetensors.torch.save_file(state, tmp_path / "adapter_model.safetensors")
    peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[layer]).save_pretrained(tmp_path)
    for found in reloaded(base.narrow, tmp_path):
        assert_close(found, models.logits(model), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_lora_on_a_quantized_head_is_saved_without_the_heads_codes(bases, tmp_path):
    base = bases("qwen2")
    (model := adapted(base.narrow(), target_modules=["lm_head"])).save_pretrained(tmp_path / "a")
    assert_loads_on_both(base, tmp_path / "a", model)
    summary = fp8.checkpoint.quantize(base.folder, tmp_path / "merged", adapter=tmp_path / "a")
    assert summary.survived == {"lm_head.weight": pytest.approx(1, abs=0.1)}


def run_trainer(model, folder, resume=None):
    options = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, learning_rate=1e-2, use_cpu=True, disable_tqdm=True
    )
    rows = [{"input_ids": row, "labels": row} for row in models.TOKENS]
    transformers.Trainer(model, options, train_dataset=rows).train(resume)
    return model.eval()


@pytest.mark.parametrize("add_adapter", [False, True])
def test_trainer_saves_checkpoints_and_resumes(bases, add_adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = bases("qwen3_moe")
    config = peft.LoraConfig(target_modules=MLP, use_rslora=True, modules_to_save=["o_proj"])
    if add_adapter:
        (model := base.narrow()).add_adapter(copy.deepcopy(config))
    else:
        model = peft.get_peft_model(base.narrow(), copy.deepcopy(config))
    run_trainer(model, "run")
    assert_loads_on_both(base, last := tmp_path / "run/checkpoint-4", model)
    assert not any("codes" in name for name in tensors_in(last))
    assert not any(str(tmp_path.parent).encode() in data for data in files_in(last).values())
    resumed = run_trainer(peft.get_peft_model(base.narrow(), config), "again", "run/checkpoint-2")
    assert_close(models.logits(resumed), models.logits(model))


def test_only_an_adapter_is_ever_saved(bases, tmp_path):
    base = bases("llama")
    (model := base.narrow()).add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    trained(model).save_pretrained(tmp_path / "adapter")
    assert_loads_on_both(base, tmp_path / "adapter", model)
    model.delete_adapter("default")
    for whole in model, adapted(base.narrow(), target_modules=["q_proj"]).get_base_model():
        with pytest.raises(TypeError, match="cannot save"):
            whole.save_pretrained(tmp_path / "whole")
    assert not (tmp_path / "whole").exists()


@pytest.mark.slow
def test_peft_may_be_imported_after_a_model_is_unpickled(bases, tmp_path):
    torch.save(bases("llama").quantized, tmp_path / "model.pt")
    code = """if True:
        import sys, torch
        model = torch.load(sys.argv[1], weights_only=False)
        assert "peft" not in sys.modules
        import peft
        config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
        assert peft.get_peft_model(model, config).lm_head.weight.requires_grad
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], check=True)


@pytest.mark.parametrize("name", ["rslora", "patterns"])
def test_an_edited_config_means_the_same_on_both_models_or_is_refused(name, bases, tmp_path):
    base = bases(ADAPTERS[name][0])
    (model := adapted(base.narrow(), **ADAPTERS[name][1])).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="load it only onto the quantized model"):
        peft.get_peft_model_state_dict(model)

    def loaded(make, **edits):
        config = peft.LoraConfig.from_pretrained(tmp_path)
        vars(config).update(edits)
        return peft.PeftModel.from_pretrained(make(), tmp_path, config=config)

    with pytest.raises(ValueError, match="has been edited"):
        loaded(base.narrow, **{"lora_alpha": 16} if name == "patterns" else {"target_modules": MLP})
    if name == "patterns":
        assert loaded(base.narrow, lora_dropout=0.3).peft_config["default"].lora_dropout == 0.3
    else:
        narrow, wide = (models.logits(loaded(x, lora_alpha=16)) for x in (base.narrow, base.wide))
        assert_close(narrow, wide, rtol=1e-4, atol=1e-5)
        assert (narrow - models.logits(model)).abs().max() > 1e-3


def test_an_old_peft_is_refused_on_loaded_models_alone(bases, monkeypatch):
    tuner, base = peft.tuners.tuners_utils.BaseTuner, bases("llama")
    monkeypatch.setattr(tuner, "inject_adapter", tuner.inject_adapter)  # to restore it
    monkeypatch.setattr(peft, "__version__", "0.21.0")
    adapters.hook_into_peft()
    adapted(base.wide(), target_modules=["q_proj"])
    with pytest.raises(ImportError, match=r"need peft 0\.22 or later, and this is 0\.21"):
        adapted(base.narrow(), target_modules=["q_proj"])
