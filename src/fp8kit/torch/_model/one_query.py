"""Attention for one new token in bfloat16, for which torch's CPU kernel is ten times too slow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class OneQueryAttention(TorchFunctionMode):
    """Within the block, such attention takes two batched products, as in eager models."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.scaled_dot_product_attention:
            return _attend(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _attend(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
    is_one_query = query.ndim == 4 and query.shape[2] == 1 and query.shape[0] == key.shape[0]
    is_unmasked = not (more or options.get("is_causal")) and options.get("attn_mask") is None
    if not (query.is_cpu and is_one_query and is_unmasked and key.shape[:3] == value.shape[:3]):
        return nn.functional.scaled_dot_product_attention(query, key, value, *more, **options)
    sequences, heads, _, size = query.shape
    grouped = query.reshape(sequences, key.shape[1], -1, size)  # the heads that share their keys
    scores = (grouped @ key.mT).float() * (options.get("scale") or size**-0.5)
    return (torch.softmax(scores, -1).to(value.dtype) @ value).view(sequences, heads, 1, -1)
