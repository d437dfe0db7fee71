"""peft's adapters on a quantized base, against the same on the dequantized model."""

import copy
import warnings

import peft
import pytest
import torch
import transformers

import fp8kit as fp8
from fp8kit.torch import load

from support import models
from support.checkpoints import files_in, tensors_in
from support.language_models import save

SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}


def bases(folder, scheme, config=None):
    config = config or transformers.LlamaConfig(**SIZES, num_hidden_layers=2, attention_bias=True)
    fp8.checkpoint.quantize(save(folder / "source", config), folder / "narrow", scheme=scheme)
    fp8.checkpoint.dequantize(folder / "narrow", folder / "wide", dtype="float32")
    return load(folder / "narrow"), models.load(folder / "wide", dtype=torch.float32)


def adapted(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def gradients(model, run=None):
    model.zero_grad()
    (model if run is None else run)(models.TOKENS, labels=models.TOKENS).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.heavy
@pytest.mark.parametrize("scheme", ["channel", "nvfp4"])
def test_gradients_equal_the_dequantized_models(tmp_path, scheme):
    ours, theirs = (adapted(model, bias="all") for model in bases(tmp_path, scheme))
    torch.testing.assert_close(gradients(ours), wanted := gradients(theirs), rtol=1e-3, atol=1e-5)
    compiled = torch.compile(ours, backend="aot_eager")
    torch.testing.assert_close(gradients(ours, compiled), wanted, rtol=1e-3, atol=1e-5)
    ours.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(load(tmp_path / "narrow"), tmp_path / "adapter")
    assert torch.equal(models.logits(again), models.logits(ours))


def test_a_saved_adapter_shows_no_path_of_the_machine(tmp_path, monkeypatch):
    adapted(bases(tmp_path, "channel")[0]).save_pretrained(tmp_path / "adapter")
    assert not any(tmp_path.name.encode() in x for x in files_in(tmp_path / "adapter").values())
    monkeypatch.chdir(tmp_path)
    assert load("narrow").name_or_path == "narrow"
    assert load(f"../{tmp_path.name}/narrow").name_or_path == ""


def test_resized_embeddings_are_saved_or_refused(tmp_path):
    model = bases(tmp_path, "channel")[0]
    with pytest.raises(ValueError, match="would not save resized embeddings"):
        model.resize_token_embeddings(260)
    model.name_or_path = str(tmp_path / "narrow")
    model.resize_token_embeddings(260)
    with pytest.warns(UserWarning, match="has been resized"):
        adapted(model).save_pretrained(tmp_path / "adapter")
    assert any("embed_tokens" in name for name in tensors_in(tmp_path / "adapter"))


def test_an_adapter_beside_a_model_is_refused(tmp_path):
    ours = adapted(bases(tmp_path, "channel")[0])
    source, narrow, out = (tmp_path / name for name in ("source", "narrow", "out"))
    ours.save_pretrained(source)
    ours.save_pretrained(narrow)
    for run in (
        lambda: fp8.checkpoint.quantize(source, out, force=True),
        lambda: fp8.checkpoint.convert(narrow, out, dialect="compressed-tensors"),
        lambda: fp8.checkpoint.dequantize(narrow, out),
        lambda: fp8.torch.calibrate(source, out),
        lambda: fp8.torch.evaluate(source),
        lambda: load(narrow),
    ):
        with pytest.raises(fp8.checkpoint.CheckpointError, match="holds an adapter beside"):
            run()
    assert not out.exists()
    (apart := tmp_path / "adapter").mkdir()
    for path in list(narrow.glob("adapter_*")):
        path.rename(apart / path.name)
    again = peft.PeftModel.from_pretrained(load(narrow), apart)
    assert torch.equal(models.logits(again), models.logits(ours))


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_merging_raises_and_changes_nothing(tmp_path, options, safe):
    model = adapted(bases(tmp_path, "channel")[0], **options)
    before = models.logits(model)
    with pytest.raises(TypeError, match="To merge an adapter"):
        model.merge_and_unload(safe_merge=safe)
    assert torch.equal(models.logits(model), before)


@pytest.mark.parametrize("kind", ["Qwen3Moe", "Mixtral"])
def test_adapters_of_experts_load_again(tmp_path, kind):
    sizes = {"num_key_value_heads": 2, "num_local_experts": 3, "moe_intermediate_size": 96}
    config = getattr(transformers, f"{kind}Config")(
        **SIZES, **sizes, num_hidden_layers=1, num_experts_per_tok=2
    )
    ours, wide = bases(tmp_path, "channel", config)
    (ours := adapted(ours)).save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(load(tmp_path / "narrow"), tmp_path / "adapter")
    assert torch.equal(models.logits(again), models.logits(ours))
    plain = peft.PeftModel.from_pretrained(copy.deepcopy(wide), tmp_path / "adapter")
    torch.testing.assert_close(models.logits(plain), models.logits(ours), rtol=1e-3, atol=1e-4)
    adapted(wide).save_pretrained(tmp_path / "stacked")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # peft's, that it finds no stacks
        with pytest.raises(ValueError, match="is for stacked experts"):
            peft.PeftModel.from_pretrained(load(tmp_path / "narrow"), tmp_path / "stacked")
