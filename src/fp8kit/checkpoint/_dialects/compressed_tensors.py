"""compressed-tensors, as llm-compressor writes it."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

from fp8kit._spec.elements import FLOATS, Element
from fp8kit._spec.scheme import Scheme, Shape, scale_type
from fp8kit.checkpoint._dialects import stored_groups
from fp8kit.checkpoint._dialects.cache_scales import fields_without_scales
from fp8kit.checkpoint._dialects.declaration import (
    CHANNEL,
    MX,
    NV,
    Activations,
    Declaration,
    Decoders,
    LayerScaling,
    PackedForm,
    SchemeName,
    as_pattern,
    block_of,
    kind_of,
    names_in,
    object_in,
)
from fp8kit.checkpoint._dialects.groups import Groups
from fp8kit.checkpoint._dialects.support import (
    FP8_KINDS,
    InLlamaCpp,
    InSglang,
    InTransformers,
    InVllm,
    Problem,
    Support,
)
from fp8kit.checkpoint._dialects.targets import targets_of
from fp8kit.checkpoint._dialects.writer import Writer, kept_names, module_names
from fp8kit.checkpoint._files import FileTensor, Source, planned
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._plan import InputRule, Plan
from fp8kit.checkpoint._results import UnknownMethodError

CARD_TAGS = r"compressed[-_]tensors|llm[-_]?compressor"

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_FP4 = _FP8 | {"num_bits": 4}
_FP4_SETTINGS: dict[SchemeName, dict[str, Any]] = {
    "nvfp4": {
        "strategy": "tensor_group",
        "group_size": NV[1],
        "scale_dtype": "torch.float8_e4m3fn",
    },
    "mxfp4": {"strategy": "group", "group_size": MX[1], "scale_dtype": "torch.uint8"},
}
PACKED = PackedForm(
    ".weight_packed", ".weight_scale", ".weight_global_scale", ".input_global_scale", divides=True
)
_STORED_TYPES = {
    "nvfp4": ("uint8", "float8_e4m3fn"),
    "mxfp4": ("uint8", "uint8"),
    "mxfp8": ("float8_e4m3fn", "uint8"),
}
# The formats that lay out codes and scales as the config groups imply.
_READ_FORMATS = (
    *("dense", "float-quantized", "naive-quantized", "int-quantized", "pack-quantized"),
    *("mixed-precision", "mxfp8-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)


def read(source: Source) -> Declaration | None:
    """The meaning of the `quantization_config`, if it is in this dialect."""
    if (settings := source.quantization).get("quant_method") != WRITER.name:
        return None
    listed = object_in(settings, "config_groups")
    if presets := [name for name, group in listed.items() if group and isinstance(group, list)]:
        raise UnknownMethodError(f"config group {presets[0]} names a preset, and lists no settings")
    every = [
        (names_in(group, "targets"), _scaling(name, group) if group.get("weights") else None)
        for name in listed
        for group in [object_in(listed, name)]
    ]
    _require_stored_codes(source)
    declared = [(targets, scaling) for targets, scaling in every if scaling]
    classes = [target for targets, _ in declared for target in targets if target != "Linear"]
    groups = Groups(every, names_in(settings, "ignore"))
    return Declaration(
        WRITER.name,
        stored_groups.scalings(source, groups, PACKED),
        (WRITER.scale_name,),
        by_exception=True,
        by_class=True,
        targets=tuple(classes),
        widens_in_a_hook=_widens_in_a_hook(settings),
        decoders=_decoders(declared) if declared else None,
        groups=groups,
        skipped_scaling_of=functools.partial(
            stored_groups.packed_by, source, [scaling for _, scaling in declared], PACKED
        ),
        packed_forms=(PACKED,),
        stored_types=_STORED_TYPES,
        extras=fields_without_scales(source, settings)
        | {key: settings[key] for key in ("sparsity_config",) if settings.get(key)},
    )


def _require_stored_codes(source: Source) -> None:
    """Raise on a format that lays out codes in another way, and on weights not yet rounded."""
    for group in _weight_groups(source):
        format = group.get("format") or source.quantization.get("format") or []
        for name in format if isinstance(format, list) else [format]:
            if name not in _READ_FORMATS:
                raise UnknownMethodError(
                    f"fp8kit does not read compressed-tensors' format {name!r}"
                )
    status = source.quantization.get("quantization_status")
    for weight in source.tensors.values() if status != "compressed" else ():
        if weight.element in FLOATS and weight.module + PACKED.scale in source.tensors:
            raise UnknownMethodError(
                f"{weight.name} is {weight.element} and has a scale, under the quantization_status "
                f"{status!r}: fp8kit does not read a model that only simulates its rounding"
            )


def _decoders(groups: list[tuple[list[str], LayerScaling]]) -> Decoders:
    """The choices of transformers' `get_experts_scheme` and `get_dense_scheme`."""
    experts, named, dense = [], [], []
    for targets, scaling in groups:
        patterns = [target for target in targets if target.startswith("re:")]
        is_for_experts = any("experts" in pattern for pattern in patterns)
        experts += [scaling] * is_for_experts
        dense += [scaling] * (not is_for_experts)
        named += [scaling] * (len(patterns) < len(targets))
    first = groups[0][1]
    return Decoders(len(groups), [*experts, *named, first][0], [*dense, first][0])


def _scaling(name: str, group: dict[str, Any]) -> LayerScaling:
    weights, inputs = object_in(group, "weights"), object_in(group, "input_activations")
    # "local" is NVFP4's: block scales are found at run time, under a static tensor scale.
    activations: Activations = (
        "static" if inputs.get("dynamic") in (None, False, "local") else "dynamic"
    )
    activations = activations if inputs else "none"
    input_scheme = _input_scheme(inputs, activations == "static") if inputs else None
    found = {key: weights.get(key, key == "symmetric") for key in _FP8}
    for kind, settings in _FP4_SETTINGS.items() if found == _FP4 else ():
        if all(weights.get(key) == settings[key] for key in ("strategy", "group_size")):
            return LayerScaling((1, settings["group_size"]), activations, kind, input_scheme)
    if found != _FP8:
        found |= {key: weights[key] for key in ("strategy", "group_size") if weights.get(key)}
        raise UnknownMethodError(
            f"config group {name} has {found}, which is not FP8, NVFP4 or MXFP4"
        )
    block: Shape | None
    match weights.get("strategy") or "tensor":
        case "tensor":
            block = None
        case "channel":
            block = CHANNEL
        case "block":
            block = block_of(weights.get("block_structure"))
        case "group":
            block = block_of([1, weights.get("group_size")])
        case other:
            raise UnknownMethodError(f"config group {name} has the unknown strategy {other!r}")
    return LayerScaling(block, activations, None, input_scheme)


def _input_scheme(inputs: dict[str, Any], is_static: bool) -> Scheme | str:
    """The scheme of a group's `input_activations`, or else a description of them."""
    bits, size = inputs.get("num_bits", 8), inputs.get("group_size")
    strategy = inputs.get("strategy") or ("group" if size else "tensor")
    if inputs.get("type", "float") == "float" and inputs.get("symmetric", True):
        is_group = strategy == "group" and type(size) is int and size > 0 and not is_static
        if (bits, strategy, size) == (4, "tensor_group", NV[1]):
            return InputRule.beside(Scheme.of("nvfp4")).scheme
        if is_group and size == MX[1] and (bits == 4 or "uint8" in str(inputs.get("scale_dtype"))):
            return InputRule.beside(Scheme.of("mxfp4" if bits == 4 else "mxfp8")).scheme
        if bits == 8 and is_group:
            return Scheme(block=(inputs["group_size"],))
        if bits == 8 and (strategy == "tensor" or (strategy == "token" and not is_static)):
            return Scheme(block=None if strategy == "tensor" else (-1,))
    keys = "type", "num_bits", "symmetric", "strategy", "group_size", "dynamic"
    found = {key: inputs[key] for key in keys if key in inputs}
    return f"inputs that fp8kit cannot quantize ({json.dumps(found)})"


def _settings(scheme: Scheme, is_input: bool) -> dict[str, Any]:
    """What a config says of weights or inputs under a scheme, less whether they are dynamic."""
    if scheme.format.bits == 4:
        return _FP4_SETTINGS["nvfp4" if scheme.tensor_scale else "mxfp4"]
    if scheme.block is None:
        return {"strategy": "tensor"}
    if scheme.block[-1] == -1:
        return {"strategy": "token" if is_input else "channel"}
    if scheme.block in (MX, MX[1:]) and scale_type(scheme).powers_of_two:
        return {"strategy": "group", "group_size": MX[1], "scale_dtype": "torch.uint8"}
    if is_input:
        return {"strategy": "group", "group_size": scheme.block[-1]}
    return {"strategy": "block", "block_structure": list(scheme.block)}


def _group(scheme: Scheme, inputs: InputRule | None) -> dict[str, Any]:
    """The config group of layers with this scheme and rule, without its targets."""
    kind, numbers = kind_of(scheme), {4: _FP4, 8: _FP8}
    format = "mxfp8-quantized" if kind == "mxfp8" else "float-quantized"
    declared = None
    if inputs:
        dynamic = inputs.scale is None or (inputs.scheme.tensor_scale and "local")
        settings = _settings(inputs.scheme, is_input=True)
        declared = {**numbers[inputs.scheme.format.bits], "dynamic": dynamic, **settings}
    return {
        "format": f"{kind}-pack-quantized" if kind in _FP4_SETTINGS else format,
        "weights": {**numbers[scheme.format.bits], "dynamic": False, **_settings(scheme, False)},
        "input_activations": declared,
    }


class _CompressedTensors(Writer):
    name = "compressed-tensors"
    kinds = ("channel", "tensor", "block", "mxfp8", "nvfp4", "mxfp4")
    scalar_shape = (1,)
    packed = PACKED
    widening = MappingProxyType({"dequantize": True})

    def activations(self, wanted: Activations, kind: str) -> Activations:
        """Its loaders measure no tensor scale as they run."""
        return (
            "none" if kind == "nvfp4" and wanted != "static" else super().activations(wanted, kind)
        )

    def input_rule(self, weights: Scheme, wanted: InputRule | None) -> InputRule | None:
        """Beside a scale for each tensor or row, loaders take one for each tensor or token."""
        rules = InputRule(Scheme()), InputRule(Scheme(block=(-1,)))
        if wanted in rules and kind_of(weights) in ("tensor", "channel"):
            return wanted
        return super().input_rule(weights, wanted)

    def scale_type(self, model: Element) -> Element:
        return model  # loaders round scales to it, so they are made exact in it

    def cache_scale(self, name: str, scale: FileTensor) -> FileTensor | None:
        return planned(name, scale.element, scale.shape if scale.size > 1 else (1,))

    def config(self, plan: Plan) -> dict[str, Any]:
        """Layers that are declared alike form a group. Several groups name their modules."""
        quantized, kept = module_names(plan, plan.layers.values()), kept_names(plan)
        members: dict[str, list[FileTensor]] = {}
        # FP8 comes first, as transformers passes wide weights through the first group's decoder.
        for layer in sorted(plan.layers.values(), key=lambda each: each.packed):
            group = json.dumps(_group(layer.scheme, layer.inputs))
            members.setdefault(group, []).append(layer.weight)
        groups = (
            _named_groups(plan.source, members)
            if len(members) > 1
            else [{"targets": ["Linear"]} | json.loads(group) for group in members]
        )
        formats = {group["format"] for group in groups}
        config = {
            "quant_method": self.name,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "ignore": [*map(_entry, kept), *_patterns(quantized, kept)],
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        }
        if plan.cache:
            strategy = "attn_head" if any(x.size > 1 for x in plan.cache.values()) else "tensor"
            config["kv_cache_scheme"] = {**_FP8, "dynamic": False, "strategy": strategy}
        return config


WRITER = _CompressedTensors()


def _named_groups(source: Source, members: Mapping[str, list[FileTensor]]) -> list[dict[str, Any]]:
    """Config groups, from their settings as JSON. transformers needs experts in their own."""
    apart = [
        (settings, some)
        for settings, weights in members.items()
        for are_experts in (False, True)
        if (some := [w for w in weights if bool(structure.experts_of(w.module)) == are_experts])
    ]
    targets = targets_of(source, [weights for _, weights in apart])
    return [
        {"targets": names} | json.loads(settings)
        for names, (settings, _) in zip(targets, apart, strict=True)
    ]


def _entry(module: str) -> str:
    return f"re:{as_pattern(module)}" if "#" in module else module


def _patterns(quantized: list[str], kept: list[str]) -> list[str]:
    """Patterns for the kept modules whose names differ among loaders and their versions.

    Those are the experts, and the modules of multimodal models. None matches a quantized module.
    """
    multimodal = any(structure.tower_of(m) or "language_model" in m for m in kept + quantized)
    patterns = []
    for module in kept:
        bare = re.escape(structure.unwrapped(module))
        if tower := structure.tower_of(module):
            patterns.append(rf"(.*\.)?{re.escape(tower)}(\.|$)")
            patterns.append(r"(.*\.)?((vision|audio)_tower|\w*projector)(\.|$)")
        elif module.endswith(".experts"):
            patterns.append(rf"(.*\.)?{bare}\.")
        elif multimodal and not (structure.experts_of(module) or "#" in module):
            patterns.append(rf"(.*\.)?{bare}$")
    # Every expert of a layer has the same fate, so one stands for all.
    others = {structure.experts_of(module) or module: module for module in quantized}.values()
    unique = map(re.compile, dict.fromkeys(patterns))
    return [f"re:{pattern.pattern}" for pattern in unique if not any(map(pattern.match, others))]


# The formats of a config group under which compressed-tensors takes one code for each element.
_FORMATS = (None, "float-quantized", "naive-quantized", "int-quantized")
_MX_FORMATS = (None, "mxfp8-quantized")
_INPUT_STRATEGIES = (None, "tensor", "token", "group")
# The fields of compressed-tensors' QuantizationArgs, which raises on any other.
_FIELDS = {
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}


def _widens_in_a_hook(settings: Mapping[str, Any]) -> bool:
    return not (settings.get("dequantize") or settings.get("run_compressed") is False)


def _weight_groups(source: Source) -> list[dict[str, Any]]:
    """The config groups that quantize weights. `read` has checked their types."""
    groups = (source.quantization.get("config_groups") or {}).values()
    return [group for group in groups if group and group.get("weights")]


def _settings_that_hide_codes(source: Source) -> Iterator[Problem]:
    """Settings under which transformers takes the codes for plain weights."""
    if not (groups := _weight_groups(source)):
        return
    if (status := source.quantization.get("quantization_status")) != "compressed":
        cause = f"takes the codes for plain weights, as quantization_status is {status!r}"
        yield "wrong-setting", cause, 'Set "quantization_status": "compressed"'
    if any(group.get("format") == "dense" for group in groups):
        cause = "takes the codes for plain weights in the format 'dense'"
        yield "wrong-setting", cause, "Run `fp8kit convert`, which writes the configuration afresh"


def _untried_settings(source: Source) -> Iterator[str]:
    """Settings that transformers is not known to load."""
    settings = source.quantization
    if not (groups := _weight_groups(source)):
        return
    for group in groups:
        weights, inputs = group["weights"], group.get("input_activations") or {}
        is_mx = weights.get("group_size") == 32 and "uint8" in str(weights.get("scale_dtype"))
        known: tuple[str | None, ...] = _MX_FORMATS if is_mx else _FORMATS
        if is_fp4 := weights.get("num_bits") == 4:
            known = (None, "mxfp4-pack-quantized" if is_mx else "nvfp4-pack-quantized")
        if group.get("format") not in known:
            yield f"the format {group['format']!r}"
        yield from (f"the field {key!r}" for key in sorted({*weights, *inputs} - _FIELDS))
        if weights.get("dynamic"):
            yield "dynamic weights"
        if inputs.get("strategy") not in _INPUT_STRATEGIES + ("tensor_group",) * is_fp4:
            yield f"the strategy {inputs['strategy']!r} for activations"
    if not _widens_in_a_hook(settings):  # widening on loading drops input and cache scales
        return
    has_cache_scales = any(name.endswith(".k_scale") for name in source.tensors)
    if settings.get("kv_cache_scheme") and not has_cache_scales:
        yield "a kv_cache_scheme without a k_scale"
    has_keys = any(name.endswith((".k_proj.weight", "qkv_proj.weight")) for name in source.tensors)
    if settings.get("kv_cache_scheme") and has_keys and not source.count("num_key_value_heads"):
        yield "a kv_cache_scheme without num_key_value_heads"


def _group_formats(source: Source) -> set[str]:
    """The formats of the groups that quantize weights. By default a group has the config's own."""
    usual = source.quantization.get("format")
    return {str(group.get("format") or usual) for group in _weight_groups(source)}


def _groups_that_llama_cpp_refuses(source: Source) -> Iterator[Problem]:
    groups = source.quantization.get("config_groups") or {}
    if len(groups) > 1 and "nvfp4-pack-quantized" not in _group_formats(source):
        cause = "raises on several config groups, unless one of them is NVFP4"
        yield "unsupported-scheme", cause, "Quantize the original model with one scheme"


def _formats_untried_in_llama_cpp(source: Source) -> Iterator[str]:
    formats, declared = _group_formats(source), source.quantization.get("format")
    agrees = declared == "mixed-precision" if len(formats) > 1 else formats == {str(declared)}
    if not (agrees and formats <= {"float-quantized", "nvfp4-pack-quantized"}):
        yield f"the format {declared!r} with groups in {sorted(formats)}"


_LOADED = dict.fromkeys((*FP8_KINDS, "nvfp4", "mxfp4"), ("weight_scale",))

SUPPORT = {
    WRITER.name: Support(
        transformers=InTransformers(
            _LOADED,
            config_problems=_settings_that_hide_codes,
            untried_settings=_untried_settings,
            takes_wide_for_packed=True,
            raises_on_experts=("block", "mxfp8"),
        ),
        vllm=InVllm(_LOADED, skips_like=WRITER.name, picks_mx_kernel_by_card=True),
        sglang=InSglang(
            _LOADED, scale_parameters=dict.fromkeys(("tensor", "channel", "block"), "weight_scale")
        ),
        llama_cpp=InLlamaCpp(
            dict.fromkeys(("tensor", "channel", "block", "nvfp4"), ("weight_scale",)),
            config_problems=_groups_that_llama_cpp_refuses,
            untried_settings=_formats_untried_in_llama_cpp,
        ),
    )
}
