"""Scales for the attention cache, judged by what transformers' own cache holds."""

import copy
import functools
import pickle
import types

import pytest
import torch
import transformers
from safetensors.torch import save_file

import fp8kit as fp8
from fp8kit.checkpoint import CheckpointError
from fp8kit.torch import calibrate, load
from fp8kit.torch._calibration.cache_scales import CacheWatch
from fp8kit.torch._model import cache

from support import models, tiny
from support.checkpoints import edit_config, tensors_in
from support.language_models import save, save_tokenizer
from support.needs import ROOT

SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64}
SHARED = {"num_hidden_layers": 6, "num_kv_shared_layers": 2, "head_dim": 16, "sliding_window": 99}
SHARED |= {"layer_types": ["sliding_attention", "full_attention"] * 3}
SHARED |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 256}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "first_k_dense_replace": 2}
LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
SETTINGS = {
    "llama": {},
    "gemma3n_text": SHARED | {"activation_sparsity_pattern": [0.0] * 6, "laurel_rank": 16},
    "gemma4_text": SHARED | {"global_head_dim": 32},
    "deepseek_v3": LATENT,
}
# The text repeats one window, so that is all that calibration sees.
WINDOW = " ".join((ROOT / "LICENSE").read_text().split())[:64]
IDS = torch.arange(3, 27)[None]


def config_for(kind):
    return transformers.AutoConfig.for_model(kind, **SIZES | SETTINGS[kind])


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(WINDOW * 9)
    return path


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory, text):
    """The folders of a model and of its calibration, in which only the cache changes attention."""

    @functools.cache
    def folders(kind):
        folder = tmp_path_factory.mktemp(kind)
        source = save(folder / "source", config_for(kind))
        calibrate(source, folder / "out", text=text, kv_cache=True, weights_only=True)
        return source, folder / "out"

    return folders


def cached_by(model, ids):
    """The keys and values of each layer that has any, by its number."""
    with torch.no_grad():
        layers = model(input_ids=ids, use_cache=True).past_key_values.layers
    return {
        n: (x.keys, x.values) for n, x in enumerate(layers) if getattr(x, "keys", None) is not None
    }


def scales_of(folder, layer):
    stored = tensors_in(folder)
    return [stored[f"model.layers.{layer}.self_attn.{x}_scale"].float() for x in "kv"]


def assert_covers(scale, *tensors):
    """It clips nothing, and wastes no more than the headroom, which is at most a factor of two."""
    amax = max(x.abs().max() for x in tensors)
    assert amax <= 448 * scale < 2.4 * amax


def in_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def as_calibrated(module):
    """What `CacheWatch` asks of a model, around one that is in memory."""
    return types.SimpleNamespace(
        module=module,
        linears={n: m for n, m in module.named_modules() if isinstance(m, torch.nn.Linear)},
        is_decoder=True,
        run=lambda ids: module(input_ids=ids, use_cache=False),
    )


@pytest.mark.parametrize("kind", ["llama", "gemma3n_text", "gemma4_text"])
def test_scales_cover_the_keys_and_values(calibrated, kind):
    source, out = calibrated(kind)
    window = torch.tensor([transformers.AutoTokenizer.from_pretrained(source)(WINDOW).input_ids])
    layers = cached_by(models.load(source, dtype=torch.float32), window)
    assert len(layers) == (2 if kind == "llama" else 4)
    for number, (keys, values) in layers.items():
        of_keys, of_values = scales_of(out, number)
        assert_covers(of_keys, keys)
        assert_covers(of_values, values)


@pytest.mark.parametrize("kind", ["gemma3n_text", "gemma4_text"])
def test_a_layer_that_shares_a_cache_gets_the_scales_that_wrote_it(calibrated, kind):
    """Servers give it the cache of the last layer of its type that has one."""
    scales = [tuple(map(float, scales_of(calibrated(kind)[1], n))) for n in range(6)]
    assert scales[4:] == scales[2:4]
    assert len(set(scales)) == 4


@pytest.mark.parametrize("largest", ["latent", "rotary key", "expansion"])
@torch.no_grad()
def test_one_scale_covers_all_of_latent_attention(largest):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_for("deepseek_v3")).eval()
    attention = model.model.layers[0].self_attn
    weights = {
        "latent": attention.kv_a_layernorm.weight,
        "rotary key": attention.kv_a_proj_with_mqa.weight[32:],
        "expansion": attention.kv_b_proj.weight,
    }
    weights[largest] *= 100
    latent, rotary = cached_by(model, IDS)[0]
    parts = {"latent": latent, "rotary key": rotary, "expansion": attention.kv_b_proj(latent)}
    assert sorted(parts, key=lambda part: parts[part].abs().max())[-1] == largest
    watch = CacheWatch(watched := as_calibrated(model))
    watched.run(IDS)
    of_keys, of_values = (watch.scales()[f"model.layers.0.self_attn.{x}_scale"] for x in "kv")
    assert_covers(of_keys, *parts.values())
    assert of_values == of_keys


@torch.no_grad()
def test_the_short_pass_does_not_count():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_for("llama")).eval()
    weight = model.model.layers[0].self_attn.v_proj.weight
    values = cached_by(model, IDS)[0][1]
    weight *= 1024
    watch = CacheWatch(watched := as_calibrated(model))
    weight /= 1024
    watched.run(IDS)
    assert_covers(watch.scales()["model.layers.0.self_attn.v_scale"], values)


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3NextForCausalLM",
        "Qwen3_5ForCausalLM",
        "MiniMaxForCausalLM",  # its linear attention is called attention, and has a qkv_proj
        "KimiLinearForCausalLM",
        "Lfm2MoeForCausalLM",
        "JambaForCausalLM",
        "DeepseekV32ForCausalLM",  # its indexer keeps other state in the cache
        "LongcatFlashForCausalLM",  # its attention is not called that
        "Llama4ForConditionalGeneration",  # its vision tower takes a cache, and does not use it
        "MoshiForCausalLM",  # its linear layers are wrapped
        "GitForCausalLM",  # it passes the cache by position
    ],
)
@torch.no_grad()
def test_only_keys_and_values_get_scales_and_are_rounded(name):
    model = tiny.build(name)._apply(lambda x: x.float() if x.is_floating_point() else x)
    wide, plain = cached_by(model, IDS), model(input_ids=IDS, use_cache=False).logits
    watch = CacheWatch(watched := as_calibrated(copy.deepcopy(model)))
    torch.testing.assert_close(watched.run(IDS).logits, plain)
    scales = {name: torch.tensor(scale) for name, scale in watch.scales().items()}
    assert list(scales) == watch.names
    pairs = torch.stack([*scales.values()]).view(-1, 2)
    wide = [pair for pair in wide.values() if pair[0].numel()]
    for (keys, values), (of_keys, of_values) in zip(wide, pairs, strict=True):
        assert keys.abs().max() <= 448 * of_keys
        assert values.abs().max() <= 448 * of_values

    cache.round_as_stored(cache.attention_modules(model, as_calibrated(model).linears), scales)
    narrow = next(pair for pair in cached_by(model, IDS).values() if pair[0].numel())
    assert all(map(torch.equal, narrow, map(in_fp8, wide[0], pairs[0])))
    cached, uncached = (model(input_ids=IDS, use_cache=flag).logits for flag in (True, False))
    assert (cached - uncached).norm() < 0.01 * (cached - plain).norm()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("MambaForCausalLM", "is for a causal language model with an attention cache"),
        ("BertForMaskedLM", "is for a causal language model with an attention cache"),
        ("MllamaForConditionalGeneration", r"cross_attn can cache .* but text gives it none"),
    ],
)
def test_refusals_come_before_the_work(text, tmp_path, name, message):
    tiny.build(name).save_pretrained(tmp_path / "source")
    with pytest.raises(CheckpointError, match=message):
        calibrate(
            save_tokenizer(tmp_path / "source"),
            tmp_path / "out",
            text=text,
            kv_cache=True,
            progress=lambda *_: pytest.fail("it has begun"),
        )
    assert not (tmp_path / "out").exists()


def test_attention_without_a_name_in_the_checkpoint_is_refused():
    model = as_calibrated(transformers.AutoModelForCausalLM.from_config(config_for("llama")))
    model.linears = {n: m for n, m in model.linears.items() if "1.self_attn" not in n}
    with pytest.raises(CheckpointError, match=r"layers\.1\.self_attn has no linear layer"):
        CacheWatch(model)


@pytest.mark.parametrize("kind", SETTINGS)
@torch.no_grad()
def test_load_rounds_the_cache_with_and_without_one_and_in_generate(calibrated, kind):
    out = calibrated(kind)[1]
    wide, narrow = (load(out, activations=flag, dtype=torch.float32) for flag in (False, True))
    expected = map(in_fp8, cached_by(wide, IDS)[0], scales_of(out, 0))
    assert all(map(torch.equal, cached_by(narrow, IDS)[0], expected))
    steps = narrow.generate(
        IDS, max_new_tokens=4, min_new_tokens=4, output_logits=True, return_dict_in_generate=True
    )
    plain, uncached = (
        model(steps.sequences[:, :-1], use_cache=False).logits[0, -4:] for model in (wide, narrow)
    )
    assert (torch.cat(steps.logits) - uncached).norm() < 0.05 * (plain - uncached).norm()


def with_scales(folder, model, **scales):
    """A checkpoint with these scales in each attention module, as another tool might write it."""
    model.save_pretrained(folder / "source")
    out = folder / "out"
    fp8.checkpoint.quantize(folder / "source", out, scheme="channel", weights_only=True)
    stored = tensors_in(out)
    for name in [name for name in stored if name.endswith("self_attn.o_proj.weight")]:
        attention = name.removesuffix(".o_proj.weight")
        stored |= {f"{attention}.{key}": torch.tensor([x]) for key, x in scales.items()}
    save_file(stored, out / "model.safetensors", {"format": "pt"})
    return out


def test_load_rounds_the_rotary_key_under_the_scale_of_keys(tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(config_for("deepseek_v3"))
    out = with_scales(tmp_path, model, k_scale=3 / 8192, v_scale=1.0)
    wide, narrow = (cached_by(load(out, activations=flag), IDS)[0] for flag in (False, True))
    assert torch.equal(torch.cat(narrow, -1), in_fp8(torch.cat(wide, -1), 3 / 8192))


def test_gradients_pass_through_the_rounded_cache(calibrated):
    gradients = []
    for flag in (False, True):
        model = load(calibrated("llama")[1], activations=flag, dtype=torch.float32)
        x = model.get_input_embeddings()(IDS).detach().requires_grad_()
        model(inputs_embeds=x).logits[0, -1].square().sum().backward()
        gradients.append(x.grad[0, :-1])  # earlier tokens reach the last only through the cache
    assert torch.cosine_similarity(*(x.flatten() for x in gradients), 0) > 0.95


def test_a_pickled_model_still_rounds(calibrated):
    model = load(calibrated("deepseek_v3")[1], activations=True)
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("kind", ["llama", "gemma3n_text", "deepseek_v3"])
@torch.no_grad()
def test_transformers_rounds_the_cache_as_load_does(calibrated, kind):
    """Gemma 4 is not here, since its config is mended and transformers leaves its cache wide."""
    out = calibrated(kind)[1]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    ours = load(out, activations=True, dtype=torch.float32)
    torch.testing.assert_close(theirs(IDS).logits, ours(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("Gemma4ForCausalLM", "per-layer attribute"),
        ("DeepseekV32ForCausalLM", "has no attribute 'update_compressed_states'"),
        ("ErgoForCausalLM", "missing_keys.*k_scale"),
    ],
)
def test_cache_scales_that_transformers_fails_on_are_mended(tmp_path, name, error):
    tiny.build(name).save_pretrained(tmp_path / "source")
    plain, out = tmp_path / "plain", tmp_path / "out"
    fp8.checkpoint.quantize(tmp_path / "source", plain, scheme="channel")
    stored = tensors_in(plain)
    for weight in [n for n in stored if n.endswith((".o_proj.weight", ".wo.weight"))]:
        stored |= {f"{weight.rsplit('.', 2)[0]}.{x}_scale": torch.ones(1) for x in "kv"}
    save_file(stored, plain / "model.safetensors", {"format": "pt"})
    fp8.checkpoint.convert(plain, out, dialect="compressed-tensors")
    assert transformers.AutoModelForCausalLM.from_pretrained(out)(IDS).logits.isfinite().all()
    edit_config(out, dequantize=False)
    findings = fp8.checkpoint.check(out, loader="transformers").findings
    assert "quantized-cache" in {finding.code for finding in findings}
    with pytest.raises(Exception, match=error):
        models.load(out)(IDS)
