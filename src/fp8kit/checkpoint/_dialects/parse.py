"""Pairs each FP8 weight with its scale, whatever the dialect."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fp8kit._spec import geometry
from fp8kit._spec.format import Format
from fp8kit._spec.scale_types import STORED_AS
from fp8kit._spec.scheme import Scheme, scale_type
from fp8kit.checkpoint._dialects import comfyui
from fp8kit.checkpoint._dialects.declaration import (
    BLOCK,
    CHANNEL,
    MX,
    UNDECLARED,
    Activations,
    Declaration,
    LayerScaling,
    SchemeName,
    kind_of,
)
from fp8kit.checkpoint._dialects.registry import declaration_of
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._results import QUANTIZE_AGAIN, CheckpointError, Finding, describe

E8M0 = Format.of("e8m0fnu")

# What follows a module's name. The last is also the name of ordinary parameters.
_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight", "qscale_weight", "scale")
_INPUT_SCALES = ("input_scale", "activation_scale", "scale_input", "qscale_act")
# What follows the name of a stack of experts, which has no ".weight".
_STACK_SCALES = {"_scale": _SCALES[0], "_weight_scale": _SCALES[0], "_scale_inv": _SCALES[1]}
_CACHE_SCALES = ("k_scale", "v_scale", "q_scale", "kv_scale", "output_scale", "prob_output_scale")
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")


class Layer(NamedTuple):
    """A scaled tensor. `scale_name` is what the scale is called after the module's name."""

    weight: FileTensor
    scale: FileTensor
    scheme: Scheme
    activations: Activations
    scale_name: str
    input_scale: FileTensor | None = None

    @property
    def kind(self) -> SchemeName:
        return kind_of(self.scheme)


@dataclass
class ParsedCheckpoint:
    """A checkpoint's tensors, sorted by what they are.

    Attributes:
        layers: The scaled tensors.
        plain: Tensors that stand for themselves, unscaled FP8 included.
        cache_scales: Scales for the attention cache.
        faults: Whatever leaves a tensor's values unknown.
    """

    source: Source
    declaration: Declaration
    layers: dict[str, Layer] = field(default_factory=dict)
    plain: dict[str, FileTensor] = field(default_factory=dict)
    cache_scales: list[FileTensor] = field(default_factory=list)
    faults: list[Finding] = field(default_factory=list)

    @property
    def unscaled(self) -> list[FileTensor]:
        """FP8 tensors whose scale is 1."""
        return [tensor for tensor in self.plain.values() if isinstance(tensor.element, Format)]

    @property
    def dialect(self) -> str:
        """The declared dialect, or else what the tensors amount to."""
        if self.declaration is not UNDECLARED:
            return self.declaration.dialect
        return "undeclared" if self.layers else "unscaled" if self.unscaled else "none"

    @property
    def loaders(self) -> tuple[str, ...]:
        """The loaders that the checkpoint is meant for. Only ComfyUI takes unscaled FP8."""
        return comfyui.LOADERS if self.dialect == "unscaled" else self.declaration.loaders

    @property
    def is_quantized(self) -> bool:
        """Whether it has FP8 weights, or tells a loader that it has."""
        return bool(self.layers or self.unscaled or self.loaders)

    def require_values(self) -> "ParsedCheckpoint":
        """Raise unless the value of every tensor is known."""
        if self.faults:
            lines = "\n  ".join(describe(self.faults))
            raise CheckpointError(f"{self.source.path} cannot be read correctly:\n  {lines}")
        return self


def parse(source: Source) -> ParsedCheckpoint:
    """Sort a checkpoint's tensors into scaled layers, plain tensors and faults."""
    declaration = declaration_of(source)
    parsed = ParsedCheckpoint(source, declaration)
    rest = {name: t for name, t in source.tensors.items() if name not in declaration.markers}
    if declaration.schemes is not None:
        _read_described(parsed, declaration.schemes, rest)
        return parsed
    for weight in list(rest.values()):
        if isinstance(weight.element, Format) and weight.element != E8M0 and weight.name in rest:
            _read_layer(parsed, weight, rest)
    quantized = bool(parsed.layers) or declaration is not UNDECLARED
    for name, tensor in rest.items():
        module, _, leaf = name.rpartition(".")
        owner = rest.get(f"{module}.weight")
        packed = leaf == "scale" and owner is not None and owner.element in ("int8", "uint8")
        if quantized and (leaf in _SCALES[:-1] or packed):
            found = f"its weight is {owner.element}, not FP8" if owner else "it has no weight"
            cause = f"this scale is orphaned: {found}"
            parsed.faults.append(Finding("orphaned-scale", name, cause, QUANTIZE_AGAIN))
        elif quantized and leaf in _CACHE_SCALES and tensor.size == 1:
            parsed.cache_scales.append(tensor)
        else:
            parsed.plain[name] = tensor
    if declaration is UNDECLARED and parsed.layers:
        # Among scaled weights, nothing says that one without a scale was meant to have none.
        parsed.faults += [_missing(tensor) for tensor in parsed.unscaled]
    else:
        parsed.faults += _foreign_scales(parsed)
    return parsed


def _foreign_scales(parsed: ParsedCheckpoint) -> Iterator[Finding]:
    """Scales under another tool's name, without which a weight would pass for unscaled."""
    weights = {
        tensor.name.rpartition(".")[0]: tensor.name
        for tensor in parsed.unscaled
        if "weight" in tensor.name and "scale" not in tensor.name.rpartition(".")[2]
    }
    for name in parsed.plain:
        module, _, leaf = name.rpartition(".")
        if module in weights and "scale" in leaf and leaf not in _INPUT_SCALES + _CACHE_SCALES:
            cause = f"it seems to scale {weights[module]}, and no known dialect has this name"
            remedy = "Dequantize the file with the tool that wrote it"
            yield Finding("orphaned-scale", name, cause, remedy)


def _read_described(
    parsed: ParsedCheckpoint, schemes: Mapping[str, tuple[Scheme, str]], rest: dict[str, FileTensor]
) -> None:
    declaration = parsed.declaration
    rest |= {name: rest[name]._replace(element=f) for name, f in declaration.formats.items()}
    for name, (scheme, scale_name) in schemes.items():
        weight, scale = rest.pop(name, None), rest.pop(scale_name, None)
        if weight is None or scale is None:
            parsed.faults.append(_missing(parsed.source.tensors[name]))
        elif (scale.shape, scale.element) != (
            geometry.scale_shape(scheme, weight.shape),
            scale_type(scheme).element,
        ):
            parsed.faults.append(_misshapen(weight, scale, scheme))
        else:
            parsed.layers[name] = Layer(weight, scale, scheme, "none", "scale")
    parsed.plain = rest


def _read_layer(parsed: ParsedCheckpoint, weight: FileTensor, rest: dict[str, FileTensor]) -> None:
    declaration, module = parsed.declaration, weight.module
    scaling = declaration.scaling_of(module)
    if module == weight.name:
        joint, names = "_", {module + end: kind for end, kind in _STACK_SCALES.items()}
    else:
        joint, names = ".", {f"{module}.{end}": end for end in (*_SCALES, *declaration.scale_names)}
    present = [name for name in names if name in rest]
    if not present and scaling is None and not declaration.by_exception:
        return
    del rest[weight.name]
    scales = [rest.pop(name) for name in present]
    ends = (*_INPUT_SCALES, *declaration.input_scale_names)
    inputs = [rest.pop(n) for end in ends if (n := f"{module}{joint}{end}") in rest]
    for end in _ZERO_POINTS:
        if (zero := rest.pop(f"{module}.{end}", None)) and zero.read().any():
            cause = "FP8 has no zero points, and this one is not zero"
            parsed.faults.append(Finding("zero-point", zero.name, cause, QUANTIZE_AGAIN))
    if len(scales) != 1:
        cause = f"it has {len(scales)} scales, {' and '.join(present)}"
        several = Finding("ambiguous-scale", weight.name, cause, "Remove the one that is stale")
        parsed.faults.append(several if scales else _missing(weight))
        return

    scale = scales[0]._replace(element=E8M0) if scales[0].element == "uint8" else scales[0]
    if str(scale.element) not in STORED_AS:
        cause = f"a scale cannot be {scale.element}"
        parsed.faults.append(Finding("scale-type", scale.name, cause, QUANTIZE_AGAIN))
        return
    scaling = scaling or _evident_scaling(weight, scale, bool(inputs))
    if scaling is None:
        cause = f"no config.json says which weights share each of these {list(scale.shape)} scales"
        remedy = "Name the model's folder, with its config.json"
        parsed.faults.append(Finding("unknown-block", scale.name, cause, remedy))
        return
    scheme = Scheme(weight.element, scaling.block, scale_format=STORED_AS[str(scale.element)].name)
    shape = geometry.scale_shape(scheme, weight.shape)
    accepted = [shape, scale.shape] if scaling.block is None and scale.size == 1 else [shape]
    if len(shape) == 2 and declaration.reshapes_scales:
        accepted.append(shape[:1] if scaling.block == CHANNEL else (shape[0], 1, shape[1], 1))
    if scale.shape not in accepted:
        parsed.faults.append(_misshapen(weight, scale, scheme))
        return
    parsed.layers[weight.name] = Layer(
        weight,
        scale._replace(shape=shape),
        scheme,
        scaling.activations,
        names[scale.name],
        *inputs[:1],
    )


def _evident_scaling(weight: FileTensor, scale: FileTensor, static: bool) -> LayerScaling | None:
    """The scaling of an undeclared layer, where its shapes leave no doubt."""
    if scale.size == 1:
        return LayerScaling(None, "static" if static else "dynamic")
    if len(weight.shape) == 2:
        rows, columns = weight.shape
        shapes: dict[tuple[float, ...], tuple[int, int]] = {
            (rows / 128, 1, columns / 128, 1): BLOCK,
            (rows / 128, columns / 128): BLOCK,
            (rows, columns / 32): MX,
            (rows, 1): CHANNEL,
            (rows,): CHANNEL,
        }
        if scale.shape in shapes:
            return LayerScaling(shapes[scale.shape], "static" if static else "dynamic")
    return None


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
