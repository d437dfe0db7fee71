"""The choice of layers, made from names alone, against the modules that transformers builds."""

import re

import pytest
import torch
import transformers

from fp8kit import checkpoint

from support import models
from support.checkpoints import tensors_in

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

TEXT = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
SEQ2SEQ = {"vocab_size": 96, "d_model": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BART = SEQ2SEQ | {"decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 128}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}}
DEEPSEEK = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
DEEPSEEK |= {"kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16}
DEEPSEEK |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16}

# The class, its configuration, and those of its Linear modules that are kept by custom.
ARCHITECTURES = [
    ("LlamaForCausalLM", TEXT | {"tie_word_embeddings": True}, "lm_head"),
    ("MistralForCausalLM", TEXT, "lm_head"),
    ("Qwen2ForCausalLM", TEXT, "lm_head"),
    ("Qwen3ForSequenceClassification", TEXT, "score"),
    ("Gemma2ForCausalLM", TEXT, "lm_head"),
    ("Phi3ForCausalLM", TEXT, "lm_head"),
    ("PhiForCausalLM", TEXT, "lm_head"),
    ("GPTNeoXForCausalLM", TEXT, "lm_head"),
    ("GPTBigCodeForCausalLM", TEXT, "lm_head"),
    ("OPTForCausalLM", TEXT | {"ffn_dim": 128}, "lm_head"),
    ("BloomForCausalLM", TEXT, "lm_head"),
    ("FalconForCausalLM", TEXT, "lm_head"),
    ("MambaForCausalLM", TEXT, "lm_head"),
    ("MixtralForCausalLM", TEXT | {"num_local_experts": 4}, "lm_head"),
    ("PhimoeForCausalLM", TEXT | {"num_local_experts": 4}, "lm_head|.*router"),
    ("Qwen2MoeForCausalLM", TEXT | EXPERTS | {"num_experts": 4}, "lm_head|.*shared_expert_gate"),
    ("DeepseekV3ForCausalLM", TEXT | EXPERTS | DEEPSEEK, "lm_head"),
    ("GptOssForCausalLM", TEXT | EXPERTS | {"num_local_experts": 4}, "lm_head"),
    ("GraniteMoeForCausalLM", TEXT | {"num_local_experts": 4}, "lm_head"),
    ("BertForMaskedLM", TEXT, r"cls\..*"),
    ("ElectraForMaskedLM", TEXT | {"embedding_size": 64}, "generator_.*"),
    ("RobertaForMaskedLM", TEXT, r"lm_head\..*"),
    ("T5ForConditionalGeneration", SEQ2SEQ | {"d_ff": 128, "num_layers": 1}, r"lm_head"),
    ("BartForConditionalGeneration", BART, "lm_head"),
    ("WhisperForConditionalGeneration", BART, "proj_out"),
    (
        "LlavaForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION},
        r"lm_head|model\.(vision_tower|multi_modal_projector).*",
    ),
    (
        "Gemma3ForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
        r"lm_head|model\.vision_tower.*",
    ),
    (
        "Qwen2VLForConditionalGeneration",
        {
            "text_config": TEXT | MROPE,
            "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 64},
        },
        r"lm_head|model\.visual.*",
    ),
]


def build(name, settings, folder, **options):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).to(torch.bfloat16)
    model.save_pretrained(folder, **options)
    return model


def linears(model):
    return {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}


def scaled(model):
    return {name for name, module in model.named_modules() if hasattr(module, "weight_scale")}


@pytest.mark.parametrize(
    ("name", "settings", "kept"), ARCHITECTURES, ids=[a[0] for a in ARCHITECTURES]
)
def test_the_layers_chosen_are_the_linear_ones(tmp_path, name, settings, kept):
    source, out = tmp_path / "source", tmp_path / "out"
    wanted = {n for n in linears(build(name, settings, source)) if not re.fullmatch(kept, n)}
    summary = checkpoint.quantize(source, out)
    experts = [n for n in tensors_in(source) if re.search(r"\.experts\.\d+\..*weight", n)]
    assert set(experts) <= set(summary.changed)
    assert len(summary.changed) == len(wanted) + len(experts)
    narrow = transformers.CompressedTensorsConfig(dequantize=False)
    assert scaled(models.load(out, quantization_config=narrow)) == wanted
    models.assert_loads_exactly(out)
    assert checkpoint.check(out, loader="transformers").findings == ()


@pytest.mark.parametrize("dialect", ["compressed-tensors", "fp8"])
@pytest.mark.parametrize(
    ("name", "settings", "kept"), ARCHITECTURES[-3:], ids=["llava", "gemma", "qwen"]
)
def test_a_skip_reaches_modules_that_transformers_renames(tmp_path, name, settings, kept, dialect):
    build(name, settings, tmp_path / "source")
    out = tmp_path / "out"
    checkpoint.quantize(tmp_path / "source", out, dialect=dialect, skip="layers.1.mlp.down_proj")
    models.assert_loads_exactly(out)


@pytest.mark.parametrize("dialect", ["compressed-tensors", "fp8"])
def test_stacked_experts_are_written_one_by_one(tmp_path, dialect):
    settings = TEXT | EXPERTS | {"num_experts": 4}
    build("Qwen3MoeForCausalLM", settings, tmp_path / "stacked", save_original_format=False)
    build("Qwen3MoeForCausalLM", settings, tmp_path / "apart")
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors_in(tmp_path / "stacked")
    for name in ("stacked", "apart"):
        checkpoint.quantize(tmp_path / name, tmp_path / f"{name}-fp8", dialect=dialect)
    stacked, apart = (tensors_in(tmp_path / f"{name}-fp8") for name in ("stacked", "apart"))
    assert stacked.keys() == apart.keys()
    assert all(torch.equal(stacked[name].float(), apart[name].float()) for name in apart)
    models.assert_loads_exactly(tmp_path / "stacked-fp8")


def test_a_model_that_would_misload_is_refused(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    build("GPT2LMHeadModel", TEXT, source)
    with pytest.raises(checkpoint.CheckpointError, match=r"c_attn.*Conv1D(?s:.*)force=True"):
        checkpoint.quantize(source, out)
    assert not out.exists()
    warnings = checkpoint.quantize(source, out, force=True).warnings
    assert {finding.code for finding in warnings} == {"conv1d", "mostly-wide"}
    with pytest.raises(AssertionError):
        models.assert_loads_exactly(out)


def test_a_layer_that_transformers_splits_stays_wide(tmp_path):
    build("NomicBertForMaskedLM", TEXT, tmp_path / "source")
    summary = checkpoint.quantize(tmp_path / "source", tmp_path / "out")
    assert any("Wqkv" in name for name in summary.skipped)
    models.assert_loads_exactly(tmp_path / "out")
