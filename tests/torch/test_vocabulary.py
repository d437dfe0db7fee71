"""Embeddings and heads that `load` keeps in 16 bits, beside transformers' own parameters."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fp8kit import checkpoint
from fp8kit.torch import load
from fp8kit.torch._model.vocabulary import SixteenBitWeight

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
    weights = model.lm_head.weight, model.model.embed_tokens.weight
    return all(type(weight) is SixteenBitWeight for weight in weights)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [(torch.bfloat16, "float32"), (torch.float16, "float32"), (torch.bfloat16, "bfloat16")],
)
def test_generating_leaves_them_in_16_bits(tmp_path, stored, dtype, tied):
    folder = quantized(tmp_path, stored, tied)
    model, plain = load(folder, dtype=dtype).to("cpu").eval(), with_plain_head(folder, dtype)
    assert (model.dtype, model.num_parameters()) == (plain.dtype, plain.num_parameters())
    with torch.no_grad():
        for ids in IDS[:, :1], IDS, IDS.repeat(3, 9):
            torch.testing.assert_close(model(ids).logits, plain(ids).logits)
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(IDS, **options), plain.generate(IDS, **options))
    assert is_narrow(model)
    assert model.lm_head.weight._stored.dtype == stored
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def test_values_that_need_32_bits_keep_them(tmp_path):
    assert type(load(quantized(tmp_path, torch.float32)).lm_head.weight) is nn.Parameter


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


USES = {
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


@torch.no_grad()
def test_compiling_and_exporting(folder):
    expected = with_plain_head(folder)(IDS).logits
    for model in load(folder), load(folder):  # the second meets the first one's compiled code
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        for _ in range(2):
            torch.testing.assert_close(compiled(IDS).logits, expected)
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
