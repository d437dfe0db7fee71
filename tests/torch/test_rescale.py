"""Rescaling, judged by what transformers computes from the tensors that it changes."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.models.llama import modeling_llama

import fp8kit as fp8
from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._planning import Plan, draft_of, load_original, rescaled_source
from fp8kit.torch import calibrate, load
from fp8kit.torch._calibration import folds
from fp8kit.torch._calibration.rescaling import find_factors
from fp8kit.torch._model import tensors
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Text

from support import models
from support.calibration import SIZES, kl, windows
from support.checkpoints import tensors_in
from support.language_models import save

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = {"moe_intermediate_size": 32, "num_experts": 2, "num_experts_per_tok": 2}
# The layers whose inputs can be rescaled, and settings that make that harder.
ARCHITECTURES = {
    "Llama": ("q k v o gate up down", GROUPED | {"attention_bias": True, "mlp_bias": True}),
    "Gemma2": ("q k v o gate up down", GROUPED | {"head_dim": 16}),
    "Phi3": ("qkv o gate_up down", GROUPED),
    "GPTNeoX": ("query_key_value dense dense_h_to_4h", {}),
    "OPT": ("q k v out fc1 fc2", {"ffn_dim": 96, "word_embed_proj_dim": 64}),
    "Qwen3Moe": ("q k v o down", GROUPED | EXPERTS),  # the router reads the MLP's norm too
    "Bert": ("dense", {"is_decoder": True}),  # its norms' outputs are the residual stream
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_factors_are_found_and_change_no_output(name, tmp_path):
    expected, settings = ARCHITECTURES[name]
    folder = save(tmp_path, getattr(transformers, f"{name}Config")(**SIZES | settings))
    weights = {n: t.float() for n, t in tensors_in(folder).items()}
    weights |= {n: t + torch.randn_like(t) / 8 for n, t in weights.items() if t.ndim == 1}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    ids = torch.randint(1, 256, (2, 32))
    other = torch.randint(1, 256, (1, 64))
    before = models.load(folder, dtype=torch.float32)(other).logits

    source = load_original(folder, "")
    plan = draft_of(source, "channel", False).plan
    with torch.no_grad():
        factors = find_factors(SimulatedModel(Plan(source)), plan.layers, [ids], lambda *_: None)
    takers = {n for n, x in factors.items() if x.columns is not None and weights[n].ndim == 2}
    assert {n.split(".")[-2].removesuffix("_proj") for n in takers} == set(expected.split())
    changed = {
        n: tensors.read(t).clone() for n, t in rescaled_source(source, factors).tensors.items()
    }
    assert all((changed[n] - weights[n]).norm() > 0.01 * weights[n].norm() for n in factors)
    save_file(changed, folder / "model.safetensors", {"format": "pt"})
    after = models.load(folder, dtype=torch.float32)(other).logits
    assert (after - before).norm() < 1e-4 * before.norm()


@pytest.mark.parametrize("use", ["without a gradient", "to choose", "for other inputs"])
def test_an_input_with_a_use_that_gradients_miss_is_left_alone(llama, monkeypatch, use):
    """Sparse attention's indexers are such a use, and matter only far into a text."""
    forward = modeling_llama.LlamaMLP.forward

    def with_another_use(self, x):
        if use == "for other inputs":
            return self.down_proj(self.up_proj(x))  # gate_proj is not called
        torch.no_grad()(torch.sum)(x) if use == "without a gradient" else x.topk(1)
        return forward(self, x)

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", with_another_use)
    model, text = SimulatedModel(Plan(load_original(llama, ""))), Text.of([torch.arange(32)[None]])
    givers = {fold.giver.split(".")[-2] for fold in folds.find_folds(model, text, lambda *_: None)}
    assert {"up_proj", "v_proj"} <= givers
    assert "post_attention_layernorm" not in givers


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """As in real models, a few channels of each norm's output are far larger than the others."""
    folder = save(tmp_path_factory.mktemp("uneven"), transformers.LlamaConfig(**SIZES))
    weights = tensors_in(folder)
    for name, weight in weights.items():
        if name.endswith("layernorm.weight"):
            weight[::16] *= 32
        elif any(f".{x}_proj" in name for x in ("q", "k", "v", "gate", "up")):
            weight[:, ::16] /= 32
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "README.md").write_text("A card.")
    return folder


def test_it_helps_4_bit_inputs_and_the_card_says_so(uneven, text, tmp_path):
    errors, ids = [], windows(uneven, text, True)
    for rescale in False, True:
        out = tmp_path / str(rescale)
        found = calibrate(uneven, out, text=text, scheme="nvfp4", static=True, rescale=rescale)
        errors.append(kl(uneven, models.load(out, dtype=torch.bfloat16), ids))
        assert found.divergence == pytest.approx(errors[-1], rel=0.2)
        assert ("rescaled" in {each.code for each in found.warnings}) == rescale
        wide = fp8.checkpoint.dequantize(out, tmp_path / f"wide-{rescale}").out
        for folder in out, wide:
            assert ("does not fit this one" in (folder / "README.md").read_text()) == rescale
        norm = "model.layers.0.input_layernorm.weight"
        assert torch.equal(tensors_in(out)[norm], tensors_in(uneven)[norm]) != rescale
    assert errors[1] < 0.3 * errors[0]


@pytest.mark.parametrize("rescale", [False, True])
def test_an_adapter_is_merged_first(uneven, text, tmp_path, rescale):
    config = peft.LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(models.load(uneven, dtype=torch.float32), config)
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    options = {"adapter": adapter, "skip": "1.mlp.down_proj", "weights_only": True}
    found = calibrate(uneven, tmp_path / "out", text=text, rescale=rescale, **options)
    assert len(found.survived) == 4
    assert min(found.survived.values()) > 0.95
    ids = windows(uneven, text, True)
    with torch.no_grad():
        wanted, ours = adapted(ids).logits, load(found.out)(ids).logits
        without = models.load(uneven, dtype=torch.float32)(ids).logits
    assert (ours - wanted).norm() < 0.15 * (without - wanted).norm()
    wide = fp8.checkpoint.dequantize(found.out, tmp_path / "wide").out
    if rescale:
        with pytest.raises(CheckpointError, match="the source was rescaled"):
            fp8.checkpoint.quantize(wide, tmp_path / "again", adapter=adapter)
        assert not (tmp_path / "again").exists()
    again = fp8.checkpoint.quantize(wide, tmp_path / "again", adapter=adapter, force=rescale)
    assert ("rescaled-source" in {each.code for each in again.warnings}) == rescale


def test_a_factor_that_would_change_the_outputs_is_refused(llama, text, tmp_path, monkeypatch):
    monkeypatch.setattr(folds, "_agree", lambda *_: True)
    monkeypatch.setattr(folds, "_of_norm", lambda norm: [(1.0, norm.weight)])
    with pytest.raises(CheckpointError, match="rescaling would change what this Llama"):
        calibrate(llama, tmp_path / "out", text=text, rescale=True)
    assert not (tmp_path / "out").exists()


def test_a_quantized_source_is_not_rescaled(llama, text, tmp_path):
    source = fp8.checkpoint.quantize(llama, tmp_path / "fp8").out
    with pytest.raises(CheckpointError, match="rescaling would round every layer again"):
        calibrate(source, tmp_path / "out", text=text, scheme="nvfp4", rescale=True)
