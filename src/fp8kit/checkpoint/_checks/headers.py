"""The checks that need only headers, and so apply to a plan as well as to a checkpoint."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

from fp8kit._spec.elements import FLOATS
from fp8kit.checkpoint._checks import completeness
from fp8kit.checkpoint._checks.loaders.loader import Loader
from fp8kit.checkpoint._dialects.parse import ParsedCheckpoint
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._results import Finding, faults_in

_REPAIR = "Run `fp8kit convert`, which writes the names and the configuration afresh"


def review(parsed: ParsedCheckpoint, loaders: Sequence[Loader], ranks: int = 1) -> list[Finding]:
    """What is wrong for every loader, and then for each of these."""
    findings = [*parsed.faults, *parsed.oddities, *completeness.missing(parsed)]
    declaration = parsed.declaration
    if declaration.schemes is None and declaration.is_known:
        findings += [*_layers(parsed), *_unlisted(parsed)]
    for loader in loaders:
        if parsed.has_rules_for(loader.name):
            findings += loader.review(parsed, ranks)
        else:
            cause = f"fp8kit has no rules for how {loader.name} loads this form ({parsed.dialect})"
            remedy = "Load it, and compare its outputs with those of `fp8kit dequantize`'s result"
            findings.append(loader.doubt(parsed.source.config_name, cause, remedy))
    return findings + _fit_doubts(parsed.source, loaders, findings)


def _fit_doubts(source: Source, loaders: Sequence[Loader], found: list[Finding]) -> list[Finding]:
    """A weight that does not seem to fit the config leaves every verdict open, unless rehearsed."""
    known, faults = architecture_of(source), faults_in(found)
    faulted = {fault.loader for fault in faults}
    rehearsed = [f for f in faults if f.code in ("missing-weight", "size-mismatch")]
    odd = completeness.odd_size(source) or next(((f.tensor, f.cause) for f in rehearsed), None)
    if not odd or None in faulted or (known and known.live and not rehearsed):
        return []
    remedy = "Make sure that config.json and the weights belong together"
    return [
        loader.doubt(odd[0], f"{odd[1]}, so {loader.name} may not load it", remedy)
        for loader in loaders
        if loader.name not in faulted
    ]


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
        if role != "unused by this class" and all(map(declaration.scaling_of, names)):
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
