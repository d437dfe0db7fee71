"""What vLLM loads."""

from collections.abc import Iterator

from fp8kit.checkpoint._checks.loaders.loader import (
    INVERSE_NAMES,
    KINDS,
    USE_CHANNEL,
    Loader,
    Problem,
)
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._model import structure, vllm
from fp8kit.checkpoint._results import Finding

# The axis along which tensor parallelism splits a layer.
_SPLIT_ROWS = (
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "q_b_proj", "kv_b_proj", "query_key_value"),
    *("gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "fc1", "dense_h_to_4h"),
)
_SPLIT_COLUMNS = ("o_proj", "out_proj", "down_proj", "w2", "fc2", "dense", "dense_4h_to_h")


def _review(parsed: ParsedCheckpoint, ranks: int) -> Iterator[Finding]:
    for name, layer in parsed.layers.items():
        problems = list(LOADER.dialect_problems(parsed, layer))
        problems = problems or [
            *_fusion_problems(parsed, layer),
            *_split_problems(parsed, layer, ranks),
        ]
        yield from (LOADER.fault(name, *problem) for problem in problems)
    if (heads := parsed.source.count("num_attention_heads")) and heads % ranks:
        cause = f"cannot share {heads} attention heads among {ranks} devices"
        remedy = "Choose a tensor-parallel size that divides them"
        yield LOADER.fault("config.json", "tensor-parallel", cause, remedy)
    if parsed.declaration.skip_list is not None:
        yield from _inexact_skips(parsed, parsed.declaration.skip_list)


def _fusion_problems(parsed: ParsedCheckpoint, layer: Layer) -> Iterator[Problem]:
    module = layer.weight.module
    group = [f"{member}.weight" for member in vllm.fused_group(parsed.source, module)]
    if plain := [name for name in group if name in parsed.plain]:
        cause = f"fuses it with {plain[0]}, which is not quantized"
        yield "partly-fused", cause, "Quantize all of them, or none"
    present = [name for name in group if name in parsed.source.tensors]
    followed = layer.weight.name in present[:-1]
    if layer.kind == "block" and layer.scheme.block and followed:
        rows, block = layer.weight.shape[0], layer.scheme.block[0]
        if rows % block:
            cause = f"fuses it with {present[-1]}, and {rows} rows are not a multiple of {block}"
            yield "ragged-block", cause, USE_CHANNEL


def _split_problems(parsed: ParsedCheckpoint, layer: Layer, ranks: int) -> Iterator[Problem]:
    leaf = layer.weight.module.rpartition(".")[2]
    if ranks == 1 or len(layer.weight.shape) != 2 or leaf not in _SPLIT_ROWS + _SPLIT_COLUMNS:
        return
    axis, parts = int(leaf in _SPLIT_COLUMNS), ranks
    if leaf in ("k_proj", "v_proj"):  # with fewer heads than devices, each device has a whole one
        parts = min(ranks, parsed.source.count("num_key_value_heads") or ranks)
    size, block = layer.weight.shape[axis], max(1, (layer.scheme.block or (1, 1))[axis])
    if size % (parts * block):
        cause = (
            f"splits its {size} {('rows', 'columns')[axis]} among {parts} devices, "
            f"and each needs a multiple of {block}"
        )
        yield "tensor-parallel", cause, "Choose another tensor-parallel size, or channel scales"


def _inexact_skips(parsed: ParsedCheckpoint, listed: frozenset[str]) -> Iterator[Finding]:
    for name, tensor in parsed.plain.items():
        module = tensor.module
        if structure.role_of(tensor, parsed.source) != "linear":
            continue
        if parsed.declaration.scaling_of(module) is None and listed.isdisjoint(
            structure.aliases(tensor, parsed.source)
        ):
            cause = "matches whole names in the skip list, and this one is not there"
            remedy = f"Add {module} to ignored_layers"
            yield LOADER.fault(name, "not-on-skip-list", cause, remedy)


LOADER: Loader = Loader(
    "vllm",
    "0.35.0, read from its source",
    _review,
    {
        **{
            (d, kind): ("weight_scale",)
            for d in ("compressed-tensors", "modelopt")
            for kind in KINDS
        },
        ("fp8", "tensor"): ("weight_scale", "qscale_weight"),
        ("fp8", "block"): INVERSE_NAMES,
        ("mxfp8", "mxfp8"): ("weight_scale",),
    },
)
