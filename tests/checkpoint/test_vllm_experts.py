"""The forms in which vLLM loads experts, and the advice where it does not."""

import pytest
import torch

from fp8kit import checkpoint

from support.checkpoints import config_of, edit_config, tensors_in, write_model

pytestmark = pytest.mark.usefixtures("fragments")

EXPERTS = [
    f"model.layers.0.mlp.experts.{n}.{x}_proj" for n in (0, 1) for x in ("gate", "up", "down")
]
STATIC = {"num_bits": 8, "type": "float", "dynamic": False, "strategy": "tensor"}


@pytest.fixture
def quantized(tmp_path):
    """Writes experts with these options, and then declares `inputs` for their activations."""
    modules = [*EXPERTS, "model.layers.0.self_attn.o_proj"]
    tensors = {f"{module}.weight": torch.ones(128, 128) for module in modules}
    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    source = write_model(tmp_path / "in", tensors, config)

    def write(inputs=None, **options):
        out = tmp_path / "out"
        checkpoint.quantize(source, out, force=True, **{"dialect": "compressed-tensors"} | options)
        if inputs:
            groups = config_of(out)["quantization_config"]["config_groups"]
            groups["group_0"]["input_activations"] |= inputs
            edit_config(out, config_groups=groups)
        if inputs == STATIC:
            scales = {f"{module}.input_scale": torch.ones(1) for module in modules}
            return write_model(tmp_path / "static", tensors_in(out) | scales, config_of(out))
        return out

    return write


def verdict(path):
    return checkpoint.check(path, loader="vllm").verdicts["vllm"]


def remedy(path):
    """That of the faults, all of which are the experts'."""
    faults = [f for f in checkpoint.check(path, loader="vllm").findings if f.severity == "fault"]
    assert {(f.code, f.tensor) for f in faults} == {
        ("unsupported-form", f"{module}.weight") for module in EXPERTS
    }
    (text,) = {fault.remedy for fault in faults}
    return text


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "channel"},
        {"scheme": "tensor", "inputs": STATIC},
        {"scheme": "nvfp4", "weights_only": True},
    ],
    ids=["dynamic", "static", "weights only"],
)
def test_a_form_that_loads(quantized, options):
    assert verdict(quantized(**options)) == "loads"


@pytest.mark.parametrize("scheme", ["channel", "tensor", "block"])
def test_fp8_weights_only_fail(quantized, scheme):
    advice = remedy(quantized(scheme=scheme, weights_only=True))
    assert "scheme='channel'" in advice
    assert advice.endswith("without `weights_only`")


def test_static_inputs_need_tensor_scales(quantized):
    advice = remedy(quantized(scheme="channel", inputs=STATIC))
    assert advice.endswith("`scheme='tensor', dialect='compressed-tensors', static=True`")


@pytest.mark.parametrize(("scheme", "strategy"), [("channel", "tensor"), ("tensor", "token")])
def test_convert_mends_inputs_of_another_strategy(quantized, tmp_path, scheme, strategy):
    out = quantized(scheme=scheme, inputs={"strategy": strategy})
    assert "fp8kit convert --dialect compressed-tensors" in remedy(out)
    checkpoint.convert(out, tmp_path / "converted", dialect="compressed-tensors", force=True)
    assert verdict(tmp_path / "converted") == "loads"


def test_the_advice_for_wide_inputs_suits_experts(quantized):
    report = checkpoint.check(quantized(scheme="mxfp8", weights_only=True), loader="vllm")
    (warning,) = (f for f in report.findings if f.code == "activations-quantized")
    assert "scheme='nvfp4'" in warning.remedy
