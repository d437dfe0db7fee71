"""Loading checkpoints in transformers, and comparing them with an independent dequantization."""

import tempfile

import torch
import transformers

import fp8kit as fp8
from fp8kit.checkpoint._planning import prepare

from support.checkpoints import config_of, dequantized, write_model

TOKENS = torch.arange(3, 19)[None]


def load(folder, *, dense=False, **options):
    """The model, which must have taken every tensor and lacked none.

    `dense` has compressed-tensors multiply the scales in on loading, and leave activations alone.
    """
    config = config_of(folder)
    if dense and config.get("quantization_config", {}).get("quant_method") == "compressed-tensors":
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    kind = getattr(transformers, config["architectures"][0])
    model, info = kind.from_pretrained(folder, output_loading_info=True, **options)
    if "quantization_config" in options:  # it has no use for static activation scales
        info["unexpected_keys"] = [k for k in info["unexpected_keys"] if "input_scale" not in k]
    assert not any(info.values()), info
    return model.eval()


def logits(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    inputs = {"input_ids": TOKENS}
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.ones(1, 80, 3000, dtype=model.dtype)}
    with torch.no_grad():
        return model(**inputs, **extra).logits


def assert_loads_exactly(folder, dtype=torch.bfloat16):
    """Weights and logits equal those of a plain model that is given the dequantized weights."""
    config = config_of(folder)
    config.pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as plain:
        expected = load(write_model(plain, dequantized(folder, dtype), config), dtype=dtype)
        model = load(folder, dense=True, dtype=dtype)
        assert_same_weights(model, expected)
        wanted = logits(expected)
    assert wanted.isfinite().all()
    assert torch.equal(logits(model), wanted)
    # As users load it, activations are quantized, and the first call multiplies the scales in.
    served = load(folder, dtype=dtype)
    assert logits(served).isfinite().all()
    assert_same_weights(served, expected)


def assert_transformers_has_its_values(folder, plain):
    """Its weights equal those of `dequantize`, which are written to `plain`."""
    fp8.checkpoint.dequantize(folder, plain)
    served = load(folder)
    assert logits(served).isfinite().all()  # the first call multiplies the scales in
    if served.config.model_type != "llama4_text":
        assert_same_weights(served, load(plain))
        return
    found, stored = served.state_dict(), fp8.checkpoint.open(folder)  # its experts stay apart
    for name in (name for name in stored if isinstance(stored[name], fp8.ScaledArray)):
        assert torch.equal(found[name], torch.from_numpy(fp8.dequantize(stored[name])).bfloat16())


def assert_same_weights(model, expected):
    found = model.state_dict()
    for name, weight in expected.state_dict().items():
        assert torch.equal(found[name], weight), name


def write_static(source, out, **options):
    """A checkpoint with a static scale for each input, which is made up and not measured."""
    prepared = prepare(source, out, activations="static", **options)
    plan = prepared.plan.with_layers(lambda x: x._replace(inputs=x.inputs._replace(scale=0.25)))
    return prepared.revised(plan).write().out
