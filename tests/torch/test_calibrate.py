"""Tiny models, judged by what transformers computes from the checkpoints that are written."""

import functools
import json
import shutil
import threading

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.models.llama import modeling_llama
from typer.testing import CliRunner

import fp8kit as fp8
from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._planning import Plan, load_original
from fp8kit.cli import _app
from fp8kit.torch import calibrate, load
from fp8kit.torch._calibration import rounding, statistics, tokens
from fp8kit.torch._calibration.stream import Stream
from fp8kit.torch._model.one_query import OneQueryAttention
from fp8kit.torch._model.sampling import continued
from fp8kit.torch._model.simulated import SimulatedModel

from support import models, tiny
from support.calibration import SIZES, StoredWork, kl, windows
from support.checkpoints import config_of, edit_config, files_in, tensors_in, tensors_warned_of
from support.language_models import save
from support.needs import ROOT


@pytest.mark.parametrize("scheme", ["channel", "tensor", "mxfp8", "nvfp4", "mxfp4"])
def test_the_same_layout_with_less_error(llama, text, tmp_path, scheme):
    ours, plain = tmp_path / "ours", tmp_path / "plain"
    found = calibrate(llama, ours, text=text, scheme=scheme, weights_only=True)
    fp8.checkpoint.quantize(llama, plain, scheme=scheme, weights_only=True)
    a, b = ({n: (t.dtype, t.shape) for n, t in tensors_in(x).items()} for x in (ours, plain))
    assert a == b
    assert config_of(ours) == config_of(plain)
    assert sorted(p.name for p in ours.iterdir()) == sorted(p.name for p in plain.iterdir())
    measured = [kl(llama, load(x), windows(llama, text, True)) for x in (ours, plain)]
    assert [found.divergence, found.plain_divergence] == pytest.approx(measured, rel=0.02)
    assert measured[0] < 0.7 * measured[1]
    assert (found.tokens, found.held_out, found.fallbacks) == (1024, 128, {})


@pytest.mark.parametrize("scheme", ["channel", "nvfp4"])
def test_static_scales_cover_the_true_maxima(llama, text, tmp_path, monkeypatch, scheme):
    found = calibrate(llama, tmp_path, text=text, scheme=scheme, static=True, kv_cache=True)
    original, maxima, keys = models.load(llama, dtype=torch.float32), {}, []
    for name, layer in original.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(
                lambda _, x, y, name=name: maxima.update({name: (x[0].abs().max(), y.abs().max())})
            )
    rotate = modeling_llama.apply_rotary_pos_emb
    with monkeypatch.context() as patch, torch.no_grad():
        note = lambda *given: keys.append(pair := rotate(*given)) or pair  # noqa: E731
        patch.setattr(modeling_llama, "apply_rotary_pos_emb", note)
        original(windows(llama, text, False))
    stored = tensors_in(tmp_path)
    for name, (amax, _) in maxima.items():
        if scheme == "nvfp4":
            assert 2 * amax <= 2688 / stored[f"{name}.input_global_scale"] < 5 * amax
        else:
            assert 2 * amax <= 448 * stored[f"{name}.input_scale"] < 2.2 * amax
    for n, (_, key) in enumerate(keys):
        attention = f"model.layers.{n}.self_attn"
        for part, amax in ("k", key.abs().max()), ("v", maxima[f"{attention}.v_proj"][1]):
            assert 2 * amax <= 448 * stored[f"{attention}.{part}_scale"] < 2.4 * amax
    assert fp8.checkpoint.check(tmp_path, loader="transformers").ok
    assert models.logits(models.load(tmp_path, dtype=torch.bfloat16)).isfinite().all()
    assert found.divergence < found.plain_divergence


def test_a_run_resumes_with_the_same_bytes(llama, tmp_path, monkeypatch):
    run = functools.partial(calibrate, llama, static=True, tokens=1024)
    assert run(tmp_path / "whole").tokens == 1024
    threads = threading.active_count()

    def interrupt(stage, done, total):
        if (stage, done) == ("Calibrating", 9):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "cut", progress=interrupt)
    assert threading.active_count() == threads
    run(tmp_path / "cut", progress=(work := StoredWork(tmp_path / "cut")))
    assert files_in(tmp_path / "cut") == files_in(tmp_path / "whole")
    assert len(work.files) >= 9
    assert (work.redone, work.stages) == (set(), {"Calibrating", "Measuring", "Writing"})


def test_experts_with_few_tokens_fall_back(text, tmp_path):
    sizes = SIZES | {"num_key_value_heads": 2, "moe_intermediate_size": 32, "num_experts": 16}
    source = save(tmp_path / "moe", transformers.Qwen3MoeConfig(**sizes, num_experts_per_tok=2))
    found = calibrate(source, tmp_path / "out", text=text, static=True)
    experts = [name for name in found.changed if ".experts." in name]
    assert set() < found.fallbacks.keys() < set(experts)
    assert tensors_warned_of(found, "not-calibrated") == {*found.fallbacks}
    assert fp8.checkpoint.check(found.out).verdicts == {"transformers": "loads", "vllm": "loads"}
    measured = kl(source, load(tmp_path / "out", activations=True), windows(source, text, True))
    assert found.divergence == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("name", "settings", "adding"),
    [
        ("Llama", {}, {"o_proj", "down_proj"}),
        ("OPT", {"ffn_dim": 96, "word_embed_proj_dim": 64}, {"out_proj", "fc2"}),
        ("Gemma2", {"num_key_value_heads": 2}, set()),  # which normalizes before it adds
        ("Granite", {"residual_multiplier": 0.5}, set()),
    ],
)
def test_only_plain_sums_count_as_the_residual_stream(name, settings, adding, tmp_path):
    source = save(tmp_path, getattr(transformers, f"{name}Config")(**SIZES | settings))
    model = SimulatedModel(Plan(load_original(source, "")))
    layers = {layer.stored.name: layer for layer in model.linears.values()}
    with (stream := Stream(model, layers)).followed(torch.arange(16)[None]):
        found = [name.split(".")[-2] for name in layers if stream.before(name) is not None]
    assert sorted(found) == sorted([*adding] * 2)


@pytest.mark.parametrize("shared", [1, 3])
def test_attention_for_one_query_equals_torchs(shared):
    query, (keys, values) = torch.randn(2, 6, 1, 8), torch.randn(2, 2, 6 // shared, 5, 8)
    for options in {}, {"scale": 0.1}, {"attn_mask": torch.arange(5)[None] < 3}:
        attend = functools.partial(
            torch.nn.functional.scaled_dot_product_attention, enable_gqa=True
        )
        with OneQueryAttention():
            found = attend(query, keys, values, **options)
        torch.testing.assert_close(found, attend(query, keys, values, **options))


def test_samples_follow_the_models_distribution(llama):
    model, starts = SimulatedModel(Plan(load_original(llama, ""))), torch.ones(20_000, 1).long()
    drawn = continued(model, starts, 2, 0, lambda *_: None, lambda rows, step, logits: 4 * logits)
    logits = models.load(llama, dtype=torch.float32)(starts[:1]).logits[0, 0].detach()
    counts, expected = drawn[:, 1].bincount(minlength=256), 20_000 * (4 * logits).softmax(-1)
    assert ((counts - expected).abs() <= 5 * expected.sqrt() + 0.05 * expected + 1).all()


@pytest.mark.parametrize("start", [[], [7, 8]])
def test_most_sampled_text_has_random_beginnings_and_no_special_token(llama, monkeypatch, start):
    monkeypatch.setattr(tokens, "_tokens_of", lambda _: (start, list(range(100)), 250))
    model = SimulatedModel(Plan(load_original(llama, "")))
    rows = tokens._windows(model, 64 * 32, lambda *_: None)
    assert (rows[:, : len(start)] == torch.tensor(start)).all()
    own, prose = rows[::4], rows[torch.arange(32) % 4 > 0, len(start) :]
    assert len(own[:, 0].unique()) == 1 < 16 < len(prose[:, 0].unique())
    assert own[:, 2:].min() < 100 <= prose.min()


def test_tokens_says_how_much_of_a_long_text_is_used(tmp_path):
    config = transformers.LlamaConfig(**SIZES | {"max_position_embeddings": 512})
    source = save(tmp_path / "source", config)
    found = calibrate(source, tmp_path / "out", text=ROOT / "LICENSE", tokens=1024)
    assert (found.tokens, found.held_out) == (1024, 1024)
    with pytest.raises(ValueError, match="`tokens` must be at least 1024"):
        calibrate(source, tmp_path / "few", tokens=100)


def test_an_encoder_needs_text(text, tmp_path):
    source = save(tmp_path / "bert", transformers.BertConfig(**SIZES), transformers.AutoModel)
    with pytest.raises(CheckpointError, match="cannot sample text of its own"):
        calibrate(source, tmp_path / "out")
    with pytest.raises(CheckpointError, match="is for a causal language model"):
        calibrate(source, tmp_path / "out", text=text, kv_cache=True)
    assert not (tmp_path / "out").exists()
    found = calibrate(source, tmp_path / "out", text=text, weights_only=True)
    assert found.measure == "Squared error"
    assert found.divergence < found.plain_divergence


def test_refusals_come_before_the_work(llama, text, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    refuse = functools.partial(calibrate, llama, progress=lambda *_: pytest.fail("it has begun"))
    with pytest.raises(CheckpointError, match="already holds other files"):
        refuse(tmp_path)
    with pytest.raises(ValueError, match="has 4 tokens"):
        refuse(tmp_path / "out", text=tmp_path / "notes.txt")
    with pytest.raises(CheckpointError, match="has no static input scales"):
        refuse(tmp_path / "out", scheme="mxfp4", static=True)
    with pytest.raises(CheckpointError, match="no Dask scheduler"):
        refuse(tmp_path / "out", scheduler="nonsense://")
    for scheme in "channel", "nvfp4":
        plain = fp8.checkpoint.quantize(llama, tmp_path / scheme, scheme=scheme).out
        with pytest.raises(CheckpointError, match="already holds other files"):
            refuse(plain, scheme=scheme)
    assert refuse(tmp_path / "out", dry_run=True).divergence is None
    assert not (tmp_path / "out").exists()


def test_the_divergence_counts_the_rounded_cache(llama, text, tmp_path):
    found = calibrate(llama, tmp_path, text=text, kv_cache=True, skip="*self_attn*")
    measured = kl(llama, load(tmp_path, activations=True), windows(llama, text, True))
    assert found.divergence == pytest.approx(measured, rel=0.02)


def test_cache_scales_that_transformers_cannot_load_are_mended(text, tmp_path):
    sizes = {key: size for key, size in SIZES.items() if key != "intermediate_size"}
    source = save(tmp_path / "opt", transformers.OPTConfig(**sizes, ffn_dim=96))
    out = calibrate(source, tmp_path / "out", text=text, kv_cache=True).out
    assert fp8.checkpoint.check(out, rehearse=True).verdicts["transformers"] == "loads"
    assert models.logits(transformers.AutoModelForCausalLM.from_pretrained(out)).isfinite().all()
    edit_config(out, dequantize=False)
    assert (
        fp8.checkpoint.check(tmp_path / "out", loader="transformers").verdicts["transformers"]
        != "loads"
    )
    with pytest.raises(ValueError, match="Cannot determine num_key_value_heads"):
        models.load(tmp_path / "out")


def test_a_layer_that_text_never_reaches_stays_wide(text, tmp_path):
    sizes = SIZES | {"num_key_value_heads": 2, "num_experts": 1, "use_mamba_kernels": False}
    config = transformers.JambaConfig(**sizes, mamba_dt_rank=16, mamba_d_state=4)
    source, name = save(tmp_path / "jamba", config), "model.layers.0.mamba.dt_proj.weight"
    options = {"text": text, "static": True}
    with pytest.raises(CheckpointError, match=r"never calls .* drop `include`"):
        calibrate(source, tmp_path / "out", **options, include="*dt_proj", progress=pytest.fail)
    assert not (tmp_path / "out").exists()
    found = calibrate(source, tmp_path / "out", **options)
    assert found.skipped[name] == "text never reaches it"
    assert torch.equal(tensors_in(found.out)[name], tensors_in(source)[name])
    assert models.load(found.out)(models.TOKENS, use_cache=False).logits.isfinite().all()


def test_static_scales_see_every_token_of_layers_that_share_a_cache(text, tmp_path):
    """Asked for the last logits only, Gemma 4 gives its last layers only the last token."""
    sizes = SIZES | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "num_key_value_heads": 2}
    sizes |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "head_dim": 16}
    sizes |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 256}
    source = save(tmp_path / "gemma", transformers.Gemma4TextConfig(**sizes, global_head_dim=32))
    stored = tensors_in(calibrate(source, tmp_path / "out", text=text, static=True).out)
    original, used = models.load(source, dtype=torch.float32), []
    for name, layer in original.named_modules():
        if (scale := stored.get(f"{name}.input_scale")) is not None:
            layer.register_forward_pre_hook(lambda _, x, s=scale: used.append(x[0].abs().max() / s))
    original(windows(source, text, False))
    assert len(used) > 20
    assert max(used) <= 448 / 2


@pytest.mark.parametrize("options", [{"scheme": "nvfp4"}, {"static": True, "kv_cache": True}])
def test_plain_rounding_is_written_if_it_does_better(llama, text, tmp_path, monkeypatch, options):
    monkeypatch.setattr(statistics, "_REFIT", (20, 20))
    found = calibrate(llama, tmp_path / "out", text=text, **options)
    assert found.divergence == found.plain_divergence
    assert "no-gain" in {finding.code for finding in found.warnings}
    fp8.checkpoint.quantize(llama, tmp_path / "plain", scheme=options.get("scheme"))
    ours, plain = (tensors_in(tmp_path / name) for name in ("out", "plain"))
    assert all(torch.equal(ours[name].float(), plain[name].float()) for name in plain)
    assert (len(ours) > len(plain)) == ("static" in options)
    assert not list((tmp_path / "out").glob(".*"))


def test_a_model_that_needs_images_too_is_refused(text, tmp_path):
    tiny.build("CLIPModel").save_pretrained(tmp_path / "clip")
    with pytest.raises(CheckpointError, match="on text alone, which a CLIPModel"):
        calibrate(tmp_path / "clip", tmp_path / "out", text=text)


def test_static_picks_a_scheme_that_the_fp8_dialect_has(llama, text, tmp_path):
    calibrate(llama, tmp_path, text=text, dialect="fp8", static=True)
    assert tensors_in(tmp_path)["model.layers.0.mlp.up_proj.activation_scale"] > 0


def test_the_work_outlives_a_refusal_to_write(llama, text, tmp_path, monkeypatch):
    note = tmp_path / "notes.txt"
    with pytest.raises(CheckpointError, match="already holds other files"):
        calibrate(llama, tmp_path, text=text, progress=lambda *_: note.write_text("mine"))
    note.unlink()
    monkeypatch.setattr(rounding, "_with_feedback", lambda *_: pytest.fail("it began again"))
    calibrate(llama, tmp_path, text=text)


def stop_at(stage, error):
    def progress(now, done, total):
        if now == stage and done:
            raise error

    return progress


def test_a_store_serves_only_its_own_run_and_enters_no_result(llama, text, tmp_path):
    source, out = shutil.copytree(llama, tmp_path / "source"), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        calibrate(source, out, text=text, progress=stop_at("Calibrating", KeyboardInterrupt))
    work = files_in(out)
    words = json.loads((source / "tokenizer.json").read_text())
    words["model"]["vocab"] = {word: 255 - n for word, n in words["model"]["vocab"].items()}
    (source / "tokenizer.json").write_text(json.dumps(words))
    for run in (functools.partial(calibrate, text=text), fp8.checkpoint.quantize):
        with pytest.raises(CheckpointError, match="holds an unfinished calibration"):
            run(source, out)
        assert files_in(out) == work
    fp8.checkpoint.quantize(source, out, overwrite=True)
    assert not list(out.glob(".*"))


def test_a_calibration_keeps_other_runs_out(llama, text, tmp_path):
    runs = [functools.partial(calibrate, text=text, static=True), fp8.checkpoint.quantize]

    def intrude(stage, done, total):
        if done and runs:
            with pytest.raises(CheckpointError, match="another run is writing"):
                runs.pop()(llama, tmp_path, overwrite=True)

    calibrate(llama, tmp_path, text=text, progress=intrude)
    assert not runs
    assert not list(tmp_path.glob(".*"))


def test_the_space_check_counts_the_store(llama, text, tmp_path, monkeypatch):
    plain = fp8.checkpoint.quantize(llama, tmp_path / "plain", scheme="nvfp4").out
    with pytest.raises(KeyboardInterrupt):
        calibrate(
            llama,
            tmp_path / "cut",
            text=text,
            scheme="nvfp4",
            progress=stop_at("Measuring", KeyboardInterrupt),
        )
    both = sum(len(x) for out in (plain, tmp_path / "cut") for x in files_in(out).values())
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=both - 1))
    with pytest.raises(OSError, match="for the calibrated layers"):
        calibrate(llama, tmp_path / "out", text=text, scheme="nvfp4")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("fail", "raised"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), MemoryError),
        (lambda: 1 / 0, CheckpointError),
    ],
)
def test_the_work_outlives_an_error_in_the_model(llama, text, tmp_path, monkeypatch, fail, raised):
    with monkeypatch.context() as patch:

        def sabotage(stage, done, total):
            if stage == "Measuring":
                patch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda *_: fail())

        with pytest.raises(raised):
            calibrate(llama, tmp_path, text=text, progress=sabotage)
    monkeypatch.setattr(rounding, "_with_feedback", lambda *_: pytest.fail("it began again"))
    calibrate(llama, tmp_path, text=text)


def test_attention_may_ask_an_absent_cache_for_its_length(text, tmp_path):
    config = transformers.MptConfig(
        vocab_size=256, d_model=64, n_heads=2, n_layers=1, max_seq_len=64
    )
    source = save(tmp_path / "mpt", config)
    found = calibrate(source, tmp_path / "out", text=text, kv_cache=True)
    measured = kl(source, load(tmp_path / "out", activations=True), windows(source, text, True))
    assert found.divergence == pytest.approx(measured, rel=0.02)


def test_a_weight_with_nan_leaves_nothing(llama, text, tmp_path):
    source = save(tmp_path / "source", transformers.LlamaConfig(**SIZES))
    weights = tensors_in(llama)
    weights["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(weights, source / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"up_proj\.weight holds NaN"):
        calibrate(source, tmp_path / "out", text=text)
    assert not (tmp_path / "out").exists()


def test_a_quantized_source_gets_static_scales_beside_its_own_bytes(llama, text, tmp_path):
    source = fp8.checkpoint.quantize(llama, tmp_path / "fp8").out
    with pytest.raises(CheckpointError, match="no layer would be rounded afresh"):
        calibrate(source, tmp_path / "out", text=text, scheme="channel")
    assert calibrate(source, tmp_path / "out", text=text, kv_cache=True, dry_run=True).changed
    blocks = fp8.checkpoint.quantize(llama, tmp_path / "blocks", scheme="mxfp8").out
    with pytest.raises(CheckpointError, match="its schemes have no static input scales"):
        calibrate(blocks, tmp_path / "out", text=text, static=True)
    with pytest.raises(CheckpointError, match="give a lower budget"):
        calibrate(source, tmp_path / "out", text=text, bits=9)
    found = calibrate(source, tmp_path / "out", text=text, static=True, kv_cache=True)
    before, after = tensors_in(source), tensors_in(found.out)
    assert all(
        torch.equal(x.view(torch.uint8), after[n].view(torch.uint8)) for n, x in before.items()
    )
    added = [name.rpartition(".")[2] for name in after.keys() - before.keys()]
    assert sorted(added) == ["input_scale"] * 14 + ["k_scale"] * 2 + ["v_scale"] * 2
    assert kl(llama, models.load(found.out, dtype=torch.float32), windows(llama, text, True)) < 0.02


def test_the_command(llama, text, tmp_path):
    result = CliRunner().invoke(_app, ["quantize", str(llama), str(tmp_path), "--text", str(text)])
    assert "KL on 128 held-out tokens" in result.stdout, result.output
