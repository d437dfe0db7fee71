"""Merging a LoRA adapter while quantizing, against peft's own merge."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch

import fp8kit as fp8
from fp8kit import checkpoint
from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._files import tiles
from fp8kit.checkpoint._planning import prepare

from support import models, tiny
from support.checkpoints import (
    bytes_in,
    config_of,
    files_in,
    tensors_in,
    write_llama,
)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), shards=2)


@pytest.fixture(scope="module")
def small(llama, tmp_path_factory):
    """An adapter that moves weights by about a hundredth. It leaves out k, a peer of q."""
    folder = tmp_path_factory.mktemp("adapter")
    train(llama, folder, 0.01, target_modules=["q_proj", "v_proj", "down_proj"])
    return folder


def train(source, folder, size, **settings):
    """Save an adapter with random values, and return the model that peft merges from it."""
    torch.manual_seed(0)
    model = models.load(source, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data = torch.randn_like(parameter) * size
    model.save_pretrained(folder, save_embedding_layers=settings.get("bias") == "all")
    return model.merge_and_unload()


def values_in(folder):
    stored = checkpoint.open(folder).items()
    return {
        name: np.float32(fp8.dequantize(x) if isinstance(x, fp8.ScaledArray) else x)
        for name, x in stored
    }


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LlamaForCausalLM", {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 3}),
        (
            "Qwen2ForCausalLM",
            {
                "target_modules": ["q_proj", "down_proj", "embed_tokens"],
                "rank_pattern": {"layers.1.mlp.down_proj": 2},
                "alpha_pattern": {r"0\.self_attn\.q_proj": 32},
                "modules_to_save": ["lm_head", "o_proj", "norm"],
                "bias": "all",
            },
        ),
        ("LlavaForConditionalGeneration", {"target_modules": ["q_proj", "linear_1"]}),
        ("GPT2LMHeadModel", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
def test_a_wide_source_gives_what_pefts_merge_gives(name, settings, tmp_path):
    tiny.build(name).float().save_pretrained(source := tmp_path / "source")
    train(source, tmp_path / "adapter", 0.05, **settings).save_pretrained(tmp_path / "merged")
    options = {"skip": "layers.0" if "GPT2" not in name else "h.0", "force": "GPT2" in name}
    checkpoint.quantize(tmp_path / "merged", tmp_path / "expected", **options)
    summary = checkpoint.quantize(
        source, tmp_path / "found", adapter=tmp_path / "adapter", **options
    )
    expected, found = values_in(tmp_path / "expected"), values_in(tmp_path / "found")
    assert found.keys() == expected.keys()
    for key in found:  # the sums differ in their last bits, which may tip a rare code
        differs = ~np.isclose(found[key], expected[key], rtol=1e-5, atol=1e-7)
        assert differs.mean() <= (1e-3 if key in summary.changed else 0), key
    assert summary.survived.keys() - set(summary.changed)  # some of them stay wide
    assert all(abs(share - 1) < 0.02 for share in summary.survived.values())


def shares_kept(source, result, llama, adapter):
    """Worked out from peft's own updates, for each weight; and which tensors kept their values."""
    model = peft.PeftModel.from_pretrained(models.load(llama, dtype=torch.float32), adapter)
    before, after, shares = values_in(source), values_in(result), {}
    for name, module in model.base_model.model.named_modules():
        if isinstance(module, peft.tuners.lora.Linear):
            update, key = module.get_delta_weight("default").detach().numpy(), f"{name}.weight"
            shares[key] = float(((after[key] - before[key]) * update).sum() / (update**2).sum())
    return shares, {name for name in before if np.array_equal(before[name], after[name])}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((kind, None) for kind in ("channel", "tensor", "block", "mxfp8", "nvfp4", "mxfp4")),
        ("mxfp4", "nvfp4"),
    ],
)
def test_a_small_adapter_survives_in_quantized_weights(
    llama, small, old, new, tmp_path, monkeypatch
):
    monkeypatch.setattr(tiles, "USUAL", 256 * 100)
    checkpoint.quantize(llama, source := tmp_path / "source", scheme=old)
    summary = checkpoint.quantize(source, tmp_path / "a", scheme=new, adapter=small)
    assert set(summary.schemes.values()) == {new or old}
    shares, same = shares_kept(source, tmp_path / "a", llama, small)
    assert summary.survived == pytest.approx(shares, abs=1e-3)
    assert 0.85 < np.mean(list(shares.values())) < 1.1
    assert same == values_in(source).keys() - shares.keys()
    assert checkpoint.check(tmp_path / "a").ok
    # A cluster's workers get the plan as a pickle.
    again = prepare(source, tmp_path / "b", scheme=new, requantize=True, adapter=small)
    again.revised(pickle.loads(pickle.dumps(again.plan))).write()
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")


def test_from_fp8_to_fp4_an_adapter_survives_rounding_to_nearest(llama, small, tmp_path):
    checkpoint.quantize(llama, source := tmp_path / "source")
    summary = checkpoint.quantize(source, tmp_path / "a", scheme={"mlp": "nvfp4"}, adapter=small)
    in_fp4 = [share for name, share in summary.survived.items() if "mlp" in name]
    assert 0.8 < np.mean(in_fp4) < 1.2
    models.assert_transformers_has_its_values(tmp_path / "a", tmp_path / "plain")


@pytest.mark.parametrize("kind", ["tensor", "channel", "block", "nvfp4", "mxfp4"])
def test_a_large_adapter_is_not_clipped_by_the_old_scales(llama, kind, tmp_path):
    train(llama, adapter := tmp_path / "adapter", 0.5, target_modules=["q_proj"])
    checkpoint.quantize(llama, source := tmp_path / "source", scheme=kind)
    summary = checkpoint.quantize(source, tmp_path / "a", adapter=adapter)
    shares, _ = shares_kept(source, tmp_path / "a", llama, adapter)
    assert all(abs(share - 1) < 0.02 for share in shares.values())
    assert max(summary.errors.values()) < (0.2 if "fp4" in kind else 0.05)
    assert checkpoint.check(tmp_path / "a", loader="vllm").ok  # peers still share a tensor scale


def test_an_untrained_adapter_changes_no_byte(llama, tmp_path):
    train(llama, adapter := tmp_path / "adapter", 0, target_modules="all-linear")
    checkpoint.quantize(llama, source := tmp_path / "source", dialect="fp8")
    summary = checkpoint.quantize(source, tmp_path / "a", dialect="fp8", adapter=adapter)
    assert bytes_in(tmp_path / "a") == bytes_in(source)
    assert not summary.survived


def test_an_adapter_from_the_quantized_experts_of_load(tmp_path):
    tiny.build("Qwen3MoeForCausalLM").save_pretrained(tmp_path / "wide")
    checkpoint.quantize(tmp_path / "wide", source := tmp_path / "source")
    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    peft.get_peft_model(fp8.torch.load(source), config).save_pretrained(tmp_path / "adapter")
    summary = checkpoint.quantize(source, tmp_path / "a", adapter=tmp_path / "adapter")
    assert summary.survived.keys() == {name for name in summary.changed if "down_proj" in name}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"target_parameters": ["experts.down_proj"]}, "stacked experts"),
        ({"a_future_variant": True}, "a_future_variant"),
        ({"r": 4}, "the rank 4"),
        ({"lora_alpha": None}, "lora_alpha .* must be a number"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern is not valid"),
    ],
)
def test_other_kinds_are_refused_by_name(llama, small, change, cause, tmp_path):
    config = shutil.copytree(small, tmp_path / "adapter") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(CheckpointError, match=cause):
        checkpoint.quantize(llama, tmp_path / "out", adapter=config.parent)


def test_adapters_that_do_not_fit_are_refused(llama, small, tmp_path):
    for other, cause in ({"layers": 1}, "does not store"), ({"inner": 256}, "for another model"):
        with pytest.raises(CheckpointError, match=cause):
            checkpoint.quantize(
                write_llama(tmp_path / cause, **other), tmp_path / "out", adapter=small
            )
    with pytest.raises(FileNotFoundError, match=r"adapter_config.json does not exist"):
        checkpoint.quantize(llama, tmp_path / "out", adapter=llama)
    with pytest.raises(CheckpointError, match="would change the source"):
        checkpoint.quantize(
            llama, small / "adapter_model.safetensors", adapter=small, overwrite=True
        )
    train(llama, tmp_path / "nan", float("nan"), target_modules=["o_proj"])
    checkpoint.quantize(llama, source := tmp_path / "source")
    for model, skip in (llama, ()), (llama, "o_proj"), (source, ()):
        with pytest.raises(CheckpointError, match=r"o_proj.weight holds NaN"):
            checkpoint.quantize(model, tmp_path / "out", adapter=tmp_path / "nan", skip=skip)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("module", ["lm_head", "wte"])
def test_tied_weights_are_refused(module, tmp_path):
    tiny.build("GPT2LMHeadModel").save_pretrained(source := tmp_path / "source")
    train(source, tmp_path / "adapter", 0.1, target_modules=[module])
    with pytest.raises(CheckpointError, match="ties to another layer"):
        checkpoint.quantize(source, tmp_path / "out", adapter=tmp_path / "adapter")


def test_a_run_resumes_only_with_the_same_adapter(llama, small, tmp_path):
    def stop(done, total):
        if done == total:
            raise KeyboardInterrupt

    adapter = shutil.copytree(small, tmp_path / "adapter")
    whole = checkpoint.quantize(llama, tmp_path / "whole", adapter=adapter)
    with pytest.raises(KeyboardInterrupt):
        checkpoint.quantize(llama, tmp_path / "out", adapter=adapter, progress=stop)
    with pytest.raises(CheckpointError, match="other settings"):
        checkpoint.quantize(llama, tmp_path / "out")
    resumed = checkpoint.quantize(llama, tmp_path / "out", adapter=adapter)
    assert resumed.resumed
    assert resumed.survived == whole.survived
    assert bytes_in(tmp_path / "out") == bytes_in(tmp_path / "whole")


def test_the_command_line_merges_without_torch(llama, small, tmp_path):
    script = "import sys; sys.modules['torch'] = None; import fp8kit.__main__"
    line = [sys.executable, "-c", script, "quantize", llama, tmp_path, "--adapter", small]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert "survived, on average over 6 weights" in done.stdout, done.stderr
    assert tensors_in(tmp_path)


@pytest.mark.parametrize(
    "options",
    [{"scheme": "nvfp4"}, {"scheme": "channel"}, {"scheme": "tensor", "dialect": "fp8"}],
    ids=str,
)
def test_a_layer_that_is_saved_whole_keeps_its_static_input(llama, options, tmp_path):
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["up_proj"]}
    merged = train(llama, adapter := tmp_path / "adapter", 0.02, **settings)
    source = models.write_static(llama, tmp_path / "source", **options)
    dialect = options.get("dialect")
    out = checkpoint.quantize(source, tmp_path / "a", dialect=dialect, adapter=adapter).out
    before, after = bytes_in(source), bytes_in(out)
    assert config_of(out) == config_of(source)
    assert after.keys() == before.keys()
    assert all(after[n] == before[n] for n in before if "input_" in n or "activation_" in n)
    name = "model.layers.0.mlp.up_proj.weight"
    wanted = merged.get_parameter(name).detach().numpy()
    assert np.linalg.norm(values_in(out)[name] - wanted) < 0.1 * np.linalg.norm(wanted)


def test_a_merge_stays_in_the_sources_dialect(llama, small, tmp_path):
    checkpoint.quantize(llama, source := tmp_path / "source", dialect="fp8")
    out = checkpoint.quantize(source, tmp_path / "a", adapter=small).out
    assert config_of(out) == config_of(source)
    assert bytes_in(out).keys() == bytes_in(source).keys()
