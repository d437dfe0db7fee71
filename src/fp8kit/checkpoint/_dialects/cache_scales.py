"""Scales for the attention cache, which each dialect names and places in its own way."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from fp8kit.checkpoint._files import FileTensor, Source

# The attention module, and then what is scaled: keys, values, both, queries or probabilities.
_NAMES = [
    re.compile(pattern)
    for pattern in (
        r"(.*?)(?:\.[qkv]_proj)?\.(k|v|kv|q)_scale",
        r"(.*)\.([qkv])_proj\.output_scale",
        r"(.*)\.(k|v|kv|q)_fake_quantizer\.qscale_act",
        r"(.*)\.(prob_|)output_scale",
    )
]


def meaning(tensor: FileTensor) -> tuple[str, str] | None:
    """The attention module and the role of a cache scale, which is one number or one a head."""
    if not tensor.name.endswith(("_scale", "_act")):
        return None
    found = next(filter(None, (pattern.fullmatch(tensor.name) for pattern in _NAMES)), None)
    return (
        (found[1], found[2]) if found and (tensor.size == 1 or tensor.shape[1:] == (1, 1)) else None
    )


def fields_without_scales(source: Source, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that ask for a quantized cache, if no stored scale says so too."""
    fields = {k: settings[k] for k in ("kv_cache_scheme", "kv_cache_quant_algo") if settings.get(k)}
    return {} if fields and any(map(meaning, source.tensors.values())) else fields


def key_and_value_scales(scales: Iterable[FileTensor]) -> dict[str, FileTensor]:
    """Those of keys and values, by the names that vLLM and compressed-tensors give them."""
    return {
        f"{found[0]}.{letter}_scale": scale
        for scale in scales
        if (found := meaning(scale)) and found[1] in ("k", "v", "kv")
        for letter in found[1]
    }
