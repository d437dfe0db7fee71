"""`bits` and `size`, judged by the files that are written and by what transformers computes."""

import re

import pytest
import torch
import transformers
from safetensors.torch import save_file
from typer.testing import CliRunner

import fp8kit as fp8
from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._planning import Plan, draft_of, load_original
from fp8kit.cli import _app
from fp8kit.torch import calibrate, evaluate, load
from fp8kit.torch._model.damage import measure_damage
from fp8kit.torch._model.divergence import compare
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Text

from support import models
from support.calibration import SIZES, StoredWork, kl, windows
from support.checkpoints import files_in, tensors_in
from support.language_models import save

LOADS = {"transformers": "loads", "vllm": "loads"}


def bits_in(folder, source):
    stored, weights = (
        [t for name, t in tensors_in(each).items() if "_proj." in name] for each in (folder, source)
    )
    return 8 * sum(t.nbytes for t in stored) / sum(t.numel() for t in weights)


def bytes_in(folder):
    return sum(map(len, files_in(folder).values()))


@pytest.mark.heavy
def test_more_bits_give_less_error_and_are_never_exceeded(llama, text, tmp_path):
    errors = []
    for bits, kinds in (4.6, {"nvfp4"}), (6, {"nvfp4", "channel"}), (12, {"channel"}):
        found = calibrate(llama, out := tmp_path / str(bits), text=text, bits=bits)
        assert 0.85 * bits < bits_in(out, llama) <= bits
        assert found.bits == pytest.approx(bits_in(out, llama))
        assert set(found.schemes.values()) >= kinds
        assert fp8.checkpoint.check(out).verdicts == LOADS
        errors.append(kl(llama, models.load(out, dtype=torch.bfloat16), windows(llama, text, True)))
        assert found.divergence == pytest.approx(errors[-1], rel=0.2, abs=1e-3)
    assert errors == sorted(errors, reverse=True)
    assert "the budget has room for it" in found.skipped.values()


def test_the_bits_go_where_they_matter(llama, text, tmp_path):
    """The MLP of one block is turned down, so that its errors hardly reach the outputs."""
    for quiet in 0, 1:
        source = save(tmp_path / f"source{quiet}", transformers.LlamaConfig(**SIZES))
        weights = tensors_in(source)
        weights[f"model.layers.{quiet}.mlp.down_proj.weight"] /= 64
        save_file(weights, source / "model.safetensors", {"format": "pt"})
        found = calibrate(source, tmp_path / str(quiet), text=text, bits=7.3, weights_only=True)
        narrow = {name for name, kind in found.schemes.items() if kind == "nvfp4"}
        assert narrow >= {f"model.layers.{quiet}.mlp.{x}_proj.weight" for x in ("up", "down")}
        assert f"model.layers.{1 - quiet}.mlp.down_proj.weight" not in narrow


@pytest.mark.parametrize("options", [{}, {"static": True, "kv_cache": True, "rescale": True}])
def test_size_counts_every_file_and_the_least_is_met(text, tmp_path, options):
    source = save(tmp_path / "source", transformers.LlamaConfig(**SIZES))
    (source / "README.md").write_text("A card. " * 500)
    with pytest.raises(CheckpointError, match="no mix of this model is that small") as refusal:
        calibrate(source, tmp_path / "least", text=text, size="10kB", **options)
    assert not (tmp_path / "least").exists()
    least = round(1000 * float(re.search(r"`size='([\d.]+)kB'`", str(refusal.value))[1]))
    for size in least, least + 12_000:
        found = calibrate(source, tmp_path / str(size), text=text, size=size, **options)
        assert size - (200 if size == least else 4000) < bytes_in(found.out) <= size
    assert set(found.schemes.values()) == {"nvfp4", "channel"}
    assert fp8.checkpoint.check(found.out).ok


def test_budgets_that_make_no_sense_are_refused(llama, text, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(CheckpointError, match=r"the least is `bits=4\.507`"):
        calibrate(llama, out, text=text, bits=4.5)
    assert calibrate(llama, out, text=text, bits=4.507, dry_run=True).bits <= 4.507
    with pytest.raises(CheckpointError, match="with no layer quantized"):
        calibrate(llama, out, text=text, size="12GB")
    with pytest.raises(CheckpointError, match="the fp8 dialect declares one for all layers"):
        calibrate(llama, out, text=text, bits=6, dialect="fp8")
    with pytest.raises(ValueError, match="give only one"):
        calibrate(llama, out, text=text, bits=6, size="1MB")
    assert not out.exists()


def test_other_options_hold_within_a_budget(llama, text, tmp_path):
    scheme = {"o_proj": "mxfp8", "*": "mxfp4"}
    options = {"scheme": scheme, "skip": "1.mlp.down_proj", "include": "lm_head"}
    found = calibrate(llama, tmp_path, text=text, bits=8, weights_only=True, **options)
    kinds = {
        n.removesuffix(".weight").removeprefix("model.layers."): x for n, x in found.schemes.items()
    }
    assert kinds["0.self_attn.o_proj"] == kinds["1.self_attn.o_proj"] == "mxfp8"
    assert "lm_head" in kinds
    assert "1.mlp.down_proj" not in kinds
    assert set(kinds.values()) == {"mxfp8", "mxfp4", "channel"}
    stored = sum(t.nbytes for n, t in tensors_in(tmp_path).items() if re.search("proj|head", n))
    weights = sum(t.numel() for n, t in tensors_in(llama).items() if re.search("proj|head", n))
    assert 7 < 8 * stored / weights <= 8


def test_a_mixture_of_experts_gets_a_mix_that_loads(text, tmp_path):
    sizes = SIZES | {"num_key_value_heads": 2, "moe_intermediate_size": 32, "num_experts": 4}
    source = save(tmp_path / "moe", transformers.Qwen3MoeConfig(**sizes, num_experts_per_tok=2))
    with pytest.raises(CheckpointError, match=r"More nvfp4 needs .* tensor scales of experts"):
        calibrate(source, tmp_path / "out", text=text, bits=5, scheme="nvfp4")
    found = calibrate(source, out := tmp_path / "out", text=text, bits=6.5)
    assert 5.5 < bits_in(out, source) <= 6.5
    assert fp8.checkpoint.check(out).verdicts == LOADS
    ids = windows(source, text, True)
    measured = kl(source, models.load(out, dtype=torch.bfloat16), ids)
    assert found.divergence == pytest.approx(measured, rel=0.25)
    plain = fp8.checkpoint.quantize(source, tmp_path / "plain", scheme="mxfp4")
    assert measured < 0.6 * kl(source, load(plain.out, activations=True), ids)


def test_layers_of_an_fp8_source_that_stay_in_fp8_keep_their_bytes(text, tmp_path):
    config = transformers.LlamaConfig(**SIZES | {"hidden_size": 128, "intermediate_size": 128})
    llama = save(tmp_path / "llama", config)
    source = fp8.checkpoint.quantize(llama, tmp_path / "fp8", scheme="block").out
    found = calibrate(source, tmp_path / "out", text=text, bits=6)
    assert set(found.schemes.values()) == {"nvfp4", "block"}
    assert bits_in(found.out, llama) <= 6
    before, after = tensors_in(source), tensors_in(found.out)
    for name in (name for name, kind in found.schemes.items() if kind == "block"):
        for part in name, f"{name}_scale":
            assert torch.equal(before[part].view(torch.uint8), after[part].view(torch.uint8))
    assert found.divergence < found.plain_divergence


@pytest.mark.heavy
@pytest.mark.parametrize("stop", ["Trying channel", "Calibrating", "Writing"])
def test_a_run_resumes_with_the_same_bytes(llama, text, tmp_path, stop):
    options = {"text": text, "bits": 6, "rescale": True}
    calibrate(llama, tmp_path / "whole", **options)

    def interrupt(stage, done, total):
        if stage == stop and done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calibrate(llama, tmp_path / "cut", progress=interrupt, **options)
    work = StoredWork(tmp_path / "cut")
    calibrate(llama, tmp_path / "cut", progress=work, **options)
    assert files_in(tmp_path / "cut") == files_in(tmp_path / "whole")
    assert len(work.files) >= 14 + 8  # one scheme is tried, and half of the next
    assert not work.redone


def test_the_command(llama, text, tmp_path):
    line = ["quantize", str(llama), str(tmp_path / "out"), "--text", str(text), "--bits"]
    assert "only one of the mixes" in CliRunner().invoke(_app, [*line, "6", "--dry-run"]).stdout
    shown = re.search(r"Bits: ([\d.]+)", CliRunner().invoke(_app, [*line, "6"]).stdout)
    assert float(shown[1]) == pytest.approx(bits_in(tmp_path / "out", llama), abs=1e-3)


@pytest.mark.parametrize("kind", ["Llama", "Bert"])
def test_a_layers_damage_predicts_what_it_alone_does(kind, text, tmp_path):
    """In BERT, attention averages over tokens, so the errors of its values add up."""
    loader = (
        transformers.AutoModelForMaskedLM if kind == "Bert" else transformers.AutoModelForCausalLM
    )
    source = load_original(
        save(tmp_path, getattr(transformers, f"{kind}Config")(**SIZES), loader), ""
    )
    plan, original = draft_of(source, "channel", False).plan, SimulatedModel(Plan(source))
    tokens = Text.of(windows(tmp_path, text, False).split(1))
    damage = measure_damage(original, {"": plan}, tokens, lambda *_: None)[""]
    alone = {name: original.under(Plan(source, {name: x})) for name, x in plan.layers.items()}
    found = compare(
        original, alone, Text.of([torch.cat([*tokens.batches()])]), "", lambda *_: None
    ).divergences
    largest = max(each.mean for each in found.values())
    for name in (name for name in found if found[name].mean > largest / 100):
        assert 0.5 < damage[name] / (2 * tokens.tokens) / found[name].mean < 2, name


def test_evaluate_measures_mixes_of_rising_size(llama, text):
    found = evaluate(llama, text=text, schemes="nvfp4", mixes=True, window=64)
    costs = list(found.mixes.values())
    assert len(costs) == 5
    assert (costs[0].kl, costs[0].size) == (found.schemes["nvfp4"].kl, found.schemes["nvfp4"].size)
    assert costs == sorted(costs, key=lambda x: x.size) == sorted(costs, key=lambda x: -x.kl)
