"""Embeddings and heads that `load` keeps in 16 bits, beside transformers' own parameters."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fp8kit import checkpoint
from fp8kit.torch import load

IDS = torch.tensor([[1, 5, 90, 7]])
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}


def quantized(folder, stored=torch.bfloat16, tied=True):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=2, tie_word_embeddings=tied)
    transformers.LlamaForCausalLM(config).to(stored).save_pretrained(folder / "wide")
    checkpoint.quantize(folder / "wide", folder / "fp8")
    return folder / "fp8"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return quantized(tmp_path_factory.mktemp("tied"))


def with_plain_head(folder, dtype="float32"):
    """The same model, with the parameters that transformers itself loads from the source."""
    model = load(folder, dtype=dtype)
    source = transformers.LlamaForCausalLM.from_pretrained(folder.parent / "wide", dtype=dtype)
    model.model.embed_tokens, model.lm_head = source.model.embed_tokens, source.lm_head
    return model


def is_narrow(model):
    """Asking for the parameters in any public way would widen them."""
    modules = model.lm_head, model.model.embed_tokens
    return all(vars(module)["_parameters"]["weight"] is None for module in modules)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [(torch.bfloat16, "float32"), (torch.float16, "float32"), (torch.bfloat16, "bfloat16")],
)
def test_generating_leaves_them_in_16_bits(tmp_path, stored, dtype, tied):
    folder = quantized(tmp_path, stored, tied)
    model, plain = load(folder, dtype=dtype).to("cpu").eval(), with_plain_head(folder, dtype)
    assert (model.dtype, model.device) == (plain.dtype, plain.device)
    with torch.no_grad():
        for ids in IDS[:, :1], IDS, IDS.repeat(3, 9):
            torch.testing.assert_close(model(ids).logits, plain(ids).logits)
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(IDS, **options), plain.generate(IDS, **options))
    assert is_narrow(model)
    assert model.num_parameters() == plain.num_parameters()
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def test_values_that_need_32_bits_keep_them(tmp_path):
    assert not is_narrow(load(quantized(tmp_path, torch.float32)))


def train(model):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
    with torch.inference_mode():
        model.lm_head.weight.sum()  # which must not leave an inference tensor behind
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()


def overwrite(model):
    model.load_state_dict({"lm_head.weight": torch.full((96, 64), 1 + 2**-20)}, strict=False)


def add_adapter(model):
    options = {"target_modules": ["q_proj"], "trainable_token_indices": [5, 7]}
    train(adapted := peft.get_peft_model(model, peft.LoraConfig(**options)))
    return adapted


def under_autocast(model):
    with torch.no_grad(), torch.autocast("cpu"):
        assert model(IDS).logits.dtype == torch.bfloat16


def untie(model):
    model.lm_head.weight = nn.Parameter(torch.tensor(model.lm_head.weight) * 2)


def map_over_inputs(model):
    with torch.no_grad():
        model.model.norm.weight[:4] = torch.vmap(model.lm_head)(torch.eye(4, 64)).sum(-1)


def from_four_threads(model):
    with ThreadPoolExecutor(4) as pool:
        assert all(each.logits.isfinite().all() for each in pool.map(model, [IDS] * 4))


USES = {
    "untie": untie,
    "assign": lambda model: setattr(model.lm_head, "weight", nn.Parameter(torch.ones(96, 64))),
    "vmap": map_over_inputs,
    "threads": from_four_threads,
    "script": lambda model: setattr(model, "lm_head", torch.jit.script(model.lm_head)),
    "accelerate": lambda model: accelerate.utils.set_module_tensor_to_device(
        model, "lm_head.weight", "cpu", torch.ones(96, 64)
    ),
    "share": lambda model: model.share_memory(),
    "train": train,
    "overwrite": overwrite,
    "adapter": add_adapter,
    "autocast": under_autocast,
    "write a row": lambda model: model.lm_head.weight.data[5].zero_().tolist() and None,
    "replace": lambda model: setattr(model.lm_head.weight, "data", torch.ones(96, 64)),
    "resize": lambda model: model.resize_token_embeddings(99, mean_resizing=False) and None,
    "cast": lambda model: model.double(),
    "copy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
}


@pytest.mark.parametrize("use", USES)
def test_any_other_use_finds_an_ordinary_parameter(folder, use):
    results = []
    for model in load(folder), with_plain_head(folder):
        model.name_or_path = "tiny"
        torch.manual_seed(0)
        model = USES[use](model) or model
        with torch.no_grad():
            results.append((model(IDS).logits, model.state_dict()))
    (logits, state), (expected, expected_state) = results
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(state, expected_state, rtol=0, atol=0)


@torch.inference_mode()
def test_a_model_that_was_loaded_in_inference_mode(folder):
    model = load(folder)
    before = model(IDS).logits
    model.state_dict()
    torch.testing.assert_close(model(IDS).logits, before)


@torch.no_grad()
def test_an_embedding_that_scales_its_rows(tmp_path):
    config = transformers.Gemma2Config(**SIZES | {"hidden_size": 48}, head_dim=16)
    transformers.Gemma2ForCausalLM(config).bfloat16().save_pretrained(tmp_path / "wide")
    checkpoint.quantize(tmp_path / "wide", tmp_path / "fp8")
    model = load(tmp_path / "fp8")
    plain = transformers.Gemma2ForCausalLM.from_pretrained(tmp_path / "wide", dtype="float32")
    model.generate(IDS, max_new_tokens=2)
    assert torch.equal(model.model.embed_tokens(IDS), plain.model.embed_tokens(IDS))
    assert is_narrow(model)


@pytest.mark.heavy
@torch.no_grad()
def test_compiling_and_exporting(folder):
    expected = with_plain_head(folder)(IDS).logits
    for model in load(folder), load(folder):  # the second meets the first one's compiled code
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        for _ in range(2):
            torch.testing.assert_close(compiled(IDS).logits, expected)
    for name, x in ("lm_head", torch.eye(64)), ("model.embed_tokens", IDS), ("model", IDS):
        for part in (load(folder).get_submodule(name) for _ in range(2)):
            compiled = torch.compile(part.forward, backend="aot_eager", fullgraph=True)
            torch.testing.assert_close(compiled(x)[0], model.get_submodule(name)(x)[0])
    for strict in False, True:
        model = load(folder)
        options = {"use_cache": False, "return_dict": False}
        exported = torch.export.export(model, (IDS,), options, strict=strict).module()
        torch.testing.assert_close(exported(IDS, **options)[0], expected)
        torch.testing.assert_close(model(IDS).logits, expected)


@torch.no_grad()
def test_the_heads_work_is_counted(folder):
    with FlopCounterMode(display=False) as counter:
        load(folder).lm_head(torch.ones(3, 64))
    assert counter.get_total_flops() == 2 * 3 * 64 * 96


@torch.no_grad()
def test_a_wrong_input_gets_torchs_error(folder):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        load(folder).lm_head(torch.ones(3, 65))
    with pytest.raises(IndexError):
        load(folder).model.embed_tokens(torch.tensor([96]))
