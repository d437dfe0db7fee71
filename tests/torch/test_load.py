"""`load`, against transformers' own model with weights that the tests dequantize themselves."""

import copy
import gc
import json
import pickle
import sys
import weakref

import pytest
import torch
import transformers
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import fp8kit as fp8
from fp8kit import checkpoint
from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._planning import read_plan
from fp8kit.torch import load
from fp8kit.torch._model.build import build
from fp8kit.torch._model.linear import FrozenLinear

from support import models
from support.checkpoints import config_of, dequantized, tensors_in, write_llama, write_model
from support.needs import shared

TEXT = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MOE = TEXT | {"num_experts_per_tok": 2, "moe_intermediate_size": 192, "num_experts": 4}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
ARCHITECTURES = {
    "LlamaForCausalLM": TEXT | {"tie_word_embeddings": True},
    "Qwen2ForCausalLM": TEXT,  # biases
    "Gemma2ForCausalLM": TEXT,  # a buffer that scales the embeddings
    "GPTNeoXForCausalLM": TEXT,  # a renamed head
    "FalconForCausalLM": TEXT,  # its own Linear
    "MambaForCausalLM": TEXT,  # multiplies by a layer's weight
    "T5ForConditionalGeneration": {"vocab_size": 96, "d_model": 64, "d_ff": 128, "num_layers": 1},
    "MixtralForCausalLM": TEXT | {"num_local_experts": 12},
    "Qwen2MoeForCausalLM": MOE | {"shared_expert_intermediate_size": 64},
    "LlavaForConditionalGeneration": {"text_config": TEXT, "vision_config": VISION},
}
UP = "model.layers.0.mlp.up_proj"


def write(folder, name, settings, **options):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings))
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.to(torch.bfloat16).save_pretrained(folder, **options)
    return folder


def reference(folder, scratch, dtype=torch.float32, weights=None):
    config = config_of(folder)
    config.pop("quantization_config", None)
    plain = write_model(scratch / "plain", weights or dequantized(folder, dtype), config)
    return models.load(plain, dtype=dtype)


def assert_same_logits(model, expected, tolerance=2e-5):
    found, wanted = models.logits(model), models.logits(expected)
    assert found.dtype == wanted.dtype
    assert (found - wanted).abs().max() <= tolerance * wanted.abs().max()


def kept(model):
    return {name: module for name, module in model.named_modules() if hasattr(module, "scaled")}


def count_fp8(folder):
    return sum(t.dtype == torch.float8_e4m3fn for t in tensors_in(folder).values())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    checkpoint.quantize(write_llama(folder / "wide"), folder / "fp8")
    return folder / "fp8"


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(tmp_path, name):
    out = tmp_path / "fp8"
    checkpoint.quantize(write(tmp_path / "wide", name, ARCHITECTURES[name]), out)
    model = load(out)
    assert type(model).__name__ == name
    assert not any(module.training for module in model.modules())
    assert len(kept(model)) == count_fp8(out) > 0
    assert_same_logits(model, reference(out, tmp_path))
    if name == "LlamaForCausalLM":
        assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("dialect", "scheme"),
    [("compressed-tensors", s) for s in ("tensor", "block", "mxfp8")] + [("fp8", "block")],
)
def test_our_dialects(tmp_path, dialect, scheme):
    out = tmp_path / "fp8"
    checkpoint.quantize(
        write_llama(tmp_path / "wide", shards=2), out, dialect=dialect, scheme=scheme
    )
    assert_same_logits(load(out), reference(out, tmp_path))


@pytest.mark.parametrize(
    "name",
    [f"modelopt-{scheme}" for scheme in ("tensor", "channel", "block", "mxfp8")]
    + ["llmcompressor-moe", "misloaded-block-192", "broken-embedding", "broken-router"],
)
def test_other_tools_checkpoints(tmp_path, name):
    folder = shared(f"checkpoints/{name}")
    model = load(folder)
    assert len(kept(model)) == count_fp8(folder) - name.startswith("broken")
    assert_same_logits(model, reference(folder, tmp_path))


@pytest.mark.parametrize("block", [(1, -1), (128, 128), (64, 64), None])
def test_stacks_of_fp8_experts(tmp_path, block):
    """With 192 rows, a block of 128 spans the gate's last rows and the first of `up_proj`."""
    wide = write(tmp_path / "wide", "Qwen3MoeForCausalLM", MOE, save_original_format=False)
    weights = tensors_in(wide)
    stacks = {
        name: fp8.quantize(w, fp8.Scheme("e4m3fn", block))
        for name, w in weights.items()
        if w.dim() == 3
    }
    (wide / "model.safetensors").unlink()
    checkpoint.save(wide / "model.safetensors", weights | stacks)
    weights |= {name: fp8.dequantize(stack) for name, stack in stacks.items()}
    model = load(wide)
    assert len(kept(model)) == 2 * 4 * 3
    assert_same_logits(model, reference(wide, tmp_path, weights=weights))


@pytest.mark.parametrize(
    ("name", "original", "expert"),
    [
        ("MixtralForCausalLM", True, "block_sparse_moe.experts.1.w3"),
        ("Qwen2MoeForCausalLM", False, "mlp.experts.1.up_proj"),
    ],
)
def test_plain_experts_are_modules_with_gradients(tmp_path, name, original, expert):
    write(tmp_path, name, ARCHITECTURES[name], save_original_format=original)
    model, layers = build(read_plan(tmp_path, False)[0], torch.float32)
    expected = models.load(tmp_path, dtype=torch.float32)
    assert all(type(layer) is torch.nn.Linear for layer in layers.values())
    for each in (model, expected):
        each(torch.arange(96)[None]).logits.square().mean().backward()
    wanted = expected.model.layers[0].mlp.experts.gate_up_proj.grad[1].chunk(2)[1]
    assert wanted.any()
    torch.testing.assert_close(layers[f"model.layers.0.{expert}"].weight.grad, wanted)


def test_generation_follows_the_folders_settings(tmp_path):
    wide = write_llama(tmp_path / "wide")
    (wide / "generation_config.json").write_text(json.dumps({"max_new_tokens": 7}))
    checkpoint.quantize(wide, out := tmp_path / "fp8")
    wanted = reference(out, tmp_path).generate(models.TOKENS, max_new_tokens=7)
    assert wanted.shape == (1, 23)
    assert torch.equal(load(out).generate(models.TOKENS), wanted)


def test_no_dense_copy_is_made(llama, monkeypatch):
    largest = 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            nonlocal largest
            y = op(*arguments, **options or {})
            if isinstance(y, torch.Tensor) and not y.is_meta and y.element_size() > 1:
                largest = max(largest, y.untyped_storage().nbytes())
            return y

    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the mode sees only this thread
    with Watch():
        model = load(llama)
    assert largest == model.lm_head.weight.nbytes < 2 * model.get_submodule(UP).codes.numel()


@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (64,), (65,), (0,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_is_the_public_matmul(llama, shape, dtype):
    layer = load(llama, dtype=dtype).get_submodule(UP)
    x = torch.randn(*shape, 512, generator=torch.Generator().manual_seed(0)).to(dtype)[..., ::2]
    assert torch.equal(layer(x), fp8.matmul(x, layer.scaled.T, dtype=dtype))
    with pytest.raises(ValueError, match="K is 128"):
        layer(x[..., :128])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_compiles_to_one_graph(llama, dtype):
    layer = load(llama, dtype=dtype).get_submodule(UP)
    x = torch.randn(2, 16, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_no_tracer_takes_a_layers_output_for_a_constant(llama):
    layer, (x, other) = load(llama).get_submodule(UP), torch.randn(2, 1, 256)
    assert torch.equal(make_fx(layer)(x)(other), layer(other))
    with pytest.raises(TypeError, match=r"torch\.jit is tracing"):
        torch.jit.trace(layer, x)
    with forward_ad.dual_level(), pytest.raises(TypeError, match="a dual tensor"):
        layer(forward_ad.make_dual(x, other))


@pytest.mark.parametrize("scheme", ["channel", "nvfp4"])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_prepared_product_follows_its_buffers(scheme, compiles):
    torch.manual_seed(0)
    x, bias = torch.randn(1, 1, 256), torch.nn.Parameter(torch.randn(48), requires_grad=False)
    weights = [fp8.quantize(torch.randn(48, 256) * size, scheme) for size in (1, 7, 0.1)]
    layer, *others = (FrozenLinear(each, bias, None, torch.float32) for each in weights)
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiles else layer
    changes = [
        lambda: None,
        lambda: layer.load_state_dict(others[0].state_dict()),
        lambda: layer.load_state_dict(others[1].state_dict(), assign=True),
        layer.share_memory,
        lambda: layer.rescale(0.5),
    ]
    for change in changes:
        change()
        assert torch.equal(call(x), fp8.matmul(x, layer.scaled.T, bias=bias))
    layer.codes, layer.scales, layer.bias = layer.codes[:8], layer.scales[:8], None
    assert torch.equal(call(x), fp8.matmul(x, layer.scaled.T))
    codes = weakref.ref(layer.codes)
    layer = call = others = changes = change = None
    torch.compiler.reset()
    gc.collect()
    assert codes() is None


@pytest.mark.parametrize("name", ["tensor", "channel", "block"])
def test_activations_are_quantized_as_declared(name):
    folder = shared(f"checkpoints/modelopt-{name}")
    x = torch.randn(5, config_of(folder)["hidden_size"], generator=torch.Generator().manual_seed(0))
    rounded = x  # ModelOpt's blocks are for weights only
    if name != "block":
        scale = tensors_in(folder).get(f"{UP}.input_scale", x.abs().amax(1, keepdim=True) / 448)
        rounded = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    weight = dequantized(folder, torch.float32)[f"{UP}.weight"]
    for activations, inputs in ((True, rounded), (False, x)):
        layer = load(folder, activations=activations).get_submodule(UP)
        torch.testing.assert_close(layer(x), inputs @ weight.T)


def test_casts_and_copies_keep_the_weights(llama, tmp_path):
    model = load(llama, dtype="bfloat16")
    assert_same_logits(model, reference(llama, tmp_path, torch.bfloat16), 0.03)
    before = model.get_submodule(UP).scaled
    model = load(llama)
    x = torch.ones(256)
    layer = model.get_submodule(UP)
    wanted = layer(x)
    for change in (
        lambda: model.half().to(torch.bfloat16).float(),
        lambda: model.type(torch.float32),
        lambda: layer.codes.share_memory_(),
        lambda: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
    ):
        change()
        assert torch.equal(layer.scaled.data.view(torch.uint8), before.data.view(torch.uint8))
        assert torch.equal(layer.scaled.scale, before.scale)
        assert torch.equal(layer(x), wanted)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), wanted)
        twin.codes.zero_()
        assert not twin(x).any()
    layer.codes = torch.zeros_like(layer.codes)
    assert not layer(x).any()


def test_a_weight_can_be_rescaled_in_place(llama):
    layer = load(llama).get_submodule(UP)
    x, before = torch.ones(1, layer.in_features), layer.weight.clone()
    y = layer(x)
    layer.weight.div_(8).mul_(2)
    assert torch.equal(layer.weight.clone(), before / 4)
    assert torch.equal(layer(x), y / 4)
    for view, factor in ((layer.weight, -1), (layer.weight, 0), (layer.weight[0], 2)):
        with pytest.raises(TypeError, match="cannot be changed"):
            view.mul_(factor)


def test_what_cannot_work_is_refused(llama, tmp_path):
    model = load(llama)
    for part in (model, model.model):
        with pytest.raises(TypeError, match="cannot save"):
            part.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())
    weight = model.get_submodule(UP).weight
    for write_to in (weight.zero_, weight.data.zero_, weight[0].zero_, weight.T.zero_):
        with pytest.raises(TypeError, match="cannot be changed"):
            write_to()


VIEWS = [
    lambda weight: weight.chunk(2)[1],
    lambda weight: weight.split([3, 5, len(weight) - 8])[1],
    lambda weight: list(weight)[2],
    lambda weight: weight[None].squeeze(),
    lambda weight: weight.expand(1, -1, -1),
    lambda weight: weight[1:].diagonal(),
    lambda weight: weight[1:].as_strided((2, 2), (1, 3)),
    lambda weight: weight.unfold(1, 4, 2),
    lambda weight: weight.reshape(-1).narrow(0, 5, 9),
    lambda weight: weight.mT,
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_write_through_a_view_is_lost(llama, mode):
    layer = load(llama).get_submodule(UP)
    with mode():
        plain = layer.weight.clone()
        for view in VIEWS:
            assert torch.equal(view(layer.weight), view(plain))
            with pytest.raises(TypeError, match="cannot be changed"):
                view(layer.weight).zero_()
        for copy_of in (lambda x: x.to(torch.float64), lambda x: x.T.reshape(-1)):
            assert torch.equal(copy_of(layer.weight).add_(1), copy_of(plain) + 1)


def test_a_weight_cannot_be_unfrozen(llama):
    weight = load(llama).get_submodule(UP).weight
    weight.requires_grad = False
    with pytest.raises(TypeError, match="cannot be trained"):
        weight.requires_grad = True
    with pytest.raises(TypeError, match="cannot be trained"):
        weight.requires_grad_()


EXPERT = "model.layers.0.mlp.experts.1.up_proj"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda t: t.update(extra=torch.ones(2)), "no place .* extra"),
        (lambda t: t.update({"model.norm.weight": torch.ones(2)}), "contradicts.* model.norm"),
        (lambda t: t.pop(f"{EXPERT}.weight_scale"), "no scale"),
        (lambda t: t[f"{EXPERT}.weight_scale"].fill_(torch.nan), "NaN"),
        (lambda t: [t.pop(n) for n in list(t) if "0.self_attn.q_proj" in n], "lacks .*q_proj"),
        (lambda t: [t.pop(n) for n in list(t) if EXPERT in n], r"lacks .*experts\.1"),
        (lambda t: [t.pop(n) for n in list(t) if "down_proj" in n], "lacks .*down_proj"),
        (lambda t: [t.pop(n) for n in list(t) if "gate_proj" in n], "contradicts.*experts"),
        (
            lambda t: t.update({n.replace(".1.", ".9."): t[n].clone() for n in t if EXPERT in n}),
            r"no place .*experts\.9",
        ),
        (lambda t: t.update({n: t[n][:8] for n in t if EXPERT in n}), "contradicts"),
        (lambda t: t.update({n: t[n][:8] for n in t if "q_proj" in n}), "contradicts.*q_proj"),
    ],
)
def test_damaged_checkpoints(tmp_path, edit, message):
    folder = shared("checkpoints/llmcompressor-moe")
    tensors = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    edit(tensors)
    with pytest.raises(CheckpointError, match=message):
        load(write_model(tmp_path, tensors, config_of(folder)))


def test_folders_that_are_no_model_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it prompted"))
    config = config_of(write_llama(tmp_path, layers=1))
    remote = {"architectures": ["Mine"], "model_type": "mine", "auto_map": {"AutoConfig": "m.C"}}
    for changes, message in (
        (remote, "needs remote code"),
        ({"architectures": ["pipeline"]}, "no model that transformers"),
        ({"architectures": None}, "no model that transformers"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        with pytest.raises(ValueError, match=message):
            load(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(ValueError, match=r"no config\.json"):
        load(tmp_path)


def test_bad_arguments_and_a_missing_extra(llama, monkeypatch):
    with pytest.raises(ValueError, match="dtype"):
        load(llama, dtype="int8")
    with pytest.raises(TypeError, match="True or False"):
        load(llama, activations="no")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[models\]"):
        load(llama)


def test_a_model_goes_to_the_device_named(tmp_path):
    write(tmp_path / "wide", "MixtralForCausalLM", ARCHITECTURES["MixtralForCausalLM"])
    checkpoint.quantize(tmp_path / "wide", tmp_path / "fp8")
    model = load(tmp_path / "fp8", device="meta")
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {"meta"}
    with pytest.raises(ValueError, match="device 'cuda:99' cannot be used"):
        load("not/fetched", device="cuda:99")
