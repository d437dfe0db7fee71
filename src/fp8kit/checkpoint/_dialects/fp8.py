"""`quant_method` "fp8" and "mxfp8": DeepSeek, Qwen, Mistral, AutoFP8 and transformers' own."""

from typing import Any

from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Shape
from fp8kit.checkpoint._dialects.declaration import (
    BLOCK,
    MX,
    Declaration,
    Form,
    any_of,
    block_of,
    names_in,
)
from fp8kit.checkpoint._safetensors import Stored
from fp8kit.checkpoint._source import Source


def read(settings: dict[str, Any], source: Source) -> Declaration:
    """The meaning of a `quantization_config`."""
    mx = settings["quant_method"] == "mxfp8"
    block: Shape | None = None
    if settings.get("weight_block_size") is not None:
        block = block_of(settings["weight_block_size"])
    elif mx:
        block = MX
    elif "weight_block_size" not in settings and any(
        name.endswith("weight_scale_inv") and tensor.size > 1
        for name, tensor in source.tensors.items()
    ):
        block = BLOCK  # transformers' default
    form = Form(block, "static" if settings.get("activation_scheme") == "static" else "dynamic")

    # transformers prefers the first key and matches loosely; vLLM prefers the second.
    first, second = (names_in(settings, k) for k in ("modules_to_not_convert", "ignored_layers"))
    loose = tuple(first or second)
    starts = any_of(loose, r"(?:(?<=\.)|(?=\.|$))")

    def form_of(module: str) -> Form | None:
        head = not loose and module.endswith("lm_head") and not _is_fp8(source, module)
        return None if head or starts(module) or module.endswith(loose) else form

    return Declaration(
        "mxfp8" if mx else "fp8",
        form_of,
        ("weight_scale_inv", "scale", "qscale_weight", *(() if block else ("weight_scale",))),
        by_exception=True,
        skip_list=frozenset(second or first),
        targets=("Embedding",) if settings.get("modules_to_convert") else (),
    )


def _is_fp8(source: Source, module: str) -> bool:
    weight = source.tensors.get(f"{module}.weight")
    return weight is not None and isinstance(weight.element, Format)


class Fp8:
    """The `Writer`. Per-tensor scales take transformers' names, as it misloads AutoFP8's."""

    name = "fp8"
    kinds: tuple[str, ...] = ("block", "tensor", "mxfp8")
    input_scale_name = "activation_scale"
    scalar_shape: Shape = ()

    def scale_name(self, form: Form) -> str:
        return "weight_scale_inv"

    def scale_type(self, model: Element) -> Element:
        return "float32"

    def markers(self, module: str, format: Format, form: Form) -> list[Stored]:
        return []

    def config(self, form: Form, quantized: list[str], kept: list[str]) -> dict[str, Any]:
        mx = form.kind == "mxfp8"
        return {
            "quant_method": "mxfp8" if mx else "fp8",
            "fmt": "e4m3",
            "activation_scheme": "static" if form.activations == "static" else "dynamic",
            "weight_block_size": list(form.block) if form.block else None,
            **({"scale_fmt": "ue8m0"} if mx else {}),
            "modules_to_not_convert": kept,
            "ignored_layers": kept,
        }
