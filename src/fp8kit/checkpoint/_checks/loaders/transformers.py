"""What transformers loads."""

import json
from collections.abc import Iterator
from pathlib import Path

from fp8kit.checkpoint._checks.loaders import mixes, transformers_groups, transformers_hook
from fp8kit.checkpoint._checks.loaders.loader import USE_CHANNEL, USE_CONVERT, Loader, unusual_type
from fp8kit.checkpoint._dialects.declaration import FP4_KINDS
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._dialects.registry import WRITERS
from fp8kit.checkpoint._dialects.support import Problem
from fp8kit.checkpoint._files import FileTensor, usual_names
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._model.architecture import Architecture, architecture_of, is_matrix, is_spare
from fp8kit.checkpoint._model.experts import methods_apart
from fp8kit.checkpoint._model.layout import LINEARS, READ_UNSCALED, Layout, template
from fp8kit.checkpoint._results import Finding, faults_in

_REHEARSE = "Install a transformers that has this model, and pass `rehearse=True`"


def _review(parsed: ParsedCheckpoint, ranks: int) -> Iterator[Finding]:
    findings = list(_scheme_findings(parsed))
    source, known = parsed.source, architecture_of(parsed.source)
    config = source.folder / source.config_name if source.folder and source.config else None
    if config and json.detect_encoding(config.read_bytes()) != "utf-8":
        cause = "refuses a config.json that has a byte-order mark, or is in UTF-16"
        findings.append(
            LOADER.fault(config.name, "byte-order-mark", cause, "Save it as plain UTF-8")
        )
    if source.folder and (source.folder / usual_names.ADAPTER).exists():
        findings.append(_adapter_finding(source.folder))
    if source.config is not None and not source.model_type:
        cause = (
            "needs a model_type. diffusers has a dialect of its own, and other libraries, such as "
            "timm, read no dialect"
        )
        remedy = "Keep the model wide, or write one file for ComfyUI"
        findings.append(LOADER.fault("config.json", "no-model", cause, remedy))
    if any(finding.code in ("unsupported-dialect", "no-model") for finding in findings):
        yield from findings
        return
    support, is_rehearsed = parsed.support.transformers, known and known.live
    for problem in support.config_problems(source) if parsed.layers else ():
        findings.append(LOADER.fault("config.json", *problem))
    findings += [*transformers_hook.review(parsed, LOADER), *mixes.in_transformers(LOADER, parsed)]
    for setting in support.untried_settings(source) if parsed.layers and not is_rehearsed else ():
        cause = f"transformers is not known to load {setting}"
        findings.append(LOADER.doubt("config.json", cause, "Pass `rehearse=True`"))
    if known:
        findings += [*_class_findings(parsed, known.own), *_false_scales(parsed, known)]
        findings += _tied_findings(parsed, known.own)
        findings += transformers_groups.review(parsed, known.own, LOADER)
        findings += [*_module_findings(parsed, known), *_skip_list_findings(parsed, known)]
    else:
        why = f"the model type {source.model_type!r} is not one that fp8kit knows"
        cause = (
            f"{source.facts.get('unbuilt', why)}, so its layers were judged by their names alone"
        )
        findings.append(LOADER.doubt("config.json", cause, _REHEARSE))
    if is_rehearsed:
        from fp8kit.checkpoint._checks.loaders.rehearsal import rehearse

        if not (parsed.faults or faults_in(findings)):
            findings += rehearse(parsed, LOADER)
    elif "unbuilt" in source.facts and known:
        cause = f"it could not be rehearsed: {source.facts['unbuilt']}"
        findings.append(
            LOADER.doubt("config.json", cause, "Make sure that the original model loads")
        )
    yield from findings


def _adapter_finding(folder: Path) -> Finding:
    """transformers applies an adapter that lies beside a model."""
    name, remedy = usual_names.ADAPTER, "Move the adapter to a folder of its own"
    if not any(folder.glob("adapter_model.*")):
        return LOADER.fault(name, "missing-tensor", "raises, as the adapter has no weights", remedy)
    return LOADER.doubt(name, "transformers applies this adapter, which was not checked", remedy)


def _class_findings(parsed: ParsedCheckpoint, layout: Layout) -> Iterator[Finding]:
    """What keeps the class from loading or running in this dialect, whatever the tensors hold."""
    if not parsed.layers:
        return
    # Without the hook, scales are multiplied in on loading, at least on a CPU, and then dropped.
    scaled = parsed.layers.values() if parsed.declaration.widens_in_a_hook else ()
    modules = (module for layer in scaled for module in structure.modules_in(layout, layer.weight))
    for weight in layout.unscaled_among(modules)[:1]:
        cause = (
            f"raises on a quantized {layout.name}, unless it has a {weight} with a scale in memory"
        )
        remedy = "If that is a Linear's, quantize it in compressed-tensors; if not, keep 16 bits"
        yield LOADER.fault("config.json", "split-layer", cause, remedy)
    decoders = parsed.declaration.decoders
    if (
        decoders
        and decoders.rearranged.packed
        and parsed.support.transformers.takes_wide_for_packed
    ):
        cause = "takes this wide weight for a packed one as it rearranges it, and raises"
        for name in parsed.plain:
            if name.endswith(".weight") and layout.action_on(name) in ("convert", "stack"):
                yield LOADER.fault(name, "packed-weight", cause, "Use an FP8 scheme")


def _false_scales(parsed: ParsedCheckpoint, known: Architecture) -> Iterator[Finding]:
    """Parameters named `scale`, which transformers renames as if they were weights' scales.

    It undoes the renaming only if the stored name is exactly the class's own.
    """
    spared = str(parsed.source.model_type).startswith("inkling2")  # as its quantizer spells it
    if spared or not parsed.support.transformers.renames_scale_parameters:
        return
    unread = {fault.tensor for fault in parsed.faults}  # those may well be weights' scales
    for name in (name for name in parsed.plain if name.endswith(".scale") and name not in unread):
        for layout in known.layouts:
            root = name.partition(".")[0]
            is_own = any(module.startswith(f"{root}.") for module in layout.modules)
            if not is_own or layout.renamed(name) != name:
                cause = f"takes it for a weight's scale, and {layout.name} goes without it"
                yield LOADER.fault(name, "false-scale", cause, "Use compressed-tensors")
                break


def _module_findings(parsed: ParsedCheckpoint, known: Architecture) -> Iterator[Finding]:
    """Whether each weight, as it is stored, suits the module that receives it."""
    source, own = parsed.source, known.own
    method, writer = source.quantization.get("quant_method"), WRITERS.get(parsed.dialect)
    again = "Run `fp8kit dequantize` and then `fp8kit quantize`"
    if own.approximate and not known.live:
        yield LOADER.doubt("config.json", "fp8kit cannot follow this model's renames", _REHEARSE)
    for name, layer in parsed.layers.items():
        if len(layer.weight.shape) != 2 or own.ignores(name):
            continue
        if not (place := own.place(name)):
            if not (known.live or _has_only_stacks(own, layer.weight) or is_spare(source, name)):
                yield LOADER.doubt(name, f"{own.name} is not known to have this module", _REHEARSE)
        elif place.action == "split" and layer.kind not in ("channel", "mxfp8"):
            cause = "splits its rows on loading, which needs scales for each row"
            yield LOADER.fault(name, "split-layer", cause, USE_CHANNEL)
        elif place.action == "convert" and len(place.modules) > 1:
            yield LOADER.fault(
                name, "split-layer", "splits it on loading, and loses its scale", again
            )
        elif place.action == "convert":
            cause = "transformers rearranges it on loading, and may not do the same to its scale"
            yield LOADER.doubt(name, cause, "Compare the loaded weight with `fp8kit dequantize`'s")
        elif (reason := writer and writer.keeps(source, layer.weight)) == READ_UNSCALED:
            # Some models do so only in training, or under a rare setting.
            yield LOADER.doubt(name, READ_UNSCALED, "Compare its outputs there with a CPU's")
        elif reason:
            yield Finding(
                "dropped-scale", name, f"its scale is lost: {reason}", again, loader=LOADER.name
            )
    for name, tensor in parsed.source.tensors.items():
        is_weight = name in parsed.layers or (name in parsed.plain and is_matrix(tensor))
        if is_weight and not own.place(name) and _has_only_stacks(own, tensor):
            cause = "has these experts in stacks, cannot stack them, and leaves them at random"
            remedy = "Quantize the original model, whose stacks then stay as they are"
            yield LOADER.fault(name, "unstacked-experts", cause, remedy)
    for name, tensor in parsed.plain.items():
        place = own.place(name) if len(tensor.shape) == 3 else None
        if place and method in methods_apart(own, place.modules[0]):
            cause = "needs one matrix for each expert in this dialect, and leaves a stack at random"
            yield LOADER.fault(name, "stacked-experts", cause, again)


def _tied_findings(parsed: ParsedCheckpoint, layout: Layout) -> Iterator[Finding]:
    """Quantized layers whose weight the model shares. A rehearsal has no values to tie."""
    source, key = parsed.source, "tie_word_embeddings"
    # Where the config is silent, or its parts disagree, the class decides.
    stated = {
        bool(v) for v in (source.setting(key), (source.config or {}).get(key)) if v is not None
    }
    if stated == {False} or not layout.tied:
        return
    remedy = f"Keep the layer wide, or set {key} to false if the files have both weights"
    for name, layer in parsed.layers.items():
        for module in structure.modules_in(layout, layer.weight):
            if template(module) not in layout.tied:
                continue
            if stated == {True} and module in layout.heads and parsed.declaration.widens_in_a_hook:
                cause = "raises on tying this FP8 weight to the embedding"
                yield LOADER.fault(name, "tied-weight", cause, remedy)
            else:
                cause = "transformers may tie this weight to another, and does not tie scales"
                yield LOADER.doubt(name, cause, remedy)


def _has_only_stacks(layout: Layout, matrix: FileTensor) -> bool:
    """Whether the class has stacks for the experts of a matrix that it has no place for."""
    experts = structure.experts_of(matrix.module)
    stack = layout.place(f"{experts}.down_proj") if experts else None
    return bool(stack and stack.kind == "stack" and not layout.ignores(matrix.name))


def _skip_list_findings(parsed: ParsedCheckpoint, known: Architecture) -> Iterator[Finding]:
    """Whether the skip list still fits once the modules have transformers' names.

    What goes wrong only under `AutoModel` is a warning. A list that does not even fit the stored
    names is every loader's fault, and is reported elsewhere.
    """
    declaration, source = parsed.declaration, parsed.source
    if not declaration.by_exception:
        return
    for layout in known.layouts:
        report = LOADER.fault if layout is known.own else LOADER.warning
        for name, layer in parsed.layers.items():
            for module in _skippable(layout, layer.weight, parsed):
                if declaration.scaling_of(layer.weight.module) and _skips(parsed, module):
                    cause = f"calls it {module} in {layout.name}, which the config skips"
                    yield report(name, "wrongly-skipped", cause, "Run `fp8kit convert`")
        for name, tensor in parsed.plain.items():
            modules = _skippable(layout, tensor, parsed)
            if unlisted := [m for m in modules if _expects_a_scale(parsed, layout, tensor, m)]:
                reported = all(map(declaration.scaling_of, structure.aliases(tensor, source)))
                if not reported or structure.role_of(tensor, source) in _NOT_REPORTED:
                    cause = (
                        f"calls it {unlisted[0]} in {layout.name}, and so expects a scale for it"
                    )
                    yield report(
                        name, "not-on-skip-list", cause, f"Add {unlisted[0]} to the skip list"
                    )


# The roles that the checks for all loaders do not fault when they are missing from the skip list.
_NOT_REPORTED = (None, "fused experts", "router", "never quantized by vLLM")


def _skips(parsed: ParsedCheckpoint, module: str) -> bool:
    """Whether the config leaves wide the module that transformers has under this name."""
    if not (groups := parsed.declaration.groups):
        return not parsed.declaration.scaling_of(module)
    if module.endswith("experts"):  # it finds the group of a stack without matching its name
        return groups.ignores(module)
    return not groups.matching(module)


def _skippable(layout: Layout, tensor: FileTensor, parsed: ParsedCheckpoint) -> list[str]:
    """The modules of a tensor that the dialect quantizes unless they are on the skip list."""
    modules = structure.modules_in(layout, tensor)
    place = layout.place(tensor.name) if modules else None
    kinds = LINEARS if parsed.declaration.by_class else ("linear", "stack")
    return modules if place and place.kind in kinds else []


def _expects_a_scale(
    parsed: ParsedCheckpoint, layout: Layout, tensor: FileTensor, module: str
) -> bool:
    declaration = parsed.declaration
    if declaration.renames_skip_list:
        only_renamed = f"{layout.renamed(tensor.name)}.".startswith(f"{module}.")
        if only_renamed and not declaration.scaling_of(tensor.module):
            return False
        if module.endswith(tuple(layout.float32)):
            return False
    return declaration.scaling_of(module) is not None


def _scheme_findings(parsed: ParsedCheckpoint) -> Iterator[Finding]:
    for name, layer in parsed.layers.items():
        problems = [*LOADER.dialect_problems(parsed, layer)] or _layer_problems(parsed, layer)
        yield from (LOADER.fault(name, *problem) for problem in problems)
    has_fp4 = any(layer.kind in FP4_KINDS for layer in parsed.layers.values())
    if has_fp4 and parsed.support.transformers.untried_fp4_experts:
        cause = f"transformers was not run on FP4 experts in the {parsed.dialect} dialect"
        yield LOADER.doubt(
            "config.json", cause, "Compare its outputs with those of `fp8kit dequantize`'s result"
        )


def _is_stacked_on_loading(parsed: ParsedCheckpoint, layer: Layer) -> bool:
    """Whether it is an expert's, unless the model keeps a Linear for each, as Llama 4 does."""
    if not structure.experts_of(layer.weight.module):
        return False
    known = architecture_of(parsed.source)
    place = known and known.own.place(layer.weight.name)
    apart = methods_apart(known.own, place.modules[0]) if known and place else ()
    stays_apart = parsed.source.quantization.get("quant_method") in apart
    return not (stays_apart and parsed.declaration.widens_in_a_hook)


def _layer_problems(parsed: ParsedCheckpoint, layer: Layer) -> Iterator[Problem]:
    support, shape, block = parsed.support.transformers, layer.weight.shape, layer.scheme.block
    if unusual := unusual_type(parsed, layer):
        yield "unsupported-format", f"raises or returns garbage on {unusual}", USE_CONVERT
    if len(shape) == 3:
        cause = "drops the scales of experts that are stacked in one tensor"
        yield "stacked-experts", cause, "Run `fp8kit dequantize`"
    if layer.kind in support.raises_on_experts and structure.experts_of(layer.weight.module):
        cause = f"raises on experts with {layer.kind} scales in {parsed.dialect}"
        yield "unsupported-experts", cause, "Use the fp8 dialect"
    if layer.tensor_scale and _is_stacked_on_loading(parsed, layer):
        cause = "drops the tensor scales of experts as it stacks them, and returns garbage"
        yield "unsupported-experts", cause, "Use mxfp4, or another loader such as vLLM"
    if not block or len(shape) != 2:
        return
    if layer.kind == "block" and support.guesses_blocks:
        for size, step, count in zip(shape, block, layer.scale.shape, strict=True):
            if size % step and count > 1:
                fate = "raises" if size % count else f"silently uses blocks of {size // count}"
                cause = f"guesses the block from the shapes; {size} is not a multiple of {step}"
                yield "ragged-block", f"{cause}, so it {fate}", USE_CHANNEL
                break


LOADER: Loader = Loader(
    "transformers", "5.27.1 with compressed-tensors 0.21.0, run on a CPU", _review
)
