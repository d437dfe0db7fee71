"""What SGLang fails on, from reading its source. It was never run, so the rest is unverified."""

from collections.abc import Iterator

from fp8kit.checkpoint._checks.loaders import mixes, serving
from fp8kit.checkpoint._checks.loaders.loader import Loader
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._dialects.support import Problem
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._results import Finding

_TRY = "Serve it with SGLang, and compare its outputs with the original model's"

# These classes share Llama's `load_weights`, which renames weight_scale_inv to weight_scale and
# activation_scale to input_scale. The others take every name as it is.
_RENAMING = tuple(f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Ministral3", "Phi3"))
# The classes whose loading code was read.
_CLASSES_READ = (*_RENAMING, *(f"{name}ForCausalLM" for name in ("Qwen2", "Qwen3", "Gemma2")))
# Qwen2 does not look for the cache's scales, and Qwen3 builds attention without a place for them.
_WITHOUT_CACHE_SCALES = ("Qwen2ForCausalLM", "Qwen3ForCausalLM")


def _review(parsed: ParsedCheckpoint, ranks: int) -> Iterator[Finding]:
    yield LOADER.doubt("config.json", "sglang's source was only read, and never run", _TRY)
    support, was_read = parsed.support.sglang, parsed.source.class_name in _CLASSES_READ
    yield from (
        LOADER.fault("config.json", *found) for found in support.config_problems(parsed.source)
    )
    for name, layer in parsed.layers.items():
        problems = [*LOADER.dialect_problems(parsed, layer)] or [*serving.scheme_problems(layer)]
        if was_read and not problems:
            problems += _name_problems(parsed, layer)
            problems += serving.fusion_problems(parsed, layer, support.fuses_only_whole_blocks)
        yield from (LOADER.fault(name, *problem) for problem in problems)
    yield from mixes.in_servers(LOADER, parsed) if was_read else ()
    yield from _dropped_cache_scales(parsed)
    if was_read and parsed.declaration.skip_list is not None:
        yield from _skip_list_findings(parsed, parsed.declaration.skip_list)


def _name_problems(parsed: ParsedCheckpoint, layer: Layer) -> Iterator[Problem]:
    if not (wanted := parsed.support.sglang.scale_parameters.get(layer.kind)):
        return
    if layer.kind == "block" and layer.activations == "none":
        cause = "has no blocks with unquantized activations"
        yield "unsupported-scheme", cause, "Use channel scales"
    stored = {layer.scale_name: wanted}
    if layer.input_scale and layer.activations == "static":
        stored[layer.input_scale.name.rpartition(".")[2]] = "input_scale"
    renames = {"weight_scale_inv": "weight_scale", "activation_scale": "input_scale"}
    for name, parameter in stored.items():
        seen = renames.get(name, name) if parsed.source.class_name in _RENAMING else name
        if seen != parameter:
            how = f"renames {name} to {seen}" if seen != name else f"finds {name}"
            cause = f"{how} where the layer has {parameter}, and so does not load the scale"
            yield "scale-name", cause, LOADER.remedy


def _dropped_cache_scales(parsed: ParsedCheckpoint) -> Iterator[Finding]:
    """SGLang switches to an FP8 cache if the config declares one scale for each tensor of it."""
    scheme = parsed.source.quantization.get("kv_cache_scheme")
    has_fp8_cache = isinstance(scheme, dict) and scheme.get("strategy") == "tensor"
    if has_fp8_cache and parsed.source.class_name in _WITHOUT_CACHE_SCALES:
        cause = "drops this scale, and keeps the attention cache in FP8 at scale 1"
        remedy = "Quantize the original model without `kv_cache`, or use another loader"
        for scale in parsed.keys_and_values.values():
            yield LOADER.fault(scale.name, "dropped-scale", cause, remedy)


def _skip_list_findings(parsed: ParsedCheckpoint, listed: frozenset[str]) -> Iterator[Finding]:
    """SGLang matches an entry with any run of whole parts of a name, and never as a pattern."""
    entries = {entry.removeprefix("model.").rstrip(".") for entry in listed}

    def skipped(module: str) -> bool:
        parts = module.split(".")
        ends = range(1, len(parts) + 1)
        return any(".".join(parts[start:end]) in entries for end in ends for start in range(end))

    for name, layer in parsed.layers.items():
        if parsed.declaration.scaling_of(layer.weight.module) and skipped(layer.weight.module):
            cause = "finds part of its name on the skip list, and so has no place for its scale"
            yield LOADER.fault(name, "wrongly-skipped", cause, "List whole names")
    for name, tensor in parsed.plain.items():
        module = tensor.module
        is_linear = structure.role_of(tensor, parsed.source) == "linear"
        if is_linear and not parsed.declaration.scaling_of(module) and not skipped(module):
            cause = "takes no patterns in the skip list, and this name is not there"
            yield LOADER.fault(name, "not-on-skip-list", cause, f"Add {module} to ignored_layers")


LOADER: Loader = Loader("sglang", "1.0.1, read from its source", _review)
