"""What goes wrong because transformers leaves compressed-tensors' weights narrow on loading.

A hook multiplies the scales in when the whole model is first called. With `"dequantize": true` in
the quantization config that is done on loading, and none of these faults arises.
"""

import re
from collections.abc import Iterator

from fp8kit._spec.scheme import scale_type
from fp8kit.checkpoint._checks.loaders import mixes, transformers_cache
from fp8kit.checkpoint._checks.loaders.loader import Loader
from fp8kit.checkpoint._dialects.declaration import FP4_KINDS
from fp8kit.checkpoint._dialects.parse import ParsedCheckpoint
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._model.architecture import Architecture, architecture_of
from fp8kit.checkpoint._model.dtype import loaded_dtype
from fp8kit.checkpoint._model.layout import Layout, template
from fp8kit.checkpoint._results import Finding

# A model that is widened on loading leaves its activations wide, and so has no use for these.
OF_ACTIVATIONS = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")

_REMEDY = 'Add "dequantize": true to the quantization config, as `fp8kit convert` does'
_REMEDY_FOR_A_MIX = "To avoid that, give all layers one scheme, or use another loader"
# The classes that sentence-transformers takes without any file of its own.
_ENCODER = re.compile(r"(?<!LMHead)Model$|For(MaskedLM|PreTraining|SequenceClassification)$")


def review(parsed: ParsedCheckpoint, loader: Loader) -> Iterator[Finding]:
    """The faults of a checkpoint that is loaded with the default arguments."""
    if not (parsed.declaration.widens_in_a_hook and parsed.layers):
        return
    known, dtype = architecture_of(parsed.source), loaded_dtype(parsed.source, parsed.stored)
    causes, remedy = {}, _REMEDY if mixes.can_be_widened(parsed) else _REMEDY_FOR_A_MIX
    if caller := _caller_of_a_part(parsed, known):
        causes["bypassed-hook"] = (
            f"multiplies the scales in when the whole model is called, which {caller} never does"
        )
    if dtype != "bfloat16" and any(x.kind in ("mxfp8", *FP4_KINDS) for x in parsed.layers.values()):
        causes["needs-bfloat16"] = (
            f"turns these weights into bfloat16, and then raises in a {dtype} model"
        )
    if dtype != "float32" and known and known.own.dtype_clash:
        causes["dtype-clash"] = f"{known.own.dtype_clash}, so the first call raises"
    if known and (module := _initialized_fp4_layer(parsed, known.own)):
        causes["packed-weight"] = f"raises on initializing {module}, whose weight is still packed"
    static = (name for name, layer in parsed.layers.items() if layer.activations == "static")
    if known and (name := next((n for n in static if known.own.action_on(n) == "split"), None)):
        causes["split-layer"] = f"splits {name} on loading, and loses the scale of its input"
    if known and (cause := next(transformers_cache.causes(parsed, known.own), "")):
        causes["quantized-cache"] = cause
    yield from (loader.fault("config.json", code, cause, remedy) for code, cause in causes.items())

    for name, layer in parsed.layers.items():
        columns, width = layer.weight.shape[-1:], (layer.scheme.block or (1,))[-1]
        if layer.kind == "block" and layer.activations != "none" and columns[0] % width:
            cause = f"raises on quantizing {columns[0]} inputs, which is not a multiple of {width}"
            yield loader.fault(name, "ragged-block", cause, remedy)
        is_exact = layer.kind in FP4_KINDS or scale_type(layer.scheme).powers_of_two
        if dtype != "float32" and layer.scale.element != dtype and not is_exact:
            cause = f"may round this {layer.scale.element} scale to the model's {dtype}"
            yield loader.warning(layer.scale.name, "rounded-scale", cause, remedy)


def _initialized_fp4_layer(parsed: ParsedCheckpoint, own: Layout) -> str | None:
    packed = (x for x in parsed.layers.values() if own.initialized and x.kind in FP4_KINDS)
    modules = (module for layer in packed for module in structure.modules_in(own, layer.weight))
    return next((module for module in modules if template(module) in own.initialized), None)


def _caller_of_a_part(parsed: ParsedCheckpoint, known: Architecture | None) -> str | None:
    """An ordinary way to use the model that runs a quantized layer without calling the whole."""
    source, own = parsed.source, known and known.own
    if source.sentence_model:
        return "sentence-transformers"
    if own.generates_in_parts if own else source.setting("is_encoder_decoder"):
        return "generate()"
    if own and own.has_features:
        modules = (m for x in parsed.layers.values() for m in structure.modules_in(own, x.weight))
        if any(not (m.startswith(f"{own.decoder}.") or m in own.heads) for m in modules):
            return "a method such as get_image_features()"
    name = own.name if own else source.class_name or ""
    return (
        "sentence-transformers" if _ENCODER.search(name) and not (own and own.generates) else None
    )
