"""What diffusers loads. Tiny models of its classes were run: see `tools/diffusers_survey`."""

from collections.abc import Iterator, Mapping

from fp8kit._spec.scheme import Shape
from fp8kit.checkpoint._checks.loaders.loader import Loader
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._files import folders
from fp8kit.checkpoint._model import diffusers
from fp8kit.checkpoint._model.diffusers import ModelClass
from fp8kit.checkpoint._results import Finding, faults_in

_TRY_IT = "Load it in diffusers, and compare its outputs with the original model's"
_AGAIN = "Run `fp8kit dequantize` and then `fp8kit quantize`, which leaves it alone"


def _review(parsed: ParsedCheckpoint, ranks: int) -> Iterator[Finding]:
    source, support = parsed.source, parsed.support.diffusers
    method = source.quantization.get("quant_method")
    if method in diffusers.table()["methods"] and not support.scale_names:
        cause = f"fp8kit has no rules for how diffusers loads this form ({method})"
        yield LOADER.doubt(source.config_name, cause, _TRY_IT)
        return
    findings = [f for name, x in parsed.layers.items() for f in _form_findings(parsed, name, x)]
    findings += (LOADER.fault(source.config_name, *x) for x in support.config_problems(source))
    if source.model_type and not diffusers.is_its_model(source):
        cause, remedy = "has no class for a model of transformers", "Check it for that loader"
        findings.append(LOADER.fault(source.config_name, "no-model", cause, remedy))
    if "dtype" in (source.config or {}) and diffusers.is_its_model(source):
        cause = "raises an error on a config.json with a dtype"
        findings.append(LOADER.fault(source.config_name, "dtype-setting", cause, "Remove that key"))
    if support.needs_call and source.folder and diffusers.is_its_model(source):
        cause = f"drops the scales of a model's folder. It applies them in {support.needs_call}"
        remedy = "Run `fp8kit convert --dialect torchao`"
        findings.append(LOADER.fault(source.config_name, "unsupported-dialect", cause, remedy))
    yield from findings
    if faults_in(findings):
        return
    if support.needs_call:
        cause = f"diffusers applies these scales only in {support.needs_call}, if it has the model"
        yield LOADER.doubt(source.path.name, cause, _TRY_IT)
        return
    unscaled = ["FP8 without scales"] if parsed.unscaled else []
    for setting in (*support.untried_settings(source), *unscaled):
        yield LOADER.doubt(source.config_name, f"diffusers is not known to load {setting}", _TRY_IT)
    first = source.index or next(iter(source.shards), None)
    if source.folder and first and first.name not in folders.DIFFUSERS_NAMES:
        yield needs_variant(first.name, folders.DIFFUSERS_NAMES.weights)
    if "shapes" in source.facts and not parsed.faults:
        yield from _rehearsed(parsed, source.facts["shapes"])
    elif unbuilt := source.facts.get("unbuilt"):
        cause = f"the installed diffusers cannot build this model: {unbuilt}"
        yield LOADER.doubt(source.config_name, cause, _TRY_IT)
    if known := diffusers.class_of(source):
        yield from _class_findings(parsed, known)
    else:
        cause = "no config.json names a class of diffusers that fp8kit knows"
        yield LOADER.doubt(source.config_name, cause, _TRY_IT)


def _form_findings(parsed: ParsedCheckpoint, name: str, layer: Layer) -> Iterator[Finding]:
    """Whether diffusers reads a layer as it is stored."""
    support = parsed.support.diffusers
    if _is_taken_for_bfl(parsed, layer):
        cause = (
            "takes it for the bfl form, whose names it has, and then reads its codes and scales in "
            "the wrong order: it raises, or returns garbage"
        )
        yield LOADER.fault(name, "misread-layout", cause, "Run `fp8kit dequantize`")
    elif layer.kind in support.untried_kinds:
        yield LOADER.doubt(name, f"diffusers is not known to load {layer.kind} scales", _TRY_IT)
    elif problems := list(LOADER.dialect_problems(parsed, layer)):
        yield from (LOADER.fault(name, *problem) for problem in problems)
    elif layer.activations != "none" and not support.needs_call:
        cause = "diffusers quantizes its input only on a recent GPU, and that was not run"
        yield LOADER.doubt(name, cause, _TRY_IT)


def _is_taken_for_bfl(parsed: ParsedCheckpoint, layer: Layer) -> bool:
    """diffusers knows NVFP4 by this name alone, and reads neither markers nor metadata."""
    has_name = layer.tensor_scale and layer.tensor_scale.name.endswith(".weight_scale_2")
    return bool(has_name) and any(
        form.high_first or form.swizzled for form in parsed.declaration.packed_forms
    )


def needs_variant(file: str, usual: str) -> Finding:
    """The doubt about weights that are not under their `usual` name."""
    cause = f"diffusers looks for {usual}, unless it gets a variant"
    return LOADER.doubt(file, cause, "Load it with that variant, or rename the files")


def _rehearsed(parsed: ParsedCheckpoint, wanted: Mapping[str, Shape]) -> Iterator[Finding]:
    """Where the files differ from the model that diffusers builds from the config."""
    known = diffusers.class_of(parsed.source)
    stored = {
        diffusers.current_name(known, name) if known else name: tensor.shape
        for name, tensor in parsed.weights.items()
    }
    remedy = "Make sure that the files are complete, and belong with this config.json"
    for name in (name for name in {**wanted, **stored} if wanted.get(name) != stored.get(name)):
        if name not in stored:
            yield LOADER.fault(name, "missing-weight", "needs this, and the files lack it", remedy)
        elif name not in wanted:
            yield LOADER.fault(name, "unused-tensor", "runs the model without this", remedy)
        else:
            cause = f"needs the shape {list(wanted[name])}, and it is {list(stored[name])}"
            yield LOADER.fault(name, "size-mismatch", cause, remedy)


def _class_findings(parsed: ParsedCheckpoint, known: ModelClass) -> Iterator[Finding]:
    if parsed.layers and not known.runs:
        cause = f"no quantized {known.name} is known to have run"
        yield LOADER.doubt(parsed.source.config_name, cause, _TRY_IT)
    for name, layer in parsed.layers.items():
        kind = known.kind_of(module := layer.weight.module)
        if kind in ("embedding", "other"):
            yield LOADER.fault(name, "not-linear", "scales only Linear layers", _AGAIN)
        elif kind is None:
            yield LOADER.doubt(name, f"it is not known to be a Linear of {known.name}", _TRY_IT)
        elif reason := known.need_to_be_wide(module):
            cause = f"raises or computes something else with this layer quantized, as {reason}"
            yield LOADER.fault(name, "needed-wide", cause, _AGAIN)
    for name in parsed.weights if parsed.layers else ():
        if (current := diffusers.current_name(known, name)) != name:
            cause = f"renames it to {current}, and in a quantized model then loses it"
            yield LOADER.fault(name, "early-name", cause, "Quantize the original with fp8kit")
    if parsed.faults or "shapes" in parsed.source.facts:
        return
    stored, remedy = list(parsed.weights), "Pass `rehearse=True`, with diffusers installed"
    for name in diffusers.seemingly_absent(parsed.source, known, stored):
        cause = f"a {known.name} with this config.json usually has this, and the files do not"
        yield LOADER.doubt(name, cause, remedy)
    for name in diffusers.seemingly_unused(parsed.source, known, stored):
        yield LOADER.doubt(name, f"a {known.name} with this config.json has no such block", remedy)


LOADER: Loader = Loader(
    diffusers.LIBRARY,
    "0.43.0, with torchao 0.18.0, run on a CPU",
    _review,
    "Quantize the model's folder for diffusers, with the default options",
)
