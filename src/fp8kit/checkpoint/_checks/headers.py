"""The checks that need only headers, and so apply to a plan as well as to a checkpoint."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fp8kit._spec.elements import FLOATS
from fp8kit.checkpoint._checks.loaders.loader import Loader
from fp8kit.checkpoint._checks.loaders.registry import LOADERS
from fp8kit.checkpoint._checks.loaders.transformers import BYPASSED_HOOK
from fp8kit.checkpoint._dialects.parse import ParsedCheckpoint, parse
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._results import UNVERIFIED, Finding, faults_in

_REPAIR = "Run `fp8kit convert`, which writes the names and the configuration afresh"

# Faults that the source has already, or that an option of the loader avoids.
_NO_BAR_TO_WRITING = ("missing-tensor", "size-mismatch", "needs-bfloat16")

# The settings that a weight's rows and columns should equal.
_SIZES = {
    "embed_tokens": ("vocab_size", "hidden_size"),
    "q_proj": (None, "hidden_size"),
    "o_proj": ("hidden_size", None),
    "up_proj": ("intermediate_size", "hidden_size"),
    "down_proj": ("hidden_size", "intermediate_size"),
}
# A layer that has the first has one of the others too.
_PARTNERS = {
    "self_attn.q_proj": ("self_attn.o_proj", "self_attn.out_proj", "self_attn.dense"),
    "self_attn.k_proj": ("self_attn.q_proj",),
    "self_attn.v_proj": ("self_attn.k_proj",),
    "mlp.gate_proj": ("mlp.up_proj",),
    "mlp.up_proj": ("mlp.down_proj",),
}


def review(parsed: ParsedCheckpoint, loaders: Sequence[Loader], ranks: int = 1) -> list[Finding]:
    """What is wrong for every loader, and then for each of these."""
    findings = [*parsed.faults, *parsed.oddities, *_completeness(parsed.source)]
    declaration = parsed.declaration
    if declaration.schemes is None and declaration.is_known:
        findings += [*_layers(parsed), *_unlisted(parsed)]
    has_rules = declaration.has_loader_rules and not parsed.source.in_mistrals_form
    for loader in loaders:
        if has_rules or loader.name not in parsed.loaders:
            findings += loader.review(parsed, ranks)
        else:
            cause = f"fp8kit has no rules for how {loader.name} loads this form ({parsed.dialect})"
            remedy = "Load it, and compare its outputs with those of `fp8kit dequantize`'s result"
            findings.append(loader.doubt(parsed.source.config_name, cause, remedy))
    return findings


def review_result(
    source: Source, tensors: Iterable[FileTensor], config: dict[str, Any] | None
) -> list[Finding]:
    """The findings on what is to be made of `source`. Only the main loader's limits are faults."""
    named = {tensor.name: tensor for tensor in tensors}
    parsed = parse(
        dataclasses.replace(source, tensors=named, config=config, shards={}, folder=None)
    )
    return [
        as_warning(finding)
        if finding.loader in parsed.loaders[1:] or finding.code in _NO_BAR_TO_WRITING
        else finding
        for finding in review(parsed, [LOADERS[name] for name in parsed.loaders])
        if finding.code != UNVERIFIED or finding.loader in parsed.loaders[:1]
    ]


def first_misfit(source: Source) -> Finding | None:
    """A weight that, going by the usual names, is absent or not of the configured size."""
    misfits = (f for f in _completeness(source) if f.code in ("missing-weight", "size-mismatch"))
    return next(misfits, None)


def refusable(findings: Iterable[Finding]) -> list[Finding]:
    """The faults for which a result is not written. Under a bypassed hook, the weights do load."""
    return [finding for finding in faults_in(findings) if finding.code != BYPASSED_HOOK]


def as_warning(finding: Finding) -> Finding:
    """The same finding, but not as a fault."""
    return dataclasses.replace(finding, severity="warning")


def _layers(parsed: ParsedCheckpoint) -> Iterator[Finding]:
    declaration, source = parsed.declaration, parsed.source
    has_experts = any("expert" in name for name in source.tensors)
    for name, layer in parsed.layers.items():
        module = layer.weight.module
        if declaration.scaling_of(module) is None:
            if declaration.by_exception:
                cause = "it is quantized, but the config skips it, so loaders ignore its scale"
                yield Finding("wrongly-skipped", name, cause, _REPAIR)
            else:
                cause = "no config or marker says that it is scaled, so loaders ignore its scale"
                yield Finding("undeclared-scale", name, cause, _REPAIR)
        elif layer.scale_name not in declaration.scale_names:
            cause = (
                f"{declaration.dialect} calls this scale {declaration.scale_names[0]}, "
                "so loaders do not find it"
            )
            yield Finding("scale-name", layer.scale.name, cause, _REPAIR)
        if layer.activations == "static" and layer.input_scale is None:
            cause = "its activations are static, and it has no input scale"
            remedy = "Declare dynamic activations in the quantization config"
            yield Finding("missing-input-scale", name, cause, remedy)
        if layer.kind == "mxfp8" and layer.weight.shape[-1:] and layer.weight.shape[-1] % 32:
            cause = f"MXFP8 needs a multiple of 32 columns, and it has {layer.weight.shape[-1]}"
            yield Finding("ragged-block", name, cause, "Use channel scales, or skip the layer")

        role = structure.role_of(layer.weight, source)
        if len(layer.weight.shape) == 1:
            role = "norm"
        if role == "embedding" and "Embedding" in declaration.targets:
            continue
        if role == "Conv1D":
            cause = "it is a Conv1D, stored as [in, out], and no loader applies a scale to one"
            yield Finding("conv1d", name, cause, "Keep this model in 16 bits")
        elif declaration.by_exception and (
            role in ("embedding", "norm", "not a Linear") or (role == "router" and has_experts)
        ):
            cause = f"it is no Linear layer ({role}), so loaders drop its scale and return garbage"
            remedy = "Run `fp8kit dequantize` and then `fp8kit quantize`, which leaves it alone"
            yield Finding("not-linear", name, cause, remedy)


def _unlisted(parsed: ParsedCheckpoint) -> Iterator[Finding]:
    """Linear layers that are not quantized, although the configuration says so."""
    declaration, source = parsed.declaration, parsed.source
    if not declaration.by_exception:
        return
    kept = {
        tensor.module: (structure.role_of(tensor, source), structure.aliases(tensor, source))
        for tensor in parsed.plain.values()
        if tensor.element in FLOATS
    }
    kept |= {head: ("output head", [head]) for head in _tied_heads(source)}
    for module, (role, names) in kept.items():
        if role is None or role in ("embedding", "norm", "Conv1D", "fused experts", "not a Linear"):
            continue
        if all(map(declaration.scaling_of, names)):
            cause = "it is not quantized and not on the skip list, so loaders expect a scale for it"
            remedy = f"Add {module} to the skip list, or run `fp8kit convert`"
            finding = Finding("not-on-skip-list", f"{module}.weight", cause, remedy)
            if role not in ("router", "never quantized by vLLM") and "shared_head" not in module:
                yield finding
            elif declaration.by_class:
                yield as_warning(finding)  # only some loaders and models have a Linear there


def _tied_heads(source: Source) -> list[str]:
    """The Linear layers that take their weight from the embeddings."""
    if known := architecture_of(source):
        tied = [
            name for name in structure.absent_linears(source, known.own) if name in known.own.tied
        ]
        return [name for name in tied if "#" not in name]
    generates = re.search("CausalLM|LMHead", source.class_name or "")
    tied_head = source.setting("tie_word_embeddings") and "lm_head.weight" not in source.tensors
    return ["lm_head"] if generates and tied_head else []


def _completeness(source: Source) -> Iterator[Finding]:
    """Whether the tensors are those that the index and the configuration describe."""
    for name in source.absent:
        cause = "the index lists it, and no shard holds it"
        yield Finding("missing-tensor", name, cause, "Download or copy the model again")
    remedy = "Make sure that config.json and the weights belong together"
    if source.config is not None and source.config.keys() == {"quantization_config"}:
        cause = "it describes no model, because the source had no config.json"
        yield Finding("no-model", "config.json", cause, "Add the model's own settings", "warning")
    elif "quantization_config" in (source.config or {}) and not source.setting("model_type"):
        cause = "it has no model_type, and no loader but transformers and vLLM is known to read it"
        other = "Try its own library's loader, or use `dialect='comfyui'` for ComfyUI"
        yield Finding("no-model", "config.json", cause, other, "warning")
    layers: dict[int, set[str]] = {}
    for name, tensor in source.tensors.items():
        if structure.tower_of(name):
            continue
        bare = structure.unwrapped(tensor.module)
        if numbered := re.match(r"layers\.(\d{1,9})\.(.*)", bare):
            layers.setdefault(int(numbered[1]), set()).add(numbered[2])
        usual = re.fullmatch(r"(?:layers\.\d+\.(?:self_attn|mlp)\.)?(\w+)", bare)
        for size, key in zip(tensor.shape, _SIZES.get(usual[1], ()) if usual else (), strict=False):
            if key and (wanted := source.count(key)) and size != wanted:
                cause = f"its shape is {list(tensor.shape)}, and config.json has {key} {wanted}"
                yield Finding("size-mismatch", name, cause, remedy, "warning")
    count = source.count("num_hidden_layers") or 0
    if layers and (missing := next((n for n in range(count) if n not in layers), None)) is not None:
        cause = f"config.json has {count} layers, and there is no tensor of layer {missing}"
        yield Finding("missing-weight", f"layers.{missing}", cause, remedy, "warning")
    if layers and "ForCausalLM" in str(source.setting("architectures")):
        yield from _missing_ends(source, remedy)
    for number, modules in layers.items():
        for have, needs in _PARTNERS.items():
            if have in modules and modules.isdisjoint(needs):
                name = f"layers.{number}.{needs[0]}.weight"
                cause = f"the layer has {have} but not this, so loaders would fill it at random"
                yield Finding("missing-weight", name, cause, remedy, "warning")


def _missing_ends(source: Source, remedy: str) -> Iterator[Finding]:
    """The embedding and the head of a language model in which neither stands in for the other."""
    if source.setting("tie_word_embeddings") is not False:
        return
    roles = {structure.role_of(tensor, source) for tensor in source.tensors.values()}
    for role, name in (("embedding", "embed_tokens.weight"), ("output head", "lm_head.weight")):
        if role not in roles:
            cause = f"the model has no {role} and ties none, so loaders would fill it at random"
            yield Finding("missing-weight", name, cause, remedy, "warning")
