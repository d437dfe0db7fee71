"""What vLLM loads. What differs among architectures comes from the table in `_model/vllm.py`."""

from collections.abc import Iterator

from fp8kit.checkpoint._checks.loaders import mixes, serving, vllm_skips
from fp8kit.checkpoint._checks.loaders.loader import Loader
from fp8kit.checkpoint._checks.loaders.vllm_advice import Advice
from fp8kit.checkpoint._dialects.declaration import BLOCK
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._dialects.support import Problem
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._model import structure, vllm
from fp8kit.checkpoint._results import Finding

_TRY = "Serve it with vLLM, and compare its outputs with the original model's"

# The layers that tensor parallelism splits by rows, and those that it splits by columns.
_SPLIT_ROWS = (
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "q_b_proj", "kv_b_proj", "query_key_value"),
    *("gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "fc1", "dense_h_to_4h"),
)
_SPLIT_COLUMNS = ("o_proj", "out_proj", "down_proj", "w2", "fc2", "dense", "dense_4h_to_h")

# The strategy of dynamic inputs that usually goes with each kind of weights.
_USUAL_STRATEGY = {"channel": "token", "tensor": "tensor"}


def _review(parsed: ParsedCheckpoint, ranks: int) -> Iterator[Finding]:
    source = parsed.source
    if lacking := _why_no_model(source):
        yield LOADER.fault("config.json", "unsupported-model", lacking, "Use another loader")
        return
    if not (facts := vllm.facts_of(source)):
        what = source.class_name or "a model whose config names no architecture"
        yield LOADER.doubt("config.json", f"vllm's loading code was not run on {what}", _TRY)
    advice = Advice(parsed, facts) if facts else None
    mixed_parts = _mixed_parts(parsed, facts) if facts else set()
    for problem in parsed.support.vllm.config_problems(source):
        yield LOADER.fault("config.json", *problem)
    for name, layer in parsed.layers.items():
        problems = [*LOADER.dialect_problems(parsed, layer)] or [
            *serving.scheme_problems(layer),
            *serving.fusion_problems(parsed, layer, whole_blocks=False),
            *_split_problems(parsed, layer, ranks, advice),
        ]
        for code, cause, remedy in problems:
            yield LOADER.fault(name, code, cause, _remedy(advice, layer, code) or remedy)
        # A scale that the dialect does not declare is reported once, for all loaders.
        if facts and advice and not problems and layer.scale_name in parsed.declaration.scale_names:
            yield from _survey_findings(parsed, layer, facts, advice, mixed_parts)
    for name, problem in serving.partly_quantized_experts(parsed):
        yield LOADER.fault(name, *problem)
    yield from vllm_skips.review(LOADER, parsed, facts)
    yield from mixes.in_servers(LOADER, parsed)
    yield from mixes.in_vllm(LOADER, parsed, facts) if facts else ()
    if any(_has_inputs_quantized_anyway(parsed, layer) for layer in parsed.layers.values()):
        cause = (
            "quantizes the activations of MX layers on Blackwell, although the config says not to"
        )
        remedy = advice.wide_inputs() if advice else "Serve it on an older card"
        yield LOADER.warning("config.json", "activations-quantized", cause, remedy)
    if (heads := source.count("num_attention_heads")) and heads % ranks:
        cause = f"cannot share {heads} attention heads among {ranks} devices"
        remedy = "Choose a tensor-parallel size that divides them"
        yield LOADER.fault("config.json", "tensor-parallel", cause, remedy)


def _remedy(advice: Advice | None, layer: Layer, code: str) -> str | None:
    """A remedy that suits this architecture, to replace the general one of a shared rule."""
    if advice and code in ("unsupported-dialect", "scale-name"):
        return advice.another_form(layer)
    if advice and code in ("unsupported-scheme", "unsupported-format", "ragged-block"):
        return advice.another_scheme(layer)
    return None


def _has_inputs_quantized_anyway(parsed: ParsedCheckpoint, layer: Layer) -> bool:
    """Whether vLLM may quantize an MX layer's inputs, although the config leaves them wide."""
    is_mx = layer.kind in ("mxfp8", "mxfp4")
    return is_mx and layer.activations == "none" and parsed.support.vllm.picks_mx_kernel_by_card


def _why_no_model(source: Source) -> str | None:
    """Why vLLM has no model for this config. Without a class, it tries that of transformers."""
    table, name, config = vllm.survey(), source.class_name, source.config or {}
    if not name or vllm.family_of(name) in table.families or "auto_map" in config:
        return None
    if config.get("is_encoder_decoder") is True:
        return f"has no {name}, and cannot run an encoder-decoder through transformers"
    if source.model_type in table.refused:
        return f"has no {name}, and cannot run this model through transformers"
    return None


def _mixed_parts(parsed: ParsedCheckpoint, facts: vllm.Facts) -> set[str]:
    """The parts of the model in which this checkpoint leaves wide a layer that vLLM can scale."""
    patterns = {vllm.pattern_of(t.module) for t in parsed.plain.values() if len(t.shape) == 2}
    known = filter(None, map(facts.known_as, patterns))
    return {vllm.part_of(pattern) for pattern in known if pattern in facts.scaled}


def _survey_findings(
    parsed: ParsedCheckpoint, layer: Layer, facts: vllm.Facts, advice: Advice, mixed_parts: set[str]
) -> Iterator[Finding]:
    """What became of such a layer when vLLM loaded a tiny model of this architecture."""
    name, pattern = layer.weight.name, vllm.pattern_of(layer.weight.module)
    if pattern in facts.dropped or structure.role_of(layer.weight, parsed.source) == "Conv1D":
        return  # a Conv1D is a fault already, for all loaders
    if not (known := facts.known_as(pattern)):
        cause = f"the {facts.architecture} that vllm's loading code was run on has no such layer"
        yield LOADER.doubt(name, cause, _TRY)
        return
    inputs = _inputs_of(parsed, layer)
    form = vllm.form_of(parsed.dialect, layer.kind, layer.scale_name, inputs)
    part = vllm.part_of(known, stacked=len(layer.weight.shape) == 3)
    loads = facts.widens(known, form) if known in facts.wide else facts.loads(part, form)
    if layer.scheme.packed and not loads and known in facts.scaled and part in mixed_parts:
        loads = None  # FP4 often fails for a single layer, which may be one that is wide here
    if loads is None or (loads and not _like_the_survey(parsed, layer, known in facts.merged)):
        cause = f"vllm's loading code was not run on this layer with such {layer.kind} scales"
        yield LOADER.doubt(name, cause, _TRY)
    elif not loads and known in facts.wide:
        cause = "builds this layer without a place for a scale"
        remedy = "Leave it unquantized, or use another loader"
        yield LOADER.fault(name, "no-place-for-scale", cause, remedy)
    elif not loads:
        what = f"the experts of {facts.architecture}" if "expert" in part else facts.architecture
        how = {"none": "unquantized", "static": "static"}.get(layer.activations, inputs)
        cause = (
            f"does not load {what} with {layer.kind} scales called {layer.scale_name} and "
            f"{how.replace('-', ' per-')} activations in the {parsed.dialect} dialect: "
            "it fails, or ignores the scales"
        )
        yield LOADER.fault(name, "unsupported-form", cause, advice.another_form(layer))


def _inputs_of(parsed: ParsedCheckpoint, layer: Layer) -> str:
    """How a layer's input is quantized, in the words of `vllm.form_of`."""
    if layer.activations == "static":
        return layer.input_scale.name.rpartition(".")[2] if layer.input_scale else "input_scale"
    scaling = parsed.declaration.scaling_of(layer.weight.module)
    strategy = scaling.input_strategy if scaling else None
    if strategy and strategy != _USUAL_STRATEGY.get(layer.kind):
        return f"dynamic-{strategy}"
    return layer.activations


def _like_the_survey(parsed: ParsedCheckpoint, layer: Layer, merged: bool) -> bool:
    """Whether the survey's result holds for this layer.

    Its blocks were whole ones of 128x128, with scales in a floating-point type. Its FP4 layers had
    no FP8 inputs, and were not in a float16 model.
    """
    if layer.scheme.packed:
        return not layer.fp8_inputs and parsed.source.setting("dtype", "torch_dtype") != "float16"
    if layer.kind != "block" or not layer.scheme.block:
        return True
    source, sizes = parsed.source, [layer.weight.shape[-1]]
    if merged:  # vLLM cuts it into matrices of these heights
        heads = source.count("num_attention_heads") or 1
        head = source.count("head_dim") or (source.count("hidden_size") or 0) // heads
        sizes += [head * heads, head * (source.count("num_key_value_heads") or heads)]
        sizes += [layer.weight.shape[0], source.count("intermediate_size") or 0]
    return (
        layer.scheme.block[-2:] == BLOCK
        and source.tensors[layer.scale.name].element != "uint8"
        and not any(size % BLOCK[0] for size in sizes)
    )


def _split_problems(
    parsed: ParsedCheckpoint, layer: Layer, ranks: int, advice: Advice | None
) -> Iterator[Problem]:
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
        remedy = "Choose another tensor-parallel size"
        if size % parts == 0 and advice and advice.loads("channel", layer.activations):
            remedy += ", or channel scales"
        yield "tensor-parallel", cause, remedy


LOADER: Loader = Loader("vllm", "0.35.0, its loading code run without a GPU", _review)
