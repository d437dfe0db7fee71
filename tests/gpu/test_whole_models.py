"""A tiny language model is loaded, adapted and calibrated on a device, as it is on the CPU."""

import pytest
import torch

import fp8kit as fp8
from fp8kit._backends import choose

from support import pretend
from support.needs import ROOT

transformers = pytest.importorskip("transformers")

ON_A_GPU = torch.cuda.is_available()
WIDTH, TOKENS = (512, 256) if ON_A_GPU else (32, 16)  # the interpreter is slow
SCHEMES = ["channel", "nvfp4", *(["block", "mxfp8", "mxfp4"] if ON_A_GPU else [])]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    from support.language_models import save

    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=256, num_hidden_layers=1, max_position_embeddings=TOKENS
    )
    return save(tmp_path_factory.mktemp("llama"), config)


def use_kernels(device, monkeypatch):
    """From here on, the interpreter stands in for a card that is not there."""
    if device == "cpu":
        pretend.card("hopper", device, monkeypatch)
        monkeypatch.setattr(choose, "forced", "triton")


def lora_results(model):
    """The logits of a batch and of one token, and the gradients of an adapter."""
    peft = pytest.importorskip("peft")
    ids = torch.randint(256, (2, TOKENS), generator=torch.Generator().manual_seed(0))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    adapter, generator = [p for p in model.parameters() if p.requires_grad], torch.Generator()
    with torch.no_grad():
        for parameter in adapter:  # the same values on any device
            parameter.copy_(0.02 * torch.randn(parameter.shape, generator=generator))
        token = model((ids := ids.to(model.device))[:1, :1]).logits
    output = model(ids, labels=ids)
    gradients = torch.cat([x.flatten() for x in torch.autograd.grad(output.loss, adapter)])
    results = {"batch": output.logits, "token": token, "gradients": gradients}
    return {name: x.detach().cpu().double() for name, x in results.items()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_lora_on_a_loaded_model(scheme, dtype, llama, device, tmp_path, monkeypatch):
    monkeypatch.setattr(choose, "forced", None)
    fp8.checkpoint.quantize(llama, tmp_path / "narrow", scheme=scheme)
    fp8.checkpoint.dequantize(tmp_path / "narrow", tmp_path / "wide", dtype="float32")
    wide = transformers.AutoModelForCausalLM.from_pretrained
    exact = lora_results(wide(tmp_path / "wide", dtype=torch.float64))
    peer = lora_results(wide(tmp_path / "wide", dtype=getattr(torch, dtype)).to(device))

    use_kernels(device, monkeypatch)
    model = fp8.torch.load(tmp_path / "narrow", dtype=dtype, device=device)
    assert model.model.layers[0].mlp.up_proj.scaled.data.device.type == device
    for name, ours in lora_results(model).items():
        # The dequantized model shows how much error the type itself brings.
        error, usual = (
            float((x - exact[name]).norm() / exact[name].norm()) for x in (ours, peer[name])
        )
        assert error < max(3 * usual, 1e-3), name


@pytest.mark.parametrize("scheme", ["channel", "nvfp4"] if ON_A_GPU else ["channel"])
def test_calibration_gains_as_on_the_cpu(scheme, llama, device, tmp_path, monkeypatch):
    text = tmp_path / "text.txt"
    text.write_text(" ".join((ROOT / "LICENSE").read_text().split())[: 18 * TOKENS])
    options = {"text": text, "scheme": scheme, "weights_only": True}
    monkeypatch.setattr(choose, "forced", None)
    expected = fp8.torch.calibrate(llama, tmp_path / "cpu", **options)

    use_kernels(device, monkeypatch)
    found = fp8.torch.calibrate(llama, tmp_path / "device", device=device, **options)
    assert (found.tokens, found.fallbacks) == (expected.tokens, expected.fallbacks)
    assert found.plain_divergence == pytest.approx(expected.plain_divergence, rel=0.05)
    # Sums in another order tip some roundings, and each of those changes the later ones.
    assert found.divergence == pytest.approx(expected.divergence, rel=0.25)
    assert found.divergence < found.plain_divergence
