"""Tiny models, against KL that is computed here from the checkpoints that `quantize` writes."""

import copy
import json
import shlex
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import fp8kit as fp8
from fp8kit.cli import _app
from fp8kit.torch import evaluate

from support import models
from support.checkpoints import config_of, dequantized
from support.commands import command
from support.language_models import save
from support.needs import ROOT, shared

TEXT = ROOT / "LICENSE"
SHORT = {"text": TEXT, "tokens": 300, "window": 128}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(vocab_size=256, num_attention_heads=2, **sizes)
    return save(tmp_path_factory.mktemp("llama"), config)


@torch.no_grad()
def log_probabilities(model, folder, text=TEXT, tokens=300, window=128):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text.read_text()).input_ids[:tokens]
    for w in torch.tensor(ids).split(window):
        yield model(w[None]).logits[0].double().log_softmax(-1), w


def divergences(model, original, folder, **text):
    pairs = zip(*(log_probabilities(m, folder, **text) for m in (original, model)), strict=True)
    return torch.cat([(p.exp() * (p - q)).sum(-1) for (p, _), (q, _) in pairs])


def rounded_input(x, scheme):
    """A layer's input as a server quantizes it, in plain torch."""
    blocks = x.unflatten(-1, (-1, 32 if scheme == "mxfp8" else x.shape[-1]))
    scale = blocks.abs().amax(-1, keepdim=True) / 448
    if scheme == "mxfp8":
        scale = scale.double().log2().ceil().exp2().float()
    return ((blocks / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)


def assert_kl_counts_activations(found, scheme, folder, out, **text):
    """`found` matches weights and inputs both quantized, and could not match the weights alone."""
    fp8.checkpoint.quantize(folder, out, scheme=scheme)
    original = models.load(folder, dtype=torch.float32)
    model = copy.deepcopy(original)
    model.load_state_dict(model.state_dict() | dequantized(out, torch.float32))
    weights_only = divergences(model, original, folder, **text).mean().item()
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, inputs: rounded_input(inputs[0], scheme))
    both = divergences(model, original, folder, **text).mean().item()
    # Where sums are taken in another order, some inputs round the other way.
    assert found.schemes[scheme].kl == pytest.approx(both, rel=0.02)
    assert weights_only < 0.8 * both


@pytest.mark.parametrize("scheme", ["tensor", "channel", "block", "mxfp8"])
def test_the_weights_are_those_that_quantize_writes(scheme, llama, tmp_path):
    fp8.checkpoint.quantize(llama, tmp_path / "out", scheme=scheme, weights_only=True)
    original = models.load(llama, dtype=torch.float32)
    written = copy.deepcopy(original)
    written.load_state_dict(dequantized(tmp_path / "out", torch.float32))
    found = evaluate(llama, **SHORT, schemes=scheme, weights_only=True)
    cost, each = found.schemes[scheme], divergences(written, original, llama)
    assert (found.tokens, found.truncated) == (300, True)  # the last window has 44
    assert cost.kl == pytest.approx(each.mean().item(), rel=1e-3)
    assert 0.3 < cost.kl_error / (each.std().item() / 300**0.5) < 5
    assert cost.size == sum(fp8.checkpoint.check(tmp_path / "out").sizes.values())

    ours, theirs = (list(log_probabilities(m, llama)) for m in (written, original))
    for windows, perplexity in ((ours, cost.perplexity), (theirs, found.perplexity)):
        surprises = torch.cat([-p.gather(1, ids[1:, None]) for p, ids in windows])
        assert perplexity == pytest.approx(surprises.mean().exp().item(), rel=1e-4)
    agree = [p.argmax(-1) == q.argmax(-1) for (p, _), (q, _) in zip(ours, theirs, strict=True)]
    assert cost.top1_agreement == pytest.approx(torch.cat(agree).double().mean().item())


@pytest.mark.parametrize("scheme", ["channel", "mxfp8"])
def test_activations_are_quantized_as_a_server_does(scheme, llama, tmp_path):
    found = evaluate(llama, **SHORT, schemes=scheme)
    assert_kl_counts_activations(found, scheme, llama, tmp_path / "out", **SHORT)


@pytest.mark.parametrize("scheme", ["tensor", "block"])
def test_a_checkpoint_measures_as_its_scheme_does(scheme, llama, tmp_path):
    fp8.checkpoint.quantize(llama, tmp_path / "out", scheme=scheme)
    found = evaluate(llama, **SHORT, against=tmp_path / "out")
    expected = evaluate(llama, **SHORT, schemes=scheme)
    assert found.schemes["checkpoint"].kl == pytest.approx(expected.schemes[scheme].kl, rel=0.02)
    assert found.layers == expected.layers
    assert found.command is None


@pytest.mark.parametrize("part", ["weights", "activations"])
def test_the_ranking_matches_quantizing_one_layer_at_a_time(part, llama):
    found = evaluate(llama, **SHORT, schemes="channel")
    original, model = (models.load(llama, dtype=torch.float32) for _ in range(2))

    def rounded(x, scale_format="float32"):
        scheme = fp8.Scheme(block=(1, -1), scale_format=scale_format)
        return fp8.dequantize(fp8.quantize(x, scheme))

    alone = []
    for name in found.layers:
        layer = model.get_submodule(name)
        if part == "weights":
            layer.weight.data = rounded(layer.weight.data, "bfloat16")
        else:
            layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
        alone.append(divergences(model, original, llama).mean().item())
        layer._forward_pre_hooks.clear()
        layer.weight.data = original.get_submodule(name).weight.data
    shares = np.array([getattr(layer, part).share for layer in found.layers.values()])
    ratios = shares / shares.sum() / (alone / np.sum(alone))
    assert max(alone) > 30 * min(alone)
    # The first layers' inputs repeat with their tokens, so those errors are not independent.
    deeper = np.array([part == "weights" or ".0.self_attn" not in name for name in found.layers])
    assert ((ratios > 1 / 3) & (ratios < 3)).all()
    assert ((ratios > 0.5) & (ratios < 2))[deeper].all()
    assert np.corrcoef(shares.argsort().argsort(), np.argsort(alone).argsort())[0, 1] > 0.95
    assert sum(layer.share for layer in found.layers.values()) == pytest.approx(1)


def test_a_layers_figures(llama):
    name, scheme = (
        "model.layers.1.mlp.down_proj",
        fp8.Scheme("e2m1fn", (1, -1), scale_format="bfloat16"),
    )
    found = evaluate(llama, **SHORT, schemes="channel", formats="e2m1fn", weights_only=True)
    weight = fp8.checkpoint.open(llama)[f"{name}.weight"].astype(np.float32)
    scaled, cost = fp8.quantize(weight, scheme), found.layers[name].weights
    assert cost.flushed == pytest.approx(np.mean(fp8.dequantize(scaled) == 0))
    assert cost.max_over_rms == pytest.approx(np.abs(weight).max() / np.sqrt(np.mean(weight**2)))
    powers = np.log2(np.abs(weight) / np.float64(scaled.scale) / 6)
    assert cost.histogram == tuple(np.histogram(powers - 1e-9, np.arange(-40, 5))[0])
    assert (cost.clipped, found.layers[name].activations, found.command) == (0, None, None)
    assert "loaders take only" in found.schemes["channel/float4_e2m1fn"].obstacle


def test_the_command_meets_max_kl(llama, tmp_path):
    limit = evaluate(llama, **SHORT, schemes="channel").schemes["channel"].kl / 3
    found = evaluate(llama, **SHORT, schemes="channel", max_kl=limit)
    assert 0 < len(found.skip) < 14
    assert found.with_skip.kl <= limit
    done = command(*shlex.split(found.command)[1:], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (out,) = tmp_path.iterdir()
    assert not fp8.checkpoint.check(out).findings
    measured = evaluate(llama, **SHORT, against=out)
    assert measured.schemes["checkpoint"].kl == pytest.approx(found.with_skip.kl, rel=0.02)
    assert found.layers.keys() - measured.layers.keys() == set(found.skip)


def test_a_checkpoint_of_other_weights_is_remarked_on(llama, tmp_path):
    other = models.load(llama)
    other.model.layers[2].mlp.up_proj.weight.data.neg_()
    other.save_pretrained(tmp_path / "other")
    fp8.checkpoint.quantize(tmp_path / "other", tmp_path / "out")
    with torch.inference_mode():
        found = evaluate(llama, tokens=16, against=tmp_path / "out")
    assert "does not explain the weights of model.layers.2.mlp.up_proj:" in found.advice


def test_weights_that_are_used_without_their_layer(tmp_path):
    config = transformers.MambaConfig(vocab_size=256, hidden_size=64, num_hidden_layers=1)
    mamba, options = save(tmp_path / "mamba", config), {"tokens": 40, "weights_only": True}
    fp8.checkpoint.quantize(mamba, tmp_path / "out", weights_only=True)
    written = evaluate(mamba, **options, against=tmp_path / "out").schemes["checkpoint"]
    assert evaluate(mamba, **options, schemes="channel").schemes["channel"] == written


def test_sampling_ignores_the_models_own_settings(llama, tmp_path):
    bent = shutil.copytree(llama, tmp_path / "bent")
    transformers.GenerationConfig.from_pretrained(llama, do_sample=True, min_p=0.9).save_pretrained(
        bent
    )
    ours, theirs = (evaluate(each, schemes="channel", tokens=130) for each in (llama, bent))
    assert (ours.tokens, ours.perplexity) == (130, theirs.perplexity)


def test_experts():
    found = evaluate(shared("checkpoints/moe-bf16"), schemes="channel", tokens=64, max_kl=1e-30)
    assert any(".experts.1.up_proj" in name and c.share for name, c in found.layers.items())
    assert found.command is None
    assert "No skip list" in found.advice


def run(*arguments):
    done = CliRunner().invoke(_app, ["evaluate", *map(str, arguments)], catch_exceptions=False)
    assert "100%" in done.stderr
    return done


@pytest.mark.heavy
def test_the_command_line(llama, tmp_path):
    state = torch.random.get_rng_state()
    done = run(llama, "--tokens", 200, "--json", "--report", tmp_path / "report.html")
    found = json.loads(done.stdout)
    assert torch.equal(torch.random.get_rng_state(), state)
    assert (done.exit_code, found["version"], found["text"]) == (0, 1, None)
    assert [cost["kl"] for cost in found["schemes"].values()] == sorted(
        cost.kl for cost in evaluate(llama, tokens=200).schemes.values()
    )
    for name, a in found["schemes"].items():
        for other, b in found["schemes"].items():
            near = abs(a["kl"] - b["kl"]) <= a["kl_error"] + b["kl_error"]
            assert (other in a["ties"]) == (near and other != name)
    report = (tmp_path / "report.html").read_text()
    assert "down_proj" in report
    assert str(llama.parent) not in report

    printed = run(llama, "--tokens", 200).stdout.splitlines()
    assert "sampled from a fixed seed" in printed[0]
    assert printed[-1] == found["command"]
    assert run(llama, "--tokens", 16, "--scheme", "channel", "--max-kl", 1e-30).exit_code == 1


def test_a_whole_file_and_the_shortest(llama, tmp_path):
    for length in (2, 129):
        (tmp_path / "text").write_text("x" * length)
        found = evaluate(llama, text=tmp_path / "text", schemes="channel", tokens=None, window=128)
        assert (found.tokens, found.truncated) == (length, False)
        assert found.schemes["channel"].kl > 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "has 0 tokens"), (b"x", "has 1 token,"), (b"caf\xe9 x", "not UTF-8")],
)
def test_bad_text(content, cause, llama, tmp_path):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        evaluate(llama, text=tmp_path / "text")


def test_bad_models(llama, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    bert = transformers.BertConfig(vocab_size=64, num_attention_heads=2, **sizes)
    transformers.BertForMaskedLM(bert).save_pretrained(tmp_path / "bert")
    transformers.BertLMHeadModel(bert).save_pretrained(tmp_path / "encoder")
    remote = shutil.copytree(llama, tmp_path / "remote")
    own = {"model_type": "mine", "architectures": ["Mine"], "auto_map": {"AutoConfig": "a.B"}}
    (remote / "config.json").write_text(json.dumps(config_of(llama) | own))
    bare = shutil.copytree(llama, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    fp8.checkpoint.quantize(llama, tmp_path / "fp8")
    for model, options, cause in [
        (tmp_path / "bert", {}, "cannot sample text of its own"),
        (tmp_path / "encoder", {}, "cannot sample text of its own"),
        (shared("checkpoints/llama-bf16"), {"against": tmp_path / "fp8"}, "is not made from"),
        (remote, {}, "remote code"),
        (bare, {"text": TEXT}, "needs the tokenizer"),
        (tmp_path / "fp8", {}, "already quantized.*`against`"),
        (llama, {"against": llama}, "no quantized layer"),
        (llama, {"against": llama, "max_kl": 1}, "drop `schemes`"),
    ]:
        with pytest.raises(ValueError, match=cause):
            evaluate(model, **options)


def test_the_floor_is_the_model_in_bfloat16(llama):
    found = evaluate(llama, **SHORT, schemes="channel")
    original, narrow = (models.load(llama, dtype=t) for t in (torch.float32, torch.bfloat16))
    assert found.floor.kl == pytest.approx(
        divergences(narrow, original, llama).mean().item(), rel=0.2
    )
    assert f"{1 - found.floor.top1_agreement:.1%} from merely running in bfloat16" in found.meaning


@pytest.mark.slow
def test_smollm2_against_plain_torch(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        folder = Path(huggingface_hub.hf_hub_download(name, file)).parent
    text = {"text": shared("opticks.txt"), "tokens": 2048, "window": 512}
    found = evaluate(name, **text, schemes=["channel", "mxfp8"])
    for scheme in found.schemes:
        assert_kl_counts_activations(found, scheme, folder, tmp_path / scheme, **text)
    assert next(iter(found.layers)) == "model.layers.29.mlp.down_proj"
