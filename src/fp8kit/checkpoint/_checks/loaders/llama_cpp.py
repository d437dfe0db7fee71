"""What llama.cpp runs, once its own `convert_hf_to_gguf.py` has made a GGUF of it.

The converter repacks NVFP4, and stores each tensor scale beside its weight. It is then up to each
architecture's code in the runtime to apply that scale. FP8 is widened, so it needs no such code.
`tests/checkpoint/test_llama_cpp_itself.py` runs both programs on what is stated here.
"""

import re
from collections.abc import Iterator

from fp8kit._spec.elements import FLOATS
from fp8kit.checkpoint._checks.loaders import serving
from fp8kit.checkpoint._checks.loaders.loader import Loader
from fp8kit.checkpoint._dialects.declaration import BLOCK
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._files import Source, usual_names
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._results import Finding

_TRY = "Convert and run it, and compare its outputs with the original model's"
_NVFP4_COLUMNS = 64  # GGUF stores four blocks of 16 together


def _classes(*names: str) -> tuple[str, ...]:
    return tuple(f"{name}ForCausalLM" for name in names)


# The classes that were run, by where the runtime is known to apply NVFP4's tensor scales. It drops
# those of the MLP in all but the first group.
_SCALED_EVERYWHERE = _classes("Llama", "Mistral", "Mixtral", "Qwen3", "Qwen3Moe")
_SCALED_IN_ATTENTION = _classes(
    *("Cohere", "Exaone4", "Gemma", "Gemma2", "Gemma3", "Granite", "Phi3", "Qwen2", "Qwen2Moe"),
    *("SmolLM3", "Starcoder2"),
)
_UNSCALED_IN_ATTENTION = _classes("Olmo2", "Olmo3")
CLASSES_RUN = (*_SCALED_EVERYWHERE, *_SCALED_IN_ATTENTION, *_UNSCALED_IN_ATTENTION)
_RUN_WITH_BIASES = _classes("Llama", "Qwen2", "Qwen2Moe", "Starcoder2")

# The modules that were run quantized: the output head, and those of attention, MLPs and experts.
_LINEAR = re.compile(r"lm_head|model\.layers\.\d+\..*\.(\w+_proj|w[123]|c_fc)")


def _review(parsed: ParsedCheckpoint, ranks: int) -> Iterator[Finding]:
    source, support = parsed.source, parsed.support.llama_cpp
    if source.in_mistrals_form or not parsed.declaration.has_loader_rules or parsed.unscaled:
        yield _untried(source.config_name, f"this form ({parsed.dialect})")
        return
    yield from _review_model(source)
    yield from (LOADER.fault("config.json", *found) for found in support.config_problems(source))
    yield from (_untried("config.json", what) for what in support.untried_settings(source))
    for name, layer in parsed.layers.items():
        if layer.kind not in (*support.scale_names, *support.untried_kinds):
            yield from (LOADER.fault(name, *x) for x in LOADER.dialect_problems(parsed, layer))
        elif what := _untried_in_layer(parsed, layer):
            yield _untried(name, what)
        else:
            yield from _review_nvfp4(source, layer) if layer.kind == "nvfp4" else _review_fp8(layer)
    yield from (_untried(name, "experts in unlike schemes") for name in _unlike_experts(parsed))
    for scale in parsed.cache_scales:
        if not scale.name.endswith((".self_attn.k_scale", ".self_attn.v_scale")):
            yield _untried(scale.name, "a cache's scale of this name")
        elif support.refuses_cache_scales:
            cause = "raises on the cache's scales in this dialect"
            remedy = "Run `fp8kit convert --dialect compressed-tensors`"
            yield LOADER.fault(scale.name, "unsupported-form", cause, remedy)


def _untried(tensor: str, what: str) -> Finding:
    return LOADER.doubt(tensor, f"llama.cpp was not run on {what}", _TRY)


def _review_model(source: Source) -> Iterator[Finding]:
    """What the converter needs of any model, quantized or not."""
    if not (source.folder and source.class_name):
        cause = "converts only a folder whose config.json lists its architectures"
        yield LOADER.fault(source.path.name, "no-model", cause, "Name such a folder")
        return
    if source.class_name not in CLASSES_RUN:
        yield _untried("config.json", source.class_name)
        return
    files = [*(path.name for path in source.folder.iterdir()), *source.on_hub]
    if not any(map(usual_names.VOCABULARY.fullmatch, files)):
        cause = "needs the model's tokenizer, and the folder has none"
        yield LOADER.fault(source.path.name, "no-tokenizer", cause, "Copy the original model's")
    bias = next((name for name in source.tensors if name.endswith("_proj.bias")), None)
    if bias and source.class_name not in _RUN_WITH_BIASES:
        yield _untried(bias, f"{source.class_name} with biases")


def _untried_in_layer(parsed: ParsedCheckpoint, layer: Layer) -> str | None:
    """How a layer differs from all those that were run, if it does."""
    module, kind = layer.weight.module, layer.kind
    if layer.scale_name not in parsed.support.llama_cpp.scale_names.get(kind, ()):
        return f"{kind} scales named {layer.scale_name} in the {parsed.dialect} dialect"
    if kind != "nvfp4" and layer.scheme.format.name not in LOADER.formats:
        return f"{layer.scheme.format} weights"
    if kind == "block" and layer.scheme.block != BLOCK:
        return "blocks of this shape"
    if kind in ("tensor", "channel", "block") and layer.scale.element not in FLOATS:
        return f"{kind} scales in {layer.scale.element}"
    is_tied = module == "lm_head" and parsed.source.setting("tie_word_embeddings")
    is_usual = _LINEAR.fullmatch(module) and len(layer.weight.shape) == 2 and not is_tied
    if parsed.source.class_name in CLASSES_RUN and not is_usual:
        return "a model in which this tensor is quantized"
    return None


def _review_nvfp4(source: Source, layer: Layer) -> Iterator[Finding]:
    name, module, columns = layer.weight.name, layer.weight.module, layer.weight.shape[-1]
    if columns % _NVFP4_COLUMNS:
        cause = f"needs a multiple of {_NVFP4_COLUMNS} columns for NVFP4, and it has {columns}"
        yield LOADER.fault(name, "ragged-block", cause, f"{LOADER.remedy}, or skip this layer")
    if source.class_name not in CLASSES_RUN:
        return
    remedy = f"{LOADER.remedy}. A newer llama.cpp may do better, so compare its outputs"
    in_mlp = not (".self_attn." in module or module == "lm_head")
    if source.class_name in _SCALED_EVERYWHERE:
        if in_mlp and f"{module}.bias" in source.tensors:
            cause = "multiplies an MLP's bias by NVFP4's tensor scale, and so returns garbage"
            yield LOADER.fault(name, "scaled-bias", cause, remedy)
    elif in_mlp or (
        source.class_name in _UNSCALED_IN_ATTENTION and re.search(r"\.[qkv]_proj$", module)
    ):
        cause = f"ignores this NVFP4 tensor scale in {source.class_name}, and so returns garbage"
        yield LOADER.fault(name, "scale-ignored", cause, remedy)
    elif module == "lm_head" or source.class_name in _UNSCALED_IN_ATTENTION:
        yield _untried(name, f"{source.class_name} with NVFP4 in this layer")


def _review_fp8(layer: Layer) -> Iterator[Finding]:
    name = layer.weight.name
    if layer.scale.size == 1:
        cause = "llama.cpp's converter keeps FP8 that has one scale, in a type that was not run"
        yield LOADER.doubt(name, cause, "Convert it with --outtype bf16, which widens the layer")
    else:
        cause = "widens it to 16 bits as it converts, so FP8 saves no memory there"
        yield LOADER.warning(name, "widened-weight", cause, "Use NVFP4 for a smaller GGUF")


def _unlike_experts(parsed: ParsedCheckpoint) -> Iterator[str]:
    """The matrices whose scheme is not that of their layer's first expert. GGUF stacks them all."""
    yield from (name for name, _ in serving.partly_quantized_experts(parsed))
    kinds: dict[str, str] = {}
    for name, layer in parsed.layers.items():
        experts = structure.experts_of(name)
        if experts and kinds.setdefault(experts, layer.kind) != layer.kind:
            yield name


LOADER: Loader = Loader(
    "llama.cpp",
    "b9222, run on a CPU, with the converter of commit f5e6915",
    _review,
    "Quantize the original model with `scheme='nvfp4'`, which it keeps, or `scheme='channel'`",
)
