"""Experts that are stacked in 3-D tensors, seen as one matrix each: the form that keeps scales."""

import dataclasses
from collections.abc import Iterator

from fp8kit.checkpoint._files import FileTensor, Source

# Model types for which transformers 5.27 stacks `experts.<i>.gate_proj` and `up_proj` in this very
# layout on loading. Others interleave or transpose their stacks, which are therefore left alone.
_MODEL_TYPES = (
    *("afmoe", "cohere2_moe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "dots1"),
    *("ernie4_5_moe", "exaone_moe", "flex_olmo", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"),
    *("hunyuan_v1_moe", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_5_moe_text", "qwen3_next"),
)
# What each expert's rows are, and the axis that has the hidden size.
_STACKS = {"gate_up_proj": (("gate_proj", "up_proj"), 2), "down_proj": (("down_proj",), 1)}


def unstack(source: Source) -> Source:
    """The same bytes, with a tensor for each matrix of each expert."""
    if source.setting("model_type") not in _MODEL_TYPES:
        return source
    hidden = source.count("hidden_size")
    parts = [part for tensor in source.tensors.values() for part in _parts(tensor, hidden)]
    tensors = {part.name: part for part in parts}
    return dataclasses.replace(source, tensors=tensors) if len(tensors) == len(parts) else source


def _parts(tensor: FileTensor, hidden: int | None) -> Iterator[FileTensor]:
    experts, _, leaf = tensor.name.rpartition(".")
    members, axis = _STACKS.get(leaf, ((), 0))
    stacked = experts.endswith(".mlp.experts") and members and len(tensor.shape) == 3
    if not (stacked and tensor.size and tensor.shape[axis] == hidden) or (
        tensor.shape[1] % len(members)
    ):
        yield tensor
        return
    count, rows, columns = tensor.shape
    nbytes = tensor.nbytes // count // len(members)
    for number in range(count * len(members)):
        expert, member = divmod(number, len(members))
        yield tensor._replace(
            name=f"{experts}.{expert}.{members[member]}.weight",
            shape=(rows // len(members), columns),
            nbytes=nbytes,
            offset=tensor.offset + number * nbytes,
        )
