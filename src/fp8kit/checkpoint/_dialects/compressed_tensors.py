"""compressed-tensors, as llm-compressor writes it."""

import re
from collections.abc import Callable
from typing import Any

from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Shape
from fp8kit.checkpoint import _structure
from fp8kit.checkpoint._dialects.declaration import (
    CHANNEL,
    Activations,
    Declaration,
    Form,
    any_of,
    block_of,
    names_in,
    object_in,
)
from fp8kit.checkpoint._results import CheckpointError
from fp8kit.checkpoint._safetensors import Stored

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}


def read(settings: dict[str, Any]) -> Declaration:
    """The meaning of a `quantization_config`."""
    if settings.get("transform_config"):
        raise CheckpointError("the weights were rotated (transform_config): fp8kit cannot undo it")
    named, by_class, classes = [], [], []
    groups = object_in(settings, "config_groups")
    for name in groups:
        group = object_in(groups, name)
        if group.get("weights"):
            form, targets = _form(name, group), names_in(group, "targets")
            named.append((_matcher(targets), form))
            by_class += [form] * ("Linear" in targets)
            classes += [target for target in targets if target != "Linear"]
    ignored = _matcher(names_in(settings, "ignore"))

    def form_of(module: str) -> Form | None:
        forms = [form for matches, form in named if matches(module)] + by_class
        return forms[0] if forms and not ignored(module) else None

    return Declaration(
        "compressed-tensors", form_of, ("weight_scale",), by_exception=True, targets=tuple(classes)
    )


def _matcher(entries: list[str]) -> Callable[[str], bool]:
    exact, matches = set(entries), any_of(e[3:] for e in entries if e.startswith("re:"))
    return lambda module: module in exact or bool(matches(module))


def _form(name: str, group: dict[str, Any]) -> Form:
    weights, inputs = object_in(group, "weights"), object_in(group, "input_activations")
    if any(weights.get(key, key == "symmetric") != value for key, value in _FP8.items()):
        found = {key: weights.get(key) for key in _FP8}
        raise CheckpointError(f"config group {name} has {found}, and FP8 is {_FP8}")
    activations: Activations = "dynamic" if inputs.get("dynamic") else "static"
    activations = activations if inputs else "none"
    match weights.get("strategy") or "tensor":
        case "tensor":
            return Form(None, activations)
        case "channel":
            return Form(CHANNEL, activations)
        case "block":
            return Form(block_of(weights.get("block_structure")), activations)
        case "group":
            return Form(block_of([1, weights.get("group_size")]), activations)
        case other:
            raise CheckpointError(f"config group {name} has the unknown strategy {other!r}")


class CompressedTensors:
    """The `Writer`."""

    name = "compressed-tensors"
    kinds: tuple[str, ...] = ("channel", "tensor", "block", "mxfp8")
    input_scale_name = "input_scale"
    scalar_shape: Shape = (1,)

    def scale_name(self, form: Form) -> str:
        return "weight_scale"

    def scale_type(self, model: Element) -> Element:
        return model  # loaders round scales to it, so they are made exact in it

    def markers(self, module: str, format: Format, form: Form) -> list[Stored]:
        return []

    def config(self, form: Form, quantized: list[str], kept: list[str]) -> dict[str, Any]:
        weights: dict[str, Any] = {"strategy": form.kind}
        inputs: dict[str, Any] = {"strategy": "token" if form.kind == "channel" else "tensor"}
        if form.kind == "mxfp8":
            weights = inputs = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
        elif form.block and form.kind == "block":
            weights["block_structure"] = list(form.block)
            inputs = {"strategy": "group", "group_size": form.block[1]}
        activations = {
            "dynamic": {**_FP8, "dynamic": True, **inputs},
            "static": {**_FP8, "dynamic": False, "strategy": "tensor"},
            "none": None,
        }
        format = "mxfp8-quantized" if form.kind == "mxfp8" else "float-quantized"
        group = {
            "targets": ["Linear"],
            "format": format,
            "weights": {**_FP8, "dynamic": False, **weights},
            "input_activations": activations[form.activations],
        }
        return {
            "quant_method": "compressed-tensors",
            "format": format,
            "quantization_status": "compressed",
            "ignore": [*kept, *_patterns(quantized, kept)],
            "config_groups": {"group_0": group},
        }


def _patterns(quantized: list[str], kept: list[str]) -> list[str]:
    """Patterns for the kept modules that a loader may know by other names than the files do.

    transformers matches `ignore` against its own names, and in multimodal models those differ.
    """
    multimodal = any(_structure.tower_of(m) or "language_model" in m for m in kept + quantized)
    patterns = []
    for module in kept:
        bare = re.escape(_structure.unwrapped(module))
        if tower := _structure.tower_of(module):
            patterns.append(rf"(.*\.)?{re.escape(tower)}(\.|$)")
            patterns.append(r"(.*\.)?((vision|audio)_tower|\w*projector)(\.|$)")
        elif module.endswith("_moe.gate"):
            patterns.append(r".*\.mlp\.(gate|router)$")
        elif module.endswith(".experts"):
            patterns.append(rf"(.*\.)?{bare}\.")
        elif multimodal and not _structure.experts_of(module):
            patterns.append(rf"(.*\.)?{bare}$")
    # Every expert of a layer has the same fate, so one stands for all.
    others = {_structure.experts_of(module) or module: module for module in quantized}.values()
    unique = map(re.compile, dict.fromkeys(patterns))
    return [f"re:{pattern.pattern}" for pattern in unique if not any(map(pattern.match, others))]
