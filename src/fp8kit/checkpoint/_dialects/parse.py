"""Pairs each FP8 weight with its scale, whatever the dialect."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from fp8kit._spec import geometry
from fp8kit._spec.elements import FLOATS
from fp8kit._spec.format import Format
from fp8kit._spec.scale_types import STORED_AS
from fp8kit._spec.scheme import Scheme, scale_type
from fp8kit.checkpoint._dialects import cache_scales
from fp8kit.checkpoint._dialects.declaration import (
    UNDECLARED,
    Declaration,
    LayerScaling,
)
from fp8kit.checkpoint._dialects.layer import Layer as Layer
from fp8kit.checkpoint._dialects.packed import packed_weights, unpack
from fp8kit.checkpoint._dialects.registry import SUPPORT, UNSCALED_LOADERS, WRITERS, declaration_of
from fp8kit.checkpoint._dialects.scale_shapes import fit
from fp8kit.checkpoint._dialects.strays import (
    has_scaled_integers,
    is_beside_codes,
    may_be_a_factor,
    not_understood,
    strays,
    unnamed,
    unusual_scale,
    without_false_losses,
)
from fp8kit.checkpoint._dialects.support import UNSUPPORTED, Support
from fp8kit.checkpoint._files import FileTensor, Source, views
from fp8kit.checkpoint._model.experts import Stack
from fp8kit.checkpoint._results import (
    QUANTIZE_AGAIN,
    CheckpointError,
    Finding,
    describe,
)

E8M0 = Format.of("e8m0fnu")

# The names of a weight's scale, after its module's. Ordinary parameters are called `scale` too.
_SCALES = (
    *("weight_scale", "weight_scale_inv", "scale_weight", "qscale_weight"),
    *("weight_quantizer.scale", "weight_quantizer._scale", "scale"),
)
_INPUT_SCALES = (
    *("input_scale", "activation_scale", "scale_input", "qscale_act"),
    *("input_quantizer.scale", "input_quantizer._scale"),
)
# The suffixes of a scale of stacked experts, which have no ".weight", and each one's usual name.
_STACK_SCALES = {"_scale": _SCALES[0], "_weight_scale": _SCALES[0], "_scale_inv": _SCALES[1]}
# A shard of an embedding. The one scale of all the shards belongs to their parent module.
_SHARD = re.compile(r"(.*)\.shard_\d+")


@dataclass
class ParsedCheckpoint:
    """A checkpoint's tensors, sorted by what they are.

    Attributes:
        source: The checkpoint, with each packed weight seen under its plain name and shape.
        stored: Its tensors as they are in the files.
        layers: The scaled tensors.
        plain: Tensors that stand for themselves, unscaled FP8 included.
        stacks: The stacks of experts that are seen as separate layers.
        cache_scales: Scales for the attention cache.
        faults: Whatever leaves a tensor's values unknown. Unverified ones imply no damage.
        oddities: What leaves the values plain, and may still not suit loaders.
    """

    source: Source
    declaration: Declaration
    stored: Mapping[str, FileTensor]
    layers: dict[str, Layer] = field(default_factory=dict)
    plain: dict[str, FileTensor] = field(default_factory=dict)
    stacks: list[Stack] = field(default_factory=list)
    cache_scales: list[FileTensor] = field(default_factory=list)
    faults: list[Finding] = field(default_factory=list)
    oddities: list[Finding] = field(default_factory=list)

    @property
    def keys_and_values(self) -> dict[str, FileTensor]:
        """The scales of cached keys and values, by names such as `attn.k_scale`."""
        return cache_scales.key_and_value_scales(self.cache_scales)

    @property
    def unscaled(self) -> list[FileTensor]:
        """FP8 tensors whose scale is 1."""
        return [tensor for tensor in self.plain.values() if isinstance(tensor.element, Format)]

    @property
    def weights(self) -> dict[str, FileTensor]:
        """The model's own tensors, without their scales, in the order of the files."""
        tensors = self.plain | {name: layer.weight for name, layer in self.layers.items()}
        return {name: tensors[name] for name in self.source.tensors if name in tensors} | tensors

    @property
    def dialect(self) -> str:
        """The declared dialect, or else what the tensors amount to."""
        if self.declaration is not UNDECLARED:
            return self.declaration.dialect
        return "undeclared" if self.layers else "unscaled" if self.unscaled else "none"

    @property
    def support(self) -> Support:
        """What each loader does with its dialect."""
        return SUPPORT.get(self.dialect, UNSUPPORTED)

    @property
    def loaders(self) -> tuple[str, ...]:
        """The loaders that the checkpoint is meant for."""
        if self.source.in_mistrals_form and self.declaration.loaders:
            return ("vllm",)
        if self.declaration is UNDECLARED and not self.layers and self.unscaled:
            return UNSCALED_LOADERS
        return self.declaration.loaders

    def has_rules_for(self, loader: str) -> bool:
        """Whether `check` knows what a loader does with it."""
        has_rules = self.declaration.has_loader_rules and not self.source.in_mistrals_form
        is_untried = loader in self.declaration.untried_loaders
        return not is_untried and (has_rules or loader not in self.loaders)

    @property
    def is_mixed(self) -> bool:
        """Whether its layers differ in their schemes, or in those of their inputs."""
        forms = (layer.form for layer in self.layers.values())
        first = next(forms, None)
        return any(form != first for form in forms)

    @property
    def is_quantized(self) -> bool:
        """Whether it has FP8 weights, or tells a loader that it has."""
        return bool(self.layers or self.unscaled or self.loaders)

    def require_values(self) -> "ParsedCheckpoint":
        """Raise unless the value of every tensor is known."""
        if self.faults:
            lines = "\n  ".join(describe(self.faults))
            raise CheckpointError(
                f"{self.source.path} cannot be read correctly by fp8kit:\n  {lines}"
            )
        return self

    def require_model(self) -> "ParsedCheckpoint":
        """Raise unless the tensors are also known to be those of the plain model."""
        if doubt := self.require_values().declaration.model_doubt:
            raise CheckpointError(
                f"{doubt}. `open` reads the tensors as they are, and `dequantize` with "
                "`force=True` writes them"
            )
        return self


def parse(source: Source) -> ParsedCheckpoint:
    """Sort a checkpoint's tensors into scaled layers, plain tensors and faults."""
    declaration = declaration_of(source)
    parsed = ParsedCheckpoint(source, declaration, source.tensors)
    _see_as(parsed, {name: [view] for name, view in declaration.views.items()})
    renames = declaration.renames.items()
    _see_as(parsed, {old: [source.tensors[old]._replace(name=new)] for old, new in renames})
    rest = {n: t for n, t in parsed.source.tensors.items() if n not in declaration.markers}
    if declaration.schemes is not None:
        _read_described(parsed, declaration.schemes, rest)
        return parsed
    packed = _read_packed(parsed, rest)
    weights = [tensor for tensor in rest.values() if _is_fp8_weight(tensor, rest)]
    for weight in weights:
        if weight.name in rest:
            _read_layer(parsed, weight, rest)
    for layer in parsed.layers.values():
        rest.pop(layer.scale.name, None)  # one that several weights share
    if parsed.layers or declaration is not UNDECLARED:
        _take_attention_scales(parsed, rest)
    parsed.plain = rest
    bare = [weight for weight in weights if weight.name in rest]
    modules = {*packed, *(layer.weight.module for layer in parsed.layers.values())}
    unknown = {finding.tensor: finding for finding in unnamed(source, rest, modules)}
    for name, finding in unknown.items():
        # We know every tensor of the dialects that we write, so another is the model's own.
        is_models_own = parsed.dialect in WRITERS and not may_be_a_factor(name)
        (parsed.oddities if is_models_own else parsed.faults).append(finding)
    if parsed.unscaled or weights or declaration is not UNDECLARED or has_scaled_integers(rest):
        quantized = [*weights, *(layer.weight for layer in parsed.layers.values())]
        found = strays(rest, quantized, bare, declaration.is_known)
        parsed.faults += (finding for finding in found if finding.tensor not in unknown)
    if not declaration.is_known:
        cause = (
            f"it has no scale that fp8kit knows, and the method {declaration.dialect} is unknown"
        )
        parsed.faults += [not_understood(tensor, cause) for tensor in bare]
    elif declaration is not UNDECLARED and not declaration.allows_unscaled:
        cause = "it has no scale that fp8kit knows, and the config does not say how it is scaled"
        parsed.faults += [not_understood(tensor, cause) for tensor in bare]
    elif declaration is UNDECLARED and parsed.layers:
        # Among scaled weights, nothing says that one without a scale was meant to have none.
        parsed.faults += [_missing(tensor) for tensor in bare]
    parsed.faults = list(
        without_false_losses(parsed.faults, rest, source.tensors | parsed.source.tensors)
    )
    return parsed


def _read_packed(parsed: ParsedCheckpoint, rest: dict[str, FileTensor]) -> list[str]:
    """Take the packed weights out of `rest`, and return the modules of those that were read."""
    seen, modules = {}, []
    for weight in packed_weights(parsed.source, parsed.declaration):
        codes = weight.stored.codes.name
        for name in weight.stored.names:
            del rest[name]
        if isinstance(found := unpack(parsed.source, weight), Finding):
            parsed.faults.append(found)
        elif twice := [
            n for x in found.layers if (n := x.weight.name) in rest or n in parsed.layers
        ]:
            cause = f"it is also stored packed, as {codes}"
            parsed.faults.append(
                Finding("ambiguous-scale", twice[0], cause, "Remove the one that is stale")
            )
        else:
            parsed.layers |= {layer.weight.name: layer for layer in found.layers}
            parsed.stacks += filter(None, [found.stack])
            parsed.oddities += filter(None, [found.oddity])
            seen[codes] = [layer.weight for layer in found.layers]
            modules.append(weight.stored.module)
    _see_as(parsed, seen)
    return modules


def _see_as(parsed: ParsedCheckpoint, seen: Mapping[str, list[FileTensor]]) -> None:
    if seen:
        stored = parsed.source.tensors.items()
        tensors = {t.name: t for name, tensor in stored for t in seen.get(name, [tensor])}
        parsed.source = dataclasses.replace(parsed.source, tensors=tensors)


def _is_fp8_weight(tensor: FileTensor, tensors: Mapping[str, FileTensor]) -> bool:
    """FP8 tensors may also be scales: those of MX, and those of FP4 weights."""
    is_scale = tensor.element == E8M0 or tensor.name.endswith((*_SCALES[:-1], "scales"))
    is_scale = is_scale or (
        tensor.name.endswith(".scale") and is_beside_codes(tensor.name, tensors)
    )
    return isinstance(tensor.element, Format) and not is_scale


def _take_attention_scales(parsed: ParsedCheckpoint, rest: dict[str, FileTensor]) -> None:
    """Remove the cache's scales from `rest`, and all zero points that are zero."""
    for name, tensor in list(rest.items()):
        if cache_scales.meaning(tensor):
            parsed.cache_scales.append(rest.pop(name))
        elif name.endswith("_zero_point"):
            is_fp8 = f"{name.rpartition('.')[0]}.weight" in parsed.layers
            if not tensor._replace(element="uint8").read(0, tensor.nbytes).any():
                del rest[name]
            elif is_fp8:
                cause = "FP8 has no zero points, and this one is not zero"
                parsed.faults.append(
                    Finding("zero-point", rest.pop(name).name, cause, QUANTIZE_AGAIN)
                )


def _read_described(
    parsed: ParsedCheckpoint, schemes: Mapping[str, tuple[Scheme, str]], rest: dict[str, FileTensor]
) -> None:
    declaration, seen = parsed.declaration, {}
    rest |= {name: rest[name]._replace(element=f) for name, f in declaration.formats.items()}
    for name, (scheme, scale_name) in schemes.items():
        weight, scale = rest.pop(name, None), rest.pop(scale_name, None)
        whole = rest.pop(declaration.tensor_scales.get(name, ""), None)
        if weight and weight.shape and scheme.packed and geometry.packed_axis(scheme) == -1:
            shape = geometry.element_shape(scheme, weight.shape)
            weight = views.unpacked(weight, name, scheme.format, shape)
            seen[name] = [weight]
        has_whole = whole is not None and (whole.element, whole.size) == ("float32", 1)
        if weight is None or scale is None or scheme.tensor_scale != has_whole:
            parsed.faults.append(_missing(parsed.source.tensors[name]))
        elif (scale.shape, scale.element) != (
            geometry.scale_shape(scheme, weight.shape),
            scale_type(scheme).element,
        ):
            parsed.faults.append(_misshapen(weight, scale, scheme))
        else:
            parsed.layers[name] = Layer(weight, scale, scheme, "none", "scale", tensor_scale=whole)
    _see_as(parsed, seen)
    for name, layer in parsed.layers.items():
        for end in _INPUT_SCALES:
            found = rest.get(f"{layer.weight.module}.{end}")
            if found and found.size == 1 and found.element in FLOATS:
                parsed.layers[name] = layer._replace(
                    activations="static", input_scale=rest.pop(found.name)
                )
                break
    parsed.cache_scales = [
        rest.pop(n) for n, t in list(rest.items()) if parsed.layers and cache_scales.meaning(t)
    ]
    parsed.plain = rest


def _read_layer(parsed: ParsedCheckpoint, weight: FileTensor, rest: dict[str, FileTensor]) -> None:
    declaration, module = parsed.declaration, weight.module
    scaling = declaration.scaling_of(module)
    if scaling and scaling.packed:
        cause = f"it is {weight.element}, and the config says that it is {scaling.packed}"
        parsed.faults.append(
            Finding("unsupported-format", weight.name, cause, "Correct the quantization config")
        )
    if module == weight.name:
        joint, names = "_", {module + end: kind for end, kind in _STACK_SCALES.items()}
    else:
        joint, names = ".", {f"{module}.{end}": end for end in (*_SCALES, *declaration.scale_names)}
    present = [name for name in names if name in rest]
    shared = not present and _SHARD.fullmatch(module)
    if shared:
        names = {f"{shared[1]}.{end}": end for end in _SCALES}
        present = [name for name in names if name in rest]
    if not present and scaling is None and not declaration.by_exception:
        return
    del rest[weight.name]
    scales = [rest[name] if shared else rest.pop(name) for name in present]
    ends = (*_INPUT_SCALES, *declaration.input_scale_names)
    inputs = [rest.pop(n) for end in ends if (n := f"{module}{joint}{end}") in rest]
    if len(scales) != 1:
        cause = f"it has {len(scales)} scales, {' and '.join(present)}"
        several = Finding("ambiguous-scale", weight.name, cause, "Remove the one that is stale")
        parsed.faults.append(several if scales else _missing(weight))
        return

    scale = scales[0]._replace(element=E8M0) if scales[0].element == "uint8" else scales[0]
    if str(scale.element) not in STORED_AS or STORED_AS[str(scale.element)].is_narrow:
        if isinstance(scale.element, Format) or not declaration.is_known:
            cause = f"fp8kit knows no FP8 weights whose scales are {scale.element}"
            parsed.faults.append(not_understood(scale, cause))
            return
        cause = f"a scale cannot be {scale.element}"
        parsed.faults.append(Finding("scale-type", scale.name, cause, QUANTIZE_AGAIN))
        return
    may_be_swizzled = any(form.swizzled for form in declaration.packed_forms)
    if scaling is None and may_be_swizzled and scale.element == E8M0 and scale.size > 1:
        cause = "nothing declares its layer, so the order of these scales is not known"
        parsed.faults.append(not_understood(scale, cause))
        return
    if shared and scale.size != 1:
        parsed.faults.append(not_understood(weight, f"it shares the many scales of {scale.name}"))
        return
    scaling = LayerScaling(None, "none") if shared else scaling
    if not (found := fit(weight, scale, scaling, declaration, parsed.source)):
        parsed.faults.append(_unfitted(parsed, weight, scale, scaling))
        return
    scheme = Scheme(weight.element, found.block, scale_format=STORED_AS[str(scale.element)].name)
    activations = scaling.activations if scaling else "static" if inputs else "dynamic"
    parsed.layers[weight.name] = Layer(
        weight,
        found.scale,
        scheme,
        activations,
        names[scale.name],
        next(iter(inputs), None),
        input_scheme=scaling.input_scheme if scaling else None,
    )
    if found.departure == "reshaped" and scaling:
        finding = _misshapen(weight, scale, Scheme(weight.element, scaling.block))
        parsed.oddities.append(dataclasses.replace(finding, remedy="Run `fp8kit convert`"))
    elif found.departure:
        parsed.oddities.append(unusual_scale(scale, f"of shape {list(scale.shape)}"))


def _unfitted(
    parsed: ParsedCheckpoint, weight: FileTensor, scale: FileTensor, scaling: LayerScaling | None
) -> Finding:
    """Why it is not known which weights each scale covers."""
    which = f"which weights share each of these {list(scale.shape)} scales"
    if scaling is None and parsed.declaration is UNDECLARED:
        remedy = "Name the model's folder, with its config.json"
        return Finding("unknown-block", scale.name, f"no config.json says {which}", remedy)
    if scaling is None or len(scaling.block or ()) > len(weight.shape):
        return not_understood(scale, f"nothing that fp8kit reads says {which}")
    scheme = Scheme(weight.element, scaling.block)
    grid = geometry.scale_shape(scheme, weight.shape)
    if (
        len(grid) == 2
        and scale.shape[1:] == grid[1:]
        and scale.shape[0] > grid[0] > 1
        and (weight.module.endswith(("k_proj", "v_proj")))
    ):
        # MiMo V2 Flash has these, and its readers disagree on whether v takes some of k's scales.
        return not_understood(
            scale, f"its blocks restart at each head, and it is not known {which}"
        )
    return _misshapen(weight, scale, scheme)


def _missing(weight: FileTensor) -> Finding:
    cause = "this FP8 weight has no scale, so its values are lost"
    return Finding("missing-scale", weight.name, cause, QUANTIZE_AGAIN)


def _misshapen(weight: FileTensor, scale: FileTensor, scheme: Scheme) -> Finding:
    cause = (
        f"its shape is {list(scale.shape)}, and a weight of {list(weight.shape)} with block "
        f"{scheme.block} needs {list(geometry.scale_shape(scheme, weight.shape))}"
    )
    remedy = "Correct the block size in the quantization config, or quantize the original again"
    return Finding("misshapen-scale", scale.name, cause, remedy)
