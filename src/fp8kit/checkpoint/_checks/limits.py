"""Applies one loader's limits to a checkpoint."""

from collections.abc import Iterator
from typing import TypeAlias

from fp8kit._spec.scheme import scale_type
from fp8kit.checkpoint._checks.loaders import Loader
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._results import Finding

# A finding's code, cause and remedy.
_Problem: TypeAlias = tuple[str, str, str]

_CHANNEL = "Use channel scales, or leave the layer unquantized"

# The axis along which tensor parallelism splits a layer.
_SPLIT_ROWS = (
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "q_b_proj", "kv_b_proj", "query_key_value"),
    *("gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "fc1", "dense_h_to_4h"),
)
_SPLIT_COLUMNS = ("o_proj", "out_proj", "down_proj", "w2", "fc2", "dense", "dense_4h_to_h")


def apply(loader: Loader, parsed: ParsedCheckpoint, ranks: int) -> Iterator[Finding]:
    """What this loader would refuse or get wrong, on `ranks` devices."""
    name, source = loader.name, parsed.source
    model = source.setting("dtype", "torch_dtype")
    for tensor, layer in parsed.layers.items():
        problems = list(_form_problems(loader, parsed, layer))
        if loader.fuses and not problems:
            problems = [*_fusion_problems(parsed, layer), *_split_problems(parsed, layer, ranks)]
        yield from (Finding(code, tensor, f"{name} {c}", r, loader=name) for code, c, r in problems)
        rounds = parsed.dialect in loader.rounds_scales and model in ("bfloat16", "float16")
        if rounds and layer.scale.element != model and not scale_type(layer.scheme).powers_of_two:
            cause = f"{name} may round this {layer.scale.element} scale to the model's {model}"
            remedy = "Load the model in float32 for the exact values"
            yield Finding("rounded-scale", layer.scale.name, cause, remedy, "warning", name)
    forms = {(parsed.dialect, layer.kind) for layer in parsed.layers.values()}
    if model in ("float16", "float32") and forms.intersection(loader.bfloat16_only):
        cause = f"{name} turns these weights into bfloat16, and then raises in a {model} model"
        remedy = "Load it in bfloat16, or with CompressedTensorsConfig(dequantize=True)"
        yield Finding("needs-bfloat16", "config.json", cause, remedy, "warning", name)
    heads = source.count("num_attention_heads")
    if loader.fuses and heads and heads % ranks:
        cause = f"{name} cannot share {heads} attention heads among {ranks} devices"
        remedy = "Choose a tensor-parallel size that divides them"
        yield Finding("tensor-parallel", "config.json", cause, remedy, loader=name)
    if loader.exact_skip_list and parsed.declaration.skip_list is not None:
        yield from _inexact_skips(loader, parsed, parsed.declaration.skip_list)


def _form_problems(loader: Loader, parsed: ParsedCheckpoint, layer: Layer) -> Iterator[_Problem]:
    form, shape = (parsed.dialect, layer.kind), layer.weight.shape
    if form not in loader.scale_names:
        cause = (
            f"does not load {form[1]} scales in the {form[0]} dialect: it fails, or ignores them"
        )
        yield "unsupported-dialect", cause, loader.otherwise
        return
    if layer.scale_name not in (names := loader.scale_names[form]):
        # A name that the dialect lacks is reported once, for all loaders.
        if layer.scale_name in parsed.declaration.scale_names:
            cause = f"looks for the scale as {names[0]}, and it is stored as {layer.scale_name}"
            yield "scale-name", cause, loader.otherwise
        return
    if layer.scheme.format.name not in loader.formats:
        cause = f"has no {layer.scheme.format} weights in this dialect"
        yield "unsupported-format", cause, "Dequantize the checkpoint, and quantize it again"
    if len(shape) == 3 and not loader.stacked_experts:
        cause = "drops the scales of experts that are stacked in one tensor"
        yield "stacked-experts", cause, "Run `fp8kit dequantize`"
    split = loader.splits.get(str((parsed.source.config or {}).get("model_type")), ())
    if layer.weight.module.rpartition(".")[2] in split:
        cause = "splits this layer on loading, and loses its scale"
        yield "split-layer", cause, "Keep this model in 16 bits, or serve it with another loader"
    if form in loader.no_experts and structure.experts_of(layer.weight.module):
        cause = f"raises on experts with {form[1]} scales in {form[0]}"
        yield "unsupported-experts", cause, "Use the fp8 dialect"
    if not layer.scheme.block or len(shape) != 2:
        return
    if form in loader.guesses_blocks:
        for size, block, count in zip(shape, layer.scheme.block, layer.scale.shape, strict=True):
            if size % block and count > 1:
                fate = "raises" if size % count else f"silently uses blocks of {size // count}"
                cause = f"guesses the block from the shapes; {size} is not a multiple of {block}"
                yield "ragged-block", f"{cause}, so it {fate}", _CHANNEL
                break
    block = layer.scheme.block[1]
    if form in loader.whole_input_blocks and layer.activations != "none" and shape[1] % block:
        cause = f"raises on quantizing {shape[1]} inputs, which is not a multiple of {block}"
        yield "ragged-block", cause, _CHANNEL


def _fusion_problems(parsed: ParsedCheckpoint, layer: Layer) -> Iterator[_Problem]:
    module = layer.weight.module
    group = [f"{member}.weight" for member in structure.fused_group(module)]
    if plain := [name for name in group if name in parsed.plain]:
        cause = f"fuses it with {plain[0]}, which is not quantized"
        yield "partly-fused", cause, "Quantize all of them, or none"
    present = [name for name in group if name in parsed.source.tensors]
    followed = layer.weight.name in present[:-1]
    if layer.kind == "block" and layer.scheme.block and followed:
        rows, block = layer.weight.shape[0], layer.scheme.block[0]
        if rows % block:
            cause = f"fuses it with {present[-1]}, and {rows} rows are not a multiple of {block}"
            yield "ragged-block", cause, _CHANNEL


def _split_problems(parsed: ParsedCheckpoint, layer: Layer, ranks: int) -> Iterator[_Problem]:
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


def _inexact_skips(
    loader: Loader, parsed: ParsedCheckpoint, listed: frozenset[str]
) -> Iterator[Finding]:
    for name, tensor in parsed.plain.items():
        module = tensor.module
        if structure.role_of(tensor, parsed.source) != "linear":
            continue
        if parsed.declaration.scaling_of(module) is None and not listed & structure.aliases(module):
            cause = f"{loader.name} matches whole names in the skip list, and this one is not there"
            remedy = f"Add {module} to ignored_layers"
            yield Finding("not-on-skip-list", name, cause, remedy, loader=loader.name)
