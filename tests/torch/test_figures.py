"""Each printed figure is the file's, as `evaluate --against` and transformers measure it."""

import itertools
import random
import shlex

import pytest
import torch
import transformers
from typer.testing import CliRunner

import fp8kit as fp8
from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._planning import InputRule, prepare, read_plan
from fp8kit.cli import _app
from fp8kit.torch import Recipe, calibrate, convert, evaluate, export, load
from fp8kit.torch._model.simulated import SimulatedModel

from support import models, tiny
from support.calibration import kl as kl_from
from support.checkpoints import config_of, edit_config, tensors_in
from support.language_models import save, save_tokenizer
from support.needs import ROOT

SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64}
SCHEMES = ("tensor", "channel", "block", "mxfp8", "nvfp4", "mxfp4")
SKIPS = ((), ("*.0.self_attn.q_proj",), ("*down_proj", "*.1.self_attn.o_proj"))
WINDOWS = (" ".join((ROOT / "LICENSE").read_text().split())[n : n + 64] for n in range(0, 576, 64))
WINDOWS = list(WINDOWS)  # of a byte for each token. Calibration holds out the fifth.


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("llama"), transformers.LlamaConfig(**SIZES))
    (folder / "all.txt").write_text("".join(WINDOWS))
    (folder / "held-out.txt").write_text(WINDOWS[4])
    return folder


def against(source, out, text):
    return evaluate(source, text=text, against=out).schemes["checkpoint"]


def share_nearly_equal_inputs(ours, theirs, ids):
    """The order of a float32 sum can tip a rounding, and that spreads to all later tokens."""
    inputs = {}

    def shared(name, x):
        is_near = (x - inputs[name]).norm(dim=-1, keepdim=True) < 1e-5 * x.norm(
            dim=-1, keepdim=True
        )
        return torch.where(is_near, inputs[name], x)

    in_both = dict(ours.named_modules()).keys() & dict(theirs.named_modules()).keys()
    for name in (name for name in in_both if name.endswith("_proj")):
        ours.get_submodule(name).register_forward_pre_hook(
            lambda _, x, n=name: inputs.update({n: x[0]}), prepend=True
        )
        theirs.get_submodule(name).register_forward_pre_hook(lambda _, x, n=name: shared(n, x[0]))
    ours(ids)


@torch.no_grad()
def assert_transformers_measures(kl, source, out, text):
    ids = transformers.AutoTokenizer.from_pretrained(source)(text.read_text()).input_ids
    # It takes FP4 only in bfloat16, which holds those weights exactly. The first call widens them.
    models.logits(served := models.load(out, dtype=torch.bfloat16))
    original = models.load(source, dtype=torch.float32)
    (group, *_) = config_of(out)["quantization_config"]["config_groups"].values()
    if group["format"] == "float-quantized":
        served = models.load(out, dtype=torch.float32)
    torch.nn.Module.float(served)
    share_nearly_equal_inputs(fp8.torch.load(out, activations=True), served, torch.tensor([ids]))
    p, q = (m(torch.tensor([ids])).logits.log_softmax(-1) for m in (original, served))
    # A config does not say how the scales of MX inputs are rounded, and loaders differ in that.
    has_own_rule = (group["input_activations"] or {}).get("group_size") == 32
    tolerance = 0.25 if has_own_rule else 0.01
    assert float((p.exp() * (p - q)).sum(-1).mean()) == pytest.approx(kl, rel=tolerance)


def assert_errors_are_the_files(summary, weights):
    stored = fp8.checkpoint.open(summary.out)
    assert summary.errors.keys() == set(summary.changed)
    for name, error in summary.errors.items():
        weight = weights[name].double()
        found = torch.from_numpy(fp8.dequantize(stored[name])) - weight
        assert error == pytest.approx(float(found.norm() / weight.norm()), rel=1e-4)


@pytest.mark.parametrize(("seed", "scheme"), list(enumerate(SCHEMES)))
def test_what_evaluate_says_of_its_command(llama, tmp_path, monkeypatch, seed, scheme):
    draw, text = random.Random(seed), llama / "held-out.txt"
    options = {"text": text, "schemes": scheme, "weights_only": scheme != "mxfp8" and seed % 3 == 1}
    whole = evaluate(llama, **options)
    less = evaluate(llama, **options, max_kl=whole.schemes[scheme].kl * draw.uniform(0.4, 0.8))
    for found, cost in (whole, whole.schemes[scheme]), (less, less.with_skip):
        monkeypatch.chdir(tmp_path)
        done = CliRunner().invoke(_app, [*shlex.split(found.command)[1:], "--overwrite"])
        assert done.exit_code == 0, done.output
        (out,) = tmp_path.iterdir()
        assert against(llama, out, text) == cost
        assert found.format == fp8.Scheme.of(scheme).format.name
        assert_transformers_measures(cost.kl, llama, out, text)


def calibrations():
    """Each scheme with each kind of inputs that it has, and skips and caches at random."""
    draw = random.Random(0)
    for scheme, inputs in itertools.product(SCHEMES, ("", "weights_only", "static")):
        if inputs != "static" or scheme in ("tensor", "channel", "nvfp4"):
            options = {"scheme": scheme, "skip": draw.choice(SKIPS)} | (
                {inputs: True} if inputs else {}
            )
            yield options | ({"kv_cache": True} if draw.random() < 0.4 else {})


@pytest.mark.parametrize("options", list(calibrations()), ids=str)
def test_what_calibrate_says_of_its_result(llama, tmp_path, options):
    found = calibrate(llama, out := tmp_path / "out", text=llama / "all.txt", **options)
    text = llama / "held-out.txt"
    assert against(llama, out, text).kl == pytest.approx(found.divergence, rel=1e-6)
    assert_transformers_measures(found.divergence, llama, out, text)
    assert_errors_are_the_files(found, tensors_in(llama))
    assert found.divergence <= found.plain_divergence
    if options.keys().isdisjoint({"static", "kv_cache"}):
        plain = fp8.checkpoint.quantize(llama, tmp_path / "plain", **options).out
        assert config_of(plain) == config_of(out)
        assert against(llama, plain, text).kl == pytest.approx(found.plain_divergence, rel=1e-6)


@pytest.mark.parametrize("name", ["Molmo2ForConditionalGeneration", "FalconMambaForCausalLM"])
def test_layers_that_are_split_or_are_called_only_if_quantized(llama, tmp_path, name):
    tiny.build(name).save_pretrained(source := tmp_path / "source")
    save_tokenizer(source)
    text, out = llama / "held-out.txt", fp8.checkpoint.quantize(source, tmp_path / "out").out
    planned = evaluate(source, text=text, schemes="channel").schemes["channel"]
    assert against(source, out, text) == planned
    assert_transformers_measures(planned.kl, source, out, text)
    ours, theirs = load(out, activations=True), models.load(out, dtype=torch.float32)
    share_nearly_equal_inputs(ours, theirs, models.TOKENS)
    torch.testing.assert_close(models.logits(ours), models.logits(theirs), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["Molmo2ForConditionalGeneration", "HrmTextForCausalLM"])
def test_weights_that_are_split_stay_on_disk_and_are_ranked_and_calibrated(llama, tmp_path, name):
    tiny.build(name).save_pretrained(source := tmp_path / "source")
    save_tokenizer(source)
    simulated = SimulatedModel(prepare(source, tmp_path / "none").plan.original())
    held = [path for path, x in simulated.module.named_parameters() if x.ndim > 1]
    assert not [path for path in held if ".layers." in path]
    theirs = models.load(source, dtype=torch.float32)
    torch.testing.assert_close(models.logits(simulated.module), models.logits(theirs))
    found = calibrate(source, tmp_path / "out", text=llama / "all.txt")
    assert not found.fallbacks
    assert found.divergence < 0.8 * found.plain_divergence
    ranked = evaluate(source, text=llama / "held-out.txt", schemes="channel").layers
    assert {f"{module}.weight" for module in ranked} == set(found.changed)


def test_static_scales_that_transformers_would_lose_are_refused(llama, tmp_path):
    (model := tiny.build("Molmo2ForConditionalGeneration")).save_pretrained(
        source := tmp_path / "a"
    )
    save_tokenizer(source)
    options = {"out": tmp_path / "out", "text": llama / "all.txt", "static": True}
    with pytest.raises(
        CheckpointError, match=r"loses the scale of its input.\s+Instead, drop `static`"
    ):
        calibrate(source, **options)
    out = calibrate(source, **options, force=True).out
    assert fp8.checkpoint.check(out).verdicts["transformers"] == "fails"
    missing = type(model).from_pretrained(out, output_loading_info=True)[1]["missing_keys"]
    assert any(name.endswith("up_proj.input_scale") for name in missing)


def test_experts(tmp_path, llama):
    config = transformers.Qwen3MoeConfig(
        **SIZES, moe_intermediate_size=32, num_experts=4, num_experts_per_tok=2
    )
    source, text = save(tmp_path / "moe", config), llama / "held-out.txt"
    planned = evaluate(source, text=text, schemes="channel")
    fp8.checkpoint.quantize(source, tmp_path / "plain")
    assert against(source, tmp_path / "plain", text) == planned.schemes["channel"]
    found = calibrate(source, tmp_path / "out", text=llama / "all.txt", static=True, kv_cache=True)
    assert against(source, found.out, text).kl == pytest.approx(found.divergence, rel=1e-6)
    assert "stacks the experts" in planned.advice
    assert "--weights-only" not in planned.advice
    assert "server-figures" in {finding.code for finding in found.warnings}


@pytest.mark.parametrize(
    ("name", "is_stacked"), [("PhimoeForCausalLM", True), ("Llama4ForCausalLM", False)]
)
def test_experts_inputs_are_said_to_stay_wide_where_they_do(llama, tmp_path, name, is_stacked):
    tiny.build(name).save_pretrained(source := tmp_path / "source")
    save_tokenizer(source)
    text, out = llama / "held-out.txt", fp8.checkpoint.quantize(source, tmp_path / "out").out
    for options in {"schemes": "channel"}, {"against": out}:
        assert ("server's figures" in evaluate(source, text=text, **options).advice) == is_stacked
    ours, theirs = load(out, activations=True), models.load(out, dtype=torch.float32)
    for path, layer in ours.named_modules():
        if is_stacked and ".experts." in path:
            layer.activations = None
    share_nearly_equal_inputs(ours, theirs, models.TOKENS)
    torch.testing.assert_close(models.logits(ours), models.logits(theirs), rtol=0, atol=1e-4)


@torch.no_grad()
def test_the_figure_of_transformers_on_a_cpu_is_named_in_the_fp8_dialect(llama, tmp_path):
    found = calibrate(llama, out := tmp_path / "out", text=llama / "all.txt", dialect="fp8")
    (warning,) = (finding for finding in found.warnings if finding.code == "server-figures")
    assert "--weights-only" in warning.remedy
    options = {"text": llama / "held-out.txt", "against": out}
    assert "--weights-only gives its own" in evaluate(llama, **options).advice
    own = evaluate(llama, **options, weights_only=True)
    assert "server's figures" not in own.advice
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(llama)(WINDOWS[4]).input_ids])
    theirs = kl_from(llama, models.load(out, dtype=torch.float32), ids)
    assert own.schemes["checkpoint"].kl == pytest.approx(theirs, rel=0.01)


@pytest.mark.parametrize(
    ("recipe", "declared"),
    [
        ("current", "as trained"),
        ("rowwise", "as trained"),
        ("blockwise", "as trained"),
        ("mxfp8", "as trained"),
        (Recipe("channel", "tensor", None), "as trained"),
        (Recipe("mxfp4", "mxfp4", None), "as trained"),
        (Recipe(None, "mxfp4", None), "as trained"),
        (Recipe("mxfp8", "mxfp4", None), None),
        (Recipe("channel", "block", None), 8),
    ],
    ids=str,
)
def test_an_export_computes_what_was_trained_or_says_so(llama, tmp_path, recipe, declared):
    model = convert(models.load(llama, dtype=torch.float32), recipe, skip="lm_head")
    summary = export(model, tmp_path)
    assert_errors_are_the_files(summary, model.state_dict())
    is_warned = "activations-changed" in {finding.code for finding in summary.warnings}
    assert is_warned == (declared != "as trained")
    if is_warned:
        (group,) = config_of(tmp_path)["quantization_config"]["config_groups"].values()
        assert (group["input_activations"] or {}).get("num_bits") == declared
    else:
        trained, served = models.logits(model), models.logits(load(tmp_path, activations=True))
        wide = models.logits(models.load(llama, dtype=torch.float32))
        assert (served - trained).norm() < 0.05 * (wide - trained).norm()


@pytest.mark.parametrize(
    ("scheme", "inputs"),
    [
        ("tensor", {"strategy": "token"}),
        ("channel", {"strategy": "tensor"}),
        ("channel", {"strategy": "group", "group_size": 64}),
        ("block", {"group_size": 64}),
    ],
    ids=str,
)
def test_load_follows_the_declared_inputs(llama, tmp_path, scheme, inputs):
    fp8.checkpoint.quantize(llama, tmp_path, scheme=scheme)
    usual = models.logits(load(tmp_path, activations=True))
    groups = config_of(tmp_path)["quantization_config"]["config_groups"]
    groups["group_0"]["input_activations"] |= inputs
    edit_config(tmp_path, config_groups=groups)
    theirs = models.logits(models.load(tmp_path, dtype=torch.float32))
    ours = models.logits(load(tmp_path, activations=True))
    assert (ours - theirs).norm() < 0.05 * (usual - theirs).norm()

    out = fp8.checkpoint.convert(tmp_path, tmp_path / "again", dialect="compressed-tensors")
    is_same = torch.equal(models.logits(load(out.out, activations=True)), ours)
    assert is_same != ("activations-changed" in {finding.code for finding in out.warnings})


def test_inputs_that_cannot_be_simulated_are_refused(llama, tmp_path):
    fp8.checkpoint.quantize(llama, tmp_path)
    groups = config_of(tmp_path)["quantization_config"]["config_groups"]
    groups["group_0"]["input_activations"]["type"] = "int"
    edit_config(tmp_path, config_groups=groups)
    assert models.logits(load(tmp_path)).isfinite().all()
    with pytest.raises(CheckpointError, match=r'inputs that fp8kit cannot quantize.*"int"'):
        load(tmp_path, activations=True)


def test_a_plan_with_a_scheme_for_each_layer_is_written_and_read_back(llama, tmp_path):
    def mixed(layer):
        if ".mlp." in layer.weight.name:
            scheme = fp8.Scheme("e4m3fn", (128, 128), scale_format="bfloat16")
            return layer._replace(scheme=scheme, inputs=InputRule.beside(scheme))
        return layer._replace(inputs=None) if "o_proj" in layer.weight.name else layer

    prepared = prepare(llama, tmp_path)
    prepared.revised(plan := prepared.plan.with_layers(mixed)).write()
    read = read_plan(tmp_path, activations=True)[0].layers
    assert {n: x[1:3] for n, x in read.items()} == {n: x[1:3] for n, x in plan.layers.items()}
    assert len(config_of(tmp_path)["quantization_config"]["config_groups"]) == 3
    text = llama / "held-out.txt"
    assert_transformers_measures(against(llama, tmp_path, text).kl, llama, tmp_path, text)
    with pytest.raises(CheckpointError, match="one scheme for all layers"):
        prepare(llama, tmp_path / "fp8", dialect="fp8").revised(plan)
