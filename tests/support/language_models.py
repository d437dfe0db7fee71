"""Tiny language models that come with a tokenizer."""

import tokenizers
import torch
import transformers


def save(folder, config, kind=transformers.AutoModelForCausalLM):
    """Random, with layers of unequal weight, and a tokenizer of bytes."""
    torch.manual_seed(0)
    model = kind.from_config(config)
    for name, weight in model.named_parameters():
        weight.data *= 1 if "norm" in name else 2 ** (1 + torch.randn(()) * 0.6)
    model.bfloat16().save_pretrained(folder)
    return save_tokenizer(folder)


def save_tokenizer(folder, **special_tokens):
    """A tokenizer of bytes."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    words.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special_tokens).save_pretrained(
        folder
    )
    return folder
