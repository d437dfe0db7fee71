"""What vLLM and SGLang have in common: fused layers and block kernels."""

from collections.abc import Iterator

from fp8kit.checkpoint._checks.loaders.loader import USE_CHANNEL
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._dialects.support import Problem
from fp8kit.checkpoint._model import structure, vllm

REQUANTIZE = "Quantize the original with channel scales in compressed-tensors"


def scheme_problems(layer: Layer) -> Iterator[Problem]:
    """Blocks that the kernels of vLLM and SGLang do not take."""
    if layer.kind != "block" or not layer.scheme.block:
        return
    rows, columns = layer.scheme.block[-2:]
    if rows == 1:
        cause = f"has no FP8 weights in groups of {columns}"
        yield "unsupported-scheme", cause, REQUANTIZE
    elif layer.activations == "static":
        cause = "raises on blocks with static activations"
        yield "unsupported-scheme", cause, REQUANTIZE


def fusion_problems(
    parsed: ParsedCheckpoint, layer: Layer, whole_blocks: bool
) -> Iterator[Problem]:
    """What keeps a layer from being fused with its neighbours, such as q with k and v.

    Each matrix but the last must end at the edge of a block. With `whole_blocks`, so must the last.
    """
    group = [f"{member}.weight" for member in vllm.fused_group(parsed.source, layer.weight.module)]
    if plain := [name for name in group if name in parsed.plain]:
        cause = f"fuses it with {plain[0]}, which is not quantized"
        yield "partly-fused", cause, "Quantize all of them, or none"
    present = [name for name in group if name in parsed.source.tensors]
    others = [name for name in present if name != layer.weight.name]
    if layer.kind == "block" and layer.scheme.block and others:
        rows, block = layer.weight.shape[0], layer.scheme.block[0]
        if rows % block and (whole_blocks or layer.weight.name != present[-1]):
            cause = f"fuses it with {others[-1]}, and {rows} rows are not a multiple of {block}"
            yield "ragged-block", cause, USE_CHANNEL


def partly_quantized_experts(parsed: ParsedCheckpoint) -> Iterator[tuple[str, Problem]]:
    """The wide matrices among a layer's quantized experts, all of which become one module."""
    quantized = {structure.experts_of(name) for name in parsed.layers if "experts." in name}
    for name, tensor in parsed.plain.items() if quantized - {None} else ():
        experts = structure.experts_of(name)
        if experts and experts in quantized and structure.role_of(tensor, parsed.source):
            cause = f"stacks it with the rest of {experts}, which are quantized"
            yield name, ("partly-fused", cause, "Quantize all of them, or none")
